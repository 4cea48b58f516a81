"""Reads one row of plain numbers and empty cells, in a fraction of the time of `read_sequences`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from vent.tables.columns import MAX_INTEGER, Column, ColumnType
from vent.tables.expressions import compute_scored_mask
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences
from vent.tables.task_table import get_column_rule

SOURCE_NAME = "the row"
INTEGER_TYPES = (int, np.int32, np.int64)
FLOAT_TYPES = (float, np.float64)


class PlainRowReader:
    """Accepts only cells that need no parsing. `read_sequences` reads or rejects any other row."""

    def __init__(
        self, table_schema: TableSchema, other_types: Mapping[str, ColumnType] = {}
    ) -> None:
        """The arguments are those of `read_sequences`."""
        self._table_schema = table_schema
        self._missing_numbers = set(table_schema.table_format.missing_numbers)
        self._rules = {
            name: get_column_rule(table_schema, name, other_types)
            for key in ("id", "sequence", "order", "inputs", "scored")
            for name in table_schema.columns_by_key[key]
        }

    def try_read(self, row: Mapping[str, Any]) -> Sequences | None:
        """Return the row with the task's own columns, or None if it needs `read_sequences`."""
        table_schema = self._table_schema
        if table_schema.joined_columns or not self._rules.keys() <= row.keys():
            return None
        cells = {name: self._convert_cell(row[name], rule) for name, rule in self._rules.items()}
        if None in cells.values():
            return None
        if table_schema.is_positional:
            cells[table_schema.keys[0]] = 0
        steps = pl.DataFrame([cells])
        scored_mask = compute_scored_mask(table_schema, steps, SOURCE_NAME)
        name = table_schema.sequence
        constants = {name: steps.drop_in_place(name)} if name else {}
        return Sequences(table_schema, SOURCE_NAME, np.arange(2), steps, constants, scored_mask)

    def _convert_cell(self, value: Any, rule: Column) -> float | None:
        """Return `value` in the type of its parsed column, or None if it needs parsing."""
        value = np.nan if value is None else value
        is_integer = type(value) in INTEGER_TYPES
        is_number = is_integer or type(value) in FLOAT_TYPES
        if not is_number or rule.is_text or (rule.stored_type and rule.stored_type.unit):
            return None
        if value != value and rule.kind == "number" and rule.nullable:
            return np.nan
        if not abs(value) <= MAX_INTEGER or value in self._missing_numbers:  # NaN fails the first.
            return None
        if rule.kind == "number" and rule.low <= value <= rule.high:
            return float(value)
        if rule.kind == "order":
            return int(value) if value % 1 == 0 else float(value)
        return int(value) if rule.kind == "key" and is_integer else None
