"""Validates a submission, and builds the table to upload, whose keys are as they were written."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from vent.pipeline.prediction.key_matching import UNMATCHED, match_keys
from vent.pipeline.prediction.sample_file import SampleFile
from vent.pipeline.prediction.sample_submission import assign_column_roles
from vent.pipeline.prediction.submission import (
    get_submission_order,
    is_single_probability,
    list_submission_keys,
    list_submission_outputs,
)
from vent.pipeline.tasks.task import Task
from vent.submissions.alignment import RowKeys, align_rows, find_required_rows, read_keyed_table
from vent.submissions.errors import ExtraRowsError, MissingRowsError
from vent.tables import Column, Table, get_table_name, parse_table, read_table
from vent.tables.classes import build_unknown_class_error, encode_classes
from vent.tables.columns import ESCAPED_FORMULA_PATTERN
from vent.tables.locations import RowLocator
from vent.tables.sequence_reader import read_sequences
from vent.tables.task_table import get_column_rule


@dataclass(frozen=True)
class Upload:
    """A validated submission."""

    table: pl.DataFrame  # String columns, or floats for numbers that had decimal commas
    sample: SampleFile | None  # the file that `table` follows
    first_predictions: pl.Series  # the first column of predictions

    def write_csv(self, path: Path) -> None:
        with path.open("wb") as file:
            if self.sample is None:
                self.table.write_csv(file)
            else:
                self.sample.write_table(self.table, file)


def build_upload(
    submission: Table, task: Task, test_table: Table, sample_path: Path | None
) -> Upload:
    """Validate `submission` against the sample, or against `test_table` if there is none."""
    if sample_path is None:
        return _build_plain_upload(submission, task, test_table)
    sample = SampleFile.open(sample_path, task.encoding)
    return _build_sample_upload(submission, task, test_table, sample)


def _build_sample_upload(
    submission: Table, task: Task, test_table: Table, sample: SampleFile
) -> Upload:
    """Return the sample, with the predictions of `submission`, which must have exactly its keys."""
    outputs_by_name = assign_column_roles(sample, task, test_table).predictions
    key_names = [name for name in sample.names if name not in outputs_by_name]
    cells = _read_cells(sample.decode_table(submission), task, key_names, outputs_by_name)
    pairs = [
        (sample.cells.get_column(name), _parse_if_numeric(cells, sample.cells, name))
        for name in key_names
    ]
    indices = match_keys(pairs, sample.cells.height, np.arange(cells.height))
    is_missing = indices == UNMATCHED
    is_extra = np.ones(cells.height, bool)
    is_extra[indices[~is_missing]] = False
    source = get_table_name(submission)
    for error_type, mask, frame, problem in (
        (MissingRowsError, is_missing, sample.cells, "lacks {:,} of its rows"),
        (ExtraRowsError, is_extra, cells, "has {:,} rows too many"),
    ):
        if mask.any():
            row_index = int(mask.argmax())
            parts = [f"{name} {frame.get_column(name)[row_index]}" for name in key_names]
            first_key = " with ".join(parts) or f"row index {row_index}"
            raise error_type(
                f"{source} does not follow {sample.path}: it {problem.format(mask.sum())} (the "
                f"first is {first_key}).",
                source=source,
                row_count=int(mask.sum()),
                first_key=first_key,
            )
    predictions = [cells.get_column(name).gather(indices) for name in outputs_by_name]
    columns = {series.name: series for series in (*sample.cells, *predictions)}
    return Upload(pl.DataFrame(columns), sample, predictions[0])


def _build_plain_upload(submission: Table, task: Task, test_table: Table) -> Upload:
    """Return the keys and the targets of `submission`, which has all or the scored test rows.

    The competition of a built-in task is known to require all of them.
    """
    test = read_sequences(task, test_table, "ignored")
    names = list_submission_outputs(task, include_auxiliary=False)
    key_names = list_submission_keys(task)
    cells = _read_cells(submission, task, key_names, {name: name for name in names})
    keys, _ = read_keyed_table(submission, task, [Column(name, "text") for name in names])
    test_keys = RowKeys.from_sequences(test)
    required_mask = np.ones_like(test.scored)
    if not task.has_fixed_schema and len(keys) <= np.count_nonzero(test.scored):
        required_mask = test.scored
    indices = align_rows(test_keys, keys, required_mask)
    find_required_rows(test_keys, keys, indices, required_mask)

    order = get_submission_order(test)
    cells = cells[indices[order][required_mask[order]]]
    table = pl.DataFrame(cells.get_column(name) for name in (*key_names, *names))
    return Upload(table, None, table.get_column(names[0]))


def _read_cells(
    submission: Table, task: Task, key_names: list[str], outputs_by_name: dict[str, str]
) -> pl.DataFrame:
    """Return the keys and the validated predictions as written, without escapes of formulas.

    `outputs_by_name` maps a column of predictions to the output or probability that it holds.
    """
    text_rules = [Column(name, "text") for name in (*key_names, *outputs_by_name)]
    parsed = parse_table(submission, text_rules)
    cells = parsed.frame.with_columns(pl.col(pl.String).str.replace(ESCAPED_FORMULA_PATTERN, "$1"))
    number_rules = []
    for name, output in outputs_by_name.items():
        if output not in task.outputs or is_single_probability(task, output):
            number_rules.append(Column(name, low=0, high=1))
        elif output in task.classes:
            _validate_class_column(cells, name, task.classes[output], parsed.locator)
        else:
            rule = get_column_rule(task, output)
            number_rules.append(Column(name, low=rule.low, high=rule.high, hint=rule.hint))
    if not number_rules:
        return cells
    numbers = read_table(submission, [*text_rules[: len(key_names)], *number_rules])
    for rule in number_rules:
        # Numbers with decimal commas are parsed, and written with the sample's decimal mark.
        if cells.get_column(rule.name).cast(pl.Float64, strict=False).has_nulls():
            cells = cells.with_columns(numbers.get_column(rule.name))
    return cells


def _validate_class_column(
    cells: pl.DataFrame, name: str, classes: tuple[str, ...], locator: RowLocator
) -> None:
    """Raise unless the column `name` holds classes."""
    labels = cells.get_column(name)
    indices, _ = encode_classes(labels, classes)
    if np.isnan(indices).any():
        raise build_unknown_class_error(labels, int(np.isnan(indices).argmax()), classes, locator)


def _parse_if_numeric(cells: pl.DataFrame, sample_cells: pl.DataFrame, name: str) -> pl.Series:
    """Return the keys `name` of `cells`, as numbers if they are spelled unlike the sample's."""
    keys = cells.get_column(name)
    if keys.is_in(sample_cells.get_column(name).implode()).all():
        return keys
    for dtype in (pl.Int64, pl.Float64):
        numbers = keys.cast(dtype, strict=False)
        if not numbers.has_nulls():
            return numbers
    return keys
