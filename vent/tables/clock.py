"""Represents a task's `order` column as numbers that are comparable between tables."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from vent.tables.timestamps import parse_times


@dataclass(frozen=True)
class Clock:
    values: np.ndarray  # (rows,) float64; microseconds if `is_time`
    is_time: bool

    @classmethod
    def from_series(cls, series: pl.Series) -> "Clock":
        if series.dtype.is_numeric():
            return cls(series.to_numpy().astype(np.float64, copy=False), is_time=False)
        series = series.alias("")
        if series.dtype == pl.String:
            series = parse_times(series)
        if series.dtype == pl.Date:
            series = series.cast(pl.Datetime("us"))
        elif series.dtype in (pl.Datetime, pl.Duration):
            series = series.dt.cast_time_unit("us")
        values = series.to_physical().to_numpy().astype(np.float64)
        if series.dtype == pl.Time:  # polars stores times of day in nanoseconds.
            values /= 1000
        return cls(values, is_time=True)

    def compute_intervals(self, starts: np.ndarray) -> np.ndarray:
        """Return (rows,): the difference from the previous step; NaN at each sequence's start."""
        intervals = np.empty_like(self.values)
        np.subtract(self.values[1:], self.values[:-1], out=intervals[1:])
        intervals[starts[:-1]] = np.nan
        return intervals


def format_interval(interval: float, is_time: bool) -> str:
    """Return a difference of `Clock.values` as text, such as "1.5 hours"."""
    if not is_time:
        return f"{interval:.4g}"
    duration = timedelta(microseconds=interval)
    for unit in ("day", "hour", "minute", "second"):
        count = duration / timedelta(**{f"{unit}s": 1})
        if count >= 1:
            break
    return f"1 {unit}" if count == 1 else f"{count:.4g} {unit}s"
