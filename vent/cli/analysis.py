"""The commands `vent compare`, `vent importance` and `vent report`."""

from typing import Any

import click

from vent.cli import completion, options, ventilator
from vent.cli.output import print_result, redirect_messages
from vent.runtime.errors import format_command


@click.command()
@click.argument(
    "run_names", metavar="A B [C]...", nargs=-1, shell_complete=completion.complete_runs
)
@ventilator.side_input_option
@options.task
@options.directories
@options.as_json
def compare(run_names: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Test whether a run is significantly better than another.

    Gives each run's difference from A, with a 95% interval that covers the variation between
    sequences and between folds; the same for each of the task's breakdowns; and whether blending
    the two helps.

    \b
    Example:
      vent compare first wide
    """
    if len(run_names) < 2:
        raise click.UsageError(f"Name at least two runs. {format_command('runs')} lists them.")
    import vent.api.analysis as api

    print_result(api.compare(*run_names, **arguments), as_json)


@click.command()
@click.argument("run_name", metavar="RUN", shell_complete=completion.complete_runs)
@click.option(
    "--sample",
    "sequences",
    type=click.IntRange(2),
    metavar="COUNT",
    help="Held-out sequences to use, over all folds.  [default: 3000, or 500 windows of long "
    "ones; fewer for a wide table]",
)
@options.seed
@ventilator.side_input_option
@options.trust_code
@options.directories
@options.as_json
def importance(run_name: str, seed: int | None, as_json: bool, **arguments: Any) -> None:
    """Rank a run's features by permutation importance.

    Shuffles one feature at a time among a sample of each fold's held-out sequences, and gives the
    change in the score, with its standard deviation over the folds. `vent report` plots the
    result.

    \b
    Example:
      vent importance wide
    """
    import vent.api.analysis as api

    print_result(api.importance(run_name, seed=seed or 0, **arguments), as_json)


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1, shell_complete=completion.complete_runs)
@click.option(
    "--sequence",
    "--breath",
    "sequences",
    multiple=True,
    metavar="ID",
    help="Put this training sequence in the viewer. Repeatable.",
)
@click.option(
    "--out",
    type=options.PATH_TYPE,
    default="report.html",
    show_default=True,
    help="The page to write.",
)
@ventilator.side_input_option
@options.task
@options.directories
def report(**arguments: Any) -> None:
    """Write one HTML page that shows the data, the runs and sequences.

    It works before any run, and needs no network. Without RUN, it shows the first ten of
    `vent runs`.

    \b
    Example:
      vent report
      vent report first wide --sequence 17 --out wide.html
    """
    import vent.api.visualization as api

    output_path = api.report(**arguments)
    with redirect_messages(output_path):
        click.echo(f"Wrote {output_path}. Open it in a browser.")
