"""Cooperative time limits. A long computation checks its deadline wherever it can checkpoint."""

import math
import re
import time
from datetime import timedelta
from numbers import Real

from vent.runtime.errors import ArgumentError

SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# One term of a duration, such as the "8h" of "8h30m".
DURATION_TERM_PATTERN = r"(\d+(?:\.\d+)?) ?([dhms]) ?"
# The time reserved for saving and exiting: 2 seconds plus 1/20 of the limit, up to a minute.
MIN_SHUTDOWN_SECONDS = 2
SHUTDOWN_FRACTION = 1 / 20
MAX_SHUTDOWN_SECONDS = 60

TimeLimit = float | str | timedelta | None


class DeadlineExceededError(Exception):
    """A computation stopped at its deadline, in a resumable state."""


class Deadline:
    """A point on the monotonic clock, `seconds` from now."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end_time = time.monotonic() + seconds

    @classmethod
    def from_time_limit(cls, time_limit: TimeLimit) -> "Deadline":
        """Return a deadline that leaves time to save and exit within `time_limit`."""
        seconds = parse_time_limit(time_limit)
        if seconds is None:
            return cls()
        shutdown_seconds = MIN_SHUTDOWN_SECONDS + SHUTDOWN_FRACTION * seconds
        return cls(seconds - min(shutdown_seconds, MAX_SHUTDOWN_SECONDS))

    @property
    def remaining_seconds(self) -> float:
        return self._end_time - time.monotonic()

    def expire(self) -> None:
        """Make every later `check` raise, in all threads."""
        self._end_time = -math.inf

    def check(self, required_seconds: float = 0.0) -> None:
        """Raise `DeadlineExceededError` unless more than `required_seconds` remain."""
        if self.remaining_seconds <= required_seconds:
            raise DeadlineExceededError


def parse_time_limit(time_limit: TimeLimit) -> float | None:
    """Convert a number of seconds, a timedelta or a string such as "8h30m" to seconds."""
    if time_limit is None:
        return None
    if isinstance(time_limit, timedelta):
        seconds = time_limit.total_seconds()
    elif isinstance(time_limit, Real):
        seconds = float(time_limit)
    else:
        seconds = _parse_duration(str(time_limit).lower())
    if not seconds > 0:  # NaN fails this comparison too.
        raise ArgumentError(
            "The time limit must be a positive duration with a unit, such as 90s, 30m or 8h30m; "
            f"got {time_limit!r}.",
            argument="time_limit",
        )
    return seconds


def format_time_limit(seconds: float) -> str:
    """Format `seconds` in the largest unit that divides it, as in "90m"."""
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        if seconds % unit_seconds == 0:
            return f"{seconds / unit_seconds:g}{unit}"
    return f"{seconds:g}s"


def _parse_duration(text: str) -> float:
    """Return the seconds in a string such as "8h30m", or NaN if it is malformed."""
    if not re.fullmatch(f"({DURATION_TERM_PATTERN})+", text):
        return math.nan
    terms = re.findall(DURATION_TERM_PATTERN, text)
    return sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in terms)
