from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from vent.models.metrics import MAE, METRICS, RMSE, StepChunk

SKLEARN_METRICS = {"mae": mean_absolute_error, "rmse": root_mean_squared_error}
parametrize_metrics = pytest.mark.parametrize("metric", [MAE, RMSE], ids=lambda metric: metric.name)


@parametrize_metrics
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_score_equals_scikit_learn(metric, is_weighted, rng):
    labels, predictions = rng.normal(size=(2, 50, 3)) * [1, 10, 100]
    weights = rng.random(50) if is_weighted else None
    expected = SKLEARN_METRICS[metric.name](labels, predictions, sample_weight=weights)
    assert metric.score(labels, predictions, weights) == pytest.approx(expected)


@parametrize_metrics
def test_nan_labels_unlabeled_targets_and_auxiliary_outputs_are_ignored(metric, rng):
    labels = rng.normal(size=(50, 3))
    predictions = rng.normal(size=(50, 4))
    labels[:20, 0] = np.nan
    labels[:, 2] = np.nan
    sklearn_metric = SKLEARN_METRICS[metric.name]
    target_scores = [
        sklearn_metric(labels[20:, 0], predictions[20:, 0]),
        sklearn_metric(labels[:, 1], predictions[:, 1]),
    ]
    assert metric.score(labels, predictions) == pytest.approx(np.mean(target_scores))


@pytest.mark.parametrize("name", METRICS)
def test_the_score_without_labels_is_nan(name):
    assert np.isnan(METRICS[name].score(np.full((4, 2), np.nan), np.zeros((4, 2))))


@parametrize_metrics
def test_influences_equal_finite_differences_in_the_group_weights(metric, rng):
    group_count = 5
    group_indices = rng.integers(group_count, size=60)
    labels, predictions = rng.normal(size=(2, 60, 2)) * [1, 10]
    steps = metric.group_steps([StepChunk(labels, predictions, None, group_indices)], group_count)
    group_masks = group_indices == np.arange(group_count)[:, None]

    delta = 1e-5
    sklearn_metric = SKLEARN_METRICS[metric.name]
    expected = []
    for group_mask in group_masks:
        upper = sklearn_metric(labels, predictions, sample_weight=1 + delta * group_mask)
        lower = sklearn_metric(labels, predictions, sample_weight=1 - delta * group_mask)
        expected.append((upper - lower) / (2 * delta))
    np.testing.assert_allclose(steps.compute_influences(), expected, atol=1e-7)


@parametrize_metrics
@given(
    residuals=arrays(float, (6, 2), elements=st.floats(-1e3, 1e3)),
    repeat_counts=arrays(int, 6, elements=st.integers(1, 4)),
)
def test_integer_weights_are_equivalent_to_repeated_steps(metric, residuals, repeat_counts):
    repeated_residuals = residuals.repeat(repeat_counts, axis=0)
    expected = metric.score(np.zeros_like(repeated_residuals), repeated_residuals)
    actual = metric.score(np.zeros_like(residuals), residuals, repeat_counts)
    assert actual == pytest.approx(expected)


def test_to_loss_negates_a_score_only_if_greater_is_better():
    assert MAE.to_loss(2.0) == 2.0
    assert replace(MAE, greater_is_better=True).to_loss(2.0) == -2.0
