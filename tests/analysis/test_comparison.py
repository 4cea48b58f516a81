"""vent compare, against scipy's intervals and independently computed scores."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from scipy import stats
from support import RIDGE_OPTIONS, make_breaths, make_noise
from tasks import OUTPUTS, PRESS_TASK, RIG_TASK, make_recording, write_press_project, write_project

from vent import api
from vent.runtime.errors import ArgumentError, RunError, RunMismatchError


def test_run_has_zero_difference_from_itself(ridge_project):
    result = ridge_project.run_json("compare", "good", "good")
    (other,) = result["others"]
    differences = [other["before"], other["after"], other["blend"]["difference"]]
    differences += [row["final"] for row in other["by_lung"] if row["breaths"] > 1]
    assert {(item["mean"], item["low"], item["high"]) for item in differences} == {(0, 0, 0)}
    assert "the same score on every breath" in other["verdict"]
    score = ridge_project.run_json("score", "good")
    assert (result["mae"], result["final_mae"]) == pytest.approx((score["mae"], score["final_mae"]))


def test_imported_runs_get_the_t_interval_over_sequences_and_no_ranking(project):
    # Pressures off the sensor grid disable quantization.
    table = make_breaths(count=48).with_columns(pl.col("pressure") * 1.01 + 0.013)
    for role in ("train", "test", "answers"):
        project.write_table(f"data/{role}.csv", table)
    added_error = (pl.col("R") == 50) * (1 + pl.col("breath_id") / 200)
    project.import_run("base", pl.lit(0.5))
    project.import_run("worse", 0.5 + added_error)
    project.import_run("opposite", pl.lit(-0.5) + make_noise(0.01))

    worse, opposite = project.run_json("compare", "base", "worse", "opposite")["others"]
    breaths = table.filter(u_out=0).group_by("breath_id").agg(difference=added_error.mean())
    differences = breaths["difference"]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    assert worse["after"] == pytest.approx(
        {"mean": differences.mean(), "low": low, "high": high, "includes_training_variance": False}
    )
    assert {row["R"] for row in worse["by_lung"] if row["final"]["mean"]} == {50}
    assert opposite["blend"]["final_mae"] < 0.01
    for other in (worse, opposite):
        assert "cannot be ranked against base" in other["verdict"]
        assert "is imported" in other["verdict"]
        assert not {"improves", "worsens"} & set(other["verdict"].split())
    output = project.run("compare", "base", "worse").stdout
    assert f"{high:+.4f})*" in output
    assert "* This interval leaves out the variation between trainings" in output


def test_trained_runs_get_the_paired_t_interval_over_folds(project):
    rng = np.random.default_rng(5)
    # The gain differs between the four folds, so the variance between folds dominates.
    gains = np.repeat([1.0, 1.2, 0.87, 1.07], 500)
    table = make_recording(2000).with_columns(
        speed=pl.col("speed") * gains + 4 * pl.col("volts") * gains, noise=rng.normal(size=2000)
    )
    task = RIG_TASK | {"metric": "mae", "inputs": ["volts", "noise"]}
    write_project(project, task, table, table.head(50))
    fold_scores = {}
    for name, penalty in {"optimal": 0.001, "similar": 0.02, "underfit": 10}.items():
        project.run("cv", f"--name={name}", *RIDGE_OPTIONS, "--folds=4", f"--set=penalty={penalty}")
        fold_scores[name] = [fold["mae"] for fold in project.run_json("score", name)["by_fold"]]

    def assert_has_paired_interval(other, fold_slice):
        t_test = stats.ttest_rel(
            fold_scores[other["run"]][fold_slice], fold_scores["optimal"][fold_slice]
        )
        interval = other["after"]["low"], other["after"]["high"]
        assert interval == pytest.approx(t_test.confidence_interval(), rel=1e-4)

    similar, underfit = project.run_json("compare", *fold_scores)["others"]
    assert_has_paired_interval(similar, slice(None))
    assert_has_paired_interval(underfit, slice(None))
    assert "between similar and optimal is within the noise" in similar["verdict"]
    assert "underfit is worse than optimal" in underfit["verdict"]
    assert "Blending the two evenly worsens the score" in underfit["verdict"]
    output = project.run("compare", "underfit", "optimal").stdout
    assert "optimal is better than underfit" in output
    assert "*" not in output

    shutil.rmtree(project / "work/runs/underfit/fold-0")  # The remaining indices start at 1.
    (underfit,) = project.run_json("compare", "optimal", "underfit")["others"]
    assert_has_paired_interval(underfit, slice(1, None))


def test_ranking_follows_the_direction_of_a_maximized_metric(maximized_project):
    (other,) = maximized_project.run_json("compare", "poor", "good")["others"]
    assert other["after"]["low"] > 0
    assert other["blend"]["against"] == "good"
    assert "good is better than poor" in other["verdict"]
    assert "Blending the two evenly worsens the score" in other["verdict"]


def test_category_within_one_fold_has_no_training_variance(project):
    write_press_project(project, by={"person": ["operator"], "metal": ["alloy"]})
    project.run("cv", "--name=good", *RIDGE_OPTIONS)
    project.run("cv", "--name=poor", *RIDGE_OPTIONS, "--set=penalty=10")
    (other,) = project.run_json("compare", "good", "poor")["others"]
    differences = [other["before"], other["after"], other["blend"]["difference"]]
    differences += [row["final"] for row in other["by_metal"] + other["by_target"]]
    assert all(difference["includes_training_variance"] for difference in differences)
    assert not any(row["final"]["includes_training_variance"] for row in other["by_person"])


def test_multi_target_interval_approximates_a_jackknife_over_groups(project):
    table = write_press_project(project).read_table("data/train.csv")
    errors = {"base": 3 * pl.col("drive"), "other": 2 * pl.col("drive") + pl.col("noise")}
    for name, error in errors.items():
        project.write_table(f"{name}.csv", table.select("key", pl.col(OUTPUTS) + error))
        project.run("import", name, "--oof", f"{name}.csv")
    steps = table.filter(pl.col("tick") < 10)
    all_targets = PRESS_TASK["targets"]

    def compute_rmse(frame, error, targets=all_targets):
        labeled_frames = (frame.filter(pl.col(target) != -999) for target in targets)
        return np.mean([item.select((error**2).mean().sqrt()).item() for item in labeled_frames])

    def compute_difference(frame, targets=all_targets):
        other_score = compute_rmse(frame, errors["other"], targets)
        return other_score - compute_rmse(frame, errors["base"], targets)

    result = project.run_json("compare", "base", "other")
    (other,) = result["others"]
    assert (result["sequences"], result["unit"], result["units"]) == (24, "group", 6)
    assert result["final_rmse"] == pytest.approx(compute_rmse(steps, errors["base"]))
    assert other["after"]["mean"] == pytest.approx(compute_difference(steps))
    jackknife_replicates = [
        compute_difference(steps.filter(pl.col("operator") != name))
        for name in set(steps["operator"])
    ]
    margin = stats.t.ppf(0.975, 5) * np.sqrt(5 * np.var(jackknife_replicates))
    assert other["after"]["high"] - compute_difference(steps) == pytest.approx(margin, rel=0.1)
    assert {row["alloy"]: row["final"]["mean"] for row in other["by_metal"]} == pytest.approx(
        {alloy: compute_difference(steps.filter(alloy=alloy)) for alloy in set(steps["alloy"])}
    )
    assert {row["target"]: row["final"]["mean"] for row in other["by_target"]} == pytest.approx(
        {target: compute_difference(steps, [target]) for target in all_targets}
    )
    blend_error = (errors["base"] + errors["other"]) / 2
    assert other["blend"]["final_rmse"] == pytest.approx(compute_rmse(steps, blend_error))
    assert "brass" in project.run("compare", "base", "other").stdout


def test_sampling_unit_of_a_single_recording_is_a_block(project):
    table = make_recording(2000)
    write_project(project, RIG_TASK, table, table.head(50))
    project.run("cv", "--name=ridge", *RIDGE_OPTIONS)
    project.write_table("zeros.csv", table.select("time", speed=0.0))
    project.run("import", "zeros", "--oof", "zeros.csv")
    score = project.run_json("score", "ridge")

    result = project.run_json("compare", "zeros", "ridge")
    assert (result["unit"], result["units"]) == ("block", 20)
    assert result["rmse"] == pytest.approx(np.sqrt((table["speed"] ** 2).mean()))
    assert result["others"][0]["rmse"] == pytest.approx(score["rmse"])
    assert result["others"][0]["after"]["high"] < 0

    shutil.rmtree(project / "work/runs/ridge/fold-0")
    result = project.run_json("compare", "zeros", "ridge")
    assert result["rmse"] == pytest.approx(np.sqrt((table["speed"][1000:] ** 2).mean()))
    assert result["others"][0]["rmse"] == pytest.approx(score["by_fold"][1]["rmse"])


@pytest.mark.parametrize("run_names", [["good", "poor"], ["poor", "good"]])
def test_run_with_extra_labels_is_not_ranked(ridge_project, run_names):
    path = ridge_project / "work/runs/good/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_labels": True}))
    result = ridge_project.run_json("compare", *run_names)
    (other,) = result["others"]
    assert (result["extra_labels"], other["blend"]) == (["good"], None)
    assert not {"better", "worse", "improves", "worsens"} & set(other["verdict"].split())


def test_breakdown_row_has_an_attribute_for_each_column(ridge_project):
    result = api.compare("good", "poor", data=ridge_project / "data", work=ridge_project / "work")
    row = result.others[0].by_lung[0]
    lungs = ridge_project.read_table("data/train.csv").select("R", "C").sort("R", "C")
    assert lungs.row(0) == (row.R, row.C)


@pytest.mark.parametrize("options", [[], ["--no-match"]])
def test_blend_score_equals_that_of_vent_ensemble(trained_project, options):
    (other,) = trained_project.run_json("compare", "poor", "good", *options)["others"]
    expected_score = trained_project.run_json("ensemble", "poor", "good", *options)["mae"]
    assert other["blend"]["final_mae"] == pytest.approx(expected_score)
    assert other["blend"]["against"] == "good"


def test_unfinished_run_is_compared_on_its_finished_folds(ridge_project):
    fold_score = ridge_project.run_json("score", "poor")["by_fold"][0]
    shutil.rmtree(ridge_project / "work/runs/poor/fold-1")
    result = ridge_project.run_json("compare", "poor", "good")
    assert (result["breaths"], result["unfinished"]) == (30, ["poor"])
    assert result["final_mae"] == pytest.approx(fold_score["final_mae"])
    assert "cannot be ranked" in result["others"][0]["verdict"]
    assert "one fold of poor" in result["others"][0]["verdict"]


def test_rejects_a_run_without_a_score(ridge_project):
    error = ridge_project.run_expecting_error("compare", "good", "whole")
    assert (type(error), error.run_name) == (RunError, "whole")


def test_rejects_a_single_run(ridge_project):
    ridge_project.run("compare", "good", status=2)
    with pytest.raises(ArgumentError) as error_info:
        api.compare("good", work=ridge_project / "work")
    assert error_info.value.argument == "runs"


def test_only_the_blend_requires_the_training_data(ridge_project):
    expected = ridge_project.run_json("compare", "good", "poor")["others"][0]["after"]
    ridge_project.write_table("data/train.csv", ridge_project.read_table("data/train.csv")[:4000])
    (other,) = ridge_project.run_json("compare", "good", "poor")["others"]
    assert other["after"] == pytest.approx(expected)
    assert other["blend"] is None


def test_rejects_runs_with_different_training_data(ridge_project):
    ridge_project.write_table("data/train.csv", ridge_project.read_table("data/train.csv")[:4000])
    ridge_project.import_run("other", make_noise(1))
    error = ridge_project.run_expecting_error("compare", "good", "other")
    assert (type(error), error.run_name, error.fields) == (RunMismatchError, "other", ["data"])
