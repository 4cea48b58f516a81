"""A readers-writer lock that stops `vent clean` from deleting a run or a model that is in use.

Each reader holds its own lock file in the directory. The directory's lock serializes their
creation with the writer.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vent.storage.files import try_remove_file
from vent.storage.locks import acquire_file_lock, get_lock_path


@contextmanager
def acquire_shared_lock(*directories: Path) -> Iterator[None]:
    """Protect `directories` from deletion. Missing and read-only directories are skipped."""
    with ExitStack() as exit_stack:
        for directory in filter(Path.is_dir, directories):
            reader_path = directory / f"use-{uuid.uuid4().hex[:8]}"
            with suppress(OSError), acquire_file_lock(directory):
                if directory.is_dir():  # The previous holder of the lock may have deleted it.
                    exit_stack.callback(try_remove_file, get_lock_path(reader_path))
                    exit_stack.enter_context(acquire_file_lock(reader_path))
        yield


@contextmanager
def acquire_exclusive_lock(directory: Path) -> Iterator[None]:
    """Block new shared locks on `directory`. Raise `LockHeldError` if a lock in it is held."""
    with acquire_file_lock(directory):
        for lock_path in directory.glob(".*.lock"):
            if not lock_path.is_symlink():
                locked_name = lock_path.name.removeprefix(".").removesuffix(".lock")
                with acquire_file_lock(directory / locked_name, wait=False):
                    pass
        yield
