"""Parses numbers as people write them, and rejects a column whose notation is ambiguous."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from vent.tables.columns import ColumnType, TableFormat
from vent.tables.series import NULL_TOKENS, convert_to_text, is_numeric_or_boolean

MAX_CODE_COUNT = 12  # More distinct integers than this are measurements, and not category codes.
UNIT_PATTERN = r"[%\p{Sc}]"  # a percent or currency sign
THOUSANDS_HINT = "name any separator of thousands in `thousands`"
_BOOLEAN_TOKENS = {"false": "0", "true": "1"}
_SPACES = " \u00a0\u202f"  # Spreadsheets group digits with no-break spaces.
_MARK_NAMES = {".": "point", ",": "comma"}
# A number in any notation, including those that are not parsed, such as <0.1, (5) and 2.5 kg.
_NUMBER_LIKE_PATTERN = (
    rf"(?i)^(?:[<>≤≥=~(+\-−\s\p{{Sc}}]*"
    rf"(?:\d+[.,]?\d*|[.,]\d+|\d{{1,3}}(?:[,.'’{_SPACES}]\d{{3}})+(?:[.,]\d+)?)(?:e[+-]?\d+)?"
    rf"\s*(?:{UNIT_PATTERN}|°[CF]?)?\)?|[+-]?\d+[.,]\d+ \S+|true|false|[+-]?inf)$"
)


class Cell(NamedTuple):
    row_index: int
    text: str


class NotationConflict(NamedTuple):
    cell: Cell
    reason: str  # completes "COLUMN holds TEXT, "


class NumberParser:
    """Parses the blocks of one column, and records the notations that they use.

    A cell has one reading, whatever the other cells hold. `find_conflict` then determines, from the
    whole column, whether that reading is certain.
    """

    def __init__(self, table_format: TableFormat, *, is_measurement: bool, has_unit: bool) -> None:
        """Only a measurement may be a boolean or a code in `missing`."""
        self._format = table_format
        self._is_measurement = is_measurement
        self._has_unit = has_unit
        self._row_count = 0
        # The first cell of each notation. A mark is a point or a comma.
        self.decimal_cells: dict[str, Cell] = {}  # by mark, where it cannot separate thousands
        self._grouped_cells: dict[str, Cell] = {}  # by mark, where it can, as in 1,200
        self._unit_cells: dict[str, Cell] = {}  # by unit, which is empty for a plain number
        self._has_bare_integer = False
        self._has_trailing_zero = False

    @property
    def unit(self) -> str:
        return max(self._unit_cells, default="")

    def parse(self, series: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows,) float64 with NaN for non-numbers, and a (rows,) mask of the text cells."""
        text_mask = np.zeros(len(series), bool)
        units = None
        if is_numeric_or_boolean(series):
            values = series.cast(pl.Float64).to_numpy()
            if "." not in self.decimal_cells and series.dtype.is_float():
                self._record_first(self.decimal_cells, ".", series, values > np.floor(values))
        else:
            series = convert_to_text(series)
            if self._is_measurement and self._format.missing_texts:
                series = series.set(series.is_in(self._format.missing_texts).fill_null(False), None)
            parsed = self._parse_plain(series)
            unparsed_indices = (parsed.is_null() & series.is_not_null()).arg_true()
            if len(unparsed_indices):
                text = series.gather(unparsed_indices).str.to_lowercase()
                text_mask[unparsed_indices] = ~text.is_in(NULL_TOKENS).to_numpy()
            if text_mask.any():
                parsed, units = self._parse_decorated(series)
                text_mask &= parsed.is_null().to_numpy()
            values = parsed.to_numpy()
        if self._is_measurement and self._format.missing_numbers:
            dtype = np.float32 if series.dtype == pl.Float32 else np.float64
            is_missing = np.isin(values, np.array(self._format.missing_numbers, dtype))
            values = np.where(is_missing, np.nan, values)
        self._record_units(series, values, units)
        self._row_count += len(series)
        return values, text_mask

    def find_conflict(
        self, table_marks: Collection[str], stored: ColumnType | None, *, is_regional: bool
    ) -> NotationConflict | None:
        """Return a cell whose value is uncertain, after the last block.

        Args:
            table_marks: The decimal marks that are certain in any column of the table.
            stored: The column's type in the training table, if this is another table.
            is_regional: Whether the file's separator is one that goes with decimal commas.
        """
        cells = self._grouped_cells | self.decimal_cells
        if len(cells) > 1:
            mark = "." if "." not in self.decimal_cells and "," in self.decimal_cells else ","
            other = cells["," if mark == "." else "."]
            return NotationConflict(cells[mark], f"and also {other.text!r}; {THOUSANDS_HINT}")
        if cells and not self.decimal_cells and self._format.thousands is None:
            [(mark, cell)] = cells.items()
            marks = set(table_marks)
            if stored and not marks:
                marks = {stored.decimal_mark}
            # No program writes decimals as both 950 and 12.500.
            is_grouped = is_regional and self._has_bare_integer and self._has_trailing_zero
            if mark not in marks and (marks or mark == "," or is_grouped):
                return NotationConflict(
                    cell,
                    f"whose {_MARK_NAMES[mark]} may separate thousands or decimals; set "
                    f'`thousands` to "{mark}" for thousands, or to "" for decimals',
                )
        if len(self._unit_cells) > 1:
            first, second, *_ = sorted(self._unit_cells.values())
            return NotationConflict(second, f"and also {first.text!r}; write one unit throughout")
        if stored and self.unit not in ("", stored.unit):
            expected = f"values in {stored.unit}" if stored.unit else "plain numbers"
            return NotationConflict(self._unit_cells[self.unit], f"but training had {expected}")
        return None

    def _parse_plain(self, text: pl.Series) -> pl.Series:
        """Return Float64 values, with null for a cell that is not only digits and separators."""
        thousands = self._format.thousands
        if thousands:
            separator = f"[{_SPACES}]" if thousands in _SPACES else re.escape(thousands)
            pattern = rf"^[+-]?[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}}(?:\D|$)"
            # A misplaced separator becomes a letter, so that the cell is not a number.
            ungrouped = text.str.replace_all(separator, "")
            is_grouped = text.str.contains(pattern).fill_null(False)
            text = ungrouped.zip_with(is_grouped, text.str.replace(separator, "x"))
        values = text.cast(pl.Float64, strict=False)
        self._record_marks(".", text, values)
        if values.null_count() > text.null_count():
            values = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
            self._record_marks(",", text, values)
        return values

    def _parse_decorated(self, text: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        """Return the values and the units of cells such as true, −5, 5% and $5."""
        text = text.str.replace("−", "-", literal=True)
        if self._is_measurement:
            text = text.str.to_lowercase().replace(_BOOLEAN_TOKENS)
        if not self._has_unit:
            return self._parse_plain(text), None
        bare_text = text.str.replace(rf"^([+-]?)\p{{Sc}}\s*|\s*{UNIT_PATTERN}$", "$1")
        return self._parse_plain(bare_text), text.str.extract(UNIT_PATTERN, 0).fill_null("")

    def _record_marks(self, mark: str, text: pl.Series, values: pl.Series) -> None:
        if mark in self.decimal_cells:
            return
        has_mark = text.str.contains(mark, literal=True) & values.is_not_null()
        if mark == "." and not self._has_bare_integer:
            self._has_bare_integer = bool((~has_mark & (values.fill_nan(0) != 0)).any())
        if not has_mark.any():
            return
        is_grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
        self._record_first(self._grouped_cells, mark, text, is_grouped.fill_null(False).to_numpy())
        is_decimal = (has_mark & ~is_grouped).fill_null(False).to_numpy()
        self._record_first(self.decimal_cells, mark, text, is_decimal)
        self._has_trailing_zero |= bool((is_grouped & text.str.ends_with("0")).any())

    def _record_units(self, series: pl.Series, values: np.ndarray, units: pl.Series | None) -> None:
        if units is None and "" in self._unit_cells:
            return
        nonzero_mask = np.abs(values) > 0  # Zero is the same in every unit.
        for unit in [""] if units is None else units.unique(maintain_order=True):
            mask = nonzero_mask if units is None else nonzero_mask & (units == unit).to_numpy()
            self._record_first(self._unit_cells, unit, series, mask)

    def _record_first(
        self, cells: dict[str, Cell], key: str, series: pl.Series, mask: np.ndarray
    ) -> None:
        if key not in cells and mask.any():
            index = int(mask.argmax())
            cells[key] = Cell(self._row_count + index, str(series[index]))


def count_cells(text: pl.Series, table_format: TableFormat) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the `text` and `count` of the distinct cells that look like numbers, and of the rest.

    Empty cells, and texts in `missing`, are omitted.
    """
    cell = pl.col("text")
    counts = convert_to_text(text).alias("text").drop_nulls().value_counts().sort("text")
    counts = counts.filter(
        ~cell.str.to_lowercase().is_in(NULL_TOKENS), ~cell.is_in(table_format.missing_texts)
    )
    is_number = cell.str.contains(_NUMBER_LIKE_PATTERN)
    is_missing = cell.cast(pl.Float64, strict=False).is_in(table_format.missing_numbers)
    return counts.filter(is_number, ~is_missing.fill_null(False)), counts.filter(~is_number)


def are_measurements(numbers: pl.Series) -> bool:
    """Return whether the distinct texts `numbers` are too many or too fine to be category codes."""
    return len(numbers) > MAX_CODE_COUNT or bool(numbers.str.contains(r"[.,]\d*[1-9]").any())


def is_numeric_text(text: pl.Series, table_format: TableFormat, *, by_majority: bool) -> bool:
    """Return whether a column is one of numbers, so that any other cell in it is an error.

    It is if it has no word, or more distinct measurements than words, or, with `by_majority`, more
    cells of numbers than of words. A placeholder such as - or ? is not a word.
    """
    numbers, others = count_cells(text, table_format)
    words = others.filter(pl.col("text").str.contains(r"[\p{L}\d]"))
    if numbers.is_empty():
        return others.is_empty()
    if words.is_empty() or (len(numbers) > len(words) and are_measurements(numbers["text"])):
        return True
    return by_majority and numbers["count"].sum() > words["count"].sum()
