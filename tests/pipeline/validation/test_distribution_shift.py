import numpy as np
import polars as pl
import pytest

from vent import api
from vent.features.profile import ClockProfile, build_profile
from vent.pipeline.validation.distribution_shift import find_shift
from vent.runtime.errors import DistributionShiftError
from vent.tables.sequence_reader import read_sequences
from vent.ventilator.simulator import simulate_breaths
from vent.ventilator.task import VENTILATOR

TASK = {"sequence": "s", "inputs": ["x"], "targets": ["y"]}


def make_inputs(x):
    return pl.DataFrame({"s": np.arange(len(x)).repeat(x.shape[1]), "x": x.ravel()})


def test_only_a_table_in_the_training_range_gets_a_score(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 20, 12))
    train = make_inputs(x + 20).with_columns(y=y.ravel())
    api.cv(train, task=TASK, folds=2, preset="ridge", work=tmp_path)

    def get_score(test_values):
        return api.ensemble(train, make_inputs(test_values), task=TASK, work=tmp_path).mae

    assert get_score(x[::-1] + 20) > 0
    assert [get_score(x + 30), get_score(x + 2), get_score(0 * x)] == [None] * 3
    with pytest.raises(DistributionShiftError):
        get_score((x + 20) / 1000)


@pytest.mark.parametrize(("train_count", "test_count"), [(32, 12), (200, 50), (600, 400)])
def test_a_random_split_of_heavy_tailed_inputs_shows_no_shift(train_count, test_count):
    """`u_in` has many outliers, which cluster by breath and lie mostly on the scored steps."""
    breaths = read_sequences(VENTILATOR, simulate_breaths(1000, 0), "required")
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(len(breaths))
        train = breaths.take(np.sort(order[:train_count]))
        test = breaths.take(np.sort(order[-test_count:]))
        profile = build_profile(train, VENTILATOR.inputs)
        assert find_shift(VENTILATOR, profile, ClockProfile.from_sequences(train), test) is None
