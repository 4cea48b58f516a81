import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error
from tasks import write_press_project

from vent.pipeline.evaluation.oof import OofPredictions
from vent.pipeline.evaluation.scoring import format_group_value, score_oof
from vent.pipeline.tasks.registry import find_task

# The raw residuals are 1, -1, 3, -5 for `force`, and 2, none, -2, 8 for `torque`. The final
# residuals are half of those.
OOF_COLUMNS = {
    "fold": [0, 0, 1, 1],
    "alloy": ["zinc", "brass", "zinc", "brass"],
    "force": [10.0, 20.0, 30.0, 40.0],
    "prediction_force": [11.0, 19.0, 33.0, 35.0],
    "final_force": [10.5, 19.5, 31.5, 37.5],
    "torque": [1.0, math.nan, 3.0, 4.0],
    "prediction_torque": [3.0, 1000.0, 1.0, 12.0],
    "final_torque": [2.0, 1000.0, 2.0, 8.0],
}


@pytest.fixture
def oof(project):
    task = find_task(write_press_project(project) / "task.toml")
    return OofPredictions(task, pl.DataFrame(OOF_COLUMNS))


def test_the_score_is_the_mean_over_targets_and_ignores_missing_labels(oof):
    score = score_oof(oof)
    expected_rmse = (3 + math.sqrt(24)) / 2
    assert score.mae == pytest.approx((2.5 + 4) / 2)
    assert score.rmse == score.score == pytest.approx(expected_rmse)
    assert score.final_rmse == score.final_score == pytest.approx(expected_rmse / 2)
    assert score.steps == 4


def test_breakdowns_have_one_sorted_row_per_group(oof):
    score = score_oof(oof)

    def list_rows(rows, key):
        return [(row[key], row["mae"], row["steps"]) for row in rows]

    assert list_rows(score.by_fold, "fold") == [(0, 1.5, 2), (1, 4.5, 2)]
    assert list_rows(score.by_metal, "alloy") == [("brass", 5.5, 2), ("zinc", 2, 2)]
    assert list_rows(score.by_target, "target") == [("force", 2.5, 4), ("torque", 4, 3)]


def test_the_final_score_is_none_without_final_predictions(oof):
    score = score_oof(replace(oof, frame=oof.frame.drop("final_force", "final_torque")))
    assert score.mae == pytest.approx(3.25)
    assert score.final_score is None


def test_chunked_scores_equal_those_of_scikit_learn(oof, monkeypatch):
    monkeypatch.setattr("vent.pipeline.evaluation.grouping.CHUNK_ROWS", 7)
    rng = np.random.default_rng(0)
    labels, predictions = rng.normal(size=(2, 100, 2))
    folds = rng.integers(0, 3, 100)
    column_names = ["force", "torque", "prediction_force", "prediction_torque"]
    frame = pl.DataFrame(np.hstack([labels, predictions]), column_names).with_columns(fold=folds)
    score = score_oof(replace(oof, frame=frame))
    assert score.mae == pytest.approx(mean_absolute_error(labels, predictions))
    assert score.rmse == pytest.approx(root_mean_squared_error(labels, predictions))
    expected_rmses = [
        root_mean_squared_error(labels[folds == fold], predictions[folds == fold])
        for fold in range(3)
    ]
    assert [row["rmse"] for row in score.by_fold] == pytest.approx(expected_rmses)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, "(empty)"), (math.nan, "(empty)"), (20.0, "20"), (0.5, "0.5"), ("zinc", "zinc")],
)
def test_group_values_are_formatted_as_text(value, expected):
    assert format_group_value(value) == expected
