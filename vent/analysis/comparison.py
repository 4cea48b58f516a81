"""Compares runs with a baseline, allowing for the variance of sampling and of training."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vent.analysis.comparison_results import BlendComparison, Comparison, RunComparison
from vent.analysis.partitions import Partitions
from vent.analysis.statistics import Difference
from vent.models.estimator import RAW_PREDICTION
from vent.models.metrics import GroupedSteps
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.blending import Blend
from vent.pipeline.evaluation.oof import (
    FINAL_PREDICTION,
    OofPredictions,
    compute_scored_keys,
    load_held_out_keys,
    load_sorted_oof,
)
from vent.pipeline.evaluation.run_blends import OofScorer
from vent.pipeline.evaluation.run_scores import require_oof_predictions
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run
from vent.runtime.display import format_metric_value
from vent.runtime.errors import (
    ArgumentError,
    DataError,
    RunError,
    RunMismatchError,
    format_command,
    format_option,
)
from vent.storage.usage_locks import acquire_shared_lock


@dataclass(frozen=True)
class _RunPair:
    """A run and the baseline, with the steps of each stage grouped by partition."""

    run: Run
    baseline: Run
    partitions: Partitions
    run_steps: dict[str, GroupedSteps]
    baseline_steps: dict[str, GroupedSteps]
    has_exact_steps: bool  # in either run

    @property
    def is_rankable(self) -> bool:
        """Whether neither run has extra labels, which may leak held-out labels."""
        return not any(run.record.provenance.has_extra_labels for run in (self.run, self.baseline))

    @functools.cached_property
    def final_difference(self) -> Difference:
        return self._estimate_difference(FINAL_PREDICTION)

    @property
    def raw_difference(self) -> Difference:
        sides = (self.run_steps, self.baseline_steps)
        if all(steps[RAW_PREDICTION] is steps[FINAL_PREDICTION] for steps in sides):
            return self.final_difference
        return self._estimate_difference(RAW_PREDICTION)

    def _estimate_difference(self, stage: str) -> Difference:
        return self.partitions.estimate_difference(
            self.run_steps[stage], self.baseline_steps[stage]
        )


def compare_runs(project: Project, runs: Sequence[Run | str]) -> Comparison:
    """Open two or more runs with the same training data, and compare each with the first."""
    opened_runs = project.runs.open_many(runs)
    if len(opened_runs) < 2:
        raise ArgumentError(
            f"runs must name at least two runs; got {len(opened_runs)}. "
            f"{format_command('runs')} lists them.",
            argument="runs",
        )
    baseline = opened_runs[0]
    opened_runs = [run.with_metric(baseline.task) for run in opened_runs]
    for run in opened_runs:
        require_oof_predictions(run)
        if run.data_fingerprints.isdisjoint(baseline.data_fingerprints):
            raise RunMismatchError(
                f"Runs {baseline.name} and {run.name} were trained on different data, so their "
                "scores are not comparable.",
                run_name=run.name,
                fields=["data"],
            )
    with acquire_shared_lock(*(run.directory for run in opened_runs)):
        return build_comparison(project, opened_runs)


def build_comparison(
    project: Project, runs: Sequence[Run], scorer: OofScorer | None = None
) -> Comparison:
    """Compare each of `runs`, which have the same training data, with the first.

    `scorer` is an existing scorer for that data, to reuse for the blends.
    """
    baseline = runs[0]
    common_keys = _find_common_keys(runs)
    pairs = _load_run_pairs(project, runs, common_keys)

    dataset = project.find_dataset(baseline)
    row_indexer: np.ndarray | slice = slice(None)
    if dataset is not None:
        if scorer is None:
            scorer = OofScorer(dataset, use_side_input=project.use_side_input)
        if common_keys is not None:
            row_indexer = np.searchsorted(compute_scored_keys(dataset.train), common_keys)
    run_comparisons = []
    for pair in pairs:
        blend = None
        if dataset is not None and scorer is not None and pair.is_rankable:
            blend = _compare_blend(pair, dataset, scorer, row_indexer)
        run_comparisons.append(_compare_pair(pair, blend))

    # Every pair covers the same steps, so any of them gives the baseline's scores and the counts.
    partitions = pairs[-1].partitions
    baseline_steps = pairs[-1].baseline_steps
    return Comparison(
        task=baseline.task,
        baseline=baseline.name,
        score=baseline_steps[RAW_PREDICTION].score(),
        final_score=baseline_steps[FINAL_PREDICTION].score(),
        others=run_comparisons,
        sequences=partitions.sequence_count,
        unit=partitions.unit_name,
        units=partitions.unit_count,
        uses_side_input=any(pair.has_exact_steps for pair in pairs),
        unfinished=[run.name for run in runs if not run.finished],
        extra_labels=[run.name for run in runs if run.record.provenance.has_extra_labels],
        simulated=any(run.record.provenance.is_simulated for run in runs),
    )


def _find_common_keys(runs: Sequence[Run]) -> np.ndarray | None:
    """Return the sorted keys of the steps that every run holds out; None if that is every step."""
    partial_runs = [run for run in runs if not run.finished or run.record.is_forward]
    if not partial_runs:
        return None
    return np.sort(functools.reduce(np.intersect1d, map(load_held_out_keys, partial_runs)))


def _load_run_pairs(
    project: Project, runs: Sequence[Run], common_keys: np.ndarray | None
) -> list[_RunPair]:
    """Pair each run after the first with the first. At most two runs' steps are in memory."""
    baseline = runs[0]
    columns = list(baseline.task.breakdown_columns)
    if baseline.task.group:
        columns.insert(0, baseline.task.group)
    baseline_oof = _load_common_steps(baseline, project, columns, common_keys)

    def load_pair(run: Run) -> _RunPair:
        oof = _load_common_steps(run, project, [], common_keys)
        partitions = Partitions(runs, baseline_oof, oof.folds)
        run_steps = partitions.group_stages(oof)
        baseline_steps = partitions.group_stages(baseline_oof)
        _require_defined_score(run, run_steps[FINAL_PREDICTION])
        _require_defined_score(baseline, baseline_steps[FINAL_PREDICTION])
        has_exact_steps = baseline_oof.has_exact_steps or oof.has_exact_steps
        return _RunPair(run, baseline, partitions, run_steps, baseline_steps, has_exact_steps)

    return [load_pair(run) for run in runs[1:]]


def _require_defined_score(run: Run, steps: GroupedSteps) -> None:
    if math.isnan(steps.score()):
        raise RunError(
            f"The score of run {run.name} is undefined on the compared steps: "
            f"{steps.explain_undefined_score()}.",
            run_name=run.name,
        )


def _load_common_steps(
    run: Run, project: Project, columns: list[str], common_keys: np.ndarray | None
) -> OofPredictions:
    task = run.task
    oof = load_sorted_oof(run, project, columns)
    if oof is not None and common_keys is not None:
        oof = oof.take(np.searchsorted(oof.step_keys.to_numpy(), common_keys))
    if oof is None or not any(
        oof.frame[name].alias("").is_not_nan().any() for name in task.scorer.scored_targets
    ):
        raise RunError(
            "The compared runs have no labeled held-out step in common. Finish them first.",
            run_name=run.name,
        )
    if task.side_input_terms and not oof.has_final:
        raise DataError(
            f"The final score of run {run.name} requires its training data. Specify the data "
            f"directory with {format_option('--data')}, or pass "
            f"{format_option(task.side_input_terms.disabling_option)}."
        )
    return oof


def _compare_blend(
    pair: _RunPair, dataset: Dataset, scorer: OofScorer, row_indexer: np.ndarray | slice
) -> BlendComparison:
    """Compare the pair's uniform blend with its better run. `row_indexer` selects scored steps."""
    task = pair.baseline.task
    blend = Blend.create_uniform([0, 1], task.scorer.average)
    predictions = scorer.compute_final([pair.baseline, pair.run], blend)
    labels = dataset.train.labels[row_indexer, : len(task.targets)]
    weights = dataset.train.score_weights
    if weights is not None:
        weights = weights[row_indexer]
    blend_steps = pair.partitions.group_steps(labels, predictions[row_indexer], weights)
    if task.scorer.to_loss(pair.final_difference.mean or 0) < 0:
        better_run, better_steps = pair.run, pair.run_steps
    else:
        better_run, better_steps = pair.baseline, pair.baseline_steps
    return BlendComparison(
        task=task,
        final_score=None if math.isnan(blend_steps.score()) else blend_steps.score(),
        against=better_run.name,
        difference=pair.partitions.estimate_difference(blend_steps, better_steps[FINAL_PREDICTION]),
    )


def _compare_pair(pair: _RunPair, blend: BlendComparison | None) -> RunComparison:
    final_difference = pair.final_difference
    final_steps = pair.run_steps[FINAL_PREDICTION]
    if pair.is_rankable:
        verdict = f"{_format_ranking(pair, final_difference)} {_format_blend_effect(blend)}"
    else:
        verdict = (
            f"{pair.run.name} cannot be ranked against {pair.baseline.name}, because of extra "
            "labels."
        )
    return RunComparison(
        task=pair.baseline.task,
        run=pair.run.name,
        score=pair.run_steps[RAW_PREDICTION].score(),
        final_score=final_steps.score(),
        before=pair.raw_difference,
        after=final_difference,
        by=pair.partitions.estimate_breakdowns(final_steps, pair.baseline_steps[FINAL_PREDICTION]),
        blend=blend,
        verdict=verdict,
    )


def _format_ranking(pair: _RunPair, difference: Difference) -> str:
    """Return the sentence that ranks the run against the baseline, or says why it cannot."""
    run_name = pair.run.name
    baseline_name = pair.baseline.name
    unit_name = pair.partitions.unit_name
    noise = "the noise of sampling and training"
    if difference.sign:
        ranking = "better" if pair.run.task.scorer.to_loss(difference.sign) < 0 else "worse"
        return f"{run_name} is {ranking} than {baseline_name}, beyond {noise}."
    if difference.low == difference.high == 0:
        return f"{run_name} and {baseline_name} have the same score on every {unit_name}."
    if difference.includes_training_variance:
        return f"The difference between {run_name} and {baseline_name} is within {noise}."

    reason = f"the compared steps lie in one {unit_name}"
    if pair.partitions.unit_count > 1:
        reason = f"the metric is undefined without one of the {unit_name}s"
    runs = (pair.baseline, pair.run)
    for run, fold_indices in zip(runs, pair.partitions.fold_indices.T, strict=True):
        if run.is_imported:
            reason = f"{run.name} is imported and its folds are unknown"
        elif fold_indices.min() == fold_indices.max():
            reason = f"the compared steps lie in one fold of {run.name}"
    return (
        f"{run_name} cannot be ranked against {baseline_name}: the variation between trainings "
        f"cannot be estimated, as {reason}."
    )


def _format_blend_effect(blend: BlendComparison | None) -> str:
    if blend is None:
        return "Their blend cannot be scored, as their training data is not available."
    if blend.final_score is None:
        return "The score of their blend is undefined."
    metric = blend.task.scorer
    score = f"{metric.title} {format_metric_value(blend.final_score)}"
    summary = f"{score}, {blend.difference} from {blend.against}"
    if not blend.difference.includes_training_variance:
        return f"Blending the two evenly gives {summary}."
    loss_sign = metric.to_loss(blend.difference.sign)
    if loss_sign < 0:
        effect = "improves the score"
    elif loss_sign > 0:
        effect = "worsens the score"
    else:
        effect = "has no significant effect"
    return f"Blending the two evenly {effect}: {summary}."
