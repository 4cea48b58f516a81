"""Aggregates a run's out-of-fold predictions into the score tables that the report plots."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from vent.analysis.segments import SEGMENT_LENGTH, find_segment_starts
from vent.models.metrics import RMSE, MeanMetric, Metric, TermSums
from vent.pipeline.evaluation.confusion import Confusion, compute_confusions
from vent.pipeline.evaluation.grouping import group_stages
from vent.pipeline.evaluation.oof import KEY_STRIDE, STEP_KEY, OofPredictions
from vent.pipeline.evaluation.scoring import score_groups, score_oof
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task

MAX_POINT_COUNT = 200  # per plotted line, which bounds the size of the page


@dataclass(frozen=True)
class RunStyle:
    run: Run
    label: str  # for a legend: the name, with a note if the run is not comparable with the others
    color: str


@dataclass(frozen=True)
class RunScoreTables:
    """Tables as `score_groups` returns them. They lack final scores that require absent data."""

    style: RunStyle
    has_exact_steps: bool
    by_breakdown: dict[str, pl.DataFrame]  # by name, including "target" if there are several
    by_step: pl.DataFrame  # keyed by `step`, the first step of each bin
    # Each segment's `key`, and the `error` and `term_sum` of `select_error_metric` on it.
    segment_errors: pl.DataFrame
    confusions: list[Confusion]  # for each class target
    extension_table: pl.DataFrame | None  # the result of `ReportExtension.summarize_oof`

    @property
    def run(self) -> Run:
        return self.style.run

    @property
    def has_final(self) -> bool:
        return "final_score" in self.by_step


@dataclass(frozen=True, eq=False, kw_only=True)
class _ErrorRate(MeanMetric):
    """The fraction of the steps at which `source` selects an incorrect class."""

    source: Metric

    def select_classes(self, target_index: int, probabilities: np.ndarray) -> np.ndarray:
        return self.source.select_classes(target_index, probabilities)


def select_error_metric(metric: Metric) -> MeanMetric:
    """Return `metric` if it is a mean of errors, or else such a metric of the same targets.

    Only a mean of errors can be divided among the segments, and is defined and cheap on each one.
    """
    if isinstance(metric, MeanMetric) and not metric.greater_is_better:
        return metric
    if metric.response == "values":
        return replace(RMSE, targets=metric.targets, is_weighted=metric.is_weighted)
    return _ErrorRate(
        "error rate",
        np.not_equal,
        response="classes",
        term_title="classification errors",
        targets=metric.targets,
        is_weighted=metric.is_weighted,
        source=metric,
    )


def compute_score_tables(
    task: Task, style: RunStyle, oof: OofPredictions, extension_table: pl.DataFrame | None
) -> RunScoreTables:
    """Aggregate the sorted `oof`. Breakdowns are those of `task` whose columns the run stored."""
    run_task = style.run.task
    by_breakdown = {
        name: score_groups(oof, {str(index): column for index, column in enumerate(columns)})
        for name, columns in task.by.items()
        if set(columns) <= set(run_task.breakdown_columns)
    }
    if len(run_task.targets) > 1:
        score = score_oof(replace(oof, task=replace(run_task, by={})))
        by_breakdown["target"] = pl.DataFrame(score.by["target"], infer_schema_length=None)

    step_key = pl.col(STEP_KEY)
    step_index = step_key % KEY_STRIDE
    bin_width = oof.frame.select(step_index.max()).item() // MAX_POINT_COUNT + 1
    by_step = _score_by_expression(oof, "step", step_index - step_index % bin_width)
    return RunScoreTables(
        style=style,
        has_exact_steps=oof.has_exact_steps,
        by_breakdown=by_breakdown,
        by_step=by_step,
        segment_errors=_compute_segment_errors(oof),
        confusions=compute_confusions(oof),
        extension_table=extension_table,
    )


def score_segments(oof: OofPredictions) -> dict[int, float | None]:
    """Return the score of the last stage of `oof` on each segment, by the segment's key."""
    step_key = pl.col(STEP_KEY)
    scores = _score_by_expression(oof, "key", step_key - step_key % SEGMENT_LENGTH)
    return dict(scores.select("key", "final_score" if oof.has_final else "score").rows())


def _score_by_expression(oof: OofPredictions, key_name: str, expression: pl.Expr) -> pl.DataFrame:
    return score_groups(oof.with_columns(expression.alias(STEP_KEY)), {key_name: STEP_KEY})


def _compute_segment_errors(oof: OofPredictions) -> pl.DataFrame:
    """Return `RunScoreTables.segment_errors` of the last stage of the sorted `oof`."""
    step_keys = oof.step_keys.to_numpy()
    start_rows = find_segment_starts(step_keys)
    segment_indices = np.arange(len(start_rows)).repeat(np.diff(start_rows, append=len(oof)))
    metric = select_error_metric(oof.task.scorer)
    steps = group_stages(oof, metric, segment_indices, len(start_rows))[oof.stages[-1]]
    assert isinstance(steps, TermSums)
    start_keys = step_keys[start_rows]
    columns = {
        "key": start_keys - start_keys % SEGMENT_LENGTH,
        "error": steps.score_groups(),
        "term_sum": steps.sums.sum(axis=1),
    }
    return pl.DataFrame(columns).fill_nan(None)
