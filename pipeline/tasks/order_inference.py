"""Proposes the task's `order`: the columns that hold the time of each step."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from vent.runtime.progress import log_info
from vent.tables import normalize_column_name
from vent.tables.errors import AmbiguousDateError, InvalidValueError
from vent.tables.locations import RowLocator
from vent.tables.ordering import DATE_SAMPLE_SIZE, parse_order
from vent.tables.sorting import RowOrder, sort_rows
from vent.tables.timestamps import DATE_ORDERS, parse_times

# The normalized names of the columns of a calendar, the most significant first.
CALENDAR_NAMES = (
    ("year", "yr", "yy", "yyyy"),
    ("month", "mo", "mon", "mnth", "mm"),
    ("day", "dy", "dd"),
    ("hour", "hr", "hh"),
    ("minute", "min", "mn", "mi"),
    ("second", "sec", "ss"),
)
HOUR_NAMES = CALENDAR_NAMES[3]
# The name of a column of numbers that is a clock, with any unit after it.
_CLOCK_NAME_PATTERN = re.compile(
    r"(?:t|(?i:(?:unix|elapsed)?[ _]?time(?:[ _]?st(?:amp|ep))?|date(?:[ _]?time)?|epoch|step|tick"
    r"|frame|seconds?|day|week|year))(?:[ _]?[(\[].*|[ _](?:[mun]?s|sec|min|h|utc))?"
)
_TIME_OF_DAY_PATTERN = r"^\d\d?(?::\d\d|\.[0-5]\d\.[0-5]\d$)"
MIN_REGULAR_FRACTION = 0.9  # of a counter's intervals are equal; the others skip missing steps


@dataclass(frozen=True)
class _Candidate:
    names: tuple[str, ...]
    row_order: RowOrder
    tie_fraction: float  # of the steps within sequences

    @property
    def is_mostly_tied(self) -> bool:
        return self.tie_fraction >= 0.5


class OrderInference:
    """Compares the columns that could order the rows of a table."""

    def __init__(
        self,
        columns: list[pl.Series],
        sequence: pl.Series | None,
        time_format: str | None,
        locator: RowLocator,
    ) -> None:
        self._sequence = sequence
        self._time_format = time_format
        self._locator = locator
        self._sequence_count = 1 if sequence is None else sequence.n_unique()
        self._numbers = [series for series in columns if series.dtype.is_numeric()]
        other_columns = [series for series in columns if not series.dtype.is_numeric()]
        self._dates = [series for series in other_columns if self._has_dates(series)]
        date_names = {series.name for series in self._dates}
        self._times_of_day = [
            series
            for series in other_columns
            if series.name not in date_names and _has_times_of_day(series)
        ]
        # The columns that are clocks or row numbers, and so are not inputs.
        self.clock_names = date_names | {series.name for series in self._times_of_day}
        self.clock_names |= {series.name for series in self._numbers if _is_increasing(series)}

    def select_order(self) -> tuple[str, ...]:
        """Return the columns of the best clock, or none. Raise if its dates read two ways."""
        times = sorted(
            self._list_time_candidates(),
            key=lambda candidate: (candidate.is_mostly_tied, not candidate.row_order.is_file_order),
        )
        candidates = [candidate for candidate in times if not candidate.is_mostly_tied]
        candidates = candidates or self._list_counters() or times or self._list_row_numbers()
        if not candidates:
            log_info("order: none, so the steps are in the file's order.")
            return ()
        names, row_order = candidates[0].names, candidates[0].row_order
        if len(names) == 1 and not any(
            self._has_repeats(s) for s in self._numbers if s.name in names
        ):
            self.clock_names.update(names)
        note = ""
        if not row_order.is_file_order:
            note = " The file has another order, so its rows are sorted."
        elif row_order.is_reversed:
            note = " The file is newest first, so its rows are reversed."
        log_info(f"order: {', '.join(names)}.{note}")
        return names

    def _has_dates(self, series: pl.Series) -> bool:
        if series.dtype != pl.String:
            return series.dtype in (pl.Date, pl.Datetime, pl.Duration)
        sample = _sample_cells(series)
        readings = [parse_times(sample, order, self._time_format) for order in DATE_ORDERS]
        return any(
            times.dtype != pl.Time and _is_majority(times.is_not_null()) for times in readings
        )

    def _iter_time_columns(self) -> Iterator[list[list[pl.Series]]]:
        """Yield the alternatives for each clock, such as a date alone and with a time of day."""
        numbers_by_name = {normalize_column_name(s.name): s for s in self._numbers}
        hours = [numbers_by_name[name] for name in HOUR_NAMES if name in numbers_by_name]
        for date in self._dates:
            alternatives = [[date, time] for time in (*self._times_of_day, *hours)]
            yield [[date], *alternatives] if date.n_unique() > 1 else alternatives
        calendar = []
        for names in CALENDAR_NAMES:
            matches = [numbers_by_name[name] for name in names if name in numbers_by_name]
            if not matches:
                break
            calendar.append(matches[0])
        if len(calendar) > 1:
            yield [calendar]
        elif not self._dates:
            yield from ([[time]] for time in self._times_of_day)

    def _list_time_candidates(self) -> list[_Candidate]:
        candidates = []
        errors = []
        for alternatives in self._iter_time_columns():
            valid_alternatives = []
            for parts in alternatives:
                try:
                    valid_alternatives.append(self._build_candidate(parts, self._time_format))
                except InvalidValueError as error:
                    errors.append(error)
            if valid_alternatives:
                candidates.append(min(valid_alternatives, key=lambda item: item.tie_fraction))
        candidates = [candidate for candidate in candidates if candidate.tie_fraction < 1]
        if all(candidate.is_mostly_tied for candidate in candidates):
            for failure in errors:
                # Only a column with empty cells is evidently not the clock.
                if isinstance(failure, AmbiguousDateError) or (failure.value and not candidates):
                    raise failure
                log_info(f"{failure.column} cannot be the `order`. {failure}")
        return candidates

    def _list_counters(self) -> list[_Candidate]:
        """Return the numbers that are named as a clock, or count the steps of each sequence."""
        candidates = []
        for series in self._numbers:
            values = series.to_numpy()
            is_named = _CLOCK_NAME_PATTERN.fullmatch(series.name) is not None
            is_counter = (values == np.floor(values)).all() and self._has_repeats(series)
            if not np.isfinite(values).all() or not (is_named or is_counter):
                continue
            candidate = self._build_candidate([series], None)
            row_order = candidate.row_order
            if not candidate.is_mostly_tied and (
                (is_named and row_order.is_file_order)
                or (candidate.tie_fraction == 0 and self._is_regular(row_order))
            ):
                candidates.append(candidate)
        # A countdown to a failure counts steps too, so one that rises in the file is preferred.
        return sorted(
            candidates,
            key=lambda item: item.row_order.is_reversed or not item.row_order.is_file_order,
        )

    def _list_row_numbers(self) -> list[_Candidate]:
        columns = [series for series in self._numbers if series.name in self.clock_names]
        return [self._build_candidate([series], None) for series in columns[:1]]

    def _build_candidate(self, parts: list[pl.Series], time_format: str | None) -> _Candidate:
        names = tuple(part.name for part in parts)
        parts = [_restore_integers(part) for part in parts]
        order, _ = parse_order(" and ".join(names), parts, None, time_format, self._locator)
        row_order = sort_rows(self._sequence, order, None)
        step_count = max(len(order) - self._sequence_count, 1)
        return _Candidate(names, row_order, len(row_order.tied_indices) / step_count)

    def _has_repeats(self, series: pl.Series) -> bool:
        return self._sequence_count > 1 and series.n_unique() < len(series)

    def _is_regular(self, row_order: RowOrder) -> bool:
        assert row_order.clock is not None
        intervals = np.diff(row_order.clock.values)
        step_count = len(intervals) + 1 - self._sequence_count
        if step_count <= self._sequence_count:  # Any two values are evenly spaced.
            return False
        regular_count = np.count_nonzero(np.isclose(intervals, np.median(intervals), 1e-3, 0))
        return bool(regular_count >= MIN_REGULAR_FRACTION * step_count)


def _sample_cells(series: pl.Series) -> pl.Series:
    cells = series.alias("").drop_nulls()
    return cells.gather_every(max(len(cells) // DATE_SAMPLE_SIZE, 1))


def _is_majority(mask: pl.Series) -> bool:
    return 2 * mask.sum() > len(mask)


def _has_times_of_day(series: pl.Series) -> bool:
    if series.dtype != pl.String:
        return series.dtype == pl.Time
    return _is_majority(_sample_cells(series).str.contains(_TIME_OF_DAY_PATTERN))


def _is_increasing(series: pl.Series) -> bool:
    """Return whether the numbers of `series` never decrease, and mostly increase."""
    differences = np.diff(series.to_numpy())
    return bool((differences >= 0).all() and 2 * np.count_nonzero(differences) > len(differences))


def _restore_integers(series: pl.Series) -> pl.Series:
    """Return whole numbers as the reader returns those of an `order` column."""
    if not series.dtype.is_float():
        return series
    values = series.alias("").fill_nan(None)
    integers = values.cast(pl.Int64, strict=False)
    return (integers if integers.eq_missing(values).all() else values).alias(series.name)
