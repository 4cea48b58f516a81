"""The result of a comparison, and its tables and figure. The field names are the JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vent.analysis.category_figures import (
    MAX_CATEGORY_COUNT,
    build_category_figure,
    format_category,
)
from vent.analysis.figures import Figure, build_line_trace, escape_label, get_palette_color
from vent.analysis.statistics import CONFIDENCE_LEVEL, Difference
from vent.pipeline.evaluation.results import Result
from vent.pipeline.evaluation.scoring import format_group_value
from vent.runtime.display import (
    DisplayElement,
    TextTable,
    format_extra_labels_warning,
    format_metric_value,
    format_simulated_label,
    pluralize,
)

SAMPLING_ONLY_FOOTNOTE = (
    "* This interval leaves out the variation between trainings, as its steps lie in one fold of "
    "a run. An imported run counts as one fold."
)


@dataclass(frozen=True)
class BreakdownRow(Result):
    """One category of a breakdown. Each item of `values` is also an attribute, by column name."""

    values: dict[str, Any]
    sequences: int
    final: Difference

    def get_public_fields(self) -> dict[str, Any]:
        """Return `values` followed by the other fields. A colliding name gets the suffix "_"."""
        declared_fields = super().get_public_fields()
        column_fields = {}
        for column, value in declared_fields.pop("values").items():
            column_fields[f"{column}_" if column in declared_fields else column] = value
        return column_fields | declared_fields


@dataclass(frozen=True)
class BlendComparison(Result):
    """The uniform blend of a run and the baseline, compared with the better of the two."""

    final_score: float | None  # None if it is undefined
    against: str  # the name of the better run
    difference: Difference


@dataclass(frozen=True)
class RunComparison(Result):
    """One run compared with the baseline. Each difference is its score minus the baseline's."""

    run: str
    score: float
    final_score: float
    before: Difference  # of the raw predictions
    after: Difference  # of the final predictions
    by: dict[str, list[BreakdownRow]]  # by breakdown name, and "target" if there are several
    blend: BlendComparison | None  # None without training data, or if a run has extra labels
    verdict: str


@dataclass(frozen=True)
class Comparison(Result):
    """Out-of-fold scores on the steps that all the compared runs have held out."""

    baseline: str
    score: float
    final_score: float
    others: list[RunComparison]
    sequences: int
    unit: str  # the sampling unit of the intervals: a sequence, a group or a block of steps
    units: int
    uses_side_input: bool
    unfinished: list[str]
    extra_labels: list[str]
    simulated: bool

    def plot(self, colors: Sequence[str] = ()) -> Figure:
        """Return a figure of the differences in the final score, overall and by breakdown.

        Only an interval that includes training variance has an error bar. `colors` has one item
        for each of `others`.
        """
        traces = []
        for index, other in enumerate(self.others):
            ticks = ["all"]
            differences = [other.after]
            for rows in other.by.values():
                if len(rows) <= MAX_CATEGORY_COUNT:
                    ticks += [
                        escape_label(format_category(row.values, row.values.values()))
                        for row in rows
                    ]
                    differences += [row.final for row in rows]
            color = colors[index] if colors else get_palette_color(index + 1)
            means = [difference.mean for difference in differences]
            error_bars = {"array": list(map(_get_plotted_margin, differences)), "width": 2}
            traces.append(
                build_line_trace(other.run, color, ticks, means, mode="markers", error_x=error_bars)
            )
        return build_category_figure(
            traces, self._difference_title, self.task.unit, scattermode="group", scattergap=0.5
        )

    def get_display_elements(self, *, include_breakdowns: bool = True) -> list[DisplayElement]:
        elements: list[DisplayElement] = [self._format_summary(), self._build_score_table()]
        differences = [other.after for other in self.others]
        if include_breakdowns:
            for name in self.others[0].by:
                elements.append(f"{self._difference_title}, by {name}:")
                elements.append(self._build_breakdown_table(name))
                differences += [row.final for other in self.others for row in other.by[name]]
        if any(difference.is_sampling_only for difference in differences):
            elements.append(SAMPLING_ONLY_FOOTNOTE)
        elements += [other.verdict for other in self.others]
        elements += format_extra_labels_warning(self.extra_labels)
        return elements

    @property
    def _difference_title(self) -> str:
        stage_prefix = "final " if self.uses_side_input else ""
        return f"Difference in {stage_prefix}{self.task.scorer.title} from {self.baseline}"

    def _format_summary(self) -> str:
        score_title = self.task.scorer.title
        if not self.uses_side_input:
            score_title = self.task.format_score_title(uses_side_input=False)
        scope = pluralize(self.sequences, self.task.noun) + format_simulated_label(self.simulated)
        if self.unfinished:
            scope += f", as {', '.join(self.unfinished)} is unfinished"
        return (
            f"Out-of-fold {score_title} on {scope}. Differences are from {self.baseline}, with "
            f"{CONFIDENCE_LEVEL:.0%} intervals over the folds and the "
            f"{pluralize(self.units, self.unit)}."
        )

    def _build_score_table(self) -> TextTable:
        rows = []
        if self.uses_side_input:
            rows.append(["raw", self.baseline, format_metric_value(self.score), ""])
            for other in self.others:
                rows.append(["", other.run, format_metric_value(other.score), str(other.before)])
        stage_name = "final" if self.uses_side_input else ""
        rows.append([stage_name, self.baseline, format_metric_value(self.final_score), ""])
        for other in self.others:
            rows.append(["", other.run, format_metric_value(other.final_score), str(other.after)])
        return TextTable(["", "run", self.task.scorer.title, "difference"], rows)

    def _build_breakdown_table(self, name: str) -> TextTable:
        categories = self.others[0].by[name]
        run_names = [other.run for other in self.others]
        rows = []
        for index, category in enumerate(categories):
            values = map(format_group_value, category.values.values())
            differences = [str(other.by[name][index].final) for other in self.others]
            rows.append([*values, f"{category.sequences:,}", *differences])
        return TextTable([*categories[0].values, f"{self.task.noun}s", *run_names], rows)


def _get_plotted_margin(difference: Difference) -> float | None:
    if difference.mean is None or difference.high is None or difference.is_sampling_only:
        return None
    return difference.high - difference.mean
