"""Results as paragraphs and small tables, rendered by the CLI, by notebooks and by the report."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

# The CSS classes stop MathJax from typesetting a dollar sign in a user-defined name.
HTML_CONTAINER = '<div class="vent tex2jax_ignore mathjax_ignore">{}</div>'
# A cell with more characters may wrap, so that the adjacent columns stay visible.
MAX_UNWRAPPED_CELL_LENGTH = 24
BYTES_PER_UNIT = {"GB": 10**9, "MB": 10**6, "kB": 10**3}


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are already formatted."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> "TextTable":
        """Return a table of one row, with a column for each value that is not None."""
        headings = []
        row = []
        for heading, value in values.items():
            if value is not None:
                headings.append(heading)
                row.append(format_metric_value(value) if isinstance(value, float) else str(value))
        return cls(headings, [row])


DisplayElement = TextTable | str  # A string is a paragraph.


class Displayable:
    """Base class of the results that a notebook renders as HTML."""

    def get_display_elements(self) -> list[DisplayElement]:
        """Return the result's tables and paragraphs, in display order."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return render_html(self.get_display_elements())


def render_html(elements: Iterable[DisplayElement]) -> str:
    """Render `elements` as an HTML fragment in which all text is escaped."""
    return HTML_CONTAINER.format("".join(map(_render_element, elements)))


def _render_element(element: DisplayElement) -> str:
    if isinstance(element, str):
        paragraph = re.sub("`([^`]+)`", r"<code>\1</code>", escape(element))
        return f"<p>{paragraph}</p>"
    header = _render_row(element.headings, "th")
    body = "".join(_render_row(row, "td") for row in element.rows)
    return f"<table><thead>{header}</thead><tbody>{body}</tbody></table>"


def _render_row(row: Sequence[str], tag: str) -> str:
    rendered_cells = []
    for text in row:
        attributes = ' class="long"' if len(text) > MAX_UNWRAPPED_CELL_LENGTH else ""
        rendered_cells.append(f"<{tag}{attributes}>{escape(text)}</{tag}>")
    return f"<tr>{''.join(rendered_cells)}</tr>"


def format_metric_value(value: float, sign: str = "") -> str:
    """Format `value` with four decimals, and at least four significant digits.

    `sign` is the sign option of a format specification, such as "+".
    """
    if 0 < abs(value) < 0.1:
        return f"{value:{sign}#.4g}"
    return f"{value:{sign}.4f}"


def format_byte_count(byte_count: int) -> str:
    """Format `byte_count` in the largest decimal unit that it reaches, as in "1.5 MB"."""
    for unit, unit_bytes in BYTES_PER_UNIT.items():
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count} bytes"


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, as in "1 fold" or "5 folds"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_simulated_label(is_simulated: bool) -> str:
    """Return the suffix of a score that was computed on simulated data, or an empty string."""
    return " (simulated data)" if is_simulated else ""


def format_extra_labels_warning(run_names: Sequence[str]) -> list[str]:
    """Return one warning about the runs that trained on extra labels, or none without runs."""
    if not run_names:
        return []
    return [
        f"{', '.join(run_names)} learned from extra labels, which may hold or derive from held-out "
        "ones. Such a score may be too good, and cannot be ranked against others."
    ]


def format_excluded_runs(reason_by_run: Mapping[str, str]) -> list[str]:
    """Return one line for each distinct reason, naming the runs that it excludes from a blend."""
    runs_by_reason = defaultdict(list)
    for run_name, reason in reason_by_run.items():
        runs_by_reason[reason.rstrip(".")].append(run_name)
    lines = []
    for reason, run_names in runs_by_reason.items():
        quantifier = "each of " if len(run_names) > 1 else ""
        lines.append(f"Left out {quantifier}{', '.join(run_names)}: {reason}.")
    return lines
