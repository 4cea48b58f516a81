"""Scores out-of-fold predictions, overall and by group. It reads no file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from vent.models.estimator import RAW_PREDICTION
from vent.models.metrics import GroupedSteps, sum_by_group
from vent.pipeline.evaluation.confusion import Confusion, compute_confusions
from vent.pipeline.evaluation.grouping import group_stages, index_groups, iter_chunk_slices
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, OofPredictions
from vent.pipeline.evaluation.results import Result
from vent.pipeline.tasks.task import Task
from vent.runtime.display import DisplayElement, TextTable, format_metric_value

STAGE_PREFIXES = {RAW_PREDICTION: "", FINAL_PREDICTION: "final_"}  # of a score's name


@dataclass(frozen=True)
class Score(Result):
    """A run's out-of-fold scores.

    `score` is the task's metric of the raw predictions, and `final_score` that of the final ones.
    Each metric is also a field by its own name, as `mae` and `final_mae` are for all numbers. A
    score is None if it is undefined, or is final and needs training data that is not available.
    """

    metric: str  # the name of the task's metric
    values: dict[str, float | None] = field(metadata={"inline": True})  # keyed as "final_mae"
    exact_fraction: float | None  # the fraction of steps whose target the side input determines
    steps: int  # the largest count of labeled steps among the targets
    # The same scores, and `steps`, for each "fold", each "target" and each breakdown of the task.
    by: dict[str, list[dict[str, Any]]]
    confusion: list[Confusion]  # for each class target
    # The score of the best constant, fitted on each fold's training labels; None if it is unknown.
    constant_score: float | None = None
    fold_constant_scores: list[float | None] = field(default_factory=list, repr=False)
    undefined_reason: str = field(default="", repr=False)  # why `score` is None

    @property
    def score(self) -> float | None:
        return self.values["score"]

    @property
    def final_score(self) -> float | None:
        return self.values["final_score"]

    def get_titled_values(self) -> dict[str, float | None]:
        """Return the raw and the final score, or only the final one if no step is exact."""
        title = self.task.scorer.title
        if self.score is None:
            return {title: None}
        if self.exact_fraction or self.final_score is None:
            return {f"raw {title}": self.score, f"final {title}": self.final_score}
        if self.exact_fraction == 0:
            title = self.task.format_score_title(uses_side_input=False)
        return {title: self.final_score}

    def get_fold_score(self, fold: int) -> "Score | None":
        """Return the score of one fold; None if that holds out no label."""
        for row in self.by["fold"]:
            if row["fold"] == fold and row["steps"]:
                values = {name: row.get(name) for name in self.values}
                score = replace(self, values=values, steps=row["steps"], by={}, confusion=[])
                if self.fold_constant_scores:
                    return replace(score, constant_score=self.fold_constant_scores[fold])
                return score
        return None

    def describe_constant(self) -> list[str]:
        """Return a line with any `constant_score`, which says if the model loses to it."""
        if self.constant_score is None:
            return []
        line = f"The best constant scores {format_metric_value(self.constant_score)}."
        model_score = self.score if self.final_score is None else self.final_score
        if model_score is not None:
            if math.isclose(model_score, self.constant_score):
                line += " This model is no better than a constant."
            elif self.task.scorer.to_loss(model_score - self.constant_score) > 0:
                line += " This model is worse than a constant."
        return [line]

    def build_breakdown_tables(self) -> list[DisplayElement]:
        headings = {"final_score": self.task.scorer.title}
        if self.final_score is None and self.score is not None:
            headings = {"score": "raw"}
        elif self.exact_fraction:
            headings = {"score": "raw", "final_score": "final"}
        tables: list[DisplayElement] = []
        for name, rows in self.by.items():
            keys = self.task.by.get(name, [name])
            text_rows = [_format_breakdown_row(row, keys, headings) for row in rows]
            if text_rows:
                tables.append(TextTable([*keys, *headings.values(), "steps"], text_rows))
        for confusion in self.confusion:
            tables += confusion.get_display_elements()
        return tables

    def get_display_elements(self) -> list[DisplayElement]:
        summary = TextTable.from_mapping(self.get_titled_values())
        remarks = [*filter(None, [self.undefined_reason]), *self.describe_constant()]
        return [summary, *remarks, *self.build_breakdown_tables()]


@dataclass(frozen=True)
class _Cells:
    """The steps in cells, one for each combination of the key columns of all the breakdowns."""

    keys: pl.DataFrame  # a row for each cell
    label_counts: np.ndarray  # (cells, targets)
    steps: dict[str, GroupedSteps]  # by the name of the score, such as "final_mae"

    @classmethod
    def from_oof(cls, oof: OofPredictions, key_columns: Sequence[str]) -> "_Cells":
        task = oof.task
        keys, cell_indices = index_groups(oof.frame, key_columns)
        label_counts = np.zeros((keys.height, len(task.targets)), np.int64)
        for rows in iter_chunk_slices(len(oof)):
            for index in range(len(task.targets)):
                labeled_cells = cell_indices[rows][~np.isnan(oof.take(rows).get_labels(index))]
                label_counts[:, index] += np.bincount(labeled_cells, minlength=keys.height)
        steps = {}
        for metric in task.reported_metrics:
            for stage, stage_steps in group_stages(oof, metric, cell_indices, keys.height).items():
                steps[STAGE_PREFIXES[stage] + metric.name] = stage_steps
        for stage in oof.stages:
            prefix = STAGE_PREFIXES[stage]
            steps[f"{prefix}score"] = steps[prefix + task.scorer.name]
        return cls(keys, label_counts, steps)

    def score_groups(self, keys: Mapping[str, str]) -> pl.DataFrame:
        """Return the table of `score_groups`. Without `keys`, all the steps are one group."""
        groups, group_indices = index_groups(self.keys, list(keys.values()))
        # Several names can share one object, which is then scored once.
        distinct_steps = {id(steps): steps for steps in self.steps.values()}
        scores = {
            identity: steps.merge_groups(group_indices).score_groups()
            for identity, steps in distinct_steps.items()
        }
        columns = {name: scores[id(steps)] for name, steps in self.steps.items()}
        columns["steps"] = sum_by_group(self.label_counts, group_indices).max(axis=1).astype(int)
        table = pl.DataFrame(columns).fill_nan(None)
        key_columns = [groups[column].alias(alias) for alias, column in keys.items()]
        return pl.DataFrame(
            [*key_columns, *(series for series in table if series.name not in keys)]
        )

    def select_target(self, index: int) -> "_Cells":
        selected = {id(steps): steps.select_target(index) for steps in self.steps.values()}
        steps = {name: selected[id(steps)] for name, steps in self.steps.items()}
        return _Cells(self.keys, self.label_counts[:, [index]], steps)


def score_oof(oof: OofPredictions) -> Score:
    """Return the overall scores, and those by fold, by breakdown and by target."""
    task = oof.task
    breakdowns = {} if oof.folds is None else {"fold": {"fold": oof.folds.name}}
    for name, columns in task.by.items():
        if set(columns) <= set(oof.frame.columns):
            breakdowns[name] = {column: column for column in columns}
    # One pass over the steps serves all the breakdowns.
    cells = _Cells.from_oof(oof, [name for keys in breakdowns.values() for name in keys.values()])
    by: dict[str, list[dict[str, Any]]] = {name: [] for name in ("fold", *task.by)}
    for name, keys in breakdowns.items():
        by[name] = cells.score_groups(keys).to_dicts()
    if len(task.targets) > 1:
        by["target"] = [
            {"target": name} | cells.select_target(index).score_groups({}).row(0, named=True)
            for index, name in enumerate(task.targets)
        ]
    overall = cells.score_groups({}).row(0, named=True)
    is_defined = overall["score"] is not None
    return Score(
        task=task,
        metric=task.scorer.name,
        values={name: overall.get(name) for name in list_score_names(task)},
        exact_fraction=None if oof.exact_mask is None else float(oof.exact_mask.to_numpy().mean()),
        steps=overall["steps"],
        by=by,
        confusion=compute_confusions(oof),
        undefined_reason="" if is_defined else cells.steps["score"].explain_undefined_score(),
    )


def list_score_names(task: Task) -> list[str]:
    """Return the keys of `Score.values`."""
    metric_names = ["score", *(metric.name for metric in task.reported_metrics)]
    return [prefix + name for name in metric_names for prefix in STAGE_PREFIXES.values()]


def score_groups(oof: OofPredictions, keys: Mapping[str, str]) -> pl.DataFrame:
    """Return the scores and `steps` of each group. `keys` maps output names to frame columns."""
    return _Cells.from_oof(oof, list(keys.values())).score_groups(keys)


def format_group_value(value: object) -> str:
    """Return a value of a breakdown's column as text."""
    if value is None or value != value:
        return "(empty)"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _format_breakdown_row(
    row: Mapping[str, Any], key_names: Iterable[str], score_names: Iterable[str]
) -> list[str]:
    """Return a group's keys, scores and step count as text."""
    keys = [format_group_value(row[name]) for name in key_names]
    scores = ["-" if row[name] is None else format_metric_value(row[name]) for name in score_names]
    return [*keys, *scores, f"{row['steps']:,}"]
