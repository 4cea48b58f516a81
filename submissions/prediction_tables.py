"""Reads predictions from an external table, in the order of the rows of a reference table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
import polars as pl

from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.evaluation.oof import FINAL_PREDICTION
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import ArgumentError, format_option
from vent.submissions.alignment import (
    MISSING_INDEX,
    RowKeys,
    align_rows,
    find_required_rows,
    get_key_names,
    read_keyed_table,
)
from vent.submissions.class_predictions import (
    group_probability_columns,
    has_classes,
    read_class_column,
    validate_probabilities,
)
from vent.submissions.errors import LabelsAsPredictionsError, NonFinitePredictionError
from vent.submissions.prediction_arrays import are_labels, compute_invalid_mask
from vent.submissions.prediction_columns import (
    find_candidate_columns,
    is_candidate_column,
    normalize_column_names,
    select_prediction_columns,
)
from vent.tables import (
    Column,
    Table,
    get_table_name,
    normalize_column_name,
    read_header,
    read_table,
)
from vent.tables.classes import encode_classes, find_classes
from vent.tables.schema import TableSchema


@dataclass(frozen=True)
class _CandidateColumns:
    """The columns of a table that could hold predictions. A set of probabilities counts as one."""

    keys: RowKeys
    frame: pl.DataFrame
    header: list[str]  # the names of all the columns but the keys
    probability_columns: dict[str, dict[str, str]]  # as from `group_probability_columns`

    def find_filled_columns(self) -> dict[str, bool]:
        """Return whether each candidate holds any number or class, by its name."""
        member_names = _list_member_names(self.probability_columns)
        has_values_by_column = {
            series.name: not np.isnan(_convert_to_floats(series)).all()
            or has_classes(series, self.keys.table_schema)
            for series in self.frame
            if series.name not in self.keys.columns and series.name not in member_names
        }
        return has_values_by_column | dict.fromkeys(self.probability_columns, True)

    def read_values(self, name: str, output: str, indices: np.ndarray) -> np.ndarray:
        """Return (indices, columns of `output`) of the candidate `name`; NaN for a missing row."""
        source = self.keys.source
        task = cast(Task, self.keys.table_schema)
        classes = task.classes.get(output, ())
        row_indices = pl.Series(indices).replace(MISSING_INDEX, None)

        def read_cells(column_name: str) -> pl.Series:
            return self.frame[column_name].alias("").gather(row_indices).alias(column_name)

        columns_by_class = self.probability_columns.get(name, {})
        if classes and columns_by_class.keys() == set(classes):
            columns = [read_cells(columns_by_class[class_name]) for class_name in classes]
            probabilities = np.column_stack(list(map(_convert_to_floats, columns)))
            validate_probabilities(probabilities, name, source)
            return probabilities
        if name not in self.frame:  # It holds the probabilities of another target's classes.
            return np.full((len(indices), 1), np.nan)
        if classes:
            return read_class_column(read_cells(name), task, output, source)
        return _convert_to_floats(read_cells(name))[:, None]


def read_table_predictions(
    table: Table,
    reference: RowKeys,
    scored_mask: np.ndarray,
    required_mask: np.ndarray,
    selector: str | None,
    labels: np.ndarray | None,
    *,
    allow_extra: bool = False,
    allow_missing: bool = False,
    prefer_classes: bool = False,
) -> np.ndarray:
    """Return (required rows, prediction columns).

    An absent auxiliary output is 0, or has equal probabilities. Both masks are (reference rows,).
    `scored_mask` and `allow_extra` are passed to `align_rows`. If a target has both a column of
    classes and probabilities, the latter are read unless `prefer_classes` is true.
    """
    table_schema = reference.table_schema
    candidates = _read_candidate_columns(table, table_schema, selector, prefer_classes)
    keys = candidates.keys
    indices = align_rows(reference, keys, scored_mask, allow_extra=allow_extra)
    column_by_output = select_prediction_columns(
        keys.source,
        table_schema,
        candidates.find_filled_columns(),
        selector,
        [*keys.columns, *candidates.header],
    )
    if allow_missing:
        indices = indices[required_mask]
    else:
        indices = find_required_rows(reference, keys, indices, required_mask)

    layout = table_schema.output_layout
    predictions = np.zeros((len(indices), layout.width))
    for output, name in column_by_output.items():
        values = candidates.read_values(name, output, indices)
        invalid_mask = np.zeros_like(required_mask)
        invalid_mask[required_mask] = compute_invalid_mask(values, allow_missing).any(axis=1)
        if invalid_mask.any():
            invalid_count = int(invalid_mask.sum())
            first_key = reference.format_first_key(invalid_mask)
            raise NonFinitePredictionError(
                f"Cannot use {keys.source}: {name} is empty, or not a finite number, for "
                f"{invalid_count:,} of the scored ids (the first is {first_key}).",
                source=keys.source,
                column=name,
                row_count=invalid_count,
                first_key=first_key,
            )
        predictions[:, layout.slices[table_schema.outputs.index(output)]] = values
    if selector is None:
        _reject_training_table(candidates, column_by_output, predictions, labels)
    return layout.normalize_probabilities(predictions)


def has_selected_column(table: Table, table_schema: TableSchema, selector: str) -> bool:
    """Return whether `selector`, the value of --column, names predictions in `table`."""
    header = read_header(table)
    names = [*header, *group_probability_columns(header, table_schema)]
    return any(find_candidate_columns(names, selector, table_schema).values())


def add_predicted_classes(
    answer_classes: dict[str, tuple[str, ...]],
    table: Table,
    table_schema: TableSchema,
    selector: str | None,
) -> dict[str, tuple[str, ...]]:
    """Return each output's `answer_classes`, with the further classes that `table` predicts.

    Answers may lack a class of the training table, and a prediction of it is then merely wrong.
    """
    header = read_header(table)
    candidates_by_output = find_candidate_columns(
        _filter_candidates(header, table_schema, selector), selector, table_schema
    )
    classes_by_output = {}
    for output in table_schema.outputs:
        candidates = candidates_by_output.get(output, [])
        classes = answer_classes.get(output, ())
        stages = ("", f"{RAW_PREDICTION}_", f"{FINAL_PREDICTION}_")
        prefixes = [f"{stage}{output}=" for stage in stages]
        names = [
            name.removeprefix(prefix)
            for prefix in prefixes
            for name in header
            if name.startswith(prefix)
        ]
        if classes and not names and len(candidates) == 1:
            names = _read_predicted_classes(table, candidates[0], classes)
        if classes or (names and output in table_schema.auxiliary):
            # The table's spelling of a class takes precedence, as its header must match it.
            is_unlisted = encode_classes(pl.Series(classes, dtype=pl.String), names)[1]
            names += [name for name, flag in zip(classes, is_unlisted, strict=True) if flag]
            classes_by_output[output] = find_classes(
                pl.Series(output, names), get_table_name(table)
            )
    return classes_by_output


def _read_predicted_classes(table: Table, name: str, classes: tuple[str, ...]) -> list[str]:
    """Return the distinct cells of the column `name`; [] if it does not hold such `classes`."""
    rule = Column(name, "text", nullable=True)
    cells = read_table(table, [rule]).to_series().alias("").drop_nulls().unique()
    indices, unknown_mask = encode_classes(cells, classes)
    numbers = cells.filter(unknown_mask).cast(pl.Float64, strict=False)
    has_probabilities = numbers.is_between(0, 1, closed="none").any()
    return [] if has_probabilities or np.isnan(indices).all() else cells.to_list()


def _filter_candidates(
    names: Iterable[str], table_schema: TableSchema, selector: str | None
) -> list[str]:
    key_names = normalize_column_names(get_key_names(table_schema))
    return [
        name
        for name in names
        if normalize_column_name(name) not in key_names
        and is_candidate_column(name, selector, table_schema)
    ]


def _list_member_names(probability_columns: dict[str, dict[str, str]]) -> set[str]:
    return {name for columns in probability_columns.values() for name in columns.values()}


def _read_candidate_columns(
    table: Table, table_schema: TableSchema, selector: str | None, prefer_classes: bool
) -> _CandidateColumns:
    key_names = normalize_column_names(get_key_names(table_schema))
    if selector is not None and normalize_column_name(selector) in key_names:
        raise ArgumentError(
            f"{format_option('--column')} must name a column of predictions; got the key "
            f"{selector}.",
            argument="column",
        )
    header: list[str] = []
    rules = []
    groups = {}
    if table_schema.classes:
        header = [
            name for name in read_header(table) if normalize_column_name(name) not in key_names
        ]
        all_groups = group_probability_columns(header, table_schema)
        groups = {
            name: all_groups[name]
            for name in _filter_candidates(all_groups, table_schema, selector)
            if not (prefer_classes and name in header)
        }
        other_names = [name for name in header if name not in _list_member_names(all_groups)]
        # These are read as text, as a class such as 01 is not a number.
        text_names = _filter_candidates(other_names, table_schema, selector)
        rules = [Column(name, "text", nullable=True) for name in text_names]
    member_names = _list_member_names(groups)

    def record_and_filter_column(name: str) -> bool:
        if name not in header:
            header.append(name)
        if table_schema.classes:
            return name in member_names
        return is_candidate_column(name, selector, table_schema)

    keys, frame = read_keyed_table(
        table, table_schema, rules, column_filter=record_and_filter_column
    )
    return _CandidateColumns(keys, frame, header, groups)


def _convert_to_floats(series: pl.Series) -> np.ndarray:
    """Return (rows,) float64 values, with NaN for a time or for text that is not a number."""
    if series.dtype.is_temporal():
        series = series.cast(pl.String)
    return series.cast(pl.Float64, strict=False).to_numpy()


def _reject_training_table(
    candidates: _CandidateColumns,
    column_by_output: dict[str, str],
    predictions: np.ndarray,
    labels: np.ndarray | None,
) -> None:
    """Raise if the table has further columns, and its target column appears to hold labels."""
    keys = candidates.keys
    table_schema = keys.table_schema
    target = table_schema.targets[0]
    target_column = column_by_output[target]
    other_names = [name for name in candidates.header if name not in column_by_output.values()]
    if not other_names or normalize_column_name(target_column) != normalize_column_name(target):
        return
    if labels is None or target in table_schema.classes:  # Predicted classes may all be right.
        present_names = normalize_column_names([*other_names, *keys.columns])
        is_training_table = normalize_column_names(table_schema.inputs) <= present_names
    else:
        is_training_table = are_labels(predictions, labels, table_schema)
    if is_training_table:
        raise LabelsAsPredictionsError(
            f"{keys.source} looks like training data, not predictions: it has "
            f"{', '.join(other_names)} in addition to {target_column}. If {target_column} holds "
            f"predictions, select it with {format_option('--column')}.",
            source=keys.source,
            column=target_column,
        )
