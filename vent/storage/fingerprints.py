"""Non-cryptographic content hashes, for cache keys and the identities of runs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash


def compute_checksum(*buffers: Any) -> str:
    """Return the XXH3 hex digest of concatenated byte strings and C-contiguous arrays."""
    return compute_stream_checksum(buffers)


def compute_stream_checksum(buffers: Iterable[Any]) -> str:
    """As `compute_checksum`, for buffers that need not be in memory together."""
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(memoryview(buffer))
    return digest.hexdigest()


def compute_fingerprint(*values: object, code: Iterable[Path] = ()) -> str:
    """Return a hash of JSON-serializable `values` and of the source files in `code`.

    JSON delimits the values, so (5, 42) and (54, 2) have different fingerprints.
    """
    source_checksums = [compute_checksum(path.read_bytes()) for path in sorted(code)]
    return compute_checksum(json.dumps([values, source_checksums], sort_keys=True).encode())
