"""--help and results mention matches only if the task is the ventilator."""

import re
import subprocess
import sys

import pytest
from support import RIDGE_OPTIONS, make_noise
from tasks import PRESS_TASK, write_press_project, write_task

from vent.cli.main import vent
from vent.pipeline.tasks.registry import find_task
from vent.ventilator.task import VENTILATOR

HELP_IMPORTS_SCRIPT = """
import sys
from vent.cli.main import vent
for command in ["", *vent.commands]:
    vent([*command.split(), "--help"], standalone_mode=False)
assert not {"numpy", "polars"} & sys.modules.keys()
"""


def test_no_help_page_of_a_user_defined_task_mentions_matches(project):
    write_task(project, PRESS_TASK)
    commands = [[], *([name] for name in vent.commands if name != "match")]
    commands += [["couplet", name] for name in vent.commands["couplet"].commands]
    for command in commands:
        assert "match" not in project.run(*command, "--help").stdout.lower(), command


@pytest.mark.parametrize(
    ("has_task_file", "task_variable", "task_option", "is_ventilator"),
    [
        (False, None, None, True),
        (True, None, None, False),
        (False, "press.toml", None, False),
        (True, "ventilator", None, True),
        (False, "ventilator", "press.toml", False),
        (True, "press.toml", "ventilator", True),
    ],
)
def test_help_resolves_the_task_as_the_commands_do(
    has_task_file, task_variable, task_option, is_ventilator, project, monkeypatch
):
    monkeypatch.chdir(project.directory)
    write_task(project, PRESS_TASK, "press.toml")
    if has_task_file:
        write_task(project, PRESS_TASK)
    if task_variable is not None:
        monkeypatch.setenv("VENT_TASK", task_variable)
    task_arguments = [] if task_option is None else ["--task", task_option]

    output = project.run("ensemble", *task_arguments, "--help").stdout
    assert (find_task(task_option) is VENTILATOR) == is_ventilator
    assert ("--no-match" in output) == is_ventilator
    assert ("sensor grid" in output) == is_ventilator


def test_help_imports_neither_numpy_nor_polars(project):
    write_task(project, PRESS_TASK)
    command = [sys.executable, "-X", "utf8", "-c", HELP_IMPORTS_SCRIPT]
    result = subprocess.run(command, cwd=project.directory, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr


def test_the_hidden_command_still_works(simulated_project):
    write_task(simulated_project, PRESS_TASK)
    result = simulated_project.run_json("match", "data/train.csv", "--out=matches.csv")
    assert simulated_project.read_table("matches.csv").height == result["matched"] > 0


@pytest.mark.parametrize("flags", [[], ["--no-match"]])
def test_a_user_defined_task_has_one_score_and_no_ventilator_terms(flags, project):
    write_press_project(project)
    commands = [["cv", "--name=a", *RIDGE_OPTIONS], ["ensemble"], ["runs"], ["score"]]
    output = "".join(project.run(*command, *flags).output for command in commands)
    assert not re.search("match|breath|raw|final", output)
    assert len(re.findall("^Out-of-fold RMSE", output, re.MULTILINE)) == 3


def test_runs_labels_the_ventilators_scores_without_matches(simulated_project):
    simulated_project.import_run("a", make_noise(0.5))
    assert "matches" not in simulated_project.run("runs").stdout
    output = simulated_project.run("runs", "--no-match").stdout
    assert output.endswith("\n\nThese scores are without matches.\n")
