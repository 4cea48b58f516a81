"""Atomic creation, replacement and removal of files and directories.

Each operation works on a locked temporary path, `.<name>.<8 hex digits>.draft`, and renames it.
"""

import errno
import functools
import glob
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vent.storage.locks import acquire_if_supported, create_lock

TEMP_SUFFIX = ".draft"
TEMP_ID_LENGTH = 8  # hex digits
# The destination's name is truncated to this, so that the temporary name is within 255 bytes.
MAX_TEMP_STEM_LENGTH = 40
# An exponential backoff of about 2 seconds in total, for a reader to close a file on Windows.
RETRY_DELAYS_SECONDS = (0.02, 0.1, 0.4, 1.5)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` unless an exception is raised."""
    with _reserve_temp_path(path) as temp_path:
        yield temp_path
        _sync_file(temp_path)
        _retry_on_permission_error(lambda: temp_path.replace(path))


def atomic_write_bytes(path: Path, content: bytes) -> None:
    """Create or replace the file `path` atomically."""
    with atomic_write(path) as temp_path:
        temp_path.write_bytes(content)


@contextmanager
def atomic_create_directory(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary directory to fill, and rename it to `path`, which must not exist.

    `durable=False` skips fsync, which a cache does not need.
    """
    with _reserve_temp_path(path) as temp_directory:
        temp_directory.mkdir()
        yield temp_directory
        if durable:
            _sync_directory(temp_directory)
        _retry_on_permission_error(lambda: temp_directory.rename(path))


@contextmanager
def atomic_add_files(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory to fill. Its files then move into `directory`, all or none."""
    with _reserve_temp_path(directory / "files") as temp_directory:
        temp_directory.mkdir()
        yield temp_directory
        _sync_directory(temp_directory)
        with ExitStack() as rollback:
            _move_entries(temp_directory, directory, rollback)
            rollback.pop_all()


def write_directory(path: Path, files: dict[str, bytes]) -> None:
    """Create the directory `path` atomically. `files` maps relative paths to contents."""
    with atomic_create_directory(path) as temp_directory:
        for relative_path, content in files.items():
            file_path = temp_directory / relative_path
            file_path.parent.mkdir(parents=True, exist_ok=True)
            file_path.write_bytes(content)


def atomic_remove(path: Path) -> int:
    """Remove a file or a directory atomically, and return its size in bytes."""
    with _reserve_temp_path(path) as temp_path:
        path.rename(temp_path)
        return get_size_in_bytes(temp_path)


def try_remove_file(path: Path) -> None:
    """Remove `path` if it exists. On Windows, a file that stays open is not removed."""
    with suppress(PermissionError):
        _retry_on_permission_error(lambda: path.unlink(missing_ok=True))


def remove_stale_temp_files(directory: Path, stem_pattern: str = "*") -> dict[Path, int]:
    """Remove the temporary paths of terminated writers, and return the size in bytes of each.

    A path is stale if its lock can be acquired. Without lock support, nothing is removed.
    """
    id_pattern = "[0-9a-f]" * TEMP_ID_LENGTH
    removed_sizes = {}
    with suppress(OSError):
        for temp_path in directory.glob(f".{stem_pattern}.{id_pattern}{TEMP_SUFFIX}"):
            with suppress(OSError), _lock_temp_path(temp_path) as is_locked:
                if is_locked:
                    byte_count = get_size_in_bytes(temp_path)
                    _remove_path(temp_path)
                    removed_sizes[temp_path] = byte_count
    return removed_sizes


def get_size_in_bytes(path: Path) -> int:
    """Return the size of a file, or of all files under a directory, without following symlinks."""
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(map(get_size_in_bytes, path.iterdir()))


@contextmanager
def _reserve_temp_path(path: Path) -> Iterator[Path]:
    """Yield a locked temporary path next to `path`, and remove it on exit.

    An `OSError` about the temporary path is reported with `path` as its filename.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = path.name[:MAX_TEMP_STEM_LENGTH]
    remove_stale_temp_files(path.parent, glob.escape(stem))
    temp_path = path.with_name(f".{stem}.{uuid.uuid4().hex[:TEMP_ID_LENGTH]}{TEMP_SUFFIX}")
    try:
        with _lock_temp_path(temp_path):
            try:
                yield temp_path
            finally:
                _remove_path(temp_path)
    except OSError as error:
        # polars reports errno only in the message, in Rust's format: "... (os error 28)".
        rust_error = re.search(r"\(os error (\d+)\)", str(error))
        if error.errno is None and rust_error:
            error_code = int(rust_error[1])
            raise OSError(error_code, os.strerror(error_code), str(path)) from error
        # A failed write has no filename, and a failed open has the temporary one.
        is_temp_error = error.filename is None or str(error.filename).startswith(str(temp_path))
        if error.errno and is_temp_error:
            error.filename = str(path)
        raise


@contextmanager
def _lock_temp_path(temp_path: Path) -> Iterator[bool]:
    """Lock `temp_path`, or raise `filelock.Timeout`. Yield False if locks are unsupported."""
    lock_path = temp_path.with_name(f"{temp_path.name}-lock")
    lock = create_lock(lock_path, timeout=0)
    is_locked = acquire_if_supported(lock)
    try:
        yield is_locked
    finally:
        lock.release()
        lock_path.unlink(missing_ok=True)


def _move_entries(source: Path, destination: Path, rollback: ExitStack) -> None:
    """Merge `source` into `destination`, replacing nothing. `rollback` removes what was moved."""
    for entry in sorted(source.iterdir()):
        target = destination / entry.name
        if entry.is_dir() and target.is_dir():
            _move_entries(entry, target, rollback)
        elif os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
        else:
            rollback.callback(_remove_path, target)
            _retry_on_permission_error(functools.partial(entry.rename, target))


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _retry_on_permission_error(operation: Callable[[], object]) -> None:
    """Call `operation` with retries, as Windows cannot replace or remove a file that is open."""
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            operation()
            return
        except PermissionError:
            time.sleep(delay_seconds)
    operation()


def _sync_directory(directory: Path) -> None:
    for path in directory.rglob("*"):
        if path.is_file():
            _sync_file(path)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
