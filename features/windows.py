"""Windows: the row ranges of a feature table that a network reads at once.

A sequence of up to `window_length` steps is one window. A longer one is divided into several, each
of which starts with `context_length` steps that the network reads, but is not trained or scored on.
A segment is a window of any length, from which training windows are sampled.
"""

from typing import Any

import numpy as np

from vent.tables.sequences import compute_step_positions

WINDOW_DTYPE = np.dtype(
    [
        ("sequence", np.int64),
        ("start_row", np.int64),  # in the feature table
        ("length", np.int64),
        # The range of the steps that are trained on or predicted, relative to `start_row`.
        ("output_start", np.int64),
        ("output_stop", np.int64),
    ]
)
FULL_BATCH_MAX_LENGTH = 128  # A batch of longer windows holds fewer of them, to bound its memory.


def build_windows(
    sequence_indices: np.ndarray,
    start_rows: np.ndarray,
    lengths: np.ndarray | int,
    output_starts: np.ndarray | int = 0,
    output_stops: np.ndarray | None = None,
) -> np.ndarray:
    """Return (windows,) of WINDOW_DTYPE. By default, every step is an output step."""
    windows = np.empty(len(sequence_indices), WINDOW_DTYPE)
    windows["sequence"] = sequence_indices
    windows["start_row"] = start_rows
    windows["length"] = lengths
    windows["output_start"] = output_starts
    windows["output_stop"] = lengths if output_stops is None else output_stops
    return windows


def list_window_rows(windows: np.ndarray) -> np.ndarray:
    """Return the concatenated row indices of (windows,)."""
    return windows["start_row"].repeat(windows["length"]) + compute_step_positions(
        windows["length"]
    )


def compute_batch_divisor(lengths: Any, reference_length: int = FULL_BATCH_MAX_LENGTH) -> Any:
    """Return the divisor of the batch size for windows of `lengths`; 1 up to `reference_length`.

    Attention's memory is quadratic in the length, so each doubling divides the batch size by 4.
    """
    return 4 ** np.ceil(np.log2(np.maximum(lengths / reference_length, 1))).astype(int)


def sample_windows(
    segments: np.ndarray,
    step_weights: np.ndarray,
    window_length: int,
    context_length: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a stratified random sample of windows that covers each label about once.

    Each of `segments` is longer than `window_length`. `step_weights` is (rows,).
    """
    stride = window_length - context_length
    rows = list_window_rows(segments)
    labeled_rows = rows[step_weights[rows] > 0]
    window_count = -(-len(labeled_rows) // stride)
    if not window_count:
        return segments[:0]
    offsets = np.arange(window_count) + rng.random(window_count)
    label_indices = (offsets * len(labeled_rows) / window_count).astype(int)
    center_rows = labeled_rows[np.minimum(label_indices, len(labeled_rows) - 1)]
    parents = segments[np.searchsorted(segments["start_row"], center_rows, side="right") - 1]
    start_rows = np.clip(
        center_rows - context_length - stride // 2,
        parents["start_row"],
        parents["start_row"] + parents["length"] - window_length,
    )
    output_starts = np.where(start_rows > parents["start_row"], context_length, 0)
    return build_windows(parents["sequence"], start_rows, window_length, output_starts)


def tile_windows(
    starts: np.ndarray,
    rows: np.ndarray,
    window_length: int,
    context_length: int,
    lookahead_length: int,
) -> np.ndarray:
    """Return the windows whose disjoint output ranges contain the ascending `rows`.

    `starts` is (sequences + 1,). A window's position is independent of the sequence's later steps.
    """
    stride = window_length - context_length - lookahead_length
    sequence_indices = np.flatnonzero(np.diff(np.searchsorted(rows, starts)))
    excess_lengths = np.maximum(np.diff(starts)[sequence_indices] - window_length, 0)
    window_counts = 1 - (-excess_lengths // stride)
    sequence_indices = sequence_indices.repeat(window_counts)
    window_indices = compute_step_positions(window_counts)
    start_rows = starts[sequence_indices] + window_indices * stride
    remaining_lengths = starts[sequence_indices + 1] - start_rows
    lengths = np.minimum(remaining_lengths, window_length)
    output_starts = np.where(window_indices > 0, context_length, 0)
    output_stops = np.where(remaining_lengths > window_length, lengths - lookahead_length, lengths)
    windows = build_windows(sequence_indices, start_rows, lengths, output_starts, output_stops)
    start_indices = np.searchsorted(rows, start_rows + output_starts)
    stop_indices = np.searchsorted(rows, start_rows + output_stops)
    return windows[stop_indices > start_indices]
