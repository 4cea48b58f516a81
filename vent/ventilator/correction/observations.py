"""Converts the matcher's results into at most one linear observation per step.

The controller's integral is the setpoint minus an exponential moving average of the pressure. So a
command determines the *feedback*, a convex combination of the pressure and that average:

    feedback = kp_fraction * pressure + (1 - kp_fraction) * average = setpoint - command / (kp + ki)

where `kp_fraction` is kp / (kp + ki).
"""

import numpy as np

from vent.tables.sequences import Sequences
from vent.ventilator import controller
from vent.ventilator.correction.segments import PackedSegments
from vent.ventilator.correction.smoother import Observations
from vent.ventilator.matches import ControllerMatches

# A smaller difference between `u_in` and the command, in percent open, is rounding error.
NOISE_THRESHOLD = 1e-3


def build_observations(
    breaths: Sequences,
    matches: ControllerMatches,
    segments: PackedSegments,
    row_indices: np.ndarray,
) -> Observations:
    """Return the observations for `segments`. `row_indices`, (packed steps,), index `breaths`."""
    step_index = segments.step_index
    breath_index = segments.breath_index
    first_slice = segments.time_slices[0]
    pressure = np.fmax(
        matches.pressure[step_index], matches.likely_pressure[step_index], dtype=np.float32
    )
    has_pressure = ~np.isnan(pressure)
    setpoint = matches.setpoint.astype(np.float32)[breath_index]
    # Without a setpoint, pressures are known only up to an offset, which the average then models.
    is_relative = np.isnan(setpoint)

    gain_sum = (matches.kp + matches.ki).astype(np.float32)
    kp_fraction = (matches.kp.astype(np.float32) / gain_sum)[breath_index]
    command, bound_sign = _infer_commands(breaths, matches, segments, row_indices, has_pressure)
    feedback = setpoint - command / gain_sum[breath_index]
    dt = breaths["time_step"][row_indices] - breaths["time_step"][row_indices - 1]
    weight = controller.compute_integral_weight(np.maximum(dt, 0, dtype=np.float32))

    # Ignore the command at a breath's first step, where the setpoint is still ramping up.
    breath_start_indices = np.flatnonzero(
        step_index[first_slice] == matches.starts[breath_index[first_slice]]
    )
    feedback[breath_start_indices] = np.nan
    weight[breath_start_indices] = 0
    bound_sign[breath_start_indices] = 0

    # A step has at most one observation. If both its pressure and its average are known, the
    # average is assigned directly, and the implied previous average is observed one step earlier.
    has_average = has_pressure & ~np.isnan(feedback) & (kp_fraction < 1)
    average = np.zeros_like(feedback)
    np.divide(feedback - kp_fraction * pressure, 1 - kp_fraction, out=average, where=has_average)
    follows_gap = has_average[first_slice.stop :] & ~has_pressure[segments.previous_index]
    after_gap_offsets = np.flatnonzero(follows_gap)
    after_gap_indices = after_gap_offsets + first_slice.stop
    gap_end_indices = segments.previous_index[after_gap_offsets]
    feedback[gap_end_indices] = controller.revert_integral(
        average[after_gap_indices], pressure[after_gap_indices], weight[after_gap_indices]
    )
    kp_fraction[gap_end_indices] = 0
    bound_sign[gap_end_indices] = 0
    observes_feedback = ~has_pressure & ~np.isnan(feedback)

    weight[has_average | is_relative] = 0
    average_decay = 1 - weight
    average_decay[has_average] = 0
    average_coefficient = np.where(observes_feedback, 1 - kp_fraction, 0)
    average_coefficient[has_pressure & is_relative] = -1
    return Observations(
        average_decay=average_decay,
        average_weight=weight,
        average_offset=average,
        pressure_coefficient=np.where(observes_feedback, kp_fraction, has_pressure),
        average_coefficient=average_coefficient,
        measurement=np.where(has_pressure, pressure, np.where(observes_feedback, feedback, 0)),
        bound_sign=bound_sign,
    )


def _infer_commands(
    breaths: Sequences,
    matches: ControllerMatches,
    segments: PackedSegments,
    row_indices: np.ndarray,
    has_pressure: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the commands, NaN if unknown, and `Observations.bound_sign`. Both are (packed steps,).

    In a noiseless breath, `u_in` equals the command, or bounds it if the valve is saturated.
    """
    command = matches.command[segments.step_index]
    u_in = breaths["u_in"][row_indices]
    bound_sign = np.zeros(len(u_in), np.int8)
    bound_sign[u_in <= controller.MIN_OPENING] = 1
    bound_sign[u_in >= controller.MAX_OPENING] = -1
    is_unsolved = np.isnan(command) & ~has_pressure

    # A breath can have noise if its gains were recorded with noise, if a command differs from
    # `u_in`, or if two consecutive unsaturated steps are unsolved.
    is_noiseless_breath = ~np.isnan(matches.kp)
    for kp, ki in set(controller.NOISY_GAINS_BY_LUNG.values()):
        is_noiseless_breath &= (matches.kp != kp) | (matches.ki != ki)
    is_noisy_step = np.abs(controller.clip_opening(command) - u_in) > NOISE_THRESHOLD
    is_noisy_step |= u_in != controller.clip_opening(u_in)  # `u_in` is outside the valve's range.
    is_unexplained = is_unsolved & (bound_sign == 0)
    segment_count = segments.time_slices[0].stop
    is_noisy_step[segment_count:] |= (
        is_unexplained[segment_count:] & is_unexplained[segments.previous_index]
    )
    is_noiseless_breath[segments.breath_index[is_noisy_step]] = False

    is_inferred = is_unsolved & is_noiseless_breath[segments.breath_index]
    bound_sign[~is_inferred] = 0
    return np.where(is_inferred, u_in, command).astype(np.float32), bound_sign
