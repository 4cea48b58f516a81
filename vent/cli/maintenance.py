"""The commands `vent doctor` and `vent clean`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from vent.cli import completion, options
from vent.cli.output import print_elements, print_json, print_result
from vent.runtime.display import format_byte_count
from vent.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from vent.pipeline.runs.cleaning import RemovedEntry


@click.command()
@click.option("--no-trial", "trial", flag_value=False, default=True, help="Skip the timed trial.")
@options.task
@options.directories
@options.as_json
def doctor(as_json: bool, **arguments: Any) -> None:
    """Check this machine, and estimate how long training takes.

    Shows versions, devices, cores and memory, and whether the data and Kaggle's credentials are
    found. A trial of under a minute times the default `vent cv`. It changes nothing.

    \b
    Example:
      vent doctor
    """
    import vent.analysis.doctor as diagnostics

    print_result(diagnostics.doctor(**arguments), as_json)


@click.command()
@click.argument("run_names", metavar="[RUN]...", nargs=-1, shell_complete=completion.complete_runs)
@click.option("--yes", "is_confirmed", is_flag=True, help="Delete the runs without confirmation.")
@options.task
@options.directories
@options.as_json
def clean(run_names: tuple[str, ...], is_confirmed: bool, as_json: bool, **arguments: Any) -> None:
    """Free disk space.

    Without RUN, removes stale temporary files and the caches that neither the current data nor any
    run uses. With RUN, deletes those runs permanently, after confirmation.

    \b
    Example:
      vent clean
      vent clean failed-idea --yes
    """
    from vent.pipeline.evaluation.results import convert_to_json
    from vent.pipeline.runs import cleaning

    if not is_confirmed:
        arguments["confirm"] = _confirm_deletion
    result = cleaning.clean(*run_names, **arguments)
    if as_json:
        print_json({"removed": convert_to_json(result.removed), "freed": result.freed})
    else:
        print_elements(result.get_display_elements())


def _confirm_deletion(entries: list["RemovedEntry"]) -> bool:
    """Return True if the user confirms the deletion of `entries`; otherwise raise."""
    listing = ", ".join(f"{entry.path.name} ({format_byte_count(entry.size)})" for entry in entries)
    try:
        if sys.stdin is not None and click.confirm(f"Delete {listing} permanently?", err=True):
            return True
    except click.Abort:
        click.echo(err=True)
    raise ArgumentError("Nothing was deleted. --yes skips the confirmation.", argument="confirm")
