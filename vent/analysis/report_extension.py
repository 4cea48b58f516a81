"""The interface through which a built-in task extends the report and the plots."""

from collections.abc import Sequence

import polars as pl

from vent.analysis.figures import Figure
from vent.analysis.overview import SampledTable
from vent.analysis.score_tables import RunScoreTables
from vent.models.recipe import import_object
from vent.pipeline.evaluation.oof import OofPredictions
from vent.pipeline.tasks.task import Task
from vent.runtime.display import DisplayElement
from vent.tables.clock import Clock
from vent.tables.sequences import Sequences


class ReportExtension:
    """The base class, which adds nothing. `Task.report_extension` is a subclass's location."""

    def select_inputs(self, task: Task) -> Sequence[str]:
        """Return the names of the inputs to plot."""
        return task.inputs

    def select_clock(self, train: Sequences) -> Clock | None:
        """Return the `order` column for the viewer's x axis; None for the step indices."""
        return train.clock

    def describe_final_stage(self, *, use_side_input: bool) -> str | None:
        """Return the phrase that completes "“final” scores them"; None without post-processing."""
        return None

    def build_data_figures(self, tables: Sequence[SampledTable]) -> dict[str, Figure]:
        """Return additional figures of the training and test tables, by name."""
        return {}

    def summarize_oof(self, oof: OofPredictions) -> pl.DataFrame | None:
        """Return the table to store as a run's `RunScoreTables.extension_table`."""
        return None

    def build_run_figures(self, run_tables: Sequence[RunScoreTables]) -> dict[str, Figure]:
        """Return additional figures of the runs' final scores, by name."""
        return {}

    def build_run_elements(self, tables: RunScoreTables) -> list[DisplayElement]:
        """Return additional tables and paragraphs about the report's first run."""
        return []


def load_report_extension(task: Task) -> ReportExtension:
    if not task.report_extension:
        return ReportExtension()
    return import_object(task.report_extension)()
