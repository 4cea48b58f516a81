"""Runs that learn from other runs: pseudo-labels, initial weights and refits."""

import shutil

import numpy as np
import polars as pl
import pytest
from support import RIDGE_OPTIONS, SENSOR_LEVELS, Project
from tasks import OUTPUTS, PRESS_TASK, TOY_OPTIONS, make_cycles, write_project

from vent import api
from vent.runtime.errors import FoldError

KERAS_OPTIONS = ["--folds=2", "--epochs=2", *TOY_OPTIONS]


def predict_test_table(run_name):
    return api.ensemble(runs=run_name).submission.select(OUTPUTS).to_numpy()


def compare_folds(left_project, right_project, run_name):
    """Return whether each fold's held-out predictions are equal in the two projects."""
    left_folds = left_project.read_predictions(run_name)
    right_folds = right_project.read_predictions(run_name)
    return [
        left.select("^prediction.*$").equals(right.select("^prediction.*$"))
        for left, right in zip(left_folds, right_folds, strict=True)
    ]


@pytest.mark.parametrize(
    "options_by_run",
    [
        pytest.param(
            {
                "a": KERAS_OPTIONS,
                "b": ["--from=a", "--epochs=1"],
                "c": ["--from=a", "--pseudo-labels=b"],
            },
            id="keras",
        ),
        pytest.param(
            {"a": RIDGE_OPTIONS, "b": ["--pseudo-labels=a"], "c": ["--pseudo-labels=b"]}, id="ridge"
        ),
    ],
)
def test_held_out_labels_do_not_leak_through_a_chain_of_runs(
    options_by_run, press_project, tmp_path
):
    for run_name, options in options_by_run.items():
        press_project.run("cv", "--name", run_name, *options)
    is_in_fold = pl.col("key").is_in(api.cv(name="a").oof.filter(fold=0)["key"].to_list())
    train = make_cycles().with_columns(pl.col(OUTPUTS) * pl.when(is_in_fold).then(-3).otherwise(1))
    corrupted_project = Project(tmp_path / "corrupted")
    write_project(corrupted_project, PRESS_TASK, train, make_cycles(6, seed=1))
    for run_name, options in options_by_run.items():
        corrupted_project.run("cv", "--name", run_name, *options)
        assert compare_folds(press_project, corrupted_project, run_name) == [True, False]
    assert not any(summary["extra_labels"] for summary in press_project.run_json("runs"))


def test_held_out_labels_do_not_leak_through_post_processed_pseudo_labels(
    simulated_project, tmp_path
):
    corrupted_project = Project(shutil.copytree(simulated_project.directory, tmp_path / "copy"))
    simulated_project.run("cv", "--name=teacher", *RIDGE_OPTIONS)
    held_out_ids = simulated_project.read_predictions("teacher")[0]["breath_id"].to_list()
    # No side input depends on the label of a first step.
    is_corrupted = pl.col("breath_id").is_in(held_out_ids) & (pl.col("time_step") == 0)
    shifted_pressure = pl.col("pressure") + (SENSOR_LEVELS[100] - SENSOR_LEVELS[0])
    corrupted_project.update_table(
        "data/train.csv",
        pressure=pl.when(is_corrupted).then(shifted_pressure).otherwise("pressure"),
    )
    corrupted_project.run("cv", "--name=teacher", *RIDGE_OPTIONS)
    for project in (simulated_project, corrupted_project):
        project.run("cv", "--name=student", "--pseudo-labels=teacher")
    assert compare_folds(simulated_project, corrupted_project, "student") == [True, False]


def test_a_fold_trains_on_its_own_teachers_labels_and_a_refit_on_the_blend(
    press_project, read_recorded_steps
):
    press_project.run("cv", "--name=teacher", *KERAS_OPTIONS)
    oof = api.cv(name="teacher").oof
    student_options = [
        "--pseudo-labels=teacher",
        "--set=augment=mine.py:record_batch",
        "--epochs=1",
    ]

    def assert_trained_only_on(true_labels, pseudo_labels):
        actual = read_recorded_steps(press_project).filter(pl.col("weight") > 0)["target"]
        expected = np.concatenate([true_labels, pseudo_labels])
        np.testing.assert_allclose(actual.sort(), np.sort(expected), rtol=1e-6)

    for fold, predictions in enumerate(press_project.read_predictions("teacher", "test-*.npz")):
        press_project.run("cv", "--name=student", "--fold", fold, *student_options)
        training_labels = oof.filter(pl.col("fold") != fold)["force"]
        assert_trained_only_on(training_labels, predictions["prediction_force"])

    press_project.run("fit", "--name=refit", "--like=student", "--seeds=1")
    is_scored = (make_cycles(6, seed=1)["tick"] < 10).to_numpy()
    assert_trained_only_on(oof["force"], predict_test_table("teacher")[is_scored, 0])


def test_teachers_that_could_leak_labels_are_rejected(press_project):
    project = press_project
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("fit", "--name=refit", "--like=a", "--seeds=1")
    assert isinstance(project.run_expecting_error("cv", "--pseudo-labels=refit"), FoldError)
    assert isinstance(
        project.run_expecting_error("cv", "--pseudo-labels=a", "--folds=3"), FoldError
    )
    np.save("external.npy", np.ones((72, 3)))
    project.run("import", "external", "--test=external.npy")
    assert "external" in str(project.run_expecting_error("cv", "--pseudo-labels=external"))
    (project / "data/test.csv").unlink()
    project.run_expecting_error("cv", "--pseudo-labels=a")
    assert {summary["name"] for summary in project.run_json("runs")} == {"a", "refit", "external"}


def test_runs_with_extra_labels_are_flagged_transitively_and_blended_only_by_name(press_project):
    press_project.write_table("extra.csv", make_cycles(8, seed=3))
    press_project.run("cv", "--name=baseline", *RIDGE_OPTIONS, "--set=penalty=10")
    press_project.run("cv", "--name=extended", "--extra=extra.csv", *RIDGE_OPTIONS)
    press_project.run("cv", "--name=student", "--pseudo-labels=extended")
    summaries = press_project.run_json("runs")
    flagged_names = {summary["name"] for summary in summaries if summary["extra_labels"]}
    assert flagged_names == {"extended", "student"}
    default_ensemble = api.ensemble()
    assert api.score("extended").final_rmse < default_ensemble.rmse
    assert list(default_ensemble.runs) == ["baseline"]
    assert api.ensemble(runs=["baseline", "extended"]).extra_labels == ["extended"]


def test_fit_like_inherits_the_settings_the_parts_and_the_extra_table(press_project):
    press_project.write_table("extra.csv", make_cycles(8, seed=3))
    options = ["--epochs=2", *TOY_OPTIONS, "--set=learning_rate=0.003", "--extra=extra.csv"]
    options += ["--set=features=inputs,mine.py:halved_drive", "--set=augment=mine.py:apply_mixup"]
    press_project.run("cv", "--name=template", "--folds=2", *options)
    press_project.run("fit", "--name=explicit", "--seeds=2", *options)
    (press_project / "mine.py").unlink()
    assert api.fit(like="template", name="inherited", seeds=2).score is None
    np.testing.assert_array_equal(predict_test_table("inherited"), predict_test_table("explicit"))
    recipe = api.fit(
        like="template", seeds=1, settings={"epochs": 3}, time_limit="0.001s"
    ).run.recipe
    assert (recipe.epochs, recipe.learning_rate) == (3, 0.003)
