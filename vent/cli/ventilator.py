"""The ventilator's part of the CLI: --no-match, its help text, and demo, simulate and match.

If the task is user-defined, --help omits everything about matches. The option and the command
still work.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vent.cli import options
from vent.cli.inherited_options import get_explicit_paths
from vent.cli.output import (
    format_score_value,
    print_json,
    redirect_messages,
    validate_submission_path,
)
from vent.runtime.display import format_simulated_label

if TYPE_CHECKING:
    from vent.ventilator.postprocess import MatchResult

TASK_NAME = "ventilator"
# By command name, the paragraph that ends its --help if the task is the ventilator.
EPILOGS = {
    "ensemble": (
        "For the ventilator, it writes the matched pressures into the blend, corrects the other "
        "steps, and snaps to the sensor grid."
    ),
    "runs": "For the ventilator, the column `raw` is the score before any matches.",
}
DEMO_DIRECTORY = Path("vent-demo")
# These are small enough for the demo to train quickly on a CPU.
DEMO_BREATH_COUNTS = {"train": 800, "test": 200}
DEMO_EPOCH_COUNT = 10
BREATH_COUNT_TYPE = click.IntRange(1, 10**7)


def is_ventilator_task(context: click.Context) -> bool:
    """Return whether `find_task` would return the ventilator, without importing polars."""
    source = get_explicit_paths(context).get("task") or os.environ.get("VENT_TASK")
    if source:
        return str(source) == TASK_NAME
    return not os.path.lexists("task.toml")


def is_command_listed(command: click.Command, context: click.Context) -> bool:
    """Return whether --help and shell completion list `command` for the current task."""
    return command not in SIDE_INPUT_COMMANDS or is_ventilator_task(context)


class CommandWithEpilog(click.Command):
    """A command whose --help ends with its entry in `EPILOGS` if the task is the ventilator."""

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        if is_ventilator_task(context):
            formatter.write_paragraph()
            with formatter.indentation():
                formatter.write_text(EPILOGS[str(self.name)])


class _VentilatorOption(click.Option):
    """An option that --help shows only if the task is the ventilator."""

    def get_help_record(self, context: click.Context) -> tuple[str, str] | None:
        return super().get_help_record(context) if is_ventilator_task(context) else None


# The parameter has the name of the argument in `vent.api`, so that commands can forward it.
side_input_option = click.option(
    "--no-match",
    "match",
    cls=_VentilatorOption,
    flag_value=False,
    default=True,
    help="Exclude the ventilator's matches from the result.",
)


def is_side_input_enabled(arguments: Mapping[str, Any]) -> bool:
    """Return the value of `side_input_option` among a command's `arguments`."""
    return arguments["match"]


def list_side_input_flags(arguments: Mapping[str, Any]) -> list[str]:
    """Return the flags that reproduce the value of `side_input_option` in another command."""
    return [] if is_side_input_enabled(arguments) else ["--no-match"]


@click.command()
@click.pass_context
def demo(context: click.Context) -> None:
    """Try the whole workflow on simulated breaths.

    It writes only to vent-demo/, and does not modify data/ or work/.

    \b
    Example:
      vent demo
    """
    from vent.pipeline.datasets.simulated import is_simulated

    # The modules of these commands import this one, so they are looked up in the root group.
    root_group = context.find_root().command
    assert isinstance(root_group, click.Group)
    commands = root_group.commands

    paths = {"data": DEMO_DIRECTORY / "data", "work": DEMO_DIRECTORY / "work"}
    if not is_simulated(paths["data"] / "train.csv"):
        click.echo("$ vent simulate --train {train} --test {test}".format(**DEMO_BREATH_COUNTS))
        context.invoke(simulate, **DEMO_BREATH_COUNTS, **paths)
    paths["task"] = Path(TASK_NAME)

    click.echo("\n$ vent features")
    context.invoke(commands["features"], settings={}, recipe=None, **paths)
    click.echo(f"\n$ vent cv --folds 5 --preset small --epochs {DEMO_EPOCH_COUNT}")
    context.invoke(
        commands["cv"],
        folds=5,
        preset="small",
        epochs=DEMO_EPOCH_COUNT,
        settings={},
        recipe=None,
        **paths,
    )
    click.echo("\n$ vent ensemble")
    submission_path = DEMO_DIRECTORY / "submission.csv"
    context.invoke(commands["ensemble"], runs=(), output_path=submission_path, **paths)
    click.echo(
        "\nThose breaths were simulated. To go on with the real data, put Kaggle's train.csv and\n"
        "test.csv in data/ (`vent download` fetches them), then run:\n\n"
        "  vent features\n  vent cv --folds 5\n  vent ensemble\n  vent submit -m 'first try'"
    )


@click.command()
@click.option(
    "--train", type=BREATH_COUNT_TYPE, default=2000, show_default=True, help="Training breaths."
)
@click.option(
    "--test", type=BREATH_COUNT_TYPE, default=500, show_default=True, help="Test breaths."
)
@options.seed
@options.data_directory
def simulate(train: int, test: int, seed: int | None, data: Path, work: Path) -> None:
    """Write simulated ventilator breaths in Kaggle's format.

    Writes train.csv, test.csv, the test pressures as answers.csv, and a marker that they are
    simulated. It never overwrites existing data.

    \b
    Example:
      vent simulate --train 2000 --test 500
    """
    from vent.ventilator import simulator

    simulator.simulate(train, test, seed=seed or 0, data=data)
    click.echo(f"Wrote {train:,} training and {test:,} test breaths, simulated, to {data}.")


@click.command()
@click.argument("input_path", metavar="FILE", type=options.PATH_TYPE)
@click.option(
    "--onto",
    "predictions_path",
    type=options.PATH_TYPE,
    metavar="PREDICTIONS",
    help="Any model's predictions of FILE, by id.",
)
@options.column
@options.output_path
@options.work_directory
@options.as_json
def match(
    input_path: Path,
    predictions_path: Path | None,
    column: str | None,
    output_path: Path,
    data: Path,
    work: Path,
    as_json: bool,
) -> None:
    """Find the pressures that the ventilator's controller gives exactly.

    Writes id,pressure for the matched steps only. With --onto it writes every step: those
    predictions matched, corrected and snapped. It needs no run, and reads a pressure column only
    to report the accuracy of the result.

    \b
    Example:
      vent match data/train.csv --out matches.csv
      vent match data/test.csv --onto theirs.csv --out submission.csv
    """
    from vent.pipeline.prediction.sample_file import find_sample_path
    from vent.submissions.predictions import write_submission
    from vent.ventilator import postprocess
    from vent.ventilator.task import VENTILATOR

    input_paths = [path for path in (input_path, predictions_path) if path is not None]
    sample_path = None if predictions_path is None else find_sample_path(input_path)
    validate_submission_path(output_path, VENTILATOR, data, work, sample_path, input_paths)
    result = postprocess.match(input_path, onto=predictions_path, column=column, work=work)
    write_submission(result.table, output_path, sample_path, VENTILATOR)
    with redirect_messages(output_path):
        if as_json:
            print_json(_serialize_match_result(result, output_path))
        else:
            _print_match_result(result, predictions_path, output_path)


def _serialize_match_result(result: "MatchResult", output_path: Path) -> dict[str, Any]:
    return {
        **asdict(result.counts),
        "out": str(output_path),
        "simulated": result.simulated,
        "matched_mae": result.matched_mae,
        "mae": result.mae,
        "final_mae": result.final_mae,
    }


def _print_match_result(
    result: "MatchResult", predictions_path: Path | None, output_path: Path
) -> None:
    counts = result.counts
    summary = f"matched {counts.share_matched:.1%} of {counts.scored:,} scored steps"
    if counts.share_right is not None:
        summary += f", {counts.share_right:.2%} of them right"
    click.echo(f"Wrote {output_path}: {summary}{format_simulated_label(result.simulated)}.")

    labeled_scores = []
    if result.matched_mae is not None:
        labeled_scores.append((f"{predictions_path} on the matched steps", result.matched_mae))
    if result.mae is not None and result.final_mae is not None:
        labeled_scores.append((str(predictions_path), result.mae))
        labeled_scores.append((str(output_path), result.final_mae))
    for label, mae in labeled_scores:
        click.echo(f"MAE of {label}: {format_score_value(mae, result.simulated)}")


DATA_COMMANDS = [demo, simulate]
SIDE_INPUT_COMMANDS = [match]
