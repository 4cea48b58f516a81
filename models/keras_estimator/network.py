"""Builds a run's network from the parts that its recipe names."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vent.models.estimator import ModelSpec
from vent.models.head import Head
from vent.models.recipe import import_object
from vent.runtime.errors import SettingError, UserCodeError
from vent.runtime.user_errors import explain_user_errors

if TYPE_CHECKING:
    from vent.models.trainer import Network


def build_network(spec: ModelSpec, seed: int) -> "Network":
    """Return a new network, whose initial weights depend on `seed` alone. This loads Keras."""
    from vent.models.backend import silence_masked_recurrence
    from vent.models.losses import cross_entropy, make_class_loss, make_elementwise
    from vent.models.regressor import RegressorParts, build_regressor
    from vent.models.trainer import build_seeded_network

    recipe = spec.recipe
    if recipe.list_user_parts("block"):
        silence_masked_recurrence()
    head = load_head(spec)
    if head.loss is not None and recipe.loss not in ("absolute", spec.metric.default_loss):
        raise SettingError(
            f"Head {recipe.head} defines its own loss. Omit loss={recipe.loss}.",
            setting="loss",
        )
    class_loss = cross_entropy
    if has_user_class_loss(spec):
        class_loss = load_function_part(spec, "loss", recipe.loss, make_class_loss)
    parts = RegressorParts(
        [load_function_part(spec, "block", label) for label in recipe.block_labels],
        head,
        load_function_part(spec, "loss", recipe.loss, make_elementwise),
        import_object(spec.second_stage) if recipe.has_second_stage else None,
        class_loss,
    )
    network_factory = functools.partial(
        build_regressor,
        recipe,
        parts,
        spec.feature_scaling,
        spec.target_count,
        spec.table_schema.output_layout,
        is_bounded=recipe.is_bounded,
    )
    with explain_user_errors(recipe.user_network_parts):
        return build_seeded_network(network_factory, seed, bfloat16=recipe.bfloat16)


def has_user_class_loss(spec: ModelSpec) -> bool:
    """Return whether a user's `loss` replaces cross-entropy: only if no output is a number."""
    has_only_classes = all(spec.table_schema.output_layout.class_counts)
    return has_only_classes and bool(spec.recipe.list_user_parts("loss"))


def load_function_part(
    spec: ModelSpec, kind: str, label: str, wrap_function: Callable = lambda function: function
) -> Callable:
    """Return a part that is a function. An error in a user's is reported with its file and line."""
    function = spec.recipe.load_part(spec.parts, kind, label)
    if not callable(function):
        raise UserCodeError(
            f"{kind.capitalize()} {label} must be a function, not {function!r:.80}.", part=label
        )
    if label in spec.recipe.code:
        return explain_user_errors(label)(wrap_function(function))
    return function


def load_head(spec: ModelSpec) -> Head:
    label = spec.recipe.head
    head = spec.recipe.load_part(spec.parts, "head", label)
    validate_head(head, label, spec.table_schema.outputs)
    has_only_layer = head.targets is None and not (head.read or head.read_by_target or head.loss)
    if spec.table_schema.classes and not has_only_layer:
        raise UserCodeError(
            f"Head {label} may set only `layer` for a task with classes, and return a logit for "
            "each class. Pass a loss as the setting `loss`.",
            part=label,
        )
    return head


def validate_head(head: object, label: str, outputs: tuple[str, ...]) -> None:
    if not isinstance(head, Head):
        raise UserCodeError(f"Head {label} must be a vent.api.Head, not {head!r:.80}.", part=label)
    if head.optimiser not in ("adam", "recipe"):
        raise UserCodeError(
            f"The optimiser of head {label} must be adam or recipe, not {head.optimiser!r}.",
            part=label,
        )
    for name in head.read_by_target:
        if (name,) != outputs:
            raise UserCodeError(f"Head {label} has no argument {name}.", part=label)
