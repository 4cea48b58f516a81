"""Maps the models of a run over an executor, and saves each one."""

import contextlib
import functools
import threading
from collections.abc import Mapping

import numpy as np

from vent.features.cache import load_or_build_features
from vent.features.feature_set import compute_crop
from vent.features.feature_table import Features
from vent.models.events import Checkpoint
from vent.models.persistence import read_checkpoint, serialize_history, write_checkpoint
from vent.models.registry import get_default_preset, get_estimator_type
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.constant_score import CONSTANT_FILENAME, serialize_constant
from vent.pipeline.prediction.prediction_cache import load_test_predictions
from vent.pipeline.prediction.predictor import Predictor
from vent.pipeline.runs.options import RunOptions
from vent.pipeline.runs.run import Run
from vent.pipeline.runs.sources import open_linked_run
from vent.pipeline.training.executors import Executor
from vent.pipeline.training.jobs import Job, TrainedModel, assemble_training_data
from vent.pipeline.validation.schemes import describe_scheme, describe_scheme_mismatch
from vent.runtime.deadline import Deadline
from vent.runtime.display import format_metric_value, pluralize
from vent.runtime.errors import RunError, RunMismatchError, VentError, format_option
from vent.runtime.progress import ProgressCallback, log_info, show_progress
from vent.runtime.threads import map_in_threads
from vent.storage.locks import LockHeldError, acquire_file_lock
from vent.storage.records import serialize_arrays
from vent.tables.sequences import Sequences

FIRST_FLOAT64_FORMAT = 4  # Runs of earlier formats standardized their targets in float32.


class RunTrainer:
    def __init__(
        self,
        run: Run,
        data: Dataset,
        extra: Sequences | None,
        features: Features | None,
        options: RunOptions,
        executor: Executor,
        deadline: Deadline,
    ) -> None:
        """`features` are those of the training table, if the caller has already loaded them."""
        self._run = run
        self._data = data
        self._executor = executor
        self._deadline = deadline
        self._parent = options.parent or open_linked_run(run, run.record.parent, options.trust_code)
        self._teacher = options.teacher or open_linked_run(
            run, run.record.teacher, options.trust_code
        )
        _validate_pseudo_labeled_table(run, data.test)

        feature_set = run.feature_set
        schema = run.record.schema
        if features is None or features.schema != schema:
            features = load_or_build_features(
                data.train, feature_set, schema, data.workspace.features
            )
        # Code that this process has loaded is trusted, which a Ray worker cannot determine itself.
        is_trusted = all(code.is_trusted for code in run.recipe.code.values())
        spec = run.with_trust(is_trusted).build_model_spec(features.scaling)
        self._training_data = assemble_training_data(
            data, spec, feature_set, features, extra=extra, trains_on_test=bool(self._teacher)
        )
        self._step_folds = run.folds.get_step_folds(data.train)
        self._progress_by_model: dict[int, float] = {}
        self._save_lock = threading.Lock()  # A model's files are built in memory, one at a time.

    def train_models(self, model_indices: list[int]) -> None:
        """Train each of these models, except those that another process is training."""
        run = self._run
        self._log_plan()
        self._progress_by_model = dict.fromkeys(model_indices, 0.0)
        concurrency = self._executor.get_concurrency(len(model_indices))
        with show_progress("Training", run.recipe.initial_status) as report_progress:
            train = functools.partial(self._train_unless_locked, report_progress)
            were_unlocked = map_in_threads(train, model_indices, concurrency, self._deadline)
        if not any(were_unlocked):
            indices = ", ".join(map(str, model_indices))
            raise RunError(
                f"Another process is training {run.model_noun} {indices} of run {run.name}. "
                "Wait for it, or stop it first.",
                run_name=run.name,
            )

    def _log_plan(self) -> None:
        run = self._run
        record = run.record
        test = self._data.test
        size = pluralize(record.fold_count, run.model_noun)
        if run.recipe.epoch_count:
            size += f" of {pluralize(run.recipe.epoch_count, 'epoch')}"
        is_accelerated = self._executor.is_accelerated
        device = "an accelerator" if is_accelerated else "the CPU"
        log_info(f"Run {run.name}: {size}, preset {record.preset}, on {device}.")
        if run.has_score:
            log_info(describe_scheme(run.folds.scheme, record.task, record.validation_gap))
        if run.has_score and test is not None:
            folds = run.folds
            mismatch = describe_scheme_mismatch(folds.scheme, folds.count, self._data.train, test)
            if mismatch:
                log_info(f"The score of this run will not hold for the test table: {mismatch}.")
        if record.preset == get_default_preset(is_accelerated=True) and not is_accelerated:
            log_info(f"Preset {record.preset} is sized for a GPU, so this will be slow.")

    def _train_unless_locked(self, report_progress: ProgressCallback, index: int) -> bool:
        """Return false if another process holds this model's lock."""
        run = self._run
        self._deadline.check()
        try:
            with acquire_file_lock(run.get_model_directory(index), wait=False):
                if not run.get_model_directory(index).exists():
                    self._train_model(report_progress, index)
        except LockHeldError:
            self._progress_by_model[index] = 1.0
            log_info(f"Left {run.model_noun} {index} to the process that is training it.")
            return False
        except VentError as error:
            raise error.with_context(
                f"Run {run.name} failed in {run.model_noun} {index}."
            ) from error
        return True

    def _train_model(self, report_progress: ProgressCallback, index: int) -> None:
        run = self._run
        progress = self._progress_by_model
        checkpoint = read_checkpoint(run.get_checkpoint_path(index), run.get_owner_tag(index))
        is_restored = checkpoint is not None
        job = self._build_job(index)
        events = self._executor.train(self._training_data, job, self._deadline, checkpoint)
        with contextlib.closing(events):  # This releases the device at once, also after an error.
            for event in events:
                if isinstance(event, Checkpoint):
                    write_checkpoint(run.get_checkpoint_path(index), event.content)
                elif isinstance(event, TrainedModel):
                    with self._save_lock:
                        self._save_model(index, event)
                elif event.fraction:
                    if is_restored:
                        epoch = self._format_epoch(event.latest_metrics)
                        log_info(f"Resuming {run.model_noun} {index} after {epoch}.")
                    progress[index] = event.fraction
                    fraction = sum(progress.values()) / len(progress)
                    detail = self._format_status(index, event.latest_metrics)
                    report_progress(fraction, detail, is_restored=is_restored)
                    is_restored = False

    def _build_job(self, index: int) -> Job:
        run = self._run
        sequence_count = len(self._training_data.train.features)
        held_out_mask = self._step_folds == index
        score_weights = self._data.train.score_weights
        return Job(
            model_index=index,
            owner=run.get_owner_tag(index),
            seed=run.record.seed,
            training_sequences=run.folds.get_training_indices(index, sequence_count),
            held_out_mask=held_out_mask,
            score_weights=None if score_weights is None else score_weights[held_out_mask],
            training_lengths=run.folds.get_training_lengths(index),
            predicts_test=index in run.predicting_models,
            target_dtype="float32" if run.record.format < FIRST_FLOAT64_FORMAT else "float64",
            initial_weights=self._parent.read_weights(index) if self._parent else None,
            pseudo_labels=self._build_pseudo_labels(index),
        )

    def _build_pseudo_labels(self, index: int) -> tuple[list[np.ndarray], np.ndarray] | None:
        """Return the test table's targets and labels for one model, if the run has a teacher.

        Fold k takes them from the teacher's fold k alone, which never trained on fold k. A run of
        `fit` holds nothing out, so it takes them from all of the teacher's models.
        """
        run = self._run
        data = self._data
        teacher = self._teacher
        if teacher is None:
            return None
        assert data.test is not None
        predictions = load_test_predictions(teacher, data.test, [index] if run.has_score else None)
        predictor = Predictor.from_run(
            teacher.with_metric(data.task), data.post_processor, data.use_side_input, data.workspace
        )
        final = predictor.compute_final(data.test, [predictions])
        targets = run.feature_set.compute_targets(data.test, final)
        labels = data.task.output_layout.decode_labels(final)
        _, cropped_rows = compute_crop(data.test, run.recipe.crop)
        return [values[cropped_rows] for values in targets.values()], labels

    def _save_model(self, index: int, model: TrainedModel) -> None:
        run = self._run
        data = self._data
        predictions = [*model.held_out.values(), *model.test.values()]
        if not all(np.isfinite(values).all() for values in predictions):
            raise RunError("Its predictions after training are not finite.", run_name=run.name)
        files = {"weights.npz": serialize_arrays(model.weights, run.get_owner_tag(index))}
        files |= model.exported_files
        if run.recipe.epoch_count:
            files["history.csv"] = serialize_history(model.history)
        if run.has_score:
            files["oof.npz"] = run.serialize_oof(index, data.train, run.folds, model.held_out)
            files[CONSTANT_FILENAME] = serialize_constant(run, index, data.train)
        if data.test and model.test:
            files |= run.serialize_test_predictions(index, data.test, model.test)
        get_estimator_type(run.recipe).mark_trusted(model.weights)
        run.save_model(index, files)

    def _format_epoch(self, history_row: Mapping[str, float]) -> str:
        return f"epoch {history_row.get('epoch', 0):.0f}/{self._run.recipe.epoch_count}"

    def _format_status(self, index: int, history_row: Mapping[str, float]) -> str:
        """Return the model's name, with its last finished epoch and that epoch's score."""
        metric = self._training_data.spec.metric
        status = f"{self._run.model_noun} {index}"
        if history_row:
            status += f" {self._format_epoch(history_row)}"
        score = history_row.get(f"held_out_{metric.name}")
        if score is not None and not np.isnan(score):
            stage = "raw " if self._run.task.side_input_terms else ""
            status += f", {stage}{metric.title} {format_metric_value(score)}"
        return status


def _validate_pseudo_labeled_table(run: Run, test: Sequences | None) -> None:
    """A run with pseudo-labels resumes only with the test table and side input of its start."""
    link = run.record.teacher
    terms = run.task.side_input_terms
    if link is None:
        return
    if not test or run.compute_table_fingerprint(test) != link.test:
        raise RunMismatchError(
            f"Run {run.name} needs the test table that its pseudo-labels were made for.",
            run_name=run.name,
            fields=["test"],
        )
    if terms and link.has_side_input != (test.side_input is not None):
        preposition = "without" if link.has_side_input else "with"
        raise RunMismatchError(
            f"Run {run.name} made its pseudo-labels {preposition} "
            f"{format_option(terms.disabling_option)}. Resume it the same way.",
            run_name=run.name,
            fields=["side_input"],
        )
