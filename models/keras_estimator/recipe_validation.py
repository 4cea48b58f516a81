"""Runs a recipe's network on a few sequences, to report its errors before a run is created."""

from dataclasses import replace
from typing import Any

import numpy as np

from vent.features.batches import Batches
from vent.models.estimator import ModelSpec
from vent.models.head import Head
from vent.models.keras_estimator.network import (
    build_network,
    has_user_class_loss,
    load_function_part,
    load_head,
)
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.runtime.errors import SettingError, UserCodeError, VentError
from vent.runtime.hardware import get_memory_limit
from vent.runtime.user_errors import explain_user_errors

MIN_BYTES_PER_WEIGHT = 12  # one float32 each in the model, the packed state and the optimizer
MIN_SQUARE_MATRIX_COUNT = 4  # the (width, width) matrices in a built-in block
LOSS_CONTRACT = (
    "A loss is f(targets, predicted), both (sequences, steps, targets), and returns the error of "
    "each element. vent does the masking and the averaging."
)


def validate_recipe(spec: ModelSpec, batches: Batches) -> KerasRecipe:
    """Raise if the recipe cannot train. Return it, with `steps` set if it needs a fixed length."""
    recipe = spec.recipe
    recipe.validate_targets(batches.features.target_names)
    _check_memory(recipe)
    has_only_classes = all(spec.table_schema.output_layout.class_counts)
    is_default_loss = recipe.loss in (KerasRecipe.loss, spec.metric.default_loss)
    if has_only_classes and not is_default_loss and not has_user_class_loss(spec):
        raise SettingError(
            f"loss={recipe.loss} is for numbers, and this task has only classes. Omit it to use "
            "cross-entropy, or name your own loss.",
            setting="loss",
        )
    if recipe.bfloat16:
        from vent.models.devices import require_bfloat16

        require_bfloat16()
    has_default_head_or_loss = recipe.head == KerasRecipe.head or recipe.loss == KerasRecipe.loss
    if not recipe.user_network_parts and has_default_head_or_loss:
        return recipe

    first_stage_recipe = recipe.without_second_stage()  # All user parts are in the first stage.
    batches = replace(batches, side_input_width=0, side_input=None)
    lengths = np.unique(np.minimum(np.diff(batches.features.starts), recipe.window))
    candidate_lengths = [recipe.steps]
    if len(lengths) == 1:  # A network that rejects a variable length may accept this one.
        candidate_lengths.append(int(lengths[0]))
    for length in candidate_lengths:
        try:
            _check_network(
                replace(spec, recipe=replace(first_stage_recipe, steps=length)),
                replace(batches, fixed_length=length or None),
            )
            return replace(recipe, steps=length)
        except VentError as error:
            # An error without a cause is from a check below, so the variable length was accepted.
            accepts_variable_length = not length and error.__cause__ is None
            if accepts_variable_length or not recipe.list_user_parts("block", "head"):
                raise
            last_error = error

    length_range = " to ".join(map(str, np.unique(lengths[[0, -1]])))
    hint = (
        "If this is a shape error: a part must accept any number of steps, or else the length "
        f"common to all {spec.table_schema.noun}s. Their lengths are {length_range}"
    )
    if recipe.crop and spec.table_schema.scored:
        hint += "; crop=false keeps their unscored ends"
    part = getattr(last_error, "part", recipe.user_network_parts)
    raise UserCodeError(f"{last_error}\n{hint}.", part=part) from last_error.__cause__


def _check_network(spec: ModelSpec, batches: Batches) -> None:
    """Raise if the network's weights, predictions or loss violate their contracts."""
    from vent.models.backend import ops

    recipe = spec.recipe
    target_names = batches.features.target_names
    network = build_network(spec, seed=1)
    other_network = build_network(spec, seed=2)
    head = load_head(spec)
    model = network.model
    output_width = model.outputs[0].shape[-1]
    if head.loss is None and output_width != len(target_names):
        raise UserCodeError(
            f"Head {recipe.head} returns {output_width} outputs for {len(target_names)} targets "
            f"({', '.join(target_names)}). Return one output per target, or set its `targets`.",
            part=recipe.head,
        )
    _check_weights(recipe, model, other_network.model)

    longest_sequences = np.argsort(np.diff(batches.features.starts))[-2:]
    full_windows = batches.build_full_windows(longest_sequences)
    max_length = min(int(full_windows["length"].max()), recipe.window)
    lengths = [max_length]
    if not batches.fixed_length:  # A second length detects a network that supports only one.
        lengths.insert(0, max(max_length // 2, 1))
    for length in lengths:
        windows = full_windows.copy()
        windows["length"] = np.minimum(full_windows["length"], length)
        windows["output_stop"] = windows["length"]
        inputs, labels = batches.build_training_batch(
            windows, batches.features.label_weights, np.random.default_rng(0)
        )
        targets, _ = labels[0]
        with explain_user_errors(recipe.user_network_parts):
            outputs = model(inputs)
            predictions = ops.convert_to_numpy(network.read_predictions(outputs))
        expected_shape = (*targets.shape[:2], spec.table_schema.output_layout.width)
        if predictions.shape != expected_shape:
            raise UserCodeError(
                f"Head {recipe.head} must return predictions of shape {expected_shape} for these "
                f"(sequences, steps, targets), not {predictions.shape}.",
                part=recipe.head,
            )

    _check_loss(spec, head, targets, outputs[0] if len(model.outputs) == 2 else outputs)
    if spec.table_schema.causal:
        _check_causality(recipe, network, inputs, max_length // 2)


def _check_loss(spec: ModelSpec, head: Head, targets: np.ndarray, head_output: Any) -> None:
    """Raise unless the loss has the shape of `targets`, (sequences, steps, targets).

    The loss of a class target has no last axis.
    """
    from vent.models.backend import ops
    from vent.models.losses import make_class_loss, make_elementwise

    recipe = spec.recipe
    label = recipe.head if head.loss else recipe.loss
    loss_fn = head.loss or load_function_part(spec, "loss", recipe.loss, make_elementwise)
    expected_shape = targets.shape
    layout = spec.table_schema.output_layout
    if layout.class_slices:  # The loss is called for each output that it applies to.
        columns = layout.slices[int(np.argmin(layout.class_counts))]
        targets = targets[..., columns]
        head_output = head_output[..., columns]
        expected_shape = targets.shape
    if has_user_class_loss(spec):
        loss_fn = load_function_part(spec, "loss", recipe.loss, make_class_loss)
        expected_shape = targets.shape[:-1]
    try:
        with explain_user_errors(recipe.user_network_parts):
            errors = loss_fn(ops.convert_to_tensor(targets, "float32"), head_output)
            shape = tuple(getattr(errors, "shape", ()))
    except VentError as error:
        raise UserCodeError(f"{error} {LOSS_CONTRACT}", part=label) from error.__cause__
    if shape != expected_shape:
        subject = "The loss of head" if head.loss else "Loss"
        raise UserCodeError(
            f"{subject} {label} returns shape {shape} for targets of {targets.shape}. "
            f"{LOSS_CONTRACT}",
            part=label,
        )


def _check_causality(recipe: KerasRecipe, network: Any, inputs: tuple, split_step: int) -> None:
    """Raise if perturbing the features from `split_step` on changes an earlier prediction."""
    from vent.models.backend import ops

    rng = np.random.default_rng(0)
    features, present = inputs
    # A zero-initialized layer would hide a dependency, so the weights are randomized.
    for weight in network.model.trainable_weights:
        weight.assign_add(rng.normal(0, 0.1, weight.shape))
    perturbed_features = features.copy()
    perturbed_features[:, split_step:] += rng.normal(0, 3, features[:, split_step:].shape)

    def predict_prefix(values: np.ndarray) -> np.ndarray:
        predictions = network.read_predictions(network.model((values, present)))
        return ops.convert_to_numpy(predictions)[:, :split_step]

    expected = predict_prefix(features)
    actual = predict_prefix(perturbed_features)
    if not np.allclose(expected, actual, rtol=0, atol=1e-5 * np.abs(expected).max(initial=0)):
        raise UserCodeError(
            f"{recipe.user_network_parts} looks ahead: later steps change its earlier outputs, and "
            "the task is causal. Run its layers forward only when `recipe.causal` is true.",
            part=recipe.user_network_parts,
        )


def _check_memory(recipe: KerasRecipe) -> None:
    """Raise if the weights exceed the memory limit. Allocating them could kill the process."""
    column_count = 2 * recipe.feed_forward + MIN_SQUARE_MATRIX_COUNT * recipe.width
    required_bytes = MIN_BYTES_PER_WEIGHT * recipe.blocks * recipe.width * column_count
    if not recipe.list_user_parts("block") and required_bytes > get_memory_limit():
        raise SettingError(
            f"Out of memory. This network needs over {required_bytes / 1e9:.1f} GB, and vent may "
            f"use {get_memory_limit() / 1e9:.1f} GB here. Lower width, feed_forward or blocks.",
            setting="width",
        )


def _check_weights(recipe: KerasRecipe, model: Any, other_model: Any) -> None:
    """Raise if a weight has a constraint, or is shared with `other_model`, a second build."""
    part = recipe.user_network_parts
    other_weight_ids = set(map(id, other_model.weights))
    for weight in model.weights:
        if id(weight) in other_weight_ids:
            raise UserCodeError(
                f"{part} uses the same layer ({weight.path}) in every model, so one fold would "
                "start from another's trained weights. Create the layers inside the function.",
                part=part,
            )
        if weight.constraint is not None:
            raise UserCodeError(
                f"{part} sets a constraint on {weight.path}, and vent's optimizer applies none. "
                "Constrain the weight in the layer's `call`, or use a regularizer.",
                part=part,
            )
