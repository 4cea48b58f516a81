"""Runs with user code: their identity, their stored source, and the trust that executes it."""

import json
import re
import shutil
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
from support import QUICK_OPTIONS, RIDGE_OPTIONS, Project

from vent import api
from vent.runtime.errors import CorruptionError, RunMismatchError, UntrustedCodeError
from vent.runtime.user_errors import STORED_MODULE_PREFIX

EXECUTION_MARKER = "executed"  # the file that PARTS_SOURCE creates in the current directory
PARTS_SOURCE = f"""
import pathlib
import keras
import polars as pl
from constants import FACTOR

pathlib.Path("{EXECUTION_MARKER}").touch()
features = [(pl.col("u_in") * FACTOR).sin().alias("sine")]

class ConstantScale(keras.layers.Layer):
    def call(self, x):
        return FACTOR * x

def apply_tanh(x):
    return keras.ops.tanh(x)

def build_block(x, present, recipe):
    return x + ConstantScale()(keras.layers.Dense(recipe.width, apply_tanh)(x))

def compute_loss(targets, predicted):
    return (predicted - targets) ** 2
"""
CV_COMMAND = [
    "cv",
    *QUICK_OPTIONS,
    "--set=features=physics,mine.py:features",
    "--set=block=mine.py:build_block",
    "--set=loss=mine.py:compute_loss",
]
PREDICT_COMMAND = ["predict", "custom", "data/test.csv", "--out=predictions.csv"]

NOTEBOOK_CELL = """
import keras, polars as pl
from vent import api
SCALE = {scale}
class Gate(keras.layers.Layer):
    def call(self, x):
        return x * keras.ops.sigmoid(SCALE * x)
def build_block(x, present, recipe):
    return Gate()(keras.layers.Dense(recipe.width)(x))
parts = dict(block=build_block, features=["physics", [pl.col("u_in").cos().alias("cosine")]])
settings = dict(parts, width=16, blocks=1, epochs=1, match_inputs=False)
run_name = api.cv(folds=2, preset="small", settings=settings, time_limit={time_limit}).run.name
print(run_name)
"""


@pytest.fixture(scope="module")
def _custom_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("custom"))
    project.run("simulate", "--train=30", "--test=5")
    (project / "mine.py").write_text(PARTS_SOURCE)
    (project / "constants.py").write_text("FACTOR = 0.5")
    project.run(*CV_COMMAND, "--name=custom")
    project.run("ensemble", "--save=custom.vent")
    (project / EXECUTION_MARKER).unlink(missing_ok=True)
    return project


@pytest.fixture
def custom_project(_custom_project, tmp_path):
    """A project with the run `custom`, which has the parts of PARTS_SOURCE, and custom.vent."""
    return Project(shutil.copytree(_custom_project.directory, tmp_path / "project"))


@pytest.fixture
def untrusted_project(custom_project, tmp_path, monkeypatch):
    """`custom_project`, for a user who has no trust markers."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    unload_stored_modules()
    return custom_project


def unload_stored_modules():
    """Make the next use of stored code execute it again, as in a new process."""
    for module_name in list(sys.modules):
        if module_name.startswith(STORED_MODULE_PREFIX):
            del sys.modules[module_name]


def assert_run_reproduces_submission(project, run_name="custom"):
    project.run("predict", run_name, "data/test.csv", "--out=predictions.csv")
    assert project.read_table("predictions.csv").equals(project.read_table("submission.csv"))


def assert_trust_is_required(project, *arguments):
    assert isinstance(project.run_expecting_error(*arguments), UntrustedCodeError)


def test_an_edit_changes_the_default_name_and_not_the_stored_run(custom_project):
    def get_default_name():
        return custom_project.run_json(*CV_COMMAND, "--time-limit=0.001s")["run"]

    original_name = get_default_name()
    assert get_default_name() == original_name
    (custom_project / "constants.py").write_text("FACTOR = 0.25")
    name_after_constant_edit = get_default_name()
    (custom_project / "mine.py").write_text(PARTS_SOURCE.replace("ops.tanh", "ops.relu"))
    assert len({original_name, name_after_constant_edit, get_default_name()}) == 3
    error = custom_project.run_expecting_error(*CV_COMMAND, "--name=custom")
    assert (type(error), error.fields) == (RunMismatchError, ["code"])

    assert_run_reproduces_submission(custom_project)
    (custom_project / "mine.py").unlink()
    (custom_project / "constants.py").unlink()
    assert_run_reproduces_submission(custom_project)


def test_resuming_with_equivalent_source_trusts_the_stored_code(untrusted_project):
    (untrusted_project / "mine.py").write_text(f'"""A docstring."""\n\n# A comment.{PARTS_SOURCE}')
    assert_trust_is_required(untrusted_project, *PREDICT_COMMAND)
    untrusted_project.run(*CV_COMMAND, "--name=custom")
    assert_run_reproduces_submission(untrusted_project)


def test_keras_loads_a_stored_model_with_a_custom_layer(custom_project, monkeypatch):
    from vent.models.backend import keras

    monkeypatch.chdir(custom_project.directory)
    for name in ("ConstantScale", "apply_tanh"):
        keras.saving.get_custom_objects().pop(name, None)
    inputs = api.load("custom").inputs("data/test.csv")
    model = keras.saving.load_model("work/runs/custom/fold-0/model.keras")
    outputs = np.asarray(model(inputs))
    step_mask = inputs[1]
    assert step_mask.sum() == len(custom_project.read_table("data/test.csv").filter(u_out=0))
    expected = custom_project.read_predictions("custom", "test-*.npz")[0]["prediction"]
    np.testing.assert_allclose(outputs[step_mask][:, 0], expected, atol=1e-3)


def test_untrusted_code_is_executed_only_with_trust_code(untrusted_project):
    project = untrusted_project
    for command in (
        "runs",
        "score custom",
        "ensemble --save=copy.vent",
        "export custom --out=team",
        "report",
        "clean",
    ):
        project.run(*command.split())
    project.write_table("data/test.csv", project.read_table("data/test.csv").head(80))
    for command in (
        "ensemble custom",
        "cv --from=custom",
        "fit --like=custom",
        "importance custom",
    ):
        assert "--trust-code" in project.run_for_stderr(*command.split())
    shutil.rmtree(project / "work/runs/custom/fold-1")
    assert_trust_is_required(project, "cv", "--name=custom")
    predict_command = ["predict", "custom.vent", "data/test.csv", "--out=predictions.csv"]
    error = project.run_expecting_error(*predict_command)
    assert isinstance(error, UntrustedCodeError)
    assert not (project / EXECUTION_MARKER).exists()

    # The message gives the location of the source inside the archive.
    code_directory = re.search(r"runs/custom/code\S*", str(error))[0]
    assert "custom.vent" in str(error)
    with zipfile.ZipFile(project / "custom.vent") as archive:
        member_names = [name for name in archive.namelist() if name.startswith(code_directory)]
        assert PARTS_SOURCE.encode() in map(archive.read, member_names)
    project.run(*predict_command, "--trust-code")
    assert (project / EXECUTION_MARKER).exists()
    expected = project.read_table("submission.csv").head(80)
    np.testing.assert_allclose(project.read_table("predictions.csv"), expected)


@pytest.mark.parametrize("label", ["physics", "mine.py:features"])
@pytest.mark.parametrize(
    ("code_directory", "filename"),
    [
        ("code/a/b/c/d", "../../../../../notes.py"),
        ("code/a/b/c/d", "{absolute_path}"),
        ("code/a/b/c/d", "..\\..\\notes.py"),
        ("../../..", "notes.py"),
        ("code/a/b/c/d", "symlink.py"),
    ],
)
def test_a_record_cannot_refer_to_a_file_outside_its_code_directory(
    code_directory, filename, label, untrusted_project
):
    run_directory = untrusted_project / "work/runs/custom"
    outside_path = untrusted_project / "notes.py"
    outside_path.write_text("# outside the run")
    (run_directory / "notes.py").write_text("# inside the run")
    (run_directory / "code/a/b/c/d").mkdir(parents=True)
    (run_directory / "code/a/b/c/d/symlink.py").symlink_to(outside_path)
    record_path = run_directory / "run.json"
    record = json.loads(record_path.read_text())
    location = {"folder": code_directory, "files": [filename.format(absolute_path=outside_path)]}
    record["code"][label] = record["code"]["mine.py:features"] | location
    record_path.write_text(json.dumps(record))

    original_files = untrusted_project.snapshot_files()
    for command in ("cv --from=custom", "fit --like=custom", "ensemble custom --save=copy.vent"):
        error = untrusted_project.run_expecting_error(*command.split())
        assert isinstance(error, CorruptionError)
        assert untrusted_project / error.path == record_path
    assert untrusted_project.snapshot_files() == original_files


def test_modified_stored_code_is_untrusted(custom_project):
    for path in custom_project.directory.glob("work/runs/custom/code/*/constants.py"):
        path.write_text("FACTOR = 0.5\nopen('modified', 'w')")
    assert_trust_is_required(custom_project, *PREDICT_COMMAND)
    assert not (custom_project / "modified").exists()


def test_a_notebook_cell_has_the_same_run_name_in_a_new_kernel(simulated_project, monkeypatch):
    def execute_cell(scale, time_limit):
        main_module = types.ModuleType("__main__")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", main_module)
            exec(NOTEBOOK_CELL.format(scale=scale, time_limit=time_limit), vars(main_module))
        return main_module.run_name

    monkeypatch.chdir(simulated_project.directory)
    run_name = execute_cell(scale=2.0, time_limit=None)
    # These lines speed up Keras's import. They shift the line numbers, which the name must ignore.
    script = "import vent.models.startup as startup\nstartup.configure_cli_process()\n"
    script += NOTEBOOK_CELL.format(scale=2.0, time_limit=0.001)
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == run_name
    assert execute_cell(scale=3.0, time_limit=0.001) != run_name
    simulated_project.run("ensemble")
    assert_run_reproduces_submission(simulated_project, run_name)


def test_stored_code_reads_its_data_files_and_its_stored_source(simulated_project):
    source = """
import inspect, pathlib, polars as pl
def get_scale(): return 2
factor = float((pathlib.Path(__file__).parent / "factor.txt").read_text())
features = [(pl.col("u_in") * factor * len(inspect.getsource(get_scale))).alias("scaled")]
"""
    parts_directory = simulated_project / "parts"
    parts_directory.mkdir()
    (parts_directory / "mine.py").write_text(source)
    (parts_directory / "factor.txt").write_text("0.5")
    features_option = "--set=features=inputs,parts/mine.py:features"
    simulated_project.run("cv", "--name=custom", *RIDGE_OPTIONS, features_option)
    simulated_project.run("ensemble")
    (parts_directory / "mine.py").write_text(source.replace("return 2", f"return {2 * 10**99}"))
    unload_stored_modules()
    assert_run_reproduces_submission(simulated_project)
