"""Class targets: their names, their indices, and their storage with a run."""

import numpy as np
import polars as pl
import pytest

from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError
from vent.tables.sequence_reader import read_sequences


def read_labels(labels, task=None, **keys):
    task = task or Task.from_keys({"inputs": ["x"], "targets": ["y"], **keys})
    return read_sequences(task, pl.DataFrame({"x": range(len(labels)), "y": labels}), "required")


@pytest.mark.parametrize(
    ("labels", "keys", "classes", "indices"),
    [
        (["walk", "none", None, "NA", "run"], {}, ("none", "run", "walk"), [2, 0, -1, -1, 1]),
        ([10.0, 2.0, -9.0], {"categorical": "y", "missing": [-9]}, ("2", "10"), [1, 0, -1]),
        (["1.0", "07", "1.0"], {"categorical": "y"}, ("1.0", "07"), [0, 1, 0]),
    ],
)
def test_labels_become_class_indices(labels, keys, classes, indices):
    train = read_labels(labels, **keys)
    assert train.table_schema.classes == {"y": classes}
    assert np.nan_to_num(train.labels[:, 0], nan=-1).tolist() == indices


def test_other_table_uses_training_classes():
    task = read_labels(["1.0", "2.0", "3.0"], categorical="y").table_schema
    assert read_labels([3, 2], task).labels[:, 0].tolist() == [2, 1]
    with pytest.raises(DataError) as raised:
        read_labels([3, 4], task)
    assert (raised.value.row, raised.value.column, raised.value.value) == (2, "y", "4")


def test_malformed_number_is_not_a_class():
    with pytest.raises(DataError) as raised:
        read_labels(["1.5", "2.5", "2..5", "3.5"])
    assert (raised.value.row, raised.value.value) == (3, "2..5")


def test_thousands_of_classes_are_rejected():
    with pytest.raises(DataError, match="2,000 classes"):
        read_labels([f"note {index}" for index in range(2000)])
