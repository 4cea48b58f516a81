"""Reads and validates tables from files, directories and data frames."""

from vent.tables.columns import Column, select_column
from vent.tables.errors import MissingColumnsError, get_table_name
from vent.tables.header import normalize_column_name
from vent.tables.reader import parse_table, read_header, read_table
from vent.tables.sources import Table, is_text_file

__all__ = [
    "Column",
    "MissingColumnsError",
    "Table",
    "get_table_name",
    "is_text_file",
    "normalize_column_name",
    "parse_table",
    "read_header",
    "read_table",
    "select_column",
]
