"""Estimates the rounding error of a number from its digits."""

import numpy as np

MAX_DECIMAL_COUNT = 4  # The error of rounding to more decimals is within MIN_RELATIVE_ERROR.
MIN_RELATIVE_ERROR = 2e-5  # also an upper bound on the rounding error of float32
FLOAT16_LIMIT = 6e4  # below the float16 maximum of 65,504, so that the cast cannot overflow


def estimate_rounding_error(values: np.ndarray) -> np.ndarray:
    """Return one unit in each value's last decimal place, with the shape of `values`.

    For a value that float16 represents exactly, the result is at least the float16 spacing.
    """
    values = np.nan_to_num(np.asarray(values, np.float64))
    magnitudes = np.abs(values)
    errors = MIN_RELATIVE_ERROR * np.maximum(magnitudes, 1)
    tolerances = magnitudes * np.finfo(np.float32).eps
    for decimal_count in range(MAX_DECIMAL_COUNT, -1, -1):
        is_rounded = np.abs(values - values.round(decimal_count)) <= tolerances
        errors = np.where(is_rounded, np.maximum(errors, 10.0**-decimal_count), errors)
    float16_magnitudes = np.minimum(magnitudes, FLOAT16_LIMIT).astype(np.float16)
    is_float16 = float16_magnitudes == magnitudes
    return np.where(is_float16, np.maximum(errors, np.spacing(float16_magnitudes)), errors)
