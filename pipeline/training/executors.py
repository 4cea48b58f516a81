"""The interface that runs training jobs, and its in-process implementation."""

import threading
from collections.abc import Generator
from typing import Protocol

from vent.models.estimator import Estimator
from vent.pipeline.training.jobs import Event, Job, TrainingData, run_job
from vent.runtime.deadline import Deadline


class Executor(Protocol):
    @property
    def is_accelerated(self) -> bool: ...

    def get_concurrency(self, job_count: int) -> int:
        """Return the maximum concurrency for `job_count` jobs."""

    def train(
        self, data: TrainingData, job: Job, deadline: Deadline, checkpoint: bytes | None
    ) -> Generator[Event]:
        """Train one model, from `checkpoint` if there is one. It writes no file of the run."""


class LocalExecutor:
    """Runs each job in the calling thread. Jobs with the same data share an estimator."""

    def __init__(self, estimator_type: type[Estimator], thread_count: int | None = None) -> None:
        self._estimator_type = estimator_type
        self._thread_count = thread_count
        self._estimators: dict[str, Estimator] = {}  # by `TrainingData.key`; at most one entry
        self._lock = threading.Lock()

    @property
    def is_accelerated(self) -> bool:
        return self._estimator_type.is_accelerated()

    def get_concurrency(self, job_count: int) -> int:
        return self._estimator_type.get_concurrency(job_count)

    def train(
        self, data: TrainingData, job: Job, deadline: Deadline, checkpoint: bytes | None
    ) -> Generator[Event]:
        with self._lock:
            if data.key not in self._estimators:
                self._estimators = {data.key: self._estimator_type(data.spec, self._thread_count)}
            estimator = self._estimators[data.key]
        return run_job(estimator, data, job, deadline, checkpoint)
