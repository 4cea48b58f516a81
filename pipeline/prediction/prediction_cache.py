"""Each model's predictions of a test table, which are cached in its run."""

import contextlib

import numpy as np

from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.evaluation.blending import Members
from vent.pipeline.prediction.loaded_models import LoadedModels, iter_prediction_chunks
from vent.pipeline.runs.run import Run
from vent.runtime.progress import log_info
from vent.storage.files import atomic_write_bytes
from vent.storage.records import explain_read_errors, read_arrays
from vent.tables.sequences import Sequences


def list_unpredicted_models(run: Run, test: Sequences) -> list[int]:
    """Return the predicting models that lack cached predictions of `test` for a required stage."""
    stages = {RAW_PREDICTION, run.get_stage(test.side_input is not None)}
    filenames = [run.get_test_filename(test, stage) for stage in stages]
    return [
        index
        for index in run.predicting_models
        if not all(run.get_model_file(index, filename).exists() for filename in filenames)
    ]


def load_test_predictions(
    run: Run, test: Sequences, model_indices: list[int] | None = None
) -> Members:
    """Return each model's (scored steps, columns) predictions of `test`, using any side input.

    `model_indices` defaults to the run's predicting models. A model is loaded only on a cache miss.
    """
    model_indices = model_indices or run.predicting_models
    stage = run.get_stage(test.side_input is not None)
    filename = run.get_test_filename(test, stage)
    uncached_indices = [
        index for index in model_indices if not run.get_model_file(index, filename).exists()
    ]
    new_predictions = {}
    if uncached_indices:
        new_predictions = _predict_table(run, test, uncached_indices)
    for index, predictions in new_predictions.items():
        with contextlib.suppress(OSError):  # The workspace may be read-only.
            files = run.serialize_test_predictions(index, test, {stage: predictions})
            atomic_write_bytes(run.get_model_directory(index) / filename, files[filename])
    return [
        new_predictions[index]
        if index in new_predictions
        else _read_cached_predictions(run, index, filename, test)
        for index in model_indices
    ]


def _predict_table(run: Run, test: Sequences, model_indices: list[int]) -> dict[int, np.ndarray]:
    """Return the (scored steps, columns) predictions by model index."""
    run.require_models()
    log_info(f"Predicting {test.source} with the saved models of {run.name}.")
    models = LoadedModels(run, model_indices)
    chunk_predictions = [models.predict(chunk) for chunk in iter_prediction_chunks(test)]
    return dict(zip(model_indices, np.concatenate(chunk_predictions, axis=1), strict=True))


def _read_cached_predictions(
    run: Run, model_index: int, filename: str, test: Sequences
) -> np.ndarray:
    recovery_hint = "Delete it, and vent will recompute it."
    if run.is_imported:
        recovery_hint = run.format_recovery_hint(model_index)
    path = run.get_model_file(model_index, filename)
    output_names = run.task.get_output_names(RAW_PREDICTION)
    with explain_read_errors(path, recovery_hint):
        columns = read_arrays(path, *output_names, owner=run.get_owner_tag(model_index))
        predictions = np.stack(list(columns.values()), axis=1)
        return predictions.reshape(test.scored_starts[-1], len(columns))
