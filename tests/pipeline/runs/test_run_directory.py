"""Invalid run names, and corrupt or misplaced files in a run's directory."""

import json
import shutil

import pytest

from vent.pipeline.runs.record import FORMAT_VERSION
from vent.runtime.errors import ArgumentError, CorruptionError, RunError


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


@pytest.mark.parametrize("command", ["score", "report", "ensemble"])
def test_a_run_name_must_be_an_entry_of_the_store(command, ridge_project):
    shutil.copytree(ridge_project / "work/runs/baseline", ridge_project / "outside")
    error = ridge_project.run_expecting_error(command, "../../outside")
    assert (type(error), error.argument) == (ArgumentError, "name")
    error = ridge_project.run_expecting_error(command, "absent")
    assert (type(error), error.run_name) == (RunError, "absent")


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("run.json", "score baseline"),
        ("folds.npz", "ensemble baseline"),
        ("fold-1/oof.npz", "score baseline"),
        ("fold-1/test-*.npz", "ensemble baseline --no-match"),
        ("fold-1/weights.npz", "predict baseline data/test.csv --out=predictions.csv"),
    ],
)
def test_a_truncated_file_is_reported_and_other_runs_stay_listed(pattern, command, ridge_project):
    path = next((ridge_project / "work/runs/baseline").glob(pattern))
    truncate_file(path)
    error = ridge_project.run_expecting_error(*command.split())
    assert isinstance(error, CorruptionError)
    assert ridge_project / error.path == path
    assert "delete" in str(error).lower()
    assert "penalized" in ridge_project.run("runs").stdout


def test_a_truncated_history_is_reported(keras_project):
    path = keras_project / "work/runs/network/fold-1/history.csv"
    truncate_file(path)
    error = keras_project.run_expecting_error("report", "network")
    assert isinstance(error, CorruptionError)
    assert keras_project / error.path == path
    keras_project.run("runs")


@pytest.mark.parametrize(
    "command",
    ["score baseline", "ensemble baseline", "predict baseline data/test.csv --out=predictions.csv"],
)
@pytest.mark.parametrize(
    "pattern", ["baseline/fold-1", "penalized/fold-0", "baseline/fold-1/*.npz"]
)
def test_files_of_another_fold_are_rejected_without_advising_deletion(
    pattern, command, ridge_project
):
    fold_directory = ridge_project / "work/runs/baseline/fold-0"
    for source_path in (ridge_project / "work/runs").glob(pattern):
        if source_path.is_dir():
            shutil.rmtree(fold_directory)
            shutil.copytree(source_path, fold_directory)
        else:
            shutil.copy(source_path, fold_directory)
    error = ridge_project.run_expecting_error(*command.split())
    assert isinstance(error, CorruptionError)
    assert (ridge_project / error.path).is_relative_to(fold_directory)
    assert "delete" not in str(error).lower()


def test_a_run_of_a_newer_format_is_rejected_and_excluded_from_the_blend(ridge_project):
    record_path = ridge_project / "work/runs/baseline/run.json"
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps(record | {"format": FORMAT_VERSION + 1}))
    error = ridge_project.run_expecting_error("score", "baseline")
    assert isinstance(error, CorruptionError)
    assert ridge_project / error.path == record_path
    assert f"format {FORMAT_VERSION + 1}" in str(error)
    result = ridge_project.run_json("ensemble", "--no-match")
    assert "baseline" in result["left_out"]
