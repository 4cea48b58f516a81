"""Divides out-of-fold predictions into groups of steps that a metric can score."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from vent.models.estimator import RAW_PREDICTION
from vent.models.metrics import GroupedSteps, Metric, StepChunk
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, OofPredictions
from vent.tables import select_column
from vent.tables.sequences import CHUNK_ROWS


def index_groups(frame: pl.DataFrame, columns: Sequence[str]) -> tuple[pl.DataFrame, np.ndarray]:
    """Return the sorted distinct rows of `columns`, and the (rows,) index of each row among them.

    It reads chunks, since grouping the whole frame at once would copy its columns several times.
    """
    if not columns:
        return pl.DataFrame({"all": [0]}), np.zeros(frame.height, np.uint8)
    names = list(dict.fromkeys(columns))
    aliases = {f"key {index}": name for index, name in enumerate(names)}
    keys = frame.select(select_column(name).alias(alias) for alias, name in aliases.items())
    chunks = [_encode_run_lengths(keys[rows]) for rows in iter_chunk_slices(keys.height)]
    groups = pl.concat(distinct.unique() for distinct, _ in chunks).unique().sort(keys.columns)
    indexed_groups = groups.with_row_index()
    indices = []
    for distinct, lengths in chunks:
        joined = distinct.join(
            indexed_groups, keys.columns, nulls_equal=True, maintain_order="left"
        )
        indices.append(
            joined["index"].to_numpy().astype(np.min_scalar_type(groups.height)).repeat(lengths)
        )
    return groups.rename(aliases), np.concatenate(indices)


def group_stages(
    oof: OofPredictions, metric: Metric, group_indices: np.ndarray, group_count: int
) -> dict[str, GroupedSteps]:
    """Return the grouped steps of each stage. Stages with equal predictions share one object."""
    raw_steps = metric.group_steps(_iter_chunks(oof, RAW_PREDICTION, group_indices), group_count)
    steps = dict.fromkeys(oof.stages, raw_steps)
    if oof.has_final and not _has_equal_stages(oof):
        chunks = _iter_chunks(oof, FINAL_PREDICTION, group_indices)
        steps[FINAL_PREDICTION] = metric.group_steps(chunks, group_count)
    return steps


def iter_chunk_slices(row_count: int) -> Iterator[slice]:
    """Yield at least one slice, of up to CHUNK_ROWS rows each."""
    for start_index in range(0, max(row_count, 1), CHUNK_ROWS):
        yield slice(start_index, start_index + CHUNK_ROWS)


def _encode_run_lengths(keys: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
    """Return the first row of each range of equal rows, and the lengths of those ranges."""
    is_start = pl.any_horizontal(pl.all().ne_missing(pl.all().shift())) | (
        pl.int_range(pl.len()) == 0
    )
    start_indices = keys.select(is_start.arg_true()).to_series().to_numpy()
    return keys[start_indices], np.diff(start_indices, append=keys.height).astype(np.int32)


def _iter_chunks(oof: OofPredictions, stage: str, group_indices: np.ndarray) -> Iterator[StepChunk]:
    target_indices = range(len(oof.task.targets))
    for rows in iter_chunk_slices(len(oof)):
        chunk = oof.take(rows)
        labels = np.column_stack([chunk.get_labels(index) for index in target_indices])
        predictions = [chunk.get_predictions(stage, index) for index in target_indices]
        yield StepChunk(
            labels, np.column_stack(predictions), chunk.score_weights, group_indices[rows]
        )


def _has_equal_stages(oof: OofPredictions) -> bool:
    raw_names = oof.task.get_output_names(RAW_PREDICTION)
    final_names = oof.task.get_output_names(FINAL_PREDICTION)
    return all(
        oof.frame[raw_name][rows].equals(oof.frame[final_name][rows])
        for raw_name, final_name in zip(raw_names, final_names, strict=True)
        if raw_name in oof.frame
        for rows in iter_chunk_slices(len(oof))
    )
