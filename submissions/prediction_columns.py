"""Selects the columns of an external table that hold the predictions of each output."""

from collections.abc import Iterable, Sequence

from vent.runtime.errors import format_option
from vent.submissions.errors import PredictionColumnError
from vent.tables import normalize_column_name
from vent.tables.schema import TableSchema

EXTRA_LABELS_COLUMN = "extra_labels"  # marks the export of a run that trained on extra labels
# The fold and index columns of Kaggle notebooks, pandas and exports, which hold no predictions.
METADATA_COLUMNS = ("fold", "kfold", "index", "level0", "row", EXTRA_LABELS_COLUMN)


def normalize_column_names(names: Iterable[str]) -> set[str]:
    return set(map(normalize_column_name, names))


def is_candidate_column(name: str, selector: str | None, table_schema: TableSchema) -> bool:
    """Return whether the column `name` could hold predictions. `selector` is from --column."""
    if name in table_schema.outputs:
        return True
    if selector is not None:
        return any(find_candidate_columns([name], selector, table_schema).values())
    excluded_names = list(METADATA_COLUMNS)
    for key in ("inputs", "sequence", "group", "by"):
        excluded_names += table_schema.columns_by_key[key]
    return normalize_column_name(name) not in normalize_column_names(excluded_names)


def find_candidate_columns(
    names: Sequence[str], selector: str | None, table_schema: TableSchema
) -> dict[str, list[str]]:
    """Return, for each output, those of `names` that could hold its predictions.

    With one number, `selector` is a column's name. Otherwise it may be the prefix of columns that
    end in an output's name, as in prediction_OUTPUT.
    """
    if table_schema.output_layout.is_single_number:
        return {table_schema.targets[0]: _filter_by_name(names, selector)}
    candidates: dict[str, list[str]] = {output: [] for output in table_schema.outputs}
    expected_prefix = _resolve_prefix(names, selector, table_schema.outputs)
    for name in names:
        normalized_name = normalize_column_name(name)
        suffix_outputs = [
            output
            for output in table_schema.outputs
            if normalized_name.endswith(normalize_column_name(output))
        ]
        if suffix_outputs:
            output = max(suffix_outputs, key=len)
            prefix = normalized_name.removesuffix(normalize_column_name(output))
            is_selected = selector == name and len(table_schema.outputs) == 1
            if selector is None or is_selected or prefix == expected_prefix:
                candidates[output].append(name)
        elif len(table_schema.targets) == 1 and selector in (None, name):
            candidates[table_schema.targets[0]].append(name)
    return candidates


def select_prediction_columns(
    source: str,
    table_schema: TableSchema,
    has_values_by_column: dict[str, bool],
    selector: str | None,
    header: Sequence[str],
) -> dict[str, str]:
    """Return the column of each output. Only an auxiliary output may have none.

    Args:
        source: The table's name.
        table_schema: Names the outputs.
        has_values_by_column: Whether each column holds any number or class. Without `selector`,
            one that holds none is not a candidate.
        selector: The value of --column.
        header: All the table's column names, for error messages.
    """
    usable_names = [
        name for name, has_values in has_values_by_column.items() if selector or has_values
    ]
    candidates_by_output = find_candidate_columns(usable_names, selector, table_schema)
    has_multiple_outputs = len(table_schema.outputs) > 1
    option = format_option("--column")
    for output, candidates in candidates_by_output.items():
        if len(candidates) > 1:
            subject = "one, or its prefix," if has_multiple_outputs else "one"
            raise PredictionColumnError(
                f"{source} has several columns that could hold the predictions: "
                f"{', '.join(candidates)}. Select {subject} with {option}.",
                source=source,
                column=output,
                candidates=candidates,
            )
        if not candidates and output in table_schema.targets:
            problem = f"it has no column {selector or 'of predictions'}"
            if has_multiple_outputs:
                problem += f" for {output}"
            if has_values_by_column and not usable_names:
                noun = "class" if output in table_schema.classes else "number"
                problem = f"there is no {noun} in {' or '.join(has_values_by_column)}, so {problem}"
            raise PredictionColumnError(
                f"Cannot use {source}: {problem}. Its columns are {', '.join(header)}. Select one "
                f"with {option}.",
                source=source,
                column=output,
            )
    return {output: names[0] for output, names in candidates_by_output.items() if names}


def _filter_by_name(names: Sequence[str], selector: str | None) -> list[str]:
    """Return the name that equals `selector`, or else those that equal it when normalized."""
    if selector is None:
        return list(names)
    if selector in names:
        return [selector]
    normalized_selector = normalize_column_name(selector)
    return [name for name in names if normalize_column_name(name) == normalized_selector]


def _resolve_prefix(names: Sequence[str], selector: str | None, outputs: Sequence[str]) -> str:
    """Return `selector` normalized, or "" if it is an output's name and prefixes no column."""
    prefix = normalize_column_name(selector or "")
    prefixed_names = {prefix + normalize_column_name(output) for output in outputs}
    if selector in outputs and prefixed_names.isdisjoint(normalize_column_names(names)):
        return ""
    return prefix
