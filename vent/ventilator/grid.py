"""The pressure sensor's quantization grid: 950 evenly spaced levels."""

import numpy as np

from vent.tables.rounding import estimate_rounding_error

# The minimum and maximum pressure in the competition's training data, in cmH2O.
MIN_PRESSURE = -1.895744294564641
MAX_PRESSURE = 64.8209917386395
# The number of distinct pressures in the competition's training data.
LEVEL_COUNT = 950
# Computed from the endpoints: the difference of adjacent levels is too imprecise for matching.
LEVEL_SPACING = (MAX_PRESSURE - MIN_PRESSURE) / (LEVEL_COUNT - 1)
# The maximum distance between an unrounded reading and its level, in cmH2O.
LEVEL_TOLERANCE = 0.001
# The minimum fraction of readings on the grid, after correcting for those on it by chance.
MIN_ON_GRID_FRACTION = 0.6
# If a larger fraction of the readings is on the grid by chance, the grid test is inconclusive.
MAX_CHANCE_FRACTION = 0.75


def snap_pressure(pressure: np.ndarray) -> np.ndarray:
    """Return the pressure of the level nearest to each element of `pressure`, as float64."""
    level = np.rint((np.asarray(pressure, np.float64) - MIN_PRESSURE) / LEVEL_SPACING)
    return MIN_PRESSURE + np.clip(level, 0, LEVEL_COUNT - 1) * LEVEL_SPACING


def is_off_grid(pressure: np.ndarray) -> np.ndarray:
    """Return a mask of the elements farther than LEVEL_TOLERANCE from every level."""
    return np.abs(snap_pressure(pressure) - pressure) > LEVEL_TOLERANCE


def are_readings_on_grid(readings: np.ndarray) -> bool | None:
    """Return whether `readings`, (steps,), lie on the grid, allowing for rounding and outliers.

    Return None if they are rounded too coarsely to decide.
    """
    tolerance = np.maximum(estimate_rounding_error(readings), LEVEL_TOLERANCE)
    on_grid_fraction = np.mean(np.abs(snap_pressure(readings) - readings) <= tolerance)
    chance_fraction = np.minimum(2 * tolerance / LEVEL_SPACING, 1).mean()
    if chance_fraction > MAX_CHANCE_FRACTION:
        return None
    return bool(on_grid_fraction - chance_fraction >= MIN_ON_GRID_FRACTION * (1 - chance_fraction))
