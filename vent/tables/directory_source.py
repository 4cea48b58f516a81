"""Reads the files of a directory as one table: Parquet parts, or one recording in each file."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from vent.runtime.errors import DataError
from vent.tables.errors import translate_errors
from vent.tables.frame_sources import PARQUET_SUFFIXES
from vent.tables.header import find_unselected_columns
from vent.tables.source import Block, TableSource

FILE_NAME_COLUMN = "file"
RECORDING_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".xlsx")
HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"  # Hive's encoding of a null partition value


def list_parts(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory`, or else its recordings, without hidden files."""
    directory = directory.expanduser()
    paths = sorted(
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not any(part.startswith((".", "_", "~$")) for part in path.relative_to(directory).parts)
    )
    parquet_paths = [path for path in paths if path.name.lower().endswith(PARQUET_SUFFIXES)]
    return parquet_paths or [p for p in paths if p.name.lower().endswith(RECORDING_SUFFIXES)]


def has_recordings(table: object) -> bool:
    """Return whether `table` is a directory in which each file is, by default, a sequence."""
    if not isinstance(table, Path | str):
        return False
    return any(path.name.lower().endswith(RECORDING_SUFFIXES) for path in list_parts(Path(table)))


class DirectorySource(TableSource):
    """The files at `paths`, with their Hive partitions below `root` as columns."""

    def __init__(
        self,
        root: Path,
        paths: Sequence[Path],
        open_file: Callable[[Path], TableSource],
        *,
        adds_file_name: bool,
    ) -> None:
        self._sources: dict[Path, TableSource] = {}
        for path in paths:
            with translate_errors(path):
                self._sources[path] = open_file(path)
        self._indices = {
            path: find_unselected_columns(source.header, {})
            for path, source in self._sources.items()
        }
        self._constants = {path: _parse_partitions(path.relative_to(root)) for path in paths}
        file_counts = Counter(
            name for path in paths for name in self._indices[path] | self._constants[path]
        )
        self.header = list(file_counts)
        self.partial_names = {name for name, count in file_counts.items() if count < len(paths)}
        if adds_file_name and FILE_NAME_COLUMN not in self.header:
            self.file_name_index = len(self.header)
            self.header.append(FILE_NAME_COLUMN)
            for path, constants in self._constants.items():
                constants[FILE_NAME_COLUMN] = path.relative_to(root).as_posix()
        self.separator = self._sources[paths[0]].separator
        notes = [source.note for source in self._sources.values() if source.note]
        self.note = "".join(notes[:1])
        if len(notes) > 1:
            self.note += f" Likewise in {len(notes) - 1:,} other files."

    def iter_blocks(
        self, column_indices: list[int], numeric_indices: Collection[int]
    ) -> Iterator[Block]:
        for path, source in self._sources.items():
            constants, index_by_name = self._constants[path], self._indices[path]
            names = [self.header[index] for index in column_indices]
            for name in names:
                if name not in index_by_name and name not in constants:
                    raise self._build_missing_column_error(path, name)
            # The first column is read to count the rows if every selected one is a constant.
            indices = [index_by_name[name] for name in names if name not in constants] or [0]
            numeric_names = {self.header[index] for index in numeric_indices} & index_by_name.keys()
            part_numeric_indices = {index_by_name[name] for name in numeric_names}
            with translate_errors(path):
                for block in source.iter_blocks(indices, part_numeric_indices):
                    length, stored_columns = len(block.columns[0]), iter(block.columns)
                    columns = [
                        pl.repeat(constants[name], length, dtype=pl.String, eager=True)
                        if name in constants
                        else next(stored_columns)
                        for name in names
                    ]
                    yield Block(columns, block.first_row_number, str(path))

    def _build_missing_column_error(self, path: Path, name: str) -> DataError:
        other_path = next(
            key for key in self._sources if name in self._indices[key] | self._constants[key]
        )
        return DataError(f"{other_path} has the column {name}, but {path} does not", column=name)


def _parse_partitions(relative_path: Path) -> dict[str, str | None]:
    """Return the values of the `name=value` directories. polars would parse the id 007 as 7."""
    partitions = {}
    for directory_name in relative_path.parent.parts:
        name, _, value = map(unquote, directory_name.partition("="))
        if value:
            partitions[name] = None if value == HIVE_NULL_VALUE else value
    return partitions
