"""A run's trained models, loaded into memory for repeated prediction."""

from collections.abc import Iterator

import numpy as np

from vent.features.batches import PREDICTION_BLOCK_SIZE, Batches
from vent.features.cache import get_chunk_row_count
from vent.models.estimator import ModelSpec
from vent.models.events import WeightShapeError
from vent.models.registry import get_estimator_type
from vent.pipeline.runs.run import Run
from vent.runtime.errors import RunError
from vent.runtime.progress import show_progress
from vent.tables.sequences import Sequences


class LoadedModels:
    def __init__(self, run: Run, model_indices: list[int], spec: ModelSpec | None = None) -> None:
        """`spec` defaults to the run's own. Raises `RunError` if the weights do not fit it."""
        run.require_same_network_version()
        self._run = run
        if spec is None:
            run.feature_set  # noqa: B018  (This validates the features before any model loads.)
            spec = run.build_model_spec()
        self.estimator = get_estimator_type(spec.recipe)(spec)
        self.models = []
        for index in model_indices:
            try:
                self.models.append(self.estimator.load(run.read_weights(index)))
            except WeightShapeError as error:
                raise RunError(
                    f"The weights in {run.get_model_directory(index)} are damaged, or do not fit "
                    f"this model: {error}.{run.record.describe_library_changes()}",
                    run_name=run.name,
                ) from None

    def build_batches(self, sequences: Sequences) -> Batches:
        run = self._run
        features = run.feature_set.build_in_memory(sequences, run.record.schema)
        return run.task.build_batches(run.recipe, features, sequences)

    def predict(self, sequences: Sequences) -> np.ndarray:
        """Return (models, scored steps, prediction columns), using the sequences' side input."""
        if self.estimator.reads_windows:  # Other batches would change the low-order bits.
            return self._predict_chunk(sequences)
        chunks = sequences.iter_chunks(get_chunk_row_count(len(self._run.record.schema.names)))
        return np.concatenate([self._predict_chunk(chunk) for chunk in chunks], axis=1)

    def _predict_chunk(self, sequences: Sequences) -> np.ndarray:
        batches = self.build_batches(sequences)
        rows = batches.get_scored_rows()
        if not len(rows):
            width = sequences.table_schema.output_layout.width
            return np.zeros((len(self.models), 0, width), np.float32)
        return self.estimator.predict(self.models, batches, rows)


def iter_prediction_chunks(sequences: Sequences) -> Iterator[Sequences]:
    """Yield the sequences in chunks, and show a progress bar."""
    with show_progress("Predicting") as report_progress:
        for start in range(0, len(sequences), PREDICTION_BLOCK_SIZE):
            yield sequences.take(slice(start, start + PREDICTION_BLOCK_SIZE))
            report_progress(min((start + PREDICTION_BLOCK_SIZE) / len(sequences), 1))
