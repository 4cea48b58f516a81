import importlib.util
import json
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from support import (
    PLAIN_OPTIONS,
    QUICK_OPTIONS,
    SENSOR_LEVELS,
    TINY_OPTIONS,
    TINY_SETTINGS,
    convert_to_pandas,
    make_breaths,
)

from vent import api
from vent.models.events import DivergenceError
from vent.runtime.errors import ArgumentError, DataError, RunMismatchError, SettingError, VentError
from vent.ventilator import controller
from vent.ventilator.presets import PRESETS

EXPIRED_TIME_LIMIT = "--time-limit=0.001s"  # The run is created, but no model is trained.


def test_each_breath_is_held_out_once_and_the_score_is_the_held_out_error(trained_project):
    folds = trained_project.read_predictions("good")
    held_out_ids = [set(fold["breath_id"]) for fold in folds]
    assert sum(map(len, held_out_ids)) == len(set.union(*held_out_ids)) == 60

    labels = trained_project.read_table("data/train.csv").filter(u_out=0)
    steps = labels.join(pl.concat(folds).select("id", "prediction"), "id", validate="1:1")
    assert steps.height == labels.height
    mae = (pl.col("prediction") - pl.col("pressure")).abs().mean()
    score = trained_project.run_json("score", "good")
    assert score["mae"] == pytest.approx(steps.select(mae).item())
    by_lung = steps.group_by("R", "C").agg(mae=mae).sort("R", "C")
    assert [row["mae"] for row in score["by_lung"]] == pytest.approx(by_lung["mae"].to_list())
    last_epoch_maes = [
        trained_project.read_table(f"work/runs/good/fold-{fold}/history.csv")["held_out_mae"][-1]
        for fold in range(3)
    ]
    assert [row["mae"] for row in score["by_fold"]] == pytest.approx(last_epoch_maes)
    baseline_mae = (labels["pressure"] - labels["pressure"].median()).abs().mean()
    assert score["mae"] < 0.7 * baseline_mae
    assert trained_project.run("cv", "--name", "good").stdout.splitlines()[-2:] == [
        f"Out-of-fold raw MAE: {score['mae']:.4f} (simulated data)",
        f"Out-of-fold final MAE: {score['final_mae']:.4f} (simulated data)",
    ]


def test_held_out_and_unscored_labels_do_not_leak_into_predictions(simulated_project):
    train = simulated_project.read_table("data/train.csv")
    options = ["--folds=2", "--epochs=2", *TINY_OPTIONS]
    simulated_project.run("cv", "--name=original", *options)
    original = simulated_project.read_predictions("original")

    def train_with_corrupted_labels(run_name, row_condition):
        pressure = pl.when(row_condition).then(SENSOR_LEVELS[900]).otherwise("pressure")
        simulated_project.write_table("data/train.csv", train.with_columns(pressure=pressure))
        simulated_project.run("cv", "--name", run_name, *options)
        return simulated_project.read_predictions(run_name)

    train_with_corrupted_labels("unscored", pl.col("u_out") == 1)
    simulated_project.assert_same_predictions("original", "unscored")
    is_held_out = pl.col("breath_id").is_in(original[0]["breath_id"].to_list())
    corrupted = train_with_corrupted_labels("held-out", is_held_out & (pl.col("id") % 7 == 0))
    assert corrupted[0].drop("pressure").equals(original[0].drop("pressure"))
    assert not corrupted[1]["prediction"].equals(original[1]["prediction"])


def test_the_default_name_depends_on_the_seed_and_folds_but_not_the_workspace(project):
    project.write_table("data/train.csv", make_breaths(60))

    def get_default_name(fold_count, seed, *options):
        arguments = ["--preset=ridge", "--folds", fold_count, "--seed", seed, *options]
        return project.run_json("cv", *arguments, EXPIRED_TIME_LIMIT)["run"]

    name = get_default_name(5, 42)
    assert get_default_name(5, 42) == name
    assert get_default_name(5, 42, "--work=other") == name
    assert get_default_name(5, 43) != name
    assert get_default_name(54, 2) != name  # The same digits, split differently.


def test_frames_reproduce_a_command_line_run_and_only_with_its_seed(trained_project):
    train = convert_to_pandas(trained_project.read_table("data/train.csv"))
    test = trained_project.read_table("data/test.csv")
    work_directory = trained_project / "notebook"
    settings = json.loads((trained_project / "work/runs/poor/run.json").read_text())["recipe"]
    options = {"folds": 2, "preset": "small", "settings": settings, "work": work_directory}

    def build_submission(run):
        return api.ensemble(train, test, run, match=False, work=work_directory).submission

    result = api.cv(train, test, **options)
    assert result.score.mae == trained_project.run_json("score", "poor")["mae"]
    trained_project.run("ensemble", "poor", "--no-match")
    expected = trained_project.read_table("submission.csv")
    assert build_submission(result.run).equals(expected)
    assert not build_submission(api.cv(train, test, seed=4, **options).run).equals(expected)
    with pytest.raises(DataError, match="u_in"):
        api.features(train.drop(columns="u_in"), work=work_directory)


@pytest.mark.parametrize("preset", ["small", "published"])
def test_breaths_of_any_length_train_and_every_id_is_predicted(preset, project):
    frames = [
        make_breaths(2, step_count, step_count).with_columns(
            pl.col("id") + 1000 * step_count, pl.col("breath_id") + 10 * step_count
        )
        for step_count in (1, 3, 9, 300)
    ]
    train = pl.concat(frames).with_columns(u_out=pl.when(breath_id=31).then(1).otherwise("u_out"))
    project.write_table("data/train.csv", train)
    project.write_table("data/test.csv", train.drop("pressure"))
    project.run("cv", "--name=a", "--folds=2", "--epochs=2", *TINY_OPTIONS, "--preset", preset)
    project.run("ensemble", "--no-match")
    submission = project.read_table("submission.csv")
    assert submission["id"].to_list() == sorted(train["id"])

    project.write_table("single.csv", frames[2].head(9))
    project.run("predict", "a", "single.csv", "--out", "single-out.csv")
    joined = project.read_table("single-out.csv").join(submission, "id")
    np.testing.assert_allclose(joined["pressure"], joined["pressure_right"], atol=1e-9)


def test_a_breath_of_thousands_of_steps_trains_and_is_predicted(project):
    long_breath = make_breaths(1, 2500).with_columns(pl.col("id", "breath_id") + 10_000)
    train = pl.concat([make_breaths(5), long_breath])
    project.write_table("data/train.csv", train)
    project.write_table("data/test.csv", train.drop("pressure"))
    project.run("cv", "--name=a", "--folds=2", "--epochs=1", *PLAIN_OPTIONS)
    held_out_ids = pl.concat(project.read_predictions("a"))["id"]
    assert sorted(held_out_ids) == train.filter(u_out=0)["id"].to_list()
    project.run("ensemble")
    assert project.read_table("submission.csv")["id"].equals(train["id"])


@pytest.mark.parametrize(
    ("arguments", "error_type", "fields", "message_value"),
    [
        ("--set widht=8", SettingError, {"setting": "widht"}, "width"),
        ("--set width=wide", SettingError, {"setting": "width"}, "'wide'"),
        ("--set dropout=nan", SettingError, {"setting": "dropout"}, "0.9"),
        ("--set optimiser=sgd", SettingError, {"setting": "optimiser"}, "muon, adam"),
        ("--set width=30 --set heads=4", VentError, {}, "heads"),
        ("--set schedule=restarts --set warmup=0.1", VentError, {}, "warmup"),
        ("--fold 5", ArgumentError, {"argument": "fold"}, "0 to 4"),
        ("--folds 61", VentError, {}, "61"),
        ("--name ../outside", ArgumentError, {"argument": "name"}, "../outside"),
        (
            "--name good --epochs 3 --folds 4",
            RunMismatchError,
            {"fields": ["folds", "epochs"]},
            "25",
        ),
        ("--name good --preset large", RunMismatchError, {"fields": ["preset"]}, "large"),
        ("--name whole", RunMismatchError, {"fields": ["kind"]}, "vent fit"),
    ],
)
def test_invalid_options_create_no_run(
    arguments, error_type, fields, message_value, trained_project
):
    error = trained_project.run_expecting_error("cv", *arguments.split())
    assert isinstance(error, error_type)
    assert {name: getattr(error, name) for name in fields} == fields
    assert message_value in str(error)
    assert len(trained_project.run_json("runs")) == 3
    assert not (trained_project / "work/outside").exists()


def test_a_named_run_rejects_other_training_data(trained_project):
    train = trained_project.read_table("data/train.csv")
    trained_project.write_table("data/train.csv", train.head(4000))
    error = trained_project.run_expecting_error("cv", "--name", "good")
    assert isinstance(error, RunMismatchError)
    assert error.fields == ["data"]


@pytest.mark.parametrize("learning_rate", ["1e3", "1e6"])
def test_a_diverged_fold_fails_and_is_not_stored(learning_rate, simulated_project):
    error = simulated_project.run_expecting_error(
        "cv", "--name=diverged", *QUICK_OPTIONS, f"--set=learning_rate={learning_rate}"
    )
    assert isinstance(error, DivergenceError)
    assert not list(simulated_project.directory.glob("work/runs/diverged/fold-?"))
    assert "diverged" in str(simulated_project.run_expecting_error("ensemble", "diverged"))


def test_a_model_that_exceeds_the_memory_limit_is_rejected(simulated_project, monkeypatch):
    monkeypatch.setattr("psutil.Process.rlimit", lambda *_: (5 << 30, 5 << 30))
    sizes = ["--set=width=2048", "--set=feed_forward=8192", "--set=blocks=48"]
    error = simulated_project.run_expecting_error("cv", *QUICK_OPTIONS, *sizes, EXPIRED_TIME_LIMIT)
    assert "29.0 GB" in str(error)
    assert "5.4 GB" in str(error)


def test_device_memory_exhaustion_is_reported_without_a_traceback(simulated_project, monkeypatch):
    import tensorflow as tf

    def raise_out_of_memory(*_args, **_kwargs):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr("vent.models.backend.CompiledFunction.__call__", raise_out_of_memory)
    assert "batch_size" in simulated_project.run_for_stderr("cv", *QUICK_OPTIONS)


def test_the_default_epoch_count_decreases_with_the_breath_count():
    def list_epoch_counts(preset):
        recipe = PRESETS[preset]
        return [recipe.scale_to_breath_count(count).epochs for count in (100, 1409, 75450)]

    small_counts = list_epoch_counts("small")
    assert small_counts[0] == small_counts[1] > small_counts[2]
    assert list_epoch_counts("published") == [420] * 3


def test_the_demo_writes_a_submission_and_names_the_next_command(project, monkeypatch):
    monkeypatch.setattr("vent.cli.ventilator.DEMO_BREATH_COUNTS", {"train": 40, "test": 20})
    recipe = replace(PRESETS["small"].recipe, **TINY_SETTINGS, match_inputs=False)
    monkeypatch.setitem(PRESETS, "small", replace(PRESETS["small"], recipe=recipe))
    stdout = project.run("demo").stdout
    assert "vent download" in stdout.split("Wrote vent-demo/submission.csv")[1]
    assert [path.name for path in project.directory.iterdir()] == ["vent-demo"]
    score = project.run_json(
        "score", "--file", "vent-demo/submission.csv", "--answers", "vent-demo/data/answers.csv"
    )
    assert score["mae"] < 1


def test_an_edited_constant_invalidates_cached_features_and_stored_runs(
    trained_project, monkeypatch
):
    def build_feature_frame(work_name):
        train_path = trained_project / "data/train.csv"
        return api.features(train_path, work=trained_project / work_name)[0].frame()

    def create_default_run():
        return trained_project.run_json("cv", *QUICK_OPTIONS, EXPIRED_TIME_LIMIT)["run"]

    original = build_feature_frame("work")
    run_name = create_default_run()
    monkeypatch.setattr(controller, "INTEGRAL_TIME_CONSTANT", 0.25)
    module_spec = importlib.util.find_spec("vent.ventilator.features")
    module = importlib.util.module_from_spec(module_spec)
    monkeypatch.setitem(sys.modules, module_spec.name, module)
    module_spec.loader.exec_module(module)

    edited = build_feature_frame("work")
    assert edited.equals(build_feature_frame("empty-work"))
    changed_names = [column.name for column in original if not column.equals(edited[column.name])]
    assert changed_names
    assert create_default_run() != run_name
    for command in ("predict poor data/test.csv --out p.csv", f"cv --name {run_name}"):
        message = str(trained_project.run_expecting_error(*command.split()))
        assert all(name in message for name in changed_names), message


def test_a_run_rejects_another_network_version(trained_project):
    record_path = trained_project / "work/runs/poor/run.json"
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps(record | {"network_version": 1000}))
    error = trained_project.run_expecting_error("predict", "poor", "data/test.csv", "--out=p.csv")
    assert "poor" in str(error)
    assert not (trained_project / "p.csv").exists()


@pytest.mark.parametrize(("recipe_names", "expected_width"), [("ab", 32), ("ba", 24)])
def test_later_recipes_override_earlier_ones_and_options_override_both(
    recipe_names, expected_width, simulated_project
):
    project = simulated_project
    (project / "a.toml").write_text('preset = "small"\nwidth = 24\nblocks = 3\nepochs = 7')
    (project / "b.toml").write_text("width = 32\ndropout = 0.25\nepochs = 8")
    recipe_options = [f"--recipe={name}.toml" for name in recipe_names]
    for _ in ("create", "resume"):
        project.run("cv", "--name=merged", *recipe_options, "--epochs=9", EXPIRED_TIME_LIMIT)
    recipe = json.loads((project / "work/runs/merged/run.json").read_text())["recipe"]
    expected = {"width": expected_width, "blocks": 3, "dropout": 0.25, "epochs": 9}
    assert {name: recipe[name] for name in expected} == expected
