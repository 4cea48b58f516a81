"""Finds the rows of a table that keys name, where the keys are text as a file writes them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from vent.tables.directory_source import RECORDING_SUFFIXES
from vent.tables.sequences import Sequences
from vent.tables.series import convert_to_text
from vent.tables.timestamps import parse_times

UNMATCHED = -1  # the row index of a key that the table lacks
# A key names a recording without the suffix of its file.
FILE_SUFFIX_PATTERN = f"(?i)({'|'.join(map(re.escape, RECORDING_SUFFIXES))})$"

type KeyPair = tuple[pl.Series, pl.Series]  # the keys' text, and the table's column


def match_keys(pairs: Sequence[KeyPair], key_count: int, rows: np.ndarray) -> np.ndarray:
    """Return (keys,): the row that has each key, among the table's `rows`, or UNMATCHED.

    Keys are compared by value, so 500.0010 matches 500.001. The k-th occurrence of a repeated key
    matches the k-th of `rows` that has it. Without `pairs`, all the keys are equal.
    """
    left = pl.DataFrame({"index": np.arange(key_count)})
    right = pl.DataFrame({"row": rows})
    names = [f"key{index}" for index in range(len(pairs))]
    for name, (text, column) in zip(names, pairs, strict=True):
        keys, values = _convert_to_common_type(text, column.gather(rows))
        left = left.with_columns(keys.alias(name))
        right = right.with_columns(values.alias(name))
    if key_count == len(rows) and left.select(names).equals(right.select(names)):
        return rows
    occurrence = pl.int_range(pl.len()).over(names) if names else pl.int_range(pl.len())
    joined = left.with_columns(occurrence=occurrence).join(
        right.with_columns(occurrence=occurrence),
        [*names, "occurrence"],
        "left",
        nulls_equal=True,
        maintain_order="left",
    )
    return joined["row"].fill_null(UNMATCHED).to_numpy()


def iter_composite_parts(sequences: Sequences) -> Iterator[tuple[list[pl.Series], bool]]:
    """Yield the (rows,) parts that a key such as "well3_17" may join, and whether one is an index.

    A key joins the task's `id` columns, or a sequence and a step. A step is the task's `order`, or
    its index in the sequence. A bare number may be the index of a row in the file.
    """
    columns_by_key = sequences.table_schema.columns_by_key
    ids, sequence, order = (
        [sequences.get_column(name) for name in columns_by_key[key]]
        for key in ("id", "sequence", "order")
    )
    if ids:
        yield ids, False
    if order:
        yield [*sequence, *order], False
    if sequence and order:
        yield [*order, *sequence], False
    file_indices = sequences.file_row_indices
    if file_indices is None:
        file_indices = np.arange(len(sequences.scored))
    for first_index in (0, 1):
        yield [pl.Series(file_indices + first_index)], True
        if sequence:
            yield [*sequence, pl.Series(sequences.positions + first_index)], True


def iter_key_splits(keys: pl.Series, parts: list[pl.Series]) -> Iterator[list[KeyPair]]:
    """Yield `keys` split into `parts`, for each punctuation mark that splits the first key so."""
    if len(parts) == 1:
        yield [(keys, parts[0])]
        return
    keys = keys.alias("").str.strip_chars()
    for separator in dict.fromkeys(re.findall(r"[\W_]", keys[0] or "")):
        escaped = pl.escape_regex(separator)
        groups = []
        for part in parts:  # A part may itself contain the separator, as in "id_0a3_17".
            counts = convert_to_text(part.alias("").unique()).str.count_matches(escaped)
            repeats = f"{{{counts.min()!r},{counts.max()!r}}}"
            groups.append(f"([^{escaped}]*(?:{escaped}[^{escaped}]*){repeats})")
        pattern = f"^{escaped.join(groups)}$"
        if keys.head(1).str.contains(pattern).item():
            yield list(zip(keys.str.extract_groups(pattern).struct.unnest(), parts, strict=True))


def _convert_to_common_type(text: pl.Series, column: pl.Series) -> KeyPair:
    """Return both as numbers if `column` has those, or else as text, times or file stems."""
    text, column = text.alias("").str.strip_chars(), column.alias("")
    if column.dtype.is_float():
        return text.cast(column.dtype, strict=False), column.fill_nan(None)
    if column.dtype.is_integer():
        integers = text.str.replace(r"\.0*$", "").cast(pl.Int64, strict=False)
        return integers, column.cast(pl.Int64)
    column = convert_to_text(column)
    if text.is_in(column.implode()).all():
        return text, column
    times = parse_times(text).to_physical(), parse_times(column).to_physical()
    if not any(series.has_nulls() for series in times):
        return times
    return text.str.replace(FILE_SUFFIX_PATTERN, ""), column.str.replace(FILE_SUFFIX_PATTERN, "")
