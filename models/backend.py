"""The operations that Keras does not abstract: compilation, gradients, devices and threads.

All other code uses `keras.ops`, and so runs on both TensorFlow and JAX. Import `keras` and `ops`
from this module, which loads them with vent's settings and without their startup logs.
"""

import contextlib
import contextvars
import functools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vent.models.startup import configure_keras_import, suppress_startup_logs
from vent.runtime.errors import PlatformError

BACKENDS = ("tensorflow", "jax")  # The first is the default.


def _validate_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise PlatformError(f"Set KERAS_BACKEND to {' or '.join(BACKENDS)}, not {backend}.")


_validate_backend(os.environ.get("KERAS_BACKEND") or BACKENDS[0])
with configure_keras_import():
    try:
        import keras
        from keras import ops
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise PlatformError(
            f"Training and predicting need {package}, which is not installed. "
            f"Run `pip install {package}`.",
            package=package,
        ) from None

    _validate_backend(keras.backend.backend())  # keras.json can also select the backend.
    IS_JAX = keras.backend.backend() == "jax"
    if IS_JAX:
        import jax

        IS_ACCELERATED = jax.default_backend() != "cpu"
        # Even on JAX, a shape that is not a tuple makes Keras import TensorFlow. Trigger that
        # import here, where its logs are suppressed.
        keras.KerasTensor([1])
    else:
        import tensorflow as tf

        IS_ACCELERATED = bool(tf.config.list_physical_devices("GPU"))

__all__ = ["Tensor", "keras", "ops"]
Tensor = Any
_is_block_lstm_forced = contextvars.ContextVar("is_block_lstm_forced", default=False)


@contextlib.contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Re-raise the backend's out-of-memory errors as `MemoryError`."""
    try:
        yield
    except Exception as error:
        if re.search("ResourceExhausted|RESOURCE_EXHAUSTED", repr(error)):
            raise MemoryError from error
        raise


def set_thread_count(thread_count: int) -> None:
    """Set the threads per operation. This has no effect after TensorFlow's first operation."""
    if not IS_JAX:
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(thread_count)


@contextlib.contextmanager
def use_exact_matmuls() -> Iterator[None]:
    """Multiply matrices in full float32 precision. TPUs and recent GPUs default to 3 digits.

    On JAX this applies to code traced within the context, which must include the gradient. On
    TensorFlow the setting is process-wide.
    """
    if IS_ACCELERATED and not IS_JAX:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    with jax.default_matmul_precision("highest") if IS_JAX else contextlib.nullcontext():
        yield


def silence_masked_recurrence() -> None:
    """Suppress two spurious warnings that any recurrent layer with a `mask` triggers."""
    # Keras 3.16 warns that the layer "does not support masking", and then applies the mask.
    layer_types = "Bidirectional|GRU|LSTM|RNN|SimpleRNN"
    warnings.filterwarnings("ignore", rf"Layer .* \(of type ({layer_types})\) was passed .* a mask")
    if not IS_JAX:
        _trigger_mask_transpose_log()


@functools.cache
def _trigger_mask_transpose_log() -> None:
    """oneDNN logs a harmless error when a process first transposes a mask. Trigger it silently."""
    with suppress_startup_logs():
        tf.function(lambda mask: tf.transpose(mask), autograph=False)(np.ones((2, 3), bool))


def compute_loss_and_gradients(
    objective: Callable, weights: list[Tensor]
) -> tuple[Tensor, Any, list]:
    """Return `(loss, auxiliary, gradients)` for `objective(weights) -> (loss, auxiliary)`."""
    if IS_JAX:
        (loss, auxiliary), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
        return loss, auxiliary, gradients
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        loss, auxiliary = objective(weights)
    return loss, auxiliary, tape.gradient(loss, weights, unconnected_gradients="zero")


class CompiledFunction:
    """`function(static_args, *dynamic_args)`, compiled to a thread-safe graph.

    Each argument is a nested structure of arrays. Those in `static_args` have constant shapes. In
    `dynamic_args`, TensorFlow fixes only the last axis of a float array of rank 2 or more, so one
    trace serves all batch sizes and lengths. JAX compiles once per shape.
    """

    def __init__(self, function: Callable, *, xla: bool = False) -> None:
        if IS_JAX:
            self._function: Any = jax.jit(function)
        else:
            self._function = tf.function(function, autograph=False, jit_compile=xla)
        self._graph: Any = None
        self._is_optimized = False
        self._lock = threading.RLock()

    def trace(self, static_args: Any, *dynamic_args: Any) -> None:
        """Build TensorFlow's graph for arguments like these, unless it is already built."""
        with self._lock:
            if not IS_JAX and self._graph is None:
                self._graph = self._function.get_concrete_function(
                    tf.nest.map_structure(_build_static_spec, static_args),
                    *tf.nest.map_structure(_build_dynamic_spec, dynamic_args),
                )

    def __call__(self, *args: Any) -> Any:
        if IS_JAX:
            return self._function(*args)
        tensors = tf.nest.map_structure(tf.convert_to_tensor, args)
        with self._lock:
            if not self._is_optimized:
                self.trace(*args)
                self._is_optimized = True
                # The first call optimizes the graph. Outside the lock, every thread would do so.
                return self._graph(*tensors)
        return self._graph(*tensors)


def _build_static_spec(array: Tensor) -> "tf.TensorSpec":
    return tf.TensorSpec(list(array.shape), tf.as_dtype(array.dtype))


def _build_dynamic_spec(array: Tensor) -> "tf.TensorSpec":
    dtype = tf.as_dtype(array.dtype)
    shape = [None] * len(array.shape)
    if dtype.is_floating and len(shape) > 1:
        shape[-1] = array.shape[-1]
    return tf.TensorSpec(shape, dtype)


def disable_unusable_cudnn(model: keras.Model, *, xla: bool) -> None:
    """Disable cuDNN in each recurrent layer of `model` for which its kernel would fail.

    TensorFlow's XLA cannot compile cuDNN's kernels. JAX's cuDNN LSTM rejects bfloat16, but only
    while compiling, which is too late for Keras's own fallback.
    """
    for layer in model._flatten_layers():  # Keras has no public list of nested layers.
        if not hasattr(layer, "use_cudnn"):
            continue
        is_unsupported = layer.compute_dtype != "float32" if IS_JAX else xla
        if is_unsupported:
            layer.use_cudnn = False


def run_lstm(layer: keras.layers.LSTM, x: Tensor) -> Tensor:
    """Return `layer(x)`, for an LSTM with Keras's defaults and `return_sequences=True`.

    Keras uses cuDNN's fused kernel on a GPU. This also uses TensorFlow's fused kernel on a CPU.
    """
    if not _can_use_block_lstm(layer):
        return layer(x)
    initial_state = tf.zeros((tf.shape(x)[0], layer.cell.units))
    outputs = _run_block_lstm(layer.cell, x, initial_state, initial_state)
    return tf.transpose(outputs.h, (1, 0, 2))


def advance_lstm(
    layer: keras.layers.LSTM, x: Tensor, state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Return the outputs of `run_lstm` from `state`, and the new state: [hidden, cell]."""
    if not _can_use_block_lstm(layer):
        return layer.inner_loop(x, state, mask=None)[1:]
    outputs = _run_block_lstm(layer.cell, x, *state)
    return tf.transpose(outputs.h, (1, 0, 2)), [outputs.h[-1], outputs.cs[-1]]


@contextlib.contextmanager
def use_block_lstm() -> Iterator[None]:
    """Make `run_lstm` trace TensorFlow's fused CPU kernel within this context, on any device."""
    token = _is_block_lstm_forced.set(True)
    try:
        yield
    finally:
        _is_block_lstm_forced.reset(token)


def _can_use_block_lstm(layer: keras.layers.LSTM) -> bool:
    if IS_JAX or layer.compute_dtype != "float32":
        return False
    # XLA can compile neither fused kernel, so `use_cudnn` disables both.
    return _is_block_lstm_forced.get() or (bool(layer.use_cudnn) and not IS_ACCELERATED)


def _run_block_lstm(
    cell: keras.layers.LSTMCell, x: Tensor, hidden_state: Tensor, cell_state: Tensor
) -> Any:
    """Return the operation's outputs for (batch, steps, inputs) `x`, each (steps, batch, units)."""

    def reorder_gates(weights: Tensor) -> Tensor:
        # BlockLSTMV2 uses Keras's gate order, but its gradient wrongly assumes BlockLSTM's.
        input_gate, forget_gate, candidate, output_gate = tf.split(weights, 4, axis=-1)
        return tf.concat([input_gate, candidate, forget_gate, output_gate], axis=-1)

    peephole_weights = tf.zeros(cell.units)
    return tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(x, tf.int64)[1],
        x=tf.transpose(x, (1, 0, 2)),
        cs_prev=cell_state,
        h_prev=hidden_state,
        w=reorder_gates(tf.concat([cell.kernel, cell.recurrent_kernel], axis=0)),
        b=reorder_gates(cell.bias),
        wci=peephole_weights,
        wcf=peephole_weights,
        wco=peephole_weights,
        forget_bias=0,
        cell_clip=-1,
    )


def create_device_gather(columns: list[np.ndarray]) -> Callable[[np.ndarray], Tensor] | None:
    """Copy `columns` to the accelerator, and return a function that gathers rows from them.

    It maps row indices of shape (...) to float32 (..., columns). Return None without an
    accelerator, because a CPU reads the memory-mapped columns directly.
    """
    if not IS_ACCELERATED:
        return None
    device_table = ops.convert_to_tensor(np.stack(columns, -1, dtype=np.float32))
    return lambda rows: ops.take(device_table, rows, axis=0)
