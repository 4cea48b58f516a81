"""Validates arrays of predictions, and reads those that identify their rows by position."""

from pathlib import Path

import numpy as np

from vent.runtime.errors import DataError
from vent.submissions.class_predictions import validate_probabilities
from vent.submissions.errors import NonFinitePredictionError
from vent.tables import Table
from vent.tables.errors import TableFormatError
from vent.tables.rounding import estimate_rounding_error
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences

# Pickle suffixes are included, so that such a file gets the error of `_load_array`.
ARRAY_SUFFIXES = (".npy", ".npz", ".pkl", ".pickle", ".joblib")
PICKLE_MAGIC = b"\x80"  # the PROTO opcode, which starts a pickle of protocol 2 or later
MAX_PREDICTION_MAGNITUDE = 1e30  # Sums of such values do not overflow float32.
LABEL_SAMPLE_SIZE = 10_000  # the approximate number of steps that `are_labels` compares
ROUNDING_TOLERANCE = 0.51  # half a unit in the last digit, plus a margin for binary fractions
LABEL_TOLERANCE_RANGE = (0.001, 0.1)  # in standard deviations of the labels


def is_array(source: Table | np.ndarray) -> bool:
    """Return whether `source` is an array, or a path with one of ARRAY_SUFFIXES."""
    if isinstance(source, Path | str):
        return str(source).lower().endswith(ARRAY_SUFFIXES)
    return isinstance(source, np.ndarray)


def are_labels(predictions: np.ndarray, labels: np.ndarray, table_schema: TableSchema) -> bool:
    """Return whether the targets' `predictions` equal their `labels`, up to rounding.

    `predictions` is (steps, prediction columns), and `labels` is (steps, targets or outputs).
    """
    stride = max(1, len(predictions) // LABEL_SAMPLE_SIZE)
    target_labels = labels[::stride, : len(table_schema.targets)]
    sampled_labels = table_schema.output_layout.encode_labels(target_labels)
    sampled_values = predictions[::stride, : sampled_labels.shape[1]]
    scale = np.nanstd(sampled_labels, axis=0)
    min_tolerance, max_tolerance = (factor * scale for factor in LABEL_TOLERANCE_RANGE)
    rounding_error = ROUNDING_TOLERANCE * estimate_rounding_error(sampled_values)
    tolerance = np.clip(rounding_error, min_tolerance, max_tolerance)
    return bool(scale.all() and not (np.abs(sampled_values - sampled_labels) > tolerance).any())


def compute_invalid_mask(predictions: np.ndarray, allow_missing: bool) -> np.ndarray:
    """Return whether each prediction overflows, or is NaN without `allow_missing`."""
    is_too_large = np.abs(predictions) > MAX_PREDICTION_MAGNITUDE
    return is_too_large if allow_missing else is_too_large | np.isnan(predictions)


def read_array_predictions(
    array_or_path: Table | np.ndarray, sequences: Sequences, *, allow_missing: bool
) -> np.ndarray:
    """Return (scored steps, prediction columns), from all or the scored rows in file order."""
    if isinstance(array_or_path, np.ndarray):
        source, values = "the array", array_or_path
    else:
        source = str(array_or_path)
        values = _load_array(Path(source).expanduser())
    values = _reshape_to_rows(values, sequences, source)

    row_count = len(sequences.scored)
    file_indices = sequences.file_row_indices
    if file_indices is None:
        file_indices = np.arange(row_count)
    indices = file_indices[sequences.scored]
    if len(values) != row_count:
        indices = indices.argsort().argsort()  # the rank of each row among the scored rows
    table_schema = sequences.table_schema
    layout = table_schema.output_layout
    predictions = np.zeros((len(indices), layout.width))
    predictions[:, : values.shape[1]] = values[indices]

    invalid_mask = compute_invalid_mask(predictions, allow_missing).any(axis=1)
    if invalid_mask.any():
        invalid_count = int(invalid_mask.sum())
        row_index = int(np.flatnonzero(sequences.scored)[invalid_mask.argmax()])
        first_key = sequences.describe_row(row_index)
        raise NonFinitePredictionError(
            f"{source} is not finite on {invalid_count:,} scored steps, such as {first_key}.",
            source=source,
            row_count=invalid_count,
            first_key=first_key,
        )
    for name, columns in zip(table_schema.outputs, layout.slices, strict=True):
        if name in table_schema.classes and columns.stop <= values.shape[1]:
            validate_probabilities(predictions[:, columns], name, source)
    return layout.normalize_probabilities(predictions)


def _reshape_to_rows(values: np.ndarray, sequences: Sequences, source: str) -> np.ndarray:
    """Return `values` as (rows or scored rows, columns of the targets or outputs), or raise."""
    table_schema = sequences.table_schema
    layout = table_schema.output_layout
    widths = sorted({layout.slices[len(table_schema.targets) - 1].stop, layout.width})
    has_single_target = widths[0] == 1
    row_shapes = _list_row_shapes(sequences)
    column_shapes = [(*shape, width) for shape in row_shapes for width in widths]
    if values.dtype.kind in "fiu":
        if has_single_target and values.shape in row_shapes:
            return values.reshape(-1, 1)
        if values.shape in column_shapes:
            return values.reshape(-1, values.shape[-1])
    expected_shapes = row_shapes if has_single_target else column_shapes
    raise DataError(
        f"{source} holds {values.dtype} of shape {values.shape}. For {sequences.source} it must "
        f"hold numbers in one of these shapes: {', '.join(map(str, expected_shapes))}.",
        source=source,
    )


def _list_row_shapes(sequences: Sequences) -> list[tuple[int, ...]]:
    """Return the shapes with one element per row or per scored row: flat, or (sequences, steps)."""
    starts_by_row_count = {len(sequences.scored): sequences.starts}
    starts_by_row_count.setdefault(int(sequences.scored_starts[-1]), sequences.scored_starts)
    shapes: list[tuple[int, ...]] = [(row_count,) for row_count in starts_by_row_count]
    for row_count, starts in starts_by_row_count.items():
        has_equal_lengths = np.ptp(np.diff(starts)) == 0
        if has_equal_lengths:
            shapes.append((len(sequences), row_count // len(sequences)))
    return shapes


def _load_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        message = f"{path} is truncated, or is not a .npy file."
        if "pickle" in str(error) or path.read_bytes().startswith(PICKLE_MAGIC):
            message = (
                f"{path} is a pickle, which can execute code, so it is not loaded. Save a numeric "
                "array with numpy.save."
            )
        raise TableFormatError(message, source=str(path)) from None
