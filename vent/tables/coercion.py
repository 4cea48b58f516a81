"""Casts the operands of a task's SQL expression to the types that their operators require.

Tables store booleans as 0 and 1, and times as ISO 8601 text or temporal values. Fingerprints depend
on that representation, so the expression is rewritten instead of the table. The rewriter operates
on the expression's JSON serialization, as polars has no other API to replace a node.
"""

import io
import json
import re
from typing import Any

import polars as pl

from vent.tables.errors import ExpressionError
from vent.tables.series import compute_empty_mask
from vent.tables.timestamps import parse_times

type Node = Any  # a node of an expression's JSON serialization

LOGICAL_OPERATORS = ("And", "Or", "Xor")
ORDERING_OPERATORS = ("Lt", "LtEq", "Gt", "GtEq")
UTC_OFFSET_PATTERN = r"([T ][\d:.]+)(?:[Zz]|[+-][\d:]+)$"  # Group 1 is the time of day.


def coerce_operands(expression: pl.Expr, frame: pl.DataFrame) -> tuple[pl.Expr, pl.DataFrame]:
    """Return the rewritten expression, and `frame` with the added columns that it reads.

    - A column of 0 and 1 is a boolean under AND, OR and WHEN, and a number elsewhere.
    - A column of times is a time, except as an argument of a string function.
    - A string literal that is compared with a time is parsed as a time. With a UTC offset it is
      compared as an instant, and otherwise with the column's local time.
    """
    rewriter = _ExpressionRewriter(frame)
    return _deserialize_expression(
        rewriter.rewrite_node(_serialize_expression(expression))
    ), rewriter.frame


def _serialize_expression(expression: pl.Expr) -> Node:
    return json.loads(expression.meta.serialize(format="json"))


def _deserialize_expression(node: Node) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _parse_times(text: pl.Series, *, as_instants: bool = False) -> pl.Series:
    """Return ISO text as times, with null for other text. `as_instants` requires a UTC offset."""
    text = text.alias("")
    if as_instants:
        text = text.set(~text.str.contains(UTC_OFFSET_PATTERN).fill_null(False), None)
    else:
        text = text.str.replace(UTC_OFFSET_PATTERN, "$1")
    times = parse_times(text)
    return times if times.dtype == pl.Time else times.dt.replace_time_zone(None)


class _ExpressionRewriter:
    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self._local_times: dict[str, pl.Series] = {}  # by column name
        self._instants: dict[str, pl.Series] = {}  # for columns with UTC offsets
        self._invalid_values: dict[str, str] = {}  # the first non-time value of a column
        for series in frame:
            if series.dtype == pl.String:
                self._add_text_column(series)
            elif isinstance(series.dtype, pl.Datetime) and series.dtype.time_zone:
                utc_times = series.dt.convert_time_zone("UTC")
                self._local_times[series.name] = series.dt.replace_time_zone(None)
                self._instants[series.name] = utc_times.dt.replace_time_zone(None)

    def rewrite_node(self, node: Node) -> Node:
        match node:
            case {"Column": str(name)} if name in self._local_times:
                return self._add_column(self._local_times[name])
            case {"Cast": {"expr": {"Column": _}, "dtype": {"Literal": "String"}}}:
                return node
            case {"Function": {"function": {"StringExpr": _}, "input": inputs} as fields}:
                inputs = [item if "Column" in item else self.rewrite_node(item) for item in inputs]
                return {"Function": fields | {"input": inputs}}
            case {"Function": {"function": {"TemporalExpr": _}, "input": inputs} as fields}:
                return {"Function": fields | {"input": self.rewrite_node(inputs)}}
            case {"Function": {"input": inputs} as fields}:
                return {"Function": fields | {"input": self._rewrite_operands(inputs)}}
            case {"BinaryExpr": {"left": left, "op": operator, "right": right} as fields}:
                if operator in LOGICAL_OPERATORS:
                    left, right = self._rewrite_condition(left), self._rewrite_condition(right)
                else:
                    is_ordering = operator in ORDERING_OPERATORS
                    left, right = self._rewrite_operands([left, right], is_ordering=is_ordering)
                return {"BinaryExpr": fields | {"left": left, "right": right}}
            case {"Ternary": {"predicate": predicate, "truthy": truthy, "falsy": falsy}}:
                predicate = self._rewrite_condition(predicate)
                truthy, falsy = self._rewrite_operands([truthy, falsy])
                return {"Ternary": {"predicate": predicate, "truthy": truthy, "falsy": falsy}}
            case dict() if "Literal" not in node:
                return {key: self.rewrite_node(value) for key, value in node.items()}
            case list():
                return [self.rewrite_node(item) for item in node]
        return node

    def _add_text_column(self, series: pl.Series) -> None:
        text = series.alias("").set(pl.Series(compute_empty_mask(series)), None)
        if not _parse_times(text.drop_nulls().head(1)).count():
            return
        local_times, instants = _parse_times(text), _parse_times(text, as_instants=True)
        invalid_values = text.filter(local_times.is_null()).drop_nulls()
        if not invalid_values.is_empty():
            self._invalid_values[series.name] = invalid_values[0]
            return
        self._local_times[series.name] = local_times
        if instants.count() == local_times.count():
            self._instants[series.name] = instants

    def _add_column(self, series: pl.Series) -> Node:
        name = f"__time {self.frame.width}"
        self.frame = self.frame.with_columns(series.alias(name))
        return {"Column": name}

    def _get_dtype(self, node: Node) -> pl.DataType:
        return self.frame.lazy().select(_deserialize_expression(node)).collect_schema().dtypes()[0]

    def _rewrite_condition(self, node: Node) -> Node:
        node = self.rewrite_node(node)
        if self._get_dtype(node).is_float():
            expression = _deserialize_expression(node)
            if self.frame.select(expression.is_in([0.0, 1.0]).all()).item():
                return _serialize_expression(expression.cast(pl.Boolean))
        return node

    def _rewrite_operands(self, nodes: list[Node], *, is_ordering: bool = False) -> list[Node]:
        """Rewrite operands of one type. If one is a time, parse string literals as times."""
        names = [node.get("Column") for node in nodes]
        for name in names:
            if is_ordering and name in self._invalid_values:
                value = self._invalid_values[name]
                message = f"{name} holds times and also {value!r}"
                raise ExpressionError(message, column=name, value=value)
        rewritten = [self.rewrite_node(node) for node in nodes]
        dtypes = [self._get_dtype(node) for node in rewritten]
        time_dtypes = (dtype for dtype in dtypes if dtype in (pl.Date, pl.Datetime, pl.Time))
        time_dtype = next(time_dtypes, None)
        if time_dtype is None:
            return rewritten
        literals = {
            index: pl.select(_deserialize_expression(node)).to_series()
            for index, node in enumerate(nodes)
            if "Literal" in node and dtypes[index] in (pl.String, pl.List(pl.String))
        }
        texts = [text for literal in literals.values() for text in _get_literal_strings(literal)]
        as_instants = any(re.search(UTC_OFFSET_PATTERN, text) for text in texts)
        if as_instants and not any(name in self._instants for name in names):
            message = f"{texts[0]!r} has a UTC offset, but is compared with a time that has none"
            raise ExpressionError(message, value=texts[0])
        for index, literal in literals.items():
            times = []
            for text in _get_literal_strings(literal):
                # A year denotes its first instant, as a month or a date does.
                iso_text = re.sub(r"^\d{4}$", r"\g<0>-01", text.strip())
                time = _parse_times(pl.Series([iso_text]), as_instants=as_instants)
                if time.count() and (time.dtype == pl.Time) == (time_dtype == pl.Time):
                    times.append(time)
                elif not is_ordering and any(name in self._local_times for name in names):
                    return nodes  # Categorical codes such as 2024-01 also parse as times.
                else:
                    example = "08:30" if time_dtype == pl.Time else "2024-01-31 08:30"
                    raise ExpressionError(f"{text!r} is not a time such as '{example}'", value=text)
            values = pl.concat(times)
            if literal.dtype == pl.List:
                values = values.implode()
            rewritten[index] = _serialize_expression(pl.lit(values).first())
        if as_instants or sum(name in self._instants for name in names) > 1:
            for index, name in enumerate(names):
                if name in self._instants:
                    rewritten[index] = self._add_column(self._instants[name])
        return rewritten


def _get_literal_strings(literal: pl.Series) -> list[str]:
    """Return the string of `literal`, or each string of an IN list."""
    values = literal[0] if literal.dtype == pl.List else literal
    return values.drop_nulls().to_list()
