"""Gradient-boosted trees, by LightGBM. A model is stored as its text, which runs no code."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from vent.features.batches import Batches
from vent.models.estimator import Arrays, FitOptions, Fitted, TrainingSplit
from vent.models.events import Progress, WeightShapeError
from vent.models.recipe import Preset
from vent.models.row_estimators.base import Examples, RowEstimator
from vent.models.row_estimators.boosting import BoostingPlan, import_lightgbm
from vent.models.row_estimators.tree_text import format_trees, parse_trees
from vent.models.row_estimators.trees_recipe import TreesRecipe, build_trees_recipe
from vent.runtime.hardware import get_threads_per_operation

if TYPE_CHECKING:
    import lightgbm

FIXED_PARAMETERS = {
    "verbosity": -1,
    # With these two, a model depends neither on timing nor on the number of threads.
    "deterministic": True,
    "force_col_wise": True,
    "max_bin": 127,
    "min_data_in_bin": 1,
    "lambda_l2": 1.0,
}
# A rare class has a tiny Hessian, so its Newton steps need bounds.
CLASS_PARAMETERS = {"lambda_l2": 10.0, "max_delta_step": 2.0, "max_bin": 63}


@dataclass(frozen=True)
class Forest:
    """One output's model."""

    text: str  # LightGBM's
    booster: "lightgbm.Booster"  # predicts (rows, scores) raw scores
    scaling: np.ndarray  # (2,): a number is its raw score times the second, plus the first
    class_indices: np.ndarray  # the classes that it learned, ascending; empty for a number


class TreesEstimator(RowEstimator[Forest]):
    recipe_type = TreesRecipe
    presets: ClassVar[Mapping[str, Preset]] = {"trees": build_trees_recipe}

    def fit(
        self, split: TrainingSplit, options: FitOptions
    ) -> Generator[Progress | Fitted[list[Forest]]]:
        forests: list[Forest] = []

        def build_progress(fraction: float) -> Progress:
            return Progress((len(forests) + fraction) / len(self.spec.table_schema.outputs), {})

        for examples in self.iter_examples(split):
            forest = yield from self._fit_forest(split.batches, examples, options, build_progress)
            forests.append(forest)
        yield Fitted(forests)

    def predict_output(self, model: Forest, features: np.ndarray, class_count: int) -> np.ndarray:
        scores = model.booster.predict(
            features, raw_score=True, num_threads=self._get_thread_count()
        )
        scores = np.reshape(scores, (len(features), -1))
        if not class_count:
            center, scale = model.scaling
            return scores * scale + center
        if len(model.class_indices) == 2:  # The one score is the second class's log-odds.
            scores = np.hstack([np.zeros_like(scores), scores])
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities = np.zeros((len(features), class_count))
        probabilities[:, model.class_indices] = odds / odds.sum(axis=1, keepdims=True)
        return probabilities

    def save(self, model: list[Forest]) -> Arrays:
        weights = {}
        for index, forest in enumerate(model):
            weights[f"text_{index}"] = np.frombuffer(forest.text.encode(), np.uint8)
            weights[f"scaling_{index}"] = forest.scaling
            weights[f"classes_{index}"] = forest.class_indices
        return weights

    def load(self, weights: Arrays) -> list[Forest]:
        class_counts = self.spec.table_schema.output_layout.class_counts
        try:
            return [
                self._parse_forest(
                    weights[f"text_{index}"].tobytes().decode(),
                    weights[f"scaling_{index}"],
                    weights[f"classes_{index}"],
                    class_count,
                )
                for index, class_count in enumerate(class_counts)
            ]
        except KeyError as error:
            raise WeightShapeError(f"the array {error} is missing") from None
        except (TypeError, ValueError) as error:
            raise WeightShapeError(str(error)) from None

    def export_files(self, model: list[Forest]) -> dict[str, bytes]:
        return {f"trees-{index}.txt": forest.text.encode() for index, forest in enumerate(model)}

    @classmethod
    def build_search_space(cls, recipe: TreesRecipe) -> dict[str, Any]:
        """Return ranges that contain the recipe's values, so that it can be the first trial."""
        from optuna.distributions import FloatDistribution, IntDistribution

        rate, leaves, leaf_rows = recipe.learning_rate, recipe.leaves, recipe.leaf_rows
        return {
            "learning_rate": FloatDistribution(max(rate / 3, 1e-4), min(rate * 2, 1), log=True),
            "leaves": IntDistribution(max(leaves // 4, 2), min(leaves * 4, 4096), log=True),
            "leaf_rows": IntDistribution(
                max(leaf_rows // 8, 1), min(leaf_rows * 8, 10**6), log=True
            ),
            "feature_fraction": FloatDistribution(min(recipe.feature_fraction, 0.05), 1, log=True),
        }

    def _fit_forest(
        self,
        batches: Batches,
        examples: Examples,
        options: FitOptions,
        build_progress: Callable[[float], Progress],
    ) -> Generator[Progress, None, Forest]:
        recipe = self.spec.recipe
        if examples.class_count:
            scaling = np.array([0.0, 1.0])
            class_indices, labels = np.unique(examples.labels, return_inverse=True)
        else:  # LightGBM's labels are float32, which would lose digits to an offset.
            scaling = np.array([np.median(examples.labels), examples.labels.std() or 1.0])
            class_indices = np.zeros(0, int)
            labels = (examples.labels - scaling[0]) / scaling[1]
        parameters = {
            **FIXED_PARAMETERS,
            **(CLASS_PARAMETERS if examples.class_count else {}),
            "objective": self._choose_objective(len(class_indices)),
            "num_class": _count_scores(len(class_indices)),
            "learning_rate": recipe.learning_rate,
            "num_leaves": recipe.leaves,
            "min_data_in_leaf": recipe.leaf_rows,
            "feature_fraction": recipe.feature_fraction,
            "seed": options.seed,
            "num_threads": self._get_thread_count(),
        }
        plan = BoostingPlan(
            parameters=parameters,
            max_round_count=recipe.rounds,
            max_row_count=recipe.max_rows,
            stops_early=recipe.early_stopping,
            deadline=options.deadline,
            build_progress=build_progress,
        )
        text = yield from plan.fit(batches, replace(examples, labels=labels))
        return self._parse_forest(text, scaling, class_indices, examples.class_count)

    def _choose_objective(self, learned_class_count: int) -> str:
        if learned_class_count > 2:
            return "multiclass"
        if learned_class_count:
            return "binary"
        objective = self.spec.recipe.objective
        if objective == "metric" and self.spec.metric.default_loss == "absolute":
            objective = "absolute"
        return "l1" if objective == "absolute" else "l2"

    def _parse_forest(
        self, text: str, scaling: np.ndarray, class_indices: np.ndarray, class_count: int
    ) -> Forest:
        """Return a forest of an output that has `class_count` classes. Raises ValueError."""
        if scaling.shape != (2,) or not np.isfinite(scaling).all():
            raise ValueError("the labels' center and scale are not two finite numbers")
        valid_indices = np.flatnonzero(np.isin(np.arange(class_count), class_indices))
        if not np.array_equal(valid_indices, class_indices) or (
            class_count and not len(valid_indices)
        ):
            raise ValueError(f"the class indices are invalid for {class_count} classes")
        shape = self.spec.feature_scaling.shape[1], _count_scores(len(valid_indices))
        booster = import_lightgbm().Booster(
            model_str=format_trees(parse_trees(text, *shape), *shape)
        )
        return Forest(text, booster, scaling, valid_indices)

    def _get_thread_count(self) -> int:
        """LightGBM's thread count is global, so all concurrent calls must pass the same one."""
        return self.thread_count or get_threads_per_operation(self.spec.model_count)


def _count_scores(learned_class_count: int) -> int:
    """Return the number of trees in a round."""
    return learned_class_count if learned_class_count > 2 else 1
