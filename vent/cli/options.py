"""Decorators for the options that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from vent.cli import completion
from vent.cli.inherited_options import record_explicit_path
from vent.runtime.deadline import parse_time_limit
from vent.runtime.errors import VentError

type Decorator = Callable[[Any], Any]

DIRECTORY_CONTENTS = {"data": "the training and test tables", "work": "caches and runs"}


class _ExpandedPath(click.Path):
    """A path type that expands a leading ~, which shells do not do in `--option=~/path`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(path_type=Path, readable=False, **options)

    def convert(
        self, value: Any, parameter: click.Parameter | None, context: click.Context | None
    ) -> Any:
        return super().convert(os.path.expanduser(value), parameter, context)  # noqa: PTH111


PATH_TYPE = _ExpandedPath()
DIRECTORY_TYPE = _ExpandedPath(file_okay=False)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return a decorator that is equivalent to stacking `decorators` in this order."""

    def decorate_command(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


def merge_epochs(settings: dict[str, str], epochs: int | None) -> dict[str, str]:
    """Return the settings of --set, including the value of --epochs if there is one."""
    if epochs is None:
        return settings
    if settings.get("epochs", str(epochs)) != str(epochs):
        raise click.UsageError(
            f"--epochs {epochs} and --set epochs={settings['epochs']} disagree. Pass only one."
        )
    return {"epochs": str(epochs), **settings}


def create_preset_option(help_text: str) -> Decorator:
    return click.option(
        "--preset", metavar="NAME", shell_complete=completion.complete_presets, help=help_text
    )


def _create_directory_options(*visible_names: str) -> Decorator:
    """Return a decorator that adds --data and --work, and shows only `visible_names` in --help."""
    decorators = []
    for name, contents in DIRECTORY_CONTENTS.items():
        variable_name = f"VENT_{name.upper()}"
        decorator = click.option(
            f"--{name}",
            callback=record_explicit_path,
            type=DIRECTORY_TYPE,
            default=name,
            envvar=variable_name,
            metavar="DIR",
            help=f"Directory of {contents}.  [default: {name}, or ${variable_name}]",
            hidden=name not in visible_names,
        )
        decorators.append(decorator)
    return combine_decorators(*decorators)


def _require_default_task(callback: Any) -> Any:
    """Wrap a command's callback, so that the default task is registered before it runs."""

    @functools.wraps(callback)
    def run_callback(*args: Any, **kwargs: Any) -> Any:
        import vent.api  # noqa: F401  (The import registers the default task.)

        return callback(*args, **kwargs)

    return run_callback


def _convert_time_limit(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> float | None:
    """Return the value of --time-limit in seconds."""
    try:
        return parse_time_limit(text)
    except VentError as error:
        raise click.BadParameter(str(error)) from None


def _convert_settings(
    _context: click.Context, _option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str]:
    """Return the KEY=VALUE assignments of --set as a dictionary."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise click.BadParameter(f"{assignment!r} is not KEY=VALUE.")
        values[key.strip()] = value
    return values


def _convert_recipe_paths(
    _context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]
) -> list[Path] | None:
    """Return the values of --recipe as a list, or None if there are none."""
    return list(paths) if paths else None


# Commands accept both --data and --work, so that a script can pass them to any command.
hidden_directories = _create_directory_options()
directories = combine_decorators(_create_directory_options("data", "work"), _require_default_task)
data_directory = combine_decorators(_create_directory_options("data"), _require_default_task)
work_directory = combine_decorators(_create_directory_options("work"), _require_default_task)

task = click.option(
    "--task",
    callback=record_explicit_path,
    is_eager=True,  # The text of a subsequent --help depends on the task.
    type=PATH_TYPE,
    metavar="FILE",
    help="The task file.  [default: $VENT_TASK or task.toml, else the ventilator's]",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
preset = create_preset_option(
    "A named recipe: small or large for a network, or trees for gradient-boosted trees.  "
    "[default: large with an accelerator, else small]"
)
recipe = click.option(
    "--recipe",
    type=PATH_TYPE,
    multiple=True,
    callback=_convert_recipe_paths,
    metavar="FILE",
    help="A TOML file of settings; see `vent init`. Later files override earlier ones.",
)
epochs = click.option(
    "--epochs",
    type=click.IntRange(1),
    help="Epochs to train a network.  [default: by preset and data size]",
)
seed = click.option("--seed", type=click.IntRange(0, 2**31), help="Random seed.  [default: 0]")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    callback=_convert_settings,
    shell_complete=completion.complete_settings,
    metavar="KEY=VALUE",
    help="Override a recipe setting. Repeatable.",
)
time_limit = click.option(
    "--time-limit",
    callback=_convert_time_limit,
    metavar="TIME",
    help="Save progress and stop within this time: 90s, 30m, 8h.",
)
trust_code = click.option(
    "--trust-code", is_flag=True, help="Run stored code that you have not trained with."
)
trust_units = click.option(
    "--trust-units", is_flag=True, help="Accept a table that seems to be in other units."
)
column = click.option(
    "--column", metavar="NAME", help="The column of predictions, if it is ambiguous."
)
output_path = click.option(
    "--out",
    "output_path",
    type=PATH_TYPE,
    required=True,
    help="The file to write; - is standard output.",
)
