"""Parses dates and times as people write them, and finds the order of a date's fields."""

import re
from datetime import timedelta

import polars as pl

from vent.tables.columns import DateOrder

DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
MAX_PATTERN_COUNT = 12  # in one column; spreadsheets omit zero seconds, and the time of midnight
MIN_YEAR = 1000  # polars parses the 24 of 01-02-24 as a four-digit year.
_FIELD = r"\d{1,4}|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_PATTERNS = [
    rf"(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*)?(?P<weekday_end>,? *)(?P<a>{_FIELD})"
    rf"(?P<a_end>[-/. ] ?)(?P<b>{_FIELD})(?P<b_end>[-/., ] ?)(?P<c>{_FIELD})",
    r"(?P<a>\d{4})(?P<b>\d\d)(?P<c>\d\d)(?=[T _])",
    rf"(?P<a>{_FIELD})(?P<a_end>[-/]|(?<=[a-z]) )(?P<b>{_FIELD})$",
]
_TIME_PATTERN = (
    r"(?P<start>[T_:,-]? *)(?P<hour>\d\d?)(?:(?P<hour_end>[:. -]?)(?P<minute>\d\d?)"
    r"(?:(?P=hour_end)(?P<second>\d\d?)(?P<fraction>[.,:]\d+)?)?)?(?P<half> ?[AP]M)?"
    r"(?:(?P<zone_start> ?(?:UTC|GMT)?)(?P<offset>Z|[+-]\d\d(?::?\d\d)?))?(?P<zone> [A-Z]{3,4})?"
)


def parse_times(
    text: pl.Series, date_order: DateOrder | None = None, time_format: str | None = None
) -> pl.Series:
    """Return naive datetimes, UTC datetimes or times of day, whichever the first cell is.

    A cell is null in the result if it is of another of those kinds, or is invalid.

    Args:
        text: Stripped strings.
        date_order: How to read a date that neither starts with a four-digit year nor names its
            month. Without it, such a date is invalid.
        time_format: A strftime pattern to try first. It implies `date_order`.
    """
    text = text.alias("")
    times = None
    if time_format:
        date_order = _get_date_order(time_format)
        times = _parse_pattern(text, time_format.replace(".%f", "%.f").replace("%z", "%#z"))
        if not times.count():
            times = None
    patterns: set[str] = set()
    while len(patterns) < MAX_PATTERN_COUNT:
        pending_text = text
        if times is not None:
            indices = (times.is_null() & text.is_not_null()).arg_true()
            pending_text = text.gather(indices)
        pattern = build_pattern(next(iter(pending_text.drop_nulls().head(1)), ""), date_order)
        if pattern is None or pattern in patterns:
            break
        patterns.add(pattern)
        parsed = _parse_pattern(pending_text, pattern)
        if times is None:
            times = parsed
        elif parsed.dtype == times.dtype:
            times = times.scatter(indices, parsed)
    if times is None:
        return pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    return times


def build_pattern(cell: str, date_order: DateOrder | None) -> str | None:
    """Return the strftime pattern that has the shape of `cell`, or None if it is not a time."""
    if re.match(r"\d\d?:", cell):
        return _build_time_pattern(cell)
    for pattern in _DATE_PATTERNS:
        match = re.match(pattern, cell, re.IGNORECASE)
        if match:
            fields = {name: value or "" for name, value in match.groupdict().items()}
            date_pattern = _build_date_pattern(fields, date_order)
            rest = cell[match.end() :]
            time_pattern = _build_time_pattern(rest) if rest else ""
            if date_pattern is not None and time_pattern is not None:
                return date_pattern + time_pattern
    return None


def _build_date_pattern(fields: dict[str, str], date_order: DateOrder | None) -> str | None:
    values = [fields[name] for name in "abc" if name in fields]
    order: str | None = date_order
    if len(values[0]) == 4 and values[0].isdigit():
        order = "ymd"[: len(values)]
    elif len(values) == 2:
        order = "my" if len(values[1]) == 4 else None
    elif values[0].isalpha():
        order = "mdy"
    elif values[1].isalpha():
        order = "dmy"
    if order is None:
        return None
    pattern = ""
    if fields.get("weekday"):
        pattern = f"%A{fields['weekday_end']}"
    for name, value, field in zip("abc", values, order, strict=False):
        if field == "y":
            directive = {2: "%y", 4: "%Y"}.get(len(value)) if value.isdigit() else None
        elif value.isalpha():
            directive = "%B" if field == "m" else None
        else:
            directive = f"%{field}" if len(value) <= 2 else None
        if directive is None:
            return None
        pattern += directive + fields.get(f"{name}_end", "")
    return pattern


def _build_time_pattern(text: str) -> str | None:
    match = re.fullmatch(_TIME_PATTERN, text, re.IGNORECASE)
    if match is None:
        return None
    fields = match.groupdict("")
    if fields["hour"] == "24" and not re.search("[1-9]", text[match.end("hour") :]):
        return text  # `_parse_pattern` reads the end of a day as a literal.
    pattern = fields["start"] + ("%I" if fields["half"] else "%H")
    for name, directive in (("minute", "%M"), ("second", "%S")):
        if fields[name]:
            pattern += fields["hour_end"] + directive
    fraction = fields["fraction"]
    if fraction:
        pattern += "%.f" if fraction[0] == "." else f"{fraction[0]}%{len(fraction) - 1}f"
    if fields["half"]:
        pattern += f"{fields['half'][:-2]}%p"
    if fields["offset"]:
        pattern += f"{fields['zone_start']}%#z"
    return pattern + fields["zone"]


def _parse_pattern(text: pl.Series, pattern: str) -> pl.Series:
    """Return times, with null where `pattern` does not match."""
    has_hour = re.search("%[HITRXcs+]", pattern) is not None
    if re.search("%[HI]", pattern) and "%M" not in pattern:  # polars requires both or neither.
        text, pattern = text + "|0", pattern + "|%M"
    if not re.search("%[YyGFDxcs+]", pattern):
        return text.str.to_time(pattern, strict=False, cache=False)
    times = text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    if not has_hour and "24" in pattern:
        times += timedelta(days=1)
    earliest_year = times.gather([times.arg_min() or 0]).dt.year()[0] if len(times) else None
    if earliest_year is not None and earliest_year < MIN_YEAR:
        times = times.scatter((times.dt.year() < MIN_YEAR).arg_true(), None)
    return times


def _get_date_order(time_format: str) -> DateOrder | None:
    fields = "".join(re.findall("%([dmyY])", time_format)).lower()
    return next((order for order in DATE_ORDERS if order == fields), None)
