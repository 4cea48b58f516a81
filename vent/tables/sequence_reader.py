"""Reads a table as a task's sequences, and decides the schema of a training table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from vent.runtime.display import pluralize
from vent.runtime.progress import log_info
from vent.tables.classes import build_unknown_class_error, encode_classes, find_classes
from vent.tables.columns import Column, ColumnType
from vent.tables.directory_source import FILE_NAME_COLUMN, has_recordings
from vent.tables.errors import DuplicateKeyError, InvalidValueError
from vent.tables.expressions import compute_scored_mask, compute_weights
from vent.tables.locations import RowLocator
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences, compute_start_offsets
from vent.tables.series import find_change_indices
from vent.tables.sorting import RowOrder, sort_rows
from vent.tables.sources import Table
from vent.tables.target_copies import find_target_copies
from vent.tables.task_table import (
    get_column_rule,
    parse_keys,
    parse_task_table,
    validate_unique_ids,
)

LabelMode = Literal["required", "partial", "optional", "ignored"]
type Columns = dict[str, pl.Series]  # by name, which polars could take for a pattern


def read_sequences(
    table_schema: TableSchema,
    table: Table,
    labels: LabelMode,
    *,
    other_columns: bool = False,
    other_types: Mapping[str, ColumnType] = {},
) -> Sequences:
    """Read, validate and sort a table.

    If `table_schema` has no column types, `table` is the training table, and the result's
    `table_schema` has the types and the classes that it decides.

    Args:
        table_schema: The roles of the columns.
        table: A path, or a pandas or polars frame.
        labels: "required" requires the target columns. "partial" also allows empty cells in those
            of a built-in task. "optional" reads them if present, with NaN for an unknown
            class or an invalid label of a built-in task. "ignored" omits them.
        other_columns: Also read the undeclared columns, for user-defined features. Copies of a
            target are omitted.
        other_types: The types of undeclared columns that a run reads. Each is read if present.
    """
    is_training = table_schema.column_types is None and not table_schema.has_fixed_schema
    if is_training and not table_schema.sequence and has_recordings(table):
        table_schema = replace(table_schema, sequence=FILE_NAME_COLUMN)
    columns, column_types, locator = _read_columns(
        table_schema, table, labels, other_columns, other_types
    )
    keys, order_type = parse_keys(table_schema, columns, locator)
    if is_training:
        if table_schema.order and order_type and order_type != ColumnType("number"):
            column_types[table_schema.order] = order_type
        classes = {
            name: find_classes(columns[name], locator.source)
            for name in table_schema.outputs
            if name in columns and columns[name].dtype == pl.String
        }
        table_schema = replace(table_schema, column_types=column_types, classes=classes)
    columns |= _encode_class_targets(table_schema, columns, locator, labels)
    columns |= {keys[key].name: keys[key] for key in table_schema.joined_columns if key in keys}
    if table_schema.is_positional:
        row_count = len(next(iter(columns.values())))
        columns[table_schema.keys[0]] = pl.int_range(row_count, eager=True)
    if "id" in keys:
        validate_unique_ids(table_schema, keys["id"], locator)

    row_order = sort_rows(keys.get("sequence"), keys.get("order"), keys.get("id"))
    frame = pl.DataFrame(columns)
    del columns, keys  # Sorting would otherwise keep two copies of each column.
    if row_order.indices is not None:
        frame = frame[row_order.indices]
    locator = locator.reorder(row_order.indices)
    _check_row_order(table_schema, frame, row_order, locator)
    return _build_sequences(table_schema, frame, row_order, locator, labels)


def _read_columns(
    table_schema: TableSchema,
    table: Table,
    labels: LabelMode,
    other_columns: bool,
    other_types: Mapping[str, ColumnType],
) -> tuple[Columns, dict[str, ColumnType], RowLocator]:
    """Return the validated columns in file order. See `read_sequences` for the arguments."""
    rules = _declare_columns(table_schema, labels, other_types)
    if not other_columns:
        parsed = parse_task_table(table_schema, table, list(rules.values()))
        return parsed.frame.to_dict(), parsed.column_types, parsed.locator

    excluded_names: set[str] = set()
    if labels == "ignored":  # The targets are read only to detect their copies.
        excluded_names.update(table_schema.outputs)
        for name in table_schema.outputs:
            rules[name] = Column(name, optional=True, nullable=True, lenient=True)
    for name, stored_type in (table_schema.column_types or {}).items():
        if stored_type.kind == "text":
            rules.setdefault(name, Column(name, "raw", optional=True, stored_type=stored_type))
    parsed = parse_task_table(table_schema, table, list(rules.values()), lambda _: True)
    excluded_names |= find_target_copies(table_schema, parsed.frame, set(rules))
    columns = {series.name: series for series in parsed.frame if series.name not in excluded_names}
    return columns, parsed.column_types, parsed.locator


def _declare_columns(
    table_schema: TableSchema, labels: LabelMode, other_types: Mapping[str, ColumnType]
) -> dict[str, Column]:
    """Return the declarations of the columns to read in the mode `labels`."""
    is_training = labels == "required"
    training_only_keys = ("by", "group", "weight", "score_weight")
    rules: dict[str, Column] = {}
    for key in ("id", "sequence", "inputs", "order", "scored", *training_only_keys):
        is_optional = key in training_only_keys and not is_training
        is_lenient = key in ("weight", "score_weight") and labels == "ignored"
        for name in table_schema.columns_by_key[key]:
            if name not in rules:
                rule = get_column_rule(table_schema, name, other_types)
                rules[name] = replace(rule, optional=is_optional, lenient=is_lenient)
    for name in other_types.keys() - rules.keys():
        rules[name] = replace(get_column_rule(table_schema, name, other_types), optional=True)
    if labels != "ignored":
        is_optional = labels == "optional"
        for name in table_schema.outputs:
            rule = get_column_rule(table_schema, name)
            rules[name] = replace(
                rule,
                nullable=rule.nullable or not is_training,
                optional=is_optional,
                lenient=is_optional and table_schema.has_fixed_schema,
            )
    return rules


def _encode_class_targets(
    table_schema: TableSchema, columns: Columns, locator: RowLocator, labels: LabelMode
) -> Columns:
    """Return the labels of each class target as class indices."""
    encoded_columns = {}
    for name, classes in table_schema.classes.items():
        if name in columns:
            indices, unknown_mask = encode_classes(columns[name], classes)
            if unknown_mask.any() and labels != "optional":
                index = int(unknown_mask.argmax())
                raise build_unknown_class_error(columns[name], index, classes, locator)
            encoded_columns[name] = pl.Series(name, indices)
    return encoded_columns


def _check_row_order(
    table_schema: TableSchema, frame: pl.DataFrame, row_order: RowOrder, locator: RowLocator
) -> None:
    """Log where the file decides the order of rows, and raise if neither it nor `order` does."""
    name = table_schema.order
    if not name or table_schema.has_fixed_schema:
        return
    order = frame.get_column(name)
    if row_order.backward_index is not None:
        source, row_number = locator.locate(row_order.backward_index)
        log_info(
            f"{name} goes back to {order[row_order.backward_index]} on row {row_number} of "
            f"{source}. The file is otherwise in order, so its order is kept."
        )
    tied_indices = row_order.tied_indices
    if len(tied_indices) == 0 or table_schema.id:
        return
    index = int(tied_indices[0])
    remedy = "If they belong to different sequences, name the column that tells them apart in"
    is_mostly_tied = 2 * len(np.union1d(tied_indices - 1, tied_indices)) > frame.height
    if is_mostly_tied and not row_order.is_file_order:
        raise locator.build_error(
            DuplicateKeyError,
            index,
            f"{name} {order[index]} is repeated, as on most rows, and the file is not in order. "
            f"{remedy} `sequence`; otherwise name an `id` that orders them",
            column=name,
        )
    source, row_number = locator.locate(index)
    log_info(
        f"{name} repeats on {pluralize(len(tied_indices), 'row')} of {source}, first as "
        f"{order[index]} on row {row_number}. Tied rows keep the file's order. {remedy} `sequence`."
    )


def _build_sequences(
    table_schema: TableSchema,
    frame: pl.DataFrame,
    row_order: RowOrder,
    locator: RowLocator,
    labels: LabelMode,
) -> Sequences:
    """Return the sequences of a sorted `frame`."""
    starts = np.array([0, frame.height])
    if table_schema.sequence:
        lengths = frame.get_column(table_schema.sequence).alias("").rle().struct.field("len")
        starts = compute_start_offsets(lengths.to_numpy())
    scored_mask = compute_scored_mask(table_schema, frame, locator.source)
    weights = score_weights = None
    if labels != "ignored":
        weights = compute_weights(table_schema, "weight", frame, scored_mask, locator)
        score_weights = compute_weights(table_schema, "score_weight", frame, scored_mask, locator)
    constants = {
        name: _extract_constant(table_schema, frame, name, starts, locator)
        for name in (table_schema.sequence, *table_schema.constant_inputs, table_schema.group)
        if name and name in frame
    }
    clock = row_order.clock
    return Sequences(
        table_schema,
        locator.source,
        starts,
        pl.DataFrame([series for series in frame if series.name not in constants]),
        constants,
        scored_mask,
        weights,
        row_order.indices,
        row_score_weights=score_weights,
        times=clock.values if clock and clock.is_time else None,
    )


def _extract_constant(
    table_schema: TableSchema,
    frame: pl.DataFrame,
    name: str,
    starts: np.ndarray,
    locator: RowLocator,
) -> pl.Series:
    """Return (sequences,): the value of the column `name`, which must be constant in each."""
    series = frame.get_column(name)
    invalid_indices = np.setdiff1d(find_change_indices(series), starts, assume_unique=True)
    if invalid_indices.size == 0:
        return series[starts[:-1]]

    index = int(invalid_indices[0])
    previous_value = str(series[index - 1]).removesuffix(".0")
    value = str(series[index]).removesuffix(".0")
    sequence_text = "its only sequence"
    if table_schema.sequence:
        sequence_text = f"{table_schema.noun} {frame.get_column(table_schema.sequence)[index]}"
    column_text = f"the `group` {name}" if name == table_schema.group else name
    message = (
        f"{sequence_text} has {name} {previous_value} and {value}, but {column_text} must be "
        f"constant within a {table_schema.noun}"
    )
    raise locator.build_error(InvalidValueError, index, message, column=name, value=value)
