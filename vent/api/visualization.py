"""The HTML report, and its figures as Plotly objects."""

from collections.abc import Sequence
from pathlib import Path

from vent.analysis.figures import Figure
from vent.analysis.report import write_report
from vent.analysis.report_data import ReportData, Runs
from vent.pipeline.datasets.files import resolve_data_directory
from vent.pipeline.evaluation.oof import KEY_STRIDE
from vent.pipeline.evaluation.results import resolve_argument
from vent.pipeline.project import open_project
from vent.pipeline.tasks.registry import TaskSource
from vent.runtime.errors import DataError, RunError, format_command
from vent.runtime.settings import validate_int
from vent.storage.store import flatten_to_list
from vent.storage.workspace import OptionalDirectory
from vent.tables import Table


class Figures(dict[str, Figure]):
    """Plotly figures by name. A notebook displays all of them."""

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(*self.values())


def report(
    runs: Runs = (),
    *,
    task: TaskSource = None,
    out: Path | str = "report.html",
    sequences: Sequence[int | str] = (),
    match: bool = True,
    train: Table | None = None,
    test: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
    **by_noun: Sequence[int | str],
) -> Path:
    """Write a self-contained HTML page with the data, the runs and a sequence viewer.

    Args:
        runs: Runs or their names. By default the best ten, if any exist.
        task: As for `cv`. By default that of the first named run, or of task.toml, or of the
            newest run.
        out: The file to write.
        sequences: The ids of training sequences that the viewer includes in addition to its
            sample. The task's plural noun for sequences is an alias.
        match: If false, the final errors are those without matches.
        train: The training table: a path, or a pandas or polars frame.
        test: The test table.
        data: The directory of the tables that are not passed. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        api.report(["first", "wide"], out="report.html", sequences=[17])
    """
    project = open_project(task, train, test, data, work, match)
    report_data = ReportData(project, runs, is_task_explicit=bool(task))
    sequence_ids = flatten_to_list(
        resolve_argument(report_data.task, "sequences", sequences, by_noun)
    )
    return write_report(report_data, Path(out).expanduser(), sequence_ids, task)


def plot_data(
    train: Table | None = None,
    test: Table | None = None,
    *,
    task: TaskSource = None,
    match: bool = True,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Figures:
    """Return each column's distribution in the training and test tables, by column name.

    The arguments are those of `report`.

    Example:
        api.plot_data("data/train.csv", "data/test.csv")
    """
    project = open_project(task, train, test, data, work, match)
    report_data = ReportData(project, (), is_task_explicit=bool(task))
    report_data.load_tables(find_test=True)
    if report_data.dataset is None:
        raise DataError(
            f"There is no train.csv in {resolve_data_directory(data)}. Pass the table as `train`."
        )
    return Figures(report_data.build_data_figures())


def plot_runs(
    runs: Runs = (),
    *,
    task: TaskSource = None,
    match: bool = True,
    train: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Figures:
    """Return learning curves, and the scores by breakdown, by target, by step and by sequence.

    A class target adds its precision, its recall and each run's confusion matrix. The
    arguments are those of `report`.

    Example:
        api.plot_runs(["first", "wide"])["final_mae by step"]
    """
    project = open_project(task, train, None, data, work, match)
    report_data = ReportData(project, runs, is_task_explicit=bool(task))
    report_data.load_tables(find_test=False)
    report_data.load_runs()
    if not report_data.runs:
        raise RunError(
            f"There are no runs in {project.workspace.directory}. "
            f"{format_command('cv')} starts one."
        )
    figures = report_data.build_run_figures() | report_data.build_class_figures()
    return Figures(figures | report_data.build_decomposition_figures())


def plot_sequence(
    sequence: int | str | None = None,
    runs: Runs = (),
    *,
    step: int = 0,
    task: TaskSource = None,
    match: bool = True,
    train: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
    **by_noun: int | str,
) -> Figure:
    """Return a figure of one training sequence: its inputs, its labels and each run's predictions.

    `sequence` is its id, by default the first; the task's noun for a sequence is an alias. For a
    long sequence, the figure has the 1,024 steps that contain `step`. The other arguments are those
    of `report`.

    Example:
        api.plot_sequence(17, ["first", "wide"])
    """
    project = open_project(task, train, None, data, work, match)
    report_data = ReportData(project, runs, is_task_explicit=bool(task))
    sequence_id = resolve_argument(report_data.task, "sequence", sequence, by_noun)
    report_data.load_tables(find_test=False)
    report_data.load_runs([sequence_id], validate_int("step", step, 0, KEY_STRIDE - 1))
    if report_data.viewer is None:
        raise DataError("There is no training data to show. Pass it as `train`.")
    segment = report_data.viewer.serialize_segments()[0]
    return report_data.viewer.plot_segment(segment)


plot_breath = plot_sequence
