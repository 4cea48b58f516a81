"""A task: a table's schema, its metric and its post-processor.

A user's task is parsed from task.toml. A built-in task is a subclass of `Task`.
"""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol, Self, get_origin

import msgspec
import numpy as np
import polars as pl

from vent.features.batches import Batches
from vent.features.feature_table import Features
from vent.features.profile import Profile
from vent.features.scaling import Scaling
from vent.models.estimator import ModelSpec
from vent.models.metrics import ALWAYS_REPORTED, Metric
from vent.models.recipe import PartCatalog, Preset, Recipe
from vent.models.registry import collect_presets
from vent.models.scorers import ClassDecision
from vent.pipeline.recipes.settings import Settings
from vent.pipeline.tasks.post_processor import PostProcessor, SideInputTerms
from vent.pipeline.tasks.task_metric import build_metric, capture_metric
from vent.pipeline.validation.schemes import Scheme
from vent.runtime.errors import SettingError, TaskError
from vent.runtime.settings import get_choice
from vent.storage.user_code.code import UserCode
from vent.tables.joined_columns import NAME_SEPARATOR
from vent.tables.schema import EXPRESSION_KEYS, JOINABLE_KEYS, TableSchema
from vent.tables.sequences import Sequences

# The keys of task.toml, in the order of a stored record.
TASK_KEYS: tuple[str, ...] = (
    *("id", "sequence", "order", "inputs", "targets", "auxiliary", "scored", "weight", "group"),
    *("by", "metric", "missing", "causal", "validation", "validation_gap", "competition"),
)
# The keys that a record omits where they have their defaults, so that earlier runs keep their key.
SPARSE_KEYS = ("score_weight", "categorical", "time_format", "encoding", "thousands")
TASK_KEYS += SPARSE_KEYS
# The fields that the training table decides. A run stores them beside the keys.
DECIDED_FIELDS = ("column_types", "classes")
# The rule that an error states for these keys, in place of msgspec's message.
KEY_RULES = {
    "by": 'expected a table, as in by = { NAME = ["COLUMN"] }',
    "validation": "expected groups, blocks or forward",
    "validation_gap": "expected a non-negative integer number of steps",
}
# The syntax of a competition's name in a Kaggle URL.
COMPETITION_PATTERN = re.compile(r"\w[\w-]*")
# A placeholder that expands to an expression for each of the task's targets.
TARGETS_PLACEHOLDER = pl.col("__targets")
# The built-in parts that every task has.
COMMON_PARTS: PartCatalog = {
    "features": {
        "inputs": "features.inputs:InputsPart",
        "context": "features.context:ContextPart",
    },
    "targets": {"plain": "pipeline.tasks.task:TARGETS_PLACEHOLDER"},
}


class LegacyFormats(Protocol):
    """Upgrades records of formats 1 and 2, all of which belong to the default task."""

    def upgrade_run(self, record: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the subclass of `Run` that reads such a run, and its record in format 3."""

    def upgrade_predictor(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of a predictor.json in format 3."""

    def upgrade_study(
        self, has_key: bool, preset: str, dataset: Any, /
    ) -> tuple[Recipe, Any, bool]:
        """Return a study's recipe and `Dataset`, and whether duplicates share a fold."""


@dataclass(frozen=True, kw_only=True)
class Task(TableSchema):
    """A table schema, with the rules for validating, scoring and post-processing predictions."""

    validation: Scheme | None = None  # None infers the scheme from the tables
    validation_gap: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None
    competition: str | None = None  # the competition's name in its Kaggle URL
    metric_code: UserCode | None = field(default=None, compare=False)  # of a user's scorer
    # In a saved predictor, this stands in for a scorer, which is then never loaded.
    class_decision: ClassDecision | None = field(default=None, compare=False)

    post_processor_type: ClassVar[type[PostProcessor]] = PostProcessor
    task_parts: ClassVar[PartCatalog] = {}  # in addition to `COMMON_PARTS` and the estimator's
    # In a features part, a column of one of these names expands to the function's expressions.
    placeholders: ClassVar[Mapping[str, Callable[[Profile], list[pl.Expr]]]] = {}
    template_package: ClassVar[str] = "vent.pipeline.tasks"  # contains the templates of `vent init`
    # Each is a `module:name` location, or empty if the task has no such object.
    simulator: ClassVar[str] = ""  # generates the workload that `vent doctor` times
    report_extension: ClassVar[str] = ""
    legacy_formats: ClassVar[LegacyFormats | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        metric_names = ["score", self.metric, *(metric.name for metric in ALWAYS_REPORTED)]
        reserved_names = {"steps", *metric_names, *(f"final_{name}" for name in metric_names)}
        conflicting_names = reserved_names.intersection(self.breakdown_columns)
        if conflicting_names:
            raise TaskError(
                f"by cannot use the column {min(conflicting_names)}: the name is reserved for a "
                "field of the score.",
                key="by",
            )
        if self.validation == "forward" and not self.order:
            raise TaskError(
                'validation = "forward" requires `order`, the column that defines the periods.',
                key="validation",
            )
        if self.validation_gap is not None and self.validation not in (None, "forward"):
            raise TaskError(
                f'validation_gap applies to forward folds; validation is "{self.validation}".',
                key="validation_gap",
            )

    def __repr__(self) -> str:
        if self.name:
            return f"<Task {self.name}>"
        return f"<Task with targets {', '.join(self.targets)}>"

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], directory: Path = Path()) -> "Task":
        """Return the task for the `keys` of a task.toml in `directory`, or raise `TaskError`."""
        metric_name, metric_code = capture_metric(keys.get("metric"), directory)
        return cls.from_record({**keys, "metric": metric_name}, metric_code)

    @classmethod
    def from_record(cls, keys: Mapping[str, Any], metric_code: UserCode | None) -> "Task":
        """As `from_keys`, for keys whose `metric` is a name. It reads no file."""
        values = {key: _convert_task_value(key, value) for key, value in keys.items()}
        values["declared_metric"] = values.pop("metric", None)
        values["metric_code"] = metric_code
        joined_columns = {}
        for key in JOINABLE_KEYS:
            names = values.get(key, ())
            values[key] = NAME_SEPARATOR.join(names) or None
            if len(names) > 1:
                joined_columns[key] = names
        competition = values.get("competition")
        if competition and not COMPETITION_PATTERN.fullmatch(competition):
            raise TaskError(
                "competition must be the name in its Kaggle URL, such as my-contest; "
                f"got {competition!r:.80}.",
                key="competition",
            )
        return cls(**{"inputs": (), "targets": (), **values}, joined_columns=joined_columns)

    def to_record(self) -> dict[str, Any]:
        """Return the record that a run stores: a built-in task's name, or else all the keys."""
        if self.name:
            return {"name": self.name}
        keys = [
            key
            for key in TASK_KEYS
            if key not in SPARSE_KEYS or getattr(self, key) not in (None, ())
        ]
        return {key: self.joined_columns.get(key) or getattr(self, key) for key in keys}

    def to_decided_record(self) -> dict[str, Any]:
        """Return the fields that the training table decided, for `with_decided_record`."""
        return {name: getattr(self, name) for name in DECIDED_FIELDS}

    def with_decided_record(self, record: Mapping[str, Any]) -> Self:
        """Return the task with the fields of a `record` that `to_decided_record` produced."""
        if self.has_fixed_schema:
            return self
        types = {item.name: item.type for item in fields(self) if item.name in DECIDED_FIELDS}
        values = {name: msgspec.convert(record[name], type_) for name, type_ in types.items()}
        return replace(self, **values)

    def with_scoring(self, other: "Task") -> Self:
        """Return the task with the metric and the `score_weight` of `other`."""
        return replace(
            self,
            declared_metric=other.declared_metric,
            metric_code=other.metric_code,
            class_decision=other.class_decision,
            score_weight=other.score_weight,
        )

    def with_trust(self, trust_code: bool) -> Self:
        """Return the task with its stored scorer trusted, if it has one and `trust_code`."""
        if not trust_code or self.metric_code is None:
            return self
        return replace(self, metric_code=replace(self.metric_code, is_explicitly_trusted=True))

    @property
    def scoring_identity(self) -> list[str]:
        """What a score depends on besides the metric's name: any scorer's code, and any weights."""
        code_identity = self.metric_code.identity if self.metric_code else None
        return list(filter(None, [code_identity, self.score_weight]))

    @cached_property
    def scorer(self) -> Metric:
        """The metric that `metric` names."""
        return build_metric(self, self.metric, self.metric_code, self.class_decision)

    @property
    def reported_metrics(self) -> list[Metric]:
        """The task's metric, and MAE and RMSE if a target is a number."""
        metrics = {item.name: build_metric(self, item.name, None, None) for item in ALWAYS_REPORTED}
        metrics = {name: metric for name, metric in metrics.items() if metric.scored_targets}
        return list((metrics | {self.metric: self.scorer}).values())

    @property
    def side_input_terms(self) -> SideInputTerms | None:
        """The terms for the side input, or None if raw and final predictions are identical."""
        return self.post_processor_type.terms

    def score(
        self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
    ) -> float:
        """Return the metric of (steps, outputs) arrays, without their auxiliary targets."""
        return self.scorer.score(labels[:, : len(self.targets)], predictions, weights)

    def format_score_title(self, uses_side_input: bool) -> str:
        """Return the title of a final score, such as "RMSE" or "final MAE"."""
        terms = self.side_input_terms
        if terms is None:
            return self.scorer.title
        if uses_side_input:
            return f"final {self.scorer.title}"
        return f"{self.scorer.title} without {terms.noun}"

    def validate_table(self, table: Sequences) -> None:
        """Raise if `table` conforms to the schema but violates another constraint of the task."""

    def describe_unit_mismatch(self, table: Sequences, profile: Profile) -> str | None:
        """Return task-specific evidence that `table` has other units than `profile`, or None.

        Raise if `table` has values that no model can predict.
        """
        return None

    def get_presets(self) -> Mapping[str, Preset]:
        """Return the presets of all registered estimators, by name."""
        return collect_presets()

    def get_implied_settings(self, recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the default settings of the parts that `values` substitutes into `recipe`."""
        return {}

    def get_part_catalog(self, recipe: Recipe) -> PartCatalog:
        """Return the built-in parts that `recipe` may name. The task's parts take precedence."""
        merged_catalog: dict[str, dict[str, str]] = {}
        for catalog in (COMMON_PARTS, recipe.built_in_parts, self.task_parts):
            for kind, locations in catalog.items():
                merged_catalog.setdefault(kind, {}).update(locations)
        return merged_catalog

    def build_preset(self, name: str, train: Sequences) -> Recipe:
        """Return the recipe of the preset `name`, sized for `train`."""
        build_recipe = get_choice(self.get_presets(), name, "preset")
        return replace(build_recipe(train), causal=self.causal)

    def apply_settings(self, recipe: Recipe, settings: Settings) -> Recipe:
        """Return a validated copy of `recipe` with `settings` and the settings that they imply."""
        overrides = {key: value for key, value in settings.items() if key not in ("preset", "code")}
        values = recipe.parse_settings(overrides)
        values = self.get_implied_settings(recipe, values) | values
        recipe = replace(recipe, **values, causal=self.causal)

        catalog = self.get_part_catalog(recipe)
        available_code = recipe.code | settings.get("code", {})
        used_code = {}
        for kind, label in recipe.list_parts():
            if label in catalog[kind]:
                continue
            if label not in available_code or kind not in recipe.open_kinds:
                choices = ", ".join(catalog[kind])
                if kind in recipe.open_kinds:
                    choices += ", or your own as file.py:name or package.module:name"
                raise SettingError(f"{kind} must be one of {choices}; not {label!r}.", setting=kind)
            used_code[label] = available_code[label]
        return replace(recipe, code=used_code)

    def build_model_spec(
        self, recipe: Recipe, feature_scaling: Scaling, target_count: int, model_count: int
    ) -> ModelSpec:
        """Return the specification from which an estimator builds models of `recipe`."""
        return ModelSpec(
            recipe=recipe,
            table_schema=self,
            metric=self.scorer,
            parts=self.get_part_catalog(recipe),
            second_stage=self.post_processor_type.second_stage,
            feature_scaling=feature_scaling,
            target_count=target_count,
            model_count=model_count,
        )

    def build_batches(self, recipe: Recipe, features: Features, sequences: Sequences) -> Batches:
        """Return the batches of `features`, with the side input if `recipe` has a second stage."""
        batches = Batches(features, recipe.window, recipe.context, self.causal, recipe.fixed_length)
        if not recipe.has_second_stage:
            return batches
        width = self.post_processor_type.side_input_width
        return replace(batches, side_input_width=width, side_input=sequences.side_input)


def _convert_task_value(key: str, value: Any) -> Any:
    """Convert `value` to the type of the field `key`. A single name is accepted for a list."""
    if key not in TASK_KEYS:
        similar_keys = difflib.get_close_matches(key, TASK_KEYS, n=1)
        if similar_keys:
            hint = f"Did you mean {similar_keys[0]}?"
        else:
            hint = f"The keys are {', '.join(TASK_KEYS)}."
        raise TaskError(f"A task has no key {key!r}. {hint}", key=key)
    field_name = "declared_metric" if key == "metric" else key
    field_type = next(item.type for item in fields(Task) if item.name == field_name)
    if key in JOINABLE_KEYS:
        field_type = tuple[str, ...]
        value = () if value in (None, "") else value
    if get_origin(field_type) is tuple and not isinstance(value, list | tuple):
        value = [value]
    if key == "by" and isinstance(value, dict):
        value = {
            name: [columns] if isinstance(columns, str) else columns
            for name, columns in value.items()
        }
    if key in EXPRESSION_KEYS and isinstance(value, int | float):
        value = str(value)
    try:
        return msgspec.convert(value, field_type)
    except msgspec.ValidationError as error:
        rule = KEY_RULES.get(key, error)
        raise TaskError(f"{key} cannot be {value!r:.80}: {rule}.", key=key) from None
