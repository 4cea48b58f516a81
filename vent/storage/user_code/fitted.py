"""Pickles of the objects that a user's part has fitted.

Loading one can run any code, whatever the part's source says. It is therefore trusted by its own
content, and never through the part.
"""

import io
import pickle
from typing import Any

import cloudpickle

from vent.runtime.errors import UntrustedCodeError, UserCodeError, format_option
from vent.runtime.user_errors import STORED_MODULE_PREFIX, explain_user_errors
from vent.storage.user_code.code import PICKLE_FILENAME, PYTHON_VERSION, UserCode
from vent.storage.user_code.importer import create_isolated_package
from vent.storage.user_code.pickling import pickle_user_modules_by_value


def pickle_fitted(value: Any, code: UserCode) -> bytes:
    """Return this Python version on one line, and the pickle of a `value` that `code` fitted."""
    if code.python:  # No source file of its classes is stored.
        with pickle_user_modules_by_value():
            content = cloudpickle.dumps(value)
    else:
        content = cloudpickle.dumps(value)
    return f"{PYTHON_VERSION}\n".encode() + content


def mark_fitted_trusted(content: bytes) -> None:
    """Persistently trust a result of `pickle_fitted` that this user's training produced."""
    _wrap_as_code(content).mark_trusted()


def get_required_python(content: bytes) -> str:
    """Return the Python version that can load a result of `pickle_fitted`, or "" if any can."""
    version, _, pickled = content.partition(b"\n")
    # Only a pickle that refers to cloudpickle contains bytecode.
    return version.decode(errors="replace") if b"cloudpickle" in pickled else ""


def unpickle_fitted(content: bytes, code: UserCode, label: str, *, trust_code: bool) -> Any:
    """Return the object in a result of `pickle_fitted`, if it is trusted."""
    if not (trust_code or _wrap_as_code(content).is_trusted):
        raise UntrustedCodeError(
            f"This would load a fitted {label}, which is a pickle that you have not trained, and "
            f"can run any code. Pass {format_option('--trust-code')} if you trust its author.",
            part=label,
        )
    if get_required_python(content) not in ("", PYTHON_VERSION):
        raise UserCodeError(
            f"The fitted {label} contains functions of another Python version than "
            f"{PYTHON_VERSION}. Use the version that trained it, or train a new run.",
            part=label,
        )
    with explain_user_errors(f"Loading the fitted {label}"):
        return _StoredSourceUnpickler(content.partition(b"\n")[2], code).load()


def _wrap_as_code(content: bytes) -> UserCode:
    return UserCode("", "fitted", {PICKLE_FILENAME: content}, identity="")


class _StoredSourceUnpickler(pickle.Unpickler):
    """Finds classes in the package of `code`, whose name depends on the source's directory."""

    def __init__(self, content: bytes, code: UserCode) -> None:
        super().__init__(io.BytesIO(content))
        self._code = code

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(STORED_MODULE_PREFIX):
            package_name = create_isolated_package(self._code.files, self._code.root)
            module = f"{package_name}.{module.partition('.')[2]}"
        return super().find_class(module, name)
