"""Each kind of metric through the commands, against scikit-learn's value on the export."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from support import RIDGE_OPTIONS
from tasks import PRESS_TASK, PUMP_TASK, STATES, make_cycles, make_shifts, write_project

from vent import api
from vent.runtime.errors import TaskError, UntrustedCodeError

PENALTIES = np.array([[0, 9, 9], [1, 0, 1], [1, 2, 0]])  # A missed fault costs the most.
SCORER_SOURCE = f"""
import numpy as np
import polars as pl
from sklearn.metrics import make_scorer

def compute_penalty(true, predicted):
    indices = {{"fault": 0, "idle": 1, "run": 2}}
    pairs = zip(true, predicted)
    return np.mean([{PENALTIES.tolist()}[indices[left]][indices[right]] for left, right in pairs])

penalty = make_scorer(compute_penalty, greater_is_better=False)
failing = make_scorer(lambda true, predicted: 1 / 0)
undefined = make_scorer(lambda true, predicted: np.nan)
"""
NUMBERS = PRESS_TASK | {"auxiliary": None}


@pytest.fixture(autouse=True)
def _enter_project(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    (project / "mine.py").write_text(SCORER_SOURCE)


def write_pump(project, **changes):
    return write_project(project, PUMP_TASK | changes, make_shifts(), make_shifts(6, seed=1))


def train(name="good", **settings):
    return api.cv(name=name, preset="ridge", folds=2, settings=settings)


def export_oof(project):
    project.run("export", "good", "--out=export")
    return project.read_table("export/oof.csv")


def get_probabilities(oof, prefix="final_state="):
    return oof.select(name for name in oof.columns if name.startswith(prefix)).to_numpy()


def test_metrics_of_numbers_rescore_a_run_with_their_weights(project):
    write_project(project, NUMBERS, make_cycles(), make_cycles(6, seed=1))
    train()
    oof = export_oof(project).join(make_cycles().select("key", "noise"), "key")
    labeled = [oof.drop_nulls(name) for name in ("force", "torque")]
    arrays = [
        (rows[name], rows[f"final_{name}"], rows["noise"])
        for name, rows in zip(("force", "torque"), labeled, strict=True)
    ]

    def compute_mean(function):
        return np.mean([function(y, values, sample_weight=w) for y, values, w in arrays])

    labels, values, weights = np.concatenate(arrays, axis=1)
    expected_scores = {
        "pooled_rmse": metrics.root_mean_squared_error(labels, values, sample_weight=weights),
        "r2": compute_mean(metrics.r2_score),
        "neg_mean_squared_error": -compute_mean(metrics.mean_squared_error),
    }
    for name, expected in expected_scores.items():
        write_project(
            project,
            NUMBERS | {"metric": name, "score_weight": "noise"},
            make_cycles(),
            make_cycles(6, seed=1),
        )
        for result in (project.run_json("score"), project.run_json("runs")[0]):
            assert result["final_score"] == result[f"final_{name}"] == pytest.approx(expected)
            assert result["greater_is_better"] == (name != "pooled_rmse")
            assert result["mae"] == pytest.approx(compute_mean(metrics.mean_absolute_error))
        assert project.run_json("ensemble")["score"] == pytest.approx(expected)


@pytest.mark.parametrize("dropped_names", [[], ["noise"]], ids=["answers", "test table"])
def test_a_file_is_scored_with_weights_from_the_answers_or_the_test_table(project, dropped_names):
    answers = make_cycles(6, seed=1)
    keys = NUMBERS | {"targets": ["force"], "scored": None, "score_weight": "noise"}
    write_project(project, keys, make_cycles(), answers)
    submission = answers.select("key", force=pl.col("force") + pl.col("noise"))
    score = api.score_file(submission, answers.drop(dropped_names))
    assert score.mae == pytest.approx((1 * 1 + 2 * 2) / (1 + 2))


def test_metrics_of_classes_and_the_confusion_matrix(project):
    write_pump(project)
    result = train()
    oof = export_oof(project).drop_nulls("state")
    labels, probabilities = oof["state"].to_numpy(), get_probabilities(oof)
    predicted = np.array(STATES)[probabilities.argmax(axis=1)]
    assert result.score.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    (confusion,) = result.score.confusion
    assert confusion.counts == metrics.confusion_matrix(labels, predicted).tolist()
    assert confusion.recall == pytest.approx(metrics.recall_score(labels, predicted, average=None))
    assert "precision" in project.run("score").stdout

    expected_scores = {
        "f1_macro": metrics.f1_score(labels, predicted, average="macro"),
        "neg_log_loss": -metrics.log_loss(labels, probabilities),
        "roc_auc_ovr": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
    }
    for name, expected in expected_scores.items():
        score = api.score(task=PUMP_TASK | {"metric": name})
        assert score.final_score == pytest.approx(expected, rel=1e-6)
        assert "mae" not in score.values


def test_a_metric_scores_the_targets_of_its_kind_and_shows_no_undefined_value(project):
    keys = PUMP_TASK | {"targets": ["power", "alarm"], "metric": "roc_auc", "by": {"own": "copy"}}
    write_project(project, keys, make_shifts().with_columns(copy="alarm"), make_shifts(6, seed=1))
    result = train()
    oof = export_oof(project)
    expected = metrics.roc_auc_score(oof["alarm"], oof["final_alarm=yes"])
    assert result.score.get_titled_values() == {"roc_auc of alarm": pytest.approx(expected)}
    assert result.score.mae == pytest.approx((oof["power"] - oof["final_power"]).abs().mean())
    assert [row["score"] for row in result.score.by_own] == [None, None]
    train("other", penalty=10)
    comparison = project.run_json("compare", "good", "other")
    assert [row["final"]["mean"] for row in comparison["others"][0]["by_own"]] == [None, None]


def test_a_penalty_matrix_ranks_compares_blends_and_decides(project):
    write_pump(project, metric="mine.py:penalty")
    result = train()
    train("poor", penalty=1000)
    oof = export_oof(project).drop_nulls("state")
    labels = np.searchsorted(STATES, oof["state"].to_numpy())
    probabilities = get_probabilities(oof)
    expected = PENALTIES[labels, (probabilities @ PENALTIES).argmin(axis=1)].mean()
    assert result.score.final_score == pytest.approx(expected)
    assert result.score.greater_is_better is False

    assert [summary.name for summary in api.runs()] == ["good", "poor"]
    assert api.compare("good", "poor").others[0].after.mean > 0
    assert api.ensemble().score <= expected + 1e-12
    assert api.importance("good").features[0].final.mean > 0

    assert api.score("good").constant_score is not None
    (project / "mine.py").write_text(SCORER_SOURCE.replace("[0, 9, 9]", "[0, 1, 1]"))
    assert api.score("good").constant_score is None  # It was fitted for other penalties.


def test_predictors_follow_a_changed_metric_and_a_saved_one_runs_no_scorer(project, monkeypatch):
    write_pump(project)
    train()
    write_pump(project, metric="mine.py:penalty")
    ensemble = api.ensemble(save="best.vent")
    predictions = api.load("good").predict("data/test.csv", probabilities=True)
    decisions = (get_probabilities(predictions, "state=") @ PENALTIES).argmin(axis=1)
    expected = np.array(STATES)[decisions].tolist()
    assert predictions["state"].to_list() == ensemble.submission["state"].to_list() == expected

    (project / "task.toml").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "other-user"))
    assert api.load("good").predict("data/test.csv")["state"].to_list() != expected
    assert api.load("best.vent").predict("data/test.csv")["state"].to_list() == expected


def test_a_stored_scorer_needs_trust(project, monkeypatch):
    write_pump(project, metric="mine.py:penalty")
    expected = train().score.score
    (project / "task.toml").unlink()
    (project / "mine.py").unlink()
    assert api.score("good").score == expected
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "other-user"))
    with pytest.raises(UntrustedCodeError):
        api.score("good")
    assert api.ensemble(runs=["good"], trust_code=True).score == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"metric": "f1_marco"}, "f1_macro"),
        ({"metric": "r2"}, "every target is a class"),
        ({"metric": "accuracy", "targets": ["power"]}, "every target is a number"),
        ({"metric": "f1"}, "multiclass"),
        ({"metric": "mine.py:failing"}, "ZeroDivisionError"),
        ({"metric": "mine.py:undefined"}, "returned nan"),
        ({"metric": "mine.py:compute_penalty"}, "make_scorer"),
        ({"metric": "mine.py:penalty", "score_weight": "tick"}, "sample_weight"),
    ],
    ids=str,
)
def test_an_unusable_metric_is_rejected_before_training(project, changes, text):
    error = write_pump(project, **changes).run_expecting_error("cv", *RIDGE_OPTIONS)
    assert isinstance(error, TaskError)
    assert text in str(error)
    assert not list(project.directory.glob("work/runs/*/run.json"))
