"""User-facing error types, and the formatting of options and commands in messages."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from vent.runtime.shell import quote_command_line

# The options whose Python spelling is not the name with underscores, or `x=False` for --no-x.
PYTHON_SPELLINGS = {
    "--trust-code": "trust_code=True",
    "--trust-units": "trust_units=True",
    "--flags": "flags=True",
    "--from": "start_from",
    "--sample": "sequences",
    "--set": "settings",
    "--target": "targets",
    "--test": "test_predictions",
}
# The commands whose function in `vent.api` has another name.
PYTHON_FUNCTION_NAMES = {
    "export": "export_run",
    "import": "import_run",
    "couplet check": "check_couplet",
    "couplet score": "score_couplets",
    "couplet train": "train_couplets",
}
# The commands whose function takes their positional arguments as a list, and that list's keyword.
PYTHON_LIST_KEYWORDS = {"ensemble": "runs", "report": "runs"}

# Maps a command, such as "cv", to the options that it inherits from the running command.
InheritedOptionsHook = Callable[[str], Mapping[str, object]]

# Not None exactly while a CLI command runs. It is global, so that worker threads see it too.
_inherited_options_hook: InheritedOptionsHook | None = None


class VentError(Exception):
    """An error that the user can correct. The message names the cause and the remedy.

    Keyword arguments become attributes. Each subclass declares its own, with their defaults.
    """

    def __init__(self, message: str, **fields: object) -> None:
        super().__init__(message)
        vars(self).update(fields)

    def with_context(self, prefix: str) -> Self:
        """Return an error of the same type and fields, with `prefix` before its message."""
        error = copy.copy(self)
        error.args = (f"{prefix} {self.args[0]}",)
        return error


class ArgumentError(VentError):
    """An argument of a function, or an option of a command, is invalid or contradicts another."""

    argument: str | None = None  # its name in Python


class SettingError(VentError):
    """A recipe has an unknown setting or an invalid value."""

    setting: str | None = None


class TaskError(VentError):
    """A task has an unknown key or an invalid value."""

    key: str | None = None


class DataError(VentError):
    """A table is missing, malformed, or contradicts its task."""

    source: str | None = None  # the table's name
    row: int | None = None  # numbered as in a spreadsheet
    column: str | None = None


class DistributionShiftError(DataError):
    """A table is too far from the training distribution to be predicted."""


class FoldError(VentError):
    """The folds cannot be built, or would let a model train on a label that it is scored on."""


class FeatureError(VentError):
    """Features cannot be computed, or depend on rows that they must not read."""

    features: Sequence[str] = ()


class UserCodeError(VentError):
    """A user's part cannot be stored or loaded, raises, or violates its contract."""

    part: str | None = None  # its label


class UntrustedCodeError(UserCodeError):
    """Stored code would run that this user has not trained with."""


class RunError(VentError):
    """A stored run or model is missing, or is not in the state that a command needs."""

    run_name: str | None = None


class RunMismatchError(RunError):
    """The options, task or data contradict those that a stored run was created with."""

    fields: Sequence[str] = ()  # the names of those that differ


class ExportError(VentError):
    """A predictor has a part that an ONNX graph cannot hold, or that the graph computes wrongly."""

    run_name: str | None = None


class CorruptionError(VentError):
    """A stored file is missing, corrupt, of a newer format, or belongs to another run."""

    path: Path | None = None


class OutputPathError(VentError):
    """Writing to a path would replace an input or a stored result."""

    path: Path | None = None


class PlatformError(VentError):
    """A library, a device or a cluster that a command needs is missing or fails."""

    package: str | None = None  # the package to install, if any


def require_extra(module: str, extra: str, requirements: str) -> None:
    """Raise `PlatformError` with the install command unless the optional `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise PlatformError(
            f"This needs {module}, which is not installed. Run `pip install {requirements}`, "
            f'or `pip install ".[{extra}]"` in vent\'s source directory.',
            package=module,
        )


@contextmanager
def use_command_line_syntax(
    get_inherited_options: InheritedOptionsHook = lambda _command: {},
) -> Iterator[None]:
    """Format options and commands for the command line within this context, in all threads.

    `format_command` appends `get_inherited_options(command)`, such as `{"work": "runs/a"}`. Any
    thread may call that hook, so it must not depend on thread-local state.
    """
    global _inherited_options_hook
    previous_hook = _inherited_options_hook
    _inherited_options_hook = get_inherited_options
    try:
        yield
    finally:
        _inherited_options_hook = previous_hook


def format_option(option: str) -> str:
    """Return an option, such as "--time-limit", as the caller writes it: in Python, an argument."""
    if _inherited_options_hook is not None:
        return option
    return f"`{_get_python_spelling(option)}`"


def format_command(command: str, /, *arguments: object, **options: object) -> str:
    """Return a command that a message advises, as the caller writes it, in backquotes.

    `options` have their command-line names, with underscores. A flag has the value True.

    Example:
        `format_command("export", "a", out="my team")` returns "`vent export a --out 'my team'`"
        in a CLI command, and "`api.export_run('a', out='my team')`" in Python.
    """
    if _inherited_options_hook is None:
        return f"`{_format_python_call(command, arguments, options)}`"
    for name, value in _inherited_options_hook(command).items():
        options.setdefault(name, value)
    tokens = [*command.split(), *map(str, arguments)]
    for name, value in options.items():
        tokens.append(_get_option_spelling(name))
        if value is not True:
            tokens.append(str(value))
    return f"`{quote_command_line(tokens)}`"


def _format_python_call(
    command: str, arguments: Sequence[object], options: Mapping[str, object]
) -> str:
    formatted_arguments = [_format_literal(argument) for argument in arguments]
    if arguments and command in PYTHON_LIST_KEYWORDS:
        list_literal = f"[{', '.join(formatted_arguments)}]"
        formatted_arguments = [f"{PYTHON_LIST_KEYWORDS[command]}={list_literal}"]
    for name, value in options.items():
        spelling = _get_python_spelling(_get_option_spelling(name))
        if "=" in spelling:  # The spelling of a flag includes its value.
            formatted_arguments.append(spelling)
        else:
            formatted_arguments.append(f"{spelling}={_format_literal(value)}")
    function_name = PYTHON_FUNCTION_NAMES.get(command, command)
    return f"api.{function_name}({', '.join(formatted_arguments)})"


def _format_literal(value: object) -> str:
    return repr(str(value) if isinstance(value, Path) else value)


def _get_option_spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _get_python_spelling(option: str) -> str:
    if option in PYTHON_SPELLINGS:
        return PYTHON_SPELLINGS[option]
    name = option.removeprefix("--").replace("-", "_")
    if name.startswith("no_"):
        return f"{name.removeprefix('no_')}=False"
    return name
