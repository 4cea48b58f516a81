"""Matches one breath: selects the usable steps, identifies the parameters, solves for levels."""

import math

import numpy as np

from vent.ventilator import controller, grid
from vent.ventilator.matching.first_step import match_first_step
from vent.ventilator.matching.identifiability import (
    are_gains_verified,
    discard_gain_dependent_values,
)
from vent.ventilator.matching.identification import PARAMETER_GRID, identify_parameters
from vent.ventilator.matching.jit import jitable
from vent.ventilator.matching.noise_ramps import mask_noise_only_steps, subtract_ramp
from vent.ventilator.matching.precision import (
    estimate_uncertainty,
    has_sufficient_precision,
    restore_timestamps,
)
from vent.ventilator.matching.propagation import propagate_constraints, solve_noiseless_pairs
from vent.ventilator.matching.relative_levels import find_relative_levels
from vent.ventilator.matching.state import (
    SolverState,
    copy_array,
    create_nan_array,
    propagate_command,
)

# The sampling interval is about 0.033 s. A `dt` outside these bounds indicates invalid timestamps.
MIN_DT_SECONDS = 1e-3
MAX_DT_SECONDS = 1.0
# A solution is a match if its p-value, the probability of so close a fit by chance, is this small.
MATCH_MAX_P_VALUE = 2e-6
# A solution that is no match is reported as likely if its p-value is this small.
LIKELY_MAX_P_VALUE = 1e-3


def match_breath(
    time_step: np.ndarray,
    u_in: np.ndarray,
    out_pressure: np.ndarray,
    out_likely_pressure: np.ndarray,
    out_command: np.ndarray,
    out_parameters: np.ndarray,
) -> bool:
    """Solve a breath's scored steps, and return False if its inputs have too few digits for that.

    The results are written to the `out_` arrays, which the caller fills with NaN. All arrays have
    shape (steps,), except `out_parameters`, (3,), which receives kp, ki and the setpoint.
    """
    step_count = len(u_in)
    unsaturated_u_in = create_nan_array(step_count)
    for step in range(step_count):
        if controller.MIN_OPENING < u_in[step] < controller.MAX_OPENING:
            unsaturated_u_in[step] = u_in[step]
    is_precise = has_sufficient_precision(time_step, unsaturated_u_in)
    for step in range(1, step_count):
        if not MIN_DT_SECONDS < time_step[step] - time_step[step - 1] < MAX_DT_SECONDS:
            return is_precise
    time, timestamp_uncertainty = restore_timestamps(time_step)
    uncertainty = estimate_uncertainty(unsaturated_u_in) + timestamp_uncertainty
    if uncertainty == math.inf:
        return is_precise

    usable_u_in = unsaturated_u_in.copy()
    ramp_first_step, ramp_last_step = mask_noise_only_steps(time, usable_u_in, uncertainty)
    has_ramp = ramp_last_step > ramp_first_step
    parameter_indices = identify_parameters(time, usable_u_in, uncertainty)
    denoised_u_in = usable_u_in
    denoised_uncertainty = uncertainty
    if has_ramp:
        denoised_u_in, denoised_uncertainty = subtract_ramp(
            time, u_in, usable_u_in, uncertainty, ramp_first_step, ramp_last_step
        )
        if len(parameter_indices) == 0:
            parameter_indices = identify_parameters(time, denoised_u_in, denoised_uncertainty)
    if len(parameter_indices) == 0:
        find_relative_levels(time, usable_u_in, uncertainty, out_likely_pressure)

    # Keep the values on which all parameter sets with the most satisfied constraints agree.
    max_satisfied_count = -1
    for parameter_index in parameter_indices:
        parameters = PARAMETER_GRID[parameter_index].copy()
        kp = parameters[0]
        ki = parameters[1]
        setpoint = parameters[2]
        level = create_nan_array(step_count)
        command = create_nan_array(step_count)
        # The states of the recorded and of the denoised breath share `level` and `command`.
        recorded_state = SolverState(
            kp, ki, setpoint, uncertainty, time, usable_u_in, unsaturated_u_in, level, command
        )
        states = [recorded_state]
        if has_ramp:
            all_nan = create_nan_array(step_count)
            denoised_state = SolverState(
                kp, ki, setpoint, denoised_uncertainty, time, denoised_u_in, all_nan, level, command
            )
            states.append(denoised_state)
        satisfied_count = 0
        for state in states:
            satisfied_count += solve_noiseless_pairs(state, MATCH_MAX_P_VALUE)
            satisfied_count += propagate_constraints(state, MATCH_MAX_P_VALUE)
        if satisfied_count < max_satisfied_count:
            continue

        matched_level = create_nan_array(step_count)
        if are_gains_verified(states[-1]):
            for state in states:
                match_first_step(state, MATCH_MAX_P_VALUE)
            copy_array(matched_level, level)
            for state in states:
                solve_noiseless_pairs(state, LIKELY_MAX_P_VALUE)
                propagate_constraints(state, LIKELY_MAX_P_VALUE)
            for state in states:
                match_first_step(state, LIKELY_MAX_P_VALUE)
            _fill_commands(states[0])
        else:
            discard_gain_dependent_values(states[-1])
            parameters[0] = np.nan
            parameters[1] = np.nan
        is_new_best = satisfied_count > max_satisfied_count
        _update_consensus(out_pressure, matched_level, is_new_best)
        _update_consensus(out_likely_pressure, level, is_new_best)
        _update_consensus(out_command, command, is_new_best)
        _update_consensus(out_parameters, parameters, is_new_best)
        max_satisfied_count = satisfied_count

    # Both pressure arrays hold levels up to this point. Convert them to cmH2O.
    for step in range(step_count):
        if not np.isnan(out_pressure[step]):
            out_likely_pressure[step] = np.nan
        out_pressure[step] = grid.MIN_PRESSURE + out_pressure[step] * grid.LEVEL_SPACING
        out_likely_pressure[step] = (
            grid.MIN_PRESSURE + out_likely_pressure[step] * grid.LEVEL_SPACING
        )
    return is_precise or max_satisfied_count > 0


@jitable
def _fill_commands(state: SolverState) -> None:
    """Propagate each known command forward and backward through the steps with known levels."""
    command = state.command
    step_count = len(command)
    for step in range(1, step_count):
        if np.isnan(command[step]) and not np.isnan(command[step - 1]):
            command[step] = propagate_command(state, step - 1, step)
    for step in range(step_count - 2, -1, -1):
        if np.isnan(command[step]) and not np.isnan(command[step + 1]):
            command[step] = propagate_command(state, step + 1, step)


@jitable
def _update_consensus(consensus: np.ndarray, candidate: np.ndarray, overwrite: bool) -> None:
    """Copy `candidate` to `consensus` if `overwrite` is set; otherwise set mismatches to NaN."""
    for index in range(len(consensus)):
        if overwrite or candidate[index] == consensus[index]:
            consensus[index] = candidate[index]
        else:
            consensus[index] = np.nan
