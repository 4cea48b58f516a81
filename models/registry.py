"""The registry of estimators. To add one, add its class to ESTIMATORS."""

from vent.models.estimator import Estimator
from vent.models.imported import ImportedEstimator
from vent.models.keras_estimator.estimator import KerasEstimator
from vent.models.recipe import Preset, Recipe
from vent.models.row_estimators.scikit_learn import SklearnEstimator
from vent.models.row_estimators.trees import TreesEstimator

DEFAULT_ESTIMATOR = KerasEstimator
ESTIMATORS: list[type[Estimator]] = [
    KerasEstimator,
    TreesEstimator,
    SklearnEstimator,
    ImportedEstimator,
]


def find_estimator(name: str) -> type[Estimator]:
    """Return the estimator whose recipes have this `estimator_name`. Raises KeyError."""
    return {estimator.recipe_type.estimator_name: estimator for estimator in ESTIMATORS}[name]


def get_estimator_type(recipe: Recipe) -> type[Estimator]:
    return find_estimator(recipe.estimator_name)


def collect_presets() -> dict[str, Preset]:
    """Return the presets of all the estimators. Raises ValueError if two have the same name."""
    presets: dict[str, Preset] = {}
    for estimator_type in ESTIMATORS:
        duplicate_names = presets.keys() & estimator_type.presets.keys()
        if duplicate_names:
            raise ValueError(
                f"{estimator_type.__name__} has the preset {min(duplicate_names)!r}, which another "
                "estimator already has."
            )
        presets |= estimator_type.presets
    return presets


def get_default_preset(is_accelerated: bool) -> str:
    return "large" if is_accelerated else "small"
