"""A directory of named, resumable entries. An entry is a run or a couplet model."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

from vent.runtime.errors import ArgumentError, RunError, RunMismatchError, VentError, format_option
from vent.runtime.progress import log_info
from vent.runtime.settings import format_setting_value, get_setting_values, validate_int
from vent.storage.files import write_directory
from vent.storage.locks import acquire_file_lock

NAME_PATTERN = re.compile(r"\w[\w.+=@-]{0,79}")
MAX_NAME_BYTES = 240  # File systems allow 255, and a lock file's name adds a prefix and a suffix.
MAX_SEED = 2**31
# The distributions whose versions can affect a model's predictions.
LIBRARIES = (
    "vent-kaggle",
    "keras",
    "tensorflow",
    "jax",
    "numpy",
    "polars",
    "scikit-learn",
    "lightgbm",
)


def get_library_versions() -> dict[str, str]:
    """Return the version of each installed distribution in `LIBRARIES`."""
    versions = {}
    for library in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


@dataclass(frozen=True, kw_only=True)
class Record:
    """The metadata that is written for every entry before training starts."""

    format: int
    key: str  # Entries with equal keys train identical models.
    preset: str
    recipe: Any
    seed: int
    data_fingerprint: str
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    versions: dict[str, str] = field(default_factory=get_library_versions)

    @property
    def default_name(self) -> str:
        return f"{self.preset}-{self.key[:6]}"

    def get_resume_options(self) -> dict[str, object]:
        """Return the options and settings that a request to resume must not contradict."""
        return {"preset": self.preset, "seed": self.seed} | get_setting_values(self.recipe)

    def describe_library_changes(self) -> str:
        """Return a sentence, after a space, on the versions that changed since training; or ""."""
        changes = [
            f"{library} {self.versions[library]} (here {version})"
            for library, version in get_library_versions().items()
            if self.versions.get(library, version) != version
        ]
        return f" It was trained with {', '.join(changes)}." if changes else ""


class StoreEntry(Protocol):
    @property
    def directory(self) -> Path: ...

    @property
    def record(self) -> Record: ...


@dataclass(frozen=True)
class Store[Entry: StoreEntry]:
    """A directory with one subdirectory for each entry."""

    directory: Path
    entry_noun: str  # "run" or "model", for messages
    load_entry: Callable[[Path], Entry]

    def contains(self, name: object) -> bool:
        return (self.directory / validate_name(name)).is_dir()

    def get_directory(self, name: Any) -> Path:
        """Return the directory of the entry `name`, or raise `RunError` if it does not exist."""
        if not self.contains(name):
            existing_names = ", ".join(self._list_names()) or "none"
            raise RunError(
                f"There is no {self.entry_noun} called {name} in {self.directory}. "
                f"It has: {existing_names}.",
                run_name=validate_name(name),
            )
        return self.directory / validate_name(name)

    def open(self, name_or_entry: Any) -> Entry:
        """Load an entry by name. An entry object is reloaded from its own directory."""
        name_or_entry = unwrap_training_result(name_or_entry)
        if hasattr(name_or_entry, "record"):
            return self.load_entry(name_or_entry.directory)
        return self.load_entry(self.get_directory(name_or_entry))

    def open_many(self, names: Any) -> list[Entry]:
        """Load each item of `flatten_to_list(names)`. Distinct entries need distinct names."""
        entries = [self.open(name) for name in flatten_to_list(names)]
        for left, right in itertools.combinations([entry.directory for entry in entries], 2):
            if left.name == right.name and not left.samefile(right):
                raise RunError(
                    f"{left} and {right} have the same name. Rename one of the directories.",
                    run_name=left.name,
                )
        return entries

    def open_all(self) -> tuple[list[Entry], dict[str, str]]:
        """Return the loadable entries in order of creation, and the others' errors by name."""
        entries = []
        error_messages = {}
        for name in self._list_names():
            try:
                entries.append(self.open(name))
            except VentError as error:
                error_messages[name] = str(error)
        return sorted(entries, key=lambda entry: entry.record.created), error_messages

    def open_newest(
        self, predicate: Callable[[Entry], bool], description: str, recovery_hint: str
    ) -> Entry:
        """Return the most recently created entry that satisfies `predicate`.

        `description` names such an entry in messages, as in "finished model".
        """
        entries, error_messages = self.open_all()
        candidates = [entry for entry in entries if predicate(entry)]
        if not candidates:
            detail = " ".join(error_messages.values()) or recovery_hint
            raise RunError(f"There is no {description} in {self.directory}. {detail}")
        for message in error_messages.values():
            log_info(message)
        newest_entry = candidates[-1]
        if len(candidates) > 1:
            log_info(f"Using {newest_entry.directory.name}, the newest {description}.")
        return newest_entry

    def create(self, name: str, files: dict[str, bytes]) -> Entry:
        """Write `files` as the entry `name` unless it exists, and load the entry."""
        if not self.contains(name):
            entry_directory = self.directory / name
            with acquire_file_lock(entry_directory):
                if not entry_directory.exists():
                    write_directory(entry_directory, files)
        return self.open(name)

    def check_resumable(
        self,
        entry: Entry,
        data_fingerprint: str,
        data_description: str,
        requested_options: Mapping[str, object],
    ) -> None:
        """Raise `RunMismatchError` if the data or an option differs from the entry's record.

        `data_description` names the original data in the message. Options that are None are
        ignored. For different data, the error's `fields` is `["data"]`.
        """
        name = entry.directory.name
        subject = f"{self.entry_noun.capitalize()} {name}"
        if entry.record.data_fingerprint != data_fingerprint:
            raise RunMismatchError(
                f"{subject} was started on {data_description}. "
                f"Restore that data to resume it, or choose another {format_option('--name')}.",
                run_name=name,
                fields=["data"],
            )
        stored_options = entry.record.get_resume_options()
        conflicts = {}
        for key, value in requested_options.items():
            if value is not None and value != stored_options.get(key):
                stored_text = format_setting_value(stored_options.get(key, "")) or "empty"
                requested_text = format_setting_value(value) or "empty"
                conflicts[key] = f"{key} {stored_text}, not {requested_text}"
        if conflicts:
            raise RunMismatchError(
                f"{subject} was started with {'; '.join(conflicts.values())}. Omit those options "
                f"to resume it, or choose another {format_option('--name')}.",
                run_name=name,
                fields=list(conflicts),
            )

    def _list_names(self) -> list[str]:
        return sorted(path.name for path in self.directory.glob("[!.]*/"))


def validate_seed(seed: Any) -> int | None:
    """Return `seed` as an int from 0 to `MAX_SEED`, or None if it is None."""
    return None if seed is None else validate_int("seed", seed, 0, MAX_SEED)


def validate_name(name_or_entry: Any) -> str:
    """Return an entry's name, validated as a single path component."""
    name_or_entry = unwrap_training_result(name_or_entry)
    if isinstance(name_or_entry, os.PathLike):
        name = str(name_or_entry)
    else:
        name = str(getattr(name_or_entry, "name", name_or_entry))
    if not NAME_PATTERN.fullmatch(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise ArgumentError(
            f"{name[:100]!r} cannot be a name. Use up to 80 letters, digits and . _ - + = @, "
            "starting with a letter or digit.",
            argument="name",
        )
    return name


def flatten_to_list(value: Any) -> list[Any]:
    """Convert None, a single item or nested iterables to a flat list. A string is one item."""
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return [item for element in value for item in flatten_to_list(element)]


def unwrap_training_result(value: Any) -> Any:
    """Return the run of a training result. Any other `value` is returned unchanged."""
    return getattr(value, "run", value)
