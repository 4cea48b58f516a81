"""The layout of the work directory, which contains vent's caches and runs."""

import os
from dataclasses import dataclass
from pathlib import Path

from vent.storage.files import remove_stale_temp_files

OptionalDirectory = Path | str | None  # None selects the default directory.


@dataclass(frozen=True)
class Workspace:
    """A work directory. Each property is the path of a subdirectory, which may not exist yet."""

    directory: Path
    cache_directory: Path | None = None  # If None, the caches are in `directory`.

    @classmethod
    def resolve(cls, directory: OptionalDirectory) -> "Workspace":
        """Return the workspace at `directory`, $VENT_WORK or work/, in that order of precedence.

        $VENT_CACHE sets the cache directory.
        """
        work_directory = Path(directory or os.environ.get("VENT_WORK") or "work").expanduser()
        cache_variable = os.environ.get("VENT_CACHE")
        cache_directory = Path(cache_variable).expanduser() if cache_variable else None
        return cls(work_directory, cache_directory)

    @property
    def features(self) -> Path:
        return self._cache_root / "features"

    @property
    def side_inputs(self) -> Path:
        """The cache of a post-processor's side inputs. Its name is part of the stored format."""
        return self._cache_root / "matches"

    @property
    def corpus(self) -> Path:
        """The download directory of the public couplet corpus."""
        return self._cache_root / "couplet-corpus"

    @property
    def runs(self) -> Path:
        return self.directory / "runs"

    @property
    def studies(self) -> Path:
        return self.directory / "studies"

    @property
    def couplets(self) -> Path:
        return self.directory / "couplets"

    @property
    def simulated(self) -> Path:
        """The directory of marker files, one per fingerprint of a simulated submission."""
        return self.directory / "simulated"

    @property
    def stores(self) -> list[Path]:
        """The directories that only vent may write to."""
        return [
            self.features,
            self.side_inputs,
            self.corpus,
            self.runs,
            self.studies,
            self.couplets,
            self.simulated,
        ]

    @property
    def _cache_root(self) -> Path:
        return self.cache_directory or self.directory

    def remove_stale_temp_files(self) -> dict[Path, int]:
        """Remove terminated writers' temporary paths, and return the size in bytes of each."""
        removed_sizes = remove_stale_temp_files(self.directory)
        for store_directory in self.stores:
            for directory, _, _ in store_directory.walk():
                removed_sizes |= remove_stale_temp_files(directory)
        return removed_sizes
