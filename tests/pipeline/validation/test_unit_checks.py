"""Detection of unit mismatches and distribution shift in the ventilator's test tables."""

import re
import shutil

import polars as pl
import pytest
from support import RIDGE_OPTIONS, Project, make_noise

from vent import api
from vent.runtime.errors import DataError, DistributionShiftError, RunError

U_IN = pl.col("u_in")
TIME_STEP = pl.col("time_step")
LEAKED_LABEL = pl.col("leaked_label")
IS_OUTLIER_BREATH = pl.col("breath_id") % 12 == 0
PREDICT_ARGUMENTS = ["predict", "baseline", "data/test.csv", "--out=submission.csv"]


@pytest.fixture(scope="module")
def _ridge_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ridge"))
    project.run("simulate", "--train", 60, "--test", 15)
    project.run("cv", "--name=baseline", *RIDGE_OPTIONS, "--set=features=physics,lung")
    return project


@pytest.fixture
def ridge_project(_ridge_project, enter_copy):
    """A project with the finished run `baseline`."""
    return enter_copy(_ridge_project)


@pytest.fixture(scope="module")
def _leaky_project(_ridge_project, tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaky") / "project"
    project = Project(shutil.copytree(_ridge_project.directory, directory))
    for role, source in (("train", "train"), ("test", "answers")):
        labels = project.read_table(f"data/{source}.csv")["pressure"]
        # Features cannot read an exact copy of the target, so this one has an offset.
        project.update_table(f"data/{role}.csv", leaked_label=labels + 0.01)
    (project / "mine.py").write_text("import polars as pl\nleak = [pl.col('leaked_label')]")
    project.run("cv", "--name=leaky", *RIDGE_OPTIONS, "--set=features=inputs,mine.py:leak")
    assert project.run_json("ensemble")["runs"][0] == "leaky"
    return project


@pytest.fixture
def leaky_project(_leaky_project, enter_copy):
    """A project whose best run, `leaky`, reads the label from the extra column `leaked_label`."""
    return enter_copy(_leaky_project)


@pytest.mark.parametrize(
    ("transform", "column", "error_type"),
    [
        (TIME_STEP * 1000, "time_step", DistributionShiftError),
        (TIME_STEP / 60, "time_step", DistributionShiftError),
        (TIME_STEP.cum_count().over("breath_id").cast(float), "time_step", DistributionShiftError),
        (TIME_STEP + 3 * pl.col("breath_id"), "time_step", DistributionShiftError),
        (U_IN / 100, "u_in", DistributionShiftError),
        (U_IN.log1p() / 5, "u_in", DistributionShiftError),
        ((1 - pl.col("u_out")).alias("u_out"), "u_out", DistributionShiftError),
        (pl.lit(1).alias("u_out"), "u_out = 0", DataError),
    ],
    ids=["ms", "minutes", "counter", "offset", "fraction", "log", "inverted", "unscored"],
)
def test_unit_mismatch_is_rejected(transform, column, error_type, ridge_project):
    ridge_project.update_table("data/test.csv", transform)
    for arguments in (["ensemble"], PREDICT_ARGUMENTS):
        error = ridge_project.run_expecting_error(*arguments)
        assert isinstance(error, error_type)
        assert error.source.endswith("test.csv")
        assert column in str(error)
    assert not (ridge_project / "submission.csv").exists()


def test_trust_units_writes_a_submission_without_a_score(ridge_project):
    ridge_project.update_table("data/test.csv", U_IN / 100)
    arguments = ["ensemble", "baseline", "--trust-units"]
    result = ridge_project.run_json(*arguments)
    assert result["mae"] is None
    assert result["mae_without_matches"] is None
    assert result["matching"]["mae"] is None
    assert result["caveat"].startswith("u_in")
    stdout = ridge_project.run(*arguments).stdout
    assert result["caveat"] in stdout
    assert "MAE" not in stdout
    assert ridge_project.read_table("submission.csv").height == 15 * 80


def test_subsets_outliers_and_longer_breaths_are_accepted(ridge_project):
    predictor = api.load(ridge_project / "work/runs/baseline")
    test = ridge_project.read_table("data/test.csv")
    is_first_breath = pl.col("breath_id") == test["breath_id"][0]
    extra_steps = test.with_columns(pl.col("id") + 10_000, TIME_STEP + 2.8, u_in=0.0, u_out=1)
    for table in (
        *test.partition_by("breath_id"),
        *test.partition_by("R", "C"),
        test.with_columns(pl.when(is_first_breath).then(TIME_STEP * 3).otherwise(TIME_STEP)),
        pl.concat([test, extra_steps], how="vertical_relaxed"),
    ):
        assert predictor.predict(table).height == table.height


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (pl.when(IS_OUTLIER_BREATH).then(U_IN / 100).otherwise(U_IN), []),
        (pl.when(IS_OUTLIER_BREATH).then(TIME_STEP * 1000).otherwise(TIME_STEP), []),
        (U_IN / 1.9, ["--no-match", "--trust-units"]),
    ],
    ids=["subset in fractions", "subset in ms", "all scaled"],
)
def test_shift_that_affects_the_error_suppresses_the_score(transform, options, project):
    project.run("simulate", "--train", 200, "--test", 200)
    for role in ("test", "answers"):
        project.update_table(f"data/{role}.csv", transform)
    project.import_run("imported", make_noise(2))
    result = project.run_json("ensemble", *options)
    assert (result["mae"], result["mae_without_matches"]) == (None, None)
    assert re.search("u_in|time_step|trust", result["caveat"])


@pytest.mark.parametrize(
    ("roles", "values", "options", "reason_pattern"),
    [
        (["test"], pl.lit(20.0), [], "matched steps"),
        (["test"], LEAKED_LABEL.shuffle(0), [], "matched steps"),
        (["train", "test"], LEAKED_LABEL * 100, [], "leaked_label|other"),
        (["train", "test"], LEAKED_LABEL / 2, [], "matched steps|leaked_label|other"),
        (["train", "test"], LEAKED_LABEL / 2, ["--no-match"], "leaked_label|other"),
    ],
    ids=["constant", "shuffled", "other units", "halved", "halved without matches"],
)
def test_run_with_a_shifted_extra_column_is_excluded(
    roles, values, options, reason_pattern, leaky_project
):
    leaky_project.run("ensemble", "baseline", *options, "--out=expected.csv")
    for role in roles:
        leaky_project.update_table(f"data/{role}.csv", leaked_label=values)
    result = leaky_project.run_json("ensemble", *options)
    assert re.search(reason_pattern, result["left_out"]["leaky"])
    expected = leaky_project.read_table("expected.csv")
    assert leaky_project.read_table("submission.csv").equals(expected)
    error = leaky_project.run_expecting_error("ensemble", "leaky", *options)
    assert isinstance(error, RunError)
    assert error.run_name == "leaky"


@pytest.mark.parametrize("options", [[], ["--no-match"]])
@pytest.mark.parametrize("fill_value", [0.0, None])
def test_run_with_a_zero_or_null_extra_column_is_excluded(fill_value, options, leaky_project):
    leaky_project.run("ensemble", "baseline", *options, "--out=expected.csv")
    leaky_project.update_table("data/test.csv", leaked_label=pl.lit(fill_value, float))
    assert "leaked_label" in leaky_project.run_json("ensemble", *options)["left_out"]["leaky"]
    expected = leaky_project.read_table("expected.csv")
    assert leaky_project.read_table("submission.csv").equals(expected)


def test_saved_predictor_validates_only_the_extra_columns_that_it_reads(leaky_project):
    leaky_project.run("ensemble", "leaky", "--save=leaky.vent")
    arguments = ["predict", "leaky.vent", "data/test.csv", "--out=predictions.csv"]
    leaky_project.update_table("data/test.csv", unused=1e9)
    leaky_project.run(*arguments)
    expected = leaky_project.read_table("submission.csv")
    assert leaky_project.read_table("predictions.csv").equals(expected)

    leaky_project.update_table("data/test.csv", LEAKED_LABEL * 1000)
    error = leaky_project.run_expecting_error(*arguments)
    assert isinstance(error, DistributionShiftError)
    assert "leaked_label" in str(error)

    test = leaky_project.read_table("data/test.csv")
    leaky_project.write_table("data/test.csv", test.drop("leaked_label"))
    assert "leaked_label" in str(leaky_project.run_expecting_error(*arguments))


def test_identical_constant_columns_are_not_a_shift(simulated_project):
    for role in ("train", "test"):
        simulated_project.update_table(f"data/{role}.csv", u_in=0.0, u_out=0)
    simulated_project.run("cv", *RIDGE_OPTIONS, "--set=features=physics,lung")
    assert simulated_project.run_json("ensemble")["mae"] > 0
