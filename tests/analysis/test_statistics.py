"""The calibration and power of the confidence intervals, on simulated errors."""

import itertools

import numpy as np
import pytest
from scipy import stats

from vent.analysis.statistics import DifferenceEstimator
from vent.models.metrics import MAE, RMSE, TermSums

METRIC_BY_EXPONENT = {1: MAE, 2: RMSE}
UNIT_INDICES = np.arange(120)


def assign_folds(fold_count):
    return UNIT_INDICES * fold_count // len(UNIT_INDICES)


FOLD_DESIGNS = {
    "equal": (assign_folds(5), assign_folds(5)),
    "two folds": (assign_folds(2), assign_folds(2)),
    "nested": (assign_folds(5), assign_folds(10)),
    "overlapping": (assign_folds(4), assign_folds(5)),
    "crossed": (assign_folds(10), UNIT_INDICES % 10),
    "unequal sizes": (np.repeat(range(5), [48, 18, 18, 18, 18]),) * 2,
    "unused indices": (assign_folds(5) * 2 + 1, assign_folds(5)),
}


def estimate_from_sums(left_sums, right_sums, counts, metric, unit_indices, fold_indices):
    left, right = (TermSums(metric, sums, counts) for sums in (left_sums, right_sums))
    return DifferenceEstimator(unit_indices, fold_indices, None).estimate(left, right)


def simulate_signs(design, exponent, model_sigma, error_ratio=1.0, trial_count=2000):
    """Return each trial's `sign`. The left run's errors are `error_ratio` times the right run's.

    A unit's error is the product of lognormal factors for the unit, the run's model, and noise.
    """
    rng = np.random.default_rng(0)
    metric = METRIC_BY_EXPONENT[exponent]
    fold_indices = np.stack(FOLD_DESIGNS[design], axis=1)
    signs = []
    for _ in range(trial_count):
        counts = rng.integers(20, 40, (len(fold_indices), 1))
        model_factors = rng.lognormal(0, model_sigma, (10, 2))[fold_indices, [0, 1]]
        errors = rng.lognormal(0, 0.3, counts.shape) * rng.lognormal(0, 0.1, fold_indices.shape)
        sums = (errors * model_factors * [error_ratio, 1]) ** exponent * counts
        left_sums, right_sums = np.hsplit(sums, 2)
        difference = estimate_from_sums(
            left_sums, right_sums, counts, metric, UNIT_INDICES, fold_indices
        )
        signs.append(difference.sign)
    return np.array(signs)


@pytest.mark.parametrize(("design", "exponent"), list(zip(FOLD_DESIGNS, itertools.cycle([1, 2]))))
def test_false_positive_rate_is_about_five_percent(design, exponent):
    assert 0.025 < np.mean(simulate_signs(design, exponent, model_sigma=0.1) != 0) < 0.065


@pytest.mark.parametrize("design", ["equal", "crossed"])
def test_merged_units_keep_the_interval_over_folds(design):
    fold_indices = np.stack(FOLD_DESIGNS[design], axis=1)
    counts = np.ones((len(UNIT_INDICES), 1))
    model_errors = np.random.default_rng(0).random((10, 2))[fold_indices, [0, 1]]
    sides = [TermSums(MAE, errors, counts) for errors in np.hsplit(model_errors, 2)]
    exact, merged = (
        DifferenceEstimator(UNIT_INDICES, fold_indices, max_count).estimate(*sides)
        for max_count in (None, 32)
    )
    assert (merged.low, merged.high) == pytest.approx((exact.low, exact.high))


def test_false_positive_rate_is_lower_without_training_variance():
    assert np.mean(simulate_signs("equal", 1, model_sigma=0) != 0) < 0.05


@pytest.mark.parametrize("design", ["equal", "nested", "overlapping", "crossed"])
def test_detects_an_effect_of_three_standard_deviations_between_models(design):
    signs = simulate_signs(design, 1, model_sigma=0.03, error_ratio=0.9, trial_count=200)
    assert np.mean(signs == -1) > 0.75


def test_zero_variance_between_folds_does_not_narrow_the_interval_over_units():
    unit_differences = np.tile([-1.0, 0.0, 2.5], 4)
    counts = np.ones((12, 1), int)
    left_sums = 5 + unit_differences[:, None]
    fold_indices = np.arange(4).repeat(6).reshape(12, 2)
    difference = estimate_from_sums(
        left_sums, 5.0 * counts, counts, MAE, np.arange(12), fold_indices
    )
    expected = stats.ttest_1samp(unit_differences, 0).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)


@pytest.mark.parametrize(("exponent", "target_scales"), [(1, [1]), (2, [1]), (2, [1, 5])])
def test_coverage_is_95_percent_with_errors_correlated_within_a_unit(exponent, target_scales):
    """An error is the product of a scale, a unit factor and noise, and 1.2 in the left run."""
    rng = np.random.default_rng(0)
    metric = METRIC_BY_EXPONENT[exponent]
    unit_factor_norm = np.exp(exponent * 0.3**2 / 2)
    noise_norm = {1: 1, 2: np.sqrt(13 / 12)}[exponent]
    true_difference = 0.2 * np.mean(target_scales) * unit_factor_norm * noise_norm
    is_covered = []
    for _ in range(2000):
        counts = rng.integers(5, 60, (80, len(target_scales)))
        unit_factors = rng.lognormal(0, 0.3, (80, 1)) * target_scales
        left_errors, right_errors = unit_factors * rng.uniform(0.5, 1.5, (2, 80, 1))
        left_sums = (1.2 * left_errors) ** exponent * counts
        right_sums = right_errors**exponent * counts
        difference = estimate_from_sums(
            left_sums, right_sums, counts, metric, np.arange(80), np.zeros((80, 2), int)
        )
        is_covered.append(difference.low <= true_difference <= difference.high)
    assert 0.935 < np.mean(is_covered) < 0.965
