"""Solves for the levels, given the parameters, by constraint propagation from noiseless pairs."""

import math

import numpy as np

from vent.ventilator.matching.candidates import list_candidates
from vent.ventilator.matching.constraints import (
    KNOWN_COMMAND,
    NOISE_SHAPE,
    Constraint,
    build_ramp_constraint,
    build_symmetry_constraint,
    build_zero_noise_constraint,
    get_step_range,
)
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.search import solve_constraint
from vent.ventilator.matching.state import SolverState, copy_array

# The maximum length of a noise pulse, in steps: 0.5 seconds.
MAX_PULSE_STEP_COUNT = 17
# The p-value threshold for a tentative solution, which a second test must then confirm.
TENTATIVE_MAX_P_VALUE = 3e-3
# The true levels in a gap are almost always within this many levels of their initial estimate.
EXHAUSTIVE_SEARCH_RADIUS = 100
# A `noise_only_count` of 0. As an int literal, it would make numba compile another specialization.
ZERO_COUNT: int = np.int64(0)  # type: ignore[assignment]


@jitable
def solve_noiseless_pairs(state: SolverState, max_p_value: float) -> int:
    """Solve the noiseless pairs, which need no anchor, and return the satisfied constraint count.

    A solution is kept if its p-value is at most `max_p_value`. An isolated pair is not counted,
    because all parameter sets with the same kp + ki can fit it equally well.
    """
    total_satisfied_count = 0
    for step in range(len(state.level)):
        if not np.isnan(state.level[step]) or np.isnan(state.u_in[step]):
            continue
        # If ki is 0, the command does not depend on the previous step.
        anchor = step - 1 if state.ki > 0 else step
        if anchor < 0 or np.isnan(state.u_in[anchor]):
            continue
        is_anchor_assumed = anchor < step and np.isnan(state.command[anchor])
        if is_anchor_assumed:
            state.command[anchor] = state.u_in[anchor]
        constraint = build_zero_noise_constraint(state, anchor, step)
        satisfied_count = _try_constraint(state, constraint, max_p_value)
        if not is_anchor_assumed:
            total_satisfied_count += satisfied_count
        elif satisfied_count > 0:
            total_satisfied_count += satisfied_count - 1
        else:
            state.command[anchor] = np.nan
    return total_satisfied_count


@jitable
def propagate_constraints(state: SolverState, max_p_value: float) -> int:
    """Solve outward from each anchor to a fixed point; return the satisfied constraint count."""
    step_count = len(state.level)
    # An anchor is retried in a direction only if its span in that direction has changed.
    attempted_spans = np.zeros(2 * step_count)
    total_satisfied_count = 0
    previous_total = -1
    while total_satisfied_count > previous_total and state.ki > 0:
        previous_total = total_satisfied_count
        # Sweep forward, then backward.
        for sweep_index in range(2 * step_count):
            if sweep_index < step_count:
                anchor = sweep_index
                direction = 1
            else:
                anchor = 2 * step_count - 1 - sweep_index
                direction = -1
            if np.isnan(state.command[anchor]) or not 0 <= anchor + direction < step_count:
                continue
            span = _measure_span(state, anchor, direction)
            if np.isnan(state.level[anchor + direction]) and attempted_spans[sweep_index] != span:
                attempted_spans[sweep_index] = span
                for constraint in list_candidates(state, anchor, direction, span):
                    satisfied_count = _try_constraint(state, constraint, max_p_value)
                    total_satisfied_count += satisfied_count
                    if satisfied_count > 0:
                        break
    return total_satisfied_count


@jitable
def _measure_span(state: SolverState, anchor: int, direction: int) -> int:
    """Return the distance to the next anchor or array boundary, at most MAX_PULSE_STEP_COUNT."""
    span = 1
    while span < MAX_PULSE_STEP_COUNT and np.isnan(state.command[anchor + direction * span]):
        if not 0 <= anchor + direction * (span + 1) < len(state.command):
            break
        span += 1
    return span


@jitable
def _try_constraint(state: SolverState, constraint: Constraint, max_p_value: float) -> int:
    """Solve `constraint`, and roll `state` back unless the solution is significant.

    Return the number of satisfied constraints: 0, 1, or 2 if a second one confirmed the solution.
    """
    if np.isnan(constraint.constant):
        return 0
    first_step, last_step = get_step_range(constraint)
    level = state.level[first_step : last_step + 1]
    command = state.command[first_step : last_step + 1]
    saved_level = level.copy()
    saved_command = command.copy()
    is_certain = constraint.kind == KNOWN_COMMAND
    # The next step can confirm a hypothesis, but after a gap it would confirm only the last level.
    is_confirmable = abs(constraint.steps[0] - constraint.anchors[0]) <= 1
    search_max_p_value = TENTATIVE_MAX_P_VALUE if is_certain or is_confirmable else max_p_value
    p_value, radius = solve_constraint(state, constraint, search_max_p_value)
    if p_value == math.inf:
        return 0
    # An exhaustive search includes the true levels. They satisfy a certain constraint, so a unique
    # solution is correct regardless of its p-value.
    if p_value <= max_p_value or (is_certain and radius >= EXHAUSTIVE_SEARCH_RADIUS):
        return 1
    if not is_certain:
        confirmations = _list_confirmations(state, constraint)
        for confirmation in confirmations:
            corrected_max_p_value = max_p_value / p_value / len(confirmations)
            if solve_constraint(state, confirmation, corrected_max_p_value)[0] < math.inf:
                return 2
    copy_array(level, saved_level)
    copy_array(command, saved_command)
    return 0


@jitable
def _list_confirmations(state: SolverState, constraint: Constraint) -> list[Constraint]:
    """Return constraints on the steps just past `constraint`, any one of which confirms it."""
    anchor = constraint.anchors[0]
    direction = 1 if constraint.steps[1] > anchor else -1
    frontier = anchor  # the farthest step solved from `anchor`
    for term_index in range(4):
        step = constraint.steps[term_index]
        if constraint.anchors[term_index] == anchor and (step - frontier) * direction > 0:
            frontier = step
    next_step = frontier + direction
    confirmations: list[Constraint] = []
    if not 0 <= next_step < len(state.level):
        return confirmations
    confirmations.append(build_zero_noise_constraint(state, frontier, next_step))
    if constraint.kind == NOISE_SHAPE:
        confirmations.append(build_ramp_constraint(state, frontier, next_step, ZERO_COUNT))
        if 0 <= next_step + direction < len(state.level):
            next_pair = (frontier, next_step, frontier, next_step + direction)
            solved_pair = (frontier, frontier, frontier - direction, frontier - direction)
            confirmations.append(build_symmetry_constraint(state, next_pair, solved_pair))
    return confirmations
