"""User-specified output files. An output may only overwrite a file of its own format."""

import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from vent.runtime.errors import OutputPathError
from vent.storage.files import atomic_write
from vent.storage.workspace import Workspace

STANDARD_OUTPUT_PATHS = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
BINARY_SUFFIXES = (".gz", ".zip", ".xz", ".parquet", ".feather", ".xlsx")
DELIMITER_PATTERN = "[,;\t]"  # the delimiters with which spreadsheets save CSV files
MAX_HEADER_LENGTH = 1 << 16  # characters that are read to detect the format of a text file


@dataclass(frozen=True)
class OutputFormat:
    """The format of an output file, with a predicate that detects existing files of it."""

    description: str  # a noun phrase for error messages
    recognize_file: Callable[[Path], bool]
    is_text: bool = True


def make_text_format(
    description: str, header_pattern: str, encoding: str = "utf-8"
) -> OutputFormat:
    """Return the format of text files that start with the regular expression `header_pattern`."""

    def recognize_file(path: Path) -> bool:
        try:
            with path.open(encoding=encoding, errors="replace") as file:
                header = file.read(MAX_HEADER_LENGTH).removeprefix("\ufeff")
        except UnicodeError:  # UTF-16 requires a byte order mark, regardless of `errors`.
            return False
        return re.match(header_pattern, header, re.IGNORECASE) is not None

    return OutputFormat(description, recognize_file)


def make_table_format(*columns: str, optional_column: str = "") -> OutputFormat:
    """Return the format of CSV files with `columns`, optionally followed by `optional_column`.

    It tolerates the delimiters and the quotes that a spreadsheet writes.
    """
    required_pattern = DELIMITER_PATTERN.join(map(_make_column_pattern, columns))
    optional_pattern = DELIMITER_PATTERN + _make_column_pattern(optional_column)
    header_pattern = rf"{required_pattern}({optional_pattern})?(\n|$)"
    return make_text_format(f"a table of {','.join(columns)}", header_pattern)


def make_zip_format(description: str, member_name: str) -> OutputFormat:
    """Return the format of zip files that contain `member_name`."""

    def recognize_file(path: Path) -> bool:
        return zipfile.is_zipfile(path) and zipfile.Path(path, member_name).exists()

    return OutputFormat(description, recognize_file, is_text=False)


def is_standard_output(path: Path) -> bool:
    """Return whether `path` denotes standard output."""
    return str(path) in STANDARD_OUTPUT_PATHS


def check_output_path(
    path: Path, output_format: OutputFormat, input_paths: Iterable[Path], workspace: Workspace
) -> None:
    """Raise `OutputPathError` unless `path` is safe to write.

    It must be a new file, an empty file or a file of `output_format`. It must not be one of
    `input_paths`, nor lie in a store of `workspace`.
    """
    if is_standard_output(path):
        if sys.stdout is None:
            raise _make_path_error(path, "Standard output is closed")
        return
    if output_format.is_text and path.suffix.lower() in BINARY_SUFFIXES:
        raise _make_path_error(
            path, f"vent writes plain text, so {path} cannot end in {path.suffix}"
        )
    resolved_path = _resolve_symlinks(path)
    if resolved_path.is_dir():
        raise _make_path_error(path, f"{path} is a directory")
    if resolved_path.exists() and not resolved_path.is_file():
        raise _make_path_error(path, f"{path} is not a regular file")
    for parent in resolved_path.parents:
        if parent.is_file():
            raise _make_path_error(path, f"{parent} is a file, so {path} cannot be written")
    for input_path in input_paths:
        if _is_same_file(resolved_path, _resolve_symlinks(input_path)):
            raise _make_path_error(path, f"{path} is an input, which vent never overwrites")
    for store_directory in workspace.stores:
        if resolved_path.is_relative_to(_resolve_symlinks(store_directory)):
            raise _make_path_error(path, f"{path} is inside {store_directory}, which vent manages")
    has_content = resolved_path.exists() and resolved_path.stat().st_size > 0
    if has_content and not output_format.recognize_file(resolved_path):
        raise _make_path_error(
            path,
            f"{path} exists and is not {output_format.description}, so vent will not replace it",
        )


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Yield standard output, or a file that atomically replaces `path` or its symlink's target."""
    if is_standard_output(path):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with atomic_write(_resolve_symlinks(path)) as temp_path, temp_path.open("wb") as file:
            yield file


def _make_column_pattern(column: str) -> str:
    """Return a regular expression for a column name that may be quoted or escaped."""
    name_pattern = re.escape(column).replace('"', '"+')
    return f"""["']*{name_pattern}"?"""


def _is_same_file(left: Path, right: Path) -> bool:
    """Return whether two resolved paths are equal, or are hard links to one file."""
    if left == right:
        return True
    return left.exists() and right.exists() and left.samefile(right)


def _resolve_symlinks(path: Path) -> Path:
    resolved_path = path.resolve()
    if any(ancestor.is_symlink() for ancestor in (resolved_path, *resolved_path.parents)):
        raise _make_path_error(path, f"{path} is a loop of symbolic links")
    return resolved_path


def _make_path_error(path: Path, reason: str) -> OutputPathError:
    return OutputPathError(f"{reason}. Specify another file.", path=path)
