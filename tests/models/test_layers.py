import numpy as np
import pytest

from vent.models.backend import compute_loss_and_gradients, keras, ops
from vent.models.layers import Attention, BidirectionalLSTM


def test_attention_equals_keras_multi_head_attention(batch, rng):
    layer = Attention(2)
    reference_layer = keras.layers.MultiHeadAttention(2, 4)
    x = rng.normal(size=(4, 6, 8)).astype("float32")
    attention_mask = batch.present[:, None]
    actual = layer(x, attention_mask)
    reference_layer(x, x)  # This builds its weights.
    weight_pairs = zip(layer.get_weights(), reference_layer.weights, strict=True)
    reference_layer.set_weights([source.reshape(target.shape) for source, target in weight_pairs])
    expected = reference_layer(x, x, attention_mask=attention_mask)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
def test_the_bidirectional_lstm_and_its_gradients_equal_the_masked_keras_layer(
    batch, rng, randomize_weights
):
    layer = BidirectionalLSTM()
    reference_layer = keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True))
    x, output_gradient = rng.normal(size=(2, 4, 6, 8)).astype("float32")
    layer.build(x.shape)
    reference_layer.build(x.shape)
    randomize_weights(layer)
    reference_layer.set_weights(layer.get_weights())

    def compute_outputs_and_gradients(lstm, **arguments):
        def compute_loss(weights):
            non_trainable = [variable.value for variable in lstm.non_trainable_variables]
            outputs, _ = lstm.stateless_call(weights, non_trainable, x, **arguments)
            outputs = outputs * batch.present[..., None]
            return ops.sum(outputs * output_gradient), outputs

        weights = [ops.convert_to_tensor(weight) for weight in lstm.get_weights()]
        _, outputs, gradients = compute_loss_and_gradients(compute_loss, weights)
        return [outputs, *gradients]

    mask = ops.convert_to_tensor(batch.present)
    expected_tensors = compute_outputs_and_gradients(reference_layer, mask=mask)
    actual_tensors = compute_outputs_and_gradients(layer, present=batch.present)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
