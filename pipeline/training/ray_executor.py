"""Runs jobs as Ray tasks.

Features and checkpoints travel through Ray's object store, so the nodes need no shared disk.
"""

import functools
import math
import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.queue import Queue

from vent.models.estimator import Estimator
from vent.models.events import Checkpoint
from vent.models.registry import get_estimator_type
from vent.models.startup import configure_cli_process
from vent.pipeline.training.executors import LocalExecutor
from vent.pipeline.training.jobs import Event, Job, TrainedModel, TrainingData
from vent.runtime.deadline import Deadline, DeadlineExceededError
from vent.runtime.errors import PlatformError, VentError, format_option
from vent.runtime.hardware import MAX_CONCURRENT_MODELS
from vent.runtime.progress import log_info

POLL_INTERVAL_SECONDS = 0.5  # between checks for an event or a stop request
MAX_ATTEMPT_COUNT = 4  # consecutive attempts of a job without a new checkpoint
GPU_WAIT_NOTICE_SECONDS = 30  # A longer wait for a GPU is logged.
CHECKPOINT_TIMEOUT_SECONDS = 10  # for a stopped job to send its last checkpoint
DEADLINE_MARGIN_SECONDS = 1  # A job is stopped this long before the deadline.
# The failures of a worker or its node, after which a job is retried.
WORKER_LOSS_ERRORS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
)


@dataclass(frozen=True)
class _TaskContext:
    """The state that all Ray tasks of a run share."""

    remote_function: Any  # `_train_on_worker`, with its resource request
    data_reference: Any  # to the `TrainingData` in the object store
    cpu_count: int  # per task
    stop_queue: Any  # Any item in it requests all tasks to stop.


class RayExecutor:
    """Runs each job as a task of the Ray cluster that this process is connected to."""

    def __init__(self, estimator_type: type[Estimator], deadline: Deadline) -> None:
        self._estimator_type = estimator_type
        self._deadline = deadline
        self._context: _TaskContext | None = None
        self._context_lock = threading.Lock()

    @functools.cached_property
    def is_accelerated(self) -> bool:
        """Whether a worker's backend can use a GPU. Ray's GPU count includes unusable ones."""
        if (
            not self._estimator_type.supports_accelerators
            or ray.cluster_resources().get("GPU", 0) < 1
        ):
            return False
        remote_function = ray.remote(num_gpus=1, max_calls=1)(_is_worker_accelerated)
        result_reference = remote_function.remote(self._estimator_type)
        try:
            if not _wait_until_ready(result_reference, GPU_WAIT_NOTICE_SECONDS):
                log_info("Waiting for a free GPU in the Ray cluster.")
            while not _wait_until_ready(result_reference, POLL_INTERVAL_SECONDS):
                if self._deadline.remaining_seconds <= 0:
                    raise PlatformError(
                        "No GPU of the Ray cluster became available within "
                        f"{format_option('--time-limit')}."
                    )
            is_accelerated: bool = ray.get(result_reference)
        except ray.exceptions.RayError as error:
            raise _convert_ray_error(error) from None
        if not is_accelerated:
            log_info(
                "Ray counts a GPU, but Keras cannot use it on the workers, so they train on CPUs. "
                'For an NVIDIA GPU, run `pip install "tensorflow[and-cuda]"` on each node.'
            )
        return is_accelerated

    def get_concurrency(self, job_count: int) -> int:
        return job_count  # Ray queues the tasks that exceed the cluster's resources.

    def train(
        self, data: TrainingData, job: Job, deadline: Deadline, checkpoint: bytes | None
    ) -> Generator[Event]:
        """Yield a job's events, and retry from its latest checkpoint if its worker is lost.

        Ray's own retry is disabled, as it would restart from the initial `checkpoint`.
        """
        with self._context_lock:
            if self._context is None:
                self._context = self._create_context(data)
            context = self._context
        failure_count = 0
        while True:
            stream = context.remote_function.remote(
                context.data_reference, job, checkpoint, context.cpu_count, context.stop_queue
            )
            try:
                for event in _iter_events(stream, job, deadline, context.stop_queue):
                    if isinstance(event, Checkpoint):
                        checkpoint = event.content
                        failure_count = 0
                    yield event
                    if isinstance(event, TrainedModel):
                        return
            except WORKER_LOSS_ERRORS as error:
                deadline.check(DEADLINE_MARGIN_SECONDS)
                failure_count += 1
                if failure_count == MAX_ATTEMPT_COUNT:
                    raise PlatformError(
                        f"Its Ray worker failed {MAX_ATTEMPT_COUNT} consecutive times: {error}"
                    ) from None
                log_info(
                    f"Lost the Ray worker of model {job.model_index}; retrying from its last "
                    "checkpoint."
                )
            except ray.exceptions.RayError as error:
                raise _convert_ray_error(error) from None
            except BaseException:
                ray.cancel(stream, force=True)
                raise

    def _create_context(self, data: TrainingData) -> _TaskContext:
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpu_count, gpu_count = allocate_resources(
            node_resources, data.spec.model_count, uses_gpus=self.is_accelerated
        )
        stop_queue = Queue(actor_options={"num_cpus": 0, "max_restarts": -1})
        options: dict[str, Any] = {"num_cpus": cpu_count, "num_gpus": gpu_count, "max_retries": 0}
        if gpu_count:  # A worker releases GPU memory only on exit, so it runs a single job.
            options["max_calls"] = 1
        remote_function = ray.remote(scheduling_strategy="SPREAD", **options)(_train_on_worker)
        return _TaskContext(remote_function, ray.put(data), cpu_count, stop_queue)


def allocate_resources(
    node_resources: Sequence[Mapping[str, float]], model_count: int, *, uses_gpus: bool
) -> tuple[int, int]:
    """Return the CPU count and the GPU count per model, which fit on every worker node.

    On a single node without a GPU, the CPU count equals `get_threads_per_operation`, so the results
    are identical to those without Ray.
    """
    if uses_gpus:
        gpu_nodes = [node for node in node_resources if node.get("GPU", 0) >= 1]
        cpus_per_model = [node.get("CPU", 0) // node["GPU"] for node in gpu_nodes]
    else:
        cpu_counts = [node["CPU"] for node in node_resources if node.get("CPU", 0) >= 1]
        cpus_per_model = [
            cpu_count // min(math.ceil(model_count / len(cpu_counts)), MAX_CONCURRENT_MODELS)
            for cpu_count in cpu_counts
        ]
    # An autoscaling cluster may have no worker node yet.
    return max(1, int(min(cpus_per_model, default=1))), int(uses_gpus)


def _wait_until_ready(reference: Any, timeout_seconds: float) -> bool:
    """Return whether an object, or the next item of a stream, became ready within the timeout."""
    ready_references, _ = ray.wait([reference], timeout=timeout_seconds)
    return bool(ready_references)


def _iter_events(stream: Any, job: Job, deadline: Deadline, stop_queue: Any) -> Iterator[Event]:
    """Yield a task's events. At the deadline, request a last checkpoint if the task has started."""
    has_started = False
    while deadline.remaining_seconds > DEADLINE_MARGIN_SECONDS:
        if _wait_until_ready(stream, POLL_INTERVAL_SECONDS):
            has_started = True
            yield ray.get(next(stream))
    if has_started:
        log_info(f"Stopping: waiting for a last checkpoint of model {job.model_index}.")
        stop_queue.actor.put_nowait.remote("stop")  # `put` would block if the queue's node is lost.
        checkpoint_deadline = Deadline(CHECKPOINT_TIMEOUT_SECONDS)
        while checkpoint_deadline.remaining_seconds > 0:
            if _wait_until_ready(stream, POLL_INTERVAL_SECONDS):
                yield ray.get(next(stream))
    raise DeadlineExceededError


def _is_worker_accelerated(estimator_type: type[Estimator]) -> bool:
    configure_cli_process()
    return estimator_type.is_accelerated()


@functools.lru_cache(1)
def _get_worker_executor(estimator_type: type[Estimator], cpu_count: int) -> LocalExecutor:
    """Return the worker's cached executor, so that the run's next job reuses the compiled model."""
    return LocalExecutor(estimator_type, cpu_count)


def _train_on_worker(
    data: TrainingData, job: Job, checkpoint: bytes | None, cpu_count: int, stop_queue: Queue
) -> Iterator[Event]:
    """Run a job with `cpu_count` threads, regardless of the node's core count.

    Once `stop_queue` has an item, the job yields a checkpoint and raises `DeadlineExceededError`.
    """
    configure_cli_process()
    # JAX and TensorFlow read the size of their thread pools from these variables at startup.
    os.environ.update(PJRT_NPROC=str(cpu_count), TF_NUM_INTEROP_THREADS=str(cpu_count))
    executor = _get_worker_executor(get_estimator_type(data.spec.recipe), cpu_count)
    deadline = Deadline()
    job_finished = threading.Event()

    def poll_stop_queue() -> None:
        while not job_finished.wait(POLL_INTERVAL_SECONDS):
            with suppress(ray.exceptions.RayError):  # Ray restarts a queue whose node is lost.
                if not stop_queue.empty():
                    deadline.expire()

    threading.Thread(target=poll_stop_queue, daemon=True).start()
    try:
        yield from executor.train(data, job, deadline, checkpoint)
    finally:
        job_finished.set()


def _convert_ray_error(error: BaseException) -> Exception:
    """Return the worker's original error if callers handle its type, or else a `PlatformError`."""
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    if isinstance(error, VentError | MemoryError | DeadlineExceededError):
        return error
    last_line = (str(error).strip() or type(error).__name__).splitlines()[-1]
    return PlatformError(
        f"On its Ray worker: {last_line}. Every node needs the same versions of vent and Python."
    )
