"""The stored form of a user's part: its record, its trust state and its loading."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from platformdirs import user_state_path

from vent.runtime.errors import UntrustedCodeError, UserCodeError, format_option
from vent.runtime.user_errors import explain_user_errors
from vent.storage.files import atomic_write_bytes
from vent.storage.records import validate_relative_path
from vent.storage.user_code.hashing import compute_source_identity, hash_files, hash_json
from vent.storage.user_code.importer import create_isolated_package
from vent.storage.user_code.pickling import unpickle_object

PICKLE_FILENAME = "object.pickle"
# Pickled bytecode loads only in the minor version that wrote it.
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
MAX_LISTED_ATTRIBUTES = 40  # in an error message


class _CodeRecord(msgspec.Struct, kw_only=True):
    """The schema of a part in a run's record. `UserCode` documents the fields."""

    module: str
    name: str
    identity: str
    python: str
    root: str = ""
    directory: str = msgspec.field(name="folder")  # contains `files`; relative to the run
    files: list[str]

    def __post_init__(self) -> None:
        for path in (self.directory, self.name, *self.files):
            validate_relative_path(path)
        if self.python:
            is_valid = not self.module and PICKLE_FILENAME in self.files
        else:
            validate_relative_path(self.module.replace(".", "/"))
            is_valid = "/" not in self.module and all(path.endswith(".py") for path in self.files)
        if not is_valid or "\0" in self.root:
            raise ValueError("the record describes neither source code nor a pickled object")


@dataclass(frozen=True)
class UserCode:
    """The attribute `name` of `module`, or a pickled object if `python` is set."""

    module: str
    name: str
    files: dict[str, bytes]  # by relative path; empty for vent's modules and large libraries
    identity: str  # a hash that changes whenever the part's behavior can change
    python: str = ""  # the Python version of a pickled object
    root: str = field(default="", compare=False)  # the original directory, used for `__file__`
    origin: str = field(default="", compare=False)  # the location of the stored files, for messages
    # Whether the user specified this code in this call, or passed --trust-code. It is not stored.
    is_explicitly_trusted: bool = field(default=False, compare=False)

    def to_record(self, directory: str) -> dict[str, Any]:
        """Return the part's entry in a run's record. The caller writes `files` to `directory`."""
        return {
            "module": self.module,
            "name": self.name,
            "identity": self.identity,
            "python": self.python,
            "root": self.root,
            "folder": directory,
            "files": list(self.files),
        }

    @classmethod
    def from_record(cls, fields: Any, read_file: Callable[[str], bytes], origin: str) -> "UserCode":
        """Read a stored part without executing it. Raises ValueError for invalid `fields`.

        `read_file` returns the content of a path relative to the run.
        """
        record = msgspec.convert(fields, _CodeRecord)
        files = {path: read_file(f"{record.directory}/{path}") for path in record.files}
        if files and not record.python:
            identity = compute_source_identity(record.module, record.name, files)
        else:
            identity = record.identity
        return cls(record.module, record.name, files, identity, record.python, record.root, origin)

    @property
    def is_trusted(self) -> bool:
        return self.is_explicitly_trusted or self._trust_marker_path.exists()

    @property
    def is_loadable(self) -> bool:
        return self.is_trusted and self.python in ("", PYTHON_VERSION)

    @property
    def uses_keras(self) -> bool:
        """Whether loading may import Keras, which the caller must then initialize first."""
        return any(
            b"keras" in content or b"tensorflow" in content for content in self.files.values()
        )

    @property
    def _trust_marker_path(self) -> Path:
        """The marker is outside the workspace, so a copied workspace cannot supply one."""
        digest = hash_json([self.module, self.name, hash_files(self.files)])
        return user_state_path("vent") / "trusted" / digest

    def mark_trusted(self, stored_code: "UserCode | None" = None) -> None:
        """Persistently trust these exact files, and `stored_code` if it has the same syntax trees.

        The identity of a stored pickle is unverified, so a pickle gains no trust from it.
        """
        with contextlib.suppress(OSError):  # Without the marker, loading requires --trust-code.
            atomic_write_bytes(self._trust_marker_path, b"")
        if stored_code is None or stored_code.python or not stored_code.files:
            return
        if stored_code.identity == self.identity:
            stored_code.mark_trusted()

    def load(self, label: str) -> Any:
        """Execute the code if it is trusted, and return the part. Errors refer to it as `label`."""
        self._check_loadable(label)
        with explain_user_errors(label):
            if self.python:
                return unpickle_object(self.files[PICKLE_FILENAME])
            module_name = self.module
            if self.files:
                module_name = f"{create_isolated_package(self.files, self.root)}.{self.module}"
            module = importlib.import_module(module_name)
        if not hasattr(module, self.name):
            public_names = [name for name in vars(module) if not name.startswith("_")]
            raise UserCodeError(
                f"{label.rpartition(':')[0]} has no {self.name!r}. "
                f"It has: {', '.join(public_names[:MAX_LISTED_ATTRIBUTES])}.",
                part=label,
            )
        return getattr(module, self.name)

    def _check_loadable(self, label: str) -> None:
        if not self.is_trusted:
            raise UntrustedCodeError(
                f"This would run {label}, which is stored code that you have not trained with. "
                f"Read it in {self.origin}, and pass {format_option('--trust-code')} if you "
                "trust it.",
                part=label,
            )
        if self.python not in ("", PYTHON_VERSION):
            raise UserCodeError(
                f"{label} was stored as an object of Python {self.python}, and this is "
                f"{PYTHON_VERSION}. Use that version, or restore it: pass the object again in the "
                "settings of api.cv or api.fit, with the run's name.",
                part=label,
            )


def make_directory_reader(run_directory: Path) -> Callable[[str], bytes]:
    """Return a `read_file` for `UserCode.from_record` that is confined to `run_directory`."""

    def read_file(relative_path: str) -> bytes:
        path = run_directory / relative_path
        if not path.is_file():
            raise ValueError(f"{relative_path} is not a file")
        if not path.resolve().is_relative_to(run_directory.resolve()):
            raise ValueError(f"{relative_path} resolves to a path outside the run")
        return path.read_bytes()

    return read_file
