"""The classification head over the sensor's levels. Keras is imported lazily."""

from typing import Any

import numpy as np
import polars as pl

from vent.models.config import ModelConfig
from vent.models.head import Head
from vent.ventilator.grid import LEVEL_COUNT, LEVEL_SPACING, MIN_PRESSURE

# (LEVEL_COUNT,): the pressure of each class, in cmH2O.
LEVEL_PRESSURES = (MIN_PRESSURE + LEVEL_SPACING * np.arange(LEVEL_COUNT)).astype(np.float32)
# The standard deviation of the Gaussian label smoothing, in cmH2O: about four levels.
LABEL_SMOOTHING_STD = 0.3


def _build_logits(hidden: Any, target_count: int, recipe: ModelConfig) -> Any:
    """Return the logits, (breaths, steps, LEVEL_COUNT), from a new dense layer on `hidden`."""
    from vent.models.backend import keras

    return keras.layers.Dense(LEVEL_COUNT, dtype="float32")(hidden)


def _compute_cross_entropy(targets: Any, logits: Any) -> Any:
    """Return the cross-entropy, (breaths, steps, 1), of `logits` against smoothed `targets`."""
    from vent.models.backend import ops

    soft_labels = ops.softmax(-0.5 * ops.square((targets - LEVEL_PRESSURES) / LABEL_SMOOTHING_STD))
    return -ops.sum(soft_labels * ops.log_softmax(logits), axis=-1, keepdims=True)


def _compute_median_pressure(logits: Any) -> Any:
    """Return the predicted distribution's median, (breaths, steps), which minimizes the MAE."""
    from vent.models.backend import ops

    cumulative_probability = ops.cumsum(ops.softmax(logits), axis=-1)
    median_level = ops.sum(ops.cast(cumulative_probability < 0.5, "float32"), axis=-1)
    return MIN_PRESSURE + LEVEL_SPACING * median_level


LEVELS_HEAD = Head(
    _build_logits, _compute_median_pressure, [pl.col("pressure")], _compute_cross_entropy
)
