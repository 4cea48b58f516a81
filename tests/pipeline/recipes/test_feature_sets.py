"""The features of a user's table: encoding, isolation from the targets, and causality."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from tasks import OUTPUTS, PRESS_TASK, RIG_TASK, make_cycles, make_recording, write_project

from vent import api
from vent.runtime.errors import FeatureError, UserCodeError

VOLTS = pl.col("volts")


def test_numeric_categorical_and_boolean_inputs_are_encoded(tmp_path):
    table = make_cycles().with_columns(
        alloy=pl.when(pl.int_range(pl.len()) > 0).then("alloy"),
        heat=pl.col("heat").fill_null(-999),
        is_active=pl.col("drive") > 0,
    )
    task = PRESS_TASK | {"inputs": ["heat", "alloy", "is_active"], "scored": None}
    frame = api.features(table, task=task, work=tmp_path)[0].frame()

    heat = table["heat"].to_numpy()
    missing_mask = heat == -999
    scaled_heat = (heat - np.median(heat[~missing_mask])) / heat[~missing_mask].std()
    np.testing.assert_allclose(frame["heat"], np.where(missing_mask, 0, scaled_heat), atol=1e-6)
    np.testing.assert_array_equal(frame["heat=(empty)"], missing_mask)
    np.testing.assert_array_equal(frame["alloy=zinc"], table["alloy"].eq_missing("zinc"))
    np.testing.assert_array_equal(frame["alloy=(empty)"], np.arange(len(table)) == 0)
    assert abs(np.corrcoef(frame["is_active"], table["is_active"])[0, 1]) == pytest.approx(1)
    np.testing.assert_array_equal(np.isnan(frame["torque"].to_numpy()), table["torque"] == -999)


def test_features_are_independent_of_the_targets_and_their_copies(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    target_copies = {"force_right": pl.col("force"), "Torque (Nm)": pl.col("torque")}
    parts = [
        "inputs",
        lambda frame: frame.fillna(0),
        [pl.col(pl.Float64).fill_null(0).name.suffix("!")],
    ]
    feature_frames = []
    for table in (make_cycles(), make_cycles().with_columns(pl.col(OUTPUTS).reverse())):
        train = table.with_columns(**target_copies)
        write_project(project, PRESS_TASK, train, make_cycles(6, seed=1))
        (project / "data/test.csv").unlink()
        features, _ = api.features(settings={"features": parts})
        feature_frames.append(features.frame().drop(OUTPUTS))
    assert {"noise", "noise!"} <= set(feature_frames[0].columns)
    assert_frame_equal(*feature_frames)


@pytest.mark.parametrize(
    "part",
    [[pl.col("wear").alias("leak")], lambda frame: frame.assign(leak=frame["wear"])],
    ids=["polars", "pandas"],
)
def test_part_that_reads_a_target_is_rejected(part, tmp_path):
    with pytest.raises(UserCodeError, match="wear"):
        api.features(make_cycles(), task=PRESS_TASK, settings={"features": [part]}, work=tmp_path)


def test_parts_read_string_columns_and_each_sequence_in_order(tmp_path):
    table = make_cycles().with_columns(day=pl.date(2023, 12, 27) + pl.duration(days=pl.col("tick")))
    table.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "train.csv")
    is_op2 = pl.col("operator") == "op2"
    part = [api.lag("drive", 2).alias("lag"), is_op2.alias("is_op2")]
    task = PRESS_TASK | {"order": "day", "scored": None}
    features, _ = api.features(
        tmp_path / "train.csv", task=task, settings={"features": [part]}, work=tmp_path / "work"
    )
    expected_lag = pl.col("drive").shift(2, fill_value=0).over("cycle")
    expected = table.select("key", lag=expected_lag, is_op2=is_op2)
    assert_frame_equal(features.frame().select(expected.columns), expected, check_dtypes=False)


@pytest.mark.parametrize(
    "noncausal_part",
    [
        [api.lag(VOLTS, -1).alias("lookahead")],
        [api.lag(VOLTS, -300).alias("lookahead")],
        [(VOLTS - VOLTS.mean()).alias("lookahead")],
        [(pl.col("time") / pl.col("time").max()).alias("lookahead")],
        [VOLTS.rolling_mean(5, center=True, min_samples=1).alias("lookahead")],
        lambda frame: frame.assign(lookahead=frame["nullable"].interpolate().fillna(0)),
        lambda frame: frame.assign(lookahead=frame["volts"][::-1].cumsum()),
    ],
    ids=["lead 1", "lead 300", "mean", "maximum", "centered", "interpolated", "reversed"],
)
def test_causal_task_rejects_a_noncausal_feature(noncausal_part, tmp_path):
    causal_part = [api.lag(VOLTS, 3).alias("lag"), api.running_sum(VOLTS).alias("total")]
    # A pandas part returns its input columns too, and a feature must have no nulls.
    dropped_names = ["nullable"] if callable(noncausal_part) else []
    settings = {"features": [causal_part, noncausal_part], "drop": dropped_names}
    table = make_recording().with_columns(nullable=pl.when(VOLTS > -2).then(VOLTS))
    noncausal_task = RIG_TASK | {"causal": False}
    features, _ = api.features(table, task=noncausal_task, settings=settings, work=tmp_path)
    assert "lookahead" in features.names
    with pytest.raises(FeatureError, match=r'"lookahead"\]') as exception_info:
        api.features(table, task=RIG_TASK, settings=settings, work=tmp_path)
    assert exception_info.value.features == ["lookahead"]
