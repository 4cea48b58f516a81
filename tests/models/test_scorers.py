import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from vent.models import scorer_steps
from vent.models.class_costs import derive_class_costs
from vent.models.metrics import MAE, StepChunk
from vent.models.roc_auc import compute_roc_auc
from vent.models.scorers import ScorerMetric
from vent.storage.user_code.capture import capture_user_code


def build_user_metric(scorer, classes):
    name, code = capture_user_code(scorer, None, "scorer")
    return ScorerMetric(name, code, targets={"target": classes})


@pytest.mark.parametrize(
    ("classes", "names"),
    [
        ([0, 1], ["f1", "roc_auc", "average_precision", "neg_brier_score"]),
        ([2, 1], ["precision", "roc_auc", "average_precision", "neg_log_loss"]),
        ([10, 9, 100], ["f1_weighted", "balanced_accuracy", "neg_log_loss", "roc_auc_ovo"]),
        (["run", "idle", "fault"], ["matthews_corrcoef", "top_k_accuracy", "adjusted_rand_score"]),
        (["run", "idle", "fault"], ["roc_auc_ovr", "roc_auc_ovr_weighted"]),
    ],
    ids=str,
)
def test_a_named_scorer_equals_its_call_on_a_classifier(classes, names, rng):
    inputs = rng.normal(size=(80, len(classes)))
    indices = (inputs + rng.normal(size=inputs.shape)).argmax(axis=1)
    labels = np.array(classes)[indices]
    classifier = LogisticRegression().fit(inputs, labels)
    probabilities = classifier.predict_proba(inputs)[:, classifier.classes_.searchsorted(classes)]
    for name in names:
        metric = ScorerMetric(name, targets={"target": tuple(map(str, classes))})
        expected = metrics.get_scorer(name)(classifier, inputs, labels)
        assert metric.score(indices[:, None] * 1.0, probabilities) == pytest.approx(expected)


@settings(max_examples=25)
@given(
    counts=arrays(int, (12, 3), elements=st.integers(1, 3)),  # Few values give many ties.
    labels=arrays(int, 12, elements=st.integers(0, 2)),
    weights=st.none() | arrays(float, 12, elements=st.sampled_from([0.1, 1, 7])),
    average=st.sampled_from(["macro", "weighted"]),
)
@pytest.mark.filterwarnings("ignore:Only one class")
def test_roc_auc_equals_that_of_scikit_learn(counts, labels, weights, average):
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    kwargs = {"multi_class": "ovr", "average": average, "labels": [0, 1, 2]}
    np.testing.assert_allclose(
        compute_roc_auc(labels, probabilities, sample_weight=weights, **kwargs),
        metrics.roc_auc_score(labels, probabilities, sample_weight=weights, **kwargs),
        atol=1e-12,
    )


def test_roc_auc_rejects_probabilities_that_do_not_sum_to_1():
    metric = ScorerMetric("roc_auc_ovr", targets={"target": ("a", "b", "c")})
    steps = metric.collect_steps(np.arange(3.0)[:, None], np.ones((3, 3)))
    assert "sum up to 1" in steps.explain_undefined_score()


def test_the_title_names_a_positive_class_of_text():
    metric = ScorerMetric("recall", targets={"alarm": ("no", "yes")})
    assert metric.title == "recall for yes"
    assert metric.score(np.array([[0.0], [1], [1]]), np.eye(2)[[0, 0, 1]]) == 0.5


def test_a_user_scorer_sees_names_and_the_probability_of_its_positive_class():
    def compute_mean(labels, probabilities, pos_label):
        return probabilities[labels == pos_label].mean()

    scorer = metrics.make_scorer(compute_mean, response_method="predict_proba", pos_label="fault")
    metric = build_user_metric(scorer, ("fault", "ok"))
    labels, probabilities = np.array([[0.0], [1]]), np.array([[0.8, 0.2], [0.4, 0.6]])
    assert metric.score(labels, probabilities) == pytest.approx(0.8)
    assert pickle.loads(pickle.dumps(metric)).score(labels, probabilities) == pytest.approx(0.8)


@settings(max_examples=20)
@given(
    costs=arrays(float, (3, 3), elements=st.integers(0, 9)),
    reduce=st.sampled_from([np.mean, np.sum]),
)
def test_derived_costs_are_proportional_to_those_of_an_additive_loss(costs, reduce):
    derived = derive_class_costs(lambda true, predicted: reduce(costs[true, predicted]), 3)
    expected = (costs - costs.min()) * np.ptp(derived)
    np.testing.assert_allclose((derived - derived.min()) * np.ptp(costs), expected, atol=1e-9)


def test_a_loss_that_is_not_additive_has_no_costs():
    def compute_loss(true, predicted):
        return -metrics.balanced_accuracy_score(true, predicted)

    assert derive_class_costs(compute_loss, 3) is None


@pytest.mark.parametrize(("reference_count", "tolerance"), [(10_000, 1e-12), (1000, 5e-4)])
def test_influences_of_a_scorer_equal_the_exact_ones(reference_count, tolerance, rng, monkeypatch):
    monkeypatch.setattr(scorer_steps, "MIN_REFERENCE_STEP_COUNT", reference_count)
    group_indices = rng.integers(20, size=4000)
    labels = rng.normal(size=(4000, 1)) * (1 + group_indices[:, None] / 20)
    chunks = [StepChunk(labels, np.zeros_like(labels), rng.random(4000), group_indices)]
    scorer_metric = replace(ScorerMetric("neg_mean_absolute_error"), targets={"target": ()})
    influences = scorer_metric.group_steps(chunks, 20).compute_influences()
    expected = -MAE.group_steps(chunks, 20).compute_influences()
    np.testing.assert_allclose(influences, expected, atol=tolerance)
