"""Compares a table with the profile of the training data. docs/validation.md gives the rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from vent.features.profile import (
    PEAK_QUANTILES,
    RANGE_MARGIN,
    SEGMENT_LENGTH,
    ClockProfile,
    ColumnProfile,
    Profile,
    compute_peaks,
)
from vent.pipeline.datasets.dataset import require_scored_steps
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DistributionShiftError, format_option
from vent.runtime.progress import log_info
from vent.tables.clock import format_interval
from vent.tables.sequences import Sequences

# A condition is a shift if its odds in a table exceed this multiple of those in training, plus
# this minimum.
MAX_ODDS_RATIO = 2
MIN_ODDS = 0.01
MAX_REPORTED_GAP_COUNT = 3
# Peaks above the training maximum, or below the training median, by this factor are a shift.
SCALE_FACTOR = 3
# A weak signal also has small peaks, so other units must make them smaller by this factor.
UNIT_FACTOR = 20
OUTLIER_QUANTILE = 0.9  # Training peaks above it may be spikes, which would mask other units.
MAX_FALSE_POSITIVE_RATE = 1e-6  # of reporting other units for a sample of the training data
SAMPLING_SIGMAS = 3  # A fraction within this many standard errors may be due to sampling.
MAX_DETAILED_COLUMN_COUNT = 5  # columns whose training range a message gives


@dataclass(frozen=True)
class Shift:
    """A difference from the training data that makes validation scores invalid for a table."""

    reason: str
    fraction: float  # of the table that it affects
    suggests_other_units: bool = False


def find_shift(
    task: Task, profile: Profile, clock: ClockProfile | None, table: Sequences
) -> Shift | None:
    """Return the largest shift of the columns in `profile`, or of the clock."""
    reason = task.describe_unit_mismatch(table, profile)
    if reason:
        return Shift(reason, 1.0, suggests_other_units=True)
    shifts: list[Shift] = []
    if clock:
        shifts += _compare_clock(clock, table, is_input=task.order in profile)
    for name, column_profile in profile.items():
        if name in table.columns and name != task.order:
            shifts += _compare_column(name, column_profile, table)
    return max(shifts, key=lambda shift: (shift.suggests_other_units, shift.fraction), default=None)


def require_same_units(shift: Shift | None, table: Sequences, trust_units: bool) -> None:
    """Raise DistributionShiftError if `shift` suggests other units, unless `trust_units`."""
    require_scored_steps(table)
    if shift and shift.suggests_other_units and not trust_units:
        raise DistributionShiftError(
            f"Cannot use {table.source}: {shift.reason}. Convert it to the training data's units, "
            f"or pass {format_option('--trust-units')} if they are the same.",
            source=table.source,
        )


def find_out_of_range(profile: Profile, table: Sequences) -> dict[str, np.ndarray]:
    """Return, for each column that has any, the (rows,) scored steps with an unseen value.

    That is a number outside the column's training range, or a category that training lacked.
    """
    available_names = set(table.columns)
    masks = {
        name: _find_unseen_values(column_profile, table.get_column(name)) & table.scored
        for name, column_profile in profile.items()
        if name in available_names
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def report_unseen_values(profile: Profile, table: Sequences) -> None:
    """Log the rows with an input outside its training range, and newly empty inputs."""
    masks = find_out_of_range(profile, table)
    if masks:
        counts = {name: np.count_nonzero(mask) for name, mask in masks.items()}
        names = sorted(counts, key=lambda name: -counts[name])
        details = [
            f"{name} on {counts[name]:,} ({_describe_range(profile[name], table, name, masks)})"
            for name in names[:MAX_DETAILED_COLUMN_COUNT]
        ]
        row_count = np.count_nonzero(np.any(list(masks.values()), axis=0))
        log_info(
            f"An input is outside its training range on {row_count:,} of "
            f"{table.scored_starts[-1]:,} predicted rows of {table.source}: "
            f"{', '.join(details + names[MAX_DETAILED_COLUMN_COUNT:])}. Those predictions are less "
            "reliable."
        )
    for name, column_profile in profile.items():
        if name in table.columns and not column_profile.has_empty:
            empty_count = np.count_nonzero(_find_null_values(table.get_column(name)))
            if empty_count:
                log_info(
                    f"{name} is empty on {empty_count:,} rows of {table.source}, and never was in "
                    "training."
                )


def report_largest_gaps(table: Sequences, clock: ClockProfile | None) -> None:
    """Log the largest gaps in a table's clock, of those far longer than the usual step."""
    order = table.table_schema.order
    if clock is None or table.clock is None or not order:
        return
    intervals = table.clock.compute_intervals(table.starts)
    rows = np.flatnonzero(intervals > SCALE_FACTOR * clock.median_step)
    if len(rows) == 0:
        return
    largest_rows = rows[np.argsort(-intervals[rows], kind="stable")[:MAX_REPORTED_GAP_COUNT]]
    descriptions = [
        f"{format_interval(intervals[row], clock.is_time)}, before {table.get_column(order)[row]} "
        f"({table.describe_row(row)})"
        for row in largest_rows.tolist()
    ]
    remainder = f" There are {len(rows):,} such gaps." if len(rows) > len(largest_rows) else ""
    log_info(
        f"The largest gap in {order} of {table.source} is {'; then '.join(descriptions)}. The "
        f"usual step is {format_interval(clock.median_step, clock.is_time)}.{remainder}"
    )


def _describe_range(
    column_profile: ColumnProfile, table: Sequences, name: str, masks: dict[str, np.ndarray]
) -> str:
    if column_profile.is_text:
        example = table.get_column(name).cast(pl.String)[int(masks[name].argmax())]
        return f"training never saw {example!r}"
    return f"training had {column_profile.minimum:.6g} to {column_profile.maximum:.6g}"


def _is_excessive(fraction: float, training_fraction: float) -> bool:
    """Return whether the odds of `fraction` exceed the limit for `training_fraction`."""
    if training_fraction >= 1:
        return False
    max_odds = MAX_ODDS_RATIO * training_fraction / (1 - training_fraction) + MIN_ODDS
    return fraction > max_odds / (1 + max_odds)


def _find_null_values(series: pl.Series) -> np.ndarray:
    if series.dtype.is_float():
        return np.isnan(series.to_numpy())
    return series.alias("").is_null().to_numpy()


def _find_unseen_values(
    column_profile: ColumnProfile, series: pl.Series, bounds: tuple[float, float] | None = None
) -> np.ndarray:
    """Return a (rows,) mask of new categories, or of numbers outside `bounds` or the range."""
    if column_profile.has_all_categories:
        is_in_training = series.alias("").cast(pl.String).is_in(column_profile.categories or [])
        return ~is_in_training.fill_null(True).to_numpy()
    if (
        column_profile.minimum is None
        or column_profile.maximum is None
        or not series.dtype.is_numeric()
    ):
        return np.zeros(len(series), bool)
    lower, upper = bounds or (column_profile.minimum, column_profile.maximum)
    values = series.to_numpy()
    return (values < lower) | (values > upper)


def _add_margin(lower: float, upper: float) -> tuple[float, float]:
    margin = RANGE_MARGIN * (upper - lower)
    return lower - margin, upper + margin


def _get_max_outlier_fraction(column_profile: ColumnProfile, table: Sequences) -> float:
    """Return the training fraction of outliers plus its sampling error, with segments as units."""
    fraction = column_profile.outlier_fraction
    segment_count = len(table.compute_segment_starts(SEGMENT_LENGTH)) - 1
    variance = fraction * (1 - fraction) * (1 / max(column_profile.pieces, 1) + 1 / segment_count)
    return fraction + SAMPLING_SIGMAS * math.sqrt(variance)


def _compare_column(name: str, column_profile: ColumnProfile, table: Sequences) -> Iterator[Shift]:
    """Yield the shifts of one column's null fraction, range and peaks."""
    series = table.select_scored_columns([name]).to_series()
    if not len(series):
        return
    if column_profile.empty_fraction is not None:
        fraction = float(_find_null_values(series).mean())
        if _is_excessive(fraction, column_profile.empty_fraction):
            reason = (
                f"{name} is empty on {fraction:.0%} of the scored rows of {table.source}, and on "
                f"{column_profile.empty_fraction:.0%} in training"
            )
            yield Shift(reason, fraction)

    # Of n + 1 exchangeable samples, the last is the smallest or the largest 2 times in n + 1.
    chance_fraction = 2 / (max(column_profile.pieces, 9) + 1)
    ranges: list[tuple[tuple[float, float] | None, float]] = [(None, chance_fraction)]
    if (
        column_profile.minimum is not None
        and column_profile.maximum is not None
        and column_profile.inlier_range
    ):
        ranges = [
            (_add_margin(column_profile.minimum, column_profile.maximum), chance_fraction),
            (
                _add_margin(*column_profile.inlier_range),
                chance_fraction + _get_max_outlier_fraction(column_profile, table),
            ),
        ]
    for bounds, training_fraction in ranges:
        fraction = float(_find_unseen_values(column_profile, series, bounds).mean())
        if _is_excessive(fraction, training_fraction):
            reason = f"{name} is outside its usual range on {fraction:.1%} of {table.source}"
            yield Shift(reason, fraction)
    if column_profile.peaks and series.dtype.is_numeric():
        yield from _compare_peaks(name, column_profile, table)


def _compare_peaks(name: str, column_profile: ColumnProfile, table: Sequences) -> Iterator[Shift]:
    """Yield the shifts of the segments' peaks, which reveal a smaller scale within the range."""
    median_peak = float(np.interp(0.5, PEAK_QUANTILES, column_profile.peaks))

    def get_training_fraction(peak: float) -> float:
        """Return an upper bound on the fraction of the training peaks under this one."""
        return max(
            PEAK_QUANTILES[np.searchsorted(column_profile.peaks, peak)],
            1 / (column_profile.pieces + 1),
        )

    peaks = compute_peaks(table, name)
    # The column is empty, or has only the discrete values of the training data.
    if np.isin(peaks, np.abs(column_profile.levels)).all():
        return
    reason = (
        f"{name} reaches {np.median(peaks):.3g} in a typical {table.table_schema.noun}, against "
        f"{median_peak:.3g} in training"
    )
    # A counter or a running sum grows with the length of its sequence.
    length_ratio = max(1.0, table.median_scored_length / column_profile.steps)
    for quantile in (OUTLIER_QUANTILE, 1):
        threshold = (
            SCALE_FACTOR
            * length_ratio
            * float(np.interp(quantile, PEAK_QUANTILES, column_profile.peaks))
        )
        excess_count = np.count_nonzero(peaks > threshold)
        is_significant = (1 - quantile) ** excess_count < MAX_FALSE_POSITIVE_RATE
        if threshold and excess_count > len(peaks) / 2 and is_significant:
            yield Shift(reason, excess_count / len(peaks), suggests_other_units=True)
    # Shorter sequences have lower peaks.
    if table.median_scored_length < min(column_profile.steps, SEGMENT_LENGTH) / 2:
        return

    weak_threshold = median_peak / UNIT_FACTOR
    nonzero_weak_count = np.count_nonzero((peaks > 0) & (peaks < weak_threshold))
    training_weak_fraction = get_training_fraction(weak_threshold)
    is_improbable = (
        training_weak_fraction < 0.5
        and training_weak_fraction**nonzero_weak_count < MAX_FALSE_POSITIVE_RATE
    )
    if nonzero_weak_count > len(peaks) / 2 and is_improbable:
        yield Shift(reason, nonzero_weak_count / len(peaks), suggests_other_units=True)

    # One weak segment is tolerated, as it may occur by chance.
    weak_count = int(np.sum(peaks < weak_threshold))
    fraction = max(weak_count - 1, 0) / len(peaks)
    if _is_excessive(fraction, training_weak_fraction):
        weak_reason = (
            f"{name} stays under {weak_threshold:.3g} in {weak_count / len(peaks):.1%} "
            f"of {table.source}, and typically reaches {median_peak:.3g} in training"
        )
        yield Shift(weak_reason, weak_count / len(peaks))
    table_median_peak = float(np.median(peaks))
    if (
        table_median_peak < median_peak / SCALE_FACTOR
        and get_training_fraction(table_median_peak) < 0.5
    ):
        yield Shift(reason, float(np.mean(peaks < median_peak / SCALE_FACTOR)))


def _compare_clock(clock: ClockProfile, table: Sequences, *, is_input: bool) -> Iterator[Shift]:
    """Yield a shift if the median interval or the fraction of irregular ones has changed."""
    table_clock = ClockProfile.from_sequences(table)
    if table_clock is None:
        return
    order = table.table_schema.order
    fraction = clock.measure_irregular_fraction(table)
    if not clock.min_step <= table_clock.median_step <= clock.max_step:
        table_step = format_interval(table_clock.median_step, table_clock.is_time)
        training_step = format_interval(clock.median_step, clock.is_time)
        reason = (
            f"the step of {order} is {table_step} in {table.source}, and {training_step} in "
            "training"
        )
        is_unit_change = (
            not 1 / UNIT_FACTOR < table_clock.median_step / clock.median_step < UNIT_FACTOR
        )
        yield Shift(reason, fraction, suggests_other_units=is_input and is_unit_change)
    elif _is_excessive(fraction, clock.irregular_fraction):
        reason = (
            f"{fraction:.0%} of the rows of {table.source} follow a gap or an unusual step in "
            f"{order}, and {clock.irregular_fraction:.0%} in training"
        )
        yield Shift(reason, fraction)
