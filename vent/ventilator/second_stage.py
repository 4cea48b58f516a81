"""The network stage that revises the first stage's pressures, given the controller's matches."""

from vent.models.backend import Tensor, keras, ops
from vent.models.blocks import normalised
from vent.models.config import ModelConfig
from vent.models.layers import BidirectionalLSTM, GatedFeedForward
from vent.ventilator.matches import (
    AVAILABLE_COLUMN,
    COLUMN_COUNT,
    FIRST_CONTROLLER_COLUMN,
    MATCHED_COLUMN,
    NEXT_DISTANCE_COLUMN,
    PRESSURE_COLUMN,
    PREVIOUS_DISTANCE_COLUMN,
)

# The factor on the gradient from this stage into the first. This stage's loss covers few steps, so
# its gradient is noisy: unscaled, it raises the first stage's standalone error by a seventh.
GRADIENT_SCALE = 0.1
# The number of residual estimates per step; `Residuals.call` lists them.
RESIDUAL_COUNT = 7
# The number of features for a step's position relative to the matches, and for its pressure.
POSITION_FEATURE_COUNT = 5
# Interpolation assumes a residual of 0 this many steps before the start of a breath.
ZERO_RESIDUAL_OFFSET = 3
# Typical magnitudes in cmH2O, which normalize the features to about unit scale.
PRESSURE_SCALE = 20
RESIDUAL_SCALE = 1 / 3


def build_second_stage(
    hidden: Tensor, pressure: Tensor, step_mask: Tensor, config: ModelConfig
) -> tuple[Tensor, Tensor]:
    """Return the `matches` input tensor and the revised pressures, (breaths, steps).

    The stage learns to predict the first stage's residual at each unmatched step from its
    residuals at the matched steps. If no matches are available, the output equals `pressure`.

    Args:
        hidden: The output of the first stage's last block, (breaths, steps, width).
        pressure: The first stage's prediction, (breaths, steps).
        step_mask: The mask that excludes padding, (breaths, steps).
        config: The layer sizes.
    """
    layers = keras.layers
    matches = keras.Input((config.steps or None, COLUMN_COUNT), name="matches")
    hidden = _scale_gradient(hidden)
    pressure = _scale_gradient(pressure)
    residuals, features = Residuals(dtype="float32")(pressure, matches)
    x = layers.Dense(config.width)(layers.Concatenate()([normalised(hidden), features]))
    x += BidirectionalLSTM()(normalised(x), step_mask)
    x += GatedFeedForward(config.feed_forward)(normalised(x))
    weights = layers.Dense(1 + RESIDUAL_COUNT, kernel_initializer="zeros", dtype="float32")(x)
    correction = weights[..., 0] + residuals[..., 0] + ops.sum(weights[..., 1:] * residuals, -1)
    revised_pressure = pressure + matches[..., AVAILABLE_COLUMN] * correction
    is_matched = matches[..., MATCHED_COLUMN] > 0
    return matches, ops.where(is_matched, matches[..., PRESSURE_COLUMN], revised_pressure)


def _scale_gradient(tensor: Tensor) -> Tensor:
    """Return `tensor` unchanged, with its gradient multiplied by GRADIENT_SCALE."""
    detached = ops.stop_gradient(tensor)
    return detached + GRADIENT_SCALE * (tensor - detached)


def _gather_at_offset(values: Tensor, offset: Tensor) -> Tensor:
    """Return `values` at `step + offset`, or 0 where `offset` is 0. All are (breaths, steps)."""
    step_index = ops.arange(ops.shape(values)[1], dtype="int32")
    gathered = ops.take_along_axis(values, step_index + ops.cast(offset, "int32"), axis=1)
    return ops.where(offset != 0, gathered, 0.0)


@keras.saving.register_keras_serializable("vent")
class Residuals(keras.layers.Layer):
    """Propagates a prediction's residuals from the matched steps to all steps."""

    def compute_output_spec(self, pressure: Tensor, matches: Tensor) -> tuple[Tensor, Tensor]:
        controller_feature_count = COLUMN_COUNT - FIRST_CONTROLLER_COLUMN
        feature_count = POSITION_FEATURE_COUNT + controller_feature_count + RESIDUAL_COUNT
        return (
            keras.KerasTensor((*pressure.shape, RESIDUAL_COUNT)),
            keras.KerasTensor((*pressure.shape, feature_count)),
        )

    def call(self, pressure: Tensor, matches: Tensor) -> tuple[Tensor, Tensor]:
        """Return residuals in cmH2O, and features of about unit scale, (breaths, steps, features).

        The residuals have shape (breaths, steps, RESIDUAL_COUNT). In order, they are the linear
        interpolation between the previous and the next match, the residuals at those two matches,
        those at the second previous and second next match, the breath's mean, and the step's own.
        """
        matched_mask = matches[..., MATCHED_COLUMN]
        previous_distance = matches[..., PREVIOUS_DISTANCE_COLUMN]
        next_distance = matches[..., NEXT_DISTANCE_COLUMN]
        residual = matched_mask * (matches[..., PRESSURE_COLUMN] - pressure)
        previous_residual = _gather_at_offset(residual, -previous_distance)
        next_residual = _gather_at_offset(residual, next_distance)

        step_index = ops.arange(ops.shape(residual)[1], dtype="int32")
        start_distance = ops.cast(step_index, "float32") + ZERO_RESIDUAL_OFFSET
        left_distance = ops.where(previous_distance > 0, previous_distance, start_distance)
        fraction = ops.where(
            next_distance > 0, left_distance / (left_distance + next_distance), 0.0
        )
        interpolated_residual = previous_residual + fraction * (next_residual - previous_residual)

        match_count = ops.maximum(ops.sum(matched_mask, 1, keepdims=True), 1.0)
        residual_sum = ops.sum(residual, 1, keepdims=True)
        mean_residual = matches[..., AVAILABLE_COLUMN] * residual_sum / match_count
        residuals = ops.stack(
            [
                interpolated_residual,
                previous_residual,
                next_residual,
                _gather_at_offset(previous_residual, -previous_distance),
                _gather_at_offset(next_residual, next_distance),
                mean_residual,
                residual,
            ],
            -1,
        )
        features = [
            ops.stack([matched_mask, fraction, pressure / PRESSURE_SCALE - 1], -1),
            ops.divide_no_nan(1.0, ops.sqrt(ops.stack([previous_distance, next_distance], -1))),
            matches[..., FIRST_CONTROLLER_COLUMN:],
            ops.arcsinh(residuals / RESIDUAL_SCALE),
        ]
        return residuals, ops.concatenate(features, -1)
