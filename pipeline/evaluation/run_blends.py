"""Scores blends of stored runs on their training data."""

import functools
from collections.abc import Sequence

import numpy as np

from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.blending import PARTITION_COUNT, Blend, BlendObjective
from vent.pipeline.evaluation.oof import load_oof_array
from vent.pipeline.runs.run import Run
from vent.pipeline.validation.folds import NO_FOLD

MAX_SEGMENT_STEP_COUNT = 1024  # the most consecutive steps of a sequence in one partition


class OofScorer:
    """Loads each run's out-of-fold predictions once, and post-processes as a predictor would."""

    def __init__(
        self, data: Dataset, *, use_side_input: bool, step_weights: np.ndarray | None = None
    ) -> None:
        self._data = data
        self._step_weights = data.train.score_weights
        if step_weights is not None:
            factors = 1 if self._step_weights is None else self._step_weights
            self._step_weights = step_weights * factors
        self._train = data.train if use_side_input else data.train.without_side_input()
        self._postprocess = data.post_processor.build_postprocess_fn(self._train)
        self._predictions: dict[str, np.ndarray] = {}

    def load_candidates(self, runs: Sequence[Run]) -> list[np.ndarray]:
        """Return each run's (scored steps, columns) predictions before post-processing."""
        for run in runs:
            if run.name not in self._predictions:
                stage = run.get_stage(self._train.side_input is not None)
                self._predictions[run.name] = load_oof_array(run, self._data, stage)
        return [self._predictions[run.name] for run in runs]

    def find_covered_steps(self, runs: Sequence[Run]) -> np.ndarray:
        """Return (scored steps,): whether all the runs hold each step out in some fold."""
        is_covered = np.ones(self._train.scored_starts[-1], bool)
        for run in runs:
            if run.record.is_forward:
                is_covered &= run.folds.get_step_folds(self._train) != NO_FOLD
        return is_covered

    def build_objective(self, runs: Sequence[Run]) -> BlendObjective:
        """Return the objective on the steps that all these runs hold out."""
        task = self._data.task
        side_input = self._train.side_input
        weights = self._step_weights
        is_covered = self.find_covered_steps(runs)
        if not is_covered.all():
            weights = is_covered if weights is None else is_covered * weights
        return BlendObjective(
            metric=task.scorer,
            labels=self._train.labels[:, : len(task.targets)],
            postprocess=self._postprocess,
            partitions=self._partitions,
            step_weights=weights,
            exact_mask=None if side_input is None else ~np.isnan(side_input.values),
        )

    def compute_final(self, runs: Sequence[Run], blend: Blend) -> np.ndarray:
        """Return the (scored steps, columns) final predictions of a blend of these runs."""
        members, member_blend = _select_members(runs, blend)
        return self.build_objective(members).compute_final(
            self.load_candidates(members), member_blend
        )

    def score(self, runs: Sequence[Run], blend: Blend) -> float:
        members, member_blend = _select_members(runs, blend)
        return self.build_objective(members).score(self.load_candidates(members), member_blend)

    @functools.cached_property
    def _partitions(self) -> np.ndarray:
        lengths = np.diff(self._train.compute_segment_starts(MAX_SEGMENT_STEP_COUNT))
        return (np.arange(len(lengths)) % PARTITION_COUNT).astype(np.int8).repeat(lengths)


def _select_members(runs: Sequence[Run], blend: Blend) -> tuple[list[Run], Blend]:
    """Return only the blend's runs, so that no other is loaded, and the blend over those."""
    members = [runs[index] for index in blend.members]
    return members, Blend(list(range(len(members))), blend.weights, blend.partition_weights)
