"""The interface of a metric, and the built-in metrics. scorers.py adapts scikit-learn's scorers.

Labels are (steps, targets), with NaN for an empty label, and a class as its index. Predictions are
(steps, prediction columns), as `OutputLayout` describes. Weights are (steps,), or None.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from vent.tables.output_layout import OutputLayout

RELATIVE_STEP = 1e-6  # of the central difference that differentiates a metric's `transform`

Response = Literal["values", "classes", "probabilities"]  # what a metric takes from a model


class StepChunk(NamedTuple):
    """Consecutive steps, as an input of `Metric.group_steps`."""

    labels: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray | None
    group_indices: np.ndarray  # (steps,)


class GroupedSteps(ABC):
    """Steps in groups, reduced to what a metric needs to score any union of those groups.

    A score is NaN where the metric is undefined, as it is for a group without labels.
    """

    label_weights: np.ndarray  # (groups, targets): the total weight of the scored labels

    @abstractmethod
    def score(self) -> float:
        """Return the score of all the steps."""

    @abstractmethod
    def score_groups(self) -> np.ndarray:
        """Return the (groups,) scores."""

    @abstractmethod
    def compute_influences(self) -> np.ndarray:
        """Return (groups,): the first-order effect of each group on the score of all the steps."""

    @abstractmethod
    def merge_groups(self, new_indices: np.ndarray) -> Self:
        """Return the steps with each group in the new group that (groups,) `new_indices` gives."""

    @abstractmethod
    def select_groups(self, group_indices: np.ndarray) -> Self:
        """Return only these distinct groups, in this order."""

    @abstractmethod
    def select_target(self, target_index: int) -> Self:
        """Return the steps without the labels of the other targets."""

    def explain_undefined_score(self) -> str:
        """Return the reason that `score` is NaN."""
        return "no label has a positive weight"


@dataclass(frozen=True, eq=False)
class Metric(ABC):
    """A score of labels, predictions and weights, with a direction and a response.

    It scores the targets that suit its response: numbers for "values", and otherwise classes.
    """

    name: str
    # The class names of each target; none for a number. If it is empty, all targets are numbers.
    targets: Mapping[str, tuple[str, ...]] = field(default_factory=dict, kw_only=True)
    is_weighted: bool = field(default=False, kw_only=True)  # whether the task has a `score_weight`

    # The most groups for which `compute_influences` is affordable; None if there is no limit.
    max_influence_count: ClassVar[int | None] = None

    @property
    @abstractmethod
    def greater_is_better(self) -> bool: ...

    @property
    @abstractmethod
    def response(self) -> Response: ...

    @abstractmethod
    def group_steps(self, chunks: Iterable[StepChunk], group_count: int) -> GroupedSteps:
        """Return the steps of one or more `chunks`, ready to be scored by group."""

    @property
    def accepts_weights(self) -> bool:
        """Whether it takes unequal positive weights. Every metric omits steps of weight 0."""
        return True

    @property
    def average(self) -> Literal["median", "mean"]:
        """The default blend of several models."""
        return "mean"

    @property
    def default_loss(self) -> str:
        return get_default_loss(self.name)

    @property
    def scored_targets(self) -> list[str]:
        return [name for name, classes in self.targets.items() if self._suits(len(classes))]

    @property
    def title(self) -> str:
        """The name for display, such as "RMSE" or "weighted accuracy of state"."""
        title = self._format_name()
        if self.is_weighted:
            title = f"weighted {title}"
        if 0 < len(self.scored_targets) < len(self.targets):
            title += f" of {', '.join(self.scored_targets)}"
        return title

    def score(
        self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
    ) -> float:
        """Return the score, or NaN if it is undefined. Auxiliary predictions are ignored."""
        return self.collect_steps(labels, predictions, weights).score()

    def collect_steps(
        self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
    ) -> GroupedSteps:
        """Return the steps as a single group."""
        group_indices = np.zeros(len(labels), np.int8)
        return self.group_steps([StepChunk(labels, predictions, weights, group_indices)], 1)

    def select_classes(self, target_index: int, probabilities: np.ndarray) -> np.ndarray:
        """Return the (steps,) class indices to submit, from one target's (steps, classes)."""
        return probabilities.argmax(axis=1)

    def get_positive_index(self, target: str) -> int:
        """Return the index, among two classes of `target`, of the one that a probability is of."""
        return 1

    def to_loss(self, score: float) -> float:
        """Return a score, or a difference of scores, with the sign for which lower is better."""
        return -score if self.greater_is_better else score

    def _format_name(self) -> str:
        return self.name

    def _suits(self, class_count: int) -> bool:
        return (self.response == "values") == (class_count == 0)

    def _iter_responses(
        self, labels: np.ndarray, predictions: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each scored target's index, and its (steps,) or (steps, classes) response."""
        class_counts = tuple(map(len, self.targets.values())) or (0,) * labels.shape[1]
        for index, columns in enumerate(OutputLayout(class_counts).slices):
            if not self._suits(class_counts[index]):
                continue
            if self.response == "values":
                yield index, predictions[:, columns.start]
            elif self.response == "classes":
                yield index, self.select_classes(index, predictions[:, columns])
            else:
                yield index, predictions[:, columns]


@dataclass(frozen=True, eq=False)
class MeanMetric(Metric):
    """The mean over the targets of `transform(mean over the labeled steps of a term)`."""

    # Maps one target's (steps,) labels and its response to each step's term.
    compute_terms: Callable[[np.ndarray, np.ndarray], np.ndarray]
    transform: Callable[[np.ndarray], np.ndarray] = np.positive  # elementwise and increasing
    greater_is_better: bool = False
    response: Response = "values"
    is_pooled: bool = False  # whether one mean covers the terms of all the targets
    prefers_median: bool = False  # whether the median is the best blend of numbers
    display_name: str = ""  # by default `name`
    term_title: str = "error"  # the term's name in plots

    @property
    def average(self) -> Literal["median", "mean"]:
        has_classes = any(self.targets.values())
        return "median" if self.prefers_median and not has_classes else "mean"

    def score(
        self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
    ) -> float:
        # Blend selection calls this hundreds of times, and `sum` is faster than `bincount`.
        sums, label_weights = np.zeros((2, labels.shape[1]))
        for index, response in self._iter_responses(labels, predictions):
            terms = self.compute_terms(labels[:, index], response)
            valid_mask = ~np.isnan(labels[:, index])
            if weights is None:
                label_weights[index] = np.count_nonzero(valid_mask)
            else:
                label_weights[index] = np.sum(weights, where=valid_mask, dtype=np.float64)
                terms = terms * weights
            sums[index] = np.sum(terms, where=valid_mask, dtype=np.float64)
        return TermSums(self, sums[None], label_weights[None]).score()

    def group_steps(self, chunks: Iterable[StepChunk], group_count: int) -> "TermSums":
        totals = None
        for labels, predictions, weights, group_indices in chunks:
            if totals is None:
                totals = np.zeros((2, group_count, labels.shape[1]))
            for index, response in self._iter_responses(labels, predictions):
                terms = self.compute_terms(labels[:, index], response)
                terms = terms if weights is None else terms * weights
                # Empty labels go to a further group, which is dropped.
                indices = group_indices.astype(np.intp)
                indices[np.isnan(labels[:, index])] = group_count
                totals[0, :, index] += np.bincount(indices, terms, group_count + 1)[:-1]
                totals[1, :, index] += np.bincount(indices, weights, group_count + 1)[:-1]
        assert totals is not None, "there is at least one chunk"
        return TermSums(self, *totals)

    def _format_name(self) -> str:
        return self.display_name or self.name


@dataclass(frozen=True, eq=False)
class TermSums(GroupedSteps):
    """The steps of a `MeanMetric`, whose size does not depend on the number of steps."""

    metric: MeanMetric
    sums: np.ndarray  # (groups, targets), of the weighted terms
    label_weights: np.ndarray

    def score(self) -> float:
        return float(self.merge_groups(np.zeros(len(self.sums), int)).score_groups()[0])

    def score_groups(self) -> np.ndarray:
        sums, weights = self._pool_targets()
        has_labels = weights > 0
        with np.errstate(invalid="ignore"):
            scores = self.metric.transform(sums / weights)
            return np.sum(scores, axis=1, where=has_labels) / has_labels.sum(axis=1)

    def compute_influences(self) -> np.ndarray:
        sums, weights = self._pool_targets()
        has_labels = weights.any(axis=0)
        sums = sums[:, has_labels]
        weights = weights[:, has_labels]
        total_weights = weights.sum(axis=0)
        means = sums.sum(axis=0) / total_weights
        deltas = RELATIVE_STEP * np.abs(means)
        differences = self.metric.transform(means + deltas) - self.metric.transform(means - deltas)
        slopes = np.divide(differences, 2 * deltas, out=np.zeros_like(means), where=deltas > 0)
        return ((sums - means * weights) * slopes / total_weights).mean(axis=1)

    def merge_groups(self, new_indices: np.ndarray) -> Self:
        sums = sum_by_group(self.sums, new_indices)
        return replace(self, sums=sums, label_weights=sum_by_group(self.label_weights, new_indices))

    def select_groups(self, group_indices: np.ndarray) -> Self:
        label_weights = self.label_weights[group_indices]
        return replace(self, sums=self.sums[group_indices], label_weights=label_weights)

    def select_target(self, target_index: int) -> Self:
        keep_mask = np.arange(self.sums.shape[1]) == target_index
        label_weights = np.where(keep_mask, self.label_weights, 0)
        return replace(self, sums=np.where(keep_mask, self.sums, 0), label_weights=label_weights)

    def _pool_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums and the weights, with a single column if the metric is pooled."""
        if self.metric.is_pooled:
            return self.sums.sum(1, keepdims=True), self.label_weights.sum(1, keepdims=True)
        return self.sums, self.label_weights


def sum_by_group(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return the (groups, columns) sums of the rows of `values`. There is at least one group."""
    return np.stack([np.bincount(group_indices, column, 1) for column in values.T], axis=1)


def get_default_loss(metric_name: str) -> str:
    """Return the label of the networks' default loss for numbers, without loading a scorer."""
    return "absolute" if metric_name == MAE.name or "absolute" in metric_name else "rmse"


def _compute_absolute_errors(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.abs(values - labels)


def _compute_squared_errors(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.square(values - labels)


MAE = MeanMetric("mae", _compute_absolute_errors, prefers_median=True, display_name="MAE")
RMSE = MeanMetric(
    "rmse", _compute_squared_errors, np.sqrt, display_name="RMSE", term_title="squared error"
)
POOLED_RMSE = replace(RMSE, name="pooled_rmse", is_pooled=True, display_name="pooled RMSE")
ACCURACY = MeanMetric(
    "accuracy", np.equal, greater_is_better=True, response="classes", term_title="correct steps"
)
METRICS = {metric.name: metric for metric in (MAE, RMSE, POOLED_RMSE, ACCURACY)}
ALWAYS_REPORTED = (MAE, RMSE)  # for numbers, in addition to the task's metric
