"""Converts the text or typed cells of a column to validated values."""

import re

import numpy as np
import polars as pl

from vent.tables.classes import normalize_codes
from vent.tables.columns import ESCAPED_FORMULA_PATTERN, MAX_INTEGER, Column, TableFormat
from vent.tables.errors import ENCODING_HINT, UNDECODED_CHARACTER
from vent.tables.number_parser import THOUSANDS_HINT, NumberParser, is_numeric_text
from vent.tables.series import compute_empty_mask, convert_to_text, is_castable_to_text

_MAX_VALUE_LENGTH = 40  # characters of a cell that an error message quotes


class CellParseError(Exception):
    """The first invalid cell of a series. The reader converts its `index` to a row number."""

    def __init__(
        self, series: pl.Series, invalid_mask: np.ndarray, column: Column, hint: str = ""
    ) -> None:
        self.index = int(invalid_mask.argmax())
        self.column_name = column.name
        text = convert_to_text(series.slice(self.index, 1))
        self.value: str | None = text[0] or None
        self.hint = ENCODING_HINT if UNDECODED_CHARACTER in (self.value or "") else hint
        numeric_value = text.cast(pl.Float64, strict=False)[0]
        if self.value is None:
            description = "is empty"
        elif numeric_value is None:
            description = f"holds {repr(self.value)[:_MAX_VALUE_LENGTH]}"
        else:
            description = f"holds {numeric_value:.15g}"
        rule = column.describe_rule(is_numeric_cell=numeric_value is not None)
        super().__init__(f"{column.name} {description}, not {rule}")


class ColumnParser:
    """Parses one column: block by block while it holds numbers, and otherwise as a whole."""

    def __init__(self, column: Column, table_format: TableFormat, *, is_csv: bool) -> None:
        self.column = column
        self.numbers = NumberParser(
            table_format,
            is_measurement=column.kind not in ("integer", "order"),
            has_unit=column.kind in ("number", "any"),
        )
        self._format = table_format
        self._is_csv = is_csv

    def parse_block(self, series: pl.Series) -> np.ndarray | None:
        """Return (rows,) validated numbers, or None if the column requires `parse_column`."""
        kind = self.column.kind
        if kind == "key":
            return _parse_integer_keys(series)
        if kind in ("any", "raw", "order") and series.dtype.is_temporal():
            return None
        values, text_mask = self.numbers.parse(series)
        if kind == "order":
            return values if (np.abs(values) <= MAX_INTEGER).all() else None
        if kind in ("any", "raw") and text_mask.any():
            return None
        if kind == "raw":
            return values
        return _validate_numbers(series, values, text_mask, self.column)

    def parse_column(self, series: pl.Series) -> pl.Series:
        """Return the values of an entire column whose dtype depends on all of its cells."""
        column = self.column
        if column.kind == "raw":
            return series if series.dtype.is_temporal() else self._parse_text(series)
        if column.kind == "order":
            return self._parse_order(series)
        if column.kind == "any" and series.dtype == pl.String:
            # A typed table declares an input to be text, so a majority of codes does not refute it.
            by_majority = self._is_csv or column.is_target
            if is_numeric_text(series, self._format, by_majority=by_majority):
                return pl.Series(_validate_numbers(series, *self.numbers.parse(series), column))

        text = self._parse_text(series)
        self._validate_text(series, text)
        if column.kind == "key":
            if text.has_nulls():
                raise CellParseError(series, text.is_null().to_numpy(), column)
            return text.str.replace(ESCAPED_FORMULA_PATTERN, "$1")
        if series.dtype.is_float():
            text = text.str.strip_suffix(".0").replace("-0", "0")
        return normalize_codes(text) if column.kind == "code" else text

    def _parse_text(self, series: pl.Series) -> pl.Series:
        """Return `series` as strings, with null where blank or, except in a key, `missing`."""
        text = convert_to_text(series.fill_nan(None) if series.dtype.is_float() else series)
        empty_mask = text == ""
        if self._format.missing and self.column.kind != "key":
            empty_mask |= text.is_in(self._format.missing_texts)
            empty_mask |= text.cast(pl.Float64, strict=False).is_in(self._format.missing_numbers)
        return text.set(empty_mask.fill_null(False), None) if empty_mask.any() else text

    def _validate_text(self, series: pl.Series, text: pl.Series) -> None:
        """Raise CellParseError for a nested or binary dtype, or for an undecodable byte."""
        if not is_castable_to_text(series):
            invalid_mask = np.ones(len(series), bool)
        elif self._is_csv:
            is_undecoded = text.str.contains(UNDECODED_CHARACTER, literal=True)
            invalid_mask = is_undecoded.fill_null(False).to_numpy()
        else:
            return
        if invalid_mask.any():
            raise CellParseError(series, invalid_mask, Column(self.column.name, "text"))

    def _parse_order(self, series: pl.Series) -> pl.Series:
        """Return numbers if the first cell is one, and otherwise temporal values or text."""
        if series.dtype.is_temporal():
            return series
        text = convert_to_text(series)
        if not is_numeric_text(text.head(1), self._format, by_majority=True):
            return text
        integers = text.cast(pl.Int64, strict=False)
        if not integers.has_nulls():
            return integers  # Unix time in nanoseconds exceeds the precision of float64.
        return pl.Series(_validate_numbers(series, *self.numbers.parse(series), self.column))


def _parse_integer_keys(series: pl.Series) -> np.ndarray | None:
    """Return (rows,) int64, or None unless every cell round-trips through an integer."""
    if series.dtype.is_integer():
        keys = series.cast(pl.Int64, strict=False)
        return None if keys.has_nulls() else keys.to_numpy()
    # Most keys need no stripping, and the test for that costs as much as the cast.
    values = _cast_integer_text(series.alias("")) if series.dtype == pl.String else None
    return _cast_integer_text(convert_to_text(series)) if values is None else values


def _cast_integer_text(text: pl.Series) -> np.ndarray | None:
    keys = text.cast(pl.Int64, strict=False)
    if keys.has_nulls() or (keys.cast(pl.String) != text).any():
        return None
    return keys.to_numpy()


def _validate_numbers(
    series: pl.Series, values: np.ndarray, text_mask: np.ndarray, column: Column
) -> np.ndarray:
    """Return (rows,) `values` in the dtype of `column`, or raise CellParseError."""
    low, high = column.bounds
    is_integer = column.kind in ("integer", "flag")
    valid_mask = (low <= values) & (values <= high)
    if is_integer:
        valid_mask &= values == np.floor(values)
    if not valid_mask.all():
        invalid_mask = ~valid_mask
        if column.nullable:
            invalid_mask &= text_mask | ~np.isnan(values)
        if invalid_mask.any() and not column.lenient:
            index = int(invalid_mask.argmax())
            hint = _choose_hint(series.slice(index, 1), values[index], text_mask[index], column)
            raise CellParseError(series, invalid_mask, column, hint)
        values = np.where(valid_mask, values, np.nan)
    if is_integer and not (column.nullable or column.lenient):
        return values.astype(np.int8 if column.kind == "flag" else np.int64)
    # Adding zero converts -0.0 to 0.0, so that both have the same fingerprint.
    return values.astype(np.float32 if column.float32 else np.float64, copy=False) + 0


def _choose_hint(cell: pl.Series, value: float, is_text: bool, column: Column) -> str:
    """Return the hint for an invalid `cell`, a series of length 1 that parsed as `value`."""
    if is_text:
        if not column.nullable:  # A built-in task has no keys to set.
            return ""
        if re.search(r"\d[,.'’\s]\d{3}(?!\d)", str(cell[0])):
            return THOUSANDS_HINT
        hint = "if that means an empty cell, list it in `missing`"
        if column.kind == "any":
            hint += "; if the values are categories, list the column in `categorical`"
        return hint
    if np.isnan(value) and not compute_empty_mask(cell)[0]:
        return "that value is listed in `missing`, so it denotes an empty cell"
    low, high = column.bounds
    return column.hint if value < low or value > high else ""
