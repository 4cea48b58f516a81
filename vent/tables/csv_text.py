"""Decodes a CSV file, plain or compressed, into blocks of complete rows with regular quoting."""

import gzip
import io
import re
import zipfile
from pathlib import Path
from typing import IO, Any, TextIO

import polars as pl

from vent.runtime.errors import DataError
from vent.tables.errors import TableFormatError

BLOCK_CHARACTER_COUNT = 1 << 21  # parsed per call, which bounds the peak memory
# Each column of a block has a fixed cost, so a block grows by that size for this many columns.
COLUMNS_PER_BLOCK_UNIT = 64
MAX_BLOCK_UNIT_COUNT = 16
CHUNK_CHARACTER_COUNT = 1 << 15  # decoded per call; larger buffers cause page faults
MAX_LINE_LENGTH = 100_000  # characters; bounds the memory for a file without line breaks
MAX_CELL_LINE_COUNT = 1000  # bounds the search for the closing quote of a multiline cell


def open_text(path: Path, encoding: str, content: bytes | None = None) -> TextIO:
    """Open the file at `path`, or its buffered `content`."""
    binary_stream: Any
    if content is not None:
        binary_stream = io.BytesIO(content)
    elif path.suffix.lower() == ".zip":
        binary_stream = _open_zip_member(path, None)
    elif path.parent.suffix.lower() == ".zip" and path.parent.is_file():
        binary_stream = _open_zip_member(path.parent, path.name)
    elif path.suffix.lower() == ".gz":
        binary_stream = gzip.open(path)  # noqa: SIM115
    else:
        binary_stream = path.open("rb")
    # An invalid byte becomes U+FFFD, which is an error only in a declared column.
    return io.TextIOWrapper(binary_stream, encoding=encoding, errors="replace")


def read_line(stream: TextIO) -> str:
    line = stream.readline(MAX_LINE_LENGTH)
    if len(line) == MAX_LINE_LENGTH:
        raise TableFormatError(f"it has a line of over {MAX_LINE_LENGTH:,} characters")
    return line


def read_block(stream: TextIO, separator: str, header_line: str) -> str:
    """Return `header_line` and the next block of rows, with one `separator` between cells."""
    chunk_length = min(CHUNK_CHARACTER_COUNT, BLOCK_CHARACTER_COUNT)
    unit_count = min(
        1 + header_line.count(separator) // COLUMNS_PER_BLOCK_UNIT, MAX_BLOCK_UNIT_COUNT
    )
    chunk_count = unit_count * (BLOCK_CHARACTER_COUNT // chunk_length)
    chunks = [stream.read(chunk_length) for _ in range(chunk_count)]
    text = "".join([header_line, *chunks, read_line(stream)])
    boundary = " \t\n" if separator == " " else f"{separator}\n"
    regular_pattern = rf'\A(?:[^"]*[{boundary}](?:"[^"]*")+)*[^"]*\z'
    if '"' in text and not pl.Series([text]).str.contains(regular_pattern).item():
        text = _repair_quoting(stream, text, boundary)
    return _collapse_whitespace(text) if separator == " " else text


def _collapse_whitespace(text: str) -> str:
    """Return `text` with one space for each run of spaces and tabs between cells."""
    return re.sub(r'("[^"]*")|(?<=[ \n]) +', r"\1", text.replace("\t", " "))


def _repair_quoting(stream: TextIO, text: str, boundary: str) -> str:
    """Return `text`, extended to close its last quoted cell, with every quote in a quoted cell.

    polars finds the ends of rows by counting quotes, so a bare one, as in `5" wide`, misleads it.
    """
    cell_pattern = re.compile(
        rf'(?<=[{boundary}]) *+(?:(?P<quoted>"(?:[^"]++|"")*+(?P<closing>")?)'
        rf'|(?P<bare>[^{boundary}"]++"[^{boundary}]*))'
    )

    def repair_cell(match: re.Match[str]) -> str:
        if match["bare"]:
            return '"{}"'.format(match["bare"].replace('"', '""'))
        unclosed_matches[:] = [] if match["closing"] else [match]
        return match["quoted"]

    unclosed_matches: list[re.Match[str]] = []
    parts = []
    for _ in range(MAX_CELL_LINE_COUNT):
        text = cell_pattern.sub(repair_cell, text)
        line = read_line(stream) if unclosed_matches else ""
        if not line:
            break
        # Only the unclosed cell, and the boundary before it, are scanned again.
        start_index = len(text) - len(unclosed_matches.pop()["quoted"]) - 1
        parts.append(text[:start_index])
        text = text[start_index:] + line
    return "".join([*parts, text])


def _open_zip_member(path: Path, member_name: str | None) -> IO[bytes]:
    """Open the CSV file `member_name` in an archive, or its only CSV file if that is None."""
    with zipfile.ZipFile(path) as archive:
        csv_names = [
            name
            for name in archive.namelist()
            if re.search(r"(^|/)[^./][^/]*\.csv$", name, re.IGNORECASE)
        ]
        if not csv_names:
            raise DataError("the zip archive contains no CSV file")
        selected_names = [name for name in csv_names if member_name in (None, Path(name).name)]
        if len(selected_names) != 1:
            raise DataError(
                f"the zip archive contains {', '.join(csv_names)}; "
                f"name one, as in {path / Path(csv_names[-1]).name}"
            )
        try:
            return archive.open(selected_names[0])
        except RuntimeError:
            raise TableFormatError(
                "it is encrypted or uses an unsupported compression method; extract it first"
            ) from None
