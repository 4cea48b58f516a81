"""The layout of a run's directory, its training state, and access to each model's files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from vent.models.events import History
from vent.models.keras_estimator.recipe import NETWORK_VERSION
from vent.models.persistence import read_checkpoint_history, read_history
from vent.models.recipe import Recipe
from vent.pipeline.runs.record import RunRecord
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.folds import Folds
from vent.runtime.errors import CorruptionError, RunError, format_command
from vent.storage.files import try_remove_file, write_directory
from vent.storage.records import (
    OwnershipError,
    explain_read_errors,
    read_arrays,
    serialize_arrays,
    serialize_record,
)

# File names of the stored format (docs/files.md). All but the first are in a model's directory.
FOLDS_FILENAME = "folds.npz"
OWNER_MARKER_FILENAME = "fold.json"
WEIGHTS_FILENAME = "weights.npz"
HISTORY_FILENAME = "history.csv"
OOF_FILENAME = "oof.npz"


@dataclass(frozen=True)
class RunDirectory:
    """The storage layer of `Run`. A model is finished exactly when its subdirectory exists."""

    directory: Path
    record: RunRecord

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def recipe(self) -> Recipe:
        return self.record.recipe

    @property
    def is_imported(self) -> bool:
        return self.record.kind == "import"

    @property
    def model_noun(self) -> str:
        return "fold" if self.record.kind == "cv" else "model"

    @property
    def finished_models(self) -> list[int]:
        """The indices of the finished models."""
        model_indices = range(self.record.models)
        return [index for index in model_indices if self.get_model_directory(index).is_dir()]

    @property
    def finished_folds(self) -> list[int]:
        """`finished_models` without the final model of forward folds, which holds nothing out."""
        return [index for index in self.finished_models if index < self.record.fold_count]

    @property
    def predicting_models(self) -> list[int]:
        """The indices of the models that predict new tables.

        With forward folds, only the final model has trained on the latest labels.
        """
        if self.record.is_forward:
            return [self.record.models - 1]
        return list(range(self.record.models))

    @property
    def finished(self) -> bool:
        return len(self.finished_models) == self.record.models

    @property
    def is_corrupt(self) -> bool:
        """Whether an imported run lacks its model directory, which cannot be retrained."""
        return self.is_imported and not self.finished

    @property
    def state(self) -> str:
        if self.is_corrupt:
            return "damaged"
        if self.finished:
            return "finished"
        return f"unfinished ({len(self.finished_models)}/{self.record.models})"

    @property
    def has_score(self) -> bool:
        """Whether the finished run has out-of-fold predictions."""
        if self.is_imported:
            return (self.get_model_directory(0) / OOF_FILENAME).exists()
        return self.record.kind == "cv"

    @cached_property
    def folds(self) -> Folds:
        path = self.directory / FOLDS_FILENAME
        with explain_read_errors(path, format_run_recovery_hint(self.directory)):
            arrays = read_arrays(path, owner=self.record.key)
            array_names = _get_fold_array_names(self.record.task)
            return Folds(
                **{field: arrays[name] for field, name in array_names.items() if name in arrays}
            )

    def require_not_corrupt(self) -> None:
        """Raise `CorruptionError` if `is_corrupt`."""
        if self.is_corrupt:
            path = self.get_model_directory(0)
            raise CorruptionError(
                f"Run {self.name} is damaged: {path} is missing. {self.format_recovery_hint(0)}",
                path=path,
            )

    def require_finished(self) -> None:
        """Raise `RunError` unless every model is trained."""
        self.require_not_corrupt()
        if not self.finished:
            raise RunError(
                f"Run {self.name} is unfinished: {len(self.finished_models)} of "
                f"{self.record.models} models are trained. Resume it with "
                f"{format_command(self.record.kind, name=self.name)}.",
                run_name=self.name,
            )

    def require_models(self) -> None:
        """Raise `RunError` unless the run is finished and its models can be loaded."""
        self.require_finished()
        if self.is_imported:
            raise RunError(
                f"Run {self.name} holds imported predictions and no model, so it cannot predict "
                "other rows than those it was imported for.",
                run_name=self.name,
            )
        self.require_same_network_version()

    def require_same_network_version(self) -> None:
        """Raise `RunError` unless the record's `network_version` is `NETWORK_VERSION`."""
        if self.record.network_version != NETWORK_VERSION:
            raise RunError(
                f"Run {self.name} was trained with another version of the built-in networks "
                f"({self.record.network_version}; this vent has {NETWORK_VERSION}). Use the "
                "version of vent that trained it, or start a new run."
                f"{self.record.describe_library_changes()}",
                run_name=self.name,
            )

    def get_model_directory(self, model_index: int) -> Path:
        return self.directory / f"fold-{model_index}"

    def get_checkpoint_path(self, model_index: int) -> Path:
        return self.directory / "checkpoints" / f"{model_index}.npz"

    def get_owner_tag(self, model_index: int) -> str:
        """Return the zip comment that identifies the .npz files of a model."""
        return f"{self.record.key} {model_index}"

    def format_recovery_hint(self, model_index: int) -> str:
        """Return the instructions for replacing a model's corrupt file."""
        if self.is_imported:
            return f"Delete {self.directory}, and import the predictions again."
        return (
            f"Restore it from a copy, or delete {self.get_model_directory(model_index)} and run "
            f"{format_command(self.record.kind, name=self.name)} to train that model again."
        )

    def owns_model(self, model_index: int) -> bool:
        """Return whether a model's directory was written for this run and `model_index`."""
        path = self.get_model_directory(model_index) / OWNER_MARKER_FILENAME
        if not path.exists():
            return False
        return json.loads(path.read_bytes()) == self._build_owner_marker(model_index)

    def get_model_file(self, model_index: int, filename: str) -> Path:
        """Return the path of a finished model's file, or raise unless `owns_model`."""
        model_directory = self.get_model_directory(model_index)
        with explain_read_errors(model_directory, self.format_recovery_hint(model_index)):
            if not self.owns_model(model_index):
                raise OwnershipError
        return model_directory / filename

    def read_history(self, model_index: int) -> History:
        """Return one row for each completed epoch. An unfinished model's are in its checkpoint."""
        epoch_count = self.recipe.epoch_count
        if not epoch_count:
            return []
        if not self.get_model_directory(model_index).is_dir():
            return read_checkpoint_history(self.get_checkpoint_path(model_index))
        path = self.get_model_file(model_index, HISTORY_FILENAME)
        with explain_read_errors(path, self.format_recovery_hint(model_index)):
            history = read_history(path)
            if len(history) != epoch_count:
                raise ValueError(f"the history has {len(history)} rows; expected {epoch_count}")
            if "seconds" not in history[0]:
                raise ValueError("the history has no column `seconds`")
        return history

    def read_model_arrays(
        self, model_index: int, filename: str, *array_names: str
    ) -> dict[str, np.ndarray]:
        """Return the arrays `array_names` of a model's .npz file, or all if none is named."""
        path = self.get_model_file(model_index, filename)
        with explain_read_errors(path, self.format_recovery_hint(model_index)):
            return read_arrays(path, *array_names, owner=self.get_owner_tag(model_index))

    def read_weights(self, model_index: int) -> dict[str, np.ndarray]:
        return self.read_model_arrays(model_index, WEIGHTS_FILENAME)

    def read_oof_columns(self, model_index: int, *columns: str) -> dict[str, np.ndarray]:
        """Return `columns` of a fold's oof.npz, each of shape (held-out scored steps,)."""
        return self.read_model_arrays(model_index, OOF_FILENAME, *columns)

    def list_predictor_filenames(self, model_index: int) -> list[str]:
        """Return the names of the files in a model's directory that prediction requires."""
        return [OWNER_MARKER_FILENAME, WEIGHTS_FILENAME]

    def add_owner_marker(self, model_index: int, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return `files` with the marker file that `owns_model` verifies."""
        marker = serialize_record(self._build_owner_marker(model_index))
        return {**files, OWNER_MARKER_FILENAME: marker}

    def save_model(self, model_index: int, files: Mapping[str, bytes]) -> None:
        """Write a model's directory atomically, and remove its checkpoint."""
        model_directory = self.get_model_directory(model_index)
        write_directory(model_directory, self.add_owner_marker(model_index, files))
        try_remove_file(self.get_checkpoint_path(model_index))

    def _build_owner_marker(self, model_index: int) -> dict[str, object]:
        return {"key": self.record.key, "fold": model_index}


def serialize_folds(record: RunRecord, folds: Folds) -> bytes:
    """Return the content of a run's folds.npz."""
    array_names = _get_fold_array_names(record.task)
    arrays = {
        array_names[field]: values for field, values in vars(folds).items() if values is not None
    }
    return serialize_arrays(arrays, record.key)


def format_run_recovery_hint(directory: Path) -> str:
    """Return the instructions for replacing a corrupt file of the whole run."""
    return f"Restore it from a copy, or delete {directory} and train the run again."


def _get_fold_array_names(task: Task) -> dict[str, str]:
    """Return the array name in folds.npz of each field of `Folds`."""
    array_names = {"ids": task.sequence or "sequence"}
    for field in ("fold", "barred", "steps", "training_lengths"):
        array_names[field] = task.make_unique_name(field)
    return array_names
