"""The learning rate schedules, as functions of training progress from 0 to 1."""

import numpy as np

from vent.models.config import TrainingConfig

MIN_LEARNING_RATE = 1e-6  # the final learning rate of the published recipe
# The published cycles last 60, 120 and 240 of 420 epochs.
CYCLE_BOUNDARIES = np.array([0, 60, 180, 420]) / 420


def compute_learning_rate(training: TrainingConfig, progress: np.ndarray) -> np.ndarray:
    """Return the learning rate at each element of `progress`."""
    if training.schedule == "restarts":
        cycle_position = np.interp(progress, CYCLE_BOUNDARIES, np.arange(len(CYCLE_BOUNDARIES)))
        factor = _compute_cosine_decay(np.where(progress < 1, cycle_position % 1, 1))
    else:
        warmup = training.warmup
        phase = (progress - warmup) / (1 - warmup)
        factor = 1 - phase if training.schedule == "linear" else _compute_cosine_decay(phase)
        if warmup > 0:
            factor = np.where(progress < warmup, progress / warmup, factor)
    return MIN_LEARNING_RATE + (training.learning_rate - MIN_LEARNING_RATE) * factor


def _compute_cosine_decay(phase: np.ndarray) -> np.ndarray:
    return (1 + np.cos(np.pi * phase)) / 2
