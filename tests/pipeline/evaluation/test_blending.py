import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from vent.models.metrics import ACCURACY, MAE, RMSE, MeanMetric
from vent.pipeline.evaluation.blending import (
    METHODS,
    PARTITION_COUNT,
    Blend,
    BlendObjective,
    blend_predictions,
    fit_hill_weights,
    select_blend,
    select_greedily,
)

NEGATIVE_MAE = MeanMetric(
    "negative_mae", lambda labels, values: -np.abs(values - labels), greater_is_better=True
)
STEP_COUNT = 10
LABELS = np.arange(STEP_COUNT, dtype=float)[:, None]

member_arrays = st.integers(1, 5).flatmap(
    lambda count: arrays(np.float64, (count, STEP_COUNT, 1), elements=st.integers(-20, 20))
)
parametrize_metrics = pytest.mark.parametrize(
    "metric", [MAE, RMSE, NEGATIVE_MAE], ids=lambda metric: metric.name
)


def make_objective(metric=MAE, postprocess=np.positive, **options):
    partitions = np.arange(STEP_COUNT) % PARTITION_COUNT
    return BlendObjective(metric, LABELS, postprocess, partitions, **options)


def make_candidates(*residuals):
    """Return (members, steps, 1) predictions. Each residual is a scalar or (steps,)."""
    return np.stack([LABELS + np.reshape(residual, (-1, 1)) for residual in residuals])


def test_weighted_mean_normalizes_its_weights():
    members = np.array([[[1, 10]], [[5, 2]]], np.float32)
    blended = blend_predictions(members, [3, 1])
    assert blended.tolist() == [[2, 8]]
    assert blended.dtype == np.float64


@given(member_arrays)
def test_median_equals_that_of_the_standard_library(members):
    expected = [statistics.median(values) for values in members[..., 0].T]
    assert blend_predictions(members, None)[:, 0].tolist() == expected


def test_median_is_computed_across_chunk_boundaries(monkeypatch):
    monkeypatch.setattr("vent.pipeline.evaluation.blending.CHUNK_STEP_COUNT", 3)
    blended = blend_predictions(make_candidates(-4, 9, 1), None)
    np.testing.assert_array_equal(blended, LABELS + 1)


def test_greedy_selection_adds_a_member_that_cancels_the_error():
    errors = np.array([5, 1, -1.5])
    assert select_greedily(3, lambda members: abs(errors[members].mean())) == [1, 2]


def test_greedy_selection_returns_all_members_if_only_their_blend_improves():
    losses_by_size = {1: 1.0, 2: 2.0, 3: 0.5}
    assert select_greedily(3, lambda members: losses_by_size[len(members)]) == [0, 1, 2]


@parametrize_metrics
@pytest.mark.parametrize(("method", "weights"), [("median", None), ("mean", [0.5, 0.5])])
def test_selection_follows_the_direction_of_the_metric(metric, method, weights):
    candidates = make_candidates(5, 1, -1.5)
    objective = make_objective(metric)
    blend = select_blend(candidates, objective, method)
    assert (blend.members, blend.weights) == ([1, 2], weights)
    expected = -0.25 if metric.greater_is_better else 0.25
    assert objective.score(candidates, blend) == pytest.approx(expected)


@parametrize_metrics
def test_hill_climbing_finds_the_weights_that_cancel_the_residuals(metric):
    candidates = make_candidates(1, -3, 40)
    objective = make_objective(metric)
    blend = select_blend(candidates, objective, "hill")
    assert (blend.weights, blend.weighted_members) == ([0.75, 0.25, 0], [0, 1])
    assert objective.score(candidates, blend) == pytest.approx(0)


@parametrize_metrics
@pytest.mark.parametrize("method", METHODS)
@given(candidates=member_arrays)
def test_selected_blend_fits_at_least_as_well_as_the_best_member(metric, method, candidates):
    def compute_error(predictions):
        order = 2 if metric is RMSE else 1
        return np.linalg.norm((predictions - LABELS)[:, 0], order)

    blend = select_blend(candidates, make_objective(metric), method)
    members = candidates[blend.members]
    if blend.weights is None:
        blended = np.median(members, axis=0)
    else:
        assert sum(blend.weights) == pytest.approx(1)
        blended = np.average(members, axis=0, weights=blend.weights)
    assert compute_error(blended) <= min(map(compute_error, candidates)) + 1e-4


def test_each_partition_is_scored_with_weights_fitted_on_the_others():
    is_first_step = np.arange(STEP_COUNT) == 0
    candidates = make_candidates(np.where(is_first_step, -100, 0), np.where(is_first_step, 0, -0.5))
    objective = make_objective()
    blend = select_blend(candidates, objective, "hill")
    assert blend.weights == [0, 1]
    assert blend.partition_weights.tolist() == [[1, 0], [0, 1], [0, 1], [0, 1], [0, 1]]
    # Partition 0 has the errors 100 and 0, and each of the other 8 steps has 0.5.
    assert objective.score(candidates, blend) == pytest.approx(10.4)


def test_a_mean_of_classes_is_scored_on_steps_that_did_not_select_it():
    # The label is always class 1. Each candidate is correct on its own partition alone.
    partitions = np.arange(PARTITION_COUNT)
    candidates = np.eye(2)[np.eye(PARTITION_COUNT, dtype=int)]
    metric = replace(ACCURACY, targets={"state": ("idle", "run")})
    objective = BlendObjective(metric, np.ones((PARTITION_COUNT, 1)), np.positive, partitions)
    blend = select_blend(candidates, objective, "mean")
    assert objective.score(candidates, Blend([0], [1])) == 0.2
    assert objective.score(candidates, blend) == 0
    assert blend.weights == pytest.approx([0.8, 0.2, 0, 0, 0])


@pytest.mark.parametrize(("step_weights", "expected"), [([9, 1], [1, 0]), ([1, 9], [0, 1])])
def test_step_weights_determine_the_hill_weights(step_weights, expected):
    residuals = np.array([[[0.0], [1.0]], [[1.0], [0.0]]])
    weights = fit_hill_weights(residuals, np.zeros((2, 1)), MAE, np.array(step_weights))
    assert weights.tolist() == expected


@pytest.mark.parametrize("method", METHODS)
def test_selection_ignores_errors_on_steps_that_postprocessing_replaces(method):
    exact_mask = np.arange(STEP_COUNT) < 5
    candidates = make_candidates(1, np.where(exact_mask, 50, 0.5))
    objective = make_objective(
        postprocess=lambda predictions: np.where(exact_mask[:, None], LABELS, predictions),
        exact_mask=exact_mask,
    )
    assert select_blend(candidates, objective, method).weighted_members == [1]
    assert objective.score(candidates, Blend([1])) == pytest.approx(0.25)
