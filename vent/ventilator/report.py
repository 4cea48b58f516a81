"""The ventilator's additions to the report: `u_in`, the time steps, and the matched steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from vent.analysis.category_figures import build_category_figure, format_category_ticks
from vent.analysis.figures import (
    PERCENT_X_AXIS,
    PERCENT_Y_AXIS,
    Figure,
    build_bar_trace,
    build_figure,
    build_line_trace,
)
from vent.analysis.overview import SampledTable, plot_distribution
from vent.analysis.report_extension import ReportExtension
from vent.analysis.score_tables import RunScoreTables
from vent.pipeline.evaluation.oof import OofPredictions
from vent.pipeline.evaluation.scoring import score_groups
from vent.pipeline.tasks.task import Task
from vent.runtime.display import DisplayElement, TextTable, format_metric_value
from vent.tables.sequences import Sequences

LUNG_COLUMNS = ("R", "C")
_STEP = pl.col("step")
_MATCHED_STEP = pl.when("matched").then(_STEP)
_FIRST_MATCHED_STEP = _MATCHED_STEP.min().over("breath_id")
_LAST_MATCHED_STEP = _MATCHED_STEP.max().over("breath_id")
# A scored step's kind is the first whose condition it satisfies.
STEP_KIND_CONDITIONS = {
    "matched": pl.col("matched"),
    "in a breath with no match": _FIRST_MATCHED_STEP.is_null(),
    "first step of a breath": _STEP.eq(0),
    "before the first match": _STEP.lt(_FIRST_MATCHED_STEP),
    "between matches": _STEP.lt(_LAST_MATCHED_STEP),
    "after the last match": pl.lit(True),
}
STEP_KINDS = tuple(STEP_KIND_CONDITIONS)

# Each table, with the result of `_select_scored_steps` for it.
TableSteps = Sequence[tuple[SampledTable, pl.DataFrame]]


class VentilatorReportExtension(ReportExtension):
    def select_inputs(self, task: Task) -> Sequence[str]:
        return ["u_in"]

    def select_clock(self, train: Sequences) -> None:
        """Breaths are plotted by step, as the matcher and the other figures count steps."""

    def describe_final_stage(self, *, use_side_input: bool) -> str:
        return (
            "after matching and snapping" if use_side_input else "after snapping, without matches"
        )

    def build_data_figures(self, tables: Sequence[SampledTable]) -> dict[str, Figure]:
        table_steps = [(table, _select_scored_steps(table)) for table in tables]
        intervals_by_role = {table.role: steps["dt"].drop_nans() for table, steps in table_steps}
        figures = {
            "u_in by step": _plot_mean_by_step(table_steps, "u_in", "Mean u_in by step", "u_in"),
            "dt": plot_distribution(intervals_by_role, "Time between steps", "seconds"),
        }
        if tables[0].sample.side_input:
            figures["matched by step"] = _plot_mean_by_step(
                table_steps, "matched", "Matched fraction, by step", "", **PERCENT_Y_AXIS
            )
            figures["matched by lung"] = _plot_matched_fraction_by_lung(table_steps)
        return figures

    def summarize_oof(self, oof: OofPredictions) -> pl.DataFrame | None:
        """Return the scores of each `kind` in STEP_KINDS; None if no step is matched.

        `step_fraction` is the kind's fraction of the steps. The `contribution` column sums to the
        final MAE.
        """
        if not oof.has_exact_steps:
            return None
        kind_index = pl.coalesce(
            pl.when(condition).then(index)
            for index, condition in enumerate(STEP_KIND_CONDITIONS.values())
        )
        scores = score_groups(oof.with_columns(kind_index.alias("kind")), {"kind": "kind"})
        return scores.with_columns(
            pl.col("kind").replace_strict(dict(enumerate(STEP_KINDS))),
            step_fraction=pl.col("steps") / pl.sum("steps"),
            contribution=pl.col("final_mae") * pl.col("steps") / pl.sum("steps"),
        )

    def build_run_figures(self, run_tables: Sequence[RunScoreTables]) -> dict[str, Figure]:
        """Return a bar chart of each step kind's contribution to each run's final MAE."""
        traces = []
        for tables in run_tables:
            scores = tables.extension_table
            if scores is not None:
                style = tables.style
                traces.append(
                    build_bar_trace(
                        style.label, style.color, scores["kind"], scores["contribution"]
                    )
                )
        figure = build_category_figure(
            traces, "Contribution to the final MAE, by kind of step", "cmH2O"
        )
        return {"final_mae by kind of step": figure}

    def build_run_elements(self, tables: RunScoreTables) -> list[DisplayElement]:
        if tables.extension_table is None:
            return []
        columns = ["kind", "step_fraction", "mae", "final_mae", "contribution"]
        rows = [
            [kind, f"{step_fraction:.1%}", *map(format_metric_value, scores)]
            for kind, step_fraction, *scores in tables.extension_table.select(columns).rows()
        ]
        headings = ["fraction", "raw MAE", "final MAE", "contribution"]
        return [TextTable([f"steps of {tables.run.name}", *headings], rows)]


def _select_scored_steps(table: SampledTable) -> pl.DataFrame:
    """Return the sample's scored steps: R, C, u_in, step, dt and, if it has matches, `matched`."""
    sample = table.sample
    step_indices = sample.positions
    intervals = np.where(step_indices > 0, np.diff(sample["time_step"], prepend=0), np.nan)
    columns = {"step": step_indices[sample.scored], "dt": intervals[sample.scored]}
    if sample.side_input:
        columns["matched"] = ~np.isnan(sample.side_input.values)
    return sample.select_scored_columns([*LUNG_COLUMNS, "u_in"]).with_columns(**columns)


def _plot_mean_by_step(
    table_steps: TableSteps, column: str, title: str, y_title: str, **layout_overrides: Any
) -> Figure:
    traces = []
    for table, steps in table_steps:
        means = steps.group_by("step").agg(pl.mean(column)).sort("step")
        traces.append(build_line_trace(table.role, table.color, means["step"], means[column]))
    return build_figure(
        traces, title, "scored step", y_title, yaxis_rangemode="tozero", **layout_overrides
    )


def _plot_matched_fraction_by_lung(table_steps: TableSteps) -> Figure:
    traces = []
    for table, steps in table_steps:
        fractions = steps.group_by(LUNG_COLUMNS).agg(pl.mean("matched")).sort(LUNG_COLUMNS)
        ticks = format_category_ticks(LUNG_COLUMNS, fractions)
        traces.append(build_bar_trace(table.role, table.color, ticks, fractions["matched"]))
    return build_category_figure(traces, "Matched fraction, by R and C", "", **PERCENT_X_AXIS)
