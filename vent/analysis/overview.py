"""Summary tables and distributions of the training and test tables. They require no run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from vent.analysis.category_figures import (
    build_category_figure,
    format_category_ticks,
    select_categories,
)
from vent.analysis.figures import (
    PERCENT_X_AXIS,
    PERCENT_Y_AXIS,
    Figure,
    build_bar_trace,
    build_figure,
    build_line_trace,
    escape_label,
    round_for_display,
)
from vent.analysis.segments import gather_if_constant
from vent.pipeline.datasets.dataset import Dataset
from vent.runtime.display import DisplayElement, TextTable
from vent.tables.sequences import Sequences

# Distributions are computed on a sample, because preparing a complete table's side input is slow.
MAX_SAMPLE_SEQUENCE_COUNT = 2000
MAX_SAMPLE_STEP_COUNT = 200_000
BIN_COUNT = 50
HISTOGRAM_QUANTILES = (0.001, 0.999)  # Values outside this range are clipped to it.
ROUNDING_TOLERANCE = 1e-9  # Values whose relative range is at most this are treated as constant.
ROLE_COLORS = {"training": "#3b4a63", "test": "#e0a030"}


@dataclass(frozen=True)
class SampledTable:
    role: str  # a key of ROLE_COLORS
    table: Sequences
    sample: Sequences  # with its side input, if the report uses one

    @property
    def color(self) -> str:
        return ROLE_COLORS[self.role]

    @cached_property
    def sampled_rows(self) -> np.ndarray:
        """The ascending indices in `sample` of up to MAX_SAMPLE_STEP_COUNT scored rows."""
        rows = np.flatnonzero(self.sample.scored)
        if len(rows) <= MAX_SAMPLE_STEP_COUNT:
            return rows
        return np.sort(np.random.default_rng(0).choice(rows, MAX_SAMPLE_STEP_COUNT, replace=False))

    def has_columns(self, names: Iterable[str]) -> bool:
        return all(name in self.table.steps or name in self.table.constants for name in names)

    def format_summary_row(self) -> list[str]:
        """Return the sizes of the table and, with a side input, its fraction of exact steps."""
        table = self.table
        min_length = table.lengths.min()
        max_length = table.lengths.max()
        length_range = f"{min_length:,}"
        if max_length > min_length:
            length_range += f" to {max_length:,}"
        scored_fraction = f"{table.scored.mean():.1%}"
        row = [self.role, table.source, f"{len(table):,}", length_range, scored_fraction]
        if self.sample.side_input is not None:
            exact_mask = ~np.isnan(self.sample.side_input.values)
            row.append(f"{exact_mask.mean():.1%}" if len(self.sampled_rows) else "-")
        return row


def sample_tables(dataset: Dataset, *, use_side_input: bool) -> list[SampledTable]:
    """Return the training table and any test table, each with a sample of its sequences."""
    sampled_tables = []
    for role, table in (("training", dataset.train), ("test", dataset.test)):
        if not table:
            continue
        sample = table
        if len(table) > MAX_SAMPLE_SEQUENCE_COUNT:
            sample = table.sample(MAX_SAMPLE_SEQUENCE_COUNT)
        if use_side_input:
            sample = dataset.post_processor.prepare(sample)
        sampled_tables.append(SampledTable(role, table, sample))
    return sampled_tables


def build_overview_elements(
    dataset: Dataset, tables: Sequence[SampledTable]
) -> list[DisplayElement]:
    """Return the summary table of `tables`, followed by its notes."""
    noun = dataset.task.noun
    terms = dataset.task.side_input_terms
    headings = ["", "file", f"{noun}s", "length", "scored"]
    if terms and tables[0].sample.side_input is not None:
        headings.append(f"of those, {terms.participle}")
    rows = [table.format_summary_row() for table in tables]
    elements: list[DisplayElement] = [TextTable(headings, rows)]
    if dataset.is_simulated:
        elements.append(f"These {noun}s are simulated.")
    disabled_reason = dataset.post_processor.disabled_reason
    if terms and disabled_reason:
        elements.append(f"No step is {terms.participle}, as {disabled_reason}.")
    if any(len(item.sampled_rows) < item.table.scored_starts[-1] for item in tables):
        elements.append(
            "Counts are exact. Distributions and other fractions use a sample of each "
            f"table: up to {MAX_SAMPLE_STEP_COUNT:,} scored steps of up to "
            f"{MAX_SAMPLE_SEQUENCE_COUNT:,} evenly spaced {noun}s."
        )
    return elements


def build_overview_figures(
    dataset: Dataset, tables: Sequence[SampledTable], input_names: Sequence[str]
) -> dict[str, Figure]:
    """Return each breakdown's category sizes, and the distributions of the inputs and targets."""
    task = dataset.task
    figures = {
        task.make_unique_name(f"{name}s"): _plot_category_sizes(tables, columns)
        for name, columns in task.by.items()
    }
    for name in (*input_names, *task.targets):
        series_by_role = {
            table.role: table.sample.get_column(name).alias("").gather(table.sampled_rows)
            for table in tables
            if table.has_columns([name])
        }
        if name in task.classes:
            class_names = pl.Series(task.classes[name])
            series_by_role = {
                role: class_names.gather(indices.fill_nan(None).cast(pl.UInt32))
                for role, indices in series_by_role.items()
            }
        x_title = task.unit if task.unit and name in task.targets else name
        figures[name] = plot_distribution(series_by_role, f"{name} at the scored steps", x_title)
    return figures


def plot_distribution(series_by_role: Mapping[str, pl.Series], title: str, x_title: str) -> Figure:
    """Return a histogram of each series if all are numeric, or else a bar chart of frequencies.

    Fractions are relative to all steps, including those with an empty cell.
    """
    if all(series.dtype.is_numeric() for series in series_by_role.values()):
        return _plot_histograms(series_by_role, title, x_title)
    counts_by_role = {}
    for role, series in series_by_role.items():
        counts = series.cast(pl.String).fill_null("(empty)").rename("text").value_counts()
        counts_by_role[role] = {escape_label(text): count for text, count in sorted(counts.rows())}
    return _plot_counts(counts_by_role, title, "fraction of steps")


def _plot_counts(
    counts_by_role: Mapping[str, Mapping[str, int]], title: str, value_title: str
) -> Figure:
    """Plot each table's fractions of the same categories. The counts are keyed by their ticks."""
    fractions_by_role = {}
    for role, counts in counts_by_role.items():
        total_count = sum(counts.values())
        fractions_by_role[role] = {tick: count / total_count for tick, count in counts.items()}
    ticks, title_suffix = select_categories(fractions_by_role.values(), "largest")
    traces = []
    for role, counts in counts_by_role.items():
        fractions = [fractions_by_role[role].get(tick, 0) for tick in ticks]
        bar_labels = [f"{counts.get(tick, 0):,}" for tick in ticks]
        traces.append(build_bar_trace(role, ROLE_COLORS[role], ticks, fractions, text=bar_labels))
    return build_category_figure(traces, title + title_suffix, value_title, **PERCENT_X_AXIS)


def _plot_histograms(series_by_role: Mapping[str, pl.Series], title: str, x_title: str) -> Figure:
    values_by_role = {}
    for role, series in series_by_role.items():
        values = series.cast(pl.Float64).to_numpy()
        values_by_role[role] = values[np.isfinite(values)]
    low, high = _compute_histogram_range(filter(len, values_by_role.values()))
    bin_edges = np.linspace(low, high, BIN_COUNT + 1)
    bin_centers = round_for_display((bin_edges[:-1] + bin_edges[1:]) / 2, high - low)
    traces = []
    for role, values in values_by_role.items():
        step_count = len(series_by_role[role])
        name = role
        if len(values) < step_count:
            name += f" ({100 * (1 - len(values) / step_count):.3g}% empty)"
        counts, _ = np.histogram(values.clip(low, high), bin_edges)
        fractions = counts / max(step_count, 1)
        traces.append(
            build_line_trace(name, ROLE_COLORS[role], bin_centers, fractions, line_shape="hvh")
        )
    return build_figure(
        traces, title, x_title, "fraction of steps", yaxis_rangemode="tozero", **PERCENT_Y_AXIS
    )


def _compute_histogram_range(arrays: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return an interval of nonzero width that contains the HISTOGRAM_QUANTILES of each array."""
    quantiles = [np.quantile(values, HISTOGRAM_QUANTILES) for values in arrays]
    low = float(np.min(quantiles)) if quantiles else 0.0
    high = float(np.max(quantiles)) if quantiles else 0.0
    if high - low > ROUNDING_TOLERANCE * abs(high):
        return low, high
    padding = abs(high) / 2 or 0.5
    return low - padding, high + padding


def _plot_category_sizes(tables: Sequence[SampledTable], columns: Sequence[str]) -> Figure:
    """Count sequences if `columns` are constant within each sequence, or else scored steps."""
    columns = list(dict.fromkeys(columns))
    tables = [item for item in tables if item.has_columns(columns)]
    frames = [_select_sequence_values(item.table, columns) for item in tables]
    subject = f"{tables[0].table.table_schema.noun}s"
    if any(frame is None for frame in frames):
        frames = [item.table.select_scored_columns(columns) for item in tables]
        subject = "scored steps"
    keys = [pl.nth(index).alias(str(index)) for index in range(len(columns))]
    counts_by_role = {}
    for item, frame in zip(tables, frames, strict=True):
        assert frame is not None
        categories = frame.select(keys).group_by(pl.all()).len().sort(pl.all())
        counts = categories.drop_in_place("len")
        ticks = format_category_ticks(columns, categories)
        counts_by_role[item.role] = dict(zip(ticks, counts, strict=True))
    title = f"{subject.capitalize()} by {' and '.join(columns)}"
    return _plot_counts(counts_by_role, title, f"fraction of {subject}")


def _select_sequence_values(table: Sequences, columns: Sequence[str]) -> pl.DataFrame | None:
    """Return a row of `columns` for each sequence; None if one varies within a sequence."""
    values = [gather_if_constant(table.get_column(name), table.starts[:-1]) for name in columns]
    return None if any(series is None for series in values) else pl.DataFrame(values)
