"""The commands that messages advise succeed, and inherit the user's --data and --work."""

import contextlib
import html
import re
import shlex
import shutil
import sys

import polars as pl
import pytest
from click.testing import CliRunner
from support import QUICK_OPTIONS, RIDGE_OPTIONS, make_noise

from vent.cli.main import vent
from vent.runtime.errors import PlatformError, RunError

DIRECTORY_OPTIONS = ["--data", "my data", "--work", "my work"]
FOLD_PATH = "work/runs/baseline/fold-1"


def rename_default_directories(project):
    for name in ("data", "work"):
        with contextlib.suppress(FileNotFoundError):
            (project / name).rename(project / f"my {name}")


def assert_advice_creates(project, command, expected_pattern, cv_options=RIDGE_OPTIONS):
    """Assert that the commands that `command` advises create a path of `expected_pattern`.

    `cv_options` are appended to an advised `vent cv` that names no run, to make it fast.
    """
    rename_default_directories(project)
    with contextlib.chdir(project.directory):
        arguments = [*command.split(), *DIRECTORY_OPTIONS]
        output = CliRunner().invoke(vent, arguments, catch_exceptions=False).output
    advised_commands = re.findall(r"`vent ([^`]*)`", output)
    advised_commands += re.findall("^vent (.*)", output, re.MULTILINE)
    assert advised_commands, output
    advised_deletion = re.search("delete (.*) and run", output)
    if advised_deletion:
        shutil.rmtree(project / advised_deletion[1])
    for arguments in map(shlex.split, advised_commands):
        assert arguments[-4:] == DIRECTORY_OPTIONS
        if arguments[0] == "simulate":
            arguments += ["--train=8", "--test=2"]
        elif arguments[0] == "download":
            arguments.append("--help")
        elif arguments[0] == "cv" and "--name" not in arguments:
            arguments += cv_options
        project.run(*arguments)
    assert list(project.directory.glob(expected_pattern))
    assert not (project / "data").exists()
    assert not (project / "work").exists()


@pytest.mark.parametrize(
    ("removed_path", "command", "expected_pattern"),
    [
        ("data", "features", "my data/train.csv"),
        ("work/runs", "ensemble", "my work/runs/*/fold-1"),
        ("work/runs", "runs", "my work/runs/*/fold-1"),
        ("work/runs", "score", "my work/runs/*/fold-1"),
        (FOLD_PATH, "ensemble baseline", f"my {FOLD_PATH}"),
        (FOLD_PATH, "predict baseline test.csv --out=predictions.csv", f"my {FOLD_PATH}"),
        (FOLD_PATH, "export baseline --out=team", f"my {FOLD_PATH}"),
    ],
)
def test_advice_recreates_a_missing_path(removed_path, command, expected_pattern, ridge_project):
    shutil.copy(ridge_project / "data/test.csv", ridge_project.directory)
    shutil.rmtree(ridge_project / removed_path)
    assert_advice_creates(ridge_project, command, expected_pattern)


def test_advice_trains_the_remaining_folds(ridge_project):
    command = f"cv --name=partial --fold=0 {' '.join(RIDGE_OPTIONS)}"
    assert_advice_creates(ridge_project, command, "my work/runs/partial/fold-1")


def test_advice_retrains_a_corrupt_fold(ridge_project):
    (ridge_project / FOLD_PATH / "oof.npz").write_bytes(b"truncated")
    assert_advice_creates(ridge_project, "score baseline", f"my {FOLD_PATH}")


def test_advice_creates_a_missing_recipe_file(ridge_project):
    assert_advice_creates(ridge_project, "features --recipe=mine.toml", "mine.toml")


def test_advice_of_init_starts_a_run(ridge_project):
    cv_options = [*QUICK_OPTIONS, "--time-limit=0.001s"]
    assert_advice_creates(ridge_project, "init", "my work/runs/small-*/run.json", cv_options)


def test_a_predictor_is_saved_only_if_the_imported_run_is_excluded(ridge_project):
    ridge_project.import_run("external", make_noise(0.1))
    error = ridge_project.run_expecting_error("ensemble", "--save=best.vent")
    assert (type(error), error.run_name) == (RunError, "external")
    ridge_project.run("ensemble", "baseline", "penalized", "--save=best.vent")
    assert (ridge_project / "best.vent").exists()


def test_the_commands_in_a_report_succeed_despite_a_unit_mismatch(ridge_project):
    ridge_project.update_table("data/test.csv", pl.col("u_in") / 100)
    rename_default_directories(ridge_project)
    ridge_project.run("report", "--out=report.html", *DIRECTORY_OPTIONS)
    page = html.unescape(re.sub("</?code>", "`", (ridge_project / "report.html").read_text()))
    for command in re.findall(r"`vent (ensemble[^`]*)`", page):
        ridge_project.run(*shlex.split(command))
    assert re.search(r"my data.test\.csv [^<]*u_in", page)
    assert "pass --trust-units" not in page  # `vent report` has no such option.


@pytest.mark.parametrize(
    ("package", "command"),
    [("optuna", "tune"), ("ray", "cv --ray=local"), ("kaggle", "download --data=new")],
)
def test_a_missing_optional_package_gets_its_install_command(
    package, command, ridge_project, monkeypatch
):
    monkeypatch.setitem(sys.modules, package, None)
    error = ridge_project.run_expecting_error(*command.split())
    assert (type(error), error.package) == (PlatformError, package)
    assert f"pip install {package}" in str(error)
