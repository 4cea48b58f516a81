"""Maps the index of a row that has been read to its file and its row number, for messages."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from vent.runtime.errors import DataError


@dataclass(frozen=True)
class RowLocator:
    """Stores runs of consecutive rows, which takes less memory than a number for each row."""

    source: str  # the table's name
    # The first index, the file and the first row number of each run.
    runs: list[tuple[int, str, int]] = field(default_factory=list)
    file_indices: np.ndarray | None = None  # (rows,), if the rows have been reordered

    def add_rows(self, start_index: int, source: str, row_numbers: np.ndarray) -> None:
        for offset in [0, *np.flatnonzero(np.diff(row_numbers) != 1) + 1]:
            self.runs.append((start_index + int(offset), source, int(row_numbers[offset])))

    def reorder(self, file_indices: np.ndarray | None) -> Self:
        return replace(self, file_indices=file_indices)

    def locate(self, index: int) -> tuple[str, int]:
        """Return the file of the row at `index`, and its number as in a spreadsheet."""
        if self.file_indices is not None:
            index = int(self.file_indices[index])
        run_index = bisect_right(self.runs, index, key=lambda run: run[0]) - 1
        start_index, source, row_number = self.runs[run_index]
        return source, row_number + index - start_index

    def build_error[Error: DataError](
        self, error_type: type[Error], index: int, message: str, **fields: object
    ) -> Error:
        """Return an error whose `source`, `row` and message locate the row at `index`."""
        source, row_number = self.locate(index)
        message = f"Cannot use {source}: row {row_number}: {message}."
        return error_type(message, source=source, row=row_number, **fields)
