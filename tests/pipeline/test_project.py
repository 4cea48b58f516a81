"""Lazy loading of the dataset that a run was trained on."""

import polars as pl
import pytest
from support import RIDGE_OPTIONS
from tasks import write_press_project

from vent.pipeline.project import open_project
from vent.runtime.errors import DataError


@pytest.fixture
def run(project, monkeypatch):
    """A run in the working directory's project, whose task.toml is deleted."""
    monkeypatch.chdir(project.directory)
    write_press_project(project).run("cv", "--name=baseline", *RIDGE_OPTIONS)
    (project / "task.toml").unlink()
    return open_project().runs.open_many(["baseline"])[0]


def test_task_defaults_to_that_of_the_first_run(run):
    assert open_project(runs=["baseline"]).task.targets == ("force", "torque")


def test_dataset_is_read_once(run, project):
    opened_project = open_project()
    dataset = opened_project.find_dataset(run)
    assert len(dataset.train) == 24
    (project / "data/train.csv").unlink()
    assert opened_project.find_dataset(run) is dataset
    assert open_project().find_dataset(run) is None


def test_modified_table_is_not_the_runs_dataset(run, project):
    project.update_table("data/train.csv", pl.col("force") + 1)
    assert open_project().find_dataset(run) is None


def test_invalid_table_raises_only_if_it_is_explicit(run, project):
    project.update_table(
        "data/train.csv",
        force=pl.when(pl.row_index() == 3).then(pl.lit("invalid")).otherwise("force"),
    )
    assert open_project().find_dataset(run) is None
    with pytest.raises(DataError) as exception_info:
        open_project(train="data/train.csv").find_dataset(run)
    assert exception_info.value.column == "force"
