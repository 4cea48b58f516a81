"""The estimator of an imported run, which has stored predictions and no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from vent.features.batches import Batches
from vent.models.estimator import Arrays, Estimator, FitOptions, TrainingSplit
from vent.models.recipe import Recipe
from vent.runtime.errors import RunError


@dataclass(frozen=True)
class ImportedRecipe(Recipe):
    estimator_name = "imported"


class ImportedEstimator(Estimator[None]):
    recipe_type = ImportedRecipe

    def fit(self, split: TrainingSplit, options: FitOptions) -> NoReturn:
        raise RunError("An imported run cannot be trained.")

    def predict(self, models: Sequence[None], batches: Batches, rows: np.ndarray) -> NoReturn:
        raise RunError("An imported run can predict only the rows that it was imported for.")

    def save(self, model: None) -> Arrays:
        return {}

    def load(self, weights: Arrays) -> None:
        return None
