"""Thread pool maps: one with cooperative cancellation, and one with bounded prefetching."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from vent.runtime.deadline import Deadline, DeadlineExceededError

# On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
POLL_INTERVAL_SECONDS = 0.5


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int, deadline: Deadline
) -> list[Result]:
    """Return `function(item)` for each item, computed by `thread_count` threads.

    An exception or Ctrl-C expires `deadline`, which `function` must check to be cancelled.
    """

    def process_item(item: Item) -> Result:
        try:
            return function(item)
        except BaseException:
            deadline.expire()
            raise

    with ThreadPoolExecutor(thread_count) as executor:
        try:
            futures = [executor.submit(process_item, item) for item in items]
            while wait(futures, timeout=POLL_INTERVAL_SECONDS).not_done:
                pass
        except KeyboardInterrupt:
            deadline.expire()
            raise
    # Raise the root cause in preference to the cancellations that it triggered.
    for future in futures:
        error = future.exception()
        if error is not None and not isinstance(error, DeadlineExceededError):
            raise error
    return [future.result() for future in futures]


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, prefetching `thread_count` results."""
    with ThreadPoolExecutor(thread_count) as executor:
        pending_futures: deque[Future[Result]] = deque()
        for item in items:
            pending_futures.append(executor.submit(function, item))
            if len(pending_futures) > thread_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
