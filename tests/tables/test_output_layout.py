import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vent.tables.output_layout import OutputLayout

LAYOUT = OutputLayout((3, 0, 2))


def test_a_class_becomes_one_hot_and_an_empty_label_is_nan_in_all_of_its_columns():
    labels = np.array([[2, 7.5, np.nan], [0, np.nan, 1]])
    expected = [[0, 0, 1, 7.5, np.nan, np.nan], [1, 0, 0, np.nan, 0, 1]]
    np.testing.assert_array_equal(LAYOUT.encode_labels(labels), expected)


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-9, 9), st.integers(0, 1)), min_size=1))
def test_decoding_inverts_encoding(rows):
    labels = np.array(rows, float)
    np.testing.assert_array_equal(LAYOUT.decode_labels(LAYOUT.encode_labels(labels)), labels)


def test_normalizing_changes_only_the_probabilities():
    normalized = LAYOUT.normalize_probabilities(np.array([[0.1, 0.1, 0.2, 7, 0, 0]]))
    np.testing.assert_allclose(normalized, [[0.25, 0.25, 0.5, 7, 0.5, 0.5]])
