"""A table reads back the same in every form that people write, or names what is ambiguous."""

import csv
import io
from datetime import datetime, timedelta

import arro3.core
import arro3.io
import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError, TaskError
from vent.tables import csv_text
from vent.tables.sequence_reader import read_sequences

EPOCH = datetime(1970, 1, 1)
# The patterns of the clock's columns. The tables span the end of a month, which shows the order.
CLOCK_FORMATS = [
    ["%Y-%m-%d %H:%M:%S"],
    ["%Y%m%dT%H%M"],
    ["%d.%m.%Y %H:%M"],
    ["%m/%d/%y %I:%M %p"],
    ["%a, %d %b %Y %H:%M:%S"],
    ["%d/%m/%Y", "%H.%M.%S"],
    ["%Y", "%m", "%d", "%H", "%M"],
]
# The decimal mark and the separator of thousands.
NOTATIONS = [(".", ""), (",", ""), (".", ","), (",", "."), (",", " "), (".", "'")]


def read_training(table, **keys):
    task = Task.from_keys({"inputs": ["x"], "targets": ["y"], **keys})
    return read_sequences(task, table, "required")


def read_expecting_error(table, **keys):
    with pytest.raises(DataError) as raised:
        read_training(table, **keys)
    return raised.value


def write_rows(path, rows, separator=",", encoding="utf-8"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(rows)
    path.write_bytes(buffer.getvalue().encode(encoding))
    return path


def write_cells(path, cells, separator=";"):
    return write_rows(path, [("x", "y"), *((cell, 1) for cell in cells)], separator)


def make_clock_table(times):
    return pl.DataFrame({"t": times, "x": 0.0, "y": range(len(times))})


@settings(max_examples=40)
@given(
    cents=st.lists(st.none() | st.integers(-(10**9), 10**9), min_size=8, max_size=8),
    clock_formats=st.sampled_from(CLOCK_FORMATS),
    notation=st.sampled_from(NOTATIONS),
    unit=st.sampled_from(["{}", "{}%", "€{}"]),
    empty_cell=st.sampled_from(["", "NA", "?", "-200"]),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    container=st.sampled_from(["file", "directory", "workbook"]),
    has_units_row=st.booleans(),
    is_newest_first=st.booleans(),
)
def test_table_reads_back_the_same_in_any_form(
    tmp_path_factory,
    cents,
    clock_formats,
    notation,
    unit,
    empty_cell,
    separator,
    encoding,
    container,
    has_units_row,
    is_newest_first,
):
    decimal_mark, thousands = notation
    marks = str.maketrans({".": decimal_mark, ",": thousands})
    times = [datetime(2024, 1, 31, 7, 5) + timedelta(hours=9) * index for index in range(8)]
    order = [f"clock{index}" for index in range(len(clock_formats))]
    rows = [
        [
            *map(time.strftime, clock_formats),
            empty_cell if value is None else unit.format(f"{value / 100:,.2f}".translate(marks)),
            "é;,"[index % 3] + "a",
            index,
        ]
        for index, (time, value) in enumerate(zip(times, cents, strict=True))
    ]
    header = [[*order, "x (°C)", "kind", "y"]]
    if has_units_row:
        header.append([*[""] * len(order), "deg", "", "m/s"])
    rows = header + (rows[::-1] if is_newest_first else rows)
    path = directory = tmp_path_factory.mktemp("form")
    if container == "workbook":
        path = directory / "a.xlsx"
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    else:
        file_path = write_rows(directory / "a.csv", rows, separator, encoding)
        path = file_path if container == "file" else directory

    sequences = read_training(
        path,
        order=order,
        inputs=["x (°C)", "kind"],
        missing=["?", -200],
        thousands=thousands or None,
        encoding=encoding,
    )
    expected = [np.nan if value in (None, -20000) else value / 100 for value in cents]
    np.testing.assert_array_equal(sequences["x (°C)"], expected)
    assert sequences["kind"].tolist() == ["é;,"[index % 3] + "a" for index in range(8)]
    assert sequences["y"].tolist() == list(range(8))
    assert [EPOCH + timedelta(microseconds=time) for time in sequences.clock.values] == times


@pytest.mark.parametrize(
    ("cells", "value", "key"),
    [
        (["950", "1,200", "12,500"], "1,200", "thousands"),
        (["950", "1.200", "12.500"], "1.200", "thousands"),
        (["1.200", *["900"] * 99, "1,5"], "1.200", "thousands"),
        (["950", "1 200"], "1 200", "thousands"),
        (["-", "-", "-", "1.5"], "-", "missing"),
        (["<0.1", "<0.1", "0.5"], "<0.1", "missing"),
        (["ND", "ND", "ND", "0.5", "0.7"], "ND", "categorical"),
        (["5%", "0.05"], "0.05", "unit"),
    ],
)
def test_ambiguous_number_names_its_cell_and_the_key(cells, value, key, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_CHARACTER_COUNT", 200)
    error = read_expecting_error(write_cells(tmp_path / "a.csv", cells))
    assert (error.row, error.column, error.value) == (cells.index(value) + 2, "x", value)
    assert key in str(error)


def test_training_table_settles_what_another_table_leaves_ambiguous(tmp_path):
    header = ("t", "x", "code", "y")
    rows = [header, ("13/01/2024", "1,5", "a", 0), ("14/01/2024", "2,25", "07", 1)]
    train = read_training(write_rows(tmp_path / "a.csv", rows, ";"), order="t", inputs=header[1:3])
    path = write_rows(tmp_path / "b.csv", [header, ("01/02/2024", "1,200", "07", 0)], ";")
    test = read_sequences(train.table_schema, path, "ignored")
    assert (test["x"][0], test["code"][0]) == (1.2, "07")
    assert test.clock.values[0] - train.clock.values[0] == 19 * 86_400e6


def test_dates_that_read_both_ways_require_time_format():
    table = make_clock_table(["01/03/2024", "02/01/2024"])
    error = read_expecting_error(table, order="t")
    assert (error.row, error.value) == (1, "01/03/2024")
    assert "time_format" in str(error)
    assert read_training(table, order="t", time_format="%m/%d/%Y")["y"].tolist() == [0, 1]
    scored = "t >= '2024-02-01'"
    day_first = read_training(table, order="t", time_format="%d/%m/%Y", scored=scored)
    assert (day_first["y"].tolist(), day_first.scored.tolist()) == ([1, 0], [False, True])


@pytest.mark.parametrize(
    "times", [["2024-02-28", "2024-02-30"], ["2024-02-28", "08:30"], ["13/01/2024", "01/14/2024"]]
)
def test_invalid_time_reports_its_row(times):
    error = read_expecting_error(make_clock_table(times), order="t")
    assert (error.row, error.column, error.value) == (2, "t", times[1])


@pytest.mark.parametrize(
    ("clocks", "expected_rows"),
    [
        ("26T22:00 26T23:00 26T00:00 27T01:00 27T02:00", [0, 1, 2, 3, 4]),
        ("26T22:00 26T23:00 26T24:00 27T01:00 27", [0, 1, 2, 4, 3]),
        ("27T02:00 27T02:30 27T02:00 27T02:30 27T03:00", [0, 1, 2, 3, 4]),
        ("27T01:00 27T02:00 29T03:00 27T04:00 27T05:00", [0, 1, 2, 3, 4]),
        ("27T03:00 27T02:00 27T02:00 27T01:00", [3, 2, 1, 0]),
        ("27T04:00 27T05:00 27T06:00 27T01:00 27T02:00", [3, 4, 0, 1, 2]),
    ],
    ids=["midnight", "24:00", "autumn", "wrong time", "newest first", "displaced rows"],
)
def test_file_order_is_kept_only_where_the_clock_is_at_fault(clocks, expected_rows):
    table = make_clock_table([f"2024-10-{clock}" for clock in clocks.split()])
    sequences = read_training(table, order="t")
    assert sequences["y"].tolist() == expected_rows
    assert (np.diff(sequences.clock.values) >= 0).all()


def test_times_of_day_continue_past_midnight():
    sequences = read_training(make_clock_table(["22:00", "23:00", "00:00", "01:00"]), order="t")
    assert (sequences.clock.values / 3.6e9).tolist() == [22, 23, 24, 25]


def test_stacked_sequences_require_the_sequence_key():
    error = read_expecting_error(make_clock_table([1, 2, 3, 1, 2, 3]), order="t")
    assert (error.row, error.column) == (4, "t")
    assert "`sequence`" in str(error)


def test_lists_of_columns_identify_sequences_and_order_steps():
    table = pl.DataFrame(
        {
            "shop": ["a|", "a|", "a", "a"],
            "ware": ["b", "b", "|b", "|b"],
            "year": [2024, 2023, 2024, 2024],
            "week": [1, 52, 9, 10],
            "x": 0.0,
            "y": range(4),
        }
    )
    sequences = read_training(table, sequence=["shop", "ware"], order=["year", "week"])
    assert (sequences["y"].tolist(), len(sequences)) == ([1, 0, 2, 3], 2)
    assert sequences.table_schema.keys == ["shop", "ware", "year", "week"]


def test_categorical_input_has_one_spelling_for_each_code(tmp_path):
    path = write_cells(tmp_path / "a.csv", ["1.0", "1", "NA", "07"])
    assert read_training(path, categorical="x")["x"].tolist() == ["1", "1", None, "07"]


@pytest.mark.parametrize(
    "content",
    [
        '"x","y"\n"1",1.5,3\n"2",2.5,4\n',
        "x y\n1.5\t3\n  2.5 \t 4\n",
        'x,y,note\n1.5,3,5" wide\n2.5,4,"a\nb"\n',
        "".join(f"setting {index}: on\n" for index in range(60)) + "x,y\n1.5,3\n2.5,4\n",
    ],
    ids=["row labels", "spaces and tabs", "bare quote", "long preamble"],
)
def test_layout_is_read(content, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    sequences = read_training(tmp_path / "a.csv")
    assert (sequences["x"].tolist(), sequences["y"].tolist()) == ([1.5, 2.5], [3, 4])


def test_each_file_of_a_directory_is_a_sequence(tmp_path):
    write_cells(tmp_path / "a.csv", [1, 2])
    path = write_rows(tmp_path / "b.csv", [("y", "unused", "x"), (1, 0, 3)])
    train = read_training(tmp_path)
    assert (train.ids.to_list(), train["x"].tolist()) == (["a.csv", "b.csv"], [1, 2, 3])
    assert read_sequences(train.table_schema, path, "ignored").ids.to_list() == ["b.csv"]
    write_cells(path, [3, "3x"])
    error = read_expecting_error(tmp_path)
    assert (error.source, error.row, error.column, error.value) == (str(path), 3, "x", "3x")


def test_workbook_keeps_the_precision_of_numbers_among_text(tmp_path):
    rows = [("x", "y", "well"), (1.25e-11, 1, "007"), ("n.a.", 1, "a"), (0.1234567890123, 1, "b")]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)
    train = read_training(tmp_path / "a.xlsx", missing=["n.a."], sequence="well")
    np.testing.assert_array_equal(train["x"], [1.25e-11, np.nan, 0.1234567890123])
    assert train.ids.to_list() == ["007", "a", "b"]


def write_feather(path, values, metadata=None):
    """Write `values` as the column t, with the Arrow field `metadata` that pandas would write."""
    field = arro3.core.Field("t", values.type, metadata=metadata)
    table = arro3.core.Table.from_arrow(pl.DataFrame({"x": 0.0, "y": range(len(values))}))
    arro3.io.write_ipc(table.append_column(field, values), path, compression=None)
    return path


def test_feather_time_keeps_its_utc_offset(tmp_path):
    microseconds = arro3.core.Array.from_numpy(np.array([3_600_000_000, 0]))
    times = microseconds.cast(arro3.core.DataType.timestamp("us", tz="+05:30"))
    train = read_training(write_feather(tmp_path / "a.feather", times), order="t")
    assert train["t"].tolist() == ["1970-01-01 05:30:00+05:30", "1970-01-01 06:30:00+05:30"]
    assert train["y"].tolist() == [1, 0]


def test_feather_periods_are_times(tmp_path):
    metadata = {
        "ARROW:extension:name": "pandas.period",
        "ARROW:extension:metadata": '{"freq": "M"}',
    }
    ordinals = arro3.core.Array.from_numpy(np.array([12, 11]))
    train = read_training(write_feather(tmp_path / "a.feather", ordinals, metadata), order="t")
    assert (train["t"].tolist(), train["y"].tolist()) == (["1970-12", "1971-01"], [1, 0])


def test_feather_category_may_be_missing(tmp_path):
    types = arro3.core.DataType
    text = arro3.core.Array(["on", "off", None, "on", "idle"], types.string())
    categories = text.cast(types.dictionary(types.int8(), types.string()))
    path = write_feather(tmp_path / "a.feather", categories)
    # pandas writes the key -1 for a missing category, and arro3 writes 0.
    content, keys = path.read_bytes(), bytes([0, 1, 0, 0, 2])
    assert content.count(keys) == 1
    path.write_bytes(content.replace(keys, bytes([0, 1, 255, 0, 2])))
    assert read_training(path, inputs="t")["t"].tolist() == ["on", "off", None, "on", "idle"]


def test_undecodable_name_names_the_encoding_key(tmp_path):
    path = write_rows(tmp_path / "a.csv", [("°C", "y"), (1, 2)], encoding="cp1252")
    assert "`encoding`" in str(read_expecting_error(path, inputs="°C"))


@pytest.mark.parametrize("key", ["encoding", "thousands", "time_format", "categorical"])
def test_invalid_key_is_rejected(key):
    with pytest.raises(TaskError) as raised:
        read_training(make_clock_table([1]), **{key: "other"})
    assert raised.value.key == key
