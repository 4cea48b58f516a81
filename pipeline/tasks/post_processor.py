"""The post-processing interface of a task. The base class, for users' tasks, is the identity."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from vent.models.recipe import Recipe
from vent.tables.sequences import Sequences


@dataclass(frozen=True)
class SideInputTerms:
    """The terms that messages use for a post-processor's side input."""

    noun: str  # in the plural
    participle: str  # describes an exact step, whose target the side input determines
    disabling_option: str  # the command-line option that disables the side input


@dataclass(frozen=True)
class ScoreValidity:
    """Whether the out-of-fold score with or without the side input is valid for a test table."""

    uses_side_input: bool | None  # None if neither score is valid
    caveat: str | None = None  # the reason that the default score is invalid


@dataclass(frozen=True)
class ImportInspection:
    """The result of checking imported predictions against the side input."""

    embedded_in: tuple[str, ...] = ()  # which of "oof" and "test" already contain the side input
    is_verified: bool = False  # whether the test predictions were checked


@dataclass(frozen=True)
class SideInputUsage:
    """Whether a submission uses the side input, with the reason and a summary for each table."""

    is_used: bool
    reason: str
    train_summary: Any = None  # a dataclass, serialized by --json
    test_summary: Any = None


@dataclass(frozen=True)
class PostProcessor:
    """Prepares tables, converts raw predictions to final ones, and validates their scores.

    Preparing a table attaches a side input: data derived from the inputs alone, which may
    determine some targets exactly. The fields of a subclass are fitted on the training table, and
    are stored with each run. Predictions have shape (scored steps, prediction columns).
    """

    terms: ClassVar[SideInputTerms | None] = None  # None if it never has a side input
    side_input_width: ClassVar[int] = 0  # the number of columns that a second stage reads
    second_stage: ClassVar[str] = ""  # the `module:name` location of its builder function

    @classmethod
    def fit(
        cls, train: Sequences, cache: Path | None, *, use_side_input: bool
    ) -> tuple[Self, Sequences]:
        """Return the post-processor fitted on `train`, and `train` prepared by it."""
        return cls(), train

    @property
    def disabled_reason(self) -> str | None:
        """The reason that the training table rules out a side input, or None if it does not."""
        return "this task has none"

    @property
    def has_training_side_input(self) -> bool | None:
        """Whether the training table has a side input; None if it was never prepared."""
        return False

    @property
    def quantizes(self) -> bool:
        """Whether `quantize` changes any value."""
        return False

    @property
    def version(self) -> str:
        """A cache key that changes whenever the final predictions may change."""
        return ""

    def prepare(self, sequences: Sequences, cache: Path | None = None) -> Sequences:
        """Return `sequences` with their side input, which is cached in the directory `cache`."""
        return sequences

    def get_cache_filename(self, sequences: Sequences) -> str:
        """Return the name of the file in which `prepare` caches the side input."""
        return ""

    def describe_unavailable_side_input(self, sequences: Sequences) -> str | None:
        """Return the reason that some `sequences` have no side input, or None if it is unknown."""
        return None

    def build_postprocess_fn(self, sequences: Sequences) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that maps raw predictions of `sequences` to final predictions."""
        layout = sequences.table_schema.output_layout
        return lambda predictions: layout.normalize_probabilities(self.quantize(predictions))

    def quantize(self, predictions: np.ndarray) -> np.ndarray:
        """Return the nearest values that a target can take, as float64."""
        return predictions.astype(np.float64)

    def validate_recipe(self, recipe: Recipe) -> None:
        """Raise if `recipe` is incompatible with the training table."""

    def validate_score(
        self, train: Sequences, test: Sequences, weights: np.ndarray | None
    ) -> ScoreValidity:
        """Return which out-of-fold score is valid for `test`.

        `weights` has shape (scored training steps,), or is None if the score is unweighted.
        """
        return ScoreValidity(uses_side_input=False)

    def describe_test_degradation(
        self,
        train: Sequences,
        test: Sequences,
        oof_predictions: np.ndarray,
        test_predictions: np.ndarray,
        weights: np.ndarray | None,
    ) -> str | None:
        """Return a warning if the raw error on the exact steps is far higher in `test`."""
        return None

    def inspect_import(
        self,
        train: Sequences,
        test: Sequences | None,
        oof_predictions: np.ndarray,
        test_predictions: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> ImportInspection:
        """Check imported predictions. Raise if their out-of-fold score is invalid for `test`."""
        return ImportInspection()

    def describe_usage(self, train: Sequences, test: Sequences) -> SideInputUsage:
        """Return whether predictions of `test` use the side input, and the reason."""
        return SideInputUsage(is_used=False, reason=self.disabled_reason or "")
