"""Workflows on a user's own table, from task.toml to a submission."""

import io
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from support import RIDGE_OPTIONS, Project, convert_to_pandas
from tasks import (
    OUTPUTS,
    PRESS_TASK,
    TOY_OPTIONS,
    make_cycles,
    write_press_project,
    write_project,
    write_task,
)

from vent import api
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.splitting import split_table
from vent.runtime.errors import FoldError, RunMismatchError
from vent.tables.sequence_reader import read_sequences

TRAIN = make_cycles()
ANSWERS = make_cycles(6, seed=1)
IS_SCORED = pl.col("tick") < 10
UNDERFIT_PENALTY = 1000  # shrinks the ridge coefficients to nearly zero
UNDERFIT_OPTIONS = ["--folds=3", "--preset=ridge", f"--set=penalty={UNDERFIT_PENALTY}"]
IMPORT_OPTIONS = ["--oof", "export/oof.csv", "--test", "export/test.csv"]


@pytest.fixture(scope="module")
def _press_project(tmp_path_factory):
    project = write_press_project(Project(tmp_path_factory.mktemp("press")))
    project.run("cv", "--name=network", "--folds=3", "--epochs=30", *TOY_OPTIONS)
    project.run("cv", "--name=underfit", *UNDERFIT_OPTIONS)
    return project


@pytest.fixture
def press_project(_press_project, enter_copy):
    """The current project, with the Keras run `network` and the ridge run `underfit`."""
    return enter_copy(_press_project)


def compute_rmse(steps, label_column, prediction_column):
    """Return the RMSE over the `steps` whose label is not the missing-value code."""
    labeled_steps = steps.filter(pl.col(label_column) != -999)
    errors = (labeled_steps[label_column] - labeled_steps[prediction_column]).to_numpy()
    return float(np.sqrt(np.mean(errors**2)))


def score_file(project, path):
    return project.run_json("score", "--file", path, "--answers", "data/answers.csv")


def test_score_is_the_mean_of_each_targets_rmse_on_its_scored_labels(press_project):
    press_project.run("export", "network", "--out", "export")
    oof = press_project.read_table("export/oof.csv").select("key", pl.col("^prediction_.*$"))
    steps = TRAIN.join(oof, "key")
    assert steps["key"].sort().equals(TRAIN.filter(IS_SCORED)["key"].sort())

    def compute_target_rmses(frame):
        return [compute_rmse(frame, name, f"prediction_{name}") for name in ("force", "torque")]

    expected_by_target = compute_target_rmses(steps)
    expected_by_alloy = {
        alloy: np.mean(compute_target_rmses(group)) for (alloy,), group in steps.group_by("alloy")
    }
    score = press_project.run_json("score", "network")
    actual_by_alloy = {row["alloy"]: row["rmse"] for row in score["by_metal"]}
    assert score["final_rmse"] == pytest.approx(np.mean(expected_by_target))
    assert [row["rmse"] for row in score["by_target"]] == pytest.approx(expected_by_target)
    assert actual_by_alloy == pytest.approx(expected_by_alloy)
    assert api.score("network").final_rmse == score["final_rmse"]
    assert [run["name"] for run in press_project.run_json("runs")] == ["network", "underfit"]


def test_targets_of_any_scale_are_learned_and_every_test_row_is_written(press_project):
    result = press_project.run_json("ensemble")
    submission = press_project.read_table("submission.csv")
    assert (result["runs"], result["rows"], result["zero_rows"]) == (["network"], 72, 12)
    assert submission.columns == ["key", *OUTPUTS]
    assert submission["key"].equals(ANSWERS["key"])
    steps = ANSWERS.join(submission, "key", suffix="_predicted")
    assert not steps.filter(~IS_SCORED).select("^.*_predicted$").to_numpy().any()

    rmses = [compute_rmse(steps.filter(IS_SCORED), name, f"{name}_predicted") for name in OUTPUTS]
    target_scales = np.array([1000, 300, 0.001])
    assert np.all(np.array(rmses) < 0.6 * target_scales)
    assert score_file(press_project, "submission.csv")["rmse"] == pytest.approx(np.mean(rmses[:2]))


def test_saved_predictor_needs_no_task_and_accepts_new_categories_and_lengths(
    press_project, tmp_path
):
    predictor_path = press_project / "press.vent"
    press_project.run("ensemble", "network", "--save", predictor_path)
    empty_project = Project(tmp_path / "empty")
    test_path = press_project / "data/test.csv"
    empty_project.run("predict", predictor_path, test_path, "--out", "predictions.csv")
    expected = press_project.read_table("submission.csv")
    assert_frame_equal(empty_project.read_table("predictions.csv"), expected, rel_tol=1e-4)

    unseen_table = make_cycles(2, 30, seed=2).select(
        "key", "cycle", "tick", "drive", "heat", alloy=pl.lit("tin")
    )
    empty_project.write_table("unseen.csv", unseen_table)
    result = empty_project.run("predict", predictor_path, "unseen.csv", "--out", "predictions.csv")
    assert "'tin'" in result.stderr
    assert empty_project.read_table("predictions.csv")["key"].equals(unseen_table["key"])
    alloy_indicators = api.load(predictor_path).inputs(unseen_table)[0][..., 3:]
    assert not alloy_indicators.any()


def test_api_accepts_frames_and_a_task_dict(press_project, tmp_path, monkeypatch):
    press_project.run("ensemble", "underfit")
    expected_rmse = press_project.run_json("score", "underfit")["final_rmse"]
    monkeypatch.chdir(tmp_path)
    train = convert_to_pandas(TRAIN)
    test = ANSWERS.drop(OUTPUTS)
    settings = {"penalty": UNDERFIT_PENALTY}
    cv_result = api.cv(train, test, task=PRESS_TASK, folds=3, preset="ridge", settings=settings)
    assert cv_result.score.final_rmse == pytest.approx(expected_rmse)
    submission = api.ensemble(train, test, [cv_result.run]).submission
    assert_frame_equal(submission, press_project.read_table("submission.csv"))


def test_compare_importance_and_report_use_the_task(press_project):
    expected_difference = api.score("network").final_rmse - api.score("underfit").final_rmse
    difference = press_project.run_json("compare", "underfit", "network")["others"][0]["after"]
    assert difference["mean"] == pytest.approx(expected_difference)
    assert difference["low"] < expected_difference < difference["high"] < 0
    assert press_project.run_json("importance", "network")["features"][0]["feature"] == "drive"
    press_project.run("report", "--sequence", "c0-017")
    assert "c0-017" in (press_project / "report.html").read_text()


def test_imported_export_has_the_same_score_and_submission(press_project):
    press_project.run("export", "network", "--out", "export")
    press_project.run("import", "imported", *IMPORT_OPTIONS, "--column", "prediction")
    assert api.score("imported").final_rmse == pytest.approx(api.score("network").final_rmse)
    expected = api.ensemble(runs="network").submission
    assert_frame_equal(api.ensemble(runs="imported").submission, expected)


def test_fold_table_is_used_unless_it_divides_a_group(project, monkeypatch):
    monkeypatch.chdir(write_press_project(project).directory)
    fold_table = TRAIN.select("cycle", fold=(pl.col("operator") == "op1").cast(int)).unique()
    project.write_table("folds.csv", fold_table)
    oof = api.cv(folds_from="folds.csv", preset="ridge").oof
    assert set(oof.filter(fold=1)["operator"]) == {"op1"}

    project.update_table("folds.csv", fold=(pl.col("cycle") == "c0-005").cast(int))
    error = project.run_expecting_error("cv", "--folds-from", "folds.csv", "--preset=ridge")
    assert isinstance(error, FoldError)
    assert "operator op1" in str(error)


def test_clean_preserves_the_submission_and_doctor_describes_the_table(press_project):
    expected = api.ensemble(runs="network").submission
    press_project.run("clean", "underfit", "--yes")
    press_project.run("clean")
    assert [run.name for run in api.runs()] == ["network"]
    assert api.ensemble().submission.equals(expected)
    assert "24 sequences" in press_project.run("doctor", "--no-trial").stdout


def test_kaggle_receives_the_tasks_competition_and_unescaped_ids(project, kaggle):
    test = ANSWERS.with_columns(key="=" + pl.col("key")).drop(OUTPUTS)
    kaggle.files = {"train.csv": TRAIN.write_csv(), "test.csv": test.write_csv()}
    write_task(project, PRESS_TASK | {"competition": None})
    assert "`competition`" in str(project.run_expecting_error("download"))
    write_task(project, PRESS_TASK)
    project.run("download")
    assert b"press-contest" in kaggle.requests["DownloadDataFiles"]

    np.save(project / "ones.npy", np.ones((72, 3)))
    project.run("import", "ones", "--test", "ones.npy")
    project.run("ensemble", "ones")
    assert project.run_json("submit", "-m", "ones")["public_score"] == 0.1234
    assert "press-contest" in json.loads(kaggle.requests["CreateSubmission"]).values()
    uploaded_table = pl.read_csv(io.BytesIO(kaggle.requests["Upload"]))
    assert uploaded_table["key"].equals(test["key"])
    assert uploaded_table.columns == ["key", "force", "torque"]
    assert uploaded_table["force"].to_list() == (test["tick"] < 10).cast(float).to_list()


@given(st.lists(st.integers(0, 7), min_size=12, max_size=12), st.integers(2, 4))
def test_each_group_is_assigned_to_one_fold(random_groups, fold_count):
    groups = np.array([0, 1, 2, 3, *random_groups])
    table = make_cycles(16, 2).with_columns(operator=groups.repeat(2))
    task = Task.from_keys(PRESS_TASK)
    train = read_sequences(task, table, "required")
    step_folds = split_table(task, train, None, fold_count, 0).get_step_folds(train)
    assert set(step_folds) == set(range(fold_count))
    assert len(set(zip(table["operator"], step_folds, strict=True))) == len(set(groups))


def test_folds_of_a_run_divide_no_group(press_project):
    oof = api.cv(name="underfit").oof
    assert oof["fold"].n_unique() == 3
    assert oof.select("operator", "fold").unique().height == 6


def test_unscored_zero_weight_and_missing_labels_do_not_affect_predictions(project):
    task = PRESS_TASK | {"scored": "tick > 0 AND tick < 10", "weight": "abs(tick - 3)"}
    is_ignored = pl.col("tick").is_in([0, 3, 10, 11])
    modified_train = TRAIN.with_columns(pl.col("torque").replace(-999, None))
    modified_train = modified_train.with_columns(
        pl.col(OUTPUTS) * pl.when(is_ignored).then(50).otherwise(1)
    )
    for run_name, train in (("original", TRAIN), ("modified", modified_train)):
        write_project(project, task, train, ANSWERS)
        project.run("cv", "--name", run_name, "--folds=2", "--epochs=1", *TOY_OPTIONS)
        project.run("ensemble", run_name, "--out", f"{run_name}.csv")
    assert project.read_table("modified.csv").equals(project.read_table("original.csv"))


def reorder_rows(table, row_order):
    """Return `table` in `row_order`, with the string columns `day` and `padded_id`."""
    day = pl.date(2023, 12, 27) + pl.duration(days=pl.col("tick"))
    padded_id = pl.int_range(pl.len()).cast(pl.String).str.zfill(5)
    table = table.with_columns(day=day.cast(pl.String), padded_id=padded_id)
    if row_order == "shuffled":
        return table.sample(fraction=1, shuffle=True, seed=0)
    if row_order == "interleaved":
        return table.sort("tick", maintain_order=True)
    return table


@pytest.mark.parametrize(
    ("identifier_keys", "expected_id_columns", "row_order"),
    [
        ({"id": "key", "sequence": "cycle", "order": "tick"}, ["key"], "shuffled"),
        ({"sequence": "cycle", "order": "tick"}, ["cycle", "tick"], "shuffled"),
        ({"sequence": "cycle", "order": "day"}, ["cycle", "day"], "shuffled"),
        ({"id": "padded_id", "sequence": "cycle"}, ["padded_id"], "interleaved"),
        ({"sequence": "cycle"}, ["cycle"], "interleaved"),
        ({}, [], "original"),
    ],
)
def test_submission_has_the_tasks_id_columns_and_the_files_row_order(
    identifier_keys, expected_id_columns, row_order, project
):
    task = {key: PRESS_TASK[key] for key in ("inputs", "targets", "auxiliary")} | identifier_keys
    answers = reorder_rows(ANSWERS, row_order)
    write_project(project, task, reorder_rows(TRAIN, row_order), answers)
    project.run("cv", "--name=trained", *RIDGE_OPTIONS)
    project.run("ensemble")
    submission = pl.read_csv(project / "submission.csv", infer_schema=False)
    assert submission.columns == [*expected_id_columns, *OUTPUTS]
    expected_ids = answers.select(expected_id_columns).cast(pl.String)
    assert submission.select(expected_id_columns).equals(expected_ids)
    assert np.corrcoef(submission["force"].cast(float), answers["force"])[0, 1] > 0.7
    maes = [(submission[name].cast(float) - answers[name]).abs().mean() for name in task["targets"]]
    assert score_file(project, "submission.csv")["mae"] == pytest.approx(np.mean(maes))

    project.run("export", "trained", "--out", "export")
    project.run("import", "imported", *IMPORT_OPTIONS, "--column=final")
    project.run("ensemble", "imported", "--out", "imported.csv")
    assert_frame_equal(project.read_table("imported.csv"), project.read_table("submission.csv"))
    expected_mae = project.run_json("score", "trained")["mae"]
    assert project.run_json("score", "imported")["mae"] == pytest.approx(expected_mae)


def test_submission_with_one_target_and_an_auxiliary_target_is_scored(project):
    write_press_project(project, targets=["force"])
    project.write_table("offset.csv", ANSWERS.select("key", pl.col("force") + 3, "wear"))
    assert score_file(project, "offset.csv")["rmse"] == pytest.approx(3)


@pytest.mark.parametrize(
    "new_names",
    [
        {"tick": "step", "cycle": "fold", "force": "prediction", "alloy": "file", "drive": "a.b"},
        {"force": "step", "torque": "fold", "wear": "file", "key": "=x", "cycle": "a.b"},
        {"tick": "file", "force": "=x", "alloy": "fold", "drive": "step", "heat": "prediction"},
        {"torque": "*", "tick": "__row__"}
        | {name: f"^{name}.*$" for name in ("key", "cycle", "alloy", "drive", "force")},
    ],
    ids=lambda new_names: ",".join(new_names.values()),
)
def test_column_names_do_not_affect_results(new_names, tmp_path):
    def rename_columns(value):
        if isinstance(value, list):
            return [rename_columns(item) for item in value]
        return new_names.get(value, value)

    task = {key: rename_columns(value) for key, value in PRESS_TASK.items() if key != "by"}
    task["scored"] = f'"{rename_columns("tick")}" < 10'
    task["by"] = {"metal": [rename_columns("alloy")]}
    original_project = write_press_project(Project(tmp_path / "original"))
    renamed_project = write_project(
        Project(tmp_path / "renamed"), task, TRAIN.rename(new_names), ANSWERS.rename(new_names)
    )
    for project in (original_project, renamed_project):
        project.run("cv", "--name=trained", *RIDGE_OPTIONS)
        project.run("ensemble", "trained", "--save", "saved.vent")
        project.run("predict", "saved.vent", "data/test.csv", "--out", "predictions.csv")
    expected_rows = original_project.read_table("predictions.csv").rows()
    assert renamed_project.read_table("predictions.csv").rows() == expected_rows
    expected_test_rmse = score_file(original_project, "predictions.csv")["rmse"]
    assert score_file(renamed_project, "predictions.csv")["rmse"] == expected_test_rmse

    renamed_project.run("export", "trained", "--out", "export")
    renamed_project.run("import", "imported", "--oof", "export/oof.csv", "--column", "final")
    expected_oof_rmse = original_project.run_json("score", "trained")["rmse"]
    for run_name in ("trained", "imported"):
        actual_oof_rmse = renamed_project.run_json("score", run_name)["rmse"]
        assert actual_oof_rmse == pytest.approx(expected_oof_rmse)
        assert "steel" in renamed_project.run("score", run_name).stdout
    if "*" in new_names.values():  # One report suffices, as it is slow.
        assert "report.html" in renamed_project.run("report", "trained").stdout


def test_formulas_and_markup_are_escaped_in_csv_files_and_in_the_report(project):
    markup = "<img src=x onerror=alert(1)></script>"

    def insert_formulas_and_markup(table):
        table = table.with_columns(key="=" + pl.col("key"), cycle="@" + pl.col("cycle"))
        table = table.with_columns(pl.col("alloy").replace("zinc", f"z{markup}"))
        return table.rename({"force": "+force", "drive": markup})

    task = PRESS_TASK | {"inputs": [markup, "heat", "alloy"], "targets": ["+force", "torque"]}
    train = insert_formulas_and_markup(TRAIN)
    write_project(project, task, train, insert_formulas_and_markup(ANSWERS))
    project.run("cv", "--name=trained", *RIDGE_OPTIONS)
    project.run("ensemble")
    project.run("export", "trained", "--out", "export")
    for path in ("submission.csv", "export/oof.csv", "export/test.csv", "export/folds.csv"):
        table = project.read_table(path)
        strings = [*table.columns, *table.select(pl.col(pl.String)).to_numpy().ravel()]
        assert not [string for string in strings if string[0] in "=+-@"]
    assert project.read_table("submission.csv")["key"][0] == "'=c1-000_0"

    project.run("import", "imported", *IMPORT_OPTIONS, "--column=final")
    project.run("cv", "--name=retrained", "--folds-from", "export/folds.csv", *RIDGE_OPTIONS)
    assert len({round(run["rmse"], 4) for run in project.run_json("runs")}) == 1
    project.run("report")
    report_html = (project / "report.html").read_text()
    assert "onerror=alert(1)" in report_html
    assert "<img src=x" not in report_html
    assert "alert(1)></script>" not in report_html


def test_run_with_other_inputs_cannot_be_resumed_but_can_be_blended(press_project):
    write_task(press_project, PRESS_TASK | {"inputs": ["noise", "heat", "alloy"]})
    error = press_project.run_expecting_error("cv", "--name=underfit")
    assert isinstance(error, RunMismatchError)
    assert (error.run_name, error.fields) == ("underfit", ["task"])

    press_project.run("cv", "--name=ablation", "--folds=3", "--preset=ridge")
    network_predictions = api.ensemble(runs="network").submission["force"]
    ablation_predictions = api.ensemble(runs="ablation").submission["force"]
    blend_predictions = api.ensemble(runs=["network", "ablation"]).submission["force"]
    np.testing.assert_allclose(blend_predictions, (network_predictions + ablation_predictions) / 2)
