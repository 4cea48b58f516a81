"""What release 0.2.0 stored in format 2 opens, and reproduces its original results.

`stored/format-2` has tiny models that commit 30371f6 trained on simulated breaths and toy couplets.
Its .npz and .keras files were then compressed, and the `root` of the stored code was given a
neutral path. The values here and in expected.csv are that commit's. Never regenerate them.

| Run | Content |
| --- | --- |
| default, unfinished | The recurrent network with match inputs, finished and at its checkpoints |
| whole | A run of `vent fit` |
| coded, coded-unfinished | Expressions, a pandas function, a block and a head from mine.py |
| notebook | Expressions and a head that Python 3.11 pickled |
| extra, imported | A run with `--extra`, and one of `vent import` |
"""

import shutil

import numpy as np
import polars as pl
import pytest
from support import REPOSITORY, Project

from vent import api
from vent.runtime.errors import UntrustedCodeError, UserCodeError

# By run name: the MAE before and after post-processing.
EXPECTED_SCORES = {
    "default": (6.2959347, 1.9909040),
    "coded": (10.4489816, 3.0614439),
    "notebook": (7.8236066, 2.7840310),
    "extra": (6.5980691, 1.6704186),
    "imported": (1.2353892, 0.2826938),
}
# Rounding can move a pressure to the adjacent sensor level, which is 0.0703 away.
SENSOR_LEVEL_TOLERANCE = 0.071
TRAINING_TOLERANCE = 2e-3  # of a score, for float32 rounding on another CPU
PREDICTION_CACHE_GLOB = "work/runs/*/*/[ta]*-*.npz"  # the test predictions of both stages


@pytest.fixture
def stored_project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))  # No code is trusted yet.
    return Project(shutil.copytree(REPOSITORY / "tests/stored/format-2", tmp_path / "stored"))


def remove_files(project, *patterns):
    for pattern in patterns:
        for path in project.directory.glob(pattern):
            path.unlink()


def assert_submission_equals(project, expected_column):
    """Compare submission.csv with `expected_column` of expected.csv."""
    expected = project.read_table("expected.csv")
    actual = project.read_table("submission.csv")
    assert actual["id"].equals(expected["id"])
    differences = np.abs(actual["pressure"].to_numpy() - expected[expected_column].to_numpy())
    assert differences.max() < SENSOR_LEVEL_TOLERANCE
    assert np.count_nonzero(differences > 1e-5) <= 2


def test_every_run_is_listed_with_its_original_score(stored_project):
    runs = {run["name"]: run for run in stored_project.run_json("runs")}
    assert set(runs) == {*EXPECTED_SCORES, "whole", "unfinished", "coded-unfinished"}
    assert [runs[name]["epochs_done"] for name in ("unfinished", "coded-unfinished")] == [4, 4]
    assert [name for name, run in runs.items() if run["extra_labels"]] == ["extra"]
    remove_files(stored_project, "work/runs/*/*/final-*.npz")
    for name, expected in EXPECTED_SCORES.items():
        for score in (runs[name], stored_project.run_json("score", name)):
            assert (score["mae"], score["final_mae"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("run_name", [*EXPECTED_SCORES, "whole"])
def test_cached_predictions_reproduce_the_submission_with_untrusted_code(run_name, stored_project):
    stored_project.run("ensemble", run_name, "--no-match")
    assert_submission_equals(stored_project, f"{run_name} --no-match")
    if run_name != "default":  # Its second stage is recomputed if the matcher changes.
        stored_project.run("ensemble", run_name)
        assert_submission_equals(stored_project, run_name)


def test_runs_of_every_kind_reproduce_their_blend(stored_project):
    stored_project.run("ensemble", "default", "coded", "notebook", "imported")
    assert_submission_equals(stored_project, "default coded notebook imported")


@pytest.mark.parametrize(
    "model_name", ["default", "whole", "extra", "coded", "blend.vent", "coded.vent"]
)
def test_a_run_or_a_predictor_predicts_without_its_training_data(model_name, stored_project):
    remove_files(stored_project, "data/train.csv", "extra.csv", PREDICTION_CACHE_GLOB)
    command = ["predict", model_name, "data/test.csv", "--out=submission.csv"]
    if model_name.startswith("coded"):
        assert isinstance(stored_project.run_expecting_error(*command), UntrustedCodeError)
        command.append("--trust-code")
    stored_project.run(*command)
    assert_submission_equals(stored_project, model_name)


def test_a_part_pickled_by_another_python_version_is_not_loaded(stored_project):
    remove_files(stored_project, PREDICTION_CACHE_GLOB)
    error = stored_project.run_expecting_error(
        "predict", "notebook", "data/test.csv", "--out=submission.csv", "--trust-code"
    )
    assert type(error) is UserCodeError
    assert "3.11" in str(error)


def test_parts_pickled_by_another_python_version_are_restored(stored_project, monkeypatch):
    def positive(x, targets, recipe):  # The run stores this name as the head's label.
        import keras

        return 10 * keras.layers.Dense(targets, "softplus")(x)

    monkeypatch.chdir(stored_project.directory)
    head = api.Head(
        positive,
        pressure=lambda outputs: outputs[..., 0] + 1,
        targets=[(pl.col("pressure") - 1).alias("above_one")],
    )
    features = [
        api.lag("u_in", 3).alias("u_in_lag3"),
        api.change("u_in").alias("rise"),
        api.running_sum("u_in").alias("air"),
        api.lung_flags,
    ]
    api.cv(name="notebook", settings={"head": head, "features": ["inputs", features]})
    actual = api.predict("notebook", "data/test.csv", match=False)["pressure"]
    expected = stored_project.read_table("expected.csv")["notebook --no-match"]
    assert (actual - expected).abs().max() < SENSOR_LEVEL_TOLERANCE


@pytest.mark.parametrize(
    ("run_name", "options", "expected_fold_scores"),
    [
        ("unfinished", [], [7.40028, 10.56140]),
        ("coded-unfinished", ["--trust-code"], [8.54388, 17.68869]),
    ],
)
def test_an_unfinished_run_resumes_to_its_original_score(
    run_name, options, expected_fold_scores, stored_project
):
    result = stored_project.run("cv", "--name", run_name, *options)
    assert "Resuming fold 0 after epoch 2/6" in result.stderr
    fold_scores = [fold["mae"] for fold in stored_project.run_json("score", run_name)["by_fold"]]
    assert fold_scores == pytest.approx(expected_fold_scores, abs=TRAINING_TOLERANCE)


def test_a_run_with_extra_labels_retrains_a_missing_fold_to_its_original_score(stored_project):
    shutil.rmtree(stored_project / "work/runs/extra/fold-1")
    result = stored_project.run_json("cv", "--name=extra")
    assert result["mae"] == pytest.approx(EXPECTED_SCORES["extra"][0], abs=TRAINING_TOLERANCE)


def test_a_study_retains_its_trials_and_resumes(stored_project):
    settings = "width=8 blocks=1 heads=2 feed_forward=8 batch_size=4 block=convolution"
    command = ["tune", "--name=search", "--preset=small", "--epochs=3", "--set=match_inputs=false"]
    command += [f"--set={setting}" for setting in settings.split()]
    result = stored_project.run_json(*command, "--trials=2")
    assert (result["trials"], result["mae"]) == (2, pytest.approx(1.604983))
    assert "Trial 3: MAE 2.7" in stored_project.run(*command, "--trials=3").stderr


@pytest.mark.parametrize(
    ("model_name", "expected_score"), [("toy", -3.714748), ("unfinished", -4.580078)]
)
def test_a_couplet_model_reproduces_its_answer(model_name, expected_score, stored_project):
    if model_name == "unfinished":
        training = stored_project.run("couplet", "train", "couplets.tsv", "--name", model_name)
        assert "Resuming" in training.stderr
    result = stored_project.run_json(
        "couplet", "write", "天山", "--tones=modern", "--name", model_name
    )
    score = pytest.approx(expected_score, abs=TRAINING_TOLERANCE)
    assert result["answers"] == [{"line": "地水", "score": score}]
