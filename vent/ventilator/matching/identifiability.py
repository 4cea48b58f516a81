"""Checks that a breath identifies kp and ki individually, and not only their sum.

A noiseless pair determines kp + ki and the setpoint, but only the product of kp and the level
change. A parameter set with the correct sum can therefore fit any number of isolated pairs from
another controller, with incorrect levels. The gains are verified only if the control law holds
without a gap from the second level of one pair to a different level.
"""

import numpy as np

from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.precision import compute_tolerance
from vent.ventilator.matching.state import SolverState, propagate_command

# A correct command's residual is below this multiple of the tolerance, even at the end of a ramp.
TOLERANCE_FACTOR = 100


@jitable
def are_gains_verified(state: SolverState) -> bool:
    """Return whether the control law is never violated, and links two distinct levels in a row."""
    if state.ki == 0:
        return True
    tolerance = TOLERANCE_FACTOR * compute_tolerance(state.uncertainty, state.kp, state.ki)
    is_verified = False
    anchor = -1
    previous_level = np.nan
    for step in range(len(state.level)):
        if np.isnan(state.command[step]):
            continue
        # The residual is NaN unless the command propagates to `step` from the previous anchor.
        residual = np.nan
        if anchor >= 0:
            residual = propagate_command(state, anchor, step) - state.command[step]
        if abs(residual) > tolerance:
            return False
        level = np.nan if np.isnan(residual) else state.level[step]
        if abs(level - previous_level) > 0:
            is_verified = True
        anchor = step
        previous_level = level
    return is_verified


@jitable
def discard_gain_dependent_values(state: SolverState) -> None:
    """Set all commands and levels to NaN, except the second level of each noiseless pair.

    That level depends on the gains only through kp + ki.
    """
    tolerance = compute_tolerance(state.uncertainty, state.kp, state.ki)
    for step in range(len(state.level) - 1, -1, -1):
        ends_noiseless_pair = (
            step > 0
            and state.command[step - 1] == state.u_in[step - 1]
            and abs(propagate_command(state, step - 1, step) - state.u_in[step]) <= tolerance
        )
        if not ends_noiseless_pair:
            state.level[step] = np.nan
        state.command[step] = np.nan
