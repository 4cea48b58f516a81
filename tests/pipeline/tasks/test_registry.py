"""Resolution of a command's task."""

import pytest
from tasks import PRESS_TASK, write_press_project, write_task

from vent.pipeline.tasks.registry import find_task
from vent.runtime.errors import TaskError


def test_option_overrides_environment_variable_which_overrides_default_file(project, monkeypatch):
    write_press_project(project)
    write_task(project, PRESS_TASK | {"inputs": ["drive"]}, "variable.toml")
    write_task(project, PRESS_TASK | {"inputs": ["noise"]}, "option.toml")
    monkeypatch.setenv("VENT_TASK", "variable.toml")
    assert project.run_json("features")["features"] == ["drive"]
    assert project.run_json("features", "--task", "option.toml")["features"] == ["noise"]


@pytest.mark.parametrize("content", [None, b"inputs = [", b"\xff\xfe", b"metric = 3"], ids=repr)
def test_missing_or_malformed_file_raises_task_error_with_its_path(content, tmp_path):
    task_path = tmp_path / "custom.toml"
    if content is not None:
        task_path.write_bytes(content)
    with pytest.raises(TaskError, match=r"custom\.toml"):
        find_task(task_path)
