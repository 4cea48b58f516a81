"""Joins the rows of two tables on the keys that both have, then by position within a sequence."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from vent.runtime.errors import DataError
from vent.submissions.errors import (
    ExtraRowsError,
    KeyConflictError,
    MissingRowsError,
    SequenceLengthError,
)
from vent.submissions.prediction_arrays import ROUNDING_TOLERANCE
from vent.tables import Column, Table, parse_table, select_column
from vent.tables.columns import TableFormat
from vent.tables.errors import DuplicateKeyError, MissingColumnsError
from vent.tables.locations import RowLocator
from vent.tables.rounding import estimate_rounding_error
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences
from vent.tables.task_table import get_column_rule, parse_keys, validate_unique_ids

MISSING_INDEX = -1  # the index of a row that the other table lacks


@dataclass(frozen=True)
class RowKeys:
    """The key columns and file indices of one table's rows."""

    table_schema: TableSchema
    source: str  # the table's name, for messages
    columns: dict[str, pl.Series]  # those of `get_key_names` that it has, joined and parsed
    file_indices: np.ndarray  # (rows,): each row's index in its file
    locator: RowLocator | None = None  # if the keys were read on their own

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> "RowKeys":
        table_schema = sequences.table_schema
        columns = {name: sequences.get_column(name) for name in _list_key_columns(table_schema)}
        columns |= _parse_key_columns(table_schema, columns, RowLocator(sequences.source))
        file_indices = sequences.file_row_indices
        if file_indices is None:
            file_indices = np.arange(len(sequences.scored))
        return cls(table_schema, sequences.source, columns, file_indices)

    def __len__(self) -> int:
        return len(self.file_indices)

    def format_first_key(self, mask: np.ndarray) -> str:
        """Return the smallest key among the rows in (rows,) `mask`, as in "id 17"."""
        names = [name for name in self.table_schema.keys if name in self.columns]
        if not names:
            names = list(self.columns)
        if not names:
            return f"row index {self.file_indices[mask].min()}"
        keys = pl.DataFrame([self.columns[name] for name in names]).filter(mask)
        return _format_key(keys.sort(pl.all()).row(0, named=True))


def get_key_names(table_schema: TableSchema) -> list[str]:
    """Return the id, sequence and order columns, and for a positional task the row index."""
    return list(dict.fromkeys([*_list_key_columns(table_schema), *table_schema.keys]))


def _list_key_columns(table_schema: TableSchema) -> list[str]:
    columns_by_key = table_schema.columns_by_key
    return [*columns_by_key["id"], *columns_by_key["sequence"], *columns_by_key["order"]]


def _parse_key_columns(
    table_schema: TableSchema, columns: dict[str, pl.Series], locator: RowLocator
) -> dict[str, pl.Series]:
    keys, _ = parse_keys(table_schema, columns, locator)
    return {series.name: series for series in keys.values()}


def read_keyed_table(
    table: Table,
    table_schema: TableSchema,
    rules: list[Column],
    column_filter: Callable[[str], bool] | None = None,
    table_format: TableFormat | None = None,
) -> tuple[RowKeys, pl.DataFrame]:
    """Return a table's keys, and a frame of the key columns and of the requested columns.

    By default the table is one of predictions, which are written in UTF-8 with plain numbers.
    """
    names = get_key_names(table_schema)
    key_rules = {
        name: replace(get_column_rule(table_schema, name), optional=True) for name in names
    }
    if table_schema.is_positional:
        key_rules[table_schema.keys[0]] = Column(table_schema.keys[0], "integer", 0, optional=True)
    all_rules = [*key_rules.values(), *(rule for rule in rules if rule.name not in names)]
    table_format = table_format or TableFormat(table_schema.missing)
    parsed = parse_table(table, all_rules, table_format, column_filter=column_filter)
    frame, locator = parsed.frame, parsed.locator
    columns = {name: frame.get_column(name) for name in names if name in frame}
    columns |= _parse_key_columns(table_schema, columns, locator)
    if table_schema.id in columns:
        validate_unique_ids(table_schema, columns[table_schema.id], locator)
    return RowKeys(table_schema, locator.source, columns, np.arange(frame.height), locator), frame


def align_rows(
    reference: RowKeys, other: RowKeys, scored_mask: np.ndarray, *, allow_extra: bool = False
) -> np.ndarray:
    """Return (reference rows,): the index of each row in `other`, or MISSING_INDEX.

    Args:
        reference: The table whose rows are looked up.
        other: The table in which they are looked up.
        scored_mask: (reference rows,). In a join by position, `other` may hold only these rows.
        allow_extra: Accept ids or whole sequences in `other` that `reference` lacks.
    """
    table_schema = reference.table_schema
    shared_names = [name for name in reference.columns if name in other.columns]
    step_keys = [name for name in (table_schema.sequence, table_schema.order) if name]
    if table_schema.id in shared_names:
        indices = _join_on_keys(reference, other, [table_schema.id])
        for name in step_keys:
            if name in shared_names:
                _require_equal_key(reference, other, indices, name)
    elif table_schema.order and set(step_keys) <= set(shared_names):
        indices = _join_on_keys(reference, other, step_keys)
    elif table_schema.sequence in shared_names:
        indices = _join_by_position(reference, other, scored_mask, table_schema.sequence)
    elif not table_schema.is_positional:
        name, source = next(
            (name, keys.source)
            for keys in (other, reference)
            for name in table_schema.keys
            if name not in keys.columns
        )
        raise MissingColumnsError(
            f"Cannot use {source}: {name} is missing from its columns.",
            source=source,
            column=name,
            missing=[name],
        )
    elif table_schema.keys[0] in {*reference.columns, *other.columns}:
        indices = _join_on_keys(_add_row_index(reference), _add_row_index(other), table_schema.keys)
        if table_schema.keys[0] not in reference.columns:
            allow_extra = False
    else:
        indices = _join_by_position(reference, other, scored_mask, None)

    is_extra = np.ones(len(other), bool)
    is_extra[indices[indices != MISSING_INDEX]] = False
    if is_extra.any() and not allow_extra:
        extra_count = int(is_extra.sum())
        first_key = other.format_first_key(is_extra)
        raise ExtraRowsError(
            f"Cannot join {other.source} to {reference.source}: it has {extra_count:,} "
            f"{_get_row_noun(table_schema)} too many (the first is {first_key}).",
            source=other.source,
            row_count=extra_count,
            first_key=first_key,
        )
    return indices


def find_required_rows(
    reference: RowKeys, other: RowKeys, indices: np.ndarray, required_mask: np.ndarray
) -> np.ndarray:
    """Return the `indices` in `required_mask`, (reference rows,). None may be MISSING_INDEX."""
    is_missing = required_mask & (indices == MISSING_INDEX)
    if is_missing.any():
        missing_count = int(is_missing.sum())
        first_key = reference.format_first_key(is_missing)
        raise MissingRowsError(
            f"Cannot join {other.source} to {reference.source}: it lacks {missing_count:,} "
            f"{_get_row_noun(reference.table_schema)} (the first is {first_key}).",
            source=other.source,
            row_count=missing_count,
            first_key=first_key,
            first_order_value=_find_order_cutoff(reference, is_missing, indices != MISSING_INDEX),
        )
    return indices[required_mask]


def _find_order_cutoff(keys: RowKeys, missing_mask: np.ndarray, present_mask: np.ndarray) -> object:
    """Return the first `order` of the present rows if all missing rows precede it, or else None."""
    if keys.table_schema.order not in keys.columns or not present_mask.any():
        return None
    order = keys.columns[keys.table_schema.order]
    sort_keys = order.alias("").to_physical().to_numpy()
    first_index = np.flatnonzero(present_mask)[sort_keys[present_mask].argmin()]
    if sort_keys[missing_mask].max() < sort_keys[first_index]:
        return order[int(first_index)]
    return None


def _format_key(values_by_name: dict[str, object]) -> str:
    return " with ".join(f"{name} {value}" for name, value in values_by_name.items())


def _get_row_noun(table_schema: TableSchema) -> str:
    return "ids" if table_schema.id else "rows"


def _add_row_index(keys: RowKeys) -> RowKeys:
    name = keys.table_schema.keys[0]
    return replace(keys, columns={name: pl.Series(name, keys.file_indices)} | keys.columns)


def _join_on_keys(reference: RowKeys, other: RowKeys, names: list[str]) -> np.ndarray:
    """Return (reference rows,): the index of the row of `other` with equal columns `names`."""
    pairs = [_cast_to_common_type(reference, other, name) for name in names]
    left, right = (
        pl.DataFrame({f"key{index}": series for index, series in enumerate(side)})
        for side in zip(*pairs, strict=True)
    )
    table_schema = reference.table_schema
    allows_ties = table_schema.order in names and not table_schema.id
    for keys, frame in ((reference, left), (other, right)):
        if names != [table_schema.id] and frame.n_unique() < frame.height:
            if allows_ties:
                return _look_up_rows(_add_tie_rank(reference, left), _add_tie_rank(other, right))
            values = pl.DataFrame([keys.columns[name] for name in names])
            row = values.filter(frame.is_duplicated()).row(0, named=True)
            raise DuplicateKeyError(
                f"Cannot join {other.source} to {reference.source}: {_format_key(row)} is repeated "
                f"in {keys.source}.",
                source=keys.source,
                column=names[-1],
            )
    if left.equals(right):
        return np.arange(left.height)
    return _look_up_rows(left, right)


def _add_tie_rank(keys: RowKeys, frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, whose last column is the order, with the rank of each row among its ties.

    Ties have the file's order, or its reverse in a file that is newest first.
    """
    file_indices = keys.file_indices.astype(np.int64)
    intervals = np.diff(frame.to_series(-1).to_numpy()[np.argsort(file_indices)])
    if np.count_nonzero(intervals < 0) > np.count_nonzero(intervals > 0):
        file_indices = -file_indices
    tie_rank = pl.col("tie_rank").rank("ordinal").over(frame.columns)
    return frame.with_columns(tie_rank=file_indices).with_columns(tie_rank)


def _look_up_rows(left: pl.DataFrame, right: pl.DataFrame) -> np.ndarray:
    """Return (left rows,): the index of the equal row in `right`, or MISSING_INDEX."""
    joined = left.join(right.with_row_index(), left.columns, "left", maintain_order="left")
    return joined["index"].cast(pl.Int64).fill_null(MISSING_INDEX).to_numpy()


def _require_equal_key(reference: RowKeys, other: RowKeys, indices: np.ndarray, name: str) -> None:
    """Raise if rows with equal ids differ in the column `name`. An order may be rounded."""
    table_schema = reference.table_schema
    left, right = _cast_to_common_type(reference, other, name)
    rows = np.flatnonzero(indices != MISSING_INDEX)
    rows = rows[(left.gather(rows) != right.gather(indices[rows])).fill_null(True).to_numpy()]
    if name == table_schema.order and left.dtype.is_float():
        expected, actual = left.to_numpy()[rows], right.to_numpy()[indices[rows]]
        tolerance = ROUNDING_TOLERANCE * np.maximum(
            estimate_rounding_error(expected), estimate_rounding_error(actual)
        )
        rows = rows[~(np.abs(expected - actual) <= tolerance)]
    if rows.size:
        reference_index = int(rows[0])
        other_index = int(indices[reference_index])
        first_key = f"{table_schema.id} {reference.columns[table_schema.id or ''][reference_index]}"
        raise KeyConflictError(
            f"Cannot join {other.source} to {reference.source}: {first_key} has {name} "
            f"{other.columns[name][other_index]}; expected "
            f"{reference.columns[name][reference_index]}. {name} differs on {rows.size:,} ids.",
            source=other.source,
            column=name,
            row_count=rows.size,
            first_key=first_key,
        )


def _join_by_position(
    reference: RowKeys, other: RowKeys, scored_mask: np.ndarray, sequence: str | None
) -> np.ndarray:
    """Pair the k-th rows of each sequence. Without `sequence`, each table is one sequence."""
    if sequence:
        left_ids, right_ids = _cast_to_common_type(reference, other, sequence)
    else:
        left_ids, right_ids = (pl.zeros(len(keys), eager=True) for keys in (reference, other))
    left = _build_position_frame(reference, left_ids).with_columns(scored=scored_mask)
    right = _build_position_frame(other, right_ids)
    lengths = (
        left.with_row_index()
        .group_by("sequence", maintain_order=True)
        .agg(pl.col("index").first(), pl.col("scored").sum(), expected=pl.len())
        .join(right.group_by("sequence").agg(actual=pl.len()), "sequence", maintain_order="left")
    )
    length_conflicts = lengths.filter(pl.col("actual") != pl.col("expected"))
    if length_conflicts.is_empty():
        include_mask = np.ones(len(reference), bool)
    elif (lengths["actual"] == lengths["scored"]).all():
        include_mask = scored_mask
    else:
        conflict = length_conflicts.row(0, named=True)
        sequence_id = None
        subject = "it"
        if sequence:
            sequence_id = reference.columns[sequence][conflict["index"]]
            subject = f"{sequence} {sequence_id}"
        raise SequenceLengthError(
            f"Cannot join {other.source} to {reference.source}: {subject} has "
            f"{conflict['actual']:,} rows; expected {conflict['expected']:,}.",
            source=other.source,
            sequence_id=sequence_id,
            length=conflict["actual"],
            expected_length=conflict["expected"],
        )
    position = pl.col("file_index").rank("ordinal").over("sequence").alias("position")
    indices = np.full(len(reference), MISSING_INDEX)
    indices[include_mask] = _look_up_rows(
        left.filter(include_mask).select("sequence", position), right.select("sequence", position)
    )
    return indices


def _build_position_frame(keys: RowKeys, sequence_ids: pl.Series) -> pl.DataFrame:
    """Return each row's `sequence`, and the `file_index` that orders the rows within it."""
    table_schema = keys.table_schema
    frame = pl.DataFrame({"sequence": sequence_ids, "file_index": keys.file_indices})
    if table_schema.is_positional and table_schema.keys[0] in keys.columns:
        return frame.with_columns(file_index=keys.columns[table_schema.keys[0]])
    if table_schema.order in keys.columns:
        sort_keys = keys.columns[table_schema.order].alias("").to_physical()
        steps = frame.with_columns(order=sort_keys).sort("file_index")
        if steps.select((select_column("order").diff().over("sequence") < 0).any()).item():
            raise DataError(
                f"Cannot join {keys.source} by position, as its rows are not sorted by "
                f"{table_schema.order} within each {table_schema.noun}. Both tables need "
                f"the {table_schema.id or table_schema.order} column.",
                source=keys.source,
                column=table_schema.order,
            )
    return frame


def _cast_to_common_type(
    reference: RowKeys, other: RowKeys, name: str
) -> tuple[pl.Series, pl.Series]:
    """Return both tables' column `name` in one type, whichever formats they were read from."""
    left, right = reference.columns[name].alias(""), other.columns[name].alias("")
    if left.dtype.is_integer() and right.dtype.is_integer():
        return left.cast(pl.Int64), right.cast(pl.Int64)
    if left.dtype.is_numeric() and right.dtype.is_numeric():
        return left.cast(pl.Float64), right.cast(pl.Float64)
    if name == reference.table_schema.order:
        return _convert_time_to_int(left), _convert_time_to_int(right)
    if left.dtype == right.dtype:
        return left, right
    return left.cast(pl.String).str.strip_suffix(".0"), right.cast(pl.String).str.strip_suffix(".0")


def _convert_time_to_int(times: pl.Series) -> pl.Series:
    """Return times as integers, in microseconds, or in nanoseconds for a time of day."""
    if times.dtype == pl.Date:
        times = times.cast(pl.Datetime)
    if isinstance(times.dtype, pl.Datetime):
        times = times.dt.cast_time_unit("us")
    return times.to_physical().cast(pl.Int64, strict=False)
