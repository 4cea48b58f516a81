"""Builds features into a cache directory in bounded memory, and loads them from it.

An entry's name is a fingerprint of the data, the recipe's parts, and the probe's current features.
A part whose output changes for any reason therefore gets a new entry.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import polars as pl

from vent.features.column_file import ColumnFile
from vent.features.feature_set import (
    FeatureErrors,
    FeatureSet,
    compute_crop,
    conform_to_schema,
    raise_feature_errors,
    select_probe,
)
from vent.features.feature_table import ColumnArrays, Features, FeatureSchema
from vent.features.parts import PandasPart
from vent.runtime.errors import FeatureError
from vent.runtime.progress import show_progress
from vent.runtime.threads import map_with_prefetch
from vent.storage.files import atomic_create_directory
from vent.storage.fingerprints import compute_checksum, compute_fingerprint
from vent.storage.locks import acquire_file_lock
from vent.storage.records import CORRUPTION_ERRORS, read_arrays
from vent.tables.sequences import CHUNK_ROWS, Sequences

MAX_CHUNK_CELL_COUNT = 1 << 25  # 128 MB of float32 features
INDEX_FILE_NAME = "index.npz"
MANIFEST_FILE_NAME = "manifest.json"
TARGET_PREFIX = "\0"  # marks a target's column; no feature's name starts with it


def load_or_build_features(
    sequences: Sequences,
    feature_set: FeatureSet,
    schema: FeatureSchema | None,
    cache_directory: Path,
) -> Features:
    """Return the cached features, after building them if the entry is missing or corrupt.

    `schema` is that of the training data. If it is None, `sequences` define it.
    """
    probe = select_probe(sequences)
    probe_columns = feature_set.compute_features(probe, {})
    if probe.is_labeled:
        probe_columns |= feature_set.compute_targets(probe)
    table_key = _compute_table_key(sequences, feature_set, probe_columns)
    # Reading takes no lock, so the cache may be read-only.
    features = _try_load_entry(cache_directory / compute_fingerprint(table_key, None))
    if features and schema in (None, features.schema):
        return features
    directory = cache_directory / compute_fingerprint(table_key, asdict(schema) if schema else None)
    features = _try_load_entry(directory)
    if features:
        return features
    with acquire_file_lock(directory):
        features = _try_load_entry(directory)  # Another process may have built it meanwhile.
        if features:
            return features
        shutil.rmtree(directory, ignore_errors=True)
        with (
            atomic_create_directory(directory, durable=False) as temp_directory,
            show_progress("Building features") as report_progress,
        ):
            chunk_row_count = get_chunk_row_count(len(probe_columns))
            _build_entry(
                sequences, feature_set, schema, chunk_row_count, temp_directory, report_progress
            )
        return _load_entry(directory, verify=False)


def get_chunk_row_count(feature_count: int) -> int:
    """Return the number of rows for which features are computed at a time."""
    return min(CHUNK_ROWS, MAX_CHUNK_CELL_COUNT // max(feature_count, 1))


def is_cache_entry_in_use(
    directory: Path, tables: list[Sequences], feature_set_keys: set[str]
) -> bool:
    """Return whether an entry is of one of `tables` and, if user-defined, of `feature_set_keys`."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
        if manifest["is_user_defined"] and manifest["key"] not in feature_set_keys:
            return False
        return manifest["source"] in map(_compute_source_key, tables)
    except CORRUPTION_ERRORS:
        return False


def _compute_table_key(
    sequences: Sequences, feature_set: FeatureSet, probe_columns: ColumnArrays
) -> str:
    """Return a fingerprint of everything but the schema that determines an entry's content."""
    return compute_fingerprint(
        feature_set.key,
        sequences.extend_fingerprint(sequences.columns),
        _compute_source_key(sequences),
        None if sequences.weights is None else compute_checksum(sequences.weights),
        sequences.table_schema.causal,
        list(probe_columns),
        compute_checksum(*probe_columns.values()),
    )


def _compute_source_key(sequences: Sequences) -> str:
    """Return a fingerprint of the table, the polars version and this package's source."""
    source_paths = Path(__file__).parent.glob("*.py")
    return compute_fingerprint(sequences.fingerprint, pl.__version__, code=source_paths)


def _try_load_entry(directory: Path) -> Features | None:
    try:
        return _load_entry(directory, verify=True)
    except CORRUPTION_ERRORS:
        return None


def _load_entry(directory: Path, *, verify: bool) -> Features:
    manifest = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
    arrays = read_arrays(directory / INDEX_FILE_NAME)
    schema = FeatureSchema(**manifest["schema"])
    column_file = ColumnFile(directory, len(arrays["scored"]), manifest["dtypes"])
    if verify and column_file.compute_checksums() != manifest["checksums"]:
        raise ValueError("the columns' checksums differ from the manifest's")
    prefixed_names = [name for name in column_file.dtypes if name.startswith(TARGET_PREFIX)]
    target_names = [name.removeprefix(TARGET_PREFIX) for name in prefixed_names]
    columns = column_file.open_memory_maps(schema.names + prefixed_names)
    return Features(schema, target_names, columns, **arrays)  # type: ignore[arg-type]


def _build_entry(
    sequences: Sequences,
    feature_set: FeatureSet,
    schema: FeatureSchema | None,
    chunk_row_count: int,
    directory: Path,
    report_progress: Callable[[float], None],
) -> None:
    starts, keep_mask = compute_crop(sequences, feature_set.crop)
    parts = [*feature_set.parts, feature_set.targets]
    is_user_defined = any(part.is_user_defined for part in parts)
    errors: FeatureErrors = {}
    dropped_names: set[str] = set()

    def iter_chunks_with_rows() -> Iterator[tuple[Sequences, slice]]:
        start_row = 0
        for chunk in sequences.without_side_input().iter_chunks(chunk_row_count):
            stop_row = start_row + chunk.starts[-1]
            yield chunk, slice(start_row, stop_row)
            report_progress(stop_row / len(keep_mask))
            start_row = stop_row

    def compute_chunk(chunk_with_rows: tuple[Sequences, slice]) -> ColumnArrays:
        chunk, rows = chunk_with_rows
        columns = feature_set.compute_features(chunk, errors, dropped_names)
        if schema is not None:
            columns = conform_to_schema(columns, schema, chunk, errors)
        elif is_user_defined and rows.start == 0:
            feature_set.detect_leaks(chunk, columns, errors)
        if chunk.is_labeled:
            for name, values in feature_set.compute_targets(chunk).items():
                columns[TARGET_PREFIX + name] = values
        if keep_mask[rows].all():
            return columns
        keep_indices = np.flatnonzero(keep_mask[rows])
        return {name: values.take(keep_indices) for name, values in columns.items()}

    # polars' window functions leave cores idle, but a user's code may not be thread-safe.
    thread_count = 1 if is_user_defined else 2
    chunks = map_with_prefetch(compute_chunk, iter_chunks_with_rows(), thread_count=thread_count)
    column_file = ColumnFile(directory, int(starts[-1]), {})
    summary = column_file.write_chunks(chunks)
    names = [name for name in column_file.dtypes if not name.startswith(TARGET_PREFIX)]
    scaling = []
    if (schema is None or sequences.is_labeled) and starts[-1] and not errors:
        scaling = column_file.map_columns(feature_set.scaling, names)
    if schema is None:
        schema = _infer_schema(column_file, names, feature_set)
        for name in sorted((summary.partial_names - set(schema.one_hot)) | summary.lossy_names):
            errors.setdefault(name, "depends on the other sequences in its chunk")
        feature_set.validate_drop(dropped_names, names)
    else:
        errors = {name: errors[name] for name in schema.names if name in errors}
    raise_feature_errors(errors, feature_set.drop)
    if not schema.names:
        part_names = ", ".join(part.name for part in feature_set.parts)
        raise FeatureError(
            f"The recipe has no features left: {part_names} adds none, or all are dropped."
        )

    np.savez(
        directory / INDEX_FILE_NAME,
        scaling=np.array(scaling, float).T,
        starts=starts,
        scored=sequences.scored[keep_mask],
        label_weights=_compute_label_weights(sequences)[keep_mask],
    )
    manifest = {
        "schema": asdict(schema),
        "dtypes": column_file.dtypes,
        "checksums": summary.checksums,
        "source": _compute_source_key(sequences),
        "key": feature_set.key,
        "is_user_defined": is_user_defined,
    }
    (directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest, indent=1))


def _infer_schema(
    column_file: ColumnFile, names: list[str], feature_set: FeatureSet
) -> FeatureSchema:
    """Return the schema of the written features.

    With a pandas part, binary features are one-hot: `get_dummies` omits a chunk's absent values.
    """
    if not any(isinstance(part, PandasPart) for part in feature_set.parts):
        return FeatureSchema(names)
    is_binary = column_file.map_columns(lambda values: ((values == 0) | (values == 1)).all(), names)
    return FeatureSchema(names, [name for name, flag in zip(names, is_binary, strict=True) if flag])


def _compute_label_weights(sequences: Sequences) -> np.ndarray:
    """Return (rows,): 0 for an unlabeled step, and otherwise 1 or the task's `weight`."""
    weights = np.zeros(len(sequences.scored), np.int8)
    if sequences.is_labeled:
        weights[sequences.scored] = ~np.isnan(sequences.labels).all(axis=1)
    return weights if sequences.weights is None else weights * sequences.weights
