"""The built-in losses, named after their recipe labels, and the masked reduction of any loss.

A loss is `f(targets, predicted)`: the error of each element of (sequences, steps, targets). The
loss of a class target is `f(targets, logits)`, and returns (sequences, steps).
"""

from collections.abc import Callable

from vent.models.backend import Tensor, keras, ops
from vent.tables.output_layout import OutputLayout

HUBER_DELTA = 0.2  # in the units that the network learns
MIN_WEIGHT_SUM = 1e-6  # avoids division by zero in a batch with no label
SQRT_EPSILON = 1e-12  # keeps the gradient of the square root finite at zero

Loss = Callable[[Tensor, Tensor], Tensor]


def absolute(targets: Tensor, predicted: Tensor) -> Tensor:
    return ops.abs(predicted - targets)


def huber(targets: Tensor, predicted: Tensor) -> Tensor:
    """Return a loss that is quadratic for errors up to HUBER_DELTA, and has slope 1 above."""
    error = ops.abs(predicted - targets)
    clipped_error = ops.minimum(error, HUBER_DELTA)
    return clipped_error * clipped_error / (2 * HUBER_DELTA) + error - clipped_error


def rmse(targets: Tensor, predicted: Tensor) -> Tensor:
    """Return the squared error. `compute_masked_loss` takes the root per sequence and target.

    A noisy sequence then has less influence than under the mean squared error.
    """
    return ops.square(predicted - targets)


def cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return -ops.sum(targets * ops.log_softmax(logits), axis=-1)


def make_class_loss(loss: Loss) -> Loss:
    """Return the loss of a class target for a user's `loss` of its targets and probabilities.

    `loss` returns a term for each class, or else their sum, as Keras's losses do.
    """
    loss_fn = _get_keras_loss_function(loss) or loss

    def compute_class_loss(targets: Tensor, logits: Tensor) -> Tensor:
        errors = loss_fn(targets, ops.softmax(logits))
        return ops.sum(errors, axis=-1) if len(errors.shape) == len(targets.shape) else errors

    return compute_class_loss


def make_elementwise(loss: Loss) -> Loss:
    """Return `loss` unreduced. Keras's losses average the last axis, so they get a new one."""
    loss_fn = _get_keras_loss_function(loss)
    if loss_fn is None:
        return loss
    return lambda targets, predicted: ops.reshape(
        loss_fn(ops.expand_dims(targets, -1), ops.expand_dims(predicted, -1)), ops.shape(targets)
    )


def compute_masked_loss(loss: Loss, labels: tuple[Tensor, Tensor], outputs: Tensor) -> Tensor:
    """Return the weighted mean of `loss` over steps and targets; 0 for a batch with no label.

    `labels` is the targets and their weights, both (sequences, steps, targets).
    """
    targets, weights = labels
    valid_mask = weights > 0
    # Masking the outputs too stops a NaN gradient at a padded step from reaching the network.
    outputs = ops.where(ops.any(valid_mask, axis=-1, keepdims=True), outputs, 0.0)
    errors = ops.where(valid_mask, loss(targets, outputs) * weights, 0.0)
    if loss is rmse:
        errors = ops.sum(errors, axis=1)
        weights = ops.sum(weights, axis=1)
        errors = weights * ops.sqrt(errors / ops.maximum(weights, MIN_WEIGHT_SUM) + SQRT_EPSILON)
    return ops.sum(errors) / ops.maximum(ops.sum(weights), MIN_WEIGHT_SUM)


def compute_mixed_loss(
    layout: OutputLayout,
    number_loss: Loss,
    class_loss: Loss,
    labels: tuple[Tensor, Tensor],
    outputs: Tensor,
) -> Tensor:
    """As `compute_masked_loss`, where the columns of each class target count as one target."""
    targets, weights = labels
    loss_sum = weight_sum = 0.0
    for columns, class_count in zip(layout.slices, layout.class_counts, strict=True):
        loss = number_loss
        step_weights = weights[..., columns]
        if class_count:
            loss = _add_target_axis(class_loss)
            step_weights = ops.sum(step_weights * targets[..., columns], axis=-1, keepdims=True)
        target_labels = targets[..., columns], step_weights
        target_weight = ops.sum(step_weights)
        loss_sum += target_weight * compute_masked_loss(loss, target_labels, outputs[..., columns])
        weight_sum += target_weight
    return loss_sum / ops.maximum(weight_sum, MIN_WEIGHT_SUM)


def _add_target_axis(class_loss: Loss) -> Loss:
    return lambda targets, logits: ops.expand_dims(
        class_loss(targets, ops.cast(logits, "float32")), -1
    )


def _get_keras_loss_function(loss: Loss) -> Loss | None:
    """Return the function of a Keras loss, which keeps the steps; None for any other `loss`."""
    if isinstance(loss, type) and issubclass(loss, keras.losses.Loss):
        loss = loss()
    if isinstance(loss, keras.losses.Loss):
        return loss.call
    return loss if str(getattr(loss, "__module__", "")).startswith("keras.") else None
