"""Evaluates a task's `scored`, `weight` and `score_weight` expressions on a table."""

import numpy as np
import polars as pl

from vent.runtime.errors import TaskError
from vent.tables.coercion import coerce_operands
from vent.tables.columns import select_column
from vent.tables.errors import ExpressionError
from vent.tables.locations import RowLocator
from vent.tables.schema import TableSchema
from vent.tables.series import replace_nan_with_null
from vent.tables.timestamps import build_pattern, parse_times


def compute_scored_mask(table_schema: TableSchema, frame: pl.DataFrame, source: str) -> np.ndarray:
    """Return (rows,): the value of the task's `scored`, with False for null."""
    if not table_schema.scored:
        return np.ones(frame.height, bool)
    values = _evaluate_expression(table_schema, "scored", frame, source)
    return values.cast(bool).fill_null(False).to_numpy()


def compute_weights(
    table_schema: TableSchema,
    key: str,
    frame: pl.DataFrame,
    scored_mask: np.ndarray,
    locator: RowLocator,
) -> np.ndarray | None:
    """Return the (rows,) float32 values of `key`; None if it is unset or `frame` lacks an operand.

    Only scored, labeled steps must have a valid weight.
    """
    names = table_schema.columns_by_key[key]
    if not getattr(table_schema, key) or not set(names) <= set(frame.columns):
        return None
    source = locator.source
    values = _evaluate_expression(table_schema, key, frame, source)
    weights = values.cast(pl.Float32).to_numpy()
    labels = [frame.get_column(name).to_numpy() for name in table_schema.outputs if name in frame]
    training_mask = scored_mask & np.any([~np.isnan(column) for column in labels], axis=0)
    valid_mask = np.isfinite(weights) & (weights >= 0)
    invalid_mask = training_mask & ~valid_mask
    if invalid_mask.any():
        index = int(invalid_mask.argmax())
        row = frame.row(index, named=True)
        operands_text = ", ".join(f"{name} {row[name]}" for name in names) or "every row"
        raise locator.build_error(
            ExpressionError,
            index,
            f"the task's `{key}` is {weights[index]:g} for {operands_text}, not a finite, "
            "non-negative number",
            column=names[0] if len(names) == 1 else None,
            key=key,
        )
    if training_mask.any() and not weights[training_mask].any():
        message = f"Cannot use {source}: the task's `{key}` is 0 on every labeled step."
        raise ExpressionError(message, source=source, key=key)
    return np.where(valid_mask, weights, np.float32(0))


def _evaluate_expression(
    table_schema: TableSchema, key: str, frame: pl.DataFrame, source: str
) -> pl.Series:
    """Return (rows,): the value of the expression under `key`."""
    # The placeholder preserves the row count if the expression references no column.
    placeholder = pl.repeat(False, pl.len()).alias(table_schema.make_unique_name("placeholder"))
    operands = frame.select(placeholder, *map(select_column, table_schema.columns_by_key[key]))
    operands = pl.DataFrame(_convert_dates_to_iso(table_schema, series) for series in operands)
    operands = replace_nan_with_null(operands)
    error_prefix = f"Cannot use {source}: the task's `{key}` fails on it"
    try:
        expression, operands = coerce_operands(table_schema.parse_expression(key), operands)
        values = _apply_expression(expression, operands)
        # Evaluate the first and last rows in isolation, to detect aggregates. Each is duplicated,
        # as polars rounds differently in a frame of one row.
        repeat_count = min(2, operands.height)
        isolated_values = pl.concat(
            _apply_expression(expression, operands[[index] * repeat_count]).head(1)
            for index in (0, operands.height - 1)
        )
    except ExpressionError as error:
        error.source = source
        error.key = key
        error.args = (f"{error_prefix}: {error.args[0]}.",)
        raise
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise ExpressionError(f"{error_prefix}: {cause}.", source=source, key=key) from None
    if not isolated_values.equals(values.gather([0, -1])):
        message = f"The task's `{key}` depends on other rows. It may use only the row's own."
        raise TaskError(message, key=key)
    if values.dtype != pl.Boolean and not values.dtype.is_numeric():
        raise ExpressionError(
            f"The task's `{key}`, {getattr(table_schema, key)}, gives {values.dtype} values, not "
            "numbers or booleans.",
            source=source,
            key=key,
        )
    return values


def _apply_expression(expression: pl.Expr, frame: pl.DataFrame) -> pl.Series:
    """Return (rows,): the value of `expression`, broadcast if it is a scalar."""
    return frame.with_columns(expression.alias(frame.columns[0])).to_series(0)


def _convert_dates_to_iso(table_schema: TableSchema, series: pl.Series) -> pl.Series:
    """Return `series`, in ISO form if it has dates that are written like the task's `order`."""
    order_type = (table_schema.column_types or {}).get(table_schema.order or "")
    date_order = order_type.date_order if order_type else None
    if series.dtype != pl.String or not (date_order or table_schema.time_format):
        return series
    times = parse_times(series, date_order, table_schema.time_format)
    if times.null_count() > series.null_count() or build_pattern(series[0] or "", None):
        return series
    return times.dt.to_string().alias(series.name)
