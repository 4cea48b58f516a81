"""A stored run: its task, its features and its predictions. docs/files.md specifies the format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from vent.features.feature_set import FeatureSet, select_probe
from vent.features.profile import Profile
from vent.features.scaling import Scaling
from vent.models.estimator import (
    RAW_PREDICTION,
    SECOND_STAGE_PREDICTION,
    ModelSpec,
    StagePredictions,
)
from vent.models.recipe import Recipe
from vent.pipeline.recipes.feature_sets import build_feature_set
from vent.pipeline.runs.probe import validate_probe_features
from vent.pipeline.runs.record import FIRST_TASK_FORMAT, FORMAT_VERSION, RECORD_FILENAME, RunRecord
from vent.pipeline.runs.run_directory import (
    FOLDS_FILENAME,
    RunDirectory,
    format_run_recovery_hint,
    serialize_folds,
)
from vent.pipeline.tasks.registry import get_default_task
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.folds import Folds
from vent.runtime.errors import CorruptionError, VentError
from vent.storage.records import (
    convert_to_array,
    explain_read_errors,
    read_record,
    serialize_arrays,
)
from vent.storage.store import Store
from vent.storage.user_code.code import make_directory_reader
from vent.storage.workspace import Workspace
from vent.tables.sequences import Sequences

PROBE_FILENAME = "probe.parquet"  # in the run's directory


@dataclass(frozen=True)
class Run(RunDirectory):
    """The models, folds and predictions that one `cv`, `fit` or import has stored."""

    scoring_task: Task | None = None  # Its metric and `score_weight` override the stored task's.

    @staticmethod
    def open(
        directory: Path, read_file: Callable[[str], bytes] | None = None, origin: str = ""
    ) -> "Run":
        """Return the run in `directory`, without executing any of its stored code.

        For a run in an archive, `read_file` returns the content of a path relative to the run, and
        `origin` describes the location of its code for messages.
        """
        read_file = read_file or make_directory_reader(directory)
        origin = origin or str(directory / "code")
        record_path = directory / RECORD_FILENAME
        recovery_hint = format_run_recovery_hint(directory)
        with explain_read_errors(record_path, recovery_hint):
            fields = read_record(record_path, FORMAT_VERSION)
            try:
                _reject_symlinks(directory)
                run_type = Run
                legacy_formats = get_default_task().legacy_formats
                if legacy_formats and fields["format"] < FIRST_TASK_FORMAT:
                    run_type, fields = legacy_formats.upgrade_run(fields)
                return run_type(directory, RunRecord.parse(fields, read_file, origin))
            except FileNotFoundError as error:
                raise CorruptionError(
                    f"{error.filename} is missing. {recovery_hint}",
                    path=Path(error.filename or record_path),
                ) from None
            except VentError as error:
                raise CorruptionError(
                    f"Cannot open {record_path}: {error}", path=record_path
                ) from None

    def __repr__(self) -> str:
        return f"<Run {self.name}, {self.state}>"

    @cached_property
    def task(self) -> Task:
        stored_task = self.record.task
        return stored_task.with_scoring(self.scoring_task) if self.scoring_task else stored_task

    @property
    def data_fingerprints(self) -> set[str]:
        """The fingerprints of the training data. Runs on the same data have one in common."""
        return set(filter(None, [self.record.data_fingerprint, self.record.rmse_fingerprint]))

    @property
    def used_profile(self) -> Profile:
        """The profile of the columns that the features read."""
        return {name: self.record.profile[name] for name in self.record.columns}

    @property
    def reads_other_columns(self) -> bool:
        """Whether the features may read columns that the task does not name."""
        return bool(self.recipe.code)

    @property
    def has_loadable_code(self) -> bool:
        """Whether all of the stored code, if any, is trusted and loads in this Python version."""
        return all(code.is_loadable for code in self.recipe.code.values())

    @property
    def code_files(self) -> dict[str, bytes]:
        """The files of the user's parts by relative path, as `open` read and validated them."""
        fields = read_record(self.directory / RECORD_FILENAME, FORMAT_VERSION)
        return {
            f"{fields['code'][label]['folder']}/{filename}": content
            for label, code in self.record.stored_code.items()
            for filename, content in code.files.items()
        }

    @cached_property
    def feature_set(self) -> FeatureSet:
        """The recipe's feature set, validated against the run's probe if it has one."""
        feature_set = build_feature_set(self.task, self.recipe, self.record.profile)
        probe_path = self.directory / PROBE_FILENAME
        # A saved predictor omits the probe of built-in features, since a probe is training data.
        is_probe_required = bool(self.recipe.list_user_parts("features"))
        if self.record.has_probe and (is_probe_required or probe_path.exists()):
            validate_probe_features(self, probe_path, feature_set)
        return feature_set

    def with_metric(self, task: Task) -> Self:
        """Return the run, scored by the metric of `task` if that has the same targets.

        A built-in task, which is one with a name, has a fixed metric.
        """
        own_task = self.record.task
        retyped_names = set(task.categorical) ^ set(own_task.categorical)
        has_same_targets = task.targets == own_task.targets and retyped_names.isdisjoint(
            task.targets
        )
        if not has_same_targets or task.name or own_task.name:
            return self
        return replace(self, scoring_task=task)

    def with_recipe(self, recipe: Recipe) -> Self:
        return replace(self, record=replace(self.record, recipe=recipe))

    def with_trust(self, trust_code: bool) -> Self:
        """Return the run with all of its stored code trusted, if `trust_code`."""
        task = self.record.task.with_trust(trust_code)
        record = replace(self.record, recipe=self.recipe.with_trust(trust_code), task=task)
        scoring_task = self.scoring_task and self.scoring_task.with_trust(trust_code)
        return replace(self, record=record, scoring_task=scoring_task)

    def is_trained_on(self, train: Sequences) -> bool:
        return train.has_fingerprint(self.record.data_fingerprint)

    def compute_table_fingerprint(self, sequences: Sequences) -> str:
        """Return a fingerprint of the columns that this run could read when it was created."""
        if self.is_imported:
            return self._compute_columns_fingerprint(sequences, [])
        columns = self.record.visible_columns or self.record.columns
        return self._compute_columns_fingerprint(sequences, columns)

    def describe_missing_columns(self, table: Sequences) -> str | None:
        """Return a message if the features need a column that `table` lacks; otherwise None."""
        missing_columns = [name for name in self.record.columns if name not in table.columns]
        if not missing_columns or self.is_imported or not self.has_loadable_code:
            return None
        try:
            self.feature_set.build_in_memory(select_probe(table), self.record.schema)
        except VentError:
            return f"{table.source} lacks {', '.join(missing_columns)}, which training had"
        return None

    def load_scaling(self) -> Scaling | None:
        """Return the (2, features) scaling; None for a format 1 run without a finished model."""
        return np.array(self.record.scaling)

    def build_model_spec(self, fallback_scaling: Scaling | None = None) -> ModelSpec:
        """Return the spec of the run's models. `fallback_scaling` applies if none is stored.

        The spec has the stored metric, so that a resumed history keeps its columns.
        """
        scaling = self.load_scaling()
        if scaling is None:
            scaling = fallback_scaling
        assert scaling is not None, "a run without stored scaling requires `fallback_scaling`"
        record = self.record
        task = self.task if self.task.metric == record.task.metric else record.task
        return task.build_model_spec(self.recipe, scaling, record.targets, record.models)

    def get_stage(self, has_side_input: bool) -> str:
        """Return the stage whose predictions apply to a table with, or without, a side input."""
        if has_side_input and self.recipe.has_second_stage:
            return SECOND_STAGE_PREDICTION
        return RAW_PREDICTION

    def read_oof_predictions(self, model_index: int, stage: str) -> np.ndarray:
        """Return a fold's predictions at `stage`, of shape (held-out scored steps, columns)."""
        columns = self.read_oof_columns(model_index, *self.task.get_output_names(stage))
        return np.stack(list(columns.values()), axis=1)

    def get_test_filename(self, test: Sequences, stage: str) -> str:
        """Return the name of the file that caches a model's predictions of `test` at `stage`."""
        prefix = "test" if stage == RAW_PREDICTION else stage
        return f"{prefix}-{self._compute_test_fingerprint(test)}.npz"

    def serialize_test_predictions(
        self, model_index: int, test: Sequences, predictions: StagePredictions
    ) -> dict[str, bytes]:
        """Return the content of each stage's cache file, by file name."""
        key_arrays = {
            series.name: convert_to_array(series)
            for series in test.select_scored_columns(self.task.keys)
        }
        owner_tag = self.get_owner_tag(model_index)
        files = {}
        for stage, values in predictions.items():
            # The stage is in the file name, so every file has the raw stage's array names.
            arrays = key_arrays | self._split_prediction_columns({RAW_PREDICTION: values})
            files[self.get_test_filename(test, stage)] = serialize_arrays(arrays, owner_tag)
        return files

    def serialize_oof(
        self, model_index: int, train: Sequences, folds: Folds, predictions: StagePredictions
    ) -> bytes:
        """Return the content of a fold's oof.npz, which has a row for each held-out scored step."""
        task = self.task
        held_out_mask = folds.get_step_folds(train) == model_index
        column_names = [*task.keys, task.sequence, task.group, *task.breakdown_columns]
        arrays = {
            series.name: convert_to_array(series)
            for series in train.select_scored_columns(filter(None, column_names), held_out_mask)
        }
        chunk_positions = [chunk.positions[chunk.scored] for chunk in train.iter_chunks()]
        max_length = train.lengths.max(initial=0)
        position_dtype = np.int16 if max_length <= np.iinfo(np.int16).max else np.int32
        positions = np.concatenate(chunk_positions, dtype=position_dtype)
        arrays[task.make_unique_name("step")] = positions[held_out_mask]
        arrays |= dict(zip(task.outputs, train.labels[held_out_mask].T, strict=True))
        arrays |= self._split_prediction_columns(predictions)
        return serialize_arrays(arrays, self.get_owner_tag(model_index))

    def _compute_columns_fingerprint(self, sequences: Sequences, columns: list[str]) -> str:
        # The data fingerprints of format 3 depended on whether the metric was rmse.
        if self.record.format == 3 and self.record.task.metric == "rmse":
            return sequences.extend_fingerprint(columns, sequences.rmse_fingerprint)
        return sequences.extend_fingerprint(columns, sequences.fingerprint)

    def _compute_test_fingerprint(self, test: Sequences) -> str:
        """Return a fingerprint of every column of `test` that the user's code can read.

        Format 3 hashed only the columns that the code appeared to read. Its cache files stay valid
        if the code is not loadable, since they cannot be recomputed.
        """
        has_format_3_code = self.record.format == 3 and bool(self.recipe.code)
        if self.record.visible_columns or (has_format_3_code and self.has_loadable_code):
            return self._compute_columns_fingerprint(test, test.columns)
        return self.compute_table_fingerprint(test)

    def _split_prediction_columns(self, predictions: StagePredictions) -> dict[str, np.ndarray]:
        """Return one (steps,) array for each stage and output, by its stored name."""
        return {
            name: column
            for stage, values in predictions.items()
            for name, column in zip(self.task.get_output_names(stage), values.T, strict=True)
        }


def open_run_store(workspace: Workspace, task: Task | None = None) -> Store[Run]:
    """Return the store of runs. With a `task`, the runs that it opens use that task's metric."""
    if task is None:
        return Store(workspace.runs, "run", Run.open)
    return Store(workspace.runs, "run", lambda directory: Run.open(directory).with_metric(task))


def serialize_new_run(record: RunRecord, folds: Folds) -> dict[str, bytes]:
    """Return the files of a run without models, by relative path."""
    return record.serialize_files() | {FOLDS_FILENAME: serialize_folds(record, folds)}


def _reject_symlinks(directory: Path) -> None:
    """Raise `CorruptionError` for a symlink through which vent could write outside `directory`."""
    for path in directory.iterdir():
        if path.is_symlink() and (path.is_dir() or path.suffix == ".lock" or not path.exists()):
            raise CorruptionError(
                f"{path} is a symbolic link. Replace it with a copy of its target.", path=path
            )
