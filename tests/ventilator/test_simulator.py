import numpy as np
import polars as pl
import pytest
from support import SHARED_DIRECTORY, needs_shared

from vent.ventilator import grid
from vent.ventilator.simulator import simulate_breaths


@pytest.fixture(scope="module")
def simulated_frame():
    return simulate_breaths(2000, seed=0)


def reshape_column(frame, column_name):
    """Return a column of `frame` as an array of shape (breaths, 80)."""
    return frame[column_name].to_numpy().reshape(-1, 80)


def compute_statistics(frame):
    """Return the scored steps' pressure percentiles, median `u_in` and saturation rate."""
    scored_frame = frame.filter(u_out=0)
    pressure = scored_frame["pressure"].to_numpy()
    u_in = scored_frame["u_in"].to_numpy()
    saturation_rate = np.isin(u_in, [0, 100]).mean()
    return [*np.percentile(pressure, [10, 50, 90]), np.median(u_in), saturation_rate]


def test_output_follows_kaggle_schema(simulated_frame):
    assert ",".join(simulated_frame.columns) == "id,breath_id,R,C,time_step,u_in,u_out,pressure"
    assert simulated_frame["id"].to_list() == list(range(1, 160_001))
    assert (reshape_column(simulated_frame, "breath_id") == np.arange(1, 2001)[:, None]).all()
    expected_lungs = {
        (resistance, compliance) for resistance in (5, 20, 50) for compliance in (10, 20, 50)
    }
    assert set(simulated_frame.select("R", "C").unique().rows()) == expected_lungs


def test_values_are_within_hardware_ranges(simulated_frame):
    assert simulated_frame["u_in"].is_between(0, 100).all()
    assert not grid.is_off_grid(simulated_frame["pressure"].to_numpy()).any()
    time = reshape_column(simulated_frame, "time_step")
    assert (time[:, 0] == 0).all()
    assert 0.03 < np.diff(time).min() < np.diff(time).max() < 0.036


def test_u_out_switches_once_and_pressure_decays_to_baseline(simulated_frame):
    u_out = reshape_column(simulated_frame, "u_out")
    pressure = reshape_column(simulated_frame, "pressure")
    assert (np.diff(u_out) >= 0).all()
    assert set((u_out == 0).sum(axis=1)) <= set(range(25, 33))
    assert 5 < pressure[:, -1].mean() < 7


def test_seed_determines_output():
    assert simulate_breaths(5, seed=1).equals(simulate_breaths(5, seed=1))
    assert not simulate_breaths(5, seed=1).equals(simulate_breaths(5, seed=2))


@pytest.mark.parametrize("step_count", [30, 80, 1024])
def test_scored_fraction_is_independent_of_step_count(step_count):
    frame = simulate_breaths(50, seed=0, step_count=step_count)
    assert (frame["u_out"] == 0).mean() == pytest.approx(0.38, abs=0.03)


@pytest.mark.parametrize(("breath_count", "step_count"), [(0, 80), (1, 1), (3, 2)])
def test_minimal_sizes_yield_expected_row_count(breath_count, step_count):
    frame = simulate_breaths(breath_count, seed=0, step_count=step_count)
    assert frame.height == breath_count * step_count


def test_mean_u_in_increases_with_compliance(simulated_frame):
    scored_frame = simulated_frame.filter(u_out=0, R=5)
    assert scored_frame.group_by("C").agg(pl.mean("u_in")).sort("C")["u_in"].is_sorted()


@needs_shared
def test_statistics_approximate_real_breaths(simulated_frame):
    real_frame = pl.read_csv(
        SHARED_DIRECTORY / "ventilator/real_30_steps.csv", infer_schema_length=None
    )
    expected = compute_statistics(real_frame)
    assert compute_statistics(simulated_frame) == pytest.approx(expected, rel=0.2)
