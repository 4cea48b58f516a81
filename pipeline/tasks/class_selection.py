"""Selects the class that a task's metric calls for, from a class target's probabilities."""

import numpy as np
import polars as pl

from vent.pipeline.tasks.task import Task
from vent.tables.classes import decode_classes


def select_class_names(task: Task, output: str, predictions: np.ndarray) -> pl.Series:
    """Return the (steps,) classes of `output` for (steps, prediction columns) `predictions`."""
    index = task.outputs.index(output)
    probabilities = predictions[:, task.output_layout.slices[index]]
    if output in task.targets:
        class_indices = task.scorer.select_classes(index, probabilities)
    else:
        class_indices = probabilities.argmax(axis=1)
    return decode_classes(pl.Series(output, class_indices), task.classes[output])


def get_class_column_names(task: Task, stage: str) -> dict[str, str]:
    """Return the name of each class target's selected class at `stage`, as in `final_state`."""
    return {output: task.make_unique_name(f"{stage}_{output}") for output in task.classes}


def add_selected_classes(task: Task, frame: pl.DataFrame, stage: str) -> pl.DataFrame:
    """Return `frame`, which has the predictions of `stage`, with their selected classes."""
    if not task.classes:
        return frame
    predictions = np.column_stack([frame.get_column(name) for name in task.get_output_names(stage)])
    return frame.with_columns(
        select_class_names(task, output, predictions).alias(name)
        for output, name in get_class_column_names(task, stage).items()
    )
