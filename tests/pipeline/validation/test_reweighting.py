"""Importance weights for a test table with another distribution of strata."""

import numpy as np
import polars as pl
import pytest

from vent.pipeline.project import open_project
from vent.pipeline.validation.reweighting import compute_stratum_weights

TASK = {"sequence": "sequence", "inputs": ["x"], "targets": ["y"], "by": {"site": ["site"]}}


def load_dataset(train_sites, test_sites, work_directory):
    """Return a dataset with a one-step sequence for each character of the two strings."""
    tables = []
    for sites in (train_sites, test_sites):
        indices = np.arange(len(sites))
        columns = {"sequence": indices, "site": list(sites), "x": indices % 7, "y": indices % 5}
        tables.append(pl.DataFrame(columns))
    return open_project(TASK, *tables, work=work_directory).load_dataset("required")


def test_weight_is_the_ratio_of_test_fraction_to_training_fraction(tmp_path):
    dataset = load_dataset("a" * 150 + "b" * 50, "a" * 25 + "b" * 75, tmp_path)
    np.testing.assert_allclose(compute_stratum_weights(dataset), [1 / 3] * 150 + [3] * 50)


@pytest.mark.parametrize(
    "test_sites", ["a" * 70 + "b" * 30, "b" * 99 + "c"], ids=["sampling error", "unseen stratum"]
)
def test_weights_are_none_for_an_insignificant_or_uncorrectable_shift(test_sites, tmp_path):
    assert compute_stratum_weights(load_dataset("a" * 150 + "b" * 50, test_sites, tmp_path)) is None
