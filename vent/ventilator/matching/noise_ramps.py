"""Detects noise-only steps: the command is clipped to 0, so `u_in` equals a ramp of the noise."""

import numpy as np

from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.precision import ROUNDOFF_ERROR, compute_tolerance
from vent.ventilator.matching.state import create_nan_array

# A ramp is extrapolated this many steps to each side: about the length of an inspiration.
EXTRAPOLATION_STEP_COUNT = 30


@jitable
def mask_noise_only_steps(
    time: np.ndarray, usable_u_in: np.ndarray, uncertainty: float
) -> tuple[int, int]:
    """Set `usable_u_in`, (steps,), to NaN where three steps are collinear with nonzero slope.

    Such steps are noise-only and carry no information about the pressure. Return the first and
    last step of the first such ramp, or (0, 0) if there is none.
    """
    first_step = 0
    last_step = 0
    u_in = usable_u_in.copy()
    tolerance = compute_tolerance(uncertainty, 0.0, 0.0)
    for step in range(2, len(u_in)):
        fraction = (time[step - 1] - time[step - 2]) / (time[step] - time[step - 2])
        u_in_delta = u_in[step] - u_in[step - 2]
        residual = u_in[step - 2] + fraction * u_in_delta - u_in[step - 1]
        if u_in_delta != 0 and abs(residual) <= tolerance:
            for masked_step in range(step - 2, step + 1):
                usable_u_in[masked_step] = np.nan
            if last_step == 0:
                first_step = step - 2
                last_step = step
            elif last_step == step - 1:
                last_step = step
    return first_step, last_step


@jitable
def subtract_ramp(
    time: np.ndarray,
    u_in: np.ndarray,
    usable_u_in: np.ndarray,
    uncertainty: float,
    first_step: int,
    last_step: int,
) -> tuple[np.ndarray, float]:
    """Return `usable_u_in` minus the ramp from `first_step` to `last_step`, and its uncertainty.

    The result has shape (steps,), and is NaN beyond EXTRAPOLATION_STEP_COUNT steps from the ramp.
    """
    slope = (u_in[last_step] - u_in[first_step]) / (time[last_step] - time[first_step])
    denoised_u_in = create_nan_array(len(u_in))
    max_distance = 0
    start_step = max(first_step - EXTRAPOLATION_STEP_COUNT, 0)
    stop_step = min(last_step + EXTRAPOLATION_STEP_COUNT, len(u_in))
    for step in range(start_step, stop_step):
        elapsed_time = time[step] - time[first_step]
        denoised_u_in[step] = usable_u_in[step] - u_in[first_step] - slope * elapsed_time
        if not np.isnan(denoised_u_in[step]):
            max_distance = max(max_distance, first_step - step, step - last_step)
    amplification = 2 + max_distance / (last_step - first_step)
    return denoised_u_in, (uncertainty + ROUNDOFF_ERROR) * amplification
