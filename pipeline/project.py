"""The context of every command: a task, a workspace, and lazily loaded tables."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vent.pipeline.datasets.dataset import Dataset, load_dataset_from_tables
from vent.pipeline.datasets.files import find_tables, list_data_files, resolve_table
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.tasks.registry import TaskSource, find_task, get_default_task
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import VentError
from vent.runtime.progress import log_info
from vent.storage.store import Store
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.tables import Table


@dataclass(frozen=True)
class Project:
    """A task with its workspace. `train` and `test` default to the tables in `data_directory`."""

    task: Task
    workspace: Workspace
    data_directory: OptionalDirectory = None
    train: Table | None = None
    test: Table | None = None
    use_side_input: bool = True
    # The loaded dataset of each task, or None if it is unavailable. Copies share this cache.
    _dataset_cache: dict[str, Dataset | None] = field(default_factory=dict, repr=False)

    @property
    def runs(self) -> Store[Run]:
        """The stored runs, scored by the task's metric."""
        return open_run_store(self.workspace, self.task)

    def with_task(self, task: Task) -> "Project":
        """Return a copy of the project with `task`."""
        return replace(self, task=task)

    def with_fallback_task(self, task: Task) -> "Project":
        """Return the project with `task` if its task is the default one, or else unchanged."""
        if self.task is get_default_task():
            return self.with_task(task)
        return self

    def needs_other_columns(self, runs: Iterable[Run]) -> bool:
        """Return whether any of `runs` may read a column that the task does not name."""
        return any(run.reads_other_columns or run.task != self.task for run in runs)

    def load_dataset(
        self,
        test: Literal["required", "optional", "skipped"],
        *,
        other_columns: bool = False,
        prepare: bool = True,
    ) -> Dataset:
        """Read and validate the tables, and cache the dataset for `find_dataset`.

        From then on, `task` has the column types and the classes of the training table.

        Args:
            test: Whether the test table must exist, is read if it exists, or is not read.
            other_columns: Whether to read the columns that the task does not name.
            prepare: If false, the side input is deferred until `find_dataset` is called.
        """
        train_table, test_table = self._resolve_tables(test)
        dataset = load_dataset_from_tables(
            self.task,
            train_table,
            test_table,
            self.workspace,
            use_side_input=self.use_side_input and prepare,
            other_columns=other_columns,
        )
        self._dataset_cache[_get_cache_key(dataset.task)] = dataset
        # The tasks are equal, and the dataset's has the column types and the classes.
        object.__setattr__(self, "task", dataset.task)
        return dataset

    def decide_task(self) -> Task:
        """Return the task with the column types and the classes of the training table, if any."""
        is_decided = self.task.has_fixed_schema or self.task.column_types is not None
        if not is_decided and self.find_table("train") is not None:
            self.load_dataset("skipped")
        return self.task

    def find_table(self, role: Literal["train", "test"]) -> Table | None:
        """Return the explicit table for `role`, or else the data directory's, or else None."""
        table = self.train if role == "train" else self.test
        if table is not None:
            return table
        paths = list_data_files(self.task, self.data_directory, role)
        return paths[0] if paths else None

    def find_dataset(self, run: Run) -> Dataset | None:
        """Return the dataset that `run` was trained on, or None. It is read at most once."""
        cache_key = _get_cache_key(self.task)
        dataset = self._dataset_cache.get(cache_key)
        if dataset is None or not run.is_trained_on(dataset.train):
            cache_key = _get_cache_key(run.task)
            if cache_key not in self._dataset_cache:
                self._dataset_cache[cache_key] = self.with_task(run.task)._try_load_dataset()
            dataset = self._dataset_cache[cache_key]
        if dataset is None or not run.is_trained_on(dataset.train):
            return None
        if self.use_side_input and not dataset.use_side_input:
            dataset = dataset.with_training_side_input()
            self._dataset_cache[cache_key] = dataset
        return dataset

    def _resolve_tables(self, test_mode: str) -> tuple[Table, Table | None]:
        """Return the training table and the test table. `test_mode` is as in `load_dataset`."""
        if test_mode == "optional":
            return find_tables(self.task, self.train, self.test, self.data_directory)
        train_table = resolve_table(self.task, self.train, self.data_directory, "train")
        if test_mode == "required":
            return train_table, resolve_table(self.task, self.test, self.data_directory, "test")
        return train_table, None

    def _try_load_dataset(self) -> Dataset | None:
        """Return the training dataset, or None if the data directory has no valid table.

        An error in an explicit `train` propagates.
        """
        try:
            if self.find_table("train") is None:
                return None
            return self.load_dataset("skipped")
        except VentError as error:
            if self.train is not None:
                raise
            log_info(str(error))
            return None


def open_project(
    task: TaskSource = None,
    train: Table | None = None,
    test: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
    use_side_input: bool = True,
    runs: Any = (),
) -> Project:
    """Return the project for a public function's arguments. The fallback task is `runs[0]`'s."""
    workspace = Workspace.resolve(work)
    named_runs = open_run_store(workspace).open_many(runs)
    fallback_task = named_runs[0].task if named_runs else None
    return Project(find_task(task, fallback_task), workspace, data, train, test, use_side_input)


def _get_cache_key(task: Task) -> str:
    return json.dumps(task.to_record())
