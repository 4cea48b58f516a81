"""A task's tables after reading, validation, and preparation by its post-processor."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from vent.features.profile import ClockProfile, Profile, build_profile
from vent.pipeline.datasets.simulated import is_simulated
from vent.pipeline.tasks.post_processor import PostProcessor
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError
from vent.storage.workspace import Workspace
from vent.tables import Table
from vent.tables.sequence_reader import LabelMode, read_sequences
from vent.tables.sequences import Sequences


@dataclass(frozen=True)
class Dataset:
    """A command's tables. With `use_side_input`, each has the task's side input, if any."""

    task: Task
    train: Sequences
    test: Sequences | None
    post_processor: PostProcessor
    use_side_input: bool
    is_simulated: bool  # whether the simulator generated the training table
    workspace: Workspace

    @functools.cached_property
    def profile(self) -> Profile:
        """The profile of the task's inputs in the training table."""
        return build_profile(self.train, self.task.inputs)

    @functools.cached_property
    def clock(self) -> ClockProfile | None:
        """The profile of the training table's `order` column, if it has one."""
        return ClockProfile.from_sequences(self.train)

    def build_profile(self, column_names: Iterable[str]) -> Profile:
        """Return the profile of those `column_names` that the training table has."""
        available_names = [name for name in column_names if name in self.train.columns]
        unprofiled_names = [name for name in available_names if name not in self.profile]
        combined_profile = {**self.profile, **build_profile(self.train, unprofiled_names)}
        return {name: combined_profile[name] for name in available_names}

    def read_table(self, table: Table, labels: LabelMode, *, other_columns: bool) -> Sequences:
        """Read `table` with the column types of the training table, and prepare it."""
        sequences = read_task_table(self.task, table, labels, other_columns=other_columns)
        # This raises on values that no model can predict. Its return value is reported later.
        self.task.describe_unit_mismatch(sequences, self.profile)
        return self.prepare(sequences)

    def prepare(self, sequences: Sequences) -> Sequences:
        """Return `sequences` with their side input, or unchanged if it is disabled."""
        if not self.use_side_input:
            return sequences
        return self.post_processor.prepare(sequences, self.workspace.side_inputs)

    def with_training_side_input(self) -> "Dataset":
        """Return a copy with the side input enabled, and attached to the training table only."""
        if self.post_processor.disabled_reason:
            return replace(self, use_side_input=True)
        post_processor, train = self.post_processor.fit(
            self.train, self.workspace.side_inputs, use_side_input=True
        )
        return replace(self, train=train, post_processor=post_processor, use_side_input=True)


def load_dataset_from_tables(
    task: Task,
    train: Table,
    test: Table | None,
    workspace: Workspace,
    *,
    use_side_input: bool,
    other_columns: bool = False,
) -> Dataset:
    """Read, validate and prepare `train` and `test`, and return them as a `Dataset`."""
    task, train_sequences = read_training_table(
        task, train, "required", other_columns=other_columns
    )
    require_scored_steps(train_sequences)
    _require_labels(task, train_sequences)
    cache_directory = workspace.side_inputs if use_side_input else None
    post_processor, train_sequences = task.post_processor_type.fit(
        train_sequences, cache_directory, use_side_input=use_side_input
    )
    dataset = Dataset(
        task=task,
        train=train_sequences,
        test=None,
        post_processor=post_processor,
        use_side_input=use_side_input,
        is_simulated=is_simulated(train),
        workspace=workspace,
    )
    if test is not None:
        test_sequences = dataset.read_table(test, "ignored", other_columns=other_columns)
        # The dataclass is frozen, and `replace` would discard the cached `profile`.
        object.__setattr__(dataset, "test", test_sequences)
    return dataset


def read_training_table(
    task: Task, table: Table, labels: LabelMode, *, other_columns: bool = False
) -> tuple[Task, Sequences]:
    """Return `task` with the column types and classes that `table` decides, and its sequences."""
    if not task.has_fixed_schema:
        task = task.without_column_types()
    sequences = read_task_table(task, table, labels, other_columns=other_columns)
    return cast(Task, sequences.table_schema), sequences


def read_task_table(
    task: Task, table: Table, labels: LabelMode, *, other_columns: bool = False
) -> Sequences:
    """Return the result of `read_sequences`, validated by `task.validate_table`."""
    sequences = read_sequences(task, table, labels, other_columns=other_columns)
    task.validate_table(sequences)
    return sequences


def require_scored_steps(sequences: Sequences) -> None:
    """Raise `DataError` unless `sequences` have at least one scored step."""
    if not sequences.scored.any():
        raise DataError(
            f"Cannot use {sequences.source}: no step has {sequences.table_schema.scored}, the "
            "task's `scored` condition.",
            source=sequences.source,
        )


def _require_labels(task: Task, sequences: Sequences) -> None:
    """Raise `DataError` unless each of the task's outputs has a label on a scored step."""
    for name, labels in zip(task.outputs, sequences.labels.T, strict=True):
        if np.isnan(labels).all():
            raise DataError(
                f"Cannot use {sequences.source}: {name} is empty on every scored step.",
                source=sequences.source,
                column=name,
            )
