"""Error messages use Python syntax in `vent.api`, and command-line syntax in the CLI."""

import polars as pl
import pytest
from support import RIDGE_OPTIONS, make_noise

from vent import api
from vent.runtime.errors import ArgumentError, DataError, RunError


@pytest.fixture(autouse=True)
def enter_project(simulated_project, monkeypatch):
    monkeypatch.chdir(simulated_project.directory)


def test_an_option_is_spelled_for_the_caller(simulated_project):
    simulated_project.run("fit", "--name=a", "--seeds=1", "--preset=ridge")
    assert "--name" in str(simulated_project.run_expecting_error("cv", "--name=a"))
    with pytest.raises(RunError) as error_info:
        api.cv(name="a")
    assert error_info.value.run_name == "a"
    assert "`name`" in str(error_info.value)


def test_an_invalid_argument_is_named_with_its_value(simulated_project):
    for run_name in ("a", "b"):
        simulated_project.import_run(run_name, make_noise(0.5))
    with pytest.raises(ArgumentError, match=r"`weights`.*1.*2|`weights`.*2.*1") as error_info:
        api.ensemble(runs=["a", "b"], weights=[1])
    assert error_info.value.argument == "weights"


def test_an_advised_command_is_spelled_for_the_caller(simulated_project):
    simulated_project.run("cv", "--name=a", "--fold=0", *RIDGE_OPTIONS)
    cli_error = simulated_project.run_expecting_error("ensemble", "a", "--work=work")
    assert "`vent cv --name a --work work`" in str(cli_error)
    with pytest.raises(RunError) as error_info:
        api.ensemble(runs=["a"])
    assert "`api.cv(name='a')`" in str(error_info.value)


def test_paths_and_values_that_resemble_options_are_quoted_verbatim(simulated_project):
    with pytest.raises(DataError, match=r"my --data\.csv"):
        api.cv("my --data.csv")
    table = simulated_project.read_table("data/train.csv")
    with pytest.raises(DataError, match="'no --data here'") as error_info:
        api.cv(table.with_columns(u_in=pl.lit("no --data here")))
    assert error_info.value.column == "u_in"
