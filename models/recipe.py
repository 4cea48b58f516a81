"""The base class of recipes: the settings that determine how a model is trained."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from vent.runtime.errors import SettingError
from vent.runtime.settings import (
    bounded_field,
    choice_field,
    diff_settings,
    parse_setting_overrides,
)
from vent.storage.user_code.code import UserCode
from vent.tables.sequences import Sequences

# By kind and name, where each built-in part is defined. A location is `module:name` under `vent`,
# so that naming a part imports nothing.
PartCatalog = Mapping[str, Mapping[str, str]]
# Returns a recipe that is sized for a training table.
Preset = Callable[[Sequences], "Recipe"]
SCALING_NAMES = ("standard", "robust", "floored", "bounded")  # `SCALING_FUNCTIONS` keys


@dataclass(frozen=True)
class Recipe:
    """The settings that every estimator has.

    The defaults never change, as a run's identity holds only the settings that differ from them.
    """

    estimator_name: ClassVar[str]  # its key in `ESTIMATORS`
    built_in_parts: ClassVar[PartCatalog] = {}
    second_stage_setting: ClassVar[str] = ""  # the boolean setting that enables a second stage
    open_kinds: ClassVar[tuple[str, ...]] = ("features",)  # the part kinds that accept user code

    features: tuple[str, ...] = ("inputs",)
    drop: tuple[str, ...] = ()
    targets: str = "plain"
    scaling: str = choice_field(*SCALING_NAMES)
    crop: bool = True  # whether each sequence is cut after its last scored step
    window: int = bounded_field(1024, 8, 8192)  # the maximum input length, in steps
    context: int = bounded_field(64, 0, 4096)  # the unscored steps at a window's edge
    causal: bool = field(default=False, repr=False)  # from the task: no step reads a later one
    code: dict[str, UserCode] = field(default_factory=dict, repr=False)  # users' parts, by label

    def __post_init__(self) -> None:
        if not self.features:
            raise SettingError("features must name at least one part.", setting="features")
        if 2 * self.context >= self.window:
            raise SettingError(
                f"context ({self.context}) must be less than half of window ({self.window}).",
                setting="context",
            )

    @property
    def epoch_count(self) -> int:
        """The number of rows in a finished model's history; 0 if it records none."""
        return 0

    @property
    def initial_status(self) -> str:
        """The status that a progress bar shows until training first reports progress."""
        return "compiling" if self.epoch_count else "starting"

    @property
    def fixed_length(self) -> int | None:
        """The sequence length that the model requires, or None if it is variable."""
        return None

    @property
    def has_second_stage(self) -> bool:
        """Whether the model reads the post-processor's side input."""
        return getattr(self, self.second_stage_setting, False)

    @property
    def has_float64_targets(self) -> bool:
        """Whether the targets, and so the predictions, are kept in float64."""
        return True

    @property
    def is_bounded(self) -> bool:
        """Whether each model clips its features and its predictions to their training ranges."""
        return False

    @property
    def target_part(self) -> tuple[str, str] | None:
        """The kind and label of a part whose `targets` attribute may replace `targets`."""
        return None

    def list_parts(self) -> list[tuple[str, str]]:
        """Return the kind and the label of each part."""
        return [*(("features", label) for label in self.features), ("targets", self.targets)]

    def list_user_parts(self, *kinds: str) -> list[str]:
        """Return the labels of the user's parts of these kinds."""
        return [label for kind, label in self.list_parts() if kind in kinds and label in self.code]

    def parse_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings as typed values, with the other settings that they imply."""
        values = parse_setting_overrides(self, settings)
        if values.get("window", self.window) < self.window:
            values.setdefault("context", min(self.context, values["window"] // 4))
        return values

    def validate_targets(self, target_names: list[str]) -> None:
        """Raise if a setting is inconsistent with the targets that a model learns."""

    def without_second_stage(self) -> Self:
        if not self.has_second_stage:
            return self
        changes: dict[str, Any] = {self.second_stage_setting: False}
        return replace(self, **changes)

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that differ from the defaults, and the identity of users' parts."""
        identity = diff_settings(self, type(self)())
        return identity | {label: code.identity for label, code in self.code.items()}

    def with_trust(self, trust_code: bool) -> Self:
        """With `trust_code`, return a copy whose stored code may run."""
        if not trust_code:
            return self
        trusted_code = {
            label: replace(code, is_explicitly_trusted=True) for label, code in self.code.items()
        }
        return replace(self, code=trusted_code)

    def load_part(self, catalog: PartCatalog, kind: str, label: str) -> Any:
        """Return the object that `label` names: a user's, or else a built-in one of `catalog`."""
        if label not in self.code:
            return import_object(catalog[kind][label])
        if self.code[label].uses_keras:
            importlib.import_module("vent.models.backend")  # Keras loads with vent's settings.
        return self.code[label].load(label)


def import_object(location: str) -> Any:
    """Return the object at `module:name` under the package vent."""
    module_name, name = location.split(":")
    return getattr(importlib.import_module(f"vent.{module_name}"), name)
