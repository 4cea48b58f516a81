"""The ventilator's presets, whose epochs, weight decay and batch size scale with the data size."""

import math
from dataclasses import dataclass, replace

from vent.models.keras_estimator.recipe import KerasRecipe
from vent.models.row_estimators.trees_recipe import TreesRecipe, build_trees_recipe
from vent.tables.sequences import Sequences

# The presets are tuned for up to this many breaths. A larger table needs fewer epochs and less
# regularization, and allows larger batches, so those settings follow a power law beyond it.
REFERENCE_BREATH_COUNT = 1500

# The settings of a network whose blocks normalize their own inputs.
_PRE_NORM_SETTINGS: dict = {"input_norm": False, "head_activation": "silu", "output_scale": 6.0}
_PRE_NORM_BLOCKS = ("lstm_ff", "lstm_attention", "recurrent", "convolution")
# Maps a part's (kind, label) to the settings that selecting it implies, unless they are overridden.
# The values are frozen, so that the same options resolve to the same recipe in every release.
IMPLIED_SETTINGS: dict[tuple[str, str], dict] = {
    ("features", "physics"): {"targets": "differences", "scaling": "standard", "crop": True},
    ("features", "published"): {"targets": "published", "scaling": "robust", "crop": False},
    **{("block", label): _PRE_NORM_SETTINGS for label in _PRE_NORM_BLOCKS},
    ("block", "published"): {"input_norm": True, "head_activation": "selu", "output_scale": 1.0},
}


@dataclass(frozen=True)
class SizedRecipe:
    """A preset: a recipe for REFERENCE_BREATH_COUNT breaths, and the exponents that scale it."""

    recipe: KerasRecipe
    epochs_power: float = 0.0
    weight_decay_power: float = 0.6
    batch_power: float = 0.0  # The batch size's multiplier is rounded to a power of 2.

    def __call__(self, train: Sequences) -> KerasRecipe:
        return self.scale_to_breath_count(len(train))

    def scale_to_breath_count(self, breath_count: int) -> KerasRecipe:
        """Return the recipe with epochs, weight_decay and batch_size scaled to `breath_count`."""
        size_ratio = min(1, REFERENCE_BREATH_COUNT / breath_count)
        batch_doubling_count = round(-self.batch_power * math.log2(size_ratio))
        return replace(
            self.recipe,
            epochs=max(1, round(self.recipe.epochs * size_ratio**self.epochs_power)),
            weight_decay=round(self.recipe.weight_decay * size_ratio**self.weight_decay_power, 3),
            batch_size=self.recipe.batch_size * 2**batch_doubling_count,
        )


PUBLISHED = KerasRecipe(
    features=("published",),
    block="published",
    width=96,
    blocks=12,
    heads=8,
    feed_forward=128,
    epochs=420,
    batch_size=64,
    optimiser="adam",
    learning_rate=6e-4,
    weight_decay=0.0,
    schedule="restarts",
    warmup=0.0,
    steps_per_call=2,
    **IMPLIED_SETTINGS["features", "published"],
    **IMPLIED_SETTINGS["block", "published"],
)
SMALL = KerasRecipe(
    features=("physics", "lung"),
    block="lstm_ff,lstm_attention",
    blocks=2,
    heads=2,
    feed_forward=96,
    match_inputs=True,
    epochs=70,
    batch_size=32,
    learning_rate=0.022,
    weight_decay=0.2,
    momentum=0.85,
    muon_rounds=3,
    schedule="linear",
    targets="differences",
    scaling="floored",
    **_PRE_NORM_SETTINGS,
)
# Sized for a T4 GPU from its operation count; see docs/platforms.md.
LARGE = replace(
    SMALL,
    block="recurrent",
    muon_rounds=5,
    width=192,
    blocks=4,
    heads=6,
    feed_forward=384,
    epochs=150,
    batch_size=64,
    learning_rate=0.01,
    weight_decay=0.5,
    steps_per_call=32,
)


def build_ventilator_trees(train: Sequences) -> TreesRecipe:
    return replace(build_trees_recipe(train), features=("physics", "lung", "context"))


PRESETS = {
    "small": SizedRecipe(SMALL, epochs_power=0.46, weight_decay_power=0.5, batch_power=0.35),
    "large": SizedRecipe(LARGE, epochs_power=0.2, weight_decay_power=0.5, batch_power=0.35),
    "published": SizedRecipe(PUBLISHED),
}
