"""The interface of a table's source: a header, and blocks of unvalidated cells."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple

import polars as pl


class Block(NamedTuple):
    columns: list[pl.Series]
    first_row_number: int  # as in a spreadsheet
    source: str | None = None  # the block's file, if the table has several


class TableSource(ABC):
    header: list[str]
    first_row_number = 1
    partial_names: Collection[str] = ()  # the columns that some of the table's files lack
    separator = ""  # of a CSV file
    first_line = ""  # of a CSV file
    note = ""  # a message about rows or cells that are skipped
    file_name_index: int | None = None  # in `header`, of a column that holds each row's file name

    @property
    def is_regional(self) -> bool:
        """Whether the separator is one that spreadsheets use where the decimal mark is a comma."""
        return self.separator in (";", "\t")

    @abstractmethod
    def iter_blocks(
        self, column_indices: list[int], numeric_indices: Collection[int]
    ) -> Iterator[Block]:
        """Yield blocks of the columns at `column_indices`.

        A source of text may parse those in `numeric_indices`, to which the caller may add between
        blocks.
        """
