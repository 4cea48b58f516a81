"""Finds the source files that a module imports, without executing it.

`modulefinder` is not used, as it fails on namespace packages: directories without `__init__.py`.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from vent.runtime.user_errors import is_library_path
from vent.storage.records import validate_relative_path
from vent.storage.user_code.modules import get_top_level_name, is_vent_module

# An installed library with more source files is imported at load time instead of being stored.
MAX_LIBRARY_FILE_COUNT = 64


def find_import_root(module_name: str, directory: Path) -> Path | None:
    """Return the directory from which `module_name` is imported, searching `directory` first."""
    if not all(component.isidentifier() for component in module_name.split(".")):
        return None
    roots = [directory, *map(Path, sys.path)]
    # An editable install has a finder of its own, and is not on sys.path.
    spec = importlib.util.find_spec(get_top_level_name(module_name))
    if spec and spec.origin:
        origin_directory = Path(spec.origin).parent
        is_package = bool(spec.submodule_search_locations)
        roots.append(origin_directory.parent if is_package else origin_directory)
    for root in roots:
        if _find_module_file(module_name.split("."), root):
            return root
    return None


def collect_source_files(
    module_name: str, root: Path, *, may_be_library: bool
) -> tuple[dict[str, bytes], bool]:
    """Return the sources under `root` that `module_name` imports, and whether they are complete.

    The sources are keyed by relative path. If `may_be_library` and `root` contains installed
    packages, the search stays in one package and stops after `MAX_LIBRARY_FILE_COUNT` files.
    """
    is_library = may_be_library and is_library_path(str(root))
    package_name = get_top_level_name(module_name)
    files: dict[str, bytes] = {}
    pending_modules = [module_name]
    while pending_modules:
        if is_library and len(files) > MAX_LIBRARY_FILE_COUNT:
            return files, False
        for relative_path in _list_executed_files(pending_modules.pop(), root):
            if relative_path in files:
                continue
            source = importlib.util.decode_source((root / relative_path).read_bytes())
            files[relative_path] = source.encode()
            for imported_name in _list_imports(source, validate_relative_path(relative_path)):
                is_other_library = is_library and get_top_level_name(imported_name) != package_name
                if not is_vent_module(imported_name) and not is_other_library:
                    pending_modules.append(imported_name)
    return files, True


def _find_module_file(name_components: list[str], root: Path) -> str | None:
    """Return the path of a package's or a module's source file, relative to `root`."""
    stem = "/".join(name_components)
    for relative_path in (f"{stem}/__init__.py", f"{stem}.py"):
        if (root / relative_path).is_file():
            return relative_path
    return None


def _list_executed_files(module_name: str, root: Path) -> Iterator[str]:
    """Yield the files under `root` of a module's parent packages, and then the module's own."""
    name_components = module_name.split(".")
    for depth in range(1, len(name_components) + 1):
        relative_path = _find_module_file(name_components[:depth], root)
        if relative_path:
            yield relative_path


def _list_imports(source: str, relative_path: str) -> Iterator[str]:
    """Yield the absolute name of everything that `source` imports, whether a module or not."""
    package_components = relative_path.split("/")[:-1]
    for node in ast.walk(ast.parse(source, relative_path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = []
            if node.level:
                prefix = package_components[: len(package_components) - node.level + 1]
            if node.module:
                prefix.append(node.module)
            yield from (".".join([*prefix, alias.name]) for alias in node.names)
