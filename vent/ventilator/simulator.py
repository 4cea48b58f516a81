"""A closed-loop simulation of the controller and a lung, for demos, tests and benchmarks.

The physical constants and the distributions are estimated from the competition's real breaths.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from vent.models.keras_estimator.recipe import KerasRecipe
from vent.pipeline.datasets.files import require_no_existing_data, resolve_data_directory
from vent.pipeline.datasets.simulated import mark_files_simulated
from vent.runtime.progress import show_progress
from vent.runtime.settings import validate_int
from vent.storage.files import atomic_write
from vent.storage.store import MAX_SEED
from vent.storage.workspace import OptionalDirectory
from vent.tables.sequence_reader import read_sequences
from vent.tables.sequences import Sequences
from vent.ventilator import controller, grid
from vent.ventilator.presets import PRESETS
from vent.ventilator.task import VENTILATOR

# The number of breaths simulated at once, which bounds memory use.
CHUNK_BREATH_COUNT = 10_000
# The upper bound on the `train` and `test` arguments of `simulate`.
MAX_BREATH_COUNT = 10**7
# The number of breaths in the competition's train.csv and test.csv.
COMPETITION_TRAIN_COUNT = 75_450
COMPETITION_TEST_COUNT = 50_300

# The probability of each lung (R, C), in the order of `controller.NOISY_GAINS_BY_LUNG`.
LUNG_PROBABILITIES = (0.11, 0.11, 0.11, 0.08, 0.08, 0.11, 0.18, 0.11, 0.11)

# A breath's sampling period, in seconds, is drawn from a mixture of two Gaussians.
PERIOD_MEANS = (0.0318, 0.0339)
PERIOD_PROBABILITIES = (0.35, 0.65)
PERIOD_STD = 0.0002
# The standard deviation of one step's duration around the sampling period, in seconds.
JITTER_STD = 0.00015
# Inspiration lasts about 1 second in a breath of 80 steps, and scales with the step count.
INSPIRATION_SECONDS_PER_STEP = 0.99 / 80

# The exploration noise is a triangular pulse, which peaks in mid-inspiration or at time 0.
MID_PULSE_PROBABILITY = 0.40
INITIAL_PULSE_PROBABILITY = 0.05
# The range of a pulse's half-width, as a fraction of the inspiration time.
MID_PULSE_HALF_WIDTH_RANGE = (0.05, 0.25)
INITIAL_PULSE_HALF_WIDTH_RANGE = (0.35, 1.0)
# The range of a pulse's amplitude, in percent open.
MID_PULSE_AMPLITUDE_RANGE = (-20.0, 35.0)
INITIAL_PULSE_AMPLITUDE_RANGE = (30.0, 90.0)

# The end-expiratory pressure, in cmH2O, is a Gaussian minus a scaled chi-squared variable.
BASELINE_PRESSURE_MEAN = 6.4
BASELINE_PRESSURE_STD = 0.25
BASELINE_PRESSURE_TAIL_SCALE = 0.6
# The probability that the setpoint is still ramping up at a breath's first step.
SETPOINT_RAMP_PROBABILITY = 0.8
# The distribution of the controller's integral at the start of a breath, in cmH2O.
INITIAL_INTEGRAL_MEAN = -0.3
INITIAL_INTEGRAL_STD = 0.6

# The valve's steady-state flow is MAX_FLOW * (u_in / 100) ** VALVE_EXPONENT, in mL/s.
MAX_FLOW = 1260.0
VALVE_EXPONENT = 0.71
# The fraction of the valve's flow that is delayed by one step.
VALVE_DELAY_FRACTION = 0.4
# The smoothing factor per step of the first-order lag between the valve and the flow.
FLOW_SMOOTHING_FACTOR = 0.7
# The resistance of the tubing, in the unit of R.
TUBING_RESISTANCE = 1.5
# Turbulence makes the resistance proportional to this power of the flow in L/s.
TURBULENCE_EXPONENT = 0.25
# The fraction of the lung's volume that leaks per second.
LEAK_RATE = 0.1
# The standard deviation of the sensor noise at zero flow, in cmH2O.
SENSOR_NOISE_STD = 0.05
# The increase of that standard deviation per cmH2O of resistive pressure.
SENSOR_NOISE_SLOPE = 0.015

# The time constant of the pressure decay during expiration, in seconds.
EXPIRATION_TIME_CONSTANT = 0.05
# The standard deviation of the pressure noise during expiration, in cmH2O.
EXPIRATION_NOISE_STD = 0.2
# After 1.5 inspiration times, `u_in` approaches this opening with this time constant in seconds.
IDLE_OPENING = 5.0
IDLE_TIME_CONSTANT = 0.2


@dataclass(frozen=True)
class _Conditions:
    """The parameters and exogenous inputs, which are sampled before the control loop runs."""

    resistance: np.ndarray  # (breaths,)
    compliance: np.ndarray  # (breaths,)
    kp: np.ndarray  # (breaths,)
    ki: np.ndarray  # (breaths,)
    baseline_pressure: np.ndarray  # (breaths,)
    time: np.ndarray  # (steps, breaths)
    setpoint: np.ndarray  # (steps, breaths)
    noise: np.ndarray  # (steps, breaths)


def simulate(
    train: int = 2000, test: int = 500, *, seed: int = 0, data: OptionalDirectory = None
) -> tuple[Path, Path]:
    """Write simulated breaths in Kaggle's format, and return the training and test file paths.

    The test pressures are written to answers.csv in the same directory. Existing data is never
    overwritten.

    Args:
        train: The number of training breaths.
        test: The number of test breaths.
        seed: The random seed.
        data: The output directory. Defaults to $VENT_DATA, or data/.

    Example:
        train, test = api.simulate(500, 100, data="simulated")
    """
    train_count = validate_int("train", train, 1, MAX_BREATH_COUNT)
    test_count = validate_int("test", test, 1, MAX_BREATH_COUNT)
    seed = validate_int("seed", seed, 0, MAX_SEED)
    output_directory = resolve_data_directory(data)
    paths = {stem: output_directory / f"{stem}.csv" for stem in ("train", "test", "answers")}
    require_no_existing_data(VENTILATOR, output_directory, "answers.csv")
    with contextlib.ExitStack() as exit_stack, show_progress("Simulating") as update_progress:
        temp_paths = {
            stem: exit_stack.enter_context(atomic_write(path)) for stem, path in paths.items()
        }
        breath_offset = 0
        for stem, breath_count in (("train", train_count), ("answers", test_count)):
            row_offset = 0
            for chunk_start in range(0, breath_count, CHUNK_BREATH_COUNT):
                chunk_size = min(CHUNK_BREATH_COUNT, breath_count - chunk_start)
                chunk_seed = seed << 32 | breath_offset
                frame = simulate_breaths(chunk_size, chunk_seed).with_columns(
                    pl.col("id") + row_offset, pl.col("breath_id") + breath_offset
                )
                _append_csv(temp_paths[stem], frame)
                if stem == "answers":
                    _append_csv(temp_paths["test"], frame.drop("pressure"))
                row_offset += frame.height
                breath_offset += chunk_size
                update_progress(breath_offset / (train_count + test_count))
        mark_files_simulated(output_directory, list(temp_paths.values()), seed)
    return paths["train"], paths["test"]


def simulate_workload(preset: str) -> tuple[Sequences, KerasRecipe, int, int]:
    """Return simulated breaths, `preset`'s recipe, and the competition's train and test sizes."""
    breaths = read_sequences(VENTILATOR, simulate_breaths(2000, 0), "required")
    recipe = PRESETS[preset].scale_to_breath_count(COMPETITION_TRAIN_COUNT)
    return breaths, recipe, COMPETITION_TRAIN_COUNT, COMPETITION_TEST_COUNT


def _append_csv(path: Path, frame: pl.DataFrame) -> None:
    """Append `frame` to the CSV file at `path`, with a header if the file is empty."""
    with path.open("ab") as file:
        frame.write_csv(file, include_header=file.tell() == 0)


def simulate_breaths(breath_count: int, seed: int, *, step_count: int = 80) -> pl.DataFrame:
    """Return breaths with the columns of Kaggle's `train.csv`. The result is deterministic."""
    rng = np.random.default_rng(seed)
    inspiration_time = step_count * INSPIRATION_SECONDS_PER_STEP
    conditions = _sample_conditions(rng, breath_count, step_count, inspiration_time)
    u_out = conditions.time >= inspiration_time
    u_in, pressure = _simulate_inspiration(rng, conditions, u_out)
    _simulate_expiration(rng, conditions, u_out, inspiration_time, u_in, pressure)
    return pl.DataFrame(
        {
            "id": np.arange(1, breath_count * step_count + 1),
            "breath_id": np.arange(1, breath_count + 1).repeat(step_count),
            "R": conditions.resistance.repeat(step_count),
            "C": conditions.compliance.repeat(step_count),
            "time_step": conditions.time.T.ravel(),
            "u_in": u_in.T.ravel(),
            "u_out": u_out.T.ravel().astype(np.int64),
            "pressure": pressure.T.ravel(),
        }
    )


def _sample_conditions(
    rng: np.random.Generator, breath_count: int, step_count: int, inspiration_time: float
) -> _Conditions:
    """Sample each breath's lung, gains, timestamps, setpoint and exploration noise."""
    noisy_kp, noisy_ki = np.array(list(controller.NOISY_GAINS_BY_LUNG.values())).T
    lung_index = rng.choice(len(LUNG_PROBABILITIES), breath_count, p=LUNG_PROBABILITIES)
    resistance, compliance = np.array(list(controller.NOISY_GAINS_BY_LUNG))[lung_index].T
    time = _sample_timestamps(rng, breath_count, step_count)
    noise, is_noisy = _sample_noise_pulses(rng, time / inspiration_time)
    swept_kp, swept_ki = rng.choice(controller.GAINS, (2, breath_count))

    setpoint = np.tile(rng.choice(controller.SETPOINTS, breath_count), (step_count, 1))
    is_ramping = rng.random(breath_count) < SETPOINT_RAMP_PROBABILITY
    ramp_fraction = np.where(is_ramping, rng.random(breath_count) ** 2, 1.0)
    fraction_per_tick = controller.SETPOINT_RAMP_RATE * controller.CLOCK_TICK_SECONDS
    ramp_fraction = np.minimum(np.ceil(ramp_fraction / fraction_per_tick) * fraction_per_tick, 1.0)
    setpoint[0] -= (1 - ramp_fraction) * (setpoint[0] - controller.IDLE_SETPOINT)

    baseline_pressure = rng.normal(BASELINE_PRESSURE_MEAN, BASELINE_PRESSURE_STD, breath_count)
    baseline_pressure -= BASELINE_PRESSURE_TAIL_SCALE * rng.normal(size=breath_count) ** 2
    return _Conditions(
        resistance=resistance,
        compliance=compliance,
        kp=np.where(is_noisy, noisy_kp[lung_index], swept_kp),
        ki=np.where(is_noisy, noisy_ki[lung_index], swept_ki),
        baseline_pressure=baseline_pressure,
        time=time,
        setpoint=setpoint,
        noise=noise,
    )


def _sample_timestamps(rng: np.random.Generator, breath_count: int, step_count: int) -> np.ndarray:
    """Return the seconds since the start of each breath, (steps, breaths), on clock ticks."""
    period = rng.normal(rng.choice(PERIOD_MEANS, breath_count, p=PERIOD_PROBABILITIES), PERIOD_STD)
    dt = rng.normal(period, JITTER_STD, (step_count, breath_count))
    dt[0] = 0
    tick_count = np.rint(dt.cumsum(axis=0) / controller.CLOCK_TICK_SECONDS)
    return tick_count * controller.CLOCK_TICK_SECONDS


def _sample_noise_pulses(
    rng: np.random.Generator, phase: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the noise, (steps, breaths), and a mask of the breaths with noise, (breaths,).

    `phase`, (steps, breaths), is the time as a fraction of the inspiration time.
    """
    breath_count = phase.shape[1]
    uniform_sample = rng.random(size=(breath_count,))
    is_initial = uniform_sample < INITIAL_PULSE_PROBABILITY
    is_noisy = uniform_sample < INITIAL_PULSE_PROBABILITY + MID_PULSE_PROBABILITY

    def sample_uniform(
        initial_range: tuple[float, float], mid_range: tuple[float, float]
    ) -> np.ndarray:
        low, high = np.where(is_initial[:, None], initial_range, mid_range).T
        return rng.uniform(low, high)

    half_width = sample_uniform(INITIAL_PULSE_HALF_WIDTH_RANGE, MID_PULSE_HALF_WIDTH_RANGE)
    amplitude = sample_uniform(INITIAL_PULSE_AMPLITUDE_RANGE, MID_PULSE_AMPLITUDE_RANGE)
    amplitude[~is_noisy] = 0
    peak_phase = half_width + rng.random(breath_count) * (1 - 2 * half_width)
    peak_phase[is_initial] = 0
    return amplitude * np.maximum(1 - np.abs(phase - peak_phase) / half_width, 0), is_noisy


def _simulate_inspiration(
    rng: np.random.Generator, conditions: _Conditions, u_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `u_in` and the pressure, (steps, breaths), filled until every `u_out` is 1."""
    step_count, breath_count = u_out.shape
    u_in = np.zeros((step_count, breath_count))
    pressure = np.zeros((step_count, breath_count))
    flow = np.zeros(breath_count)
    volume = np.zeros(breath_count)
    previous_valve_flow = np.zeros(breath_count)
    integral = INITIAL_INTEGRAL_MEAN + INITIAL_INTEGRAL_STD * rng.standard_normal((breath_count,))
    dt = np.diff(conditions.time, axis=0, prepend=0)
    total_resistance = conditions.resistance + TUBING_RESISTANCE
    inspiration_step_count = (~u_out).any(axis=1).sum()

    for step in range(min(step_count, inspiration_step_count + 1)):
        volume += (flow - LEAK_RATE * volume) * dt[step]
        elastic_pressure = volume / conditions.compliance
        resistive_pressure = total_resistance * (flow / 1000) ** (1 + TURBULENCE_EXPONENT)
        true_pressure = conditions.baseline_pressure + elastic_pressure + resistive_pressure
        noise_std = SENSOR_NOISE_STD + SENSOR_NOISE_SLOPE * resistive_pressure
        pressure[step] = grid.snap_pressure(rng.normal(true_pressure, noise_std))

        error = conditions.setpoint[step] - pressure[step]
        weight = controller.compute_integral_weight(dt[step])
        integral = controller.update_integral(integral, error, weight)
        command = controller.compute_command(conditions.kp, conditions.ki, error, integral)
        opening = controller.compute_opening(command, conditions.noise[step])
        u_in[step] = np.where(u_out[step], 0.0, opening)

        valve_flow = MAX_FLOW * (u_in[step] / controller.MAX_OPENING) ** VALVE_EXPONENT
        delayed_flow = VALVE_DELAY_FRACTION * previous_valve_flow
        inflow = (1 - VALVE_DELAY_FRACTION) * valve_flow + delayed_flow
        flow += FLOW_SMOOTHING_FACTOR * (inflow - flow)
        previous_valve_flow = valve_flow
    return u_in, pressure


def _simulate_expiration(
    rng: np.random.Generator,
    conditions: _Conditions,
    u_out: np.ndarray,
    inspiration_time: float,
    u_in: np.ndarray,
    pressure: np.ndarray,
) -> None:
    """Fill `u_in` and `pressure`, (steps, breaths), in place at the steps where `u_out` is 1."""
    idle_time = np.maximum(conditions.time - 1.5 * inspiration_time, 0)
    idle_opening = IDLE_OPENING * (1 - np.exp(-idle_time / IDLE_TIME_CONSTANT))
    np.copyto(u_in, idle_opening, where=u_out)

    # The first step with `u_out` = 1 keeps its pressure, which then decays to the baseline.
    step_count, breath_count = u_out.shape
    onset_step = np.minimum((~u_out).sum(axis=0), step_count - 1)
    breath_index = np.arange(breath_count)
    expiration_time = conditions.time - conditions.time[onset_step, breath_index]
    decay = np.exp(-np.maximum(expiration_time, 0) / EXPIRATION_TIME_CONSTANT)
    excess_pressure = pressure[onset_step, breath_index] - conditions.baseline_pressure
    true_pressure = conditions.baseline_pressure + excess_pressure * decay
    readings = grid.snap_pressure(rng.normal(true_pressure, EXPIRATION_NOISE_STD))
    np.copyto(pressure, readings, where=expiration_time > 0)
