"""Fold assignment, and the exclusion of sequences that would leak a held-out label."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold
from support import QUICK_OPTIONS, make_breaths
from tasks import TOY_SETTINGS

from vent import api
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.splitting import split_table
from vent.runtime.errors import FoldError
from vent.tables.sequence_reader import read_sequences
from vent.ventilator.task import VENTILATOR

TASK = {"sequence": "s", "inputs": ["x"], "targets": ["y"]}


def make_table(x, y, first_id=0):
    """Return a table of (sequences, steps) values, with 10 patients."""
    ids = (first_id + np.arange(len(x))).repeat(x.shape[1])
    return pl.DataFrame({"s": ids, "x": x.ravel(), "y": y.ravel(), "patient": ids % 10})


@pytest.fixture
def create_folds(tmp_path):
    """Return a function that creates an untrained run, and returns the arrays of its folds.npz."""

    def create_folds(train, task=TASK, **options):
        options |= {"preset": "small", "settings": TOY_SETTINGS, "time_limit": "0.001s"}
        api.cv(train, task=task, folds=2, name="a", work=tmp_path, **options)
        return dict(np.load(tmp_path / "runs/a/folds.npz"))

    return create_folds


def assert_folds_equal_group_k_fold(folds, groups):
    splits = GroupKFold(folds.count, shuffle=True, random_state=0).split(groups, groups=groups)
    for fold_index, (_, expected) in enumerate(splits):
        np.testing.assert_array_equal(folds.get_held_out_indices(fold_index), expected)


@pytest.mark.parametrize("fold_count", [2, 5, 7])
def test_folds_equal_group_k_fold_on_the_sequence_ids(fold_count):
    train = read_sequences(VENTILATOR, make_breaths(40), "required")
    folds = split_table(VENTILATOR, train, None, fold_count, 0)
    assert folds.count == fold_count
    assert_folds_equal_group_k_fold(folds, train.ids.to_numpy())


@pytest.mark.parametrize("values", [np.arange(15), np.array(list("qwertyuiopASDFG"))])
def test_folds_equal_group_k_fold_on_the_group_column(values):
    rng = np.random.default_rng(0)
    patients = rng.choice(values, 60)
    table = make_table(*rng.normal(size=(2, 60, 4)))
    task = Task.from_keys(TASK | {"group": "patient"})
    train = read_sequences(
        task, table.with_columns(patient=pl.Series(patients.repeat(4))), "required"
    )
    folds = split_table(task, train, None, 4, 0)
    assert folds.count == 4
    assert_folds_equal_group_k_fold(folds, patients)


@given(
    original_indices=st.lists(st.integers(0, 11), max_size=12),
    fold_count=st.integers(2, 6),
    copy_length=st.sampled_from([10, 14]),
)
def test_duplicates_share_a_fold_and_the_folds_are_balanced(
    original_indices, fold_count, copy_length
):
    originals = make_breaths(12, 14)
    copies = [
        originals.slice(14 * original_index, copy_length).with_columns(
            pl.col("u_in").round(4), id=pl.col("id") + 1000 * index, breath_id=pl.lit(100 + index)
        )
        for index, original_index in enumerate(original_indices, 1)
    ]
    table = pl.concat([originals, *copies], how="vertical_relaxed")
    train = read_sequences(VENTILATOR, table, "required")
    sequence_folds = split_table(VENTILATOR, train, None, fold_count, 0).fold
    assert sequence_folds[12:].tolist() == sequence_folds[original_indices].tolist()
    assert np.ptp(np.bincount(sequence_folds[:12], minlength=fold_count)) <= 1


def test_duplicates_with_new_ids_are_reported_and_held_out_together(simulated_project):
    train = simulated_project.read_table("data/train.csv")
    copies = train.with_columns(pl.col("id", "breath_id") + 100_000)
    simulated_project.write_table("data/train.csv", pl.concat([train, copies]))
    assert (
        "40 of the breaths" in simulated_project.run("cv", "--name", "twice", *QUICK_OPTIONS).stderr
    )
    for predictions in simulated_project.read_predictions("twice"):
        assert predictions["id"].len() == 2 * (predictions["id"] % 100_000).n_unique()


def test_rounded_duplicates_with_a_constant_prefix_share_a_fold(create_folds):
    x, y = np.random.default_rng(0).normal(size=(2, 60, 16)) * (np.arange(16) >= 8)
    table = pl.concat([make_table(x, y), make_table(x.round(3), y.round(3), 60)])
    sequence_folds = create_folds(table)["fold"]
    assert sequence_folds[:60].tolist() == sequence_folds[60:].tolist()
    assert 20 < sequence_folds[:60].sum() < 40


def test_extra_sequences_are_excluded_from_the_fold_that_holds_out_their_group(create_folds):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 12))
    extra = make_table(x[20:], y[20:], 20)
    folds = create_folds(make_table(x[:20], y[:20]), TASK | {"group": "patient"}, extra=extra)
    expected = [[20 + index, folds["fold"][index]] for index in range(10)]
    assert sorted(folds["barred"].tolist()) == expected


@pytest.mark.parametrize(("start_row", "expected"), [(100, [[1, 0], [1, 1]]), (400, [])])
def test_an_extra_recording_is_excluded_if_it_overlaps(start_row, expected, create_folds):
    recording = make_table(*np.random.default_rng(0).normal(size=(2, 1, 800)))
    folds = create_folds(recording[:400], extra=recording[start_row:])
    assert folds["barred"].tolist() == expected


def test_one_equal_label_is_not_a_duplicate(create_folds):
    x = np.random.default_rng(0).normal(size=(20, 12))
    y = np.full((20, 12), np.nan)
    y[:, -1] = np.arange(20) % 2
    folds = create_folds(make_table(x[:10], y[:10]), extra=make_table(x[10:], y[10:], 10))
    assert not len(folds["barred"])


def test_duplicates_across_groups_are_excluded_and_the_groups_are_not_merged(create_folds):
    x, y = np.random.default_rng(0).normal(size=(2, 20, 12))
    x[1:10] = x[0]
    y[1:10] = y[0]
    folds = create_folds(make_table(x, y), TASK | {"group": "patient"})
    assert folds["fold"].sum() == 10
    assert folds["barred"].tolist() == [[index, 1 - folds["fold"][index]] for index in range(10)]


def test_a_target_with_labels_in_only_one_fold_raises(create_folds):
    table = make_table(*np.random.default_rng(0).normal(size=(2, 20, 12)))
    table = table.with_columns(sparse_target=pl.when(pl.col("s") == 3).then("y"))
    with pytest.raises(FoldError, match="sparse_target"):
        create_folds(table, TASK | {"targets": ["y", "sparse_target"]})


def test_sliding_windows_raise_and_equal_countdowns_do_not(create_folds):
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    window_rows = np.arange(0, 120, 20)[:, None] + np.arange(80)
    with pytest.raises(FoldError, match="0 and 1"):
        create_folds(make_table(x[window_rows], y[window_rows]))
    inputs = np.random.default_rng(1).normal(size=window_rows.shape)
    assert create_folds(make_table(inputs, 200.0 - window_rows))["fold"].sum() == 3
