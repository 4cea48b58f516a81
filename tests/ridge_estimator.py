"""Ridge regression on each step's features: an estimator without Keras, which trains instantly.

conftest.py registers it, so that `--preset ridge` selects it in this process.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vent.models.estimator import Estimator, Fitted
from vent.models.recipe import Recipe
from vent.runtime.settings import bounded_field


@dataclass(frozen=True)
class RidgeRecipe(Recipe):
    estimator_name = "ridge"

    penalty: float = bounded_field(0.01, 1e-9, 1e9)  # per training step


class RidgeEstimator(Estimator):
    """A model is a (features + 1, prediction columns) array of coefficients, the intercept last.

    A class target is regressed on its probabilities.
    """

    recipe_type = RidgeRecipe
    presets: ClassVar = {"ridge": lambda train: RidgeRecipe()}
    supports_initial_weights = True  # The penalty shrinks toward them.

    def fit(self, split, options):
        rows = np.flatnonzero(split.row_weights)
        design = self._build_design_matrix(split.batches, rows)
        penalties = np.diag([self.spec.recipe.penalty] * (design.shape[1] - 1) + [0])
        all_labels = split.batches.get_labels(rows)
        if self.spec.table_schema.classes:
            all_labels = split.batches.get_targets(rows)
        priors = np.zeros((design.shape[1], all_labels.shape[1]))
        if options.initial_weights is not None:
            priors = self.load(options.initial_weights)
        coefficients = []
        for labels, prior in zip(all_labels.T, priors.T, strict=True):
            weights = split.row_weights[rows] * ~np.isnan(labels)
            weighted = design.T * weights / weights.sum()
            moments = weighted @ design + penalties
            right_side = weighted @ np.nan_to_num(labels) + penalties @ prior
            coefficients.append(np.linalg.solve(moments, right_side))
        yield Fitted(np.stack(coefficients, axis=1))

    def predict(self, models, batches, rows):
        design = self._build_design_matrix(batches, rows)
        predictions = np.stack([design @ coefficients for coefficients in models])
        layout = self.spec.table_schema.output_layout
        for columns in layout.class_slices:
            predictions[..., columns] = predictions[..., columns].clip(0)
        return layout.normalize_probabilities(predictions)

    def save(self, model):
        return {"coefficients": model}

    def load(self, weights):
        return weights["coefficients"]

    @classmethod
    def build_search_space(cls, recipe):
        from optuna.distributions import FloatDistribution

        return {"penalty": FloatDistribution(recipe.penalty / 100, recipe.penalty * 100, log=True)}

    def _build_design_matrix(self, batches, rows):
        values = batches.get_features(rows)
        center, scale = self.spec.feature_scaling
        return np.column_stack([np.nan_to_num((values - center) / scale), np.ones(len(rows))])
