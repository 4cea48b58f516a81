"""Reads the declared columns of a table, block by block, into one validated frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import polars as pl

from vent.runtime.errors import DataError
from vent.runtime.progress import log_info
from vent.tables.columns import DEFAULT_FORMAT, Column, ColumnType, TableFormat
from vent.tables.errors import (
    ENCODING_HINT,
    UNDECODED_CHARACTER,
    EmptyTableError,
    InvalidValueError,
    MissingColumnsError,
    get_table_name,
    translate_errors,
)
from vent.tables.header import find_declared_columns, find_unselected_columns
from vent.tables.locations import RowLocator
from vent.tables.parsing import CellParseError, ColumnParser
from vent.tables.series import compute_blank_mask, compute_empty_mask
from vent.tables.source import TableSource
from vent.tables.sources import Table, open_source

# Two invalid cells suffice to identify a text row, which is invalid in every column.
MAX_REPORTED_CELL_COUNT = 2


@dataclass(frozen=True)
class ParsedTable:
    frame: pl.DataFrame  # Each column has one chunk.
    locator: RowLocator
    column_types: dict[str, ColumnType]  # of the columns of numbers or text


def read_header(table: Table, table_format: TableFormat = DEFAULT_FORMAT) -> list[str]:
    """Return the names of the named columns of `table`, without reading its rows."""
    with translate_errors(table):
        return list(find_unselected_columns(open_source(table, (), table_format).header, {}))


def read_table(
    table: Table,
    columns: Sequence[Column],
    table_format: TableFormat = DEFAULT_FORMAT,
    *,
    column_filter: Callable[[str], bool] | None = None,
) -> pl.DataFrame:
    """Return the frame of `parse_table`."""
    return parse_table(table, columns, table_format, column_filter=column_filter).frame


def parse_table(
    table: Table,
    columns: Sequence[Column],
    table_format: TableFormat = DEFAULT_FORMAT,
    *,
    column_filter: Callable[[str], bool] | None = None,
) -> ParsedTable:
    """Read and validate a table, skipping blank rows.

    Args:
        table: A path, or a pandas or polars frame.
        columns: The declared columns. They come first in the result, under their declared names.
        table_format: How the cells are written.
        column_filter: A predicate on names that selects undeclared columns, of the kind "raw".

    Raises:
        DataError: With `source`, and with `row` and `column` where they are known.
    """
    with translate_errors(table):
        source = open_source(table, columns, table_format)
        reader = _TableReader(source, get_table_name(table), columns, table_format)
        missing_names = [
            column.name
            for column in columns
            if column.name not in reader.columns and not column.optional
        ]
        if missing_names:
            _raise_missing_columns(reader, missing_names)
        if column_filter:
            reader.select_other_columns(column_filter)
        parsed = None
        while parsed is None:
            parsed = reader.try_read()
    if source.note:
        log_info(source.note)
    return parsed


class _TableReader:
    """Reads the selected columns of a source, in as many passes as their types require."""

    def __init__(
        self, source: TableSource, name: str, columns: Sequence[Column], table_format: TableFormat
    ) -> None:
        self.source = source
        self.columns: dict[str, Column] = {}
        self._indices: dict[str, int] = {}  # in the header
        self._name = name
        self._format = table_format
        indices_by_name = find_declared_columns(columns, source.header)
        for column in columns:
            indices = indices_by_name.get(column.name, [])
            if len(indices) > 1:
                message = f"it has two columns named {column.name}; remove one"
                raise DataError(message, column=column.name)
            if indices:
                self.columns[column.name] = column
                self._indices[column.name] = indices[0]
        self._declarations = dict(self.columns)
        # These are parsed after the last block, and all others as numbers, block by block.
        self._deferred_names = {name for name, column in self.columns.items() if column.is_text}

    def select_other_columns(self, column_filter: Callable[[str], bool]) -> None:
        for name, index in find_unselected_columns(self.source.header, self._indices).items():
            if column_filter(name):
                self.columns[name] = Column(name, "raw")
                self._indices[name] = index

    def validate_first_block(self) -> None:
        locator = RowLocator(self._name)
        parsers = self._create_parsers()
        for block in self._iter_blocks(parsers, locator):
            block = {name: block[name] for name in block if name not in self._deferred_names}
            _parse_columns(ColumnParser.parse_block, parsers, block, locator, 0)
            return

    def try_read(self) -> ParsedTable | None:
        """Read the source in one pass, or defer a column that is not numeric and return None."""
        locator = RowLocator(self._name)
        parsers = self._create_parsers()
        # The buffers grow in place. Concatenating blocks at the end would double the peak memory.
        buffers: dict[str, tuple[bytearray, np.dtype]] = {}
        deferred_blocks: dict[str, list[pl.DataFrame]] = {name: [] for name in self._deferred_names}
        row_count = 0
        for block in self._iter_blocks(parsers, locator):
            block_row_count = len(next(iter(block.values())))
            for name, frames in deferred_blocks.items():
                frames.append(block.pop(name).to_frame("values"))
            arrays = _parse_columns(ColumnParser.parse_block, parsers, block, locator, row_count)
            non_numeric_names = {name for name, values in arrays.items() if values is None}
            if non_numeric_names:
                self._deferred_names |= non_numeric_names
                return None
            for name, values in arrays.items():
                buffer, _ = buffers.setdefault(name, (bytearray(), values.dtype))
                buffer.extend(np.ascontiguousarray(values).data)
            row_count += block_row_count
        if row_count == 0:
            raise EmptyTableError("it has a header but no rows")

        output_columns = []
        for name, column in self.columns.items():
            if name in deferred_blocks:
                series = pl.concat(deferred_blocks.pop(name), how="vertical_relaxed").to_series()
                block = {name: series.rechunk()}
                series = _parse_columns(ColumnParser.parse_column, parsers, block, locator, 0)[name]
            else:
                values = np.frombuffer(*buffers.pop(name))
                if column.kind == "order" and (values == np.floor(values)).all():
                    values = values.astype(np.int64)
                series = pl.Series(values)
            output_columns.append(series.rechunk().alias(name))
        column_types = self._decide_column_types(output_columns, parsers, locator)
        if column_types is None:
            return None
        return ParsedTable(pl.DataFrame(output_columns), locator, column_types)

    def _create_parsers(self) -> dict[str, ColumnParser]:
        is_csv = bool(self.source.separator)
        return {
            name: ColumnParser(column, self._format, is_csv=is_csv)
            for name, column in self.columns.items()
        }

    def _decide_column_types(
        self, columns: list[pl.Series], parsers: dict[str, ColumnParser], locator: RowLocator
    ) -> dict[str, ColumnType] | None:
        """Return the types, or defer the "raw" columns whose numbers are ambiguous, as text."""
        marks = {mark for parser in parsers.values() for mark in parser.numbers.decimal_cells}
        column_types = {}
        ambiguous_names = set()
        for series in columns:
            name = series.name
            column, numbers = self.columns[name], parsers[name].numbers
            conflict = numbers.find_conflict(
                marks, column.stored_type, is_regional=self.source.is_regional
            )
            if conflict and column.kind == "raw":
                ambiguous_names.add(name)
            elif conflict:
                index, text = conflict.cell
                message = f"{name} holds {text!r}, {conflict.reason}"
                fields = {"column": name, "value": text, "hint": conflict.reason}
                raise locator.build_error(InvalidValueError, index, message, **fields)
            if self._indices[name] == self.source.file_name_index:
                column_types[name] = ColumnType("file_name")
            elif series.dtype == pl.String:
                column_types[name] = ColumnType("text")
            elif series.dtype.is_numeric():
                decimal_mark = "," if "," in (numbers.decimal_cells or marks) else "."
                column_types[name] = ColumnType("number", decimal_mark, numbers.unit)
        self._deferred_names |= ambiguous_names
        return None if ambiguous_names else column_types

    def _iter_blocks(
        self, parsers: dict[str, ColumnParser], locator: RowLocator
    ) -> Iterator[dict[str, pl.Series]]:
        """Yield blocks of the selected columns, and add their rows to `locator`.

        A row is skipped if all its declared cells are empty. If the declarations allow such a row,
        it is skipped only if all its named cells are blank.
        """
        source = self.source
        index_by_name = dict(self._indices)
        text_names = {name for name, column in self.columns.items() if column.kind == "key"}
        text_names |= self._deferred_names
        declarations = {
            name: column
            for name, column in self._declarations.items()
            if index_by_name[name] != source.file_name_index
        }
        if all(column.allows_empty_cells for column in declarations.values()):
            for name, index in find_unselected_columns(source.header, self._indices).items():
                if name not in source.partial_names:
                    index_by_name[name] = index
            mask_functions = {
                name: compute_blank_mask
                for name, index in index_by_name.items()
                if index != source.file_name_index
            }
        else:
            mask_functions = {
                name: compute_blank_mask
                if column.kind == "key" or column.is_text
                else compute_empty_mask
                for name, column in declarations.items()
            }
        numeric_indices = {index_by_name[name] for name in self.columns.keys() - text_names}
        # Points are parsed by the source only where they are certain to mark decimals.
        uncertain_names = set()
        if source.is_regional or self._format.thousands == ".":
            uncertain_names = self.columns.keys() - text_names
            numeric_indices.clear()

        row_count = 0
        for block in source.iter_blocks(list(index_by_name.values()), numeric_indices):
            columns = dict(zip(index_by_name, block.columns, strict=True))
            length = len(block.columns[0]) if block.columns else 0
            row_numbers = np.arange(block.first_row_number, block.first_row_number + length)
            skip_mask = np.ones(length, bool)
            # The mask of a numeric column is the cheapest, and usually ends the loop.
            for name in sorted(mask_functions, key=lambda name: columns[name].dtype == pl.String):
                skip_mask &= mask_functions[name](columns[name])
                if not skip_mask.any():
                    break
            if skip_mask.any():
                columns = {name: columns[name].filter(~skip_mask) for name in self.columns}
                row_numbers = row_numbers[~skip_mask]
            if len(row_numbers):
                locator.add_rows(row_count, block.source or self._name, row_numbers)
                row_count += len(row_numbers)
                yield {name: columns[name] for name in self.columns}
            for name in uncertain_names:
                if "." in parsers[name].numbers.decimal_cells and self._format.thousands != ".":
                    numeric_indices.add(index_by_name[name])


def _raise_missing_columns(reader: _TableReader, missing_names: list[str]) -> NoReturn:
    """Raise MissingColumnsError, with any error in the first block as its cause."""
    source = reader.source
    names_text = ", ".join(missing_names)
    block_error = None
    if source.first_line and not reader.columns:
        first_line = source.first_line
        message = f"it has no header with {names_text}. Its first line is {first_line[:120]!r}"
        if "git-lfs" in first_line:
            message += "; that is a Git LFS pointer, so run `git lfs pull`"
    else:
        verb = "is" if len(missing_names) == 1 else "are"
        message = f"{names_text} {verb} missing from its columns"
        try:
            if reader.columns:
                reader.validate_first_block()
        except DataError as error:
            block_error = error
            message += f"; {error.args[0].removeprefix(f'Cannot use {error.source}: ').rstrip('.')}"
    undecoded_names = [name for name in source.header if UNDECODED_CHARACTER in name]
    if undecoded_names and not all(name.isascii() for name in missing_names):
        message += f"; its header holds {undecoded_names[0]!r}: {ENCODING_HINT}"
    raise MissingColumnsError(
        message,
        column=missing_names[0],
        missing=missing_names,
        header=list(find_unselected_columns(source.header, {})),
    ) from block_error


def _parse_columns(
    parse_series: Callable[[ColumnParser, pl.Series], Any],
    parsers: dict[str, ColumnParser],
    block: dict[str, pl.Series],
    locator: RowLocator,
    start_index: int,
) -> dict[str, Any]:
    """Return each parsed column of `block`, or raise InvalidValueError for its first bad row."""
    parsed_columns = {}
    errors = []
    for name, series in block.items():
        try:
            parsed_columns[name] = parse_series(parsers[name], series)
        except CellParseError as error:
            errors.append(error)
    if not errors:
        return parsed_columns
    first, *others = sorted(errors, key=lambda error: error.index)[:MAX_REPORTED_CELL_COUNT]
    descriptions = [
        f"row {locator.locate(start_index + error.index)[1]}: {error}" for error in others
    ]
    hints = dict.fromkeys(error.hint for error in (first, *others) if error.hint)
    raise locator.build_error(
        InvalidValueError,
        start_index + first.index,
        "; ".join([str(first), *descriptions, *hints]),
        column=first.column_name,
        value=first.value,
        hint=first.hint,
    )
