import numpy as np
import pytest
from scipy.special import erf

from vent.models.backend import keras, ops
from vent.models.keras_estimator.network import build_network
from vent.models.weights import serialize_keras_model
from vent.ventilator import matches
from vent.ventilator.presets import PUBLISHED
from vent.ventilator.task import VENTILATOR


def test_the_published_model_has_the_published_parameter_count():
    spec = VENTILATOR.build_model_spec(PUBLISHED, (np.zeros(64), np.ones(64)), 3, 1)
    assert build_network(spec, seed=1).model.count_params() == 2_700_323


def test_the_published_model_equals_a_numpy_implementation(
    build_tiny_network, randomize_weights, batch
):
    _, network = build_tiny_network("published")
    randomize_weights(network.model)
    weights = iter(network.model.get_weights())

    def apply_dense(x, subscripts="bti,io->bto"):
        return np.einsum(subscripts, x, next(weights)) + next(weights)

    def apply_layer_norm(x):
        normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return normalized * next(weights) + next(weights)

    x = apply_layer_norm(apply_dense((batch.features - 1) / 2))
    query, key, value = (apply_dense(x, "bti,ihd->bthd") for _ in range(3))
    scores = np.exp(np.einsum("bqhd,bkhd->bhqk", query, key) / 8)
    context = np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), value)
    y = apply_layer_norm(x + apply_dense(context, "bthd,hdo->bto"))
    hidden = apply_dense(y)
    y = apply_layer_norm(y + apply_dense(hidden * (1 + erf(hidden / 2**0.5)) / 2))
    hidden = apply_dense(0.7 * y + 0.3 * x)
    expected = apply_dense(1.05070098 * np.where(hidden > 0, hidden, 1.67326324 * np.expm1(hidden)))
    actual = network.model((batch.features, np.ones((4, 6), bool)))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("block", ["recurrent", "convolution", "published"])
def test_outputs_are_invariant_to_padding_and_to_serialization(
    block, build_tiny_network, randomize_weights, batch, tmp_path
):
    _, network = build_tiny_network(block=block)
    randomize_weights(network.model)
    unpadded_outputs = network.model((batch.features[1:2, :4], batch.present[1:2, :4]))
    path = tmp_path / "model.keras"
    path.write_bytes(serialize_keras_model(network.model))
    loaded_model = keras.saving.load_model(path)
    np.testing.assert_allclose(loaded_model(batch.inputs)[1:2, :4], unpadded_outputs, atol=1e-3)


def test_the_side_input_changes_only_the_second_stage(build_tiny_network, randomize_weights, batch):
    _, network = build_tiny_network(match_inputs=True)

    def predict_stages(side_input):
        return map(ops.convert_to_numpy, network.model((*batch.inputs, side_input)))

    empty_side_input = np.zeros((4, 6, matches.COLUMN_COUNT), "float32")
    first_stage, second_stage = predict_stages(empty_side_input)
    np.testing.assert_array_equal(second_stage, first_stage[..., 0])

    # Steps 1 and 4 are exact, with residuals 3 and 6. An untrained stage interpolates linearly.
    side_input = empty_side_input.copy()
    side_input[0, :, matches.AVAILABLE_COLUMN] = 1
    side_input[0, [1, 4], matches.MATCHED_COLUMN] = 1
    side_input[0, [1, 4], matches.PRESSURE_COLUMN] = first_stage[0, [1, 4], 0] + [3, 6]
    side_input[0, :, matches.PREVIOUS_DISTANCE_COLUMN] = [0, 0, 1, 2, 3, 1]
    side_input[0, :, matches.NEXT_DISTANCE_COLUMN] = [1, 3, 2, 1, 0, 0]
    repeated_first_stage, second_stage = predict_stages(side_input)
    np.testing.assert_array_equal(repeated_first_stage, first_stage)
    residuals = second_stage - first_stage[..., 0]
    np.testing.assert_allclose(residuals[0, 1:], [3, 4, 5, 6, 6], atol=1e-4)

    randomize_weights(network.model)
    first_stage, second_stage = predict_stages(empty_side_input)
    np.testing.assert_array_equal(second_stage, first_stage[..., 0])


@pytest.mark.parametrize("is_shared", [False, True])
def test_equal_sequences_get_equal_dropout_only_if_it_is_shared(
    is_shared, build_tiny_network, batch
):
    _, network = build_tiny_network(block="convolution", dropout=0.5, shared_dropout=is_shared)
    inputs = tuple(array[[0, 0]] for array in batch.inputs)
    first, second = ops.convert_to_numpy(network.model(inputs, training=True))
    assert np.allclose(first, second, atol=1e-5) == is_shared
    assert not np.allclose(first, ops.convert_to_numpy(network.model(inputs))[0], atol=1e-5)
