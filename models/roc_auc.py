"""A replacement for scikit-learn's `roc_auc_score`, whose validation takes most of its time.

Comparisons, blends and importance call a metric hundreds of times.
"""

from typing import Any

import numpy as np

ROC_AUC_SCORER_NAMES = ("roc_auc", "roc_auc_ovr", "roc_auc_ovr_weighted")


def compute_roc_auc(labels: np.ndarray, probabilities: np.ndarray, /, **kwargs: Any) -> float:
    """Return `roc_auc_score` up to rounding, for the arguments of one of ROC_AUC_SCORER_NAMES.

    `labels` is (steps,) class indices. `probabilities` is (steps, classes), or (steps,) of class 1.
    """
    if probabilities.ndim == 1:
        is_valid = bool(np.isfinite(probabilities).all())
    else:
        is_valid = "multi_class" in kwargs and np.allclose(1, probabilities.sum(axis=1))
    if not is_valid:
        from sklearn.metrics import roc_auc_score

        return roc_auc_score(labels, probabilities, **kwargs)  # It raises the error.

    weights = kwargs.get("sample_weight")
    if probabilities.ndim == 1:
        return _compute_binary_auc(labels == 1, probabilities, weights)
    class_weights: np.ndarray = np.ones(probabilities.shape[1])
    if kwargs.get("average") == "weighted":
        class_weights = np.bincount(labels, weights)
    indices = np.flatnonzero(class_weights)
    scores = [_compute_binary_auc(labels == i, probabilities[:, i], weights) for i in indices]
    return float(np.average(scores, weights=class_weights[indices]))


def _compute_binary_auc(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None
) -> float:
    """Return the weighted fraction of pairs whose positive scores higher. A tie counts as half."""
    positives, positive_weights = _sort_scores(scores, weights, np.flatnonzero(is_positive))
    negatives, negative_weights = _sort_scores(scores, weights, np.flatnonzero(~is_positive))
    if not len(positives) or not len(negatives):
        return np.nan
    cumulative_weights = np.append(0, negative_weights.cumsum())
    lower_weights = cumulative_weights[negatives.searchsorted(positives, "left")]
    lower_weights += cumulative_weights[negatives.searchsorted(positives, "right")]
    return float(np.average(lower_weights, weights=positive_weights) / 2 / cumulative_weights[-1])


def _sort_scores(
    scores: np.ndarray, weights: np.ndarray | None, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending scores of `rows`, and their weights."""
    if weights is None:  # `sort` is several times faster than `argsort`.
        return np.sort(scores[rows]), np.ones(len(rows))
    rows = rows[scores[rows].argsort()]
    return scores[rows], weights[rows]
