"""Rendering of results on standard output, and validation of output paths."""

import contextlib
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vent.runtime.display import (
    Displayable,
    DisplayElement,
    TextTable,
    format_metric_value,
    format_simulated_label,
)

if TYPE_CHECKING:
    from vent.pipeline.evaluation.scoring import Score
    from vent.pipeline.tasks.task import Task

COLUMN_GAP = 2  # spaces between the columns of a table
# If fewer terminal columns remain for a row's last cell, it is printed below the row, indented.
MIN_LAST_COLUMN_WIDTH = 24
OVERFLOW_INDENT = 4


def print_result(result: Displayable, as_json: bool) -> None:
    """Print the fields of `result` as JSON, or its display elements as text."""
    from vent.pipeline.evaluation.results import convert_to_json

    if as_json:
        print_json(convert_to_json(result))
    else:
        print_elements(result.get_display_elements())


def print_json(value: object) -> None:
    """Print `value` as indented JSON, with null in place of NaN and infinities."""
    finite_value = json.loads(json.dumps(value), parse_constant=lambda _name: None)
    click.echo(json.dumps(finite_value, indent=2, ensure_ascii=False))


def print_lines(lines: Iterable[str]) -> None:
    """Print each line without wrapping it."""
    for line in lines:
        click.echo(line)


def print_written_paths(paths: Iterable[Path]) -> None:
    click.echo(f"Wrote {', '.join(map(str, paths))}.")


def print_elements(elements: Iterable[DisplayElement]) -> None:
    """Print tables, and paragraphs wrapped to the terminal. A blank line follows an inner table."""
    previous_element = None
    for element in elements:
        if isinstance(previous_element, TextTable):
            click.echo()
        if isinstance(element, TextTable):
            _print_table(element)
        else:
            click.echo("\n".join(_wrap_text(element, indent=0)))
        previous_element = element


def _print_table(table: TextTable) -> None:
    """Print `table` with left-aligned columns. The last column wraps to fit the terminal."""
    from rich.cells import cell_len, set_cell_size

    rows = [table.headings, *table.rows]
    leading_columns = list(zip(*rows, strict=True))[:-1]
    column_widths = [max(map(cell_len, column)) + COLUMN_GAP for column in leading_columns]
    leading_width = sum(column_widths)
    available_width = shutil.get_terminal_size().columns - leading_width
    for *leading_cells, last_cell in rows:
        first_line = "".join(map(set_cell_size, leading_cells, column_widths))
        longest_word_width = max(map(cell_len, last_cell.split()), default=0)
        required_width = max(longest_word_width, min(cell_len(last_cell), MIN_LAST_COLUMN_WIDTH))
        is_inline = available_width >= required_width
        indent = leading_width if is_inline else OVERFLOW_INDENT
        wrapped_lines = _wrap_text(last_cell, indent)
        if is_inline and wrapped_lines:
            first_line += wrapped_lines.pop(0)
        click.echo(first_line.rstrip())
        for line in wrapped_lines:
            click.echo(" " * indent + line)


def _wrap_text(text: str, indent: int) -> list[str]:
    """Split `text` at spaces into lines that fit the terminal after `indent` columns."""
    width = max(shutil.get_terminal_size().columns - indent, 1)
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def format_score_value(value: float, is_simulated: bool) -> str:
    return format_metric_value(value) + format_simulated_label(is_simulated)


def serialize_metric_values(task: "Task", score: "Score | None") -> dict[str, float | None]:
    """Return the scores and their direction by JSON key. Without `score`, each score is None."""
    from vent.pipeline.evaluation.scoring import list_score_names

    values = dict.fromkeys(list_score_names(task)) if score is None else score.values
    return values | {"greater_is_better": task.scorer.greater_is_better}


def print_score(
    score: "Score", is_simulated: bool, *, prefix: str = "Out-of-fold ", suffix: str = ""
) -> None:
    """Print a line for each value of `score`, with its title between `prefix` and `suffix`."""
    print_lines(score.describe_constant())  # first, so that the model's score is the last line
    for title, value in score.get_titled_values().items():
        if score.score is None:
            formatted_value = f"undefined. {score.undefined_reason}".strip()
        elif value is None:
            formatted_value = "unknown, as the run's training data is not available"
        else:
            formatted_value = format_score_value(value, is_simulated)
        line = f"{prefix}{title}{suffix}: {formatted_value}"
        if not line.startswith(score.metric):  # A metric's name keeps its case.
            line = line[0].upper() + line[1:]
        click.echo(line)


def redirect_messages(*output_paths: Path | None) -> contextlib.AbstractContextManager:
    """Return a context that prints to standard error if an output path is standard output."""
    from vent.storage.outputs import is_standard_output

    if any(path is not None and is_standard_output(path) for path in output_paths):
        return contextlib.redirect_stdout(sys.stderr)
    return contextlib.nullcontext()


def validate_submission_path(
    output_path: Path,
    task: "Task",
    data_directory: Path,
    work_directory: Path,
    sample_path: Path | None,
    input_paths: Sequence[Path] = (),
) -> None:
    """Raise if writing predictions to `output_path` would replace an input or a stored result."""
    from vent.pipeline.datasets.files import list_reserved_paths
    from vent.pipeline.prediction.sample_file import SampleFile
    from vent.storage.outputs import check_output_path
    from vent.storage.workspace import Workspace
    from vent.submissions.predictions import add_sample_format, make_submission_format

    submission_format = make_submission_format(task)
    if sample_path is not None:
        sample = SampleFile.open(sample_path, task.encoding)
        submission_format = add_sample_format(submission_format, sample)
        input_paths = [*input_paths, sample_path]
    check_output_path(
        output_path,
        submission_format,
        [*input_paths, *list_reserved_paths(data_directory)],
        Workspace.resolve(work_directory),
    )
