"""Shell quoting of the commands that vent prints."""

import platform
import re
import shlex
from collections.abc import Sequence

# The arguments that cmd.exe passes on unchanged without quotes.
WINDOWS_SAFE_ARGUMENT = re.compile(r"[\w.:=+\\/-]+")


def quote_command_line(arguments: Sequence[str]) -> str:
    """Return `vent` followed by `arguments`, quoted for this platform's shell."""
    return " ".join(_quote_argument(argument) for argument in ["vent", *arguments])


def _quote_argument(argument: str) -> str:
    if platform.system() != "Windows":
        return shlex.quote(argument)
    if WINDOWS_SAFE_ARGUMENT.fullmatch(argument):
        return argument
    return f'"{argument}"'  # cmd.exe does not support single quotes.
