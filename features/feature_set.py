"""Computes and validates a recipe's features and targets."""

import difflib
import json
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from vent.features.context import ContextPart
from vent.features.expressions import build_step_frame
from vent.features.feature_table import ColumnArrays, Features, FeatureSchema
from vent.features.inputs import InputsPart
from vent.features.parts import ExpressionPart, PandasPart, SeriesByName
from vent.features.scaling import ScalingFunction
from vent.runtime.errors import FeatureError, SettingError
from vent.tables.sequences import Sequences, compute_start_offsets, select_evenly_spaced

# For each invalid feature, the reason, as the predicate of a sentence that starts with its name.
FeatureErrors = dict[str, str]
FeaturePart = InputsPart | ContextPart | ExpressionPart | PandasPart

LEAK_CHECK_SEQUENCE_COUNT = 10  # sequences whose features are also computed in isolation
# The probe is a sample of a table. Its features are recomputed to detect a change in a part.
PROBE_MAX_SEQUENCE_COUNT = 32
PROBE_MAX_LENGTH = 1024
PROBE_MAX_ROW_COUNT = 4096


@dataclass(frozen=True)
class FeatureSet:
    """The parts and settings of a recipe that determine its features and targets."""

    key: str  # a fingerprint of the other fields, for the cache
    parts: list[FeaturePart]
    drop: Collection[str]
    targets: ExpressionPart
    scaling: ScalingFunction
    crop: bool  # whether to truncate each sequence's features after its last scored step

    def compute_columns(self, sequences: Sequences) -> tuple[SeriesByName, dict[str, FeaturePart]]:
        """Return the unvalidated columns of all the parts, and the part that computed each."""
        columns: SeriesByName = {}
        parts_by_name: dict[str, FeaturePart] = {}
        for part in self.parts:
            part_columns = part.compute_columns(sequences, columns)
            columns |= part_columns
            parts_by_name |= dict.fromkeys(part_columns, part)
        return columns, parts_by_name

    def compute_features(
        self, sequences: Sequences, errors: FeatureErrors, dropped_names: set[str] | None = None
    ) -> ColumnArrays:
        """Return the features that are not in `drop`, and add the invalid ones to `errors`.

        `dropped_names` receives the names in `drop` that occurred. The name of an input drops all
        of its one-hot features.
        """
        columns, parts_by_name = self.compute_columns(sequences)
        features = {}
        for name, series in columns.items():
            drop_entries = {name, name.partition("=")[0]}.intersection(self.drop)
            if drop_entries:
                if dropped_names is not None:
                    dropped_names.update(drop_entries)
                continue
            if not _is_numeric(series):
                errors.setdefault(name, f"of {parts_by_name[name].name} is not numeric")
                continue
            values = _convert_to_array(series)
            features[name] = values
            if values.dtype != np.int8 and not np.isfinite(values).all():
                row = int(np.isfinite(values).argmin())
                location = f"{sequences.describe_row(row)} in {sequences.source}"
                reason = f"of {parts_by_name[name].name} is null, NaN or infinite at {location}"
                errors.setdefault(name, reason)
        return features

    def compute_targets(
        self, sequences: Sequences, pseudo_labels: np.ndarray | None = None
    ) -> ColumnArrays:
        """Return what the models learn. A target is NaN where it depends on an unlabeled step.

        `pseudo_labels`, (scored steps, prediction columns), replaces the labels of `sequences`.
        """
        table_schema = sequences.table_schema
        values = pseudo_labels
        if values is None:
            values = table_schema.output_layout.encode_labels(sequences.labels)
        # Labels are set to 0 on unscored steps, so that no target depends on those.
        label_columns = np.zeros((values.shape[1], len(sequences.scored)), values.dtype)
        label_columns[:, sequences.scored] = values.T
        labels = map(pl.Series, table_schema.prediction_columns, label_columns)
        columns = self.targets.evaluate_frame(build_step_frame(sequences).with_columns(labels))
        targets = {}
        for name, series in columns.items():
            if not _is_numeric(series):
                raise FeatureError(f"Target {name} is not numeric.", features=[name])
            targets[name] = series.cast(self.targets.dtype).to_numpy()
        return targets

    def build_in_memory(self, sequences: Sequences, schema: FeatureSchema) -> Features:
        """Return the features of `sequences` for prediction: uncached, and without targets."""
        errors: FeatureErrors = {}
        features = self.compute_features(sequences, errors)
        features = conform_to_schema(features, schema, sequences, errors)
        raise_feature_errors({name: errors[name] for name in schema.names if name in errors})
        starts, keep_mask = compute_crop(sequences, self.crop)
        scored = sequences.scored[keep_mask]
        columns = list(features.values())
        if not keep_mask.all():
            columns = [values[keep_mask] for values in columns]
        return Features(schema, [], columns, starts, scored, np.zeros_like(scored), np.zeros(0))

    def detect_leaks(
        self, sequences: Sequences, features: ColumnArrays, errors: FeatureErrors
    ) -> None:
        """Add to `errors` the features that read other sequences or, if causal, later steps.

        `features` are those of `sequences`. They are compared with the features of a few isolated
        sequences, and of prefixes of those.
        """
        table_schema = sequences.table_schema
        cross_sequence_reason = (
            f"depends on other {table_schema.noun}s, so it would differ between files; compute it "
            f'with .over("{table_schema.sequence}") or groupby("{table_schema.sequence}")'
        )
        lookahead_reason = "depends on later steps, and the task is causal"
        targets = self.compute_targets(sequences) if sequences.is_labeled else {}
        for index in select_evenly_spaced(len(sequences), LEAK_CHECK_SEQUENCE_COUNT):
            sequence = sequences.take(slice(index, index + 1))
            start_row = sequences.starts[index]
            subsets = []
            if len(sequences) > 1:
                subsets.append((sequence, cross_sequence_reason))
            if table_schema.causal:
                for length in _choose_prefix_lengths(sequence):
                    subsets.append((sequence.head(length), lookahead_reason))
            for subset, reason in subsets:
                expected = _slice_columns(features, start_row, subset.starts[-1])
                for name in find_differing_columns(expected, self.compute_features(subset, {})):
                    errors.setdefault(name, reason)
            if targets and len(sequences) > 1:
                expected = _slice_columns(targets, start_row, sequence.starts[-1])
                names = find_differing_columns(expected, self.compute_targets(sequence))
                if names:
                    message = f"Target {names[0]} {cross_sequence_reason}."
                    raise FeatureError(message, features=names)

    def list_input_columns(self, sequences: Sequences) -> list[str]:
        """Return the columns that the features name, or all the columns if a part may read any."""
        input_names: set[str] = set()
        for part in reversed(self.parts):
            # A later part can read a dropped feature.
            input_names |= part.list_input_columns(sequences, set(self.drop) - input_names)
        return [name for name in sequences.columns if name in input_names]

    def validate_drop(self, dropped_names: set[str], feature_names: list[str]) -> None:
        """Raise SettingError if `drop` has a name that is not in `dropped_names`."""
        for name in self.drop:
            if name not in dropped_names:
                message = f"drop names {name!r}, which is not a feature."
                suggestions = difflib.get_close_matches(name, feature_names, n=1)
                if suggestions:
                    message += f" Did you mean {suggestions[0]}?"
                raise SettingError(message, setting="drop")


def select_probe(sequences: Sequences) -> Sequences:
    """Return a deterministic sample of truncated sequences, without the side input."""
    max_length = min(int(sequences.lengths.max()), PROBE_MAX_LENGTH)
    sequence_count = min(PROBE_MAX_ROW_COUNT // max_length, PROBE_MAX_SEQUENCE_COUNT)
    return sequences.without_side_input().sample(sequence_count).head(PROBE_MAX_LENGTH)


def find_differing_columns(
    left: ColumnArrays, right: ColumnArrays, tolerance: float = 1e-5
) -> list[str]:
    """Return the columns that differ by over `tolerance`, relative to their maximum in `left`.

    A missing column is treated as zeros.
    """
    names = []
    for name in left | right:
        left_values = left.get(name, np.zeros(1))
        right_values = right.get(name, np.zeros(1))
        max_difference = tolerance * (np.abs(np.nan_to_num(left_values), dtype=float).max() + 0.1)
        if not np.allclose(left_values, right_values, rtol=0, atol=max_difference, equal_nan=True):
            names.append(name)
    return names


def conform_to_schema(
    features: ColumnArrays, schema: FeatureSchema, sequences: Sequences, errors: FeatureErrors
) -> ColumnArrays:
    """Return the features of `schema`, in its order, and add the missing ones to `errors`."""
    for name in schema.names:
        if name not in features and name not in schema.one_hot:
            errors.setdefault(name, f"was built in training, but not for {sequences.source}")
    zeros = np.zeros(sequences.starts[-1], np.int8)
    return {name: features.get(name, zeros) for name in schema.names}


def raise_feature_errors(errors: FeatureErrors, drop: Collection[str] | None = None) -> None:
    """Raise one FeatureError for all of `errors`, if any. With `drop`, suggest its new value."""
    if not errors:
        return
    lines = [f"Feature {name} {reason}." for name, reason in errors.items()]
    if drop is not None:
        lines.append("Fix each one, or exclude them with this line in the recipe:")
        lines.append(f"drop = {json.dumps([*drop, *errors], ensure_ascii=False)}")
    raise FeatureError("\n".join(lines), features=list(errors))


def compute_crop(sequences: Sequences, crop: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the (sequences + 1,) starts after cropping, and the (rows,) mask of retained rows."""
    if not crop or sequences.scored.all():
        return sequences.starts, np.ones(sequences.starts[-1], bool)
    # For a sequence without scored steps, this row belongs to an earlier sequence.
    last_scored_rows = np.append(-1, np.flatnonzero(sequences.scored))[sequences.scored_starts[1:]]
    lengths = np.maximum(last_scored_rows + 1 - sequences.starts[:-1], 0)
    run_lengths = np.column_stack([lengths, sequences.lengths - lengths]).ravel()
    return compute_start_offsets(lengths), np.tile([True, False], len(sequences)).repeat(
        run_lengths
    )


def _choose_prefix_lengths(sequence: Sequences) -> list[int]:
    """Return prefix lengths that reveal lookahead, including one at each column's first null."""
    length = min(sequence.lengths[0], PROBE_MAX_LENGTH)
    prefix_lengths = {1, length // 3, 2 * length // 3}
    for series in sequence.steps:
        is_empty = (series.is_nan() if series.dtype.is_float() else series.is_null()).to_numpy()
        prefix_lengths.update(np.flatnonzero(is_empty[1:] & ~is_empty[:-1])[:1] + 2)
    return sorted(prefix_lengths - {0})


def _slice_columns(columns: ColumnArrays, start_row: int, row_count: int) -> ColumnArrays:
    return {name: values[start_row : start_row + row_count] for name, values in columns.items()}


def _is_numeric(series: pl.Series) -> bool:
    return series.dtype.is_numeric() or series.dtype == pl.Boolean


def _convert_to_array(series: pl.Series) -> np.ndarray:
    is_flag = series.dtype in (pl.Boolean, pl.Int8) and not series.null_count()
    return series.cast(pl.Int8 if is_flag else pl.Float32).to_numpy()
