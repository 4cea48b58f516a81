"""Writes the report: one HTML file that requires no network."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from vent.analysis.comparison import build_comparison
from vent.analysis.figures import (
    FOREGROUND_COLOR,
    build_figure,
    build_line_trace,
    escape_label,
    get_palette_color,
)
from vent.analysis.importance import load_importance
from vent.analysis.overview import build_overview_elements
from vent.analysis.page import Page
from vent.analysis.report_data import ReportData
from vent.analysis.score_tables import select_error_metric
from vent.analysis.segments import SEGMENT_LENGTH
from vent.analysis.viewer import MAX_INPUT_COUNT, MAX_TARGET_COUNT, Viewer
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.datasets.files import list_reserved_paths, resolve_data_directory
from vent.pipeline.evaluation.run_blends import OofScorer
from vent.pipeline.evaluation.run_scores import list_score_caveats
from vent.pipeline.project import Project
from vent.pipeline.runs.listing import RunList
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.registry import TaskSource
from vent.pipeline.training.studies import read_finished_trials
from vent.runtime.display import TextTable, format_excluded_runs, format_metric_value
from vent.runtime.errors import VentError
from vent.storage.outputs import check_output_path, make_text_format, open_output
from vent.submissions.selection import select_runs

REPORT_FORMAT = make_text_format(
    "a report of vent", r"<!doctype html>.{0,200}<title>vent report</title>"
)
MAX_DISTRIBUTION_COUNT = 30  # of inputs, in the Data section
MAX_LISTED_TRIAL_COUNT = 5  # per study


def write_report(
    report_data: ReportData,
    output_path: Path,
    sequence_ids: Sequence[object],
    task_source: TaskSource,
) -> Path:
    """Load `report_data`, write the report, and return `output_path`.

    The viewer includes `sequence_ids`. `task_source` is the user's task argument, unresolved.
    """
    project = report_data.project
    reserved_paths = list_reserved_paths(project.data_directory)
    check_output_path(output_path, REPORT_FORMAT, reserved_paths, project.workspace)
    report_data.load_tables(find_test=True)
    report_data.load_runs(sequence_ids, include_sample=True)

    task_options = ["--task", str(task_source)] if isinstance(task_source, Path | str) else []
    page = Page(task_options, _list_common_options(project))
    _add_data_section(page, report_data)
    _add_runs_section(page, report_data)
    _add_blend_section(page, report_data)
    _add_importance_section(page, report_data)
    _add_studies_section(page, project)
    _add_viewer_section(page, report_data, sequence_ids)
    with open_output(output_path) as file:
        file.write(page.render_document().encode())
    return output_path


def _list_common_options(project: Project) -> list[str]:
    """Return the command-line arguments for the project's settings that are not the defaults."""
    directories = {
        "data": resolve_data_directory(project.data_directory),
        "work": project.workspace.directory,
    }
    options = []
    for name, directory in directories.items():
        if str(directory) != name:  # Each option's default is its name.
            options += [f"--{name}", str(directory)]
    terms = project.task.side_input_terms
    if terms and not project.use_side_input:
        options.append(terms.disabling_option)
    return options


def _add_data_section(page: Page, report_data: ReportData) -> None:
    page.add_section("Data")
    if report_data.dataset is None:
        page.add_elements("The training table was not found. Specify its directory with `--data`.")
        return
    elements = build_overview_elements(report_data.dataset, report_data.sampled_tables)
    if report_data.test_table_warning:
        elements.append(report_data.test_table_warning)
    if len(report_data.task.inputs) > MAX_DISTRIBUTION_COUNT:
        elements.append(
            f"The page shows the first {MAX_DISTRIBUTION_COUNT} inputs. `api.plot_data()` plots "
            "all of them."
        )
    page.add_elements(*elements)
    page.add_figures(report_data.build_data_figures(MAX_DISTRIBUTION_COUNT).values())


def _add_runs_section(page: Page, report_data: ReportData) -> None:
    page.add_section("Runs")
    if not report_data.runs:
        page.add_elements(f"There are no runs yet. `{page.format_command_line('cv')}` starts one.")
        return
    notes = [_describe_scores(report_data)]
    if report_data.dataset is not None:
        train = report_data.dataset.train
        other_names = [run.name for run in report_data.runs if not run.is_trained_on(train)]
        if other_names:
            notes.append(
                f"These runs were not trained on {train.source}: {', '.join(other_names)}."
            )
    page.add_elements(*notes, *RunList(report_data.run_summaries).get_display_elements())
    caveats = []
    for tables in report_data.run_tables:
        if not tables.run.is_imported:
            caveats += list_score_caveats(tables.run)
    page.add_elements(*dict.fromkeys(caveats))
    page.add_figures(report_data.build_run_figures().values())
    class_figures = report_data.build_class_figures()
    if class_figures:
        page.add_heading("Classes")
        page.add_elements(
            "Precision is the fraction of a class's predictions that are correct. Recall is the "
            "fraction of its labeled steps that are predicted correctly."
        )
        page.add_figures(class_figures.values())
    decomposition_figures = report_data.build_decomposition_figures()
    if decomposition_figures:
        page.add_heading("Error distribution")
        page.add_figures(decomposition_figures.values())
        page.add_elements(*report_data.extension.build_run_elements(report_data.run_tables[0]))


def _describe_scores(report_data: ReportData) -> str:
    task = report_data.task
    description = f"The metric is {task.scorer.title}"
    if task.unit:
        description += f", in {task.unit}"
    direction = "higher" if task.scorer.greater_is_better else "lower"
    description += f"; {direction} is better. Scores are out of fold"
    if task.scored:
        description += f", on the steps with {task.scored}"
    description += "."
    use_side_input = report_data.project.use_side_input
    final_stage = report_data.extension.describe_final_stage(use_side_input=use_side_input)
    if final_stage:
        description += f" “raw” scores the models’ predictions; “final” scores them {final_stage}."
    return description


def _add_blend_section(page: Page, report_data: ReportData) -> None:
    runs = [
        tables.run
        for tables in report_data.run_tables
        if tables.has_final and report_data.is_on_selected_data(tables.run)
    ]
    if len(runs) < 2:
        return
    page.add_section("Blend")
    finished_runs = [run for run in runs if run.finished]
    rankable_runs = [run for run in finished_runs if not run.record.provenance.has_extra_labels]
    scorer = None
    if len(rankable_runs) > 1:
        dataset = report_data.project.find_dataset(runs[0])
        if dataset is not None:
            scorer = _add_best_blend(page, report_data, dataset, rankable_runs)

    # An unfinished run is compared separately, as it would restrict the others to its folds.
    baseline = finished_runs[0] if finished_runs else runs[0]
    run_lists = [finished_runs] if len(finished_runs) > 1 else []
    run_lists += [[baseline, run] for run in runs if not run.finished and run is not baseline]
    for compared_runs in run_lists:
        try:
            comparison = build_comparison(report_data.project, compared_runs, scorer)
        except VentError as error:
            page.add_elements(f"{' and '.join(run.name for run in compared_runs)}: {error}")
            continue
        page.add_elements(*comparison.get_display_elements(include_breakdowns=False))
        colors = [report_data.get_run_color(run) for run in compared_runs[1:]]
        page.add_figures([comparison.plot(colors)])


def _add_best_blend(
    page: Page, report_data: ReportData, dataset: Dataset, runs: list[Run]
) -> OofScorer | None:
    """Describe the blend that `vent ensemble` would select. Return its scorer if it is reusable."""
    task = dataset.task
    test = report_data.find_predictable_test(runs[0])
    if test is not None:
        test = dataset.prepare(test)
    try:
        selection = select_runs(replace(dataset, test=test), runs, may_predict=False)
    except VentError:
        page.add_elements("None of these runs can predict the test table, so there is no blend.")
        return None

    run_names = [run.name for run in selection.runs]
    # A command can read only the tables in the data directory, not those passed as arguments.
    uses_data_directory = report_data.project.train is None and report_data.project.test is None
    if test and uses_data_directory:
        blend_text = f"the result of `{page.format_command_line('ensemble', *run_names)}`"
    else:
        blend_text = f"the {task.scorer.average} of {', '.join(run_names)}"
    if selection.score is None:
        score_text = f"but no score applies to the test table, as {selection.validity.caveat}"
    else:
        score_title = task.format_score_title(uses_side_input=True)
        score_text = f"with an out-of-fold {score_title} of {format_metric_value(selection.score)}"
        if selection.is_reweighted:
            score_text += ", reweighted to the test table's distribution"
    has_side_input = dataset.train.side_input is not None
    omits_side_input = has_side_input and selection.validity.uses_side_input is False
    if task.side_input_terms and omits_side_input:
        score_text += f", without {task.side_input_terms.noun}"
    page.add_elements(
        f"The best blend of these runs is {blend_text}, {score_text}.",
        *format_excluded_runs(selection.left_out),
    )
    if selection.score is None or omits_side_input:
        return None
    return selection.scorer


def _add_importance_section(page: Page, report_data: ReportData) -> None:
    importances = [(run, load_importance(run)) for run in report_data.runs]
    if any(importance is not None for _, importance in importances):
        page.add_section("Importance")
    for run, importance in importances:
        if importance is None:
            continue
        is_outdated = importance.folds < len(run.finished_folds)
        if is_outdated or (importance.uses_side_input and not report_data.project.use_side_input):
            command = page.format_command_line("importance", run.name, accepts_task=False)
            page.add_elements(
                f"The stored importance of {run.name} does not apply here. Run `{command}`."
            )
        else:
            page.add_elements(importance.caption)
            page.add_figures([importance.plot(report_data.get_run_color(run))])


def _add_studies_section(page: Page, project: Project) -> None:
    paths = sorted(project.workspace.studies.glob("[!.]*.db"))
    if paths:
        page.add_section("Studies")
    for path in paths:
        page.add_heading(path.stem)
        _add_study(page, path)


def _add_study(page: Page, path: Path) -> None:
    if importlib.util.find_spec("optuna") is None:
        page.add_elements("Install optuna to see this study.")
        return
    try:
        score_title, is_maximized, trials = read_finished_trials(path)
    except VentError as error:
        page.add_elements(str(error))
        return
    # Trials are numbered from 1. A pruned trial has no score.
    scores = {number: score for number, (score, _) in enumerate(trials, 1) if score is not None}
    setting_names = list(trials[0][1]) if trials else []
    ranked_numbers = sorted(scores, key=lambda number: scores[number], reverse=is_maximized)
    rows = []
    for trial_number in ranked_numbers[:MAX_LISTED_TRIAL_COUNT]:
        _, settings = trials[trial_number - 1]
        values = [f"{settings[name]:.3g}" for name in setting_names]
        rows.append([str(trial_number), format_metric_value(scores[trial_number]), *values])
    page.add_elements(
        f"{len(trials)} trials, {len(trials) - len(scores)} of them pruned. The trials were "
        "selected and scored on the same fold, so the best score is optimistic.",
        TextTable(["trial", score_title, *setting_names], rows),
    )
    if not scores:
        return
    running_best = accumulate(scores.values(), max if is_maximized else min)
    traces = [
        build_line_trace("trial", get_palette_color(0), scores, scores.values(), mode="markers"),
        build_line_trace(
            "best so far", FOREGROUND_COLOR, scores, running_best, line_shape="hv", line_width=1
        ),
    ]
    page.add_figures([build_figure(traces, f"Study {path.stem}", "trial", score_title)])


def _add_viewer_section(
    page: Page, report_data: ReportData, sequence_ids: Sequence[object]
) -> None:
    viewer = report_data.viewer
    if viewer is None:
        return
    task = report_data.task
    segments = viewer.serialize_segments()
    has_categories = any(segment["category"] for segment in segments)
    breakdown_name = next(iter(task.by)) if has_categories else ""
    add_sequence_command = None
    if task.sequence:
        run_names = [run.name for run in report_data.named_runs]
        add_sequence_command = f"{page.format_command_line('report', *run_names)} --{task.noun}"

    sentences = _describe_sample(viewer, len(segments), breakdown_name, add_sequence_command)
    if len(report_data.input_names) > MAX_INPUT_COUNT or len(task.targets) > MAX_TARGET_COUNT:
        sentences.append(
            f"It plots at most the first {MAX_INPUT_COUNT} inputs and {MAX_TARGET_COUNT} targets."
        )
    included_names = [run.name for run in viewer.runs]
    if included_names:
        sentences.append(f"The scores and the sort order are those of run {included_names[0]}.")
    if viewer.has_unpredicted_steps:
        sentences.append("A run has predictions only at the steps that one of its folds held out.")
    scored_names = [tables.run.name for tables in report_data.run_tables]
    excluded_names = [name for name in scored_names if name not in included_names]
    if excluded_names:
        sentences.append(
            "The viewer and the blend omit the runs that were trained on other data: "
            f"{', '.join(excluded_names)}."
        )
    page.add_section(f"{task.noun.capitalize()}s")
    page.add_elements(" ".join(sentences))
    page.set_viewer(
        {
            "figure": viewer.plot_segment(segments[0]).to_plotly_json(),
            "segments": [item | {"title": escape_label(item["title"])} for item in segments],
            "initialId": str(sequence_ids[0]) if sequence_ids else None,
            "noun": task.noun,
            "breakdownName": breakdown_name,
            "addSequenceCommand": add_sequence_command,
        }
    )


def _describe_sample(
    viewer: Viewer, sample_size: int, breakdown_name: str, add_sequence_command: str | None
) -> list[str]:
    """Return sentences on which segments the viewer includes, and how to plot the others."""
    noun = viewer.task.noun
    total_count = viewer.segment_index.table.height
    plural_noun = f"training {noun}s"
    if viewer.has_split_sequences:
        plural_noun = f"segments of up to {SEGMENT_LENGTH:,} steps"
    if sample_size == total_count:
        return [f"The viewer contains all {total_count:,} {plural_noun}."]
    method = "an evenly spaced sample"
    if viewer.runs:
        scope = f" in each {breakdown_name}" if breakdown_name else ""
        error_title = select_error_metric(viewer.task.scorer).title
        method = f"those with the highest {error_title}{scope}, and a sample of the others"
    sentences = [
        f"The viewer contains {sample_size:,} of the {total_count:,} {plural_noun}: {method}."
    ]
    if add_sequence_command:
        sentences.append(f"`{add_sequence_command} ID` adds any other {noun}.")
    if viewer.has_split_sequences:
        sentences.append("`api.plot_sequence(step=N)` plots any other segment.")
    return sentences
