import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, log_loss

from vent.models import losses
from vent.models.backend import keras, ops
from vent.tables.output_layout import OutputLayout


def test_masked_losses_equal_hand_computed_values():
    targets = np.array([[[1, 2, 3], [0, 0, 6], [50, 50, 50]]], "float32")
    weights = np.array([1, 1, 0], "float32")[None, :, None] * np.ones(3, "float32")

    def compute_loss(loss_fn, weights):
        outputs = np.zeros_like(targets)
        return float(losses.compute_masked_loss(loss_fn, (targets, weights), outputs))

    assert compute_loss(losses.absolute, weights) == 2
    assert compute_loss(losses.absolute, weights * np.float32([4, 0, 1])) == pytest.approx(13 / 10)
    assert compute_loss(losses.absolute, 0 * weights) == 0
    assert compute_loss(losses.huber, weights) == pytest.approx((12 - 4 * 0.1) / 6)
    assert float(losses.huber(np.float32(0), np.float32(0.1))) == pytest.approx(0.025)


def test_a_keras_loss_is_applied_elementwise(batch):
    predictions = batch.features[..., :3]
    errors = np.abs(batch.targets - predictions)
    expected = np.where(errors < 0.5, errors**2 / 2, errors / 2 - 0.125)
    loss_fn = losses.make_elementwise(keras.losses.Huber(0.5))
    np.testing.assert_allclose(loss_fn(batch.targets, predictions), expected, rtol=1e-4)


@given(fill_value=st.floats(-1e6, 1e6))
def test_targets_with_zero_weight_do_not_change_the_loss(batch, fill_value):
    def compute_loss(targets):
        outputs = batch.features[..., :3]
        return float(losses.compute_masked_loss(losses.absolute, (targets, batch.weights), outputs))

    filled_targets = np.where(batch.weights, batch.targets, fill_value).astype("float32")
    assert compute_loss(filled_targets) == compute_loss(batch.targets)


def compute_mixed_loss(layout, class_loss, labels, step_weights, outputs):
    """Return the loss of one sequence, whose `labels` are (steps, outputs)."""
    targets = layout.encode_labels(labels)
    weights = np.isfinite(targets) * step_weights[:, None]
    targets, weights, outputs = (
        ops.convert_to_tensor(array[None], "float32")
        for array in (np.nan_to_num(targets), weights, outputs)
    )
    return float(
        losses.compute_mixed_loss(layout, losses.absolute, class_loss, (targets, weights), outputs)
    )


def test_a_class_target_counts_as_one_target_beside_a_number(rng):
    labels = np.array([[0, 1.5], [2, -1], [np.nan, 4], [1, np.nan]])
    weights = np.array([1.0, 2, 3, 4])
    outputs = rng.normal(size=(4, 4))
    rows = [0, 1, 3]
    class_sum = log_loss(
        labels[rows, 0], softmax(outputs[rows, :3], 1), sample_weight=weights[rows], normalize=False
    )
    number_sum = weights[:3] @ np.abs(outputs[:3, 3] - labels[:3, 1])
    loss = compute_mixed_loss(OutputLayout((3, 0)), losses.cross_entropy, labels, weights, outputs)
    assert loss == pytest.approx((class_sum + number_sum) / (7 + 6), rel=1e-5)


@pytest.mark.parametrize(
    ("user_loss", "score"),
    [
        (keras.losses.CategoricalCrossentropy, log_loss),
        (lambda targets, predicted: ops.square(targets - predicted), brier_score_loss),
    ],
)
def test_a_user_loss_gets_one_hot_labels_and_probabilities(user_loss, score, rng):
    labels = np.array([[0.0], [2], [1], [1]])
    logits = rng.normal(size=(4, 3))
    class_loss = losses.make_class_loss(user_loss)
    loss = compute_mixed_loss(OutputLayout((3,)), class_loss, labels, np.ones(4), logits)
    assert loss == pytest.approx(score(labels[:, 0], softmax(logits, 1)), rel=1e-5)
