"""Sequences that share steps are duplicates; those equal by chance or by design are not."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.duplicates import find_duplicates, label_components
from vent.tables.sequence_reader import read_sequences

TASK = Task.from_keys({"sequence": "s", "inputs": ["x", "tick"], "targets": ["y"]})


def find_groups(x, y):
    """Return the index of each sequence's first duplicate. `x` and `y` are (sequences, steps)."""
    sequence_indices, ticks = np.indices(y.shape).reshape(2, -1)
    columns = {"s": sequence_indices, "tick": ticks, "x": x.ravel(), "y": y.ravel()}
    train = read_sequences(TASK, pl.DataFrame(columns), "required")
    return label_components(find_duplicates([train]).sequences, len(y))


@given(
    seed=st.integers(0, 99),
    length=st.integers(8, 60),
    overlap=st.integers(6, 59),
    decimals=st.sampled_from([4, 15]),
)
def test_windows_are_grouped_by_recording_regardless_of_their_inputs(
    seed, length, overlap, decimals
):
    rng = np.random.default_rng(seed)
    rows = np.arange(5)[:, None] * max(length - overlap, 1) + np.arange(length)
    y = rng.normal(size=(4, rows.max() + 1)).round(decimals)[:, rows].reshape(20, length)
    groups = find_groups(rng.normal(size=y.shape), y)
    np.testing.assert_array_equal(groups, np.arange(20) // 5 * 5)


def test_a_run_in_the_middle_of_two_sequences_is_found():
    x, y = np.random.default_rng(0).normal(size=(2, 10, 60))
    y[7, 30:45] = y[2, 10:25]
    assert find_groups(x, y).tolist() == [0, 1, 2, 3, 4, 5, 6, 2, 8, 9]


@pytest.mark.parametrize("labels", ["countdown", "flag", "last step"])
def test_duplicates_with_low_information_labels_are_found_by_their_inputs(labels):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 20))
    y = {
        "countdown": np.tile(np.arange(20.0)[::-1], (30, 1)),
        "flag": rng.integers(0, 2, x.shape).astype(float),
        "last step": np.where(np.arange(20) == 19, rng.normal(size=x.shape), np.nan),
    }[labels]
    x[29], y[29] = x[3], y[3]
    assert find_groups(x, y).tolist() == [*range(29), 3]


def make_independent_tables():
    rng = np.random.default_rng(0)
    shape = (3000, 24)
    noise = rng.normal(size=shape)
    steps = np.arange(shape[1])
    counts = rng.poisson(0.08, shape).astype(float)
    weather = rng.normal(size=(5, shape[1]))[np.arange(shape[0]) % 5]
    flags = rng.integers(0, 2, shape).astype(float)
    kernel = rng.normal(size=8)
    return {
        "sparse counts": (rng.integers(0, 2, shape), counts),
        "sparse counts in shared weather": (weather, counts),
        "logarithms of counts": (noise, np.log1p(counts)),
        "sparse sales": (noise, counts * rng.choice([0.99, 1.0, 19.99], (shape[0], 1))),
        "flags": (weather, flags),
        "ramps": (noise, (steps / rng.integers(24, 30, (shape[0], 1))).round(4)),
        "a periodic curve": (
            noise,
            np.sin((steps + rng.integers(0, 99, (shape[0], 1))) * np.pi / 4),
        ),
        "one reference curve": (noise, np.tile(noise[0], (shape[0], 1))),
        "one warm-up": (noise, np.where(steps < 16, noise[0], noise[::-1] + 9)),
        "a filter of flags": (flags, np.array([np.convolve(row, kernel)[:24] for row in flags])),
    }


@pytest.mark.parametrize("name", make_independent_tables())
def test_sequences_that_are_equal_by_chance_or_by_design_are_not_grouped(name):
    x, y = make_independent_tables()[name]
    assert np.bincount(find_groups(x, y)).max() <= 2


@pytest.mark.parametrize("transform", [np.log1p, np.sqrt, np.square])
def test_a_function_of_the_remaining_life_is_not_a_duplicate(transform):
    rng = np.random.default_rng(0)
    lifetimes = rng.integers(120, 300, 40)
    remaining_steps = np.concatenate([np.arange(lifetime)[::-1] for lifetime in lifetimes])
    columns = {
        "s": np.arange(40).repeat(lifetimes),
        "tick": 0,
        "y": transform(remaining_steps * 1.0),
    }
    table = pl.DataFrame(columns | {"x": rng.normal(size=len(remaining_steps))})
    assert not len(find_duplicates([read_sequences(TASK, table, "required")]).steps)
