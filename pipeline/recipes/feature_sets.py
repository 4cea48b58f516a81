"""Builds a `FeatureSet` from the labels of a recipe's feature parts."""

import functools
from dataclasses import asdict
from typing import Any

import polars as pl

from vent.features.context import ContextPart
from vent.features.feature_set import FeaturePart, FeatureSet
from vent.features.inputs import InputsPart
from vent.features.parts import ExpressionPart, PandasPart, build_plain_targets, resolve_expressions
from vent.features.profile import Profile
from vent.features.scaling import SCALING_FUNCTIONS
from vent.models.recipe import Recipe
from vent.pipeline.tasks.task import TARGETS_PLACEHOLDER, Task
from vent.storage.fingerprints import compute_fingerprint


def build_feature_set(task: Task, recipe: Recipe, profile: Profile) -> FeatureSet:
    """Load the feature and target parts of `recipe`, and expand their placeholders by `profile`."""
    catalog = task.get_part_catalog(recipe)
    input_profile = {name: profile[name] for name in task.inputs}
    placeholders = {
        name: functools.partial(expand_placeholder, input_profile)
        for name, expand_placeholder in task.placeholders.items()
    }
    placeholders[TARGETS_PLACEHOLDER.meta.output_name()] = functools.partial(
        build_plain_targets, task.prediction_columns
    )

    def build_expression_part(
        name: str, definition: Any, is_user_defined: bool, dtype: Any
    ) -> ExpressionPart:
        expressions = resolve_expressions(name, definition, placeholders)
        return ExpressionPart(name, expressions, is_user_defined=is_user_defined, dtype=dtype)

    parts: list[FeaturePart] = []
    for label in recipe.features:
        definition = recipe.load_part(catalog, "features", label)
        if definition is InputsPart:
            parts.append(InputsPart(label, input_profile))
        elif definition is ContextPart:
            parts.append(ContextPart(label, input_profile, causal=task.causal))
        elif callable(definition):
            part_profile = {} if task.has_fixed_schema else input_profile
            parts.append(PandasPart(label, definition, part_profile))
        else:
            parts.append(build_expression_part(label, definition, label in recipe.code, pl.Float32))

    targets = recipe.load_part(catalog, "targets", recipe.targets)
    targets_name = f"The targets {recipe.targets}"
    has_user_targets = False
    if recipe.target_part:
        kind, label = recipe.target_part
        part_targets = getattr(recipe.load_part(catalog, kind, label), "targets", None)
        if part_targets is not None:
            targets = part_targets
            targets_name = f"The targets of {kind} {label}"
            has_user_targets = label in recipe.code
    target_dtype = pl.Float64 if recipe.has_float64_targets else pl.Float32
    return FeatureSet(
        key=compute_feature_key(recipe, input_profile),
        parts=parts,
        drop=recipe.drop,
        targets=build_expression_part(targets_name, targets, has_user_targets, target_dtype),
        scaling=SCALING_FUNCTIONS[recipe.scaling],
        crop=recipe.crop,
    )


def compute_feature_key(recipe: Recipe, input_profile: Profile) -> str:
    """Return a hash of the features and targets of `recipe`, without executing user code."""
    labels = list(recipe.features)
    if recipe.target_part:
        labels.append(recipe.target_part[1])
    part_identities = [
        recipe.code[label].identity if label in recipe.code else label for label in labels
    ]
    settings = recipe.drop, recipe.targets, recipe.scaling, recipe.crop, recipe.has_float64_targets
    column_profiles = [[name, asdict(column)] for name, column in input_profile.items()]
    return compute_fingerprint(part_identities, settings, column_profiles)
