"""Loads the tables and runs that the report and the plot functions show."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from vent.analysis.class_figures import plot_classes
from vent.analysis.figures import Figure, get_palette_color
from vent.analysis.overview import SampledTable, build_overview_figures, sample_tables
from vent.analysis.report_extension import load_report_extension
from vent.analysis.run_figures import plot_concentration_curves, plot_learning_curves, plot_scores
from vent.analysis.score_tables import RunScoreTables, RunStyle, compute_score_tables
from vent.analysis.segments import SegmentIndex
from vent.analysis.viewer import MAX_INPUT_COUNT, MAX_TARGET_COUNT, Viewer
from vent.pipeline.datasets.dataset import Dataset, read_task_table
from vent.pipeline.evaluation.oof import load_sorted_oof
from vent.pipeline.project import Project
from vent.pipeline.runs.listing import RunSummary, list_runs
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.distribution_shift import find_shift
from vent.runtime.errors import DataError, VentError, format_command, format_option
from vent.runtime.progress import log_info
from vent.storage.store import flatten_to_list
from vent.tables.sequences import Sequences

MAX_DEFAULT_RUN_COUNT = 10  # the size of the color palette
LINES_PER_RUN = 3  # in the viewer: raw predictions, final predictions and residuals

Runs = Sequence[Run | str] | Run | str


class ReportData:
    """Resolves the task. Call `load_tables` next, and then `load_runs` if runs are to be shown."""

    def __init__(self, project: Project, runs: Runs, *, is_task_explicit: bool) -> None:
        store = open_run_store(project.workspace)
        opened_runs = store.open_many(flatten_to_list(runs))
        named_runs = list({run.name: run for run in opened_runs}.values())
        self._candidate_runs = named_runs or store.open_all()[0]
        if not is_task_explicit and named_runs:
            run_task = named_runs[0].task
            project = project.with_fallback_task(run_task)
            if run_task.targets != project.task.targets:
                project = project.with_task(run_task)
        elif not is_task_explicit and self._candidate_runs:
            project = project.with_fallback_task(self._candidate_runs[-1].task)
        self.project = project
        self.task = project.task
        self.extension = load_report_extension(self.task)
        self.named_runs = [run.with_metric(self.task) for run in named_runs]

        # `load_tables` sets these attributes.
        self.dataset: Dataset | None = None  # without a side input
        self.test_table_warning: str | None = None  # a distribution shift or a schema violation
        self.is_test_predictable = True

        # `load_runs` sets these attributes.
        self.runs: list[Run] = []  # A run's index determines its color.
        self.run_summaries: list[RunSummary] = []
        self.run_tables: list[RunScoreTables] = []
        self.data_fingerprints: set[str] = set()  # of the training data of the viewer and the blend
        self.viewer: Viewer | None = None

    @property
    def input_names(self) -> Sequence[str]:
        """The inputs to plot."""
        return self.extension.select_inputs(self.task)

    @cached_property
    def sampled_tables(self) -> list[SampledTable]:
        if self.dataset is None:
            return []
        return sample_tables(self.dataset, use_side_input=self.project.use_side_input)

    def load_tables(self, *, find_test: bool) -> None:
        """Load the project's tables, if it has a training table.

        With `find_test`, the data directory's test table accompanies its training table.
        """
        project = self.project
        test_source = project.test
        if project.train is None and find_test:
            test_source = project.find_table("test")
        if project.find_table("train") is None:
            return
        other_columns = project.needs_other_columns(self._candidate_runs)
        dataset = project.load_dataset("skipped", other_columns=other_columns, prepare=False)
        self.dataset = dataset
        self.task = dataset.task  # The training table determines the classes.
        if test_source is None:
            return
        try:
            test = dataset.read_table(test_source, "ignored", other_columns=other_columns)
            shift = find_shift(self.task, dataset.profile, dataset.clock, test)
        except VentError as error:  # An incompatible test table is still shown, with a warning.
            test = read_task_table(self.task, test_source, "ignored")
            self.test_table_warning = str(error)
            self.is_test_predictable = False
        else:
            if shift:
                self.test_table_warning = (
                    f"{test.source} is unlike the training data: {shift.reason}."
                )
                self.is_test_predictable = not shift.suggests_other_units
        self.dataset = replace(dataset, test=test)

    def load_runs(
        self, sequence_ids: Sequence[object] = (), step: int = 0, *, include_sample: bool = False
    ) -> None:
        """Compute the runs' score tables, and build the viewer if it would have any segment.

        The viewer gets the segment at `step` of each of `sequence_ids`, and with `include_sample`
        a sample of the other segments.
        """
        self._select_runs()
        self._require_data_or_runs()
        similar_runs = [run for run in self.runs if run.task.targets == self.task.targets]
        if self.dataset is None and similar_runs:  # Without the table, a run provides the classes.
            self.task = self.task.with_decided_record(similar_runs[0].task.to_decided_record())
        dataset = self._select_viewer_dataset()
        needs_viewer = bool(sequence_ids) or include_sample
        dataset_index = None
        if needs_viewer and dataset is not None:
            dataset_index = SegmentIndex.from_sequences(dataset.train)

        def build_viewer(task: Task, segment_index: SegmentIndex) -> Viewer:
            keys = [segment_index.find_key(self.task, item, step) for item in sequence_ids]
            if include_sample:
                values_per_step = self._estimate_values_per_step(dataset)
                keys += segment_index.sample_keys(values_per_step)
            return Viewer(task, segment_index, keys)

        for style in self._list_plotted_styles():
            run = style.run
            oof = load_sorted_oof(run, self.project, run.task.breakdown_columns)
            if oof is None:
                continue
            tables = compute_score_tables(self.task, style, oof, self.extension.summarize_oof(oof))
            self.run_tables.append(tables)
            if needs_viewer and self.is_on_selected_data(run):
                if self.viewer is None:
                    segment_index = dataset_index or SegmentIndex.from_oof(run, oof)
                    task = run.task if dataset is None else self.task
                    self.viewer = build_viewer(
                        task, segment_index.with_errors(tables.segment_errors)
                    )
                self.viewer.add_run(run, style.color, oof)
            del oof  # Only one run's steps are in memory at a time.
        if dataset is not None and dataset_index is not None:
            if self.viewer is None:
                self.viewer = build_viewer(self.task, dataset_index)
            clock = self.extension.select_clock(dataset.train)
            use_side_input = self.project.use_side_input
            self.viewer.add_dataset(dataset, self.input_names, clock, use_side_input=use_side_input)

    def is_on_selected_data(self, run: Run) -> bool:
        """Return whether `run` was trained on the data of the viewer and the blend."""
        return not run.data_fingerprints.isdisjoint(self.data_fingerprints)

    def find_predictable_test(self, run: Run) -> Sequences | None:
        """Return the test table, if it is compatible and `run` has the loaded training table."""
        if self.dataset is None or not self.is_test_predictable:
            return None
        return self.dataset.test if run.is_trained_on(self.dataset.train) else None

    def get_run_color(self, run: Run) -> str:
        return get_palette_color([item.name for item in self.runs].index(run.name))

    def build_data_figures(self, max_input_count: int | None = None) -> dict[str, Figure]:
        """Return the figures of the training and test tables, by name."""
        assert self.dataset is not None
        input_names = self.input_names[:max_input_count]
        figures = build_overview_figures(self.dataset, self.sampled_tables, input_names)
        return figures | self.extension.build_data_figures(self.sampled_tables)

    def build_run_figures(self) -> dict[str, Figure]:
        """Return the nonempty figures of learning curves and of scores, by name."""
        figures = plot_learning_curves(self.task, self._list_plotted_styles())
        return _drop_empty_figures(figures | plot_scores(self.task, self.run_tables))

    def build_class_figures(self) -> dict[str, Figure]:
        """Return the figures of the class targets, by name."""
        return plot_classes(self.run_tables)

    def build_decomposition_figures(self) -> dict[str, Figure]:
        """Return the nonempty figures that decompose the final score, by name."""
        figures = self.extension.build_run_figures(self.run_tables)
        name = f"final_{self.task.metric} by {self.task.noun}"
        figures[name] = plot_concentration_curves(self.task, self.run_tables)
        return _drop_empty_figures(figures)

    def _select_runs(self) -> None:
        """Set `runs` and `run_summaries` to the named runs, or else to the best stored ones."""
        if self.named_runs:
            self.runs = self.named_runs
            self.run_summaries = [RunSummary.from_run(self.project, run) for run in self.runs]
            return
        summaries = list(list_runs(self.project))
        if len(summaries) > MAX_DEFAULT_RUN_COUNT:
            log_info(
                f"Showing the first {MAX_DEFAULT_RUN_COUNT} of {len(summaries)} runs. Name others "
                "to see them."
            )
        self.run_summaries = summaries[:MAX_DEFAULT_RUN_COUNT]
        self.runs = [
            self.project.runs.open(summary.name).with_metric(self.task)
            for summary in self.run_summaries
        ]

    def _require_data_or_runs(self) -> None:
        if self.dataset is not None or self.runs:
            return
        message = (
            f"There is no training data to show, and no run in {self.project.workspace.directory}. "
            f"Put train.csv in data/, or specify its directory with {format_option('--data')}."
        )
        if self.task.simulator:
            message += f" {format_command('simulate')} generates example data."
        raise DataError(message)

    def _select_viewer_dataset(self) -> Dataset | None:
        """Set `data_fingerprints`, and return the dataset that has them, if it is available.

        The available dataset has priority, unless every named run with a score has other data.
        """
        scored_runs = [
            run for run in self._list_plotted_runs() if run.has_score and run.finished_models
        ]
        if self.dataset is not None:
            train = self.dataset.train
            has_named_scores = bool(self.named_runs and scored_runs)
            if not has_named_scores or any(run.is_trained_on(train) for run in scored_runs):
                self.data_fingerprints = {train.fingerprint, train.rmse_fingerprint}
                return self.dataset
        if scored_runs:
            self.data_fingerprints = scored_runs[0].data_fingerprints
        return None

    def _estimate_values_per_step(self, dataset: Dataset | None) -> float:
        """Return the mean number of values that the viewer embeds for each step."""
        input_count = min(len(self.input_names), MAX_INPUT_COUNT)
        target_count = min(len(self.task.targets), MAX_TARGET_COUNT)
        scored_fraction = 1 if dataset is None else float(dataset.train.scored.mean())
        # Only scored steps have predictions, and one more line for the exact steps.
        scored_line_count = (1 + LINES_PER_RUN * len(self.runs)) * target_count
        has_clock = dataset is not None and self.extension.select_clock(dataset.train) is not None
        return has_clock + input_count + target_count + scored_line_count * scored_fraction

    def _list_plotted_runs(self) -> list[Run]:
        """Return the runs with the task's targets and metric, whose scores can share an axis."""
        return [
            run
            for run in self.runs
            if run.task.targets == self.task.targets and run.task.metric == self.task.metric
        ]

    def _list_plotted_styles(self) -> list[RunStyle]:
        styles = []
        for run in self._list_plotted_runs():
            label = run.name
            if not self.is_on_selected_data(run):
                label += " (other data)"
            if not run.finished:
                label += " (unfinished)"
            styles.append(RunStyle(run, label, self.get_run_color(run)))
        return styles


def _drop_empty_figures(figures: Mapping[str, Figure]) -> dict[str, Figure]:
    return {name: figure for name, figure in figures.items() if figure.data}
