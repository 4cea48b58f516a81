"""Evaluation of a task's `scored` and `weight` expressions."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest

from vent.pipeline.tasks.registry import find_task
from vent.runtime.errors import TaskError
from vent.tables import get_table_name
from vent.tables.errors import ExpressionError
from vent.tables.sequence_reader import read_sequences

TABLE = pl.DataFrame({"tick": [3, 4, 5, 6, 7], "x": [0.5, 1.5, 0.0, 2.0, 1.0], "y": 1.0})


def read_with_task(table, **keys):
    return read_sequences(find_task({"inputs": ["x"], "targets": ["y"]} | keys), table, "required")


def read_expecting_error(table, **keys):
    with pytest.raises(ExpressionError) as exc_info:
        read_with_task(table, **keys)
    assert exc_info.value.source == get_table_name(table)
    return exc_info.value


@pytest.mark.parametrize("divisor", [3, 10, 49])
@pytest.mark.parametrize("row_count", [1, 5])
def test_division_is_not_detected_as_an_aggregate(divisor, row_count):
    sequences = read_with_task(TABLE.head(row_count), weight=f"tick / {divisor}")
    np.testing.assert_allclose(sequences.weights, np.arange(3, 3 + row_count) / divisor, rtol=1e-6)


def test_comparison_within_one_ulp_is_not_detected_as_an_aggregate():
    assert read_with_task(TABLE, scored="tick / 10 > 0.3").scored[1:].all()


@pytest.mark.parametrize("weight", ["tick / max(tick)", "sum(x)", "1 + 1e-9 * avg(x)"])
def test_aggregate_raises_task_error(weight):
    with pytest.raises(TaskError) as exc_info:
        read_with_task(TABLE, weight=weight)
    assert exc_info.value.key == "weight"


BOOLEAN_CASES = {
    "is_valid": [1, 0, 1, 0, 1],
    "is_valid AND tick > 3": [0, 0, 1, 0, 1],
    "tick = 4 OR (is_valid)": [1, 1, 1, 0, 1],
    "NOT is_valid": [0, 1, 0, 0, 0],
    "is_valid = 1": [1, 0, 1, 0, 1],
    "is_valid > 0": [1, 0, 1, 0, 1],
    "is_valid = false": [0, 1, 0, 0, 0],
    "is_valid AND is_valid > 0.5 AND is_valid IN (1)": [1, 0, 1, 0, 1],
    "coalesce(is_valid, true) AND tick > 3": [0, 0, 1, 1, 1],
    "CASE WHEN is_valid THEN tick > 3 ELSE true END": [0, 1, 1, 1, 1],
}


def test_boolean_column_is_usable_as_predicate_and_as_number(save_table):
    table = save_table(TABLE.with_columns(is_valid=pl.Series([True, False, True, None, True])))
    for scored, expected in BOOLEAN_CASES.items():
        assert read_with_task(table, scored=scored).scored.tolist() == expected, scored
    weights = read_with_task(
        table, weight="CASE WHEN is_valid THEN 2 * is_valid ELSE 0.5 END"
    ).weights
    assert weights.tolist() == [2, 0.5, 2, 0.5, 2]
    assert read_expecting_error(table, scored="x AND is_valid").key == "scored"


TIMES = pl.Series([datetime(2024, 1, *time) for time in [(2, 9), (3, 0), (3, 8), (3, 9), (4, 0)]])
TIME_CASES = {
    "day >= '2024-01-03T08:00'": [0, 0, 1, 1, 1],
    "day > '2024-01-03 08:00'": [0, 0, 0, 1, 1],
    "'2024-01-03' >= day": [1, 1, 0, 0, 0],
    "day = '2024-01-03 08:00:00'": [0, 0, 1, 0, 0],
    "day BETWEEN '2024-01-03' AND '2024-01-03T08:00'": [0, 1, 1, 0, 0],
    "day IN ('2024-01-04', '2024-01-03T08:00')": [0, 0, 1, 0, 1],
    "day >= '2024' AND day < TIMESTAMP '2024-01-03 08:00:00'": [1, 1, 0, 0, 0],
    "day + INTERVAL '1 hour' > '2024-01-03 09:00'": [0, 0, 0, 1, 1],
    "EXTRACT(hour FROM day) = 9": [1, 0, 0, 1, 0],
    "day::date IN ('2024-01-03')": [0, 1, 1, 1, 0],
    "day::time >= '08:30'": [1, 0, 0, 1, 0],
}


@pytest.mark.parametrize("order", [None, "day"])
@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        TIMES.dt.cast_time_unit("ns"),
        TIMES.dt.replace_time_zone("Europe/Paris"),
        TIMES.dt.to_string("%Y-%m-%d %H:%M"),
        TIMES.dt.to_string("%Y-%m-%dT%H:%M:%S+01:00"),
    ],
)
def test_timestamps_compare_chronologically(times, order, save_table):
    table = save_table(TABLE.with_columns(day=times))
    for scored, expected in TIME_CASES.items():
        assert read_with_task(table, scored=scored, order=order).scored.tolist() == expected, scored


@pytest.mark.parametrize("order", [None, "day"])
def test_literal_with_utc_offset_requires_a_zoned_column(order, save_table):
    date_table = save_table(TABLE.with_columns(day=pl.date(2024, 1, "tick")))
    for scored in ("day >= '2024-01-06'", "day > '2024-01-05T08:00'"):
        assert read_with_task(date_table, scored=scored, order=order).scored.tolist() == [
            0,
            0,
            0,
            1,
            1,
        ]
    scored = "day >= '2024-01-03T07:30Z'"
    assert read_expecting_error(date_table, scored=scored, order=order).value == "2024-01-03T07:30Z"
    zoned_table = save_table(TABLE.with_columns(day=TIMES.dt.replace_time_zone("Europe/Paris")))
    assert read_with_task(zoned_table, scored=scored, order=order).scored.tolist() == [
        0,
        0,
        0,
        1,
        1,
    ]


def test_string_functions_receive_text_and_invalid_timestamps_raise():
    table = TABLE.with_columns(day=TIMES.dt.to_string("%Y-%m-%d %H:%M"))
    for scored in ("day LIKE '%-03 %'", "left(day, 10) = '2024-01-03' AND day != 'unknown'"):
        assert read_with_task(table, scored=scored).scored.tolist() == [0, 1, 1, 1, 0]
    assert read_expecting_error(table, scored="day > '03/01/2024'").value == "03/01/2024"
    table[2, "day"] = "soon"
    error = read_expecting_error(table, scored="day > '2024-01-03'")
    assert (error.key, error.column, error.value) == ("scored", "day", "soon")


def test_negative_weight_reports_its_row_and_column():
    error = read_expecting_error(TABLE, weight="5 - tick")
    assert (error.key, error.row, error.column) == ("weight", 4, "tick")
