"""The best constant's score is printed beside a run's, and equals a direct computation."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from support import RIDGE_OPTIONS
from tasks import PRESS_TASK, write_press_project, write_pump_project, write_rig_project, write_task

from vent import api

SCORER_SOURCE = """
import numpy as np
from sklearn.metrics import make_scorer, mean_pinball_loss

pinball = make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)

def compute_cost(labels, predictions):
    return np.mean((labels != predictions) * np.where(labels == "fault", 20, 1))

cost = make_scorer(compute_cost, greater_is_better=False)
"""


def train_ridge(project):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.directory)
        result = api.cv(preset="ridge", folds=2)
        return result.score, result.oof


def predict_out_of_fold(oof, target, dummy, method="predict"):
    """Return the labels, and the predictions of `dummy` fitted on the other fold."""
    folds = [fold[target].drop_nulls().to_numpy() for fold in oof.partition_by("fold")]
    predictions = [
        getattr(dummy.fit(training, training), method)(held_out)
        for held_out, training in zip(folds, reversed(folds), strict=True)
    ]
    return np.concatenate(folds), np.concatenate(predictions)


@pytest.mark.parametrize(
    ("metric", "dummy", "score_function", "tolerance"),
    [
        ("rmse", DummyRegressor(), metrics.root_mean_squared_error, 1e-9),
        ("r2", DummyRegressor(), metrics.r2_score, 1e-6),
        ("mae", DummyRegressor(strategy="median"), metrics.mean_absolute_error, 0.01),
        (
            "mine.py:pinball",
            DummyRegressor(strategy="quantile", quantile=0.9),
            lambda *arrays: metrics.mean_pinball_loss(*arrays, alpha=0.9),
            0.01,
        ),
    ],
)
def test_constant_number_matches_a_dummy(project, metric, dummy, score_function, tolerance):
    (project / "mine.py").write_text(SCORER_SOURCE)
    score, oof = train_ridge(write_press_project(project, targets=["torque"], metric=metric))
    expected = score_function(*predict_out_of_fold(oof, "torque", dummy))
    assert score.constant_score == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    ("metric", "dummy", "method", "score_function"),
    [
        ("accuracy", DummyClassifier(), "predict", metrics.accuracy_score),
        ("neg_log_loss", DummyClassifier(), "predict_proba", lambda *a: -metrics.log_loss(*a)),
        (
            "mine.py:cost",
            DummyClassifier(strategy="constant", constant="fault"),
            "predict",
            lambda labels, predictions: np.mean(labels != predictions),
        ),
    ],
)
def test_constant_class_matches_a_dummy(project, metric, dummy, method, score_function):
    (project / "mine.py").write_text(SCORER_SOURCE)
    score, oof = train_ridge(write_pump_project(project, metric=metric))
    expected = score_function(*predict_out_of_fold(oof, "state", dummy, method))
    assert score.constant_score == pytest.approx(expected)


def test_cv_says_when_a_model_loses_to_the_constant(project):
    write_rig_project(project)
    stdout = project.run("cv", *RIDGE_OPTIONS).stdout
    assert "The best constant scores" in stdout
    assert "than a constant" not in stdout

    # The relation is reversed in the second block, so each fold learns the wrong sign.
    project.update_table("data/train.csv", speed=pl.col("speed") * (2.995 - pl.col("time")).sign())
    assert "This model is worse than a constant." in project.run("cv", *RIDGE_OPTIONS).stdout


def test_constant_of_another_metric_is_not_reported(project):
    write_press_project(project)
    assert project.run_json("cv", *RIDGE_OPTIONS)["constant_score"] > 0
    write_task(project, PRESS_TASK | {"metric": "mae"})
    assert project.run_json("score")["constant_score"] is None
