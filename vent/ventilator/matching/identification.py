"""Identifies a breath's controller parameters (kp, ki, setpoint) from its noiseless pairs.

The integral cancels over a noiseless pair. With T the integrator's time constant, `level_delta`
the level change and `error` the control error at the second step:

    u + T * (u - previous u) / dt + T * kp * LEVEL_SPACING * level_delta / dt = (kp + ki) * error

The gains are multiples of 0.01, so after scaling by 100 / LEVEL_SPACING the level contributes only
an integer to the right side. The *phase*, or fractional part, of the right side then depends only
on the parameters, and that of the left side only on kp and `level_delta`. A hash join on the phase
finds all solutions without enumerating levels.
"""

import math

import numpy as np

from vent.ventilator import controller, grid
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.lattice import find_integer_sums
from vent.ventilator.matching.precision import compute_tolerance

# (parameter sets, 3): every combination of kp, ki and setpoint, in one contiguous block per kp.
PARAMETER_GRID = np.array(
    [
        (kp, ki, setpoint)
        for kp in controller.GAINS
        for ki in controller.GAINS
        for setpoint in controller.SETPOINTS
    ]
)
# The number of rows of PARAMETER_GRID with the same kp.
KP_BLOCK_SIZE = len(controller.GAINS) * len(controller.SETPOINTS)
# The indices into PARAMETER_GRID of the proportional-only controllers.
PROPORTIONAL_INDICES = np.flatnonzero((PARAMETER_GRID[:, 1] == 0) & (PARAMETER_GRID[:, 0] > 0))
# The factor that makes the level's term in the equation above an integer.
PHASE_SCALE = 100 / grid.LEVEL_SPACING
# (parameter sets,): the phase of the negated right side of that equation.
PARAMETER_PHASES = (
    -PHASE_SCALE
    * (PARAMETER_GRID[:, 0] + PARAMETER_GRID[:, 1])
    * (PARAMETER_GRID[:, 2] - grid.MIN_PRESSURE)
    % 1
)

# The largest level change searched in one step: 35 cmH2O. Real breaths reach 30 cmH2O.
MAX_LEVEL_DELTA = 500
# The log odds against chance that give a false positive rate of 1e-7 over all parameter sets.
MIN_LOG_ODDS = math.log(len(PARAMETER_GRID) * 1e7)
# A parameter set is rejected if its odds are 1e5 times lower than the best.
LOG_ODDS_MARGIN = math.log(1e5)
# A controller with ki > 0 can mimic ki = 0 on two levels: at its start, and in steady state.
MIN_DISTINCT_LEVEL_COUNT = 3
# (parameter sets,): whether the gains were recorded with exploration noise.
NOISY_GAINS_MASK = np.array(
    [(kp, ki) in controller.NOISY_GAINS_BY_LUNG.values() for kp, ki, _ in PARAMETER_GRID]
)
NOISY_PARAMETER_COUNT = int(NOISY_GAINS_MASK.sum())
# A breath with noise on almost every step has too few noiseless pairs to reach MIN_LOG_ODDS. As a
# fallback, one pair with a p-value below this selects a parameter set in NOISY_GAINS_MASK.
FALLBACK_MAX_P_VALUE = 1e-5


@jitable
def identify_parameters(time: np.ndarray, u_in: np.ndarray, uncertainty: float) -> list[int]:
    """Return the indices into PARAMETER_GRID that fit `u_in`, (steps,), ignoring its NaN steps.

    There is usually at most one. A parameter set with the true kp + ki can fit any single pair,
    with an incorrect first level. So a pair adds to the log odds only if it is consistent with the
    preceding pair, or has none. If all pairs are isolated, such parameter sets tie.
    """
    proportional_indices = _identify_proportional_parameters(u_in, uncertainty)
    if len(proportional_indices) > 0:
        return proportional_indices
    log_odds = np.zeros(len(PARAMETER_GRID))
    last_fit_step = np.zeros(len(PARAMETER_GRID))
    last_fit_level = np.zeros(len(PARAMETER_GRID))
    is_fallback = np.zeros(len(PARAMETER_GRID), np.bool_)
    max_log_odds = 0.0
    for step in range(1, len(u_in)):
        if not abs(u_in[step] - u_in[step - 1]) > 0:  # The values are equal, or one is NaN.
            continue
        dt = time[step] - time[step - 1]
        follows_gap = step == 1 or np.isnan(u_in[step - 2])
        pair_fits = _fit_pair(u_in[step - 1], u_in[step], dt, uncertainty)
        for parameter_index, previous_level, level, p_value in pair_fits:
            corrected_p_value = p_value * grid.LEVEL_COUNT * NOISY_PARAMETER_COUNT
            if NOISY_GAINS_MASK[parameter_index] and corrected_p_value < FALLBACK_MAX_P_VALUE:
                is_fallback[parameter_index] = True
            trial_count = step - last_fit_step[parameter_index]
            # A repeated level can be a repetition of the same false positive.
            is_independent = trial_count > 1 or (
                trial_count == 1 and level != last_fit_level[parameter_index]
            )
            # If kp is 0, the equation does not depend on the previous level.
            uses_previous_level = PARAMETER_GRID[parameter_index, 0] > 0
            if uses_previous_level and trial_count == 1 and step > 1:
                if previous_level != last_fit_level[parameter_index]:
                    # Two pairs imply different levels for the step that they share.
                    log_odds[parameter_index] = 0.0
                    continue
            elif uses_previous_level:
                p_value *= grid.LEVEL_COUNT  # The previous level was unconstrained.
                is_independent = is_independent and follows_gap
            if is_independent:
                # Correct for `trial_count` trials, so that chance fits have no expected gain.
                increment = -math.log(2 * trial_count * p_value)
                log_odds[parameter_index] = max(log_odds[parameter_index] + increment, 0.0)
            last_fit_step[parameter_index] = step
            last_fit_level[parameter_index] = level
        max_log_odds = 0.0
        for value in log_odds:  # `log_odds.max()` takes numba half a second longer to compile.
            max_log_odds = max(max_log_odds, value)
        if max_log_odds > MIN_LOG_ODDS and len(_select_best_indices(log_odds, max_log_odds)) == 1:
            break
    if max_log_odds > MIN_LOG_ODDS:
        return _select_best_indices(log_odds, max_log_odds)
    return [index for index in range(len(is_fallback)) if is_fallback[index]]


@jitable
def _identify_proportional_parameters(u_in: np.ndarray, uncertainty: float) -> list[int]:
    """Return the PROPORTIONAL_INDICES that map `u_in`, (steps,), to enough distinct levels.

    These take precedence. If the timestamps are round numbers, other parameter sets fit every pair
    of such a breath, with incorrect levels, whereas a breath with ki > 0 does not pass this test.
    """
    parameter_indices = []
    for parameter_index in PROPORTIONAL_INDICES:
        kp = PARAMETER_GRID[parameter_index, 0]
        setpoint = PARAMETER_GRID[parameter_index, 2]
        level_tolerance = compute_tolerance(uncertainty, kp, 0.0) / (kp * grid.LEVEL_SPACING)
        is_level_seen = np.zeros(grid.LEVEL_COUNT)
        distinct_level_count = 0
        log_odds = 0.0
        for opening in u_in:
            unrounded_level = (setpoint - opening / kp - grid.MIN_PRESSURE) / grid.LEVEL_SPACING
            level = np.rint(unrounded_level)
            if (
                abs(unrounded_level - level) <= level_tolerance
                and 0 <= level < grid.LEVEL_COUNT
                and not is_level_seen[int(level)]
            ):
                is_level_seen[int(level)] = 1
                distinct_level_count += 1
                log_odds -= math.log(2 * level_tolerance * len(u_in))
        if log_odds > MIN_LOG_ODDS and distinct_level_count >= MIN_DISTINCT_LEVEL_COUNT:
            parameter_indices.append(int(parameter_index))
    return parameter_indices


@jitable
def _select_best_indices(log_odds: np.ndarray, max_log_odds: float) -> list[int]:
    """Return the indices at which `log_odds` is within LOG_ODDS_MARGIN of `max_log_odds`."""
    threshold = max_log_odds - LOG_ODDS_MARGIN
    return [index for index in range(len(log_odds)) if log_odds[index] > threshold]


@jitable
def _fit_pair(
    previous_u_in: float, u_in: float, dt: float, uncertainty: float
) -> list[tuple[int, float, float, float]]:
    """Return each (parameter index, previous level, level, p-value) that fits a noiseless pair."""
    weight = controller.compute_integral_weight(dt)
    # The left side of the module's equation is `intercept + slope * level_delta`.
    intercept = u_in + controller.INTEGRAL_TIME_CONSTANT * (u_in - previous_u_in) / dt
    tolerance = compute_tolerance(uncertainty, controller.GAINS[-1], controller.GAINS[-1]) / weight
    phases = np.empty(2 * MAX_LEVEL_DELTA + 1)
    pair_fits = []
    for block_start in range(0, len(PARAMETER_GRID), KP_BLOCK_SIZE):
        kp = PARAMETER_GRID[block_start, 0]
        slope = controller.INTEGRAL_TIME_CONSTANT * kp * grid.LEVEL_SPACING / dt
        min_delta, delta_count = _compute_delta_range(kp, intercept, slope)
        for delta_index in range(delta_count):
            phases[delta_index] = PHASE_SCALE * (intercept + slope * (min_delta + delta_index))
        block_phases = PARAMETER_PHASES[block_start : block_start + KP_BLOCK_SIZE].copy()
        index_pairs = find_integer_sums(block_phases, phases[:delta_count], PHASE_SCALE * tolerance)
        for block_offset, delta_index in index_pairs:
            parameter_index = block_start + block_offset
            ki = PARAMETER_GRID[parameter_index, 1]
            setpoint = PARAMETER_GRID[parameter_index, 2]
            pressure = setpoint - phases[delta_index] / PHASE_SCALE / (kp + ki)
            unrounded_level = (pressure - grid.MIN_PRESSURE) / grid.LEVEL_SPACING
            level = np.rint(unrounded_level)
            previous_level = level - (min_delta + delta_index)
            residual = abs(unrounded_level - level) * grid.LEVEL_SPACING * (kp + ki)
            if (
                residual <= tolerance
                and 0 <= level < grid.LEVEL_COUNT
                and 0 <= previous_level < grid.LEVEL_COUNT
            ):
                p_value = 2 * tolerance * weight / ((kp + ki * weight) * grid.LEVEL_SPACING)
                pair_fits.append((parameter_index, previous_level, level, p_value))
    return pair_fits


@jitable
def _compute_delta_range(kp: float, intercept: float, slope: float) -> tuple[int, int]:
    """Return the minimum and the count of the level deltas that imply a feasible control error."""
    if kp == 0:
        return 0, 1
    max_gain_sum = kp + controller.GAINS[-1]
    lower_bound = (max_gain_sum * (controller.SETPOINTS[0] - grid.MAX_PRESSURE) - intercept) / slope
    upper_bound = (
        max_gain_sum * (controller.SETPOINTS[-1] - grid.MIN_PRESSURE) - intercept
    ) / slope
    min_delta = math.floor(max(lower_bound, -MAX_LEVEL_DELTA))
    max_delta = math.ceil(min(upper_bound, MAX_LEVEL_DELTA))
    return min_delta, max(max_delta + 1 - min_delta, 0)
