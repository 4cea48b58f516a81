"""Blends predictions, and chooses a blend's weights. These are pure functions of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vent.models.metrics import Metric

METHODS = ("median", "mean", "hill")
CHUNK_STEP_COUNT = 1 << 16  # per median computation, which bounds the memory
HILL_ROUND_COUNT = 20  # The smallest nonzero weight is its reciprocal.
PARTITION_COUNT = 5  # Each partition is scored under weights that were fitted on the others.
MIN_RELATIVE_GAIN = 1e-6  # A smaller improvement is float32 rounding error.

Members = Sequence[np.ndarray] | np.ndarray  # (members, steps, columns)


@dataclass(frozen=True)
class Blend:
    members: list[int]  # indices into the candidates
    weights: list[float] | None = None  # of a mean; None for the median
    # If the weights were cross-fitted, (partitions, members): those fitted without each partition.
    partition_weights: np.ndarray | None = None

    @classmethod
    def create_uniform(cls, members: Sequence[int], method: str) -> "Blend":
        return cls(list(members), get_uniform_weights(len(members), method))

    @property
    def weighted_members(self) -> list[int]:
        if self.weights is None:
            return self.members
        return [member for member, weight in zip(self.members, self.weights, strict=True) if weight]


@dataclass(frozen=True)
class BlendObjective:
    """How a blend of out-of-fold predictions is scored. Each array has a row for each step."""

    metric: Metric
    labels: np.ndarray  # (steps, targets)
    postprocess: Callable[[np.ndarray], np.ndarray]
    partitions: np.ndarray  # (steps,): indices under PARTITION_COUNT
    step_weights: np.ndarray | None = None
    exact_mask: np.ndarray | None = None  # the steps on which `postprocess` ignores the blend

    def compute_final(self, candidates: Members, blend: Blend) -> np.ndarray:
        """Return the final predictions. With `partition_weights`, each step's are held out."""
        members = [candidates[index] for index in blend.members]
        if blend.partition_weights is None:
            return self.postprocess(blend_predictions(members, blend.weights))
        blended = np.empty(members[0].shape)
        for partition, weights in enumerate(blend.partition_weights):
            steps = np.flatnonzero(self.partitions == partition)
            blended[steps] = blend_predictions([member[steps] for member in members], weights)
        return self.postprocess(blended)

    def score(self, candidates: Members, blend: Blend) -> float:
        final = self.compute_final(candidates, blend)
        return self.metric.score(self.labels, final, self.step_weights)


def get_uniform_weights(member_count: int, method: str) -> list[float] | None:
    """Return equal weights that sum to 1, or None for the median."""
    return None if method == "median" else [1 / member_count] * member_count


def blend_predictions(members: Members, weights: Sequence[float] | np.ndarray | None) -> np.ndarray:
    """Return the weighted mean of the members, or without weights their median, as float64."""
    blended = np.zeros(members[0].shape)
    if weights is None and len(members) > 2:
        for start in range(0, len(blended), CHUNK_STEP_COUNT):
            steps = slice(start, start + CHUNK_STEP_COUNT)
            chunk = np.stack([member[steps] for member in members], axis=-1, dtype=np.float64)
            blended[steps] = np.median(chunk, axis=-1, overwrite_input=True)
        return blended
    if weights is None:
        weights = np.ones(len(members))
    for member, weight in zip(members, weights, strict=True):
        blended += np.float64(weight) * member
    return blended / np.sum(weights)


def select_blend(candidates: Members, objective: BlendObjective, method: str) -> Blend:
    """Return the blend of these out-of-fold predictions with the best score, by one of METHODS."""
    if method == "hill":
        return _select_by_hill_climbing(candidates, objective)
    if method == "mean" and objective.metric.response != "values" and len(candidates) > 1:
        return _select_by_bagging(candidates, objective)
    return _select_uniform_blend(candidates, objective, method)


def _select_uniform_blend(candidates: Members, objective: BlendObjective, method: str) -> Blend:
    losses: dict[tuple[int, ...], float] = {}

    def compute_loss(members: list[int]) -> float:
        key = tuple(members)
        if key not in losses:
            score = objective.score(candidates, Blend.create_uniform(members, method))
            losses[key] = _convert_to_loss(objective.metric, score)
        return losses[key]

    return Blend.create_uniform(select_greedily(len(candidates), compute_loss), method)


def select_greedily(candidate_count: int, compute_loss: Callable[[list[int]], float]) -> list[int]:
    """Return the best member and each next best that lowers the loss; or all, if that is better."""
    if candidate_count == 1:
        return [0]
    ranked = sorted(range(candidate_count), key=lambda index: compute_loss([index]))
    selected = ranked[:1]
    for index in ranked[1:]:
        selected = min(selected, [*selected, index], key=compute_loss)
    return min(selected, ranked, key=compute_loss)


def fit_hill_weights(
    members: np.ndarray, labels: np.ndarray, metric: Metric, step_weights: np.ndarray | None
) -> np.ndarray:
    """Return (members,) weights. Each round adds the best member, with replacement.

    `members` is (members, steps, prediction columns). The weights are those of the best round.
    """
    selection_counts = np.zeros(len(members))
    prediction_sum = np.zeros(members[0].shape)
    best_loss = np.inf
    best_weights = np.ones(len(members)) / len(members)
    for member_count in range(1, HILL_ROUND_COUNT + 1):
        losses = []
        for member in members:
            score = metric.score(labels, (prediction_sum + member) / member_count, step_weights)
            losses.append(_convert_to_loss(metric, score))
        best_index = int(np.argmin(losses))
        prediction_sum += members[best_index]
        selection_counts[best_index] += 1
        loss = losses[best_index]
        if loss + MIN_RELATIVE_GAIN * abs(loss) < best_loss:
            best_loss = loss
            best_weights = selection_counts / member_count
    return best_weights


def _convert_to_loss(metric: Metric, score: float) -> float:
    """Return a loss to minimize, in which an undefined score is the worst."""
    return np.inf if np.isnan(score) else metric.to_loss(score)


def _select_by_bagging(candidates: Members, objective: BlendObjective) -> Blend:
    """Select a uniform mean without each partition, and average those selections."""
    partition_weights = np.zeros((PARTITION_COUNT, len(candidates)))
    for partition, weights in enumerate(partition_weights):
        step_weights = objective.partitions != partition
        if objective.step_weights is not None:
            step_weights = step_weights * objective.step_weights
        partial_objective = replace(objective, step_weights=step_weights)
        blend = _select_uniform_blend(candidates, partial_objective, "mean")
        weights[blend.members] = blend.weights
    return _average_partition_weights(partition_weights)


def _average_partition_weights(partition_weights: np.ndarray) -> Blend:
    """Return the blend with the mean of the (partitions, members) weights.

    A metric of classes or of ranks is a step function of the weights, so a single fit ends on a
    chance peak. The mean of several fits does not (bagging, as in Caruana et al., 2004).
    """
    weights = partition_weights.mean(axis=0)
    return Blend(list(range(len(weights))), weights.tolist(), partition_weights)


def _select_by_hill_climbing(candidates: Members, objective: BlendObjective) -> Blend:
    """Fit weights on final predictions: post-processing nearly commutes with a weighted mean."""
    steps = slice(None) if objective.exact_mask is None else ~objective.exact_mask
    labels = objective.labels[steps]
    step_weights = None if objective.step_weights is None else objective.step_weights[steps]
    dtype = np.result_type(*(predictions.dtype for predictions in candidates))
    finals = np.empty((len(candidates), len(labels), candidates[0].shape[1]), dtype)
    for index, predictions in enumerate(candidates):
        finals[index] = objective.postprocess(predictions)[steps]

    def fit_weights(rows: np.ndarray | slice) -> np.ndarray:
        weights = None if step_weights is None else step_weights[rows]
        return fit_hill_weights(finals[:, rows], labels[rows], objective.metric, weights)

    partitions = objective.partitions[steps]
    partition_weights = np.array(
        [fit_weights(partitions != index) for index in range(PARTITION_COUNT)]
    )
    if objective.metric.response != "values":
        return _average_partition_weights(partition_weights)
    return Blend(list(range(len(candidates))), fit_weights(slice(None)).tolist(), partition_weights)
