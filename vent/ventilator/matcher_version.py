"""The matcher's version, for cache keys. This module does not import numba."""

from pathlib import Path

from vent.storage.fingerprints import compute_fingerprint


def compute_matcher_version() -> str:
    """Return a fingerprint of the source files that determine the matcher's output."""
    package_directory = Path(__file__).parent
    source_paths = [
        *package_directory.glob("matching/*.py"),
        package_directory / "controller.py",
        package_directory / "grid.py",
    ]
    return compute_fingerprint(code=source_paths)
