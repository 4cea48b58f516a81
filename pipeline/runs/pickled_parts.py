"""Replaces the parts that another Python version pickled with objects that the user passes."""

import uuid
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.prediction.loaded_models import LoadedModels, iter_prediction_chunks
from vent.pipeline.prediction.prediction_cache import load_test_predictions
from vent.pipeline.runs.record import FORMAT_VERSION, RECORD_FILENAME
from vent.pipeline.runs.run import Run
from vent.runtime.errors import RunError, RunMismatchError, UserCodeError, VentError, format_option
from vent.runtime.progress import log_info
from vent.storage.files import atomic_write_bytes, write_directory
from vent.storage.locks import acquire_file_lock
from vent.storage.records import read_record, serialize_record
from vent.storage.user_code.code import PYTHON_VERSION, UserCode
from vent.tables.sequences import Sequences

# The maximum difference between two predictions, as a fraction of the labels' standard deviation.
FLOAT32_TOLERANCE = 1e-3  # allows for other library versions and devices
BFLOAT16_TOLERANCE = 2**-5  # bfloat16 has 8 significant bits
# The additional tolerance relative to a prediction: a few float32 roundings.
RELATIVE_TOLERANCE = 4 * np.finfo(np.float32).eps


def substitute_pickled_parts(run: Run, passed_code: dict[str, UserCode]) -> Run:
    """Return `run` with `passed_code` for the parts that this Python version cannot load."""
    replacements = _find_replacements(run, passed_code)
    return run.with_recipe(replace(run.recipe, code=run.recipe.code | replacements))


def restore_pickled_parts(run: Run, passed_code: dict[str, UserCode], data: Dataset) -> Run:
    """Store the substituted parts in the run, and return the updated run.

    Raises a `VentError`, and modifies no file, unless they reproduce the stored predictions.
    """
    replacements = _find_replacements(run, passed_code)
    if not replacements:
        return run
    restored_run = substitute_pickled_parts(run, passed_code)
    subject = f"{', '.join(replacements)} in run {run.name}"
    try:
        for label in run.recipe.list_user_parts("loss", "augment"):
            if label in replacements:
                _require_same_source(label, run.recipe.code[label], replacements[label])
        _require_same_predictions(restored_run, data)
    except VentError as error:
        context = f"Cannot restore {subject}, which is unchanged."
        raise error.with_context(context) from error.__cause__
    _write_parts(run, replacements)
    log_info(f"Restored {subject} for Python {PYTHON_VERSION}: its predictions are the same.")
    return restored_run


def _find_replacements(run: Run, passed_code: dict[str, UserCode]) -> dict[str, UserCode]:
    """Return the items of `passed_code` whose stored part another Python version pickled."""
    return {
        label: passed_code[label]
        for label, stored_code in run.recipe.code.items()
        if stored_code.python not in ("", PYTHON_VERSION) and label in passed_code
    }


def _require_same_source(label: str, stored_code: UserCode, passed_code: UserCode) -> None:
    """Raise `UserCodeError` if the source of a training-only part has changed.

    No prediction depends on such a part, so predictions cannot verify it.
    """
    stored_lines = _get_normalized_source_lines(stored_code)
    passed_lines = _get_normalized_source_lines(passed_code)
    # The source of a lambda is its entire enclosing statement, so it is not comparable.
    if stored_code.name == "lambda" or not stored_lines or not passed_lines:
        log_info(
            f"{stored_code.name} is unverified: it has no source to compare, and no prediction "
            "depends on it."
        )
    elif stored_lines != passed_lines:
        raise UserCodeError(
            f"The source of {stored_code.name} differs from its source.txt in "
            f"{stored_code.origin}, so it may not reproduce the run. Pass the original.",
            part=label,
        )


def _get_normalized_source_lines(code: UserCode) -> set[bytes]:
    """Return the non-blank lines of a pickled part's source, without whitespace."""
    lines = code.files.get("source.txt", b"").splitlines()
    return {b"".join(line.split()) for line in lines if line.strip()}


def _require_same_predictions(run: Run, data: Dataset) -> None:
    """Raise `RunError` unless `run` has stored predictions of `data`, and reproduces them."""
    fraction = BFLOAT16_TOLERANCE if getattr(run.recipe, "bfloat16", False) else FLOAT32_TOLERANCE
    targets = run.task.output_layout.encode_labels(data.train.labels)
    absolute_tolerance = fraction * np.nanstd(targets, axis=0)
    compared_count = 0
    for expected, actual in _iter_prediction_pairs(run, data):
        if not np.allclose(actual, expected, rtol=RELATIVE_TOLERANCE, atol=absolute_tolerance):
            raise RunMismatchError(
                "The passed objects do not reproduce its stored predictions, which differ by up "
                f"to {np.abs(actual - expected).max():.4g}. Pass the original objects.",
                run_name=run.name,
                fields=["code"],
            )
        compared_count += len(expected)
    if not compared_count:
        raise RunError(
            "It has no stored predictions of these tables to check the passed objects against. "
            f"Use the Python version that started it, or choose another {format_option('--name')}.",
            run_name=run.name,
        )


def _iter_prediction_pairs(run: Run, data: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each finished model's stored and recomputed predictions, (scored steps, columns)."""
    for model_index in run.finished_models:
        if run.has_score:
            sequences, step_mask = _select_held_out_sequences(run, data.train, model_index)
            expected = run.read_oof_predictions(model_index, RAW_PREDICTION)
        elif data.test and _has_test_predictions(run, data.test, model_index):
            sequences = data.test
            expected = load_test_predictions(run, sequences.without_side_input(), [model_index])[0]
            step_mask = np.ones(len(expected), bool)
        else:
            continue
        if len(expected):
            models = LoadedModels(run, [model_index])
            chunks = iter_prediction_chunks(sequences.without_side_input())
            predictions = np.concatenate([models.predict(chunk) for chunk in chunks], axis=1)
            yield expected, predictions[0, step_mask]


def _select_held_out_sequences(
    run: Run, train: Sequences, fold_index: int
) -> tuple[Sequences, np.ndarray]:
    """Return the sequences with a step in the fold, and the (scored steps,) mask of those steps."""
    held_out_mask = run.folds.get_step_folds(train) == fold_index
    step_sequence_indices = np.arange(len(train)).repeat(np.diff(train.scored_starts))
    held_out_indices = np.unique(step_sequence_indices[held_out_mask])
    step_mask = held_out_mask[np.isin(step_sequence_indices, held_out_indices)]
    return train.take(held_out_indices), step_mask


def _has_test_predictions(run: Run, test: Sequences, model_index: int) -> bool:
    return run.get_model_file(model_index, run.get_test_filename(test, RAW_PREDICTION)).exists()


def _write_parts(run: Run, replacements: dict[str, UserCode]) -> None:
    """Write the parts' files, and then update their entries in run.json, and no other field."""
    record_path = run.directory / RECORD_FILENAME
    with acquire_file_lock(run.directory):
        fields = read_record(record_path, FORMAT_VERSION)
        for label, code in replacements.items():
            code_directory = f"code/{uuid.uuid4().hex[:8]}"
            write_directory(run.directory / code_directory, code.files)
            fields["code"][label] = code.to_record(code_directory)
        atomic_write_bytes(record_path, serialize_record(fields))
