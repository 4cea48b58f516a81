"""The base class of row-by-row estimators: one model for each output, and chunked prediction."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Self

import numpy as np

from vent.features.batches import Batches
from vent.features.column_file import release_pages
from vent.models.estimator import Estimator, TrainingSplit
from vent.models.recipe import Recipe
from vent.runtime.hardware import get_prediction_concurrency
from vent.tables.sequences import Sequences

CHUNK_CELL_COUNT = 1 << 22  # feature values that are gathered at a time
MIN_THREADED_ROW_COUNT = 64  # Starting the threads takes longer than predicting fewer rows.
WINDOW_LENGTH = 128  # of the segments of long sequences that `vent importance` shuffles
MAX_CONTEXT_LENGTH = 24  # the steps beside a held-out block that are excluded from training
# A pseudo-label becomes one example for each class, except for classes less probable than this.
MIN_CLASS_PROBABILITY = 1e-3


@dataclass(frozen=True)
class Examples:
    """The training examples of one output. Each array is (examples,)."""

    rows: np.ndarray  # ascending; a row with class probabilities occurs once for each class
    labels: np.ndarray  # numbers, or class indices
    weights: np.ndarray  # positive, with a mean of 1
    class_count: int  # 0 for a number

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indexer: np.ndarray) -> Self:
        return replace(
            self,
            rows=self.rows[indexer],
            labels=self.labels[indexer],
            weights=self.weights[indexer],
        )


class RowEstimator[OutputModel](Estimator[list[OutputModel]]):
    """A model is a list, with one `OutputModel` for each of the task's outputs."""

    reads_windows = False

    @abstractmethod
    def predict_output(
        self, model: OutputModel, features: np.ndarray, class_count: int
    ) -> np.ndarray:
        """Return one output's (rows, prediction columns) for (rows, features), unscaled."""

    def predict_matrix(self, model: list[OutputModel], features: np.ndarray) -> np.ndarray:
        """Return (rows, prediction columns) for the (rows, features) float32 unscaled features."""
        class_counts = self.spec.table_schema.output_layout.class_counts
        return np.hstack(
            [
                self.predict_output(output_model, features, class_count)
                for output_model, class_count in zip(model, class_counts, strict=True)
            ]
        )

    def predict(
        self, models: Sequence[list[OutputModel]], batches: Batches, rows: np.ndarray
    ) -> np.ndarray:
        width = self.spec.table_schema.output_layout.width
        predictions = np.empty((len(models), len(rows), width))
        with ThreadPoolExecutor(get_prediction_concurrency(accelerated=False)) as executor:
            for chunk, features in iter_feature_chunks(batches, rows):
                map_models = executor.map if len(rows) > MIN_THREADED_ROW_COUNT else map
                results = map_models(self.predict_matrix, models, repeat(features))
                predictions[:, chunk] = list(results)
        return predictions

    def iter_examples(self, split: TrainingSplit) -> Iterator[Examples]:
        """Yield the labeled training examples of each output."""
        layout = self.spec.table_schema.output_layout
        rows = np.flatnonzero(split.row_weights)
        targets = split.batches.get_targets(rows)
        for columns, class_count in zip(layout.slices, layout.class_counts, strict=True):
            values = targets[:, columns]
            if class_count:
                indices, labels = np.nonzero(values >= MIN_CLASS_PROBABILITY)
                weights = values[indices, labels].astype(np.float64)
            else:
                indices = np.flatnonzero(~np.isnan(values))
                labels = values[indices, 0]
                weights = np.ones(len(indices))
            weights *= split.row_weights[rows[indices]]
            if len(weights):
                yield Examples(rows[indices], labels, weights / weights.mean(), class_count)
            else:  # An output without a label predicts 0, or its first class.
                yield Examples(rows[:1], np.zeros(1, labels.dtype), np.ones(1), class_count)


def build_row_recipe[RecipeType: Recipe](
    recipe_type: type[RecipeType], train: Sequences
) -> RecipeType:
    """Return a recipe whose features give each row its context."""
    context = min(MAX_CONTEXT_LENGTH, int(train.lengths.max()) // 20)
    return recipe_type(features=("inputs", "context"), window=WINDOW_LENGTH, context=context)


def iter_feature_chunks(batches: Batches, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield consecutive slices of `rows`, with their (rows, features) values."""
    chunk_length = max(CHUNK_CELL_COUNT // len(batches.features.names), 1)
    for start in range(0, len(rows), chunk_length):
        chunk = slice(start, start + chunk_length)
        yield chunk, batches.get_features(rows[chunk])
        if len(rows) > chunk_length:
            release_pages(batches.features.columns[0])


def read_feature_matrix(batches: Batches, rows: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Return the (rows, features) values, without making the whole table resident."""
    matrix: np.ndarray = np.empty((len(rows), len(batches.features.names)), dtype)
    for chunk, features in iter_feature_chunks(batches, rows):
        matrix[chunk] = features
    return matrix
