"""Trains and runs the networks of one run, which share one trace. This imports Keras."""

import contextlib
import functools
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from vent.features.batches import Batches
from vent.models import backend
from vent.models.backend import keras, ops
from vent.models.devices import Device, list_devices
from vent.models.estimator import (
    Arrays,
    FitOptions,
    Fitted,
    ModelSpec,
    StagePredictions,
    TrainingSplit,
)
from vent.models.events import Checkpoint, Progress
from vent.models.fit import fit
from vent.models.incremental import IncrementalNetwork, supports_incremental
from vent.models.keras_estimator.epochs import CODEC_WEIGHT_NAME, EpochRunner, load_weights
from vent.models.keras_estimator.network import build_network
from vent.models.target_codec import TargetCodec
from vent.models.trainer import Network, State, Trainer
from vent.models.weights import get_named_weights, serialize_keras_model
from vent.runtime.hardware import get_prediction_concurrency, get_threads_per_operation
from vent.runtime.progress import log_info
from vent.runtime.user_errors import explain_user_errors
from vent.storage.user_code.keras_objects import register_with_keras

MIN_THREADED_ROW_COUNT = 2048  # For fewer rows, threads do not speed up prediction.
MAX_CAUSE_LENGTH = 160  # of Keras's error message in a log line, in characters


@dataclass(frozen=True)
class KerasModel:
    state: State
    codec: TargetCodec | None  # None if the network predicts in the targets' own units
    # The remaining fields are set by `fit`, and are None in a loaded model.
    keras_model: keras.Model | None = None
    epoch_runner: EpochRunner | None = None
    device: Device | None = None

    def decode(self, outputs: Any, array_module: Any = np) -> Any:
        """Return the predictions for the network's `outputs`, as `TargetCodec.decode` does."""
        return outputs if self.codec is None else self.codec.decode(outputs, array_module)


class Engine:
    """Jobs run in threads. Each takes the next free accelerator, or else they share the CPU.

    A stored model is rebuilt from its recipe, with only the weights read from its files. So a run
    opens under any version of Keras, and no code runs but its trusted parts.
    """

    def __init__(self, spec: ModelSpec, thread_count: int | None) -> None:
        backend.set_thread_count(thread_count or get_threads_per_operation(spec.model_count))
        self._spec = spec
        self._devices = list_devices()
        self._free_devices: SimpleQueue[Device] = SimpleQueue()
        for device in self._devices:
            self._free_devices.put(device)
        self._build_lock = threading.Lock()
        self._trainer: Trainer | None = None
        self._device_tables: dict[tuple[str, int], Batches] = {}
        self._incremental_networks: dict[tuple[int, ...], IncrementalNetwork] = {}  # by model ids

    def fit(
        self, split: TrainingSplit, options: FitOptions
    ) -> Generator[Progress | Checkpoint | Fitted[KerasModel]]:
        """Train one model. The device stays reserved until the caller closes the generator."""
        recipe = self._spec.recipe
        has_augment = bool(recipe.list_user_parts("augment"))
        with explain_user_errors(recipe.user_network_parts), self._reserve_device() as device:
            with self._build_lock:
                options.deadline.check()
                network = build_network(self._spec, options.seed)
                is_first_of_several = self._trainer is None and self._spec.model_count > 1
                trainer = self._get_trainer(network)
                # A user's `augment` takes numpy arrays, so those batches stay on the host.
                if not has_augment:
                    split = replace(split, batches=self._move_to_device(split.batches, device))
                runner = EpochRunner(self._spec, split, options, trainer)
                runner.initialize(network.model)
                state = trainer.get_state(network.model)
                # Tracing and building both hold the GIL. In this order, the other jobs build their
                # networks while TensorFlow optimizes the traced graph on another core.
                # This builds the first batch twice, and `augment` must see each batch only once.
                if is_first_of_several and not has_augment:
                    trainer.trace_steps(state, runner.build_batches(epoch=0, start_step=0))

            if options.model_index == 1:  # The forward pass compiles while job 0 compiles the step.
                runner.predict(state, split.batches, runner.divergence_check_rows)
            state, history = yield from fit(
                trainer, state, runner, resume=options.checkpoint, deadline=options.deadline
            )
            with self._build_lock:
                trainer.assign_weights(state, network.model)
            yield Fitted(KerasModel(state, runner.codec, network.model, runner, device), history)

    def predict_stages(
        self, model: KerasModel, batches: Batches, rows: np.ndarray
    ) -> StagePredictions:
        runner = model.epoch_runner
        assert runner is not None and model.device is not None, "the model was just trained"
        if rows is runner.held_out_rows and runner.held_out_predictions:
            return runner.held_out_predictions
        with self._build_lock:
            batches = self._move_to_device(batches, model.device)
        with explain_user_errors(self._spec.recipe.user_network_parts):
            return runner.predict(model.state, batches, rows)

    def predict(
        self, models: Sequence[KerasModel], batches: Batches, rows: np.ndarray
    ) -> np.ndarray:
        forward_fns = [functools.partial(self._predict_batch, model) for model in models]
        with (
            explain_user_errors(self._spec.recipe.user_network_parts),
            ThreadPoolExecutor(get_prediction_concurrency(backend.IS_ACCELERATED)) as pool,
        ):
            map_batches = pool.map if len(rows) > MIN_THREADED_ROW_COUNT else map
            return batches.predict(forward_fns, rows, show_side_input=True, map_fn=map_batches)

    def predict_next(
        self, models: Sequence[KerasModel], batches: Batches, rows: np.ndarray, states: list[Any]
    ) -> tuple[np.ndarray, list[Any]]:
        """Continue loaded models from `states`. A network that cannot do so rereads its window."""
        recipe = self._spec.recipe
        is_built_in = not recipe.list_user_parts("block", "head")
        if not is_built_in or recipe.fixed_length or not supports_incremental(self.template.model):
            return self.predict(models, batches, rows), states
        key = tuple(map(id, models))
        if key not in self._incremental_networks:
            values = [self.get_variable_values(model) for model in models]
            self._incremental_networks[key] = IncrementalNetwork(
                self.template, values, recipe.window
            )
        outputs, states = self._incremental_networks[key].predict(batches, rows, states)
        return np.stack(list(map(KerasModel.decode, models, outputs))), states

    def get_variable_values(self, model: KerasModel) -> list[np.ndarray]:
        """Return a loaded model's value of each of `template.model.variables`."""
        with self._build_lock:
            self._get_trainer(self.template).assign_weights(model.state, self.template.model)
            return [variable.numpy() for variable in self.template.model.variables]

    def save(self, model: KerasModel) -> Arrays:
        with self._build_lock:
            weights = get_named_weights(model.keras_model)
        if model.codec is not None:
            weights[CODEC_WEIGHT_NAME] = model.codec.statistics
        return weights

    def export_files(self, model: KerasModel) -> dict[str, bytes]:
        """Return model.keras, or no file if Keras cannot serialize a user's layer."""
        try:
            with self._build_lock:
                return {"model.keras": serialize_keras_model(model.keras_model)}
        except (NotImplementedError, TypeError, ValueError) as error:
            parts = self._spec.recipe.user_network_parts
            if not parts:
                raise
            cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
            log_info(
                f"Keras cannot save the layers of {parts}, so there is no model.keras: {cause}"
            )
            return {}

    def load(self, weights: Arrays) -> KerasModel:
        """Return the stored model. Raise `WeightShapeError` for another network's weights."""
        network = self.template
        codec = load_weights(self._spec, network.model, weights)
        state = (
            self._get_trainer(network).get_state(network.model)._replace(moments=[], averages=[])
        )
        return KerasModel(keras.tree.map_structure(ops.convert_to_tensor, state), codec)

    @functools.cached_property
    def template(self) -> Network:
        """The network that runs every loaded model."""
        network = build_network(self._spec, seed=1)
        register_with_keras(network.model)
        return network

    def _get_trainer(self, network: Network) -> Trainer:
        if self._trainer is None:
            self._trainer = Trainer(network, self._spec.recipe)
        return self._trainer

    def _predict_batch(self, model: KerasModel, inputs: tuple) -> np.ndarray:
        assert self._trainer is not None
        return model.decode(self._trainer.predict(model.state, inputs))

    def _move_to_device(self, batches: Batches, device: Device) -> Batches:
        """Return batches that gather their features on the device, which keeps one copy of them."""
        features = batches.features
        key = device.name, id(features.columns[0])
        if key not in self._device_tables:
            gather = backend.create_device_gather(features.columns[: len(features.names)])
            self._device_tables[key] = replace(batches, gather=gather)
        return replace(batches, gather=self._device_tables[key].gather)

    @contextlib.contextmanager
    def _reserve_device(self) -> Iterator[Device]:
        if not backend.IS_ACCELERATED and len(self._devices) == 1:
            yield self._devices[0]
            return
        device = self._free_devices.get()
        try:
            if len(self._devices) > 1:
                log_info(f"Starting a model on {device.name}.")
            with device.set_as_default():
                yield device
        finally:
            self._free_devices.put(device)
