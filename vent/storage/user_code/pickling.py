"""Pickles a user-defined object, and computes an identity that is stable across processes."""

import contextlib
import copyreg
import inspect
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import polars as pl

from vent.storage.fingerprints import compute_checksum
from vent.storage.user_code.modules import is_user_module, is_vent_module

# Attributes that record a definition's location, or that Python and cloudpickle set lazily.
VOLATILE_ATTRIBUTES = frozenset(
    {"__file__", "__cached__", "__spec__", "__loader__", "__path__", "__firstlineno__"}
    | {"__slotnames__", "__warningregistry__", "_abc_impl", "_cloudpickle_submodules"}
)
_REGISTRY_LOCK = threading.RLock()  # cloudpickle's registry is global, and folds save in threads.


@dataclass(frozen=True)
class PickledObject:
    content: bytes
    source: str  # its functions and expressions, for review before it is trusted
    identity: str


def pickle_object(value: Any) -> PickledObject:
    """Pickle `value`, including by value everything that it references in user modules."""
    with pickle_user_modules_by_value():
        pickler = _SourceCollectingPickler(value)
        identity = compute_checksum(_CanonicalPickler(value).content)
    return PickledObject(pickler.content, "\n\n".join(pickler.sources), identity)


def unpickle_object(content: bytes) -> Any:
    """Load a pickle. This executes code, so `content` must be trusted."""
    return _ApiUnpickler(io.BytesIO(content)).load()


@contextlib.contextmanager
def pickle_user_modules_by_value() -> Iterator[None]:
    with _REGISTRY_LOCK, contextlib.ExitStack() as exit_stack:
        registered_names = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            is_alias = getattr(module, "__name__", None) != name
            if name not in registered_names and not is_alias and is_user_module(name):
                cloudpickle.register_pickle_by_value(module)
                exit_stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _SourceCollectingPickler(cloudpickle.Pickler):
    """Pickles `value` to `content`, and collects the source of its functions in `sources`."""

    def __init__(self, value: Any) -> None:
        buffer = io.BytesIO()
        super().__init__(buffer)
        self.sources: list[str] = []
        self.dump(value)
        self.content = buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pl.Expr):
            self.sources.append(str(value))
        elif isinstance(value, FunctionType) and is_user_module(value.__module__):
            with contextlib.suppress(OSError):
                self.sources.append(inspect.getsource(value))
        elif "keras" in sys.modules and isinstance(value, sys.modules["keras"].Loss):
            # Keras would pickle it as a timestamped archive, without a subclass's attributes.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _CanonicalPickler(_SourceCollectingPickler):
    """Omits all state that differs between processes. Its output is hashed, and never loaded."""

    def persistent_id(self, value: Any) -> Any:
        """Return the canonical form of `value`, or None to pickle it unchanged."""
        if type(value) is str:
            if value in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID:  # a random class ID
                return bytearray()
            # The copy defeats pickle's memo, which depends on whether the string is interned.
            return bytearray(value.encode(errors="surrogatepass"))
        if type(value) in (set, frozenset):
            return sorted(_CanonicalPickler(item).content for item in value)
        if type(value) is dict and not VOLATILE_ATTRIBUTES.isdisjoint(value):
            return {key: item for key, item in value.items() if key not in VOLATILE_ATTRIBUTES}
        if type(value) is CodeType:
            return value.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
        return None


class _ApiUnpickler(pickle.Unpickler):
    """Resolves vent's public names in `vent.api`, as their defining modules may have moved."""

    def find_class(self, module: str, name: str) -> Any:
        if is_vent_module(module):
            with contextlib.suppress(AttributeError):
                return super().find_class("vent.api", name)
        return super().find_class(module, name)
