"""Chooses the validation scheme whose splits resemble the split between training and test table.

groups: Each fold holds out whole groups of sequences.
blocks: Each fold holds out a contiguous block of every group.
forward: Each fold trains on steps before a cutoff in `order`, and holds out the next period.
"""

from typing import Literal

import numpy as np
import polars as pl

from vent.runtime.errors import format_command
from vent.tables.schema import TableSchema
from vent.tables.sequences import Sequences

Scheme = Literal["groups", "blocks", "forward"]


def needs_forward_folds(train: Sequences, test: Sequences | None) -> bool:
    """Return whether several sequences share a clock, on which the test table lies later."""
    return test is not None and is_test_later(train, test) and _has_shared_clock(train)


def is_test_later(train: Sequences, test: Sequences) -> bool:
    """Return whether most scored test steps follow the training steps, on one continuing clock.

    A sequence that both tables have is compared with its own last training time, and any other
    with the training table's.
    """
    if train.clock is None or test.clock is None or train.clock.is_time != test.clock.is_time:
        return False
    train_times = train.clock.values
    test_times = test.clock.values
    if not test.scored.any() or test_times[test.scored].min() <= train_times[train.scored].min():
        # The clock restarts, as a step counter does.
        return False
    train_end_times = train_times[train.starts[1:] - 1]
    end_times = test.ids.cast(pl.String).replace_strict(
        train.ids.cast(pl.String),
        train_end_times,
        default=train_end_times.max(),
        return_dtype=pl.Float64,
    )
    is_later = test_times > end_times.to_numpy().repeat(test.lengths)
    return bool(2 * np.count_nonzero(is_later & test.scored) > np.count_nonzero(test.scored))


def describe_scheme(scheme: Scheme, table_schema: TableSchema, gap: int | None) -> str:
    """Return a one-line description of how the folds are built."""
    if scheme == "forward":
        return (
            "Validation: forward. Each fold trains on the steps before a cut in "
            f"{table_schema.order}, and is scored on the next period, after a gap of {gap} steps. "
            "A final model trains on all the labels, and predicts new tables."
        )
    unit = f"value of {table_schema.group}" if table_schema.group else table_schema.noun
    if scheme == "blocks":
        return f"Validation: blocks. Each fold holds out a contiguous block of each {unit}."
    return f"Validation: groups. Each {unit} lies in one fold."


def describe_scheme_mismatch(
    scheme: Scheme, fold_count: int, train: Sequences, test: Sequences
) -> str | None:
    """Return why folds of this scheme do not measure the error on `test`; None if they do."""
    order = train.table_schema.order
    if scheme == "forward":
        if is_test_later(train, test):
            return None
        return (
            f"its folds are forward in {order}, but {test.source} does not lie after the training "
            "table"
        )
    if needs_forward_folds(train, test):
        return (
            f"{test.source} lies after the training table in {order}, but its folds share their "
            f'times; {format_command("cv")} with validation = "forward" measures that case'
        )
    if scheme == "blocks" and _has_only_new_groups(train, test, fold_count):
        return f"its folds are blocks of known sequences, but {test.source} has only new ones"
    return None


def _has_shared_clock(train: Sequences) -> bool:
    """Return whether any sequence starts before another has ended."""
    assert train.clock is not None
    start_times = train.clock.values[train.starts[:-1]]
    end_times = train.clock.values[train.starts[1:] - 1]
    order = np.argsort(start_times, kind="stable")
    latest_end_times = np.maximum.accumulate(end_times[order])
    return bool(np.any(start_times[order][1:] < latest_end_times[:-1]))


def _has_only_new_groups(train: Sequences, test: Sequences, fold_count: int) -> bool:
    """Return whether there are enough groups for the folds, and no test group is among them."""
    name = (
        train.table_schema.group
        if train.table_schema.group in test.constants
        else train.table_schema.sequence
    )
    if name is None:
        return False
    train_groups = train.constants[name].cast(pl.String)
    test_groups = test.constants[name].cast(pl.String)
    is_in_training = test_groups.is_in(train_groups.implode())
    return train_groups.n_unique() >= fold_count and not is_in_training.any()
