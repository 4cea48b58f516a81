"""Opens a table of any supported type as a `TableSource`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from vent.runtime.errors import DataError
from vent.tables.columns import Column, ColumnType, TableFormat
from vent.tables.csv_source import CsvSource
from vent.tables.directory_source import FILE_NAME_COLUMN, DirectorySource, list_parts
from vent.tables.errors import get_table_name
from vent.tables.frame_sources import FEATHER_SUFFIXES, PARQUET_SUFFIXES, PandasSource, PolarsSource
from vent.tables.source import TableSource
from vent.tables.workbook_source import WORKBOOK_SUFFIXES, WorkbookSource

if TYPE_CHECKING:
    import pandas as pd

# A member of a zip archive has a path such as `data.zip/train.csv`.
type Table = Path | str | pl.DataFrame | pl.LazyFrame | pd.DataFrame

BINARY_SUFFIXES = (*PARQUET_SUFFIXES, *FEATHER_SUFFIXES, *WORKBOOK_SUFFIXES)


def is_text_file(table: Table) -> bool:
    """Return whether `table` is read as CSV."""
    if not isinstance(table, Path | str):
        return False
    path = Path(table).expanduser()
    return path.suffix.lower() not in BINARY_SUFFIXES and not path.is_dir()


def open_source(table: Table, columns: Sequence[Column], table_format: TableFormat) -> TableSource:
    """Return the source for `table`. The names of `columns` locate the header of a file."""
    if isinstance(table, Path | str):
        return _open_path(Path(table).expanduser(), columns, table_format)
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        return PolarsSource(table)
    if hasattr(table, "iloc") and table.ndim == 2:  # Duck typing avoids importing pandas.
        return PandasSource(table)
    required_names = ", ".join(column.name for column in columns if not column.optional)
    column_clause = f" with {required_names} among its columns" if required_names else ""
    raise DataError(
        f"A table must be a path, or a pandas or polars DataFrame{column_clause}; "
        f"got a value of type {type(table).__name__}.",
        source=get_table_name(table),
    )


def _open_path(path: Path, columns: Sequence[Column], table_format: TableFormat) -> TableSource:
    file_name_columns = [column for column in columns if column.name == FILE_NAME_COLUMN]
    other_columns = [column for column in columns if column.name != FILE_NAME_COLUMN]
    open_part = partial(_open_file, columns=other_columns, table_format=table_format)
    if path.is_dir():
        paths = list_parts(path)
        if not paths:
            raise IsADirectoryError("it is a directory with no CSV or Parquet files")
        is_parquet = paths[0].suffix.lower() in PARQUET_SUFFIXES
        adds_file_name = bool(file_name_columns) or not is_parquet
        return DirectorySource(path, paths, open_part, adds_file_name=adds_file_name)
    if any(column.stored_type == ColumnType("file_name") for column in file_name_columns):
        return DirectorySource(path.parent, [path], open_part, adds_file_name=True)
    return _open_file(path, columns, table_format)


def _open_file(path: Path, columns: Sequence[Column], table_format: TableFormat) -> TableSource:
    if is_text_file(path):
        return CsvSource(path, columns, table_format)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return WorkbookSource(path, columns, table_format)
    return PolarsSource(path)
