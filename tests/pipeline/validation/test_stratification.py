"""Folds of groups for class targets."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse import csr_array
from sklearn.model_selection import StratifiedGroupKFold

from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.splitting import split_table
from vent.pipeline.validation.stratification import stratify_groups
from vent.tables.sequence_reader import read_sequences


def split_frame(frame, targets, fold_count):
    """Return the fold of each row of `frame`, which is sorted by `well`."""
    task = Task.from_keys({"sequence": "well", "inputs": ["x"], "targets": targets})
    train = read_sequences(task, frame, "required")
    return split_table(train.table_schema, train, None, fold_count, 0).get_step_folds(train)


def make_wells(count=40, steps=10):
    wells = np.arange(count).repeat(steps)
    return pl.DataFrame({"well": wells, "x": np.random.default_rng(0).normal(size=len(wells))})


def test_every_fold_holds_out_the_rare_class_of_each_target():
    is_first_step = pl.int_range(pl.len()).over("well") == 0
    frame = make_wells().with_columns(
        pl.when(is_first_step & pl.col("well").is_in(wells))
        .then(pl.lit("rare"))
        .otherwise(pl.lit("common"))
        .alias(name)
        for name, wells in {"a": [0, 5, 10, 15, 20], "b": [3, 4, 6, 7, 8]}.items()
    )
    folds = split_frame(frame, ["a", "b"], 5)
    for name in "ab":
        assert sorted(folds[frame[name] == "rare"]) == [0, 1, 2, 3, 4]
    assert np.bincount(folds).tolist() == [80] * 5


@pytest.mark.parametrize("seed", range(3))
def test_classes_are_as_balanced_as_by_stratified_group_k_fold(seed):
    rng = np.random.default_rng(seed)
    frame = make_wells(steps=30)
    mixes = rng.dirichlet([2, 1, 0.3, 0.1], 40)
    labels = np.concatenate([rng.choice(list("abcd"), 30, p=mix) for mix in mixes])
    expected_folds = np.zeros(len(labels), int)
    splits = StratifiedGroupKFold(5).split(labels, labels, frame["well"].to_numpy())
    for fold_index, (_, rows) in enumerate(splits):
        expected_folds[rows] = fold_index

    def compute_imbalance(folds):
        counts = np.array([np.bincount(folds[labels == name], minlength=5) for name in "abcd"])
        return (counts / counts.sum(axis=1, keepdims=True)).var(axis=1).mean()

    folds = split_frame(frame.with_columns(y=labels), ["y"], 5)
    assert compute_imbalance(folds) <= 1.1 * compute_imbalance(expected_folds)


@given(arrays(np.int64, st.tuples(st.integers(4, 12), st.just(3)), elements=st.integers(0, 50)))
def test_no_fold_is_empty(class_counts):
    assert set(stratify_groups(csr_array(class_counts), 4)) == {0, 1, 2, 3}
