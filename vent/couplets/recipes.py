"""Hyperparameters and presets of the couplet model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vent.couplets.errors import RecipeError
from vent.models.config import TrainingConfig
from vent.runtime.settings import bounded_field, override_settings

MIN_TRAINING_STEPS = 300  # the default epoch count is raised to reach this on a small corpus
MAX_DEFAULT_EPOCHS = 100
TIME_LIMIT_EPOCH_FACTOR = 5  # multiplies the default epoch count, so a long time limit is used


@dataclass(frozen=True)
class Recipe(TrainingConfig):
    """Model and training settings. The field names are the keys of --set and of model.json.

    `batch_size` is in characters, not pairs.
    """

    # If True, the encoder output at each position is added to the decoder input at that position,
    # the blocks are pre-norm, and the targets have no EOS token because their length is known.
    aligned: bool = True
    width: int = bounded_field(192, 8, 2048)  # hidden size
    layers: int = bounded_field(2, 1, 24)  # number of encoder blocks, and of decoder blocks
    heads: int = bounded_field(3, 1, 64)  # number of attention heads
    feed_forward: int = bounded_field(384, 8, 16384)  # hidden size of the feed-forward layers
    dropout: float = bounded_field(0.0, 0, 0.9)
    vocabulary: int = bounded_field(100_000, 1, 100_000)  # maximum number of distinct characters
    # If True, the training softmax covers only the batch's target tokens, with importance weights.
    sampled_softmax: bool = True
    cross_attention: bool = True
    tied: bool = True  # if True and `aligned`, the input and output embeddings share weights
    # Fraction of training examples whose target is the first line. --first and --heads need > 0.
    first_lines: float = bounded_field(0.0, 0, 0.9)
    epochs: int = bounded_field(2, 1, 100_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.aligned and not self.cross_attention:
            raise RecipeError(
                "aligned=false requires cross_attention=true; got cross_attention=false.",
                settings={"aligned": self.aligned, "cross_attention": self.cross_attention},
            )
        if self.width % self.heads != 0 or self.width % 2 != 0:
            raise RecipeError(
                f"width must be even and a multiple of heads; got width={self.width} and "
                f"heads={self.heads}.",
                settings={"width": self.width, "heads": self.heads},
            )


_BASE_RECIPE = Recipe(weight_decay=0.05, warmup=0.03, steps_per_call=1)
_WIDE_RECIPE = replace(
    _BASE_RECIPE, width=512, heads=8, feed_forward=2048, dropout=0.1, sampled_softmax=False
)
PRESETS = {
    "small": replace(
        _BASE_RECIPE,
        cross_attention=False,
        tied=False,
        batch_size=2048,
        learning_rate=8e-3,
        schedule="linear",
        first_lines=0.15,
    ),
    "large": replace(
        _WIDE_RECIPE, layers=4, epochs=8, batch_size=16384, learning_rate=3e-3, first_lines=0.15
    ),
    "published": replace(
        _WIDE_RECIPE,
        aligned=False,
        layers=6,
        vocabulary=5000,
        epochs=14,
        batch_size=8192,
        optimiser="adam",
        learning_rate=4e-4,
        weight_decay=0.0,
        warmup=0.16,  # about 2,400 steps on the public corpus; a 500-step warmup diverges
    ),
}


def resolve_recipe(
    preset: Recipe, overrides: Mapping[str, object], character_count: int, *, has_time_limit: bool
) -> Recipe:
    """Apply `overrides` to `preset`, deriving the default `epochs` from `character_count`."""
    batch_size = override_settings(preset, overrides).batch_size
    steps_per_epoch = math.ceil(character_count / batch_size)
    epoch_count = max(preset.epochs, math.ceil(MIN_TRAINING_STEPS / steps_per_epoch))
    if has_time_limit:
        epoch_count *= TIME_LIMIT_EPOCH_FACTOR
    default_recipe = replace(preset, epochs=min(epoch_count, MAX_DEFAULT_EPOCHS))
    return override_settings(default_recipe, overrides)
