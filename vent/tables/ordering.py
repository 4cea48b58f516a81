"""Parses a task's `order` columns into one column of numbers or times."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from vent.runtime.errors import TaskError
from vent.tables.columns import ColumnType, DateOrder
from vent.tables.errors import AmbiguousDateError, InvalidValueError
from vent.tables.locations import RowLocator
from vent.tables.series import convert_to_text
from vent.tables.timestamps import DATE_ORDERS, build_pattern, parse_times

DATE_SAMPLE_SIZE = 1000  # cells on which a date order is tried before the whole column
MIN_CALENDAR_FIELD_COUNT = 3  # a year, a month and a day


def parse_order(
    name: str,
    parts: Sequence[pl.Series],
    stored_type: ColumnType | None,
    time_format: str | None,
    locator: RowLocator,
) -> tuple[pl.Series, ColumnType]:
    """Return (rows,) numbers or times without nulls, and the type that reads other tables alike.

    Args:
        name: The name of the result.
        parts: The columns of the kind "order", the most significant first.
        stored_type: The type in the training table, if this is another table.
        time_format: The task's key of that name.
        locator: Locates an invalid cell.
    """
    for part in parts:
        if part.has_nulls():
            index = part.is_null().arg_true()[0]
            message = f"{part.name} is empty, so its step has no time"
            raise locator.build_error(InvalidValueError, index, message, column=part.name)
    are_numbers = all(part.dtype.is_numeric() for part in parts) and not time_format
    if len(parts) == 1 and (are_numbers or parts[0].dtype.is_temporal()):
        return parts[0], ColumnType("number" if are_numbers else "time")
    text = _join_as_text(parts)
    if are_numbers:
        if stored_type is None:
            is_calendar = len(parts) >= MIN_CALENDAR_FIELD_COUNT
            is_calendar = is_calendar and not parse_times(text).has_nulls()
        else:
            is_calendar = stored_type.kind == "time"
        if not is_calendar:
            return _join_numbers(name, parts, stored_type, locator)

    date_order = stored_type.date_order if stored_type else None
    if date_order or time_format or build_pattern(text[0], None):
        times = _parse_by_format(text, date_order, time_format)
    else:
        times, date_order = _infer_date_order(name, text, locator)
    if times.has_nulls():
        index = times.is_null().arg_true()[0]
        expected = f"a time like {text[0]!r}"
        if time_format:
            expected = f"a time in the `time_format` {time_format!r}"
        elif date_order and stored_type:
            expected = f"a date in the order of the training table, {'/'.join(date_order)}"
        elif index == 0:
            expected = "a number, or a time such as 2024-01-31 08:30; describe it in `time_format`"
        message = f"{name} holds {text[index]!r:.40}, not {expected}"
        raise locator.build_error(InvalidValueError, index, message, column=name, value=text[index])
    return times.alias(name), ColumnType("time", date_order=date_order)


def _join_as_text(parts: Sequence[pl.Series]) -> pl.Series:
    if len(parts) == 1:
        return parts[0].alias("").cast(pl.String)
    first, *others = (part.alias("") for part in parts)
    if first.dtype == pl.Datetime:  # pandas stores a date as its midnight.
        first = first.dt.date()
    texts = [convert_to_text(part) for part in (first, *others)]
    return pl.select(pl.concat_str(texts, separator=" ")).to_series()


def _join_numbers(
    name: str, parts: Sequence[pl.Series], stored_type: ColumnType | None, locator: RowLocator
) -> tuple[pl.Series, ColumnType]:
    """Return the parts as the digits of one number, so that year 2024 and week 7 are 202407."""
    limits = stored_type.limits if stored_type else ()
    limits = limits or tuple(10 ** len(str(int(part.to_numpy().max()))) for part in parts[1:])
    values = parts[0].to_numpy().astype(np.float64)
    for part, limit in zip(parts[1:], limits, strict=True):
        digits = part.to_numpy()
        invalid_mask = (digits < 0) | (digits >= limit)
        if invalid_mask.any():
            index = int(invalid_mask.argmax())
            message = f"{part.name} holds {part[index]}, not a number from 0 to below {limit:,}"
            fields = {"column": part.name, "value": str(part[index])}
            raise locator.build_error(InvalidValueError, index, message, **fields)
        values = values * limit + digits
    return pl.Series(name, values), ColumnType("number", limits=limits)


def _parse_by_format(
    text: pl.Series, date_order: DateOrder | None, time_format: str | None
) -> pl.Series:
    try:
        return parse_times(text, date_order, time_format)
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        message = f"time_format {time_format!r} is not a usable strftime pattern: {cause}"
        raise TaskError(message, key="time_format") from None


def _infer_date_order(
    name: str, text: pl.Series, locator: RowLocator
) -> tuple[pl.Series, DateOrder | None]:
    """Return the only reading of every cell, or else the one that reads the most leading cells.

    The order is None if the table does not determine it.
    """
    sample = text.gather_every(max(len(text) // DATE_SAMPLE_SIZE, 1))
    orders = [order for order in DATE_ORDERS if not parse_times(sample, order).has_nulls()]
    readings = {order: parse_times(text, order) for order in orders or DATE_ORDERS}
    valid_readings = {order: times for order, times in readings.items() if not times.has_nulls()}
    if not valid_readings:
        return min(readings.values(), key=pl.Series.null_count), None
    # A two-digit year seldom comes first, so that reading must be as chronological as any other.
    if "ymd" in valid_readings:
        min_reversal_count = min(map(_count_reversals, valid_readings.values()))
        if _count_reversals(valid_readings["ymd"]) > min_reversal_count:
            del valid_readings["ymd"]
    (order, times), *others = valid_readings.items()
    for _, other_times in others:
        if not times.equals(other_times):
            index = (times != other_times).arg_true()[0]
            formats = " or ".join(f'"{build_pattern(text[index], key)}"' for key in valid_readings)
            message = (
                f"{name} holds {text[index]!r}, and no date in it shows the order of the day and "
                f"the month; set `time_format` to {formats}"
            )
            fields = {"column": name, "value": text[index]}
            raise locator.build_error(AmbiguousDateError, index, message, **fields)
    return times, None if others else order


def _count_reversals(times: pl.Series) -> int:
    """Return the number of steps against the direction that most steps take."""
    steps = np.diff(times.to_physical().to_numpy())
    return int(min(np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)))
