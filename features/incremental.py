"""Computes the features of the next rows of causal sequences, from each one's stored history."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import polars as pl

from vent.features.context import HISTORY_LENGTH, ContextPart
from vent.features.feature_set import FeatureSet, raise_feature_errors
from vent.features.feature_table import FeatureSchema
from vent.features.inputs import InputsPart
from vent.tables.sequences import Sequences, compute_start_offsets, compute_step_positions


class IncrementalFeatures[History](ABC):
    @abstractmethod
    def compute_next(
        self, sequences: Sequences, histories: list[History | None]
    ) -> tuple[np.ndarray, list[History | None]]:
        """Return the (features, rows) float32 values of new rows, and each sequence's new history.

        A history is None before the sequence's first row, and is never mutated.
        """


def create_incremental_features(
    feature_set: FeatureSet, schema: FeatureSchema
) -> IncrementalFeatures:
    parts = [part for part in feature_set.parts if isinstance(part, InputsPart | ContextPart)]
    if len(parts) == len(feature_set.parts):
        return _BoundedHistoryFeatures(parts, schema)
    return _FullHistoryFeatures(feature_set, schema)


class _BoundedHistoryFeatures(IncrementalFeatures[np.ndarray]):
    """The built-in parts. A history is the (inputs, steps) encoded inputs that `context` reads."""

    def __init__(self, parts: list[InputsPart | ContextPart], schema: FeatureSchema) -> None:
        self._parts = parts
        self._names = schema.names
        computed_names = [name for part in parts for name in part.names]
        indices_by_name = {name: index for index, name in enumerate(computed_names)}
        self._feature_indices = np.array([indices_by_name[name] for name in schema.names])

    def compute_next(
        self, sequences: Sequences, histories: list[np.ndarray | None]
    ) -> tuple[np.ndarray, list[np.ndarray | None]]:
        blocks = []
        new_histories = histories
        with np.errstate(over="ignore", invalid="ignore"):  # Such a feature is rejected below.
            for part in self._parts:
                if isinstance(part, InputsPart):
                    blocks.append(np.array(list(part.iter_arrays(sequences)), np.float32))
                else:
                    block, new_histories = _continue_context(part, sequences, histories)
                    blocks.append(block)
        features = np.concatenate(blocks)[self._feature_indices]
        for index, row in np.argwhere(~np.isfinite(features))[:1]:
            reason = f"is NaN or infinite at new {sequences.describe_row(row)}"
            raise_feature_errors({self._names[index]: reason})
        return features, new_histories


class _FullHistoryFeatures(IncrementalFeatures[pl.DataFrame]):
    """Any other part may read the whole sequence, so a history is all of its earlier rows."""

    def __init__(self, feature_set: FeatureSet, schema: FeatureSchema) -> None:
        self._feature_set = replace(feature_set, crop=False)
        self._schema = schema

    def compute_next(
        self, sequences: Sequences, histories: list[pl.DataFrame | None]
    ) -> tuple[np.ndarray, list[pl.DataFrame | None]]:
        frames = []
        for history, start, length in zip(
            histories, sequences.starts, sequences.lengths, strict=False
        ):
            frame = sequences.steps.slice(start, length)
            frames.append(frame if history is None else _concatenate_frames([history, frame]))
        lengths = np.array([len(frame) for frame in frames])
        whole_sequences = replace(
            sequences,
            starts=compute_start_offsets(lengths),
            steps=_concatenate_frames(frames),
            scored=np.ones(lengths.sum(), bool),
            file_row_indices=None,
        )
        features = self._feature_set.build_in_memory(whole_sequences, self._schema)
        rows = list_last_rows(lengths, sequences.lengths)
        return np.array([values[rows] for values in features.columns], np.float32), list(frames)


def append_rows(
    histories: list[np.ndarray | None], values: np.ndarray, starts: np.ndarray
) -> list[np.ndarray]:
    """Return each (columns, steps) history followed by its sequence's (columns, rows) `values`."""
    return [
        block if history is None else np.concatenate([history, block], axis=1)
        for history, block in zip(histories, np.split(values, starts[1:-1], axis=1), strict=True)
    ]


def list_last_rows(lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the indices of the last `counts` rows of contiguous sequences with these `lengths`."""
    return (lengths.cumsum() - counts).repeat(counts) + compute_step_positions(counts)


def _continue_context(
    part: ContextPart, sequences: Sequences, histories: list[np.ndarray | None]
) -> tuple[np.ndarray, list[np.ndarray | None]]:
    blocks = append_rows(histories, part.encode_inputs(sequences), sequences.starts)
    new_features = []
    for block, row_count in zip(blocks, sequences.lengths, strict=True):
        positions = np.arange(block.shape[1])
        if row_count == 1:
            matrix = part.compute_last_row(block)
        else:
            matrix = part.compute_in_blocks(block, positions, positions[::-1])
        new_features.append(matrix[:, -row_count:].copy())
    return np.hstack(new_features), [block[:, -HISTORY_LENGTH:].copy() for block in blocks]


def _concatenate_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """A few rows may lack a column that no feature reads, or give it a narrower dtype."""
    return pl.concat(frames, how="diagonal_relaxed", rechunk=True)
