"""The frame that feature expressions read, and operators that stay within one sequence."""

import numpy as np
import polars as pl

from vent.tables.sequences import Sequences
from vent.tables.series import replace_nan_with_null

# The underscores avoid collisions with the columns of a user's table.
SEQUENCE_COLUMN = "__sequence"
STEP_COLUMN = "__step"  # from 0
REMAINING_STEPS_COLUMN = "__steps_left"  # 0 at a sequence's last step

step = pl.col(STEP_COLUMN)


def build_step_frame(sequences: Sequences) -> pl.DataFrame:
    """Return one row for each step: `step`, and the table's columns except the targets."""
    positions = sequences.positions
    lengths = sequences.lengths
    columns = {
        SEQUENCE_COLUMN: sequences.row_sequence_indices,
        STEP_COLUMN: positions,
        REMAINING_STEPS_COLUMN: lengths.astype(np.int32).repeat(lengths) - positions - 1,
        "step": positions,
    }
    frame = pl.DataFrame(columns | {name: sequences.get_column(name) for name in sequences.columns})
    if not sequences.table_schema.has_fixed_schema:
        frame = replace_nan_with_null(frame)  # An empty cell is null, as polars would read it.
    return frame.set_sorted(SEQUENCE_COLUMN)


def lag(value: pl.Expr | str, steps: int = 1) -> pl.Expr:
    """Return the value `steps` earlier (later, if negative), and 0 outside the sequence.

    Example:
        api.lag(pl.col("flow"), 3).alias("flow_lag3")
    """
    # A masked shift of the whole column is many times faster than a shift for each sequence.
    return pl.when(_is_within_sequence(steps)).then(_to_expression(value).shift(steps)).otherwise(0)


def change(value: pl.Expr | str, steps: int = 1) -> pl.Expr:
    """Return the difference from the value `steps` earlier, and 0 if that is outside the sequence.

    Example:
        api.change(pl.col("time")).alias("dt")
    """
    return pl.when(_is_within_sequence(steps)).then(_to_expression(value).diff(steps)).otherwise(0)


def running_sum(value: pl.Expr | str) -> pl.Expr:
    """Return the cumulative sum of `value` within each sequence.

    Example:
        api.running_sum(pl.col("flow")).alias("volume")
    """
    return _to_expression(value).cum_sum().over(SEQUENCE_COLUMN)


def _is_within_sequence(lag_steps: int) -> pl.Expr:
    if lag_steps > 0:
        return step >= lag_steps
    return pl.col(REMAINING_STEPS_COLUMN) >= -lag_steps


def _to_expression(value: pl.Expr | str) -> pl.Expr:
    return pl.col(value) if isinstance(value, str) else value
