"""Recovers the cost of each pair of a true and a predicted class from an opaque loss function.

If a loss is a mean or a sum of such costs, the class of least expected cost minimizes it, which
the most probable class does not. The costs depend on the function alone, and on no label.
"""

import functools
from collections.abc import Callable

import numpy as np

PROBE_STEP_COUNT = 16  # the steps that vary between two calls of the function
TRIAL_COUNT = 4  # random probes that the costs must reproduce
RELATIVE_TOLERANCE = 1e-5  # of the costs' range; it allows for a function that sums in float32


def derive_class_costs(
    compute_loss: Callable[[np.ndarray, np.ndarray], float], class_count: int
) -> np.ndarray | None:
    """Return (true classes, predicted classes) costs; None unless the loss is additive over steps.

    The costs are known up to an offset and a positive factor, which affect no decision.
    `compute_loss` takes (steps,) true and predicted class indices, and may return NaN.
    """
    # Each probe also has one correct step of each class, so that the function sees all of them.
    all_classes = np.arange(class_count)

    def probe(true_indices: np.ndarray, predicted_indices: np.ndarray) -> float:
        return compute_loss(
            np.append(all_classes, true_indices), np.append(all_classes, predicted_indices)
        )

    @functools.cache
    def probe_pair(true_index: int, predicted_index: int) -> float:
        return probe(*np.repeat([[true_index], [predicted_index]], PROBE_STEP_COUNT, axis=1))

    rng = np.random.default_rng(0)
    for pairs in rng.integers(class_count, size=(TRIAL_COUNT, PROBE_STEP_COUNT, 2)):
        pair_costs = [probe_pair(*pair) for pair in pairs.tolist()]
        deviation = abs(probe(*pairs.T) - np.mean(pair_costs))
        if not deviation <= RELATIVE_TOLERANCE * np.ptp(pair_costs):  # NaN also fails this.
            return None
    costs = np.vectorize(probe_pair, otypes=[float])(all_classes[:, None], all_classes)
    return costs if np.isfinite(costs).all() else None
