"""Validation of the keys of task.toml."""

import pytest
from support import RIDGE_OPTIONS
from tasks import PRESS_TASK, write_press_project, write_task

from vent.pipeline.tasks.registry import parse_task_record
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import TaskError


@pytest.mark.parametrize(
    ("overrides", "expected_key", "expected_value"),
    [
        ({"target": ["force"]}, "target", "targets"),
        ({"inputs": None}, "inputs", None),
        ({"inputs": ["drive", "drive"]}, "inputs", "drive"),
        ({"inputs": ["drive", "force"]}, "inputs", "force"),
        ({"targets": []}, "targets", None),
        ({"auxiliary": ["force"]}, "auxiliary", "force"),
        ({"sequence": ["cycle", "cycle"]}, "sequence", "cycle"),
        ({"scored": "tick <"}, "scored", "tick <"),
        ({"scored": "force > 0"}, "scored", "force"),
        ({"scored": "drive < avg(drive)"}, "scored", None),
        ({"scored": "key IN (SELECT key FROM read_csv('data/test.csv'))"}, "scored", "SELECT"),
        ({"weight": "wear"}, "weight", "wear"),
        ({"by": {"size": ["force"]}}, "by", "force"),
        ({"by": {"size": ["rmse"]}}, "by", "rmse"),
        ({"metric": "mse"}, "metric", "'mse'"),
        ({"missing": [["NA"]]}, "missing", "NA"),
        ({"causal": "yes"}, "causal", "yes"),
        ({"competition": "../other"}, "competition", "../other"),
        ({"validation": "forward", "order": None}, "validation", None),
        ({"validation": "backward"}, "validation", "backward"),
        ({"validation": "groups", "validation_gap": 1}, "validation_gap", "groups"),
        ({"validation_gap": -1}, "validation_gap", "-1"),
    ],
    ids=str,
)
def test_invalid_key_is_rejected_before_a_run_is_created(
    overrides, expected_key, expected_value, project
):
    write_task(write_press_project(project), PRESS_TASK | overrides)
    error = project.run_expecting_error("cv", *RIDGE_OPTIONS)
    assert isinstance(error, TaskError)
    assert error.key == expected_key
    if expected_value is not None:
        assert expected_value in str(error)
    assert not list(project.directory.glob("work/runs/*"))


def test_single_column_name_is_converted_to_a_list():
    task = Task.from_keys({"inputs": "drive", "targets": "force", "by": {"metal": "alloy"}})
    assert (task.inputs, task.targets, task.by) == (("drive",), ("force",), {"metal": ("alloy",)})


def test_task_round_trips_through_its_record():
    task = Task.from_keys(PRESS_TASK)
    assert parse_task_record(task.to_record()) == task
