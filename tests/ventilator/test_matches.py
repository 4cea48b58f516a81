from dataclasses import asdict

import numpy as np
import pytest

from vent.tables.sequence_reader import read_sequences
from vent.ventilator.matches import find_matches, load_or_find_matches
from vent.ventilator.simulator import simulate_breaths
from vent.ventilator.task import VENTILATOR


@pytest.fixture(scope="module")
def breaths():
    return read_sequences(VENTILATOR, simulate_breaths(300, seed=0), "optional")


def test_likely_pressures_are_correct_if_setpoint_is_known(breaths):
    matches = find_matches(breaths)
    has_setpoint = np.isfinite(matches.setpoint).repeat(np.diff(matches.starts))
    is_likely = has_setpoint & np.isfinite(matches.likely_pressure)
    assert is_likely.any()
    assert np.isnan(matches.pressure[is_likely]).all()
    np.testing.assert_allclose(
        matches.likely_pressure[is_likely], breaths.labels[is_likely, 0], rtol=0, atol=1e-9
    )


def test_corrupt_cache_is_rebuilt_and_round_trips(breaths, tmp_path, monkeypatch):
    expected = asdict(load_or_find_matches(breaths, tmp_path))
    (cache_path,) = tmp_path.glob("*.npz")
    cache_path.write_bytes(cache_path.read_bytes()[:100])
    np.testing.assert_equal(asdict(load_or_find_matches(breaths, tmp_path)), expected)

    # Without `find_matches`, only a cache hit can succeed.
    monkeypatch.delattr("vent.ventilator.matches.find_matches")
    np.testing.assert_equal(asdict(load_or_find_matches(breaths, tmp_path)), expected)
