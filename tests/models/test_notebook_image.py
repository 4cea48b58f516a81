"""Compatibility with the Python and library versions of Kaggle's and Colab's images.

No command here runs the ventilator's matcher, whose compilation takes as long as all the rest.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from kaggle_mock import execute_bundle
from polars.testing import assert_frame_equal
from support import REPOSITORY, TINY_OPTIONS, Project

IMAGE_PYTHON = os.getenv("NOTEBOOK_IMAGE")  # the interpreter of an environment with those versions
pytestmark = pytest.mark.skipif(
    not IMAGE_PYTHON, reason="NOTEBOOK_IMAGE is unset; `make test` sets it if Python 3.13 exists"
)

STORED_DIRECTORY = REPOSITORY / "tests/stored"

# Runs several commands in one process, to import Keras once. It prints a JSON list of their stdout.
COMMAND_RUNNER_SCRIPT = """
import contextlib, io, json, sys
from vent.cli.main import vent
from vent.models.startup import configure_cli_process
configure_cli_process()
outputs = []
for directory, command in json.loads(sys.argv[1]):
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as stdout:
        vent(command, standalone_mode=False)
    outputs.append(stdout.getvalue())
print(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def bundled_project(tmp_path_factory):
    """A project whose bundle of a network and trees has been executed on the image, in kaggle/."""
    project = Project(tmp_path_factory.mktemp("bundled"))
    shutil.copytree(STORED_DIRECTORY / "format-3/press", project.directory, dirs_exist_ok=True)
    project.run("cv", "--name=trees", "--preset=trees", "--set=rounds=10", "--folds=2")
    project.run("ensemble", "default", "trees", "--weights=1,1", "--save=press.vent")
    project.run("bundle", "press.vent", "--out=kaggle/input/datasets/me/vent")
    shutil.copytree(project / "data", project / "kaggle/input/competitions/press-contest")
    execute_bundle(project.directory, IMAGE_PYTHON)
    return project


def run_on_image(bundled_project, commands):
    """Run each (project, command) with the packages that the notebook installed; return stdouts."""
    (package_directory,) = bundled_project.directory.glob("tmp/*/packages")
    couplet_directory = Path(IMAGE_PYTHON).parents[1] / "couplets"
    arguments = [(str(project.directory), command) for project, command in commands]
    result = subprocess.run(
        [IMAGE_PYTHON, "-P", "-c", COMMAND_RUNNER_SCRIPT, json.dumps(arguments)],
        env=os.environ
        | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": f"{package_directory}:{couplet_directory}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def assert_close(project, actual_path, expected_path):
    actual, expected = map(project.read_table, (actual_path, expected_path))
    assert_frame_equal(actual, expected, rel_tol=1e-4, abs_tol=1e-4)


def test_the_notebook_of_a_bundle_writes_the_submission_offline(bundled_project):
    assert_close(bundled_project, "kaggle/working/submission.csv", "submission.csv")


@pytest.mark.usefixtures("default_onednn")
def test_the_image_trains_portable_runs_and_loads_those_of_format_1(bundled_project, tmp_path):
    """The expected values of format 1 are the outputs of the release that wrote its files."""
    stored = Project(shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "stored"))
    for path in stored.directory.glob("work/runs/*/*/test-*.npz"):
        path.unlink()
    commands = [
        (bundled_project, ["cv", "--name=image", "--folds=2", "--epochs=2", *TINY_OPTIONS]),
        (bundled_project, ["ensemble", "image", "--out=image.csv"]),
        (stored, ["ensemble", "ours", "--no-match", "--out=ours.csv"]),
        (stored, ["ensemble", "published", "--no-match", "--out=published.csv"]),
        (stored, ["couplet", "write", "天山", "--tones=modern", "--json"]),
    ]
    *_, couplet_json = run_on_image(bundled_project, commands)

    assert '"keras": "3.13.2"' in (bundled_project / "work/runs/image/run.json").read_text()
    bundled_project.run("predict", "image", "data/test.csv", "--out=latest.csv")
    assert_close(bundled_project, "latest.csv", "image.csv")
    for run_name in ("ours", "published"):
        assert_close(stored, f"{run_name}.csv", f"expected-{run_name}.csv")
    answer = json.loads(couplet_json)["answers"][0]
    assert answer == {"line": "春水", "score": pytest.approx(-2.783138, abs=1e-4)}
