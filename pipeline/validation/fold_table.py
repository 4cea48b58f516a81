"""Reads a user's fold assignment, the table of `folds_from`."""

import numpy as np
import polars as pl

from vent.pipeline.validation.folds import MAX_FOLD_COUNT
from vent.runtime.errors import ArgumentError, DataError, format_option
from vent.tables import Table, get_table_name, normalize_column_name
from vent.tables.sequences import Sequences
from vent.tables.task_table import get_column_rule, parse_keys, parse_task_table

FOLD_COLUMN_NAMES = ("fold", "kfold")  # those that Kaggle notebooks use


def read_folds(table: Table, train: Sequences) -> np.ndarray:
    """Return (sequences,) int8 fold indices, from 0, in the sort order of the table's labels.

    The table may have a row for each sequence or for each step. Its other sequences are ignored.
    """
    source = get_table_name(table)
    noun = train.table_schema.noun
    labels, label_column = _read_fold_labels(table, train)
    train_ids = pl.DataFrame({"id": train.ids.cast(pl.String)})
    assignments = train_ids.join(labels.unique(), "id", "left", maintain_order="left")
    missing_ids = assignments.filter(pl.col("is_listed").is_null())["id"]
    if missing_ids.len():
        raise DataError(
            f"{source} does not fit {train.source}: it lacks {missing_ids.len():,} {noun}s "
            f"(the first is {noun} {missing_ids[0]}).",
            source=source,
            column=train.table_schema.sequence,
        )
    problem = _describe_invalid_label(assignments, noun) or _describe_conflict(assignments, noun)
    if problem:
        raise DataError(f"Cannot use {source}: {problem}.", source=source, column=label_column)
    # Numeric labels are sorted as numbers, so that 10 follows 9.
    numeric_labels = assignments["fold"].cast(pl.Float64, strict=False)
    sort_keys = assignments["fold"] if numeric_labels.has_nulls() else numeric_labels
    fold_count = sort_keys.n_unique()
    if not 2 <= fold_count <= MAX_FOLD_COUNT:
        raise DataError(
            f"Cannot use {source}: the number of folds must be from 2 to {MAX_FOLD_COUNT}, not "
            f"{fold_count}.",
            source=source,
            column=label_column,
        )
    return (sort_keys.rank("dense") - 1).to_numpy().astype(np.int8)


def _read_fold_labels(table: Table, train: Sequences) -> tuple[pl.DataFrame, str]:
    """Return the columns `id`, `fold` and `is_listed`, and the name of the table's fold column."""
    table_schema = train.table_schema
    id_names = table_schema.columns_by_key["sequence"]
    if not id_names:
        raise ArgumentError(
            f"{format_option('--folds-from')} needs a task with a `sequence` column.",
            argument="folds_from",
        )

    def is_fold_column(name: str) -> bool:
        return normalize_column_name(name) in FOLD_COLUMN_NAMES and name not in id_names

    rules = [get_column_rule(table_schema, name) for name in id_names]
    parsed = parse_task_table(table_schema, table, rules, is_fold_column)
    keys, _ = parse_keys(table_schema, parsed.frame.to_dict(), parsed.locator)
    frame = pl.DataFrame([keys["sequence"], *parsed.frame.get_columns()[len(id_names) :]])
    source = get_table_name(table)
    if frame.width < 2:
        raise DataError(f"Cannot use {source}: fold is missing.", source=source, column="fold")
    if frame.width > 2:
        raise DataError(
            f"Cannot use {source}: it has both {' and '.join(frame.columns[1:])}; remove one.",
            source=source,
            column=frame.columns[-1],
        )
    labels = pl.DataFrame({"id": frame.to_series(0).cast(pl.String), "fold": frame.to_series(1)})
    labels = labels.with_columns(pl.col(pl.Float64).fill_nan(None), is_listed=True)
    if labels["fold"].dtype == pl.String:
        labels = labels.with_columns(pl.col("fold").str.to_lowercase())
    return labels, frame.columns[1]


def _describe_invalid_label(assignments: pl.DataFrame, noun: str) -> str | None:
    """Describe the first label that is null or negative, or is not an integer among numbers."""
    numeric_labels = assignments["fold"].cast(pl.Float64, strict=False)
    is_integer = (numeric_labels % 1 == 0).fill_null(False)
    checks = [
        (assignments["fold"].is_null(), "an empty fold"),
        ((numeric_labels < 0).fill_null(False), "a negative fold"),
        (
            ~is_integer & (numeric_labels.count() > 0),
            "fold '{}', but folds must be all integers or all text",
        ),
    ]
    for invalid_mask, template in checks:
        if invalid_mask.any():
            sequence_id, label, _ = assignments.filter(invalid_mask).row(0)
            return f"{noun} {sequence_id} has {template.format(label)}"
    return None


def _describe_conflict(assignments: pl.DataFrame, noun: str) -> str | None:
    """Describe the first sequence that has several labels."""
    conflicts = assignments.filter(pl.col("id").is_duplicated())
    if conflicts.is_empty():
        return None
    left, right = conflicts["fold"].head(2).sort().cast(pl.String).str.strip_suffix(".0")
    return (
        f"{noun} {conflicts['id'][0]} is in folds {left} and {right}. All the steps of a {noun} "
        "must share a fold"
    )
