"""Predictions are joined to a task's rows on shared keys, then by position within a sequence."""

import numpy as np
import polars as pl
import pytest
from tasks import make_cycles, write_project

from vent.api import score_file
from vent.pipeline.tasks.registry import find_task
from vent.runtime.errors import DataError
from vent.submissions.errors import (
    KeyConflictError,
    MissingRowsError,
    SequenceLengthError,
)
from vent.submissions.predictions import read_predictions
from vent.tables.sequence_reader import read_sequences

TABLE = make_cycles(6).select("key", "cycle", "tick", "drive", "force")
TASK = {"sequence": "cycle", "inputs": ["drive"], "targets": ["force"]}
KEYED_TASK = TASK | {"id": "key", "order": "tick"}
ANSWERS = TABLE.select("cycle", "force")
SUBMISSION = ANSWERS.with_columns(pl.col("force") + 2)
DATE = pl.date(2024, 1, 1 + pl.col("tick"))


def reverse_sequences(table):
    return table.sort("cycle", descending=True, maintain_order=True)


def test_score_is_independent_of_the_sequence_order(save_table):
    interleaved = TABLE.sort("tick", maintain_order=True).select("cycle", "force")
    for answers in (reverse_sequences(ANSWERS), interleaved):
        assert score_file(SUBMISSION, save_table(answers), task=TASK).mae == pytest.approx(2)
        assert score_file(save_table(answers), ANSWERS, task=TASK).mae == 0


@pytest.mark.parametrize("scored_expression", [None, "tick < 10"])
def test_answers_may_omit_sequences_and_have_null_labels(scored_expression):
    answers = TABLE.filter(pl.col("cycle") > "c0-003")
    answers = answers.select("cycle", force=pl.when(pl.col("tick") == 4).then("force"))
    task = TASK | {"scored": scored_expression}
    score = score_file(SUBMISSION, reverse_sequences(answers), task=task, test=TABLE.drop("force"))
    assert (score.mae, score.steps) == (pytest.approx(2), 2)


@pytest.mark.parametrize(
    ("submission", "answers", "expected"),
    [
        (SUBMISSION[1:], ANSWERS, ("c0-000", 11, 12)),
        (SUBMISSION, ANSWERS[:-1], ("c0-005", 12, 11)),
        (SUBMISSION.drop("cycle"), ANSWERS[12:], (None, 72, 60)),
    ],
)
def test_different_sequence_lengths_are_rejected(submission, answers, expected):
    with pytest.raises(SequenceLengthError) as exc_info:
        score_file(submission, answers, task=TASK)
    error = exc_info.value
    assert (error.sequence_id, error.length, error.expected_length) == expected


def test_missing_sequence_is_rejected():
    with pytest.raises(MissingRowsError) as exc_info:
        score_file(SUBMISSION[12:], ANSWERS, task=TASK)
    assert (exc_info.value.row_count, exc_info.value.first_key) == (12, "cycle c0-000")


@pytest.mark.parametrize("keys", [["key"], ["cycle", "tick"], ["cycle"], ["key", "cycle", "tick"]])
def test_any_sufficient_keys_join_the_rows(keys, save_table):
    submission = reverse_sequences(TABLE).select(*keys, pl.col("force") + 2)
    assert score_file(save_table(submission), TABLE, task=KEYED_TASK).mae == pytest.approx(2)


@pytest.mark.parametrize("key", ["cycle", "tick"])
def test_equal_ids_with_a_different_sequence_or_order_are_rejected(key):
    submission = TABLE.select("key", pl.col(key).reverse(), pl.col("force") + 2)
    with pytest.raises(KeyConflictError) as exc_info:
        score_file(submission, TABLE, task=KEYED_TASK)
    assert (exc_info.value.column, exc_info.value.first_key) == (key, "key c0-000_0")


@pytest.mark.parametrize(
    ("answer_order", "submission_order"),
    [
        (pl.col("tick") / 7, (pl.col("tick") / 7).round(3)),
        (DATE, DATE.dt.to_string("%Y-%m-%dT00:00")),
    ],
    ids=["rounded", "reformatted"],
)
def test_order_column_may_be_rounded_or_reformatted(answer_order, submission_order):
    submission = TABLE.select("key", pl.col("force") + 2, tick=submission_order)
    score = score_file(submission, TABLE.with_columns(tick=answer_order), task=KEYED_TASK)
    assert score.mae == pytest.approx(2)


def test_positional_join_is_rejected_if_rows_are_not_sorted_by_the_order_column():
    with pytest.raises(DataError) as exc_info:
        score_file(SUBMISSION, TABLE.reverse(), task=KEYED_TASK)
    assert (exc_info.type, exc_info.value.column) == (DataError, "tick")


def test_predictions_may_omit_unscored_rows():
    test = read_sequences(find_task(TASK | {"scored": "tick > 3"}), TABLE, "ignored")
    is_scored = TABLE["tick"] > 3
    scored_rows = reverse_sequences(SUBMISSION.filter(is_scored))
    expected = SUBMISSION["force"].to_numpy()
    np.testing.assert_array_equal(read_predictions(scored_rows, test)[:, 0], expected[is_scored])


def test_export_can_be_imported_for_tables_in_a_different_sequence_order(project):
    task = TASK | {"scored": "tick > 3"}
    write_project(project, task, TABLE, TABLE)
    project.write_table("predictions.csv", reverse_sequences(SUBMISSION))
    project.run("import", "first", "--oof=predictions.csv", "--test=predictions.csv")
    project.run("export", "first", "--out=team")
    write_project(project, task, reverse_sequences(TABLE), reverse_sequences(TABLE))
    project.write_table("team/test.csv", project.read_table("team/test.csv").reverse())
    project.run("import", "second", "--oof=team/oof.csv", "--test=team/test.csv", "--column=final")
    assert project.run_json("score", "second")["mae"] == pytest.approx(2)
    project.run("ensemble", "second")
    project.write_table("answers.csv", ANSWERS)
    score = project.run_json("score", "--file=submission.csv", "--answers=answers.csv")
    assert score["mae"] == pytest.approx(2)
