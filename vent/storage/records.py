"""Serialization of versioned JSON records and checksummed arrays, and detection of corruption."""

import errno
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from vent.runtime.errors import CorruptionError, VentError

# The limit on a zip file's uncompressed size is this ratio times its compressed size, plus this
# margin. vent's own archives contain mostly weights, which are nearly incompressible.
MAX_COMPRESSION_RATIO = 10
UNCOMPRESSED_MARGIN_BYTES = 50_000_000
# The exceptions that reading a missing, truncated or malformed file can raise.
CORRUPTION_ERRORS = (
    OSError,
    ArithmeticError,
    AttributeError,
    RuntimeError,
    pl.exceptions.PolarsError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A path component that is empty, has a reserved character, or ends in what Windows would strip.
INVALID_COMPONENT_PATTERN = re.compile(r'[\x00-\x1f\ud800-\udfff\\:*?"<>|]|[. ]$|^$')
# A path component that Windows opens as a device.
WINDOWS_DEVICE_PATTERN = re.compile(
    r"(con(in\$|out\$)?|prn|aux|nul|(com|lpt)[\d¹²³]) *(\.|$)", re.IGNORECASE
)


class OwnershipError(Exception):
    """A stored file is intact, but belongs to another run or another fold."""


class ReadPermissionError(VentError):
    """The user has no permission to read a stored file."""

    path: Path | None = None


@contextmanager
def explain_read_errors(path: Path, recovery_hint: str) -> Iterator[None]:
    """Re-raise a failure to read `path` as a `CorruptionError` that ends with `recovery_hint`."""
    try:
        yield
    except OwnershipError:
        raise CorruptionError(
            f"{path} belongs to another fold or another run. Restore this run's original file.",
            path=path,
        ) from None
    except PermissionError:
        raise ReadPermissionError(f"Cannot read {path}: permission denied.", path=path) from None
    except CORRUPTION_ERRORS as error:
        if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            raise
        state = "damaged" if path.exists() else "missing"
        raise CorruptionError(f"{path} is {state}. {recovery_hint}", path=path) from error


def validate_relative_path(path: object) -> str:
    """Return `path` if it cannot escape its base directory on POSIX or Windows.

    Raises ValueError otherwise. Records are untrusted input, so every path in one is validated.
    """
    if not isinstance(path, str) or not all(map(_is_valid_component, path.split("/"))):
        raise ValueError(f"{path!r} is not a portable relative path")
    return path


def _is_valid_component(component: str) -> bool:
    if os.name == "nt" and WINDOWS_DEVICE_PATTERN.match(component):
        return False
    return INVALID_COMPONENT_PATTERN.search(component) is None


def serialize_record(fields: dict[str, Any]) -> bytes:
    """Return `fields` as indented JSON in UTF-8."""
    return json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"


def read_record(path: Path, max_version: int) -> dict[str, Any]:
    """Return the fields of a JSON record whose `format` is from 1 to `max_version`."""
    fields = dict(json.loads(path.read_bytes()))
    version = fields["format"]
    if type(version) is not int or version < 1:
        raise ValueError(f"`format` must be a positive integer; got {version!r}")
    if version > max_version:
        raise CorruptionError(
            f"{path} has format {version}, from a newer vent; this one reads up "
            f"to format {max_version}. Upgrade vent to use it.",
            path=path,
        )
    return fields


def serialize_arrays(arrays: Mapping[str, Any], owner: str = "") -> bytes:
    """Return `arrays` as an .npz file, with a CRC for each array and `owner` as the zip comment."""
    buffer = io.BytesIO()
    # np.savez takes the names as keyword arguments, so it rejects an array named "file".
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = owner.encode()
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def convert_to_array(series: pl.Series) -> np.ndarray:
    """Return a (rows,) array that serializes without pickle.

    A non-numeric series becomes strings, with "" for null.
    """
    if series.dtype.is_numeric():
        return series.to_numpy()
    return np.array(series.alias("").cast(pl.String).fill_null("").to_list(), str)


def read_arrays(source: Path | io.BytesIO, *names: str, owner: str = "") -> dict[str, np.ndarray]:
    """Return the arrays `names` of an .npz file, or all arrays if `names` is empty.

    Raises `OwnershipError` if the file records an owner other than `owner`.
    """
    with np.load(source) as npz_file:
        if owner and npz_file.zip.comment not in (b"", owner.encode()):
            raise OwnershipError
        check_uncompressed_size(npz_file.zip, npz_file.zip.namelist())
        return {name: npz_file[name] for name in names or npz_file.files}


def check_uncompressed_size(archive: zipfile.ZipFile, member_names: list[str]) -> None:
    """Raise `CorruptionError` if the members exceed the limit on their compression ratio."""
    members = [archive.getinfo(name) for name in member_names]
    uncompressed_bytes = sum(member.file_size for member in members)
    compressed_bytes = sum(member.compress_size for member in members)
    if uncompressed_bytes > MAX_COMPRESSION_RATIO * compressed_bytes + UNCOMPRESSED_MARGIN_BYTES:
        path = Path(archive.filename) if archive.filename else None
        raise CorruptionError(
            f"{path or 'A stored file'} would unpack to {uncompressed_bytes / 1e6:,.0f} MB, over "
            f"{MAX_COMPRESSION_RATIO} times its size, so vent did not write it.",
            path=path,
        )


def check_zip(path: Path) -> None:
    """Verify the uncompressed size of a zip file, and the CRC of each member."""
    with zipfile.ZipFile(path) as archive:
        check_uncompressed_size(archive, archive.namelist())
        corrupt_member = archive.testzip()
        if corrupt_member:
            raise ValueError(f"{corrupt_member} has an invalid CRC")
