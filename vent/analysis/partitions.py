"""Groups the steps of two compared runs into the partitions that an interval requires."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from vent.analysis.comparison_results import BreakdownRow
from vent.analysis.statistics import Difference, DifferenceEstimator
from vent.models.metrics import GroupedSteps, StepChunk
from vent.pipeline.evaluation.grouping import group_stages, iter_chunk_slices
from vent.pipeline.evaluation.oof import KEY_STRIDE, OofPredictions
from vent.pipeline.runs.run import Run
from vent.tables import select_column

# The number of sampling units of a long recording, as is usual in the method of batch means. A few
# long blocks are nearly independent even if the errors are autocorrelated.
BLOCK_COUNT = 20


class Partitions:
    """The partitions of the steps on which the baseline and one other run are compared.

    A partition is a range of consecutive steps with at least one label that share a sequence, a
    sampling unit, a category of each breakdown, and a fold in each of the two runs.

    Attributes:
        unit_name: The sampling unit: the task's noun for a sequence, "group" or "block".
        fold_indices: (partitions, 2) fold in the baseline and in the other run.
    """

    def __init__(
        self, runs: Sequence[Run], baseline_oof: OofPredictions, other_folds: pl.Series | None
    ) -> None:
        """`runs` are all the compared runs, and `other_folds` is the (steps,) other run's folds."""
        task = runs[0].task
        frame = baseline_oof.frame
        is_labeled = [select_column(name).is_not_nan() for name in task.scorer.scored_targets]
        label_mask = frame.select(pl.any_horizontal(is_labeled)).to_series().to_numpy()
        if baseline_oof.score_weights is not None:
            label_mask = label_mask & (baseline_oof.score_weights > 0)
        sequence_indices = (baseline_oof.step_keys // KEY_STRIDE).cast(pl.UInt32)
        if runs[0].record.sequences == 1 or any(run.folds.splits_sequences for run in runs):
            unit_name, units = "block", _assign_blocks(label_mask)
        elif task.group and task.group != task.sequence:
            unit_name, units = "group", frame[task.group]
        else:
            unit_name, units = task.noun, sequence_indices

        step_attributes = pl.DataFrame(
            {
                "sequence": sequence_indices,
                "unit": units,
                "baseline_fold": baseline_oof.folds,
                "other_fold": other_folds,
                **{f"by {name}": frame[name] for name in task.breakdown_columns},
            }
        )
        is_start = step_attributes.select(pl.any_horizontal(pl.all().ne_missing(pl.all().shift())))
        self._task = task
        start_indices = np.flatnonzero(is_start.to_series().to_numpy())
        keep_mask = np.logical_or.reduceat(label_mask, start_indices)
        # The steps of a range without labels count for nothing, so they can join any partition.
        partition_indices = np.maximum(keep_mask.cumsum() - 1, 0).astype(np.uint32)
        self._step_partitions = partition_indices.repeat(np.diff(start_indices, append=len(frame)))
        attributes = step_attributes[start_indices[keep_mask]]
        self._attributes = attributes.with_columns(pl.col("unit").rank("dense"))
        self.unit_name = unit_name
        self.fold_indices = self._attributes.select("baseline_fold", "other_fold").to_numpy()
        self._estimator = self._build_estimator(slice(None))

    @property
    def sequence_count(self) -> int:
        return self._attributes["sequence"].n_unique()

    @property
    def unit_count(self) -> int:
        return self._attributes["unit"].n_unique()

    def group_stages(self, oof: OofPredictions) -> dict[str, GroupedSteps]:
        """Return the steps of each stage of `oof`, grouped by partition."""
        return group_stages(oof, self._task.scorer, self._step_partitions, len(self._attributes))

    def group_steps(
        self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None
    ) -> GroupedSteps:
        """Return the compared steps, in the arrays that `Metric.score` takes, by partition."""
        chunks = (
            StepChunk(
                labels[rows],
                predictions[rows],
                None if weights is None else weights[rows],
                self._step_partitions[rows],
            )
            for rows in iter_chunk_slices(len(labels))
        )
        return self._task.scorer.group_steps(chunks, len(self._attributes))

    def estimate_difference(self, left: GroupedSteps, right: GroupedSteps) -> Difference:
        """Return the left score minus the right score."""
        return self._estimator.estimate(left, right)

    def estimate_breakdowns(
        self, left: GroupedSteps, right: GroupedSteps
    ) -> dict[str, list[BreakdownRow]]:
        """Return the differences for each breakdown, and by target if the task has several."""
        task = self._task

        def build_row(
            values: dict[str, Any], indices: np.ndarray, sides: Sequence[GroupedSteps]
        ) -> BreakdownRow:
            attributes = self._attributes[indices]
            left_steps, right_steps = (steps.select_groups(indices) for steps in sides)
            difference = self._build_estimator(indices).estimate(left_steps, right_steps)
            return BreakdownRow(task, values, attributes["sequence"].n_unique(), difference)

        breakdowns: dict[str, list[BreakdownRow]] = {}
        for name, columns in task.by.items():
            distinct_columns = list(dict.fromkeys(columns))
            keys = [select_column(f"by {column}") for column in distinct_columns]
            categories = self._attributes.with_row_index().group_by(keys).agg("index").sort(keys)
            breakdowns[name] = []
            rows = categories.drop("index").rows()
            for row, indices in zip(rows, categories["index"], strict=True):
                values = dict(zip(distinct_columns, row, strict=True))
                breakdowns[name].append(build_row(values, indices.to_numpy(), (left, right)))
        if len(task.targets) > 1:
            breakdowns["target"] = []
            for target_index, target in enumerate(task.targets):
                labeled_indices = np.flatnonzero(left.label_weights[:, target_index])
                if len(labeled_indices):
                    sides = [steps.select_target(target_index) for steps in (left, right)]
                    target_row = build_row({"target": target}, labeled_indices, sides)
                    breakdowns["target"].append(target_row)
        return breakdowns

    def _build_estimator(self, partition_indexer: np.ndarray | slice) -> DifferenceEstimator:
        return DifferenceEstimator(
            self._attributes["unit"].to_numpy()[partition_indexer],
            self.fold_indices[partition_indexer],
            self._task.scorer.max_influence_count,
        )


def _assign_blocks(label_mask: np.ndarray) -> pl.Series:
    """Return the (steps,) block indices for a (steps,) mask, balanced by labeled steps."""
    cumulative_counts = label_mask.cumsum()
    block_indices = np.maximum(cumulative_counts - 1, 0) * BLOCK_COUNT // cumulative_counts[-1]
    return pl.Series(block_indices.astype(np.int8))
