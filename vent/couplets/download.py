"""Download, validation and caching of the public couplet corpus."""

import gzip
import io
import os
import tarfile
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.error import HTTPError

from vent.couplets.corpus import CORPUS_FILE_NAMES, build_corpus
from vent.couplets.errors import (
    DownloadError,
    DownloadSizeError,
    InvalidArchiveError,
    TruncatedDownloadError,
)
from vent.couplets.text import clean_lines
from vent.runtime.errors import VentError
from vent.runtime.progress import log_info, show_progress
from vent.storage.files import write_directory
from vent.storage.workspace import Workspace

CORPUS_URL = "https://github.com/wb14123/couplet-dataset/releases/download/1.0/couplet.tar.gz"
MAX_ARCHIVE_BYTES = 300_000_000  # compressed or decompressed; well above the public corpus's size
SOCKET_TIMEOUT_SECONDS = 60
READ_CHUNK_BYTES = 1 << 16
_RECOVERY_HINT = "Retry, or download and extract the archive and pass its directory as CORPUS."


def fetch_public_corpus(workspace: Workspace) -> Path:
    """Return the cache directory that contains train/ and test/, downloading it on a cache miss."""
    corpus_directory = workspace.corpus
    if corpus_directory.is_dir():
        return corpus_directory
    url = os.environ.get("VENT_COUPLET_URL") or CORPUS_URL
    log_info(f"Downloading the public corpus from {url}. It is not filtered for content.")
    try:
        archive_bytes = _download_archive(url)
    except HTTPError as error:
        message = f"Cannot download {url}: {error}. {_RECOVERY_HINT}"
        raise DownloadError(message, url=url, status_code=error.code) from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise DownloadError(f"Cannot download {url}: {reason}. {_RECOVERY_HINT}", url=url) from None
    try:
        contents_by_path = _extract_corpus_files(_decompress_archive(archive_bytes, url), url)
    except DownloadError:
        raise
    except EOFError:
        message = f"The archive at {url} is truncated. {_RECOVERY_HINT}"
        raise TruncatedDownloadError(message, url=url) from None
    except (OSError, zlib.error, tarfile.TarError, ValueError, VentError) as error:
        message = f"{url} is not a valid corpus archive ({error}). {_RECOVERY_HINT}"
        raise InvalidArchiveError(message, url=url) from error
    try:
        write_directory(corpus_directory, contents_by_path)
    except OSError:
        # Ignore the error if a concurrent process has created the directory.
        if not corpus_directory.is_dir():
            raise
    return corpus_directory


def _download_archive(url: str) -> bytes:
    """Return the response body of `url`, checked against Content-Length and MAX_ARCHIVE_BYTES."""
    body = bytearray()
    with (
        urllib.request.urlopen(url, timeout=SOCKET_TIMEOUT_SECONDS) as response,
        show_progress("Downloading") as update_progress,
    ):
        content_length = int(response.headers.get("Content-Length", 0))
        while chunk := response.read(READ_CHUNK_BYTES):
            body += chunk
            _validate_archive_size(len(body), url)
            update_progress(len(body) / content_length if content_length else 0)
    if len(body) < content_length:
        raise TruncatedDownloadError(
            f"The download of {url} is truncated: received {len(body):,} of {content_length:,} "
            f"bytes. {_RECOVERY_HINT}",
            url=url,
        )
    return bytes(body)


def _decompress_archive(archive_bytes: bytes, url: str) -> bytes:
    with gzip.open(io.BytesIO(archive_bytes)) as gzip_file:
        tar_bytes = gzip_file.read(MAX_ARCHIVE_BYTES + 1)
    _validate_archive_size(len(tar_bytes), url)
    return tar_bytes


def _validate_archive_size(byte_count: int, url: str) -> None:
    if byte_count > MAX_ARCHIVE_BYTES:
        raise DownloadSizeError(
            f"The archive at {url} exceeds the size limit of {MAX_ARCHIVE_BYTES:,} bytes. "
            f"{_RECOVERY_HINT}",
            url=url,
            max_bytes=MAX_ARCHIVE_BYTES,
        )


def _extract_corpus_files(tar_bytes: bytes, url: str) -> dict[str, bytes]:
    """Return the validated contents of {train,test}/{in,out}.txt, keyed by relative path.

    All other members, including links, are ignored. Member paths are never used as output paths.
    """
    contents_by_path = {}
    with tarfile.open(fileobj=io.BytesIO(tar_bytes), mode="r:") as archive:
        members = {
            PurePosixPath(member.name).parts[-2:]: member
            for member in archive
            if member.isfile() and not member.issparse()
        }
        for split_name in ("train", "test"):
            lines_by_file = []
            for file_name in CORPUS_FILE_NAMES:
                relative_path = f"{split_name}/{file_name}"
                member = members.get((split_name, file_name))
                member_file = None if member is None else archive.extractfile(member)
                if member_file is None:
                    raise InvalidArchiveError(
                        f"The archive at {url} does not contain {relative_path}. {_RECOVERY_HINT}",
                        url=url,
                        missing_member=relative_path,
                    )
                content = member_file.read()
                contents_by_path[relative_path] = content
                lines_by_file.append(clean_lines(content.decode().rstrip().split("\n")))
            first_lines, second_lines = lines_by_file
            line_numbers = range(1, len(first_lines) + 1)
            # Called only for validation: it raises a VentError if the split is invalid.
            build_corpus(first_lines, second_lines, line_numbers, Path(split_name))
    return contents_by_path
