"""The interface between the pipeline and a model type. docs/architecture.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from vent.features.batches import Batches
from vent.features.scaling import Scaling
from vent.models.events import Checkpoint, History, Progress
from vent.models.metrics import Metric
from vent.models.recipe import PartCatalog, Preset, Recipe
from vent.runtime.deadline import Deadline
from vent.runtime.errors import FoldError
from vent.runtime.hardware import get_training_concurrency
from vent.tables.schema import TableSchema

Arrays = dict[str, np.ndarray]
# A model's (steps, prediction columns) array at each stage that it has. RAW_PREDICTION never
# depends on the side input, and SECOND_STAGE_PREDICTION reads it. Both are names in stored files.
RAW_PREDICTION, SECOND_STAGE_PREDICTION = "prediction", "assisted"
StagePredictions = dict[str, np.ndarray]


@dataclass(frozen=True)
class ModelSpec:
    """The configuration that all models of a run share."""

    recipe: Any  # an instance of the estimator's `recipe_type`
    table_schema: TableSchema
    metric: Metric
    parts: PartCatalog
    second_stage: str  # the location of the task's second stage, as in `parts`, if it has one
    feature_scaling: Scaling
    target_count: int  # the prediction columns, and any further targets that the models learn
    model_count: int  # the number of models in the run, which determines the threads per model


@dataclass(frozen=True)
class TrainingSplit:
    """The rows of the features that one model trains on, and those that it is scored on."""

    batches: Batches  # the features and targets of all the rows
    segments: np.ndarray  # the contiguous ranges of rows that it may read, as windows
    row_weights: np.ndarray  # (rows,): 0 where it may not learn the label
    held_out_rows: np.ndarray

    def __post_init__(self) -> None:
        if not self.row_weights.any():
            raise FoldError("No labeled step is left to train on. Use fewer folds or less context.")


@dataclass(frozen=True)
class FitOptions:
    model_index: int
    seed: int
    owner: str  # the tag that identifies this model's checkpoints
    deadline: Deadline
    checkpoint: bytes | None = None  # the content of the last `Checkpoint`, to resume from
    initial_weights: Arrays | None = None  # from the run that `--from` names
    target_dtype: str = "float64"  # the dtype of the codec's arithmetic
    score_weights: np.ndarray | None = None  # (held-out rows,), for a score in the history
    # Maps held-out predictions to the final score, if the history should record that.
    score_final: Callable[[np.ndarray], float] | None = None


@dataclass(frozen=True)
class Fitted[Model]:
    """The last event of `fit`."""

    model: Model
    history: History = field(default_factory=list)


class Estimator[Model](ABC):
    """Fits, saves and loads the models of one run, and predicts with them.

    `Model` is whatever the estimator needs for one fitted model. Several threads may call `fit` at
    once. No method accesses a run's files, so that the same code runs on a Ray worker.
    """

    recipe_type: ClassVar[type[Recipe]]
    presets: ClassVar[Mapping[str, Preset]] = {}  # `--preset NAME` selects this estimator.
    supports_initial_weights: ClassVar[bool] = False  # whether `fit` uses them, for `--from`
    supports_accelerators: ClassVar[bool] = False
    reads_windows: ClassVar[bool] = True  # False if a prediction reads only its own row's features

    def __init__(self, spec: ModelSpec, thread_count: int | None = None) -> None:
        """`thread_count` is the threads per operation. By default the models divide the cores."""
        self.spec = spec
        self.thread_count = thread_count

    @abstractmethod
    def fit(
        self, split: TrainingSplit, options: FitOptions
    ) -> Generator[Progress | Checkpoint | Fitted[Model]]:
        """Train one model. Yield any progress and checkpoints, and then the fitted model."""

    @abstractmethod
    def predict(self, models: Sequence[Model], batches: Batches, rows: np.ndarray) -> np.ndarray:
        """Return (models, rows, prediction columns) for these ascending rows.

        A number is in its own units. A class target has a probability for each of its classes.
        """

    @abstractmethod
    def save(self, model: Model) -> Arrays:
        """Return the model as named arrays, which are stored without a pickle."""

    @abstractmethod
    def load(self, weights: Arrays) -> Model:
        """Return the model that `save` converted to `weights`."""

    def predict_stages(self, model: Model, batches: Batches, rows: np.ndarray) -> StagePredictions:
        """Return the predictions of each stage. A model with a second stage overrides this."""
        return {RAW_PREDICTION: self.predict([model], batches, rows)[0]}

    def predict_next(
        self, models: Sequence[Model], batches: Batches, rows: np.ndarray, states: list[Any]
    ) -> tuple[np.ndarray, list[Any]]:
        """Return `predict` of the new last `rows` of causal sequences, and each one's new state.

        Each sequence of `batches` starts at the window of its last earlier row. Its state is None
        at first, and lets an override skip the earlier rows. It must not be mutated.
        """
        return self.predict(models, batches, rows), states

    def export_files(self, model: Model) -> dict[str, bytes]:
        """Return files that other tools can read, by name. vent stores but never reads them."""
        return {}

    def validate_recipe(self, batches: Batches) -> Recipe:
        """Raise if the recipe cannot train on these features; else return it, completed."""
        return self.spec.recipe

    @classmethod
    def mark_trusted(cls, weights: Arrays) -> None:
        """Record that this user trained `weights`, if loading them can run code."""
        return None

    @classmethod
    def is_accelerated(cls) -> bool:
        """Return whether it trains on a GPU or a TPU in this process."""
        return False

    @classmethod
    def has_dedicated_devices(cls) -> bool:
        """Return whether each concurrent job has exclusive use of a device."""
        return False

    @classmethod
    def get_concurrency(cls, job_count: int) -> int:
        """Return the maximum concurrency for `job_count` jobs."""
        return get_training_concurrency(job_count)

    @classmethod
    def report_unused_devices(cls) -> None:
        """Log any accelerator that is present but unusable."""
        return None

    @classmethod
    def build_search_space(cls, recipe: Any) -> dict[str, Any]:
        """Return an Optuna distribution for each setting that `vent tune` searches."""
        return {}
