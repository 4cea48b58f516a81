"""Training with --extra or --from must not leak a held-out label."""

import numpy as np
import polars as pl
import pytest
from support import PLAIN_OPTIONS, QUICK_OPTIONS, RIDGE_OPTIONS, Project, make_noise

from vent.features.batches import Batches
from vent.runtime.errors import DataError, FoldError, RunError
from vent.tables.errors import MissingColumnsError

JITTERED_INPUT = pl.col("u_in") * (1 - 0.01 * (pl.col("id") * pl.col("id")).sin().abs())
AUGMENTATIONS = {
    "jittered": {"u_in": JITTERED_INPUT},
    "rounded": {"u_in": JITTERED_INPUT, "pressure": pl.col("pressure").round(2)},
    "float32": {"u_in": JITTERED_INPUT, "pressure": pl.col("pressure").cast(pl.Float32)},
    "early labels": {
        "u_in": JITTERED_INPUT,
        "pressure": pl.when(pl.col("time_step") < 0.7).then("pressure"),
    },
    "late labels": {
        "u_in": JITTERED_INPUT,
        "pressure": pl.when(pl.col("time_step") > 0.2).then("pressure"),
    },
    "different inputs": {"u_in": pl.col("u_in") * 0.8, "R": pl.lit(20)},
    "pseudo-labels": {"pressure": pl.col("pressure") + make_noise(0.2)},
}


@pytest.fixture(scope="module")
def keras_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("keras"))
    project.run("simulate", "--train", 40, "--test", 10)
    project.run("cv", "--name=base", *QUICK_OPTIONS)
    return project


@pytest.fixture
def keras_project(keras_template, enter_copy):
    """A simulated project with the two-fold Keras run `base`."""
    return enter_copy(keras_template)


def read_excluded_pairs(project, run_name):
    """Return the sorted [sequence index, fold] exclusions, and each training sequence's fold."""
    folds = np.load(project / "work/runs" / run_name / "folds.npz")
    return sorted(folds["barred"].tolist()), folds["fold"].tolist()


@pytest.mark.parametrize("step_count", [20, 80])
def test_duplicate_with_different_times_is_detected(step_count, simulated_project):
    step_index = pl.int_range(pl.len()).over("breath_id")
    duplicates = simulated_project.read_table("data/train.csv").filter(step_index < step_count)
    simulated_project.write_table(
        "extra.csv", duplicates.with_columns(time_step=0.033 * step_index)
    )
    result = simulated_project.run("cv", "--name=a", *RIDGE_OPTIONS, "--extra=extra.csv")
    assert "40 of the breaths in extra.csv" in result.stderr
    excluded_pairs, folds = read_excluded_pairs(simulated_project, "a")
    assert excluded_pairs == [[40 + index, fold] for index, fold in enumerate(folds)]


@pytest.mark.parametrize("augmentation", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_augmented_duplicate_is_excluded_from_the_fold_of_its_original(
    augmentation, simulated_project
):
    train = simulated_project.read_table("data/train.csv")
    answers = simulated_project.read_table("data/answers.csv")
    duplicates = train.with_columns(pl.col("breath_id") + 1000, **augmentation)
    new_breaths = answers.with_columns(pl.col("id", "breath_id") + 20_000)
    extra = pl.concat([duplicates, new_breaths], how="vertical_relaxed")
    simulated_project.write_table("extra.csv", extra)
    simulated_project.run("cv", "--name=a", *RIDGE_OPTIONS, "--extra=extra.csv")
    excluded_pairs, folds = read_excluded_pairs(simulated_project, "a")
    assert excluded_pairs == [[40 + index, fold] for index, fold in enumerate(folds)]


def test_duplicate_does_not_train_the_fold_that_holds_out_its_original(keras_project):
    base_folds = keras_project.read_predictions("base")
    is_in_first_fold = pl.col("breath_id").is_in(base_folds[0]["breath_id"].to_list())
    duplicates = keras_project.read_table("data/train.csv").filter(is_in_first_fold, u_out=0)
    duplicates = duplicates.with_columns(
        pl.col("breath_id") + 500, pl.col("u_in", "time_step").round(5)
    )
    keras_project.write_table("extra.csv", duplicates)
    result = keras_project.run("cv", "--name=more", *QUICK_OPTIONS, "--extra=extra.csv")
    extended_folds = keras_project.read_predictions("more")
    assert "20 of the breaths in extra.csv" in result.stderr
    assert extended_folds[0].equals(base_folds[0])
    assert extended_folds[1]["id"].equals(base_folds[1]["id"])
    assert not extended_folds[1]["prediction"].equals(base_folds[1]["prediction"])
    assert "extra labels" in result.stdout
    assert "(extra labels)" in keras_project.run("runs").stdout
    assert keras_project.run_json("ensemble", "base", "more")["extra_labels"] == ["more"]


def test_null_extra_label_has_zero_training_weight(simulated_project, monkeypatch):
    answers = simulated_project.read_table("data/answers.csv")
    is_early = pl.col("time_step") <= 0.5
    extra = answers.with_columns(pressure=pl.when(is_early).then("pressure"))
    simulated_project.write_table("extra.csv", extra)
    weighted_labels = []
    build_training_batch = Batches.build_training_batch

    def record_training_batch(self, windows, *arguments):
        inputs, [(labels, weights)] = build_training_batch(self, windows, *arguments)
        is_extra = windows["sequence"] >= 40
        weighted_labels.extend(labels[is_extra][..., 0][weights[is_extra][..., 0] > 0])
        return inputs, [(labels, weights)]

    monkeypatch.setattr(Batches, "build_training_batch", record_training_batch)
    simulated_project.run("fit", "--seeds=1", *PLAIN_OPTIONS, "--epochs=1", "--extra=extra.csv")
    expected = answers.filter(is_early, u_out=0)["pressure"].sort()
    np.testing.assert_allclose(sorted(weighted_labels), expected, rtol=1e-6)


def test_each_fold_is_initialized_from_the_same_fold_of_the_parent(keras_project):
    options = ["--from=base", "--epochs=1", "--set=learning_rate=1e-8"]
    keras_project.run("cv", "--name=child", *options)
    child_folds = keras_project.read_predictions("child")
    parent_folds = keras_project.read_predictions("base")
    for actual, expected in zip(child_folds, parent_folds, strict=True):
        assert actual["id"].equals(expected["id"])
        np.testing.assert_allclose(actual["prediction"], expected["prediction"], atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "error_type", "expected_text"),
    [
        ("--from base --folds 4", FoldError, "base"),
        ("--from base --folds-from swapped.csv", FoldError, "base"),
        ("--from whole", FoldError, "whole"),
        ("--from base --data other", FoldError, "base"),
        ("--from base --set width=32", RunError, "base"),
        ("--from base --set drop=u_in", RunError, "base"),
        ("--preset ridge --extra data/test.csv", MissingColumnsError, "pressure"),
        ("--preset ridge --extra milliseconds.csv", DataError, "time_step"),
    ],
)
def test_leaking_or_incompatible_source_creates_no_run(
    arguments, error_type, expected_text, keras_project
):
    keras_project.run("fit", "--name=whole", "--preset=ridge", "--seeds=1")
    folds = np.load(keras_project / "work/runs/base/folds.npz")
    swapped_folds = pl.DataFrame({"breath_id": folds["breath_id"], "fold": 1 - folds["fold"]})
    keras_project.write_table("swapped.csv", swapped_folds)
    train = keras_project.read_table("data/train.csv")
    keras_project.write_table("other/train.csv", train.head(2400))
    answers = keras_project.read_table("data/answers.csv")
    keras_project.write_table("milliseconds.csv", answers.with_columns(pl.col("time_step") * 1000))
    error = keras_project.run_expecting_error("cv", *arguments.split())
    assert isinstance(error, error_type)
    assert expected_text in str(error)
    assert len(keras_project.run_json("runs")) == 2


def test_run_with_extra_labels_is_not_ranked_even_after_export_and_import(simulated_project):
    simulated_project.run("cv", "--name=more", *RIDGE_OPTIONS, "--extra=data/answers.csv")
    assert simulated_project.run_json("ensemble")["runs"] == ["more"]
    simulated_project.run("export", "more", "--out=team")
    options = ["--oof=team/oof.csv", "--test=team/test.csv", "--column=prediction"]
    assert simulated_project.run_json("import", "copy1", *options)["extra_labels"]
    simulated_project.run("export", "copy1", "--out=team")
    assert simulated_project.run_json("import", "copy2", *options)["extra_labels"]

    noisy_result = simulated_project.import_run("noisy", make_noise(60))
    assert noisy_result["final_mae"] > simulated_project.run_json("score", "more")["final_mae"]
    for method in ("median", "hill"):
        result = simulated_project.run_json("ensemble", "--method", method)
        assert result["runs"] == ["noisy"]
        assert result["left_out"].keys() == {"more", "copy1", "copy2"}
    assert simulated_project.run_json("runs")[0]["name"] == "noisy"
    assert simulated_project.run_json("ensemble", "noisy", "copy1")["extra_labels"] == ["copy1"]
    assert "better" not in simulated_project.run("compare", "noisy", "copy1").stdout.split()
