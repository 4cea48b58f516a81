"""Reads and writes checkpoints and training histories. This module does not import Keras."""

import csv
import io
import json
import zipfile
from pathlib import Path
from typing import Any

from vent.models.events import History
from vent.runtime.progress import log_info
from vent.storage.files import atomic_write_bytes
from vent.storage.records import CORRUPTION_ERRORS, explain_read_errors, read_arrays

POSITION_KEY = "place"  # the stored name of the checkpoint array that holds `TrainingPosition`


def write_checkpoint(path: Path, content: bytes) -> None:
    """Replace the checkpoint. If another process has it open on Windows, only log a warning."""
    try:
        atomic_write_bytes(path, content)
    except PermissionError:
        if not path.exists():
            raise
        log_info(f"Cannot replace {path}, so it is out of date. Another process may have it open.")


def read_checkpoint(path: Path, owner: str) -> bytes | None:
    """Return the validated content of the checkpoint, or None if `path` does not exist."""
    if not path.exists():
        return None
    with explain_read_errors(path, "Delete it to train that model from its first epoch."):
        content = path.read_bytes()
        read_arrays(io.BytesIO(content), owner=owner)  # This verifies the owner and every checksum.
    return content


def read_checkpoint_history(checkpoint_path: Path) -> History:
    """Return the checkpoint's history, or [] if it is unreadable: training may delete it."""
    try:
        position_json = read_arrays(checkpoint_path, POSITION_KEY)[POSITION_KEY]
        return json.loads(str(position_json))["history"]
    except CORRUPTION_ERRORS:
        return []


def serialize_history(history: History) -> bytes:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, history[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    return buffer.getvalue().encode()


def read_history(path: Path) -> History:
    with path.open(encoding="utf-8") as file:
        rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    if not rows:
        raise ValueError("the history is empty")
    return rows


def read_keras_config(path: Path) -> dict[str, Any]:
    """Return the constructor arguments of the model in a .keras file, without running its code."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))["config"]
