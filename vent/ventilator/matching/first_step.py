"""Matches the first step of a breath, at which the setpoint is usually still ramping up.

The setpoint increases by a constant amount per clock tick. So the first command is one equation in
two integers: the level, and the number of ticks since the start of the ramp.
"""

import numpy as np

from vent.ventilator import controller, grid
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.precision import compute_tolerance
from vent.ventilator.matching.search import MIN_SEARCH_RADIUS
from vent.ventilator.matching.state import (
    NOISE_THRESHOLD,
    SolverState,
    compute_noise,
    propagate_integral,
)

# The search covers the levels up to 10 cmH2O. Real breaths start below 7.5 cmH2O.
INITIAL_LEVEL_COUNT = 170
# The most frequent first level in real breaths: 6.3 cmH2O.
TYPICAL_INITIAL_LEVEL = 116


@jitable
def match_first_step(state: SolverState, max_p_value: float) -> None:
    """Set the level and command of step 0, if a unique solution has a p-value <= `max_p_value`."""
    if state.kp == 0 or len(state.level) < 3 or not np.isnan(state.level[0]):
        return
    if _solve_first_level(state, state.u_in[0], state.uncertainty, max_p_value):
        return
    noise = compute_noise(state, 1)
    if abs(noise) > NOISE_THRESHOLD:
        # A noise ramp may include step 0, so extrapolate it backward from steps 1 and 2.
        time = state.time
        noise -= (compute_noise(state, 2) - noise) * (time[1] - time[0]) / (time[2] - time[1])
        _solve_first_level(state, state.u_in[0] - noise, 4 * state.uncertainty, max_p_value)


@jitable
def _solve_first_level(
    state: SolverState, command: float, uncertainty: float, max_p_value: float
) -> bool:
    """Solve step 0 for the given `command`; on success, update `state` and return True."""
    error = (command - state.ki * propagate_integral(state, 1, 0)) / state.kp
    ramp_height = state.setpoint - controller.IDLE_SETPOINT
    tick_increment = ramp_height * controller.SETPOINT_RAMP_RATE * controller.CLOCK_TICK_SECONDS
    tolerance = compute_tolerance(uncertainty, state.kp, state.ki) / state.kp
    solution_level = 0
    solution_count = 0
    for level in range(INITIAL_LEVEL_COUNT):
        implied_setpoint = error + grid.MIN_PRESSURE + level * grid.LEVEL_SPACING
        setpoint_offset = implied_setpoint - controller.IDLE_SETPOINT
        residual = setpoint_offset - np.rint(setpoint_offset / tick_increment) * tick_increment
        if abs(residual) <= tolerance and -tolerance <= setpoint_offset <= ramp_height:
            solution_level = level
            solution_count += 1
    radius = max(abs(solution_level - TYPICAL_INITIAL_LEVEL), MIN_SEARCH_RADIUS)
    p_value = 2 * tolerance / tick_increment * 2 * radius
    if solution_count != 1 or p_value > max_p_value:
        return False
    state.level[0] = solution_level
    state.command[0] = command
    return True
