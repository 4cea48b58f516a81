import numpy as np
import pytest

from vent.models import optimizer
from vent.models.backend import keras, ops
from vent.models.config import TrainingConfig


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16)])
@pytest.mark.parametrize(("iteration_count", "tolerance"), [(3, 0.66), (4, 0.22), (5, 0.4)])
def test_orthogonalization_keeps_singular_vectors_and_maps_singular_values_near_1(
    shape, iteration_count, tolerance, rng
):
    matrices = np.float32(rng.normal(size=shape) * np.logspace(-3, 3, shape[0])[:, None, None])
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    result = ops.convert_to_numpy(optimizer.orthogonalize_matrices(matrices, iteration_count))
    projected = left.swapaxes(1, 2) @ result @ right.swapaxes(1, 2)
    singular_values = np.diagonal(projected, axis1=1, axis2=2)
    assert np.abs(singular_values - 1).max() < tolerance
    np.testing.assert_allclose(projected, singular_values[..., None] * np.eye(16), atol=1e-2)


@pytest.mark.jax
def test_muon_with_nesterov_momentum_and_decay_equals_an_svd_implementation(rng):
    training = TrainingConfig(momentum=0.85, weight_decay=0.5)
    initial_weight, *gradients = rng.normal(size=(4, 1, 16, 25)).astype("float32")
    weights = [initial_weight]
    moments = optimizer.create_moments(training, weights)
    expected = initial_weight[0].astype(float)
    velocity = 0
    for step, gradient in enumerate(gradients, 1):
        weights, moments = optimizer.apply_gradients(
            training, weights, moments, [gradient], step, learning_rate=0.1
        )
        velocity = 0.85 * velocity + gradient[0]
        left, sigma, right = np.linalg.svd(gradient[0] + 0.85 * velocity, full_matrices=False)
        sigma /= np.linalg.norm(sigma)
        for _ in range(5):
            sigma = 3.4445 * sigma - 4.7750 * sigma**3 + 2.0315 * sigma**5
        expected -= 0.1 * (0.2 * 25**0.5 * (left * sigma) @ right + 0.5 * expected)
    np.testing.assert_allclose(weights[0][0], expected, atol=1e-4)


def apply_steps(training, weight, compute_gradient, learning_rates):
    weights = [ops.convert_to_tensor(weight)]
    moments = keras.tree.map_structure(
        ops.convert_to_tensor, optimizer.create_moments(training, [weight])
    )
    for step, learning_rate in enumerate(learning_rates, 1):
        gradient = ops.convert_to_tensor(compute_gradient(ops.convert_to_numpy(weights[0])))
        weights, moments = optimizer.apply_gradients(
            training, weights, moments, [gradient], ops.convert_to_tensor(step), learning_rate
        )
    return ops.convert_to_numpy(weights[0])


@pytest.mark.jax
def test_soap_converges_to_the_polar_factor_of_a_constant_gradient(rng):
    """The gradient is diagonal in its singular vectors, and Adam maps each entry to its sign."""
    left, right = np.linalg.qr(rng.normal(size=(2, 4, 4)))[0]
    gradient = np.float32(left * [27, 9, 3, 1] @ right)[None]
    training = TrainingConfig(optimiser="soap", weight_decay=0)
    learning_rates = [0.0] * 29 + [1.0]
    weight = apply_steps(training, np.zeros_like(gradient), lambda _: gradient, learning_rates)
    direction = left.T @ -weight[0] @ right.T
    assert np.sqrt(np.mean(direction**2)) == pytest.approx(0.2)
    np.testing.assert_allclose(np.diagonal(direction), 0.4, rtol=0.15)


def test_soap_leaves_a_weight_without_a_gradient_unchanged(rng):
    weight = np.float32(rng.normal(size=(2, 3, 5)))
    training = TrainingConfig(optimiser="soap", weight_decay=0)
    np.testing.assert_array_equal(apply_steps(training, weight, np.zeros_like, [1.0] * 2), weight)


@pytest.mark.parametrize(("averaging", "step_weights"), [(1, [1, 1, 1, 1]), (0.5, [1, 2, 3, 4])])
def test_averaging_gives_a_polynomially_weighted_mean(averaging, step_weights, rng):
    initial_weight, *weights = np.float32(rng.normal(size=(5, 3)))
    averages = [initial_weight]
    for step, weight in enumerate(weights, 1):
        averages = optimizer.average_weights(
            TrainingConfig(averaging=averaging), averages, [weight], step
        )
    np.testing.assert_allclose(averages[0], np.average(weights, 0, step_weights), atol=1e-6)
