"""Groups the windows of a feature table into padded batches, for training and for prediction."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vent.features.column_file import release_pages
from vent.features.feature_table import Features
from vent.features.windows import (
    FULL_BATCH_MAX_LENGTH,
    build_windows,
    compute_batch_divisor,
    sample_windows,
    tile_windows,
)
from vent.runtime.errors import DataError
from vent.tables.sequences import SideInput, compute_step_positions

PREDICTION_BATCH_STEP_COUNT = 4096  # padding included
# No prediction batch spans two blocks of this many sequences. A table's batches, and therefore the
# low-order bits of its predictions, are then the same whether or not it is streamed in blocks.
PREDICTION_BLOCK_SIZE = 2048
# A table with more rows is never fully resident: an epoch reads it one shard at a time. The
# competition's 6 million rows are below this limit.
MAX_RESIDENT_ROW_COUNT = 1 << 23
SLICE_ROW_COUNT = 1 << 17  # consecutive rows that always belong to the same shard
SLICES_PER_SHARD = 8
PAGE_RELEASE_INTERVAL = 8  # the number of reads of a sharded table between releases of its pages
_read_counter = itertools.count()

# Maps a network's inputs to (windows, steps, outputs).
ForwardFunction = Callable[[tuple], np.ndarray]


@dataclass(frozen=True)
class Batches:
    """A feature table with its windowing. A batch's arrays are (*windows.shape, steps, ...)."""

    features: Features
    window: int  # the maximum number of steps in a window
    context: int  # the number of leading steps of a window that produce no output
    causal: bool
    fixed_length: int | None = None  # the only length that the network accepts, if it has one
    side_input_width: int = 0  # of the network's third input; 0 if it has none
    side_input: SideInput | None = None
    labels: np.ndarray | None = None  # (scored steps, outputs)
    gather: Callable[[np.ndarray], Any] | None = None  # reads rows from a copy, as on a device

    def build_full_windows(self, sequence_indices: np.ndarray) -> np.ndarray:
        """Return one window for each of these sequences, regardless of its length."""
        starts = self.features.starts
        lengths = np.diff(starts)[sequence_indices]
        return build_windows(sequence_indices, starts[sequence_indices], lengths)

    def build_prediction_windows(self, rows: np.ndarray) -> np.ndarray:
        """Return the windows that predict the ascending `rows`."""
        lookahead_length = 0 if self.causal else self.context
        return tile_windows(self.features.starts, rows, self.window, self.context, lookahead_length)

    def get_scored_rows(self) -> np.ndarray:
        """Return the row indices of the scored steps."""
        return np.flatnonzero(self.features.scored)

    def get_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the (*rows.shape, features) float32 values of `rows`, before scaling."""
        if self.gather:
            return self.gather(rows)
        columns = self.features.feature_columns
        is_sharded = len(columns[0]) > MAX_RESIDENT_ROW_COUNT
        if is_sharded and next(_read_counter) % PAGE_RELEASE_INTERVAL == 0:
            release_pages(columns[0])
        return np.stack([values[rows] for values in columns], -1, dtype=np.float32)

    def get_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the (rows, outputs) labels of scored `rows`."""
        assert self.labels is not None
        return self.labels[self._scored_indices[rows]]

    def get_targets(self, rows: np.ndarray) -> np.ndarray:
        """Return the (*rows.shape, targets) values that a model learns, NaN where unlabeled.

        A class target has a column for each class: one-hot, or a pseudo-label's probabilities.
        """
        return np.stack([values[rows] for values in self.features.target_columns], -1)

    def build_inputs(self, windows: np.ndarray, *, show_side_input: bool) -> tuple:
        """Return a network's inputs: the features, `present`, and any side input."""
        rows, present, _ = self._expand_windows(windows)
        inputs = self.get_features(rows), present
        if not self.side_input_width:
            return inputs
        if self.side_input is None or not show_side_input:
            return *inputs, np.zeros((*present.shape, self.side_input_width), np.float32)
        scored_indices = self._get_scored_indices(rows, present)
        return *inputs, self.side_input.build_network_input(windows["sequence"], scored_indices)

    def build_training_batch(
        self, windows: np.ndarray, step_weights: np.ndarray, rng: np.random.Generator
    ) -> tuple[tuple, list[tuple[np.ndarray, np.ndarray]]]:
        """Return the inputs, and the (targets, weights) of each stage of the network.

        `step_weights` is (rows,). `rng` masks part of the second stage's side input.
        """
        rows, present, output_mask = self._expand_windows(windows)
        inputs: tuple = self.get_features(rows), present
        weights = output_mask * step_weights[rows]
        stage_targets = [_mask_unknown_targets(self.get_targets(rows), weights)]
        if self.side_input is not None and self.labels is not None:
            scored_indices = self._get_scored_indices(rows, present)
            side_input, stage_weights = self.side_input.build_training_input(
                windows["sequence"], scored_indices, rng
            )
            inputs += (side_input,)
            labels = self.labels[scored_indices].astype(np.float32)
            stage_targets.append(_mask_unknown_targets(labels, weights * stage_weights))
        return inputs, stage_targets

    def build_segments(
        self, training_indices: np.ndarray, held_out_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the segments of the training sequences without `held_out_rows`, and the weights.

        The weights are (rows,), and 0 for the `context` steps on each side of a held-out block.
        """
        starts = self.features.starts
        training_mask = np.isin(np.arange(len(starts) - 1), training_indices)
        training_mask = training_mask.repeat(np.diff(starts))
        excluded_rows = held_out_rows[training_mask[held_out_rows]]
        if not len(excluded_rows):
            segments = self.build_full_windows(training_indices)
            return segments, self.features.label_weights * training_mask

        training_mask[excluded_rows] = False
        transitions = np.flatnonzero(training_mask[1:] != training_mask[:-1]) + 1
        boundaries = np.union1d(transitions, starts)
        is_segment = training_mask[boundaries[:-1]]
        start_rows = boundaries[:-1][is_segment]
        stop_rows = boundaries[1:][is_segment]
        sequence_indices = np.searchsorted(starts, start_rows, side="right") - 1
        for start, stop, index in zip(start_rows, stop_rows, sequence_indices, strict=True):
            if start > starts[index]:
                training_mask[start : min(start + self.context, stop)] = False
            if stop < starts[index + 1]:
                training_mask[max(stop - self.context, start) : stop] = False
        segments = build_windows(sequence_indices, start_rows, stop_rows - start_rows)
        return segments, self.features.label_weights * training_mask

    def build_prefix_segments(
        self, training_indices: np.ndarray, max_lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return segments and weights, as `build_segments` does, of the first `max_lengths` rows.

        Sequences beyond the end of `max_lengths`, which have pseudo-labels, are not truncated.
        """
        starts = self.features.starts
        full_lengths = np.diff(starts)
        lengths = np.zeros(len(full_lengths), int)
        lengths[training_indices] = full_lengths[training_indices]
        lengths[: len(max_lengths)] = np.minimum(lengths[: len(max_lengths)], max_lengths)
        training_mask = compute_step_positions(full_lengths) < lengths.repeat(full_lengths)
        indices = np.flatnonzero(lengths)
        segments = build_windows(indices, starts[indices], lengths[indices])
        return segments, self.features.label_weights * training_mask

    def sample_epoch(
        self,
        segments: np.ndarray,
        step_weights: np.ndarray,
        batch_size: int,
        batches_per_group: int,
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        """Return an epoch's shuffled windows, as groups of shape (batches, windows).

        A group has up to `batches_per_group` batches. A batch has `batch_size` windows, or fewer
        if they are long, undivided sequences.
        """
        is_long = segments["length"] > self.window
        sampled = sample_windows(segments[is_long], step_weights, self.window, self.context, rng)
        windows = np.concatenate([segments[~is_long], sampled])
        # cuDNN rejects empty windows, so batches are padded with a real one that has no outputs.
        shortest_index = np.where(windows["length"], windows["length"], np.inf).argmin()
        padding_window = windows[shortest_index].copy()
        padding_window["output_stop"] = 0
        windows[windows["length"] == 0] = padding_window
        windows = windows[rng.permutation(len(windows))]
        shard_indices = self._assign_shards(windows["start_row"], rng)
        order = np.argsort(shard_indices, kind="stable")
        windows = windows[order]
        shard_indices = shard_indices[order]

        reference_length = self.window if len(sampled) else FULL_BATCH_MAX_LENGTH
        divisors = compute_batch_divisor(windows["length"], reference_length)
        groups = []
        group_shards = []
        for divisor in np.unique(divisors):
            bucket_mask = divisors == divisor
            bucket = windows[bucket_mask]
            window_count = min(max(batch_size // divisor, 1), len(bucket))
            padding = np.repeat(padding_window, -len(bucket) % window_count)
            batches = np.append(bucket, padding).reshape(-1, window_count)
            groups += np.split(batches, range(batches_per_group, len(batches), batches_per_group))
            group_shards += shard_indices[bucket_mask][:: window_count * batches_per_group].tolist()
        group_order = sorted(rng.permutation(len(groups)), key=group_shards.__getitem__)
        return [groups[index] for index in group_order]

    def predict(
        self,
        forward_functions: Sequence[ForwardFunction],
        rows: np.ndarray,
        *,
        show_side_input: bool,
        before_batch: Callable[[], None] = lambda: None,
        map_fn: Callable = map,
    ) -> np.ndarray:
        """Return (models, rows, outputs): each model's predictions of the ascending `rows`.

        `before_batch` is called before each batch. `map_fn` may be an executor's `map`.
        """

        def predict_batch(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            before_batch()
            inputs = self.build_inputs(windows, show_side_input=show_side_input)
            batch_rows, _, output_mask = self._expand_windows(windows)
            output_mask &= self.features.scored[batch_rows]
            outputs = np.stack([forward(inputs)[output_mask] for forward in forward_functions])
            return outputs, batch_rows[output_mask]

        predictions = np.zeros(0)
        batches = self._iter_prediction_batches(self.build_prediction_windows(rows))
        for outputs, output_rows in map_fn(predict_batch, batches):
            if not predictions.size:
                shape = len(forward_functions), len(rows), outputs.shape[-1]
                predictions = np.empty(shape, outputs.dtype)
            indices = np.minimum(np.searchsorted(rows, output_rows), len(rows) - 1)
            is_requested = rows[indices] == output_rows
            predictions[:, indices[is_requested]] = outputs[:, is_requested]
        return predictions

    def with_pseudo_labels(self, targets: list[np.ndarray], labels: np.ndarray) -> "Batches":
        """Return a copy whose last sequences have these `targets`, (rows,) each, and `labels`."""
        assert self.labels is not None
        start_row = len(self.features.scored) - len(targets[0])
        columns = self.features.feature_columns + [
            np.append(values[:start_row], replacement)
            for values, replacement in zip(self.features.target_columns, targets, strict=True)
        ]
        labels = np.concatenate([self.labels[: len(self.labels) - len(labels)], labels])
        return replace(self, features=replace(self.features, columns=columns), labels=labels)

    def _assign_shards(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the shard index of each of `rows`, in a new random partition of the table."""
        row_count = len(self.features.scored)
        if row_count <= MAX_RESIDENT_ROW_COUNT:
            return np.zeros(len(rows), int)
        slice_ranks = rng.permutation(row_count // SLICE_ROW_COUNT + 1)
        return slice_ranks[rows // SLICE_ROW_COUNT] // SLICES_PER_SHARD

    def _iter_prediction_batches(self, windows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield batches of one padded length each, so that a long window adds no padding."""
        block_starts = np.flatnonzero(np.diff(windows["sequence"] // PREDICTION_BLOCK_SIZE)) + 1
        for block in np.split(windows, block_starts):
            lengths, length_indices = np.unique(block["length"], return_inverse=True)
            padded_lengths = np.array([self._pad_length(int(length)) for length in lengths], int)
            padded_lengths = padded_lengths[length_indices]
            for length in np.unique(padded_lengths):
                bucket = block[padded_lengths == length]
                batch_size = max(1, PREDICTION_BATCH_STEP_COUNT // length)
                yield from np.split(bucket, range(batch_size, len(bucket), batch_size))

    def _expand_windows(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each step's row index, `present` and output mask: (*windows.shape, steps)."""
        steps = np.arange(self._pad_length(int(windows["length"].max())))
        windows = windows[..., None]
        present = steps < windows["length"]
        output_mask = (windows["output_start"] <= steps) & (steps < windows["output_stop"])
        return np.where(present, windows["start_row"] + steps, 0), present, output_mask

    def _pad_length(self, length: int) -> int:
        """Round `length` up to 4 significant bits, as JAX recompiles for each distinct length."""
        if not self.fixed_length:
            granularity = 1 << max(length.bit_length() - 4, 0)
            return max(-(-length // granularity) * granularity, 1)
        if length > self.fixed_length:
            raise DataError(f"This network takes only {self.fixed_length} steps, and not {length}.")
        return self.fixed_length

    def _get_scored_indices(self, rows: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Return each step's index among the scored steps; -1 if it is unscored or padding."""
        return np.where(present & self.features.scored[rows], self._scored_indices[rows], -1)

    @cached_property
    def _scored_indices(self) -> np.ndarray:
        return np.cumsum(self.features.scored, dtype=np.int32) - 1


def _mask_unknown_targets(
    targets: np.ndarray, step_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets and their weights, both (..., targets), and 0 where a target is NaN."""
    weights = (np.isfinite(targets) * step_weights[..., None]).astype(np.float32)
    return np.where(weights > 0, targets, np.float32(0)), weights
