"""Sorts rows by sequence and oldest first, keeping the file's order at errors of its clock."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from vent.tables.clock import Clock

HOUR = 3.6e9  # in microseconds, as a `Clock` of times
DAY = 24 * HOUR
# A wall clock falls back by an hour in autumn, and by a day if midnight has the date that ends.
CLOCK_SHIFTS = (HOUR, DAY)
MAX_BACKWARD_FRACTION = 1 / 3  # of the steps of a chronological file; a shuffled one has 1/2


@dataclass(frozen=True)
class RowOrder:
    indices: np.ndarray | None  # (rows,): the file's rows in order; None if they already are
    clock: Clock | None = None  # of the sorted rows; it never decreases within a sequence
    # The sorted rows whose order equals that of the previous row.
    tied_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    backward_index: int | None = None  # the first sorted row whose time decreases
    is_file_order: bool = True  # whether each sequence has the file's order, or its reverse
    is_reversed: bool = False


def sort_rows(
    sequence: pl.Series | None, order: pl.Series | None, ids: pl.Series | None
) -> RowOrder:
    """Return the order of the rows, given the task's parsed columns of those names.

    A file that is oldest first or newest first decides ties itself. In any other, `ids` do.
    """
    indices = None
    sequence = None if sequence is None else sequence.alias("")  # A name could be a pattern.
    if sequence is not None and not (sequence[1:] >= sequence[:-1]).all():
        indices = _arg_sort([sequence])
    if order is None:
        return RowOrder(indices)
    steps = _Steps.select(sequence, order, indices)
    if not steps.backward_mask.any():
        return RowOrder(indices, steps.clock, steps.tied_indices)

    is_reversed = steps.is_mostly_backward()
    if is_reversed:
        indices = np.arange(len(order), dtype=np.uint32)[::-1].copy()
        if sequence is not None:
            indices = indices[_arg_sort([sequence.reverse()])]
        steps = _Steps.select(sequence, order, indices)
        if not steps.backward_mask.any():
            return RowOrder(indices, steps.clock, steps.tied_indices, is_reversed=True)
    clock = steps.repair_clock()
    if clock is not None:
        backward_index = int(steps.backward_mask.argmax()) + 1
        return RowOrder(indices, clock, steps.tied_indices, backward_index, is_reversed=is_reversed)
    indices = _arg_sort([key for key in (sequence, order, ids) if key is not None])
    steps = _Steps.select(sequence, order, indices)
    return RowOrder(indices, steps.clock, steps.tied_indices, is_file_order=False)


@dataclass(frozen=True)
class _Steps:
    """The steps between consecutive rows. Each mask is (rows - 1,)."""

    clock: Clock
    is_time_of_day: bool
    inner_mask: np.ndarray  # the steps within a sequence
    backward_mask: np.ndarray
    tied_indices: np.ndarray

    @classmethod
    def select(
        cls, sequence: pl.Series | None, order: pl.Series, indices: np.ndarray | None
    ) -> "_Steps":
        order = order.alias("") if indices is None else order.alias("").gather(indices)
        inner_mask = np.ones(len(order) - 1, bool)
        if sequence is not None:
            sequence = sequence if indices is None else sequence.gather(indices)
            inner_mask = (sequence[1:] == sequence[:-1]).to_numpy()
        values = order.to_physical().to_numpy()  # A clock's float64 would round nanoseconds.
        backward_mask = inner_mask & (values[1:] < values[:-1])
        tied_indices = np.flatnonzero(inner_mask & (values[1:] == values[:-1])) + 1
        is_time_of_day = order.dtype == pl.Time
        return cls(
            Clock.from_series(order), is_time_of_day, inner_mask, backward_mask, tied_indices
        )

    def is_mostly_backward(self) -> bool:
        intervals = np.diff(self.clock.values)[self.inner_mask]
        if self.is_time_of_day:  # The shorter way from 23:00 to 00:00 is forward.
            intervals = (intervals + DAY / 2) % DAY - DAY / 2
        return bool(np.count_nonzero(intervals < 0) > np.count_nonzero(intervals > 0))

    def repair_clock(self) -> Clock | None:
        """Return a clock that never decreases, if each backward step is an error of the clock.

        Otherwise the rows are out of order, and the result is None.
        """
        backward_mask, times = self.backward_mask, self.clock.values
        if not self.clock.is_time:
            return None
        if backward_mask.sum() > MAX_BACKWARD_FRACTION * self.inner_mask.sum():
            return None
        sequence_indices = np.append(0, np.cumsum(~self.inner_mask))
        if self.is_time_of_day:
            day_counts = pl.Series(np.append(False, backward_mask))
            return replace(
                self.clock,
                values=times + DAY * _accumulate("cum_sum", day_counts, sequence_indices),
            )

        intervals = np.where(self.inner_mask, np.diff(times), np.nan)
        median_interval = np.median(intervals[intervals > 0]) if (intervals > 0).any() else 0
        # A row with a wrong time leaves a gap between its neighbors, unlike a displaced row.
        neighbor_intervals = np.pad(intervals[:-1] + intervals[1:], 1, constant_values=np.nan)
        has_gap = np.abs(neighbor_intervals - 2 * median_interval) < median_interval / 2
        is_clock_error = has_gap[:-1] | has_gap[1:]
        for shift in CLOCK_SHIFTS:
            is_clock_error |= (intervals + shift > 0) & (intervals + shift <= 2 * median_interval)
        if not is_clock_error[backward_mask].all():
            return None
        is_too_late = has_gap & np.append(backward_mask, False)
        valid_times = pl.Series(np.where(is_too_late, -np.inf, times))
        return replace(self.clock, values=_accumulate("cum_max", valid_times, sequence_indices))


def _accumulate(method: str, values: pl.Series, sequence_indices: np.ndarray) -> np.ndarray:
    """Return (rows,): the cumulative polars `method` of `values` within each sequence."""
    frame = pl.DataFrame({"value": values, "sequence": sequence_indices})
    return frame.select(getattr(pl.col("value"), method)().over("sequence")).to_series().to_numpy()


def _arg_sort(keys: list[pl.Series]) -> np.ndarray:
    frame = pl.DataFrame({str(index): key for index, key in enumerate(keys)})
    return frame.select(pl.arg_sort_by(frame.columns, maintain_order=True)).to_series().to_numpy()
