import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import softmax
from sklearn.preprocessing import StandardScaler

from vent.models.target_codec import TargetCodec


def test_encoding_and_decoding_equal_scikit_learn_with_missing_labels(rng):
    labels = rng.normal([5, -300], [2, 40], size=(50, 2))
    labels[::7, 0] = np.nan
    outputs = rng.normal(size=(10, 2))
    codec = TargetCodec.fit(labels.T)
    scaler = StandardScaler().fit(labels)
    assert codec.encode(labels).dtype == np.float32
    np.testing.assert_allclose(codec.encode(labels), scaler.transform(labels), rtol=1e-6)
    np.testing.assert_allclose(codec.decode(outputs), scaler.inverse_transform(outputs))


@given(
    values=arrays(float, (8, 2), elements=st.integers(-1000, 1000)),
    offset=st.sampled_from([0, 1e3, -1e12]),
    is_bounded=st.booleans(),
)
def test_decoding_inverts_encoding_at_any_offset(values, offset, is_bounded):
    labels = values + offset
    codec = TargetCodec.fit(labels.T, is_bounded=is_bounded)
    np.testing.assert_allclose(codec.decode(codec.encode(labels)), labels, rtol=0, atol=1e-3)


def test_bounded_predictions_exceed_the_label_range_by_at_most_a_tenth():
    codec = TargetCodec.fit([np.array([10.0, 30.0])], is_bounded=True)
    outputs = np.array([[-100], [0.5], [100]])
    np.testing.assert_allclose(codec.decode(outputs), [[8], [25], [32]])


def test_outputs_may_omit_the_auxiliary_targets():
    codec = TargetCodec.fit([np.array([10.0, 30.0]), np.array([0.0, 1.0])])
    np.testing.assert_allclose(codec.decode(np.array([[1.0]])), [[30]])


@pytest.mark.parametrize(("label", "expected"), [(7.0, [7, 7e-6]), (0.0, [0, 1]), (np.nan, [0, 1])])
def test_a_constant_or_unlabeled_target_has_a_positive_scale(label, expected):
    codec = TargetCodec.fit([np.full(4, label)])
    np.testing.assert_allclose(codec.statistics[:, 0], expected)


@pytest.mark.parametrize("is_bounded", [False, True])
def test_classes_are_decoded_by_softmax_over_those_in_training(is_bounded):
    targets = np.array([[10, 1, 0, 0], [30, 0.5, 0, 0.5], [20, np.nan, np.nan, np.nan]])
    codec = TargetCodec.fit(targets.T, [slice(1, 4)], is_bounded=is_bounded)
    np.testing.assert_array_equal(codec.encode(targets)[:, 1:], targets[:, 1:])
    number, first, absent, last = codec.decode(np.array([0, -1.0, 50, 2]))
    assert (number, absent) == (20, 0)
    assert [first, last] == pytest.approx(softmax([-1, 2]))


def test_the_scaling_of_a_parent_applies_only_to_numbers():
    parent = TargetCodec.fit(np.array([[10.0, 1, 0], [30, 1, 0]]).T, [slice(1, 3)])
    codec = TargetCodec.fit(np.array([[0.0, 1, 0], [1, 0, 1]]).T, [slice(1, 3)])
    predictions = codec.with_number_scaling(parent.statistics).decode(np.array([1.0, 0, 0]))
    assert predictions.tolist() == [30, 0.5, 0.5]
