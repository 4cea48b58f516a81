"""The confusion matrix of each class target, with the precision and the recall of each class."""

from dataclasses import dataclass

import numpy as np

from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.evaluation.grouping import iter_chunk_slices
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, OofPredictions
from vent.runtime.display import Displayable, DisplayElement, TextTable


@dataclass(frozen=True)
class Confusion(Displayable):
    """The labeled steps of one target, which count equally. The field names are JSON keys."""

    target: str
    classes: list[str]
    counts: list[list[int]]  # (true classes, predicted classes)
    precision: list[float | None]  # None for a class that is never predicted
    recall: list[float | None]  # None for a class that has no label

    @classmethod
    def from_counts(cls, target: str, classes: list[str], counts: np.ndarray) -> "Confusion":
        correct_counts = counts.diagonal().tolist()
        precision = _divide_counts(correct_counts, counts.sum(axis=0).tolist())
        recall = _divide_counts(correct_counts, counts.sum(axis=1).tolist())
        return cls(target, classes, counts.tolist(), precision, recall)

    def get_display_elements(self) -> list[DisplayElement]:
        rows = []
        for index, name in enumerate(self.classes):
            counts = [f"{count:,}" for count in self.counts[index]]
            fractions = map(_format_fraction, (self.precision[index], self.recall[index]))
            rows.append([name, *counts, *fractions])
        return [
            f"Steps by true {self.target} (rows) and predicted {self.target} (columns):",
            TextTable([self.target, *self.classes, "precision", "recall"], rows),
        ]


def compute_confusions(oof: OofPredictions) -> list[Confusion]:
    """Return each class target's confusion, for the classes that a submission would hold."""
    task = oof.task
    stage = FINAL_PREDICTION if oof.has_final else RAW_PREDICTION
    confusions = []
    for index, target in enumerate(task.targets):
        if target not in task.classes:
            continue
        classes = list(task.classes[target])
        counts = np.zeros((len(classes), len(classes)), np.int64)
        for chunk in map(oof.take, iter_chunk_slices(len(oof))):
            labels = chunk.get_labels(index)
            predicted = task.scorer.select_classes(index, chunk.get_predictions(stage, index))
            valid_mask = ~np.isnan(labels)
            pairs = labels[valid_mask].astype(np.intp) * len(classes) + predicted[valid_mask]
            counts += np.bincount(pairs, minlength=counts.size).reshape(counts.shape)
        confusions.append(Confusion.from_counts(target, classes, counts))
    return confusions


def _divide_counts(counts: list[int], totals: list[int]) -> list[float | None]:
    return [count / total if total else None for count, total in zip(counts, totals, strict=True)]


def _format_fraction(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.3f}"
