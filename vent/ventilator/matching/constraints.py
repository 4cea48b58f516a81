"""Linear constraints on the commands at up to four steps.

Given an anchor, a step whose command is known, the control law gives the command at a nearby step
as an affine function of the levels in between. So a constraint is a linear equation in the levels.
"""

from typing import NamedTuple

import numpy as np

from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.state import SolverState, propagate_command

# The values of `Constraint.kind`.
KNOWN_COMMAND = 0  # A step's command is already known, so the constraint is certain to hold.
ZERO_NOISE = 1  # The hypothesis that a step has no noise, so its command equals `u_in`.
NOISE_SHAPE = 2  # A hypothesis about the shape of the noise over three or four steps.

# The anchor of a term whose command is assumed to be clipped to 0, so that `u_in` is only noise.
# It is an np.int64 because numba compiles a separate specialization for each int literal.
NO_ANCHOR: int = np.int64(-1)  # type: ignore[assignment]

# Tuples with one element for each of a constraint's four terms.
TermSteps = tuple[int, int, int, int]
TermWeights = tuple[float, float, float, float]
# Two adjacent steps, each preceded by its anchor: (anchor, step, anchor, step).
AnchoredPair = tuple[int, int, int, int]


class Constraint(NamedTuple):
    """The equation `sum(weights * commands at steps) = constant`. Unused terms have weight 0."""

    kind: int
    constant: float
    anchors: TermSteps
    steps: TermSteps
    weights: TermWeights


@jitable
def build_known_command_constraint(state: SolverState, anchor: int, step: int) -> Constraint:
    """Return the constraint that the command propagated to `step` equals the known one."""
    return _build_single_term_constraint(KNOWN_COMMAND, state.command[step], anchor, step)


@jitable
def build_zero_noise_constraint(state: SolverState, anchor: int, step: int) -> Constraint:
    """Return the constraint that the command propagated to `step` equals `u_in`."""
    return _build_single_term_constraint(ZERO_NOISE, state.u_in[step], anchor, step)


@jitable
def build_ramp_constraint(
    state: SolverState, anchor: int, step: int, noise_only_count: int
) -> Constraint:
    """Return the constraint that the noise is collinear over three steps that end at `step`.

    The other two steps lie toward `anchor`. The `noise_only_count` steps farthest from `anchor`
    are assumed to be noise-only.
    """
    toward_anchor = -1 if step > anchor else 1
    middle_step = step + toward_anchor
    near_step = step + 2 * toward_anchor
    time = state.time
    fraction = (time[middle_step] - time[near_step]) / (time[step] - time[near_step])
    middle_anchor = NO_ANCHOR if noise_only_count > 1 else anchor
    far_anchor = NO_ANCHOR if noise_only_count > 0 else anchor
    anchors = (anchor, middle_anchor, far_anchor, NO_ANCHOR)
    steps = (near_step, middle_step, step, step)
    return _build_noise_constraint(state, anchors, steps, (fraction - 1, 1.0, -fraction, 0.0))


@jitable
def build_symmetry_constraint(
    state: SolverState, first_pair: AnchoredPair, second_pair: AnchoredPair
) -> Constraint:
    """Return the constraint that the noise has opposite slopes over two pairs of steps."""
    anchors = (first_pair[0], first_pair[2], second_pair[0], second_pair[2])
    steps = (first_pair[1], first_pair[3], second_pair[1], second_pair[3])
    time = state.time
    dt_ratio = (time[steps[1]] - time[steps[0]]) / (time[steps[3]] - time[steps[2]])
    return _build_noise_constraint(state, anchors, steps, (-0.5, 0.5, -dt_ratio / 2, dt_ratio / 2))


@jitable
def compute_residual(state: SolverState, constraint: Constraint) -> float:
    """Return the residual of `constraint` at the current levels, in the unit of `u_in`."""
    residual = constraint.constant
    for term_index in range(4):
        anchor = constraint.anchors[term_index]
        if anchor != NO_ANCHOR:
            command = propagate_command(state, anchor, constraint.steps[term_index])
            residual -= constraint.weights[term_index] * command
    return residual


@jitable
def get_step_range(constraint: Constraint) -> tuple[int, int]:
    """Return the first and last step, inclusive, whose level can affect `constraint`."""
    first_step = constraint.steps[0]
    last_step = constraint.steps[0]
    for term_index in range(4):
        anchor = constraint.anchors[term_index]
        if anchor != NO_ANCHOR:
            first_step = min(first_step, anchor, constraint.steps[term_index])
            last_step = max(last_step, anchor, constraint.steps[term_index])
    return first_step, last_step


@jitable
def _build_noise_constraint(
    state: SolverState, anchors: TermSteps, steps: TermSteps, weights: TermWeights
) -> Constraint:
    """Return the constraint that the weighted sum of the noise at `steps` is zero."""
    constant = 0.0
    for term_index in range(4):
        if weights[term_index] != 0:
            u_in = state.unsaturated_u_in if anchors[term_index] == NO_ANCHOR else state.u_in
            constant += weights[term_index] * u_in[steps[term_index]]
    return Constraint(NOISE_SHAPE, constant, anchors, steps, weights)


@jitable
def _build_single_term_constraint(kind: int, command: float, anchor: int, step: int) -> Constraint:
    """Return the constraint that the command propagated from `anchor` to `step` is `command`."""
    anchors = (anchor, NO_ANCHOR, NO_ANCHOR, NO_ANCHOR)
    steps = (step, step, step, step)
    return Constraint(kind, command, anchors, steps, (1.0, 0.0, 0.0, 0.0))
