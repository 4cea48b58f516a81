"""Log messages and progress on standard error: a tqdm bar if it is interactive, otherwise lines.

tqdm only draws the bar. Its estimate of the remaining time would include compilation and restored
checkpoints, and its refresh interval is constant, which floods the saved output of a long run.
"""

import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

# A shorter measurement of the rate is dominated by jobs that report at the same moment.
MIN_RATE_MEASUREMENT_SECONDS = 2.0
# Raised by a standard error that is None, broken or closed. Logging must not fail a computation.
STDERR_ERRORS = (AttributeError, OSError, ValueError)


@dataclass(frozen=True)
class Backoff:
    """An update interval that grows linearly with the elapsed time, up to a maximum."""

    min_seconds: float
    growth_rate: float
    max_seconds: float

    def compute_interval(self, elapsed_seconds: float) -> float:
        return min(self.min_seconds + self.growth_rate * elapsed_seconds, self.max_seconds)


# A notebook stores every redraw of a bar, so bars are rate-limited as well as logs.
BAR_BACKOFF = Backoff(min_seconds=0.5, growth_rate=0.1, max_seconds=30.0)
LOG_BACKOFF = Backoff(min_seconds=3.0, growth_rate=1.0, max_seconds=60.0)
_logged_messages: ContextVar[set[str] | None] = ContextVar("logged_messages", default=None)


class ProgressCallback(Protocol):
    def __call__(self, fraction: float, detail: str = "", *, is_restored: bool = False) -> None:
        """Report the completed `fraction`, from 0 to 1.

        Progress that `is_restored` from a checkpoint is excluded from the measured rate.
        """


@contextmanager
def suppress_repeated_logs() -> Iterator[None]:
    """Make `log_info` write each message once, for code that reads a table several times."""
    token = _logged_messages.set(set())
    try:
        yield
    finally:
        _logged_messages.reset(token)


def log_info(message: str) -> None:
    """Write a line to standard error, above any progress bar. Write errors are ignored."""
    logged_messages = _logged_messages.get()
    if logged_messages is not None:
        if message in logged_messages:
            return
        logged_messages.add(message)
    with suppress(*STDERR_ERRORS):
        try:
            with _suspend_bars():
                sys.stderr.write(f"{message}\n")
                sys.stderr.flush()
        except BrokenPipeError:
            # Python would flush the broken pipe again on exit, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def format_duration(seconds: float) -> str:
    """Format `seconds` as H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def show_status(message: str) -> AbstractContextManager:
    """Show `message` during a blocking operation. An interactive display erases it on exit."""
    if _is_interactive():
        return _create_bar(desc=message, bar_format="{desc}")
    log_info(message)
    return nullcontext()


@contextmanager
def show_progress(label: str, initial_status: str = "") -> Iterator[ProgressCallback]:
    """Yield a thread-safe callback, and show the progress that is reported to it.

    `initial_status` is shown until the fraction exceeds 0.

    Example:
        with show_progress("Training", initial_status="compiling") as update_progress:
            update_progress(0.5, "fold 2")
    """
    if _is_interactive():
        escaped_label = label.replace("{", "{{").replace("}", "}}")
        bar_format = escaped_label + " |{bar:10}| {desc}"
        with _create_bar(desc=initial_status, total=1, bar_format=bar_format) as bar:
            yield _ProgressReporter(label, initial_status, bar).update_progress
    else:
        if initial_status:
            log_info(f"{label}: {initial_status}")
        yield _ProgressReporter(label, initial_status, bar=None).update_progress


class _RateEstimator:
    """Measures the rate from the first nonzero progress on, which excludes compilation."""

    def __init__(self) -> None:
        self._start_time: float | None = None
        self._fraction = 0.0
        self._measured_progress = 0.0

    def add_sample(self, now: float, fraction: float, is_restored: bool) -> None:
        if fraction > self._fraction and not is_restored:
            if self._start_time is None:
                self._start_time = now
            else:
                self._measured_progress += fraction - self._fraction
        self._fraction = fraction

    def estimate_remaining_seconds(self, now: float) -> float | None:
        """Return None until a rate is measured, and after completion."""
        if self._start_time is None or self._measured_progress == 0 or self._fraction >= 1:
            return None
        measured_seconds = now - self._start_time
        if measured_seconds < MIN_RATE_MEASUREMENT_SECONDS:
            return None
        return measured_seconds * (1 - self._fraction) / self._measured_progress


class _ProgressReporter:
    """Writes rate-limited updates to a tqdm `bar`, or to the log if `bar` is None."""

    def __init__(self, label: str, initial_status: str, bar: Any) -> None:
        self._label = label
        self._initial_status = initial_status
        self._bar = bar
        self._backoff = LOG_BACKOFF if bar is None else BAR_BACKOFF
        self._estimator = _RateEstimator()
        self._lock = threading.Lock()
        self._start_time = time.monotonic()
        self._next_update_time = self._start_time + self._backoff.min_seconds
        self._previous_text = ""

    def update_progress(
        self, fraction: float, detail: str = "", *, is_restored: bool = False
    ) -> None:
        with self._lock:
            now = time.monotonic()
            self._estimator.add_sample(now, fraction, is_restored)
            if now < self._next_update_time:
                return
            if fraction == 0 and self._initial_status:
                return
            if fraction >= 1 and not self._previous_text:  # A lone "100%" is uninformative.
                return
            text = self._format_progress(now, fraction, detail)
            if text != self._previous_text:
                self._write_progress(fraction, text)
                self._previous_text = text
                interval = self._backoff.compute_interval(now - self._start_time)
                self._next_update_time = now + interval

    def _format_progress(self, now: float, fraction: float, detail: str) -> str:
        fields = [f"{fraction:.0%}"]
        remaining_seconds = self._estimator.estimate_remaining_seconds(now)
        if remaining_seconds is not None:
            fields.append(f"{format_duration(remaining_seconds)} left")
        if detail:
            fields.append(detail)
        return ", ".join(fields)

    def _write_progress(self, fraction: float, text: str) -> None:
        if self._bar is None:
            log_info(f"{self._label}: {text}")
        else:
            self._bar.n = fraction
            self._bar.set_description_str(text)


def _is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook cell."""
    ipython = sys.modules.get("IPython")  # A notebook kernel has already imported it.
    with suppress(*STDERR_ERRORS):
        if sys.stderr.isatty():
            return True
        return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return False


def _suspend_bars() -> AbstractContextManager:
    """Return a context that erases the progress bars on entry, and redraws them on exit."""
    if _is_interactive():
        return _load_bar_class().external_write_mode(sys.stderr)
    return nullcontext()


def _create_bar(**options: Any) -> Any:
    return _load_bar_class()(leave=False, file=sys.stderr, **options)


@functools.cache
def _load_bar_class() -> Any:
    """Return a subclass of tqdm. The import is lazy, to keep the CLI's startup fast."""
    with warnings.catch_warnings(action="ignore"):  # tqdm warns in a notebook without ipywidgets.
        from tqdm.auto import tqdm

    class ProgressBar(tqdm):
        monitor_interval = 0  # Disables the monitor thread: `_ProgressReporter` schedules redraws.

    ProgressBar.set_lock(threading.RLock())  # The default lock can spawn a helper process.
    return ProgressBar
