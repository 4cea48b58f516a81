"""The style and builders that all figures share.

Traces are plain dicts, so that Plotly is imported only when a figure is built.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from plotly.graph_objects import Figure
else:
    Figure = Any

Trace = dict[str, Any]

FOREGROUND_COLOR = "#222222"
SECONDARY_COLOR = "#8a8f98"
GRID_COLOR = "#e8eaed"
FIGURE_HEIGHT = 340  # pixels
MARKER_SIZE = 5  # pixels
MAX_AXIS_TITLE_LENGTH = 36  # characters, which fit a phone's screen
MAX_SHORT_TICK_LENGTH = 12  # characters, which take a quarter of the width of a phone's screen
SIGNIFICANT_DIGITS = 5  # of a computed value in the page
EXACT_FORMAT = ".15~g"  # of d3-format: all the decimal digits that a float64 preserves
# Plotly interprets HTML tags and LaTeX in a label. These entities make it render them literally.
HTML_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;"}
PERCENT_X_AXIS = {"xaxis_tickformat": ".3~%"}
PERCENT_Y_AXIS = {"yaxis_tickformat": ".3~%"}
_AXIS_STYLE = {
    "automargin": True,
    "ticks": "",
    "gridcolor": GRID_COLOR,
    "zerolinecolor": SECONDARY_COLOR,
    "title": {"standoff": 6},
    "ticklabelstandoff": 3,
    "exponentformat": "e",
    "minexponent": 6,
}
_LAYOUT_TEMPLATE = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": FOREGROUND_COLOR},
    "title": {"x": 0, "xref": "container", "font": {"size": 14}, "pad": {"l": 4}},
    "margin": {"l": 10, "r": 10, "t": 40, "b": 10},
    "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
    "hoverlabel": {"namelength": -1},
    "uniformtext": {"minsize": 10, "mode": "hide"},
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "xaxis": _AXIS_STYLE | {"showgrid": False, "zeroline": False},
    "yaxis": _AXIS_STYLE,
}


def build_figure(
    traces: Iterable[Trace], title: str, x_title: str, y_title: str, **layout_overrides: Any
) -> Figure:
    """Return a Plotly figure in the shared style. The three titles are escaped."""
    from plotly import graph_objects

    layout = {
        "template": {"layout": _LAYOUT_TEMPLATE},
        "height": FIGURE_HEIGHT,
        "showlegend": True,
        "title_text": escape_label(title),
        "xaxis_title_text": format_axis_title(x_title),
        "yaxis_title_text": escape_label(y_title),
    }
    return graph_objects.Figure(list(traces), layout | layout_overrides)


def build_line_trace(
    name: str, color: str, x: Iterable | None, y: Iterable | None, **overrides: Any
) -> Trace:
    """Return a scatter trace. It has markers if a line alone would hide one of its points."""
    y_values = _convert_to_list(y)
    return {
        "type": "scatter",
        "name": escape_label(name),
        "mode": select_line_mode(np.array([value is not None for value in y_values or []], bool)),
        "line_color": color,
        "x": _convert_to_list(x),
        "y": y_values,
        "marker_size": MARKER_SIZE,
        "marker_color": color,
        **overrides,
    }


def select_line_mode(valid_mask: np.ndarray) -> str:
    """Return a mode with markers if a point in the (points,) `valid_mask` has no valid neighbor."""
    padded_mask = np.pad(valid_mask, 1)
    isolated_mask = valid_mask & ~padded_mask[:-2] & ~padded_mask[2:]
    return "lines+markers" if isolated_mask.any() else "lines"


def build_bar_trace(name: str, color: str, x: Iterable, y: Iterable, **overrides: Any) -> Trace:
    return {
        "type": "bar",
        "textangle": 0,
        "constraintext": "none",
        "name": escape_label(name),
        "marker_color": color,
        "x": _convert_to_list(x),
        "y": _convert_to_list(y),
        **overrides,
    }


def get_palette_color(index: int) -> str:
    """Return the color at `index` in a cyclic palette of ten."""
    from plotly.colors import qualitative

    return qualitative.D3[index % len(qualitative.D3)]


def get_class_color(index: int) -> str:
    """Return the color at `index` in a cyclic palette of 46, which differs from that of runs."""
    from plotly.colors import qualitative

    palette = qualitative.Vivid[:-1] + qualitative.Set3 + qualitative.Dark24
    return palette[index % len(palette)]


def escape_label(label: str) -> str:
    return label.translate(str.maketrans(HTML_ENTITIES))


def shorten_text(text: str, max_length: int) -> str:
    """Return `text` with an ellipsis for its middle, if it has over `max_length` characters."""
    if len(text) <= max_length:
        return text
    prefix_length = max_length // 2
    return f"{text[:prefix_length]}…{text[prefix_length + 1 - max_length :]}"


def format_axis_title(text: str) -> str:
    """Return `text` as an escaped title of up to MAX_AXIS_TITLE_LENGTH characters."""
    return escape_label(shorten_text(text, MAX_AXIS_TITLE_LENGTH))


def format_short_tick(text: str) -> str:
    """Return `text` as an escaped tick label of up to MAX_SHORT_TICK_LENGTH characters."""
    return escape_label(shorten_text(text, MAX_SHORT_TICK_LENGTH))


def round_for_display(values: np.ndarray, value_range: np.ndarray | float) -> np.ndarray:
    """Round `values` to SIGNIFICANT_DIGITS of the smaller of their magnitude and `value_range`.

    So neither a large offset nor an outlier makes different values equal.
    """
    with np.errstate(all="ignore"):
        scale = np.minimum(np.abs(values), value_range)
        factor = 10.0 ** np.maximum(SIGNIFICANT_DIGITS - np.ceil(np.log10(scale)), 0)
        rounded_values = np.round(values * factor) / factor
    return np.where(np.isfinite(rounded_values), rounded_values, values)


def _convert_to_list(values: Any) -> list | None:
    """Return a list, as Plotly would encode an array in base64, which page.js cannot read."""
    if values is None:
        return None
    return values.tolist() if hasattr(values, "tolist") else list(values)
