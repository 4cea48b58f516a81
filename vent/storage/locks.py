"""Inter-process file locks. On a file system without lock support, they are no-ops."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from vent.runtime.errors import VentError

# Returned by file systems without lock support, such as some NFS and Lustre mounts.
LOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class LockHeldError(VentError):
    """Another process holds the lock."""

    path: Path | None = None  # the path that the lock protects


@contextmanager
def acquire_file_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock `path` exclusively. If it is locked and `wait` is false, raise `LockHeldError`.

    The operating system releases the lock when its process terminates.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = create_lock(get_lock_path(path), timeout=-1 if wait else 0)
    try:
        acquire_if_supported(lock)
    except Timeout:
        raise LockHeldError(
            f"Another process is working on {path}. Wait for it, or stop it first.", path=path
        ) from None
    try:
        yield
    finally:
        lock.release()


def get_lock_path(path: Path) -> Path:
    """Return the path of the lock file that `acquire_file_lock(path)` uses."""
    return path.with_name(f".{path.name}.lock")


def create_lock(lock_path: Path, timeout: float) -> BaseFileLock:
    """Return an unacquired lock. `timeout` is in seconds, or -1 to wait indefinitely."""
    # On ENOSYS, filelock would fall back to a marker file, which no other host can reclaim.
    return FileLock(lock_path, timeout=timeout, fallback_to_soft=False)


def acquire_if_supported(lock: BaseFileLock) -> bool:
    """Acquire `lock` and return True, or return False if the file system has no lock support."""
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in LOCK_UNSUPPORTED_ERRNOS:
            raise
    return lock.is_locked
