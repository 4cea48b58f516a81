"""Runs the examples of the docs in order, with a minimal network for the preset's."""

import re
import shlex

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_percentage_error
from support import REPOSITORY, RIDGE_OPTIONS, TINY_SETTINGS
from tasks import (
    OUTPUTS,
    PUMP_TASK,
    STATES,
    TOY_SETTINGS,
    make_shifts,
    write_press_project,
    write_project,
    write_pump_project,
    write_rig_project,
)

from vent import api
from vent.models.metrics import METRICS, MeanMetric
from vent.models.registry import ESTIMATORS
from vent.runtime.errors import SettingError

EXAMPLE_PATTERN = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)


def read_examples(page):
    return EXAMPLE_PATTERN.findall((REPOSITORY / "docs" / page).read_text())


@pytest.fixture
def run_page(monkeypatch):
    """Return a function that runs a page in a project, and returns its Python variables."""
    original_cv = api.cv

    def run_page(page, project, network_settings):
        def run_fast_cv(*tables, settings=None, **options):
            if not tables:  # It opens a finished run.
                return original_cv(**options)
            options = {"folds": 2, "preset": "small"} | options
            settings = network_settings | {"epochs": 1, "match_inputs": False} | (settings or {})
            return original_cv(*tables, settings=settings, **options)

        monkeypatch.setattr(api, "cv", run_fast_cv)
        monkeypatch.chdir(project.directory)
        namespace = {"__name__": "__main__"}
        for language, filename, text in read_examples(page):
            if filename:
                (project / filename).write_text(text)
            elif language == "csv":
                assert (
                    text.splitlines()[0].split(",") == project.read_table("data/train.csv").columns
                )
            elif language == "python":
                exec(text, namespace)
            else:
                for _, *arguments in map(shlex.split, text.splitlines()):
                    project.run(*arguments, *build_fast_options(arguments, network_settings))
        return namespace

    return run_page


def build_fast_options(arguments, network_settings):
    """Return the options that shorten training, unless it takes another run's recipe."""
    if arguments[0] != "cv" or "--pseudo-labels" in arguments:
        return []
    if any(argument.startswith("estimator=") for argument in arguments):
        return ["--folds=2"]
    if "trees" in arguments:
        return ["--folds=2", "--set=rounds=40"]
    settings = dict(network_settings)
    if "--recipe" in arguments:  # Its own block stays, and one stage is faster to trace.
        del settings["block"]
        settings["match_inputs"] = False
    folds = [] if {"--folds", "--folds-from"} & set(arguments) else ["--folds=2"]
    setting_options = [f"--set={key}={value}" for key, value in settings.items()]
    return ["--preset=small", "--epochs=1", *folds, *setting_options]


def test_your_own_table(project, run_page):
    (write_press_project(project) / "task.toml").unlink()
    namespace = run_page("tasks.md", project, TOY_SETTINGS)
    submission = project.read_table("submission.csv")
    assert submission.columns == ["key", *OUTPUTS]
    predictions = project.read_table("predictions.csv")
    np.testing.assert_allclose(predictions.drop("key"), submission.drop("key"), rtol=1e-4)
    oof = namespace["outcome"].oof
    error = (oof["prediction"] - oof["force"]).abs().mean()
    assert namespace["outcome"].score.final_mae == pytest.approx(error)


def test_long_recordings(project, run_page):
    (write_rig_project(project) / "task.toml").unlink()
    response = run_page("recordings.md", project, TOY_SETTINGS)["response"]
    assert response.columns == ["time", "speed"]
    assert response["speed"].is_finite().sum() == 3000
    assert len(project.run_json("runs")) == 2


def test_classes(project, run_page):
    train, answers = (make_shifts(seed=seed).drop("alarm", "power") for seed in (0, 1))
    (write_project(project, PUMP_TASK, train, answers) / "task.toml").unlink()
    alarms = run_page("classes.md", project, {})["alarms"]
    submission = project.read_table("submission.csv")
    assert (submission["state"] == answers["state"]).mean() > 0.8
    assert project.read_table("predictions.csv")[["key", "state"]].equals(submission)
    assert (alarms.join(answers, "key")["state_right"] == "fault").mean() > 0.5
    scores = {run["name"]: run["score"] for run in project.run_json("runs")}
    assert scores["copy"] == pytest.approx(scores["trees"])


def test_trees(project, run_page):
    run_page("trees.md", write_rig_project(project), {})
    assert {run["preset"] for run in project.run_json("runs")} == {"trees", "sklearn"}
    errors = project.read_table("submission.csv") - project.read_table("data/answers.csv").drop(
        "volts"
    )
    assert errors["speed"].abs().mean() < 0.4


def test_your_own_ideas(simulated_project, run_page):
    namespace = run_page("ideas.md", simulated_project, TINY_SETTINGS | {"block": "convolution"})
    runs = {run["name"]: run for run in simulated_project.run_json("runs")}
    trained_names = {"air", "gru", "cell", "mixed", "pseudo", "final", "ours"}
    assert set(runs) == trained_names | {"theirs", "array", "stack"}
    assert len({runs[name]["mae"] for name in ("air", "mixed", "pseudo")}) == 3
    assert runs["theirs"]["mae"] == pytest.approx(runs["gru"]["mae"])
    expected_mae = np.abs(namespace["held_out"] - namespace["y"].to_numpy()).mean()
    assert runs["stack"]["mae"] == pytest.approx(expected_mae)

    stored = simulated_project.read_predictions("air", "assisted-*.npz")[0]["prediction"]
    scored = simulated_project.read_table("data/test.csv")["u_out"].to_numpy().reshape(10, 80) == 0
    keras_predictions = namespace["pressure"].reshape(10, -1)
    np.testing.assert_allclose(
        keras_predictions[scored[:, : keras_predictions.shape[1]]], stored, atol=1e-3
    )


def test_your_own_scorer(project, run_page):
    run_page("metrics.md", write_pump_project(project, metric="costs.py:cost"), {})
    project.run("cv", "--name=run", *RIDGE_OPTIONS)
    oof = api.cv(name="run").oof.drop_nulls("state")
    probabilities = oof.select(f"final_state={state}" for state in STATES).to_numpy()
    predicted = np.array(STATES)[(probabilities * [9, 1, 1]).argmax(axis=1)]
    labels = oof["state"].to_numpy()
    expected = np.mean((labels != predicted) * np.where(labels == "fault", 9, 1))
    assert project.run_json("score")["score"] == pytest.approx(expected)


def test_the_example_metric_and_estimator_work_together(project, monkeypatch):
    namespace = {"np": np, "MeanMetric": MeanMetric}
    for language, _, source in read_examples("architecture.md"):
        if language == "python":
            exec(source, namespace)
    monkeypatch.setitem(METRICS, "mape", namespace["MAPE"])
    ESTIMATORS.append(namespace["ConstantEstimator"])
    try:
        write_rig_project(project, metric="mape")
        result = project.run_json("cv", "--preset=constant", "--set=quantile=0.7")
        project.run("export", result["run"], "--out=export")
        assert project.run_json("ensemble")["mape"] == pytest.approx(result["mape"])
        parent_option = f"--from={result['run']}"
        assert project.run_expecting_error("cv", parent_option).run_name == result["run"]
        assert isinstance(project.run_expecting_error("tune", "--preset=constant"), SettingError)
    finally:
        ESTIMATORS.pop()
    oof = project.read_table("export/oof.csv")
    expected = mean_absolute_percentage_error(oof["speed"], oof["prediction"])
    assert result["mape"] == pytest.approx(expected)
