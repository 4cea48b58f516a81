"""The root command: the structure of --help, and the reporting of exceptions."""

import errno
import re

import pytest

from vent.cli.main import vent


def test_help_lists_the_workflow_first_and_every_command_once(project):
    output = project.run("--help").stdout
    listed_names = re.findall(r"^  ([a-z]+)  +[A-Z]", output, re.MULTILINE)
    assert listed_names[:5] == ["init", "features", "cv", "ensemble", "submit"]
    assert sorted(listed_names) == sorted(vent.commands)
    assert re.search(r"The workflow:\n(  .*\n){5}\n", output)


@pytest.mark.parametrize(
    ("command", "expected"),
    [("simulate", ["--data"]), ("couplet check", []), ("match", ["--work"])],
)
def test_help_shows_only_the_directory_options_that_a_command_uses(command, expected, project):
    assert re.findall("--data|--work", project.run(*command.split(), "--help").stdout) == expected


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EACCES])
def test_an_os_error_is_reported_with_its_path_and_reason(error_code, project, monkeypatch):
    def raise_os_error(**_arguments):
        raise OSError(error_code, "Test reason", "a.csv")

    monkeypatch.setattr(vent.commands["runs"], "callback", raise_os_error)
    message = project.run_for_stderr("runs")
    assert "a.csv" in message
    assert "Test reason" in message
