"""The viewer's figure: a stack of panels whose traces get their values from a segment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from vent.analysis.figures import (
    EXACT_FORMAT,
    HTML_ENTITIES,
    MAX_SHORT_TICK_LENGTH,
    SECONDARY_COLOR,
    Figure,
    Trace,
    build_figure,
    build_line_trace,
    escape_label,
    format_axis_title,
    format_short_tick,
    get_class_color,
    select_line_mode,
)

# Vertical sizes, in pixels.
PANEL_SPACING = 32  # includes a panel's title
BAND_HEIGHT = 28
MARGIN_HEIGHT = 130  # for the title, the x axis and the legend
BAND_FRACTION = 0.85  # of BAND_HEIGHT; the rest separates two bands
LEGEND_STYLE_KEYS = ("mode", "line_dash", "visible")  # A legend entry copies them from its line.


class ViewerFigure:
    """Collects panels from top to bottom. A trace is added to the latest panel.

    Every `values` argument is a (steps,) series that concatenates the segments, which start at
    `offsets`, (segments + 1,).
    """

    def __init__(self, offsets: np.ndarray) -> None:
        self._offsets = offsets
        self._panels: list[tuple[str, int, dict[str, Any]]] = []  # the title, height and y axis
        self._overlay_axes: dict[str, dict[str, Any]] = {}
        self._traces: list[Trace] = []
        self._values: list[pl.Series] = []  # of each trace
        self._legend_traces: list[Trace] = []  # without values
        self._axis_numbers: list[int] = []  # of each panel
        self._class_count = 0

    def add_panel(self, title: str, height: int, **axis: Any) -> None:
        self._axis_numbers.append(len(self._panels) + len(self._overlay_axes) + 1)
        self._panels.append((title, height, {"hoverformat": EXACT_FORMAT} | axis))

    def add_input_panel(self, values: pl.Series, height: int) -> None:
        """Add a panel with one step line of numbers or of text."""
        name, values = values.name, values.alias("")
        if values.dtype.is_numeric():
            self.add_panel(name, height, type="linear")
        else:
            values = values.cast(pl.String)
            long_texts = (
                values.filter(values.str.len_chars() > MAX_SHORT_TICK_LENGTH).unique().sort()
            )
            aliases = {escape_label(text): format_short_tick(text) for text in long_texts}
            self.add_panel(name, height, type="category", labelalias=aliases)
            values = values.str.replace_many(HTML_ENTITIES)
        self.add_line(name, SECONDARY_COLOR, values, line_shape="hvh")

    def add_line(
        self, name: str, color: str, values: pl.Series, group: str = "", **style: Any
    ) -> None:
        """Add a line. The lines of a nonempty `group` share one legend entry with that name."""
        separated_mask = np.insert(values.is_not_null().to_numpy(), self._offsets[1:-1], False)
        style = {"mode": select_line_mode(separated_mask)} | style
        self._add_trace(build_line_trace(name, color, None, None, **style), values, group)
        if group and all(trace.get("legendgroup") != group for trace in self._legend_traces):
            legend_style = {key: style[key] for key in LEGEND_STYLE_KEYS if key in style}
            self._add_legend_trace(group, color, legendgroup=group, **legend_style)

    def add_band_panel(
        self,
        title: str,
        class_names: Sequence[str],
        bands: Sequence[tuple[str, pl.Series]],
        legend_prefix: str,
    ) -> None:
        """Add a panel with a band for each (row title, class indices) in `bands`.

        The legend has the color of each class, with `legend_prefix` before its name.
        """
        self.add_panel(
            title,
            BAND_HEIGHT * len(bands),
            tickvals=list(range(len(bands))),
            ticktext=[format_short_tick(row_title) for row_title, _ in bands],
            range=[len(bands) - 0.5, -0.5],
            fixedrange=True,
            showgrid=False,
            zeroline=False,
        )
        hover_axis = f"y{self._axis_numbers[-1] + 1}"
        self._overlay_axes[hover_axis.replace("y", "yaxis")] = {
            "overlaying": f"y{self._axis_numbers[-1]}",
            "type": "category",
            "visible": False,
        }
        colors = [get_class_color(self._class_count + index) for index in range(len(class_names))]
        self._class_count += len(class_names)
        escaped_names = pl.Series(map(escape_label, class_names), dtype=pl.String)
        for row, (row_title, class_indices) in enumerate(bands):
            name = f"{row_title}: {title}"
            # A unified hover label lists no heatmap, so an invisible line has the class names.
            hover_trace = build_line_trace(name, "rgba(0,0,0,0)", None, None, yaxis=hover_axis)
            self._add_trace(hover_trace, escaped_names.gather(class_indices))
            self._add_trace(_build_band_trace(name, row, colors), class_indices)
        for name, color in zip(class_names, colors, strict=True):
            self._add_legend_trace(legend_prefix + name, color, line_width=10)

    def serialize_values(self, segment_index: int) -> list[list[Any]]:
        """Return a segment's values for each trace: a line's `y`, or a band's `z`."""
        start, stop = self._offsets[segment_index : segment_index + 2]
        serialized_values = []
        for trace, series in zip(self._traces, self._values, strict=True):
            values = series[start:stop].to_list()
            is_band = trace["type"] == "heatmap"
            serialized_values.append([values] if is_band else _strip_trailing_nulls(values))
        return serialized_values

    def plot_segment(self, segment: dict[str, Any], x_axis: dict[str, Any]) -> Figure:
        """Return the figure of an item of `Viewer.serialize_segments`, as page.js would draw it."""
        total_height = sum(height + PANEL_SPACING for _, height, _ in self._panels)
        top = total_height
        axes = dict(self._overlay_axes)
        annotations = []
        for axis_number, (title, height, axis) in zip(
            self._axis_numbers, self._panels, strict=True
        ):
            top -= PANEL_SPACING
            domain = [(top - height) / total_height, top / total_height]
            axes[f"yaxis{axis_number}"] = axis | {"domain": domain}
            annotations.append(_build_panel_title(title, domain[1]))
            top -= height
        traces = []
        for trace, values in zip(self._traces, segment["y"], strict=True):
            value_key = "z" if trace["type"] == "heatmap" else "y"
            traces.append(trace | {value_key: values, "x": segment["x"], "x0": segment["x0"]})
        figure = build_figure(
            [*traces, *self._legend_traces],
            segment["title"],
            "",
            "",
            hovermode="x unified",
            hoversubplots="axis",
            height=total_height + MARGIN_HEIGHT,
            annotations=annotations,
        )
        return figure.update_layout(axes, xaxis=x_axis | {"anchor": f"y{self._axis_numbers[-1]}"})

    def _add_trace(self, trace: Trace, values: pl.Series, group: str = "") -> None:
        axis = {"yaxis": f"y{self._axis_numbers[-1]}"}
        self._traces.append(axis | trace | {"legendgroup": group, "showlegend": False})
        self._values.append(values)

    def _add_legend_trace(self, name: str, color: str, **style: Any) -> None:
        self._legend_traces.append(
            build_line_trace(name, color, [None], [None], hoverinfo="skip", **style)
        )


def _build_band_trace(name: str, row: int, colors: Sequence[str]) -> Trace:
    """Return a heatmap of one row, in which class `i` has the color `colors[i]`."""
    color_scale = [
        [(index + edge) / len(colors), color]
        for index, color in enumerate(colors)
        for edge in (0, 1)
    ]
    return {
        "type": "heatmap",
        "name": escape_label(name),
        "y": [row - BAND_FRACTION / 2, row + BAND_FRACTION / 2],
        "zmin": -0.5,
        "zmax": len(colors) - 0.5,
        "colorscale": color_scale,
        "showscale": False,
        "hoverinfo": "skip",
    }


def _build_panel_title(title: str, top: float) -> dict[str, Any]:
    return {
        "text": format_axis_title(title),
        "xref": "paper",
        "x": 0,
        "xanchor": "left",
        "yref": "paper",
        "y": top,
        "yanchor": "bottom",
        "showarrow": False,
    }


def _strip_trailing_nulls(values: list[Any]) -> list[Any]:
    while values and values[-1] is None:
        values.pop()
    return values
