"""The presets for a user's own table: one architecture, sized by the training data.

The coefficients and the exponents were fitted by out-of-fold score on the real tables of
docs/performance.md.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from vent.features.inputs import list_input_features
from vent.features.windows import compute_batch_divisor
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.models.metrics import get_default_loss
from vent.models.recipe import Preset
from vent.models.sizing import build_sample_profile, estimate_training_label_count
from vent.tables.sequences import Sequences

# The length and the maximum context of the windows that long sequences are split into.
LONG_WINDOW = 256, 96  # for recordings, and for causal tasks, which read on one side only
SHORT_WINDOW = 128, 24  # for other sequences, which a long window would mostly pad
MAX_UNEVEN_LENGTH = 256  # Sequences of uneven lengths stay whole up to this many steps.
MAX_UNSPLIT_LENGTH = 1024  # Sequences of one length need no padding, and stay whole up to this.
MIN_UNSPLIT_SEQUENCE_COUNT = 5  # one for each of the default five folds
BASE_WIDTH = 32  # the minimum width, and the unit of a compute budget
BASE_PROBLEM_SIZE = 300_000  # the labels times outputs times features that BASE_WIDTH suits
MIN_BATCH_COUNT = 32  # per epoch, if the table has enough windows
MIN_UPDATE_COUNT = 400  # A small table gets more epochs, to reach this many optimizer steps.
MIN_BUDGET_EPOCH_COUNT = 6  # If the budget allows fewer epochs, the network gets narrower instead.
MIN_EPOCH_COUNT = 3
# A larger decay bounds a layer's gain below 1, so that the network learns only a constant.
MAX_WEIGHT_DECAY = 3.0
MAX_DROPOUT = 0.2
DROPOUT_PER_CHANNEL = 0.0025  # for each channel beyond BASE_WIDTH
UPDATES_PER_MOMENTUM_STEP = 300  # A longer training averages its gradients over more updates.
# The next four count labels per feature.
MIN_RICH_LABEL_COUNT = 4000
MAX_DROPOUT_LABEL_COUNT = 20_000
NEIGHBOR_LABEL_COUNT = 800  # for each step of `reach`
EPOCH_LABEL_COUNT = 140  # for each epoch


@dataclass(frozen=True)
class Regime:
    """The settings that depend on what limits a table's score."""

    optimiser: str
    width_factor: float
    averaging: float
    min_momentum_step_count: int  # The momentum is 1 minus the reciprocal of such a count.


MAX_MOMENTUM_STEP_COUNT = 20
OPTIMIZATION_LIMITED = Regime("soap", 1.4, averaging=0.06, min_momentum_step_count=10)
OVERFITTING_LIMITED = Regime("muon", 1.0, averaging=0.3, min_momentum_step_count=20)


def build_small_recipe(train: Sequences) -> KerasRecipe:
    return _build_sized_recipe(train, width_factor=1, budget=13.6e6)


def build_large_recipe(train: Sequences) -> KerasRecipe:
    recipe = _build_sized_recipe(train, width_factor=2, budget=272e6)
    return replace(recipe, blocks=3, steps_per_call=32)


def _build_sized_recipe(train: Sequences, width_factor: int, budget: float) -> KerasRecipe:
    """Return a recipe whose labels times epochs times relative width fit in `budget`."""
    table_schema = train.table_schema
    feature_count = max(len(list_input_features(build_sample_profile(train))), 1)
    label_count = estimate_training_label_count(train)
    # More labels per feature give more epochs, a lower learning rate and less dropout.
    labels_per_feature = label_count / feature_count
    is_data_rich = labels_per_feature >= MIN_RICH_LABEL_COUNT
    regime = OPTIMIZATION_LIMITED if is_data_rich else OVERFITTING_LIMITED

    problem_size = label_count * len(table_schema.outputs) * feature_count
    relative_width = min(
        width_factor * regime.width_factor * (problem_size / BASE_PROBLEM_SIZE) ** 0.25,
        budget / label_count / MIN_BUDGET_EPOCH_COUNT,
    )
    width = max(16 * round(relative_width * BASE_WIDTH / 16), width_factor * BASE_WIDTH)

    window, context = _choose_window(train)
    target_batch_labels = min(600 * feature_count**0.5, label_count / MIN_BATCH_COUNT)
    batch_size, batch_labels = _choose_batch_size(train, window - context, target_batch_labels)
    # The noisy gradient of a small batch needs a low rate.
    max_learning_rate = np.clip(batch_labels / 100_000, 0.005, 0.015)
    learning_rate = np.clip(300 / labels_per_feature, 0.002, max_learning_rate)

    updates_per_epoch = max(label_count / batch_labels, 1)
    supported_epochs = min(labels_per_feature / EPOCH_LABEL_COUNT, labels_per_feature**0.4)
    epochs = max(supported_epochs, MIN_UPDATE_COUNT / updates_per_epoch)
    max_epochs = max(budget / label_count / (width / BASE_WIDTH), MIN_EPOCH_COUNT)
    epochs = round(min(epochs, max_epochs))
    momentum_step_count = np.clip(
        epochs * updates_per_epoch / UPDATES_PER_MOMENTUM_STEP,
        regime.min_momentum_step_count,
        MAX_MOMENTUM_STEP_COUNT,
    )

    reach = min(31 / feature_count ** (2 / 3), max(labels_per_feature / NEIGHBOR_LABEL_COUNT, 1))
    dropout = min(round((width - BASE_WIDTH) * DROPOUT_PER_CHANNEL, 2), MAX_DROPOUT)
    return KerasRecipe(
        block="lstm",
        loss=get_default_loss(table_schema.metric),
        scaling="bounded",
        scale_targets=True,
        reach=round(reach),
        width=width,
        blocks=2,
        heads=1,
        feed_forward=width * 3 // 2,
        dropout=dropout if labels_per_feature < MAX_DROPOUT_LABEL_COUNT else 0.0,
        shared_dropout=True,
        window=window,
        context=context,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=float(f"{learning_rate:.3g}"),
        weight_decay=min(round(520 / label_count**0.5, 2), MAX_WEIGHT_DECAY),
        decay_follows_loss=True,
        optimiser=regime.optimiser,
        momentum=round(float(1 - 1 / momentum_step_count), 2),
        muon_rounds=5 if width == BASE_WIDTH else 3,  # Their cost is cubic in the width.
        schedule="linear",
        averaging=regime.averaging,
    )


def _keeps_sequences_whole(train: Sequences) -> bool:
    """Long sequences of uneven lengths are split, as whole ones give small, padded batches."""
    max_length = train.lengths.max()
    length_limit = MAX_UNSPLIT_LENGTH if train.lengths.min() == max_length else MAX_UNEVEN_LENGTH
    return bool(max_length <= length_limit) and len(train) >= MIN_UNSPLIT_SEQUENCE_COUNT


def _choose_window(train: Sequences) -> tuple[int, int]:
    """Return the `window` and the `context`."""
    is_recording = np.median(train.lengths) > MAX_UNSPLIT_LENGTH
    window, max_context = LONG_WINDOW if is_recording or train.table_schema.causal else SHORT_WINDOW
    # Block and forward folds do not train on the context beside their held-out steps.
    context = min(max_context, int(train.lengths.max()) // 10)
    return MAX_UNSPLIT_LENGTH if _keeps_sequences_whole(train) else window, context


def _choose_batch_size(train: Sequences, stride: int, target_labels: float) -> tuple[int, float]:
    """Return a `batch_size` for about `target_labels` labels, and the labels that a batch has.

    `stride` is the number of labeled steps in a window of a sequence that is split.
    """
    is_whole = _keeps_sequences_whole(train)
    window_labels = train.median_scored_length if is_whole else stride
    min_window_count = 4 if window_labels < MAX_UNEVEN_LENGTH else 1
    window_count = max(2 ** round(math.log2(target_labels / window_labels)), min_window_count)
    divisor = int(compute_batch_divisor(window_labels)) if is_whole else 1
    return window_count * divisor, window_count * window_labels


PRESETS: dict[str, Preset] = {"small": build_small_recipe, "large": build_large_recipe}
