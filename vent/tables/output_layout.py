"""Maps each output of a task to its columns in an array of predictions."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np


@dataclass(frozen=True)
class OutputLayout:
    """A number has one prediction column. A class target has a probability column for each class.

    Labels have one column for each output, in which a class is its index.
    """

    class_counts: tuple[int, ...]  # for each output; 0 for a number

    @cached_property
    def slices(self) -> list[slice]:
        """The prediction columns of each output."""
        offsets = accumulate((max(count, 1) for count in self.class_counts), initial=0)
        return [slice(start, stop) for start, stop in pairwise(offsets)]

    @property
    def width(self) -> int:
        """The number of prediction columns."""
        return self.slices[-1].stop

    @property
    def is_single_number(self) -> bool:
        return self.class_counts == (0,)

    @cached_property
    def class_slices(self) -> list[slice]:
        """The probability columns of each class target."""
        pairs = zip(self.slices, self.class_counts, strict=True)
        return [columns for columns, class_count in pairs if class_count]

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the (rows, prediction columns) exact predictions of (rows, outputs) `labels`.

        A class becomes its one-hot vector, and an empty label is NaN in all of its columns.
        `labels` may omit the last outputs.
        """
        if not self.class_slices:
            return labels
        blocks = []
        for values, class_count in zip(labels.T, self.class_counts, strict=False):
            block = values[:, None]
            if class_count:
                block = np.where(np.isnan(block), block, block == np.arange(class_count))
            blocks.append(block)
        return np.hstack(blocks)

    def decode_labels(self, predictions: np.ndarray) -> np.ndarray:
        """Return (rows, outputs) labels: each number, and the index of each most probable class."""
        if not self.class_slices:
            return predictions
        columns = [
            predictions[:, columns].argmax(axis=1) if class_count else predictions[:, columns.start]
            for columns, class_count in zip(self.slices, self.class_counts, strict=True)
        ]
        return np.stack(columns, axis=1, dtype=predictions.dtype)

    def normalize_probabilities(self, predictions: np.ndarray) -> np.ndarray:
        """Return (..., prediction columns) in which each class target's probabilities sum to 1.

        If they are all 0, as a median of one-hot vectors may be, they become equal.
        """
        if not self.class_slices:
            return predictions
        normalized = predictions.copy()
        for columns in self.class_slices:
            probabilities = normalized[..., columns]
            probabilities[~probabilities.any(axis=-1)] = 1
            probabilities /= probabilities.sum(axis=-1, keepdims=True)
        return normalized
