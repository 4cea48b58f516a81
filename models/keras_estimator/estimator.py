"""The Keras Transformer behind the `Estimator` interface. Keras loads at the first use."""

import threading
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vent.features.batches import Batches
from vent.models.estimator import (
    Arrays,
    Estimator,
    FitOptions,
    Fitted,
    ModelSpec,
    StagePredictions,
    TrainingSplit,
)
from vent.models.events import Checkpoint, Progress
from vent.models.keras_estimator.presets import PRESETS
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.models.keras_estimator.recipe_validation import validate_recipe

if TYPE_CHECKING:
    from vent.models.keras_estimator.engine import Engine, KerasModel


class KerasEstimator(Estimator["KerasModel"]):
    recipe_type = KerasRecipe
    presets = PRESETS
    supports_initial_weights = True
    supports_accelerators = True

    def __init__(self, spec: ModelSpec, thread_count: int | None = None) -> None:
        super().__init__(spec, thread_count)
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()

    @property
    def engine(self) -> "Engine":
        from vent.models.keras_estimator.engine import Engine

        with self._engine_lock:
            if self._engine is None:
                self._engine = Engine(self.spec, self.thread_count)
            return self._engine

    def fit(
        self, split: TrainingSplit, options: FitOptions
    ) -> Generator[Progress | Checkpoint | Fitted["KerasModel"]]:
        return self.engine.fit(split, options)

    def predict(
        self, models: Sequence["KerasModel"], batches: Batches, rows: np.ndarray
    ) -> np.ndarray:
        return self.engine.predict(models, batches, rows)

    def predict_next(
        self, models: Sequence["KerasModel"], batches: Batches, rows: np.ndarray, states: list[Any]
    ) -> tuple[np.ndarray, list[Any]]:
        return self.engine.predict_next(models, batches, rows, states)

    def predict_stages(
        self, model: "KerasModel", batches: Batches, rows: np.ndarray
    ) -> StagePredictions:
        return self.engine.predict_stages(model, batches, rows)

    def save(self, model: "KerasModel") -> Arrays:
        return self.engine.save(model)

    def load(self, weights: Arrays) -> "KerasModel":
        return self.engine.load(weights)

    def export_files(self, model: "KerasModel") -> dict[str, bytes]:
        return self.engine.export_files(model)

    def validate_recipe(self, batches: Batches) -> KerasRecipe:
        return validate_recipe(self.spec, batches)

    @classmethod
    def is_accelerated(cls) -> bool:
        from vent.models import backend

        return backend.IS_ACCELERATED

    @classmethod
    def has_dedicated_devices(cls) -> bool:
        from vent.models.devices import list_devices

        return cls.is_accelerated() or len(list_devices()) > 1

    @classmethod
    def get_concurrency(cls, job_count: int) -> int:
        from vent.models.devices import list_devices

        if cls.has_dedicated_devices():
            return min(job_count, len(list_devices()))
        return super().get_concurrency(job_count)

    @classmethod
    def report_unused_devices(cls) -> None:
        from vent.models.devices import report_unused_gpu

        report_unused_gpu()

    @classmethod
    def build_search_space(cls, recipe: KerasRecipe) -> dict[str, Any]:
        """Return ranges that contain the recipe's values, so that it can be the first trial."""
        from optuna import distributions

        heads = recipe.heads
        learning_rate = recipe.learning_rate
        widths = {max(4, round(recipe.width * scale / heads)) * heads for scale in (0.75, 1.5)}
        max_decay = min(max(2 * recipe.weight_decay, 0.2), 10)
        return {
            "learning_rate": distributions.FloatDistribution(
                learning_rate / 4, learning_rate * 4, log=True
            ),
            "weight_decay": distributions.FloatDistribution(0, max_decay),
            "dropout": distributions.FloatDistribution(0, max(recipe.dropout, 0.2)),
            "width": distributions.CategoricalDistribution(sorted({recipe.width, *widths})),
            "blocks": distributions.IntDistribution(max(1, recipe.blocks - 2), recipe.blocks + 2),
        }
