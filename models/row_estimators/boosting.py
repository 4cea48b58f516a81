"""Fits LightGBM to one output, for as many rounds as its own training rows support."""

import math
import os
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vent.features.batches import Batches
from vent.models.events import Progress
from vent.models.row_estimators.base import Examples, read_feature_matrix
from vent.models.startup import import_private_package
from vent.runtime.deadline import Deadline
from vent.runtime.errors import PlatformError

if TYPE_CHECKING:
    import lightgbm

VALIDATION_BLOCK_COUNT = 8  # the contiguous blocks of training rows that choose the round count
MIN_VALIDATION_INTERVAL = 5  # One block in this many validates, or fewer in a large table.
VALIDATION_ROW_COUNT = 20_000  # what those blocks then total
MAX_OMITTED_FRACTION = 0.1  # A model that omits fewer of the examples than this is not refitted.
# The search stops unless STALL_LENGTH / learning_rate rounds lower the loss by this factor.
STALL_FACTOR = 0.995
STALL_LENGTH = 2.0
PROGRESS_INTERVAL = 20  # in rounds
# GNU OpenMP's threads spin this many times at a barrier before they sleep. With its default of
# 300,000, training is several times slower while other processes occupy the cores.
OPENMP_SPIN_COUNT = 1000


@dataclass(frozen=True)
class BoostingPlan:
    """The configuration of one output's boosting."""

    parameters: dict[str, Any]  # LightGBM's
    max_round_count: int
    max_row_count: int
    stops_early: bool
    deadline: Deadline
    build_progress: Callable[[float], Progress]  # from the fraction of this output that is done

    def fit(self, batches: Batches, examples: Examples) -> Generator[Progress, None, str]:
        """Yield progress, and return the model's text.

        The round count is the best one on blocks of `examples` that a first model does not learn.
        """
        rng = np.random.default_rng(self.parameters["seed"])
        if len(examples) > self.max_row_count:
            indices = rng.choice(len(examples), self.max_row_count, replace=False)
            examples = examples.take(np.sort(indices))
        dataset = self._build_dataset(batches, examples)
        round_count = self.max_round_count
        validation_mask = select_validation_rows(examples.rows, batches.features.starts)
        if self.stops_early and validation_mask.any():
            model = self._create_model(dataset.subset(np.flatnonzero(~validation_mask).tolist()))
            model.add_valid(dataset.subset(np.flatnonzero(validation_mask).tolist()), "validation")
            round_count = yield from self._search_round_count(model)
            lacks_class = (
                examples.class_count
                and not np.isin(examples.labels, examples.labels[~validation_mask]).all()
            )
            if validation_mask.mean() < MAX_OMITTED_FRACTION and not lacks_class:
                return model.model_to_string(num_iteration=round_count)
            # More rows support proportionally more rounds.
            round_count = min(round(round_count / (~validation_mask).mean()), self.max_round_count)
        model = self._create_model(dataset)
        for index in range(round_count):
            yield from self._add_round(model, index, (1 + index / round_count) / 2)
        return model.model_to_string()

    def _search_round_count(self, model: "lightgbm.Booster") -> Generator[Progress, None, int]:
        stall_round_count = math.ceil(STALL_LENGTH / self.parameters["learning_rate"])
        losses = []
        for index in range(self.max_round_count):
            yield from self._add_round(model, index, index / self.max_round_count / 2)
            losses.append(model.eval_valid()[0][2])
            earlier_losses = losses[:-stall_round_count]
            if earlier_losses and min(losses) >= STALL_FACTOR * min(earlier_losses):
                break
        return int(np.argmin(losses)) + 1

    def _add_round(
        self, model: "lightgbm.Booster", index: int, done_fraction: float
    ) -> Generator[Progress]:
        self.deadline.check()
        model.update()
        if index % PROGRESS_INTERVAL == 0:
            yield self.build_progress(done_fraction)

    def _build_dataset(self, batches: Batches, examples: Examples) -> "lightgbm.Dataset":
        features = read_feature_matrix(batches, examples.rows)
        return (
            import_lightgbm()
            .Dataset(features, examples.labels, weight=examples.weights, params=self.parameters)
            .construct()
        )

    def _create_model(self, dataset: "lightgbm.Dataset") -> "lightgbm.Booster":
        return import_lightgbm().Booster(self.parameters, dataset)


def select_validation_rows(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return a mask of evenly spaced blocks of the ascending `rows`.

    Neighboring steps are alike, so a block is contiguous, and divides only a sequence that is
    longer than the distance between two blocks. `starts` is (sequences + 1,).
    """
    interval = max(MIN_VALIDATION_INTERVAL, len(rows) // VALIDATION_ROW_COUNT)
    block_length = len(rows) / (interval * VALIDATION_BLOCK_COUNT)
    sequence_indices = np.searchsorted(starts, rows, side="right") - 1
    offsets = np.searchsorted(rows, starts)
    is_long = np.diff(offsets)[sequence_indices] > interval * block_length
    ranks = np.where(is_long, np.searchsorted(rows, rows), offsets[sequence_indices])
    return (ranks // block_length) % interval == interval // 2


def import_lightgbm() -> Any:
    if "OMP_WAIT_POLICY" not in os.environ:  # OpenMP reads both variables once, when it loads.
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    try:
        return import_private_package("lightgbm", "pandas", "sklearn")
    except (ImportError, OSError) as error:
        raise PlatformError(
            f"LightGBM does not load: {error}. It needs `pip install lightgbm`, and OpenMP: "
            "`brew install libomp` on macOS, or the package libgomp1 on Linux."
        ) from None
