"""A run or a cache is reused only if nothing that it could depend on has changed."""

import re

import numpy as np
import polars as pl
import pytest

from vent import api
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError, RunError

TASK = {"sequence": "sequence", "inputs": ["x", "leak"], "targets": ["y"]}
TRAINING_OPTIONS = {"folds": 2, "preset": "ridge"}


def make_table(seed, row_count=400):
    """Return sequences of 20 steps, in which the input `leak` equals the target."""
    x, y = np.random.default_rng(seed).normal(size=(2, row_count))
    sequence_ids = np.arange(row_count) // 20 + 100 * seed
    return pl.DataFrame({"sequence": sequence_ids, "x": x, "leak": y, "y": y})


TRAIN = make_table(0)
TEST = make_table(1).drop("y")


@pytest.fixture
def work_directory(tmp_path):
    """A workspace with the run `leaking`."""
    api.cv(TRAIN, TEST, task=TASK, name="leaking", work=tmp_path / "work", **TRAINING_OPTIONS)
    return tmp_path / "work"


@pytest.mark.parametrize(
    ("key", "value"), [("inputs", ["x"]), ("causal", True), ("validation", "blocks")]
)
def test_automatic_selection_excludes_runs_that_violate_the_task(
    key, value, work_directory, tmp_path
):
    options = {"task": TASK | {key: value}, "work": work_directory}
    with pytest.raises(api.VentError, match=f"`{key}`"):
        api.ensemble(TRAIN, TEST, **options)
    with pytest.raises(RunError, match=f"`{key}`") as error_info:
        api.cv(TRAIN, TEST, pseudo_labels="leaking", **options)
    assert error_info.value.run_name == "leaking"
    settings = {"penalty": 10, "context": 2}  # so that this run scores worse than `leaking`
    api.cv(TRAIN, TEST, name="allowed", settings=settings, **options, **TRAINING_OPTIONS)
    assert api.ensemble(TRAIN, TEST, **options).runs == ["allowed"]
    page = api.report(train=TRAIN, test=TEST, out=tmp_path / "report.html", **options).read_text()
    assert re.findall(r"is the median of (\w+),", page) == ["allowed"]


def test_a_changed_metric_rescores_a_run_without_retraining(work_directory):
    options = {"task": TASK | {"metric": "rmse"}, "work": work_directory}
    result = api.cv(TRAIN, TEST, name="leaking", **options)
    residuals = result.oof["prediction"] - result.oof["y"]
    expected = pytest.approx((residuals**2).mean() ** 0.5, rel=1e-4)
    assert result.score.score == expected
    assert api.ensemble(TRAIN, TEST, **options).rmse == expected
    assert api.score("leaking", **options).metric == "rmse"
    assert [summary.rmse for summary in api.runs(**options)] == [expected]
    assert api.compare("leaking", "leaking", **options).rmse == expected


@pytest.mark.parametrize(
    "feature",
    [pl.col("valve").rank().over("sequence"), pl.col("valve") * (pl.col("step") > 1100)],
    ids=["only its rank", "only after the probe's steps"],
)
def test_cached_predictions_depend_on_every_column_that_code_can_read(feature, tmp_path):
    train = make_table(0, 2400).with_columns(pl.col("sequence") // 60, valve=pl.col("x").reverse())
    settings = {"features": ["inputs", [feature.alias("feature")]]}
    options = {"task": TASK, "work": tmp_path}
    test = train.drop("y")
    run = api.cv(train, test, settings=settings, **options, **TRAINING_OPTIONS).run
    modified_test = test.with_columns(-pl.col("valve"))
    submission = api.ensemble(train, modified_test, **options).submission
    assert submission.equals(api.predict(run, modified_test))
    assert not submission.equals(api.predict(run, test))


def test_a_refit_requires_the_extra_labels_of_its_template(tmp_path):
    options = {"task": TASK, "work": tmp_path / "work"}
    extra_path = tmp_path / "extra.csv"
    make_table(2).write_csv(extra_path)
    file_run = api.cv(TRAIN, extra=extra_path, **options, **TRAINING_OPTIONS).run
    assert api.fit(TRAIN, like=file_run, seeds=1, **options).run.record.extra.sequences == 20
    make_table(3).write_csv(extra_path)
    frame_run = api.cv(TRAIN, extra=make_table(4), **options, **TRAINING_OPTIONS).run
    for template in (file_run, frame_run):
        with pytest.raises(DataError) as error_info:
            api.fit(TRAIN, like=template, seeds=1, **options)
        assert error_info.value.source == template.record.extra.source


@pytest.mark.parametrize(("window", "expected_context"), [(256, 96), (300, 96), (128, 32)])
def test_only_a_shorter_window_shortens_the_context(window, expected_context):
    recipe = KerasRecipe(window=256, context=96)
    recipe = Task.from_keys(TASK).apply_settings(recipe, {"window": window})
    assert recipe.context == expected_context
