"""The default network clips inputs to their training range, and preserves target precision."""

import numpy as np
import polars as pl
import pytest
from tasks import TOY_SETTINGS

from vent import api
from vent.runtime.errors import DistributionShiftError

TASK = {"sequence": "sequence", "order": "time", "inputs": ["x", "z"], "targets": ["y"]}
CV_ARGUMENTS = {"folds": 2, "preset": "small", "settings": TOY_SETTINGS | {"epochs": 6}}
ROW_INDEX = pl.int_range(pl.len())


def make_table(sequence_count=40, seed=0, step_count=20):
    """Return a table with inputs `x` and `z` uniform in [1, 2), and the target `y` = 3 `x`."""
    x, z = np.random.default_rng(seed).uniform(1, 2, (2, sequence_count * step_count))
    sequence_ids, times = np.divmod(np.arange(len(x)), step_count)
    return pl.DataFrame({"sequence": sequence_ids, "time": times, "x": x, "z": z, "y": 3 * x})


def replace_values(table, column_name, condition, value):
    """Return `table` with `value` in the rows of `column_name` that satisfy `condition`."""
    expression = pl.when(condition).then(value).otherwise(column_name)
    return table.with_columns(expression.alias(column_name))


TRAIN = make_table()
TEST = make_table(10, seed=1).drop("y")


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """A workspace with the Keras run `baseline`."""
    directory = tmp_path_factory.mktemp("bounded")
    api.cv(TRAIN, task=TASK, name="baseline", work=directory, **CV_ARGUMENTS)
    return directory


@pytest.fixture(scope="module")
def predictor(work_directory):
    return api.load("baseline", work=work_directory)


@pytest.mark.parametrize(
    ("outlier", "bound"),
    [(1e9, 2.1), (-1e25, 0.9), (0, 0.9)],  # `x` is between 1 and 2 in training.
)
def test_outlier_is_clipped_a_tenth_beyond_the_training_range(outlier, bound, predictor):
    actual = predictor.predict(replace_values(TEST, "x", ROW_INDEX % 7 == 0, outlier))
    expected = predictor.predict(replace_values(TEST, "x", ROW_INDEX % 7 == 0, bound))
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)


def test_each_fold_is_bounded_by_its_own_training_rows(tmp_path):
    """Only sequence 0 has an outlier and a null input, and one fold does not train on it."""
    is_anomalous = pl.col("sequence") == 0
    train = replace_values(TRAIN, "x", is_anomalous, 1e6)
    train = replace_values(train, "z", is_anomalous, None)
    predictions = api.cv(train, task=TASK, work=tmp_path, **CV_ARGUMENTS).oof["prediction"]
    assert predictions.is_between(3 - 0.3, 6 + 0.3).all()


def test_saved_keras_model_contains_the_bounds(predictor, work_directory):
    import keras

    table = replace_values(TEST, "x", ROW_INDEX == 3, 1e9)
    model_inputs = predictor.inputs(table)
    model_paths = work_directory.glob("runs/baseline/fold-*/model.keras")
    fold_outputs = [keras.saving.load_model(path)(model_inputs)[1] for path in model_paths]
    actual = np.mean([np.asarray(output) for output in fold_outputs], axis=0).ravel()
    np.testing.assert_allclose(actual, predictor.predict(table)["y"], atol=1e-4)


def test_training_outlier_does_not_distort_the_scaling(tmp_path):
    train = replace_values(TRAIN, "x", ROW_INDEX == 5, 1e12)
    constant_model_mae = (TRAIN["y"] - TRAIN["y"].median()).abs().mean()
    result = api.cv(train, task=TASK, work=tmp_path, **CV_ARGUMENTS)
    assert result.score.mae < constant_model_mae / 2


def test_out_of_range_rows_are_counted_and_flagged(predictor, capsys):
    table = TEST.with_columns(pl.col("x", "z").clip(1.1, 1.9))
    table = replace_values(table, "x", ROW_INDEX.is_in([4, 9]), 50)
    table = replace_values(table, "z", ROW_INDEX.is_in([9, 30]), 0)
    flags = predictor.predict(table.reverse(), flags=True)["out_of_range"].reverse()
    flags_by_row = {row_index: flag for row_index, flag in enumerate(flags) if flag}
    assert flags_by_row == {4: "x", 9: "x z", 30: "z"}
    assert "3 of 200" in capsys.readouterr().err


@pytest.mark.parametrize("value", [pl.col("x") * 1000, pl.col("x") / 1000, pl.lit(None, float)])
def test_predictions_of_a_sequence_are_independent_of_other_sequences(value, predictor):
    table = replace_values(TEST, "x", pl.col("sequence") == 0, value)
    expected = predictor.predict(table.filter(sequence=0))
    actual = predictor.predict(table).filter(sequence=0)
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("test", "has_score"),
    [
        (TEST, True),
        (make_table(3, seed=2, step_count=200).drop("y"), True),
        (TEST.with_columns(pl.col("time") * 5), False),
        (TEST.with_columns(pl.col("time") + 100 * (pl.col("time") // 10)), False),
        (replace_values(TEST, "x", ROW_INDEX % 5 != 0, None), False),
        (TEST.with_columns(pl.col("x") + 0.8), False),
        (TEST.with_columns(pl.col("x") * 0), False),
    ],
    ids=["unshifted", "longer", "lower rate", "gaps", "mostly null", "offset", "constant"],
)
def test_score_is_reported_only_without_distribution_shift(test, has_score, tmp_path):
    api.cv(TRAIN, task=TASK, work=tmp_path, folds=2, preset="ridge")
    result = api.ensemble(TRAIN, test, task=TASK, work=tmp_path)
    assert (result.mae is not None) == has_score


def test_target_offset_does_not_affect_the_error(work_directory, tmp_path):
    offset = 1e11  # far above the precision of float32
    train = TRAIN.with_columns(pl.col("y") + offset)
    actual_mae = api.cv(train, TEST, task=TASK, work=tmp_path, **CV_ARGUMENTS).score.mae
    assert actual_mae == pytest.approx(api.score("baseline", work=work_directory).mae, rel=0.05)
    predictor_path = tmp_path / "offset.vent"
    result = api.ensemble(train, TEST, task=TASK, work=tmp_path, save=predictor_path)
    assert result.mae == pytest.approx(actual_mae)
    assert result.submission["y"].n_unique() > 190
    np.testing.assert_allclose(
        api.predict(predictor_path, TEST)["y"] - offset, result.submission["y"] - offset, atol=1e-4
    )


def test_custom_head_does_not_diverge_if_the_initial_labels_are_zero(tmp_path):
    import keras

    head = api.Head(lambda x, target_count, recipe: 1000 * keras.layers.Dense(target_count)(x))
    train = make_table(120).with_columns(y=5000.0 * (pl.col("sequence") >= 60))
    settings = TOY_SETTINGS | {"epochs": 2, "head": head}
    result = api.cv(train, task=TASK, work=tmp_path, folds=2, preset="small", settings=settings)
    assert result.run.finished


def test_training_outlier_does_not_mask_distribution_shift(tmp_path):
    train = replace_values(TRAIN, "x", ROW_INDEX == 5, 9999)
    arguments = {"task": TASK, "work": tmp_path}
    api.cv(train, folds=2, preset="ridge", **arguments)
    assert api.ensemble(train, TEST, **arguments).mae > 0
    assert api.ensemble(train, TEST.with_columns(pl.col("x") + 3), **arguments).mae is None
    with pytest.raises(DistributionShiftError, match="trust_units"):
        api.ensemble(train, TEST.with_columns(pl.col("x") * 100), **arguments)
