"""The solver's state for one breath and one parameter set, and the control law evaluated on it."""

from typing import NamedTuple

import numpy as np

from vent.ventilator import controller, grid
from vent.ventilator.matching.jit import jitable

# A smaller difference between `u_in` and the command, in percent open, is rounding error.
NOISE_THRESHOLD = 1e-6


class SolverState(NamedTuple):
    """A partially solved breath. Arrays are (steps,), with NaN for unknown or unusable values."""

    kp: float
    ki: float
    setpoint: float
    uncertainty: float  # an upper bound on the absolute error of `u_in`
    time: np.ndarray
    u_in: np.ndarray  # NaN on saturated and noise-only steps
    unsaturated_u_in: np.ndarray  # NaN on saturated steps only
    level: np.ndarray
    command: np.ndarray


@jitable
def compute_error(state: SolverState, step: int) -> float:
    """Return the control error at `step`, in cmH2O, or NaN if its level is unknown."""
    return state.setpoint - (grid.MIN_PRESSURE + state.level[step] * grid.LEVEL_SPACING)


@jitable
def compute_noise(state: SolverState, step: int) -> float:
    """Return the noise at `step`, or NaN if its command is unknown or saturated."""
    command = state.command[step]
    if controller.MIN_OPENING < command < controller.MAX_OPENING:
        return state.u_in[step] - command
    return np.nan


@jitable
def propagate_integral(state: SolverState, anchor: int, step: int) -> float:
    """Return the integral at `step`, propagated from the known command at step `anchor`."""
    if state.ki == 0:
        return 0.0
    time = state.time
    integral = (state.command[anchor] - _compute_proportional_term(state, anchor)) / state.ki
    for index in range(anchor + 1, step + 1):
        weight = controller.compute_integral_weight(time[index] - time[index - 1])
        integral = controller.update_integral(integral, compute_error(state, index), weight)
    for index in range(anchor, step, -1):
        weight = controller.compute_integral_weight(time[index] - time[index - 1])
        integral = controller.revert_integral(integral, compute_error(state, index), weight)
    return integral


@jitable
def propagate_command(state: SolverState, anchor: int, step: int) -> float:
    """Return the command at `step`, propagated forward or backward from step `anchor`."""
    proportional_term = _compute_proportional_term(state, step)
    return proportional_term + state.ki * propagate_integral(state, anchor, step)


@jitable
def _compute_proportional_term(state: SolverState, step: int) -> float:
    """Return `kp * error` at `step`. If kp is 0, return 0 even if the level is unknown."""
    return state.kp * compute_error(state, step) if state.kp > 0 else 0.0


@jitable
def create_nan_array(length: int) -> np.ndarray:
    """Return a float64 array of NaN with shape (length,)."""
    array = np.empty(length)
    for index in range(length):
        array[index] = np.nan
    return array


@jitable
def copy_array(destination: np.ndarray, source: np.ndarray) -> None:
    """Assign `destination[:] = source`. The slice assignment takes seconds longer to compile."""
    for index in range(len(destination)):
        destination[index] = source[index]
