"""Figures with a row for each category. Rows, unlike columns, fit long names on a narrow screen."""

import heapq
import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import polars as pl

from vent.analysis.figures import Figure, Trace, build_figure, escape_label, shorten_text
from vent.pipeline.evaluation.scoring import format_group_value

MAX_CATEGORY_COUNT = 40  # per figure
# In characters. A phone's screen is shared by the ticks and the title of the value axis.
TICK_LINE_LENGTH = 17
TITLE_LINE_LENGTH = 26
MAX_LABEL_LENGTH = 50
# Vertical sizes, in pixels.
TICK_LINE_HEIGHT = 16
BAR_HEIGHT = 16  # fits a text label
MAX_BAR_GROUP_HEIGHT = 48  # The bars of many runs get thinner.
ROW_SPACING = 6
FACET_AXIS_HEIGHT = 30
MIN_PLOT_HEIGHT = 150
MARGIN_HEIGHT = 110  # for the title, the value axis and the legend


def build_category_figure(
    traces: Sequence[Trace], title: str, value_title: str, **layout_overrides: Any
) -> Figure:
    """Return a figure of `traces`, whose `x` are escaped category ticks and `y` are values.

    The figure is transposed: its categories are on the y axis, from top to bottom.
    """
    ticks = list(dict.fromkeys(tick for trace in traces for tick in trace["x"]))
    axis = build_category_axis(ticks)
    trace_count = len({trace["name"] for trace in traces})
    bar_group_height = min(BAR_HEIGHT * trace_count, MAX_BAR_GROUP_HEIGHT)
    row_height = max(compute_tick_height(axis), bar_group_height + ROW_SPACING)
    layout = {
        "height": max(row_height * len(ticks), MIN_PLOT_HEIGHT) + MARGIN_HEIGHT,
        "yaxis": axis,
        "xaxis_title_text": _wrap_label(value_title, TITLE_LINE_LENGTH),
        "xaxis_showgrid": True,
        "xaxis_zeroline": True,
    }
    transposed_traces = [
        trace | {"x": trace["y"], "y": trace["x"], "orientation": "h"} for trace in traces
    ]
    return build_figure(transposed_traces, title, "", "", **layout | layout_overrides)


def build_faceted_figure(traces: Sequence[Trace], title: str, value_title: str) -> Figure:
    """As `build_category_figure`, but each category has its own value axis.

    All `traces` must have the same ticks.
    """
    ticks = traces[0]["x"] if traces else []
    facet_traces = []
    for index, tick in enumerate(ticks):
        facet = {"xaxis": f"x{index + 1}", "yaxis": f"y{index + 1}", "showlegend": index == 0}
        for trace in traces:
            point = {"x": [tick], "y": [trace["y"][index]], "legendgroup": trace["name"]}
            facet_traces.append(trace | facet | point)
    figure = build_category_figure(facet_traces, title, "")
    plot_height = figure.layout.height - MARGIN_HEIGHT + FACET_AXIS_HEIGHT * len(ticks)
    axes = {}
    for index, tick in enumerate(ticks):
        bottom = 1 - (index + 1) / len(ticks)
        domain = [bottom + FACET_AXIS_HEIGHT / plot_height, 1 - index / len(ticks)]
        y_axis = build_category_axis([tick]) | {"domain": domain, "anchor": f"x{index + 1}"}
        axes[f"yaxis{index + 1}"] = y_axis
        axes[f"xaxis{index + 1}"] = {"anchor": f"y{index + 1}", "showgrid": True}
    if ticks:
        axes[f"xaxis{len(ticks)}"]["title_text"] = escape_label(value_title)
    return figure.update_layout(axes, overwrite=True, height=plot_height + MARGIN_HEIGHT)


def build_category_axis(ticks: Sequence[str]) -> dict[str, Any]:
    """Return a y axis that lists every one of the escaped `ticks` downwards, and wraps them."""
    aliases = {}
    for tick in ticks:
        text = html.unescape(tick)
        if len(text) > TICK_LINE_LENGTH:
            aliases[tick] = _wrap_label(text, TICK_LINE_LENGTH)
    return {
        "type": "category",
        "categoryarray": ticks,
        "labelalias": aliases,
        "autorange": "reversed",
        "dtick": 1,
        "showgrid": False,
    }


def compute_tick_height(axis: Mapping[str, Any]) -> int:
    """Return the row height in pixels that fits each tick of a `build_category_axis`."""
    aliases = [axis["labelalias"].get(tick, "") for tick in axis["categoryarray"]]
    line_counts = [alias.count("<br>") + 1 for alias in aliases]
    # A tick is centered in its row, so it can extend into the row of a shorter neighbor.
    pair_line_count = max(map(sum, pairwise(line_counts)), default=2)
    return TICK_LINE_HEIGHT * pair_line_count // 2 + ROW_SPACING


def select_categories(
    priority_maps: Iterable[Mapping[str, float]], adjective: str
) -> tuple[list[str], str]:
    """Return the ticks that all the traces of a figure share, and a suffix for its title.

    Each of `priority_maps` has one trace's priority for each tick. Of too many ticks, those with
    the highest priority in any trace are selected, and the suffix describes them by `adjective`.
    """
    priority_by_tick: dict[str, float] = {}
    for priorities in priority_maps:
        for tick, priority in priorities.items():
            priority_by_tick[tick] = max(priority, priority_by_tick.get(tick, priority))
    if len(priority_by_tick) <= MAX_CATEGORY_COUNT:
        return list(priority_by_tick), ""
    ticks = heapq.nlargest(MAX_CATEGORY_COUNT, priority_by_tick, priority_by_tick.__getitem__)
    return ticks, f" (the {adjective} {MAX_CATEGORY_COUNT} of {len(priority_by_tick):,})"


def format_category(columns: Iterable[str], values: Iterable[object]) -> str:
    """Return a breakdown's category, as in "site north, year 2020". Extra values are ignored."""
    pairs = zip(columns, values, strict=False)
    return ", ".join(f"{column} {format_group_value(value)}" for column, value in pairs)


def format_category_ticks(columns: Sequence[str], table: pl.DataFrame) -> list[str]:
    """Return an escaped tick for each row of `table`, whose leading columns are `columns`."""
    return [escape_label(format_category(columns, row)) for row in table.rows()]


def _wrap_label(text: str, line_length: int) -> str:
    """Return up to MAX_LABEL_LENGTH characters of `text` as escaped lines."""
    lines = textwrap.wrap(shorten_text(text, MAX_LABEL_LENGTH), line_length)
    return "<br>".join(map(escape_label, lines))
