"""Exclusion of columns that duplicate a target when a task's table is read."""

import polars as pl
import pytest
from tasks import OUTPUTS, PRESS_TASK, make_cycles

from vent.pipeline.datasets.dataset import read_task_table
from vent.pipeline.tasks.task import Task

TASK = Task.from_keys(PRESS_TASK)
NON_TARGET_COLUMNS = make_cycles().drop(OUTPUTS).columns


@pytest.mark.parametrize("label_mode", ["required", "optional", "ignored"])
def test_target_copy_is_detected_by_its_values_and_not_its_name(label_mode, save_table):
    distinct_columns = {
        "force_x": pl.col("drive"),
        "force2": pl.col("force") + 1,
        "wear_y": pl.lit(0),
    }
    target_copies = {
        "exact": pl.col("force"),
        "rounded": pl.col("force").round(),
        "float32": pl.col("wear").cast(pl.Float32),
        "imputed": pl.col("torque").replace(-999, 0),
    }
    table = make_cycles().with_columns(**distinct_columns, **target_copies)
    table = table.rename({"force": "Force "})
    sequences = read_task_table(TASK, save_table(table), label_mode, other_columns=True)
    assert set(sequences.columns) == {*NON_TARGET_COLUMNS, *distinct_columns}
    assert sequences.is_labeled == (label_mode != "ignored")


def test_placeholder_target_in_the_test_table_excludes_no_column():
    table = make_cycles().with_columns(force=0, force_x=0, torque=pl.lit("?"))
    sequences = read_task_table(TASK, table, "ignored", other_columns=True)
    assert set(sequences.columns) == {*NON_TARGET_COLUMNS, "force_x"}
