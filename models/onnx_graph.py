"""Converts the networks of a blend to one ONNX graph. This imports TensorFlow and tf2onnx."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx

from vent.models.backend import IS_JAX, Tensor, keras, use_block_lstm
from vent.models.keras_estimator.engine import Engine, KerasModel
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.runtime.errors import ExportError, PlatformError
from vent.tables.output_layout import OutputLayout

if IS_JAX:
    raise PlatformError("ONNX export needs KERAS_BACKEND=tensorflow, which opens any run.")

import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

INPUT_NAME = "features"
OUTPUT_NAME = "predictions"
OPSET = 18  # onnxruntime has supported it since version 1.14.
ONNX_GATE_ORDER = [0, 3, 2, 1]  # ONNX's input, output, forget and cell gates among BlockLSTM's
BLOCK_LSTM_HIDDEN_OUTPUT = 6  # the index of `h` among the operation's outputs


@dataclass(frozen=True)
class FeatureSource:
    """How the graph derives one feature from a column of its input, in which NaN is empty."""

    column_index: int
    center: float = 0.0
    scale: float = 1.0
    is_empty_flag: bool = False  # If so, the feature is 1 where the column is empty, and else 0.


@dataclass(frozen=True)
class GraphMember:
    """One run of the blend."""

    name: str
    recipe: KerasRecipe
    sources: list[FeatureSource]  # of each feature
    engine: Engine
    models: list[KerasModel]


def build_onnx_model(
    members: Sequence[GraphMember],
    weights: Sequence[float] | None,
    column_count: int,
    layout: OutputLayout,
) -> onnx.ModelProto:
    """Return the graph from (sequences, steps, column_count) to (sequences, steps, layout.width).

    Both are float64, as float32 would lose the variation of a column with a large offset.
    `weights` are those of the members in a mean, or None for the median.
    """

    @tf.function(autograph=False)
    def predict(columns: Tensor) -> dict[str, Tensor]:
        averages = []
        for index, member in enumerate(members):
            with tf.name_scope(f"member{index}"):
                predictions = _predict_member(member, columns)
            model_weights = None if weights is None else np.ones(len(predictions))
            averages.append(_blend(predictions, model_weights))
        return {OUTPUT_NAME: _normalize_probabilities(_blend(averages, weights), layout)}

    signature = [tf.TensorSpec((None, None, column_count), tf.float64, INPUT_NAME)]
    with use_block_lstm(), _silence_converter():
        try:
            model, _ = tf2onnx.convert.from_function(predict, signature, opset=OPSET)
        except (ValueError, NotImplementedError) as error:
            names = ", ".join(member.name for member in members)
            cause = " ".join(str(error).split())
            raise ExportError(f"A network of {names} does not convert to ONNX: {cause}") from error
    _require_standard_operators(model.graph, members)
    for values, width in ((model.graph.input, column_count), (model.graph.output, layout.width)):
        shape: list[str | int] = ["sequences", "steps", width]
        values[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.DOUBLE, shape))
    return model


def _predict_member(member: GraphMember, columns: Tensor) -> list[Tensor]:
    """Return each model's (sequences, steps, prediction columns), by `tile_windows`'s windows."""
    features = _encode_features(member.sources, columns)
    recipe = member.recipe
    sequence_count, step_count = tf.shape(columns)[0], tf.shape(columns)[1]
    stride = recipe.window - (recipe.context if recipe.causal else 2 * recipe.context)
    window_count = 1 + (tf.maximum(step_count - recipe.window, 0) + stride - 1) // stride
    length = recipe.fixed_length or tf.minimum(step_count, recipe.window)

    step_indices = stride * tf.range(window_count)[:, None] + tf.range(length)
    present = tf.tile(step_indices < step_count, (sequence_count, 1))
    windows = tf.gather(features, tf.minimum(step_indices, step_count - 1), axis=1)
    windows = tf.reshape(windows, (-1, length, len(member.sources)))

    steps = tf.range(step_count)
    window_indices = tf.minimum(tf.maximum(steps - recipe.context, 0) // stride, window_count - 1)
    output_indices = steps + window_indices * (length - stride)
    predictions = []
    for model in member.models:
        outputs = _run_model(member.engine, model, windows, present)
        outputs = tf.reshape(outputs, (sequence_count, window_count * length, -1))
        predictions.append(tf.gather(outputs, output_indices, axis=1))
    return predictions


def _run_model(engine: Engine, model: KerasModel, features: Tensor, present: Tensor) -> Tensor:
    """Return the float64 predictions of the first stage, which reads no side input."""
    network = engine.template
    inputs = [features, present]
    for side_input in network.model.inputs[2:]:
        inputs.append(tf.zeros(tf.concat([tf.shape(present), side_input.shape[-1:]], axis=0)))
    with tf.init_scope():
        values = engine.get_variable_values(model)
    with keras.StatelessScope(list(zip(network.model.variables, values, strict=True))):
        outputs = network.model(tuple(inputs), training=False)
    read = network.read_first_stage or network.read_predictions
    return model.decode(tf.cast(read(outputs), tf.float64), tf.experimental.numpy)


def _encode_features(sources: list[FeatureSource], columns: Tensor) -> Tensor:
    """Return the (sequences, steps, features) float32 input of a network."""
    values = tf.gather(columns, [source.column_index for source in sources], axis=2)
    is_empty = tf.not_equal(values, values)
    centers = np.array([source.center for source in sources])
    scales = np.array([source.scale for source in sources])
    scaled_values = tf.where(is_empty, 0.0, tf.cast((values - centers) / scales, tf.float32))
    flag_mask = [source.is_empty_flag for source in sources]
    return tf.where(flag_mask, tf.cast(is_empty, tf.float32), scaled_values)


def _blend(members: list[Tensor], weights: Sequence[float] | np.ndarray | None) -> Tensor:
    """Return the weighted mean of `members`, or without weights their median."""
    if len(members) == 1:
        return members[0]
    stacked = tf.stack(members, axis=-1)
    if weights is not None:
        return tf.reduce_sum(stacked * (np.array(weights) / np.sum(weights)), axis=-1)
    descending = tf.math.top_k(stacked, len(members)).values
    return (descending[..., (len(members) - 1) // 2] + descending[..., len(members) // 2]) / 2


def _normalize_probabilities(predictions: Tensor, layout: OutputLayout) -> Tensor:
    if not layout.class_slices:
        return predictions
    blocks = []
    for columns in layout.slices:
        block = predictions[..., columns]
        if columns in layout.class_slices:
            block /= tf.reduce_sum(block, axis=-1, keepdims=True)
        blocks.append(block)
    return tf.concat(blocks, axis=-1)


@contextmanager
def _silence_converter() -> Iterator[None]:
    """Suppress tf2onnx's logs. It logs each operation that it cannot convert, and continues."""
    logger = logging.getLogger("tf2onnx")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def _require_standard_operators(graph: onnx.GraphProto, members: Sequence[GraphMember]) -> None:
    """Raise `ExportError` for the first node that is still a TensorFlow operation."""
    for node in graph.node:
        if not onnx.defs.has(node.op_type):
            scope, _, path = node.name.partition("/")
            member = {f"member{index}": item for index, item in enumerate(members)}.get(scope)
            owner = f"run {member.name}" if member else "a network"
            raise ExportError(
                f"The operation {node.op_type} of {owner}, at {path}, does not convert to ONNX.",
                run_name=member.name if member else None,
            )


@tf_op("Erfc")
class _ErfcConverter:
    """Converts the complementary error function, by which TensorFlow computes GELU."""

    @classmethod
    def version_9(cls, graph: tf2onnx.graph.Graph, node: tf2onnx.graph.Node, **_: object) -> None:
        one = graph.make_const(tf2onnx.utils.make_name(node.name), np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


@tf_op("BlockLSTM")
class _BlockLstmConverter:
    """Converts the operation of `run_lstm`, which has a zero initial state and no peepholes."""

    @classmethod
    def version_7(cls, graph: tf2onnx.graph.Graph, node: tf2onnx.graph.Node, **_: object) -> None:
        def add_constant(values: np.ndarray) -> str:
            return graph.make_const(tf2onnx.utils.make_name(node.name), values).output[0]

        def read_gates(input_index: int) -> np.ndarray:
            values = node.inputs[input_index].get_tensor_value(as_list=False).T
            gates = np.split(values, 4)
            return np.concatenate([gates[index] for index in ONNX_GATE_ORDER])[None]

        kernel, bias = read_gates(4), read_gates(8)
        units = bias.shape[1] // 4
        weights = kernel[..., :-units], kernel[..., -units:], np.hstack([bias, np.zeros_like(bias)])
        inputs = [node.input[1], *map(add_constant, weights)]
        lstm = graph.make_node("LSTM", inputs, {"hidden_size": units})
        direction_axis = add_constant(np.array([1], np.int64))
        hidden = graph.make_node("Squeeze", [lstm.output[0], direction_axis])
        graph.replace_all_inputs(node.output[BLOCK_LSTM_HIDDEN_OUTPUT], hidden.output[0])
        graph.remove_node(node.name)
