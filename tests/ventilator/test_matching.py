import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SENSOR_LEVELS as LEVEL_PRESSURES
from support import SHARED_DIRECTORY, needs_shared

from vent.ventilator.matching import match_breaths
from vent.ventilator.simulator import simulate_breaths

# The recordings' gain sweep, listed independently of `controller.GAINS`.
GAINS = [0, 0.01, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
# The typical number of scored steps in a real breath.
STEP_COUNT = 30


def make_timestamps(seed=0, step_count=STEP_COUNT):
    """Return timestamps in seconds, (step_count,), that start at 0 and have jitter."""
    dt = np.random.default_rng(seed).uniform(0.032, 0.034, step_count - 1)
    return np.r_[0, dt.cumsum()]


def sample_pressures(center, seed=0, step_count=STEP_COUNT):
    """Return random on-grid pressures, (step_count,), within 1 cmH2O of `center`."""
    candidates = LEVEL_PRESSURES[np.abs(LEVEL_PRESSURES - center) < 1]
    return np.random.default_rng(seed).choice(candidates, step_count)


def compute_u_in(time, pressure, kp, ki, setpoint, noise=0.0):
    """Return `u_in`, (steps,), from a reference implementation of the control law."""
    integral = 2.0
    commands = []
    for dt, error in zip(np.diff(time, prepend=0), setpoint - pressure, strict=True):
        weight = dt / (dt + 0.5)
        integral = (1 - weight) * integral + weight * error
        commands.append(kp * error + ki * integral)
    return np.clip(np.clip(commands, 0, 100) + noise, 0, 100)


def make_triangular_pulse(time, peak_time, half_width, amplitude):
    return amplitude * np.maximum(1 - np.abs(time - peak_time) / half_width, 0)


def match_single_breath(time, u_in):
    """Return the `BatchResult` of one breath in which every step is scored."""
    return match_breaths(time, u_in, np.zeros(len(time), bool), np.array([0, len(time)]))


def match_frame(frame):
    """Return the matched pressures of `frame`, (rows,), with NaN on unmatched rows."""
    starts = np.r_[0, frame["breath_id"].rle().struct.field("len").cum_sum()]
    columns = [frame[name].to_numpy() for name in ("time_step", "u_in", "u_out")]
    return match_breaths(*columns, starts).pressure


def evaluate_matches(frame):
    """Return the fraction of scored steps that are matched, and the number of false matches."""
    matched_pressure = match_frame(frame)
    match_rate = np.isfinite(matched_pressure).sum() / (frame["u_out"] == 0).sum()
    is_false_match = np.abs(matched_pressure - frame["pressure"].to_numpy()) > 1e-6
    return match_rate, is_false_match.sum()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def assert_no_false_matches(matched_pressure, true_pressure):
    is_matched = np.isfinite(matched_pressure)
    assert_close(matched_pressure[is_matched], true_pressure[is_matched])


def read_real_breaths(filename):
    return pl.read_csv(
        SHARED_DIRECTORY / "ventilator" / filename, infer_schema_length=None
    ).drop_nulls()


@pytest.fixture(scope="module")
def simulated_frame():
    return simulate_breaths(300, seed=0)


@pytest.fixture(scope="module")
def baseline_matches(simulated_frame):
    """The matched pressures of the unmodified `simulated_frame`, (rows,)."""
    return match_frame(simulated_frame)


@settings(max_examples=300)
@given(
    gains=st.tuples(st.sampled_from(GAINS), st.sampled_from(GAINS)).filter(any),
    setpoint=st.sampled_from([10, 15, 20, 25, 30, 35]),
    seed=st.integers(0, 2**32),
)
def test_identifies_any_swept_parameters(gains, setpoint, seed):
    time = make_timestamps(seed)
    pressure = sample_pressures(setpoint - 3, seed)
    u_in = compute_u_in(time, pressure, *gains, setpoint)
    result = match_single_breath(time, u_in)
    assert_close(result.pressure[1:], pressure[1:])
    assert_no_false_matches(result.pressure, pressure)
    assert_close(result.command[1:], u_in[1:])
    assert (*result.kp, *result.ki, *result.setpoint) == (*gains, setpoint)


@pytest.mark.parametrize("gains", [(1, 0.5), (2, 4), (0, 3)])
@pytest.mark.parametrize("peak_time", [0.1, 0.45, 0.85], ids=["early", "middle", "late"])
def test_recovers_steps_within_noise_pulse(gains, peak_time):
    time = make_timestamps()
    pressure = sample_pressures(15)
    noise = make_triangular_pulse(time, peak_time, half_width=0.2, amplitude=12)
    result = match_single_breath(time, compute_u_in(time, pressure, *gains, 20, noise))
    assert_close(result.pressure[3:], pressure[3:])
    assert_close(result.command[3:], compute_u_in(time, pressure, *gains, 20)[3:])


@pytest.mark.parametrize("tick_count", [0, 1_000, 60_000, 127_000])
def test_recovers_first_step_during_setpoint_ramp(tick_count):
    time = make_timestamps()
    pressure = np.r_[LEVEL_PRESSURES[112], sample_pressures(12, step_count=STEP_COUNT - 1)]
    setpoint = np.r_[5 + 15 * 33 * tick_count / 2**22, np.full(STEP_COUNT - 1, 20)]
    result = match_single_breath(time, compute_u_in(time, pressure, 2, 4, setpoint))
    assert_close(result.pressure, pressure)


@pytest.mark.parametrize("gains", [(1, 0.5), (2, 4), (0, 3)])
def test_ramp_over_whole_breath_yields_only_relative_pressures(gains):
    time = make_timestamps()
    pressure = sample_pressures(15)
    u_in = compute_u_in(time, pressure, *gains, 20, noise=50 - 30 * time)
    result = match_single_breath(time, u_in)
    assert np.isnan([*result.pressure, *result.setpoint]).all()
    assert_close(np.diff(result.likely_pressure[1:]), np.diff(pressure[1:]))


def test_scaled_gains_do_not_yield_scaled_relative_pressures():
    time = make_timestamps()
    u_in = compute_u_in(time, sample_pressures(18), 0, 10, 20, noise=50 - 30 * time)
    assert np.isnan(match_single_breath(time, u_in).likely_pressure).all()


@pytest.mark.parametrize("gap_length", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("base_pressure", "gap_pressure", "saturation_limit"), [(21, 29, 0), (20, 10, 100)]
)
def test_recovers_short_saturated_gap(gap_length, base_pressure, gap_pressure, saturation_limit):
    time = make_timestamps()
    pressure = sample_pressures(base_pressure)
    pressure[10 : 10 + gap_length] = sample_pressures(gap_pressure, step_count=gap_length)
    u_in = compute_u_in(time, pressure, 6, 5, 25)
    assert (u_in == saturation_limit).sum() == gap_length
    assert_close(match_single_breath(time, u_in).pressure, pressure)


def test_long_saturated_gap_stays_unmatched():
    time = make_timestamps()
    pressure = sample_pressures(15)
    pressure[10:20] = sample_pressures(24, step_count=10)
    result = match_single_breath(time, compute_u_in(time, pressure, 6, 1, 20))
    assert np.flatnonzero(np.isnan(result.pressure)).tolist() == list(range(10, 20))


def test_noise_only_steps_allow_matching_a_fully_noisy_breath():
    time = make_timestamps()
    pressure = np.r_[sample_pressures(15, step_count=15), sample_pressures(25, step_count=15)]
    u_in = compute_u_in(time, pressure, 2, 1, 20, noise=60 - 40 * time)
    result = match_single_breath(time, u_in)
    assert_close(result.pressure[:15], pressure[:15])
    assert np.isnan(result.pressure[15:]).all()


def test_ambiguous_gains_yield_only_likely_pressure_at_second_step_of_pair():
    # Swapping kp and ki and doubling the level delta gives the same two values of `u_in`.
    time = make_timestamps(step_count=40)
    pressure = sample_pressures(40, step_count=40)
    first_steps = np.array([0, 12, 24, 36])
    second_steps = first_steps + 1
    pressure[first_steps] = LEVEL_PRESSURES[[100, 104, 93, 99]]
    pressure[second_steps] = LEVEL_PRESSURES[[103, 109, 86, 110]]
    result = match_single_breath(time, compute_u_in(time, pressure, 2, 1, 25))
    assert_close(result.likely_pressure[second_steps], pressure[second_steps])
    assert np.isnan(result.likely_pressure[first_steps]).all()
    assert np.isnan([*result.pressure, *result.kp, *result.ki]).all()


@settings(max_examples=300)
@given(
    gain_numerators=st.tuples(st.integers(0, 100), st.integers(0, 100)),
    setpoint=st.sampled_from([10, 12.5, 20, 22, 35, 40]),
    pressure_offset=st.integers(-4, 1),
    amplitude=st.sampled_from([0, -5, 12]),
    seed=st.integers(0, 2**32),
)
def test_parameters_outside_sweep_yield_no_false_matches(
    gain_numerators, setpoint, pressure_offset, amplitude, seed
):
    time = make_timestamps(seed)
    pressure = sample_pressures(setpoint + pressure_offset, seed)
    noise = make_triangular_pulse(time, peak_time=0.5, half_width=0.2, amplitude=amplitude)
    kp, ki = np.divide(gain_numerators, 20)
    u_in = compute_u_in(time, pressure, kp, ki, setpoint, noise)
    assert_no_false_matches(match_single_breath(time, u_in).pressure, pressure)


U_IN = pl.col("u_in")
TIME_STEP = pl.col("time_step")
UNIT_CONVERSIONS = {
    **{f"u_in/{divisor}": U_IN / divisor for divisor in (0.1, 0.5, 2, 3, 4, 10, 100)},
    **{f"u_in{offset:+}": U_IN + offset for offset in (-0.5, 1, 5)},
    **{f"time*{factor}": TIME_STEP * factor for factor in (0.5, 2, 10, 1000)},
    "time+1": TIME_STEP + 1,
    "u_in/2,time*2": [U_IN / 2, TIME_STEP * 2],
}


@pytest.mark.parametrize("conversion_name", UNIT_CONVERSIONS)
def test_converted_units_yield_no_false_matches(simulated_frame, conversion_name):
    converted_frame = simulated_frame.with_columns(UNIT_CONVERSIONS[conversion_name])
    _, false_match_count = evaluate_matches(converted_frame)
    assert false_match_count == 0


@pytest.mark.parametrize("level_offset", [-7, 7])
def test_setpoint_offset_by_integer_levels_aliases_to_swept_setpoint(level_offset):
    """Both setpoints give the same `u_in`, so only training labels can expose these matches."""
    time = make_timestamps()
    levels = np.searchsorted(LEVEL_PRESSURES, sample_pressures(15))
    setpoint = 20 + level_offset * (LEVEL_PRESSURES[-1] - LEVEL_PRESSURES[0]) / 949
    u_in = compute_u_in(time, LEVEL_PRESSURES[levels + level_offset], 1, 2, setpoint)
    result = match_single_breath(time, u_in)
    assert result.setpoint.tolist() == [20]
    assert_close(result.pressure[1:], LEVEL_PRESSURES[levels][1:])


@pytest.mark.parametrize(("step_count", "min_match_rate"), [(8, 0), (80, 0.7), (1024, 0.7)])
def test_matches_simulated_breaths_of_any_length(step_count, min_match_rate):
    frame = simulate_breaths(24_000 // step_count, seed=1, step_count=step_count)
    match_rate, false_match_count = evaluate_matches(frame)
    assert match_rate > min_match_rate
    assert false_match_count == 0


def test_long_random_breath_yields_no_matches():
    u_in = np.random.default_rng(0).uniform(0, 100, 1024)
    result = match_single_breath(make_timestamps(step_count=len(u_in)), u_in)
    assert np.isnan(result.pressure).all()


def test_expiratory_steps_are_never_matched():
    time = make_timestamps()
    u_in = compute_u_in(time, sample_pressures(15), 1, 2, 20)
    u_out = np.arange(STEP_COUNT) >= 20
    result = match_breaths(time, u_in, u_out, np.array([0, STEP_COUNT]))
    assert np.isnan(result.pressure).tolist() == u_out.tolist()


def test_result_is_independent_of_other_breaths(simulated_frame, baseline_matches):
    input_frame = simulated_frame.drop("pressure")
    chunk_matches = [match_frame(chunk) for chunk in input_frame.iter_slices(7 * 80)]
    np.testing.assert_array_equal(np.concatenate(chunk_matches), baseline_matches)


def test_breaths_shorter_than_three_steps_yield_no_matches():
    starts = np.array([0, 0, 1, 3, 3])
    result = match_breaths(np.array([0, 0, 0.03]), np.ones(3) / 3, np.zeros(3), starts)
    assert np.isnan(result.pressure).tolist() == [True, True, True]


def test_empty_input_yields_empty_result():
    assert match_breaths(np.zeros(0), np.zeros(0), np.zeros(0), np.array([0])).pressure.size == 0


def test_unequal_column_lengths_raise_value_error():
    with pytest.raises(ValueError, match=r"\b3\b.*\b4\b"):
        match_breaths(np.zeros(3), np.zeros(4), np.zeros(4), np.array([0, 4]))


@pytest.mark.parametrize("starts", [[0, 5], [0, 3, 2, 4], [1, 4], []])
def test_invalid_starts_raise_value_error(starts):
    with pytest.raises(ValueError, match="starts") as exception_info:
        match_breaths(np.zeros(4), np.zeros(4), np.zeros(4), np.array(starts))
    assert str(np.array(starts)) in str(exception_info.value)


# Functions of (rng, time) that return a `u_in` signal which determines no pressure.
OPEN_LOOP_GENERATORS = {
    "random": lambda rng, time: rng.uniform(0, 100, STEP_COUNT),
    "sinusoid": lambda rng, time: 30 + rng.uniform(1, 20) * np.sin(rng.uniform(1, 9) * time),
    "ramp": lambda rng, time: rng.uniform(1, 50) + rng.uniform(0, 40) * time,
    "integers": lambda rng, time: rng.integers(0, 101, STEP_COUNT).astype(float),
    "constant": lambda rng, time: np.full(STEP_COUNT, rng.uniform(0, 100)),
    "on-grid constant": lambda rng, time: np.full(
        STEP_COUNT, 35 - rng.choice(LEVEL_PRESSURES[:400])
    ),
    "non-finite": lambda rng, time: rng.choice(
        [np.nan, np.inf, -np.inf, 1e-320, 1 / 3], STEP_COUNT
    ),
}


@pytest.mark.parametrize("generator_name", OPEN_LOOP_GENERATORS)
@pytest.mark.parametrize("decimal_count", [15, 8])
def test_open_loop_signals_yield_no_matches(generator_name, decimal_count):
    for seed in range(40):
        time = make_timestamps(seed)
        u_in = OPEN_LOOP_GENERATORS[generator_name](np.random.default_rng(seed), time)
        assert np.isnan(match_single_breath(time, u_in.round(decimal_count)).pressure).all()


@pytest.mark.parametrize("duplicate_steps", [slice(1, None), slice(10, 11)], ids=["all", "one"])
def test_duplicate_timestamps_yield_no_matches(duplicate_steps):
    time = make_timestamps()
    time[duplicate_steps] = time[duplicate_steps.start - 1]
    u_in = compute_u_in(time, sample_pressures(15), 1, 2, 20)
    assert np.isnan(match_single_breath(time, u_in).pressure).all()


ROUNDING_FUNCTIONS = {
    "10 digits": lambda column: column.round_sig_figs(10),
    "10 decimals": lambda column: column.round(10),
    "6 digits": lambda column: column.round_sig_figs(6),
    "6 decimals": lambda column: column.round(6),
    "3 decimals": lambda column: column.round(3),
    "2 decimals": lambda column: column.round(2),
    "float32": lambda column: column.cast(pl.Float32),
}


@pytest.mark.parametrize("rounding_name", ROUNDING_FUNCTIONS)
@pytest.mark.parametrize(
    "column_names", [["u_in"], ["time_step"], ["u_in", "time_step"]], ids="+".join
)
def test_rounded_inputs_yield_no_false_matches(simulated_frame, rounding_name, column_names):
    rounded_columns = ROUNDING_FUNCTIONS[rounding_name](pl.col(column_names))
    match_rate, false_match_count = evaluate_matches(simulated_frame.with_columns(rounded_columns))
    assert false_match_count == 0
    if rounding_name in ("10 digits", "10 decimals"):
        assert match_rate > 0.6


@pytest.mark.parametrize(
    ("rounding_name", "expected"), [("10 digits", True), ("6 decimals", False), ("float32", False)]
)
def test_reports_insufficient_precision(rounding_name, expected):
    time = make_timestamps()
    u_in = pl.Series(compute_u_in(time, sample_pressures(15), 1, 2, 20))
    rounded_u_in = ROUNDING_FUNCTIONS[rounding_name](u_in).to_numpy()
    assert match_single_breath(time, rounded_u_in).is_precise.tolist() == [expected]


def test_precision_is_estimated_per_breath(simulated_frame, baseline_matches):
    is_rounded = simulated_frame["breath_id"] % 2 == 0
    mixed_frame = simulated_frame.with_columns(
        u_in=pl.when(is_rounded).then(U_IN.round(3)).otherwise(U_IN)
    )
    is_unchanged = ~is_rounded.to_numpy()
    np.testing.assert_array_equal(
        match_frame(mixed_frame)[is_unchanged], baseline_matches[is_unchanged]
    )


@needs_shared
@pytest.mark.parametrize(
    ("filename", "min_match_rate"),
    [
        ("real_30_steps.csv", 0.83),
        ("real_80_steps.csv", 0.7),
        ("as_saved/head_crlf_rounded_partial_last_breath.csv", 0.6),
    ],
)
def test_matches_real_breaths(filename, min_match_rate):
    match_rate, false_match_count = evaluate_matches(read_real_breaths(filename))
    assert match_rate > min_match_rate
    assert false_match_count == 0


@needs_shared
@pytest.mark.parametrize("rounding_name", ["10 digits", "6 decimals", "float32"])
def test_rounded_real_breaths_yield_no_false_matches(rounding_name):
    rounded_columns = ROUNDING_FUNCTIONS[rounding_name](pl.col("u_in", "time_step"))
    frame = read_real_breaths("real_30_steps.csv").with_columns(rounded_columns)
    _, false_match_count = evaluate_matches(frame)
    assert false_match_count == 0
