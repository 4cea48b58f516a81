"""The --data, --task and --work of the running command, which every advised command inherits."""

from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from vent.runtime.shell import quote_command_line

# The key in `Context.meta`, a dictionary that all the contexts of one invocation share.
EXPLICIT_PATHS_KEY = "vent.explicit_paths"


def record_explicit_path(
    context: click.Context, option: click.Parameter, path: Path | None
) -> Path | None:
    """Record `path` if it is from the command line, and return it. This is an option callback."""
    if context.get_parameter_source(str(option.name)) == ParameterSource.COMMANDLINE:
        context.meta.setdefault(EXPLICIT_PATHS_KEY, {})[option.name] = path
    return path


def get_explicit_paths(context: click.Context) -> dict[str, Path]:
    """Return the recorded paths, by option name."""
    return context.meta.get(EXPLICIT_PATHS_KEY, {})


def get_inherited_options(context: click.Context, command_name: str) -> dict[str, Path]:
    """Return the recorded paths that a command, such as "cv" or "couplet train", accepts."""
    command = context.find_root().command
    for name in command_name.split():
        if isinstance(command, click.Group):
            command = command.commands.get(name, command)
    accepted_names = {parameter.name for parameter in command.params}
    paths = get_explicit_paths(context)
    return {name: paths[name] for name in sorted(paths) if name in accepted_names}


def format_command_line(command_name: str, arguments: Sequence[object]) -> str:
    """Return a shell command with `arguments`, followed by the options that it inherits."""
    tokens = [command_name, *map(str, arguments)]
    for name, path in get_inherited_options(click.get_current_context(), command_name).items():
        tokens += [f"--{name}", str(path)]
    return quote_command_line(tokens)
