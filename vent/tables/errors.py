"""The subclasses of `DataError` that reading a table raises."""

import csv
import gzip
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from vent.runtime.errors import DataError

UNDECODED_CHARACTER = "\ufffd"  # replaces a byte that is invalid in the file's encoding
ENCODING_HINT = 'the file has another encoding; name it in `encoding`, such as "cp1252"'


class TableNotFoundError(DataError):
    """The path of a table does not exist."""


class TableFormatError(DataError):
    """A file is truncated, corrupt, or not in the format that its suffix indicates."""


class EmptyTableError(DataError):
    """A table has no data rows."""


class RowLengthError(DataError):
    """A CSV row has more or fewer cells than the header."""


class QuotingError(DataError):
    """A CSV row has an unbalanced quote."""


class MissingColumnsError(DataError):
    """A table lacks required columns. `column` is the first of them."""

    missing: Sequence[str] = ()
    header: Sequence[str] = ()  # the names of the table's columns


class InvalidValueError(DataError):
    """A cell violates the rule of its column."""

    value: str | None = None  # the cell's text; None if the cell is empty
    hint: str = ""  # the probable cause or the remedy


class AmbiguousDateError(InvalidValueError):
    """A column's dates are valid in several orders of the day, the month and the year."""


class DuplicateKeyError(DataError):
    """Two rows have equal values in the key columns."""


class ExpressionError(DataError):
    """The task's `scored` or `weight` expression fails on a table, or has an invalid result."""

    key: str | None = None  # "scored" or "weight"
    value: str | None = None  # the operand that caused the failure


def get_table_name(table: object) -> str:
    """Return the name of `table` in messages."""
    if isinstance(table, Path | str):
        return str(table)
    return f"the frame of shape {table.shape}" if hasattr(table, "shape") else "the frame"


@contextmanager
def translate_errors(table: object) -> Iterator[None]:
    """Convert any failure to read `table` to a DataError whose `source` and message name it."""
    name = get_table_name(table)
    try:
        yield
    except DataError as error:
        if error.source is None:
            error.source = name
            error.args = (f"Cannot use {name}: {error.args[0]}.",)
        raise
    except FileNotFoundError:
        raise TableNotFoundError(f"{name} does not exist. Check the path.", source=name) from None
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile) as error:
        message = f"{name} is truncated or corrupt ({error}). Download or copy it again."
        raise TableFormatError(message, source=name) from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).splitlines()[0]
        if not isinstance(table, Path | str):
            raise DataError(f"Cannot use {name}: {cause}.", source=name) from None
        raise TableFormatError(
            f"{name} is truncated, corrupt, or not in the format of its suffix ({cause}). "
            "Download or copy it again.",
            source=name,
        ) from None
    except UnicodeError as error:
        raise TableFormatError(f"Cannot use {name}: {ENCODING_HINT}.", source=name) from error
    except csv.Error as error:
        raise TableFormatError(f"Cannot use {name}: {error}.", source=name) from error
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.", source=name) from None
