"""Finds the header and the first row of data among the leading rows of a file or a sheet."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from vent.tables.columns import Column, TableFormat
from vent.tables.header import find_declared_columns
from vent.tables.series import NULL_TOKENS

HEADER_SEARCH_ROW_COUNT = 200  # The header may follow titles, or a logger's configuration.
SAMPLE_ROW_COUNT = 10  # rows that are compared with the header
MAX_UNIT_ROW_COUNT = 4  # Loggers write up to a row each of units, sensors, ranges and statistics.
LEADING_ROW_COUNT = HEADER_SEARCH_ROW_COUNT + MAX_UNIT_ROW_COUNT + SAMPLE_ROW_COUNT
# A number, a date or a time. Units such as 1/s and 10^3 do not match.
_VALUE_PATTERN = re.compile(r"[-+<>$€£]*[.,]?\d[-+\d.,:/ TZeE%]*|true|false", re.IGNORECASE)
_NAME_PATTERN = re.compile(r"\D*[^\W\d_]")  # a letter before any digit, as in _id or %RH

type Row = Sequence[str]


def find_header(
    read_rows: Callable[[int, str], Iterable[Row]],
    row_indices: Iterable[int],
    separators: Sequence[str],
    columns: Sequence[Column],
) -> tuple[int, str]:
    """Return the row index and the separator of the best header candidate.

    `read_rows(index, separator)` returns the rows from `index` on.
    """
    required_count = sum(not column.optional for column in columns)
    best_score: tuple[int, ...] = ()
    best_candidate = 0, separators[0]
    for index in row_indices:
        for separator in separators:
            score = _score_header(read_rows(index, separator), separator, columns)
            if score > best_score:
                best_score, best_candidate = score, (index, separator)
        if best_score[0] >= max(required_count, bool(columns)) and all(best_score[1:]):
            break
    return best_candidate


def sample_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the first `SAMPLE_ROW_COUNT` rows that are not blank."""
    return list(islice(filter(_compute_width, rows), SAMPLE_ROW_COUNT))


def has_row_labels(header: Row, rows: Sequence[Row]) -> bool:
    """Return whether each row starts with a distinct label that has no name, as R writes it."""
    if not rows or any(len(row) != len(header) + 1 for row in rows):
        return False
    is_distinct = len({row[0] for row in rows}) == len(rows)
    return is_distinct and 2 * sum(bool(row[-1].strip()) for row in rows) > len(rows)


def count_unit_rows(rows: Sequence[Row], table_format: TableFormat) -> int:
    """Return how many of the `rows` under a header describe its columns, and are not data.

    Such a row has text above a column of values. It has no value, and no cell that recurs below it.
    """
    rows = [[cell.strip() for cell in row] for row in rows]
    has_values = [any(map(_VALUE_PATTERN.fullmatch, row)) for row in rows]
    if True not in has_values[: MAX_UNIT_ROW_COUNT + 1]:
        return 0
    count = has_values.index(True)
    data_cells = {(index, cell) for row in rows[count:] for index, cell in enumerate(row) if cell}
    value_indices = {index for index, cell in data_cells if _VALUE_PATTERN.fullmatch(cell)}
    empty_texts = {*NULL_TOKENS, *map(str.lower, table_format.missing_texts)}
    for row in filter(any, rows[:count]):
        labels = [row[index] for index in value_indices if index < len(row)]
        has_label = any(label.lower() not in empty_texts for label in labels)
        if not has_label or data_cells.intersection(enumerate(row)):
            return 0
    return count if any(map(any, rows[:count])) else 0


def describe_unit_rows(source: object, first_row_number: int, count: int) -> str:
    """Return the note on `count` rows of units, or an empty string if there are none."""
    if count == 0:
        return ""
    rows = f"row {first_row_number}"
    if count > 1:
        conjunction = "and" if count == 2 else "to"
        rows = f"rows {first_row_number} {conjunction} {first_row_number + count - 1}"
    return f"Skipped {rows} of {source}, under the header, as units and not data."


def _score_header(
    rows: Iterable[Row], separator: str, columns: Sequence[Column]
) -> tuple[int, ...]:
    """Return the score of the first of `rows` as a header. Scores compare lexicographically.

    A title can contain a column name too, but its width differs from that of the data rows.
    """
    rows = iter(rows)
    names = next(rows)
    width = _compute_width(names)
    declared_count = len(find_declared_columns(columns, names))
    sample = sample_rows(rows)
    consistent_count = sum(_compute_width(row) <= width <= len(row) for row in sample)
    is_consistent = 2 * consistent_count >= len(sample)
    has_alphabetic_name = any(_NAME_PATTERN.match(name) for name in names)
    is_multicolumn = width > 1 and len(sample) > 0
    # A title that is one cell short is followed by the header, and not by a row of values.
    if is_multicolumn and has_row_labels(names, sample):
        is_consistent = any(_VALUE_PATTERN.fullmatch(cell.strip()) for cell in sample[0])
    return (
        declared_count if is_consistent or declared_count > 1 else 0,
        is_consistent,
        has_alphabetic_name,
        is_multicolumn and separator != " ",
        is_multicolumn,
    )


def _compute_width(cells: Row) -> int:
    """Return the number of cells, excluding trailing blank ones."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)
