"""The `vent` command group, its entry point, and the conversion of exceptions to messages."""

import errno
import functools
import io
import os
import signal
import sys
from typing import Any

import click

from vent.cli import (
    analysis,
    completion,
    couplet,
    data,
    exchange,
    maintenance,
    results,
    submission,
    training,
    ventilator,
)
from vent.cli.inherited_options import get_inherited_options
from vent.models.startup import configure_cli_process
from vent.runtime.errors import VentError, use_command_line_syntax

# The sections of `vent --help`, in display order.
COMMANDS_BY_SECTION: dict[str, list[click.Command]] = {
    "The workflow": [data.init, data.features, training.cv, submission.ensemble, submission.submit],
    "Get data": [data.download, *ventilator.DATA_COMMANDS],
    "Evaluate runs": [
        analysis.report,
        results.runs,
        results.score,
        analysis.compare,
        analysis.importance,
    ],
    "Tune and refit": [training.tune, training.fit],
    "Predict and share": [
        submission.predict,
        *ventilator.SIDE_INPUT_COMMANDS,
        exchange.bundle,
        exchange.export,
        exchange.import_,
    ],
    "More": [maintenance.doctor, maintenance.clean, couplet.couplet],
}
# Longer than every command's summary, so that Click truncates none.
MAX_SUMMARY_LENGTH = 100
# A full disk, an exceeded quota, and an exceeded limit on the file size.
DISK_FULL_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _RootGroup(click.Group):
    """Lists the commands in sections, and reports expected exceptions without a traceback."""

    def list_commands(self, context: click.Context) -> list[str]:
        """Return the names of the commands that apply to the task, in section order."""
        return [
            name
            for name, command in self.commands.items()
            if ventilator.is_command_listed(command, context)
        ]

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the sections of commands, and then the options."""
        listed_names = self.list_commands(context)
        name_width = max(map(len, listed_names))
        for title, commands in COMMANDS_BY_SECTION.items():
            rows = [
                (f"{command.name:{name_width}}", command.get_short_help_str(MAX_SUMMARY_LENGTH))
                for command in commands
                if command.name in listed_names
            ]
            with formatter.section(title):
                formatter.write_dl(rows)
        click.Command.format_options(self, context, formatter)

    def invoke(self, context: click.Context) -> Any:
        try:
            # Click's current context is thread-local, so the hook is bound to this one.
            with use_command_line_syntax(functools.partial(get_inherited_options, context)):
                return super().invoke(context)
        except VentError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            message = _describe_os_error(error)
        except MemoryError:
            message = "Out of memory. Use less data, a smaller batch_size or a smaller preset."
        except KeyboardInterrupt:
            message = "Interrupted. Saved progress is intact: run the same command to resume."
        raise click.ClickException(message)


def _describe_os_error(error: OSError) -> str:
    if error.errno in DISK_FULL_ERROR_CODES:
        location = f", writing {error.filename}" if error.filename else ""
        return (
            f"The disk is full ({error.strerror}){location}. Saved progress is intact: free some "
            "space, then run the same command to resume."
        )
    if error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


@click.group(
    cls=_RootGroup,
    commands=[command for commands in COMMANDS_BY_SECTION.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=completion.SETUP_INSTRUCTIONS,
)
@click.version_option(package_name="vent-kaggle", prog_name="vent")
def vent() -> None:
    """Predict a target at each step of sequences, from data to submission.

    Targets are numbers or classes, and models are networks or trees. For your own table, put
    train.csv and test.csv in data/ and run `vent init`. Without a task file, the task is Kaggle's
    Ventilator Pressure Prediction, which `vent demo` runs on simulated data.

    \b
    Example:
      vent init --sequence COLUMN --target COLUMN
      vent features && vent cv --folds 5 && vent ensemble
    """


def main() -> None:
    """Configure the process, and run the command in `sys.argv`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # SIGTERM raises KeyboardInterrupt, so that a job that a scheduler stops saves its progress.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Tones are looked up per character, so pypinyin's slow phrase dictionary is unnecessary.
    os.environ.setdefault("PYPINYIN_NO_PHRASES", "1")
    configure_cli_process()
    vent(prog_name="vent")
