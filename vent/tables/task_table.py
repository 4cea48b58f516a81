"""Reads the columns of a table by a task's schema, and parses the task's keys."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import polars as pl

from vent.runtime.errors import DataError, format_command
from vent.tables.columns import Column, ColumnKind, ColumnType
from vent.tables.errors import DuplicateKeyError, InvalidValueError, MissingColumnsError
from vent.tables.joined_columns import join_keys
from vent.tables.locations import RowLocator
from vent.tables.ordering import parse_order
from vent.tables.reader import ParsedTable, parse_table
from vent.tables.schema import EXPRESSION_KEYS, TableSchema
from vent.tables.sources import Table


def get_column_rule(
    table_schema: TableSchema, name: str, other_types: Mapping[str, ColumnType] = {}
) -> Column:
    """Return the declaration of the task's column `name`, or of one in `other_types`."""
    for rule in table_schema.rules:
        if rule.name == name:
            return rule
    keys = set(table_schema.keys_by_column.get(name, ()))
    stored_type = (table_schema.column_types or {}).get(name) or other_types.get(name)
    is_operand = not keys.isdisjoint(("inputs", *EXPRESSION_KEYS))
    kind: ColumnKind
    if "order" in keys:  # A time such as 01022024 would lose a digit as a number.
        kind = "text" if table_schema.time_format and not is_operand else "order"
    elif name in table_schema.categorical and name not in table_schema.outputs:
        kind = "key" if keys & {"id", "sequence", "group"} else "code"
        stored_type = stored_type or ColumnType("text")
    elif keys & {"id", "sequence"} or ("group" in keys and not is_operand):
        kind = "key"
    elif name in table_schema.categorical or name in table_schema.classes:
        kind = "text"
    elif stored_type:
        kind = "number" if stored_type.kind == "number" else "text"
    else:
        kind = "any"
    return Column(
        name,
        kind,
        nullable=kind not in ("order", "key") and "group" not in keys,
        is_target=name in table_schema.outputs,
        stored_type=stored_type,
    )


def parse_task_table(
    table_schema: TableSchema,
    table: Table,
    columns: Sequence[Column],
    column_filter: Callable[[str], bool] | None = None,
) -> ParsedTable:
    """Return `parse_table` in the task's format, with errors that name the column's role."""
    with _name_column_role(table_schema):
        return parse_table(table, columns, table_schema.table_format, column_filter=column_filter)


def parse_keys(
    table_schema: TableSchema, columns: Mapping[str, pl.Series], locator: RowLocator
) -> tuple[dict[str, pl.Series], ColumnType | None]:
    """Return the task's `id`, `sequence`, `group` and `order` by key, and the type of `order`.

    A key is omitted if `columns` lacks any of its columns. `order` is numbers or times.
    """
    values_by_key = {}
    order_type = None
    for key in ("id", "sequence", "group", "order"):
        name, part_names = getattr(table_schema, key), table_schema.columns_by_key[key]
        if not name or not all(part_name in columns for part_name in part_names):
            continue
        parts = [columns[part_name] for part_name in part_names]
        if key == "order":
            stored_type = (table_schema.column_types or {}).get(name)
            time_format = table_schema.time_format
            with _name_column_role(table_schema):
                values, order_type = parse_order(name, parts, stored_type, time_format, locator)
        else:
            values = join_keys(parts) if len(parts) > 1 else parts[0]
        values_by_key[key] = values.alias(name)
    return values_by_key, order_type


def validate_unique_ids(table_schema: TableSchema, ids: pl.Series, locator: RowLocator) -> None:
    """Raise DuplicateKeyError if a value of the task's `id` is repeated."""
    if ids.dtype.is_integer():
        values = ids.to_numpy()
        if np.all(values[1:] > values[:-1]):
            return
    is_distinct = ids.alias("").is_first_distinct()
    if not is_distinct.all():
        index = (~is_distinct).arg_true()[0]
        message = f"{ids.name} {ids[index]} is repeated; it must be unique"
        if not table_schema.has_fixed_schema:
            message += f". The task names {ids.name} in `id`"
        column = table_schema.keys[-1]
        raise locator.build_error(DuplicateKeyError, index, message, column=column)


@contextmanager
def _name_column_role(table_schema: TableSchema) -> Iterator[None]:
    try:
        yield
    except (MissingColumnsError, InvalidValueError) as error:
        error.args = (error.args[0] + _describe_column_role(table_schema, error),)
        raise


def _describe_column_role(table_schema: TableSchema, error: DataError) -> str:
    """Return a message suffix that relates `error.column` to the task. It may be empty."""
    if table_schema.has_fixed_schema:
        if isinstance(error, MissingColumnsError) and table_schema.sequence in error.missing:
            command = format_command("init", sequence="COLUMN", target="COLUMN")
            return f" If this is not the {table_schema.name}'s data, describe it with {command}."
        return ""
    keys = table_schema.keys_by_column.get(error.column or "")
    return f" The task names {error.column} in `{keys[0]}`." if keys else ""
