"""Maps column names to indices in a table's header."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from vent.tables.columns import Column

# The normalized names that pandas, pyarrow and Dask give to an unnamed index.
_UNNAMED_INDEX_PATTERN = re.compile(r"unnamed:\d+|indexlevel\d+|nulldaskindex")


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, without whitespace or punctuation, for comparing names."""
    return re.sub(r'[\s_."\'-]', "", unicodedata.normalize("NFKC", name)).lower()


def find_declared_columns(columns: Sequence[Column], header: Sequence[str]) -> dict[str, list[int]]:
    """Return the header indices of each of `columns`, by exact name or else by normalized name."""
    indices_by_name: dict[str, list[int]] = {}
    for normalize in (str.strip, normalize_column_name):
        unresolved_names = {
            normalize(column.name): column.name
            for column in columns
            if column.name not in indices_by_name
        }
        used_indices = {index for indices in indices_by_name.values() for index in indices}
        for index, header_name in enumerate(map(normalize, header)):
            if header_name and header_name in unresolved_names and index not in used_indices:
                indices_by_name.setdefault(unresolved_names[header_name], []).append(index)
    return indices_by_name


def find_unselected_columns(header: list[str], selection: Mapping[str, int]) -> dict[str, int]:
    """Return the index of each named column outside `selection`, which maps names to indices.

    Duplicate names get a numeric suffix as in pandas: the second `x` is `x.1`.
    """
    used_indices = set(selection.values())
    index_by_name: dict[str, int] = {}
    for index, header_name in enumerate(map(str.strip, header)):
        if not header_name or index in used_indices:
            continue
        if _UNNAMED_INDEX_PATTERN.fullmatch(normalize_column_name(header_name)):
            continue
        name = header_name
        duplicate_count = 0
        while name in index_by_name or name in selection:
            duplicate_count += 1
            name = f"{header_name}.{duplicate_count}"
        index_by_name[name] = index
    return index_by_name
