"""Infers the keys of a task.toml from a user's tables, and logs every role that it assigns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from vent.features.profile import MAX_CATEGORY_COUNT
from vent.pipeline.tasks import cell_inference
from vent.pipeline.tasks.order_inference import OrderInference
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError
from vent.runtime.progress import log_info
from vent.tables import Column, Table, parse_table, read_table
from vent.tables.columns import ColumnType, TableFormat
from vent.tables.directory_source import FILE_NAME_COLUMN, has_recordings
from vent.tables.errors import ENCODING_HINT, UNDECODED_CHARACTER
from vent.tables.joined_columns import join_keys
from vent.tables.number_parser import is_numeric_text
from vent.tables.reader import ParsedTable


def infer_task_keys(
    train: Table, test: Table | None, given: Task
) -> tuple[dict[str, Any], list[str]]:
    """Return the keys of a task for `train` and `test`, and the names of its numeric inputs.

    `given` has the targets, and any keys that the user has settled. Its inputs are ignored.
    """
    sequence_names = given.columns_by_key["sequence"]
    if not sequence_names and has_recordings(train):
        sequence_names = [FILE_NAME_COLUMN]
    rules = [Column(name, "key") for name in sequence_names]
    rules += [
        Column(name, "raw")
        for name in dict.fromkeys([*given.targets, *given.categorical])
        if name not in sequence_names
    ]
    parsed = parse_table(train, rules, given.table_format, column_filter=lambda _: True)
    columns = parsed.frame.to_dict()
    test_columns = {}
    if test is not None:
        test_rules = [Column(name, "raw", optional=True) for name in columns]
        test_columns = read_table(test, test_rules, given.table_format).to_dict()
        for name in list(columns):
            if name not in (*test_columns, *given.targets, *sequence_names):
                log_info(f"Excluded {name}: the test table lacks it.")
                del columns[name]
    sequence_parts = [columns.pop(name) for name in sequence_names]
    if parsed.column_types.get(FILE_NAME_COLUMN) == ColumnType("file_name"):
        columns.pop(FILE_NAME_COLUMN, None)
    _require_decoded_names(columns, parsed)

    table_format, categorical = _parse_numeric_text(train, rules, columns, test_columns, given)
    targets = [columns.pop(name) for name in given.targets]
    categorical += [
        series.name
        for series in targets
        if series.name not in categorical and _is_boolean_column(train, series, table_format)
    ]
    log_info(f"sequence: {', '.join(sequence_names) or 'none, so the table is one sequence'}.")
    id_name = next((name for name in columns if _is_id_column(columns[name], categorical)), None)
    order_inference = OrderInference(
        [series for name, series in columns.items() if name not in (id_name, *categorical)],
        join_keys(sequence_parts) if sequence_parts else None,
        given.time_format,
        parsed.locator,
    )
    order_names = order_inference.select_order()
    clock_names = order_inference.clock_names
    id_name = id_name or _find_unique_text(columns, clock_names)
    log_info(f"id: {id_name or 'none'}.")
    if id_name:
        del columns[id_name]
    if columns.keys() <= clock_names:  # The only input may be one that rises steadily.
        clock_names -= {name for name in columns if columns[name].dtype.is_numeric()}
    inputs = _select_inputs(columns, clock_names, order_names)
    if not inputs:
        source = parsed.locator.source
        raise DataError(f"Cannot use {source}: no column is left as an input.", source=source)

    measurements = [
        series
        for series in (*inputs, *targets)
        if series.dtype.is_numeric() and series.name not in (*categorical, *order_names)
    ]
    missing_numbers = cell_inference.infer_missing_numbers(measurements)
    numeric_names = _log_roles("inputs", "categories", inputs, categorical)
    for name in _log_roles("targets", "classes", targets, categorical):
        target = targets[given.targets.index(name)]
        hint = cell_inference.describe_possible_classes(target)
        if hint:
            log_info(hint)
    used_names = [series.name for series in (*inputs, *targets)]
    keys = {
        "id": id_name,
        "sequence": _unwrap_name(sequence_names),
        "order": _unwrap_name(order_names),
        "inputs": [series.name for series in inputs],
        "targets": list(given.targets),
        "categorical": [name for name in categorical if name in used_names],
        "missing": [*table_format.missing, *missing_numbers],
        "time_format": given.time_format,
        "thousands": table_format.thousands,
        "encoding": given.encoding,
    }
    return keys, numeric_names


def _require_decoded_names(columns: Mapping[str, pl.Series], parsed: ParsedTable) -> None:
    source = parsed.locator.source
    for name in columns:
        if UNDECODED_CHARACTER in name:
            message = f"Cannot use {source}: its header holds {name!r}: {ENCODING_HINT}."
            raise DataError(message, source=source, column=name)


def _parse_numeric_text(
    train: Table,
    rules: Sequence[Column],
    columns: dict[str, pl.Series],
    test_columns: Mapping[str, pl.Series],
    given: Task,
) -> tuple[TableFormat, list[str]]:
    """Replace the text in `columns` that is numbers, and return its format and `categorical`."""
    table_format, categorical = given.table_format, list(given.categorical)
    texts = []
    for name, series in columns.items():
        if series.dtype != pl.String or name in categorical:
            continue
        if is_numeric_text(series, table_format, by_majority=True):
            if cell_inference.has_category_codes(series, table_format):
                categorical.append(name)
            else:
                texts.append(series)
    names = [series.name for series in texts]
    texts += [
        series
        for name, series in test_columns.items()
        if series.dtype == pl.String
        and name in columns
        and name not in (*categorical, *given.targets)
        and (name in names or columns[name].dtype.is_numeric())
    ]
    if table_format.thousands is None:
        thousands = cell_inference.infer_thousands(texts, table_format)
        table_format = replace(table_format, thousands=thousands)
    missing_texts = cell_inference.infer_missing_texts(texts, table_format)
    table_format = replace(table_format, missing=(*table_format.missing, *missing_texts))
    if names:
        rules = [rule for rule in rules if rule.name not in names]
        rules += [Column(name, "any", nullable=True, is_target=True) for name in names]
        frame = read_table(train, rules, table_format, column_filter=columns.__contains__)
        columns.update({name: frame.get_column(name) for name in names})
    return table_format, categorical


def _is_boolean_column(train: Table, series: pl.Series, table_format: TableFormat) -> bool:
    """Return whether `train` has true and false where `series` has the numbers 1 and 0."""
    values = series.alias("").drop_nulls()
    if not values.dtype.is_numeric() or set(values.drop_nans().unique()) != {0, 1}:
        return False
    cells = read_table(train, [Column(series.name, "text", nullable=True)], table_format)
    return not cells.to_series().alias("").str.contains(r"\d").any()


def _is_id_column(series: pl.Series, categorical: Sequence[str]) -> bool:
    """Return whether `series` is named as an identifier, such as row_id or rowId, and is one."""
    name = series.name
    lowercase_name = name.lower()
    is_named = lowercase_name == "id" or lowercase_name.endswith(("_id", " id"))
    if name in categorical or not (is_named or name.endswith(("Id", "ID"))):
        return False
    if series.dtype.is_float() and not (series.to_numpy() % 1 == 0).all():
        return False
    return _is_unique(series)


def _is_unique(series: pl.Series) -> bool:
    return not series.has_nulls() and series.n_unique() == len(series)


def _find_unique_text(columns: Mapping[str, pl.Series], clock_names: set[str]) -> str | None:
    for name, series in columns.items():
        if series.dtype == pl.String and name not in clock_names and _is_unique(series):
            return name
    return None


def _select_inputs(
    columns: Mapping[str, pl.Series], clock_names: set[str], order_names: Sequence[str]
) -> list[pl.Series]:
    """Return the columns that can be inputs, and log why each other is not one."""
    inputs = []
    for name, series in columns.items():
        values = series.alias("")
        if name in clock_names:
            if name not in order_names:
                log_info(f"Excluded {name} as a clock or a row number. Add it if it is predictive.")
        elif (values.fill_nan(None) if values.dtype.is_float() else values).count() == 0:
            log_info(f"Excluded {name}: it is empty.")
        elif not series.dtype.is_numeric() and series.n_unique() > MAX_CATEGORY_COUNT:
            log_info(
                f"Excluded {name}: it has {series.n_unique():,} distinct texts, such as "
                f"{str(values.drop_nulls()[0])!r:.40}, and the limit is {MAX_CATEGORY_COUNT}."
            )
        else:
            inputs.append(series)
    return inputs


def _log_roles(
    key: str, text_noun: str, columns: Sequence[pl.Series], categorical: Sequence[str]
) -> list[str]:
    """Log which of `columns` are numbers and which are not, and return the names of the former."""
    names_by_noun: dict[str, list[str]] = {"numbers": [], text_noun: []}
    for series in columns:
        is_number = series.dtype.is_numeric() and series.name not in categorical
        names_by_noun["numbers" if is_number else text_noun].append(series.name)
    for noun, names in names_by_noun.items():
        if names:
            log_info(f"{key}, as {noun}: {', '.join(names)}.")
    return names_by_noun["numbers"]


def _unwrap_name(names: Sequence[str]) -> str | list[str] | None:
    return list(names) if len(names) > 1 else next(iter(names), None)
