"""The formatting of metric values."""

import pytest

from vent.runtime.display import format_metric_value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, "0.0000"),
        (0.00341234, "0.003412"),
        (0.05, "0.05000"),
        (0.099999, "0.1000"),
        (-0.0123456, "-0.01235"),
        (3.41234e-7, "3.412e-07"),
        (0.25, "0.2500"),
        (1234.56789, "1234.5679"),
    ],
)
def test_a_metric_value_has_at_least_four_significant_digits(value, expected):
    assert format_metric_value(value) == expected
