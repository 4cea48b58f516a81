"""Tests of the public corpus download, against a mock HTTP server on the loopback interface."""

import gzip
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from vent import api
from vent.couplets.errors import (
    DownloadError,
    DownloadSizeError,
    InvalidArchiveError,
    MisalignedCorpusError,
    RecipeError,
    TruncatedDownloadError,
)


class ArchiveRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.request_count += 1
        self.send_response(server.status_code)
        self.send_header("Content-Length", len(server.body) + server.missing_byte_count)
        self.end_headers()
        self.wfile.write(server.body)

    def log_message(self, *arguments):
        """Disable request logging."""


class MockArchiveServer(HTTPServer):
    """Responds to every GET request with `status_code` and `body`."""

    def __init__(self, body):
        super().__init__(("127.0.0.1", 0), ArchiveRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/couplet.tar.gz"
        self.body = body
        self.status_code = 200
        self.missing_byte_count = 0  # added to Content-Length to simulate a truncated response
        self.request_count = 0


def build_archive(contents_by_name):
    """Return a tar.gz archive. A `str` value becomes a file, and a `Path` value a symlink."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for member_name, content in contents_by_name.items():
            member = tarfile.TarInfo(member_name)
            if isinstance(content, Path):
                member.type = tarfile.SYMTYPE
                member.linkname = str(content)
                archive.addfile(member)
            else:
                member.size = len(content.encode())
                archive.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


def train_expecting_error(project, expected_type, **training_options):
    """Train on the public corpus, check the error type and that `project` stays empty."""
    with pytest.raises(expected_type) as error_info:
        api.train_couplets(work=project / "work", **training_options)
    assert error_info.type is expected_type
    assert not list(project.directory.iterdir())
    return error_info.value


@pytest.fixture(scope="module")
def archive_members(pairs_by_split):
    """The synthetic corpus in the public archive's format, with space-separated characters."""
    contents_by_name = {}
    for split_name, pairs in pairs_by_split.items():
        for line_index, file_name in enumerate(["in.txt", "out.txt"]):
            lines = [" ".join(pair[line_index]) + " \n" for pair in pairs]
            contents_by_name[f"couplet/{split_name}/{file_name}"] = "".join(lines)
    return contents_by_name


@pytest.fixture
def server(archive_members, monkeypatch):
    """A running `MockArchiveServer` that VENT_COUPLET_URL points to."""
    server = MockArchiveServer(build_archive(archive_members))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("VENT_COUPLET_URL", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_default_corpus_is_downloaded_once_and_only_corpus_files_are_extracted(
    model_project, server, archive_members, monkeypatch
):
    monkeypatch.setenv("VENT_CACHE", "cache")
    extra_members = {"../outside": "x", "couplet/link": Path("..")}
    server.body = build_archive(archive_members | extra_members)
    parent_directory = model_project.directory.parent
    initial_paths = set(parent_directory.rglob("*"))

    # Resuming `toy` succeeds only if the downloaded corpus has the fingerprint of train.tsv.
    assert model_project.run_json("couplet", "train", "--name", "toy")["finished"]
    assert model_project.run_json("couplet", "score", "--beam", 1)["pairs"] == 40
    assert server.request_count == 1

    created_paths = set(parent_directory.rglob("*")) - initial_paths
    expected_files = {
        model_project / member_name.replace("couplet", "cache/couplet-corpus")
        for member_name in archive_members
    }
    assert {path for path in created_paths if not path.is_dir()} == expected_files


def test_http_error_reports_url_and_status_code(project, server):
    server.status_code = 404
    error = train_expecting_error(project, DownloadError)
    assert (error.url, error.status_code) == (server.url, 404)
    message = project.run_for_stderr("couplet", "train").splitlines()[-1]
    assert server.url in message
    assert "404" in message.replace(server.url, "")


def test_body_shorter_than_content_length_is_rejected(project, server):
    server.missing_byte_count = 100
    assert train_expecting_error(project, TruncatedDownloadError).url == server.url


def test_truncated_gzip_stream_is_rejected(project, server):
    server.body = server.body[:-4]
    assert train_expecting_error(project, TruncatedDownloadError).url == server.url


@pytest.mark.parametrize(
    "body", [b"<html>Sign in</html>", gzip.compress(b"no tar" * 200)], ids=["html", "gzip"]
)
def test_body_that_is_not_a_tar_gz_archive_is_rejected(body, project, server):
    server.body = body
    assert train_expecting_error(project, InvalidArchiveError).missing_member is None


def test_archive_without_corpus_files_is_rejected(project, server):
    server.body = build_archive({"couplet/README": "山"})
    assert train_expecting_error(project, InvalidArchiveError).missing_member == "train/in.txt"


def test_symlink_member_is_treated_as_missing(project, server, archive_members):
    server.body = build_archive(archive_members | {"couplet/test/in.txt": Path("out.txt")})
    assert train_expecting_error(project, InvalidArchiveError).missing_member == "test/in.txt"


def test_archive_with_misaligned_corpus_is_rejected(project, server, archive_members):
    server.body = build_archive(archive_members | {"couplet/train/out.txt": "山"})
    error = train_expecting_error(project, InvalidArchiveError)
    cause = error.__cause__
    assert isinstance(cause, MisalignedCorpusError)
    assert (cause.first_line_count, cause.second_line_count) == (500, 1)
    assert str(cause) in str(error)


@pytest.mark.parametrize("exceeded_size", ["compressed", "decompressed"])
def test_archive_size_is_limited(exceeded_size, project, server, monkeypatch):
    max_bytes = 100 if exceeded_size == "compressed" else len(server.body)
    monkeypatch.setattr("vent.couplets.download.MAX_ARCHIVE_BYTES", max_bytes)
    assert train_expecting_error(project, DownloadSizeError).max_bytes == max_bytes


def test_settings_are_validated_before_the_download(project, server):
    error = train_expecting_error(project, RecipeError, settings={"heads": 5})
    assert error.settings == {"width": 192, "heads": 5}
    assert server.request_count == 0
