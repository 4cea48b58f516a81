"""Runs, studies and couplet models of format 1 open, and reproduce their original results.

`stored/format-1` has tiny models that commit 6ca6323 trained on simulated breaths and toy couplets.
The expected values are that commit's. Never regenerate the directory; add one for a new format.
"""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from support import REPOSITORY, Project

from vent.couplets.corpus import Corpus
from vent.runtime.errors import CorruptionError

EXPECTED_SCORES = {"ours": 20.8193487, "published": 21.4303929}  # the MAE, by run name
# The workspace of the unfinished runs, the fit run and the study.
SECOND_WORKSPACE_OPTIONS = ["--work", "more-work"]
STORED_SETTINGS = ["width=16", "blocks=1", "heads=2", "feed_forward=16", "batch_size=2"]
RECIPE_OPTIONS = ["--preset=small", *(f"--set={setting}" for setting in STORED_SETTINGS)]


@pytest.fixture
def stored_project(tmp_path):
    return Project(shutil.copytree(REPOSITORY / "tests/stored/format-1", tmp_path / "stored"))


def assert_predictions_equal(project, actual_path, run_name):
    expected = project.read_table(f"expected-{run_name}.csv")
    np.testing.assert_allclose(project.read_table(actual_path), expected)


def assert_fold_is_rejected(project, fold_index):
    error = project.run_expecting_error("score", "ours")
    assert isinstance(error, CorruptionError)
    assert error.path.as_posix() == f"work/runs/ours/fold-{fold_index}"
    assert error.__cause__ is None  # Only a read failure has a cause.


@pytest.mark.parametrize("has_cached_predictions", [True, False])
def test_runs_reproduce_their_scores_and_submissions(has_cached_predictions, stored_project):
    if not has_cached_predictions:
        for path in stored_project.directory.glob("work/runs/*/*/test-*.npz"):
            path.unlink()
    scores = {run["name"]: run["mae"] for run in stored_project.run_json("runs")}
    assert scores == pytest.approx(EXPECTED_SCORES)
    for run_name in scores:
        stored_project.run("ensemble", run_name, "--no-match")
        assert_predictions_equal(stored_project, "submission.csv", run_name)


def test_runs_are_saved_as_a_predictor_that_needs_no_training_data(stored_project, project):
    stored_project.run("ensemble", "ours", "published", "--save", project / "legacy.vent")
    project.run("predict", "legacy.vent", stored_project / "data/test.csv", "--out=actual.csv")
    expected = stored_project.read_table("submission.csv")
    np.testing.assert_allclose(project.read_table("actual.csv"), expected)


def test_a_run_predicts_without_its_training_data(stored_project):
    (stored_project / "data/train.csv").unlink()
    stored_project.run("predict", "ours", "data/test.csv", "--no-match", "--out=actual.csv")
    assert_predictions_equal(stored_project, "actual.csv", "ours")


def test_swapped_folds_are_rejected(stored_project):
    run_directory = stored_project / "work/runs/ours"
    for source, destination in (("fold-0", "temp"), ("fold-1", "fold-0"), ("temp", "fold-1")):
        (run_directory / source).rename(run_directory / destination)
    assert_fold_is_rejected(stored_project, 0)


def test_a_fold_with_other_learning_rates_is_rejected(stored_project):
    stored_project.update_table("work/runs/ours/fold-1/history.csv", pl.col("learning_rate") * 3)
    assert_fold_is_rejected(stored_project, 1)


def test_a_new_run_starts_from_the_stored_weights(stored_project):
    result = stored_project.run_json("cv", "--from=ours", "--epochs=1", "--set=learning_rate=1e-8")
    assert result["mae"] == pytest.approx(EXPECTED_SCORES["ours"], rel=1e-3)


def test_a_missing_fold_is_retrained(stored_project):
    shutil.rmtree(stored_project / "work/runs/ours/fold-1")
    assert stored_project.run_json("cv", "--name=ours")["finished"]


def test_an_unfinished_run_resumes_to_its_original_score(stored_project):
    options = [*RECIPE_OPTIONS, "--folds=2", "--epochs=12", "--set=dropout=0.1"]
    result = stored_project.run("cv", "--name=small-adcadc", *options, *SECOND_WORKSPACE_OPTIONS)
    assert "Resuming fold 0 after epoch 1/12" in result.stderr
    score = stored_project.run_json("score", "small-adcadc", *SECOND_WORKSPACE_OPTIONS)
    assert [fold["mae"] for fold in score["by_fold"]] == pytest.approx([10.0921, 6.1965], abs=2e-3)


def test_a_fit_run_reproduces_its_predictions(stored_project):
    options = ["--no-match", "--out=actual.csv", *SECOND_WORKSPACE_OPTIONS]
    stored_project.run("predict", "whole", "data/test.csv", *options)
    assert_predictions_equal(stored_project, "actual.csv", "whole")


def test_a_study_retains_its_trials_and_resumes(stored_project):
    command = ["tune", "--name=small-635cb2", "--epochs=3", *RECIPE_OPTIONS]
    command += SECOND_WORKSPACE_OPTIONS
    result = stored_project.run_json(*command, "--trials=2")
    assert (result["study"], result["mae"]) == ("small-635cb2", pytest.approx(11.944866))
    assert "Trial 3: MAE 22.9" in stored_project.run(*command, "--trials=3").stderr


def test_a_couplet_model_reproduces_its_answer(stored_project):
    result = stored_project.run_json("couplet", "write", "天山", "--tones=modern")
    assert result["answers"][0] == {"line": "春水", "score": pytest.approx(-2.783138, abs=1e-4)}


@pytest.mark.parametrize("options", [["--first", "春水"], ["--heads", "天地"]])
def test_a_couplet_model_cannot_generate_first_lines(options, stored_project):
    assert "first_lines=0" in stored_project.run_for_stderr("couplet", "write", *options)


def test_an_unfinished_couplet_model_resumes_to_its_original_answer(stored_project):
    training = stored_project.run(
        "couplet", "train", "couplets.tsv", "--name=small-44d59d", *SECOND_WORKSPACE_OPTIONS
    )
    assert "Resuming small-44d59d" in training.stderr
    result = stored_project.run_json(
        "couplet", "write", "天山", "--tones=modern", *SECOND_WORKSPACE_OPTIONS
    )
    assert result["answers"][0] == {"line": "水雨", "score": pytest.approx(-1.551618, abs=2e-3)}


def test_a_couplet_model_resumes_on_a_corpus_with_its_line_labels_retained(stored_project):
    corpus_text = "上联：天山\t下联：地水\n上联：春风\t下联：秋雨"
    (stored_project / "labeled.tsv").write_text(corpus_text, "utf-8")
    labeled_corpus = Corpus(["上联：天山", "上联：春风"], ["下联：地水", "下联：秋雨"])
    record_path = stored_project / "work/couplets/toy/model.json"
    record = json.loads(record_path.read_bytes())
    record_path.write_text(json.dumps(record | {"corpus": labeled_corpus.fingerprint}))
    assert stored_project.run_json("couplet", "train", "labeled.tsv", "--name=toy")["finished"]
