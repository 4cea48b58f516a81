"""Finds a task's tables in the data directory."""

import os
import zipfile
from pathlib import Path

from vent.pipeline.datasets.simulated import MARKER_FILENAME
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError, OutputPathError, format_command, format_option
from vent.runtime.progress import log_info
from vent.storage.records import explain_read_errors
from vent.storage.workspace import OptionalDirectory
from vent.tables import Table
from vent.tables.directory_source import list_parts
from vent.tables.sources import BINARY_SUFFIXES

# The suffixes of a table's file, in order of precedence.
TABLE_SUFFIXES = (".csv", ".csv.gz", ".csv.zip", ".zip", *BINARY_SUFFIXES, ".tsv")


def resolve_data_directory(data_directory: OptionalDirectory) -> Path:
    """Return `data_directory`, or else $VENT_DATA, or else data/."""
    return Path(data_directory or os.environ.get("VENT_DATA") or "data").expanduser()


def list_data_files(task: Task | None, data_directory: OptionalDirectory, role: str) -> list[Path]:
    """Return the candidate paths for `role`, "train" or "test", in order of precedence.

    If there is none, return the table's path within the archive of the task's competition.
    """
    directory = resolve_data_directory(data_directory)
    candidate_paths = [directory / f"{role}{suffix}" for suffix in TABLE_SUFFIXES]
    existing_paths = [path for path in candidate_paths if path.exists()]
    if list_parts(directory / role):
        existing_paths.append(directory / role)
    if existing_paths or task is None:
        return existing_paths

    archive_path = directory / f"{task.competition}.zip"
    if not archive_path.exists():
        return []
    with (
        explain_read_errors(archive_path, "Download it again."),
        zipfile.ZipFile(archive_path) as archive,
    ):
        return [archive_path / name for name in archive.namelist() if name == f"{role}.csv"]


def resolve_table(
    task: Task, table: Table | None, data_directory: OptionalDirectory, role: str
) -> Table:
    """Return `table`, or else the path for `role` in `data_directory`, or raise `DataError`."""
    if table is not None:
        return table
    paths = list_data_files(task, data_directory, role)
    if not paths:
        raise _build_missing_table_error(task, data_directory, role)
    selected_path, *ignored_paths = paths
    if ignored_paths:
        ignored_names = ", ".join(path.name for path in ignored_paths)
        log_info(f"Using {selected_path}, and not {ignored_names}.")
    return selected_path


def find_tables(
    task: Task, train: Table | None, test: Table | None, data_directory: OptionalDirectory
) -> tuple[Table, Table | None]:
    """Return the training table and the optional test table.

    `data_directory` is searched only if `train` is None.
    """
    if train is not None:
        return train, test
    train = resolve_table(task, None, data_directory, "train")
    if test is None and not list_data_files(task, data_directory, "test"):
        expected_path = resolve_data_directory(data_directory) / "test.csv"
        log_info(f"There is no {expected_path}. A submission will need it.")
        return train, None
    return train, resolve_table(task, test, data_directory, "test")


def require_no_existing_data(task: Task, data_directory: Path, *other_filenames: str) -> None:
    """Raise `OutputPathError` if `data_directory` contains a table or any of `other_filenames`."""
    other_paths = [data_directory / filename for filename in other_filenames]
    existing_paths = [
        *list_data_files(task, data_directory, "train"),
        *list_data_files(task, data_directory, "test"),
        *(path for path in other_paths if path.exists()),
    ]
    if existing_paths:
        existing_names = ", ".join(path.name for path in existing_paths)
        raise OutputPathError(
            f"{data_directory} already contains {existing_names}, and vent never overwrites data. "
            f"Move the files, or specify another directory with {format_option('--data')}.",
            path=existing_paths[0],
        )


def list_reserved_paths(data_directory: OptionalDirectory) -> list[Path]:
    """Return the paths in `data_directory` that no output may use, whether or not they exist."""
    directory = resolve_data_directory(data_directory)
    roles = ("train", "test", "answers")
    table_paths = [directory / f"{role}{suffix}" for role in roles for suffix in TABLE_SUFFIXES]
    return [*table_paths, directory / "sample_submission.csv", directory / MARKER_FILENAME]


def _build_missing_table_error(
    task: Task, data_directory: OptionalDirectory, role: str
) -> DataError:
    expected_path = resolve_data_directory(data_directory) / f"{role}.csv"
    remedies = ["Add the file", f"specify another directory with {format_option('--data')}"]
    if task.competition:
        remedies.append(f"run {format_command('download')}")
    message = f"There is no {expected_path}. {', or '.join(remedies)}."
    if task.simulator:
        message += f" {format_command('simulate')} generates sample data."
    return DataError(message, source=str(expected_path))
