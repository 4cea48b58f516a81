"""Boosted trees: what they learn, what they may not read, and how a damaged model is refused."""

import contextlib
import os
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Project
from tasks import (
    STATES,
    make_cycles,
    make_recording,
    make_shifts,
    write_press_project,
    write_pump_project,
    write_rig_project,
)

from vent import api
from vent.models.events import WeightShapeError
from vent.models.registry import ESTIMATORS, collect_presets
from vent.models.row_estimators.boosting import import_lightgbm, select_validation_rows
from vent.models.row_estimators.trees import TreesEstimator
from vent.pipeline.prediction.loaded_models import LoadedModels
from vent.runtime.errors import RunError
from vent.storage.records import serialize_arrays


def train_trees(project, rounds=30, **arguments):
    recipe = {"rounds": rounds, "learning_rate": 0.3, "feature_fraction": 1}
    with contextlib.chdir(project.directory):
        result = api.cv(preset="trees", folds=2, recipe=recipe, work=project / "work", **arguments)
        return result, result.oof


@pytest.fixture(scope="module")
def rig_run(tmp_path_factory):
    return train_trees(write_rig_project(Project(tmp_path_factory.mktemp("rig"))))[0].run


@pytest.fixture(scope="module")
def rig_predictor(rig_run):
    return api.load(rig_run)


def test_trees_learn_from_earlier_steps(rig_predictor):
    recording = make_recording(200, seed=2)
    errors = rig_predictor.predict(recording.drop("speed"))["speed"] - recording["speed"]
    # No function of the current step alone has an RMSE below 1 / sqrt(3).
    assert (errors**2).mean() ** 0.5 < 0.35


@settings(max_examples=15)
@given(st.integers(1, 59), st.integers(0, 100), st.integers(0, 30))
def test_no_later_row_changes_a_causal_prediction(rig_predictor, cut, seed, later_count):
    recording = make_recording(90, seed=2).drop("speed")
    later = make_recording(90, seed=seed + 3).drop("speed")[cut : cut + later_count]
    expected = rig_predictor.predict(recording)[:cut]
    assert rig_predictor.predict(pl.concat([recording[:cut], later]))[:cut].equals(expected)


def test_held_out_labels_do_not_affect_their_predictions(project):
    _, oof = train_trees(write_press_project(project), name="original")
    is_held_out = pl.col("key").is_in(oof.filter(fold=0)["key"].to_list())
    project.update_table("data/train.csv", force=pl.when(is_held_out).then(0).otherwise("force"))
    _, changed_oof = train_trees(project, name="changed")
    for fold, is_same in ((0, True), (1, False)):
        predictions = [frame.filter(fold=fold)["prediction_force"] for frame in (oof, changed_oof)]
        assert predictions[0].equals(predictions[1]) == is_same


def test_rows_are_weighted_and_large_offsets_keep_their_digits(project):
    write_press_project(project, targets=["force"], auxiliary=None, inputs=["alloy"], group=None)
    is_noisy = pl.int_range(pl.len()).shuffle(0) % 2 == 0
    table = make_cycles().with_columns(noise=1 + 98 * is_noisy, force=1e9 + is_noisy)
    project.write_table("data/train.csv", table)
    _, oof = train_trees(project, rounds=1)
    assert oof["prediction"].mean() - 1e9 == pytest.approx(0.01, abs=0.005)


def test_mixed_targets_train_and_an_absent_class_has_probability_zero(project):
    write_pump_project(project, targets=["state", "alarm", "power"])
    state = pl.when(pl.col("shift") == 0).then(pl.lit("rare")).otherwise("state")
    project.update_table("data/train.csv", state=state)
    _, oof = train_trees(project, rounds=10)
    probabilities = oof.select(f"prediction_state={name}" for name in [*STATES, "rare"])
    assert probabilities.sum_horizontal().to_numpy() == pytest.approx(1)
    assert (oof.filter(shift=0)["prediction_state=rare"] == 0).all()
    assert oof["prediction_state=rare"].max() > 0
    assert ((oof["prediction_alarm=yes"] > 0.5) == (oof["alarm"] == "yes")).mean() > 0.8
    assert (oof["prediction_power"] - oof["power"]).abs().mean() < 25


def test_pseudo_labels_are_soft(project):
    # The input is constant, so the teacher predicts the frequencies; hard labels would skew them.
    write_pump_project(project, inputs=["flow"], targets=["alarm"], sequence="key", order=None)
    for role, seed in (("train", 0), ("test", 1)):
        shifts = make_shifts(seed=seed).with_columns(flow=1.0)
        project.write_table(f"data/{role}.csv", shifts if role == "train" else shifts.drop("alarm"))
    _, teacher_oof = train_trees(project, name="teacher")
    _, oof = train_trees(project, pseudo_labels="teacher")
    expected = teacher_oof["prediction_alarm=yes"].to_numpy()
    assert oof["prediction_alarm=yes"].to_numpy() == pytest.approx(expected, abs=1e-3)


@given(st.integers(0, 1000))
def test_round_count_is_validated_on_whole_sequences(seed):
    lengths = np.random.default_rng(seed).integers(1, 30, 100)
    starts = np.cumsum([0, *lengths])
    mask = select_validation_rows(np.arange(starts[-1]), starts)
    counts = np.add.reduceat(mask.astype(int), starts[:-1])
    assert ((counts == 0) | (counts == lengths)).all()
    assert 0.05 < mask.mean() < 0.4


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"(?s)Tree=3.*", ""),
        (r"(?s)Tree=3.*?(?=Tree=4)", ""),
        (r"max_feature_idx=\d+", "max_feature_idx=2"),
        (r"split_feature=\d+", "split_feature=99999"),
        (r"left_child=\S+", "left_child=0"),
        (r"right_child=\S+", "right_child=-999"),
        (r"leaf_value=\S+ ", "leaf_value="),
        (r"leaf_value=\S+", "leaf_value=nan"),
        (r"threshold=\S+", "threshold=x"),
        (r"decision_type=\d+", "decision_type=1"),
    ],
)
def test_damaged_text_is_refused(rig_run, pattern, replacement):
    weights = rig_run.read_weights(0)
    text = re.sub(pattern, replacement, weights["text_0"].tobytes().decode(), count=1)
    weights["text_0"] = np.frombuffer(text.encode(), np.uint8)
    with pytest.raises(WeightShapeError):
        LoadedModels(rig_run, []).estimator.load(weights)


@given(st.data())
def test_any_changed_byte_is_refused_or_harmless(rig_run, data):
    weights = rig_run.read_weights(0)
    content = weights["text_0"].copy()
    content[data.draw(st.integers(0, 4000))] = data.draw(st.sampled_from(b"\0\n =-.09e\xff"))
    estimator = LoadedModels(rig_run, []).estimator
    with contextlib.suppress(WeightShapeError):
        model = estimator.load(weights | {"text_0": content})
        features = np.zeros((1, len(rig_run.record.schema.names)), np.float32)
        assert np.isfinite(estimator.predict_matrix(model, features)).all()


def test_damaged_model_is_named_and_its_text_opens_in_lightgbm(project):
    import lightgbm

    result, _ = train_trees(write_rig_project(project), rounds=3, name="trees")
    directory = project / "work/runs/trees/fold-0"
    assert lightgbm.Booster(model_file=directory / "trees-0.txt").num_trees() == 3
    weights = result.run.read_weights(0)
    weights["text_0"] = weights["text_0"][:500]
    (directory / "weights.npz").write_bytes(serialize_arrays(weights))
    error = project.run_expecting_error("predict", "trees", "data/test.csv", "--out", "out.csv")
    assert isinstance(error, RunError)
    assert "fold-0 are damaged" in str(error)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_openmp_spin_count_is_lowered_unless_the_user_configured_it(
    monkeypatch, environment, expected
):
    import_lightgbm()
    monkeypatch.setattr(os, "environ", dict(environment))
    import_lightgbm()
    assert os.environ.get("GOMP_SPINCOUNT") == expected


def test_two_estimators_cannot_share_a_preset_name():
    ESTIMATORS.append(TreesEstimator)
    try:
        with pytest.raises(ValueError, match="preset 'trees'"):
            collect_presets()
    finally:
        ESTIMATORS.pop()
