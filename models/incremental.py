"""Continues a causal network's pass over a window from a state, instead of from its first step.

The network's own layers run on the new steps alone. The few that read earlier steps also get
those from the state, so the time of a step does not depend on its position in the window.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from vent.features.batches import PREDICTION_BATCH_STEP_COUNT, Batches
from vent.models import layers
from vent.models.backend import (
    CompiledFunction,
    Tensor,
    advance_lstm,
    keras,
    ops,
    use_exact_matmuls,
)
from vent.models.trainer import Network

MAX_BATCH_SIZE = 256  # bounds the memory of a call, since a state has the size of a whole window
# Each output step of these layers depends only on the same input step.
POSITIONWISE_LAYERS = (
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.InputLayer,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
    keras.layers.Rescaling,
    layers.Clip,
    layers.CompressTails,
    layers.FeedForward,
    layers.GatedFeedForward,
    layers.Unscale,
)


def supports_incremental(model: keras.Model) -> bool:
    """Return whether `IncrementalNetwork` handles each layer of a causal, built-in network."""
    supported_types = {*POSITIONWISE_LAYERS, *ADVANCE_FUNCTIONS, layers.CausalMask}
    return all(
        type(layer) in supported_types and layer.compute_dtype == "float32"
        for layer in model.layers
    )


class IncrementalNetwork:
    """Runs all the models of one network in one compiled call.

    A sequence's state is one float32 vector, which is 0 at the start of a window.
    """

    def __init__(
        self, network: Network, variable_values: Sequence[list[np.ndarray]], window: int
    ) -> None:
        """`variable_values` has the values of `network.model.variables` for each model."""
        self._network = network
        self._variable_values = variable_values
        self._state_shapes = {
            layer.name: _get_state_shape(layer, window)
            for layer in network.model.layers
            if type(layer) in ADVANCE_FUNCTIONS
        }
        self._state_sizes = [math.prod(shape) for shape in self._state_shapes.values()]
        self._state_size = len(variable_values) * sum(self._state_sizes)
        self._compiled_advance = CompiledFunction(self._advance_models)

    def predict(
        self, batches: Batches, rows: np.ndarray, states: list[np.ndarray | None]
    ) -> tuple[np.ndarray, list[np.ndarray | None]]:
        """Return `Estimator.predict_next`, with the outputs not yet decoded."""
        starts = batches.features.starts
        windows = batches.build_prediction_windows(rows)
        sequence_indices = windows["sequence"]
        # A sequence's first window continues from its state, and each later one starts anew.
        earlier_counts = rows[np.searchsorted(rows, starts[:-1])] - starts[:-1]
        is_first = windows["start_row"] == starts[sequence_indices]
        start_positions = np.where(is_first, earlier_counts[sequence_indices], 0)
        step_counts = windows["length"] - start_positions
        is_last = windows["start_row"] + windows["length"] == starts[sequence_indices + 1]

        initial_state = np.zeros(self._state_size, np.float32)
        new_states = list(states)
        output_rows = []
        output_blocks = []
        for indices in _iter_equal_length_batches(step_counts):
            positions = start_positions[indices, None] + np.arange(step_counts[indices[0]])
            step_rows = windows["start_row"][indices, None] + positions
            batch_states = [
                states[sequence_indices[index]] if start_positions[index] else initial_state
                for index in indices
            ]
            results = self._compiled_advance(
                (),
                batches.get_features(step_rows),
                positions.astype(np.int32),
                np.stack(batch_states),
            )
            outputs, final_states = map(ops.convert_to_numpy, results)
            output_mask = positions >= windows["output_start"][indices, None]
            output_rows.append(step_rows[output_mask])
            output_blocks.append(outputs[:, output_mask])
            for index, state in zip(indices, final_states, strict=True):
                if is_last[index]:
                    new_states[sequence_indices[index]] = state.copy()
        row_order = np.argsort(np.concatenate(output_rows))
        return np.concatenate(output_blocks, axis=1)[:, row_order], new_states

    def _advance_models(
        self, _: tuple, features: Tensor, positions: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (models, sequences, steps, outputs) outputs, and the new states.

        Args:
            features: (sequences, steps, features), the next steps of each sequence.
            positions: (sequences, steps), the index of each step within its window.
            states: (sequences, state size).
        """
        model_count = len(self._variable_values)
        split_points = list(accumulate(self._state_sizes * model_count))[:-1]
        flat_states = iter(ops.split(states, split_points, axis=1))
        outputs = []
        new_states = []
        for values in self._variable_values:
            layer_states = {
                name: ops.reshape(next(flat_states), (-1, *shape))
                for name, shape in self._state_shapes.items()
            }
            mapping = list(zip(self._network.model.variables, values, strict=True))
            with keras.StatelessScope(mapping), use_exact_matmuls():
                outputs.append(self._advance_model(features, positions, layer_states))
            for state, size in zip(layer_states.values(), self._state_sizes, strict=True):
                new_states.append(ops.reshape(state, (-1, size)))
        return ops.stack(outputs), ops.concatenate(new_states, axis=1)

    def _advance_model(
        self, features: Tensor, positions: Tensor, layer_states: dict[str, Tensor]
    ) -> Tensor:
        """Return one model's outputs, and update `layer_states`."""

        def advance_layer(layer: keras.Layer, x: Tensor, *_: Any, **__: Any) -> Tensor:
            advance = ADVANCE_FUNCTIONS[type(layer)]
            output, layer_states[layer.name] = advance(
                layer, x, positions, layer_states[layer.name]
            )
            return output

        def select_function(operation: keras.Operation) -> Callable:
            if type(operation) in ADVANCE_FUNCTIONS:
                return functools.partial(advance_layer, operation)
            return operation

        present = ops.ones_like(positions, "bool")
        # Keras has no public way to run a functional model with some of its layers replaced.
        outputs = self._network.model._run_through_graph((features, present), select_function)
        return self._network.read_predictions(outputs)


def _iter_equal_length_batches(step_counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield indices of windows with equal `step_counts`, as padding would enter their states."""
    for step_count in np.unique(step_counts):
        indices = np.flatnonzero(step_counts == step_count)
        batch_size = np.clip(PREDICTION_BATCH_STEP_COUNT // step_count, 1, MAX_BATCH_SIZE)
        yield from np.split(indices, range(batch_size, len(indices), batch_size))


def _get_state_shape(layer: keras.Layer, window: int) -> tuple[int, int]:
    width = keras.tree.flatten(layer.input)[0].shape[-1]
    if isinstance(layer, layers.Attention):
        return math.ceil(window / layer.stride), width
    if isinstance(layer, layers.Neighbours):
        return layer.before, width
    return 2, width


def _advance_attention(
    layer: layers.Attention, x: Tensor, positions: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The state is the layer's input at each key of the window, and 0 at the future keys."""
    key_positions = np.arange(state.shape[1], dtype=np.int32) * layer.stride
    is_key = ops.equal(key_positions[:, None], positions[:, None, :])
    state += ops.matmul(ops.cast(is_key, x.dtype), x)
    is_visible = ops.less_equal(key_positions, positions[:, :, None])
    return layer.attend(x, *layer.project_keys_and_values(state), is_visible), state


def _advance_forward_lstm(
    layer: layers.ForwardLSTM, x: Tensor, positions: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The state is the hidden state and the cell state."""
    outputs, new_state = advance_lstm(layer.lstm, x, ops.unstack(state, axis=1))
    return outputs, ops.stack(new_state, axis=1)


def _advance_neighbours(
    layer: layers.Neighbours, x: Tensor, positions: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The state is the layer's input at the preceding steps."""
    steps = ops.concatenate([state, x], axis=1)
    return layer(steps)[:, layer.before :], steps[:, -layer.before :]


# For each layer that reads earlier steps: `f(layer, x, positions, state) -> (output, new state)`.
ADVANCE_FUNCTIONS: dict[type, Callable[..., tuple[Tensor, Tensor]]] = {
    layers.Attention: _advance_attention,
    layers.ForwardLSTM: _advance_forward_lstm,
    layers.Neighbours: _advance_neighbours,
}
