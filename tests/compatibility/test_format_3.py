"""Runs and predictors that release 0.3.0 stored in format 3 open, and reproduce their results.

`stored/format-3` has three projects of tiny models that commit e8d0c20 trained on generated data.
Caches and lock files were then removed, and the `root` of the stored code was given a neutral
path. The values here and in each project's `expected/` are that commit's. Never regenerate them.

| Project | Run or predictor | Content |
| --- | --- | --- |
| ventilator | default | The default network, with match inputs |
| recording | default | Causal, with block folds, windows and the metric mae |
| press | default | The `lstm` block on several targets, text, empty cells, groups and rmse |
| press | unfinished | The `lstm` block, at its checkpoints |
| press | pseudo, pseudo-unfinished | Pseudo-labels from default, finished and at its checkpoints |
| press | coded | A feature from mine.py that reads `load`, a column that the task does not name |
| press | imported | Imported out-of-fold and test predictions |
| press | blend.vent, coded.vent | Predictors of default and pseudo, and of coded |

No run has predicted its project's unseen.csv. That of the press has other sequence lengths, an
unknown category, and a `drive` of 12, which is four times the largest in training.
"""

import shutil

import numpy as np
import pytest
from support import REPOSITORY, Project

from vent.runtime.errors import UntrustedCodeError

# (project, run): the metric, and the score before and after post-processing.
EXPECTED_SCORES = {
    ("ventilator", "default"): ("mae", 5.6479386, 1.7554083),
    ("recording", "default"): ("mae", 0.09892464, 0.09892464),
    ("press", "default"): ("rmse", 335.45075, 335.45075),
    ("press", "pseudo"): ("rmse", 416.85079, 416.85079),
    ("press", "coded"): ("rmse", 337.71707, 337.71707),
    ("press", "imported"): ("rmse", 139.44190, 139.44190),
}
# Tolerances for float32 rounding on another CPU, as fractions of a column's standard deviation.
INFERENCE_TOLERANCE = 1e-4
TRAINING_TOLERANCE = 5e-3
# Rounding can move a pressure to the adjacent sensor level, which is 0.0703 away.
SENSOR_LEVEL_TOLERANCE = 0.071


@pytest.fixture
def copy_project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))  # No code is trusted yet.

    def copy_project(name):
        source_directory = REPOSITORY / "tests/stored/format-3" / name
        return Project(shutil.copytree(source_directory, tmp_path / name))

    return copy_project


def assert_submission_equals(project, expected_name, tolerance=INFERENCE_TOLERANCE):
    """Compare submission.csv with `expected/<expected_name>.csv`, whose first column is the id."""
    expected = project.read_table(f"expected/{expected_name}.csv")
    actual = project.read_table("submission.csv")
    assert actual.columns == expected.columns
    id_column, *output_columns = expected.columns
    assert actual[id_column].equals(expected[id_column])
    for name in output_columns:
        differences = np.abs(actual[name].to_numpy() - expected[name].to_numpy())
        max_difference = tolerance * expected[name].std()
        if name == "pressure":
            assert np.count_nonzero(differences > max_difference) <= 2
            max_difference = SENSOR_LEVEL_TOLERANCE
        assert differences.max() < max_difference, name


@pytest.mark.parametrize(("project_name", "run_name"), EXPECTED_SCORES)
def test_a_run_reproduces_its_score_and_submission(project_name, run_name, copy_project):
    project = copy_project(project_name)
    metric, *expected = EXPECTED_SCORES[project_name, run_name]
    listed_runs = {run["name"]: run for run in project.run_json("runs")}
    for score in (listed_runs[run_name], project.run_json("score", run_name)):
        assert [score[metric], score[f"final_{metric}"]] == pytest.approx(expected, rel=1e-5)
    project.run("ensemble", run_name)
    assert_submission_equals(project, f"ensemble-{run_name}")


def test_a_ventilator_run_reproduces_its_submission_without_matches(copy_project):
    project = copy_project("ventilator")
    project.run("ensemble", "default", "--no-match")
    assert_submission_equals(project, "ensemble-default-no-match")


def test_runs_of_every_kind_reproduce_their_blend(copy_project):
    project = copy_project("press")
    result = project.run_json("ensemble", "default", "pseudo", "coded", "imported")
    assert result["rmse"] == pytest.approx(239.63058, rel=1e-5)
    assert_submission_equals(project, "ensemble-all")


@pytest.mark.parametrize(
    ("project_name", "model_name"),
    [
        ("ventilator", "default"),
        ("recording", "default"),
        ("press", "default"),
        ("press", "pseudo"),
        ("press", "coded"),
        ("press", "blend.vent"),
        ("press", "coded.vent"),
    ],
)
def test_an_unseen_table_is_predicted_without_training_data(project_name, model_name, copy_project):
    project = copy_project(project_name)
    shutil.rmtree(project / "data")
    if model_name.endswith(".vent"):
        shutil.rmtree(project / "work")
        (project / "task.toml").unlink()
    arguments = ["predict", model_name, "unseen.csv", "--out=submission.csv"]
    if model_name.startswith("coded"):
        assert isinstance(project.run_expecting_error(*arguments), UntrustedCodeError)
        arguments.append("--trust-code")
    project.run(*arguments)
    assert_submission_equals(project, f"predict-{model_name}")


@pytest.mark.parametrize(
    ("run_name", "expected_fold_scores"),
    [("unfinished", [462.38354, 448.85100]), ("pseudo-unfinished", [441.12607, 454.34070])],
)
def test_an_unfinished_run_resumes_to_its_original_result(
    run_name, expected_fold_scores, copy_project
):
    project = copy_project("press")
    listed_runs = {run["name"]: run for run in project.run_json("runs")}
    assert listed_runs[run_name]["epochs_done"] == 4
    project.run("cv", "--name", run_name)
    fold_scores = [fold["rmse"] for fold in project.run_json("score", run_name)["by_fold"]]
    assert fold_scores == pytest.approx(expected_fold_scores, rel=2e-4)
    project.run("ensemble", run_name)
    assert_submission_equals(project, f"ensemble-{run_name}", TRAINING_TOLERANCE)
