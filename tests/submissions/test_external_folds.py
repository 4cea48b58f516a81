"""Fold assignments that a user supplies with --folds-from."""

import numpy as np
import polars as pl
import pytest
from support import PLAIN_OPTIONS, SENSOR_LEVELS, make_breaths

from vent.pipeline.validation.fold_table import read_folds
from vent.runtime.errors import DataError, FoldError
from vent.tables.sequence_reader import read_sequences
from vent.ventilator.task import VENTILATOR

BREATHS = make_breaths()
TRAIN = read_sequences(VENTILATOR, BREATHS.reverse(), "required")
STEP_FOLDS = BREATHS.with_columns(fold=pl.col("breath_id") % 2)


def make_fold_table(labels, column="fold"):
    return pl.DataFrame({"breath_id": [1, 4, 7, 10, 13, 16], column: labels})


@pytest.mark.parametrize(
    "frame",
    [
        make_fold_table([2, 0, 1, 1, 0, 2]),
        make_fold_table([10, 1, 9, 9, 1, 10], "kfold").reverse(),
        make_fold_table(list("cabbac"), "Fold"),
        make_fold_table(list("caBbAC")),
        BREATHS.join(make_fold_table([3.0, 1.0, 2.0, 2.0, 1.0, 3.0]), "breath_id"),
        make_fold_table([7, 0, 5, 5, 0, 7]).vstack(
            pl.DataFrame({"breath_id": [2, 3], "fold": [-1, 1]})
        ),
    ],
)
def test_folds_are_indexed_in_the_sort_order_of_their_labels(frame, save_table):
    folds = read_folds(save_table(frame), TRAIN)
    assert (folds.tolist(), folds.dtype) == ([2, 0, 1, 1, 0, 2], np.int8)


@pytest.mark.parametrize(
    ("frame", "expected_column", "expected_pattern"),
    [
        (STEP_FOLDS.with_columns(fold=pl.col("fold") + (pl.col("id") == 9)), "fold", "breath 4"),
        (STEP_FOLDS.slice(8), "breath_id", r"breath 1\b"),
        (make_fold_table([0, 1, None, 1, 0, 1]), "fold", "breath 7"),
        (make_fold_table([0, 1, 0, -1, 0, 1]), "fold", "breath 10"),
        (make_fold_table(["0", "1", "#REF!", "1", "0", "1"]), "fold", "(?i)breath 7.*'#REF!'"),
        (make_fold_table(np.array([0, 1, 0.5, 1, 0, np.inf])), "fold", r"breath 7.*'0\.5'"),
        (make_fold_table([3] * 6), "fold", r"100.* 1\."),
        (make_fold_table([0] * 6, "split"), "fold", "fold"),
        (STEP_FOLDS.with_columns(kfold=1), "kfold", "fold.*kfold"),
    ],
)
def test_invalid_fold_table_is_rejected(frame, expected_column, expected_pattern, save_table):
    with pytest.raises(DataError, match=expected_pattern) as exc_info:
        read_folds(save_table(frame), TRAIN)
    assert exc_info.value.column == expected_column


def test_more_than_100_folds_are_rejected():
    train = read_sequences(VENTILATOR, make_breaths(101), "required")
    breath_ids = np.arange(101) * 3 + 1
    with pytest.raises(DataError, match=r"100.*101") as exc_info:
        read_folds(pl.DataFrame({"breath_id": breath_ids, "fold": breath_ids}), train)
    assert exc_info.value.column == "fold"


def test_fold_labels_ignore_case_and_surrounding_spaces(simulated_project):
    breath_ids = simulated_project.read_table("data/train.csv")["breath_id"].unique().sort()
    folds = pl.DataFrame({"breath_id": breath_ids, "fold": ["a", "B", "A ", "b"] * 10})
    simulated_project.write_table("folds.csv", folds)
    simulated_project.run("cv", "--name=a", "--preset=ridge", "--folds-from=folds.csv")
    assert np.load(simulated_project / "work/runs/a/folds.npz")["fold"].tolist() == [0, 1] * 20


def test_duplicate_in_another_fold_does_not_leak_its_labels(simulated_project):
    original = simulated_project.read_table("data/train.csv")
    duplicate = original.head(80).with_columns(
        pl.col("id") + 10_000, breath_id=pl.lit(1001, pl.Int64)
    )
    train = pl.concat([original, duplicate])
    fold_label = pl.when(pl.col("breath_id") <= 10).then(1).otherwise(2)
    folds = train.select("id", "breath_id", fold=fold_label)
    simulated_project.write_table("folds.csv", folds)
    options = ["--epochs=2", *PLAIN_OPTIONS, "--folds-from=folds.csv"]

    def predict_first_fold(run_name, table):
        simulated_project.write_table("data/train.csv", table)
        simulated_project.run("cv", "--name", run_name, *options, "--fold=0")
        return simulated_project.read_predictions(run_name)[0]

    held_out = predict_first_fold("a", train)
    assert set(held_out["breath_id"]) == set(folds.filter(fold=1)["breath_id"])
    is_duplicated = pl.col("breath_id").is_in([original["breath_id"][0], 1001])
    pressure = pl.when(is_duplicated).then(pl.lit(SENSOR_LEVELS[900])).otherwise("pressure")
    corrupted = train.with_columns(pressure=pressure)
    assert predict_first_fold("b", corrupted)["prediction"].equals(held_out["prediction"])
    assert isinstance(simulated_project.run_expecting_error("cv", *options, "--folds=3"), FoldError)
