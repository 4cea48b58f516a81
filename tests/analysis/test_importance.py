"""vent importance, on features whose relevance is known."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RIDGE_OPTIONS, make_noise
from tasks import RIG_TASK, make_recording, write_project

from vent import api
from vent.analysis.importance_sampling import build_row_permutation
from vent.runtime.errors import RunError, RunMismatchError


def test_leaked_label_ranks_first_and_noise_has_no_importance(simulated_project):
    rng = np.random.default_rng(0)
    row_count = len(simulated_project.read_table("data/train.csv"))
    simulated_project.update_table(
        "data/train.csv",
        leak=pl.col("pressure") + rng.normal(0, 0.2, row_count),
        noise=rng.normal(size=row_count),
    )
    (simulated_project / "data/test.csv").unlink()
    (simulated_project / "custom.py").write_text(
        "import polars as pl\nfeatures = [pl.col('leak'), pl.col('noise')]"
    )
    simulated_project.run(
        "cv", "--name=a", *RIDGE_OPTIONS, "--set=features=inputs,custom.py:features"
    )

    result = simulated_project.run_json("importance", "a", "--no-match")
    degradations = {item["feature"]: item["final"] for item in result["features"]}
    assert next(iter(degradations)) == "leak"
    assert degradations["leak"]["mean"] > 4
    assert abs(degradations["noise"]["mean"]) < 0.2
    assert degradations["u_out"] == {"mean": 0, "spread": 0}  # It is 0 at every uncropped step.
    assert (result["breaths"], result["held_out"]) == (40, 40)
    assert result["mae"] == pytest.approx(simulated_project.run_json("score", "a")["mae"], rel=0.01)


def test_the_categories_and_the_empty_flag_of_an_input_are_permuted_together(project):
    sequence_indices = np.arange(40).repeat(3)
    table = pl.DataFrame({"cycle": sequence_indices, "is_steel": sequence_indices % 2}).select(
        "cycle",
        alloy=pl.col("is_steel").replace_strict({0: "brass", 1: "steel"}),
        heat=pl.when(pl.int_range(pl.len()) % 7 > 0).then(pl.int_range(pl.len()) % 5),
        force=pl.col("is_steel") * 10.0,
    )
    task = {"sequence": "cycle", "inputs": ["alloy", "heat"], "targets": ["force"]}
    write_project(project, task, table, table)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    alloy, heat = project.run_json("importance", "a")["features"]
    assert (alloy["feature"], heat["feature"]) == ("alloy", "heat")
    # About half of the sequences get the other alloy, and so an error of 10.
    assert alloy["final"]["mean"] == pytest.approx(5, abs=1.5)


def test_sampling_unit_of_a_single_recording_is_a_window(project):
    table = make_recording(2000).with_columns(noise=np.random.default_rng(5).normal(size=2000))
    write_project(project, RIG_TASK | {"inputs": ["volts", "noise"]}, table, table.head(50))
    project.run("cv", "--name=a", *RIDGE_OPTIONS, "--set=window=32", "--set=context=8")

    result = project.run_json("importance", "a")
    degradations = {item["feature"]: item["final"]["mean"] for item in result["features"]}
    assert result["unit"] == "window"
    assert degradations["volts"] > 0.3 > 3 * abs(degradations["noise"])
    fold_scores = [fold["rmse"] for fold in project.run_json("score", "a")["by_fold"]]
    assert result["rmse"] == pytest.approx(np.mean(fold_scores), rel=1e-4)
    assert project.run_json("importance", "a", "--sample=10")["sequences"] == 10


def test_decrease_of_a_maximized_metric_is_a_positive_importance(maximized_project):
    result = api.importance(
        "good", data=maximized_project / "data", work=maximized_project / "work"
    )
    assert result.features[0].feature == "drive"
    assert result.features[0].final.mean > 500
    assert "NEG of good decreases" in result.caption
    assert result.plot().layout.xaxis.title.text == "decrease of the NEG"


def test_arguments_and_fields_have_aliases_for_the_task(ridge_project):
    directories = {"data": ridge_project / "data", "work": ridge_project / "work"}
    result = api.importance("poor", breaths=6, **directories)
    assert (result.breaths, result.final_mae) == (6, result.final_score)
    assert result == api.importance("poor", sequences=6, **directories)
    with pytest.raises(TypeError, match="cycles"):
        api.importance("poor", cycles=6, **directories)


def test_output_states_the_sample_and_both_stages_of_a_two_stage_network(trained_project):
    output = " ".join(trained_project.run("importance", "good", "--sample", 30).stdout.split())
    assert "a sample of 30 of the 60 held-out breaths (simulated data)" in output
    assert "feature final raw" in output


def test_only_the_default_sample_is_limited_by_its_cell_count(ridge_project, monkeypatch):
    monkeypatch.setattr("vent.analysis.importance.MAX_DEFAULT_CELL_COUNT", 1)
    directories = {"data": ridge_project / "data", "work": ridge_project / "work"}
    default = api.importance("poor", **directories)
    assert default.sequences == 2 * default.folds < default.held_out
    assert api.importance("poor", sequences=30, **directories).sequences == 30


def test_rejects_an_imported_run_and_a_run_without_a_score(ridge_project):
    ridge_project.import_run("imported", make_noise(1))
    for run_name in ("imported", "whole"):
        error = ridge_project.run_expecting_error("importance", run_name)
        assert (type(error), error.run_name) == (RunError, run_name)


def test_rejects_different_training_data(ridge_project):
    ridge_project.write_table("data/train.csv", ridge_project.read_table("data/train.csv")[:4000])
    error = ridge_project.run_expecting_error("importance", "good")
    assert (type(error), error.run_name, error.fields) == (RunMismatchError, "good", ["data"])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(0, 99))
def test_permutation_maps_each_row_to_the_same_step_of_another_sequence(lengths, seed):
    sequence_indices = np.repeat(range(len(lengths)), lengths)
    step_indices = np.concatenate([np.arange(length) for length in lengths])
    source_rows = build_row_permutation(np.cumsum([0, *lengths]), np.random.default_rng(seed))
    assert sorted(source_rows) == list(range(sum(lengths)))
    assert (step_indices[source_rows] == step_indices).all()
    is_unique_step = np.bincount(step_indices)[step_indices] == 1
    assert ((sequence_indices[source_rows] != sequence_indices) | is_unique_step).all()
