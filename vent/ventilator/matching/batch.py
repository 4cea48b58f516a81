"""Runs the compiled matcher over many breaths in a thread pool."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from vent.runtime.hardware import get_core_count
from vent.runtime.progress import show_status
from vent.ventilator.matcher_version import compute_matcher_version
from vent.ventilator.matching.breath import match_breath

# Small enough to balance the load across threads, and large enough to amortize a task's overhead.
BREATHS_PER_TASK = 32


class BatchResult(NamedTuple):
    """The fields of `ControllerMatches`, with a value for every row, scored or not."""

    pressure: np.ndarray  # (rows,)
    likely_pressure: np.ndarray  # (rows,)
    command: np.ndarray  # (rows,)
    kp: np.ndarray  # (breaths,)
    ki: np.ndarray  # (breaths,)
    setpoint: np.ndarray  # (breaths,)
    is_precise: np.ndarray  # (breaths,)


def match_breaths(
    time_step: np.ndarray, u_in: np.ndarray, u_out: np.ndarray, starts: np.ndarray
) -> BatchResult:
    """Return the values that the control law determines uniquely, and NaN for all others.

    `time_step`, `u_in` and `u_out` have shape (rows,), sorted by breath and then by time. Breath
    `b` consists of rows `starts[b]:starts[b + 1]`, and its result depends only on those rows.
    """
    # Copy to a fixed dtype and memory layout, so that one compiled signature serves every caller.
    time_step = np.array(time_step, np.float64)
    u_in = np.array(u_in, np.float64)
    u_out = np.array(u_out, np.bool_)
    starts = np.array(starts, np.int64)
    row_count = len(u_in)
    if not len(time_step) == row_count == len(u_out):
        raise ValueError(
            "time_step, u_in and u_out must have equal lengths; "
            f"got {len(time_step)}, {row_count} and {len(u_out)}."
        )
    if len(starts) == 0 or starts[0] != 0 or starts[-1] != row_count or (np.diff(starts) < 0).any():
        raise ValueError(
            f"starts must be nondecreasing from 0 to the row count, {row_count}; got {starts}."
        )

    breath_count = len(starts) - 1
    pressure = np.full(row_count, np.nan)
    likely_pressure = np.full(row_count, np.nan)
    command = np.full(row_count, np.nan)
    parameters = np.full((breath_count, 3), np.nan)
    is_precise = np.ones(breath_count, np.bool_)
    # A breath's scored steps end at its first row with `u_out` = 1.
    expiration_rows = np.append(np.flatnonzero(u_out), row_count)
    stops = np.minimum(expiration_rows[np.searchsorted(expiration_rows, starts[:-1])], starts[1:])
    run_matcher = _compile_matcher()

    def run_task(start_index: int) -> None:
        for breath_index in range(start_index, min(start_index + BREATHS_PER_TASK, breath_count)):
            rows = slice(starts[breath_index], stops[breath_index])
            is_precise[breath_index] = run_matcher(
                time_step[rows],
                u_in[rows],
                pressure[rows],
                likely_pressure[rows],
                command[rows],
                parameters[breath_index],
            )

    if breath_count <= BREATHS_PER_TASK:
        run_task(0)
    else:
        # NUMBA_NUM_THREADS can lower the thread count. Its default ignores a container's CPU quota.
        thread_count = min(get_core_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(run_task, range(0, breath_count, BREATHS_PER_TASK)))
    kp, ki, setpoint = parameters.T.copy()
    return BatchResult(pressure, likely_pressure, command, kp, ki, setpoint, is_precise)


@functools.cache
def _compile_matcher() -> Callable[..., bool]:
    """Return the compiled `match_breath`, loaded from numba's disk cache if possible."""
    # numba invalidates its cache only if the entry point's file changes. It names cache files after
    # `__qualname__`, so a version in that name extends the invalidation to all source files.
    versioned_name = f"match_breath_{compute_matcher_version()}"
    match_breath.__qualname__ = versioned_name
    create_dispatcher: Any = functools.partial(
        numba.njit, match_breath, nogil=True, error_model="numpy"
    )
    try:
        dispatcher = create_dispatcher(cache=True)
        is_cached = any(Path(dispatcher.stats.cache_path).glob(f"*{versioned_name}*"))
    except RuntimeError:  # numba found no writable cache directory.
        dispatcher = create_dispatcher()
        is_cached = False
    with contextlib.nullcontext() if is_cached else show_status("Compiling the matcher."):
        dispatcher.compile((numba.float64[::1],) * 6)
    return dispatcher
