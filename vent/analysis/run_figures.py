"""Figures of runs: learning curves, and scores by breakdown, by step and by segment."""

import math
from collections.abc import Sequence

import numpy as np

from vent.analysis.category_figures import (
    build_category_figure,
    build_faceted_figure,
    format_category_ticks,
    select_categories,
)
from vent.analysis.figures import (
    PERCENT_Y_AXIS,
    Figure,
    build_bar_trace,
    build_figure,
    build_line_trace,
)
from vent.analysis.score_tables import (
    MAX_POINT_COUNT,
    RunScoreTables,
    RunStyle,
    select_error_metric,
)
from vent.analysis.segments import has_split_sequences
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task

MAX_MARKED_EPOCH_COUNT = 19  # A longer learning curve has no markers.


def plot_learning_curves(task: Task, styles: Sequence[RunStyle]) -> dict[str, Figure]:
    """Return the figures of the training loss and of the held-out score, by name."""
    stage_prefix = "raw " if task.side_input_terms else ""
    held_out_title = f"Held-out {stage_prefix}{task.scorer.title}"
    return {
        "loss": _plot_history(styles, "loss", "Training loss"),
        "held-out error": _plot_history(styles, f"held_out_{task.metric}", held_out_title),
    }


def plot_scores(task: Task, run_tables: Sequence[RunScoreTables]) -> dict[str, Figure]:
    """Return the figures of the scores by breakdown, by target and by step, by name.

    Raw scores are included only if a run has exact steps or lacks final scores.
    """
    metric = task.scorer
    has_exact_steps = any(tables.has_exact_steps for tables in run_tables)
    title_by_column = {}
    if has_exact_steps or not all(tables.has_final for tables in run_tables):
        title_by_column["score"] = f"Raw {metric.title}"
    title_by_column["final_score"] = f"Final {metric.title}" if has_exact_steps else metric.title

    breakdown_names = list(task.by)
    if len(metric.scored_targets) > 1:
        breakdown_names.append("target")
    figures = {}
    score_names = {column: column.replace("score", metric.name) for column in title_by_column}
    for column, title in title_by_column.items():
        figure = _plot_scores_by_step(task, run_tables, column, title)
        figures[f"{score_names[column]} by step"] = figure
    for name in breakdown_names:
        for column, title in title_by_column.items():
            figure = _plot_breakdown(task, run_tables, name, column, title)
            figures[f"{score_names[column]} by {name}"] = figure
    return figures


def plot_concentration_curves(task: Task, run_tables: Sequence[RunScoreTables]) -> Figure:
    """Return the cumulative fraction of the final error over the segments, worst first."""
    metric = select_error_metric(task.scorer)
    # Quadratic spacing puts more points near 0, where the curve is steepest.
    segment_fractions = np.linspace(0, 1, MAX_POINT_COUNT + 1) ** 2
    traces = []
    for tables in run_tables:
        if not tables.has_final:
            continue
        term_sums = tables.segment_errors.drop_nulls("error")["term_sum"].to_numpy()
        if len(term_sums) < 2 or term_sums.sum() == 0:
            continue
        cumulative_sums = np.append(0, np.sort(term_sums)[::-1].cumsum())
        term_fractions = np.interp(
            segment_fractions,
            np.linspace(0, 1, len(cumulative_sums)),
            cumulative_sums / cumulative_sums[-1],
        )
        style = tables.style
        traces.append(build_line_trace(style.label, style.color, segment_fractions, term_fractions))
    is_split = any(has_split_sequences(tables.segment_errors["key"]) for tables in run_tables)
    noun = "segment" if is_split else task.noun
    figure = build_figure(
        traces,
        f"Cumulative {metric.term_title}, by {noun}",
        f"fraction of {noun}s, worst first",
        "fraction of the total",
        **PERCENT_Y_AXIS,
    )
    return figure.update_xaxes(tickformat=".0%")


def _plot_history(styles: Sequence[RunStyle], column: str, title: str) -> Figure:
    """Plot `column` of each run's history. The y axis is logarithmic if all values are positive."""
    traces = []
    axis_type = "log"
    for style in styles:
        model_names, epochs, values = _read_history_column(style.run, column)
        if not epochs:
            continue
        if any(value is not None and value <= 0 for value in values):
            axis_type = "linear"
        trace = build_line_trace(
            style.label, style.color, epochs, values, customdata=model_names, line_width=1
        )
        trace["hovertemplate"] = "fold %{customdata}, epoch %{x}: %{y}"
        if style.run.recipe.epoch_count <= MAX_MARKED_EPOCH_COUNT:
            trace["mode"] = "lines+markers"
        traces.append(trace)
    y_axis = {"type": axis_type, "tickformat": ".3~g", "nticks": 5}
    return build_figure(traces, title, "epoch", "", yaxis=y_axis, meta={"customdata": "fold"})


def _read_history_column(
    run: Run, column: str
) -> tuple[list[str | None], list[float | None], list[float | None]]:
    """Return the folds, epochs and values of all the run's models. None terminates each curve."""
    model_names: list[str | None] = []
    epochs: list[float | None] = []
    values: list[float | None] = []
    for model_index in range(run.record.models):
        rows = [
            row for row in run.read_history(model_index) if math.isfinite(row.get(column, math.nan))
        ]
        if not rows:
            continue
        model_name = _format_fold(run, model_index)
        stride = len(rows) // MAX_POINT_COUNT + 1
        start_index = (len(rows) - 1) % stride  # so that the last epoch is included
        for row in rows[start_index::stride]:
            model_names.append(model_name)
            epochs.append(row["epoch"])
            values.append(float(f"{row[column]:.5g}"))
        model_names.append(None)
        epochs.append(None)
        values.append(None)
    return model_names, epochs, values


def _format_fold(run: Run, model_index: int) -> str:
    """Return the fold that a model holds out."""
    if not run.has_score:
        return f"none ({run.model_noun} {model_index})"
    if run.record.is_forward and model_index == run.record.models - 1:
        return "none (final model)"
    return str(model_index)


def _plot_breakdown(
    task: Task, run_tables: Sequence[RunScoreTables], name: str, score_column: str, title: str
) -> Figure:
    """Plot the runs' scores in the same categories: all of them, or the worst."""
    columns = task.by.get(name, [name])
    styled_scores = []
    for tables in run_tables:
        table = tables.by_breakdown.get(name)
        if table is not None and score_column in table:
            table = table.drop_nulls(score_column)
            ticks = format_category_ticks(columns, table)
            styled_scores.append((tables.style, dict(zip(ticks, table[score_column], strict=True))))
    loss_maps = (
        {tick: task.scorer.to_loss(score) for tick, score in scores.items()}
        for _, scores in styled_scores
    )
    ticks, title_suffix = select_categories(loss_maps, "worst")
    traces = [
        build_bar_trace(style.label, style.color, ticks, map(scores.get, ticks))
        for style, scores in styled_scores
        if scores
    ]
    title = f"{title}, by {' and '.join(columns)}{title_suffix}"
    if name == "target":  # Targets can differ in scale.
        return build_faceted_figure(traces, title, task.unit)
    return build_category_figure(traces, title, task.unit)


def _plot_scores_by_step(
    task: Task, run_tables: Sequence[RunScoreTables], score_column: str, title: str
) -> Figure:
    traces = []
    for tables in run_tables:
        table = tables.by_step
        if score_column in table and table[score_column].count():
            style = tables.style
            traces.append(
                build_line_trace(style.label, style.color, table["step"], table[score_column])
            )
    x_title = f"step index within the {task.noun}" if task.sequence else "step index"
    return build_figure(traces, f"{title}, by step", x_title, task.unit, yaxis_rangemode="tozero")
