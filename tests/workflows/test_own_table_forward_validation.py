"""Forward folds, the default if the test table follows the training table on a shared time axis."""

import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tasks import TOY_SETTINGS

from vent import api
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.schemes import needs_forward_folds
from vent.pipeline.validation.splitting import split_table
from vent.runtime.errors import FoldError, VentError
from vent.tables.sequence_reader import read_sequences

TASK = {"sequence": "stock", "order": "day", "inputs": ["signal"], "targets": ["gain"]}
# `context` is the default validation gap, and the default context is longer than these sequences.
RIDGE_ARGUMENTS = {"preset": "ridge", "settings": {"context": 0}}
KERAS_ARGUMENTS = {"preset": "small", "settings": TOY_SETTINGS | {"epochs": 2}}
DAY = pl.col("day")
STOCK = pl.col("stock")


def make_panel(stock_count=8, day_count=60, seed=0):
    """Return a table with one row for each stock and day."""
    rng = np.random.default_rng(seed)
    signal, noise = rng.normal(size=(2, stock_count * day_count))
    return pl.DataFrame(
        {
            "stock": np.arange(stock_count).repeat(day_count),
            "day": np.tile(np.arange(day_count), stock_count),
            "signal": signal,
            "gain": signal + noise,
        }
    )


PANEL = make_panel()
TRAIN = PANEL.filter(DAY < 48)
TEST = PANEL.filter(DAY >= 48).drop("gain")


def read_tables(train, test, task_keys=TASK):
    task = Task.from_keys(task_keys)
    return read_sequences(task, train, "required"), read_sequences(task, test, "ignored")


def convert_to_dates(table):
    return table.with_columns(day=pl.lit(datetime.date(2024, 1, 1)) + pl.duration(days=DAY))


@pytest.fixture
def project_arguments(tmp_path):
    """The arguments that select the task and an empty workspace."""
    return {"task": TASK, "work": tmp_path / "work"}


@pytest.fixture
def baseline(project_arguments):
    """The result of training the ridge run `forward`, which has three folds."""
    return api.cv(TRAIN, TEST, folds=3, name="forward", **project_arguments, **RIDGE_ARGUMENTS)


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (TRAIN, TEST, True),
        (TRAIN, TEST.with_columns(STOCK + 100), True),
        (TRAIN, PANEL.filter(DAY >= 44), True),
        (convert_to_dates(TRAIN), convert_to_dates(TEST).cast({"day": pl.String}), True),
        (
            PANEL.filter(20 + 4 * STOCK > DAY),
            PANEL.filter((DAY - 20 - 4 * STOCK).is_between(0, 5)),
            True,
        ),
        (TRAIN.filter(DAY < 10), PANEL.with_columns(STOCK + 100), False),
        (TRAIN, TRAIN.filter(DAY > 10).with_columns(STOCK + 100), False),
        (TRAIN.filter(stock=0), TEST.filter(stock=0), False),
        (TRAIN.with_columns(DAY + 48 * STOCK), TEST.with_columns(DAY + 999), False),
    ],
    ids=[
        "later days",
        "new stocks on later days",
        "overlapping history",
        "dates and strings",
        "cutoff per stock",
        "longer sequences",
        "new stocks on the same days",
        "single recording",
        "consecutive sequences",
    ],
)
def test_forward_folds_are_selected_for_a_later_table_on_a_shared_time_axis(train, test, expected):
    assert needs_forward_folds(*read_tables(train, test)) == expected


def test_unscored_history_in_the_test_table_does_not_prevent_forward_folds():
    train = TRAIN.with_columns(is_scored=True)
    test = PANEL.with_columns(is_scored=DAY >= 48)
    assert needs_forward_folds(*read_tables(train, test, TASK | {"scored": "is_scored"}))


def test_imported_predictions_may_omit_only_an_initial_period(project_arguments):
    def import_predictions(name, start_day):
        predictions = np.where(TRAIN["day"] >= start_day, TRAIN["signal"], np.nan)
        return api.import_run(name, TRAIN, TEST, oof=predictions, **project_arguments)

    assert import_predictions("three-periods", start_day=12).score.steps == 8 * 36
    with pytest.raises(VentError, match=r"376\b.*\b384"):
        import_predictions("one-day", start_day=47)


@given(
    seed=st.integers(0, 99),
    fold_count=st.integers(2, 5),
    gap=st.integers(0, 3),
    sample_fraction=st.floats(0.5, 1),
)
def test_each_fold_trains_only_on_steps_before_its_gap(seed, fold_count, gap, sample_fraction):
    table = make_panel(seed=seed).sample(fraction=sample_fraction, seed=seed)
    task = Task.from_keys(TASK | {"validation": "forward"})
    train = read_sequences(task, table, "required")
    folds = split_table(task, train, None, fold_count, gap)
    days = train["day"]
    step_folds = folds.get_step_folds(train)
    assert set(step_folds) == set(range(-1, fold_count))
    assert np.all(np.diff(step_folds[np.argsort(days)]) >= 0)
    for fold_index in range(fold_count):
        training_days = days[folds.build_training_mask(fold_index, train)]
        assert training_days.max(initial=-99) + gap < days[step_folds == fold_index].min()


@pytest.mark.parametrize(
    ("estimator_arguments", "fold_index", "scale"),
    [
        pytest.param(RIDGE_ARGUMENTS, 0, -1.0, id="ridge-0"),
        pytest.param(RIDGE_ARGUMENTS, 1, 0.0, id="ridge-1"),
        pytest.param(RIDGE_ARGUMENTS, 2, 1e6, id="ridge-2"),
        pytest.param(KERAS_ARGUMENTS, 1, 1e6, id="keras-1"),
    ],
)
def test_labels_after_a_cutoff_do_not_affect_that_folds_predictions(
    estimator_arguments, fold_index, scale, project_arguments
):
    arguments = {"folds": 3, "fold": fold_index, **project_arguments, **estimator_arguments}
    expected = api.cv(TRAIN, TEST, **arguments).oof
    is_after_cutoff = expected["day"].min() <= DAY
    corrupted_train = TRAIN.with_columns(
        gain=pl.when(is_after_cutoff).then(pl.col("gain") * scale + 3).otherwise("gain")
    )
    actual = api.cv(corrupted_train, TEST, **arguments).oof
    assert not actual["gain"].equals(expected["gain"])
    assert actual["prediction"].equals(expected["prediction"])


def test_initial_period_is_unscored_and_latest_labels_affect_the_submission(
    baseline, project_arguments
):
    oof = baseline.oof
    assert oof.group_by("fold").agg(DAY.min()).sort("fold")["day"].to_list() == [12, 24, 36]
    result = api.ensemble(TRAIN, TEST, "forward", **project_arguments)
    assert result.mae == pytest.approx((oof["prediction"] - oof["gain"]).abs().mean())
    assert result.oof.height == oof.height
    assert api.predict(baseline.run, TEST).equals(result.submission)

    modified_train = TRAIN.with_columns(pl.col("gain") + 50 * (DAY == 47))
    run = api.cv(modified_train, TEST, folds=3, **project_arguments, **RIDGE_ARGUMENTS).run
    assert not api.predict(run, TEST)["gain"].equals(result.submission["gain"])


def test_run_with_another_scheme_has_no_score_and_is_excluded_from_the_blend(project_arguments):
    api.cv(TRAIN, folds=2, name="groups", **project_arguments, **RIDGE_ARGUMENTS)
    assert api.ensemble(TRAIN, TEST, **project_arguments).mae is None
    api.cv(TRAIN, TEST, folds=2, name="forward", **project_arguments, **RIDGE_ARGUMENTS)
    result = api.ensemble(TRAIN, TEST, **project_arguments)
    assert (result.runs, list(result.left_out)) == (["forward"], ["groups"])
    assert result.mae > 0
    concurrent_test = TRAIN.drop("gain").with_columns(STOCK + 100)
    assert api.ensemble(TRAIN, concurrent_test, "forward", **project_arguments).mae is None


def test_later_extra_labels_do_not_affect_earlier_folds(project_arguments):
    extra = make_panel(seed=1).filter(DAY.is_between(24, 47)).with_columns(STOCK + 100)
    negated_extra = extra.with_columns(-pl.col("gain"))
    arguments = {"folds": 3, **project_arguments, **RIDGE_ARGUMENTS}
    expected = api.cv(TRAIN, TEST, extra=extra, **arguments).oof
    actual = api.cv(TRAIN, TEST, extra=negated_extra, **arguments).oof
    assert actual.filter(DAY < 36).equals(expected.filter(DAY < 36))
    assert not actual.filter(DAY >= 36).equals(expected.filter(DAY >= 36))


def test_every_command_accepts_a_forward_run(baseline, project_arguments, tmp_path):
    work_directory = project_arguments["work"]
    student = api.cv(TRAIN, TEST, pseudo_labels="forward", name="student", **project_arguments)
    assert student.oof["day"].equals(baseline.oof["day"])
    comparison = api.compare("forward", "student", train=TRAIN, **project_arguments)
    assert comparison.mae == pytest.approx(baseline.score.mae)
    assert api.importance("forward", train=TRAIN, work=work_directory).folds == 3
    report_path = tmp_path / "report.html"
    assert api.report(train=TRAIN, test=TEST, out=report_path, **project_arguments).exists()
    predictor_path = tmp_path / "blend.vent"
    result = api.ensemble(
        TRAIN, TEST, ["forward", "student"], method="hill", save=predictor_path, **project_arguments
    )
    assert api.predict(predictor_path, TEST).equals(result.submission)

    export_directory = tmp_path / "export"
    api.export_run("forward", TRAIN, TEST, out=export_directory, work=work_directory)
    paths = {"oof": export_directory / "oof.csv", "test_predictions": export_directory / "test.csv"}
    api.import_run("imported", TRAIN, TEST, column="final", **paths, **project_arguments)
    imported_result = api.ensemble(TRAIN, TEST, "imported", **project_arguments)
    assert imported_result.mae == pytest.approx(baseline.score.mae)


def test_gap_that_leaves_no_training_step_is_rejected_before_a_run_is_created(tmp_path):
    task = TASK | {"validation": "forward", "validation_gap": 40}
    with pytest.raises(FoldError, match="validation_gap"):
        api.cv(TRAIN, TEST, task=task, folds=2, work=tmp_path, **RIDGE_ARGUMENTS)
    assert not list(tmp_path.glob("runs/*"))
