"""Converts targets into what a network learns, and its outputs into predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

BOUND_MARGIN = 0.1  # A value may exceed its training range by this fraction of that range.
CONSTANT_TARGET_SCALE = 1e-6  # the scale of a constant target, relative to its value
ABSENT_CLASS_LOGIT = -1e9  # Added to a logit, this gives the class a probability of exactly 0.
MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class TargetCodec:
    """Each model has one codec, fitted on its training targets and stored with the model.

    A number is standardized outside the network, so that float32 loses no digit to an offset. For
    a class target, the network learns probabilities and outputs logits.
    """

    # (2, targets), in the dtype of the arithmetic: the centers and the scales. If the predictions
    # are bounded, two more rows hold their minimum and maximum. A class has scale 1, and center 0
    # or, if the training targets lack it, ABSENT_CLASS_LOGIT.
    statistics: np.ndarray
    class_slices: Sequence[slice] = ()  # the columns of each class target

    @classmethod
    def fit(
        cls,
        columns: Iterable[np.ndarray],
        class_slices: Sequence[slice] = (),
        dtype: str = "float64",
        *,
        is_bounded: bool = False,
    ) -> Self:
        """Fit on each target column's (rows,) values, which are NaN where a label is missing."""
        statistics: list[tuple[float, ...]] = []
        for index, values in enumerate(columns):
            labels = values[~np.isnan(values)].astype(dtype).astype(np.float64)
            if any(target.start <= index < target.stop for target in class_slices):
                center = 0 if labels.any() else ABSENT_CLASS_LOGIT
                statistics.append((center, 1, -MAX_FLOAT32, MAX_FLOAT32))
            else:
                statistics.append(_compute_number_statistics(labels))
        row_count = 4 if is_bounded else 2
        return cls(np.array(statistics, dtype).T[:row_count], class_slices)

    def with_number_scaling(self, scaling: np.ndarray) -> Self:
        """Return a copy whose numbers have the (2, targets) centers and scales `scaling`."""
        statistics = np.vstack([scaling, self.statistics[2:]])
        for columns in self.class_slices:
            statistics[:2, columns] = self.statistics[:2, columns]
        return replace(self, statistics=statistics)

    def encode(self, targets: np.ndarray) -> np.ndarray:
        """Return what a network learns for (..., targets) values, as float32."""
        center, scale = self.statistics[:2]
        encoded = ((targets.astype(center.dtype) - center) / scale).astype(np.float32)
        for columns in self.class_slices:
            encoded[..., columns] = targets[..., columns]
        return encoded

    def decode(self, outputs: Any, array_module: Any = np) -> Any:
        """Return the predictions for a network's outputs, which may omit the last numbers.

        In an exported graph, `array_module` is TensorFlow's numpy, and `outputs` is a tensor.
        """
        center, scale, *bounds = self.statistics[:, : outputs.shape[-1]]
        predictions = outputs * scale + center
        if bounds:
            predictions = array_module.maximum(predictions, bounds[0])
            predictions = array_module.minimum(predictions, bounds[1])
        for columns in self.class_slices:
            logits = predictions[..., columns]
            odds = array_module.exp(logits - array_module.max(logits, axis=-1, keepdims=True))
            probabilities = odds / array_module.sum(odds, axis=-1, keepdims=True)
            before, after = predictions[..., : columns.start], predictions[..., columns.stop :]
            predictions = array_module.concatenate([before, probabilities, after], axis=-1)
        return predictions


def compute_bounds(values: np.ndarray) -> tuple[float, float]:
    """Return the range that a model clips a feature or a target to, from its training `values`."""
    minimum, maximum = float(values.min()), float(values.max())
    margin = BOUND_MARGIN * (maximum - minimum)
    return minimum - margin, maximum + margin


def _compute_number_statistics(labels: np.ndarray) -> tuple[float, float, float, float]:
    """Return the center, the scale, the minimum and the maximum for a number's (rows,) `labels`."""
    if not len(labels):
        labels = np.zeros(1)
    scale = float(labels.std())
    if scale == 0:
        scale = CONSTANT_TARGET_SCALE * abs(labels[0])
    if scale == 0:
        scale = 1.0
    return labels.mean(), scale, *compute_bounds(labels)
