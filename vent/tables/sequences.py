"""A validated, sorted table as variable-length sequences of steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Protocol, Self

import numpy as np
import polars as pl

from vent.storage.fingerprints import compute_fingerprint, compute_stream_checksum
from vent.tables.clock import Clock
from vent.tables.schema import TableSchema

Indexer = np.ndarray | slice  # selects sequences or rows, in ascending order
CHUNK_ROWS = 1 << 18  # rows processed at a time, which bounds the peak memory


class SideInput(Protocol):
    """Per-step data that a task's post-processor derives from the inputs alone.

    It is an input of a network's second stage. The argument `steps`, (..., steps), holds each
    step's index in `values`, or -1 for an unscored or padding step. The argument `sequences`,
    (...,), holds sequence indices.
    """

    @property
    def values(self) -> np.ndarray:
        """(scored steps,): the first target where the inputs determine it, and NaN elsewhere."""

    def take(self, indexer: Indexer, /) -> Self:
        """Return the side input of the sequences that `indexer` selects."""

    def concatenate(self, other: Self, /) -> Self:
        """Return the side input of these sequences followed by those of `other`."""

    def build_network_input(self, sequences: np.ndarray, steps: np.ndarray, /) -> np.ndarray:
        """Return (..., steps, columns). An all-zero input encodes an absent side input."""

    def build_training_input(
        self, sequences: np.ndarray, steps: np.ndarray, rng: np.random.Generator, /
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the network input with random values masked, and (..., steps) loss weights."""


@dataclass(frozen=True, eq=False)
class Sequences:
    """Rows sorted by sequence and order. Sequence `s` has the rows `starts[s]:starts[s + 1]`.

    An empty cell is NaN in a numeric column, and null in a text column.
    """

    table_schema: TableSchema
    source: str  # the table's name in messages
    starts: np.ndarray  # (sequences + 1,)
    steps: pl.DataFrame  # one row per step
    constants: dict[str, pl.Series]  # (sequences,) each: the columns constant within a sequence
    scored: np.ndarray  # (rows,): the mask of the steps that are predicted and scored
    weights: np.ndarray | None = None  # (rows,); only for training data of a task with `weight`
    file_row_indices: np.ndarray | None = None  # (rows,); None if the file was already sorted
    side_input: SideInput | None = None
    row_score_weights: np.ndarray | None = None  # as `weights`, for `score_weight`
    times: np.ndarray | None = None  # (rows,): the values of `clock`, if `order` holds times

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, name: str) -> np.ndarray:
        """Return the column `name` as a (rows,) array."""
        return self.get_column(name).to_numpy()

    def get_column(self, name: str) -> pl.Series:
        """Return the column `name` as a (rows,) series. A constant is repeated for each step."""
        if name in self.constants:
            return self.constants[name][self.row_sequence_indices]
        return self.steps.get_column(name)

    @cached_property
    def columns(self) -> list[str]:
        """The columns that features may read: the declared ones first, and no target."""
        table_schema = self.table_schema
        available_names = {*self.constants, *self.steps.columns} - set(table_schema.outputs)
        if table_schema.is_positional:
            available_names -= set(table_schema.keys)
        declared_names = [table_schema.id, table_schema.sequence, *table_schema.inputs]
        ordered_names = dict.fromkeys([*declared_names, *sorted(available_names)])
        return [name for name in ordered_names if name in available_names]

    @property
    def ids(self) -> pl.Series:
        """(sequences,): the values of the task's `sequence` column, or 0 if it has none."""
        name = self.table_schema.sequence
        return self.constants[name] if name else pl.Series("sequence", np.arange(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def row_sequence_indices(self) -> np.ndarray:
        """(rows,): the index of each row's sequence."""
        return np.arange(len(self), dtype=np.uint32).repeat(self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """(rows,): the zero-based index of each step within its sequence."""
        row_starts = self.starts[:-1].astype(np.int32).repeat(self.lengths)
        return np.arange(len(row_starts), dtype=np.int32) - row_starts

    @property
    def is_labeled(self) -> bool:
        return all(name in self.steps.columns for name in self.table_schema.outputs)

    @cached_property
    def labels(self) -> np.ndarray:
        """(scored steps, outputs), with a class as its index, and NaN for an empty cell."""
        return np.stack([self[name][self.scored] for name in self.table_schema.outputs], axis=1)

    @property
    def score_weights(self) -> np.ndarray | None:
        """(scored steps,): the weights in scores, or None if the task has no `score_weight`."""
        return None if self.row_score_weights is None else self.row_score_weights[self.scored]

    @cached_property
    def scored_starts(self) -> np.ndarray:
        """(sequences + 1,): the start offsets in an array of only the scored steps."""
        return compute_start_offsets(np.add.reduceat(self.scored, self.starts[:-1], dtype=np.int32))

    def select_scored_columns(
        self, names: Iterable[str], steps: np.ndarray | None = None
    ) -> pl.DataFrame:
        """Return the columns `names` at the scored steps, filtered by the mask `steps` if given."""
        scored_lengths = np.diff(self.scored_starts)
        sequence_indices = np.arange(len(self), dtype=np.uint32).repeat(scored_lengths)
        row_mask = self.scored
        if steps is not None:
            sequence_indices = sequence_indices[steps]
            row_mask = row_mask.copy()
            row_mask[self.scored] = steps
        predicate = pl.Series(row_mask)
        return pl.DataFrame(
            self.constants[name][sequence_indices]
            if name in self.constants
            else self.get_column(name).filter(predicate)
            for name in dict.fromkeys(names)
        )

    def compute_segment_starts(self, max_length: int) -> np.ndarray:
        """Return `scored_starts` with sequences split into segments of up to `max_length` steps.

        Statistics use segments as samples, so that one long recording provides many.
        """
        lengths = np.diff(self.scored_starts)
        segment_counts = (lengths + max_length - 1) // max_length
        sequence_indices = np.repeat(np.arange(len(self)), segment_counts)
        segment_indices = compute_step_positions(segment_counts)
        offsets = segment_indices * lengths[sequence_indices] // segment_counts[sequence_indices]
        return np.append(self.scored_starts[sequence_indices] + offsets, self.scored_starts[-1])

    @cached_property
    def clock(self) -> Clock | None:
        """The `order` column as numbers, or None if the task has none."""
        if self.times is not None:
            return Clock(self.times, is_time=True)
        name = self.table_schema.order
        return Clock.from_series(self.get_column(name)) if name else None

    @property
    def median_scored_length(self) -> float:
        """The median number of scored steps, among the sequences that have any."""
        lengths = np.diff(self.scored_starts)
        return float(np.median(lengths[lengths > 0])) if lengths.any() else 1.0

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the row keys, the labels and the scored mask, independent of the file format.

        Runs with equal fingerprints can be compared and blended. It includes the inputs only for a
        built-in task, as the runs of a user's task can differ in inputs. See `extend_fingerprint`.
        """
        return self._compute_fingerprint("mae")

    @cached_property
    def rmse_fingerprint(self) -> str:
        """The fingerprint that format 3 stored under metric = "rmse", as it hashed the metric."""
        if self.table_schema.has_fixed_schema:
            return self.fingerprint
        return self._compute_fingerprint("rmse")

    def has_fingerprint(self, stored: str) -> bool:
        return stored == self.fingerprint or stored == self.rmse_fingerprint

    def extend_fingerprint(self, names: Iterable[str], base: str | None = None) -> str:
        """Return a hash of `base` (default: `fingerprint`) and those `names` that it omits."""
        base = base or self.fingerprint
        unhashed_names = set(self.columns) - {rule.name for rule in self.table_schema.rules}
        checksums = {
            name: compute_stream_checksum(self._serialize_column(name))
            for name in names
            if name in unhashed_names
        }
        return compute_fingerprint(base, checksums) if checksums else base

    def take(self, indexer: Indexer) -> "Sequences":
        """Return the sequences that `indexer` selects. A slice returns views."""
        starts, row_indexer = compute_row_indexer(self.starts, indexer)
        return replace(
            self._select_rows(starts, row_indexer),
            constants={name: series[indexer] for name, series in self.constants.items()},
            side_input=None if self.side_input is None else self.side_input.take(indexer),
        )

    def select_clock(self) -> "Sequences":
        """Return the sequences with only what `clock` requires, so that `take` copies no more."""
        order = self.table_schema.order
        is_required = order in self.steps.columns and self.times is None
        column = self.get_column(order) if order and is_required else pl.Series("", self.scored)
        return replace(self, steps=pl.DataFrame([column]), side_input=None)

    def has_label(self) -> np.ndarray:
        """Return (scored steps,): whether any non-auxiliary target has a label."""
        return ~np.isnan(self.labels[:, : len(self.table_schema.targets)]).all(axis=1)

    def head(self, max_length: int | np.ndarray) -> "Sequences":
        """Return the first `max_length` steps of each sequence, without the side input."""
        lengths = np.minimum(self.lengths, max_length)
        if lengths.sum() == self.starts[-1]:
            return self._select_rows(self.starts, slice(None))
        row_indices = self.starts[:-1].repeat(lengths) + compute_step_positions(lengths)
        return self._select_rows(compute_start_offsets(lengths), row_indices)

    def select_sample_indices(self, count: int) -> np.ndarray:
        """Return up to `count` evenly spaced indices, of sequences with scored steps if any."""
        candidate_indices = np.flatnonzero(np.diff(self.scored_starts))
        if candidate_indices.size == 0:
            candidate_indices = np.arange(len(self))
        return candidate_indices[select_evenly_spaced(len(candidate_indices), count)]

    def sample(self, count: int) -> "Sequences":
        """Return the sequences at `select_sample_indices(count)`."""
        indices = self.select_sample_indices(count)
        return self.take(slice(None) if len(indices) == len(self) else indices)

    def iter_chunks(self, row_count: int = CHUNK_ROWS) -> Iterator["Sequences"]:
        """Yield views of consecutive, complete sequences, with about `row_count` rows each."""
        boundaries = np.searchsorted(self.starts, np.arange(0, self.starts[-1], row_count))
        for start_index, stop_index in pairwise(np.union1d(boundaries, [len(self)])):
            yield self.take(slice(start_index, stop_index))

    def with_labels(self, labels: np.ndarray) -> "Sequences":
        """Return a copy whose labels are `labels`, (scored steps, outputs)."""
        columns = np.full((labels.shape[1], len(self.scored)), np.nan)
        columns[:, self.scored] = labels.T
        label_series = map(pl.Series, self.table_schema.outputs, columns)
        return replace(self, steps=self.steps.with_columns(label_series))

    def without_side_input(self) -> "Sequences":
        return self.with_side_input(None)

    def with_side_input(self, side_input: SideInput | None) -> "Sequences":
        """Return a copy with `side_input` that shares this instance's cached properties."""
        copy = replace(self, side_input=side_input)
        vars(copy).update(vars(self) | {"side_input": side_input})
        return copy

    def describe_row(self, row_index: int) -> str:
        """Return the location of a row in messages, such as "step 3 of sequence 17"."""
        sequence_index = int(np.searchsorted(self.starts, row_index, side="right")) - 1
        description = f"step {row_index - self.starts[sequence_index]}"
        if self.table_schema.sequence:
            description += f" of {self.table_schema.noun} {self.ids[sequence_index]}"
        return description

    def _compute_fingerprint(self, salt: str) -> str:
        table_schema = self.table_schema
        names = [
            table_schema.sequence,
            *table_schema.constant_inputs,
            *table_schema.keys,
            *table_schema.columns_by_key["order"],
        ]
        if table_schema.has_fixed_schema:
            names.extend(table_schema.inputs)
        elif self.is_labeled:
            names.append(table_schema.group)
        columns = [self._serialize_column(name) for name in dict.fromkeys(names) if name]
        buffers: list[np.ndarray | bytes] = []
        if not table_schema.has_fixed_schema:
            buffers.append(self.scored)
            buffers.append(repr((table_schema.targets, table_schema.outputs, salt)).encode())
        if self.is_labeled:
            buffers.append(self.labels)
            if table_schema.classes:
                buffers.append(repr(table_schema.classes).encode())
        return compute_stream_checksum(chain([self.starts], *columns, buffers))

    def _serialize_column(self, name: str) -> Iterator[np.ndarray | bytes]:
        """Yield the bytes of a column. Text is joined in chunks, which bounds its copies."""
        series = self.constants[name] if name in self.constants else self.get_column(name)
        if series.dtype == pl.Duration:  # polars cannot cast it to text.
            series = series.dt.total_microseconds()
        if series.dtype.is_numeric():
            yield series.to_numpy()
            return
        for start_index in range(0, len(series), CHUNK_ROWS):
            if start_index:
                yield b"\0"
            chunk = series.alias("").slice(start_index, CHUNK_ROWS).cast(pl.String)
            yield chunk.fill_null("").str.join("\0").item().encode()

    def _select_rows(self, starts: np.ndarray, row_indexer: Indexer) -> "Sequences":
        score_weights = self.row_score_weights
        return Sequences(
            table_schema=self.table_schema,
            source=self.source,
            starts=starts,
            steps=self.steps[row_indexer],
            constants=self.constants,
            scored=self.scored[row_indexer],
            weights=None if self.weights is None else self.weights[row_indexer],
            row_score_weights=None if score_weights is None else score_weights[row_indexer],
            times=None if self.times is None else self.times[row_indexer],
        )


def compute_start_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return (sequences + 1,): the start offsets of contiguous sequences with these `lengths`."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def compute_step_positions(lengths: np.ndarray) -> np.ndarray:
    """Return (rows,): the concatenation of `arange(length)` for each of `lengths`."""
    starts = compute_start_offsets(lengths)
    return np.arange(starts[-1]) - starts[:-1].repeat(lengths)


def compute_row_indexer(starts: np.ndarray, indexer: Indexer) -> tuple[np.ndarray, Indexer]:
    """Return the new start offsets of the sequences that `indexer` selects, and their rows."""
    if isinstance(indexer, slice):
        start_index, stop_index, _ = indexer.indices(len(starts) - 1)
        new_starts = starts[start_index : stop_index + 1] - starts[start_index]
        return new_starts, slice(int(starts[start_index]), int(starts[stop_index]))
    lengths = np.diff(starts)[indexer]
    new_starts = compute_start_offsets(lengths)
    row_indices = np.repeat(starts[:-1][indexer] - new_starts[:-1], lengths)
    row_indices += np.arange(new_starts[-1], dtype=np.uint32)  # in place, to save memory
    return new_starts, row_indices


def select_evenly_spaced(total: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices from 0 to `total - 1`."""
    return np.linspace(0, total - 1, min(count, total)).astype(int)
