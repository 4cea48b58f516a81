"""The viewer: segments of the training table with their inputs, labels and predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from vent.analysis.figures import (
    EXACT_FORMAT,
    FOREGROUND_COLOR,
    SECONDARY_COLOR,
    Figure,
    format_axis_title,
    round_for_display,
)
from vent.analysis.score_tables import score_segments
from vent.analysis.segments import SegmentIndex, has_split_sequences
from vent.analysis.viewer_figure import ViewerFigure
from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, KEY_STRIDE, OofPredictions
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task
from vent.runtime.display import format_metric_value
from vent.tables.clock import Clock
from vent.tables.sequences import compute_start_offsets, compute_step_positions
from vent.tables.series import replace_nan_with_null

# Each plotted input and target has its own panel.
MAX_INPUT_COUNT = 4
MAX_TARGET_COUNT = 6
TIME_FORMAT = "%H:%M:%S"
# Vertical sizes, in pixels.
INPUT_PANEL_HEIGHT = 80
SINGLE_TARGET_PANEL_HEIGHT = 250
MULTI_TARGET_PANEL_HEIGHT = 140
RESIDUAL_PANEL_HEIGHT = 120


@dataclass(frozen=True)
class RunPredictions:
    """A run's (targets, steps) predictions at the viewer's steps, with NaN where it has none.

    The prediction of a class target is the index of the class that the metric selects.
    """

    name: str
    color: str
    raw: np.ndarray
    final: np.ndarray


class Viewer:
    """Collects the values of the selected segments. Call `add_run` before `add_dataset`."""

    def __init__(
        self, task: Task, segment_index: SegmentIndex, segment_keys: Sequence[int]
    ) -> None:
        self.task = task
        self.segment_index = segment_index
        self.runs: list[RunPredictions] = []
        self._segments = segment_index.table.filter(pl.col("key").is_in(segment_keys))
        lengths = self._segments["length"].to_numpy()
        start_keys = self._segments["key"].to_numpy()
        self._step_keys = start_keys.repeat(lengths) + compute_step_positions(lengths)
        self._offsets = compute_start_offsets(lengths)
        step_count = len(self._step_keys)
        self._coordinates: pl.Series | None = None  # the `order` column, if it is on the x axis
        self._x_axis: dict[str, Any] = {"type": "linear", "title_text": "step"}
        self._target_names = task.targets[:MAX_TARGET_COUNT]
        self._scores: dict[int, float | None] = {}  # of the first run, by the segment's key
        self._inputs: list[pl.Series] = []
        self._labels = np.full((len(self._target_names), step_count), np.nan)
        self._scored_mask = np.zeros(step_count, bool)
        self._exact_flags = np.full(step_count, np.nan)  # 1 or 0, or NaN if unknown

    @property
    def has_split_sequences(self) -> bool:
        """Whether any sequence of the table has more than one segment."""
        return has_split_sequences(self.segment_index.table["key"])

    @property
    def has_unpredicted_steps(self) -> bool:
        """Whether a run lacks the prediction of a scored step."""
        return any(np.isnan(run.final[0, self._scored_mask]).any() for run in self.runs)

    def add_run(self, run: Run, color: str, oof: OofPredictions) -> None:
        """Add the predictions and labels in the sorted `oof`."""
        oof_keys = oof.step_keys.to_numpy()
        rows = np.minimum(np.searchsorted(oof_keys, self._step_keys), len(oof_keys) - 1)
        held_out_mask = oof_keys[rows] == self._step_keys
        if not self.runs and held_out_mask.any():
            self._scores = score_segments(oof.take(rows[held_out_mask]))
        oof = oof.take(rows)

        def gather_predictions(stage: str) -> np.ndarray:
            columns = []
            for index, name in enumerate(self._target_names):
                predictions = oof.get_predictions(stage, index)
                if name in run.task.classes:
                    predictions = run.task.scorer.select_classes(index, predictions)
                columns.append(predictions)
            return np.where(held_out_mask, columns, np.nan)

        labels = [oof.get_labels(index) for index in range(len(self._target_names))]
        self._labels = np.where(held_out_mask, labels, self._labels)
        self._scored_mask |= held_out_mask
        raw = gather_predictions(RAW_PREDICTION)
        final = gather_predictions(FINAL_PREDICTION) if oof.has_final else raw
        if oof.exact_mask is not None:
            exact_mask = oof.exact_mask.to_numpy()
            self._exact_flags = np.where(held_out_mask, exact_mask, self._exact_flags)
        self.runs.append(RunPredictions(run.name, color, raw, final))

    def add_dataset(
        self,
        dataset: Dataset,
        input_names: Sequence[str],
        clock: Clock | None,
        *,
        use_side_input: bool,
    ) -> None:
        """Add the inputs, the labels and the training table's `clock`.

        A side input is computed only if the runs lack a step.
        """
        sequence_indices, inverse = np.unique(self._step_keys // KEY_STRIDE, return_inverse=True)
        train = dataset.train
        if clock is not None:
            table_rows = train.starts[sequence_indices][inverse] + self._step_keys % KEY_STRIDE
            is_duration = train.steps.schema.get(self.task.order or "") == pl.Duration
            self._set_coordinates(clock, table_rows, is_duration=is_duration)
        if len(sequence_indices) < len(train):
            train = train.take(sequence_indices)
        rows = train.starts[inverse] + self._step_keys % KEY_STRIDE
        self._inputs = [train.get_column(name)[rows] for name in input_names[:MAX_INPUT_COUNT]]
        self._labels = np.stack([train[name][rows] for name in self._target_names])
        self._scored_mask = train.scored[rows]
        if not use_side_input or not np.isnan(self._exact_flags[self._scored_mask]).any():
            return
        side_input = dataset.post_processor.prepare(train).side_input
        if side_input:
            scored_indices = np.searchsorted(np.flatnonzero(train.scored), rows[self._scored_mask])
            self._exact_flags[self._scored_mask] = ~np.isnan(side_input.values[scored_indices])

    def serialize_segments(self) -> list[dict[str, Any]]:
        """Return a JSON object for each selected segment, as page.js reads it.

        `y` has the values of each trace of `plot_segment`. `x` has their coordinates, or is None if
        those are the step indices, which start at `x0`. `loss` is the segment's score with the sign
        for which lower is better, or None.
        """
        metric = self.task.scorer
        shows_step_range = self.has_split_sequences or not self.task.sequence
        sequence_indices = self._segments["key"] // KEY_STRIDE
        sequence_ids = self.segment_index.sequence_ids[sequence_indices].cast(pl.String)
        rows = self._segments.select("key", "length", "category").rows()
        segments = []
        for index, (sequence_id, row) in enumerate(zip(sequence_ids, rows, strict=True)):
            key, length, category = row
            score = self._scores.get(key)
            start_step = key % KEY_STRIDE
            name_parts = [sequence_id] if self.task.sequence else []
            if shows_step_range:
                name_parts.append(f"steps {start_step:,} to {start_step + length - 1:,}")
            name = ", ".join(name_parts)
            score_text = "" if score is None else f"{metric.title} {format_metric_value(score)}"
            title = f"{self.task.noun} {name}" if self.task.sequence else name
            details = ", ".join(filter(None, [category, score_text]))
            if details:
                title += f": {details}"
            coordinates = None
            if self._coordinates is not None:
                coordinates = self._coordinates.slice(self._offsets[index], length).to_list()
            segments.append(
                {
                    "id": sequence_id,
                    "x0": start_step,
                    "x": coordinates,
                    "category": category,
                    "loss": None if score is None else metric.to_loss(score),
                    "y": self._figure.serialize_values(index),
                    "label": ": ".join(filter(None, [name, score_text])),
                    "title": title[0].upper() + title[1:],
                }
            )
        return segments

    def plot_segment(self, segment: dict[str, Any]) -> Figure:
        """Return the figure of an item of `serialize_segments`. page.js reuses its layout."""
        return self._figure.plot_segment(segment, self._x_axis)

    def _set_coordinates(self, clock: Clock, rows: np.ndarray, *, is_duration: bool) -> None:
        """Put the `rows` of `clock` on the x axis."""
        assert self.task.order
        values = pl.Series(clock.values[rows])
        title = f"{self.task.order}, seconds" if is_duration else self.task.order
        self._x_axis["title_text"] = format_axis_title(title)
        if is_duration or not clock.is_time:
            self._coordinates = values / 1e6 if is_duration else values
            self._x_axis["hoverformat"] = EXACT_FORMAT
            return
        times = values.cast(pl.Int64).cast(pl.Datetime("us"))
        self._coordinates = times.dt.to_string("%F %T%.f")
        self._x_axis["type"] = "date"
        if times.dt.epoch("d").eq(0).all():  # These are times of day, without a date.
            self._x_axis |= {"tickformat": TIME_FORMAT, "hoverformat": f"{TIME_FORMAT}.%L"}

    @cached_property
    def _figure(self) -> ViewerFigure:
        """The panels and their values. Read it only after all runs and the dataset are added."""
        figure = ViewerFigure(self._offsets)
        for series in self._inputs:
            figure.add_input_panel(_convert_file_values(series), INPUT_PANEL_HEIGHT)
        for target_index, name in enumerate(self._target_names):
            if name in self.task.classes:
                self._add_class_panel(figure, target_index)
                continue
            self._add_number_panel(figure, target_index)
            if self.runs and len(self._target_names) == 1:
                self._add_residual_panel(figure, target_index)
        return figure

    def _add_class_panel(self, figure: ViewerFigure, target_index: int) -> None:
        """Add a band of the true classes, and one of each run's predicted classes."""
        name = self._target_names[target_index]
        rows = [("true", self._labels[target_index])]
        rows += [(run.name, run.final[target_index]) for run in self.runs]
        bands = [
            (title, pl.Series(indices, nan_to_null=True).cast(pl.UInt32)) for title, indices in rows
        ]
        legend_prefix = f"{name}: " if len(self._target_names) > 1 else ""
        figure.add_band_panel(name, self.task.classes[name], bands, legend_prefix)

    def _add_number_panel(self, figure: ViewerFigure, target_index: int) -> None:
        """Add one target's labels, its exact steps and each run's predictions."""
        name = self._target_names[target_index]
        has_single_target = len(self._target_names) == 1
        title = f"{name}, {self.task.unit}" if self.task.unit else name
        figure.add_panel(
            title, SINGLE_TARGET_PANEL_HEIGHT if has_single_target else MULTI_TARGET_PANEL_HEIGHT
        )

        def add_line(group: str, color: str, values: pl.Series, **style: Any) -> None:
            line_name = group if has_single_target else f"{group}: {name}"
            figure.add_line(line_name, color, values, group, **style)

        def select_labels(mask: np.ndarray) -> pl.Series:
            labels = np.where(mask, self._labels[target_index], np.nan)
            return _convert_file_values(pl.Series(labels))

        label_group = f"true {name}" if has_single_target else "true value"
        add_line(label_group, FOREGROUND_COLOR, select_labels(self._scored_mask), line_width=2)
        if not self._scored_mask.all():
            labels = select_labels(~self._scored_mask)
            add_line("not scored", SECONDARY_COLOR, labels, line_width=1, line_dash="dot")
        terms = self.task.side_input_terms
        exact_mask = self._exact_flags == 1
        if terms and target_index == 0 and exact_mask.any():
            labels = select_labels(exact_mask)
            add_line(terms.participle, FOREGROUND_COLOR, labels, mode="markers", marker_size=7)
        for run in self.runs:
            add_line(
                run.name, run.color, self._round_values(run.final[target_index]), line_width=1.5
            )
            if not np.array_equal(run.raw, run.final, equal_nan=True):
                raw = self._round_values(run.raw[target_index])
                style = {"line_width": 1, "line_dash": "dash", "visible": "legendonly"}
                add_line(f"{run.name}, raw", run.color, raw, **style)

    def _add_residual_panel(self, figure: ViewerFigure, target_index: int) -> None:
        figure.add_panel("error: prediction minus label", RESIDUAL_PANEL_HEIGHT)
        for run in self.runs:
            residuals = self._round_values(run.final[target_index] - self._labels[target_index])
            figure.add_line(f"{run.name}, error", run.color, residuals, run.name, line_width=1.5)

    def _round_values(self, values: np.ndarray) -> pl.Series:
        """Round computed (steps,) values to reduce the page's size. Segments are independent."""
        values = values.astype(float)
        starts = self._offsets[:-1]
        ranges = np.fmax.reduceat(values, starts) - np.fmin.reduceat(values, starts)
        rounded_values = round_for_display(values, ranges.repeat(np.diff(self._offsets)))
        return pl.Series(rounded_values, nan_to_null=True)


def _convert_file_values(series: pl.Series) -> pl.Series:
    """Return `series` with null for NaN, and a float32 as the shortest decimal that it equals."""
    if series.dtype == pl.Float32:
        series = series.cast(pl.String).cast(pl.Float64)
    return replace_nan_with_null(series.to_frame()).to_series()
