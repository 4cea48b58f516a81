"""Finds the classes of a class target, and converts its labels to class indices."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from vent.runtime.errors import DataError
from vent.tables.columns import ESCAPED_FORMULA_PATTERN
from vent.tables.errors import InvalidValueError
from vent.tables.locations import RowLocator
from vent.tables.series import NULL_TOKENS

MAX_CLASS_COUNT = 1000  # Each class has a probability for each step, which this bounds.
# "none" is omitted, as it commonly names the class of steps without an event.
_EMPTY_LABELS = [token for token in NULL_TOKENS if token != "none"]


def find_classes(labels: pl.Series, source: str) -> tuple[str, ...]:
    """Return the distinct `labels` as written, sorted as numbers if all are, or else as text."""
    names = labels.alias("").drop_nulls().unique().sort()
    names = names.filter(~names.str.to_lowercase().is_in(_EMPTY_LABELS))
    names = names.filter(_normalize_labels(names).is_first_distinct())
    if len(names) > MAX_CLASS_COUNT:
        raise DataError(
            f"Cannot use {source}: the target {labels.name} has {len(names):,} classes, such as "
            f"{names[0]!r:.40}, and the limit is {MAX_CLASS_COUNT:,}. A target is a class if it is "
            "text, or is listed in `categorical`.",
            source=source,
            column=labels.name,
        )
    numbers = names.cast(pl.Float64, strict=False)
    return tuple(names if numbers.has_nulls() else names.gather(numbers.arg_sort()))


def encode_classes(labels: pl.Series, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows,) class indices of text `labels`, and a (rows,) mask of unknown labels.

    The index of an empty or unknown label is NaN.
    """
    known_names = _normalize_labels(pl.Series(classes, dtype=pl.String))
    index_by_name = {name: float(index) for index, name in enumerate(known_names)}
    names = labels.alias("").drop_nulls().unique()
    names = names.filter(~names.str.to_lowercase().is_in(_EMPTY_LABELS))
    indices = pl.Series(
        [index_by_name.get(name, -1.0) for name in _normalize_labels(names)], dtype=pl.Float64
    )
    encoded = labels.alias("").replace_strict(names, indices, default=None, return_dtype=pl.Float64)
    values = encoded.cast(pl.Float64).to_numpy()
    unknown_mask = values < 0
    return np.where(unknown_mask, np.nan, values), unknown_mask


def build_unknown_class_error(
    labels: pl.Series, index: int, classes: Sequence[str], locator: RowLocator
) -> InvalidValueError:
    value = labels[index] or ""
    message = (
        f"{labels.name} holds {value!r:.40}, which is not among the classes of the training "
        f"table: {', '.join(classes):.200}"
    )
    return locator.build_error(InvalidValueError, index, message, column=labels.name, value=value)


def normalize_codes(codes: pl.Series) -> pl.Series:
    """Return the text of category `codes` in one spelling, with null for a token such as NA."""
    codes = _normalize_labels(codes)
    return codes.set(codes.str.to_lowercase().is_in(_EMPTY_LABELS).fill_null(False), None)


def _normalize_labels(labels: pl.Series) -> pl.Series:
    """Return `labels` with one spelling for 1 and 1.0, for True and TRUE, and for - and '-."""
    labels = labels.alias("").str.replace(r"^(-?\d+)\.0+$", "$1")
    labels = labels.str.replace(ESCAPED_FORMULA_PATTERN, "$1")
    return labels.str.replace(r"(?i)^true$", "true").str.replace(r"(?i)^false$", "false")


def decode_classes(indices: pl.Series, classes: tuple[str, ...]) -> pl.Series:
    """Return the names of the classes at `indices`, with null for NaN.

    They are integers if that preserves how every class is written, and otherwise text.
    """
    names = pl.Series(classes)
    integers = names.cast(pl.Int64, strict=False)
    if integers.cast(pl.String).equals(names):
        names = integers
    return names.gather(indices.cast(pl.UInt32, strict=False)).alias(indices.name)
