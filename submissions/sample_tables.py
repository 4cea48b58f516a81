"""Converts a table in the format of the sample submission back to the task's own columns."""

import numpy as np
import polars as pl

from vent.pipeline.prediction.sample_file import SampleFile, find_sample_path
from vent.pipeline.prediction.sample_submission import match_sample
from vent.pipeline.prediction.submission import get_submission_order, list_submission_keys
from vent.pipeline.project import Project
from vent.submissions.alignment import get_key_names
from vent.submissions.prediction_columns import normalize_column_names
from vent.submissions.upload import build_upload
from vent.tables import Table, read_header
from vent.tables.sequence_reader import read_sequences


def restore_task_columns(table: Table, project: Project) -> Table:
    """Return `table` with the task's keys and outputs, if it has the sample's columns instead."""
    test_table = project.find_table("test")
    sample_path = find_sample_path(test_table)
    if test_table is None or sample_path is None:
        return table
    sample = SampleFile.open(sample_path, project.task.encoding)
    table = sample.decode_table(table)
    names = [name.strip() for name in sample.names]
    task_names = normalize_column_names([*get_key_names(project.task), *project.task.outputs])
    if normalize_column_names(names) <= task_names or read_header(table)[: len(names)] != names:
        return table

    task = project.decide_task()
    test = read_sequences(task, test_table, "ignored")
    layout = match_sample(sample_path, task, test_table, test)
    cells = build_upload(table, task, test_table, sample_path).table
    keys = [
        test.get_column(name)[get_submission_order(test)].gather(layout.row_indices)
        for name in list_submission_keys(task)
    ]
    values = [
        cells.get_column(name).alias(output) for name, output in layout.roles.predictions.items()
    ]
    return pl.DataFrame([*keys, *values])[np.argsort(layout.row_indices)]
