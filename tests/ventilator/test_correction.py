import functools
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REPOSITORY, SENSOR_LEVELS, snap_to_levels

from vent.tables.sequence_reader import read_sequences
from vent.tables.sequences import compute_row_indexer
from vent.ventilator import post_processor
from vent.ventilator.correction import Correction
from vent.ventilator.matches import ControllerMatches, find_matches
from vent.ventilator.simulator import simulate_breaths
from vent.ventilator.task import VENTILATOR

STEP_COUNT = 20
STEP_INDEX = np.arange(STEP_COUNT)
SINE_PRESSURE = 15 + np.sin(STEP_INDEX / 2)
SETPOINT = 20.0
# Gains (kp, ki) that were recorded with exploration noise, and gains that never were.
NOISY_GAINS = (0, 3)
NOISELESS_GAINS = (6, 5)


def compute_commands(pressure, gains):
    """Return the commands, (steps,), from a reference control law sampled at 30 Hz."""
    kp, ki = gains
    integral = -0.4
    commands = []
    for step, error in enumerate(SETPOINT - pressure):
        if step > 0:
            integral += (error - integral) / 16
        commands.append(kp * error + ki * integral)
    return np.array(commands)


def read_breaths(frame):
    return read_sequences(VENTILATOR, frame, "optional")


def get_true_pressure(breaths):
    return breaths.labels[:, 0]


def replace_u_in(breaths, u_in):
    return replace(breaths, steps=breaths.steps.with_columns(u_in=u_in))


def make_matched_breath(pressure, gap_steps, gains=NOISY_GAINS):
    """Return one breath, and matches that hold its pressure and command except at `gap_steps`."""
    step_count = len(pressure)
    command = compute_commands(pressure, gains)
    frame = pl.DataFrame(
        {
            "time_step": np.arange(step_count) / 30,
            "u_in": command.clip(0, 100),
            "id": np.arange(step_count),
            "pressure": pressure,
        }
    )
    breaths = read_breaths(frame.with_columns(breath_id=1, R=20, C=20, u_out=0))
    is_matched = np.ones(step_count, bool)
    is_matched[gap_steps] = False
    kp, ki = gains
    matches = ControllerMatches(
        starts=np.array([0, step_count]),
        pressure=np.where(is_matched, pressure, np.nan),
        command=np.where(is_matched, command, np.nan),
        kp=np.array([kp], float),
        ki=np.array([ki], float),
        setpoint=np.array([SETPOINT]),
        is_precise=np.array([True]),
        likely_pressure=np.full(step_count, np.nan),
    )
    return breaths, matches


def clear_matches(matches):
    """Return a copy of `matches` whose pressures, commands and controller parameters are NaN."""
    field_names = ("pressure", "command", "kp", "ki", "setpoint")
    nan_fields = {name: np.full_like(getattr(matches, name), np.nan) for name in field_names}
    return replace(matches, **nan_fields)


def make_prediction(breaths):
    """Return the true pressures plus an autocorrelated error, (scored steps,)."""
    true_pressure = get_true_pressure(breaths)
    white_noise = np.random.default_rng(0).normal(0, 0.2, len(true_pressure))
    return true_pressure + np.convolve(white_noise, np.ones(12), "same")


def substitute_matches(prediction, matches):
    return np.where(np.isnan(matches.pressure), prediction, matches.pressure)


def compute_mae(breaths, prediction):
    return np.abs(prediction - get_true_pressure(breaths)).mean()


@pytest.fixture(scope="module")
def simulated_frame():
    return simulate_breaths(300, seed=0)


@pytest.fixture(scope="module")
def simulated_breaths(simulated_frame):
    return read_breaths(simulated_frame)


@pytest.fixture(scope="module")
def simulated_matches(simulated_breaths):
    return find_matches(simulated_breaths)


@pytest.fixture(scope="module")
def simulated_correction(simulated_breaths, simulated_matches):
    return Correction(simulated_breaths, simulated_matches)


def test_substitutes_matches_exactly_without_mutating_inputs():
    breaths, matches = make_matched_breath(SINE_PRESSURE, [7])
    prediction = np.full(STEP_COUNT, 5, np.float32)
    corrected = Correction(breaths, matches)(prediction)
    assert corrected[STEP_INDEX != 7].tolist() == SINE_PRESSURE[STEP_INDEX != 7].tolist()
    assert (prediction == 5).all()
    assert np.isnan(matches.pressure[7])


def test_prediction_is_unchanged_without_matches():
    breaths, matches = make_matched_breath(SINE_PRESSURE, [])
    prediction = SINE_PRESSURE + 1
    corrected = Correction(breaths, clear_matches(matches))(prediction)
    assert corrected.tolist() == (SINE_PRESSURE + 1).tolist()


def test_shape_mismatch_raises_value_error():
    correction = Correction(*make_matched_breath(SINE_PRESSURE, [7]))
    with pytest.raises(ValueError, match=r"\(19,\).*\(20,\)"):
        correction(SINE_PRESSURE[1:])


@pytest.mark.parametrize("gains", [NOISY_GAINS, (2, 4)])
def test_adjacent_commands_determine_single_step_gap(gains):
    prediction = SINE_PRESSURE.copy()
    prediction[7] += 3
    corrected = Correction(*make_matched_breath(SINE_PRESSURE, [7], gains))(prediction)
    assert corrected[7] == pytest.approx(SINE_PRESSURE[7], abs=0.03)


@given(
    gains=st.sampled_from([NOISY_GAINS, (2, 4), (1, 0.5)]),
    gap_length=st.integers(2, 10),
    seed=st.integers(0, 2**32),
)
def test_corrected_gap_is_consistent_with_next_command(gains, gap_length, seed):
    gap_steps = slice(5, 5 + gap_length)
    prediction = SINE_PRESSURE.copy()
    prediction[gap_steps] += np.random.default_rng(seed).uniform(1, 3, gap_length)
    corrected = Correction(*make_matched_breath(SINE_PRESSURE, gap_steps, gains))(prediction)
    expected_command = compute_commands(SINE_PRESSURE, gains)[gap_steps.stop]
    initial_residual = compute_commands(prediction, gains)[gap_steps.stop] - expected_command
    final_residual = compute_commands(corrected, gains)[gap_steps.stop] - expected_command
    assert abs(final_residual) < 0.01 * abs(initial_residual)


def test_constant_bias_is_extrapolated_past_last_match():
    corrected = Correction(*make_matched_breath(SINE_PRESSURE, slice(12, None)))(SINE_PRESSURE + 2)
    assert np.abs(corrected - SINE_PRESSURE).max() < 0.3


def test_saturation_bounds_pressure_only_in_noiseless_breath():
    gap_steps = slice(12, None)
    pressure = np.where(STEP_INDEX < 12, SINE_PRESSURE, 25)
    underestimate = np.where(STEP_INDEX < 12, SINE_PRESSURE, 18)
    assert (compute_commands(pressure, NOISELESS_GAINS)[gap_steps] < 0).all()
    assert (compute_commands(underestimate, NOISELESS_GAINS)[gap_steps] > 15).all()
    breaths, matches = make_matched_breath(pressure, gap_steps, NOISELESS_GAINS)
    corrected = Correction(breaths, matches)(underestimate)
    assert compute_commands(corrected, NOISELESS_GAINS)[gap_steps].max() < 1

    # The bound is not applied if `u_in` differs from a known command.
    noisy_u_in = breaths["u_in"].copy()
    noisy_u_in[11] += 1
    corrected = Correction(replace_u_in(breaths, noisy_u_in), matches)(underestimate)
    assert corrected == pytest.approx(underestimate, abs=0.01)

    # The bound is not applied if the gains were recorded with noise.
    corrected = Correction(*make_matched_breath(pressure, gap_steps, (1, 0.5)))(underestimate)
    assert corrected == pytest.approx(underestimate, abs=0.01)


def test_relative_pressures_determine_differences_but_not_offset():
    breaths, matches = make_matched_breath(SINE_PRESSURE, [])
    unshifted_matches = replace(clear_matches(matches), likely_pressure=SINE_PRESSURE)
    shifted_matches = replace(unshifted_matches, likely_pressure=SINE_PRESSURE - 15)
    prediction = np.full(STEP_COUNT, 15.0)
    unshifted_result = Correction(breaths, unshifted_matches)(prediction)
    shifted_result = Correction(breaths, shifted_matches)(prediction)
    assert np.diff(shifted_result) == pytest.approx(np.diff(SINE_PRESSURE), abs=0.01)
    assert shifted_result == pytest.approx(unshifted_result, abs=0.05)


def test_correction_has_lower_mae_than_substitution(simulated_breaths, simulated_matches):
    identified_indices = np.flatnonzero(np.isfinite(simulated_matches.setpoint))
    breaths = simulated_breaths.take(identified_indices)
    matches = simulated_matches.take(identified_indices)
    prediction = make_prediction(breaths)
    corrected_mae = compute_mae(breaths, Correction(breaths, matches)(prediction))
    assert corrected_mae < 0.85 * compute_mae(breaths, substitute_matches(prediction, matches))


def test_improves_prediction_that_already_contains_matches(
    simulated_breaths, simulated_matches, simulated_correction
):
    prediction = substitute_matches(make_prediction(simulated_breaths), simulated_matches)
    corrected_mae = compute_mae(simulated_breaths, simulated_correction(prediction))
    assert corrected_mae < compute_mae(simulated_breaths, prediction)


def test_true_pressure_is_a_fixed_point(simulated_breaths, simulated_correction):
    pressure = get_true_pressure(simulated_breaths)
    assert np.abs(simulated_correction(pressure) - pressure).max() <= 0.02


@pytest.mark.parametrize(("scale", "offset"), [(0.5, 0), (0.01, 0), (2, 0), (10, 0), (1, 1)])
def test_mismatched_controller_does_not_increase_mae(simulated_breaths, scale, offset):
    breaths = replace_u_in(simulated_breaths, simulated_breaths["u_in"] * scale + offset)
    matches = find_matches(breaths)
    prediction = make_prediction(breaths)
    corrected_mae = compute_mae(breaths, Correction(breaths, matches)(prediction))
    assert corrected_mae < 1.02 * compute_mae(breaths, substitute_matches(prediction, matches))


@given(breath_indices=st.lists(st.integers(0, 299), min_size=1, max_size=12).map(np.array))
def test_result_is_independent_of_other_breaths(
    simulated_breaths, simulated_matches, simulated_correction, breath_indices
):
    prediction = make_prediction(simulated_breaths)
    _, step_indices = compute_row_indexer(simulated_matches.starts, breath_indices)
    subset_correction = Correction(
        simulated_breaths.take(breath_indices), simulated_matches.take(breath_indices)
    )
    expected = simulated_correction(prediction)[step_indices]
    assert subset_correction(prediction[step_indices]).tolist() == expected.tolist()


def test_breaths_with_at_most_one_scored_step_do_not_affect_others(
    simulated_frame, simulated_breaths, simulated_correction
):
    breath_id = pl.col("breath_id")
    step_index = pl.int_range(pl.len()).over("breath_id")
    # Every third breath is truncated to 0 or 1 scored steps.
    is_truncated = (breath_id % 3 == 0) & (step_index >= breath_id % 2)
    u_out = pl.when(is_truncated).then(1).otherwise("u_out")
    breaths = read_breaths(simulated_frame.with_columns(u_out=u_out))
    actual = Correction(breaths, find_matches(breaths))(get_true_pressure(breaths) + 1)
    expected = simulated_correction(get_true_pressure(simulated_breaths) + 1)

    unchanged_indices = np.flatnonzero(breaths.ids.to_numpy() % 3 != 0)
    _, actual_steps = compute_row_indexer(breaths.scored_starts, unchanged_indices)
    _, expected_steps = compute_row_indexer(simulated_breaths.scored_starts, unchanged_indices)
    assert np.isfinite(actual).all()
    assert actual[actual_steps].tolist() == expected[expected_steps].tolist()


@pytest.mark.parametrize("gains", [NOISY_GAINS, NOISELESS_GAINS])
def test_long_gap_is_numerically_stable(gains):
    pressure = np.r_[SINE_PRESSURE, np.full(1024 - 2 * STEP_COUNT, 25), SINE_PRESSURE]
    gap_steps = slice(STEP_COUNT, -STEP_COUNT)
    corrected = Correction(*make_matched_breath(pressure, gap_steps, gains))(pressure)
    assert np.abs(corrected - pressure).max() < 0.05


def test_post_processor_corrects_gaps_and_snaps_to_grid():
    pressure = snap_to_levels(SINE_PRESSURE)
    breaths, matches = make_matched_breath(pressure, [7])
    prediction = pressure[:, None] + 3
    processor = post_processor.VentilatorPostProcessor()
    corrected = processor.build_postprocess_fn(breaths.with_side_input(matches))(prediction)
    snapped = processor.build_postprocess_fn(breaths)(prediction)
    assert corrected[:, 0] == pytest.approx(pressure)
    assert snapped[:, 0] == pytest.approx(snap_to_levels(pressure + 3))


def test_editing_correction_source_invalidates_cached_score(trained_project, monkeypatch):
    """The test edits a copy of the source, and a mock replaces the edited `Correction`."""
    source_directory = shutil.copytree(REPOSITORY / "vent/ventilator", trained_project / "source")
    monkeypatch.setattr(post_processor, "__file__", str(source_directory / "post_processor.py"))
    monkeypatch.setattr(
        post_processor, "_compute_code_version", post_processor._compute_code_version.__wrapped__
    )
    cached_mae = trained_project.run_json("score", "good")["final_mae"]
    pressure = trained_project.read_table("data/train.csv").filter(u_out=0)["pressure"]
    for level, module_name in enumerate(("correction", "error_model", "observations", "smoother")):
        predict_constant = functools.partial(np.full_like, fill_value=SENSOR_LEVELS[level])
        monkeypatch.setattr(post_processor, "Correction", Mock(return_value=predict_constant))
        assert trained_project.run_json("score", "good")["final_mae"] == cached_mae
        with (source_directory / f"correction/{module_name}.py").open("a") as file:
            file.write("EDITED = True\n")
        cached_mae = trained_project.run_json("score", "good")["final_mae"]
        assert cached_mae == pytest.approx((pressure - SENSOR_LEVELS[level]).abs().mean())
