"""Scores groups of steps, and estimates their influences, by calls of an opaque scorer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from vent.models.metrics import GroupedSteps, sum_by_group
from vent.runtime.errors import UserCodeError

# A group's influence is measured against a sample of the other steps, which bounds its cost. With
# 32 groups, this fraction widens an interval by at most 6%.
REFERENCE_FRACTION = 1 / 128
MIN_REFERENCE_STEP_COUNT = 1 << 13


@dataclass(frozen=True)
class TargetSteps:
    """The steps on which one target has a label of positive weight."""

    labels: np.ndarray
    response: np.ndarray
    weights: np.ndarray
    group_indices: np.ndarray

    def take(self, rows: np.ndarray) -> "TargetSteps":
        return TargetSteps(*(array[rows] for array in vars(self).values()))

    def list_group_rows(self, group_count: int) -> list[np.ndarray]:
        """Return the ascending row indices of each group."""
        stop_offsets = np.bincount(self.group_indices, minlength=group_count).cumsum()
        return np.split(np.argsort(self.group_indices, kind="stable"), stop_offsets[:-1])


@dataclass(frozen=True, eq=False)
class ScorerSteps(GroupedSteps):
    """All the labeled steps. Each score is a call of the scorer for each target."""

    # Maps a target's index, labels, response and weights to a score, or raises `UserCodeError`.
    call_scorer: Callable[[int, np.ndarray, np.ndarray, np.ndarray], float]
    steps: dict[int, TargetSteps]  # by target index
    label_weights: np.ndarray

    def score(self) -> float:
        return self._total_score

    def score_groups(self) -> np.ndarray:
        scores = np.zeros(self.label_weights.shape)
        for index, target in self.steps.items():
            for group_index, rows in enumerate(target.list_group_rows(len(scores))):
                if len(rows):
                    scores[group_index, index] = self._score_target(index, target.take(rows))
        with np.errstate(invalid="ignore"):
            return scores.sum(axis=1) / np.count_nonzero(self.label_weights, axis=1)

    def compute_influences(self) -> np.ndarray:
        influences = [self._compute_target_influences(index) for index in self._labeled_indices]
        return np.mean(influences, axis=0)

    def merge_groups(self, new_indices: np.ndarray) -> Self:
        steps = {
            index: replace(target, group_indices=new_indices[target.group_indices])
            for index, target in self.steps.items()
        }
        label_weights = sum_by_group(self.label_weights, new_indices)
        return replace(self, steps=steps, label_weights=label_weights)

    def select_groups(self, group_indices: np.ndarray) -> Self:
        new_indices = np.full(len(self.label_weights), -1)
        new_indices[group_indices] = np.arange(len(group_indices))
        steps = {}
        for index, target in self.steps.items():
            renumbered = replace(target, group_indices=new_indices[target.group_indices])
            steps[index] = renumbered.take(np.flatnonzero(renumbered.group_indices >= 0))
        return replace(self, steps=steps, label_weights=self.label_weights[group_indices])

    def select_target(self, target_index: int) -> Self:
        keep_mask = np.arange(self.label_weights.shape[1]) == target_index
        steps = {index: target for index, target in self.steps.items() if index == target_index}
        return replace(self, steps=steps, label_weights=np.where(keep_mask, self.label_weights, 0))

    def explain_undefined_score(self) -> str:
        for index in self._labeled_indices:
            target = self.steps[index]
            try:
                self.call_scorer(index, target.labels, target.response, target.weights)
            except UserCodeError as error:
                return str(error).rstrip(".")
        return super().explain_undefined_score()

    @property
    def _labeled_indices(self) -> list[int]:
        return [index for index, target in self.steps.items() if len(target.labels)]

    @cached_property
    def _total_score(self) -> float:
        scores = [self._score_target(index, self.steps[index]) for index in self._labeled_indices]
        return float(np.mean(scores)) if scores else np.nan

    def _score_target(self, index: int, target: TargetSteps) -> float:
        try:
            return self.call_scorer(index, target.labels, target.response, target.weights)
        except UserCodeError:
            return np.nan

    def _compute_target_influences(self, index: int) -> np.ndarray:
        step_count = len(self.steps[index].labels)
        sample_size = max(MIN_REFERENCE_STEP_COUNT, int(step_count * REFERENCE_FRACTION))
        while True:
            influences = self._estimate_influences(index, min(sample_size, step_count))
            if sample_size >= step_count or not np.isnan(influences).any():
                return influences
            sample_size *= 4  # The sample may lack a rare class that the metric requires.

    def _estimate_influences(self, index: int, sample_size: int) -> np.ndarray:
        """Return (groups,), from the change in a sample's score when each group joins it.

        If the sample has all the steps, this is the grouped jackknife.
        """
        target = self.steps[index]
        step_count = len(target.labels)
        sample_rows = np.sort(np.random.default_rng(0).choice(step_count, sample_size, False))
        group_weights = self.label_weights[:, index]
        fractions = group_weights / group_weights.sum()
        deviations = np.zeros(len(fractions))  # of each group's score from that of the others
        for group_index, rows in enumerate(target.list_group_rows(len(fractions))):
            other_rows = sample_rows[target.group_indices[sample_rows] != group_index]
            if len(rows) and len(other_rows):
                joined = target.take(np.sort(np.append(other_rows, rows), kind="stable"))
                other_score = self._score_target(index, target.take(other_rows))
                change = self._score_target(index, joined) - other_score
                deviations[group_index] = change * joined.weights.sum() / group_weights[group_index]
                if np.isnan(change):
                    break
        influences = fractions * (1 - fractions) * deviations
        return influences - fractions * influences.sum()  # This removes the sample's own error.
