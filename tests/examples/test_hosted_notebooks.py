"""The Kaggle and Colab notebooks, executed against a mock of each service's file system."""

import contextlib
import io
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import nbformat
import pytest
from click.testing import CliRunner
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter
from kaggle_mock import KEY
from support import COMMAND, QUICK_OPTIONS, REPOSITORY, RIDGE_OPTIONS, Project
from tasks import OUTPUTS, write_press_project

from vent.cli.main import vent

PACKAGE_DIRECTORIES = ["features", "models", "pipeline", "submissions", "vent"]
SOURCE_FILES = ["setup.py", *(f"{name}/__init__.py" for name in PACKAGE_DIRECTORIES)]
# vent is already installed, so this only checks that the source directory is complete and writable.
MOCK_PIP_SCRIPT = f"""#!{sys.executable}
import os, sys
source_directory = sys.argv[-1].removesuffix("[kaggle]")
for path in {SOURCE_FILES!r}:
    os.remove(os.path.join(source_directory, path))
open(os.environ["INSTALL_MARKER"], "a").close()
"""
MOCK_COLAB_MODULE = SimpleNamespace(
    drive=SimpleNamespace(mount=print), userdata={"KAGGLE_API_TOKEN": ""}
)
COMPETITION = "ventilator-pressure-prediction"
RUN_DIRECTORY = "work/runs/first"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The root of the mock file system. Each test must call the mock pip."""
    bin_directory = tmp_path / "bin"
    temp_directory = tmp_path / "tmp"
    install_marker = tmp_path / "installed"
    bin_directory.mkdir()
    temp_directory.mkdir()
    (bin_directory / "pip").write_text(MOCK_PIP_SCRIPT)
    (bin_directory / "pip").chmod(0o755)
    search_paths = [str(bin_directory), str(Path(COMMAND).parent), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(search_paths))
    monkeypatch.setenv("INSTALL_MARKER", str(install_marker))
    monkeypatch.setattr("tempfile.tempdir", str(temp_directory))
    yield Project(tmp_path / "root")
    assert install_marker.exists()


def copy_source_files(target_directory):
    for path in SOURCE_FILES:
        (target_directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / path, target_directory / path)


def execute_notebook(name, root, working_directory, cv_options, task=""):
    """Execute all code cells with the service's directories under `root`, and return their stdout.

    IPython transforms the cells to Python. They run in this process, as does each vent command.
    """
    notebook = nbformat.read(REPOSITORY / f"examples/{name}.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    cells[0].source += f"\nOPTIONS = {' '.join(cv_options)!r}\nTASK = {task!r}"

    def run_shell_command(template):
        command_line = DollarFormatter().vformat(template, [], namespace)
        command_line = command_line.replace("vent doctor", "vent doctor --no-trial")
        program, *arguments = shlex.split(command_line)
        if program == "vent":
            result = CliRunner().invoke(vent, arguments, catch_exceptions=False)
            namespace["_exit_code"] = result.exit_code
            print(result.output)
        else:
            namespace["_exit_code"] = subprocess.call([program, *arguments])

    def check_output(command):
        assert command[0] == "vent"
        return Project(root / working_directory).run(*command[1:]).stdout

    namespace = {
        "get_ipython": lambda: SimpleNamespace(system=run_shell_command),
        "check_output": check_output,
    }
    (root / working_directory).mkdir(parents=True, exist_ok=True)
    with (
        contextlib.chdir(root / working_directory),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        patch.dict(os.environ),
    ):
        for cell in cells:
            for mount_point in ("kaggle", "content"):
                cell.source = cell.source.replace(f'"/{mount_point}', f'"{root / mount_point}')
            source = cell.source.replace("subprocess.check_output(", "check_output(")
            exec(TransformerManager().transform_cell(source), namespace)
    return stdout.getvalue()


def train_first_fold_on_kaggle(root, cv_options, data_path, source_path, output_path):
    """Train fold 0, and return the version's output directory. The paths are below kaggle/input."""
    input_directory = root / "kaggle/input"
    root.run("simulate", "--train", 20, "--test", 4, "--data", input_directory / data_path)
    copy_source_files(input_directory / source_path)
    stdout = execute_notebook("kaggle", root, "kaggle/working", [*cv_options, "--fold=0"])
    assert "no submission yet" in stdout
    output_directory = input_directory / output_path
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    return (root / "kaggle/working").rename(output_directory)


def test_kaggle_notebook_finds_inputs_mounted_at_the_top_level(root):
    train_first_fold_on_kaggle(root, RIDGE_OPTIONS, COMPETITION, "vent", "previous")
    # A submission also requires fold 0, which only the previous output has.
    execute_notebook("kaggle", root, "kaggle/working", [*RIDGE_OPTIONS, "--fold=1"])
    assert root.read_table("kaggle/working/submission.csv").height == 4 * 80


def test_kaggle_notebook_resumes_from_the_output_with_the_most_epochs(root):
    previous_output = train_first_fold_on_kaggle(
        root,
        QUICK_OPTIONS,
        data_path=f"competitions/{COMPETITION}",
        source_path="datasets/me/vent/vent-main",
        output_path="notebooks/me/previous",
    )
    # This output sorts first but has no completed epochs, so the notebook must ignore it.
    empty_output = previous_output.with_name("empty")
    shutil.copytree(previous_output, empty_output, ignore=shutil.ignore_patterns("fold-*"))

    execute_notebook("kaggle", root, "kaggle/working", QUICK_OPTIONS)
    # The history has wall times, so it would differ if the fold were retrained.
    history_path = f"{RUN_DIRECTORY}/fold-0/history.csv"
    expected_history = (previous_output / history_path).read_text()
    assert (root / "kaggle/working" / history_path).read_text() == expected_history
    assert root.read_table("kaggle/working/submission.csv").height == 4 * 80
    assert not (root / "kaggle/working/work/features").exists()


@pytest.mark.parametrize("data_path", ["competitions/press-contest", "datasets/me/my-task"])
def test_kaggle_notebook_accepts_a_task_file(data_path, root):
    copy_source_files(root / "kaggle/input/vent")
    press_project = write_press_project(Project(root / "press"))
    data_directory = root / "kaggle/input" / data_path
    task_directory = root / "kaggle/input/datasets/me/my-task"
    shutil.copytree(press_project / "data", data_directory)
    task_directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(press_project / "task.toml", task_directory)
    execute_notebook("kaggle", root, "kaggle/working", RIDGE_OPTIONS, task="my-task/task.toml")
    submission = root.read_table("kaggle/working/submission.csv")
    assert submission.columns == ["key", *OUTPUTS]
    assert submission["key"].equals(root.read_table(data_directory / "test.csv")["key"])


def test_colab_notebook_downloads_resumes_in_a_new_runtime_and_submits(
    root, kaggle, simulated_project, monkeypatch
):
    kaggle.files = {
        name: (simulated_project / "data" / name).read_text() for name in ("train.csv", "test.csv")
    }
    copy_source_files(root / "content/drive/MyDrive/vent")
    monkeypatch.setitem(sys.modules, "google.colab", MOCK_COLAB_MODULE)
    stdout = execute_notebook("colab", root, "content", [*RIDGE_OPTIONS, "--fold=0"])
    assert "no submission yet" in stdout
    assert "CreateSubmission" not in kaggle.requests
    for name in ("data", "cache", "vent-source"):  # Only Drive persists across runtimes.
        shutil.rmtree(root / "content" / name)

    weights_path = root / f"content/drive/MyDrive/vent-{RUN_DIRECTORY}/fold-0/weights.npz"
    modification_time = weights_path.stat().st_mtime_ns
    stdout = execute_notebook("colab", root, "content", RIDGE_OPTIONS)
    assert weights_path.stat().st_mtime_ns == modification_time
    assert "Private leaderboard score: 0.125" in stdout
    assert kaggle.requests["Upload"].count(b"\n") == 1 + 10 * 80
    assert KEY not in stdout
