"""An index of the segments of a table, and the sample of them that the viewer embeds.

A segment is a complete sequence, or up to SEGMENT_LENGTH consecutive steps of a longer one.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from vent.analysis.category_figures import MAX_CATEGORY_COUNT, format_category
from vent.pipeline.evaluation.oof import KEY_STRIDE, OofPredictions, get_sequence_ids
from vent.pipeline.runs.run import Run
from vent.runtime.errors import ArgumentError
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences, compute_step_positions, select_evenly_spaced
from vent.tables.series import find_change_indices

# It divides KEY_STRIDE, so `step_key // SEGMENT_LENGTH` identifies a step's segment.
SEGMENT_LENGTH = 1024
# These two limits on a sample bound the size of the page.
MAX_VALUE_COUNT = 500_000
MAX_SEGMENT_COUNT = 1500
WORST_FRACTION = 1 / 3  # of a category's sample; the rest is evenly spaced in rank


@dataclass(frozen=True)
class SegmentIndex:
    """Every segment of a table.

    The columns of `table` are:
        key: The step key of the segment's first step.
        length: Its number of steps.
        category: Its category in the task's first breakdown; "" if that varies within any segment.
        error: A run's error on it, by which the sample is selected; null if it has no prediction.
    """

    table: pl.DataFrame
    sequence_ids: pl.Series  # (sequences,)
    source: str

    @classmethod
    def from_sequences(cls, train: Sequences) -> "SegmentIndex":
        segment_counts = (train.lengths + SEGMENT_LENGTH - 1) // SEGMENT_LENGTH
        sequence_indices = np.arange(len(train)).repeat(segment_counts)
        start_steps = compute_step_positions(segment_counts) * SEGMENT_LENGTH
        start_rows = train.starts[sequence_indices] + start_steps
        category_columns: dict[str, pl.Series | None] = {}
        for name in _get_first_breakdown(train.table_schema):
            if name in train.constants:
                category_columns[name] = train.constants[name].gather(sequence_indices)
            else:
                category_columns[name] = gather_if_constant(train.get_column(name), start_rows)
        keys = sequence_indices * KEY_STRIDE + start_steps
        lengths = np.minimum(train.lengths[sequence_indices] - start_steps, SEGMENT_LENGTH)
        return cls(_build_segment_table(keys, lengths, category_columns), train.ids, train.source)

    @classmethod
    def from_oof(cls, run: Run, oof: OofPredictions) -> "SegmentIndex":
        """Index the sorted `oof` of a run whose training data is not available."""
        step_keys = oof.step_keys.to_numpy()
        start_rows = find_segment_starts(step_keys)
        last_keys = step_keys[np.append(start_rows[1:], len(step_keys)) - 1]
        last_offsets = last_keys % SEGMENT_LENGTH
        category_columns = {
            name: gather_if_constant(oof.frame[name], start_rows)
            for name in _get_first_breakdown(run.task)
        }
        table = _build_segment_table(last_keys - last_offsets, last_offsets + 1, category_columns)
        return cls(table, get_sequence_ids(run), f"run {run.name}")

    def with_errors(self, errors: pl.DataFrame) -> "SegmentIndex":
        """Return the index with the `error` of each `key` in `errors`."""
        errors = errors.select("key", "error")
        table = self.table.drop("error").join(errors, "key", "left", maintain_order="left")
        return replace(self, table=table)

    def find_key(self, table_schema: TableSchema, sequence_id: object, step: int = 0) -> int:
        """Return the key of the segment that contains `step`, or else of the sequence's next one.

        `sequence_id` is compared as a string. None selects the first sequence.
        """
        noun = table_schema.noun
        if not table_schema.sequence and sequence_id is not None:
            raise ArgumentError(
                f"The task has no `sequence` column, so it has no sequence id {sequence_id}.",
                argument="sequence",
            )
        ids = self.sequence_ids.cast(pl.String)
        sequence_index = 0 if sequence_id is None else ids.index_of(str(sequence_id))
        if sequence_index is None:
            raise ArgumentError(
                f"There is no {noun} {sequence_id} in {self.source}, whose ids range from "
                f"{ids[0]} to {ids[-1]}.",
                argument="sequence",
            )
        step_key = sequence_index * KEY_STRIDE + step
        key = pl.col("key")
        candidates = self.table.filter(
            key > step_key - SEGMENT_LENGTH, key // KEY_STRIDE == sequence_index
        )
        if candidates.is_empty():
            raise ArgumentError(
                f"{self.source} has no step {step} in {noun} {ids[sequence_index]}.",
                argument="step",
            )
        return candidates["key"][0]

    def sample_keys(self, values_per_step: float) -> list[int]:
        """Return the keys of each category's worst segments and of evenly ranked others.

        The sample size is limited by MAX_SEGMENT_COUNT and MAX_VALUE_COUNT.
        """
        values_per_segment = np.mean(self.table["length"].to_numpy()) * values_per_step
        capacity = min(MAX_SEGMENT_COUNT, MAX_VALUE_COUNT / values_per_segment)
        if capacity >= self.table.height:
            return self.table["key"].to_list()
        worst_first = self.table.sort("error", "key", descending=[True, False], nulls_last=True)
        categories = worst_first.partition_by("category")
        size_per_category = max(1, int(capacity / len(categories)))
        keys: list[int] = []
        for category in categories:
            worst_count = min(round(size_per_category * WORST_FRACTION), category["error"].count())
            remaining_keys = category["key"][worst_count:]
            indices = select_evenly_spaced(len(remaining_keys), size_per_category - worst_count)
            keys.extend(category["key"][:worst_count])
            keys.extend(remaining_keys.gather(indices))
        return keys


def find_segment_starts(step_keys: np.ndarray) -> np.ndarray:
    """Return the (segments,) index of each segment's first item in the ascending `step_keys`."""
    return np.flatnonzero(np.diff(step_keys // SEGMENT_LENGTH, prepend=-1))


def has_split_sequences(segment_keys: pl.Series) -> bool:
    """Return whether any segment starts after the first step of its sequence."""
    return bool(np.any(segment_keys.to_numpy() % KEY_STRIDE))


def _get_first_breakdown(table_schema: TableSchema) -> tuple[str, ...]:
    return next(iter(table_schema.by.values()), ())


def _build_segment_table(
    keys: np.ndarray, lengths: np.ndarray, category_columns: dict[str, pl.Series | None]
) -> pl.DataFrame:
    """Return a `SegmentIndex.table` with null errors. A column is None if it is not constant."""
    category: pl.Expr | pl.Series = pl.lit("")
    if category_columns and all(series is not None for series in category_columns.values()):
        frame = pl.DataFrame(category_columns)
        distinct_rows = frame.unique()
        if distinct_rows.height <= MAX_CATEGORY_COUNT:
            labels = [format_category(category_columns, row) for row in distinct_rows.rows()]
            category = frame.hash_rows().replace_strict(distinct_rows.hash_rows(), labels)
    table = pl.DataFrame({"key": keys, "length": lengths})
    return table.with_columns(category=category, error=pl.lit(None, pl.Float64))


def gather_if_constant(series: pl.Series, start_rows: np.ndarray) -> pl.Series | None:
    """Return the values at `start_rows`; None if `series` changes at any other row."""
    change_rows = find_change_indices(series)
    return series[start_rows] if np.isin(change_rows, start_rows).all() else None
