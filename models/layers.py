"""The Keras layers of the regressor and the couplet model.

Saved models refer to class names, constructor arguments, sublayer attributes and weight names.
"""

import math
from typing import Any

import numpy as np

from vent.models.backend import Tensor, keras, ops, run_lstm

MASKED_LOGIT = -1e9  # Added to an attention logit, this gives the key zero weight.
LINEAR_SIGMAS = 5  # A Gaussian signal is beyond this, and so distorted, at one step in a million.


class ShapePreservingLayer(keras.layers.Layer):
    """A layer whose output has the shape of its first input. This avoids tracing `call`."""

    def compute_output_spec(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return keras.KerasTensor(x.shape, self.compute_dtype)


@keras.saving.register_keras_serializable("vent")
class Attention(ShapePreservingLayer):
    """Multi-head attention whose keys and values can be cached between calls.

    Every kernel is a square matrix, so that Muon updates them all as one stack.
    """

    def __init__(
        self, heads: int, stride: int = 1, out_initializer: str = "glorot_uniform", **kwargs: Any
    ) -> None:
        """Only every `stride`-th step is a key."""
        super().__init__(**kwargs)
        self.heads = heads
        self.stride = stride
        self.out_initializer = out_initializer

    def build(self, shape: tuple) -> None:
        self.head_size = shape[-1] // self.heads
        self.query = self._create_projection(shape[-1])
        self.key = self._create_projection(shape[-1])
        self.value = self._create_projection(shape[-1])
        self.out = self._create_projection(shape[-1], self.out_initializer)
        for projection in (self.query, self.key, self.value, self.out):
            projection.build(shape)

    def project_keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return two (batch, heads, keys, head_size) tensors for `source`, (batch, keys, width)."""
        return self._split_heads(self.key(source)), self._split_heads(self.value(source))

    def attend(self, x: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor) -> Tensor:
        """Return the attention output for the queries `x`; both are (batch, queries, width).

        `is_visible` is boolean and broadcasts to (batch, queries, keys).
        """
        queries = self._split_heads(self.query(x)) * self.head_size**-0.5
        logits = ops.einsum("bhqd,bhkd->bhqk", queries, keys)
        logits += ops.cast(ops.where(is_visible, 0.0, MASKED_LOGIT), logits.dtype)[:, None]
        # Keras's softmax warns about an axis of size 1.
        weights = ops.ones_like(logits) if logits.shape[-1] == 1 else ops.softmax(logits)
        context = ops.transpose(ops.matmul(weights, values), (0, 2, 1, 3))
        return self.out(ops.reshape(context, ops.shape(x)))

    def call(self, x: Tensor, is_visible: Tensor) -> Tensor:
        source = x if self.stride == 1 else x[:, :: self.stride]
        return self.attend(x, *self.project_keys_and_values(source), is_visible)

    def _create_projection(
        self, width: int, initializer: str = "glorot_uniform"
    ) -> keras.layers.Dense:
        return keras.layers.Dense(width, kernel_initializer=initializer, dtype=self.dtype_policy)

    def _split_heads(self, x: Tensor) -> Tensor:
        batch_size, step_count, _ = ops.shape(x)
        return ops.transpose(
            ops.reshape(x, (batch_size, step_count, self.heads, self.head_size)), (0, 2, 1, 3)
        )


@keras.saving.register_keras_serializable("vent")
class BidirectionalLSTM(ShapePreservingLayer):
    """Equals a masked `Bidirectional(LSTM(width // 2))` on sequences that are padded at the end.

    It needs no mask, because each sequence is reversed within its own length. A mask is slow on a
    CPU, and prevents JAX from using cuDNN.
    """

    def build(self, shape: tuple) -> None:
        backward_units = shape[-1] // 2
        forward_units = shape[-1] - backward_units
        options = {"return_sequences": True, "dtype": self.dtype_policy}
        self.forwards = keras.layers.LSTM(forward_units, **options)
        self.backwards = keras.layers.LSTM(backward_units, **options)
        self.forwards.build(shape)
        self.backwards.build(shape)

    def call(self, x: Tensor, present: Tensor) -> Tensor:
        """`x` is (batch, steps, width), and `present` is (batch, steps)."""
        batch_size, step_count = ops.shape(present)
        lengths = ops.sum(ops.cast(present, "int32"), axis=1, keepdims=True)
        reversed_steps = ops.mod(lengths - 1 - ops.arange(step_count, dtype="int32"), step_count)
        row_offsets = step_count * ops.expand_dims(ops.arange(batch_size, dtype="int32"), 1)
        row_indices = reversed_steps + row_offsets

        def reverse_steps(values: Tensor) -> Tensor:
            return ops.take(ops.reshape(values, (-1, values.shape[-1])), row_indices, axis=0)

        backward_output = reverse_steps(run_lstm(self.backwards, reverse_steps(x)))
        return ops.concatenate([run_lstm(self.forwards, x), backward_output], axis=-1)


@keras.saving.register_keras_serializable("vent")
class FeedForward(ShapePreservingLayer):
    """The position-wise feed-forward layer."""

    def __init__(self, units: int, activation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = activation

    def build(self, shape: tuple) -> None:
        self.expand = keras.layers.Dense(self.units, self.activation, dtype=self.dtype_policy)
        self.project = keras.layers.Dense(shape[-1], dtype=self.dtype_policy)
        self.expand.build(shape)
        self.project.build((*shape[:-1], self.units))

    def call(self, x: Tensor) -> Tensor:
        return self.project(self.expand(x))


@keras.saving.register_keras_serializable("vent")
class GatedFeedForward(ShapePreservingLayer):
    """A position-wise feed-forward layer with a multiplicative gate (SwiGLU)."""

    def __init__(self, units: int, out_initializer: str = "glorot_uniform", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.out_initializer = out_initializer

    def build(self, shape: tuple) -> None:
        self.gate = keras.layers.Dense(self.units, "silu", dtype=self.dtype_policy)
        self.expand = keras.layers.Dense(self.units, dtype=self.dtype_policy)
        self.project = keras.layers.Dense(
            shape[-1], kernel_initializer=self.out_initializer, dtype=self.dtype_policy
        )
        self.gate.build(shape)
        self.expand.build(shape)
        self.project.build((*shape[:-1], self.units))

    def call(self, x: Tensor) -> Tensor:
        return self.project(self.gate(x) * self.expand(x))


@keras.saving.register_keras_serializable("vent")
class ForwardLSTM(ShapePreservingLayer):
    """A unidirectional LSTM with as many units as input channels, run by a fused kernel."""

    def build(self, shape: tuple) -> None:
        self.lstm = keras.layers.LSTM(shape[-1], return_sequences=True, dtype=self.dtype_policy)
        self.lstm.build(shape)

    def call(self, x: Tensor) -> Tensor:
        return run_lstm(self.lstm, x)


@keras.saving.register_keras_serializable("vent")
class CausalMask(keras.layers.Layer):
    """Maps `present`, (batch, steps), to a causal attention mask, (batch, steps, keys)."""

    def __init__(self, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    def call(self, present: Tensor) -> Tensor:
        step_indices = ops.arange(ops.shape(present)[1])
        is_past = step_indices[None, :: self.stride] <= step_indices[:, None]
        return ops.logical_and(present[:, None, :: self.stride], is_past[None])

    def compute_output_spec(self, present: Tensor) -> Tensor:
        batch_size, step_count = present.shape
        key_count = None if step_count is None else math.ceil(step_count / self.stride)
        return keras.KerasTensor((batch_size, step_count, key_count), "bool")


@keras.saving.register_keras_serializable("vent")
class Neighbours(keras.layers.Layer):
    """Concatenates the channels of a zero-padded sliding window around each step.

    A Dense layer after it is a convolution. Conv1D's gradient is up to 90 times slower on a CPU.
    """

    def __init__(self, before: int, after: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.before = before
        self.after = after

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape[:2], (self.before + 1 + self.after) * shape[2])

    def call(self, x: Tensor) -> Tensor:
        batch_size, step_count, channel_count = ops.shape(x)
        window_size = self.before + 1 + self.after
        padded = ops.pad(x, ((0, 0), (self.before, self.after), (0, 0)))
        step_indices = ops.arange(step_count)[:, None] + ops.arange(window_size)
        windows = ops.take(padded, step_indices, axis=1)
        return ops.reshape(windows, (batch_size, step_count, window_size * channel_count))


@keras.saving.register_keras_serializable("vent")
class Clip(ShapePreservingLayer):
    """Clips each channel to a range. The bounds are weights, as each fold has its own."""

    def build(self, shape: tuple) -> None:
        max_float = float(np.finfo(np.float32).max)
        lower_bound = keras.initializers.Constant(-max_float)
        upper_bound = keras.initializers.Constant(max_float)
        self.minimum = self.add_weight(shape[-1:], lower_bound, trainable=False, name="minimum")
        self.maximum = self.add_weight(shape[-1:], upper_bound, trainable=False, name="maximum")

    def call(self, x: Tensor) -> Tensor:
        return ops.minimum(ops.maximum(x, self.minimum), self.maximum)


@keras.saving.register_keras_serializable("vent")
class CompressTails(ShapePreservingLayer):
    """The identity within LINEAR_SIGMAS of 0, and logarithmic outside that range."""

    def call(self, x: Tensor) -> Tensor:
        linear_part = ops.clip(x, -LINEAR_SIGMAS, LINEAR_SIGMAS)
        return linear_part + ops.sign(x) * ops.log1p(ops.abs(x - linear_part))


@keras.saving.register_keras_serializable("vent")
class Unscale(keras.layers.Layer):
    """Converts standardized outputs to the targets' units.

    The centers and scales are weights, because each fold fits them on its own training labels.
    """

    def build(self, shape: tuple) -> None:
        self.centre = self.add_weight(shape[-1:], "zeros", trainable=False, name="centre")
        self.spread = self.add_weight(shape[-1:], "ones", trainable=False, name="spread")

    def call(self, x: Tensor) -> Tensor:
        return x * self.spread + self.centre
