"""The two kinds of feature part: polars expressions, and a function of a pandas frame."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from vent.features.expressions import SEQUENCE_COLUMN, STEP_COLUMN, build_step_frame, step
from vent.features.profile import Profile
from vent.runtime.errors import UserCodeError, VentError
from vent.runtime.user_errors import explain_user_errors
from vent.tables import select_column
from vent.tables.sequences import Sequences

SeriesByName = dict[str, pl.Series]
# In a list of expressions, a column with one of these names expands to its function's result.
Placeholders = Mapping[str, Callable[[], list[pl.Expr]]]


def resolve_expressions(
    part_name: str, definition: Any, placeholders: Placeholders
) -> list[pl.Expr]:
    """Return the named expressions of a list, a dict by name, or a single expression.

    Of several with the same name, only the last is retained.
    """
    if isinstance(definition, pl.Expr):
        definition = [definition]
    elif isinstance(definition, Mapping) and _are_expressions(list(definition.values())):
        definition = [expression.alias(str(name)) for name, expression in definition.items()]
    if not _are_expressions(definition):
        raise UserCodeError(
            f"{part_name} must be a list of named polars expressions, or a function from a pandas "
            f"frame to a frame. It is {definition!r:.80}.",
            part=part_name,
        )
    expressions_by_name: dict[object, pl.Expr] = {}
    for index, expression in enumerate(definition):
        meta = expression.meta
        if meta.is_column() and meta.output_name() in placeholders:
            for expansion in placeholders[meta.output_name()]():
                expressions_by_name[expansion.meta.output_name()] = expansion
        elif meta.undo_aliases().meta.eq(expression) and not meta.is_column_selection():
            raise UserCodeError(
                f'Expression {index + 1} of {part_name} has no name. End it with .alias("...").',
                part=part_name,
            )
        elif meta.has_multiple_outputs():
            expressions_by_name[index] = expression
        else:
            expressions_by_name[meta.output_name()] = expression
    return list(expressions_by_name.values())


def build_plain_targets(names: tuple[str, ...]) -> list[pl.Expr]:
    """Return the built-in targets part `plain`: each label column, untransformed."""
    return [select_column(name).alias(name) for name in names]


class ExpressionPart:
    """Expressions over the table's columns, and over earlier parts' features with other names."""

    def __init__(
        self,
        name: str,
        expressions: list[pl.Expr],
        *,
        is_user_defined: bool,
        dtype: type[pl.DataType] = pl.Float32,
    ) -> None:
        """`dtype` is that of every result except flags."""
        self.name = name
        self.is_user_defined = is_user_defined
        self.dtype = dtype
        self._expressions = expressions
        self._cast_expressions: list[pl.Expr] | None = None

    def compute_columns(self, sequences: Sequences, earlier_columns: SeriesByName) -> SeriesByName:
        """Return this part's (rows,) columns. `earlier_columns` are those of preceding parts."""
        frame = build_step_frame(sequences)
        frame = frame.hstack(
            [series for name, series in earlier_columns.items() if name not in frame.columns]
        )
        if self.is_user_defined:  # A user's arithmetic could overflow a flag's int8.
            frame = frame.cast({pl.Int8: pl.Int32})
        with _explain_missing_targets(sequences):
            return self.evaluate_frame(frame)

    def list_input_columns(self, sequences: Sequences, dropped_names: set[str]) -> set[str]:
        """Return the columns that the expressions read, except for those in `dropped_names`."""
        names: set[str] = set()
        for expression in self._expressions:
            output_name = expression.meta.output_name(raise_if_undetermined=False) or ""
            if {output_name, output_name.partition("=")[0]} & dropped_names:
                continue
            root_names = expression.meta.root_names()
            if root_names:
                names.update(root_names)
            elif self.is_user_defined:  # It is a selector, such as pl.all().
                names |= _list_data_columns(sequences)
            else:  # A task's built-in part selects its inputs by name.
                names |= set(sequences.table_schema.inputs) - dropped_names
        return names

    def evaluate_frame(self, frame: pl.DataFrame) -> SeriesByName:
        """Return the expressions' results on a frame from `build_step_frame`."""
        with explain_user_errors(self.name):
            if self._cast_expressions is None:
                self._cast_expressions = [
                    _cast_numeric(expression, frame.lazy(), self.dtype)
                    for expression in self._expressions
                ]
            # Selecting `step` broadcasts scalar results to the frame's height.
            result = frame.lazy().select(step, *self._cast_expressions).collect(engine="in-memory")
        # A selector such as pl.all() also selects the internal columns, and may rename them.
        return {
            series.name: series
            for series in result
            if SEQUENCE_COLUMN not in series.name and STEP_COLUMN not in series.name
        }


class PandasPart:
    """A function of the table's columns. Each numeric column that it returns is a feature.

    Ids are excluded, and an unmodified column does not replace an earlier part's feature. The
    columns in `input_profile` are imputed and scaled as in the part `inputs`.
    """

    is_user_defined = True

    def __init__(self, name: str, function: Callable, input_profile: Profile) -> None:
        self.name = name
        self._function = function
        self._input_profile = input_profile
        self._was_called = False

    def compute_columns(self, sequences: Sequences, earlier_columns: SeriesByName) -> SeriesByName:
        """Return this part's (rows,) columns. `earlier_columns` are those of preceding parts."""
        import pandas as pd

        table_schema = sequences.table_schema
        inputs = {name: _read_with_pandas_dtype(sequences, name) for name in sequences.columns}
        result = self._call_function(sequences, inputs)
        row_indexer = self._compute_row_indexer(result, inputs, table_schema.keys)
        id_names = {table_schema.id, table_schema.sequence, table_schema.group}
        passthrough_names = (id_names - set(table_schema.inputs)) | earlier_columns.keys()
        columns = {}
        for label, series in result.items():
            name = str(label)
            if not pd.api.types.is_numeric_dtype(series):
                if name not in inputs:
                    columns[name] = pl.Series(name, [""])  # rejected as text, unless it is dropped
                continue
            values = series.to_numpy(np.float64, na_value=np.nan)[row_indexer]
            if name in inputs and name in passthrough_names and _are_close(values, inputs[name]):
                continue
            profile = self._input_profile.get(name)
            if profile and not profile.is_text:
                values = np.where(np.isnan(values), 0, (values - profile.median) / profile.spread)
            is_flag = series.dtype == bool and profile is None
            columns[name] = pl.Series(name, values, pl.Boolean if is_flag else pl.Float32)
        return columns

    def list_input_columns(self, sequences: Sequences, dropped_names: set[str]) -> set[str]:
        return _list_data_columns(sequences) - dropped_names

    def _call_function(self, sequences: Sequences, inputs: dict[str, np.ndarray]) -> Any:
        """Return the function's validated frame, with a key index restored as a column."""
        import pandas as pd

        # The function is called once for each chunk, so only the first call's output is shown.
        output_stream = io.StringIO() if self._was_called else sys.stderr
        self._was_called = True
        with (
            _explain_missing_targets(sequences),
            explain_user_errors(self.name),
            contextlib.redirect_stdout(output_stream),
        ):
            result = self._function(pd.DataFrame(inputs, copy=True))
        if not isinstance(result, pd.DataFrame):
            raise UserCodeError(
                f"{self.name} must return a pandas frame, not {type(result).__name__}.",
                part=self.name,
            )
        if (
            result.index.name in sequences.table_schema.keys
            and result.index.name not in result.columns
        ):
            result = result.reset_index()
        duplicate_names = result.columns[result.columns.duplicated()]
        if len(duplicate_names):
            raise UserCodeError(
                f"{self.name} returns two columns called {duplicate_names[0]}. Rename one.",
                part=self.name,
            )
        return result

    def _compute_row_indexer(
        self, result: Any, inputs: dict[str, np.ndarray], key_names: list[str]
    ) -> np.ndarray | slice:
        """Return the indexer that restores the input's row order after a sort or a merge."""
        row_count = len(next(iter(inputs.values())))
        if all(name in inputs and name in result.columns for name in key_names):
            input_keys = [inputs[name] for name in key_names]
            result_keys = [result[name].to_numpy() for name in key_names]
        else:
            input_keys = [np.arange(row_count)]
            result_keys = [result.index.to_numpy()]
        if all(map(np.array_equal, input_keys, result_keys)):
            return slice(None)
        if len(result) == row_count:
            with contextlib.suppress(TypeError):  # Keys of mixed types cannot be sorted.
                order = np.lexsort(result_keys)[np.argsort(np.lexsort(input_keys))]
                if all(map(np.array_equal, input_keys, (keys[order] for keys in result_keys))):
                    return order
        raise UserCodeError(
            f"{self.name} must return the rows that it is given, with their id or their index. "
            f"It got {row_count:,} rows and returned {len(result):,}.",
            part=self.name,
        )


def _are_expressions(items: Any) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, pl.Expr) for item in items)


def _cast_numeric(expression: pl.Expr, frame: pl.LazyFrame, dtype: type[pl.DataType]) -> pl.Expr:
    """Cast within the query, so that no chunk is materialized in float64. Flags stay int8."""
    result_dtypes = frame.select(expression).collect_schema().dtypes()
    if all(item.is_numeric() and item != pl.Int8 for item in result_dtypes):
        return expression.cast(dtype)
    return expression


def _list_data_columns(sequences: Sequences) -> set[str]:
    """Return the columns that features can read, except temporal ones and non-input keys."""
    table_schema = sequences.table_schema
    key_names = {table_schema.id, table_schema.sequence, table_schema.order, table_schema.group}
    temporal_names = {name for name, dtype in sequences.steps.schema.items() if dtype.is_temporal()}
    return set(sequences.columns) - (key_names - set(table_schema.inputs)) - temporal_names


def _read_with_pandas_dtype(sequences: Sequences, name: str) -> np.ndarray:
    """Return a column, with flags and integer constants as int64: `get_dummies` gives R_20."""
    values = sequences[name]
    is_integer = name in sequences.table_schema.constant_inputs and (values % 1 == 0).all()
    return values.astype(np.int64) if is_integer or values.dtype == np.int8 else values


def _are_close(values: np.ndarray, original: np.ndarray) -> bool:
    if original.dtype == object:
        return False
    return np.allclose(values, original, rtol=1e-6, atol=0, equal_nan=True)


@contextlib.contextmanager
def _explain_missing_targets(sequences: Sequences) -> Iterator[None]:
    """Extend a part's error with an explanation if its cause is the lookup of a target column."""
    try:
        yield
    except VentError as error:
        cause = str(error.__cause__).partition("valid columns")[0]
        for name in sequences.table_schema.outputs:
            if any(f"{prefix}{name}" in cause for prefix in ("'", '"', ": ")):
                message = f"{error} Features never see {name}, which the test rows lack."
                raise type(error)(message, **vars(error)) from error.__cause__
        raise
