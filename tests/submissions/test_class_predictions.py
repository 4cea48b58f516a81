"""Predictions of classes in external tables and arrays: scoring, import and export."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from tasks import PUMP_TASK, STATES, make_shifts

from vent import api
from vent.runtime.errors import DataError
from vent.submissions.errors import LabelsAsPredictionsError, PredictionColumnError

TRAIN = make_shifts(6).drop_nulls()
PROBABILITIES = np.random.default_rng(0).dirichlet(np.ones(3), TRAIN.height)
CHOSEN_STATES = np.array(STATES)[PROBABILITIES.argmax(axis=1)]


def make_probability_table(prefix="state=", values=PROBABILITIES):
    """Return the keys and the probabilities, with the classes and the rows in reverse order."""
    columns = {prefix + name: column for name, column in zip(STATES, values.T, strict=True)}
    return pl.DataFrame({"key": TRAIN["key"], **dict(reversed(columns.items()))}).reverse()


def score_table(table, answers=TRAIN, **keys):
    return api.score_file(table, answers, task=PUMP_TASK | keys).score


def import_oof(oof, work):
    return api.import_run("imported", TRAIN, oof=oof, task=PUMP_TASK, work=work)


@pytest.mark.parametrize("prefix", ["state=", "final_state=", "p_", ""])
def test_probability_columns_are_found_by_their_classes(prefix):
    score = score_table(make_probability_table(prefix), metric="neg_log_loss")
    assert score == pytest.approx(-log_loss(TRAIN["state"], PROBABILITIES))


def test_a_column_of_classes_is_scored_in_preference_to_probabilities():
    table = make_probability_table().with_columns(state=pl.lit("run"))
    assert score_table(table) == pytest.approx((TRAIN["state"] == "run").mean())


@pytest.mark.parametrize(
    "table", [TRAIN.select("key", guess=CHOSEN_STATES), make_probability_table()]
)
def test_a_predicted_class_that_the_answers_lack_is_wrong(table):
    is_answered = TRAIN["state"] != "fault"
    expected = accuracy_score(TRAIN["state"].filter(is_answered), CHOSEN_STATES[is_answered])
    assert score_table(table, TRAIN.filter(is_answered)) == pytest.approx(expected)


def test_one_column_is_the_probability_of_the_second_of_two_classes():
    table = TRAIN.select("key", alarm=PROBABILITIES[:, 0])
    score = score_table(table, targets=["alarm"], metric="roc_auc")
    assert score == pytest.approx(roc_auc_score(TRAIN["alarm"] == "yes", table["alarm"]))


def test_a_target_with_one_class_has_a_probability_column(tmp_path):
    train = TRAIN.with_columns(state=pl.lit("run"))
    oof = api.cv(train, task=PUMP_TASK, preset="ridge", folds=2, work=tmp_path).oof
    assert oof["final_state=run"].to_list() == [1] * train.height
    assert score_table(oof.select("key", "final_state=run"), train) == 1


def test_codes_are_compared_as_written():
    answers = TRAIN.with_columns(pl.col("state").replace(STATES, ["01", "1", "-"]))
    table = answers.select("key", state=pl.lit("01"))
    score = score_table(table, answers, categorical=["state"])
    assert score == pytest.approx((TRAIN["state"] == "fault").mean())


@pytest.mark.parametrize("oof", [PROBABILITIES, make_probability_table("")])
def test_an_import_keeps_the_probabilities(oof, tmp_path):
    result = import_oof(oof, tmp_path)
    stored = result.oof.select(f"prediction_state={name}" for name in STATES)
    np.testing.assert_allclose(stored, PROBABILITIES)
    assert result.score.score == pytest.approx(accuracy_score(TRAIN["state"], CHOSEN_STATES))


@pytest.mark.parametrize(
    ("oof", "error_type", "text"),
    [
        (np.log(PROBABILITIES), DataError, "sum to 1"),
        (PROBABILITIES[:, :2], DataError, "shapes"),
        (make_probability_table(values=PROBABILITIES / 2), DataError, "sum to 1"),
        (make_probability_table().drop("state=run"), PredictionColumnError, "state=idle"),
        (TRAIN.select("key", state=pl.lit(1)), DataError, "not among the classes"),
        (TRAIN.select("key", state=pl.lit("walk")), PredictionColumnError, "no class in state"),
        (TRAIN.select("key", "state"), LabelsAsPredictionsError, "true labels"),
    ],
)
def test_an_import_rejects_what_is_not_a_prediction_of_the_classes(oof, error_type, text, tmp_path):
    with pytest.raises(error_type, match=text):
        import_oof(oof, tmp_path)
