"""Converts an exception in user code to a `UserCodeError` that names the file, line and cause."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from vent.runtime.deadline import DeadlineExceededError
from vent.runtime.errors import UserCodeError, VentError

# The prefix of the packages that are imported from stored source, and of their directories.
STORED_MODULE_PREFIX = "vent_code_"
# A long message is truncated in the middle: TensorFlow puts the cause after a stack trace.
MESSAGE_HEAD_LENGTH = 300
MESSAGE_TAIL_LENGTH = 900
LIBRARY_ROOTS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
LIBRARY_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})
ANSI_STYLE_PATTERN = re.compile(r"\x1b\[\d+m")
# The start of the diagnostics that polars and Keras append to a message.
DIAGNOSTICS_PATTERN = re.compile(r"\n+(?:Resolved plan|Arguments received)")


@contextmanager
def explain_user_errors(part: str | None) -> Iterator[None]:
    """Re-raise an exception as a `UserCodeError` of `part`, unless `part` is None."""
    try:
        yield
    except (VentError, DeadlineExceededError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if part is None:
            raise
        location = _find_error_location(error)
        if location is None and isinstance(error, OSError):
            raise
        summary = f"{part} failed at {location}" if location else f"{part} failed"
        raise UserCodeError(f"{summary}: {_format_cause(error)}", part=part) from error


def is_library_path(path: str) -> bool:
    """Return whether `path` is in the standard library or in an installed package."""
    if path.startswith(LIBRARY_ROOTS):
        return True
    return not LIBRARY_DIRECTORY_NAMES.isdisjoint(Path(path).parts)


def _find_error_location(error: BaseException) -> str | None:
    """Return "file, line N" for the innermost frame in user code, or None if there is none."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}"
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_user_frame(frame):
            filename = re.sub(rf".*{STORED_MODULE_PREFIX}\w+[/\\]", "", frame.f_code.co_filename)
            return f"{filename}, line {line_number}"
    return None


def _is_user_frame(frame: FrameType) -> bool:
    module_name = str(frame.f_globals.get("__name__"))
    if module_name.startswith(STORED_MODULE_PREFIX) or module_name == "__main__":
        return True
    if module_name.startswith("vent."):
        return False
    filename = frame.f_code.co_filename
    return filename.endswith(".py") and not is_library_path(filename)


def _format_cause(error: BaseException) -> str:
    """Return the exception's type and its message, on one line of bounded length."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    message = ANSI_STYLE_PATTERN.sub("", message)
    message = DIAGNOSTICS_PATTERN.split(message)[0]
    message = " ".join(message.split())
    if len(message) > MESSAGE_HEAD_LENGTH + MESSAGE_TAIL_LENGTH:
        message = f"{message[:MESSAGE_HEAD_LENGTH]} ... {message[-MESSAGE_TAIL_LENGTH:]}"
    return f"{type(error).__name__}: {message}"
