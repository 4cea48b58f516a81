"""Writes, reads and scores tables of predictions."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.datasets.files import resolve_table
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, WEIGHT_COLUMN, OofPredictions
from vent.pipeline.evaluation.scoring import Score, score_oof
from vent.pipeline.prediction.predictor import OUT_OF_RANGE_COLUMN
from vent.pipeline.prediction.sample_file import SampleFile
from vent.pipeline.prediction.submission import list_submission_keys
from vent.pipeline.project import Project
from vent.pipeline.tasks.registry import TaskSource, find_task
from vent.pipeline.tasks.task import Task
from vent.pipeline.tasks.task_metric import require_suitable_targets
from vent.runtime.errors import DataError, VentError
from vent.runtime.progress import log_info
from vent.storage.outputs import OutputFormat, make_table_format, make_text_format, open_output
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.submissions.alignment import (
    MISSING_INDEX,
    RowKeys,
    align_rows,
    find_required_rows,
    read_keyed_table,
)
from vent.submissions.errors import (
    MissingRowsError,
)
from vent.submissions.prediction_arrays import (
    is_array,
    read_array_predictions,
)
from vent.submissions.prediction_tables import (
    add_predicted_classes,
    has_selected_column,
    read_table_predictions,
)
from vent.submissions.sample_tables import restore_task_columns
from vent.tables import Table, get_table_name, read_header
from vent.tables.classes import encode_classes, find_classes
from vent.tables.columns import FORMULA_PREFIX_PATTERN
from vent.tables.errors import AmbiguousDateError, MissingColumnsError
from vent.tables.expressions import compute_scored_mask, compute_weights
from vent.tables.locations import RowLocator
from vent.tables.schema import TableSchema
from vent.tables.sequence_reader import read_sequences
from vent.tables.sequences import Sequences
from vent.tables.task_table import get_column_rule

PredictionSource = Table | np.ndarray  # a table, an array, or the path of a .npy file


def make_submission_format(table_schema: TableSchema) -> OutputFormat:
    """Return the format by which an existing file is recognized as a submission.

    It may have probabilities of any classes, as those are unknown until training data is read.
    """
    key_names = list_submission_keys(table_schema)
    flags_name = table_schema.make_unique_name(OUT_OF_RANGE_COLUMN)
    plain_format = make_table_format(*key_names, *table_schema.outputs, optional_column=flags_name)
    prefixes = tuple(f"{output}=" for output in table_schema.outputs)

    def has_probabilities(path: Path) -> bool:
        try:
            header = read_header(path)
        except DataError:
            return False
        other_names = {name for name in header if not name.startswith(prefixes)}
        expected_names = {*key_names, *table_schema.outputs, flags_name}
        return len(other_names) < len(header) and other_names <= expected_names

    return replace(
        plain_format,
        recognize_file=lambda path: plain_format.recognize_file(path) or has_probabilities(path),
    )


def write_submission(
    table: pl.DataFrame, output_path: Path, sample_path: Path | None, table_schema: TableSchema
) -> None:
    """Write `table` as the sample is written, with its keys unescaped, or else by `write_table`.

    Class targets are never escaped, as a grader compares them with its labels.
    """
    if sample_path is None:
        write_table(table, output_path, verbatim_names=table_schema.classes)
        return
    with open_output(output_path) as file:
        SampleFile.open(sample_path, table_schema.encoding).write_table(table, file)


def add_sample_format(submission_format: OutputFormat, sample: SampleFile) -> OutputFormat:
    """Return a format that also recognizes the sample's header, with any columns that vent adds."""
    added_pattern = f"{sample.separator}({OUT_OF_RANGE_COLUMN}|.*=).*"
    header_pattern = re.escape(sample.header_line.removeprefix("\ufeff"))
    header_pattern += f"({added_pattern})?\n"
    sample_format = make_text_format("a submission", header_pattern, sample.encoding)
    return OutputFormat(
        f"a table of {','.join(sample.names)}",
        lambda path: sample_format.recognize_file(path) or submission_format.recognize_file(path),
    )


def write_table(
    table: pl.DataFrame, output_path: Path, *, verbatim_names: Collection[str] = ()
) -> None:
    """Write `table` as CSV, escaping formulas except in the columns `verbatim_names`."""
    columns = [
        series if series.name in verbatim_names else _escape_formulas(series, output_path)
        for series in table
    ]
    with open_output(output_path) as file:
        pl.DataFrame(columns).write_csv(file)


def score_file(
    submission: Table,
    answers: Table,
    *,
    column: str | None = None,
    task: TaskSource = None,
    test: Table | None = None,
    data: OptionalDirectory = None,
) -> Score:
    """Return the score of a table of predictions on the scored steps of `answers`.

    Args:
        submission: A path or a frame with the task's ids and predictions.
        answers: The labels. Rows are joined on the keys that both tables have.
        column: The column of the predictions, if there are several candidates.
        task: As in `cv`.
        test: The table that determines the scored steps, if `answers` lacks the columns for that.
        data: The directory of the test table, if `test` is None. By default $VENT_DATA, or data/.

    Example:
        api.score_file("submission.csv", "data/answers.csv").mae
    """
    task = find_task(task)
    source = get_table_name(answers)
    project = Project(task, Workspace.resolve(None), data, test=test)
    submission = restore_task_columns(submission, project)
    answers = restore_task_columns(answers, project)
    try:
        keys, answer_rows = _read_answers(answers, task)
    except AmbiguousDateError:  # The training table may show the order of the day and the month.
        decided_task = Project(task, Workspace.resolve(None), data).decide_task()
        task = replace(task, column_types=decided_task.column_types)
        keys, answer_rows = _read_answers(answers, task)
    locator = keys.locator
    assert locator is not None
    task = _decide_classes(task, answer_rows, source, submission, column)
    require_suitable_targets(task.scorer)
    keys = replace(keys, table_schema=task)
    answer_rows = answer_rows.with_columns(
        pl.Series(name, encode_classes(answer_rows.get_column(name), task.classes[name])[0])
        for name in task.targets
        if name in task.classes
    )
    # A user's answers may cover only a part of the test table, as a public leaderboard does.
    allow_partial = not task.has_fixed_schema
    missing_names = [name for name in _list_operands(task) if name not in answer_rows]
    if missing_names:
        try:
            sequences = read_sequences(task, resolve_table(task, test, data, "test"), "ignored")
        except VentError as error:
            raise MissingColumnsError(
                f"{source} has no {missing_names[0]} column, so it needs the test data. {error}",
                source=source,
                column=missing_names[0],
                missing=missing_names,
            ) from None
        steps, required_mask, answer_indices = _join_answers(
            sequences, keys, answer_rows, allow_partial
        )
        keys = replace(RowKeys.from_sequences(sequences), table_schema=task)
        scored_mask = sequences.scored
    else:
        required_mask = scored_mask = compute_scored_mask(task, answer_rows, source)
        steps = answer_rows.filter(scored_mask)
        answer_indices = np.flatnonzero(scored_mask)
    if not steps.height:
        message = f"Cannot use {source}: no step has {task.scored}, so none is scored."
        raise DataError(message, source=source)

    if task.score_weight:
        weights = _compute_score_weights(task, steps, locator.reorder(answer_indices))
        steps = steps.with_columns(weights)

    labels = np.stack([steps.get_column(name).to_numpy() for name in task.targets], axis=1)
    try:
        predictions = read_table_predictions(
            submission,
            keys,
            scored_mask,
            required_mask,
            column,
            labels,
            allow_extra=allow_partial,
            prefer_classes=task.scorer.response != "probabilities",
        )
    except MissingRowsError as error:
        if error.first_order_value is None or not allow_partial:
            raise
        raise error.with_context(
            f"The predictions start at {task.order} {error.first_order_value}, as those of forward "
            "folds do, which never hold out the earliest steps. Every scored step of the answers "
            f"needs a prediction, so remove the earlier rows from {source}, or score the run."
        ) from None
    for stage in (RAW_PREDICTION, FINAL_PREDICTION):
        steps = steps.with_columns(map(pl.Series, task.get_output_names(stage), predictions.T))
    return score_oof(OofPredictions(task, steps))


def read_predictions(
    source: PredictionSource,
    sequences: Sequences,
    selector: str | None = None,
    *,
    is_selector_optional: bool = False,
    allow_missing: bool = False,
) -> np.ndarray:
    """Return the (scored steps, prediction columns) float64 predictions of `sequences`.

    Args:
        source: A table with the task's ids, in which unscored steps may be absent or invalid; or
            an array in the row order of the file of `sequences`.
        sequences: If these have labels, a table that holds the same values is rejected.
        selector: The column of the predictions, or with several outputs the columns' prefix.
        is_selector_optional: Ignore `selector` if the table has no such column.
        allow_missing: Return NaN for absent and empty predictions.
    """
    if is_array(source):
        return read_array_predictions(source, sequences, allow_missing=allow_missing)
    table_schema = sequences.table_schema
    if (
        selector
        and is_selector_optional
        and not has_selected_column(source, table_schema, selector)
    ):
        selector = None
    labels = sequences.labels if sequences.is_labeled else None
    keys, scored_mask = RowKeys.from_sequences(sequences), sequences.scored
    return read_table_predictions(
        source, keys, scored_mask, scored_mask, selector, labels, allow_missing=allow_missing
    )


def _escape_formulas(series: pl.Series, output_path: Path) -> pl.Series:
    """Prefix an apostrophe to the name and to each non-numeric value that starts like a formula."""
    name, series = series.name, series.alias("")
    if series.dtype == pl.String:
        is_text = series.cast(pl.Float64, strict=False).is_null()
        formula_mask = series.str.contains(FORMULA_PREFIX_PATTERN) & is_text
        if formula_mask.any():
            log_info(
                f"{formula_mask.sum():,} values of {name} start like a formula, so {output_path} "
                "has an apostrophe before them. vent reads and uploads them without it."
            )
            series = ("'" + series).zip_with(formula_mask, series)
    if re.match(FORMULA_PREFIX_PATTERN, name):
        name = f"'{name}"
    return series.alias(name)


def _list_operands(table_schema: TableSchema) -> list[str]:
    """Return the columns that determine which steps are scored, and with what weight."""
    return table_schema.columns_by_key["scored"] + table_schema.columns_by_key["score_weight"]


def _compute_score_weights(task: Task, steps: pl.DataFrame, locator: RowLocator) -> pl.Series:
    """Return the column of weights that `OofPredictions` requires."""
    source = locator.source
    weights = compute_weights(task, "score_weight", steps, np.ones(steps.height, bool), locator)
    if weights is None:
        missing_names = [name for name in task.columns_by_key["score_weight"] if name not in steps]
        raise MissingColumnsError(
            f"The task's `score_weight` uses {missing_names[0]}, which neither {source} nor the "
            "test table has.",
            source=source,
            column=missing_names[0],
            missing=missing_names,
        )
    return pl.Series(task.make_unique_name(WEIGHT_COLUMN), weights)


def _read_answers(answers: Table, table_schema: TableSchema) -> tuple[RowKeys, pl.DataFrame]:
    """Read the keys, the targets, and any columns of the expressions and of the breakdowns."""
    optional_names = [*_list_operands(table_schema), *table_schema.breakdown_columns]
    rules = [get_column_rule(table_schema, name) for name in table_schema.targets]
    for name in dict.fromkeys(optional_names):
        rules.append(replace(get_column_rule(table_schema, name), optional=True))
    return read_keyed_table(answers, table_schema, rules, None, table_schema.table_format)


def _decide_classes(
    task: Task, answer_rows: pl.DataFrame, source: str, submission: Table, column: str | None
) -> Task:
    """Return `task` with the classes that the answers, from `source`, or `submission` have."""
    if task.has_fixed_schema:
        return task
    targets = [answer_rows.get_column(name) for name in task.targets]
    answer_classes = {
        series.name: find_classes(series, source) for series in targets if series.dtype == pl.String
    }
    return replace(task, classes=add_predicted_classes(answer_classes, submission, task, column))


def _join_answers(
    test: Sequences, answer_keys: RowKeys, answer_rows: pl.DataFrame, allow_partial: bool
) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
    """Return the columns of the steps to score, their (rows,) mask, and their rows of answers."""
    table_schema = test.table_schema
    test_keys = RowKeys.from_sequences(test)
    indices = align_rows(test_keys, answer_keys, test.scored)
    required_mask = test.scored
    if allow_partial:
        required_mask = required_mask & (indices != MISSING_INDEX)
    indices = find_required_rows(test_keys, answer_keys, indices, required_mask)
    weight_names = table_schema.columns_by_key["score_weight"]
    test_names = [*table_schema.breakdown_columns, *weight_names]
    answer_names = [*table_schema.targets, *weight_names]
    columns = {
        name: test.get_column(name).filter(required_mask)
        for name in test_names
        if name in test.columns
    }
    columns |= {
        name: answer_rows[name].gather(indices) for name in answer_names if name in answer_rows
    }
    return pl.DataFrame(columns), required_mask, indices
