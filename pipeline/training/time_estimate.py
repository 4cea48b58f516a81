"""Estimates how long the default `vent cv` would take on this machine, by training briefly."""

import contextlib
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vent.features.cache import load_or_build_features
from vent.models.events import Progress
from vent.models.recipe import Recipe
from vent.models.registry import get_estimator_type
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.recipes.feature_sets import build_feature_set
from vent.pipeline.runs.creation import adapt_recipe
from vent.pipeline.tasks.task import Task
from vent.pipeline.training.executors import LocalExecutor
from vent.pipeline.training.jobs import Job, TrainingData, assemble_training_data
from vent.pipeline.validation.folds import DEFAULT_FOLD_COUNT
from vent.runtime.deadline import Deadline, DeadlineExceededError
from vent.runtime.threads import map_in_threads
from vent.storage.workspace import Workspace
from vent.tables.sequences import Sequences

SAMPLE_ROW_COUNT = 160_000  # the maximum size of the sample that is trained on
MEASUREMENT_SECONDS = 8.0  # of training after compilation


class _ProgressSample(NamedTuple):
    time: float
    fraction: float


def estimate_cv_seconds(
    task: Task,
    recipe: Recipe,
    train: Sequences,
    train_row_count: int,
    test_row_count: int,
    deadline: Deadline,
) -> float | None:
    """Return the estimated seconds for tables like `train` with these row counts.

    Return None if the deadline passes before a training rate is measured.
    """
    sequence_count = max(1, SAMPLE_ROW_COUNT * len(train) // int(train.starts[-1]))
    sample = train.sample(sequence_count).head(SAMPLE_ROW_COUNT)
    sample_row_count = sample.starts[-1]
    task.post_processor_type().prepare(sample.take(slice(0, 1)))  # Its loading time is excluded.
    estimator_type = get_estimator_type(recipe)
    concurrency = estimator_type.get_concurrency(DEFAULT_FOLD_COUNT)
    with tempfile.TemporaryDirectory(prefix="vent-", ignore_cleanup_errors=True) as directory:
        preparation_start = time.monotonic()
        data = _prepare_training_data(task, recipe, sample, Workspace(Path(directory)))
        training_start = time.monotonic()
        timelines = _sample_progress(data, sample, concurrency, deadline)
    if min(map(len, timelines)) < 2:
        return None

    size_ratio = (train_row_count + test_row_count) / sample_row_count
    preparation_seconds = (training_start - preparation_start) * size_ratio
    startup_seconds = min(timeline[0].time for timeline in timelines) - training_start
    # This is for one model on the sample, while `concurrency` models train at once.
    model_seconds = np.mean(
        [
            (timeline[-1].time - timeline[0].time) / (timeline[-1].fraction - timeline[0].fraction)
            for timeline in timelines
        ]
    )
    round_count = DEFAULT_FOLD_COUNT / concurrency  # On shared cores, the last models speed up.
    if estimator_type.has_dedicated_devices():
        round_count = math.ceil(round_count)
    training_seconds = round_count * model_seconds * train_row_count / sample_row_count
    return float(preparation_seconds + startup_seconds + training_seconds)


def _prepare_training_data(
    task: Task, recipe: Recipe, sample: Sequences, workspace: Workspace
) -> TrainingData:
    post_processor, sample = task.post_processor_type.fit(sample, None, use_side_input=True)
    data = Dataset(task, sample, None, post_processor, True, False, workspace)
    recipe = adapt_recipe(data, recipe)
    feature_set = build_feature_set(task, recipe, data.profile)
    features = load_or_build_features(sample, feature_set, None, workspace.features)
    target_count = len(features.target_names)
    spec = task.build_model_spec(recipe, features.scaling, target_count, DEFAULT_FOLD_COUNT)
    return assemble_training_data(data, spec, feature_set, features)


def _sample_progress(
    data: TrainingData, sample: Sequences, concurrency: int, deadline: Deadline
) -> list[list[_ProgressSample]]:
    """Train `concurrency` models at once, and return the progress over time of each."""
    executor = LocalExecutor(get_estimator_type(data.spec.recipe))
    step_count = sample.scored_starts[-1]
    held_out_mask = np.arange(step_count) < step_count // DEFAULT_FOLD_COUNT
    job = Job(0, "estimate", 0, np.arange(len(sample)), held_out_mask)
    timelines: list[list[_ProgressSample]] = [[] for _ in range(concurrency)]

    def train_model(index: int) -> None:
        timeline = timelines[index]
        for event in executor.train(data, replace(job, model_index=index), deadline, None):
            # The first epoch and its evaluation include compilation, so they are not sampled.
            if not isinstance(event, Progress) or not event.latest_metrics:
                continue
            if event.fraction <= (timeline[-1].fraction if timeline else 0):
                continue
            timeline.append(_ProgressSample(time.monotonic(), event.fraction))
            if min(map(len, timelines)) > 1:
                latest_start = max(samples[0].time for samples in timelines)
                if timeline[-1].time > latest_start + MEASUREMENT_SECONDS:
                    deadline.expire()

    with contextlib.suppress(DeadlineExceededError):
        map_in_threads(train_model, range(concurrency), concurrency, deadline)
    return timelines
