"""Recovers the pressure changes in a breath that one noise ramp spans entirely.

The ramp's unknown offset is confounded with the pressure's, so no absolute level is identifiable.
But over two steps, with T the integrator's time constant and `level_delta` the level change,

    u + T * (u - previous u) / dt + (kp + ki) * pressure + T * kp * LEVEL_SPACING * level_delta / dt

is linear in time. Three consecutive pairs therefore give one equation in their level deltas.
"""

import math

import numpy as np

from vent.ventilator import controller, grid
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.lattice import solve_equation
from vent.ventilator.matching.precision import compute_tolerance
from vent.ventilator.matching.state import copy_array, create_nan_array

# (gain pairs, 2): kp and ki, in descending order so that the larger gains win a tie.
NOISY_GAINS = np.array(sorted(set(controller.NOISY_GAINS_BY_LUNG.values()), reverse=True))
# Such a ramp starts at step 0 and lasts about a second, so later steps are not searched.
MAX_SEARCH_STEP_COUNT = 80
# The search radius for a level delta, in levels: 14 cmH2O.
MAX_LEVEL_DELTA = 200
# The minimum length of a solved run, in steps: the span of one equation.
MIN_RUN_LENGTH = 4
# If kp is 0, a run must be longer, because even level deltas also fit with ki doubled.
MIN_RUN_LENGTH_ZERO_KP = 6
# The maximum probability that the search for a run's first level deltas succeeds by chance.
MAX_P_VALUE = 1e-3


@jitable
def find_relative_levels(
    time: np.ndarray, u_in: np.ndarray, uncertainty: float, out_level: np.ndarray
) -> None:
    """Write the longest run of levels that is known up to an offset to `out_level`, (steps,)."""
    u_in = u_in[:MAX_SEARCH_STEP_COUNT]
    best_run_length = 0
    for gain_index in range(len(NOISY_GAINS)):
        kp = NOISY_GAINS[gain_index, 0]
        ki = NOISY_GAINS[gain_index, 1]
        min_run_length = MIN_RUN_LENGTH if kp > 0 else MIN_RUN_LENGTH_ZERO_KP
        start_step = 1
        while len(u_in) - start_step >= max(best_run_length, 3):
            level = create_nan_array(len(u_in))
            run_length = _solve_run(kp, ki, time, u_in, uncertainty, start_step, level)
            if run_length > best_run_length and run_length >= min_run_length:
                best_run_length = run_length
                copy_array(out_level[: len(level)], level)
            start_step += max(run_length - 3, 1)


@jitable
def _solve_run(
    kp: float,
    ki: float,
    time: np.ndarray,
    u_in: np.ndarray,
    uncertainty: float,
    start_step: int,
    level: np.ndarray,
) -> int:
    """Fill `level`, (steps,), from `start_step` while the equation holds; return the run length.

    Return 0 if the solution is ambiguous.
    """
    level_deltas = np.zeros(3)  # at `step`, `step - 1` and `step - 2`
    for step in range(start_step + 2, len(u_in)):
        constant, coefficients, tolerance = _build_equation(kp, ki, time, u_in, uncertainty, step)
        if np.isnan(constant):
            break
        if step == start_step + 2:
            unknown_count = 3 if kp > 0 else 2
            trial_count = (2.0 * MAX_LEVEL_DELTA) ** (unknown_count - 1)
            p_value = 2 * tolerance / abs(coefficients[0]) * trial_count
            if p_value > MAX_P_VALUE:
                break
            is_solved = solve_equation(
                constant, coefficients[:unknown_count], tolerance, MAX_LEVEL_DELTA, level_deltas
            )
            if not is_solved:
                break
            level[start_step] = 0.0
            level[start_step + 1] = level_deltas[1]
            if kp > 0 and start_step > 1:  # Step 0 has a different setpoint.
                level[start_step - 1] = -level_deltas[2]
        else:
            level_deltas[2] = level_deltas[1]
            level_deltas[1] = level_deltas[0]
            partial_sum = (
                constant + coefficients[1] * level_deltas[1] + coefficients[2] * level_deltas[2]
            )
            level_deltas[0] = np.rint(-partial_sum / coefficients[0])
            if abs(partial_sum + coefficients[0] * level_deltas[0]) > tolerance:
                break
        level[step] = level[step - 1] + level_deltas[0]

    # The levels must be coprime. A constant `u_in` fits a constant pressure (GCD 0), and true gains
    # that are n times larger give n times the level deltas (GCD n).
    run_length = 0
    common_divisor = 0
    for relative_level in level:
        if not np.isnan(relative_level):
            run_length += 1
            common_divisor = math.gcd(common_divisor, int(relative_level))
    return run_length if common_divisor == 1 else 0


@jitable
def _build_equation(
    kp: float, ki: float, time: np.ndarray, u_in: np.ndarray, uncertainty: float, step: int
) -> tuple[float, np.ndarray, float]:
    """Return the constant, coefficients and tolerance of the collinearity equation at `step`.

    The coefficients, (3,), multiply the level deltas at `step`, `step - 1` and `step - 2`.
    """
    fraction = (time[step - 1] - time[step - 2]) / (time[step] - time[step - 2])
    weights = (fraction, -1.0, 1 - fraction)
    constant = 0.0
    cumulative_weight = 0.0
    amplification = 0.0
    coefficients = np.empty(3)
    for lag in range(3):
        index = step - lag
        derivative_gain = controller.INTEGRAL_TIME_CONSTANT / (time[index] - time[index - 1])
        constant += weights[lag] * (u_in[index] + derivative_gain * (u_in[index] - u_in[index - 1]))
        cumulative_weight += weights[lag]
        coefficients[lag] = grid.LEVEL_SPACING * (
            (kp + ki) * cumulative_weight + weights[lag] * kp * derivative_gain
        )
        amplification += abs(weights[lag]) * (1 + derivative_gain)
    return constant, coefficients, amplification * compute_tolerance(uncertainty, kp, ki)
