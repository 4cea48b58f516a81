"""Finds the undeclared columns that would leak a target to a user's features."""

import numpy as np
import polars as pl

from vent.tables.rounding import estimate_rounding_error
from vent.tables.schema import TableSchema

# Rounding changes a value by at most half a unit. The excess allows for floating-point error.
ROUNDING_TOLERANCE = 0.51


def find_target_copies(
    table_schema: TableSchema, frame: pl.DataFrame, declared_names: set[str]
) -> set[str]:
    """Return the undeclared columns that equal a target on its labeled rows, up to rounding."""
    candidates = [
        series
        for series in frame
        if series.name not in declared_names and series.dtype.is_numeric()
    ]
    copy_names = set()
    for target in table_schema.outputs:
        if target not in frame or not candidates or frame.get_column(target).dtype == pl.String:
            continue
        labels = frame.get_column(target).to_numpy()
        label_mask = ~np.isnan(labels)
        labels = labels[label_mask]
        if labels.size == 0 or np.ptp(labels) == 0:  # A constant target cannot leak information.
            continue
        # Without this bound, a constant column would qualify as a coarsely rounded copy.
        max_difference = labels.std() / 2
        for series in candidates:
            values = series.to_numpy()[label_mask]
            differences = np.abs(values - labels)
            if (differences <= max_difference).all():
                units = np.maximum(estimate_rounding_error(values), estimate_rounding_error(labels))
                if (differences <= ROUNDING_TOLERANCE * units).all():
                    copy_names.add(series.name)
    return copy_names
