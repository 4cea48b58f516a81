"""The presets for a user's own table."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vent.pipeline.project import open_project


def build_recipe(lengths, preset="small", input_count=2, causal=False):
    rng = np.random.default_rng(0)
    inputs = [f"x{index}" for index in range(input_count)]
    table = pl.DataFrame(rng.normal(size=(sum(lengths), input_count + 1)), [*inputs, "y"])
    table = table.with_columns(name=np.arange(len(lengths)).repeat(lengths))
    keys = {"sequence": "name", "inputs": inputs, "targets": ["y"], "causal": causal}
    project = open_project(keys, table, None, None, None)
    return project.task.build_preset(preset, project.load_dataset("skipped").train)


@pytest.mark.parametrize(
    ("lengths", "causal", "expected_window"),
    [
        ([100, 256, 30, 200, 90], False, 1024),
        ([900] * 5, False, 1024),
        ([100, 900, 30, 200, 90], False, 128),
        ([100, 900, 30, 200, 90], True, 256),
        ([900], False, 128),
        ([2000], False, 256),
    ],
)
def test_only_short_or_equal_sequences_stay_whole(lengths, causal, expected_window):
    assert build_recipe(lengths, causal=causal).window == expected_window


@settings(max_examples=15)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=8), st.integers(1, 12), st.booleans())
def test_large_is_at_least_as_large_as_small_on_any_table(lengths, input_count, causal):
    small = build_recipe(lengths, "small", input_count, causal)
    large = build_recipe(lengths, "large", input_count, causal)
    assert large.width > small.width
    assert large.epochs >= small.epochs >= 3


@pytest.mark.parametrize(("row_count", "expected"), [(9000, "muon"), (11_000, "soap")])
def test_soap_needs_4000_training_labels_for_each_feature(row_count, expected):
    """A fold learns four fifths of the rows, and the table has two features."""
    assert build_recipe([row_count]).optimiser == expected
