"""Long recordings: windows, folds of contiguous blocks, and causal models."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Project
from tasks import RIG_TASK, TOY_OPTIONS, make_recording, write_project, write_rig_project

from vent import api
from vent.runtime.deadline import Deadline
from vent.runtime.errors import FoldError, SettingError

CONTEXT_LENGTH = 8
WINDOW_OPTIONS = ["--set=window=32", f"--set=context={CONTEXT_LENGTH}"]
KERAS_WINDOW_OPTIONS = [*TOY_OPTIONS, *WINDOW_OPTIONS]
RIDGE_WINDOW_OPTIONS = ["--preset=ridge", *WINDOW_OPTIONS]
BUILT_IN_BLOCKS = ["lstm", "lstm_ff", "lstm_attention", "recurrent", "convolution", "published"]


def compute_rmse(predictions, labels):
    return ((predictions - labels) ** 2).mean() ** 0.5


@pytest.fixture(scope="module")
def _rig_project(tmp_path_factory):
    project = write_rig_project(Project(tmp_path_factory.mktemp("rig")))
    result = project.run("cv", "--name=network", "--folds=3", "--epochs=30", *KERAS_WINDOW_OPTIONS)
    assert "contiguous blocks" in result.output
    project.run("cv", "--name=linear", "--folds=3", *RIDGE_WINDOW_OPTIONS)
    return project


@pytest.fixture
def rig_project(_rig_project, enter_copy):
    """The working directory's project, with the Keras run `network` and the ridge run `linear`."""
    return enter_copy(_rig_project)


def test_single_recording_has_contiguous_folds(rig_project):
    oof = api.cv(name="network").oof.sort("time")
    assert oof["fold"].to_list() == [0] * 200 + [1] * 200 + [2] * 200
    labels = make_recording()["speed"]
    rmse = compute_rmse(oof["prediction"], labels)
    assert api.score("network").final_rmse == pytest.approx(rmse)
    assert rmse < 0.4 * labels.std()


def test_saved_predictor_accepts_a_longer_recording(rig_project):
    rig_project.run("ensemble", "network", "--save", "rig.vent")
    recording = make_recording(5000, seed=2)
    rig_project.write_table("long.csv", recording.drop("speed"))
    rig_project.run("predict", "rig.vent", "long.csv", "--out", "predictions.csv")
    predictions = rig_project.read_table("predictions.csv")
    assert predictions["time"].equals(recording["time"])
    assert compute_rmse(predictions["speed"], recording["speed"]) < 0.4 * recording["speed"].std()


def test_compare_importance_and_report_accept_a_single_recording(rig_project):
    expected_difference = api.score("network").final_rmse - api.score("linear").final_rmse
    difference = rig_project.run_json("compare", "linear", "network")["others"][0]["after"]
    assert difference["mean"] == pytest.approx(expected_difference)
    assert difference["low"] < expected_difference < min(difference["high"], 0)
    assert rig_project.run_json("importance", "linear")["features"][0]["final"]["mean"] > 0.3
    rig_project.run("report")
    assert "speed" in (rig_project / "report.html").read_text()


def test_each_recording_is_divided_into_blocks_with_equal_label_counts(project):
    short_recording = make_recording(300, seed=0).with_columns(day=0)
    long_recording = make_recording(600, seed=1).with_columns(day=1)
    train = pl.concat([short_recording, long_recording])
    train = train.with_columns(speed=pl.when(pl.col("time") >= 1.5).then("speed"))
    write_project(project, RIG_TASK | {"sequence": "day"}, train, short_recording)
    project.run("cv", "--name=baseline", "--folds=3", *RIDGE_WINDOW_OPTIONS)
    project.run("export", "baseline", "--out", "export")
    labeled_steps = project.read_table("export/oof.csv").drop_nulls("speed")
    assert labeled_steps["fold"].to_list() == [*np.arange(3).repeat(50), *np.arange(3).repeat(150)]


def test_labels_of_a_block_and_its_context_do_not_affect_its_predictions(project):
    """The same holds for runs that are warm-started from it or use its pseudo-labels."""
    is_in_fold_1_or_context = pl.int_range(pl.len()).is_between(
        200 - CONTEXT_LENGTH, 400 + CONTEXT_LENGTH, closed="left"
    )
    corrupted_train = make_recording().with_columns(
        speed=pl.when(is_in_fold_1_or_context).then(pl.col("time") * 9).otherwise("speed")
    )
    original_project = Project(project / "original")
    corrupted_project = Project(project / "corrupted")
    for variant, train in [
        (original_project, make_recording()),
        (corrupted_project, corrupted_train),
    ]:
        write_project(variant, RIG_TASK, train, make_recording(200, seed=1))
        variant.run("cv", "--name=teacher", "--folds=3", "--epochs=2", *KERAS_WINDOW_OPTIONS)
        variant.run("cv", "--name=student", "--pseudo-labels=teacher")
        variant.run("cv", "--name=warm-start", "--from=student", "--pseudo-labels=student")
    for run_name in ("teacher", "student", "warm-start"):
        fold_pairs = zip(
            original_project.read_predictions(run_name),
            corrupted_project.read_predictions(run_name),
            strict=True,
        )
        is_equal = [left["prediction"].equals(right["prediction"]) for left, right in fold_pairs]
        assert is_equal == [False, True, False]


def expire_deadline_after(check_count, monkeypatch):
    """Make every `Deadline` expire after `check_count` reads of `remaining_seconds`."""
    remaining_checks = itertools.count(check_count, -1)

    def get_remaining_seconds(_deadline):
        return 1000 if next(remaining_checks) > 0 else 0

    monkeypatch.setattr(Deadline, "remaining_seconds", property(get_remaining_seconds))


def test_run_interrupted_within_an_epoch_resumes_exactly(project, monkeypatch):
    write_rig_project(project)
    options = ["--folds=2", "--epochs=6", *KERAS_WINDOW_OPTIONS]
    options += ["--set=dropout=0.1", "--set=steps_per_call=1"]
    project.run("cv", "--name=uninterrupted", *options)
    for check_count in (7, 12):
        with monkeypatch.context() as patch:
            expire_deadline_after(check_count, patch)
            project.run("cv", "--name=interrupted", "--fold=0", "--time-limit=8h", *options)
        assert not (project / "work/runs/interrupted/fold-0").exists()
    assert "Resuming fold 0" in project.run("cv", "--name=interrupted").stderr
    project.assert_same_predictions("interrupted", "uninterrupted")


@pytest.fixture(scope="module")
def causal_predictor(tmp_path_factory):
    """A causal network with every built-in block, whose first layer reads several steps."""
    project = write_rig_project(Project(tmp_path_factory.mktemp("causal")))
    options = [*KERAS_WINDOW_OPTIONS, "--set=reach=3"]
    options += [f"--set=block={','.join(BUILT_IN_BLOCKS)}", f"--set=blocks={len(BUILT_IN_BLOCKS)}"]
    project.run("fit", "--name=all-blocks", "--seeds=1", "--epochs=3", *options)
    return api.load("all-blocks", work=project / "work")


@settings(max_examples=25)
@given(
    cutoff=st.integers(1, 199) | st.sampled_from([31, 32, 33, 55, 56, 57]), seed=st.integers(2, 9)
)
def test_later_inputs_do_not_affect_earlier_predictions(causal_predictor, cutoff, seed):
    def predict_speed(table):
        return causal_predictor.predict(table, trust_units=True)["speed"].to_numpy()

    recording = make_recording(200, seed=1)
    modified_recording = pl.concat([recording[:cutoff], make_recording(200, seed)[cutoff:]])
    expected = predict_speed(recording)
    actual = predict_speed(modified_recording)
    np.testing.assert_array_equal(actual[:cutoff], expected[:cutoff])
    np.testing.assert_allclose(predict_speed(recording[:cutoff]), expected[:cutoff], atol=1e-4)
    assert actual[cutoff] != expected[cutoff]


def test_noncausal_model_uses_later_inputs(project):
    train = make_recording().with_columns(speed=pl.col("volts").shift(-1))
    write_project(project, RIG_TASK | {"causal": None}, train, train[:100])
    options = ["--folds=2", "--epochs=25", *KERAS_WINDOW_OPTIONS, "--set=reach=1"]
    project.run("cv", "--name=noncausal", *options)
    # The target is independent of earlier inputs, so a causal model's RMSE is 1.
    assert project.run_json("score", "noncausal")["rmse"] < 0.5


@pytest.mark.parametrize(
    "layer_source",
    [
        "Conv1D(recipe.width, 3, padding='same', kernel_initializer='zeros')",
        "GroupNormalization(groups=1)",
    ],
)
def test_causal_task_rejects_a_noncausal_block(layer_source, project):
    write_rig_project(project)
    (project / "mine.py").write_text(
        "import keras\n"
        "def build_block(x, present, recipe):\n"
        f"    return x + keras.layers.{layer_source}(x)\n"
    )
    options = [*KERAS_WINDOW_OPTIONS, "--set=block=mine.py:build_block"]
    message = str(project.run_expecting_error("cv", *options))
    assert "mine.py:build_block" in message
    assert "recipe.causal" in message
    assert not list(project.directory.glob("work/runs/*"))


def test_context_of_half_the_window_is_rejected(project):
    write_rig_project(project)
    error = project.run_expecting_error("cv", "--set=window=32", "--set=context=16")
    assert isinstance(error, SettingError)
    assert error.setting == "context"


def test_recording_with_fewer_labels_than_folds_is_rejected(project):
    write_rig_project(project).write_table("data/train.csv", make_recording(3))
    error = project.run_expecting_error("cv", "--folds=5", *RIDGE_WINDOW_OPTIONS)
    assert isinstance(error, FoldError)
