import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vent.features.context import HISTORY_LENGTH, ContextPart
from vent.features.profile import ColumnProfile

PROFILE = {"load": ColumnProfile(), "mode": ColumnProfile(categories=["a", "b"])}


@given(st.integers(1, 20) | st.integers(1, HISTORY_LENGTH + 1))
def test_the_context_of_the_last_row_is_bit_identical_to_that_of_all_rows(length):
    rng = np.random.default_rng(length)
    loads = np.where(rng.random(length) < 0.3, np.nan, rng.normal(size=length))
    values = np.stack([loads, rng.integers(3, size=length)])
    part = ContextPart("context", PROFILE, causal=True)
    positions = np.arange(length)
    expected = part.compute_matrix(values, positions, positions[::-1])[:, -1:]
    np.testing.assert_array_equal(part.compute_last_row(values), expected)
