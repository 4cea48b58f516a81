"""Column statistics of the training data, which encode the inputs and detect distribution shift.

The fields of ColumnProfile and ClockProfile are stored in run.json under these names.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from vent.features.scaling import clip_outliers, compute_median
from vent.tables.sequences import Sequences, compute_row_indexer, select_evenly_spaced
from vent.tables.series import replace_nan_with_null

MAX_CATEGORY_COUNT = 256  # of a text input; each category becomes a one-hot feature
MAX_LEVEL_COUNT = 12  # A numeric column with no more distinct values than this is discrete.
SAMPLE_SIZE = 4000  # sequences or segments; 40 of them lie beyond the 1% and 99% quantiles
SEGMENT_LENGTH = 128  # the number of steps of a long sequence that contribute one peak
VALUE_SAMPLE_SIZE = 64_000  # values from which a column's median and scale are estimated
PEAK_QUANTILES = (0, 0.01, 0.02, 0.05, 0.1, 0.5, 0.9, 0.95, 0.98, 0.99, 1)
RANGE_MARGIN = 0.1  # the tolerance of a range check, as a fraction of the range or clock interval
RECOVERY_STEP_COUNT = 16  # steps whose predictions an irregular clock interval affects


@dataclass(frozen=True)
class ColumnProfile:
    """One column's statistics. A text column has no numeric ones. None means unknown."""

    categories: list[str] | None = None
    has_empty: bool = False
    levels: list[float] = field(default_factory=list)  # the distinct values of a discrete column
    median: float = 0.0
    spread: float = 1.0  # the standard deviation with outliers clipped
    peaks: list[float] = field(default_factory=list)  # the PEAK_QUANTILES of `compute_peaks`
    pieces: int = 0  # the sample size of `peaks`, in segments
    steps: float = 1.0  # the median number of scored steps in a sequence
    minimum: float | None = None
    maximum: float | None = None
    inlier_range: tuple[float, float] | None = None  # without outliers, which would mask a shift
    outlier_fraction: float = 0.0  # of the scored steps
    empty_fraction: float | None = None  # of the scored steps

    def __post_init__(self) -> None:
        if len(self.peaks) not in (0, len(PEAK_QUANTILES)):
            raise ValueError(
                f"`peaks` has {len(self.peaks)} values; expected 0 or {len(PEAK_QUANTILES)}"
            )
        if self.pieces < 0:
            raise ValueError(f"`pieces` must not be negative; got {self.pieces}")
        if self.steps <= 0:
            raise ValueError(f"`steps` must be positive; got {self.steps}")

    @property
    def is_text(self) -> bool:
        return self.categories is not None

    @property
    def has_all_categories(self) -> bool:
        return self.categories is not None and len(self.categories) <= MAX_CATEGORY_COUNT


@dataclass(frozen=True)
class ClockProfile:
    """Statistics of the intervals between consecutive steps in the task's `order`."""

    is_time: bool  # If so, the intervals are in microseconds.
    median_step: float
    min_step: float  # An interval from `min_step` to `max_step` is regular.
    max_step: float
    irregular_fraction: float = 0.0  # the result of `measure_irregular_fraction`

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> "ClockProfile | None":
        """Return None without an `order`, or if it never advances within a sequence."""
        sample = sequences.select_clock().sample(SAMPLE_SIZE)
        if sample.clock is None:
            return None
        intervals = sample.clock.compute_intervals(sample.starts)
        intervals = intervals[intervals > 0]
        if not len(intervals):
            return None
        quantiles = np.quantile(
            intervals, [0.01, 0.5, 0.99], method="nearest", overwrite_input=True
        )
        lower, median, upper = quantiles.tolist()
        del intervals  # It is as large as a column.
        profile = cls(
            sample.clock.is_time,
            median_step=median,
            min_step=lower * (1 - RANGE_MARGIN),
            max_step=upper * (1 + RANGE_MARGIN),
        )
        return replace(profile, irregular_fraction=profile.measure_irregular_fraction(sample))

    def measure_irregular_fraction(self, sequences: Sequences) -> float:
        """Return the fraction of scored steps within RECOVERY_STEP_COUNT after an irregular one."""
        sample = sequences.select_clock().sample(SAMPLE_SIZE)
        assert sample.clock is not None
        intervals = sample.clock.compute_intervals(sample.starts)
        is_irregular = (intervals > self.max_step) | ((intervals > 0) & (intervals < self.min_step))
        del intervals
        rows = np.arange(len(is_irregular), dtype=np.int32)
        irregular_rows = np.where(is_irregular, rows, -RECOVERY_STEP_COUNT)
        distances = rows - np.maximum.accumulate(irregular_rows)
        is_affected = (distances < RECOVERY_STEP_COUNT) & (distances < sample.positions)
        return np.count_nonzero(is_affected & sample.scored) / max(int(sample.scored_starts[-1]), 1)


Profile = dict[str, ColumnProfile]


def build_profile(train: Sequences, names: Iterable[str]) -> Profile:
    """Return the profile of each named column."""
    return {name: _build_column_profile(train, name) for name in names}


def compute_peaks(sequences: Sequences, name: str) -> np.ndarray:
    """Return (segments,): the maximum magnitude on the scored steps of sampled segments.

    A segment is a sequence, or a part of a long one. Segments without a value are omitted.
    """
    segment_starts = sequences.compute_segment_starts(SEGMENT_LENGTH)
    sequence_indices = np.searchsorted(sequences.scored_starts, segment_starts[:-1], "right") - 1
    is_sampled = np.isin(sequence_indices, sequences.select_sample_indices(SAMPLE_SIZE))
    segment_indices = np.flatnonzero(is_sampled)
    segment_indices = segment_indices[select_evenly_spaced(len(segment_indices), SAMPLE_SIZE)]
    starts, step_indices = compute_row_indexer(segment_starts, segment_indices)
    values = sequences[name] if sequences.scored.all() else sequences[name][sequences.scored]
    magnitudes = np.abs(values[step_indices], dtype=float)
    peaks = np.fmax.reduceat(magnitudes, starts[:-1])
    return peaks[np.isfinite(peaks)]


def build_encoding_profile(train: Sequences, name: str) -> ColumnProfile:
    """Return only `categories` and `has_empty`, which determine the names of the features."""
    series = _get_unrepeated_column(train, name)
    if series.dtype.is_numeric():
        has_nan = series.dtype.is_float() and np.isnan(series.to_numpy()).any()
        return ColumnProfile(has_empty=bool(series.has_nulls() or has_nan))
    categories = series.cast(pl.String).drop_nulls().unique().sort()
    return ColumnProfile(categories.head(MAX_CATEGORY_COUNT + 1).to_list(), series.has_nulls())


def _get_unrepeated_column(train: Sequences, name: str) -> pl.Series:
    series = train.constants[name] if name in train.constants else train.get_column(name)
    return series.alias("")  # polars would treat a name such as ^a$ as a pattern.


@functools.lru_cache(1)  # Consecutive columns mostly have equally many values.
def _draw_sample_indices(value_count: int) -> np.ndarray:
    """Return a random sample, as evenly spaced rows could all have the same step index."""
    sample_size = min(value_count, VALUE_SAMPLE_SIZE)
    return np.random.default_rng(0).choice(value_count, sample_size, replace=False)


def _build_column_profile(train: Sequences, name: str) -> ColumnProfile:
    encoding = build_encoding_profile(train, name)
    has_empty = encoding.has_empty
    empty_fraction = 0.0
    if has_empty and train.scored.any():
        scored_series = replace_nan_with_null(train.select_scored_columns([name])).to_series()
        empty_fraction = scored_series.null_count() / len(scored_series)
    if encoding.is_text:
        return replace(
            encoding,
            pieces=min(len(train.compute_segment_starts(SEGMENT_LENGTH)) - 1, SAMPLE_SIZE),
            empty_fraction=empty_fraction,
        )
    values = _get_unrepeated_column(train, name).to_numpy()
    if not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    if not len(values):
        return ColumnProfile(has_empty=True, empty_fraction=empty_fraction)
    sample = values[_draw_sample_indices(len(values))]
    levels = np.unique(sample)
    if len(levels) <= MAX_LEVEL_COUNT:
        levels = np.unique(values)
    peaks = compute_peaks(train, name) if train.scored.any() else np.zeros(0)
    clipped_sample = clip_outliers(sample)
    inliers = sample[clipped_sample == sample]
    inlier_range = float(inliers.min()), float(inliers.max())
    all_values = train[name]
    is_outlier = ((all_values < inlier_range[0]) | (all_values > inlier_range[1])) & train.scored
    scale = clipped_sample.std(dtype=np.float64) or np.ptp(levels) or abs(levels[0]) or 1
    return ColumnProfile(
        has_empty=has_empty,
        levels=levels.astype(float).tolist() if len(levels) <= MAX_LEVEL_COUNT else [],
        median=float(compute_median(sample)),
        spread=float(scale),
        peaks=np.quantile(peaks, PEAK_QUANTILES).tolist() if len(peaks) else [],
        pieces=len(peaks),
        steps=train.median_scored_length,
        minimum=float(values.min()),
        maximum=float(values.max()),
        inlier_range=inlier_range,
        outlier_fraction=np.count_nonzero(is_outlier) / max(int(train.scored_starts[-1]), 1),
        empty_fraction=empty_fraction,
    )
