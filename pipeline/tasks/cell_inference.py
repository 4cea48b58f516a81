"""Proposes the keys that say how cells are written: `thousands`, `missing` and `categorical`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from vent.runtime.display import pluralize
from vent.runtime.progress import log_info
from vent.tables.columns import TableFormat
from vent.tables.number_parser import MAX_CODE_COUNT, are_measurements, count_cells

# The codes that data loggers and well logs write. One occurrence of these suffices.
KNOWN_MISSING_CODES = (-999.0, -999.25, -9999.0)
# For each separator of thousands, a pattern in which it cannot be a decimal mark.
_GROUPED_PATTERNS = {
    ",": r"\d,\d{3}[,.]\d",
    ".": r"\d\.\d{3}[,.]\d",
    " ": r"\d\s\d{3}",
    "'": r"\d'\d{3}",
    "’": r"\d’\d{3}",
}


def infer_thousands(columns: Sequence[pl.Series], table_format: TableFormat) -> str | None:
    """Return the separator of thousands that a cell of the numeric text `columns` proves."""
    for series in columns:
        numbers = count_cells(series, table_format)[0]["text"]
        for separator, pattern in _GROUPED_PATTERNS.items():
            examples = numbers.filter(numbers.str.contains(pattern))
            if len(examples):
                log_info(f'thousands: "{separator}", as {series.name} holds {examples[0]!r}.')
                return separator
    return None


def has_category_codes(series: pl.Series, table_format: TableFormat) -> bool:
    """Return whether numeric text has a few integers beside a repeated word, as N, 1 and 2 are."""
    numbers, others = count_cells(series, table_format)
    words = others.filter(pl.col("text").str.contains(r"^\p{L}"))
    return (words["count"] > 1).any() and not are_measurements(numbers["text"])


def infer_missing_texts(columns: Sequence[pl.Series], table_format: TableFormat) -> list[str]:
    """Return the placeholders and the repeated words among the numbers of the text `columns`."""
    cell = pl.col("text")
    is_placeholder = cell.str.contains(r"^[^\p{L}\d\x{FFFD}]+$|^#[A-Z]")  # Excel writes #DIV/0!.
    is_repeated_word = (pl.col("count") > 1) & ~cell.str.contains(r"[\d\x{FFFD}]")
    texts = []
    for series in columns:
        others = count_cells(series, table_format)[1]
        for text, count in others.filter(is_placeholder | is_repeated_word).iter_rows():
            if text not in texts:
                texts.append(text)
                _log_missing_code(repr(text), series.name, count)
    return texts


def infer_missing_numbers(columns: Sequence[pl.Series]) -> list[float]:
    """Return the repeated extremes that lie far from the other values of a numeric column.

    `missing` applies to every column, so a number that is more often a valid value is omitted.
    """
    counts_by_code: dict[float, dict[str, int]] = {}
    for series in columns:
        for code, count in _find_outlier_codes(series.to_numpy()).items():
            counts_by_code.setdefault(code, {})[series.name] = count
    codes = []
    for code, counts in counts_by_code.items():
        valid_count = sum(
            np.count_nonzero(values == code)
            for values in map(pl.Series.to_numpy, columns)
            if np.fmin.reduce(values) < code < np.fmax.reduce(values)
        )
        name, count = next(iter(counts.items()))
        if code in KNOWN_MISSING_CODES or valid_count < sum(counts.values()):
            codes.append(int(code) if code.is_integer() and abs(code) < 2**53 else code)
            _log_missing_code(str(codes[-1]), name, count)
    return codes


def describe_possible_classes(series: pl.Series) -> str:
    """Return a hint at `categorical` for a numeric target with few whole values, or else ""."""
    values = np.unique(series.alias("").drop_nans().to_numpy())
    if not 1 < len(values) <= MAX_CODE_COUNT or (values != np.floor(values)).any():
        return ""
    return (
        f"{series.name} has only {len(values)} whole values. If they are classes and not amounts, "
        "list it in `categorical`."
    )


def _find_outlier_codes(values: np.ndarray) -> dict[float, int]:
    """Return the count of each extreme that is a code for a missing value, outermost first."""
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    known_mask = np.isin(levels, KNOWN_MISSING_CODES)
    count_by_code: dict[float, int] = {}
    if known_mask.any() and known_mask[levels <= levels[known_mask].max() / 2].all():
        count_by_code = dict(zip(levels[known_mask].tolist(), counts[known_mask], strict=True))
        levels, counts = levels[~known_mask], counts[~known_mask]
    # With few levels, as of a setpoint, an outlier is a valid level.
    while len(levels) > MAX_CODE_COUNT:
        for index, others in ((0, levels[1:]), (-1, levels[-2::-1])):
            code, nearest, farthest = levels[index], others[0], others[-1]
            # A sign that no other value has is evidence too. Zero is a machine that is off.
            min_gap = abs(farthest - nearest) / (2 if code * nearest <= 0 else 1)
            if counts[index] > 1 and code != 0 and abs(code - nearest) > min_gap:
                count_by_code[float(code)] = counts[index]
                levels, counts = np.delete(levels, index), np.delete(counts, index)
                break
        else:
            break
    return count_by_code


def _log_missing_code(code: str, name: str, count: int) -> None:
    log_info(
        f"missing: {code}, which {name} holds on {pluralize(int(count), 'row')}. If it is a valid "
        "value, remove it from `missing`."
    )
