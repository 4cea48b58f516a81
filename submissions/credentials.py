"""Lists the credential sources of Kaggle's client, without reading any credential."""

import os
import sys
from pathlib import Path

NOTEBOOK_VARIABLES = {"KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_DATA_PROXY_URL"}  # set in a Kaggle notebook

CredentialSource = Path | tuple[str, ...]  # a file, or environment variables that must all be set


def list_credential_sources() -> list[str]:
    """Return the variables that are set and the files that exist, in the client's lookup order."""
    default_directory = Path.home() / ".kaggle"
    sources: list[CredentialSource] = []
    if os.environ.keys() >= NOTEBOOK_VARIABLES:
        sources.append(("KAGGLE_API_V1_TOKEN",))
    sources += [
        ("KAGGLE_API_TOKEN",),
        default_directory / "access_token",
        default_directory / "access_token.txt",
        ("KAGGLE_USERNAME", "KAGGLE_KEY"),
        _resolve_config_directory(default_directory) / "kaggle.json",
        default_directory / "credentials.json",
    ]
    return [_format_source(source) for source in sources if _is_available(source)]


def _resolve_config_directory(default_directory: Path) -> Path:
    """Return the directory in which the client looks for kaggle.json."""
    configured_directory = os.environ.get("KAGGLE_CONFIG_DIR")
    if configured_directory:
        return Path(configured_directory)
    if sys.platform == "linux" and not default_directory.exists():
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kaggle"
    return default_directory


def _is_available(source: CredentialSource) -> bool:
    if isinstance(source, Path):
        return os.access(source, os.F_OK)
    return all(map(os.getenv, source))


def _format_source(source: CredentialSource) -> str:
    return str(source) if isinstance(source, Path) else " and ".join(source)
