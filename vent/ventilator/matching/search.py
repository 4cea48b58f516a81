"""Solves one constraint for its unknown levels, and computes the p-value of the solution."""

import math

import numpy as np

from vent.ventilator import controller, grid
from vent.ventilator.matching.constraints import (
    KNOWN_COMMAND,
    NO_ANCHOR,
    NOISE_SHAPE,
    ZERO_NOISE,
    Constraint,
    compute_residual,
    get_step_range,
)
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.lattice import solve_equation
from vent.ventilator.matching.precision import compute_tolerance
from vent.ventilator.matching.state import SolverState, propagate_command

# A search with a smaller radius around the initial estimate, in levels, is too likely to miss.
MIN_SEARCH_RADIUS = 8
# The maximum number of level combinations per half of the unknowns, which bounds the search time.
MAX_COMBINATION_COUNT = 60_000
# A smaller coefficient is round-off error: the constraint does not depend on that level.
MIN_COEFFICIENT = 1e-12


@jitable
def solve_constraint(
    state: SolverState, constraint: Constraint, max_p_value: float
) -> tuple[float, int]:
    """Write the levels and commands that `constraint` determines to `state`.

    The search radius is limited so that a chance solution has probability `max_p_value` at most.

    Returns:
        The p-value: the probability of a chance solution at least this close to the initial
        estimate, or infinity if there is no unique solution. Then the search radius, in levels.
    """
    if np.isnan(constraint.constant):
        return math.inf, 0
    level = state.level
    first_step, last_step = get_step_range(constraint)
    unsolved_steps = [step for step in range(first_step, last_step + 1) if np.isnan(level[step])]
    _interpolate_levels(level, first_step, last_step)
    variable_steps, coefficients = _compute_coefficients(state, constraint, unsolved_steps)

    p_value = math.inf
    radius = 0
    offsets = np.zeros(len(variable_steps))
    if len(variable_steps) > 0:
        if constraint.kind == KNOWN_COMMAND:
            _center_levels(level, variable_steps, coefficients, compute_residual(state, constraint))
        tolerance = compute_tolerance(state.uncertainty, state.kp, state.ki)
        trial_p_value = 2 * tolerance / abs(coefficients[0])
        radius = _compute_search_radius(len(variable_steps), max_p_value / trial_p_value)
        residual = compute_residual(state, constraint)
        is_solved = False
        if radius >= MIN_SEARCH_RADIUS:
            is_solved = solve_equation(residual, coefficients, tolerance, radius, offsets)
        if is_solved:
            max_offset = float(MIN_SEARCH_RADIUS)
            for offset in offsets[1:]:
                max_offset = max(max_offset, abs(offset))
            p_value = trial_p_value * (2 * max_offset) ** (len(variable_steps) - 1.0)

    for index, step in enumerate(variable_steps):
        level[step] += offsets[index]
        if not 0 <= level[step] < grid.LEVEL_COUNT:
            p_value = math.inf
    if p_value < math.inf and not _write_commands(state, constraint):
        p_value = math.inf
    for step in unsolved_steps:
        if p_value == math.inf or step not in variable_steps:
            level[step] = np.nan
    return p_value, radius


@jitable
def _write_commands(state: SolverState, constraint: Constraint) -> bool:
    """Write a solved constraint's commands to `state`; if any saturates, return False instead."""
    if constraint.kind == ZERO_NOISE:
        state.command[constraint.steps[0]] = constraint.constant
    if constraint.kind != NOISE_SHAPE:
        return True
    # The first pass validates all commands, and the second writes them.
    for is_write_pass in (False, True):
        for term_index in range(4):
            anchor = constraint.anchors[term_index]
            step = constraint.steps[term_index]
            if anchor != NO_ANCHOR and np.isnan(state.command[step]):
                command = propagate_command(state, anchor, step)
                if not controller.MIN_OPENING < command < controller.MAX_OPENING:
                    return False
                if is_write_pass:
                    state.command[step] = command
    return True


@jitable
def _compute_coefficients(
    state: SolverState, constraint: Constraint, unsolved_steps: list[int]
) -> tuple[list[int], np.ndarray]:
    """Return the `unsolved_steps` on which `constraint` depends, and their coefficients.

    A coefficient is the residual's derivative with respect to a level, by finite differences. The
    coefficient with the largest magnitude comes first.
    """
    residual = compute_residual(state, constraint)
    variable_steps: list[int] = []
    coefficients = np.empty(len(unsolved_steps))
    for step in unsolved_steps:
        # The residual is affine, and a large increment minimizes the cancellation error.
        state.level[step] += grid.LEVEL_COUNT
        coefficient = (compute_residual(state, constraint) - residual) / grid.LEVEL_COUNT
        state.level[step] -= grid.LEVEL_COUNT
        if abs(coefficient) > MIN_COEFFICIENT:
            last_index = len(variable_steps)
            variable_steps.append(step)
            coefficients[last_index] = coefficient
            if abs(coefficient) > abs(coefficients[0]):
                variable_steps[last_index] = variable_steps[0]
                variable_steps[0] = step
                coefficients[last_index] = coefficients[0]
                coefficients[0] = coefficient
    return variable_steps, coefficients[: len(variable_steps)]


@jitable
def _interpolate_levels(level: np.ndarray, first_step: int, last_step: int) -> None:
    """Replace NaN in `level` from `first_step` to `last_step`, inclusive, by linear interpolation.

    If no level in or next to that range is known, use the midpoint of the grid.
    """
    min_step = max(first_step - 1, 0)
    max_step = min(last_step + 1, len(level) - 1)
    for step in range(first_step, last_step + 1):
        if not np.isnan(level[step]):
            continue
        right_step = step
        while right_step < max_step and np.isnan(level[right_step]):
            right_step += 1
        left_level = level[step - 1] if step > min_step else np.nan
        right_level = level[right_step]
        if np.isnan(left_level) and np.isnan(right_level):
            for index in range(first_step, last_step + 1):
                level[index] = grid.LEVEL_COUNT // 2
            return
        if np.isnan(left_level):
            level[step] = right_level
        elif np.isnan(right_level):
            level[step] = left_level
        else:
            level[step] = np.rint(left_level + (right_level - left_level) / (right_step - step + 1))


@jitable
def _center_levels(
    level: np.ndarray, variable_steps: list[int], coefficients: np.ndarray, residual: float
) -> None:
    """Shift `level` at `variable_steps` by the common integer offset that minimizes `residual`.

    Do nothing if the coefficients nearly cancel, because the offset is then ill-conditioned.
    """
    coefficient_sum = 0.0
    for coefficient in coefficients:
        coefficient_sum += coefficient
    if abs(coefficient_sum) >= abs(coefficients[0]):
        for step in variable_steps:
            level[step] -= np.rint(residual / coefficient_sum)


@jitable
def _compute_search_radius(unknown_count: int, max_trial_count: float) -> int:
    """Return the largest radius, in levels, whose search needs at most `max_trial_count` trials.

    One unknown is derived from the others, so only `unknown_count - 1` are enumerated.
    """
    if unknown_count == 1:
        return grid.LEVEL_COUNT if max_trial_count >= 1 else 0
    width = min(
        max_trial_count ** (1 / (unknown_count - 1)),
        MAX_COMBINATION_COUNT ** (1 / (unknown_count // 2)),
    )
    return int(min(width / 2, grid.LEVEL_COUNT / 2))
