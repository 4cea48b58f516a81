"""The workflow for notebooks and scripts. The commands call these same functions.

A table is a path, a pandas frame or a polars frame. Invalid input raises `VentError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

import vent.ventilator.task  # noqa: F401  (The import registers the default task.)

if TYPE_CHECKING:
    from vent.api.exports import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import all public names on first access to one, so that a command loads only its module."""
    if name == "__all__" or not name.startswith("_"):
        exports = importlib.import_module("vent.api.exports")
        if name == "__all__" or name in exports.__all__:
            return getattr(exports, name)
    raise AttributeError(f"module 'vent.api' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
