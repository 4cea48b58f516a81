"""A run's out-of-fold predictions: the one reader for scores, comparisons, blends and reports."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.class_selection import add_selected_classes
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError, RunError, format_option
from vent.storage.files import atomic_write_bytes
from vent.storage.fingerprints import compute_checksum, compute_fingerprint
from vent.storage.records import (
    CORRUPTION_ERRORS,
    OwnershipError,
    explain_read_errors,
    read_arrays,
    serialize_arrays,
)
from vent.tables import select_column
from vent.tables.sequences import Sequences
from vent.tables.series import replace_nan_with_null

FINAL_PREDICTION = "final"  # a raw or second-stage prediction after the post-processor
EXACT_COLUMN = "matched"  # whether the side input determines the step's target
WEIGHT_COLUMN = "score_weight"
POSTPROCESSED_SEQUENCE_COUNT = 20_000  # per chunk, which bounds the memory
# A step's key is its sequence's index times KEY_STRIDE, plus its index within that sequence. So a
# key names the same step in the data and in every run on it, and keys ascend as the rows do.
STEP_KEY = "__key"
KEY_STRIDE = 1 << 32


@dataclass(frozen=True)
class OofPredictions:
    """`frame` has a row for each held-out scored step.

    Its columns are the labels (a class as its index), each stage's predictions, `fold` if the folds
    are known, and any requested columns. `TableSchema.get_output_names` and
    `TableSchema.make_unique_name` return their names.
    """

    task: Task
    frame: pl.DataFrame

    def __len__(self) -> int:
        return self.frame.height

    @property
    def stages(self) -> list[str]:
        """The final stage is absent if it needs training data that is not available."""
        stages = (RAW_PREDICTION, FINAL_PREDICTION)
        return [stage for stage in stages if self.task.get_output_names(stage)[0] in self.frame]

    @property
    def has_final(self) -> bool:
        return FINAL_PREDICTION in self.stages

    @property
    def folds(self) -> pl.Series | None:
        return self.frame.get_column(self.task.make_unique_name("fold"), default=None)

    @property
    def exact_mask(self) -> pl.Series | None:
        return self.frame.get_column(self.task.make_unique_name(EXACT_COLUMN), default=None)

    @property
    def score_weights(self) -> np.ndarray | None:
        """The (steps,) weights in scores, or None if the task has no `score_weight`."""
        if not self.task.score_weight:
            return None
        return self.frame[self.task.make_unique_name(WEIGHT_COLUMN)].to_numpy()

    @property
    def has_exact_steps(self) -> bool:
        return self.exact_mask is not None and self.exact_mask.any()

    @property
    def step_keys(self) -> pl.Series:
        """The (steps,) keys. Only the result of `load_sorted_oof` has them."""
        return self.frame[STEP_KEY]

    def get_labels(self, target_index: int) -> np.ndarray:
        return self.frame.get_column(self.task.targets[target_index]).to_numpy()

    def get_predictions(self, stage: str, target_index: int) -> np.ndarray:
        """Return a number's (steps,) values, or a class target's (steps, classes) probabilities."""
        layout = self.task.output_layout
        names = self.task.get_output_names(stage)[layout.slices[target_index]]
        columns = [self.frame.get_column(name).to_numpy() for name in names]
        return np.stack(columns, axis=1) if layout.class_counts[target_index] else columns[0]

    def take(self, rows: np.ndarray | slice) -> "OofPredictions":
        return replace(self, frame=self.frame[rows])

    def with_columns(self, *columns: pl.Expr | pl.Series) -> "OofPredictions":
        return replace(self, frame=self.frame.with_columns(columns))

    def to_table(self) -> pl.DataFrame:
        """Return the public form of the frame, with null instead of NaN.

        A class is its name, and the final probabilities are followed by the selected class.
        """
        frame = self.task.format_labels(self.frame)
        if self.has_final:
            frame = add_selected_classes(self.task, frame, FINAL_PREDICTION)
        if self.task.side_input_terms is None and self.exact_mask is not None:
            frame = frame.drop(self.exact_mask.name)
        return replace_nan_with_null(frame)


def load_oof(run: Run, project: Project, columns: Sequence[str] | None = None) -> OofPredictions:
    """Return the predictions of the finished folds, concatenated in fold order.

    `columns` are by default the ids, the sequence, the group, the breakdowns' columns and `step`.
    """
    task = run.task
    if not run.finished_folds:
        raise RunError(
            f"There is no finished fold in {run.directory.absolute()}.", run_name=run.name
        )
    if columns is None:
        groups = filter(None, [task.sequence, task.group])
        columns = [*task.keys, *groups, *task.breakdown_columns, task.make_unique_name("step")]
    raw_names = task.get_output_names(RAW_PREDICTION)
    frames = []
    for fold in run.finished_folds:
        arrays = run.read_oof_columns(fold, *columns, *task.outputs, *raw_names)
        raw = np.stack([arrays[name] for name in raw_names], axis=1)
        final = _load_final_predictions(run, fold, raw, project)
        if final is not None:
            final_names = task.get_output_names(FINAL_PREDICTION)
            arrays |= dict(zip(final_names, final[FINAL_PREDICTION].T, strict=True))
            arrays[task.make_unique_name(EXACT_COLUMN)] = final[EXACT_COLUMN]
        if task.score_weight:
            arrays[task.make_unique_name(WEIGHT_COLUMN)] = _load_score_weights(run, fold, project)
        fold_column = pl.lit(fold, pl.Int8).alias(task.make_unique_name("fold"))
        frames.append(pl.DataFrame(arrays).with_columns(fold_column))
    common_names = [name for name in frames[0].columns if all(name in frame for frame in frames)]
    frames = [frame.select(map(select_column, common_names)) for frame in frames]
    return OofPredictions(task, pl.concat(frames, how="vertical_relaxed"))


def load_sorted_oof(run: Run, project: Project, columns: Sequence[str]) -> OofPredictions | None:
    """As `load_oof`, in the training table's order and with step keys; None if it has no rows."""
    if not run.has_score or not run.finished_folds:
        return None
    columns = list(dict.fromkeys([*_get_key_columns(run.task), *columns]))
    frame = load_oof(run, project, columns).frame
    if not frame.height:
        return None
    frame = frame.with_columns(pl.Series(STEP_KEY, _compute_step_keys(run, frame)))
    if not frame[STEP_KEY].is_sorted():
        order = pl.Series(np.argsort(frame[STEP_KEY].to_numpy(), kind="stable").astype(np.uint32))
        for index in range(frame.width):  # One column at a time, to avoid a copy of the frame.
            frame.replace_column(index, frame.to_series(index)[order])
    return OofPredictions(run.task, frame)


def load_oof_array(run: Run, data: Dataset, stage: str) -> np.ndarray:
    """Return (scored steps, prediction columns) in the table's order; 0 where there is none."""
    step_folds = run.folds.get_step_folds(data.train)
    dtype = np.float64 if run.recipe.has_float64_targets else np.float32
    oof_array = np.zeros((len(step_folds), run.task.output_layout.width), dtype)
    for fold in run.finished_folds:
        predictions = run.read_oof_predictions(fold, stage)
        is_held_out = step_folds == fold
        with explain_read_errors(run.get_model_directory(fold), run.format_recovery_hint(fold)):
            if len(predictions) != np.count_nonzero(is_held_out):
                raise OwnershipError
        oof_array[is_held_out] = predictions
    return oof_array


def load_held_out_keys(run: Run) -> np.ndarray:
    """Return the (held-out steps,) step keys in no particular order. It reads no prediction."""
    columns = _get_key_columns(run.task)
    frames = (pl.DataFrame(run.read_oof_columns(fold, *columns)) for fold in run.finished_folds)
    return np.concatenate([_compute_step_keys(run, frame) for frame in frames])


def compute_scored_keys(train: Sequences) -> np.ndarray:
    """Return the (scored steps,) step keys of a table."""
    offsets = np.arange(len(train)) * KEY_STRIDE - train.starts[:-1]
    return np.flatnonzero(train.scored) + offsets.repeat(np.diff(train.scored_starts))


def get_sequence_ids(run: Run) -> pl.Series:
    """Return the (sequences,) ids of the run's training table."""
    return pl.Series(run.folds.ids).unique(maintain_order=True)


def _get_key_columns(task: Task) -> list[str]:
    return [task.make_unique_name("step"), *filter(None, [task.sequence])]


def _compute_step_keys(run: Run, frame: pl.DataFrame) -> np.ndarray:
    keys = frame[run.task.make_unique_name("step")].to_numpy().astype(np.int64)
    if run.task.sequence and frame.height:
        ids = get_sequence_ids(run)
        lengths, sequence_ids = frame[run.task.sequence].alias("").rle().struct.unnest()
        offsets = sequence_ids.replace_strict(ids, np.arange(len(ids)) * KEY_STRIDE)
        keys += offsets.to_numpy().repeat(lengths.to_numpy())
    return keys


def _load_score_weights(run: Run, fold: int, project: Project) -> np.ndarray:
    """Return a fold's weights from the training table, as `score_weight` may have changed."""
    data = project.find_dataset(run)
    if data is None:
        raise DataError(
            f"The task has a `score_weight`, so the score of run {run.name} requires its training "
            f"data. Specify the data directory with {format_option('--data')}."
        )
    weights = data.train.score_weights
    assert weights is not None
    return weights[run.folds.get_step_folds(data.train) == fold]


def _load_final_predictions(
    run: Run, fold: int, raw: np.ndarray, project: Project
) -> dict[str, np.ndarray] | None:
    """Return a fold's final predictions and exact steps, or None if they need absent data.

    They are cached in the fold's directory, so that a later score needs no data.
    """
    post_processor = run.record.post_processor
    has_side_input = project.use_side_input and post_processor.has_training_side_input is not False
    if not has_side_input or not raw.size:
        return {
            FINAL_PREDICTION: post_processor.quantize(raw),
            EXACT_COLUMN: np.zeros(len(raw), bool),
        }
    fingerprint = compute_fingerprint(post_processor.version, compute_checksum(raw))
    path = run.get_model_directory(fold) / f"final-{fingerprint}.npz"
    with contextlib.suppress(*CORRUPTION_ERRORS):
        cached = read_arrays(path, FINAL_PREDICTION, EXACT_COLUMN)
        return cached | {FINAL_PREDICTION: cached[FINAL_PREDICTION].reshape(raw.shape)}
    data = project.find_dataset(run)
    if data is None:
        return None
    final, is_exact = _postprocess_fold(run, fold, raw, data)
    with contextlib.suppress(OSError):  # The workspace may be read-only.
        for stale_path in path.parent.glob("final-*.npz"):
            stale_path.unlink()
        arrays = {FINAL_PREDICTION: final.squeeze(1), EXACT_COLUMN: is_exact}
        atomic_write_bytes(path, serialize_arrays(arrays))
    return {FINAL_PREDICTION: final, EXACT_COLUMN: is_exact}


def _postprocess_fold(
    run: Run, fold: int, raw: np.ndarray, data: Dataset
) -> tuple[np.ndarray, np.ndarray]:
    """Return a fold's (steps, outputs) final predictions and its (steps,) mask of exact steps."""
    final = data.post_processor.quantize(raw)
    is_exact = np.zeros(len(raw), bool)
    if data.train.side_input is None:
        return final, is_exact
    predictions = run.read_oof_predictions(fold, run.get_stage(has_side_input=True))
    held_out_indices = run.folds.get_held_out_indices(fold)
    offset = 0
    for start in range(0, len(held_out_indices), POSTPROCESSED_SEQUENCE_COUNT):
        chunk = data.train.take(held_out_indices[start : start + POSTPROCESSED_SEQUENCE_COUNT])
        assert chunk.side_input is not None
        steps = slice(offset, offset + chunk.scored_starts[-1])
        final[steps] = data.post_processor.build_postprocess_fn(chunk)(predictions[steps])
        is_exact[steps] = ~np.isnan(chunk.side_input.values)
        offset = steps.stop
    return final, is_exact
