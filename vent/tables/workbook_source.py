"""Reads the first sheet of a workbook."""

import logging
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl

from vent.tables import layout
from vent.tables.columns import Column, TableFormat
from vent.tables.errors import EmptyTableError, TableFormatError
from vent.tables.source import Block, TableSource

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TIME_OF_DAY_DATE = date(1899, 12, 31)  # Excel stores a time of day as a time on this date.


class WorkbookSource(TableSource):
    """The header is detected as in a CSV file, and the cells under it keep their types."""

    def __init__(self, path: Path, columns: Sequence[Column], table_format: TableFormat) -> None:
        self._content = path.read_bytes()
        text = self._read_sheet(0, skip_rows=0, n_rows=layout.LEADING_ROW_COUNT)
        rows = text.fill_null("").rows()
        indices = [i for i, row in enumerate(rows[: layout.HEADER_SEARCH_ROW_COUNT]) if any(row)]
        if not indices:
            raise EmptyTableError("its first sheet is empty")
        header_index, _ = layout.find_header(lambda index, _: rows[index:], indices, [""], columns)
        self.header = list(rows[header_index])
        sample = rows[header_index + 1 :][: layout.MAX_UNIT_ROW_COUNT + layout.SAMPLE_ROW_COUNT]
        unit_row_count = layout.count_unit_rows(sample, table_format)
        self.note = layout.describe_unit_rows(path, header_index + 2, unit_row_count)
        self.first_row_number = header_index + 2 + unit_row_count
        self._frame: pl.DataFrame | None = None

    def iter_blocks(
        self, column_indices: list[int], numeric_indices: Collection[int]
    ) -> Iterator[Block]:
        if self._frame is None:
            self._frame = self._read_rows()
        if self._frame.height:
            columns = [_restore_times(self._frame.to_series(index)) for index in column_indices]
            yield Block(columns, self.first_row_number)

    def _read_rows(self) -> pl.DataFrame:
        """Return the rows of data. calamine rounds the numbers of a text column to 9 decimals."""
        frame = self._read_sheet(None, skip_rows=self.first_row_number - 1)
        mixed_indices = [
            index
            for index, series in enumerate(frame)
            if series.dtype == pl.String and series.cast(pl.Float64, strict=False).count()
        ]
        if mixed_indices:
            numbers = self._read_sheet(None, skip_rows=self.first_row_number - 1, dtypes="float")
            for index in mixed_indices:
                text, values = frame.to_series(index), numbers.to_series(index)
                is_rounded = (text.cast(pl.Float64, strict=False) != values).fill_null(False)
                frame.replace_column(index, text.zip_with(~is_rounded, values.cast(pl.String)))
        return frame

    def _read_sheet(self, infer_schema_length: int | None, **read_options: Any) -> pl.DataFrame:
        import fastexcel

        logging.getLogger("fastexcel.types.dtype").setLevel(logging.ERROR)  # of empty columns
        try:
            return pl.read_excel(
                self._content,
                has_header=False,
                infer_schema_length=infer_schema_length,
                read_options=read_options,
                drop_empty_rows=False,
                drop_empty_cols=False,
                raise_if_empty=False,
            )
        except fastexcel.FastExcelError as error:
            cause = str(error).splitlines()[0]
            raise TableFormatError(f"it is not a readable workbook ({cause})") from None


def _restore_times(series: pl.Series) -> pl.Series:
    if series.dtype == pl.Datetime and (series.dt.date() == TIME_OF_DAY_DATE).all():
        return series.dt.time()
    return series
