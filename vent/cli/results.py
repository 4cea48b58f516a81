"""The commands `vent score` and `vent runs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vent.cli import completion, options, ventilator
from vent.cli.output import print_elements, print_json, print_lines, print_result, print_score

if TYPE_CHECKING:
    from vent.pipeline.evaluation.scoring import Score
    from vent.pipeline.project import Project


@click.command()
@click.argument(
    "run_name", metavar="[RUN]", required=False, shell_complete=completion.complete_runs
)
@click.option(
    "--file",
    "submission_path",
    type=options.PATH_TYPE,
    help="A submission to score instead of a run.",
)
@click.option(
    "--answers", "answers_path", type=options.PATH_TYPE, help="The true targets for --file."
)
@options.column
@ventilator.side_input_option
@options.task
@options.directories
@options.as_json
def score(
    run_name: str | None,
    submission_path: Path | None,
    answers_path: Path | None,
    column: str | None,
    task: Path | None,
    data: Path,
    work: Path,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Print a score, by fold and by the task's breakdowns.

    Without RUN, it scores the newest run that has a score.

    \b
    Example:
      vent score
      vent score --file submission.csv --answers data/answers.csv
    """
    if submission_path and answers_path and not run_name:
        _print_file_score(submission_path, answers_path, column, task, data, as_json)
        return
    if submission_path or answers_path or column:
        raise click.UsageError("Give either RUN, or both --file and --answers (and --column).")
    from vent.pipeline.project import open_project

    use_side_input = ventilator.is_side_input_enabled(arguments)
    project = open_project(task, data=data, work=work, use_side_input=use_side_input)
    _print_run_score(project, run_name, as_json)


def _print_file_score(
    submission_path: Path,
    answers_path: Path,
    column: str | None,
    task: Path | None,
    data_directory: Path,
    as_json: bool,
) -> None:
    from vent.pipeline.datasets.simulated import is_simulated
    from vent.pipeline.evaluation.results import convert_to_json
    from vent.submissions.predictions import score_file

    result = score_file(
        submission_path, answers_path, column=column, task=task, data=data_directory
    )
    is_simulated_data = is_simulated(answers_path)
    if as_json:
        metadata = {"file": str(submission_path), "simulated": is_simulated_data}
        print_json(metadata | convert_to_json(result))
        return
    print_score(result, is_simulated_data, prefix="", suffix=f" of {submission_path}")
    _print_breakdowns(result)


def _print_run_score(project: "Project", run_name: str | None, as_json: bool) -> None:
    from vent.pipeline.evaluation import run_scores
    from vent.pipeline.evaluation.results import convert_to_json

    run = run_scores.open_scored_run(project, run_name)
    result = run_scores.require_score(project, run)
    provenance = run.record.provenance
    if as_json:
        metadata = {
            "run": run.name,
            "finished": run.finished,
            "simulated": provenance.is_simulated,
            "extra_labels": provenance.has_extra_labels,
        }
        print_json(metadata | convert_to_json(result))
        return
    suffix = f" of {run.name}" if run.finished else f" of {run.name}, {run.state}"
    print_score(result, provenance.is_simulated, suffix=suffix)
    print_lines(run_scores.list_score_caveats(run))
    _print_breakdowns(result)


def _print_breakdowns(result: "Score") -> None:
    for table in result.build_breakdown_tables():
        click.echo()
        print_elements([table])


@click.command(cls=ventilator.CommandWithEpilog)
@ventilator.side_input_option
@options.task
@options.directories
@options.as_json
def runs(as_json: bool, **arguments: Any) -> None:
    """List the runs, best first, with their changed settings.

    They are ranked by the final out-of-fold score.

    \b
    Example:
      vent runs
    """
    import vent.api.scores as api

    summaries = api.runs(**arguments)
    print_result(summaries, as_json)
    if as_json or ventilator.is_side_input_enabled(arguments):
        return
    for summary in summaries:
        terms = summary.task.side_input_terms
        if terms is not None:
            click.echo()
            print_elements([f"These scores are without {terms.noun}."])
            return
