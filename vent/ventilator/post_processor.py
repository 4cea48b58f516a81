"""The ventilator's post-processor: controller matches, error correction and quantization."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from vent.models.recipe import Recipe
from vent.pipeline.tasks.post_processor import (
    ImportInspection,
    PostProcessor,
    ScoreValidity,
    SideInputTerms,
    SideInputUsage,
)
from vent.runtime.errors import DataError, SettingError, format_option
from vent.runtime.progress import log_info
from vent.storage.fingerprints import compute_fingerprint
from vent.tables.rounding import estimate_rounding_error
from vent.tables.sequences import Sequences
from vent.ventilator import grid, score_validation
from vent.ventilator.correction import Correction
from vent.ventilator.matcher_version import compute_matcher_version
from vent.ventilator.matches import (
    COLUMN_COUNT,
    ControllerMatches,
    compute_cache_filename,
    find_matches,
    load_or_find_matches,
)
from vent.ventilator.score_validation import MATCH_RATE_TOLERANCE, MIN_MATCH_RATE

SAMPLE_BREATH_COUNT = 4000  # training breaths that `fit` samples to estimate its statistics
MIN_MATCH_PRECISION = 0.9  # the fraction of the matches that must equal the training pressures
# Rounding changes a label by at most half a unit of its last digit. The excess covers float error.
ROUNDING_TOLERANCE = 0.51


@dataclass(frozen=True)
class MatchCount:
    """The match statistics of a table. The field names are JSON keys."""

    scored: int  # the number of scored steps
    matched: int  # the number of those with a match
    share_matched: float  # the match rate: `matched` / `scored`
    share_right: float | None  # the precision of the matches that have a label; None if none has


def count_matches(sequences: Sequences) -> MatchCount | None:
    """Return the match statistics of `sequences`, or None if they have no side input."""
    if sequences.side_input is None:
        return None
    matched_pressures = sequences.side_input.values
    is_matched = ~np.isnan(matched_pressures)
    precision = None
    if sequences.is_labeled:
        labels = sequences.labels[is_matched, 0]
        precision = _compute_match_precision(matched_pressures[is_matched], labels)
    scored_count = len(is_matched)
    matched_count = int(is_matched.sum())
    return MatchCount(scored_count, matched_count, matched_count / max(scored_count, 1), precision)


def _compute_match_precision(matched_pressures: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the fraction of the matches that equal their label, or None if all labels are NaN.

    Both arrays are (matched steps,). A difference that the label's rounding explains is ignored.
    """
    labeled_count = np.count_nonzero(~np.isnan(labels))
    if not labeled_count:
        return None
    errors = np.abs(matched_pressures - labels)
    mismatch_indices = np.flatnonzero(errors > grid.LEVEL_SPACING / 2)
    tolerances = ROUNDING_TOLERANCE * estimate_rounding_error(labels[mismatch_indices])
    false_match_count = np.sum(errors[mismatch_indices] > tolerances)
    return 1 - float(false_match_count / labeled_count)


@dataclass(frozen=True)
class VentilatorPostProcessor(PostProcessor):
    """Applies the matches, corrects the unmatched steps, and quantizes to the sensor grid.

    The fields describe the training table, and are stored in run.json under these names.
    """

    terms = SideInputTerms(noun="matches", participle="matched", disabling_option="--no-match")
    side_input_width = COLUMN_COUNT
    second_stage = "ventilator.second_stage:build_second_stage"

    on_grid: bool = True  # whether the pressures are on the competition's sensor grid
    matched: float | None = None  # the match rate; None if the matcher was not run
    right: float | None = None  # the precision of the matches
    lost_digits: bool = False  # whether rounded inputs prevent matches

    @classmethod
    def fit(
        cls, train: Sequences, cache: Path | None, *, use_side_input: bool
    ) -> tuple[Self, Sequences]:
        """Return the post-processor, and `train` with its matches if they are usable."""
        unfitted = cls()
        on_grid = grid.are_readings_on_grid(train.sample(SAMPLE_BREATH_COUNT).labels[:, 0])
        prepared_train = train
        if use_side_input and on_grid is not False:
            prepared_train = unfitted.prepare(train, cache)
        match_count = count_matches(prepared_train.sample(SAMPLE_BREATH_COUNT))
        if on_grid is None:
            # The labels have too few digits for the grid test, so the match precision decides.
            sample_match_count = match_count
            if sample_match_count is None:
                prepared_sample = unfitted.prepare(train.sample(SAMPLE_BREATH_COUNT))
                sample_match_count = count_matches(prepared_sample)
            assert sample_match_count is not None
            precision = sample_match_count.share_right
            on_grid = precision is not None and precision >= MIN_MATCH_PRECISION
        if not on_grid:
            log_info(
                f"The pressures in {train.source} are off the competition's sensor grid, so there "
                "will be no snapping and no matching."
            )
        if match_count is None:
            fitted = cls(on_grid)
        else:
            fitted = cls(
                on_grid,
                matched=match_count.share_matched,
                right=match_count.share_right,
                lost_digits=unfitted.describe_unavailable_side_input(prepared_train) is not None,
            )
        if fitted.has_training_side_input:
            return fitted, prepared_train
        return fitted, train

    @property
    def disabled_reason(self) -> str | None:
        if not self.on_grid:
            return "the pressures are off the sensor grid"
        if self.right is not None and self.right < MIN_MATCH_PRECISION:
            return f"only {self.right:.0%} of them agree with the training pressures"
        return None

    @property
    def has_training_side_input(self) -> bool | None:
        if self.disabled_reason:
            return False
        if self.matched is None:
            return None
        return self.matched >= MIN_MATCH_RATE

    @property
    def quantizes(self) -> bool:
        return self.on_grid

    @property
    def version(self) -> str:
        return _compute_code_version()

    def prepare(self, sequences: Sequences, cache: Path | None = None) -> Sequences:
        if self.disabled_reason:
            return sequences
        matches = load_or_find_matches(sequences, cache) if cache else find_matches(sequences)
        return sequences.with_side_input(matches)

    def get_cache_filename(self, sequences: Sequences) -> str:
        return compute_cache_filename(sequences)

    def describe_unavailable_side_input(self, sequences: Sequences) -> str | None:
        """Return a description of the inputs' precision loss, or None if it is negligible.

        Without matches in `sequences`, the result describes the training table.
        """
        if not isinstance(sequences.side_input, ControllerMatches):
            return "the training inputs have lost digits" if self.lost_digits else None
        imprecise_fraction = 1 - sequences.side_input.is_precise.mean()
        if imprecise_fraction <= MATCH_RATE_TOLERANCE:
            return None
        return (
            f"the inputs of {imprecise_fraction:.0%} of the breaths in {sequences.source} have "
            "lost digits, as by rounding or float32"
        )

    def build_postprocess_fn(self, sequences: Sequences) -> Callable[[np.ndarray], np.ndarray]:
        if not isinstance(sequences.side_input, ControllerMatches):
            return self.quantize
        correction = Correction(sequences, sequences.side_input)
        return lambda predictions: self.quantize(correction(predictions[:, 0])[:, None])

    def quantize(self, predictions: np.ndarray) -> np.ndarray:
        return grid.snap_pressure(predictions) if self.on_grid else super().quantize(predictions)

    def validate_recipe(self, recipe: Recipe) -> None:
        if ("head", "levels") in recipe.list_parts() and not self.on_grid:
            raise SettingError(
                "head=levels classifies among the sensor's levels, but the training pressures are "
                "off the sensor grid.",
                setting="head",
            )

    def validate_score(
        self, train: Sequences, test: Sequences, weights: np.ndarray | None
    ) -> ScoreValidity:
        return score_validation.validate_score(self, train, test, weights)

    def describe_test_degradation(
        self,
        train: Sequences,
        test: Sequences,
        oof_predictions: np.ndarray,
        test_predictions: np.ndarray,
        weights: np.ndarray | None,
    ) -> str | None:
        return score_validation.describe_test_degradation(
            train, test, oof_predictions, test_predictions, weights
        )

    def inspect_import(
        self,
        train: Sequences,
        test: Sequences | None,
        oof_predictions: np.ndarray,
        test_predictions: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> ImportInspection:
        """Return which predictions embed the matches, and whether the score is verified.

        Raise DataError if the error on the test matches far exceeds the out-of-fold error.
        """
        if train.side_input is None:
            return ImportInspection()
        embedded_in: tuple[str, ...] = ()
        if score_validation.has_embedded_matches(train, oof_predictions):
            embedded_in = ("oof",)
        if test is None or test_predictions is None:
            return ImportInspection(embedded_in)
        test_match_count = count_matches(test)
        if test_match_count is None or test_match_count.share_matched < MIN_MATCH_RATE:
            return ImportInspection(embedded_in)
        degradation = self.describe_test_degradation(
            train, test, oof_predictions, test_predictions, weights
        )
        if degradation:
            raise DataError(
                f"The out-of-fold error would not apply to this run: {degradation}. Check that "
                "both come from the same models, with their rows in order. Without "
                f"{format_option('--oof')}, the run has no score.",
                source=test.source,
            )
        is_exact_on_test = score_validation.is_exact_on_matches(test, test_predictions)
        if is_exact_on_test and not score_validation.is_exact_on_matches(train, oof_predictions):
            embedded_in += ("test",)
        return ImportInspection(embedded_in, is_verified=not (embedded_in or is_exact_on_test))

    def describe_usage(self, train: Sequences, test: Sequences) -> SideInputUsage:
        """Return whether the predictions of `test` use matches, with the reason and statistics."""
        test_match_count = count_matches(test)
        if test_match_count is None:
            return SideInputUsage(False, self.disabled_reason or "they were turned off")
        train_match_count = count_matches(train)
        is_used = test_match_count.matched > 0
        if not is_used:
            reason = "the test table has none"
        elif train_match_count is None:
            reason = "the test table has them"
        else:
            reason = "the training labels confirm them"
        return SideInputUsage(is_used, reason, train_match_count, test_match_count)


@functools.cache
def _compute_code_version() -> str:
    """Return a fingerprint of the source of the matcher, the correction and this module."""
    module_path = Path(__file__)
    source_paths = [module_path, *module_path.parent.glob("correction/*.py")]
    return compute_fingerprint(compute_matcher_version(), code=source_paths)
