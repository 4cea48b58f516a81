import numpy as np
import polars as pl
import pytest
from support import make_noise

from vent.runtime.errors import ArgumentError, RunError


def test_runs_are_selected_by_their_final_score(simulated_project):
    train = simulated_project.read_table("data/train.csv")
    simulated_project.write_table("data/answers.csv", train)
    simulated_project.write_table("data/test.csv", train.drop("pressure"))
    simulated_project.run("match", "data/train.csv", "--out=matched.csv")
    is_matched = pl.col("id").is_in(simulated_project.read_table("matched.csv")["id"].to_list())
    simulated_project.import_run("uniform", pl.when(is_matched).then(0.01).otherwise(1))
    # The second run has large raw errors, but only on steps that the matches replace.
    is_outlier = (pl.col("id") % 80).is_between(8, 20) & is_matched
    is_outlier &= is_matched.shift(1) & is_matched.shift(-1)
    residual = pl.when(is_outlier).then(9).when(~is_matched).then(-1).otherwise(0)
    simulated_project.import_run("opposite", residual)
    assert sorted(simulated_project.run_json("ensemble")["runs"]) == ["opposite", "uniform"]
    assert simulated_project.run_json("ensemble", "--no-match")["runs"] == ["uniform"]


def test_automatic_selection_reports_each_excluded_run(ridge_project):
    result = ridge_project.run_json("ensemble", "--no-match")
    assert (result["runs"], result["models"], result["method"]) == (["good"], 3, "median")
    assert result["left_out"].keys() == {"poor", "whole"}
    assert result["left_out"]["poor"] != result["left_out"]["whole"]
    output = ridge_project.run("ensemble", "--no-match").stdout
    assert "3 models of good" in output
    for name, reason in result["left_out"].items():
        assert f"{name}: {reason}" in output


def test_hill_climbing_requires_out_of_fold_predictions(ridge_project):
    assert ridge_project.run_json("ensemble", "--no-match", "--method=hill")["runs"][0] == "good"
    error = ridge_project.run_expecting_error("ensemble", "good", "whole", "--method=hill")
    assert (type(error), error.argument) == (ArgumentError, "method")


def test_hill_climbing_finds_the_weights_that_cancel_the_errors(simulated_project):
    for name, amplitude in {"a": 1, "b": -3, "c": 40}.items():
        simulated_project.import_run(name, make_noise(amplitude))
    result = simulated_project.run_json("ensemble", "--method=hill", "--no-match")
    assert dict(zip(result["runs"], result["weights"], strict=True)) == {"a": 0.75, "b": 0.25}
    assert result["mae"] == pytest.approx(0, abs=1e-6)
    assert simulated_project.score_submission() == pytest.approx(0, abs=1e-6)


def test_sequence_is_scored_with_weights_that_were_fitted_without_it(simulated_project):
    """Run `b` is better only because of one breath, so that breath is scored with run `a`."""
    first_id = simulated_project.read_table("data/train.csv")["breath_id"].min()
    is_first_breath = pl.col("breath_id") == first_id
    simulated_project.import_run("a", pl.when(is_first_breath).then(-100).otherwise(0))
    simulated_project.import_run("b", pl.when(is_first_breath).then(0).otherwise(-0.5))
    result = simulated_project.run_json("ensemble", "--method=hill", "--no-match")
    assert result["runs"] == ["b"]
    assert result["mae"] > simulated_project.run_json("score", "b", "--no-match")["final_mae"]


def test_runs_remain_eligible_if_the_test_table_changes(ridge_project):
    ridge_project.run("ensemble", "--no-match", "--out=all.csv")
    test = ridge_project.read_table("data/test.csv")
    ridge_project.write_table("data/test.csv", test.tail(160).reverse())
    ridge_project.run("ensemble", "--no-match")
    expected = ridge_project.read_table("all.csv").tail(160)
    np.testing.assert_allclose(ridge_project.read_table("submission.csv"), expected)


def test_runs_are_ineligible_if_the_training_table_changes(ridge_project):
    train = ridge_project.read_table("data/train.csv")
    ridge_project.write_table("data/train.csv", train.head(4000))
    for run_names, expected_name in (([], None), (["good"], "good")):
        error = ridge_project.run_expecting_error("ensemble", *run_names)
        assert (type(error), error.run_name) == (RunError, expected_name)
        assert "good" in str(error)
        assert "train.csv" in str(error)
