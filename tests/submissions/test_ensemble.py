import numpy as np
import polars as pl
import pytest
from support import RIDGE_OPTIONS, SENSOR_LEVELS, make_breaths, make_noise, snap_to_levels

from vent.runtime.errors import ArgumentError, DataError, RunError


@pytest.mark.parametrize("method", ["median", "mean"])
def test_models_are_blended_within_each_run_and_then_across_runs(method, ridge_project):
    run_names = ["good", "poor", "whole"]
    aggregate = getattr(np, method)
    result = ridge_project.run_json("ensemble", *run_names, "--no-match", "--method", method)
    run_predictions = []
    for name in run_names:
        frames = ridge_project.read_predictions(name, "test-*.npz")
        model_predictions = np.array([frame["prediction"] for frame in frames], float)
        run_predictions.append(aggregate(model_predictions, axis=0))
    expected = snap_to_levels(aggregate(run_predictions, axis=0))
    submission = ridge_project.read_table("submission.csv")
    test = ridge_project.read_table("data/test.csv")
    assert (result["models"], result["unscored"], result["mae"]) == (7, ["whole"], None)
    assert submission.schema == {"id": pl.Int64, "pressure": pl.Float64}
    assert submission["id"].equals(test["id"])
    np.testing.assert_allclose(submission["pressure"].filter(test["u_out"] == 0), expected)
    np.testing.assert_allclose(submission["pressure"], snap_to_levels(submission["pressure"]))


@pytest.mark.parametrize("option", ["--method=median", "--method=mean", "--no-match"])
def test_reported_score_equals_the_submission_score_if_test_equals_train(option, simulated_project):
    train = simulated_project.read_table("data/train.csv")
    simulated_project.write_table("data/test.csv", train)
    simulated_project.write_table("data/answers.csv", train)
    residuals = {"a": make_noise(1), "b": make_noise(2, 3) + 1, "c": make_noise(1, 7) - 2}
    for name, residual in residuals.items():
        simulated_project.import_run(name, residual)
    result = simulated_project.run_json("ensemble", "a", "b", "c", option)
    assert result["mae"] == pytest.approx(simulated_project.score_submission(), rel=1e-9)


def test_score_of_one_run_is_equal_in_every_command(ridge_project):
    for options in ([], ["--no-match"]):
        expected = pytest.approx(ridge_project.run_json("ensemble", "good", *options)["mae"])
        assert ridge_project.run_json("score", "good", *options)["final_mae"] == expected
        scores = {run["name"]: run["final_mae"] for run in ridge_project.run_json("runs", *options)}
        assert scores["good"] == expected
    raw_mae = ridge_project.run_json("score", "good", "--no-match")["final_mae"]
    assert ridge_project.run_json("cv", "--name=good")["final_mae"] < raw_mae


def test_matches_lower_the_test_error_and_are_cached(ridge_project, monkeypatch):
    ridge_project.run("ensemble", "--no-match")
    raw_mae = ridge_project.score_submission()
    result = ridge_project.run_json("ensemble")
    matched_mae = ridge_project.score_submission()
    assert result["matching"]["used"]
    assert result["matching"]["mae"] < result["mae_without_matches"] / 2
    assert matched_mae < raw_mae / 2
    monkeypatch.setattr("vent.ventilator.matches.find_matches", None)
    ridge_project.run("ensemble")
    assert ridge_project.score_submission() == matched_mae


def test_matches_are_used_if_no_run_has_a_score(ridge_project):
    ridge_project.run("clean", "good", "poor", "--yes")
    result = ridge_project.run_json("ensemble")
    assert (result["runs"], result["mae"], result["matching"]["used"]) == (["whole"], None, True)
    error = ridge_project.run_expecting_error("score", "whole")
    assert (type(error), error.run_name) == (RunError, "whole")


def test_matches_that_contradict_the_training_labels_are_not_used(simulated_project):
    offset = 3 * (SENSOR_LEVELS[1] - SENSOR_LEVELS[0])
    simulated_project.update_table("data/train.csv", pl.col("pressure") + offset)
    simulated_project.import_run("a", make_noise(1))
    usage = simulated_project.run_json("ensemble")["matching"]
    assert not usage["used"]
    assert " 0%" in usage["why"]
    assert usage["why"] in simulated_project.run("ensemble").stdout
    simulated_project.run("ensemble", "--no-match", "--out=raw.csv")
    expected = simulated_project.read_table("raw.csv")
    assert simulated_project.read_table("submission.csv").equals(expected)


def test_labels_off_the_sensor_grid_disable_quantization_and_matching(project):
    train = make_breaths(8).with_columns(pl.col("pressure") + 0.02)
    project.write_table("data/train.csv", train)
    project.write_table("data/test.csv", train)
    assert "no snapping and no matching" in project.run("cv", *RIDGE_OPTIONS).stderr
    result = project.run_json("ensemble")
    assert not result["snapped"]
    assert not result["matching"]["used"]
    pressure = project.read_table("submission.csv")["pressure"]
    assert np.abs(pressure - snap_to_levels(pressure)).max() > 0.01


@pytest.mark.parametrize("weights", ["1", "1,-1", "0,0", "1,nan", "1,x"])
def test_invalid_weights_are_rejected(weights, ridge_project):
    error = ridge_project.run_expecting_error("ensemble", "good", "poor", "--weights", weights)
    assert (type(error), error.argument) == (ArgumentError, "weights")


@pytest.mark.parametrize("options", [[], ["--method=mean"], ["--method=hill"], ["--no-match"]])
def test_save_never_changes_the_submission(options, ridge_project):
    submission_path = ridge_project / "submission.csv"
    predictor_path = ridge_project / "best.vent"
    ridge_project.import_run("imported", make_noise(0.1))
    assert "imported" in ridge_project.run_json("ensemble", *options)["runs"]
    original_content = submission_path.read_bytes()
    error = ridge_project.run_expecting_error("ensemble", *options, "--save=best.vent")
    assert (type(error), error.run_name) == (RunError, "imported")
    assert submission_path.read_bytes() == original_content
    assert not predictor_path.exists()

    ridge_project.run("clean", "imported", "--yes")
    ridge_project.run("ensemble", *options, "--save=best.vent")
    assert predictor_path.exists()
    saved_content = submission_path.read_bytes()
    ridge_project.run("ensemble", *options)
    assert submission_path.read_bytes() == saved_content != original_content


@pytest.mark.parametrize("options", [[], ["--no-match"]])
def test_a_blend_is_scored_and_saved_without_a_test_table(options, ridge_project):
    arguments = ["ensemble", "good", "poor", *options]
    expected_mae = ridge_project.run_json(*arguments, "--out=expected.csv")["mae"]
    (ridge_project / "data/test.csv").rename(ridge_project / "later.csv")
    result = ridge_project.run_json(*arguments, "--save=blend.vent")
    assert (result["mae"], result["out"], result["rows"]) == (expected_mae, None, 0)
    assert "no submission" in ridge_project.run(*arguments).stdout
    assert not (ridge_project / "submission.csv").exists()

    ridge_project.run("predict", "blend.vent", "later.csv", "--out=actual.csv", *options)
    assert ridge_project.read_table("actual.csv").equals(ridge_project.read_table("expected.csv"))
    error = ridge_project.run_expecting_error(*arguments, "--out=other.csv")
    assert (type(error), error.source) == (DataError, "data/test.csv")
