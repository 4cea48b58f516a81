"""Resolves a command's task from a user's file or from the registry of built-in tasks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vent.pipeline.recipes.settings import read_toml
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import TaskError
from vent.storage.user_code.code import UserCode

TASK_FILENAME = "task.toml"  # the default task file, in the working directory
TaskSource = Task | Path | str | Mapping[str, Any] | None

_BUILT_IN_TASKS: dict[str, Task] = {}


def register_task(task: Task) -> Task:
    """Register a built-in task under its name, and return the registered task."""
    return _BUILT_IN_TASKS.setdefault(task.name, task)


def get_default_task() -> Task:
    """Return the built-in task that was registered first."""
    return next(iter(_BUILT_IN_TASKS.values()))


def parse_task_record(record: dict[str, Any], metric_code: UserCode | None = None) -> Task:
    """Return the task of a `record` that `Task.to_record` produced."""
    if "name" in record:
        return _BUILT_IN_TASKS[record["name"]]
    return Task.from_record(record, metric_code)


def find_task(source: TaskSource = None, fallback: Task | None = None) -> Task:
    """Return the task from `source`, $VENT_TASK, task.toml, `fallback` or the default, in order."""
    source = source or os.environ.get("VENT_TASK")
    if not source and os.path.lexists(TASK_FILENAME):
        source = TASK_FILENAME
    if not source:
        return fallback or get_default_task()
    if isinstance(source, Task):
        return source
    if isinstance(source, Mapping):
        return Task.from_keys(source)
    if str(source) in _BUILT_IN_TASKS:
        return _BUILT_IN_TASKS[str(source)]
    path = Path(source).expanduser()
    keys = read_toml(path, "task")
    try:
        return Task.from_keys(keys, path.parent)
    except TaskError as error:
        raise error.with_context(f"In {path}:") from None
