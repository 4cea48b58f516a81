"""Samples each fold's held-out data for permutation importance, and permutes its rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from vent.features.batches import Batches
from vent.features.cache import load_or_build_features
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.runs.run import Run
from vent.tables.sequences import compute_start_offsets, compute_step_positions

MIN_SAMPLE_SIZE = 2  # A permutation exchanges values between at least two sequences.


@dataclass(frozen=True)
class FoldSample:
    """A random sample of the sequences or windows that one fold holds out."""

    batches: Batches
    labels: np.ndarray  # (scored steps, outputs)
    score_weights: np.ndarray | None  # (scored steps,)
    postprocess: Callable[[np.ndarray], np.ndarray]
    population_size: int  # the number of sequences or windows that it was drawn from


def build_row_permutation(start_offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (rows,) source row of each row, for sequences with (sequences + 1,) offsets.

    The source is the same step of the next sequence, in a random cyclic order, that has that step.
    A permuted feature therefore keeps its autocorrelation, and loses its relation to the labels.
    """
    lengths = np.diff(start_offsets)
    step_indices = compute_step_positions(lengths)
    sequence_ranks = rng.permutation(len(lengths)).repeat(lengths)
    sorted_rows = np.lexsort((sequence_ranks, step_indices))
    source_rows = np.empty_like(sorted_rows)
    for step_rows in np.split(sorted_rows, np.bincount(step_indices).cumsum()[:-1]):
        source_rows[step_rows] = np.roll(step_rows, -1)
    return source_rows


def sample_sequences(
    run: Run, dataset: Dataset, size_per_fold: int, rng: np.random.Generator
) -> dict[int, FoldSample]:
    """Return up to `size_per_fold` labeled held-out sequences, by fold index.

    A fold with fewer than MIN_SAMPLE_SIZE of them is omitted.
    """
    train = dataset.train
    label_counts = np.diff(np.searchsorted(np.flatnonzero(train.has_label()), train.scored_starts))
    labeled_indices = np.flatnonzero(label_counts)
    samples = {}
    for fold_index in run.finished_folds:
        population = np.intersect1d(run.folds.get_held_out_indices(fold_index), labeled_indices)
        if len(population) < MIN_SAMPLE_SIZE:
            continue
        sequences = train.take(np.sort(rng.permutation(population)[:size_per_fold]))
        features = run.feature_set.build_in_memory(sequences, run.record.schema)
        samples[fold_index] = FoldSample(
            batches=run.task.build_batches(run.recipe, features, sequences),
            labels=sequences.labels,
            score_weights=sequences.score_weights,
            postprocess=dataset.post_processor.build_postprocess_fn(sequences),
            population_size=len(population),
        )
    return samples


def sample_windows(
    run: Run, dataset: Dataset, size_per_fold: int, rng: np.random.Generator
) -> dict[int, FoldSample]:
    """Return up to `size_per_fold` windows that predict labeled held-out steps, by fold index.

    Each window becomes a separate sequence. A fold with fewer than MIN_SAMPLE_SIZE is omitted.
    """
    train = dataset.train
    features = load_or_build_features(
        train, run.feature_set, run.record.schema, dataset.workspace.features
    )
    batches = run.task.build_batches(run.recipe, features, train)
    scored_rows = batches.get_scored_rows()
    score_weights = train.score_weights
    step_folds = run.folds.get_step_folds(train)
    samples = {}
    for fold_index in run.finished_folds:
        held_out_rows = scored_rows[(step_folds == fold_index) & train.has_label()]
        population = batches.build_prediction_windows(held_out_rows)
        if len(population) < MIN_SAMPLE_SIZE:
            continue
        windows = population[np.sort(rng.permutation(len(population))[:size_per_fold])]
        step_indices = compute_step_positions(windows["length"])
        step_windows = windows.repeat(windows["length"])
        rows = step_windows["start_row"] + step_indices
        scored_mask = (
            (step_windows["output_start"] <= step_indices)
            & (step_indices < step_windows["output_stop"])
            & np.isin(rows, held_out_rows)
        )
        window_features = replace(
            features,
            columns=[column[rows] for column in features.columns],
            starts=compute_start_offsets(windows["length"]),
            scored=scored_mask,
        )
        scored_steps = np.searchsorted(scored_rows, rows[scored_mask])
        samples[fold_index] = FoldSample(
            batches=replace(batches, features=window_features),
            labels=train.labels[scored_steps],
            score_weights=None if score_weights is None else score_weights[scored_steps],
            postprocess=dataset.post_processor.quantize,
            population_size=len(population),
        )
    return samples
