import pickle

import numpy as np
import polars as pl
import pytest
from support import RIDGE_OPTIONS, make_breaths
from tasks import write_rig_project

from vent.api import score_file
from vent.runtime.errors import DataError
from vent.submissions.errors import (
    ExtraRowsError,
    LabelsAsPredictionsError,
    MissingRowsError,
    NonFinitePredictionError,
    PredictionColumnError,
)
from vent.submissions.predictions import read_predictions
from vent.tables.errors import DuplicateKeyError, MissingColumnsError, TableFormatError
from vent.tables.sequence_reader import read_sequences
from vent.ventilator.task import VENTILATOR

ANSWERS = make_breaths()
OOF = ANSWERS.with_columns(preds=pl.col("pressure") + 1, fold=pl.col("breath_id") % 2)
SUBMISSION = OOF.select("id", pressure="preds")
TRAIN = read_sequences(VENTILATOR, ANSWERS.reverse(), "required")
EXPECTED_PREDICTIONS = ANSWERS.filter(u_out=0)["pressure"] + 1


def replace_cell(frame, column, row_id, value):
    expression = pl.when(pl.col("id") == row_id).then(pl.lit(value)).otherwise(column)
    return frame.with_columns(expression.alias(column))


@pytest.fixture(params=["frame", "csv"])
def save_table(request, tmp_path):
    """A function that returns a frame unchanged, or the path of its CSV file."""

    def convert_frame(frame):
        if request.param == "frame":
            return frame
        frame.write_csv(tmp_path / "predictions.csv")
        return tmp_path / "predictions.csv"

    return convert_frame


# Each value is a table and its `column` argument.
VALID_TABLES = {
    "submission": (SUBMISSION, None),
    "different column name": (OOF.select("id", "preds"), None),
    "with inputs and folds": (OOF.drop("pressure").with_row_index(), None),
    "test table with pressures": (OOF.with_columns(pressure="preds").drop("preds"), None),
    "with text and an index": (SUBMISSION.with_row_index("").with_columns(by=pl.lit("me")), None),
    "scored steps only": (OOF.filter(u_out=0).select("id", "preds").reverse(), None),
    "text on an unscored step": (
        replace_cell(SUBMISSION.cast({"pressure": pl.String}), "pressure", 8, "?"),
        None,
    ),
    "selected column": (OOF, "preds"),
    "selected in different case": (OOF, "Preds"),
}


@pytest.mark.parametrize(("frame", "column"), VALID_TABLES.values(), ids=VALID_TABLES)
def test_predictions_are_returned_in_the_order_of_the_scored_steps(frame, column, save_table):
    predictions = read_predictions(save_table(frame), TRAIN, column)
    np.testing.assert_array_equal(predictions[:, 0], EXPECTED_PREDICTIONS)


@pytest.mark.parametrize(
    ("frame", "column", "error_type", "expected_fields"),
    [
        (OOF, None, PredictionColumnError, {"candidates": ["pressure", "preds"]}),
        (ANSWERS, None, LabelsAsPredictionsError, {"column": "pressure"}),
        (ANSWERS.drop("pressure"), None, PredictionColumnError, {"candidates": ()}),
        (SUBMISSION.with_columns(pressure=None), None, PredictionColumnError, {"candidates": ()}),
        (OOF, "absent", PredictionColumnError, {"candidates": (), "column": "pressure"}),
        (SUBMISSION.slice(2), None, MissingRowsError, {"row_count": 2, "first_key": "id 1"}),
        (
            replace_cell(SUBMISSION, "id", 8, 99),
            None,
            ExtraRowsError,
            {"row_count": 1, "first_key": "id 99"},
        ),
        (replace_cell(SUBMISSION, "id", 8, 7), None, DuplicateKeyError, {"column": "id"}),
        (
            replace_cell(SUBMISSION, "pressure", 3, None),
            None,
            NonFinitePredictionError,
            {"column": "pressure", "first_key": "id 3"},
        ),
        (
            replace_cell(OOF, "preds", 2, np.inf),
            "preds",
            NonFinitePredictionError,
            {"column": "preds", "first_key": "id 2"},
        ),
    ],
)
def test_invalid_table_is_rejected(frame, column, error_type, expected_fields, save_table):
    with pytest.raises(error_type) as exc_info:
        read_predictions(save_table(frame), TRAIN, column)
    assert {name: getattr(exc_info.value, name) for name in expected_fields} == expected_fields


def test_error_for_an_unknown_column_lists_the_header():
    with pytest.raises(PredictionColumnError, match=r"absent.*pressure, preds.*`column`"):
        read_predictions(OOF, TRAIN, "absent")


@pytest.mark.parametrize("shape", [(30,), (6, 5), (30, 1)])
def test_array_may_hold_only_the_scored_rows_in_file_order(shape):
    array = EXPECTED_PREDICTIONS.reverse().to_numpy().reshape(shape)
    np.testing.assert_array_equal(read_predictions(array, TRAIN)[:, 0], EXPECTED_PREDICTIONS)


@pytest.mark.parametrize(
    ("array", "error_type"),
    [
        (np.zeros(31), DataError),
        (np.full(30, "1"), DataError),
        (np.full(30, np.nan), NonFinitePredictionError),
    ],
)
def test_invalid_array_is_rejected(array, error_type):
    with pytest.raises(DataError) as exc_info:
        read_predictions(array, TRAIN)
    assert exc_info.type is error_type


def test_pickle_is_not_loaded(tmp_path):
    path = tmp_path / "oof.pkl"
    path.write_bytes(pickle.dumps(np.zeros(30)))
    with pytest.raises(TableFormatError) as exc_info:
        read_predictions(path, TRAIN)
    assert exc_info.value.source == str(path)


def test_title_line_that_contains_a_key_name_is_not_the_header(tmp_path):
    path = tmp_path / "predictions.csv"
    path.write_text("Pressures by id\n\n" + SUBMISSION.write_csv())
    assert score_file(path, ANSWERS).mae == pytest.approx(1)


def test_duplicate_column_names_are_disambiguated(tmp_path):
    path = tmp_path / "predictions.csv"
    path.write_text(OOF.select("id", "pressure", "preds").write_csv().replace("preds", "pressure"))
    with pytest.raises(PredictionColumnError) as exc_info:
        score_file(path, ANSWERS)
    assert exc_info.value.candidates == ["pressure", "pressure.1"]
    assert score_file(path, ANSWERS, column="pressure.1").mae == pytest.approx(1)


def test_labels_are_not_scored_as_predictions(save_table):
    off_grid_answers = ANSWERS.with_columns(pl.col("pressure") + 0.02)
    with pytest.raises(LabelsAsPredictionsError):
        score_file(save_table(off_grid_answers), off_grid_answers)
    with pytest.raises(LabelsAsPredictionsError):
        score_file(save_table(ANSWERS.select("id", "pressure", preds=pl.lit("[6.97]"))), ANSWERS)


def test_quantized_predictions_in_a_table_with_inputs_are_scored(save_table):
    predictions = ANSWERS.with_columns(pl.col("pressure") + 0.07030214545)
    assert score_file(save_table(predictions), ANSWERS).mae == pytest.approx(0.0703021)


def test_scored_mask_comes_from_the_test_table_if_the_answers_lack_its_column():
    answers = ANSWERS.filter(u_out=0).select("id", "pressure").reverse()
    score = score_file(SUBMISSION, answers, test=ANSWERS.drop("pressure"))
    assert (score.mae, score.steps, len(score.by_lung)) == (pytest.approx(1), 30, 5)


def test_score_command_gives_the_manually_computed_score(project):
    # In each breath of 3 steps, the first 2 are scored.
    answers = make_breaths(2, 3).with_columns(pressure=pl.Series([1.0, 2, 3, 4, 5, 6]))
    submission = answers.select("id", pressure=pl.Series([2.0, 2, 99, 1, 9, 99])).reverse()
    project.write_table("answers.csv", answers)
    project.write_table("submission.csv", submission)
    command = ["score", "--file=submission.csv", "--answers=answers.csv"]
    score = project.run_json(*command)
    assert (score["mae"], [group["mae"] for group in score["by_lung"]]) == (2, [0.5, 3.5])

    project.write_table("answers.csv", answers.select("id", "pressure"))
    error = project.run_expecting_error(*command)
    assert (type(error), error.column) == (MissingColumnsError, "u_out")
    project.write_table("data/test.csv", answers.drop("pressure"))
    assert project.run_json(*command) == score
    project.write_table("submission.csv", submission.head(5))
    error = project.run_expecting_error(*command)
    assert (type(error), error.row_count, error.first_key) == (MissingRowsError, 1, "id 1")


def test_score_command_requires_the_column_if_the_table_also_has_labels(project):
    project.write_table("train.csv", ANSWERS)
    project.write_table("oof.csv", OOF.filter(u_out=0).select("id", "pressure", "preds"))
    command = ["score", "--file=oof.csv", "--answers=train.csv"]
    error = project.run_expecting_error(*command)
    assert (type(error), error.candidates) == (PredictionColumnError, ["pressure", "preds"])
    assert "--column" in error.args[0]
    assert project.run_json(*command, "--column=preds")["mae"] == pytest.approx(1)


def test_export_of_forward_folds_is_scored_only_against_the_held_out_steps(project):
    write_rig_project(project, validation="forward")
    expected = project.run_json("cv", "--name=forward", *RIDGE_OPTIONS)["final_rmse"]
    project.run("export", "forward", "--out=team")
    train = project.read_table("data/train.csv")
    first_time = project.read_table("team/oof.csv")["time"].min()
    command = ["score", "--file=team/oof.csv", "--column=final"]
    error = project.run_expecting_error(*command, "--answers=data/train.csv")
    assert (type(error), error.first_order_value) == (MissingRowsError, first_time)
    assert f"time {first_time}" in str(error)
    project.write_table("held-out.csv", train.filter(pl.col("time") >= first_time))
    assert project.run_json(*command, "--answers=held-out.csv")["rmse"] == pytest.approx(expected)
