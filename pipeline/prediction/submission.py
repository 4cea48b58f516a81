"""Builds a submission table from predictions."""

from typing import cast

import numpy as np
import polars as pl

from vent.pipeline.tasks.class_selection import select_class_names
from vent.pipeline.tasks.post_processor import PostProcessor
from vent.pipeline.tasks.task import Task
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences


def build_submission(
    sequences: Sequences,
    predictions: np.ndarray,
    post_processor: PostProcessor,
    *,
    probabilities: bool = False,
) -> pl.DataFrame:
    """Return every row's ids and outputs, from (scored steps, prediction columns) `predictions`.

    The columns are those of `list_submission_outputs`. On an unscored step, a number is 0,
    quantized by `post_processor`, and each probability is 0, which selects the first class.
    """
    task = cast(Task, sequences.table_schema)
    fill_value = post_processor.quantize(np.zeros(1))
    values = np.full((predictions.shape[1], len(sequences.scored)), fill_value)
    values[:, sequences.scored] = predictions.T
    columns: dict[str, np.ndarray | pl.Series] = {}
    columns.update(zip(task.prediction_columns, values, strict=True))
    for output, column_slice in zip(task.outputs, task.output_layout.slices, strict=True):
        if is_single_probability(task, output):
            columns[output] = values[column_slice][task.scorer.get_positive_index(output)]
        elif output in task.classes:
            columns[output] = select_class_names(task, output, values.T)
    key_columns = map(sequences.get_column, list_submission_keys(task))
    output_names = list_submission_outputs(task, probabilities=probabilities)
    frame = pl.DataFrame([*key_columns, *(pl.Series(name, columns[name]) for name in output_names)])
    return frame[get_submission_order(sequences)]


def list_submission_outputs(
    task: Task, *, probabilities: bool = False, include_auxiliary: bool = True
) -> list[str]:
    """Return the columns of a submission that hold predictions.

    A class target's column holds its class. If the metric takes probabilities, it holds that of the
    positive one of two classes, or else each class has a column instead. With `probabilities`,
    every output has its column, and then every class has one.
    """
    if probabilities:
        return list(dict.fromkeys([*task.outputs, *task.prediction_columns]))
    names: list[str] = []
    outputs = task.outputs if include_auxiliary else task.targets
    for output, columns in zip(outputs, task.output_layout.slices, strict=False):
        if _takes_probabilities(task, output) and len(task.classes[output]) != 2:
            names += task.prediction_columns[columns]
        else:
            names.append(output)
    return names


def list_submission_keys(table_schema: TableSchema) -> list[str]:
    """Return the columns that precede the predictions in a submission."""
    if table_schema.is_positional:
        return table_schema.columns_by_key["sequence"]
    return table_schema.keys


def get_submission_order(sequences: Sequences) -> np.ndarray | slice:
    """Return the index that sorts the rows by an integer id, or else into their table's order."""
    id_name = sequences.table_schema.id
    if id_name and sequences.get_column(id_name).dtype.is_integer():
        ids = sequences.get_column(id_name)
        return slice(None) if ids.is_sorted() else ids.arg_sort().to_numpy()
    if sequences.file_row_indices is None:
        return slice(None)
    return np.argsort(sequences.file_row_indices)


def is_single_probability(task: Task, output: str) -> bool:
    """Return whether the column `output` holds the probability of one of two classes."""
    return _takes_probabilities(task, output) and len(task.classes[output]) == 2


def _takes_probabilities(task: Task, output: str) -> bool:
    """Return whether the metric scores `output` by its probabilities."""
    is_class_target = output in task.classes and output in task.targets
    return is_class_target and task.scorer.response == "probabilities"
