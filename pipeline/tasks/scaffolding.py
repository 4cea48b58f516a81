"""Writes the files of `vent init`: a task for the user's tables, a recipe and its parts."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from string import Template

from vent.pipeline.datasets.dataset import read_task_table, read_training_table
from vent.pipeline.datasets.files import find_tables
from vent.pipeline.tasks.inference import infer_task_keys
from vent.pipeline.tasks.registry import TASK_FILENAME, TaskSource, find_task
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import (
    ArgumentError,
    DataError,
    OutputPathError,
    format_command,
    format_option,
)
from vent.runtime.progress import log_info, suppress_repeated_logs
from vent.storage.files import atomic_write_bytes
from vent.storage.workspace import OptionalDirectory
from vent.tables import Table

# Each output file has a template of the same name, with the suffix .txt.
RECIPE_FILENAME = "mine.toml"
PARTS_FILENAME = "mine.py"
# The column of the example feature if no numeric input is known. Every feature part can read it.
DEFAULT_EXAMPLE_COLUMN = "step"
# The keys that are also arguments of `init`, and the examples for those that are unset.
OPTION_KEYS = ("sequence", "categorical", "missing", "time_format", "thousands", "encoding")
EXAMPLE_VALUES = {"time_format": "%d/%m/%Y %H:%M", "thousands": ",", "encoding": "cp1252"}


def init(
    folder: Path | str = ".",
    *,
    sequence: Sequence[str] | str | None = None,
    targets: Sequence[str] | str = (),
    categorical: Sequence[str] | str = (),
    missing: Sequence[float | str] | float | str = (),
    time_format: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    task: TaskSource = None,
    train: Table | None = None,
    test: Table | None = None,
    data: OptionalDirectory = None,
) -> tuple[Path, ...]:
    """Write a working mine.toml and mine.py, and with `targets` a task.toml. Return their paths.

    No existing file is overwritten.

    Args:
        folder: The output directory.
        sequence: The columns that identify each sequence. Without them, each file is one sequence.
        targets: The columns to predict. Every other column of both tables becomes an input.
        categorical: The task's key of that name. This and the next four settle what a table
            leaves ambiguous.
        missing: Numbers and texts that mean an empty cell, besides those that are detected.
        time_format: A strftime pattern for the times that order the steps.
        thousands: The separator of thousands.
        encoding: The encoding of CSV files.
        task: The task that the recipe is for, if `targets` is empty. As in `cv`.
        train: The training table.
        test: The test table. By default, both tables are those in `data`.
        data: The directory of the tables. By default $VENT_DATA, or data/.

    Example:
        recipe, parts = api.init()
        recipe, parts, task = api.init(sequence="cycle", targets=["force"])
    """
    target_names = [targets] if isinstance(targets, str) else list(targets)
    given_keys = {
        "sequence": sequence,
        "categorical": categorical,
        "missing": missing,
        "time_format": time_format,
        "thousands": thousands,
        "encoding": encoding,
    }
    for key, value in given_keys.items():
        if value and not target_names:
            raise ArgumentError(
                f"{_format_key_option(key)} requires {format_option('--target')}, which names the "
                "columns to predict.",
                argument=key,
            )
    output_directory = Path(folder).expanduser()
    output_paths = [output_directory / RECIPE_FILENAME, output_directory / PARTS_FILENAME]
    if target_names:
        output_paths.append(output_directory / TASK_FILENAME)
    _require_absent_paths(output_paths)

    contents_by_filename = {}
    example_column = DEFAULT_EXAMPLE_COLUMN
    if target_names:
        # This validates the keys before a table is read. The inputs are not yet known.
        categorical_names = [categorical] if isinstance(categorical, str) else list(categorical)
        inputs = ["?", *(name for name in categorical_names if name not in target_names)]
        given = Task.from_keys({"inputs": inputs, "targets": target_names, **given_keys})
        train_table, test_table = find_tables(given, train, test, data)
        with suppress_repeated_logs(), _suggest_options():
            task_keys, numeric_inputs = infer_task_keys(train_table, test_table, given)
            task, _ = read_training_table(Task.from_keys(task_keys), train_table, "required")
            _check_test_table(task, test_table)
        contents_by_filename[TASK_FILENAME] = _render_task_file(task_keys)
        if numeric_inputs:
            example_column = numeric_inputs[0]

    template_package = find_task(task).template_package
    example_literal = json.dumps(example_column, ensure_ascii=False)
    for filename in (RECIPE_FILENAME, PARTS_FILENAME):
        template = _read_template(template_package, filename)
        contents_by_filename[filename] = template.safe_substitute(input=example_literal)
    for path in output_paths:
        atomic_write_bytes(path, contents_by_filename[path.name].encode())
    return tuple(output_paths)


def _format_key_option(key: str) -> str:
    return format_option(f"--{key.replace('_', '-')}")


@contextmanager
def _suggest_options() -> Iterator[None]:
    """Extend an error that names keys of a task, which does not exist yet, with their options."""
    try:
        yield
    except DataError as error:
        message = str(error).partition(" The task names ")[0]
        options = [_format_key_option(key) for key in OPTION_KEYS if f"`{key}`" in message]
        if options:
            error.args = (f"{message} {format_command('init')} takes {' and '.join(options)}.",)
        raise


def _check_test_table(task: Task, test_table: Table | None) -> None:
    """Log why `task` cannot read the test table. The user can then correct the task's file."""
    if test_table is not None:
        try:
            read_task_table(task, test_table, "ignored")
        except DataError as error:
            log_info(f"The task does not fit the test table. {error}")


def _require_absent_paths(paths: list[Path]) -> None:
    """Raise `OutputPathError` if any of `paths` exists, even as a broken symbolic link."""
    existing_paths = [path for path in paths if os.path.lexists(path)]
    if existing_paths:
        raise OutputPathError(
            f"Cannot overwrite {' and '.join(map(str, existing_paths))}. Move the existing files, "
            "or use another directory.",
            path=existing_paths[0],
        )


def _render_task_file(task_keys: Mapping[str, object]) -> str:
    """Return the text of a task.toml, in which an unset key is commented out."""
    lines_by_key = {}
    for key, value in task_keys.items():
        if value is None:
            lines_by_key[key] = f'# {key} = "{EXAMPLE_VALUES.get(key, "COLUMN")}"'
        else:
            lines_by_key[key] = f"{key} = {json.dumps(value, ensure_ascii=False)}"
    return _read_template(Task.template_package, TASK_FILENAME).substitute(lines_by_key)


def _read_template(package: str, filename: str) -> Template:
    template_file = resources.files(package) / "templates" / f"{filename}.txt"
    return Template(template_file.read_text(encoding="utf-8"))
