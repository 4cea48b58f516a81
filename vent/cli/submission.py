"""The commands `vent ensemble`, `vent predict` and `vent submit`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from vent.cli import completion, options, ventilator
from vent.cli.output import (
    format_score_value,
    print_json,
    print_lines,
    redirect_messages,
    validate_submission_path,
)
from vent.runtime.display import pluralize

if TYPE_CHECKING:
    from vent.submissions.ensemble import Ensemble


def _split_weights(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> list[str] | None:
    """Return the comma-separated values of --weights, which `api.ensemble` validates."""
    return None if text is None else text.split(",")


@click.command(cls=ventilator.CommandWithEpilog)
@click.argument("runs", metavar="[RUN]...", nargs=-1, shell_complete=completion.complete_runs)
@click.option(
    "--method",
    type=click.Choice(["median", "mean", "hill"]),
    help="How to blend.  [default: median for MAE, otherwise mean]",
)
@click.option(
    "--weights",
    callback=_split_weights,
    metavar="W,W...",
    help="A weighted mean of the named runs, as in 0.7,0.3.",
)
@ventilator.side_input_option
@click.option(
    "--out",
    "output_path",
    type=options.PATH_TYPE,
    default="submission.csv",
    show_default=True,
    help="The file to write; - is standard output.",
)
@click.option(
    "--save",
    "save_path",
    type=options.PATH_TYPE,
    metavar="FILE",
    help="Also save the blend, for `vent predict`.",
)
@options.trust_units
@options.trust_code
@options.task
@options.directories
@options.as_json
def ensemble(
    runs: tuple[str, ...],
    output_path: Path,
    save_path: Path | None,
    task: Path | None,
    data: Path,
    work: Path,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Blend runs, and write the submission file.

    Without RUN, it selects the finished runs that give the best final out-of-fold score. The
    file has the columns and the rows of data/sample_submission.csv, if that exists. Without a
    test table, it writes no submission, but still scores the blend and can save it.

    \b
    Example:
      vent ensemble
      vent ensemble wide deep --method hill --out blend.csv --save blend.vent
    """
    import vent.api.prediction as api
    from vent.pipeline.datasets.files import resolve_table
    from vent.pipeline.evaluation.results import convert_to_json
    from vent.pipeline.prediction.sample_file import find_sample_path
    from vent.pipeline.project import open_project
    from vent.submissions.predictions import write_submission

    project = open_project(task, data=data, work=work, runs=runs)
    resolved_task = project.task
    test_table = project.find_table("test")
    if (
        click.get_current_context().get_parameter_source("output_path")
        == ParameterSource.COMMANDLINE
    ):
        resolve_table(resolved_task, test_table, data, "test")  # --out requires a test table.
    sample_path = find_sample_path(test_table)
    validate_submission_path(output_path, resolved_task, data, work, sample_path)
    if save_path is not None and os.path.realpath(save_path) == os.path.realpath(output_path):
        raise click.UsageError("--out and --save name the same file.")
    result = api.ensemble(
        runs=runs, task=resolved_task, save=save_path, data=data, work=work, **arguments
    )
    if result.submission is not None:
        write_submission(result.submission, output_path, sample_path, result.predictor.task)
    with redirect_messages(output_path, save_path):
        if as_json:
            paths = {"out": None if result.submission is None else output_path, "saved": save_path}
            print_json(convert_to_json(result) | convert_to_json(paths))
        else:
            _print_ensemble(result, output_path, save_path)


def _print_ensemble(result: "Ensemble", output_path: Path, save_path: Path | None) -> None:
    row_summary = f"{result.rows:,} rows"
    if result.sample_path is not None:
        row_summary += f", as in {result.sample_path}"
    if result.zero_rows and not result.task.has_fixed_schema:
        fill_value = "0, or the first class," if result.task.classes else "0"
        row_summary += f", with {fill_value} on the {result.zero_rows:,} that are not scored"
    if result.submission is not None:
        click.echo(f"Wrote {output_path}: {row_summary}.")
    if save_path is not None:
        click.echo(f"Saved the predictor as {save_path}.")

    method = result.method
    if result.weights is not None and len(set(result.weights)) > 1:
        method = "--weights " + ",".join(f"{weight:.4g}" for weight in result.weights)
    run_names = ", ".join(result.runs)
    click.echo(f"Blended {pluralize(result.models, 'model')} of {run_names} by {method}.")
    print_lines(result.list_caveats())
    if result.score is not None and result.method == "hill":
        click.echo("Hill climbing is scored on steps that its weights were not fitted on.")
    if result.score is not None:
        formatted_score = format_score_value(result.score, result.simulated)
        click.echo(f"Out-of-fold {result.score_title}: {formatted_score}")


@click.command()
@click.argument("source", shell_complete=completion.complete_runs_or_paths)
@click.argument("input_path", metavar="FILE", type=options.PATH_TYPE)
@options.output_path
@click.option(
    "--flags", is_flag=True, help="Add a column that names inputs outside their training range."
)
@click.option("--probabilities", is_flag=True, help="Add a column for each class's probability.")
@ventilator.side_input_option
@options.trust_units
@options.trust_code
@options.directories
def predict(
    source: str,
    input_path: Path,
    output_path: Path,
    trust_code: bool,
    data: Path,
    work: Path,
    **arguments: Any,
) -> None:
    """Predict a new table as `vent ensemble` would.

    SOURCE is a run's name, a run's directory, or a file of `vent ensemble --save`. Writes the
    ids and the targets for every row of FILE. It needs no task file and no training data. If
    FILE is named test and has a sample submission in its directory, the output follows that.

    \b
    Example:
      vent predict wide data/test.csv --out predictions.csv
      vent predict blend.vent new.csv --out -
    """
    from vent.pipeline.prediction.loading import open_predictor
    from vent.pipeline.prediction.sample_file import find_sample_path
    from vent.storage.workspace import Workspace
    from vent.submissions.predictions import write_submission

    use_side_input = ventilator.is_side_input_enabled(arguments)
    predictor = open_predictor(source, trust_code, data, Workspace.resolve(work), use_side_input)
    sample_path = find_sample_path(input_path)
    validate_submission_path(output_path, predictor.task, data, work, sample_path, [input_path])
    predictions = predictor.predict(input_path, **arguments)
    write_submission(predictions, output_path, sample_path, predictor.task)
    with redirect_messages(output_path):
        click.echo(f"Wrote {output_path}: {predictions.height:,} rows.")


@click.command()
@click.argument(
    "submission_path", metavar="[FILE]", type=options.PATH_TYPE, default="submission.csv"
)
@click.option("-m", "--message", required=True, help="The submission's description on Kaggle.")
@options.task
@options.directories
@options.as_json
def submit(submission_path: Path, as_json: bool, **arguments: Any) -> None:
    """Check a submission, upload it to Kaggle and print its score.

    FILE is submission.csv by default. It must have the keys of data/sample_submission.csv, or else
    those of the test data's rows: all of them, or the scored ones.

    \b
    Example:
      vent submit -m "five folds"
    """
    from vent.submissions import kaggle

    scores = kaggle.submit(submission_path, **arguments)
    if as_json:
        json_scores = {"public_score": scores.public, "private_score": scores.private}
        print_json({"file": str(submission_path), **json_scores})
    else:
        print_lines(map(str, scores.get_display_elements()))
