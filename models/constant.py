"""Fits the constant prediction that scores best under a metric: the baseline of every model."""

from dataclasses import replace

import numpy as np

from vent.models.metrics import Metric
from vent.tables.sequences import select_evenly_spaced

SEARCH_STEP_COUNT = 10_000  # the labels on which a number is searched
SEARCH_TOLERANCE = 1e-4  # of that number, relative to the labels' standard deviation


def fit_constant(metric: Metric, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the targets' (prediction columns,) constant for (steps, targets) `labels`.

    A target that has no label, or that the metric does not score, gets zeros.
    """
    constants = []
    for (name, classes), values in zip(metric.targets.items(), labels.T, strict=True):
        keep_mask = ~np.isnan(values)
        if weights is not None:
            keep_mask &= weights > 0
        if name not in metric.scored_targets or not keep_mask.any():
            constants.append(np.zeros(max(len(classes), 1)))
            continue
        target_metric = replace(metric, targets={name: classes})
        steps = values[keep_mask], None if weights is None else weights[keep_mask]
        if classes:
            constants.append(_fit_probabilities(target_metric, *steps, len(classes)))
        else:
            constants.append(_fit_number(target_metric, *steps))
    return np.concatenate(constants)


def _fit_number(metric: Metric, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the best of the mean, the median, and the optimum on a sample of the steps."""
    from scipy.optimize import minimize_scalar

    indices = select_evenly_spaced(len(labels), SEARCH_STEP_COUNT)
    sample = labels[indices], None if weights is None else weights[indices]
    with np.errstate(invalid="ignore"):  # An undefined score is an infinite loss.
        optimum = minimize_scalar(
            lambda value: _compute_loss(metric, *sample, np.array([value])),
            bounds=(labels.min(), labels.max()),
            options={"xatol": SEARCH_TOLERANCE * labels.std()},
        ).x
    mean = np.average(labels, weights=weights)
    median = np.quantile(labels, 0.5, weights=weights, method="inverted_cdf")
    candidates = np.array([[mean], [median], [optimum]], float)
    return min(candidates, key=lambda constant: _compute_loss(metric, labels, weights, constant))


def _fit_probabilities(
    metric: Metric, labels: np.ndarray, weights: np.ndarray | None, class_count: int
) -> np.ndarray:
    """Return the classes' frequencies, or the best single class if the metric takes classes."""
    totals = np.bincount(labels.astype(int), weights, class_count)
    frequencies = totals / totals.sum()
    if metric.response == "probabilities":
        return frequencies
    if metric.accepts_weights:  # One weighted step then stands for each class.
        labels = np.flatnonzero(totals).astype(float)
        weights = totals[totals > 0].astype(float)
    # Of equally good classes, the most frequent is first.
    candidates = [frequencies, *np.eye(class_count)[np.argsort(-totals, kind="stable")]]
    return min(candidates, key=lambda constant: _compute_loss(metric, labels, weights, constant))


def _compute_loss(
    metric: Metric, labels: np.ndarray, weights: np.ndarray | None, constant: np.ndarray
) -> float:
    predictions = np.broadcast_to(constant, (len(labels), len(constant)))
    loss = metric.to_loss(metric.score(labels[:, None], predictions, weights))
    return np.inf if np.isnan(loss) else loss
