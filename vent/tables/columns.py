"""The declaration of a column: its name, type and valid range."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import polars as pl

MAX_MAGNITUDE = 1e30  # well below the float32 maximum of 3.4e38
MAX_INTEGER = 2**53 - 1  # Cells are parsed as float64, which is exact for integers up to this.

# Spreadsheets evaluate a cell with this prefix as a formula. vent escapes such an id with an
# apostrophe when it writes, and removes the apostrophe when it reads.
FORMULA_PREFIX_PATTERN = r"^[=+\-@\t\r]"
ESCAPED_FORMULA_PATTERN = f"^'({FORMULA_PREFIX_PATTERN.removeprefix('^')})"

# The description of a valid cell in error messages, by column kind.
_KIND_DESCRIPTIONS = {
    "integer": "an integer of up to 15 digits",
    "flag": "0 or 1",
    "key": "a name or a number",
    "text": "valid text",
    "order": "a number, as on the first row",
}


ColumnKind = Literal["number", "integer", "flag", "text", "code", "key", "order", "any", "raw"]
DateOrder = Literal["dmy", "mdy", "ymd"]


class ColumnType(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a column is parsed, as decided over the whole training table. Runs store it."""

    kind: Literal["number", "text", "time", "file_name"]
    decimal_mark: str = "."  # It settles a number such as 1,200 in another table.
    unit: str = ""  # a percent or currency sign
    date_order: DateOrder | None = None  # None if the dates show it, or the table does not
    limits: tuple[int, ...] = ()  # of joined numbers: the exclusive bound of each but the first


@dataclass(frozen=True)
class TableFormat:
    """The keys of a task that describe how the cells of its tables are written."""

    missing: tuple[float | str, ...] = ()
    encoding: str = "utf-8"
    thousands: str | None = None  # empty if no number has a separator; None if that is unknown

    @cached_property
    def missing_texts(self) -> list[str]:
        return [code.strip() for code in self.missing if isinstance(code, str)]

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The numbers in `missing`, including those that are written as text."""
        numbers = []
        for code in self.missing:
            with suppress(ValueError):
                numbers.append(float(code))
        return numbers


DEFAULT_FORMAT = TableFormat()


@dataclass(frozen=True)
class Column:
    """A column to read, and the validation rule for its cells.

    The values of `kind` and their result types:
        number: Float64. True is 1 and false is 0.
        integer: Int64, of up to 15 digits.
        flag: Int8, from 0, 1, true or false.
        text: String without surrounding whitespace, and null where blank.
        key: Int64 if the conversion is lossless for every cell, and otherwise String.
        code: As "text", with one spelling for 1 and 1.0, and null for NA.
        order: Int64 or Float64, a temporal type, or String, which `parse_order` then parses.
        any: As "number" if `is_numeric_text`, and otherwise as "text".
        raw: Float64 if every cell is a plain number, and otherwise String or a temporal type. It
            is not validated.
    """

    name: str
    kind: ColumnKind = "number"
    low: float = -MAX_MAGNITUDE
    high: float = MAX_MAGNITUDE
    float32: bool = False  # Return numbers as Float32.
    optional: bool = False  # The column may be absent.
    nullable: bool = False  # An empty cell becomes NaN, so integers and flags become floats.
    lenient: bool = False  # Any invalid cell becomes NaN.
    is_target: bool = False
    stored_type: ColumnType | None = None  # the type in the training table, if this is another
    hint: str = ""  # appended to the error message for a number outside [low, high]

    @property
    def is_text(self) -> bool:
        """Whether the column is known to be text before it is read."""
        if self.kind in ("key", "raw"):
            return self.stored_type == ColumnType("text")
        return self.kind in ("text", "code")

    @property
    def allows_empty_cells(self) -> bool:
        return self.nullable or self.lenient or self.kind in ("text", "code", "raw")

    @property
    def bounds(self) -> tuple[float, float]:
        """The intersection of [low, high] with the range of `kind`."""
        kind_bounds = {"integer": (-MAX_INTEGER, MAX_INTEGER), "flag": (0, 1)}
        low, high = kind_bounds.get(self.kind, (self.low, self.high))
        return max(low, self.low), min(high, self.high)

    def describe_rule(self, *, is_numeric_cell: bool) -> str:
        """Return the description of a valid cell. Only a numeric cell gets the default range."""
        low, high = self.bounds
        range_text = f"from {low:,.15g} to {high:,.15g}"
        has_custom_range = (self.low, self.high) != (-MAX_MAGNITUDE, MAX_MAGNITUDE)
        if self.kind == "integer" and has_custom_range:
            return f"an integer {range_text}"
        if self.kind in _KIND_DESCRIPTIONS:
            return _KIND_DESCRIPTIONS[self.kind]
        if has_custom_range or is_numeric_cell:
            return f"a number {range_text}"
        return "a number"


def select_column(name: str) -> pl.Expr:
    """Return the column with exactly this `name`. `pl.col` treats `*` and `^a$` as patterns."""
    return pl.selectors.by_name(name).as_expr()
