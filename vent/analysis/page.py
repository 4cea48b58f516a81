"""Assembles the report's HTML from page.html and page.js. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from string import Template
from typing import Any

from vent.analysis.figures import Figure
from vent.runtime.display import DisplayElement, render_html
from vent.runtime.shell import quote_command_line


class Page:
    """A self-contained HTML page, to which sections are appended in order."""

    def __init__(self, task_options: Sequence[str], common_options: Sequence[str]) -> None:
        """The two lists of command-line arguments go into each command that the page advises."""
        self._task_options = task_options
        self._common_options = common_options
        self._fragments: list[str] = []
        self._section_titles: list[str] = []
        self._figures: list[dict[str, Any]] = []
        self._viewer: dict[str, Any] | None = None

    def format_command_line(self, *arguments: str, accepts_task: bool = True) -> str:
        """Return a shell command with the user's options, even if the caller is Python code."""
        task_options = self._task_options if accepts_task else []
        return quote_command_line([*arguments, *task_options, *self._common_options])

    def add_section(self, title: str) -> None:
        section_index = len(self._section_titles)
        self._fragments.append(f'<h2 id="section-{section_index}">{escape(title)}</h2>')
        self._section_titles.append(title)

    def add_heading(self, title: str) -> None:
        self._fragments.append(f"<h3>{escape(title)}</h3>")

    def add_elements(self, *elements: DisplayElement) -> None:
        self._fragments.append(render_html(elements))

    def add_figures(self, figures: Iterable[Figure]) -> None:
        """Append `figures` in a grid, whose column count depends on the viewport's width."""
        serialized_figures = [figure.to_plotly_json() for figure in figures]
        self._figures += serialized_figures
        placeholders = "".join("<figure></figure>" for _ in serialized_figures)
        self._fragments.append(f'<div class="figures">{placeholders}</div>')

    def set_viewer(self, viewer: dict[str, Any]) -> None:
        """Set the argument of `initializeViewer` in page.js."""
        self._viewer = viewer

    def render_document(self) -> str:
        from plotly.io.json import to_json_plotly
        from plotly.offline import get_plotlyjs

        links = [
            f'<a href="#section-{index}">{escape(title)}</a>'
            for index, title in enumerate(self._section_titles)
        ]
        content = {"figures": self._figures, "viewer": self._viewer}
        package_files = resources.files(__package__)
        return Template((package_files / "page.html").read_text("utf-8")).substitute(
            links="".join(links),
            sections="\n".join(self._fragments),
            # Plotly's encoder escapes <, > and /, so no string can close the script element.
            content=to_json_plotly(content, engine="json"),
            plotly=get_plotlyjs(),
            script=(package_files / "page.js").read_text("utf-8"),
        )
