"""Exports a run's predictions as tables, and imports external predictions as a run."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from vent.models.estimator import RAW_PREDICTION
from vent.models.imported import ImportedRecipe
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.datasets.files import list_reserved_paths
from vent.pipeline.datasets.simulated import is_simulated
from vent.pipeline.evaluation.blending import blend_predictions, get_uniform_weights
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, load_oof
from vent.pipeline.evaluation.run_scores import score_run
from vent.pipeline.prediction.prediction_cache import list_unpredicted_models, load_test_predictions
from vent.pipeline.prediction.predictor import Predictor
from vent.pipeline.prediction.submission import build_submission
from vent.pipeline.project import Project
from vent.pipeline.runs.record import Provenance, RunRecord
from vent.pipeline.runs.run import Run, open_run_store, serialize_new_run
from vent.pipeline.tasks.class_selection import add_selected_classes, get_class_column_names
from vent.pipeline.tasks.post_processor import ImportInspection, PostProcessor
from vent.pipeline.tasks.task import Task
from vent.pipeline.training.result import TrainingResult
from vent.pipeline.validation.distribution_shift import (
    find_shift,
    report_unseen_values,
    require_same_units,
)
from vent.pipeline.validation.folds import NO_FOLD, Folds, build_empty_folds
from vent.pipeline.validation.reweighting import compute_stratum_weights
from vent.pipeline.validation.schemes import needs_forward_folds
from vent.runtime.errors import ArgumentError, RunError, format_option
from vent.storage.files import try_remove_file
from vent.storage.fingerprints import compute_checksum, compute_fingerprint
from vent.storage.outputs import check_output_path, make_table_format
from vent.storage.store import validate_name
from vent.storage.usage_locks import acquire_shared_lock
from vent.submissions.eligibility import require_usable
from vent.submissions.errors import LabelsAsPredictionsError, MissingRowsError
from vent.submissions.prediction_arrays import are_labels, is_array
from vent.submissions.prediction_columns import EXTRA_LABELS_COLUMN
from vent.submissions.predictions import PredictionSource, read_predictions, write_table
from vent.submissions.sample_tables import restore_task_columns
from vent.tables import get_table_name, read_header, select_column
from vent.tables.sequences import Sequences
from vent.tables.series import replace_nan_with_null

MAX_MISSING_FRACTION = 0.5  # Imported forward folds must hold out at least half of the steps.


def export_predictions(
    project: Project, run: Run, output_directory: Path, *, trust_units: bool
) -> list[Path]:
    """Replace the export in `output_directory` with that of `run`, and return the files' paths."""
    run.require_not_corrupt()
    project = project.with_task(run.task)
    columns_by_filename = _get_export_columns(run.task)
    protected_paths = _list_protected_paths(project)
    for filename, names in columns_by_filename.items():
        table_format = make_table_format(*names, optional_column=EXTRA_LABELS_COLUMN)
        check_output_path(
            output_directory / filename, table_format, protected_paths, project.workspace
        )
    with acquire_shared_lock(run.directory):
        frames = _build_export_frames(project, run, trust_units)
    if not frames:
        raise RunError(
            f"Run {run.name} has no out-of-fold predictions, so its export needs a test table.",
            run_name=run.name,
        )

    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output_directory) as temp_directory:
        for filename, frame in frames.items():
            frame = frame.select(map(select_column, columns_by_filename[filename]))
            frame = replace_nan_with_null(frame).cast({pl.Float32: pl.Float64})
            if run.record.provenance.has_extra_labels and filename != "folds.csv":
                frame = frame.with_columns(pl.lit(True).alias(EXTRA_LABELS_COLUMN))
            try:
                write_table(frame, Path(temp_directory, filename))
            except OSError as error:
                output_path = str(output_directory / filename)
                raise OSError(error.errno, error.strerror, output_path) from None
        # All old files are removed before any is replaced, so a failure cannot mix two exports.
        for filename in columns_by_filename:
            try_remove_file(output_directory / filename)
        return [Path(temp_directory, name).replace(output_directory / name) for name in frames]


def import_predictions(
    project: Project,
    run_name: str,
    oof_source: PredictionSource | None,
    test_source: PredictionSource | None,
    column: str | None,
) -> TrainingResult:
    """Store external out-of-fold predictions, test predictions or both as the run `run_name`."""
    store = open_run_store(project.workspace)
    run_name = validate_name(run_name)
    if oof_source is None and test_source is None:
        raise ArgumentError(
            f"An import needs {format_option('--oof')}, {format_option('--test')} or both.",
            argument="oof",
        )
    dataset = project.load_dataset("skipped" if test_source is None else "required")
    oof_predictions = None
    if oof_source is not None:
        oof_predictions = _read_oof_predictions(project, dataset, oof_source, column)
    test_predictions = None
    if test_source is not None and dataset.test:
        if not is_array(test_source):
            test_source = restore_task_columns(test_source, project)
        test_predictions = read_predictions(
            test_source, dataset.test, column, is_selector_optional=oof_source is not None
        )

    folds = _build_import_folds(dataset.train, oof_predictions)
    has_extra_labels = any(map(_has_extra_labels_column, (oof_source, test_source)))
    record = _build_import_record(
        dataset, folds, oof_predictions, test_predictions, has_extra_labels
    )
    model_files = _serialize_predictions(
        Run(store.directory / run_name, record), dataset, folds, oof_predictions, test_predictions
    )
    run = store.create(run_name, model_files | serialize_new_run(record, folds))
    run.require_not_corrupt()
    if run.record.key != record.key:
        raise RunError(
            f"A different run named {run_name} exists. Choose another name.", run_name=run_name
        )
    return TrainingResult(run, score_run(project, run), False, project)


def _get_export_columns(task: Task) -> dict[str, list[str]]:
    """Return the column names of each file of an export, by filename."""
    id_names = list(dict.fromkeys(filter(None, [*task.keys, task.sequence])))
    fold_name = task.make_unique_name("fold")
    prediction_names = task.get_output_names(RAW_PREDICTION)
    prediction_names += task.get_output_names(FINAL_PREDICTION)
    prediction_names += get_class_column_names(task, FINAL_PREDICTION).values()
    test_id_names = id_names if task.is_positional else task.keys
    return {
        "oof.csv": [*id_names, fold_name, *task.outputs, *prediction_names],
        "test.csv": [*test_id_names, *prediction_names],
        "folds.csv": [task.sequence or "sequence", fold_name],
    }


def _list_protected_paths(project: Project) -> list[Path]:
    """Return the paths of the project's tables, and the reserved paths in their directories."""
    tables = [project.find_table("train"), project.find_table("test")]
    table_paths = [Path(table).expanduser() for table in tables if isinstance(table, Path | str)]
    reserved_paths = [path for table in table_paths for path in list_reserved_paths(table.parent)]
    return table_paths + reserved_paths


def _build_export_frames(project: Project, run: Run, trust_units: bool) -> dict[str, pl.DataFrame]:
    """Return the tables that `run` can export, by filename."""
    task = run.task
    dataset = project.load_dataset("optional", other_columns=run.reads_other_columns)
    if run.is_imported and dataset.test and list_unpredicted_models(run, dataset.test):
        dataset = replace(dataset, test=None)
    require_usable(run, dataset)
    frames = {}
    if run.has_score:
        oof_frame = load_oof(run, project).to_table()
        frames["oof.csv"] = oof_frame.sort(map(select_column, task.keys))
    test = dataset.test
    if test:
        profile = dataset.build_profile(run.record.columns)
        require_same_units(find_shift(task, profile, dataset.clock, test), test, trust_units)
        report_unseen_values(profile, test)
        is_test_simulated = is_simulated(project.find_table("test"))
        frames["test.csv"] = _build_test_frame(run, dataset, test, is_test_simulated)
    if run.record.kind == "cv" and not run.folds.splits_sequences:
        id_name, fold_name = _get_export_columns(task)["folds.csv"]
        frames["folds.csv"] = pl.DataFrame({id_name: run.folds.ids, fold_name: run.folds.fold})
    return frames


def _build_test_frame(
    run: Run, dataset: Dataset, test: Sequences, is_test_simulated: bool
) -> pl.DataFrame:
    """Return the keys of each row of `test`, and the run's raw and final predictions."""
    task = run.task
    predictor = Predictor.from_run(
        run, dataset.post_processor, dataset.use_side_input, dataset.workspace
    )
    final_predictions = predictor.compute_final(test, [load_test_predictions(run, test)])
    model_predictions = load_test_predictions(run, test.without_side_input())
    weights = get_uniform_weights(len(model_predictions), task.scorer.average)
    raw_predictions = blend_predictions(model_predictions, weights)
    submissions_by_stage = {
        RAW_PREDICTION: build_submission(
            test, raw_predictions, PostProcessor(), probabilities=True
        ),
        FINAL_PREDICTION: predictor.create_submission(
            test, final_predictions, is_test_simulated, probabilities=True
        ),
    }
    frame = submissions_by_stage[RAW_PREDICTION]
    if task.is_positional:
        frame = frame.with_row_index(task.keys[0])
    frame = frame.with_columns(
        submission.get_column(column).alias(name)
        for stage, submission in submissions_by_stage.items()
        for column, name in zip(task.prediction_columns, task.get_output_names(stage), strict=True)
    )
    return add_selected_classes(task, frame, FINAL_PREDICTION)


def _read_oof_predictions(
    project: Project, dataset: Dataset, source: PredictionSource, column: str | None
) -> np.ndarray:
    """Return (scored steps, prediction columns), with NaN before the first forward fold."""
    train = dataset.train
    allow_missing = _expects_forward_folds(project, dataset)
    predictions = read_predictions(source, train, column, allow_missing=allow_missing)
    source_name = get_table_name(source)
    _validate_missing_steps(predictions, train, source_name)
    if are_labels(predictions, train.labels, dataset.task):
        raise LabelsAsPredictionsError(
            f"{source_name} holds the true labels in the selected column, not predictions. Select "
            f"another with {format_option('--column')}.",
            source=source_name,
            column=column,
        )
    return predictions


def _expects_forward_folds(project: Project, dataset: Dataset) -> bool:
    """Return whether the task's `validation`, or else the test table, requires forward folds."""
    if project.task.validation is not None:
        return project.task.validation == "forward"
    test_table = project.find_table("test")
    if test_table is None:
        return False
    test = dataset.test or dataset.read_table(test_table, "ignored", other_columns=False)
    return needs_forward_folds(dataset.train, test)


def _validate_missing_steps(predictions: np.ndarray, train: Sequences, source: str) -> None:
    """Raise unless the NaN rows of (scored steps, columns) `predictions` are the earliest steps."""
    missing_mask = np.isnan(predictions).any(axis=1)
    if not missing_mask.any():
        return
    assert train.clock is not None
    times = train.clock.values[train.scored]
    exceeds_limit = missing_mask.mean() > MAX_MISSING_FRACTION
    if exceeds_limit or times[missing_mask].max() >= times[~missing_mask].min():
        missing_count = int(missing_mask.sum())
        raise MissingRowsError(
            f"{source} lacks {missing_count:,} of {len(predictions):,} steps. Forward folds may "
            f"omit only the steps before a cutoff in {train.table_schema.order}, and at most "
            f"{MAX_MISSING_FRACTION:.0%} of all.",
            source=source,
            row_count=missing_count,
        )


def _build_import_folds(train: Sequences, oof_predictions: np.ndarray | None) -> Folds:
    """Return one fold that holds out each step with a prediction, or none without predictions."""
    folds = build_empty_folds(train)
    if oof_predictions is None:
        return folds
    missing_mask = np.isnan(oof_predictions[:, 0])
    if missing_mask.any():
        return Folds.from_steps(train, np.where(missing_mask, NO_FOLD, 0))
    return replace(folds, fold=np.zeros_like(folds.fold))


def _build_import_record(
    dataset: Dataset,
    folds: Folds,
    oof_predictions: np.ndarray | None,
    test_predictions: np.ndarray | None,
    has_extra_labels: bool,
) -> RunRecord:
    train, test = dataset.train, dataset.test
    inspection = ImportInspection()
    if oof_predictions is not None:
        inspection = dataset.post_processor.inspect_import(
            train, test, oof_predictions, test_predictions, compute_stratum_weights(dataset)
        )
    # The keys of stored runs were computed with False as the checksum of absent predictions.
    checksums = [
        False if predictions is None else compute_checksum(predictions)
        for predictions in (oof_predictions, test_predictions)
    ]
    test_fingerprint = None if test is None else test.fingerprint
    return RunRecord(
        kind="import",
        key=compute_fingerprint(train.fingerprint, test_fingerprint, checksums),
        task=dataset.task,
        preset="imported",
        recipe=ImportedRecipe(),
        post_processor=dataset.post_processor,
        models=1,
        validation_gap=0 if folds.scheme == "forward" else None,
        seed=0,
        data_fingerprint=train.fingerprint,
        sequences=len(train),
        profile=dataset.profile,
        rmse_fingerprint=train.rmse_fingerprint,
        columns=list(dataset.task.inputs),
        provenance=Provenance(
            is_simulated=dataset.is_simulated,
            has_extra_labels=has_extra_labels,
            side_input_embedded_in=inspection.embedded_in,
            is_verified=inspection.is_verified,
        ),
    )


def _serialize_predictions(
    run: Run,
    dataset: Dataset,
    folds: Folds,
    oof_predictions: np.ndarray | None,
    test_predictions: np.ndarray | None,
) -> dict[str, bytes]:
    """Return the files of an imported run's only model, by path within the run's directory."""
    files = {}
    if oof_predictions is not None:
        held_out = oof_predictions[~np.isnan(oof_predictions[:, 0])]
        files["oof.npz"] = run.serialize_oof(0, dataset.train, folds, {RAW_PREDICTION: held_out})
    if test_predictions is not None and dataset.test:
        files |= run.serialize_test_predictions(0, dataset.test, {RAW_PREDICTION: test_predictions})
    directory_name = run.get_model_directory(0).name
    return {
        f"{directory_name}/{filename}": content
        for filename, content in run.add_owner_marker(0, files).items()
    }


def _has_extra_labels_column(source: PredictionSource | None) -> bool:
    if source is None or is_array(source):
        return False
    return EXTRA_LABELS_COLUMN in read_header(source)
