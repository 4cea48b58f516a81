"""The out-of-fold score of the best constant, which each fold fits on its own training labels."""

from dataclasses import replace

import numpy as np

from vent.models.constant import fit_constant
from vent.models.metrics import StepChunk
from vent.pipeline.evaluation.grouping import iter_chunk_slices
from vent.pipeline.evaluation.oof import OofPredictions
from vent.pipeline.evaluation.scoring import Score
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task
from vent.storage.records import explain_read_errors, serialize_arrays
from vent.tables.sequences import Sequences

CONSTANT_FILENAME = "constant.npz"  # in a fold's directory


def serialize_constant(run: Run, fold_index: int, train: Sequences) -> bytes:
    """Return the content of a fold's CONSTANT_FILENAME."""
    task = run.task
    training_mask = run.folds.build_training_mask(fold_index, train)
    labels = train.labels[training_mask, : len(task.targets)]
    weights = None if train.score_weights is None else train.score_weights[training_mask]
    arrays = {
        "prediction": fit_constant(task.scorer, labels, weights),
        "scoring": np.array(_describe_scoring(task)),
    }
    return serialize_arrays(arrays, run.get_owner_tag(fold_index))


def add_constant_scores(score: Score, run: Run, oof: OofPredictions) -> Score:
    """Return `score` with those of the constants, if each fold has one for the current metric."""
    task = run.task
    if oof.folds is None:
        return score
    width = task.output_layout.slices[len(task.targets) - 1].stop
    constants = np.zeros((run.record.models, width))
    for fold_index in run.finished_folds:
        path = run.get_model_file(fold_index, CONSTANT_FILENAME)
        if not path.exists():
            return score
        arrays = run.read_model_arrays(fold_index, CONSTANT_FILENAME, "prediction", "scoring")
        if arrays["scoring"].tolist() != _describe_scoring(task):
            return score
        with explain_read_errors(path, run.format_recovery_hint(fold_index)):
            constants[fold_index] = arrays["prediction"]

    def build_chunk(rows: slice) -> StepChunk:
        chunk = oof.take(rows)
        assert chunk.folds is not None
        folds = chunk.folds.to_numpy()
        labels = np.column_stack([chunk.get_labels(index) for index in range(len(task.targets))])
        return StepChunk(labels, constants[folds], chunk.score_weights, folds)

    steps = task.scorer.group_steps(map(build_chunk, iter_chunk_slices(len(oof))), len(constants))
    overall, *by_fold = [
        None if np.isnan(value) else float(value)
        for value in (steps.score(), *steps.score_groups())
    ]
    return replace(score, constant_score=overall, fold_constant_scores=by_fold)


def _describe_scoring(task: Task) -> list[str]:
    """Return what a constant is fitted for. A run can later be scored by another metric."""
    return [task.metric, *task.scoring_identity]
