"""Error bounds and tolerances, inferred from the significant digits of a breath's inputs."""

import math

import numpy as np

from vent.ventilator import controller
from vent.ventilator.matching.jit import jitable

# The number of significant digits that a spreadsheet preserves.
MAX_SIGNIFICANT_DIGITS = 15
# With fewer digits, false positives are too frequent. A printed float32 has at most 9.
MIN_SIGNIFICANT_DIGITS = 10
# A bound on the float64 round-off error of a pressure, in cmH2O: three units in the last place.
ROUNDOFF_ERROR = 2e-14
# A bound on the derivative of `u_in` with respect to a timestamp: about 2 * ki * error per second.
TIMESTAMP_SENSITIVITY = 600.0
# Timestamps with a larger rounding error, in seconds, are usable only if they happen to be exact.
MAX_TIMESTAMP_ERROR = 1e-9
# The significand widths of IEEE 754 single and half precision.
FLOAT32_SIGNIFICAND_BITS = 24
FLOAT16_SIGNIFICAND_BITS = 11


@jitable
def has_sufficient_precision(time_step: np.ndarray, u_in: np.ndarray) -> bool:
    """Return whether `time_step` and `u_in`, (steps,), have enough digits for matching.

    `u_in` is NaN on saturated steps. If all steps are saturated, the result is True.
    """
    if _fits_significand(u_in, 0):
        return True
    if _count_significant_digits(u_in) < MIN_SIGNIFICANT_DIGITS:
        return False
    if _fits_significand(u_in, FLOAT32_SIGNIFICAND_BITS):
        return False
    if len(time_step) > 2 and _fits_significand(time_step, FLOAT16_SIGNIFICAND_BITS):
        return False
    timestamp_error = _compute_rounding_error(time_step, _count_significant_digits(time_step))
    if timestamp_error < controller.CLOCK_TICK_SECONDS / 4:
        return True
    return _fits_significand(time_step, FLOAT32_SIGNIFICAND_BITS)


@jitable
def _fits_significand(values: np.ndarray, bit_count: int) -> bool:
    """Return whether a significand of `bit_count` bits represents all non-NaN `values` exactly."""
    for value in values:  # noqa: SIM110 (numba does not compile generator expressions)
        if math.frexp(value)[0] * 2.0**bit_count % 1 > 0:
            return False
    return True


@jitable
def estimate_uncertainty(u_in: np.ndarray) -> float:
    """Return a bound on the rounding error of `u_in`, (steps,); infinity if digits are too few."""
    digit_count = _count_significant_digits(u_in)
    if digit_count < MIN_SIGNIFICANT_DIGITS:
        return math.inf
    return _compute_rounding_error(u_in, digit_count)


@jitable
def compute_tolerance(uncertainty: float, kp: float, ki: float) -> float:
    """Return a bound on the true levels' residual in an equation in about two `u_in` values."""
    return 2.2 * uncertainty + ROUNDOFF_ERROR * (2 + kp + ki)


@jitable
def restore_timestamps(time_step: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the most accurate timestamps, (steps,), and the uncertainty that they add to `u_in`.

    If every timestamp is within rounding error of a clock tick, the exact ticks are returned.
    """
    digit_count = _count_significant_digits(time_step)
    rounding_error = _compute_rounding_error(time_step, digit_count)
    if digit_count >= MIN_SIGNIFICANT_DIGITS:
        tolerance = 2 * rounding_error
    else:
        tolerance = controller.CLOCK_TICK_SECONDS / 4
    tick_times = np.empty(len(time_step))
    for step in range(len(time_step)):
        tick_count = np.rint(time_step[step] / controller.CLOCK_TICK_SECONDS)
        tick_times[step] = tick_count * controller.CLOCK_TICK_SECONDS
        if abs(tick_times[step] - time_step[step]) > tolerance:
            if rounding_error < MAX_TIMESTAMP_ERROR:
                return time_step, TIMESTAMP_SENSITIVITY * rounding_error
            return time_step, 0.0
    return tick_times, 0.0


@jitable
def _count_significant_digits(values: np.ndarray) -> int:
    """Return the minimum number of significant digits that represents all non-NaN `values`."""
    digit_count = 1
    for value in values:
        while digit_count < MAX_SIGNIFICANT_DIGITS and abs(value) > 0:
            significand = abs(value) / _compute_decimal_ulp(value, digit_count)
            if abs(significand - np.rint(significand)) < 1e-15 * significand:
                break
            digit_count += 1
    return digit_count


@jitable
def _compute_rounding_error(values: np.ndarray, digit_count: int) -> float:
    """Return the maximum error from rounding `values` to `digit_count` significant digits."""
    max_error = 0.0
    for value in values:
        if abs(value) > 0:
            max_error = max(max_error, _compute_decimal_ulp(value, digit_count) / 2)
    return max_error


@jitable
def _compute_decimal_ulp(value: float, digit_count: int) -> float:
    """Return the unit in the last place of `value` at `digit_count` significant decimal digits."""
    return 10.0 ** (np.floor(math.log10(abs(value))) + 1 - digit_count)
