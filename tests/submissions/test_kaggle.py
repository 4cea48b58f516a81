"""`vent download` and `vent submit`, with Kaggle's real client and a mock server."""

import io
import json
import shutil
import zipfile

import polars as pl
import pytest
from kaggle_mock import KEY
from support import make_breaths

from vent.runtime.errors import DataError
from vent.submissions.errors import KaggleError, MissingRowsError
from vent.tables.errors import DuplicateKeyError, InvalidValueError

pytestmark = pytest.mark.usefixtures("kaggle")
SUBMIT_COMMAND = ["submit", "-m", "description"]


@pytest.fixture
def submission_project(project):
    """A project with a test table and a valid submission.csv."""
    project.write_table("data/test.csv", make_breaths().drop("pressure"))
    project.write_table("submission.csv", make_breaths().select("id", "pressure"))
    return project


def test_download_extracts_the_files(project, kaggle):
    kaggle.files = {
        "train.csv": make_breaths().write_csv(),
        "test.csv": "b",
        "sample_submission.csv": "c",
    }
    project.run("download")
    assert {path.name: path.read_text() for path in (project / "data").iterdir()} == kaggle.files


def test_download_extracts_more_members_than_the_open_file_limit(project, kaggle):
    resource = pytest.importorskip("resource")
    kaggle.files = {"train.csv": "a", "test.csv": "b"}
    kaggle.files |= {f"arrays/{index}.txt": str(index) for index in range(600)}
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard_limit))
    try:
        output = project.run("download").stdout
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    assert output == "Wrote data/train.csv, data/test.csv, data/arrays.\n"
    expected = {project / "data" / name: text.encode() for name, text in kaggle.files.items()}
    assert project.snapshot_files() == expected


def test_download_writes_nothing_if_one_member_conflicts_with_a_file(project, kaggle):
    kaggle.files = {"train.csv": "a", "test.csv": "b", "arrays/0.txt": "c", "videos/0.txt": "d"}
    (project / "data/arrays").mkdir(parents=True)
    for name in ("arrays/existing.txt", "videos"):
        (project / "data" / name).write_text("existing")
    expected = project.snapshot_files()
    assert "videos" in project.run_for_stderr("download")
    assert project.snapshot_files() == expected


def test_incomplete_archive_writes_no_file(project, kaggle):
    kaggle.files = {"train.csv": "a"}
    error = project.run_expecting_error("download")
    assert (type(error), error.kind) == (KaggleError, "archive")
    assert not list(project.directory.rglob("*.csv*"))


def test_download_reports_unaccepted_rules_and_missing_credentials(project, kaggle, monkeypatch):
    kaggle.responses["DownloadDataFiles"] = (403, {})
    error = project.run_expecting_error("download")
    assert (type(error), error.status) == (KaggleError, 403)
    assert "/rules" in str(error)
    monkeypatch.delenv("KAGGLE_KEY")
    error = project.run_expecting_error("download")
    assert (type(error), error.status) == (KaggleError, 401)
    assert "KAGGLE_API_TOKEN" in str(error)


def test_submit_uploads_the_file_and_prints_the_scores(submission_project, kaggle):
    sample = submission_project.read_table("submission.csv").with_columns(pressure=0)
    submission_project.write_table("data/sample_submission.csv", sample)
    message = "--help; $(touch x) 中"
    result = submission_project.run("submit", "-m", message)
    assert result.stdout.splitlines() == [
        "Public leaderboard score: 0.1234",
        "Private leaderboard score: 0.125",
    ]
    assert KEY not in result.output
    assert kaggle.requests["Upload"] == (submission_project / "submission.csv").read_bytes()
    assert json.loads(kaggle.requests["CreateSubmission"])["submissionDescription"] == message


def test_outdated_client_uploads_nothing(submission_project, kaggle, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from kaggle.api.kaggle_api_extended import KaggleApi\ndel KaggleApi.get_submission\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    error = submission_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), error.kind) == (KaggleError, "outdated")
    assert not kaggle.requests


def test_competition_that_takes_only_notebooks_gets_no_upload(submission_project, kaggle):
    kaggle.responses["GetCompetition"] = (200, {"isKernelsSubmissionsOnly": True})
    error = submission_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), error.kind) == (KaggleError, "notebooks_only")
    assert "vent bundle" in str(error)
    assert list(kaggle.requests) == ["GetCompetition"]


def test_large_submission_is_uploaded_as_a_zipped_standard_csv(project, kaggle):
    breaths = make_breaths(1000, 80)
    project.write_table("data/test.csv", breaths)
    breaths.select("pressure", "id").write_csv(project / "submission.csv", separator=";")
    assert project.run_json(*SUBMIT_COMMAND)["public_score"] == 0.1234
    uploaded = zipfile.ZipFile(io.BytesIO(kaggle.requests["Upload"])).read("submission.csv")
    assert pl.read_csv(uploaded).equals(breaths.select("id", "pressure"))


@pytest.mark.parametrize(
    ("endpoint", "status", "expected_hint"),
    [
        ("GetSubmission", 403, "/submissions"),
        ("StartSubmissionUpload", 401, "KAGGLE_API_TOKEN"),
        ("StartSubmissionUpload", 403, "/rules"),
        ("CreateSubmission", 400, "/submissions"),
    ],
)
def test_error_response_without_a_message_gets_a_hint(
    endpoint, status, expected_hint, submission_project, kaggle
):
    kaggle.responses[endpoint] = (status, {})
    error = submission_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), error.status, error.reason) == (KaggleError, status, "")
    assert error.is_uploaded == (endpoint == "GetSubmission")
    assert expected_hint in str(error)


@pytest.mark.parametrize(
    ("endpoint", "status", "body", "expected_reason"),
    [
        ("StartSubmissionUpload", 403, {"code": 403, "message": "Verify phone"}, "Verify phone"),
        ("StartSubmissionUpload", 403, {"error": {"message": "Verify phone"}}, "Verify phone"),
        ("CreateSubmission", 400, {"error": {"code": 400, "message": "Disabled"}}, "Disabled"),
        ("CreateSubmission", 400, {"code": 400, "message": f"Limit (5) {KEY}"}, "Limit (5) ***"),
        ("CreateSubmission", 200, {"code": 403, "message": "Disabled"}, "Disabled"),
        ("CreateSubmission", 200, {"message": "Disabled"}, "Disabled"),
        ("CreateSubmission", 400, {"message": "At https://a.b/c?sig=1"}, "At https://a.b/c?***"),
        ("GetSubmission", 200, {"status": "ERROR", "errorDescription": f"Bad {KEY}"}, "Bad ***"),
    ],
)
def test_error_message_of_kaggle_is_quoted_with_secrets_redacted(
    endpoint, status, body, expected_reason, submission_project, kaggle
):
    kaggle.responses[endpoint] = (status, body)
    error = submission_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), error.reason) == (KaggleError, expected_reason)
    assert error.kind == ("scoring" if endpoint == "GetSubmission" else "refused")
    assert f'"{expected_reason}"' in str(error)
    for unexpected_text in (KEY, "/rules", "/submissions"):
        assert unexpected_text not in str(error)


def test_key_from_kaggle_json_is_redacted(submission_project, kaggle, monkeypatch, tmp_path):
    monkeypatch.delenv("KAGGLE_KEY")
    (tmp_path / ".kaggle").mkdir()
    (tmp_path / ".kaggle/kaggle.json").write_text('{"username": "user", "key": "from-a-file"}')
    kaggle.responses["CreateSubmission"] = (400, {"code": 400, "message": "Bad from-a-file"})
    assert '"Bad ***"' in submission_project.run_for_stderr(*SUBMIT_COMMAND)


def test_submit_polls_until_scoring_completes(submission_project, kaggle, monkeypatch):
    monkeypatch.setattr("vent.submissions.kaggle_client.INITIAL_POLL_INTERVAL_SECONDS", 0.01)
    kaggle.responses["GetSubmission"] = [
        (404, {}),
        (200, {"status": "PENDING"}),
        (200, {"status": "COMPLETE", "publicScore": "0.5"}),
    ]
    result = submission_project.run_json(*SUBMIT_COMMAND)
    assert result == {"file": "submission.csv", "public_score": 0.5, "private_score": None}


def test_scoring_timeout_reports_that_the_file_is_uploaded(submission_project, kaggle, monkeypatch):
    monkeypatch.setattr("vent.submissions.kaggle.SCORING_TIMEOUT_SECONDS", 0)
    kaggle.responses["GetSubmission"] = (200, {"status": "PENDING"})
    error = submission_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), error.is_uploaded) == (KaggleError, True)


@pytest.mark.parametrize(
    ("corrupt_frame", "error_type", "field", "expected"),
    [
        (lambda frame: frame.head(40), MissingRowsError, "row_count", 8),
        (lambda frame: pl.concat([frame, frame.head(1)]), DuplicateKeyError, "column", "id"),
        (
            lambda frame: frame.with_columns(pressure=float("nan")),
            InvalidValueError,
            "column",
            "pressure",
        ),
    ],
)
def test_invalid_submission_is_not_uploaded(
    corrupt_frame, error_type, field, expected, submission_project, kaggle
):
    submission = submission_project.read_table("submission.csv")
    submission_project.write_table("submission.csv", corrupt_frame(submission))
    error = submission_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), getattr(error, field)) == (error_type, expected)
    assert not kaggle.requests


def test_simulated_submission_is_rejected_even_with_a_real_test_table(ridge_project, kaggle):
    ridge_project.run("ensemble", "--no-match")
    error = ridge_project.run_expecting_error(*SUBMIT_COMMAND)
    assert (type(error), error.source) == (DataError, "submission.csv")
    real_test = make_breaths(15, 80)  # It has the ids of the simulated test table.
    ridge_project.write_table("data/test.csv", real_test)
    shutil.move(ridge_project / "submission.csv", ridge_project / "renamed.csv")
    error = ridge_project.run_expecting_error(*SUBMIT_COMMAND, "renamed.csv")
    assert (type(error), error.source) == (DataError, "renamed.csv")
    assert not kaggle.requests
    ridge_project.write_table("submission.csv", real_test.select("id", "pressure"))
    ridge_project.run(*SUBMIT_COMMAND)
