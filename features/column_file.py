"""The feature table's file, in column-major order.

That is polars' own layout, so nothing is transposed, and a flag takes one byte. Writing and
verifying use file I/O, as the pages of a memory map would stay resident.
"""

import mmap
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from vent.features.feature_table import ColumnArrays
from vent.storage.fingerprints import compute_checksum

ALIGNMENT_BYTES = 64  # a cache line
THREAD_COUNT = min(os.cpu_count() or 1, 4)  # Each thread holds one column in memory.


@dataclass(frozen=True)
class WriteSummary:
    checksums: list[str]  # one for each column
    partial_names: set[str]  # the columns that some chunk lacked
    lossy_names: set[str]  # the columns whose later chunks did not fit the first chunk's dtype


class ColumnFile:
    """`table.bin` in a directory. `dtypes` lists its columns, and is empty for a new file."""

    def __init__(self, directory: Path, row_count: int, dtypes: dict[str, str]) -> None:
        self.dtypes: dict[str, str] = {}
        self._path = directory / "table.bin"
        self._row_count = row_count
        self._offsets: dict[str, int] = {}
        self._byte_count = 0
        for name, dtype in dtypes.items():
            self._add_column(name, dtype)

    def write_chunks(self, chunks: Iterable[ColumnArrays]) -> WriteSummary:
        """Write consecutive chunks of rows. A column is zeros in the chunks that lack it."""
        hashers = {}
        partial_names: set[str] = set()
        lossy_names: set[str] = set()
        start_row = 0
        with self._path.open("wb") as file:
            for chunk_index, chunk in enumerate(chunks):
                row_count = len(next(iter(chunk.values()), ()))
                if chunk_index > 0:
                    partial_names |= chunk.keys() ^ self.dtypes.keys()
                for name, values in chunk.items():
                    if name not in self.dtypes:
                        self._add_column(name, values.dtype.name)
                        hashers[name] = xxhash.xxh3_64(bytes(start_row * values.itemsize))
                for name, dtype in self.dtypes.items():
                    values = chunk[name] if name in chunk else np.zeros(row_count, dtype)
                    cast_values = np.ascontiguousarray(values, dtype)
                    if values.dtype != dtype and not np.array_equal(cast_values, values):
                        lossy_names.add(name)
                    file.seek(self._offsets[name] + start_row * cast_values.itemsize)
                    file.write(cast_values.data)
                    hashers[name].update(cast_values.data)
                start_row += row_count
            file.truncate(self._byte_count + ALIGNMENT_BYTES)  # mmap rejects an empty file.
        checksums = [hasher.hexdigest() for hasher in hashers.values()]
        return WriteSummary(checksums, partial_names, lossy_names)

    def compute_checksums(self) -> list[str]:
        """Return each column's checksum, as `write_chunks` computes it."""
        return self.map_columns(compute_checksum, list(self.dtypes))

    def map_columns[Result](
        self, function: Callable[[np.ndarray], Result], names: list[str]
    ) -> list[Result]:
        """Return `function` of a (rows,) copy of each named column, computed in threads."""

        def apply_to_column(name: str) -> Result:
            offset = self._offsets[name]
            return function(
                np.fromfile(self._path, self.dtypes[name], self._row_count, offset=offset)
            )

        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            return list(executor.map(apply_to_column, names))

    def open_memory_maps(self, names: list[str]) -> list[np.ndarray]:
        """Return the named columns as read-only (rows,) views of one memory map."""
        with self._path.open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return [
            np.frombuffer(buffer, self.dtypes[name], self._row_count, self._offsets[name])
            for name in names
        ]

    def _add_column(self, name: str, dtype: str) -> None:
        self.dtypes[name] = dtype
        self._offsets[name] = self._byte_count
        byte_count = self._row_count * np.dtype(dtype).itemsize
        self._byte_count += -(-byte_count // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def release_pages(values: np.ndarray) -> None:
    """If `values` is memory-mapped, release its file's resident pages. It stays readable."""
    buffer = getattr(values.base, "obj", None)
    if isinstance(buffer, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        buffer.madvise(mmap.MADV_DONTNEED)
