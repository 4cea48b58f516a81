"""Rejection of tables that contradict their task."""

import polars as pl
import pytest
from support import RIDGE_OPTIONS
from tasks import PRESS_TASK, write_press_project, write_task

from vent.runtime.errors import DataError

FIRST_DATA_ROW = 2  # Errors number the rows as a spreadsheet does, with the header as row 1.


def run_cv_expecting_data_error(project):
    """Return the `DataError` of `vent cv`, which must create no run."""
    error = project.run_expecting_error("cv", *RIDGE_OPTIONS)
    assert isinstance(error, DataError)
    assert not list(project.directory.glob("work/runs/*"))
    return error


@pytest.mark.parametrize(
    ("overrides", "key", "expected_row", "expected_column", "expected_value"),
    [
        ({"inputs": ["drive", "driv"]}, "inputs", None, "driv", "driv "),
        ({"id": "cycle"}, "id", 3, "cycle", "c0-000"),
        ({"id": None, "sequence": None, "group": None}, "sequence", 14, "tick", "tick 0"),
        ({"order": "alloy"}, "order", 2, "alloy", "'brass'"),
        ({"scored": "tick > 99"}, "scored", None, None, "tick > 99"),
        ({"scored": "alloy > 3"}, "scored", None, None, "train.csv"),
        ({"weight": "drive"}, "weight", 3, "drive", "-0.1321"),
        ({"weight": "0"}, "weight", None, None, " 0 "),
        ({"group": "tick"}, "group", 3, "tick", "c0-000"),
        ({"by": {"site": ["plant"]}}, "by", None, "plant", "plant"),
    ],
    ids=str,
)
def test_task_that_contradicts_the_table_is_rejected(
    overrides, key, expected_row, expected_column, expected_value, project
):
    write_task(write_press_project(project), PRESS_TASK | overrides)
    error = run_cv_expecting_data_error(project)
    assert error.source == "data/train.csv"
    assert (error.row, error.column) == (expected_row, expected_column)
    assert f"`{key}`" in str(error)
    assert expected_value in str(error)


@pytest.mark.parametrize(
    ("role", "column_name", "invalid_value", "key"),
    [
        ("train", "force", "high", "targets"),
        ("train", "wear", "inf", "auxiliary"),
        ("train", "drive", "0.5 V", "inputs"),
        ("test", "drive", "broken", "inputs"),
        ("train", "cycle", None, "sequence"),
        ("test", "tick", None, "order"),
        ("train", "operator", "op9", "group"),
        ("train", "noise", "-1", "weight"),
        ("test", "key", "c1-000_0", "id"),
    ],
)
def test_invalid_value_is_reported_with_its_key_row_and_column(
    role, column_name, invalid_value, key, project
):
    table_path = f"data/{role}.csv"
    row_number = 32
    series = write_press_project(project).read_table(table_path)[column_name].cast(pl.String)
    project.update_table(table_path, series.scatter(row_number - FIRST_DATA_ROW, invalid_value))
    error = run_cv_expecting_data_error(project)
    assert (error.source, error.row, error.column) == (table_path, row_number, column_name)
    assert f"`{key}`" in str(error)


def test_target_without_a_scored_label_is_rejected(project):
    write_press_project(project)
    project.update_table("data/train.csv", torque=pl.when(pl.col("tick") >= 10).then("torque"))
    error = run_cv_expecting_data_error(project)
    assert (error.source, error.column) == ("data/train.csv", "torque")
