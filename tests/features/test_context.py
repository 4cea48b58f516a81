"""The part `context` equals pandas' rolling statistics, and reads only what it may."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vent.features import context
from vent.features.context import HISTORY_LENGTH, ContextPart
from vent.features.profile import ColumnProfile
from vent.pipeline.tasks.task import Task
from vent.tables.sequence_reader import read_sequences

TASK = Task.from_keys({"sequence": "unit", "inputs": ["x", "mode"], "targets": ["y"]})
PROFILE = {"x": ColumnProfile(median=1.0, spread=2.0), "mode": ColumnProfile(categories=["a", "b"])}


def make_table(lengths, seed=0):
    rng = np.random.default_rng(seed)
    row_count = sum(lengths)
    return pl.DataFrame(
        {
            "unit": np.arange(len(lengths)).repeat(lengths),
            "x": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "mode": rng.choice(["a", "b", "unseen"], row_count),
        }
    ).fill_nan(None)


def compute_context(table, *, causal):
    part = ContextPart("context", PROFILE, causal=causal)
    return pl.DataFrame(part.compute_columns(read_sequences(TASK, table, "ignored"), {}))


@pytest.mark.parametrize("causal", [True, False])
def test_features_equal_those_of_pandas(causal, monkeypatch):
    monkeypatch.setattr(context, "BLOCK_CELL_COUNT", 1)  # The table then spans two blocks.
    table = make_table([1, 3, 40, 2500])
    units = table["unit"].to_numpy()
    values = (pd.Series(table["x"].to_numpy()) - 1) / 2
    codes = pd.Series(table["mode"].to_list()).map({"a": 1, "b": 2})

    def compute_mean(series, length):
        directions = [series] if causal else [series, series[::-1]]
        means = [
            item.groupby(pd.Series(units)).rolling(length, min_periods=1).mean().droplevel(0)
            for item in directions
        ]
        return sum(mean.sort_index() for mean in means) / len(means)

    def compute_deviation(length):
        return (compute_mean(values**2, length) - compute_mean(values, length) ** 2).clip(0) ** 0.5

    expected = {
        "x=(lag 3)": values.groupby(units).shift(3),
        "x=(change)": values.groupby(units).diff(),
        "x=(mean 4)": compute_mean(values, 4),
        "x=(std 16)": compute_deviation(16),
        "x=(residual 16)": values - compute_mean(values, 16),
        "x=(drift)": compute_mean(values, 16) - compute_mean(values, 256),
        "x=(z-score)": (values - compute_mean(values, 256)) / (compute_deviation(256) + 1e-3),
        "mode=(lag 7)": codes.groupby(units).shift(7),
        "(position)": values.groupby(units).cumcount().clip(upper=255),
    }
    if not causal:
        expected["x=(next change)"] = -values.groupby(units).diff(-1)
        expected["mode=(lead 2)"] = codes.groupby(units).shift(-2)
    actual = compute_context(table, causal=causal)
    for name, series in expected.items():
        np.testing.assert_allclose(actual[name], series.fillna(0), atol=1e-4, err_msg=name)


@given(st.integers(1, 600), st.integers(0, 100))
def test_causal_features_are_a_function_of_the_history_alone(stop, seed):
    table = make_table([600], seed)
    history = table[max(stop - 1 - HISTORY_LENGTH, 0) : stop]
    expected = compute_context(table, causal=True).row(stop - 1)
    assert compute_context(history, causal=True).row(-1) == expected


def test_an_outlier_affects_only_its_windows():
    table = make_table([600])
    spiked = table.with_columns(table["x"].scatter(0, 1e30))
    actual = compute_context(spiked, causal=False)
    assert np.isfinite(actual.to_numpy()).all()
    expected = compute_context(make_table([600]), causal=False)
    assert actual[HISTORY_LENGTH + 1 :].equals(expected[HISTORY_LENGTH + 1 :])
