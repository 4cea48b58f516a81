"""A run's probe: sample sequences and their features, stored to detect a change in a part."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

from vent.features.feature_set import FeatureSet, conform_to_schema, find_differing_columns
from vent.pipeline.runs.run_directory import RunDirectory, format_run_recovery_hint
from vent.runtime.errors import FeatureError
from vent.storage.records import explain_read_errors
from vent.tables.sequence_reader import read_sequences
from vent.tables.sequences import Sequences

FEATURES_COLUMN = "__features"  # the column of the stored probe that contains its features
# Relative to a feature's maximum. It allows for float32 rounding in other library versions.
FEATURE_TOLERANCE = 1e-4


def serialize_probe(probe: Sequences, features: Mapping[str, np.ndarray]) -> bytes:
    """Return a Parquet file of the probe's inputs and (rows,) `features`. It contains no label."""
    feature_matrix = np.stack(list(features.values()), axis=1, dtype=np.float32)
    columns = [probe.get_column(name) for name in probe.columns]
    buffer = io.BytesIO()
    pl.DataFrame([*columns, pl.Series(FEATURES_COLUMN, feature_matrix)]).write_parquet(buffer)
    return buffer.getvalue()


def read_probe(run: RunDirectory, path: Path) -> tuple[Sequences, dict[str, np.ndarray]]:
    """Return the sequences and the (rows,) features that `serialize_probe` stored at `path`."""
    record = run.record
    with explain_read_errors(path, format_run_recovery_hint(run.directory)):
        frame = pl.read_parquet(io.BytesIO(path.read_bytes()))
        feature_columns = frame[FEATURES_COLUMN].to_numpy().T
        features = dict(zip(record.schema.names, feature_columns, strict=True))
        probe = read_sequences(
            record.task,
            frame.drop(FEATURES_COLUMN),
            "ignored",
            other_columns=True,
            other_types=record.column_types,
        )
    return probe, features


def validate_probe_features(run: RunDirectory, path: Path, feature_set: FeatureSet) -> None:
    """Raise `FeatureError` unless `feature_set` reproduces the features of the probe at `path`."""
    record = run.record
    probe, expected = read_probe(run, path)
    actual = conform_to_schema(feature_set.compute_features(probe, {}), record.schema, probe, {})
    changed_names = find_differing_columns(expected, actual, FEATURE_TOLERANCE)
    if changed_names:
        raise FeatureError(
            f"Feature {', '.join(changed_names)} now gives other values than when run {run.name} "
            "was trained. Restore the data file, constant or library that it depends on, or "
            f"train a new run.{record.describe_library_changes()}",
            features=changed_names,
        )
