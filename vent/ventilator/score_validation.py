"""Validates out-of-fold scores against a test table's matches, which serve as labels."""

import math
from typing import NamedTuple

import numpy as np

from vent.features.profile import SEGMENT_LENGTH
from vent.pipeline.tasks.post_processor import PostProcessor, ScoreValidity
from vent.runtime.display import format_metric_value
from vent.tables.sequences import Sequences

MAX_Z_SCORE = 3  # A difference within this many standard errors is attributed to sampling.
MAX_ERROR_RATIO = 1.25  # of the test error to the out-of-fold error, beyond the sampling error
MATCH_RATE_TOLERANCE = 0.05  # Two match rates that differ by at most this are treated as equal.
MIN_MATCH_RATE = 0.01  # A table with a lower match rate is treated as having no matches.
EXACT_TOLERANCE = 1e-3  # in cmH2O; far below the sensor's level spacing of 0.07
# Predictions embed the matches if they are exact on more than the first fraction of the matched
# steps, and on less than the second fraction of the unmatched steps.
MIN_EXACT_MATCHED_FRACTION = 0.9
MAX_EXACT_UNMATCHED_FRACTION = 0.5


class _SegmentStatistics(NamedTuple):
    """A mean over steps, with the segments of the sequences as the independent samples."""

    mean: float
    std: float  # between segments; the standard error of `mean` is `std / sqrt(segment_count)`
    segment_count: int  # of the segments with a nonzero weight


def describe_test_degradation(
    train: Sequences,
    test: Sequences,
    oof_predictions: np.ndarray,
    test_predictions: np.ndarray,
    weights: np.ndarray | None,
) -> str | None:
    """Return a description if the MAE on the test matches far exceeds the out-of-fold MAE.

    Both tables must have matches. The predictions are (scored steps, outputs), from networks
    without match inputs. `weights` is the result of `compute_stratum_weights`.
    """
    assert test.side_input is not None and train.side_input is not None
    reference_pressures = train.side_input.values
    if has_embedded_matches(train, oof_predictions):
        # Only the unmatched steps then measure the networks' error.
        reference_pressures = np.where(np.isnan(reference_pressures), train.labels[:, 0], np.nan)
    oof_errors = np.abs(oof_predictions[:, 0] - reference_pressures)
    test_errors = np.abs(test_predictions[:, 0] - test.side_input.values)
    oof_error = _compute_segment_statistics(train, oof_errors, weights)
    test_error = _compute_segment_statistics(test, test_errors, None)
    if not test_error.segment_count or not oof_error.segment_count:
        return None
    # One segment has no sample variance, so its mean is used as the standard deviation.
    has_variance = test_error.segment_count > 1
    test_std = max(test_error.std, oof_error.std) if has_variance else test_error.mean
    standard_error = math.sqrt(
        test_std**2 / test_error.segment_count + oof_error.std**2 / oof_error.segment_count
    )
    max_error = MAX_ERROR_RATIO * oof_error.mean + MAX_Z_SCORE * standard_error + EXACT_TOLERANCE
    if test_error.mean <= max_error:
        return None
    return (
        f"its error on the matched steps of {test.source} is "
        f"{format_metric_value(test_error.mean)}, against {format_metric_value(oof_error.mean)} "
        "out of fold"
    )


def is_exact_on_matches(sequences: Sequences, predictions: np.ndarray) -> bool:
    """Return whether (scored steps, outputs) `predictions` equal nearly all of the matches."""
    assert sequences.side_input is not None
    residuals = predictions[:, 0] - sequences.side_input.values
    return _compute_exact_fraction(residuals) > MIN_EXACT_MATCHED_FRACTION


def has_embedded_matches(train: Sequences, oof_predictions: np.ndarray) -> bool:
    """Return whether `oof_predictions` are exact on the matched steps, and not on the others."""
    assert train.side_input is not None
    if not is_exact_on_matches(train, oof_predictions):
        return False
    is_unmatched = np.isnan(train.side_input.values)
    unmatched_residuals = (oof_predictions - train.labels)[is_unmatched, 0]
    return _compute_exact_fraction(unmatched_residuals) < MAX_EXACT_UNMATCHED_FRACTION


def validate_score(
    post_processor: PostProcessor, train: Sequences, test: Sequences, weights: np.ndarray | None
) -> ScoreValidity:
    """Return which out-of-fold score applies to `test`, by comparing the tables' match rates."""
    if test.side_input is None:
        return ScoreValidity(uses_side_input=False)
    reason = post_processor.describe_unavailable_side_input(test)
    test_rate = _compute_segment_statistics(test, ~np.isnan(test.side_input.values), None)
    if test_rate.mean < MIN_MATCH_RATE and (reason or train.side_input is None):
        return ScoreValidity(uses_side_input=False, caveat=reason)
    train_reason = post_processor.describe_unavailable_side_input(train)
    if train.side_input is None:
        caveat = train_reason or "the training data has no matches"
        return ScoreValidity(uses_side_input=None, caveat=caveat)

    train_rate = _compute_segment_statistics(train, ~np.isnan(train.side_input.values), weights)
    reason = reason or train_reason
    tolerance = MATCH_RATE_TOLERANCE
    if not reason:  # Without a known cause, the difference may be sampling error.
        standard_error = max(test_rate.std, train_rate.std) * math.sqrt(
            1 / test_rate.segment_count + 1 / train_rate.segment_count
        )
        tolerance = max(tolerance, MAX_Z_SCORE * standard_error)
    if abs(test_rate.mean - train_rate.mean) <= tolerance:
        return ScoreValidity(uses_side_input=True)
    caveat = (
        f"{test_rate.mean:.0%} of the scored steps match in {test.source} and "
        f"{train_rate.mean:.0%} in training"
    )
    if reason:
        caveat += f", as {reason}"
    return ScoreValidity(uses_side_input=None, caveat=caveat)


def _compute_segment_statistics(
    sequences: Sequences, values: np.ndarray, weights: np.ndarray | None
) -> _SegmentStatistics:
    """Return the weighted statistics of the non-NaN `values`. Both arrays are (scored steps,)."""
    valid_mask = ~np.isnan(values)
    start_indices = sequences.compute_segment_starts(SEGMENT_LENGTH)[:-1]
    step_weights = valid_mask if weights is None else valid_mask * weights
    weighted_values = np.where(valid_mask, values, False) * step_weights
    segment_weights = np.add.reduceat(step_weights, start_indices, dtype=float)
    segment_sums = np.add.reduceat(weighted_values, start_indices, dtype=float)
    segment_count = int(np.count_nonzero(segment_weights))
    if not segment_count:
        return _SegmentStatistics(0.0, 0.0, 0)
    total_weight = segment_weights.sum()
    mean = segment_sums.sum() / total_weight
    sum_of_squares = np.sum((segment_sums - mean * segment_weights) ** 2)
    std = math.sqrt(sum_of_squares * segment_count) / total_weight
    return _SegmentStatistics(float(mean), std, segment_count)


def _compute_exact_fraction(residuals: np.ndarray) -> float:
    """Return the fraction of the non-NaN `residuals` within EXACT_TOLERANCE; 0 if all are NaN."""
    exact_count = np.sum(np.abs(residuals) < EXACT_TOLERANCE)
    valid_count = int(np.sum(~np.isnan(residuals)))
    return float(exact_count / max(valid_count, 1))
