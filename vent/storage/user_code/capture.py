"""Converts a user's part, specified by name or passed as an object, to `UserCode`."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from vent.runtime.errors import UserCodeError
from vent.runtime.user_errors import explain_user_errors
from vent.storage.fingerprints import compute_checksum, compute_fingerprint
from vent.storage.user_code.code import PICKLE_FILENAME, PYTHON_VERSION, UserCode
from vent.storage.user_code.hashing import compute_source_identity
from vent.storage.user_code.modules import is_vent_module
from vent.storage.user_code.pickling import pickle_object
from vent.storage.user_code.source_files import collect_source_files, find_import_root


def capture_user_code(
    part: Any, directory: Path, default_name: str = "object"
) -> tuple[str, UserCode]:
    """Return the label and the code of `part`, without executing user code.

    Args:
        part: "file.py:name", "package.module:name" or an object.
        directory: The base of a relative file path. It is searched for a package before sys.path.
        default_name: The name in the label of an object that has no `__name__`.
    """
    if not isinstance(part, str):
        return _capture_object(part, default_name)
    location, _, attribute_name = part.rpartition(":")
    location = location.strip()
    attribute_name = attribute_name.strip()
    if location.endswith(".py"):
        path = directory / Path(location).expanduser()
        return f"{path.name}:{attribute_name}", _capture_file(part, path, attribute_name)
    if is_vent_module(location):
        code = _capture_vent_module(part, location, attribute_name)
    else:
        code = _capture_module(part, location, attribute_name, directory)
    return f"{location}:{attribute_name}", code


def _capture_file(specifier: str, path: Path, attribute_name: str) -> UserCode:
    if not path.is_file():
        raise UserCodeError(
            f"{specifier} names the file {path}, which does not exist.", part=specifier
        )
    if "." in path.stem:
        raise UserCodeError(
            f"Python cannot import {path.name}, as its name has two dots.", part=specifier
        )
    return _capture_sources(specifier, path.stem, attribute_name, path.parent, may_be_library=False)


def _capture_module(
    specifier: str, module_name: str, attribute_name: str, directory: Path
) -> UserCode:
    root = find_import_root(module_name, directory)
    if root is None:
        raise UserCodeError(
            f"{specifier} names the module {module_name}, which is not installed. "
            "A part is a built-in's name, file.py:name or package.module:name.",
            part=specifier,
        )
    return _capture_sources(specifier, module_name, attribute_name, root, may_be_library=True)


def _capture_vent_module(specifier: str, module_name: str, attribute_name: str) -> UserCode:
    """Return a reference to one of vent's modules, whose source is hashed but not stored."""
    with explain_user_errors(specifier):
        source = inspect.getsource(importlib.import_module(module_name))
    identity = compute_source_identity(module_name, attribute_name, {"": source.encode()})
    return UserCode(module_name, attribute_name, {}, identity, is_explicitly_trusted=True)


def _capture_sources(
    specifier: str, module_name: str, attribute_name: str, root: Path, *, may_be_library: bool
) -> UserCode:
    with explain_user_errors(specifier):
        files, is_complete = collect_source_files(module_name, root, may_be_library=may_be_library)
    if is_complete:
        identity = compute_source_identity(module_name, attribute_name, files)
    else:
        checksums = {path: compute_checksum(source) for path, source in files.items()}
        identity = compute_fingerprint(module_name, attribute_name, checksums)
        files = {}
    return UserCode(
        module_name,
        attribute_name,
        files,
        identity,
        root=str(root.resolve()),
        is_explicitly_trusted=True,
    )


def _capture_object(part: Any, default_name: str) -> tuple[str, UserCode]:
    name = str(getattr(part, "__name__", "")).strip("<>")
    if not name.isidentifier():
        name = default_name
    label = f"python:{name}"
    try:
        pickled = pickle_object(part)
    except Exception as error:
        raise UserCodeError(
            f"Cannot store the part {name}: {error}. Put it in a file, and name it as "
            "file.py:name.",
            part=label,
        ) from error
    files = {PICKLE_FILENAME: pickled.content, "source.txt": pickled.source.encode()}
    code = UserCode("", name, files, pickled.identity, PYTHON_VERSION, is_explicitly_trusted=True)
    return label, code
