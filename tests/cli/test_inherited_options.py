"""An advised command inherits the --data, --task and --work of the running command."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from vent.cli.main import vent
from vent.runtime.errors import format_command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cv", "`vent cv --data tables --task a.toml --work scratch`"),
        ("predict", "`vent predict --data tables --work scratch`"),
        ("couplet train", "`vent couplet train --data tables --work scratch`"),
        ("demo", "`vent demo`"),
    ],
)
def test_a_worker_thread_gets_the_options_that_a_command_accepts(
    command, expected, project, monkeypatch
):
    def print_advised_command(**_arguments):
        with ThreadPoolExecutor() as executor:
            print(executor.submit(format_command, command).result())

    monkeypatch.setattr(vent.commands["runs"], "callback", print_advised_command)
    result = project.run("runs", "--work=scratch", "--task=a.toml", "--data=tables")
    assert result.stdout == f"{expected}\n"


def test_environment_variables_are_not_inherited_as_options(project, monkeypatch):
    monkeypatch.setenv("VENT_WORK", "scratch")
    assert "`vent cv --data tables`" in project.run("runs", "--data=tables").stdout
