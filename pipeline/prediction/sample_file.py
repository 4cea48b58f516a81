"""Finds and reads a competition's sample submission, and writes tables in its CSV dialect.

Its cells are read as they are written, which `read_table` does not do: it parses and strips them.
"""

import csv
import gzip
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import polars as pl

from vent.runtime.errors import DataError, VentError
from vent.storage.records import explain_read_errors
from vent.tables import Table, normalize_column_name
from vent.tables.errors import ENCODING_HINT
from vent.tables.sources import is_text_file

# In order of precedence, after `normalize_column_name`, which also covers sampleSubmission.csv.
SAMPLE_FILENAMES = tuple(
    normalize_column_name(f"sample_submission{suffix}")
    for suffix in (".csv", ".csv.gz", ".csv.zip", ".zip")
)
DEFAULT_ENCODING = "utf-8"
SEPARATORS = ",;\t"  # in order of preference
FIRST_ROW_NUMBER = 2  # Row numbers are 1-based and count the header.
DECIMAL_COMMA_PATTERN = r"^\s*-?\d+,\d+\s*$"
_IS_BLANK_ROW = pl.all_horizontal(pl.all().fill_null("").str.strip_chars() == "")


class SampleSubmissionError(DataError):
    """The sample submission is malformed, or its columns or keys do not match the test table."""


@dataclass(frozen=True)
class SampleFile:
    """The cells of a sample submission, and how its file encodes, delimits and quotes them."""

    path: Path
    encoding: str
    names: list[str]
    header_line: str  # as written, without its terminator
    separator: str
    line_terminator: str
    quoted_names: frozenset[str]  # the columns whose cells are quoted even if they need not be

    @classmethod
    def open(cls, path: Path, task_encoding: str | None) -> "SampleFile":
        """Parse the header and the first row. The cells are parsed when they are first used."""
        text, encoding = _read_text(path, task_encoding)
        match = re.match(r'([^\r\n]*)(\r\n|\r|\n)\s*((?:"[^"]*"|[^\r\n])+)', text)
        if not match:
            raise build_sample_error(path, "it has no rows")
        header_line, line_terminator, first_line = match.groups()
        separator = max(SEPARATORS, key=header_line.count)
        names = next(csv.reader([header_line.removeprefix("\ufeff")], delimiter=separator))
        first_cells = re.findall(f'(?:^|{separator})("(?:[^"]|"")*"|[^{separator}]*)', first_line)
        if not len(set(names)) == len(names) == len(first_cells):
            raise build_sample_error(
                path,
                f"its first line, {header_line!r:.80}, does not have a distinct name for each cell "
                f"of the next, {first_line!r:.80}",
            )
        quoted_names = frozenset(
            name
            for name, cell in zip(names, first_cells, strict=True)
            if cell.startswith('"') and not re.search(f'["\r\n{separator}]', cell[1:-1])
        )
        return cls(path, encoding, names, header_line, separator, line_terminator, quoted_names)

    @cached_property
    def cells(self) -> pl.DataFrame:
        """A String column for each of `names`, without the blank rows."""
        rows = self._rows.filter(~_IS_BLANK_ROW)
        if rows.is_empty():
            raise build_sample_error(self.path, "it has no rows")
        return pl.DataFrame(dict(zip(self.names, rows, strict=True)))

    def get_row_number(self, index: int) -> int:
        """Return the number of the row of `cells` at `index`, as a spreadsheet shows it."""
        return (
            int(self._rows.select(pl.arg_where(~_IS_BLANK_ROW)).item(index, 0)) + FIRST_ROW_NUMBER
        )

    def write_table(self, table: pl.DataFrame, file: IO[bytes]) -> None:
        """Write `table`, whose first columns are the sample's, as the sample is written."""
        added_names = pl.Series(table.columns[len(self.names) :], dtype=pl.String)
        header = self.separator.join([self.header_line, *self._quote_cells(added_names)])
        if self._has_decimal_comma(table):
            table = pl.DataFrame(map(_use_decimal_comma, table))
        rows = pl.DataFrame(map(self._quote_cells, table)).write_csv(
            include_header=False,
            separator=self.separator,
            line_terminator=self.line_terminator,
            quote_style="never",
        )
        file.write(f"{header}{self.line_terminator}{rows}".encode(self.encoding))

    def decode_table(self, table: Table) -> Table:
        """Return the cells of `table` if it has this sample's header and non-default encoding.

        Any other table is returned unchanged, as predictions are read as UTF-8.
        """
        if self.encoding != DEFAULT_ENCODING and is_text_file(table):
            with suppress(VentError):  # The reader reports the errors of a malformed file.
                file = SampleFile.open(Path(str(table)).expanduser(), self.encoding)
                if file.encoding == self.encoding and file.names[: len(self.names)] == self.names:
                    return file.cells
        return table

    @cached_property
    def _rows(self) -> pl.DataFrame:
        try:
            return pl.read_csv(
                _read_bytes(self.path).decode(self.encoding).encode(),
                schema=dict.fromkeys(map(str, range(len(self.names))), pl.String),
                has_header=False,
                skip_lines=1,
                separator=self.separator,
                eol_char=self.line_terminator[-1],
            )
        except pl.exceptions.PolarsError:
            reason = f"a row has an unbalanced quote, or more than {len(self.names)} cells"
            raise build_sample_error(self.path, reason) from None

    def _has_decimal_comma(self, table: pl.DataFrame) -> bool:
        """Return whether the sample has a decimal comma in a column where `table` has floats."""
        return any(
            series.dtype.is_float() and cells.str.contains(DECIMAL_COMMA_PATTERN).any()
            for series, cells in zip(table, self.cells, strict=False)  # `table` may have more.
        )

    def _quote_cells(self, series: pl.Series) -> pl.Series:
        is_always_quoted = series.name in self.quoted_names
        if series.dtype.is_numeric() and not is_always_quoted:
            return series
        text = series.alias("").cast(pl.String)
        quoted = '"' + text.str.replace_all('"', '""') + '"'
        if not is_always_quoted:
            quoted = quoted.zip_with(text.str.contains(f'["\r\n{self.separator}]'), text)
        return quoted.alias(series.name)


def find_sample_path(table: Table | None) -> Path | None:
    """Return the sample submission that describes `table`, or None.

    A sample describes the table named `test` in the same directory or zip archive.
    """
    if not isinstance(table, Path | str):
        return None
    path = Path(table).expanduser()
    if path.name.partition(".")[0].lower() != "test":
        return None
    return find_sample_in_directory(path.parent)


def find_sample_in_directory(directory: Path) -> Path | None:
    """Return the sample submission in `directory`, which may be a zip archive, or None."""
    filenames = []
    if directory.is_dir():
        filenames = sorted(path.name for path in directory.iterdir())
    elif zipfile.is_zipfile(directory):
        with zipfile.ZipFile(directory) as archive:
            filenames = archive.namelist()
    for expected_name in SAMPLE_FILENAMES:
        for filename in filenames:
            if normalize_column_name(filename) == expected_name:
                return directory / filename
    return None


def build_sample_error(path: Path, reason: str, **fields: object) -> SampleSubmissionError:
    return SampleSubmissionError(f"Cannot follow {path}: {reason}.", source=str(path), **fields)


def _use_decimal_comma(series: pl.Series) -> pl.Series:
    if not series.dtype.is_float():
        return series
    return series.alias("").cast(pl.String).str.replace(".", ",", literal=True).alias(series.name)


def _read_text(path: Path, task_encoding: str | None) -> tuple[str, str]:
    """Return the text of a file and its encoding: UTF-8 if it is valid, or else `task_encoding`."""
    content = _read_bytes(path)
    for encoding in (DEFAULT_ENCODING, task_encoding or DEFAULT_ENCODING):
        with suppress(UnicodeError):
            return content.decode(encoding), encoding
    raise build_sample_error(path, ENCODING_HINT)


def _read_bytes(path: Path) -> bytes:
    """Return the content of a file that may be compressed, or be a member of a zip archive."""
    with explain_read_errors(path, "Download it again."):
        if path.parent.is_file():
            return zipfile.Path(path.parent, path.name).read_bytes()
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                return archive.read(archive.namelist()[0])
        if path.suffix.lower() == ".gz":
            return gzip.decompress(path.read_bytes())
        return path.read_bytes()
