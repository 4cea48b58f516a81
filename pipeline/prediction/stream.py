"""Predicts the rows of a causal task as they arrive, from the state of each sequence."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from vent.features.feature_table import Features
from vent.features.incremental import append_rows, create_incremental_features, list_last_rows
from vent.features.profile import Profile
from vent.pipeline.prediction.loaded_models import LoadedModels
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.distribution_shift import find_out_of_range
from vent.runtime.errors import ArgumentError, DataError
from vent.runtime.progress import log_info
from vent.tables import Table
from vent.tables.joined_columns import join_keys
from vent.tables.reader import read_header
from vent.tables.row_reader import PlainRowReader
from vent.tables.sequences import Sequences, compute_start_offsets


@dataclass(frozen=True)
class _RunState:
    """What one run keeps of one sequence. Each field is None before the first row."""

    feature_history: Any = None
    window_features: np.ndarray | None = None  # (features, steps): the last row's window so far
    model_state: Any = None


@dataclass(frozen=True)
class _RowKey:
    """The values by which a sequence's rows are sorted. Each is None if the row has none."""

    order: float | None
    order_cell: Any  # as it was given, for messages
    id: str | None

    def follows(self, previous: "_RowKey") -> bool:
        """Only their ids can tell a row with an equal `order` from a row that was sent again."""
        has_ids = self.id is not None and previous.id is not None
        if has_ids and self.id == previous.id:
            return False
        if self.order is None or previous.order is None:
            return True
        return self.order > previous.order or (has_ids and self.order == previous.order)


@dataclass(frozen=True)
class _SequenceState:
    last_key: _RowKey
    run_states: tuple[_RunState, ...]


class _RunStream:
    """Advances the features and the models of one run."""

    def __init__(self, run: Run, loaded: LoadedModels) -> None:
        self._run = run
        self._loaded = loaded
        self._features = create_incremental_features(run.feature_set, run.record.schema)

    def predict(
        self, sequences: Sequences, states: list[_RunState]
    ) -> tuple[np.ndarray, list[_RunState]]:
        """Return the (models, rows, prediction columns) of all the new rows, and the new states."""
        run = self._run
        estimator = self._loaded.estimator
        values, histories = self._features.compute_next(
            sequences, [state.feature_history for state in states]
        )
        blocks = append_rows([state.window_features for state in states], values, sequences.starts)
        lengths = np.array([block.shape[1] for block in blocks])
        starts = compute_start_offsets(lengths)
        scored = np.ones(starts[-1], bool)
        columns = list(np.hstack(blocks))
        features = Features(run.record.schema, [], columns, starts, scored, ~scored, np.zeros(0))
        batches = run.task.build_batches(run.recipe, features, sequences)
        predictions, model_states = estimator.predict_next(
            self._loaded.models,
            batches,
            list_last_rows(lengths, sequences.lengths),
            [state.model_state for state in states],
        )

        window_features: list[Any] = [None] * len(blocks)
        if estimator.reads_windows:
            # Windows lie at fixed multiples of a stride, so tiling from one gives the later ones.
            last_windows = batches.build_prediction_windows(starts[1:] - 1)
            window_features = [
                block[:, -length:].copy()
                for block, length in zip(blocks, last_windows["length"], strict=True)
            ]
        return predictions, list(map(_RunState, histories, window_features, model_states))


class Stream:
    """Predicts each new row as `Predictor.predict` would with all of its sequence's earlier rows.

    `Predictor.stream` creates one. It serves one thread at a time.

    Example:
        stream = api.load("life.vent").stream()
        stream.step({"engine": 3, "cycle": 41, "s4": 1400.6})
    """

    def __init__(
        self,
        runs: list[Run],
        loaded_models: list[LoadedModels],
        profile: Profile,
        read_rows: Callable[[Table, Task], Sequences],
        build_result: Callable[[Sequences, list[np.ndarray]], pl.DataFrame],
    ) -> None:
        """`build_result` takes the new rows, and each run's predictions of the scored ones."""
        self._task = runs[0].task
        joined_columns = {
            key: names for key, names in self._task.joined_columns.items() if key != "id"
        }
        task_without_id = replace(self._task, id=None, joined_columns=joined_columns)
        other_types = ChainMap(*(run.record.column_types for run in runs))
        self._readers = {  # by whether the rows have the id
            True: (self._task, PlainRowReader(self._task, other_types)),
            False: (task_without_id, PlainRowReader(task_without_id, other_types)),
        }
        self._reads_other_columns = any(run.reads_other_columns for run in runs)
        self._run_streams = list(map(_RunStream, runs, loaded_models))
        self._unreported_profile = dict(profile)
        self._read_rows = read_rows
        self._build_result = build_result
        self._states: dict[str, _SequenceState] = {}  # by the text of the sequence's id

    def __repr__(self) -> str:
        return f"<Stream of {len(self._states):,} {self._task.noun}s>"

    def step(self, rows: Mapping[str, Any] | Table) -> pl.DataFrame:
        """Return the predictions of the next rows, with the columns that `predict` returns.

        After an error, the stream is as it was before the call.

        Args:
            rows: One row as a dict, or a table of any number of next rows of any sequences. The
                task's `id` column is optional.
        """
        sequences = self._read_sequences(rows)
        names = list(map(str, sequences.ids.to_list()))
        states = [self._states.get(name) for name in names]
        keys = _list_row_keys(sequences)
        for index, state in enumerate(states):
            earlier_keys = [state.last_key] if state else []
            new_keys = keys[sequences.starts[index] : sequences.starts[index + 1]]
            for last_key, key in pairwise(earlier_keys + new_keys):
                if not key.follows(last_key):
                    raise _build_order_error(sequences, index, key, last_key)

        predictions_by_run = []
        states_by_run = []
        for index, run_stream in enumerate(self._run_streams):
            run_states = [state.run_states[index] if state else _RunState() for state in states]
            predictions, run_states = run_stream.predict(sequences, run_states)
            predictions_by_run.append(predictions[:, sequences.scored])
            states_by_run.append(run_states)
        result = self._build_result(sequences, predictions_by_run)

        self._report_out_of_range(sequences)
        last_keys = [keys[stop - 1] for stop in sequences.starts[1:]]
        new_states = map(_SequenceState, last_keys, zip(*states_by_run, strict=True))
        self._states.update(dict(zip(names, new_states, strict=True)))
        return result

    def reset(self, sequence: Any = None) -> None:
        """Discard the state of one sequence, or by default of all. Its next row is a first row.

        Args:
            sequence: The value of the task's `sequence` column, or a tuple if it lists several.
        """
        if sequence is None:
            self._states.clear()
            return
        name = str(sequence)
        if isinstance(sequence, tuple):
            name = join_keys([pl.Series([part]) for part in sequence]).item()
        if self._states.pop(name, None) is None:
            raise ArgumentError(
                f"The stream has no {self._task.noun} {sequence!r:.80}.", argument="sequence"
            )

    def _read_sequences(self, rows: Mapping[str, Any] | Table) -> Sequences:
        task = self._task
        header = rows if isinstance(rows, Mapping) else read_header(rows, task.table_format)
        has_id = all(name in header for name in task.columns_by_key["id"])
        table_schema, plain_reader = self._readers[has_id]
        sequences = None
        if isinstance(rows, Mapping) and not self._reads_other_columns:
            sequences = plain_reader.try_read(rows)
        if sequences is None:
            table = _convert_row(rows, task) if isinstance(rows, Mapping) else rows
            sequences = self._read_rows(table, table_schema)
        return _restore_float_order(sequences, rows)

    def _report_out_of_range(self, sequences: Sequences) -> None:
        """Log each input once, at the first call in which it is outside its training range."""
        names = list(find_out_of_range(self._unreported_profile, sequences))
        if names:
            log_info(
                f"An input is outside its training range: {', '.join(names)}. Such predictions "
                "are less reliable. The stream reports each input once."
            )
        for name in names:
            del self._unreported_profile[name]


def _convert_row(row: Mapping[str, Any], task: Task) -> pl.DataFrame:
    """Return the scalar values of `row` as a frame. Only the task's columns must be scalars."""
    columns = []
    for name, value in row.items():
        if not np.asarray(value, object).ndim:
            columns.append(pl.Series(str(name), [value]))
        elif name in task.keys_by_column:
            raise DataError(
                f"A dict is one row, but its {name} is {value!r:.40}. Pass a frame for several.",
                column=name,
            )
    return pl.DataFrame(columns)


def _restore_float_order(sequences: Sequences, rows: Any) -> Sequences:
    """Undo the reading of a whole `order` as an integer, so that all results have one dtype."""
    name = sequences.table_schema.order
    is_in_memory = isinstance(rows, Mapping) or hasattr(rows, "shape")
    if not (name and is_in_memory and name in rows and np.asarray(rows[name]).dtype.kind == "f"):
        return sequences
    if not sequences.get_column(name).dtype.is_integer():
        return sequences
    steps = sequences.steps.clone()
    steps.replace_column(steps.get_column_index(name), steps.get_column(name).cast(pl.Float64))
    return replace(sequences, steps=steps)


def _list_row_keys(sequences: Sequences) -> list[_RowKey]:
    table_schema = sequences.table_schema
    missing_values: list[Any] = [None] * len(sequences.scored)
    orders = cells = ids = missing_values
    if table_schema.order and sequences.clock:
        cells = sequences.get_column(table_schema.order).to_list()
        # The clock is float64, which would round a time in integer nanoseconds.
        orders = sequences.clock.values.tolist() if sequences.clock.is_time else cells
    if table_schema.id:
        ids = list(map(str, sequences.get_column(table_schema.id).to_list()))
    return list(map(_RowKey, orders, cells, ids))


def _build_order_error(
    sequences: Sequences, sequence_index: int, key: _RowKey, last_key: _RowKey
) -> DataError:
    table_schema = sequences.table_schema
    is_tied = key.order is not None and key.order == last_key.order
    hint = (
        f" Rows with equal {table_schema.order} must differ in the task's `id`." if is_tied else ""
    )

    def describe_key(key: _RowKey) -> str:
        cells = {table_schema.order: key.order_cell, table_schema.id: key.id}
        return ", ".join(
            f"{name} {cell}" for name, cell in cells.items() if name and cell is not None
        )

    subject = "the row"
    if table_schema.sequence:
        subject = f"the row of {table_schema.noun} {sequences.ids[sequence_index]}"
    return DataError(
        f"Cannot stream {subject} with {describe_key(key)}: it must come after the last one, with "
        f"{describe_key(last_key)}.{hint} The stream is unchanged.",
        source=sequences.source,
        column=table_schema.order or table_schema.id,
    )
