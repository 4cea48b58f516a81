"""A workbench for tables of sequences, and a couplet writer. `vent.api` is the Python API.

The repository's features/, models/, pipeline/ and submissions/ are subpackages of this one.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import vent.api as api

__all__ = ["api"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    """Import `vent.api` on first access, so that the CLI starts without polars and numpy."""
    if name == "api":
        return importlib.import_module("vent.api")
    raise AttributeError(f"vent has no attribute {name!r}. Its functions are in vent.api.")
