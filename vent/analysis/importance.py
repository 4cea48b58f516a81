"""Permutation importance: the degradation of a run's score when one feature is permuted."""

import contextlib
import itertools
import json
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from vent.analysis.category_figures import build_category_figure
from vent.analysis.figures import (
    SECONDARY_COLOR,
    Figure,
    build_bar_trace,
    escape_label,
    get_palette_color,
)
from vent.analysis.importance_sampling import (
    MIN_SAMPLE_SIZE,
    FoldSample,
    build_row_permutation,
    sample_sequences,
    sample_windows,
)
from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.results import Result, convert_to_json, get_public_name
from vent.pipeline.evaluation.run_scores import require_oof_predictions
from vent.pipeline.prediction.loaded_models import LoadedModels
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run
from vent.runtime.deadline import Deadline
from vent.runtime.display import (
    DisplayElement,
    TextTable,
    format_metric_value,
    format_simulated_label,
    pluralize,
)
from vent.runtime.errors import RunError, RunMismatchError, format_option
from vent.runtime.hardware import get_prediction_concurrency
from vent.runtime.progress import show_progress
from vent.runtime.settings import validate_int
from vent.runtime.threads import map_in_threads
from vent.storage.files import atomic_write_bytes
from vent.storage.records import CORRUPTION_ERRORS, serialize_record
from vent.storage.store import MAX_SEED
from vent.storage.usage_locks import acquire_shared_lock

# The default sample sizes, summed over the folds.
DEFAULT_SEQUENCE_COUNT = 3000
DEFAULT_WINDOW_COUNT = 500
# Each permutation predicts from all features, so the cost is quadratic in the table's width. A
# default sample is reduced until all the permutations together read this many values.
MAX_DEFAULT_CELL_COUNT = 3e9
MAX_SAMPLE_SIZE = 10**7
IMPORTANCE_FILENAME = "importance.json"  # in the run's directory, where the report reads it


@dataclass(frozen=True)
class Degradation:
    """The change in the task's metric when a feature is permuted. A positive value is worse."""

    mean: float  # over the folds
    spread: float | None  # the standard deviation over the folds; None for one fold

    @classmethod
    def from_folds(cls, fold_values: np.ndarray) -> "Degradation":
        """Summarize the (folds,) degradations."""
        standard_deviation = float(fold_values.std(ddof=1)) if len(fold_values) > 1 else None
        return cls(float(fold_values.mean()), standard_deviation)

    def __str__(self) -> str:
        mean = format_metric_value(self.mean, "+")
        if self.spread is None:
            return mean
        return f"{mean} ± {format_metric_value(self.spread)}"


@dataclass(frozen=True)
class FeatureImportance:
    feature: str
    alone: Degradation  # of the raw predictions
    final: Degradation


@dataclass(frozen=True)
class Importance(Result):
    """The importance of each feature of a run. The field names are the JSON keys."""

    run: str
    features: list[FeatureImportance]  # in descending order of the final score's degradation
    unit: str  # the sampling unit: the task's noun for a sequence, or "window"
    sequences: int  # the number of units in the sample
    held_out: int  # the number of units that the sample was drawn from
    folds: int
    score: float  # on the sample without permutation, as is `final_score`
    final_score: float
    uses_side_input: bool
    simulated: bool

    def plot(self, color: str = "") -> Figure:
        """Return a bar chart of the features, with the standard deviation over the folds."""
        names = [escape_label(item.feature) for item in self.features]
        means = [item.final.mean for item in self.features]
        standard_deviations = [item.final.spread for item in self.features]
        trace = build_bar_trace(
            self.run,
            color or get_palette_color(0),
            names,
            means,
            error_x={"array": standard_deviations, "color": SECONDARY_COLOR, "width": 2},
        )
        direction = "decrease" if self.task.scorer.greater_is_better else "growth"
        x_title = f"{direction} of the {self._score_title}"
        if self.task.unit:
            x_title += f", {self.task.unit}"
        return build_category_figure(
            [trace], f"Importance in {self.run}", x_title, showlegend=False
        )

    @property
    def caption(self) -> str:
        metric = self.task.scorer
        direction = "decreases" if metric.greater_is_better else "increases"
        quantifier = "all"
        if self.sequences < self.held_out:
            quantifier = f"a sample of {self.sequences:,} of the"
        reference_scores = format_metric_value(self.final_score)
        if self.uses_side_input:
            reference_scores += f", and the raw one {format_metric_value(self.score)}"
        return (
            f"How much the {metric.title} of {self.run} {direction} when a feature is shuffled "
            f"among {quantifier} {self.held_out:,} held-out {self.unit}s"
            f"{format_simulated_label(self.simulated)}: the mean ± the standard deviation over "
            f"{pluralize(self.folds, 'fold')}. "
            f"Unshuffled, the mean {self._score_title} there is {reference_scores}."
        )

    def get_display_elements(self) -> list[DisplayElement]:
        if self.uses_side_input:
            headings = ["feature", "final", "raw"]
            rows = [[item.feature, str(item.final), str(item.alone)] for item in self.features]
        else:
            headings = ["feature", self.task.scorer.title]
            rows = [[item.feature, str(item.final)] for item in self.features]
        return [
            self.caption,
            TextTable(headings, rows),
            "This measures the trained models only. Correlated features may replace one that is "
            "dropped before training, so train with `--set drop=NAME`, and compare the runs.",
        ]

    @property
    def _score_title(self) -> str:
        return self.task.format_score_title(self.uses_side_input)


def compute_importance(
    project: Project, run: Run, sample_size: int | None, seed: int
) -> Importance:
    """Return the importance on up to `sample_size` held-out units, and store it in the run."""
    rng = np.random.default_rng(validate_int("seed", seed, 0, MAX_SEED))
    if sample_size is not None:
        argument_name = f"{run.task.noun}s"
        sample_size = validate_int(argument_name, sample_size, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    require_oof_predictions(run)
    if run.is_imported:
        raise RunError(
            f"Run {run.name} consists of imported predictions, so it has no features.",
            run_name=run.name,
        )
    with acquire_shared_lock(run.directory):
        dataset = _load_training_dataset(project, run)
        importance = _measure_importance(run, dataset, sample_size, rng)
        with contextlib.suppress(OSError):  # The workspace may be read-only.
            record = convert_to_json(importance) | {
                "run": run.record.key,
                "scoring": run.task.scoring_identity,
            }
            atomic_write_bytes(run.directory / IMPORTANCE_FILENAME, serialize_record(record))
    return importance


def load_importance(run: Run) -> Importance | None:
    """Return the stored importance, or None if it is missing, corrupt or not for `run`."""
    with contextlib.suppress(*CORRUPTION_ERRORS):
        record: dict[str, Any] = {"unit": run.task.noun, "scoring": []}  # for earlier formats
        record |= json.loads((run.directory / IMPORTANCE_FILENAME).read_bytes())
        for name in ("score", "final_score"):  # This fails if the task's metric has changed.
            record[name] = record[name.replace("score", run.task.metric)]
        values: dict[str, Any] = {
            field.name: record[get_public_name(run.task, field.name)]
            for field in fields(Importance)
            if field.name != "task"
        }
        if values["run"] == run.record.key and record["scoring"] == run.task.scoring_identity:
            values["run"] = run.name
            values["features"] = [
                FeatureImportance(
                    item["feature"], Degradation(**item["alone"]), Degradation(**item["final"])
                )
                for item in values["features"]
            ]
            return Importance(run.task, **values)
    return None


def _load_training_dataset(project: Project, run: Run) -> Dataset:
    """Return the project's training data. Raise `RunMismatchError` unless it is the run's."""
    dataset = project.with_task(run.task).load_dataset(
        "skipped", other_columns=run.reads_other_columns
    )
    columns_fingerprint = run.compute_table_fingerprint(dataset.train)
    has_same_columns = run.record.columns_fingerprint in (None, columns_fingerprint)
    if not run.is_trained_on(dataset.train) or not has_same_columns:
        raise RunMismatchError(
            f"Run {run.name} was trained on other data than {dataset.train.source}. Specify the "
            f"directory of its training data with {format_option('--data')}.",
            run_name=run.name,
            fields=["data"],
        )
    return dataset


def _measure_importance(
    run: Run, dataset: Dataset, sample_size: int | None, rng: np.random.Generator
) -> Importance:
    train = dataset.train
    has_side_input = train.side_input is not None
    # Post-processing with a side input requires complete sequences.
    has_long_sequences = train.lengths.max() > run.recipe.window and not has_side_input
    if has_long_sequences or run.folds.splits_sequences:
        unit_name, draw_samples, default_size = "window", sample_windows, DEFAULT_WINDOW_COUNT
    else:
        unit_name, draw_samples = run.task.noun, sample_sequences
        default_size = DEFAULT_SEQUENCE_COUNT
    if sample_size is None:
        unit_length = np.minimum(train.lengths, run.recipe.window).mean()
        unit_cell_count = unit_length * len(run.record.schema.names) * len(_group_features(run))
        sample_size = min(default_size, int(MAX_DEFAULT_CELL_COUNT / unit_cell_count))
    size_per_fold = max(MIN_SAMPLE_SIZE, sample_size // len(run.finished_folds))
    samples = draw_samples(run, dataset, size_per_fold, rng)
    if not samples:
        raise RunError(
            f"A permutation requires at least {MIN_SAMPLE_SIZE} held-out {unit_name}s in a fold; "
            f"no fold of run {run.name} has that many.",
            run_name=run.name,
        )

    scores = _score_permutations(run, samples, run.get_stage(has_side_input), rng)
    is_defined = ~np.isnan(scores).any(axis=(1, 2))
    if not is_defined.any():
        raise RunError(
            f"{run.task.metric} is undefined on the sample of every fold of run {run.name}.",
            run_name=run.name,
        )
    samples = dict(itertools.compress(samples.items(), is_defined))
    scores = scores[is_defined]
    reference_scores = scores[:, :1]
    degradations = run.task.scorer.to_loss(1) * (scores[:, 1:] - reference_scores)
    features = [
        FeatureImportance(
            feature=name,
            alone=Degradation.from_folds(degradations[:, feature_index, 0]),
            final=Degradation.from_folds(degradations[:, feature_index, 1]),
        )
        for feature_index, name in enumerate(_group_features(run))
    ]
    return Importance(
        task=run.task,
        run=run.name,
        features=sorted(features, key=lambda item: (-item.final.mean, -item.alone.mean)),
        unit=unit_name,
        sequences=sum(len(sample.batches.features) for sample in samples.values()),
        held_out=sum(sample.population_size for sample in samples.values()),
        folds=len(samples),
        score=float(reference_scores[..., 0].mean()),
        final_score=float(reference_scores[..., 1].mean()),
        uses_side_input=has_side_input,
        simulated=run.record.provenance.is_simulated,
    )


def _group_features(run: Run) -> dict[str, list[int]]:
    """Return the indices of the features that are permuted together, by the name that drops them.

    These are all the features of one input. Permuted separately, they would contradict each other,
    as a row with two categories does.
    """
    groups: dict[str, list[int]] = {}
    for index, name in enumerate(run.record.schema.names):
        prefix = name.partition("=")[0]
        groups.setdefault(prefix if prefix in run.task.inputs else name, []).append(index)
    return groups


def _score_permutations(
    run: Run, samples: dict[int, FoldSample], last_stage: str, rng: np.random.Generator
) -> np.ndarray:
    """Return (folds, 1 + features, 2) raw and final scores: unpermuted, then with each permuted.

    `last_stage` is the stage whose predictions are post-processed into the final ones.
    """
    loaded_models = LoadedModels(run, list(samples))
    estimator = loaded_models.estimator
    feature_groups = [[], *_group_features(run).values()]
    concurrency = get_prediction_concurrency(estimator.is_accelerated())
    deadline = Deadline()
    completed_counter = itertools.count(1)

    def score_fold(sample: FoldSample, model: Any) -> list[tuple[float, float]]:
        permutation = build_row_permutation(sample.batches.features.starts, rng)
        # Rows are read far faster from one matrix than from the table's separate columns.
        matrix = sample.batches.get_features(np.arange(len(permutation)))
        scored_rows = sample.batches.get_scored_rows()

        def score_group(feature_indices: list[int]) -> tuple[float, float]:
            def gather_permuted(rows: np.ndarray) -> np.ndarray:
                values = matrix[rows]
                values[..., feature_indices] = matrix[permutation[rows][..., None], feature_indices]
                return values

            deadline.check()
            batches = replace(sample.batches, gather=gather_permuted)
            raw = estimator.predict([model], replace(batches, side_input=None), scored_rows)[0]
            predictions = raw
            if last_stage != RAW_PREDICTION:
                predictions = estimator.predict([model], batches, scored_rows)[0]
            update_progress(next(completed_counter) / len(samples) / len(feature_groups))
            final = sample.postprocess(predictions)
            raw_score = run.task.score(sample.labels, raw, sample.score_weights)
            if np.array_equal(final, raw):
                return raw_score, raw_score
            return raw_score, run.task.score(sample.labels, final, sample.score_weights)

        return map_in_threads(score_group, feature_groups, concurrency, deadline)

    with show_progress("Shuffling") as update_progress:
        return np.array(list(map(score_fold, samples.values(), loaded_models.models)))
