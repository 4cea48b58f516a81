"""Creates the executor of a command's training jobs."""

from vent.models.estimator import Estimator
from vent.pipeline.training.executors import Executor, LocalExecutor
from vent.runtime.deadline import Deadline


def create_executor(
    estimator_type: type[Estimator], deadline: Deadline, *, uses_ray: bool = False
) -> Executor:
    """Return a Ray executor if `uses_ray`, which needs an open connection; else a local one."""
    if uses_ray:
        from vent.pipeline.training.ray_executor import RayExecutor

        return RayExecutor(estimator_type, deadline)
    estimator_type.report_unused_devices()
    return LocalExecutor(estimator_type)
