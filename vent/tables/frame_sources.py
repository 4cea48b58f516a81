"""Reads typed tables: polars and pandas frames, and Parquet and Feather files."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from vent.tables.source import Block, TableSource

if TYPE_CHECKING:
    import pandas as pd

PARQUET_SUFFIXES = (".parquet", ".pq")
FEATHER_SUFFIXES = (".feather", ".ftr", ".arrow", ".ipc")
MAX_FOOTER_BYTES = 1 << 22  # sufficient for the metadata of thousands of columns
BLOCK_ROW_COUNT = 1 << 18  # of a frame in memory; bounds the size of the converted copies
# Without this variable, polars panics on a file whose time zone is an offset such as +05:30.
_LENIENT_ZONE_VARIABLE = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"


class PolarsSource(TableSource):
    """A polars frame, or a Parquet or Feather file."""

    def __init__(self, table: Path | pl.DataFrame | pl.LazyFrame) -> None:
        self._table = table
        if isinstance(table, Path):
            with _allow_offset_zones():
                self._frame = _scan_file(table)
                schema = self._frame.collect_schema()
        else:
            self._frame = table.lazy()
            schema = table.collect_schema()
        self.header = schema.names()
        self._has_offset_zone = any(map(_get_zone_offset, schema.dtypes()))

    def iter_blocks(
        self, column_indices: list[int], numeric_indices: Collection[int]
    ) -> Iterator[Block]:
        row_number = self.first_row_number
        for columns in self._iter_batches(column_indices):
            yield Block(list(map(_convert_arrow_series, columns)), row_number)
            row_number += len(columns[0]) if columns else 0

    def _iter_batches(self, column_indices: list[int]) -> Iterator[list[pl.Series]]:
        table = self._table
        if isinstance(table, pl.DataFrame):
            columns = [table.to_series(index).alias("") for index in column_indices]
            for start_index in range(0, table.height, BLOCK_ROW_COUNT):
                yield [series.slice(start_index, BLOCK_ROW_COUNT) for series in columns]
            return
        frame = self._frame.select(pl.nth(index).alias(str(index)) for index in column_indices)
        row_count = 0
        try:
            if self._has_offset_zone:
                with _allow_offset_zones():
                    batches = iter([frame.collect()])
            else:
                batches = iter(frame.collect_batches())
            for batch in batches:
                yield batch.get_columns()
                row_count += batch.height
        except pl.exceptions.ComputeError as error:
            if not (isinstance(table, Path) and "dictionary key" in str(error)):
                raise
            remaining_rows = _read_with_arrow(table).slice(row_count)
            yield [remaining_rows.to_series(index) for index in column_indices]


class PandasSource(TableSource):
    """A pandas frame. A named index level becomes a column, unless a column has its name."""

    def __init__(self, frame: "pd.DataFrame") -> None:
        level_names = [name for name in frame.index.names if name is not None and name not in frame]
        self.header = [str(name) for name in (*frame.columns, *level_names)]
        self._columns = [series for _, series in frame.items()]
        self._columns += [frame.index.get_level_values(name).to_series() for name in level_names]

    def iter_blocks(
        self, column_indices: list[int], numeric_indices: Collection[int]
    ) -> Iterator[Block]:
        columns = [_convert_pandas_series(self._columns[index]) for index in column_indices]
        yield Block(columns, self.first_row_number)


@contextmanager
def _allow_offset_zones() -> Iterator[None]:
    was_set = _LENIENT_ZONE_VARIABLE in os.environ
    os.environ.setdefault(_LENIENT_ZONE_VARIABLE, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_LENIENT_ZONE_VARIABLE, None)


def _get_zone_offset(dtype: pl.DataType) -> re.Match[str] | None:
    """Return the sign, the hours and the minutes of a time zone that is a UTC offset."""
    return re.fullmatch(r"([+-])(\d\d):(\d\d)", getattr(dtype, "time_zone", None) or "")


def _convert_arrow_series(series: pl.Series) -> pl.Series:
    """Return pandas' periods, and times whose zone is a UTC offset, in a dtype that polars has."""
    dtype = series.dtype
    offset = _get_zone_offset(dtype)
    if offset and isinstance(dtype, pl.Datetime):
        sign, hours, minutes = offset.groups()
        shift = timedelta(hours=int(sign + hours), minutes=int(sign + minutes))
        local_times = series.to_physical().cast(pl.Datetime(dtype.time_unit)) + shift
        return local_times.dt.to_string(f"%Y-%m-%d %H:%M:%S%.f{offset[0]}")
    if hasattr(pl, "Extension") and isinstance(dtype, pl.Extension):
        if dtype.ext_name() != "pandas.period":
            return series.ext.storage()
        import pandas as pd

        ordinals = series.ext.storage().fill_null(pd.NaT.value).to_numpy()
        frequency = json.loads(dtype.ext_metadata() or "")["freq"]
        periods = pd.PeriodIndex.from_ordinals(ordinals, freq=frequency)
        return _convert_pandas_series(pd.Series(periods))
    return series


def _scan_file(path: Path) -> pl.LazyFrame:
    footer = _read_footer(path)
    scan = pl.scan_parquet if path.suffix.lower() in PARQUET_SUFFIXES else pl.scan_ipc
    return _add_range_index(scan(path, glob=False), footer)


def _read_with_arrow(path: Path) -> pl.DataFrame:
    """Read a Feather file that has a missing category, whose key of -1 polars rejects."""
    import arro3.io

    with _allow_offset_zones():
        frame = pl.DataFrame(arro3.io.read_ipc(path).read_all())
        return _add_range_index(frame.lazy(), _read_footer(path)).collect()


def _read_footer(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_FOOTER_BYTES))
        return file.read()


def _add_range_index(frame: pl.LazyFrame, footer: bytes) -> pl.LazyFrame:
    """Return `frame` with a column for a named RangeIndex, which pandas stores only as metadata."""
    # polars does not expose the metadata of a Feather file, so the JSON is located by its key.
    _, key, metadata = footer.rpartition(b'"index_columns":')
    if not key:
        return frame
    with suppress(ValueError, KeyError, TypeError):
        indexes, _ = json.JSONDecoder().raw_decode(metadata.decode(errors="replace").lstrip())
        for index in indexes:
            name = index["name"]
            range_arguments = (index["start"], index["stop"], index["step"])
            # The metadata is stale if another program has filtered the rows.
            is_current = len(range(*range_arguments)) == frame.select(pl.len()).collect().item()
            if is_current and name is not None and str(name) not in frame.collect_schema():
                frame = frame.with_columns(pl.int_range(*range_arguments).alias(str(name)))
    return frame


def _convert_pandas_series(series: "pd.Series") -> pl.Series:
    """Convert through NumPy, as `pl.from_pandas` requires pyarrow for nullable dtypes."""
    series = series.infer_objects()
    if str(series.dtype).startswith(("period[Q", "period[W")):  # Their text is not a date.
        series = series.dt.start_time
    dtype_kind = series.dtype.kind
    if dtype_kind in "mM":
        time_unit = "ns" if series.dt.unit == "ns" else "us"
        converted = pl.Series(series.to_numpy(f"{dtype_kind}8[{time_unit}]"))
        time_zone = getattr(series.dtype, "tz", None)
        if time_zone:
            converted = converted.dt.replace_time_zone("UTC")
            with suppress(pl.exceptions.PolarsError):  # polars rejects some fixed UTC offsets.
                converted = converted.dt.convert_time_zone(str(time_zone))
        return converted
    if dtype_kind in "biuf":
        converted = pl.Series(series.to_numpy(series.dtype.type, na_value=0, copy=True))
    else:
        converted = pl.Series(list(map(str, series.to_numpy(object))), dtype=pl.String)
    return converted.scatter(np.flatnonzero(series.isna()), None)
