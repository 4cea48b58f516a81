"""Arranges predictions in the columns and the rows of a competition's sample submission.

Each column of a sample holds either predictions or keys. The keys select rows of the test table.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from vent.pipeline.prediction.key_matching import (
    UNMATCHED,
    KeyPair,
    iter_composite_parts,
    iter_key_splits,
    match_keys,
)
from vent.pipeline.prediction.sample_file import SampleFile, build_sample_error, find_sample_path
from vent.pipeline.prediction.submission import get_submission_order
from vent.pipeline.tasks.task import Task
from vent.tables import Table, normalize_column_name, read_header
from vent.tables.sequence_reader import read_sequences
from vent.tables.sequences import Sequences


@dataclass(frozen=True)
class ColumnRoles:
    """What each column of a sample holds. The dicts are keyed by its names in the sample."""

    predictions: dict[str, str]  # the output, or the probability column, that it holds
    shared_keys: dict[str, str]  # its name in the test table
    composite_key: str | None  # a key that the test table lacks, such as id_seqpos


@dataclass(frozen=True)
class SampleLayout:
    """A sample that is matched to a test table."""

    sample: SampleFile
    roles: ColumnRoles
    row_indices: np.ndarray  # (sample rows,): each one's index in `build_submission`'s result
    unscored_count: int  # of the sample's rows

    def arrange_submission(
        self, submission: pl.DataFrame, added_names: Iterable[str] = ()
    ) -> pl.DataFrame:
        """Return the sample with the predictions of `submission`, then its `added_names`."""
        columns = []
        for cells in self.sample.cells:
            if cells.name in self.roles.predictions:
                values = submission.get_column(self.roles.predictions[cells.name])
                columns.append(values.gather(self.row_indices).alias(cells.name))
            else:
                columns.append(_convert_to_integers_if_lossless(cells))
        for name in added_names:
            if name not in self.sample.names:
                columns.append(submission.get_column(name).gather(self.row_indices))
        return pl.DataFrame(columns)


def match_own_sample(task: Task, table: Table, test: Sequences) -> SampleLayout | None:
    """Return the layout of the sample that describes `table`, or None if it has no sample."""
    sample_path = find_sample_path(table)
    return None if sample_path is None else match_sample(sample_path, task, table, test)


def match_sample(sample_path: Path, task: Task, table: Table, test: Sequences) -> SampleLayout:
    """Match the sample at `sample_path` to `test`, the sequences that were read from `table`."""
    sample = SampleFile.open(sample_path, task.encoding)
    roles = assign_column_roles(sample, task, table)
    if not set(roles.shared_keys.values()) <= set(test.columns):
        test = read_sequences(task, table, "ignored", other_columns=True)
    pairs = [
        (sample.cells.get_column(sample_name), test.get_column(test_name))
        for sample_name, test_name in roles.shared_keys.items()
    ]
    if roles.composite_key is None:
        rows = _match_shared_keys(sample, pairs, test)
    else:
        rows = _match_composite_key(sample, roles.composite_key, pairs, test)
    all_rows = np.arange(len(test.scored))
    submission_indices = np.empty_like(all_rows)
    submission_indices[get_submission_order(test)] = all_rows
    unscored_count = int(np.count_nonzero(~test.scored[rows]))
    return SampleLayout(sample, roles, submission_indices[rows], unscored_count)


def assign_column_roles(sample: SampleFile, task: Task, table: Table) -> ColumnRoles:
    """Return the role of each column of `sample`, whose test table is `table`.

    A column is identified by its name. Of the rest, one may hold the task's only target, and one
    may be a composite key.
    """
    names = sample.names
    predictions = _match_names(names, task.outputs)
    unknown_names = [name for name in names if name not in predictions]
    key_names = [name for key in ("id", "sequence", "order") for name in task.columns_by_key[key]]
    shared_keys = _match_names(unknown_names, key_names)
    unknown_names = [name for name in unknown_names if name not in shared_keys]
    predictions |= _match_class_columns(unknown_names, task)
    unknown_names = [name for name in unknown_names if name not in predictions]
    if unknown_names:
        shared_keys |= _match_names(unknown_names, read_header(table, task.table_format))
        unknown_names = [name for name in unknown_names if name not in shared_keys]

    has_target = not set(predictions.values()) <= set(task.auxiliary)
    is_target_renamed = len(task.targets) == 1 and not has_target
    composite_key = None
    if len(unknown_names) > int(is_target_renamed):
        cells = max((sample.cells[name] for name in unknown_names), key=pl.Series.n_unique)
        is_placeholder = len(cells) > 1 and cells.n_unique() == 1
        if not is_placeholder:
            composite_key = cells.name
            unknown_names.remove(composite_key)
    if is_target_renamed and len(unknown_names) == 1:
        predictions[unknown_names.pop()] = task.targets[0]
    if unknown_names:
        raise build_sample_error(
            sample.path,
            f"its column {unknown_names[0]!r:.80} is neither a column of the test table nor one of "
            f"the task's `targets` and `auxiliary`, {', '.join(task.outputs)}",
            column=unknown_names[0],
        )
    if not has_target and task.targets[0] not in predictions.values():
        raise build_sample_error(sample.path, f"it has no column for {', '.join(task.targets)}")
    return ColumnRoles(predictions, shared_keys, composite_key)


def _match_names(names: Collection[str], candidates: Collection[str]) -> dict[str, str]:
    """Return the candidate that each name equals, or else is the only one to when normalized."""
    matches = {}
    for name in names:
        normalized_name = normalize_column_name(name)
        similar = {item for item in candidates if normalize_column_name(item) == normalized_name}
        if name in candidates:
            matches[name] = name
        elif len(similar) == 1 and similar.isdisjoint(names):
            matches[name] = similar.pop()
    return matches


def _match_class_columns(names: list[str], task: Task) -> dict[str, str]:
    """Return the probability column that each of `names` holds, for those that hold one.

    Such names are the classes' own, or have one prefix and suffix for every class of a target, as
    in prob_idle and prob_run. With several class targets, these must contain the target's name.
    """
    matches: dict[str, str] = {}
    for target, columns in zip(task.outputs, task.output_layout.slices, strict=True):
        classes = task.classes.get(target)
        if not classes:
            continue
        column_by_class = dict(zip(classes, task.prediction_columns[columns], strict=True))
        readings = []
        affixes = {name.rpartition(classes[0])[::2] for name in names if classes[0] in name}
        for prefix, suffix in affixes | {("", "")}:
            reading = {
                prefix + class_name + suffix: column
                for class_name, column in column_by_class.items()
                if prefix + class_name + suffix in names
            }
            is_complete = len(reading) == len(classes) or not prefix + suffix
            if reading and is_complete and (len(task.classes) == 1 or target in prefix + suffix):
                readings.append(reading)
        if len(readings) == 1:
            matches |= readings[0]
    return matches


def _match_shared_keys(sample: SampleFile, pairs: list[KeyPair], test: Sequences) -> np.ndarray:
    """Return (sample rows,): the row of `test` that each one's keys name.

    Keys that repeat in `test` pair with its rows in file order, so they are accepted only if the
    sample has all the rows, or all the scored rows.
    """
    key_count = sample.cells.height
    rows = _list_rows_in_file_order(test)
    scored_rows = rows[test.scored[rows]]
    keys = pl.DataFrame({str(index): column for index, (_, column) in enumerate(pairs)})
    if key_count != len(rows) and (not pairs or keys.n_unique() < len(rows)):
        if key_count != len(scored_rows):
            names = " and ".join(text.name for text, _ in pairs)
            subject = f"{names} can repeat" if pairs else "it has no key"
            raise build_sample_error(
                sample.path,
                f"{subject}, so it must have all the {len(rows):,} rows of {test.source}, or those "
                f"that the task's `scored` selects; got {key_count:,}",
            )
        rows = scored_rows
    matched_rows = match_keys(pairs, key_count, rows)
    unmatched_indices = np.flatnonzero(matched_rows == UNMATCHED)
    if unmatched_indices.size:
        index = int(unmatched_indices[0])
        row_number = sample.get_row_number(index)
        key = " with ".join(f"{text.name} {text[index]!r:.80}" for text, _ in pairs)
        raise build_sample_error(
            sample.path,
            f"row {row_number}: {key} is repeated, or is not in {test.source} "
            f"({unmatched_indices.size:,} of its {key_count:,} keys are unmatched)",
            row=row_number,
            column=pairs[0][0].name,
        )
    return matched_rows


def _match_composite_key(
    sample: SampleFile, name: str, shared_pairs: list[KeyPair], test: Sequences
) -> np.ndarray:
    """Return (sample rows,): the row of `test` that the key `name` names, if only one reading fits.

    Readings that yield every scored row take precedence. An index counts only in such a reading,
    and only if no reading of columns fits, as any range of numbers fits some rows.
    """
    keys = sample.cells.get_column(name)
    rows = _list_rows_in_file_order(test)
    scored_count = np.count_nonzero(test.scored)
    id_names = test.table_schema.columns_by_key["id"]
    readings: dict[tuple[bool, ...], list[np.ndarray]] = {}
    fewest_unmatched = np.arange(len(keys))
    for parts, has_index in iter_composite_parts(test):
        for pairs in iter_key_splits(keys, parts):
            matched_rows = match_keys([*shared_pairs, *pairs], len(keys), rows)
            unmatched_indices = np.flatnonzero(matched_rows == UNMATCHED)
            if unmatched_indices.size:
                fewest_unmatched = min(fewest_unmatched, unmatched_indices, key=len)
                continue
            is_complete = bool(np.count_nonzero(test.scored[matched_rows]) == scored_count)
            if is_complete or not has_index:
                is_id = [part.name for part in parts] == id_names
                readings.setdefault((is_complete, is_id, not has_index), []).append(matched_rows)
    remedy = "List the columns that it joins in the task's `id`"
    if not readings:
        index = int(fewest_unmatched[0])
        row_number = sample.get_row_number(index)
        raise build_sample_error(
            sample.path,
            f"row {row_number}: {name} {keys[index]!r:.80} matches no row of {test.source}, which "
            f"has no such column. {remedy}, or select the sample's rows with `scored`",
            row=row_number,
            column=name,
        )
    matched_rows, *alternatives = readings[max(readings)]
    if not all(np.array_equal(matched_rows, alternative) for alternative in alternatives):
        reason = f"{name} matches the rows of {test.source} in several ways. {remedy}"
        raise build_sample_error(sample.path, reason, column=name)
    return matched_rows


def _list_rows_in_file_order(sequences: Sequences) -> np.ndarray:
    if sequences.file_row_indices is None:
        return np.arange(len(sequences.scored))
    return np.argsort(sequences.file_row_indices)


def _convert_to_integers_if_lossless(cells: pl.Series) -> pl.Series:
    text = cells.alias("")
    integers = text.cast(pl.Int64, strict=False)
    return integers.alias(cells.name) if integers.cast(pl.String).equals(text) else cells
