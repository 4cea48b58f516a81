"""Resolves a task's `metric`, and checks it against the targets before any training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vent.models.metrics import METRICS, Metric
from vent.models.scorers import ClassDecision, ScorerMetric, get_sklearn_scorer
from vent.runtime.errors import TaskError
from vent.storage.user_code.capture import capture_user_code
from vent.storage.user_code.code import UserCode
from vent.tables.schema import TableSchema


def capture_metric(metric: Any, directory: Path) -> tuple[Any, UserCode | None]:
    """Return the name of a user's `metric` and its code if it has any. It executes no user code.

    `directory` is the base of a relative path.
    """
    if callable(metric) or (isinstance(metric, str) and ":" in metric):
        return capture_user_code(metric, directory, "scorer")
    if isinstance(metric, str) and metric not in METRICS:
        get_sklearn_scorer(metric)  # This raises if the name is unknown.
    return metric, None


def build_metric(
    schema: TableSchema, name: str, code: UserCode | None, decision: ClassDecision | None
) -> Metric:
    """Return the metric `name` for the targets of `schema`."""
    metric = METRICS.get(name) or ScorerMetric(name, code, decision)
    targets = {target: schema.classes.get(target, ()) for target in schema.targets}
    return replace(metric, targets=targets, is_weighted=bool(schema.score_weight))


def require_suitable_targets(metric: Metric) -> None:
    """Raise `TaskError` unless `metric` scores a target, and takes the task's weights."""
    if not metric.scored_targets:
        names = ", ".join(metric.targets)
        if metric.response == "values":
            reason = f"numbers, and every target is a class: {names}. Choose accuracy, for example"
        else:
            reason = f"classes, and every target is a number: {names}. See the key `categorical`"
        raise TaskError(f"metric {metric.name} scores {reason}.", key="metric")
    if metric.is_weighted and not metric.accepts_weights:
        raise TaskError(
            f"score_weight needs a `sample_weight` parameter, which {metric.name} lacks.",
            key="score_weight",
        )


def validate_metric(
    metric: Metric, labels: np.ndarray, weights: np.ndarray | None, source: str
) -> None:
    """Raise `TaskError` unless `metric` is defined for the labels and arbitrary predictions."""
    require_suitable_targets(metric)
    if isinstance(metric, ScorerMetric):
        labels = labels[:, : len(metric.targets)]
        predictions = _draw_predictions(labels, list(map(len, metric.targets.values())))
        steps = metric.collect_steps(labels, predictions, weights)
        if np.isnan(steps.score()):
            raise TaskError(
                f"metric {metric.name} cannot score {', '.join(metric.scored_targets)} in "
                f"{source}: {steps.explain_undefined_score()}.",
                key="metric",
            )


def _draw_predictions(labels: np.ndarray, class_counts: list[int]) -> np.ndarray:
    """Return random (steps, prediction columns): resampled numbers, and any probabilities."""
    rng = np.random.default_rng(0)
    columns = []
    for target_labels, class_count in zip(labels.T, class_counts, strict=True):
        if class_count:
            columns.append(rng.dirichlet(np.ones(class_count), len(labels)))
        else:
            values = target_labels[~np.isnan(target_labels)]
            columns.append(rng.choice(values if len(values) else [0.0], len(labels)))
    return np.column_stack(columns)
