"""Imports stored source files into an isolated package."""

import atexit
import builtins
import importlib.util
import shutil
import sys
import tempfile
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from vent.runtime.user_errors import STORED_MODULE_PREFIX
from vent.storage.files import atomic_write_bytes
from vent.storage.records import validate_relative_path
from vent.storage.user_code.hashing import hash_files, hash_json
from vent.storage.user_code.modules import get_top_level_name


def create_isolated_package(files: dict[str, bytes], original_root: str) -> str:
    """Make `files` importable as the submodules of a package, and return the package's name.

    The name is a hash of the files, so two runs can load different versions of one module.
    """
    package_name = STORED_MODULE_PREFIX + hash_json([original_root, hash_files(files)])[:32]
    if package_name in sys.modules:
        return package_name
    temp_directory = Path(tempfile.mkdtemp(prefix=STORED_MODULE_PREFIX))
    atexit.register(shutil.rmtree, temp_directory, ignore_errors=True)
    stored_module_names = {path.partition("/")[0].removesuffix(".py") for path in files}

    def redirect_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Replace `__import__`, resolving absolute imports of stored modules in the package."""
        top_level_name = get_top_level_name(name)
        if level or top_level_name not in stored_module_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package_name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{package_name}.{top_level_name}"]

    class StoredSourceLoader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            relative_path = Path(self.path).relative_to(temp_directory)
            # Paths relative to `__file__` must resolve to the data files next to the original.
            module.__file__ = str(original_root / relative_path)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirect_import}
            source = files[relative_path.as_posix()].decode()
            exec(compile(source, self.path, "exec"), vars(module))

    for path, content in files.items():
        atomic_write_bytes(temp_directory / validate_relative_path(path), content)
        for parent in Path(path).parents:
            directory = str(temp_directory / parent)
            finder = FileFinder(directory, (StoredSourceLoader, [".py"]))
            sys.path_importer_cache[directory] = finder
    spec = ModuleSpec(package_name, None, is_package=True)
    spec.submodule_search_locations = [str(temp_directory)]
    sys.modules.setdefault(package_name, importlib.util.module_from_spec(spec))
    return package_name
