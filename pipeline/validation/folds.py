"""The fold that holds out each step, and the steps on which each fold's model may train."""

from dataclasses import dataclass, field

import numpy as np

from vent.pipeline.validation.schemes import Scheme
from vent.storage.fingerprints import compute_checksum
from vent.storage.records import convert_to_array
from vent.tables.sequences import Sequences

DEFAULT_FOLD_COUNT = 5
MAX_FOLD_COUNT = 100  # A fold index is stored as int8.
NO_FOLD = -1  # the fold index of a step that no fold holds out


@dataclass(frozen=True)
class Folds:
    """A fold assignment. Its fields are stored in folds.npz under these names.

    It has one entry for each training sequence or, if `steps` is set, for each block of one.
    Sequence indices count the training sequences first, and then any extra ones.
    """

    ids: np.ndarray  # (entries,): the sequence id
    fold: np.ndarray  # (entries,) int8: the fold that holds out the entry, or NO_FOLD
    # (pairs, 2): a sequence index, and a fold that excludes it because it holds out a duplicate.
    barred: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    steps: np.ndarray | None = None  # (entries,): the number of scored steps in each block
    # (folds, sequences), for forward folds: the length of the prefix that a fold trains on.
    training_lengths: np.ndarray | None = None

    @classmethod
    def from_steps(cls, train: Sequences, step_folds: np.ndarray) -> "Folds":
        """Build the blocks from (scored steps,) folds. Every sequence gets at least one entry."""
        starts = train.scored_starts
        transitions = np.setdiff1d(np.flatnonzero(np.diff(step_folds)) + 1, starts)
        block_starts = np.concatenate([starts[:-1], transitions])
        sequence_indices = np.concatenate(
            [np.arange(len(train)), np.searchsorted(starts, transitions) - 1]
        )
        order = np.lexsort((block_starts, sequence_indices))
        block_starts = block_starts[order]
        block_lengths = np.diff(block_starts, append=len(step_folds))
        block_folds = step_folds[np.minimum(block_starts, len(step_folds) - 1)].astype(np.int8)
        return cls(
            convert_to_array(train.ids)[sequence_indices[order]], block_folds, steps=block_lengths
        )

    @property
    def count(self) -> int:
        return int(self.fold.max()) + 1

    @property
    def scheme(self) -> Scheme:
        if self.steps is None:
            return "groups"
        return "forward" if NO_FOLD in self.fold else "blocks"

    @property
    def splits_sequences(self) -> bool:
        return self.steps is not None

    @property
    def fingerprint(self) -> str:
        arrays = self.fold, self.barred, self.steps, self.training_lengths
        return compute_checksum(*(array.ravel() for array in arrays if array is not None))

    def get_step_folds(self, train: Sequences) -> np.ndarray:
        """Return (scored steps,): the fold that holds out each step, or NO_FOLD."""
        return self.fold.repeat(np.diff(train.scored_starts) if self.steps is None else self.steps)

    def get_held_out_indices(self, fold_index: int) -> np.ndarray:
        """Return the indices of the sequences that a fold holds out entirely."""
        if self.splits_sequences:
            return np.zeros(0, int)
        return np.flatnonzero(self.fold == fold_index)

    def get_training_indices(self, fold_index: int, sequence_count: int) -> np.ndarray:
        """Return the sequences that a fold trains on. `sequence_count` includes the extra ones."""
        excluded_indices = np.append(
            self.get_held_out_indices(fold_index), self._get_excluded_indices(fold_index)
        )
        return np.delete(np.arange(sequence_count), excluded_indices)

    def get_training_lengths(self, model_index: int) -> np.ndarray | None:
        """Return (sequences,) row counts for a forward fold; None if a model has no such limit."""
        if self.training_lengths is None or model_index == self.count:
            return None
        return self.training_lengths[model_index]

    def build_training_mask(self, fold_index: int, train: Sequences) -> np.ndarray:
        """Return (scored steps,): whether the fold's model may train on each step of `train`."""
        sequence_mask = np.ones(len(train), bool)
        excluded_indices = self._get_excluded_indices(fold_index)
        sequence_mask[excluded_indices[excluded_indices < len(train)]] = False
        step_mask = sequence_mask.repeat(np.diff(train.scored_starts))
        step_mask &= self.get_step_folds(train) != fold_index
        max_lengths = self.get_training_lengths(fold_index)
        if max_lengths is not None:
            is_in_prefix = train.positions < max_lengths[: len(train)].repeat(train.lengths)
            step_mask &= is_in_prefix[train.scored]
        return step_mask

    def _get_excluded_indices(self, fold_index: int) -> np.ndarray:
        return self.barred[self.barred[:, 1] == fold_index, 0]


def build_empty_folds(train: Sequences) -> Folds:
    """Return the assignment of a run without validation: no sequence is held out."""
    return Folds(convert_to_array(train.ids), np.full(len(train), NO_FOLD, np.int8))
