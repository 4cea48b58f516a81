"""The statistics by which a network scales each feature.

Each function takes one feature's (rows,) values, and returns its center and its scale.
"""

from collections.abc import Callable

import numpy as np

Scaling = np.ndarray  # (2, features): each feature's center and scale
ScalingFunction = Callable[[np.ndarray], tuple[float, float]]

MIN_RELATIVE_SCALE = 1e-6  # A smaller scale, relative to the center, is float32 rounding error.
MAD_TO_SIGMA = 1.4826  # the ratio of a Gaussian's standard deviation to its median deviation
MIN_FLAG_SCALE = 0.3  # A rare flag then scales to at most 3.3.
OUTLIER_SIGMAS = 5  # A Gaussian sample has under one value in a million beyond this.
OUTLIER_SAMPLE_SIZE = 100_003  # the maximum number of values from which outliers are defined


def compute_robust_scaling(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the interquartile range. Sorts `values` in place.

    This equals scikit-learn's RobustScaler up to rounding, but interpolates in float64, and needs
    no copy of the column. One sort (vectorized for floats, by radix for flags) is also several
    times faster than RobustScaler's `nanmedian` and `nanpercentile`.
    """
    values.sort(kind="stable" if values.itemsize == 1 else "quicksort")
    indices = np.array([0.25, 0.5, 0.75]) * (len(values) - 1)
    lower_values = values[np.floor(indices).astype(int)].astype(float)
    upper_values = values[np.ceil(indices).astype(int)].astype(float)
    quartiles = lower_values + (upper_values - lower_values) * (indices % 1)
    median = quartiles[1]
    return float(median), _replace_negligible_scale(quartiles[2] - quartiles[0], median)


def compute_standard_scaling(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation."""
    mean = float(values.mean(dtype=np.float64))
    deviations = values - np.float32(mean)
    variance = np.square(deviations, out=deviations).mean(dtype=np.float64)
    return mean, _replace_negligible_scale(variance**0.5, mean)


def compute_floored_scaling(values: np.ndarray) -> tuple[float, float]:
    """Return the robust scaling, with a scale of at least a tenth of the standard deviation.

    The quartiles of a nearly constant feature differ only by its noise, so dividing by their
    difference would give its few other values an unbounded magnitude.
    """
    min_scale = compute_standard_scaling(values)[1] / 10
    median, scale = compute_robust_scaling(values)
    return median, max(scale, min_scale)


def compute_bounded_scaling(values: np.ndarray) -> tuple[float, float]:
    """Return the standard scaling with outliers clipped, for a network that bounds its features."""
    center, scale = compute_standard_scaling(clip_outliers(values))
    if values.dtype == np.int8:
        scale = max(scale, MIN_FLAG_SCALE)
    return center, scale


# The keys are the values of the recipe setting `scaling`.
SCALING_FUNCTIONS: dict[str, ScalingFunction] = {
    "standard": compute_standard_scaling,
    "robust": compute_robust_scaling,
    "floored": compute_floored_scaling,
    "bounded": compute_bounded_scaling,
}


def clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip (rows,) values to OUTLIER_SIGMAS robust standard deviations from their median.

    Values that equal the median are excluded from that deviation, so that a flag, or a column
    that is mostly 0 or mostly empty, keeps its other values.
    """
    sample = values[:: len(values) // OUTLIER_SAMPLE_SIZE + 1]
    median = compute_median(sample)
    deviations = np.abs(sample[sample != median] - median)
    if not len(deviations):
        return values
    max_deviation = OUTLIER_SIGMAS * MAD_TO_SIGMA * compute_median(deviations)
    return np.clip(values, median - max_deviation, median + max_deviation)


def compute_median(values: np.ndarray) -> np.floating:
    """Return `np.median` of (rows,) values without NaN. A vectorized sort is faster than that."""
    return np.sort(values)[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()


def _replace_negligible_scale(scale: float, center: float) -> float:
    """Return `scale`, or 1 if it is only rounding error."""
    return float(scale) if scale > MIN_RELATIVE_SCALE * max(1, abs(center)) else 1.0
