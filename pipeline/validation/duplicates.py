"""Finds steps that occur in several sequences: duplicated sequences, and overlapping windows.

Equal runs of values propose a pair of sequences and an offset. The pair is accepted if the two
agree, to rounding, on every step that they then have in common.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from vent.pipeline.validation.run_hashes import (
    CONTEXT_STEPS,
    Runs,
    estimate_information,
    find_repeated_runs,
)
from vent.tables.rounding import estimate_rounding_error
from vent.tables.sequences import (
    CHUNK_ROWS,
    Sequences,
    compute_start_offsets,
    compute_step_positions,
)

MAX_ROUNDING_ERROR = 0.01  # of a duplicate's values, in standard deviations of their column
MAX_FLOAT_ERROR = 1e-10  # in the same unit, of values that were recomputed in float64
# At this position between two multiples, a bin edge is near a rounding tie at every finer decimal.
BIN_EDGE_OFFSET = 5 / 9
SEARCHED_INPUT_COUNT = 3  # Only the most informative inputs are searched, to bound the time.
# The size of the sample on which inputs are ranked by their information.
SAMPLE_SEQUENCE_COUNT = 64
SAMPLE_ROW_COUNT = 4096
# Sequences that agree on only a part of their overlap are duplicates if they share this many runs
# of labels, with this many bits in each step.
MIN_PARTIAL_RUN_COUNT = 8
MIN_PARTIAL_BITS_PER_STEP = 8


@dataclass(frozen=True)
class Duplicates:
    """Pairs of equal scored steps. Each array is (pairs, 2)."""

    steps: np.ndarray  # indices among the scored steps of all the searched tables
    sequences: np.ndarray  # indices among their sequences


def find_duplicates(tables: Sequence[Sequences], *, any_labels: bool = False) -> Duplicates:
    """Return the duplicated steps in the concatenation of `tables`.

    With `any_labels`, equal inputs make a duplicate regardless of the labels. That covers a
    pseudo-labeled training sequence, whose teacher was trained on the true label.
    """
    search = _DuplicateSearch(tables)
    table_schema = tables[0].table_schema
    targets = list(table_schema.targets)
    step_pairs = [search.search_labels(name) for name in targets]
    inputs = search.rank_inputs(table_schema.inputs)[:SEARCHED_INPUT_COUNT]
    # Each input is searched alone, as another may be relative to its window.
    step_pairs += [search.search_inputs([name], [*targets, name], exact=False) for name in inputs]
    if any_labels and inputs:
        step_pairs.append(search.search_inputs(inputs, list(table_schema.inputs), exact=True))
    steps = np.concatenate(step_pairs)
    return Duplicates(steps, search.sequence_indices[steps])


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return (node_count,): the lowest index in each node's connected component.

    `edges` is (pairs, 2) node indices.
    """
    if not len(edges):
        return np.arange(node_count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


@dataclass(frozen=True)
class _Candidates:
    """Each run paired with the next in its bucket. Each array has a row for each pair."""

    steps: np.ndarray  # (pairs, 2): the first step of each run
    run_lengths: np.ndarray
    bucket_ids: np.ndarray
    bucket_sizes: np.ndarray
    alignment_ids: np.ndarray  # equal for pairs with the same two sequences and offset
    overlaps: np.ndarray  # (pairs, 2): the overlap's start and stop in the first sequence
    is_aligned: np.ndarray  # whether the two sequences start, or end, at the same common step
    is_verified: np.ndarray  # whether the whole overlap is equal, and is too long for chance


class _DuplicateSearch:
    """Searches the concatenated scored steps of several tables, one column at a time."""

    def __init__(self, tables: Sequence[Sequences]) -> None:
        self._tables = tables
        lengths = np.concatenate([np.diff(table.scored_starts) for table in tables])
        self._starts = compute_start_offsets(lengths)
        self._sequence_count = np.count_nonzero(lengths)
        self.sequence_indices = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        # With log2(steps) bits, a run has about one chance collision, so the search stays linear.
        self._min_bits = float(np.ceil(np.log2(max(self._starts[-1], 2))))

    def rank_inputs(self, names: Sequence[str]) -> list[str]:
        """Return the inputs that have any information, the most informative first."""
        table = self._tables[0]
        max_length = SAMPLE_ROW_COUNT // min(len(table), SAMPLE_SEQUENCE_COUNT)
        sample = table.sample(SAMPLE_SEQUENCE_COUNT).head(max_length)
        has_context = compute_step_positions(np.diff(sample.scored_starts)) >= CONTEXT_STEPS
        bits = {}
        for name in names:
            values = np.nan_to_num(_read_column(sample, name))
            # Each value counts once, so that an input which all sequences share ranks low.
            first_rows = np.unique(values, return_index=True)[1]
            bits[name] = (estimate_information(values) * has_context)[first_rows].sum()
        return sorted((name for name in names if bits[name]), key=lambda name: -bits[name])

    def search_labels(self, name: str) -> np.ndarray:
        """Return (pairs, 2) steps that start equal runs of one target's labels."""
        max_precise_length = CONTEXT_STEPS + 1 + self._min_bits / MIN_PARTIAL_BITS_PER_STEP
        step_pairs = []
        for pairs in self._find_candidates([name], [name], exact=True):
            # Labels that most sequences have at the same distance from their start or their end
            # are a function of the step, such as a remaining useful life.
            is_frequent = pairs.is_aligned & (pairs.bucket_sizes > max(2, self._sequence_count / 2))
            frequent_steps = np.unique(pairs.steps[is_frequent])
            is_common = np.diff(np.searchsorted(frequent_steps, pairs.overlaps))[:, 0] > 0
            is_precise = pairs.run_lengths <= max_precise_length
            is_exclusive = is_precise & (pairs.bucket_sizes == 2)
            run_counts = np.bincount(pairs.alignment_ids, is_exclusive)[pairs.alignment_ids]
            is_partial_copy = run_counts >= MIN_PARTIAL_RUN_COUNT
            step_pairs.append(pairs.steps[(pairs.is_verified | is_partial_copy) & ~is_common])
        return np.concatenate(step_pairs)

    def search_inputs(
        self, names: list[str], compared_names: list[str], *, exact: bool
    ) -> np.ndarray:
        """Return (pairs, 2) steps that start equal runs of inputs, for low-precision labels."""
        step_pairs = []
        for pairs in self._find_candidates(names, compared_names, exact=exact):
            # Inputs that also occur with other labels, such as the weather, identify no recording.
            is_shared = np.isin(pairs.bucket_ids, pairs.bucket_ids[~pairs.is_verified])
            step_pairs.append(pairs.steps[~is_shared])
        return np.concatenate(step_pairs)

    def _find_candidates(
        self, names: list[str], compared_names: list[str], *, exact: bool
    ) -> Iterator[_Candidates]:
        """Yield the pairs of runs that are equal after binning and, if `exact`, unrounded."""
        columns = [self._concatenate_column(name) for name in names]
        rows = np.flatnonzero(~np.isnan(columns).all(axis=0))
        columns = [np.nan_to_num(values[rows]) for values in columns]
        bin_widths = [MAX_ROUNDING_ERROR]
        if exact:
            bin_widths.append(MAX_FLOAT_ERROR)
        for bin_width in bin_widths:
            binned_columns = [_bin_values(values, bin_width) for values in columns]
            runs = find_repeated_runs(binned_columns, self.sequence_indices[rows], self._min_bits)
            yield self._verify_runs(runs, rows, compared_names)

    def _pair_runs(self, runs: Runs, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair each run with the next in its bucket. Return its index, and the (pairs, 2) steps."""
        run_indices = np.flatnonzero(np.diff(runs.bucket_ids) == 0)
        steps = rows[runs.start_rows[np.column_stack([run_indices, run_indices + 1])]]
        sequences = self.sequence_indices[steps]
        bucket_ids = runs.bucket_ids[run_indices]
        # A run that recurs within one sequence is periodic, and identifies no recording.
        keep_mask = ~np.isin(bucket_ids, bucket_ids[sequences[:, 0] == sequences[:, 1]])
        return run_indices[keep_mask], steps[keep_mask]

    def _verify_runs(self, runs: Runs, rows: np.ndarray, compared_names: list[str]) -> _Candidates:
        """Align the sequences of each pair of runs, and compare their whole overlap.

        `rows` maps the row indices in `runs` to steps.
        """
        run_indices, steps = self._pair_runs(runs, rows)
        run_lengths = runs.lengths[run_indices]
        bucket_ids = runs.bucket_ids[run_indices]
        sequences = self.sequence_indices[steps]

        overlap_starts = steps - (steps - self._starts[sequences]).min(axis=1, keepdims=True)
        keys = overlap_starts[:, 0] * self._starts[-1] + overlap_starts[:, 1]
        _, representatives, alignment_ids = np.unique(keys, return_index=True, return_inverse=True)
        remaining_lengths = self._starts[sequences + 1] - overlap_starts
        overlap_lengths = remaining_lengths.min(axis=1)
        overlaps = np.column_stack([overlap_starts[:, 0], overlap_starts[:, 0] + overlap_lengths])
        is_equal = self._compare_ranges(
            overlap_starts[representatives], overlap_lengths[representatives], compared_names
        )

        # The pairs that diverge show how often runs are equal by chance. Each further bit halves
        # that, as does each further step where the end of one sequence meets the start of another.
        chance_bits = np.log2(1 + np.count_nonzero(~is_equal))
        first_rows = np.searchsorted(rows, overlaps[:, 0]) + CONTEXT_STEPS - 1
        last_rows = np.searchsorted(rows, overlaps[:, 1]) - 1
        overlap_bits = runs.cumulative_bits[last_rows] - runs.cumulative_bits[first_rows]
        has_common_start = (overlap_starts == self._starts[sequences]).all(axis=1)
        has_common_end = remaining_lengths[:, 0] == remaining_lengths[:, 1]
        is_verified = is_equal[alignment_ids] & (overlap_bits >= self._min_bits + chance_bits)
        is_verified &= has_common_start | (overlap_lengths >= run_lengths + chance_bits)
        return _Candidates(
            steps=steps,
            run_lengths=run_lengths,
            bucket_ids=bucket_ids,
            bucket_sizes=np.bincount(runs.bucket_ids)[bucket_ids],
            alignment_ids=alignment_ids,
            overlaps=overlaps,
            is_aligned=has_common_start | has_common_end,
            is_verified=is_verified,
        )

    def _compare_ranges(
        self, starts: np.ndarray, lengths: np.ndarray, names: list[str]
    ) -> np.ndarray:
        """Return (pairs,): whether the ranges from (pairs, 2) starts are equal, to rounding.

        It compares blocks of growing length, so that a pair that differs costs only a few steps.
        """
        is_equal = np.ones(len(starts), bool)
        for name in names:
            if not is_equal.any():
                break
            values = self._concatenate_column(name)
            max_tolerance = MAX_ROUNDING_ERROR * _compute_scale(values)
            offset = 0
            while True:
                active_indices = np.flatnonzero(is_equal & (lengths > offset))
                if not len(active_indices):
                    break
                block_length = max(min(offset, CHUNK_ROWS // len(active_indices)), 1)
                step_counts = np.minimum(lengths[active_indices] - offset, block_length)
                pair_indices = active_indices.repeat(step_counts)
                left, right = values[
                    starts[pair_indices].T + offset + compute_step_positions(step_counts)
                ]
                is_equal[pair_indices[_find_mismatches(left, right, max_tolerance)]] = False
                offset += block_length
        return is_equal

    def _concatenate_column(self, name: str) -> np.ndarray:
        return np.concatenate([_read_column(table, name) for table in self._tables])


def _find_mismatches(left: np.ndarray, right: np.ndarray, max_tolerance: float) -> np.ndarray:
    """Return the indices at which two arrays differ by more than rounding. NaN equals anything."""
    differences = np.abs(left - right)
    indices = np.flatnonzero(differences > 0)
    rounding_errors = np.maximum(
        estimate_rounding_error(left[indices]), estimate_rounding_error(right[indices])
    )
    return indices[differences[indices] > np.minimum(rounding_errors, max_tolerance)]


def _read_column(table: Sequences, name: str) -> np.ndarray:
    """Return (scored steps,) float64. Text is replaced by its hash."""
    series = table.select_scored_columns([name]).to_series()
    if not series.dtype.is_numeric():
        series = series.alias("").cast(pl.String).hash() % 2**31
    return series.to_numpy().astype(np.float64, copy=False)


def _compute_scale(values: np.ndarray) -> float:
    valid_values = values[~np.isnan(values)]
    return float(valid_values.std()) if len(valid_values) else 0.0


def _bin_values(values: np.ndarray, relative_width: float) -> np.ndarray:
    """Return each value's bin, so that copies with fewer digits nearly always share it."""
    width = 10.0 ** np.rint(np.log10(relative_width * _compute_scale(values) or 1))
    return np.floor(values / width + 1 - BIN_EDGE_OFFSET)
