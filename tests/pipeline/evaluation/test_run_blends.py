"""Blends of stored runs with explicit or fitted weights."""

import shutil

import numpy as np
import pytest
from support import RIDGE_OPTIONS
from tasks import OUTPUTS, make_cycles, write_press_project

from vent import api
from vent.runtime.errors import ArgumentError


@pytest.fixture
def ridge_project(project, monkeypatch):
    """The press task with two different runs, `a` and `b`, as the working directory."""
    write_press_project(project)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("cv", "--name=b", *RIDGE_OPTIONS, "--set=penalty=1")
    monkeypatch.chdir(project.directory)
    return project


def predict_test_table(*run_names, **options):
    return api.ensemble(runs=run_names, **options).submission.select(OUTPUTS).to_numpy()


def test_weights_give_the_weighted_mean_and_are_saved(ridge_project):
    result = ridge_project.run_json("ensemble", "a", "b", "--weights=3,1", "--save=blend.vent")
    expected = 0.75 * predict_test_table("a") + 0.25 * predict_test_table("b")
    submission = ridge_project.read_table("submission.csv").select(OUTPUTS)
    np.testing.assert_allclose(submission, expected, atol=1e-9)
    oof_a = api.cv(name="a").oof.sort("key")
    oof_b = api.cv(name="b").oof.sort("key")
    target_rmses = []
    for target in ("force", "torque"):
        blended = 0.75 * oof_a[f"final_{target}"] + 0.25 * oof_b[f"final_{target}"]
        target_rmses.append(((blended - oof_a[target]) ** 2).mean() ** 0.5)
    assert result["rmse"] == pytest.approx(np.mean(target_rmses))

    shutil.rmtree("work")
    saved_predictions = api.load("blend.vent").predict("data/test.csv").select(OUTPUTS)
    np.testing.assert_allclose(saved_predictions, expected, rtol=1e-4, atol=1e-8)


def test_a_run_without_a_score_can_be_weighted(ridge_project):
    ridge_project.run("fit", "--name=refit", "--like=a", "--seeds=1")
    expected = 0.4 * predict_test_table("refit") + 0.6 * predict_test_table("b")
    actual = predict_test_table("refit", "b", weights=[0.4, 0.6])
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_hill_climbing_prints_the_weights_that_cancel_opposite_biases(ridge_project):
    labels = make_cycles().select(OUTPUTS).to_numpy()
    for run_name, bias in (("high", 100.0), ("low", -300.0)):
        api.import_run(run_name, oof=labels + bias, test_predictions=np.full((72, 3), bias + 400))
    output = ridge_project.run("ensemble", "high", "low", "--method=hill").output
    assert "--weights 0.75,0.25" in output
    assert set(ridge_project.read_table("submission.csv")["force"]) == {0, 400}


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,-1", "0,0", "1,nan", "a,b"])
def test_invalid_weights_are_rejected(weights, ridge_project):
    error = ridge_project.run_expecting_error("ensemble", "a", "b", "--weights", weights)
    assert isinstance(error, ArgumentError)
    assert error.argument == "weights"
    assert not (ridge_project / "submission.csv").exists()
