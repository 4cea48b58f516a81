"""A user's scikit-learn estimator, which the setting `estimator` names."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from vent.features.batches import Batches
from vent.models.estimator import Arrays, FitOptions, Fitted, TrainingSplit
from vent.models.events import Progress, WeightShapeError
from vent.models.recipe import PartCatalog, Preset, Recipe
from vent.models.row_estimators.base import (
    Examples,
    RowEstimator,
    build_row_recipe,
    read_feature_matrix,
)
from vent.runtime.errors import SettingError, UserCodeError
from vent.runtime.settings import bounded_field
from vent.runtime.user_errors import explain_user_errors
from vent.storage.user_code.fitted import mark_fitted_trusted, pickle_fitted, unpickle_fitted

# The settings that override scikit-learn's parameters of the same names, each with the factor by
# which `vent tune` varies it in both directions.
SEARCH_FACTORS = {
    "alpha": 100,
    "C": 100,
    "learning_rate": 4,
    "max_depth": 2,
    "min_samples_leaf": 8,
    "n_neighbors": 4,
}


@dataclass(frozen=True)
class SklearnRecipe(Recipe):
    estimator_name = "sklearn"
    open_kinds = ("features", "estimator")
    built_in_parts: ClassVar[PartCatalog] = {"estimator": {}}

    estimator: str = ""  # an estimator, or a dict with one for each output
    # 0 keeps the estimator's own value.
    alpha: float = bounded_field(0.0, 0, np.inf)
    C: float = bounded_field(0.0, 0, np.inf)
    learning_rate: float = bounded_field(0.0, 0, np.inf)
    max_depth: int = bounded_field(0, 0, np.inf)
    min_samples_leaf: int = bounded_field(0, 0, np.inf)
    n_neighbors: int = bounded_field(0, 0, np.inf)
    trusts_models: bool = field(default=False, repr=False)  # whether --trust-code was passed

    def list_parts(self) -> list[tuple[str, str]]:
        return [*super().list_parts(), ("estimator", self.estimator)]

    def parse_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        values = super().parse_settings(settings)
        estimator = values.get("estimator", self.estimator)
        if not estimator:
            raise SettingError(
                "Preset sklearn needs the setting estimator, as in estimator=file.py:name.",
                setting="estimator",
            )
        if estimator != self.estimator:
            return {name: getattr(SklearnRecipe, name) for name in SEARCH_FACTORS} | values
        return values

    def with_trust(self, trust_code: bool) -> Self:
        recipe = super().with_trust(trust_code)
        return replace(recipe, trusts_models=self.trusts_models or trust_code)

    def load_estimators(self) -> dict[str | None, Any]:
        """Return unfitted copies with the settings applied, by output, or under None for all."""
        from sklearn.base import clone

        definition = self.load_part(self.built_in_parts, "estimator", self.estimator)
        estimators = definition if isinstance(definition, dict) else {None: definition}
        for item in estimators.values():
            if isinstance(item, type) or not hasattr(item, "fit"):
                raise UserCodeError(
                    f"{self.estimator} must be a scikit-learn estimator, such as Ridge(), or a "
                    f"dict with one for each target. It is {definition!r:.80}.",
                    part=self.estimator,
                )
        with explain_user_errors(self.estimator):
            estimators = {name: clone(item) for name, item in estimators.items()}
        final_steps = [_get_final_step(item)[1] for item in estimators.values()]
        for name in SEARCH_FACTORS:
            if not getattr(self, name):
                continue
            steps = [step for step in final_steps if name in step.get_params(deep=False)]
            if not steps:
                raise SettingError(f"{self.estimator} has no parameter {name}.", setting=name)
            for step in steps:
                step.set_params(**{name: getattr(self, name)})
        return estimators


class SklearnEstimator(RowEstimator[Any]):
    recipe_type = SklearnRecipe
    presets: ClassVar[Mapping[str, Preset]] = {
        "sklearn": lambda train: build_row_recipe(SklearnRecipe, train)
    }

    def validate_recipe(self, batches: Batches) -> SklearnRecipe:
        self._create_estimators()
        return replace(self.spec.recipe, **_get_searchable_values(self.spec.recipe))

    def fit(self, split: TrainingSplit, options: FitOptions) -> Generator[Progress | Fitted[list]]:
        estimators = self._create_estimators()
        fitted = []
        for estimator, examples in zip(estimators, self.iter_examples(split), strict=True):
            options.deadline.check()
            fitted.append(self._fit_output(estimator, split.batches, examples, options.seed))
            yield Progress(len(fitted) / len(estimators), {})
        yield Fitted(fitted)

    def predict_output(self, model: Any, features: np.ndarray, class_count: int) -> np.ndarray:
        features = features.astype(np.float64)
        with explain_user_errors(self.spec.recipe.estimator):
            if not class_count:
                return np.asarray(model.predict(features), float).reshape(len(features), 1)
            if not hasattr(model, "predict_proba"):
                return np.eye(class_count)[model.predict(features)]
            probabilities = np.zeros((len(features), class_count))
            probabilities[:, model.classes_] = model.predict_proba(features)
            return probabilities

    def save(self, model: list) -> Arrays:
        recipe = self.spec.recipe
        with explain_user_errors(f"Storing the fitted {recipe.estimator}"):
            content = pickle_fitted(model, recipe.code[recipe.estimator])
        return {"pickle": np.frombuffer(content, np.uint8)}

    def load(self, weights: Arrays) -> list:
        if "pickle" not in weights:
            raise WeightShapeError("the array 'pickle' is missing")
        recipe = self.spec.recipe
        content, code = weights["pickle"].tobytes(), recipe.code[recipe.estimator]
        return unpickle_fitted(content, code, recipe.estimator, trust_code=recipe.trusts_models)

    @classmethod
    def mark_trusted(cls, weights: Arrays) -> None:
        mark_fitted_trusted(weights["pickle"].tobytes())

    @classmethod
    def build_search_space(cls, recipe: SklearnRecipe) -> dict[str, Any]:
        from optuna.distributions import FloatDistribution, IntDistribution

        search_space = {}
        for name, value in _get_searchable_values(recipe).items():
            distribution_type = IntDistribution if isinstance(value, int) else FloatDistribution
            search_space[name] = distribution_type(*_get_search_range(name, value), log=True)
        return search_space

    def _create_estimators(self) -> list:
        """Return an unfitted estimator for each output."""
        from sklearn.base import clone, is_classifier

        label = self.spec.recipe.estimator
        table_schema = self.spec.table_schema
        estimators_by_output = self.spec.recipe.load_estimators()
        estimators = []
        for name in table_schema.outputs:
            estimator = estimators_by_output.get(name, estimators_by_output.get(None))
            with explain_user_errors(label):
                is_valid = estimator is not None and is_classifier(estimator) == (
                    name in table_schema.classes
                )
            if not is_valid:
                kind = "classifier" if name in table_schema.classes else "regressor"
                raise UserCodeError(
                    f"{label} has no {kind} for the target {name}. For targets of both kinds, "
                    "define a dict with an estimator for each target's name.",
                    part=label,
                )
            estimators.append(clone(estimator))
        return estimators

    def _fit_output(self, estimator: Any, batches: Batches, examples: Examples, seed: int) -> Any:
        from sklearn.dummy import DummyClassifier

        label = self.spec.recipe.estimator
        if examples.class_count and not np.ptp(examples.labels):
            estimator = DummyClassifier()  # Most classifiers reject a single class.
        for name, value in estimator.get_params().items():
            if name.rpartition("__")[2] == "random_state" and value is None:
                estimator.set_params(**{name: seed})
        arguments = {}
        if np.ptp(examples.weights):
            arguments[_get_final_step(estimator)[0] + "sample_weight"] = examples.weights
            label += ", given the rows' weights,"
        features = read_feature_matrix(batches, examples.rows, np.float64)
        with explain_user_errors(label):
            estimator.fit(features, examples.labels, **arguments)
        return estimator


def _get_final_step(estimator: Any) -> tuple[str, Any]:
    """Return the last step of a pipeline, with the prefix of its parameters."""
    from sklearn.pipeline import Pipeline

    prefix = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return prefix, estimator


def _get_searchable_values(recipe: SklearnRecipe) -> dict[str, Any]:
    """Return the positive parameters that the estimators share, and accept over their range."""
    final_steps = [_get_final_step(item)[1] for item in recipe.load_estimators().values()]
    searchable_values = {}
    for name in SEARCH_FACTORS:
        values = [step.get_params(deep=False).get(name) for step in final_steps]
        if not all(type(value) in (int, float) and value == values[0] > 0 for value in values):
            continue
        value = type(getattr(SklearnRecipe, name))(values[0])
        maximum = _get_search_range(name, value)[1]
        if value == values[0] and all(_accepts_value(step, name, maximum) for step in final_steps):
            searchable_values[name] = value
    return searchable_values


def _get_search_range(name: str, value: Any) -> tuple[Any, Any]:
    factor = SEARCH_FACTORS[name]
    minimum = max(value // factor, 1) if isinstance(value, int) else value / factor
    return minimum, value * factor


def _accepts_value(estimator: Any, name: str, value: float) -> bool:
    """Return false if scikit-learn rejects `value`, as it does an `alpha` that is a quantile."""
    from sklearn.base import clone

    try:
        if hasattr(estimator, "_parameter_constraints"):
            clone(estimator).set_params(**{name: value})._validate_params()
    except ValueError:
        return False
    return True
