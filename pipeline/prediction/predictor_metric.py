"""The metric of a predictor, which decides between classes and probabilities, and which class."""

from dataclasses import replace
from typing import Any

import msgspec

from vent.models.scorers import ClassDecision, ScorerMetric
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.registry import find_task
from vent.pipeline.tasks.task import Task


class _MetricRecord(msgspec.Struct):
    name: str
    decision: ClassDecision | None  # None unless a scorer decides on classes


def serialize_metric(task: Task) -> dict[str, Any]:
    """Return the record of the metric of `task`, which may be newer than that of its runs."""
    metric = task.scorer
    decision = metric.decision if task.classes and isinstance(metric, ScorerMetric) else None
    return msgspec.to_builtins(_MetricRecord(metric.name, decision))


def apply_saved_metric(runs: list[Run], fields: Any) -> list[Run]:
    """Return `runs` with the metric of a `serialize_metric`; unchanged if `fields` is None."""
    if fields is None:
        return runs
    record = msgspec.convert(fields, _MetricRecord)
    task = runs[0].task
    for target, costs in (record.decision.costs if record.decision else {}).items():
        class_count = len(task.classes[target])
        if list(map(len, costs)) != [class_count] * class_count:
            raise ValueError(f"the `costs` of {target} must be {class_count} by {class_count}")
    task = replace(task, declared_metric=record.name, metric_code=None)
    task = replace(task, class_decision=record.decision)
    return [run.with_metric(task) for run in runs]


def apply_current_metric(run: Run) -> Run:
    """Return `run` with the task file's metric, if that can change its classes' submission."""
    return run.with_metric(find_task()) if run.task.classes else run
