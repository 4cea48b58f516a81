"""A network's training step and forward pass, compiled once for all models of one architecture."""

import random
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vent.models import optimizer
from vent.models.backend import (
    IS_JAX,
    CompiledFunction,
    Tensor,
    compute_loss_and_gradients,
    disable_unusable_cudnn,
    keras,
    ops,
    translate_memory_errors,
    use_exact_matmuls,
)
from vent.models.config import TrainingConfig
from vent.models.packing import Packing
from vent.models.weights import NamedArrays, build_weight_names

_BUILD_LOCK = threading.Lock()


@dataclass(frozen=True)
class Network:
    """A Keras model, with its loss and the functions that convert its outputs to predictions."""

    model: keras.Model
    loss: Callable[[Any, Tensor], Tensor]  # from labels and outputs to a scalar
    read_predictions: Callable[[Tensor], Tensor] = lambda outputs: outputs
    adam_only: Sequence[keras.Variable] = ()  # these get neither Muon nor weight decay
    needs_exact_matmuls: bool = False  # whether it needs full float32 precision
    read_first_stage: Callable[[Tensor], Tensor] | None = None  # None if it has one stage


def build_seeded_network(
    network_factory: Callable[[], Network], seed: int, *, bfloat16: bool
) -> Network:
    """Build a network whose initial weights and dropout depend on `seed` alone, in any thread."""
    with _BUILD_LOCK, translate_memory_errors():  # The seed and the dtype policy are global.
        # Layers draw their seeds from `random`. Keras's own seeding would reset numpy's too.
        previous_rng_state = random.getstate()
        previous_policy = keras.config.dtype_policy()
        random.seed(seed)
        keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
        try:
            network = network_factory()
            disable_unusable_cudnn(network.model, xla=False)
            return network
        finally:
            keras.config.set_dtype_policy(previous_policy)
            random.setstate(previous_rng_state)


class State(NamedTuple):
    """The tensors that a training step updates."""

    weights: list[Tensor]  # trainable, packed
    non_trainable: list[Tensor]  # such as the dropout layers' seeds
    moments: list[list[Tensor]]  # the optimizer's state for each packed weight
    steps: Tensor
    loss_sum: Tensor  # stays on the device, so that calls are dispatched asynchronously
    averages: list[Tensor]  # the moving averages of `weights`; empty without `averaging`

    @property
    def model_weights(self) -> list[Tensor]:
        """The packed weights that predict, and that are saved."""
        return self.averages or self.weights


class Trainer:
    """Trains and runs any model that has the template's layers. A batch is `(inputs, labels)`.

    The weights are arguments, so one trace serves every fold, and folds can train in parallel.
    """

    def __init__(self, template: Network, training: TrainingConfig) -> None:
        self.training = training
        self._template = template
        model = template.model
        disable_unusable_cudnn(model, xla=training.xla)
        self._packing = Packing(model.trainable_variables, template.adam_only)
        names = build_weight_names(model.trainable_variables + model.non_trainable_variables)
        trainable_count = len(model.trainable_variables)
        self._trainable_names = names[:trainable_count]
        self._non_trainable_names = names[trainable_count:]
        self._compiled_steps = CompiledFunction(self._run_steps, xla=training.xla)
        self._compiled_forward = CompiledFunction(self._run_forward, xla=training.xla)

    @translate_memory_errors()
    def get_state(self, model: keras.Model) -> State:
        """Return the initial state for `model`, which has the template's layers."""
        weights = self._packing.pack([variable.numpy() for variable in model.trainable_variables])
        non_trainable = [variable.numpy() for variable in model.non_trainable_variables]
        moments = optimizer.create_moments(self.training, weights)
        averages = weights if self.training.averaging else []
        return State(weights, non_trainable, moments, np.int32(0), np.float32(0), averages)

    def assign_weights(self, state: State, model: keras.Model) -> None:
        """Assign the weights of `state` to `model`."""
        variables = model.trainable_variables + model.non_trainable_variables
        values = self._unpack_to_numpy(state.model_weights) + state.non_trainable
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def to_arrays(self, state: State) -> NamedArrays:
        """Return `state` by weight name, under `weights/`, `mean/`, `square/` and `average/`.

        Muon has no `square/`. SOAP's further moments are under `moment/`, by their indices.
        """
        packed_by_prefix = {
            "weights": state.weights,
            "mean": [moments[0] for moments in state.moments],
            # Muon's first moment is a placeholder for unpacking, which is deleted below.
            "square": [moments[1] if len(moments) > 1 else moments[0] for moments in state.moments],
        }
        if state.averages:
            packed_by_prefix["average"] = state.averages
        arrays = {"steps": state.steps, "loss_sum": state.loss_sum}
        for prefix, packed in packed_by_prefix.items():
            for name, value in zip(
                self._trainable_names, self._unpack_to_numpy(packed), strict=True
            ):
                arrays[f"{prefix}/{name}"] = value
        for name in self._list_muon_weight_names(state):
            del arrays[f"square/{name}"]
        for stack_index, moments in enumerate(state.moments):
            for index in range(2, len(moments)):
                arrays[f"moment/{stack_index}/{index}"] = moments[index]
        for name, value in zip(self._non_trainable_names, state.non_trainable, strict=True):
            arrays[f"weights/{name}"] = value
        return {name: ops.convert_to_numpy(value) for name, value in arrays.items()}

    def from_arrays(self, arrays: NamedArrays, reference: State) -> State:
        """Invert `to_arrays`, and return a state with the structure and dtypes of `reference`."""
        if "0" in arrays:  # Format 1 stored the flattened state by index.
            stored_arrays = list(arrays.values())
        else:
            stored_arrays = keras.tree.flatten(self._pack_state(arrays, reference))
        # The backends differ in the dtype of a dropout seed.
        cast_arrays = [
            stored.astype(expected.dtype)
            for stored, expected in zip(stored_arrays, keras.tree.flatten(reference), strict=True)
        ]
        return keras.tree.pack_sequence_as(reference, cast_arrays)

    def get_compilation_key(self, batches: Any) -> object:
        """Return a key that is equal for batches that share a compiled step. XLA's is per shape."""
        if not IS_JAX and not self.training.xla:
            return None
        return tuple(array.shape for array in keras.tree.flatten(batches))

    def trace_steps(self, state: State, batches: Any) -> None:
        """Trace the graph of `advance`, which otherwise does so at its first call."""
        self._compiled_steps.trace(state, batches, np.zeros(1, np.float32))

    @translate_memory_errors()
    def advance(self, state: State, batches: Any, learning_rates: np.ndarray) -> State:
        """Return the state after one step per learning rate. Axis 0 of `batches` is the step."""
        return self._compiled_steps(state, batches, learning_rates.astype(np.float32))

    def predict(self, state: State, inputs: Any) -> np.ndarray:
        return self.predict_stages(state, inputs)[-1]

    @translate_memory_errors()
    def predict_stages(self, state: State, inputs: Any) -> list[np.ndarray]:
        """Return the predictions of each stage of the network, from one forward pass."""
        stages = self._compiled_forward((state.model_weights, state.non_trainable), inputs)
        return list(map(ops.convert_to_numpy, stages))

    def _pack_state(self, arrays: NamedArrays, reference: State) -> State:
        # Muon has no second moment. Its first moment is a placeholder, dropped after packing.
        arrays = dict(arrays)
        for name in self._list_muon_weight_names(reference):
            arrays[f"square/{name}"] = arrays[f"mean/{name}"]

        def pack_arrays(prefix: str) -> list[np.ndarray]:
            values = [arrays[f"{prefix}/{name}"] for name in self._trainable_names]
            return self._packing.pack(values)

        moments = []
        for stack_index, pair in enumerate(
            zip(pack_arrays("mean"), pack_arrays("square"), strict=True)
        ):
            moment_count = len(reference.moments[stack_index])
            further = [arrays[f"moment/{stack_index}/{index}"] for index in range(2, moment_count)]
            moments.append([*pair[:moment_count], *further])
        return State(
            weights=pack_arrays("weights"),
            non_trainable=[arrays[f"weights/{name}"] for name in self._non_trainable_names],
            moments=moments,
            steps=arrays["steps"],
            loss_sum=arrays["loss_sum"],
            averages=pack_arrays("average") if reference.averages else [],
        )

    def _list_muon_weight_names(self, state: State) -> list[str]:
        """Return the names of the weights that Muon trains, which have a single moment."""
        packed_masks = [
            np.broadcast_to(len(moments) == 1, tuple(moments[0].shape)) for moments in state.moments
        ]
        masks = self._packing.unpack(packed_masks, np)
        return [name for name, mask in zip(self._trainable_names, masks, strict=True) if mask.any()]

    def _use_matmul_precision(self) -> AbstractContextManager[None]:
        return use_exact_matmuls() if self._template.needs_exact_matmuls else nullcontext()

    def _unpack_to_numpy(self, packed: list[Tensor]) -> list[np.ndarray]:
        return self._packing.unpack([ops.convert_to_numpy(tensor) for tensor in packed], np)

    def _run_forward(self, variables: tuple[list, list], inputs: Any) -> list[Tensor]:
        readers = [self._template.read_first_stage, self._template.read_predictions]
        with self._use_matmul_precision():
            outputs = self._call_model(*variables, inputs, training=False)[0]
            return [read(outputs) for read in readers if read is not None]

    def _call_model(
        self, weights: list, non_trainable: list, inputs: Any, *, training: bool
    ) -> tuple:
        """Return the outputs, the new non-trainable values and, in training, the layers' losses."""
        unpacked = self._packing.unpack(weights)
        return self._template.model.stateless_call(
            unpacked, non_trainable, inputs, training=training, return_losses=training
        )

    def _run_steps(self, state: State, batches: Any, learning_rates: Tensor) -> State:
        def run_step(index: Tensor, state: State) -> State:
            inputs, labels = keras.tree.map_structure(lambda array: array[index], batches)

            def compute_loss(weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
                outputs, new_non_trainable, layer_losses = self._call_model(
                    weights, state.non_trainable, inputs, training=True
                )
                return sum(layer_losses, self._template.loss(labels, outputs)), new_non_trainable

            with self._use_matmul_precision():
                loss, non_trainable, gradients = compute_loss_and_gradients(
                    compute_loss, state.weights
                )
            step_count = state.steps + 1
            weights, moments = optimizer.apply_gradients(
                self.training,
                state.weights,
                state.moments,
                gradients,
                step_count,
                learning_rates[index],
                loss,
            )
            non_trainable = [ops.convert_to_tensor(value) for value in non_trainable]
            averages = optimizer.average_weights(self.training, state.averages, weights, step_count)
            loss_sum = state.loss_sum + loss
            return State(weights, non_trainable, moments, step_count, loss_sum, averages)

        return ops.fori_loop(0, ops.shape(learning_rates)[0], run_step, state)
