"""Enumerates candidate constraints for the unsolved steps on one side of an anchor."""

import numpy as np

from vent.ventilator.matching.constraints import (
    NO_ANCHOR,
    Constraint,
    build_known_command_constraint,
    build_ramp_constraint,
    build_symmetry_constraint,
    build_zero_noise_constraint,
)
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.state import NOISE_THRESHOLD, SolverState, compute_noise

# The maximum span of a constraint, in steps. Each step consumes about 2 of the 15 digits of `u_in`.
MAX_CONSTRAINT_SPAN = 6


@jitable
def list_candidates(state: SolverState, anchor: int, direction: int, span: int) -> list[Constraint]:
    """Return the constraints on `span` steps from `anchor` in `direction` (±1), nearest first."""
    candidates = []
    for distance in range(1, min(span, MAX_CONSTRAINT_SPAN) + 1):
        step = anchor + direction * distance
        if not np.isnan(state.command[step]):
            if direction > 0:
                candidates.append(build_known_command_constraint(state, anchor, step))
            break
        candidates.append(build_zero_noise_constraint(state, anchor, step))
        if 0 <= step - 2 * direction < len(state.level):
            max_noise_only_count = 2 if distance == 3 else 0
            for noise_only_count in range(max_noise_only_count + 1):
                candidates.append(build_ramp_constraint(state, anchor, step, noise_only_count))
        if distance == 2:
            _append_symmetry_candidates(state, anchor, direction, span, candidates)
    return candidates


@jitable
def _append_symmetry_candidates(
    state: SolverState, anchor: int, direction: int, span: int, candidates: list[Constraint]
) -> None:
    """Append constraints that pair the two steps after `anchor` with two on the opposite ramp."""
    first_step = anchor + direction
    second_step = anchor + 2 * direction
    third_step = anchor + 3 * direction
    fourth_step = anchor + 4 * direction
    end_step = anchor + span * direction
    near_pair = (anchor, first_step, anchor, second_step)
    partly_clipped_pair = (anchor, first_step, NO_ANCHOR, second_step)
    has_end_anchor = not np.isnan(state.command[end_step])
    gap_length = span - 1 if has_end_anchor else span

    # Case 1: the pair on the opposite ramp is already solved, or is noise-only.
    opposite_pairs = []
    for inner_step, outer_step in ((anchor, anchor - direction), (end_step, end_step + direction)):
        if _has_noise(state, inner_step) and _has_noise(state, outer_step):
            opposite_pairs.append((inner_step, inner_step, outer_step, outer_step))
    for distance in range(3, min(gap_length, MAX_CONSTRAINT_SPAN)):
        step = anchor + direction * distance
        opposite_pairs.append((NO_ANCHOR, step, NO_ANCHOR, step + direction))
    for opposite_pair in opposite_pairs:
        candidates.append(build_symmetry_constraint(state, partly_clipped_pair, opposite_pair))
        candidates.append(build_symmetry_constraint(state, near_pair, opposite_pair))

    # Case 2: its levels are unknowns too, and its commands propagate from `anchor` or `end_step`.
    if gap_length >= 4:
        opposite_pair = (anchor, third_step, NO_ANCHOR, fourth_step)
        candidates.append(build_symmetry_constraint(state, near_pair, opposite_pair))
        if direction > 0 or gap_length > 4 or not has_end_anchor:
            opposite_pair = (anchor, third_step, anchor, fourth_step)
            candidates.append(build_symmetry_constraint(state, near_pair, opposite_pair))
    if gap_length > 4 and has_end_anchor and direction > 0:
        opposite_pair = (end_step, end_step - 1, end_step, end_step - 2)
        candidates.append(build_symmetry_constraint(state, near_pair, opposite_pair))


@jitable
def _has_noise(state: SolverState, step: int) -> bool:
    """Return whether `step` is in bounds and its noise is known and nonzero."""
    return 0 <= step < len(state.level) and abs(compute_noise(state, step)) > NOISE_THRESHOLD
