"""The roles that `vent init` assigns, and the tasks that it writes."""

import tomllib
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from vent import api

INDICES = np.arange(60)
TIMES = pl.Series([datetime(2024, 1, 12) + timedelta(hours=int(index)) for index in INDICES])
TABLE = pl.DataFrame({"x": np.sin(INDICES).round(3) + 5, "y": np.cos(INDICES).round(3)})


def format_times(pattern):
    return TIMES.dt.to_string(pattern)


def replace_cells(value):
    return TABLE["x"].cast(pl.String).scatter([3, 9], value)


@pytest.mark.parametrize(
    ("columns", "expected_keys"),
    [
        (
            {"Date": format_times("%d/%m/%Y"), "Time": format_times("%H.%M.%S")},
            {"order": ["Date", "Time"], "inputs": ["x"]},
        ),
        ({"day": format_times("%F"), "hr": TIMES.dt.hour()}, {"order": ["day", "hr"]}),
        ({"No": INDICES, "when": format_times("%F %T").reverse()}, {"order": "when"}),
        ({"PID": np.tan(INDICES), "row_id": INDICES}, {"id": "row_id", "inputs": ["x", "PID"]}),
        ({"x": replace_cells("-200")}, {"missing": [-200]}),
        ({"x": replace_cells("0")}, {"missing": []}),
        ({"x": replace_cells("?")}, {"missing": ["?"], "inputs": ["x"]}),
        ({"x": replace_cells("1,234.5").scatter(3, "1")}, {"thousands": ","}),
        ({"gear": np.resize(["N", "1", "2", "3"], 60)}, {"categorical": ["gear"]}),
    ],
)
def test_keys_are_inferred(columns, expected_keys, tmp_path):
    TABLE.with_columns(**columns).write_csv(tmp_path / "train.csv")
    *_, task_path = api.init(tmp_path, train=tmp_path / "train.csv", targets="y")
    keys = tomllib.loads(task_path.read_text())
    assert {key: keys[key] for key in expected_keys} == expected_keys


def test_ambiguous_dates_name_the_option_that_settles_them(project):
    project.write_table(
        "data/train.csv", TABLE.head(20).with_columns(t=format_times("%d/%m/%Y %R")[:20])
    )
    error = project.run_expecting_error("init", "--target", "y")
    assert "`time_format`" in str(error)
    assert "--time-format" in str(error)
    assert not (project / "task.toml").exists()
    project.run("init", "--target", "y", "--time-format", "%d/%m/%Y %H:%M")
    assert project.run_json("features")["features"] == ["x"]


def test_every_role_is_printed_and_the_task_trains_with_tied_times(project):
    table = TABLE.with_columns(
        shop=INDICES // 30,
        ware=INDICES // 10 % 3,
        Date=pl.lit("13/01/2024"),
        Time=format_times("%R").gather(np.maximum(INDICES % 10, 1)),
        state=np.resize(["on", "off"], 60),
        x=np.random.default_rng(0).normal(size=60),
        y=np.random.default_rng(1).integers(3, size=60),
    )
    project.write_table("data/train.csv", table)
    project.write_table("data/test.csv", table.drop("y"))
    stderr = project.run("init", "--sequence", "shop", "ware", "--target", "y").stderr
    for line in ("sequence: shop, ware", "order: Date, Time", "as categories: state"):
        assert line in stderr
    assert "`categorical`" in stderr

    project.run("cv", "--name=a", "--preset=trees", "--set=rounds=2", "--folds=2")
    project.run("ensemble")
    key_names = ["shop", "ware", "Date", "Time"]
    assert project.read_table("submission.csv")[key_names].equals(table[key_names])
    assert api.score_file(table[[*key_names, "y"]], table, task=project / "task.toml").mae == 0
