"""Figures of class targets: confusion matrices, and each class's precision and recall."""

from collections.abc import Sequence

import numpy as np

from vent.analysis.category_figures import (
    MARGIN_HEIGHT,
    MIN_PLOT_HEIGHT,
    build_category_axis,
    build_category_figure,
    compute_tick_height,
    select_categories,
)
from vent.analysis.figures import (
    PERCENT_X_AXIS,
    Figure,
    build_bar_trace,
    build_figure,
    escape_label,
    format_short_tick,
)
from vent.analysis.score_tables import RunScoreTables, RunStyle
from vent.pipeline.evaluation.confusion import Confusion

MAX_LABELED_CLASS_COUNT = 12  # On a phone, a cell of a larger matrix has no room for two digits.
CLASS_AXIS_HEIGHT = 60  # pixels, for the rotated names of the predicted classes
CONFUSION_COLORS = ("#ffffff", "#1f5fa8")  # of 0% and 100%


def plot_classes(run_tables: Sequence[RunScoreTables]) -> dict[str, Figure]:
    """Return each class target's precision, its recall and each run's confusion matrix, by name."""
    confusions_by_target: dict[str, list[tuple[RunStyle, Confusion]]] = {}
    for tables in run_tables:
        for confusion in tables.confusions:
            confusions_by_target.setdefault(confusion.target, []).append((tables.style, confusion))
    figures = {}
    for target, styled_confusions in confusions_by_target.items():
        for statistic in ("precision", "recall"):
            figures[f"{statistic} of {target}"] = _plot_statistic(styled_confusions, statistic)
        for style, confusion in styled_confusions:
            name = f"confusion of {target} in {style.run.name}"
            figures[name] = _plot_confusion_matrix(confusion, style.label)
    return figures


def _plot_statistic(
    styled_confusions: Sequence[tuple[RunStyle, Confusion]], statistic: str
) -> Figure:
    """Plot each run's `statistic`, "precision" or "recall", for the same classes."""
    sizes = (_count_labels(confusion) for _, confusion in styled_confusions)
    ticks, title_suffix = select_categories(sizes, "largest")
    traces = []
    for style, confusion in styled_confusions:
        values = getattr(confusion, statistic)
        value_by_tick = dict(zip(map(escape_label, confusion.classes), values, strict=True))
        traces.append(
            build_bar_trace(style.label, style.color, ticks, map(value_by_tick.get, ticks))
        )
    target = styled_confusions[0][1].target
    title = f"{statistic.capitalize()} of {target}, by class{title_suffix}"
    return build_category_figure(traces, title, statistic, xaxis_range=[0, 1], **PERCENT_X_AXIS)


def _plot_confusion_matrix(confusion: Confusion, run_label: str) -> Figure:
    """Plot the percentage of each true class that is predicted as each class."""
    label_counts = _count_labels(confusion)
    ticks, title_suffix = select_categories([label_counts], "largest")
    class_indices = list(map(list(label_counts).index, ticks))
    counts = np.asarray(confusion.counts)
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    cells = np.ix_(class_indices, class_indices)
    trace = {
        "type": "heatmap",
        "name": escape_label(run_label),
        "x": ticks,
        "y": ticks,
        "z": percentages[cells].round(2).tolist(),
        "customdata": counts[cells].tolist(),
        "zmin": 0,
        "zmax": 100,
        "colorscale": CONFUSION_COLORS,
        "showscale": False,
        "hovertemplate": (
            "true: %{y}<br>predicted: %{x}<br>%{customdata:,} steps, %{z}%<extra></extra>"
        ),
    }
    if len(ticks) <= MAX_LABELED_CLASS_COUNT:
        texts = [[f"{value:.0f}" if value else "" for value in row] for row in percentages[cells]]
        trace |= {"text": texts, "texttemplate": "%{text}", "textfont": {"size": 10}}
    y_axis = build_category_axis(ticks) | {"title_text": "true class"}
    short_ticks = {
        tick: format_short_tick(confusion.classes[index])
        for tick, index in zip(ticks, class_indices, strict=True)
    }
    plot_height = max(compute_tick_height(y_axis) * len(ticks), MIN_PLOT_HEIGHT)
    figure = build_figure(
        [trace],
        f"Confusion matrix of {confusion.target} in {run_label}, in % of each row{title_suffix}",
        "predicted class",
        "",
        height=plot_height + CLASS_AXIS_HEIGHT + MARGIN_HEIGHT,
        showlegend=False,
        meta={"corner": "true \\ predicted"},
    )
    x_axis = {"type": "category", "dtick": 1, "labelalias": short_ticks, "autotickangles": [0, -90]}
    return figure.update_layout(xaxis=x_axis, yaxis=y_axis)


def _count_labels(confusion: Confusion) -> dict[str, float]:
    """Return the number of steps of each true class, keyed by its tick."""
    ticks = map(escape_label, confusion.classes)
    return dict(zip(ticks, np.sum(confusion.counts, axis=1).tolist(), strict=True))
