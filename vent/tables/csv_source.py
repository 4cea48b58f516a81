"""Reads a CSV file in blocks, and detects malformed rows."""

import codecs
import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import polars as pl

from vent.runtime.threads import map_with_prefetch
from vent.tables import csv_text, layout
from vent.tables.columns import Column, TableFormat
from vent.tables.errors import EmptyTableError, QuotingError, RowLengthError, TableFormatError
from vent.tables.series import compute_blank_mask
from vent.tables.source import Block, TableSource

PARSER_THREAD_COUNT = 2  # Additional threads would block on the single decoding thread.
BINARY_CHECK_LINE_COUNT = 30  # leading lines in which a NUL character marks a file as not text
SEPARATORS = (",", ";", "\t", "|", " ")  # in order of preference; a space is any whitespace


class CsvSource(TableSource):
    """A delimited text file. The header line and the separator are detected from `columns`."""

    def __init__(self, path: Path, columns: Sequence[Column], table_format: TableFormat) -> None:
        self._path = path
        encoding = codecs.lookup(table_format.encoding).name
        self._encoding = "utf-8-sig" if encoding == "utf-8" else encoding
        # A pipe can be read only once, so its content is buffered.
        self._pipe_content = path.read_bytes() if path.is_fifo() else None
        with self._open_stream() as stream:
            lines = [
                stream.readline(csv_text.MAX_LINE_LENGTH) for _ in range(layout.LEADING_ROW_COUNT)
            ]
        self.first_line = "".join(lines).strip().partition("\n")[0]
        if any("\0" in line for line in lines[:BINARY_CHECK_LINE_COUNT]):
            raise TableFormatError(
                f"it is not {table_format.encoding} text. If it is UTF-16, set `encoding` to "
                '"utf-16"; if it is a workbook or an archive, give it that suffix'
            )
        if not self.first_line:
            raise EmptyTableError("it is empty")
        header_index, self.separator = layout.find_header(
            lambda index, separator: _create_reader(lines[index:], separator),
            [index for index in range(layout.HEADER_SEARCH_ROW_COUNT) if lines[index].strip()]
            or [0],
            SEPARATORS,
            columns,
        )
        self._read_layout(lines, header_index, table_format)

    def iter_blocks(
        self, column_indices: list[int], numeric_indices: Collection[int]
    ) -> Iterator[Block]:
        """Yield blocks of the columns at `column_indices`.

        A column in `numeric_indices` is Float64 up to the first block in which a cell fails to
        parse. Other columns are String. Parsing the file in one call would triple the peak memory.
        """
        row_number = self.first_row_number
        content = b""
        text_indices: set[int] = set()

        def parse_block(content: bytes) -> list[pl.Series] | None:
            return self._parse_block(content, set(numeric_indices) - text_indices)

        # polars parses a block on one core, so threads parse the following blocks concurrently.
        parsed_blocks = map_with_prefetch(
            lambda content: (content, parse_block(content)),
            self._iter_raw_blocks(),
            PARSER_THREAD_COUNT,
        )
        for content, block in parsed_blocks:
            unparsed_indices = {
                index
                for index, series in enumerate(block or ())
                if series.dtype == pl.Float64 and series.has_nulls()
            }
            if unparsed_indices:
                text_indices |= unparsed_indices
                float_indices = {
                    i for i, series in enumerate(block or ()) if series.dtype.is_float()
                }
                block = self._parse_block(content, float_indices - unparsed_indices)
            if block is None:
                raise self._build_quoting_error(content, row_number)
            if b'"' in content:
                self._reject_merged_rows(block, row_number)
            self._reject_long_rows(block, row_number)
            yield Block([block[index] for index in column_indices], row_number)
            # Short rows are checked after the caller has validated the cells of the block.
            self._reject_short_rows(block, row_number)
            row_number += len(block[0])
        self._reject_truncated_row(content, row_number - 1)

    def _read_layout(self, lines: list[str], header_index: int, table_format: TableFormat) -> None:
        """Set the header, and the position of the first row of data."""
        reader = _create_reader(lines[header_index:], self.separator)
        self.header = next(reader)
        self._skipped_line_count = header_index + reader.line_num
        rows = list(islice(reader, layout.MAX_UNIT_ROW_COUNT + layout.SAMPLE_ROW_COUNT))
        unit_row_count = layout.count_unit_rows(rows, table_format)
        # Row numbers are 1-based and count the header.
        self.note = layout.describe_unit_rows(self._path, header_index + 2, unit_row_count)
        self.first_row_number = header_index + 2 + unit_row_count
        reader = _create_reader(lines[self._skipped_line_count :], self.separator)
        list(islice(reader, unit_row_count))
        self._skipped_line_count += reader.line_num

        # An unquoted decimal comma also adds a cell, but does not occur beside quotes or points.
        first_line = lines[min(self._skipped_line_count, len(lines) - 1)]
        is_certain = self.separator != "," or first_line.startswith('"') or "." in first_line
        if is_certain and layout.has_row_labels(self.header, layout.sample_rows(reader)):
            self.header.insert(0, "")
            self.note += f"Skipped the first cell of each row of {self._path}: it has no name."

    def _iter_raw_blocks(self) -> Iterator[bytes]:
        """Yield blocks of complete rows. Their header has one extra column, to detect long rows."""
        header_line = self.separator.join(map(str, range(len(self.header) + 1))) + "\n"
        with self._open_stream() as stream:
            for _ in range(self._skipped_line_count):
                csv_text.read_line(stream)
            while True:
                text = csv_text.read_block(stream, self.separator, header_line)
                if len(text) == len(header_line):
                    return
                yield text.encode()

    def _parse_block(
        self, content: bytes, numeric_indices: Collection[int]
    ) -> list[pl.Series] | None:
        """Return the columns of `content`, or None if polars fails, as on an unbalanced quote."""
        if content.endswith(b'"'):
            content += b"\n"  # polars panics on an unbalanced quote in the last byte.
        schema = {
            str(index): pl.Float64 if index in numeric_indices else pl.String
            for index in range(len(self.header) + 1)
        }
        try:
            frame = pl.read_csv(
                content,
                separator=self.separator,
                schema=schema,
                truncate_ragged_lines=True,
                ignore_errors=True,
            )
        except pl.exceptions.ComputeError:
            return None
        return frame.get_columns()

    def _reject_merged_rows(self, block: list[pl.Series], first_row_number: int) -> None:
        """Raise QuotingError if a quoted cell spans rows, from one column to the same column."""
        last_index = len(self.header) - 1
        if last_index == 0:
            return
        merged_mask = np.zeros(len(block[0]), bool)
        for column_index, series in enumerate(block):
            if series.dtype != pl.String:
                continue
            for row_index in series.str.contains("\n", literal=True).arg_true():
                lines = series[row_index].split("\n")
                separator_counts = [line.count(self.separator) for line in lines]
                inner_counts = [last_index] * (len(lines) - 2)
                if separator_counts == [last_index - column_index, *inner_counts, column_index]:
                    merged_mask[row_index] = True
        if merged_mask.any():
            row_number = first_row_number + int(merged_mask.argmax())
            raise QuotingError(
                f"row {row_number} has a quote that is closed only on a later line, so the rows "
                "between would be lost; remove the quote, or the line breaks",
                row=row_number,
            )

    def _reject_long_rows(self, block: list[pl.Series], first_row_number: int) -> None:
        column_count = len(self.header)
        overflow_mask = ~compute_blank_mask(block[column_count])
        if overflow_mask.any():
            row_number = first_row_number + int(overflow_mask.argmax())
            raise RowLengthError(
                f"row {row_number} has {column_count + 1} cells or more but the header has "
                f"{column_count}; check for an unnamed index column, or unquoted decimal commas",
                row=row_number,
            )

    def _reject_short_rows(self, block: list[pl.Series], first_row_number: int) -> None:
        """Raise RowLengthError for a short space-separated row, whose empty cell is ambiguous."""
        if self.separator != " " or not self.header[-1]:
            return
        short_mask = block[len(self.header) - 1].is_null() & block[0].is_not_null()
        if short_mask.any():
            row_number = first_row_number + short_mask.arg_true()[0]
            raise RowLengthError(
                f"row {row_number} has too few cells, and space separators do not show which is "
                "empty; write NA in it, or save the file with commas",
                row=row_number,
            )

    def _reject_truncated_row(self, content: bytes, row_number: int) -> None:
        """Raise RowLengthError if `content` ends in a short row that has no line terminator."""
        last_line = content[content.rfind(b"\n") + 1 :].decode()
        is_short = last_line.count(self.separator) < len(self.header) - 1
        if is_short and last_line.strip() and '"' not in last_line:
            raise RowLengthError(
                f"row {row_number} has too few cells, so the file appears truncated", row=row_number
            )

    def _build_quoting_error(self, content: bytes, first_row_number: int) -> QuotingError:
        """Return the error for the first row that `csv` rejects, as polars reports no row."""
        row_number = first_row_number - 1  # `content` starts with a header line.
        with suppress(csv.Error):
            for _ in _create_reader(io.StringIO(content.decode()), self.separator, strict=True):
                row_number += 1
        return QuotingError(
            f"row {row_number} has a quote that is never closed, or text after a closing quote",
            row=row_number,
        )

    def _open_stream(self) -> TextIO:
        return csv_text.open_text(self._path, self._encoding, self._pipe_content)


def _create_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == " ":  # NumPy writes its header as a comment.
        lines = (line.replace("\t", " ").removeprefix("# ").strip(" \n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
