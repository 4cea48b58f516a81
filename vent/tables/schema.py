"""The role of each column of a table: the part of a task that reading and scoring require."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import polars as pl

from vent.runtime.errors import TaskError
from vent.tables.classes import decode_classes
from vent.tables.columns import DEFAULT_FORMAT, Column, ColumnType, TableFormat
from vent.tables.output_layout import OutputLayout

JOINABLE_KEYS = ("id", "sequence", "order", "group")  # Each may list several columns.
EXPRESSION_KEYS = ("scored", "weight", "score_weight")  # Each is SQL.
THOUSANDS_SEPARATORS = (",", ".", " ", "'", "’", "")
RESERVED_BREAKDOWN_NAMES = {"fold", "target"}  # Every score has these breakdowns.


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    """The fields up to `thousands` are keys of task.toml, which docs/tasks.md documents.

    `id`, `sequence`, `order` and `group` each name one column of a table that has been read. If
    task.toml lists several, that is a joined column such as "shop+ware", which no file has.
    `columns_by_key` and `keys` name the file's columns.
    """

    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    sequence: str | None = None
    order: str | None = None
    id: str | None = None
    auxiliary: tuple[str, ...] = ()
    scored: str | None = None
    weight: str | None = None
    group: str | None = None
    by: dict[str, tuple[str, ...]] = field(default_factory=dict)
    declared_metric: str | None = field(default=None, compare=False)  # the key `metric`
    score_weight: str | None = field(default=None, compare=False)
    missing: tuple[float | str, ...] = ()
    causal: bool = False
    categorical: tuple[str, ...] = ()
    time_format: str | None = None
    encoding: str | None = None
    thousands: str | None = None

    # The file's columns for each key that lists several.
    joined_columns: dict[str, tuple[str, ...]] = field(default_factory=dict)

    # Reading the training table decides the following fields, and every other table is read by
    # them. They follow from the data, so tasks that differ only in them are equal.
    # The type of each column, or None until it is decided.
    column_types: dict[str, ColumnType] | None = field(default=None, compare=False)
    # The class names of each class target, as written in the training table.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)

    # Only a built-in task sets the following fields.
    name: str = ""
    noun: str = "sequence"  # the term for a sequence in messages
    unit: str = ""  # the unit of the targets
    rules: tuple[Column, ...] = ()  # the exact type and range of each column
    constant_inputs: tuple[str, ...] = ()  # the inputs that are constant within a sequence

    def __post_init__(self) -> None:
        for key in ("inputs", "targets"):
            if not getattr(self, key):
                raise TaskError(f"{key} must name at least one column.", key=key)
        for key, names in self.columns_by_key.items():
            self._validate_column_names(key, names)
        self._validate_breakdowns()
        self._validate_formats()

    @cached_property
    def table_format(self) -> TableFormat:
        return TableFormat(self.missing, self.encoding or DEFAULT_FORMAT.encoding, self.thousands)

    @cached_property
    def keys_by_column(self) -> dict[str, list[str]]:
        """The inverse of `columns_by_key`."""
        keys_by_column = defaultdict(list)
        for key, names in self.columns_by_key.items():
            for name in names:
                keys_by_column[name].append(key)
        return dict(keys_by_column)

    @property
    def metric(self) -> str:
        """The name of the metric. It only scores runs, so tasks that differ in it are equal."""
        has_classes = any(name in self.classes for name in self.targets)
        return self.declared_metric or ("accuracy" if has_classes else "mae")

    @property
    def has_fixed_schema(self) -> bool:
        """Whether `rules` declare the type of every column, so that no input may be empty."""
        return bool(self.rules)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The predicted columns: `targets` followed by `auxiliary`."""
        return self.targets + self.auxiliary

    @cached_property
    def output_layout(self) -> OutputLayout:
        return OutputLayout(tuple(len(self.classes.get(name, ())) for name in self.outputs))

    @cached_property
    def prediction_columns(self) -> tuple[str, ...]:
        """The name of each prediction column: a number's own, or as in `state=idle` for a class."""
        names: list[str] = []
        for output in self.outputs:
            class_names = [f"{output}={name}" for name in self.classes.get(output, ())]
            names += [self.make_unique_name(name) for name in class_names] or [output]
        return tuple(names)

    @cached_property
    def columns_by_key(self) -> dict[str, list[str]]:
        """The columns that each key of task.toml names, or references in its expression."""
        names_by_key = {}
        for key in JOINABLE_KEYS:
            name = getattr(self, key)
            names_by_key[key] = list(self.joined_columns.get(key, [name] if name else []))
        for key in ("inputs", "targets", "auxiliary"):
            names_by_key[key] = list(getattr(self, key))
        names_by_key["by"] = [name for names in self.by.values() for name in names]
        for key in EXPRESSION_KEYS:
            names = self.parse_expression(key).meta.root_names() if getattr(self, key) else []
            names_by_key[key] = list(dict.fromkeys(names))
        return names_by_key

    @property
    def breakdown_columns(self) -> list[str]:
        return list(dict.fromkeys(self.columns_by_key["by"]))

    @property
    def is_positional(self) -> bool:
        """Whether a row is identified only by its index in the file."""
        return not (self.id or self.order)

    @property
    def keys(self) -> list[str]:
        """The file's columns that identify a row."""
        if self.is_positional:
            return [self.make_unique_name("row")]
        if self.id:
            return list(self.columns_by_key["id"])
        return list(dict.fromkeys(self.columns_by_key["sequence"] + self.columns_by_key["order"]))

    def without_column_types(self) -> Self:
        """Return the schema without the fields that a training table decides."""
        return replace(self, column_types=None, classes={})

    def parse_expression(self, key: str) -> pl.Expr:
        """Return the SQL of `key`, one of EXPRESSION_KEYS, as a polars expression."""
        sql = getattr(self, key)
        # A subquery could read a file, and a window function could read other rows.
        unquoted_sql = re.sub(r"'[^']*'|\"[^\"]*\"", "", sql)
        if re.search(r"\b(select|over)\b", unquoted_sql, re.IGNORECASE):
            message = f"{key} may use only the row's own columns, with no SELECT or OVER."
            raise TaskError(message, key=key)
        try:
            expression = pl.sql_expr(sql)
        except pl.exceptions.PolarsError as error:
            cause = str(error).splitlines()[0]
            message = f"{key} is not an expression in polars' SQL: {cause}."
            raise TaskError(message, key=key) from None
        if expression.meta.has_multiple_outputs():
            raise TaskError(f"{key} must name each column that it uses; got {sql!r}.", key=key)
        return expression

    def make_unique_name(self, name: str) -> str:
        """Return `name`, with underscores appended until no column of the task has it."""
        while name in self.keys_by_column:
            name += "_"
        return name

    def get_output_names(self, stage: str) -> list[str]:
        """Return the names of the prediction columns at `stage`, such as "final"."""
        if self.output_layout.is_single_number:
            return [self.make_unique_name(stage)]
        return [self.make_unique_name(f"{stage}_{name}") for name in self.prediction_columns]

    def format_labels(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with the classes' names in place of their indices."""
        return frame.with_columns(
            decode_classes(frame.get_column(name), classes)
            for name, classes in self.classes.items()
            if name in frame
        )

    def _validate_column_names(self, key: str, names: list[str]) -> None:
        """Raise TaskError if the `names` under `key` contain a duplicate or leak a target."""
        duplicate_names = [name for name, count in Counter(names).items() if count > 1]
        if duplicate_names and key != "by":
            raise TaskError(f"{key} names {duplicate_names[0]} twice.", key=key)
        forbidden_names = set(self.targets if key == "auxiliary" else self.outputs)
        leaked_names = [name for name in names if name in forbidden_names]
        if leaked_names and key != "targets":
            raise TaskError(
                f"{key} uses {leaked_names[0]}, which is a target, and so unknown for the test "
                "rows.",
                key=key,
            )

    def _validate_formats(self) -> None:
        for name in self.categorical:
            keys = self.keys_by_column.get(name)
            if not keys or "order" in keys:
                reason = "is in `order`" if keys else "is not among `inputs` or `targets`"
                raise TaskError(f"categorical names {name}, which {reason}.", key="categorical")
        if self.thousands not in (None, *THOUSANDS_SEPARATORS):
            choices = ", ".join(f'"{separator}"' for separator in THOUSANDS_SEPARATORS)
            message = f"thousands must be one of {choices}; got {self.thousands!r:.40}."
            raise TaskError(message, key="thousands")
        if self.time_format is not None and "%" not in self.time_format:
            raise TaskError(
                'time_format must be a strftime pattern, such as "%d/%m/%Y %H:%M"; got '
                f"{self.time_format!r:.80}.",
                key="time_format",
            )
        try:
            "".encode(self.table_format.encoding)
        except (LookupError, ValueError):
            message = f'encoding must be a name such as "cp1252"; got {self.encoding!r:.40}.'
            raise TaskError(message, key="encoding") from None

    def _validate_breakdowns(self) -> None:
        for name, columns in self.by.items():
            if not columns:
                raise TaskError(f"by.{name} must name at least one column.", key="by")
        reserved_names = RESERVED_BREAKDOWN_NAMES.intersection(self.by)
        if reserved_names:
            message = f"by cannot have a breakdown named {min(reserved_names)}: it is reserved."
            raise TaskError(message, key="by")
