"""Reads a class target's predictions, which a table holds as classes or as probabilities."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError
from vent.tables.classes import encode_classes
from vent.tables.output_layout import OutputLayout
from vent.tables.schema import TableSchema

MAX_ROUNDING_ERROR = 0.005  # of one probability that is written with two decimals


def group_probability_columns(
    header: Sequence[str], table_schema: TableSchema
) -> dict[str, dict[str, str]]:
    """Return each complete set of probability columns by its name, as the column of each class.

    The columns of a set share a prefix, which names the set, and end in the names of the classes:
    `final_state=idle` and `final_state=run` form `final_state`. Without a prefix, it is the target.
    """
    names = set(header)
    groups = {}
    for output, classes in table_schema.classes.items():
        for name in header:
            prefix = name.removesuffix(classes[0])
            columns = {class_name: prefix + class_name for class_name in classes}
            if names.issuperset(columns.values()):
                groups[prefix.rstrip("=_ ") or output] = columns
    return groups


def has_classes(cells: pl.Series, table_schema: TableSchema) -> bool:
    """Return whether any of the text `cells` is a class of some target."""
    indices = (encode_classes(cells, classes)[0] for classes in table_schema.classes.values())
    return any(not np.isnan(values).all() for values in indices)


def read_class_column(cells: pl.Series, task: Task, output: str, source: str) -> np.ndarray:
    """Return (rows, classes) probabilities for a text column, with NaN for an empty cell.

    It holds classes of `output` or, if that has two, the probability of the positive one.
    """
    classes = task.classes[output]
    indices, unknown_mask = encode_classes(cells, classes)
    if not unknown_mask.any():
        return OutputLayout((len(classes),)).encode_labels(indices[:, None])
    numbers = cells.cast(pl.Float64, strict=False).to_numpy()
    if len(classes) == 2:
        unknown_mask &= ~((numbers >= 0) & (numbers <= 1))
    if unknown_mask.any():
        value = cells[int(unknown_mask.argmax())]
        raise DataError(
            f"Cannot use {source}: {cells.name} holds {value!r:.40}, which is not among the "
            f"classes: {', '.join(classes):.200}.",
            source=source,
            column=cells.name,
            value=value,
        )
    probabilities = np.column_stack([1 - numbers, 1 - numbers])
    probabilities[:, task.scorer.get_positive_index(output)] = numbers
    return probabilities


def validate_probabilities(probabilities: np.ndarray, name: str, source: str) -> None:
    """Raise unless each row of (rows, classes) is a distribution, up to rounding, or is NaN."""
    tolerance = MAX_ROUNDING_ERROR * probabilities.shape[1]
    invalid_mask = (probabilities < 0).any(axis=1)
    invalid_mask |= np.abs(probabilities.sum(axis=1) - 1) > tolerance
    if invalid_mask.any():
        values = ", ".join(f"{value:.3g}" for value in probabilities[invalid_mask.argmax()])
        raise DataError(
            f"Cannot use {source}: the probabilities of {name} must be non-negative and sum to 1; "
            f"{invalid_mask.sum():,} rows differ, such as {values:.200}.",
            source=source,
            column=name,
        )
