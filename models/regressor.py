"""The Transformer that predicts each step's targets, composed of blocks and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vent.models.backend import Tensor, keras, ops
from vent.models.blocks import NORM_EPSILON
from vent.models.config import ModelConfig
from vent.models.head import Head, regression
from vent.models.layers import Clip, CompressTails, Neighbours, Unscale
from vent.models.losses import (
    Loss,
    absolute,
    compute_masked_loss,
    compute_mixed_loss,
    cross_entropy,
)
from vent.models.trainer import Network
from vent.runtime.errors import UserCodeError
from vent.tables.output_layout import OutputLayout

HEAD_UNITS = 128  # the width of the dense layer before the head, as in the published model
SECOND_STAGE_LOSS_WEIGHT = 0.5  # relative to the first stage's loss
# The stored names of the layers whose weights are fitted on each model's training rows.
UNSCALE_LAYER = "unscale"
FEATURE_CLIP_LAYER = "feature_clip"
TARGET_CLIP_LAYER = "target_clip"

Block = Callable[[Tensor, Tensor, Any], Tensor]
# `f(hidden, predictions, present, recipe)` returns the Keras input for the side input, and the
# revised predictions, (sequences, steps).
SecondStage = Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RegressorParts:
    blocks: Sequence[Block]  # They are repeated in this order.
    head: Head
    loss: Loss  # of a number
    second_stage: SecondStage | None = None
    class_loss: Loss = cross_entropy


def build_regressor(
    config: ModelConfig,
    parts: RegressorParts,
    scaling: np.ndarray,
    target_count: int,
    layout: OutputLayout,
    *,
    is_bounded: bool = False,
) -> Network:
    """Return a network of `target_count` targets that predicts (sequences, steps, layout.width).

    Its inputs are the features, (sequences, steps, features), and `present`, which is false for
    padding. With a second stage, scaled targets or classes, the Keras model has the predictions as
    a second output. `read_predictions` returns standardized numbers and logits, for a `TargetCodec`
    to decode.

    Args:
        scaling: (2, features), the centers and scales. The model includes them, so that its saved
            file predicts from unscaled features.
        is_bounded: Whether to clip the features, and scaled targets, to their training ranges.
    """
    head = parts.head
    step_count = config.steps or None
    features = keras.Input((step_count, len(scaling[0])), name="features")
    present = keras.Input((step_count,), dtype="bool", name="present")
    inputs: tuple = (features, present)
    scaled_features = _scale_features(features, scaling, is_bounded=is_bounded)
    hidden = _apply_blocks(scaled_features, present, config, parts.blocks)
    head_input = keras.layers.Dense(HEAD_UNITS, config.head_activation)(hidden)
    head_output = head.layer(head_input, target_count, config)
    _validate_part_output(head_output, "The layer of head", config.head, width=None)

    model = keras.Model(inputs, head_output)
    read = head.get_reader(layout.width)
    body_weight_ids = set(map(id, keras.Model(inputs, head_input).weights))
    adam_only = []
    if head.optimiser == "adam":
        adam_only = [weight for weight in model.weights if id(weight) not in body_weight_ids]
    if parts.second_stage:
        side_input, revised = parts.second_stage(hidden, read(head_output), present, config)
        model = keras.Model((*inputs, side_input), (head_output, revised))
    elif standardizes_numbers(config, head) or layout.class_slices:
        unscaled = Unscale(name=UNSCALE_LAYER, dtype="float32")(head_output)
        if is_bounded and standardizes_numbers(config, head):
            unscaled = Clip(name=TARGET_CLIP_LAYER, dtype="float32")(unscaled)
        model = keras.Model(inputs, (head_output, read(_apply_softmax(unscaled, layout))))
    has_two_outputs = len(model.outputs) == 2

    def get_head_output(outputs: Any) -> Tensor:
        return outputs[0] if has_two_outputs else outputs

    def compute_loss(labels: list, outputs: Any) -> Tensor:
        if layout.class_slices:
            return compute_mixed_loss(
                layout, parts.loss, parts.class_loss, labels[0], get_head_output(outputs)
            )
        loss = compute_masked_loss(head.loss or parts.loss, labels[0], get_head_output(outputs))
        if parts.second_stage:
            revised = ops.expand_dims(outputs[1], -1)
            loss += SECOND_STAGE_LOSS_WEIGHT * compute_masked_loss(absolute, labels[1], revised)
        return loss

    def read_first_stage(outputs: Any) -> Tensor:
        return _ensure_output_axis(read(get_head_output(outputs)))

    def read_second_stage(outputs: Any) -> Tensor:
        return _ensure_output_axis(outputs[1])

    network = Network(model, compute_loss, read_first_stage, adam_only, needs_exact_matmuls=True)
    if parts.second_stage:
        return replace(
            network, read_predictions=read_second_stage, read_first_stage=read_first_stage
        )
    return network


def standardizes_numbers(config: ModelConfig, head: Head) -> bool:
    """Return whether the network learns standardized numbers. A user's head never does."""
    return config.scale_targets and head is regression


def find_layer(model: keras.Model, name: str) -> keras.layers.Layer | None:
    return next((layer for layer in model.layers if layer.name == name), None)


def _scale_features(features: Tensor, scaling: np.ndarray, *, is_bounded: bool) -> Tensor:
    center, scale = scaling
    rescaling = keras.layers.Rescaling(
        (1 / scale).tolist(), (-center / scale).tolist(), dtype="float32"
    )
    if not is_bounded:
        return rescaling(features)
    clipped = Clip(name=FEATURE_CLIP_LAYER, dtype="float32")(features)
    return CompressTails(dtype="float32")(rescaling(clipped))


def _apply_blocks(
    x: Tensor, present: Tensor, config: ModelConfig, blocks: Sequence[Block]
) -> Tensor:
    """Return (sequences, steps, width): the input projection of `x`, passed through all blocks."""
    # Padding is zeroed, so that a block that ignores `present` reads no other sequence's values.
    x = ops.where(ops.expand_dims(present, -1), x, 0.0)
    if config.reach:
        x = Neighbours(config.reach, 0 if config.causal else config.reach)(x)
    x = keras.layers.Dense(config.width)(x)
    if config.input_norm:
        x = keras.layers.LayerNormalization(epsilon=NORM_EPSILON)(x)
    for depth in range(config.blocks):
        block_index = depth % len(blocks)
        x = blocks[block_index](x, present, config)
        _validate_part_output(x, "Block", config.block_labels[block_index], config.width)
    return x


def _apply_softmax(values: Tensor, layout: OutputLayout) -> Tensor:
    """Return `values` with the logits of each class target replaced by probabilities."""
    if not layout.class_slices:
        return values
    blocks = [
        ops.softmax(values[..., columns]) if class_count else values[..., columns]
        for columns, class_count in zip(layout.slices, layout.class_counts, strict=True)
    ]
    return ops.concatenate(blocks, axis=-1)


def _ensure_output_axis(values: Tensor) -> Tensor:
    return ops.expand_dims(values, -1) if len(values.shape) == 2 else values


def _validate_part_output(output: Any, description: str, label: str, width: int | None) -> None:
    """Raise unless `output` is a Keras tensor of rank 3 whose last axis is `width`, if not None."""
    if not isinstance(output, keras.KerasTensor):
        actual = type(output).__name__
    elif len(output.shape) != 3 or width not in (None, output.shape[-1]):
        actual = f"shape {output.shape}"
    else:
        return
    raise UserCodeError(
        f"{description} {label} must return a Keras tensor of "
        f"(sequences, steps, {width or 'outputs'}), not {actual}.",
        part=label,
    )
