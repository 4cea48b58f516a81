"""Reading tables as the ventilator task's sequences, directly and through the CLI."""

import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED_DIRECTORY, make_breaths, needs_shared

from vent.pipeline.datasets.dataset import read_task_table
from vent.runtime.errors import DataError, VentError
from vent.tables.errors import (
    DuplicateKeyError,
    InvalidValueError,
    MissingColumnsError,
    TableNotFoundError,
)
from vent.ventilator.task import VENTILATOR

FRAME = make_breaths()
CSV_TEXT = FRAME.write_csv()
TRAIN_PATH = Path("data/train.csv")


def read_breaths(table, labels, **options):
    return read_task_table(VENTILATOR, table, labels, **options)


def get_extra_columns(sequences):
    """Return the numeric, undeclared columns that features can read."""
    names = [name for name in sequences.columns if name not in FRAME.columns]
    columns = [sequences.get_column(name) for name in names]
    return {series.name: series.to_numpy() for series in columns if series.dtype.is_numeric()}


def assert_reads_as_frame(table):
    sequences = read_breaths(table, "required")
    for series in FRAME:
        np.testing.assert_array_equal(sequences[series.name], series)
    assert sequences.fingerprint == read_breaths(FRAME, "required").fingerprint


def format_csv_with_cell(name, value, frame=FRAME):
    """Return `frame` as CSV, with `value` in the column `name` of file row 4."""
    text_frame = frame.cast(pl.String)
    text_frame[2, name] = value
    return text_frame.write_csv()


def run_features_expecting_error(project, content):
    """Return the error of `vent features` on the training CSV `content`. It must write nothing."""
    (project / "data").mkdir()
    (project / TRAIN_PATH).write_text(content)
    error = project.run_expecting_error("features")
    assert str(TRAIN_PATH) in str(error)
    assert not (project / "work").exists()
    return error


def link_shared_sample(project, name):
    (project / "data").mkdir()
    (project / TRAIN_PATH).symlink_to(next(SHARED_DIRECTORY.glob(f"ventilator/as_saved/{name}*")))


def test_result_is_independent_of_row_order_column_order_and_format(save_table):
    shuffled = FRAME.sample(fraction=1, shuffle=True, seed=1).select(reversed(FRAME.columns))
    assert_reads_as_frame(save_table(shuffled))
    assert_reads_as_frame(save_table(FRAME.cast(pl.Float64)))


@given(length=st.integers(0, len(CSV_TEXT) - 1), suffix=st.binary(max_size=4))
def test_corrupt_file_raises_or_preserves_complete_rows(tmp_path_factory, length, suffix):
    path = tmp_path_factory.getbasetemp() / "truncated.csv"
    path.write_bytes(CSV_TEXT[:length].encode() + suffix)
    try:
        sequences = read_breaths(path, "required")
    except VentError as error:
        assert path.name in str(error)
    else:
        expected = FRAME.head(len(sequences["id"]))
        np.testing.assert_array_equal(sequences["u_in"], expected["u_in"])
        np.testing.assert_allclose(
            sequences["pressure"][sequences.scored], expected.filter(u_out=0)["pressure"], atol=1e-3
        )


def test_dtype_is_not_inferred_from_leading_integer_rows(tmp_path):
    frame = make_breaths(100).with_columns(
        u_in=pl.when(pl.col("id") < 700).then(pl.lit("0")).otherwise(pl.lit("0.5"))
    )
    path = tmp_path / "train.csv"
    frame.write_csv(path)
    assert read_breaths(path, "required")["u_in"].sum() == 0.5 * 101


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("u_in", None),
        ("pressure", "NaN"),
        ("time_step", "inf"),
        ("R", "n/a"),
        ("u_in", "100.5"),
        ("id", "2.5"),
    ],
)
def test_invalid_cell_reports_its_location_and_value(name, value, project):
    error = run_features_expecting_error(project, format_csv_with_cell(name, value))
    assert isinstance(error, InvalidValueError)
    assert (error.source, error.row, error.column, error.value) == (str(TRAIN_PATH), 4, name, value)


def test_duplicate_id_raises(project):
    error = run_features_expecting_error(project, format_csv_with_cell("id", "1"))
    assert isinstance(error, DuplicateKeyError)
    assert (error.source, error.column) == (str(TRAIN_PATH), "id")
    assert "id 1" in str(error)


def test_constant_input_that_changes_within_a_breath_raises(project):
    error = run_features_expecting_error(project, format_csv_with_cell("C", "50"))
    assert isinstance(error, InvalidValueError)
    assert (error.source, error.column, error.value) == (str(TRAIN_PATH), "C", "50")
    assert "breath 1" in str(error)


def test_missing_columns_are_reported_with_an_out_of_range_cell(project):
    frame = FRAME.drop("id", "breath_id", "time_step")
    error = run_features_expecting_error(project, format_csv_with_cell("u_out", "-1", frame))
    assert isinstance(error, MissingColumnsError)
    assert error.missing == ["id", "breath_id", "time_step"]
    assert (error.__cause__.row, error.__cause__.column) == (4, "u_out")
    assert error.__cause__.hint


# By case: the file content, and a value that the error message must contain.
TASK_VIOLATIONS = {
    "truncated number": (FRAME.filter(u_out=0).write_csv()[:-15], "pressure"),
    "no scored step": (FRAME.with_columns(u_out=1).write_csv(), "u_out = 0"),
    "too many categories": (make_breaths(13).with_columns(R="breath_id").write_csv(), "13"),
}


@pytest.mark.parametrize("case", TASK_VIOLATIONS)
def test_table_that_fails_a_task_check_raises(case, project):
    content, expected_value = TASK_VIOLATIONS[case]
    assert expected_value in str(run_features_expecting_error(project, content))


def test_missing_or_unreadable_file_raises(project):
    assert "vent download" in project.run("features", status=1).stderr
    error = project.run_expecting_error("match", "missing.csv", "--out", "m.csv")
    assert (type(error), error.source) == (TableNotFoundError, "missing.csv")
    (project / "directory.csv").mkdir()
    error = project.run_expecting_error("match", "directory.csv", "--out", "m.csv")
    assert (type(error), error.source) == (DataError, "directory.csv")


def test_unseen_category_in_test_data_raises_before_writing(project):
    project.write_table("data/train.csv", FRAME)
    project.write_table("data/test.csv", FRAME.with_columns(pl.col("R").replace(20, 25)))
    message = str(project.run_expecting_error("features"))
    assert all(value in message for value in ("test.csv", "breath 4", "25"))
    assert not (project / "work").exists()


def test_short_last_breath_is_accepted_and_logged(project):
    project.write_table("data/train.csv", FRAME.head(43))
    stderr = project.run("features").stderr
    assert "breath 16" in stderr
    assert "3 steps" in stderr


def test_target_column_is_not_read_if_labels_are_ignored(tmp_path):
    path = tmp_path / "test.csv"
    FRAME.with_columns(pressure=pl.lit("?")).write_csv(path)
    expected = read_breaths(FRAME.drop("pressure"), "ignored")
    assert read_breaths(path, "ignored").fingerprint == expected.fingerprint


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected_values"),
    [
        ("head_crlf", ["breath 76", "39 steps", "63"]),
        ("single_breath", ["64"]),
        ("three_breaths", ["u_in", "-0.9"]),
        ("demo_test", ["id, breath_id, time_step"]),
        ("git_lfs", ["version https://git-lfs.github.com/spec/v1"]),
    ],
)
def test_unusable_real_file_is_rejected(name, expected_values, project):
    link_shared_sample(project, name)
    stderr = project.run("cv", "--preset", "small", "--folds", 64, status=1).stderr
    assert all(value in stderr for value in expected_values), stderr


def test_competition_archive_provides_train_and_test_members(project):
    (project / "data").mkdir()
    path = project / "data/ventilator-pressure-prediction.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("train.csv", CSV_TEXT)
    assert project.run_json("features")["test_breaths"] == 0
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("test.csv", FRAME.head(16).write_csv())
    assert project.run_json("features")["test_breaths"] == 2
    error = project.run_expecting_error("match", path, "--out", "m.csv")
    assert (type(error), error.source) == (DataError, str(path))
    assert str(path / "test.csv") in str(error)


def test_partial_labels_may_be_empty_but_not_invalid(save_table):
    labels = FRAME["pressure"].clone().scatter([1, 2], [None, np.nan])
    sequences = read_breaths(save_table(FRAME.with_columns(labels)), "partial")
    np.testing.assert_array_equal(sequences["pressure"], labels.to_numpy())
    with pytest.raises(InvalidValueError) as exc_info:
        read_breaths(save_table(FRAME.with_columns(labels.scatter(5, np.inf))), "partial")
    assert (exc_info.value.column, exc_info.value.value) == ("pressure", "inf")
    with pytest.raises(MissingColumnsError) as exc_info:
        read_breaths(save_table(FRAME.drop("pressure")), "partial")
    assert exc_info.value.missing == ["pressure"]
    assert read_breaths(save_table(FRAME.drop("pressure")), "optional").is_labeled is False


@pytest.mark.parametrize("label_mode", ["required", "partial", "optional", "ignored"])
def test_other_columns_exclude_the_target_and_its_copies(label_mode, save_table):
    frame = FRAME.with_columns(
        pl.when(pl.col("id") > 1).then(pl.col("id") / 2).alias("Half id"),
        pl.col("id").alias("Unnamed: 0"),
        pl.col("pressure").alias("pressure.1"),
        starts=pl.col("id") > 3,
        note=pl.when(pl.col("id") == 1).then(pl.lit("text")).otherwise(pl.lit("1")),
    ).rename({"pressure": " Pressure"})
    sequences = read_breaths(save_table(frame.reverse()), label_mode, other_columns=True)
    extra_columns = get_extra_columns(sequences)
    dtypes = {name: values.dtype for name, values in extra_columns.items()}
    assert dtypes == {"Half id": np.float64, "starts": np.float64}
    np.testing.assert_array_equal(extra_columns["Half id"], [np.nan, *np.arange(2, 49) / 2])
    np.testing.assert_array_equal(extra_columns["starts"], np.arange(1, 49) > 3)
    assert get_extra_columns(read_breaths(save_table(frame), label_mode)) == {}


@pytest.mark.parametrize("name", ["train.parquet", "train"])
def test_parquet_directory_is_discovered_as_the_training_table(name, project):
    directory = project / "data" / name
    directory.mkdir(parents=True)
    FRAME.head(20).write_parquet(directory / "part-0.parquet")
    FRAME.slice(20).write_parquet(directory / "part-1.parquet")
    assert "6 training breaths of 8 steps" in project.run("features").stdout


def test_truncation_check_applies_only_to_text_files():
    frame = FRAME.filter(u_out=0)
    frame[-1, "pressure"] = 6.0
    assert read_breaths(frame, "required")["pressure"][-1] == 6
