"""An out-of-fold score is reported only for a submission that it applies to."""

import re

import numpy as np
import polars as pl
import pytest
from support import RIDGE_OPTIONS, SENSOR_LEVELS, Project, make_noise, snap_to_levels

from vent import api
from vent.runtime.errors import DataError, RunError

INPUTS = pl.col("u_in", "time_step")
PRESSURE = pl.col("pressure")
ROUNDED_INPUTS = {
    "6 decimals": INPUTS.round(6),
    "float32": INPUTS.cast(pl.Float32).cast(pl.Float64),
    "float32 as text": INPUTS.cast(pl.Float32),
    "float16": INPUTS.cast(pl.Float16).cast(pl.Float64),
}
CORRUPTED_PREDICTIONS = {
    "row lag": PRESSURE.shift(1, fill_value=6),
    "row lead": PRESSURE.shift(-1, fill_value=6),
    "breath lag": PRESSURE.shift(80, fill_value=6),
    "shuffled": PRESSURE.shuffle(0),
    "standardized": (PRESSURE - PRESSURE.mean()) / PRESSURE.std(),
    "kPa": PRESSURE * 0.0980665,
    "constant": pl.lit(15.0),
}


@pytest.fixture(scope="module")
def _large_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("large"))
    project.run("simulate", "--train", 200, "--test", 200)
    project.import_run("cached", make_noise(1))  # This caches the matches of both tables.
    project.run("clean", "cached", "--yes")
    return project


@pytest.fixture
def large_project(_large_project, enter_copy):
    """A project with enough breaths for the out-of-fold and test scores to agree within 5%."""
    return enter_copy(_large_project)


@pytest.mark.parametrize("rounding", ROUNDED_INPUTS)
def test_rounded_test_inputs_get_the_score_without_matches(rounding, large_project):
    exact_run = large_project.import_run("exact", make_noise(2))
    large_project.update_table("data/test.csv", ROUNDED_INPUTS[rounding])
    large_project.import_run("rounded", make_noise(2))
    stdout = large_project.run("ensemble").stdout
    result = large_project.run_json("ensemble")
    assert "lost digits" in result["caveat"]
    assert result["caveat"] in stdout
    assert f"{result['mae'] / exact_run['final_mae']:.1f} times" in stdout
    assert f"{exact_run['final_mae']:.4f}" not in stdout
    assert result["mae"] == result["mae_without_matches"]
    assert result["mae"] == pytest.approx(large_project.score_submission(), rel=0.05)
    assert api.ensemble("data/train.csv", "data/test.csv", work="work").mae == result["mae"]


def test_partially_rounded_test_inputs_get_no_score(large_project):
    is_rounded = pl.col("breath_id") % 2 == 0
    inputs = pl.when(is_rounded).then(INPUTS.round(5)).otherwise(INPUTS)
    large_project.update_table("data/test.csv", inputs)
    large_project.import_run("imported", make_noise(2))
    result = large_project.run_json("ensemble")
    assert (result["mae"], result["matching"]["used"]) == (None, True)
    assert "lost digits" in result["caveat"]


def test_rounded_training_inputs_do_not_disable_the_test_matches(large_project):
    large_project.import_run("exact", make_noise(2))
    large_project.run("ensemble", "--out=expected.csv")
    large_project.update_table("data/train.csv", ROUNDED_INPUTS["float32"])
    large_project.import_run("rounded", make_noise(2))
    result = large_project.run_json("ensemble")
    assert result["mae"] is None
    assert "training inputs" in result["caveat"]
    assert result["caveat"] in large_project.run("ensemble").stdout
    expected = large_project.read_table("expected.csv")
    assert large_project.read_table("submission.csv").equals(expected)


@pytest.mark.parametrize(
    "labels",
    [
        pl.when(id=5).then(SENSOR_LEVELS[300] + 0.03).otherwise(PRESSURE),
        pl.when(pl.col("id") % 50 == 0).then(7.77).otherwise(PRESSURE),
        PRESSURE.round(2),
        PRESSURE.round(1),
        PRESSURE.cast(pl.Float16).cast(pl.Float64),
    ],
    ids=["1 outlier", "2% outliers", "2 decimals", "1 decimal", "float16"],
)
def test_grid_detection_tolerates_outliers_and_rounded_labels(labels, large_project):
    large_project.update_table("data/train.csv", pressure=labels)
    large_project.import_run("imported", make_noise(2))
    result = large_project.run_json("ensemble")
    assert (result["snapped"], result["matching"]["used"]) == (True, True)
    assert result["matching"]["on_train"]["share_right"] > 0.97
    assert large_project.run_json("ensemble", "--no-match")["snapped"]
    pressures = large_project.read_table("submission.csv")["pressure"]
    np.testing.assert_allclose(pressures, snap_to_levels(pressures))


def test_simulated_flag_depends_on_train_for_a_run_and_on_both_tables_for_a_submission(
    simulated_project,
):
    def reverse_rows(path):
        """Change the file's checksum, so that it is no longer recognized as simulated."""
        simulated_project.write_table(path, simulated_project.read_table(path).reverse())

    reverse_rows("data/train.csv")
    assert not simulated_project.import_run("real", make_noise(1))["simulated"]
    assert simulated_project.run_json("ensemble")["simulated"]
    reverse_rows("data/test.csv")
    assert not simulated_project.run_json("ensemble")["simulated"]


@pytest.mark.parametrize("corruption", CORRUPTED_PREDICTIONS)
def test_corrupted_test_predictions_are_detected_on_the_matches(corruption, large_project):
    train = large_project.read_table("data/train.csv")
    answers = large_project.read_table("data/answers.csv")
    predictions = answers.select("id", preds=CORRUPTED_PREDICTIONS[corruption] + make_noise(0.3))
    large_project.write_table("oof.csv", train.select("id", preds=PRESSURE + make_noise(0.3)))
    large_project.write_table("corrupted.csv", predictions)
    large_project.run("match", "data/test.csv", "--out=matches.csv")
    matched_steps = large_project.read_table("matches.csv").join(predictions, "id")
    expected_mae = (matched_steps["pressure"] - matched_steps["preds"]).abs().mean()

    error = large_project.run_expecting_error(
        "import", "corrupted", "--oof=oof.csv", "--test=corrupted.csv"
    )
    assert isinstance(error, DataError)
    assert error.source.endswith("test.csv")
    assert f"{expected_mae:.4f}" in str(error)

    arguments = ["match", "data/test.csv", "--onto=corrupted.csv", "--out=final.csv"]
    if corruption in ("row lag", "row lead"):  # These still have a lower MAE than a constant.
        assert large_project.run_json(*arguments)["matched_mae"] == pytest.approx(expected_mae)
        assert f"{expected_mae:.4f}" in large_project.run(*arguments).stdout
    else:
        error = large_project.run_expecting_error(*arguments)
        assert isinstance(error, DataError)
        assert f"{expected_mae:.4f}" in str(error)
        assert not (large_project / "final.csv").exists()


@pytest.mark.parametrize("options", [[], ["--no-match"]])
def test_score_is_reweighted_to_the_lung_distribution_of_the_test_table(options, large_project):
    """Each test table is the training breaths of some lungs, so the two scores must be equal."""
    train = large_project.read_table("data/train.csv")
    for index, test in enumerate([train.filter(R=5, C=10), train.filter(R=50), train]):
        is_subset = test.height < train.height
        for role in ("test", "answers"):
            large_project.write_table(f"data/{role}.csv", test)
        large_project.import_run(f"run{index}", make_noise(pl.col("R") / 10))
        result = large_project.run_json("ensemble", f"run{index}", *options)
        assert result["mae"] == pytest.approx(large_project.score_submission(), rel=1e-6)
        assert result["reweighted"] == is_subset
        assert ("weighted" in large_project.run("ensemble", *options).stdout) == is_subset


def test_imported_score_is_unverified_unless_the_test_matches_confirm_it(simulated_project):
    unverified_pattern = re.compile("author's|unverified")
    assert not simulated_project.import_run("checked", make_noise(1))["authors_score"]
    assert not unverified_pattern.search(simulated_project.run("ensemble", "checked").stdout)

    simulated_project.run("export", "checked", "--out=team")
    options = ["--oof=team/oof.csv", "--test=team/test.csv", "--column=final"]
    assert simulated_project.run_json("import", "embedded", *options)["authors_score"]
    assert simulated_project.run_json("ensemble", "embedded")["authors_scores"] == ["embedded"]

    simulated_project.update_table("data/test.csv", ROUNDED_INPUTS["float32"])
    assert simulated_project.import_run("unmatched", make_noise(1))["authors_score"]
    for arguments in (["ensemble", "unmatched"], ["score", "unmatched"], ["runs"]):
        assert unverified_pattern.search(simulated_project.run(*arguments).stdout)


def test_left_truncated_test_breaths_get_a_score_only_if_it_is_valid(large_project):
    large_project.run("cv", "--name=trained", *RIDGE_OPTIONS, "--set=features=physics,lung")
    for role in ("test", "answers"):
        table = large_project.read_table(f"data/{role}.csv")
        large_project.write_table(f"data/{role}.csv", table.filter(pl.col("time_step") > 0.08))
    error = large_project.run_expecting_error("ensemble", "trained")
    assert isinstance(error, RunError)
    assert error.run_name == "trained"

    large_project.import_run("unaffected", make_noise(2))
    result = large_project.run_json("ensemble", "unaffected", "--no-match")
    assert result["mae"] == pytest.approx(large_project.score_submission(), rel=0.05)
