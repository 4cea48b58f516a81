"""`read_table` returns the same frame for every file format, or raises a specific DataError."""

import csv
import gzip
import io
import json
import os
import pickle
import threading
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal, assert_series_equal
from support import convert_to_pandas

from vent.runtime.errors import DataError
from vent.tables import (
    Column,
    csv_text,
    get_table_name,
    is_text_file,
    parse_table,
    read_header,
    read_table,
    select_column,
)
from vent.tables.clock import Clock
from vent.tables.columns import TableFormat
from vent.tables.errors import (
    EmptyTableError,
    InvalidValueError,
    MissingColumnsError,
    QuotingError,
    RowLengthError,
    TableFormatError,
    TableNotFoundError,
)

# pytest resets the warning filter that vent installs.
pytestmark = pytest.mark.filterwarnings("ignore:CSV malformed")

SCALING_HINT = "the values appear scaled"
COLUMNS = [
    Column("id", "integer"),
    Column("breath_id", "integer"),
    Column("R", low=0, high=1e6, float32=True),
    Column("time_step", low=0, high=1e6),
    Column("u_in", low=0, high=100),
    Column("u_out", "flag", hint=SCALING_HINT),
    Column("pressure"),
]
ROW_INDICES = np.arange(48)
FRAME = pl.DataFrame(
    {
        "id": ROW_INDICES + 1,
        "breath_id": ROW_INDICES // 8 * 3 + 1,
        "R": np.where(ROW_INDICES < 24, 5, 20).astype(np.float32),
        "time_step": ROW_INDICES % 8 * 0.0331,
        "u_in": np.random.default_rng(0).uniform(0, 100, 48),
        "u_out": (ROW_INDICES % 8 > 4).astype(np.int8),
        "pressure": np.random.default_rng(1).uniform(-2, 60, 48),
    }
)
CSV_TEXT = FRAME.write_csv()
CSV_HEADER, CSV_BODY = CSV_TEXT.split("\n", 1)


def assert_reads_as_frame(table):
    actual = read_table(table, COLUMNS)
    assert actual.n_chunks("all") == [1] * 7
    assert_frame_equal(actual.sort("id"), FRAME, check_exact=True)
    assert not np.signbit(actual["time_step"].to_numpy(allow_copy=False)).any()


def assert_read_raises(table, columns, error_type, row=None, column=None, **options):
    """Assert the exact type and the location of the error of `read_table`, and return it."""
    with pytest.raises(DataError) as exc_info:
        read_table(table, columns, **options)
    error = exc_info.value
    assert type(error) is error_type
    assert (error.source, error.row, error.column) == (get_table_name(table), row, column)
    if row is not None:
        assert error.source in str(error)
        assert str(row) in str(error).replace(error.source, "")
    return error


@pytest.fixture
def write_csv(tmp_path):
    def write_content(content):
        path = tmp_path / "a.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


CSV_VARIANTS = {
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "CR": CSV_TEXT.replace("\n", "\r"),
    "no final newline": CSV_TEXT.rstrip(),
    "quoted": FRAME.write_csv(quote_style="always"),
    "reordered": FRAME.select(reversed(FRAME.columns)).write_csv(),
    "pandas index": convert_to_pandas(FRAME).to_csv(),
    "multiline text": FRAME.with_columns(note=pl.lit('a, "b"\nc 肺')).write_csv(),
    "quote inside a cell": CSV_HEADER + ",tube\n" + CSV_BODY.replace("\n", ',5" wide\n'),
    "header style": "ID, Breath ID ,r,Time.Step,U_IN,u_out,Pressure\n" + CSV_BODY,
    "blank rows": f"\n{CSV_HEADER}\n\n,,,,,,\n{CSV_BODY}  \n,,,,,,\nNA,NA,NA,NA,NA,NA,NA\n",
    "trailing commas": CSV_HEADER + "\n" + CSV_BODY.replace("\n", ",\n"),
    "integers as floats": FRAME.cast(pl.Float64).write_csv(),
    "scientific": FRAME.cast(pl.Float64).write_csv(float_scientific=True),
    "padded": CSV_TEXT.replace(",", " , "),
    "decimal commas": CSV_TEXT.replace(",", ";").replace(".", ","),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "spaces": CSV_TEXT.replace(",", " "),
    "boolean flags": FRAME.cast({"u_out": pl.Boolean}).write_csv(),
    "negative zero": CSV_TEXT.replace(",0.0,", ",-0.0,"),
    "aligned": "".join(
        " ".join(f"{cell:>24}" for cell in line.split(",")) + "\n" for line in CSV_TEXT.split()
    ),
    "padded quotes": FRAME.write_csv(quote_style="always").replace(",", ", "),
    "title": "Pressure by lung, R, C\nsep=,\n\n" + CSV_TEXT,
    "spreadsheet title": "Pressure,,,,,,\nExported,today,,,,,\n" + CSV_TEXT,
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_read_as_the_same_frame(variant, write_csv):
    path = write_csv(CSV_VARIANTS[variant])
    assert_reads_as_frame(path)
    assert read_table(path, [Column("pressure")])["pressure"].equals(FRAME["pressure"])
    if variant != "header style":
        assert set(read_header(path)) - {"note", "tube"} == set(FRAME.columns)


def test_file_formats_and_frame_types_read_as_the_same_frame(tmp_path, monkeypatch):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CSV_TEXT.encode()))
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.writestr("test.csv", "unused member")
        archive.writestr("train.csv", CSV_TEXT)
    FRAME.with_columns(extra=pl.lit([1, 2])).write_parquet(tmp_path / "a[1].parquet")
    for name, compression in [("a.feather", "lz4"), ("a.arrow", "uncompressed"), ("a.FTR", "zstd")]:
        FRAME.write_ipc(tmp_path / name, compression=compression)
    cp1252_content = FRAME.with_columns(by=pl.lit("é")).write_csv().encode("cp1252")
    (tmp_path / "a latin.csv").write_bytes(cp1252_content)
    monkeypatch.setenv("HOME", str(tmp_path))
    frames = (
        FRAME,
        FRAME.cast(pl.String).cast({"R": pl.Categorical}).lazy(),
        convert_to_pandas(FRAME).reindex(range(50)),
        convert_to_pandas(FRAME).assign(x=None),
    )
    for table in (*tmp_path.glob("a*"), "~/two.zip/train.csv", "~/a.feather", *frames):
        assert_reads_as_frame(table)
        assert read_header(table)[:7] == FRAME.columns
    assert [is_text_file(table) for table in ("~/a.csv.gz", "~", FRAME)] == [True, False, False]
    error = assert_read_raises("~/two.zip", COLUMNS, DataError)
    assert str(Path("two.zip", "train.csv")) in str(error)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_named_pipe_is_read_once(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    threading.Thread(target=path.write_text, args=[CSV_TEXT], daemon=True).start()
    assert_reads_as_frame(path)


@given(
    names=st.permutations([*FRAME.columns, "note"]),
    separator=st.sampled_from(",;\t"),
    terminator=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    note_text=st.text(st.sampled_from('a,;"\n\t 肺'), max_size=6),
    block_size=st.integers(200, 4000),
)
def test_result_is_independent_of_dialect_and_block_size(
    tmp_path_factory, names, separator, terminator, quoting, note_text, block_size
):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=terminator, quoting=quoting)
    writer.writerows([names, *FRAME.with_columns(note=pl.lit(note_text))[names].rows()])
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    path.write_bytes(buffer.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_text, "BLOCK_CHARACTER_COUNT", block_size)
        actual = read_table(path, [*COLUMNS, Column("note", "text")])
    expected = FRAME.with_columns(note=pl.lit(note_text.strip() or None, pl.String))
    assert_frame_equal(actual, expected)
    assert read_header(path) == names


@given(length=st.integers(0, len(CSV_TEXT) - 1), suffix=st.binary(max_size=4))
@example(length=CSV_TEXT.rindex(",") + 1, suffix=b'"')
def test_corrupt_file_raises_or_preserves_complete_rows(tmp_path_factory, length, suffix):
    path = tmp_path_factory.getbasetemp() / "truncated.csv"
    path.write_bytes(CSV_TEXT[:length].encode() + suffix)
    try:
        actual = read_table(path, COLUMNS)
    except DataError as error:
        assert error.source == str(path)
    else:
        assert_frame_equal(actual.drop("pressure"), FRAME.head(actual.height).drop("pressure"))


def format_csv_with_cell(name, value, frame=FRAME):
    """Return `frame` as CSV, with `value` in the column `name` of file row 4."""
    text_frame = frame.cast(pl.String)
    text_frame[2, name] = value
    return text_frame.write_csv()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("u_in", None),
        ("pressure", "NaN"),
        ("time_step", "inf"),
        ("R", "n/a"),
        ("u_in", "100.5"),
        ("id", "2.5"),
        ("id", "1" * 16 + "2"),
    ],
)
def test_invalid_cell_reports_its_row_column_and_value(name, value, write_csv):
    path = write_csv(format_csv_with_cell(name, value))
    error = assert_read_raises(path, COLUMNS, InvalidValueError, 4, name)
    if value is None or value == "n/a":
        assert error.value == value
    else:
        np.testing.assert_equal(float(error.value), float(value))


def test_range_error_states_the_bounds(write_csv):
    path = write_csv(format_csv_with_cell("R", "-1"))
    assert "1,000,000" in str(assert_read_raises(path, COLUMNS, InvalidValueError, 4, "R"))


# By case: the file content, the error type, the row and the column.
INVALID_FILES = {
    "title rows": ("Title\n\n" + format_csv_with_cell("u_out", "2"), InvalidValueError, 6, "u_out"),
    "duplicate column": (CSV_HEADER + ",u_in\n" + CSV_BODY, DataError, None, "u_in"),
    "unnamed index": (
        CSV_HEADER + "\n" + "".join(f"7,{line}\n" for line in CSV_BODY.split()),
        RowLengthError,
        2,
        None,
    ),
    "unclosed quote": (
        CSV_HEADER + ",note\n" + CSV_BODY.replace("\n", ",\n").replace(",\n3,", ',"x\n3,'),
        QuotingError,
        3,
        None,
    ),
    "long line": (CSV_HEADER + ",x" * 50_000 + "\n" + CSV_BODY, TableFormatError, None, None),
    "empty": ("", EmptyTableError, None, None),
    "header only": (CSV_HEADER, EmptyTableError, None, None),
    "truncated row": (
        CSV_TEXT[: 8 - len(CSV_TEXT.split()[-1])],
        InvalidValueError,
        49,
        "time_step",
    ),
    "UTF-16": (CSV_TEXT.encode("utf-16"), TableFormatError, None, None),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_reports_its_error_type_and_location(case, write_csv):
    content, error_type, row, column = INVALID_FILES[case]
    assert_read_raises(write_csv(content), COLUMNS, error_type, row, column)


def test_decimal_comma_in_a_column_with_decimal_points_raises(write_csv):
    path = write_csv(CSV_TEXT.replace(",", ";").replace(";0.0662;", ";1,662;", 1))
    error = assert_read_raises(path, COLUMNS, InvalidValueError, 4, "time_step")
    assert error.value == "1,662"
    assert error.hint


@pytest.mark.parametrize("content", ["t,x,y\n1,2,3\n2,4", "t x y\n1 2 3\n2   4\n3 5 6\n"])
def test_ambiguous_short_row_raises(content, write_csv):
    columns = [Column("t"), Column("x", nullable=True)]
    assert_read_raises(write_csv(content), columns, RowLengthError, 3)


@pytest.mark.parametrize(
    ("content", "kind", "row", "value"),
    [
        ("t,x\n1,2\n2,text\n3,4\n", "any", 3, "text"),
        ('t,x\n1,"2,500"\n2,"3,500"\n', "any", 2, "2,500"),
        ("t,x\n1,a\n2,é\n".encode("cp1252"), "any", 3, "\ufffd"),
        ("t,x\n1,a\n2, \n", "key", 3, None),
        ("t,x\n1,1\n2,\n", "order", 3, None),
    ],
)
def test_ambiguous_cell_raises(content, kind, row, value, write_csv):
    columns = [Column("t"), Column("x", kind, nullable=kind != "order")]
    error = assert_read_raises(write_csv(content), columns, InvalidValueError, row, "x")
    assert error.value == value


@pytest.mark.parametrize("empty_row", [None, 3, 390])
def test_unbalanced_quote_is_detected_in_any_block(empty_row, write_csv, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_CHARACTER_COUNT", 1000)
    lines = [f"{row},{'' if row == empty_row else row / 2}" for row in range(2, 3000)]
    lines[398] = '400,"2'
    path = write_csv("\n".join(["a,b", *lines, ""]))
    assert_read_raises(path, [Column("a"), Column("b", nullable=True)], QuotingError, 400)


@pytest.mark.parametrize("closing_index", [1, 4])
def test_quotes_that_merge_rows_raise(closing_index, write_csv):
    cells = ['"' if index in (0, closing_index) else "x" for index in range(6)]
    lines = [f"{index},{cell},1\n" for index, cell in enumerate(cells)]
    path = write_csv("a,note,b\n" + "".join(lines))
    assert_read_raises(path, [Column("a"), Column("b")], QuotingError, 2)


@pytest.mark.parametrize("cell", ["wet, cold, windy\nthen dry", "Smith, J\nLeeds, UK"])
def test_quoted_cell_may_span_lines(cell, write_csv):
    path = write_csv(f'a,b,note\n0,1,"{cell}"\n1,1,x\n')
    assert read_table(path, [Column("a"), Column("b")])["a"].to_list() == [0, 1]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.parquet", "a.feather"])
def test_truncated_binary_file_raises_format_error(name, tmp_path):
    buffer = io.BytesIO()
    if name.endswith("parquet"):
        FRAME.write_parquet(buffer)
    elif name.endswith("feather"):
        FRAME.write_ipc(buffer)
    elif name.endswith("zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("a.csv", CSV_TEXT)
    else:
        buffer.write(gzip.compress(CSV_TEXT.encode()))
    (tmp_path / name).write_bytes(buffer.getvalue()[:-200])
    assert_read_raises(tmp_path / name, COLUMNS, TableFormatError)


def test_missing_path_or_unsupported_type_raises(tmp_path):
    for name in ("a.csv", "a.parquet"):
        assert_read_raises(tmp_path / name, COLUMNS, TableNotFoundError)
    assert_read_raises(tmp_path, COLUMNS, DataError)
    for argument in (convert_to_pandas(FRAME)["u_in"], FRAME["u_in"], FRAME.to_numpy(), None):
        message = str(assert_read_raises(argument, COLUMNS, DataError))
        assert type(argument).__name__ in message
        assert "breath_id" in message


@pytest.mark.parametrize("names", [["x"], ["site", "x"], ["x", "y"]])
def test_missing_columns_error_has_the_header_and_is_picklable(names, save_table):
    table = save_table(pl.DataFrame({"site": [1, 2], "mean x value": [3, 4]}))
    columns = [*map(Column, names), Column("z", optional=True)]
    error = assert_read_raises(table, columns, MissingColumnsError, column="x")
    restored_error = pickle.loads(pickle.dumps(error))
    assert restored_error.missing == [name for name in names if name != "site"]
    assert restored_error.header == ["site", "mean x value"]


def test_missing_columns_error_includes_an_invalid_cell(write_csv):
    path = write_csv(format_csv_with_cell("u_out", "-1", FRAME.drop("id", "R")))
    error = assert_read_raises(path, COLUMNS, MissingColumnsError, column="id")
    assert error.missing == ["id", "R"]
    assert (error.__cause__.row, error.__cause__.column) == (4, "u_out")
    assert SCALING_HINT in str(error)


def test_git_lfs_pointer_is_quoted_in_the_error(write_csv):
    first_line = "version https://git-lfs.github.com/spec/v1"
    path = write_csv(first_line + "\n")
    message = str(assert_read_raises(path, COLUMNS, MissingColumnsError, column="id"))
    assert first_line in message
    assert "git lfs pull" in message


def test_empty_cells_become_nan_only_if_nullable_or_lenient(save_table):
    table = save_table(pl.DataFrame({"t": range(5), "x": [1.5, None, np.nan, -999, 200]}))

    def read_column(**rule):
        return read_table(
            table, [Column("t"), Column("x", **rule)], table_format=TableFormat((-999,))
        )["x"]

    assert_series_equal(read_column(nullable=True), pl.Series("x", [1.5, *[np.nan] * 3, 200]))
    assert_series_equal(read_column(lenient=True, high=9), pl.Series("x", [1.5, *[np.nan] * 4]))
    with pytest.raises(InvalidValueError) as exc_info:
        read_column(nullable=True, high=9, hint=SCALING_HINT)
    assert (float(exc_info.value.value), exc_info.value.hint) == (200, SCALING_HINT)
    with pytest.raises(InvalidValueError) as exc_info:
        read_column(hint=SCALING_HINT)
    assert (exc_info.value.value, exc_info.value.hint) == (None, "")


def test_row_is_kept_if_all_declared_columns_are_nullable(write_csv):
    path = write_csv("day,x\nMon,1\nTue,\n,\n\nWed,NA\nThu,4\n")
    parsed = parse_table(path, [Column("x", nullable=True)])
    assert_frame_equal(parsed.frame, pl.DataFrame({"x": [1.0, np.nan, np.nan, 4]}))
    assert [parsed.locator.locate(index)[1] for index in range(4)] == [2, 3, 6, 7]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("key", [3, -(2**62) - 1], [3, -(2**62) - 1]),
        ("key", ["3", "10"], [3, 10]),
        ("key", ["3", "007"], ["3", "007"]),
        ("key", ["1.10", "1.1"], ["1.10", "1.1"]),
        ("key", [1.5, 2.0], ["1.5", "2.0"]),
        ("key", ["1" * 20, "NA"], ["1" * 20, "NA"]),
        ("key", [date(2024, 1, 2)], ["2024-01-02"]),
        ("text", [" a b ", "NA", "None", "", None, '5"'], ["a b", "NA", "None", None, None, '5"']),
        ("text", [5, 10], ["5", "10"]),
        ("order", [2.0, 1.0], [2, 1]),
        ("order", [2.5, 1.0], [2.5, 1.0]),
        ("order", [2**60 + 1, 2**60], [2**60 + 1, 2**60]),
        ("order", ["2024-01-02 03:04", "2024-01-01"], ["2024-01-02 03:04", "2024-01-01"]),
        ("any", [True, False, None], [1.0, 0.0, np.nan]),
        ("any", ["1", "NA", "2.5", "-999"], [1.0, np.nan, 2.5, np.nan]),
        ("any", ["a", "NA", "1", "b", "-999"], ["a", "NA", "1", "b", None]),
    ],
)
def test_column_kind_parses_identically_from_every_format(kind, values, expected, save_table):
    table = save_table(pl.DataFrame({"t": range(len(values)), "x": values}))
    actual = read_table(
        table, [Column("x", kind, nullable=True), Column("t")], table_format=TableFormat((-999,))
    )
    assert_series_equal(actual["x"], pl.Series("x", expected), check_exact=True)


def test_pandas_dtypes_are_converted_losslessly():
    frame = pd.DataFrame(
        {
            "size": [5.0, np.nan, 2.5],
            "grade": ["1", "2", "x"],
            "id": pd.array([2**60 + 1, 2, 3], "Int64"),
            "timestamp": pd.date_range("2024-01-01", periods=3, tz="Europe/Paris", unit="s"),
            "duration": pd.to_timedelta([1, 2, None], unit="s"),
        }
    )
    kinds = {"size": "text", "grade": "any", "id": "key", "timestamp": "order"}
    columns = [Column(name, kind) for name, kind in kinds.items()]
    actual = read_table(frame, columns, column_filter=bool)
    assert actual.to_dict(as_series=False) == {
        "size": ["5", None, "2.5"],
        "grade": ["1", "2", "x"],
        "id": [2**60 + 1, 2, 3],
        "timestamp": frame["timestamp"].tolist(),
        "duration": [timedelta(seconds=1), timedelta(seconds=2), None],
    }
    assert actual["timestamp"].dt.hour().to_list() == [0, 0, 0]


@pytest.mark.parametrize(
    "ascending_values",
    [
        [
            "2023-12",
            "2024-01-02",
            "2024-01-02T09:00",
            "2024-01-02 10:00:00",
            "2024-01-02 10:00:00.5",
        ],
        ["2024-01-02T10:00:00+05:30", "2024-01-02 05:00Z", "2024-01-02T01:00:00-0500"],
        ["9:05", "09:05:01.25", "10:00"],
        [datetime(2024, 1, 2), datetime(2024, 1, 2, 1)],
        [time(9), time(10)],
        [-1.5, 9.0, 10.0],
    ],
)
def test_clock_is_chronological(ascending_values, save_table):
    table = save_table(pl.DataFrame({"t": ascending_values[::-1]}))
    actual = read_table(table, [Column("t", "order")])
    assert (np.diff(Clock.from_series(actual["t"]).values) < 0).all()
    assert actual.height == len(ascending_values)


def test_decimal_comma_conversion_does_not_modify_text(write_csv):
    path = write_csv("id;t;city;x;note\n1,10;0,5;Paris, TX;1,5;a,b\n2;1;Rome;;1,5\n")
    columns = [Column("id", "key"), Column("t", "order"), Column("city", "any")]
    expected = {
        "id": ["1,10", "2"],
        "t": [0.5, 1],
        "city": ["Paris, TX", "Rome"],
        "x": [1.5, np.nan],
        "note": ["a,b", "1,5"],
    }
    assert_frame_equal(read_table(path, columns, column_filter=bool), pl.DataFrame(expected))


def test_column_names_are_literal_and_exact_matches_take_precedence(save_table):
    names = ["T", "t", "^a$", "*", "a.b", "a"]
    table = save_table(pl.DataFrame({name: [f"x{index}"] for index, name in enumerate(names)}))
    columns = [Column(name, "key") for name in ("t", "^a$", "T")]
    actual = read_table(table, columns, column_filter=bool)
    assert actual.columns == ["t", "^a$", "T", "*", "a.b", "a"]
    for index, name in enumerate(names):
        assert actual.select(select_column(name) + "!").item() == f"x{index}!"


@pytest.mark.parametrize("title", ["", "The city file\n\n"])
def test_header_is_detected_with_one_or_two_columns(title, write_csv):
    cities = ["New York", "San Jose"]
    path = write_csv(title + "city\nNew York\nSan Jose\n")
    assert read_table(path, [Column("city", "key")])["city"].to_list() == cities
    path = write_csv(title + "city;x\nNew York;1,5\nSan Jose;2,5\n")
    assert read_header(path) == ["city", "x"]
    actual = read_table(path, [Column("city", "key")], column_filter=bool)
    assert actual.to_dict(as_series=False) == {"city": cities, "x": [1.5, 2.5]}


def test_undeclared_columns_are_numeric_or_text_and_not_validated(save_table):
    frame = pl.DataFrame(
        {
            "Unnamed: 0": [0, 1, 2],
            "Ratio": [None, np.inf, -999.0],
            "id": [1, 2, 3],
            "enabled": [True, False, True],
            "note": ["1", "text", "1"],
            "excluded": [1, 2, 3],
        }
    )
    actual = read_table(
        save_table(frame),
        [Column("id", "integer")],
        column_filter=lambda name: name != "excluded",
        table_format=TableFormat((-999,)),
    )
    expected = frame.select(
        "id", Ratio=pl.Series([np.nan, np.inf, np.nan]), enabled=pl.col("enabled") * 1.0
    )
    assert_frame_equal(actual, expected.with_columns(frame["note"]))


def test_duplicate_undeclared_name_gets_a_numeric_suffix(write_csv):
    path = write_csv("id,x,x,x.1,\n1,2,3,4,\n")
    assert read_table(path, [Column("id")], column_filter=bool).columns == read_header(path)
    assert read_header(path) == ["id", "x", "x.1", "x.1.1"]


def test_nested_dtype_is_allowed_only_in_an_undeclared_column():
    pandas_frame = convert_to_pandas(FRAME).assign(
        day=pd.Timestamp("2021-11-03").as_unit("s"),
        lists=[[1, 2]] * 48,
        flag=pd.array([True, None] * 24, "boolean"),
    )
    polars_frame = FRAME.with_columns(day=pl.date(2021, 11, 3), lists=[1, 2], flag=True)
    for table in (pandas_frame, polars_frame):
        schema = read_table(table, COLUMNS, column_filter=bool).schema
        assert schema["day"].is_temporal()
        assert (schema["lists"], schema["flag"]) == (pl.String, pl.Float64)
    assert_read_raises(polars_frame, [Column("lists", "any")], InvalidValueError, 1, "lists")


def test_later_block_changes_a_dtype_and_preserves_row_numbers(write_csv, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_CHARACTER_COUNT", 300)
    frame = FRAME.with_columns(key="id", mixed=pl.lit("1.50"), numeric=2, t="id").cast(pl.String)
    frame[30, "key"] = "007"
    frame[40, "mixed"] = "x"
    frame[40, "numeric"] = "NA"
    frame[45, "t"] = "0.5"
    path = write_csv(frame.write_csv())
    columns = [*COLUMNS, Column("key", "key"), Column("t", "order")]
    actual = read_table(path, columns, column_filter=bool)
    assert_frame_equal(actual["key", "mixed"], frame["key", "mixed"])
    assert np.nansum(actual["numeric"].to_numpy()) == 2 * 47
    assert actual["t"][45] == 0.5
    assert actual.n_chunks("all") == [1] * actual.width
    error = assert_read_raises(path, [Column("mixed", "any")], InvalidValueError, 42, "mixed")
    assert error.value == "x"
    frame[44, "u_in"] = "1.5x"
    path = write_csv(frame.write_csv())
    assert assert_read_raises(path, COLUMNS, InvalidValueError, 46, "u_in").value == "1.5x"


@pytest.mark.parametrize("index", ["id", ["id", "breath_id"], ["breath_id", "time_step"]])
@pytest.mark.parametrize("drop", [True, False])
def test_named_pandas_index_becomes_a_column(index, drop):
    assert_reads_as_frame(convert_to_pandas(FRAME).set_index(index, drop=drop))


def write_with_range_index(frame, path, ids):
    """Write `frame` as pandas does with a RangeIndex: `ids` are stored only in the footer."""
    index = {"kind": "range", "name": "id", "start": ids.start, "stop": ids.stop, "step": ids.step}
    footer = json.dumps({"index_columns": [index], "column_indexes": []})
    if path.suffix == ".parquet":
        frame.drop("id").write_parquet(path, metadata={"pandas": footer}, row_group_size=10)
    else:  # polars writes no Feather metadata, but the footer also stores the column names.
        frame.drop("id").with_columns(pl.lit("x").alias(footer)).write_ipc(path)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_range_index_is_restored_unless_its_length_differs(name, tmp_path):
    path = tmp_path / name
    assert_reads_as_frame(write_with_range_index(FRAME, path, range(1, 49)))
    assert_reads_as_frame(write_with_range_index(FRAME.reverse(), path, range(48, 0, -1)))
    write_with_range_index(FRAME, path, range(1, 99))
    assert_read_raises(path, COLUMNS, MissingColumnsError, column="id")


def test_directory_of_parquet_parts_reads_as_one_table(tmp_path):
    directory = tmp_path / "train.parquet"
    (directory / "_temporary").mkdir(parents=True)
    FRAME.write_parquet(directory / "_temporary" / "part-0.parquet")
    (directory / "_SUCCESS").touch()
    (directory / ".part-0.parquet.crc").write_text("checksum")
    write_with_range_index(FRAME.head(20), directory / "part-0.parquet", range(1, 21))
    FRAME.clear().write_parquet(directory / "part-1.parquet")
    FRAME.slice(20).cast({"R": pl.Int8}).write_parquet(directory / "part-2.snappy.parquet")
    assert_reads_as_frame(directory)
    FRAME.with_columns(extra=1).write_parquet(directory / "part-3.parquet")
    error = assert_read_raises(directory, COLUMNS, DataError, column="extra", column_filter=bool)
    assert "part-3.parquet" in str(error)


def test_hive_partitions_become_columns(tmp_path):
    frame = FRAME.with_columns(site=pl.when(pl.col("id") > 8).then(pl.lit("New York/2")))
    frame.write_parquet(tmp_path / "a", partition_by=["R", "site"])
    for path in tmp_path.rglob("*.parquet"):
        pl.read_parquet(path.read_bytes()).drop("R", "site").write_parquet(path)
    assert_frame_equal(read_table(tmp_path, [*COLUMNS, Column("site", "text")]).sort("id"), frame)


def test_hive_partitions_preserve_leading_zeros_and_exclude_parent_directories(tmp_path):
    root = tmp_path / "version=1"
    (root / "site=007").mkdir(parents=True)
    pl.DataFrame({"x": [1.5]}).write_parquet(root / "site=007" / "part-0.parquet")
    actual = read_table(root, [Column("site", "key")], column_filter=bool)
    assert actual.to_dicts() == [{"site": "007", "x": 1.5}]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_low_precision_floats_are_widened_exactly(dtype, tmp_path):
    values = FRAME["u_in"].to_numpy().astype(dtype)
    frame = FRAME.with_columns(u_in=values, extra=values)
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.feather")
    object_values = pd.Series(list(values), dtype=object)
    nullable_values = pd.array(values.astype(np.float32), "Float32")
    pandas_frames = [
        convert_to_pandas(FRAME).assign(u_in=array, extra=array)
        for array in (values, object_values, nullable_values)
    ]
    columns = [Column("u_in", "any", low=0, high=100)]
    for table in (frame, *tmp_path.iterdir(), *pandas_frames):
        actual = read_table(table, columns, column_filter=lambda name: name == "extra")
        assert actual["u_in"].to_list() == actual["extra"].to_list() == list(map(float, values))
