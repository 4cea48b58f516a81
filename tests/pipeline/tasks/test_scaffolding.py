"""The files that `vent init` writes."""

import tomllib
from pathlib import Path

import polars as pl
import pytest
from tasks import TOY_OPTIONS, write_press_project

from vent import api
from vent.runtime.errors import ArgumentError, DataError, OutputPathError

INIT_COMMAND = ["init", "--sequence", "cycle", "--target", "force", "torque"]


@pytest.fixture
def project_without_task(project):
    write_press_project(project)
    (project / "task.toml").unlink()
    return project


def test_unknown_table_raises_an_error_that_advises_init(project_without_task):
    error = project_without_task.run_expecting_error("cv")
    assert isinstance(error, DataError)
    assert "vent init --sequence" in project_without_task.run_for_stderr("cv")


def test_init_overwrites_no_file(project_without_task):
    project_without_task.run(*INIT_COMMAND)
    expected_files = project_without_task.snapshot_files()
    error = project_without_task.run_expecting_error(*INIT_COMMAND[:-1])
    assert isinstance(error, OutputPathError)
    assert error.path == Path("mine.toml")
    assert "task.toml" in str(error)
    assert project_without_task.snapshot_files() == expected_files


def test_sequence_argument_requires_targets(tmp_path):
    with pytest.raises(ArgumentError) as exception_info:
        api.init(tmp_path, sequence="cycle")
    assert exception_info.value.argument == "sequence"
    assert not list(tmp_path.iterdir())


def test_generated_task_and_recipe_train_with_every_example_part(project_without_task):
    project = project_without_task
    project.run(*INIT_COMMAND)
    summary = project.run_json("features", "--recipe", "mine.toml")
    column_names = {name.partition("=")[0] for name in summary["features"]}
    input_names = {"tick", "operator", "alloy", "drive", "heat", "noise"}
    assert column_names == {*input_names, "change_in_4_steps"}
    assert (summary["targets"], summary["train_sequences"]) == (["force", "torque"], 24)

    recipe_text = (project / "mine.toml").read_text()
    for setting in ("block", "loss", "augment"):
        assert f"# {setting} = " in recipe_text
        recipe_text = recipe_text.replace(f"# {setting} = ", f"{setting} = ")
    (project / "mine.toml").write_text(recipe_text)
    size_options = [option for option in TOY_OPTIONS if "block=" not in option]
    project.run("cv", "--recipe=mine.toml", "--folds=2", "--epochs=1", *size_options)
    project.run("ensemble")
    assert project.read_table("submission.csv").columns == ["key", "force", "torque"]


@pytest.mark.parametrize(
    ("timestamps", "sequence_column", "expected_inputs"),
    [
        ([0.0, 0.5, 1.0, 1.5], None, ["cycle", "x"]),
        (["2024-01-02", "2024-01-01"] * 2, "cycle", ["x"]),
    ],
)
def test_init_infers_order_column_and_missing_value_code(
    timestamps, sequence_column, expected_inputs, tmp_path
):
    train = pl.DataFrame(
        {"timestamp": timestamps, "cycle": [1, 1, 2, 2], "x": [3, 1, 2, -999], "y": 0.5}
    )
    *_, task_path = api.init(
        tmp_path, train=train, test=train.drop("y"), sequence=sequence_column, targets="y"
    )
    task_keys = tomllib.loads(task_path.read_text())
    assert task_keys["order"] == "timestamp"
    assert task_keys["inputs"] == expected_inputs
    assert task_keys["missing"] == [-999]


def test_init_lists_a_target_of_true_and_false_as_categorical(tmp_path):
    train_path = tmp_path / "train.csv"
    train_path.write_text("x,fault,count\n3,TRUE,1\n1,FALSE,0\n2,,0\n5,FALSE,1\n")
    for index, train in enumerate([train_path, pl.read_csv(train_path)]):
        *_, task_path = api.init(tmp_path / str(index), train=train, targets=["fault", "count"])
        assert tomllib.loads(task_path.read_text())["categorical"] == ["fault"]


def test_init_reports_each_row_of_units_once(project):
    (project / "data").mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{index % 7}.5,{index}.25\n" for index in range(40))
    for name in ("train", "test"):
        (project / f"data/{name}.csv").write_text(f"force,speed\nkN,m/s\n{rows}")
    assert project.run("init", "--target=speed").stderr.count("as units") == 2
