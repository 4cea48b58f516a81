"""One model's initial state, batches and evaluation, for the training loop."""

import functools
from itertools import accumulate
from typing import Any

import numpy as np

from vent.features.batches import Batches
from vent.features.windows import list_window_rows
from vent.models.backend import keras
from vent.models.estimator import (
    RAW_PREDICTION,
    SECOND_STAGE_PREDICTION,
    Arrays,
    FitOptions,
    ModelSpec,
    StagePredictions,
    TrainingSplit,
)
from vent.models.events import DivergenceError
from vent.models.keras_estimator.network import load_function_part, load_head
from vent.models.regressor import (
    FEATURE_CLIP_LAYER,
    TARGET_CLIP_LAYER,
    UNSCALE_LAYER,
    find_layer,
    standardizes_numbers,
)
from vent.models.target_codec import TargetCodec, compute_bounds
from vent.models.trainer import State, Trainer
from vent.models.weights import set_weights
from vent.runtime.errors import UserCodeError

DIVERGENCE_CHECK_ROW_COUNT = 512  # the training rows that are predicted after each epoch
OUTPUT_SCALE_MARGIN = 5  # An untrained network's outputs are within this many output scales of 0.
EARLY_ERROR_FACTOR = 1000  # multiplies the divergence threshold before the last epoch
CODEC_WEIGHT_NAME = "target_scaling"  # the name of the codec's statistics in the stored weights


def load_weights(spec: ModelSpec, model: keras.Model, weights: Arrays) -> TargetCodec | None:
    """Assign stored `weights` to `model`, and return its codec if it learns encoded targets."""
    layer_weights = {name: array for name, array in weights.items() if name != CODEC_WEIGHT_NAME}
    set_weights(model, layer_weights)
    unscale = find_layer(model, UNSCALE_LAYER)
    if unscale is None:
        return None
    # Models of format 3 have only the float32 statistics in their last layer.
    statistics = weights.get(CODEC_WEIGHT_NAME, np.array(unscale.get_weights()))
    return TargetCodec(statistics, spec.table_schema.output_layout.class_slices)


class EpochRunner:
    """Implements `EpochSource`."""

    def __init__(
        self, spec: ModelSpec, split: TrainingSplit, options: FitOptions, trainer: Trainer
    ) -> None:
        recipe = spec.recipe
        self._spec = spec
        self._layout = spec.table_schema.output_layout
        self._options = options
        self._trainer = trainer
        self._batches = split.batches
        self._segments = split.segments
        self._row_weights = split.row_weights
        self.held_out_rows = split.held_out_rows
        training_rows = np.flatnonzero(self._row_weights)
        self.divergence_check_rows = training_rows[:DIVERGENCE_CHECK_ROW_COUNT].copy()
        self._max_label = np.nanmax(np.abs(self._batches.get_labels(training_rows)))
        self._target_weights = recipe.get_target_weights(self._batches.features.target_names)
        self.codec: TargetCodec | None = None
        self._augment = None
        if recipe.list_user_parts("augment"):
            self._augment = load_function_part(spec, "augment", recipe.augment)
        self._get_epoch_calls = functools.lru_cache(1)(self._build_epoch_calls)
        self.epochs = recipe.epochs
        self.owner = options.owner
        self.steps = sum(map(len, self._get_epoch_calls(0).values()))
        self.held_out_predictions: StagePredictions = {}

    def initialize(self, model: keras.Model) -> None:
        """Set the initial weights of `model`, and fit its bounds and codec on the training rows."""
        options = self._options
        features = self._batches.features
        feature_count = len(features.names)
        initial_codec = None
        if options.initial_weights is not None:
            initial_codec = load_weights(self._spec, model, options.initial_weights)
        feature_clip = find_layer(model, FEATURE_CLIP_LAYER)
        if feature_clip is not None:
            rows = list_window_rows(self._segments)
            training_columns = (column[rows] for column in features.columns[:feature_count])
            bounds = [compute_bounds(column) for column in training_columns]
            feature_clip.set_weights(np.array(bounds, np.float32).T)

        unscale = find_layer(model, UNSCALE_LAYER)
        if unscale is None:
            return
        target_clip = find_layer(model, TARGET_CLIP_LAYER)
        labels = (values[self._row_weights > 0] for values in features.columns[feature_count:])
        codec = TargetCodec.fit(
            labels,
            self._layout.class_slices,
            options.target_dtype,
            is_bounded=target_clip is not None,
        )
        if initial_codec is not None:  # The initial weights have learned another run's scale.
            codec = codec.with_number_scaling(initial_codec.statistics[:2])
        elif not standardizes_numbers(self._spec.recipe, load_head(self._spec)):
            codec = codec.with_number_scaling(np.array(unscale.get_weights()))  # the identity
        unscale.set_weights(codec.statistics[:2].astype(np.float32))
        if target_clip is not None:
            target_clip.set_weights(codec.statistics[2:].astype(np.float32))
        self.codec = codec

    def build_batches(self, epoch: int, start_step: int) -> Any:
        """Return `(inputs, labels)` for the call that begins at `start_step` of `epoch`."""
        rng = np.random.default_rng([self._options.seed, epoch, start_step, 1])
        inputs, labels = self._batches.build_training_batch(
            self._get_epoch_calls(epoch)[start_step], self._row_weights, rng
        )
        if self._augment:
            inputs = self._augment_batches(inputs, labels, rng)
        targets, weights = labels[0]
        if self.codec:
            targets = self.codec.encode(targets)
        labels[0] = targets.astype(np.float32, copy=False), weights * self._target_weights
        return inputs, labels

    def evaluate(self, state: State, epoch: int, loss: float) -> dict[str, float]:
        self._check_divergence(state, epoch)
        if not len(self.held_out_rows):
            return {}
        self.held_out_predictions = self.predict(state, self._batches, self.held_out_rows)
        raw_predictions = self.held_out_predictions[RAW_PREDICTION]
        labels = self._batches.get_labels(self.held_out_rows)
        metric = self._spec.metric
        target_count = len(self._spec.table_schema.targets)
        score = metric.score(labels[:, :target_count], raw_predictions, self._options.score_weights)
        row = {f"held_out_{metric.name}": score}
        if self._options.score_final:
            last_stage_predictions = self.held_out_predictions.get(
                SECOND_STAGE_PREDICTION, raw_predictions
            )
            row[f"final_{metric.name}"] = self._options.score_final(last_stage_predictions)
        return row

    def predict(self, state: State, batches: Batches, rows: np.ndarray) -> StagePredictions:
        """Return (rows, prediction columns) by stage. The first stage reads no side input."""
        stages = [RAW_PREDICTION]
        if self._spec.recipe.has_second_stage:
            stages.append(SECOND_STAGE_PREDICTION)
        if not len(rows):
            return dict.fromkeys(stages, np.zeros((0, self._layout.width), np.float32))

        def predict_batch(inputs: tuple) -> np.ndarray:
            return np.concatenate(self._trainer.predict_stages(state, inputs), axis=-1)

        predictions = batches.predict(
            [predict_batch], rows, show_side_input=True, before_batch=self._options.deadline.check
        )[0]
        if self.codec:
            predictions = self.codec.decode(predictions)
        return dict(zip(stages, np.split(predictions, len(stages), axis=-1), strict=True))

    def _build_epoch_calls(self, epoch: int) -> dict[int, np.ndarray]:
        """Return the windows of each training call in `epoch`, keyed by its start step."""
        recipe = self._spec.recipe
        rng = np.random.default_rng([self._options.seed, epoch])
        groups = self._batches.sample_epoch(
            self._segments, self._row_weights, recipe.batch_size, recipe.steps_per_call, rng
        )
        start_steps = accumulate(map(len, groups), initial=0)
        return dict(zip(start_steps, groups, strict=False))

    def _augment_batches(self, inputs: tuple, labels: list, rng: np.random.Generator) -> tuple:
        """Apply the user's `augment` to each batch. Return the inputs; modify `labels` in place."""
        assert self._augment is not None
        features, present, *side_inputs = inputs
        features = features * present[..., None]
        original_features = features.copy()
        targets, weights = labels[0]
        for batch in zip(features, targets, weights, strict=True):
            result = self._augment(*(array.copy() for array in batch), rng)
            shapes = [array.shape for array in batch]
            if not isinstance(result, tuple | list) or list(map(np.shape, result)) != shapes:
                label = self._spec.recipe.augment
                raise UserCodeError(
                    f"{label} must return the features, the targets and the weights in the shapes "
                    f"of its arguments: {', '.join(map(str, shapes))}.",
                    part=label,
                )
            for array, values in zip(batch, result, strict=True):
                array[:] = values
        weights[~present] = 0  # The network masks padding, so its labels cannot be learned.
        # The side input of a modified sequence is stale, so it is excluded from the second stage.
        for _, stage_weights in labels[1:]:
            stage_weights *= (features == original_features).all(axis=(-2, -1), keepdims=True)
        return features, present, *side_inputs

    def _check_divergence(self, state: State, epoch: int) -> None:
        """Raise `DivergenceError` if the mean training error exceeds the labels' magnitude."""
        rows = self.divergence_check_rows
        predictions = self.predict(state, self._batches, rows)[RAW_PREDICTION]
        expected = self._layout.encode_labels(self._batches.get_labels(rows))
        error = np.nanmean(np.abs(predictions - expected))
        scale = self.codec.statistics[1].max() if self.codec else 1
        max_error = self._max_label + OUTPUT_SCALE_MARGIN * self._spec.recipe.output_scale * scale
        if epoch != self.epochs:
            max_error *= EARLY_ERROR_FACTOR
        if not error <= max_error:  # A NaN error also fails this comparison.
            error_text = f"{error:.3g} {self._spec.table_schema.unit}".strip()
            raise DivergenceError.from_epoch(epoch, f"the mean absolute error is {error_text}")
