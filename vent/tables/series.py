"""Type tests, text conversion and missing-value masks for a series of any dtype."""

import numpy as np
import polars as pl

# The lowercased missing-value tokens of Python, pandas, R, spreadsheets and databases.
NULL_TOKENS = ["", "nan", "na", "<na>", "n/a", "#n/a", "null", "none"]


def is_numeric_or_boolean(series: pl.Series) -> bool:
    return series.dtype.is_numeric() or series.dtype == pl.Boolean


def is_castable_to_text(series: pl.Series) -> bool:
    return not (series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary))


def convert_to_text(series: pl.Series) -> pl.Series:
    """Return `series` as unnamed, stripped strings. A nested or binary value is its dtype."""
    series = series.alias("")  # polars would treat a name such as ^a$ as a pattern.
    if not is_castable_to_text(series):
        return pl.repeat(str(series.dtype), len(series), eager=True)
    text = series.dt.to_string() if series.dtype.is_temporal() else series.cast(pl.String)
    is_padded = text.str.contains(r"^\s|\s$").any()  # This test avoids a copy in the common case.
    return text.str.strip_chars() if is_padded else text


def compute_blank_mask(series: pl.Series) -> np.ndarray:
    """Return (rows,): whether each cell is null, whitespace or a floating-point NaN."""
    if series.dtype.is_float():
        return np.isnan(series.to_numpy())
    if series.dtype in (pl.String, pl.Categorical, pl.Enum) and series.count():
        return (convert_to_text(series) == "").fill_null(True).to_numpy()
    return series.is_null().to_numpy()


def compute_empty_mask(series: pl.Series) -> np.ndarray:
    """Return (rows,): whether each cell is blank or one of `NULL_TOKENS`."""
    if is_numeric_or_boolean(series):
        return compute_blank_mask(series)
    return convert_to_text(series).str.to_lowercase().is_in(NULL_TOKENS).fill_null(True).to_numpy()


def find_change_indices(series: pl.Series) -> np.ndarray:
    """Return the indices of the cells that differ from the previous cell."""
    series = series.alias("")
    return series[1:].ne_missing(series[:-1]).arg_true().to_numpy() + 1


def replace_nan_with_null(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame.fill_nan(None)`, which would treat a name such as * as a pattern."""
    return frame.select(
        pl.nth(index).fill_nan(None) if dtype.is_float() else pl.nth(index)
        for index, dtype in enumerate(frame.dtypes)
    )
