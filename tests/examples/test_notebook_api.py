"""The functions of vent.api, called as in a notebook."""

import inspect

import numpy as np
import polars as pl
import pytest
from support import RIDGE_OPTIONS, Project

from vent import api
from vent.cli.main import vent

# The commands whose function in vent.api has a different name.
FUNCTION_NAMES = {"export": "export_run", "import": "import_run", "couplet": "couplet_writer"}


@pytest.fixture(scope="module")
def _ridge_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ridge"))
    project.run("simulate", "--train", 60, "--test", 15)
    project.run("cv", "--name=best", *RIDGE_OPTIONS, "--set=features=physics,lung")
    project.run("cv", "--name=underfit", *RIDGE_OPTIONS, "--set=penalty=1000")
    return project


@pytest.fixture
def ridge_project(_ridge_project, enter_copy):
    """The current directory, with the runs `best` and `underfit`."""
    return enter_copy(_ridge_project)


def test_each_command_has_a_function_with_an_example():
    expected_names = {FUNCTION_NAMES.get(name, name) for name in vent.commands} - {"demo"}
    assert expected_names <= set(api.__all__)
    for name in api.__all__:
        member = getattr(api, name)
        if inspect.isfunction(member):
            assert "Example:\n" in inspect.getdoc(member), name


def test_functions_accept_run_objects_and_numpy_integers(ridge_project):
    run = api.load("best").runs[0]
    assert api.compare([run, "underfit"]).others[0].after.mean > 0
    assert api.plot_breath(np.int64(7), run).layout.title.text.startswith("Breath 7:")
    assert "final_mae by lung" in api.plot_runs()
    assert api.compare(*api.runs()[:2]).baseline == "best"
    assert api.clean(["underfit"]).freed > 0


def test_invalid_arguments_raise_vent_error(ridge_project):
    run = api.load("best").runs[0]
    oof = ridge_project.read_table("data/train.csv").select("id", preds=pl.col("pressure") + 1)
    same_name_run = api.import_run("best", "data/train.csv", oof=oof, work="other")
    for invalid_call in (
        lambda: api.compare(run),
        lambda: api.compare(run, same_name_run),
        lambda: api.plot_breath(7.5),
        lambda: api.plot_breath(999),
        lambda: api.importance(run, breaths=1),
        lambda: api.plot_data(data="missing"),
        lambda: api.simulate(),
    ):
        with pytest.raises(api.VentError):
            invalid_call()
