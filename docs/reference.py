"""Print docs/commands.md, which consists of every command's --help. `make reference` writes it."""

import os
from collections.abc import Iterator

import click

from vent.cli.main import vent

PAGE_WIDTH = 88  # in characters; fixed, so that the output does not depend on the terminal
HEADER = """\
# Commands

Generated from `--help` by `make reference`.
Results go to standard output, and progress to standard error.
The exit status is 0 on success, 1 on failure and 2 for invalid usage.
This page shows the help for the ventilator. With your own task, `--help` omits matches."""


def generate_sections(
    command: click.Command, name: str, parent: click.Context | None
) -> Iterator[str]:
    """Yield a Markdown section for `command`, and recursively for each of its subcommands."""
    context = click.Context(
        command, parent, name, terminal_width=PAGE_WIDTH, max_content_width=PAGE_WIDTH
    )
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    if isinstance(command, click.Group):
        for child_name in command.list_commands(context):
            yield from generate_sections(command.commands[child_name], child_name, context)


if __name__ == "__main__":
    os.environ["VENT_TASK"] = "ventilator"  # The help depends on the task.
    print(HEADER, *generate_sections(vent, "vent", None), sep="\n\n")
