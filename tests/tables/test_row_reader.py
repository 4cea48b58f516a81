import numpy as np
import polars as pl
from hypothesis import example, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from vent.tables.row_reader import PlainRowReader
from vent.tables.schema import TableSchema
from vent.tables.sequence_reader import read_sequences

PLAIN_ROW = {"unit": 3, "time": 1.0, "load": np.int64(2)}
SCHEMA = read_sequences(
    TableSchema(
        sequence="unit",
        order="time",
        inputs=("load",),
        targets=("wear",),
        scored="load > 0",
        missing=(-999,),
    ),
    pl.DataFrame([PLAIN_ROW | {"wear": 0.5}]),
    "required",
).table_schema
CELLS = st.integers(-(2**60), 2**60) | st.floats() | st.sampled_from([-999, None, "1", True])


def test_plain_numbers_need_no_parsing():
    for load in (2, 0.5, None, np.nan):
        assert PlainRowReader(SCHEMA).try_read(PLAIN_ROW | {"load": load}) is not None
    assert PlainRowReader(SCHEMA).try_read({"unit": 3, "time": 1}) is None


@given(st.sampled_from(list(PLAIN_ROW)), CELLS)
@example("load", -999)
@example("load", -1)
@example("load", None)
@example("load", np.nan)
@example("time", None)
@example("time", 0.5)
def test_a_row_that_is_read_equals_the_parsed_one(name, value):
    row = PLAIN_ROW | {name: value}
    actual = PlainRowReader(SCHEMA).try_read(row)
    if actual is not None:
        expected = read_sequences(SCHEMA, pl.DataFrame([row]), "ignored")
        assert_frame_equal(actual.steps, expected.steps, check_column_order=False, check_exact=True)
        assert actual.ids.equals(expected.ids, check_dtypes=True, check_names=True)
        assert actual.scored == expected.scored
