"""Joins the columns that a task lists under `id`, `sequence`, `order` or `group` into one."""

from collections.abc import Sequence

import polars as pl

NAME_SEPARATOR = "+"
VALUE_SEPARATOR = "|"


def join_keys(parts: Sequence[pl.Series]) -> pl.Series:
    """Return (rows,) text such as "3|milk", which is equal only where all `parts` are."""
    escaped_parts = [
        part.alias("").cast(pl.String).str.replace_all(rf"[\\{VALUE_SEPARATOR}]", r"\$0")
        for part in parts
    ]
    return pl.select(pl.concat_str(escaped_parts, separator=VALUE_SEPARATOR)).to_series()
