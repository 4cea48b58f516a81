"""Lookup of tables in the data directory."""

import zipfile

import pytest
from tasks import PRESS_TASK

from vent.pipeline.datasets.files import find_tables, require_no_existing_data
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError, OutputPathError

TASK = Task.from_keys(PRESS_TASK)


def test_csv_takes_precedence_over_parquet_and_the_competition_archive(tmp_path):
    archive_path = tmp_path / "press-contest.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("train.csv", "")
    assert find_tables(TASK, None, None, tmp_path) == (archive_path / "train.csv", None)
    for filename in ("train.parquet", "train.csv"):
        (tmp_path / filename).touch()
        assert find_tables(TASK, None, None, tmp_path) == (tmp_path / filename, None)


def test_missing_training_table_raises_data_error(tmp_path):
    with pytest.raises(DataError) as exception_info:
        find_tables(TASK, None, None, tmp_path)
    assert exception_info.value.source == str(tmp_path / "train.csv")


@pytest.mark.parametrize("filename", ["test.parquet", "answers.csv"])
def test_existing_data_raises_output_path_error(filename, tmp_path):
    (tmp_path / filename).touch()
    with pytest.raises(OutputPathError) as exception_info:
        require_no_existing_data(TASK, tmp_path, "answers.csv")
    assert exception_info.value.path == tmp_path / filename
