"""Marker files that identify simulated tables, and the submissions predicted from them."""

import contextlib
import json
from pathlib import Path

import numpy as np

from vent.storage.files import atomic_write_bytes
from vent.storage.fingerprints import compute_checksum
from vent.storage.workspace import Workspace
from vent.tables import Table

# The file in a data directory that lists the checksums of its simulated tables.
MARKER_FILENAME = "simulated.json"
# A checksum covers this many leading bytes, which suffice to detect that a file was replaced.
CHECKSUM_PREFIX_BYTES = 4096


def mark_files_simulated(data_directory: Path, paths: list[Path], seed: int) -> None:
    """Write the marker of `data_directory`, with `seed` and the checksums of `paths`."""
    checksums = [_compute_prefix_checksum(path) for path in paths]
    marker = {"simulated": True, "seed": seed, "files": checksums}
    atomic_write_bytes(data_directory / MARKER_FILENAME, json.dumps(marker, indent=2).encode())


def is_simulated(table: Table | None) -> bool:
    """Return whether `table` is a file whose checksum is in the marker of its directory."""
    if not isinstance(table, Path | str):
        return False
    table_path = Path(table).expanduser().resolve()
    marker_path = table_path.parent / MARKER_FILENAME
    if not table_path.is_file() or not marker_path.exists():
        return False
    return _compute_prefix_checksum(table_path) in marker_path.read_text(errors="replace")


def get_simulated_marker_path(predictions: np.ndarray, workspace: Workspace) -> Path:
    """Return the marker path for a submission's (rows,) `predictions`.

    The path depends only on the values, so it remains valid if the submission is renamed.
    """
    # Adding 0.0 normalizes -0.0, which has other bytes.
    return workspace.simulated / compute_checksum(predictions.round(3) + 0.0)


def mark_submission_simulated(predictions: np.ndarray, workspace: Workspace) -> None:
    """Write the marker for a submission's (rows,) `predictions`, if `workspace` is writable."""
    with contextlib.suppress(OSError):
        atomic_write_bytes(get_simulated_marker_path(predictions, workspace), b"")


def _compute_prefix_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return compute_checksum(file.read(CHECKSUM_PREFIX_BYTES))
