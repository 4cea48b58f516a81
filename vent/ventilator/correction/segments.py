"""Selects the segments of steps to smooth, and packs them in time-major order for vectorization."""

from dataclasses import dataclass

import numpy as np

# The number of matched steps included on each side of a gap. More have a negligible effect.
CONTEXT_STEP_COUNT = 4


@dataclass(frozen=True)
class PackedSegments:
    """Segments of consecutive scored steps: all their first steps, then all second steps, etc.

    Segments are sorted by descending length, so each time slice covers a prefix of the segments.
    """

    step_index: np.ndarray  # (packed steps,): indices into the scored steps
    breath_index: np.ndarray  # (packed steps,)
    # (packed steps - segments,): the packed index of the predecessor of each non-initial step
    previous_index: np.ndarray
    time_slices: list[slice]  # Slice `t` selects step `t` of each segment longer than `t`.


def pack_segments(gap_steps: np.ndarray, starts: np.ndarray) -> PackedSegments:
    """Return segments that cover the sorted `gap_steps` and CONTEXT_STEP_COUNT steps on each side.

    Breath `b` consists of steps `starts[b]:starts[b + 1]`. No segment crosses a breath boundary.
    """
    gap_step_counts = np.diff(np.searchsorted(gap_steps, starts))
    gap_breath_index = np.arange(len(starts) - 1).repeat(gap_step_counts)
    is_first = np.ones(len(gap_steps), bool)
    is_first[1:] = (np.diff(gap_steps) > CONTEXT_STEP_COUNT + 1) | (np.diff(gap_breath_index) > 0)
    is_last = np.roll(is_first, -1)
    breath_index = gap_breath_index[is_first]
    start_steps = np.maximum(gap_steps[is_first] - CONTEXT_STEP_COUNT, starts[breath_index])
    stop_steps = np.minimum(gap_steps[is_last] + CONTEXT_STEP_COUNT + 1, starts[breath_index + 1])
    lengths = stop_steps - start_steps
    segment_count = len(lengths)

    sort_order = np.argsort(-lengths, kind="stable")
    start_steps = start_steps[sort_order]
    breath_index = breath_index[sort_order]
    slice_sizes = segment_count - np.bincount(lengths).cumsum()[:-1]
    slice_stops = slice_sizes.cumsum()
    slice_starts = slice_stops - slice_sizes
    segment_index = np.arange(slice_sizes.sum()) - slice_starts.repeat(slice_sizes)
    time_index = np.arange(len(slice_sizes)).repeat(slice_sizes)
    return PackedSegments(
        step_index=start_steps[segment_index] + time_index,
        breath_index=breath_index[segment_index],
        previous_index=segment_index[segment_count:] + slice_starts[:-1].repeat(slice_sizes[1:]),
        time_slices=list(map(slice, slice_starts.tolist(), slice_stops.tolist())),
    )
