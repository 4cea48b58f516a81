"""The commands `vent download`, `vent init` and `vent features`."""

import re
from pathlib import Path
from typing import Any

import click

from vent.cli import options
from vent.cli.output import print_json, print_written_paths
from vent.runtime.display import pluralize
from vent.runtime.errors import format_command


@click.command()
@options.task
@options.data_directory
def download(task: Path | None, data: Path, work: Path) -> None:
    """Get the competition's files from Kaggle.

    Needs Kaggle credentials, and the competition's rules accepted on its page.

    \b
    Example:
      vent download
    """
    from vent.pipeline.datasets.files import resolve_data_directory
    from vent.submissions import kaggle

    paths = kaggle.download(data, task=task)
    data_directory = resolve_data_directory(data)
    # A subdirectory can contain thousands of files, so only top-level entries are printed.
    entry_names = dict.fromkeys(path.relative_to(data_directory).parts[0] for path in paths)
    print_written_paths(data_directory / name for name in entry_names)


class VariadicCommand(click.Command):
    """A command whose repeatable options also take several values, as in `--target a b`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        names = {name for param in self.params if param.multiple for name in param.opts}
        expanded_args: list[str] = []
        option = None
        for argument in args:
            if argument.startswith("--") or argument in context.help_option_names:
                option = argument.partition("=")[0]
            elif option in names and expanded_args[-1] != option:
                expanded_args.append(option)
            expanded_args.append(argument)
        return super().parse_args(context, expanded_args)


def _parse_missing_code(text: str) -> float | str:
    return float(text) if re.fullmatch(r"[+-]?\d+(\.\d*)?", text) else text


@click.command(cls=VariadicCommand)
@click.option(
    "--sequence", multiple=True, metavar="COLUMN...", help="The columns that identify a sequence."
)
@click.option(
    "--target", "targets", multiple=True, metavar="COLUMN...", help="The columns to predict."
)
@click.option(
    "--categorical",
    multiple=True,
    metavar="COLUMN...",
    help="Numeric columns to treat as categories or classes.",
)
@click.option(
    "--missing",
    multiple=True,
    type=_parse_missing_code,
    metavar="VALUE...",
    help="Numbers and strings that mean an empty cell.",
)
@click.option("--time-format", metavar="PATTERN", help="The time format, as in %d/%m/%Y.")
@click.option("--thousands", metavar="CHARACTER", help="The thousands separator.")
@click.option("--encoding", metavar="NAME", help="The encoding of CSV files.  [default: utf-8]")
@options.task
@options.data_directory
def init(targets: tuple[str, ...], work: Path, **arguments: Any) -> None:
    """Write a task file for your own table, and a starter recipe.

    With --target, it writes task.toml for the tables in the data directory, and prints each
    column's role. If a table is ambiguous, it names the option to add. The starter recipe is
    mine.toml and mine.py. Files are written to the current directory, and never overwritten.

    \b
    Example:
      vent init --sequence cycle --target force torque
      vent init && vent cv --recipe mine.toml
    """
    from vent.pipeline.tasks import scaffolding

    print_written_paths(scaffolding.init(targets=targets, **arguments))
    if targets:
        click.echo(f"Check task.toml. {format_command('cv')} then trains the default recipe.")
    cv_command = format_command("cv", recipe="mine.toml")
    click.echo(f"Edit mine.toml and mine.py, and train them with {cv_command}.")


@click.command()
@options.create_preset_option(
    "The recipe whose features to build, such as small or trees.  [default: small]"
)
@options.recipe
@options.settings
@options.task
@options.directories
@options.as_json
def features(work: Path, as_json: bool, **arguments: Any) -> None:
    """Check the data, then build and cache its features.

    \b
    Example:
      vent features
      vent features --preset trees
      vent features --recipe mine.toml
    """
    import vent.api.training as api
    from vent.storage.workspace import Workspace

    train, test = api.features(require_labels=True, work=work, **arguments)
    assert train.sequences is not None
    noun = train.sequences.table_schema.noun
    test_count = 0 if test is None else len(test)
    if as_json:
        sequence_counts = {f"train_{noun}s": len(train), f"test_{noun}s": test_count}
        print_json({"features": train.names, "targets": train.target_names} | sequence_counts)
        return
    lengths = train.sequences.lengths
    length_range = " to ".join(f"{length:,}" for length in sorted({lengths.min(), lengths.max()}))
    summary = f"{pluralize(len(train), f'training {noun}')} of {length_range} steps"
    if test_count:
        summary += f", and of {test_count:,} to test"
    click.echo(f"Cached the features of {summary}, in {Workspace.resolve(work).features}.")
    click.echo(f"Features: {', '.join(train.names)}")
    click.echo(f"Targets: {', '.join(train.target_names)}")
