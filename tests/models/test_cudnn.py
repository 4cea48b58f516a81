"""Keras's cuDNN code path, run on a CPU.

Only the cuDNN kernel is replaced, so Keras's input checks and its weight packing run unmodified.
"""

import importlib

import numpy as np
import polars as pl
import pytest
from support import TINY_OPTIONS

from vent.models import backend, devices
from vent.models.backend import keras
from vent.models.config import TrainingConfig
from vent.models.layers import BidirectionalLSTM
from vent.models.trainer import Network, Trainer, build_seeded_network
from vent.runtime.errors import UserCodeError

needs_tensorflow = pytest.mark.skipif(backend.IS_JAX, reason="JAX has no cuDNN path with a mask")
CV_COMMAND = ["cv", *TINY_OPTIONS[1:], "--folds=2", "--epochs=1", "--name=a"]
LEFT_PADDED_BLOCK_SOURCE = """\
import keras
def block(x, present, recipe):
    lstm = keras.layers.LSTM(recipe.width, return_sequences=True)
    return lstm(x, mask=keras.ops.flip(present, 1))
"""


def emulate_cudnn_lstm(*, input, input_h, input_c, params, sequence_lengths, time_major, **_):
    """Compute CudnnRNNV3 for (batch, steps, inputs) on a CPU. XLA cannot compile this either."""
    import tensorflow as tf

    assert not time_major
    input_size = input.shape[-1]
    units = input_h.shape[-1]
    parameter_counts = [4 * units * row_count for row_count in (input_size, units, 2)]
    kernel, recurrent_kernel, biases = tf.split(params, parameter_counts)
    gate_order = [0, 2, 1, 3]  # BlockLSTM has the candidate before the forget gate.
    weights = tf.concat(
        [tf.reshape(matrix, (4, units, -1)) for matrix in (kernel, recurrent_kernel)], -1
    )
    bias = tf.reduce_sum(tf.reshape(biases, (2, 4, units)), 0)
    result = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(input, tf.int64)[1],
        x=tf.transpose(input, (1, 0, 2)),
        cs_prev=input_c[:, 0],
        h_prev=input_h[:, 0],
        w=tf.transpose(tf.reshape(tf.gather(weights, gate_order), (4 * units, input_size + units))),
        b=tf.reshape(tf.gather(bias, gate_order), [4 * units]),
        **dict.fromkeys(("wci", "wcf", "wco"), tf.zeros(units)),
        forget_bias=0,
        cell_clip=-1,
    )
    hidden_states = tf.transpose(result.h, (1, 0, 2))
    cell_states = tf.transpose(result.cs, (1, 0, 2))
    final_states = [
        tf.gather(states, sequence_lengths[:, None] - 1, batch_dims=1)
        for states in (hidden_states, cell_states)
    ]
    step_mask = tf.sequence_mask(sequence_lengths, tf.shape(input)[1], hidden_states.dtype)
    return hidden_states * step_mask[..., None], *final_states, None, None


@pytest.fixture
def cudnn_calls(monkeypatch, uncached_graphs):
    """Enable the cuDNN path. On TensorFlow, the returned list has one item per traced call."""
    calls = []
    rnn_module = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")
    monkeypatch.setattr(rnn_module, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(backend, "IS_ACCELERATED", True)
    monkeypatch.setattr(devices, "IS_ACCELERATED", False)  # Operations still run on the CPU.

    def record_call(*, rnn_mode, **arguments):
        assert rnn_mode == "lstm"
        calls.append(rnn_mode)
        return emulate_cudnn_lstm(**arguments)

    if not backend.IS_JAX:
        monkeypatch.setattr(backend.tf.raw_ops, "CudnnRNNV3", record_call)
    return calls


@pytest.fixture
def ragged_project(project):
    """A project with a partial last batch per fold, and a fully unscored sequence per table."""
    project.run("simulate", "--train", 22, "--test", 4)
    is_first_sequence = pl.col("breath_id") == pl.col("breath_id").first()
    for path in ("data/train.csv", "data/test.csv"):
        project.update_table(path, u_out=pl.when(is_first_sequence).then(1).otherwise("u_out"))
    return project


@needs_tensorflow
def test_the_init_recipe_trains_with_cudnn_and_predicts_the_same_without_it(
    ragged_project, cudnn_calls, monkeypatch
):
    ragged_project.run("init")
    options = ["--recipe=mine.toml", "--set=match_inputs=false"]
    assert ragged_project.run_json(*CV_COMMAND, *options)["finished"]
    assert cudnn_calls
    ragged_project.run("ensemble", "a", "--no-match")
    monkeypatch.undo()
    ragged_project.run("predict", "a", "data/test.csv", "--no-match", "--out=cpu.csv")
    expected = ragged_project.read_table("submission.csv")
    np.testing.assert_allclose(ragged_project.read_table("cpu.csv"), expected, atol=0.071)


@needs_tensorflow
def test_the_large_preset_trains_with_cudnn(ragged_project, cudnn_calls):
    """This covers the built-in LSTM layers, in both stages."""
    result = ragged_project.run_json(*CV_COMMAND, "--preset=large")
    assert result["finished"]
    assert np.isfinite(result["mae"])
    assert cudnn_calls


@needs_tensorflow
@pytest.mark.usefixtures("cudnn_calls")
def test_a_mask_that_cudnn_rejects_is_reported_with_the_keras_message(ragged_project):
    (ragged_project / "mine.py").write_text(LEFT_PADDED_BLOCK_SOURCE)
    error = ragged_project.run_expecting_error(
        *CV_COMMAND, "--preset=small", "--no-match", "--set=block=mine.py:block"
    )
    assert isinstance(error, UserCodeError)
    assert error.part == "mine.py:block"
    assert "RNN mask that does not correspond to right-padded sequences" in str(error)


@pytest.mark.jax
@pytest.mark.usefixtures("cudnn_calls")
def test_cudnn_is_disabled_under_tensorflow_xla_and_in_jax_bfloat16(batch):
    def build_network():
        features = keras.Input((None, 5))
        present = keras.Input((None,), dtype="bool")
        keras_lstm = keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True))
        outputs = BidirectionalLSTM()(keras_lstm(features), present)
        return Network(keras.Model((features, present), keras.ops.cast(outputs, "float32")), None)

    network = build_seeded_network(build_network, 1, bfloat16=backend.IS_JAX)
    trainer = Trainer(network, TrainingConfig(xla=True))
    predictions = trainer.predict(trainer.get_state(network.model), batch.inputs)
    assert predictions.shape == (4, 6, 4)
    assert 0 < np.abs(predictions).max() < 1
