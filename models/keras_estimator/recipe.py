"""The settings of the Keras estimator."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from vent.models.config import ModelConfig, TrainingConfig, add_implied_warmup
from vent.models.recipe import PartCatalog, Recipe
from vent.runtime.errors import SettingError
from vent.runtime.settings import bounded_field

# Increment this when the output of a built-in feature, layer, block or head changes, so that an
# incompatible stored run is rejected. tests/models/test_versions.py pins their outputs to it.
NETWORK_VERSION = 1
# These blocks divide the width among their attention heads.
SPLIT_WIDTH_BLOCKS = ("lstm", "lstm_attention", "recurrent", "convolution")


@dataclass(frozen=True)
class KerasRecipe(Recipe, TrainingConfig, ModelConfig):
    estimator_name = "keras"
    second_stage_setting = "match_inputs"
    open_kinds = ("features", "block", "head", "loss", "augment")
    built_in_parts: ClassVar[PartCatalog] = {
        "block": {
            name: f"models.blocks:{name}" for name in (*SPLIT_WIDTH_BLOCKS, "lstm_ff", "published")
        },
        "head": {"regression": "models.head:regression"},
        "loss": {name: f"models.losses:{name}" for name in ("absolute", "huber", "rmse")},
        "augment": {"none": ""},
    }

    target_weights: dict[str, float] = field(default_factory=dict)  # 1 for any other target
    augment: str = "none"
    epochs: int = bounded_field(60, 1, 100_000)

    def __post_init__(self) -> None:
        TrainingConfig.__post_init__(self)
        Recipe.__post_init__(self)
        if set(self.block_labels) & set(SPLIT_WIDTH_BLOCKS) and self.width % self.heads:
            raise SettingError(
                f"width ({self.width}) must be a multiple of heads ({self.heads}).", setting="width"
            )

    @property
    def epoch_count(self) -> int:
        return self.epochs

    @property
    def fixed_length(self) -> int | None:
        return self.steps or None

    @property
    def has_float64_targets(self) -> bool:
        """Whether the targets stay in float64 until they are standardized."""
        return self.scale_targets

    @property
    def is_bounded(self) -> bool:
        return self.scaling == "bounded"

    @property
    def target_part(self) -> tuple[str, str]:
        return "head", self.head

    @property
    def user_network_parts(self) -> str | None:
        """The user's parts in the network, for a message; None if all are built in."""
        return " or ".join(self.list_user_parts("block", "head", "loss")) or None

    def list_parts(self) -> list[tuple[str, str]]:
        blocks = [("block", label) for label in self.block_labels]
        other_parts = [("head", self.head), ("loss", self.loss), ("augment", self.augment)]
        return [*super().list_parts(), *blocks, *other_parts]

    def parse_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return super().parse_settings(add_implied_warmup(dict(settings)))

    def validate_targets(self, target_names: list[str]) -> None:
        for name in self.target_weights:
            if not any(_is_target_column(column, name) for column in target_names):
                suggestions = difflib.get_close_matches(name, target_names, n=1)
                hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
                raise SettingError(
                    f"target_weights names {name!r}, which is not a target.{hint} The targets "
                    f"are: {', '.join(target_names)}.",
                    setting="target_weights",
                )
        if not self.get_target_weights(target_names).any():
            raise SettingError(
                "target_weights must be positive for at least one target.", setting="target_weights"
            )

    def get_target_weights(self, target_names: list[str]) -> np.ndarray:
        """Return (targets,): the weight of each in the loss. A class's includes its target's."""
        weights = np.ones(len(target_names), np.float32)
        for name, weight in self.target_weights.items():
            weights[[_is_target_column(column, name) for column in target_names]] *= weight
        return weights


def _is_target_column(column: str, name: str) -> bool:
    """Return whether `column` is `name` itself or, as in `state=idle`, one of its classes."""
    return column == name or column.startswith(f"{name}=")
