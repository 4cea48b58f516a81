"""Adam, and Muon or SOAP for the weight matrices, as pure functions of packed weights.

Keras's own Muon orthogonalizes one kernel at a time and skips those that are not 2-D.
This one processes each stack of same-shaped kernels in one batched iteration.
"""

import numpy as np

from vent.models.backend import Tensor, ops
from vent.models.config import TrainingConfig
from vent.models.soap import SoapMoments, compute_soap_update, create_soap_moments

# Keras's defaults for Adam, which the published recipe trains with.
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7
# The quintic's coefficients in each Newton-Schulz iteration, by iteration count. Those for 5 are
# Keller Jordan's. Those for fewer are minimax fits to 1 on [0.003, 1], as in Polar Express.
_MINIMAX_COEFFICIENTS = [
    (8.3019, -24.0425, 17.4700),
    (4.0078, -2.9266, 0.5425),
    (3.4896, -2.5654, 0.5028),
    (2.4973, -1.8126, 0.4217),
]
QUINTIC_COEFFICIENTS = {
    3: _MINIMAX_COEFFICIENTS[:3],
    4: _MINIMAX_COEFFICIENTS,
    5: [(3.4445, -4.7750, 2.0315)] * 5,
}
# The typical RMS of an Adam update. The others are scaled to it, to use the same learning rate.
ADAM_RMS = 0.2


def create_moments(training: TrainingConfig, weights: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return the initial moments of each packed weight: one for Muon, and two for Adam."""
    moments = []
    for weight in weights:
        match _select_optimizer(training, weight):
            case "muon":
                moments.append([np.zeros_like(weight)])
            case "soap":
                moments.append(list(create_soap_moments(weight)))
            case _:
                moments.append([np.zeros_like(weight), np.zeros_like(weight)])
    return moments


def apply_gradients(
    training: TrainingConfig,
    weights: list[Tensor],
    moments: list[list[Tensor]],
    gradients: list[Tensor],
    step: Tensor,
    learning_rate: Tensor,
    loss: Tensor = 1.0,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Return the weights and moments after the update with the 1-based index `step`."""
    decay = training.weight_decay
    if training.decay_follows_loss:
        decay = decay * ops.minimum(loss, 1.0)
    new_weights, new_moments = [], []
    for weight, weight_moments, gradient in zip(weights, moments, gradients, strict=True):
        direction, weight_moments = _compute_update(training, gradient, step, weight_moments)
        if training.weight_decay and len(weight.shape) > 1:
            direction += decay * weight
        new_weights.append(weight - learning_rate * direction)
        new_moments.append(weight_moments)
    return new_weights, new_moments


def average_weights(
    training: TrainingConfig, averages: list[Tensor], weights: list[Tensor], step: Tensor
) -> list[Tensor]:
    """Return the moving averages after the 1-based `step`. Their horizon is proportional to it."""
    if not training.averaging:
        return []
    rate = 1 / (1 + training.averaging * (ops.cast(step, "float32") - 1))
    return [
        average + rate * (weight - average)
        for average, weight in zip(averages, weights, strict=True)
    ]


def _select_optimizer(training: TrainingConfig, weight: Tensor) -> str:
    return training.optimiser if len(weight.shape) > 1 else "adam"


def _compute_update(
    training: TrainingConfig, gradient: Tensor, step: Tensor, moments: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    match _select_optimizer(training, gradient):
        case "muon":
            return _compute_muon_update(gradient, training, *moments)
        case "soap":
            direction, new_moments = compute_soap_update(
                gradient, step, training.momentum, SoapMoments(*moments)
            )
            return ADAM_RMS * direction, list(new_moments)
        case _:
            return _compute_adam_update(gradient, ops.cast(step, "float32"), *moments)


def _compute_adam_update(
    gradient: Tensor, step: Tensor, *moments: Tensor
) -> tuple[Tensor, list[Tensor]]:
    first_moment, second_moment = moments
    first_moment += (gradient - first_moment) * (1 - BETA_1)
    second_moment += (ops.square(gradient) - second_moment) * (1 - BETA_2)
    bias_correction = ops.sqrt(1 - ops.power(BETA_2, step)) / (1 - ops.power(BETA_1, step))
    direction = bias_correction * first_moment / (ops.sqrt(second_moment) + EPSILON)
    return direction, [first_moment, second_moment]


def _compute_muon_update(
    gradient: Tensor, training: TrainingConfig, velocity: Tensor
) -> tuple[Tensor, list[Tensor]]:
    velocity = training.momentum * velocity + gradient
    direction = orthogonalize_matrices(
        gradient + training.momentum * velocity, training.muon_rounds
    )
    return direction * (ADAM_RMS * max(gradient.shape[1:]) ** 0.5), [velocity]


def orthogonalize_matrices(stack: Tensor, iteration_count: int) -> Tensor:
    """Return `stack`, (matrices, rows, columns), with all singular values mapped close to 1."""
    if stack.shape[1] > stack.shape[2]:
        return ops.swapaxes(
            orthogonalize_matrices(ops.swapaxes(stack, 1, 2), iteration_count), 1, 2
        )
    x = stack * ops.rsqrt(ops.sum(ops.square(stack), axis=(1, 2), keepdims=True) + 1e-14)
    for a, b, c in QUINTIC_COEFFICIENTS[iteration_count]:
        gram = ops.einsum("nik,njk->nij", x, x)
        x = a * x + ops.matmul(b * gram + c * ops.matmul(gram, gram), x)
    return x
