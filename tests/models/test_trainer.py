import numpy as np
import pytest

from vent.models import backend
from vent.models.backend import keras, ops
from vent.models.config import TrainingConfig
from vent.models.trainer import Network, Trainer

needs_jax = pytest.mark.skipif(not backend.IS_JAX, reason="only JAX records matmul precision")
needs_tensorflow = pytest.mark.skipif(backend.IS_JAX, reason="JAX always compiles with XLA")


def test_the_published_optimizer_equals_keras_adam(build_tiny_network, batch):
    recipe, network = build_tiny_network("published")
    trainer = Trainer(network, recipe)
    model = network.model
    batch = batch._replace(present=np.ones((4, 6), bool))
    state = trainer.advance(trainer.get_state(model), batch.stack_steps(3), np.full(3, 1e-2))
    model.compile(keras.optimizers.Adam(1e-2), "mae", run_eagerly=True)
    for _ in range(3):
        model.train_on_batch(batch.inputs, batch.targets)
    expected = model(batch.inputs)[..., :1]
    np.testing.assert_allclose(trainer.predict(state, batch.inputs), expected, atol=2e-3)


def test_weight_decay_applies_to_block_matrices_and_not_to_vectors_or_the_head(
    build_tiny_network, randomize_weights, batch
):
    recipe, network = build_tiny_network(weight_decay=2.0)
    model = network.model
    randomize_weights(model)
    initial_weights = model.get_weights()
    trainer = Trainer(network, recipe)
    inputs, [(targets, label_weights)] = batch.stack_steps(1)
    # With zero label weights the gradient is zero, so only the decay changes a weight.
    unlabeled_steps = inputs, [(targets, 0 * label_weights)]
    state = trainer.advance(trainer.get_state(model), unlabeled_steps, np.array([0.1]))
    trainer.assign_weights(state, model)

    assert sum("recurrent" in variable.name for variable in model.weights) == 2
    for variable, initial_weight in zip(model.weights, initial_weights, strict=True):
        is_decayed = initial_weight.ndim == 2 and initial_weight.shape not in ((5, 16), (128, 3))
        expected = 0.8 * initial_weight if is_decayed else initial_weight
        np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-5)


def test_bfloat16_training_is_close_to_float32_and_restores_the_dtype_policy(
    build_tiny_network, batch
):
    def train_network(**settings):
        recipe, network = build_tiny_network(block="convolution", **settings)
        trainer = Trainer(network, recipe)
        initial_state = trainer.get_state(network.model)
        state = trainer.advance(initial_state, batch.stack_steps(2), np.full(2, 1e-3))
        dtypes = {layer.compute_dtype for layer in network.model.layers if layer.weights}
        return float(state.loss_sum), dtypes

    keras.config.set_dtype_policy("mixed_float16")
    try:
        float32_loss, float32_dtypes = train_network()
        bfloat16_loss, bfloat16_dtypes = train_network(bfloat16=True)
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert float32_dtypes == {"float32"}
    assert bfloat16_dtypes == {"bfloat16", "float32"}
    assert bfloat16_loss == pytest.approx(float32_loss, rel=0.05)


@needs_tensorflow
def test_the_xla_setting_compiles_the_training_step(batch):
    """The loss contains a Python callback, which TensorFlow can run and XLA cannot compile."""
    import tensorflow as tf

    def compute_loss(labels, outputs):
        callback_result = tf.numpy_function(lambda: np.float32(1), [], tf.float32)
        return ops.mean(outputs) * ops.reshape(callback_result, ())

    model = keras.Sequential([keras.Input((None, 5)), keras.layers.Dense(1)])

    def run_step(xla):
        trainer = Trainer(Network(model, compute_loss), TrainingConfig(xla=xla))
        batches = batch.features[None], batch.targets[None]
        return trainer.advance(trainer.get_state(model), batches, np.ones(1))

    assert run_step(xla=False).steps == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        run_step(xla=True)


@pytest.mark.parametrize("setting", ["xla", "bfloat16"])
def test_the_recurrent_block_trains_with_xla_and_in_bfloat16(setting, build_tiny_network, batch):
    recipe, network = build_tiny_network(**{setting: True})
    trainer = Trainer(network, recipe)
    outputs = ops.convert_to_numpy(network.model(batch.inputs))
    expected_loss = np.abs(outputs - batch.targets)[batch.present].mean()
    initial_state = trainer.get_state(network.model)
    state = trainer.advance(initial_state, batch.stack_steps(1), np.full(1, 1e-3))
    assert float(state.loss_sum) == pytest.approx(expected_loss, rel=0.02)


def test_a_muon_moment_is_stored_once_and_a_duplicated_one_still_loads(rng):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32)])
    trainer = Trainer(Network(model, None), TrainingConfig(optimiser="muon"))
    initial_state = trainer.get_state(model)
    moments = keras.tree.map_structure(
        lambda moment: np.float32(rng.random(moment.shape)), initial_state.moments
    )
    state = initial_state._replace(moments=moments)
    arrays = trainer.to_arrays(state)
    # The kernel and its moment, the bias and its two moments, `steps` and `loss_sum`.
    assert sum(array.size for array in arrays.values()) == 2 * 16 * 32 + 3 * 32 + 2

    duplicated_moments = {
        name.replace("mean/", "square/"): array
        for name, array in arrays.items()
        if name.startswith("mean/")
    }
    for stored_arrays in (arrays, duplicated_moments | arrays):
        loaded_state = trainer.from_arrays(stored_arrays, initial_state)
        keras.tree.map_structure(np.testing.assert_array_equal, loaded_state, state)


@pytest.mark.jax
@needs_jax
def test_every_matmul_of_the_regressor_has_the_highest_precision(build_tiny_network, batch):
    import jax

    recipe, network = build_tiny_network(block="convolution")
    trainer = Trainer(network, recipe)
    state = trainer.get_state(network.model)
    variables = state.weights, state.non_trainable
    jaxpr = str(jax.make_jaxpr(trainer._compiled_forward)(variables, batch.inputs))
    assert jaxpr.count("precision=(Precision.HIGHEST") >= jaxpr.count("dot_general") > 0


@pytest.mark.jax
@needs_jax
def test_the_highest_precision_also_applies_in_a_custom_gradient(batch):
    """cuDNN's LSTM reads the precision again in its backward pass."""
    import jax

    recorded_precisions = []

    @jax.custom_gradient
    def record_precision(x):
        def compute_gradient(upstream):
            recorded_precisions.append(jax.config.jax_default_matmul_precision)
            return upstream

        return x, compute_gradient

    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
    network = Network(
        model, lambda _, outputs: record_precision(outputs).sum(), needs_exact_matmuls=True
    )
    trainer = Trainer(network, TrainingConfig())
    trainer.advance(trainer.get_state(model), (batch.features[:1], batch.targets[:1]), np.ones(1))
    assert recorded_precisions == ["highest"]


@needs_tensorflow
def test_xla_disables_the_cudnn_lstm_on_a_gpu(build_tiny_network, batch, monkeypatch):
    recipe, network = build_tiny_network(xla=True)
    trainer = Trainer(network, recipe)
    expected = network.model(batch.inputs)[..., :1]
    monkeypatch.setattr(backend, "IS_ACCELERATED", True)
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    actual = trainer.predict(trainer.get_state(network.model), batch.inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.jax
def test_soap_and_averaging_resume_exactly_and_the_averages_predict(rng):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16), keras.layers.Dense(16)])
    network = Network(model, lambda labels, outputs: ops.mean(ops.square(outputs - labels)))
    trainer = Trainer(network, TrainingConfig(optimiser="soap", averaging=0.5))
    inputs = np.float32(rng.normal(size=(3, 8, 16)))
    batches = inputs, np.ones_like(inputs)
    learning_rates = np.full(3, 0.1)
    initial_state = trainer.get_state(model)
    state = trainer.advance(initial_state, batches, learning_rates)
    loaded_state = trainer.from_arrays(trainer.to_arrays(state), initial_state)
    keras.tree.map_structure(
        np.testing.assert_array_equal,
        trainer.advance(loaded_state, batches, learning_rates),
        trainer.advance(state, batches, learning_rates),
    )

    biases, kernels = map(np.asarray, state.averages)
    assert not np.allclose(kernels, state.weights[1], atol=1e-3)
    expected = (inputs[0] @ kernels[0] + biases[:16]) @ kernels[1] + biases[16:]
    np.testing.assert_allclose(trainer.predict(state, inputs[0]), expected, atol=1e-5)
    trainer.assign_weights(state, model)
    np.testing.assert_allclose(model(inputs[0]), expected, atol=1e-5)
