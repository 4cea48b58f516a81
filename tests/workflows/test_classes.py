"""A user's table whose targets are classes, from training to the upload."""

import numpy as np
import polars as pl
import pytest
from ridge_estimator import RidgeEstimator
from sklearn.metrics import accuracy_score, average_precision_score, log_loss, roc_auc_score
from support import RIDGE_OPTIONS
from tasks import STATES, TOY_OPTIONS, write_pump_project

from vent import api
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.pipeline.project import open_project
from vent.runtime.errors import ArgumentError, DataError, RunError, SettingError, UserCodeError
from vent.submissions.upload import build_upload

STATE_COLUMNS = [f"state={name}" for name in STATES]


def join_answers(project):
    """Return the labeled answers, and their predictions with the suffix `_right` where needed."""
    answers = project.read_table("data/answers.csv").drop_nulls()
    return answers.join(project.read_table("submission.csv"), "key", validate="1:1")


def rename_states(project, names):
    for path in ("data/train.csv", "data/answers.csv"):
        project.update_table(path, pl.col("state").replace(STATES, names))


def test_a_network_learns_classes_beside_a_number(project, monkeypatch):
    write_pump_project(project, targets=["state", "power"], auxiliary=["alarm"])
    is_jammed = (pl.col("shift") == 0) & (pl.col("tick") < 4)  # so one fold's training lacks it
    project.update_table(
        "data/train.csv", state=pl.when(is_jammed).then(pl.lit("jam")).otherwise("state")
    )
    project.run("cv", "--name=a", "--folds=2", "--epochs=30", *TOY_OPTIONS)
    project.run("predict", "a", "data/test.csv", "--out=submission.csv", "--probabilities")
    steps = join_answers(project)
    assert accuracy_score(steps["state"], steps["state_right"]) > 0.8
    assert accuracy_score(steps["alarm"], steps["alarm_right"]) > 0.7
    assert (steps["power"] - steps["power_right"]).abs().mean() < 20
    np.testing.assert_allclose(steps.select("^state=.*$").sum_horizontal(), 1)

    oof_frames = project.read_predictions("a")
    for oof in oof_frames:
        is_jam_held_out = 0 in oof["shift"]
        assert (oof["prediction_state=jam"] == 0).to_list() == [is_jam_held_out] * oof.height

    from vent.models.backend import keras

    monkeypatch.chdir(project.directory)
    model = keras.saving.load_model("work/runs/a/fold-0/model.keras")
    outputs = np.reshape(model(api.load("a").inputs("data/test.csv"))[1], (72, -1))
    stored = project.read_predictions("a", "test-*.npz")[0].drop("key")
    np.testing.assert_allclose(outputs, stored, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("setting", "error_type"), [("loss=huber", SettingError), ("head=mine.py:head", UserCodeError)]
)
def test_a_part_for_numbers_is_rejected(project, setting, error_type):
    write_pump_project(project)
    (project / "mine.py").write_text(
        "from vent import api\nhead = api.Head(lambda x, targets, recipe: x, read=abs)\n"
    )
    assert type(project.run_expecting_error("cv", *TOY_OPTIONS, f"--set={setting}")) is error_type
    assert not list((project / "work/runs").glob("*/run.json"))


@pytest.mark.parametrize(
    ("target", "metric", "columns", "compute_score"),
    [
        ("state", None, ["state"], accuracy_score),
        ("state", "neg_log_loss", STATE_COLUMNS, lambda labels, values: -log_loss(labels, values)),
        ("alarm", "roc_auc", ["alarm"], roc_auc_score),
    ],
)
def test_the_submission_holds_what_the_metric_takes(
    project, target, metric, columns, compute_score
):
    write_pump_project(project, targets=[target], metric=metric)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("ensemble", "--save=a.vent")
    submission = project.read_table("submission.csv")
    assert submission.columns == ["key", *columns]
    answers = project.read_table("data/answers.csv")
    has_label = answers[target].is_not_null()
    expected = compute_score(
        answers[target].filter(has_label), submission.filter(has_label)[columns]
    )
    score = project.run_json("score", "--file=submission.csv", "--answers=data/answers.csv")
    assert score["score"] == pytest.approx(expected)
    assert metric == "neg_log_loss" or expected > 0.8

    task = open_project(project / "task.toml", data=project / "data").load_dataset("skipped").task
    upload = build_upload(project / "submission.csv", task, project / "data/test.csv", None)
    assert upload.table.write_csv() == (project / "submission.csv").read_text()

    # Each command replaces the file of the one before.
    for options in (["--probabilities"], []):
        project.run("predict", "a.vent", "data/test.csv", "--out=submission.csv", *options)
    assert project.read_table("submission.csv").equals(submission)


@pytest.mark.parametrize(("metric", "cell"), [("accuracy", "0.5"), ("roc_auc", "yes")])
def test_an_upload_must_hold_what_the_metric_takes(project, metric, cell):
    write_pump_project(project, targets=["alarm"], metric=metric)
    task = open_project(project / "task.toml", data=project / "data").decide_task()
    submission = project.read_table("data/test.csv").select("key", alarm=pl.lit(cell))
    with pytest.raises(DataError) as raised:
        build_upload(submission, task, project / "data/test.csv", None)
    assert (raised.value.column, raised.value.value) == ("alarm", cell)


def test_a_single_probability_is_of_the_positive_class(project):
    write_pump_project(
        project, targets=["alarm"], categorical=["alarm"], metric="average_precision"
    )
    for path in ("data/train.csv", "data/answers.csv"):  # The positive class, 1, is the first.
        project.update_table(path, pl.col("alarm").replace(["yes", "no"], ["1", "2"]))
    oof_score = project.run_json("cv", "--name=a", *RIDGE_OPTIONS)["score"]
    project.run("ensemble", "--save=a.vent")
    project.run("predict", "a.vent", "data/test.csv", "--out=saved.csv")
    for path in ("submission.csv", "saved.csv"):
        steps = project.read_table("data/answers.csv").join(project.read_table(path), "key")
        expected = average_precision_score(steps["alarm"], steps["alarm_right"])
        score = project.run_json("score", f"--file={path}", "--answers=data/answers.csv")
        assert score["score"] == pytest.approx(expected)

    project.run("export", "a", "--out=export")
    oof = project.read_table("export/oof.csv")
    assert oof_score == pytest.approx(average_precision_score(oof["alarm"], oof["final_alarm=1"]))
    project.write_table("single.csv", oof.select("key", alarm="final_alarm=1"))
    assert project.run_json("import", "b", "--oof=single.csv")["score"] == pytest.approx(oof_score)


def test_the_submission_holds_the_class_of_least_expected_cost(project):
    write_pump_project(project, targets=["alarm"], metric="mine.py:cost")
    (project / "mine.py").write_text(
        "from sklearn.metrics import make_scorer\n"
        "def compute_cost(true, predicted):\n"
        "    return ((true != predicted) * (1 + 3 * (true == 'yes'))).mean()\n"
        "cost = make_scorer(compute_cost, greater_is_better=False)\n"
    )
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("predict", "a", "data/test.csv", "--out=submission.csv", "--probabilities")
    steps = project.read_table("submission.csv")
    assert steps["alarm=yes"].is_between(0.2, 0.5).any()
    # A missed alarm costs 4 and a false one 1, so they break even at a probability of 1 / 5.
    assert (steps["alarm"] == "yes").equals(steps["alarm=yes"] > 0.2)


def test_pseudo_labels_are_the_probabilities_of_the_same_fold(project, monkeypatch):
    write_pump_project(project)
    project.run("cv", "--name=teacher", *RIDGE_OPTIONS)
    targets_by_fold = {}
    original_fit = RidgeEstimator.fit

    def record_and_fit(self, split, options):
        test_rows = np.flatnonzero(split.row_weights)[-72:]
        targets_by_fold[options.model_index] = split.batches.get_targets(test_rows)
        return original_fit(self, split, options)

    monkeypatch.setattr(RidgeEstimator, "fit", record_and_fit)
    project.run("cv", "--pseudo-labels=teacher")
    for fold_index, expected in enumerate(project.read_predictions("teacher", "test-*.npz")):
        np.testing.assert_allclose(targets_by_fold[fold_index], expected.drop("key"), atol=1e-6)


def test_a_run_with_other_classes_is_no_teacher(project):
    write_pump_project(project)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("cv", "--name=b", "--pseudo-labels=a")
    rename_states(project, ["run", "fault", "stop"])
    error = project.run_expecting_error("fit", "--like=b")
    assert type(error) is RunError
    assert "other classes" in str(error)


def test_a_submission_has_classes_as_written_and_an_export_escapes_them(project):
    write_pump_project(project, categorical=["state"])
    rename_states(project, ["=1+1", "007", "-"])
    expected_score = project.run_json("cv", "--name=a", *RIDGE_OPTIONS)["score"]
    project.run("ensemble")
    assert set(project.read_table("submission.csv")["state"]) == {"=1+1", "007", "-"}
    project.run("export", "a", "--out=export")
    oof = project.read_table("export/oof.csv")
    assert set(oof["state"].drop_nulls()) == set(oof["final_state"]) == {"'=1+1", "007", "'-"}
    labeled = oof.drop_nulls()
    assert accuracy_score(labeled["state"], labeled["final_state"]) == pytest.approx(expected_score)
    imported = project.run_json("import", "b", "--oof=export/oof.csv", "--column=prediction")
    assert imported["score"] == pytest.approx(expected_score)


def test_python_frames_have_the_classes_not_their_indices(project, monkeypatch):
    write_pump_project(project, categorical=["state"])
    rename_states(project, ["30", "10", "20"])
    monkeypatch.chdir(project.directory)
    result = api.cv(preset="ridge", folds=2)
    ensemble = api.ensemble()
    labels = project.read_table("data/train.csv")["state"]
    for oof in (result.oof.sort("key"), ensemble.oof):
        assert oof["state"].equals(labels)
        assert (oof["final_state"] == labels).mean() == pytest.approx(result.score.score)
    assert api.features()[0].frame()["state"].equals(labels)
    assert api.predict(result, "data/test.csv").equals(ensemble.submission)
    assert set(ensemble.submission["state"]) == {10, 20, 30}


def test_the_weight_of_a_class_multiplies_that_of_its_target():
    weights = KerasRecipe().parse_settings({"target_weights": "state=2,state=fault=3"})
    recipe = KerasRecipe(**weights)
    recipe.validate_targets([*STATE_COLUMNS, "power"])
    assert recipe.get_target_weights([*STATE_COLUMNS, "power"]).tolist() == [6, 2, 2, 1]


def test_probabilities_need_a_class_target(project):
    write_pump_project(project, targets=["power"])
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    error = project.run_expecting_error(
        "predict", "a", "data/test.csv", "--probabilities", "--out=-"
    )
    assert (type(error), error.argument) == (ArgumentError, "probabilities")
