"""Confidence intervals for the difference between two scores. It reads no run and no file.

The steps are grouped in partitions: sets that share a sampling unit and, in each of the two runs,
a fold.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from vent.models.metrics import GroupedSteps, sum_by_group
from vent.runtime.display import format_metric_value

CONFIDENCE_LEVEL = 0.95  # two-sided


@dataclass(frozen=True)
class Difference:
    """The left score minus the right score, with its confidence interval.

    `Metric.to_loss` converts it to the sign for which a negative value favors the left run.
    """

    mean: float | None  # None if either score is undefined
    # None, as is `high`, if there is one sampling unit, or a score is undefined without some unit.
    low: float | None
    high: float | None
    includes_training_variance: bool  # If false, the interval covers only the sampling of units.

    @property
    def sign(self) -> int:
        """The sign of the difference if it is significant given training variance; otherwise 0."""
        if self.low is None or self.high is None or not self.includes_training_variance:
            return 0
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0

    @property
    def is_sampling_only(self) -> bool:
        """Whether there is an interval that excludes the training variance."""
        return self.low is not None and not self.includes_training_variance

    def __str__(self) -> str:
        if self.mean is None:
            return "-"
        mean = format_metric_value(self.mean, "+")
        if self.low is None or self.high is None:
            return mean
        low = format_metric_value(self.low, "+")
        high = format_metric_value(self.high, "+")
        footnote_marker = "*" if self.is_sampling_only else ""
        return f"{mean} ({low} to {high}){footnote_marker}"


class DifferenceEstimator:
    """Estimates differences between the scores of predictions of the same steps.

    Errors are correlated within a sampling unit, and within a fold, which has one trained model.
    The margin of error is the larger of the one clustered by unit and the one clustered by fold.

    Args:
        unit_indices: (partitions,) sampling unit of each partition.
        fold_indices: (partitions, 2) fold of each partition in each of the two runs.
        max_unit_count: If given, units are merged into at most this many sets.
    """

    def __init__(
        self, unit_indices: np.ndarray, fold_indices: np.ndarray, max_unit_count: int | None
    ) -> None:
        # A cell is a set of partitions with one unit and one pair of folds.
        self._cell_indices = first_indices = np.arange(len(unit_indices))
        if max_unit_count is not None:
            fold_pairs = _combine_indices(*fold_indices.T)
            unit_indices = _merge_units(unit_indices, fold_pairs, max_unit_count)
            _, first_indices, self._cell_indices = np.unique(
                _combine_indices(unit_indices, fold_pairs), return_index=True, return_inverse=True
            )
        self._unit_indices = unit_indices[first_indices]
        self._fold_indices = fold_indices[first_indices]
        self._influences: dict[GroupedSteps, np.ndarray] = {}

    def estimate(self, left: GroupedSteps, right: GroupedSteps) -> Difference:
        """Return the left score minus the right score. Each partition must have a label."""
        mean = left.score() - right.score()
        if np.isnan(mean):
            return Difference(None, None, None, includes_training_variance=False)
        if not np.ptp(self._unit_indices):
            return Difference(mean, None, None, includes_training_variance=False)
        influences = self._get_influences(left) - self._get_influences(right)
        if np.isnan(influences).any():
            return Difference(mean, None, None, includes_training_variance=False)

        margin = _compute_unit_margin(influences, self._unit_indices)
        has_multiple_folds = bool(np.ptp(self._fold_indices, axis=0).all())
        if has_multiple_folds:
            label_weights = sum_by_group(left.label_weights, self._cell_indices)
            margin = max(
                margin, _compute_fold_margin(influences, label_weights, self._fold_indices)
            )
        return Difference(mean, mean - margin, mean + margin, has_multiple_folds)

    def _get_influences(self, steps: GroupedSteps) -> np.ndarray:
        """Return the (cells,) influences. They are cached for the comparison with a blend."""
        if steps not in self._influences:
            self._influences[steps] = steps.merge_groups(self._cell_indices).compute_influences()
        return self._influences[steps]


def _combine_indices(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """Return a distinct integer for each distinct pair of non-negative indices."""
    return major.astype(np.int64) * (int(minor.max()) + 1) + minor


def _merge_units(unit_indices: np.ndarray, fold_pairs: np.ndarray, max_count: int) -> np.ndarray:
    """Return (partitions,) indices of up to `max_count` sets of units, mostly from one fold each.

    Sets of independent units are independent, so an interval over them is still valid.
    """
    _, first_indices, dense_indices = np.unique(unit_indices, True, True)
    ranks = np.argsort(np.argsort(fold_pairs[first_indices], kind="stable"))
    return (ranks * max_count // len(ranks))[dense_indices]


def _compute_unit_margin(influences: np.ndarray, unit_indices: np.ndarray) -> float:
    """Return Student's margin for fixed models, by the delta method, clustered by unit."""
    unit_influences = _sum_by_cluster(influences, unit_indices)
    unit_count = len(unit_influences)
    variance = np.square(unit_influences).sum() * unit_count / (unit_count - 1)
    return _compute_margin(variance, unit_count - 1)


def _compute_fold_margin(
    influences: np.ndarray, label_weights: np.ndarray, fold_indices: np.ndarray
) -> float:
    """Return the margin with two-way clustering, by the folds of each run.

    Its square is the sum of the squared margins of the two clusterings, minus that of their
    intersection. Each has its own degrees of freedom. With identical folds this is the paired t
    interval over the folds, and with nested folds it is that over the coarser ones.
    """
    label_weights = label_weights[:, label_weights.any(axis=0)]
    weights = (label_weights / label_weights.sum(axis=0)).mean(axis=1)
    left_folds, right_folds = fold_indices.T
    fold_pairs = _combine_indices(left_folds, right_folds)
    left_margin = _compute_jackknife_margin(influences, weights, left_folds)
    right_margin = _compute_jackknife_margin(influences, weights, right_folds)
    intersection_margin = _compute_jackknife_margin(influences, weights, fold_pairs)
    return float(np.sqrt(max(left_margin**2 + right_margin**2 - intersection_margin**2, 0)))


def _compute_jackknife_margin(
    influences: np.ndarray, weights: np.ndarray, cluster_indices: np.ndarray
) -> float:
    """Return the margin by a linearized leave-one-cluster-out jackknife. `weights` sum to 1.

    A large cluster has high leverage, so its residual understates its deviation. The jackknife
    corrects for that, and the degrees of freedom follow Kish's effective cluster count.
    """
    cluster_weights = _sum_by_cluster(weights, cluster_indices)
    deviations = _sum_by_cluster(influences, cluster_indices) / (1 - cluster_weights)
    cluster_count = len(deviations)
    variance = np.square(deviations).sum() * (cluster_count - 1) / cluster_count
    effective_count = 1 / np.square(cluster_weights).sum()
    return _compute_margin(variance, max(effective_count - 1, 1))


def _compute_margin(variance: float, degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(variance))


def _sum_by_cluster(values: np.ndarray, cluster_indices: np.ndarray) -> np.ndarray:
    """Return the (distinct clusters,) sums of the (partitions,) `values`."""
    _, dense_indices = np.unique(cluster_indices, return_inverse=True)
    return np.bincount(dense_indices, values)
