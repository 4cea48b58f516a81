"""Downloads and uploads through Kaggle's own client, run as a subprocess.

Only that process reads the credentials. Its output is never shown, as it can contain them.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import textwrap
import zipfile
import zlib
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from vent.pipeline.datasets.files import (
    TABLE_SUFFIXES,
    require_no_existing_data,
    resolve_data_directory,
    resolve_table,
)
from vent.pipeline.datasets.simulated import get_simulated_marker_path, is_simulated
from vent.pipeline.prediction.sample_file import find_sample_in_directory, find_sample_path
from vent.pipeline.project import Project
from vent.pipeline.tasks.registry import TaskSource, find_task
from vent.pipeline.tasks.task import Task
from vent.runtime.display import Displayable, DisplayElement
from vent.runtime.errors import DataError, TaskError, format_command, require_extra
from vent.runtime.progress import log_info
from vent.storage.files import atomic_add_files
from vent.storage.records import validate_relative_path
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.submissions.errors import KaggleError
from vent.submissions.upload import Upload, build_upload
from vent.tables import Table, get_table_name

MAX_UNCOMPRESSED_BYTES = 1 << 20  # A larger submission is uploaded as a zip archive.
SCORING_TIMEOUT_SECONDS = 1800  # for the leaderboard score, after the upload
MAX_REASON_LENGTH = 400  # in characters, of Kaggle's message as quoted in an error

# The probable cause of an error response that has no message, by HTTP status.
STATUS_HINTS: dict[int | None, str] = {
    HTTPStatus.BAD_REQUEST: "The daily limit of submissions may be reached: see {url}/submissions.",
    HTTPStatus.FORBIDDEN: "Accept the competition's rules at {url}/rules, then try again.",
    HTTPStatus.TOO_MANY_REQUESTS: "The limit of requests or daily submissions is exceeded. "
    "Try later.",
}
# What `_extract_archive` raises for a truncated archive, a missing table or an invalid member path.
ARCHIVE_ERRORS = (StopIteration, KeyError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class LeaderboardScores(Displayable):
    """The scores of a submission. A score is None if Kaggle does not publish it."""

    public: float | None
    private: float | None

    def get_display_elements(self) -> list[DisplayElement]:
        scores = {"Public": self.public, "Private": self.private}
        return [
            f"{leaderboard} leaderboard score: {'not published' if score is None else score}"
            for leaderboard, score in scores.items()
        ]


def download(data: OptionalDirectory = None, *, task: TaskSource = None) -> list[Path]:
    """Download the files of the task's competition atomically, and return their paths.

    They are written to `data`, by default $VENT_DATA or data/, and never replace existing files.
    The paths of the training and test tables come first.

    Example:
        train, test, *_ = api.download()
    """
    task = find_task(task)
    data_directory = resolve_data_directory(data)
    competition = _require_competition(task)
    require_no_existing_data(task, data_directory, "sample_submission.csv")
    with tempfile.TemporaryDirectory() as temp_directory:
        log_info("Downloading from Kaggle.")
        _call_client(
            task, "download_archive", competition=competition, output_directory=temp_directory
        )
        try:
            archive_path = next(Path(temp_directory).glob(f"{competition}.*"))
            return _extract_archive(archive_path, task, data_directory)
        except ARCHIVE_ERRORS:
            message = f"The archive of {competition} is incomplete or corrupt. Try again."
            raise KaggleError(message, kind="archive") from None


def submit(
    submission: Table = "submission.csv",
    *,
    message: str,
    task: TaskSource = None,
    test: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> LeaderboardScores:
    """Validate a submission, upload it, and wait for its scores.

    It must have the keys of the sample submission, or else all or the scored test rows.

    Args:
        submission: A path or a frame with the keys and the targets.
        message: The submission's description on Kaggle.
        task: As in `cv`. It names the competition.
        test: The test table. By default, the one in `data`.
        data: The directory of the tables and the sample. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        api.submit("submission.csv", message="five folds").private
    """
    task = find_task(task)
    competition = _require_competition(task)
    test_table = resolve_table(task, test, data, "test")
    sample_path = find_sample_path(test_table) or find_sample_in_directory(
        resolve_data_directory(data)
    )
    task = Project(task, Workspace.resolve(work), data).decide_task()
    upload = build_upload(submission, task, test_table, sample_path)
    predictions = upload.first_predictions.cast(pl.Float64, strict=False).to_numpy()
    if is_simulated(test_table) or _has_simulated_marker(submission, predictions, work):
        source = get_table_name(submission)
        raise DataError(
            f"{source} was made from simulated data, so it is not uploaded. Get the real data "
            f"with {format_command('download')}, and train on that.",
            source=source,
        )
    with tempfile.TemporaryDirectory() as temp_directory:
        upload_path = _write_upload_file(upload, Path(temp_directory))
        log_info("Uploading to Kaggle.")
        try:
            response = _call_client(
                task,
                "upload_submission",
                competition=competition,
                path=str(upload_path),
                message=message,
            )
            return _wait_for_scores(task, response["submission_id"])
        except KeyboardInterrupt:
            raise KaggleError(
                "Interrupted. The file may be uploaded: see "
                f"{_get_competition_url(task)}/submissions first.",
                kind="interrupted",
            ) from None


def _require_competition(task: Task) -> str:
    if not task.competition:
        raise TaskError(
            "The task has no `competition`. Add its name on Kaggle to the task file.",
            key="competition",
        )
    return task.competition


def _get_competition_url(task: Task) -> str:
    return f"https://www.kaggle.com/competitions/{task.competition}"


def _extract_archive(archive_path: Path, task: Task, data_directory: Path) -> list[Path]:
    """Extract all members or none, and return their paths, those of the task's tables first."""
    with zipfile.ZipFile(archive_path) as archive:
        member_names = [
            validate_relative_path(member.filename)
            for member in archive.infolist()
            if not member.is_dir()
        ]
        table_names = [
            role + suffix
            for role in ("train", "test")
            for suffix in TABLE_SUFFIXES
            if role + suffix in member_names
        ]
        if task.has_fixed_schema and len(table_names) < 2:
            raise ValueError("the archive lacks the training or the test table")
        member_names = [*table_names, *(name for name in member_names if name not in table_names)]
        require_no_existing_data(task, data_directory, *member_names)
        with atomic_add_files(data_directory) as staging_directory:
            for name in member_names:
                output_path = staging_directory / name
                output_path.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(name) as input_file, output_path.open("wb") as output_file:
                    shutil.copyfileobj(input_file, output_file)
    return [data_directory / name for name in member_names]


def _has_simulated_marker(
    submission: Table, predictions: np.ndarray, work_directory: OptionalDirectory
) -> bool:
    """Return whether the workspace, or one next to `submission`, marks (rows,) `predictions`."""
    workspaces = [Workspace.resolve(work_directory)]
    if isinstance(submission, Path | str):
        workspaces.append(Workspace(Path(submission).expanduser().parent / "work"))
    return any(
        get_simulated_marker_path(predictions, workspace).exists() for workspace in workspaces
    )


def _write_upload_file(upload: Upload, output_directory: Path) -> Path:
    """Write `upload` as a CSV file, zipped if it is large, and return the path."""
    csv_path = output_directory / "submission.csv"
    upload.write_csv(csv_path)
    if csv_path.stat().st_size <= MAX_UNCOMPRESSED_BYTES:
        return csv_path
    zip_path = output_directory / "submission.zip"
    with zipfile.ZipFile(zip_path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(csv_path, csv_path.name)
    return zip_path


def _wait_for_scores(task: Task, submission_id: int) -> LeaderboardScores:
    log_info(f"Uploaded as submission {submission_id}. Waiting for its score.")
    try:
        result = _call_client(
            task,
            "wait_for_score",
            submission_id=submission_id,
            timeout_seconds=SCORING_TIMEOUT_SECONDS,
        )
    except KaggleError as error:
        raise KaggleError(
            f"The file is uploaded, but its score was not received. {error} "
            f"Do not submit it again: see {_get_competition_url(task)}/submissions.",
            kind=error.kind,
            status=error.status,
            reason=error.reason,
            is_uploaded=True,
        ) from None
    if result["failed"]:
        raise KaggleError(
            f"Kaggle accepted the file but could not score it: {_quote_reason(result['reason'])}",
            kind="scoring",
            reason=result["reason"],
            is_uploaded=True,
        )
    return LeaderboardScores(result["public"], result["private"])


def _call_client(task: Task, action: str, **arguments: object) -> dict[str, Any]:
    """Run the function `action` of kaggle_client.py in a subprocess, and return its result."""
    for module in ("kaggle", "six"):
        require_extra(module, "kaggle", "kaggle six")
    process = subprocess.run(
        # -P omits this directory from sys.path, where this file would shadow the `kaggle` package.
        [sys.executable, "-P", str(Path(__file__).with_name("kaggle_client.py"))],
        input=json.dumps({"action": action, "arguments": arguments}).encode(),
        capture_output=True,
    )
    if process.returncode:
        raise KaggleError(
            f"Kaggle's client exited with status {process.returncode}. "
            "Run `kaggle competitions list` to see the cause.",
            kind="client",
        )
    result: dict[str, Any] = json.loads(process.stdout)
    if "error" in result:
        kind, status, reason = result["error"], result.get("status"), result["reason"]
        message = _format_failure(kind, status, reason, _get_competition_url(task))
        raise KaggleError(message, kind=kind, status=status, reason=reason)
    return result


def _format_failure(kind: str, status: int | None, reason: str, competition_url: str) -> str:
    """Return the message of a KaggleError that has these fields."""
    if status == HTTPStatus.UNAUTHORIZED:
        return (
            "Kaggle received no valid credentials. Run `kaggle auth login`, or create a token at "
            "https://www.kaggle.com/settings/api and set KAGGLE_API_TOKEN."
        )
    if kind == "outdated":
        return (
            "Kaggle's client is too old to fetch a score, so nothing was uploaded. "
            "Run `pip install --upgrade kaggle`."
        )
    if kind == "notebooks_only":
        return (
            "This competition takes only notebooks, so nothing was uploaded. "
            f"{format_command('bundle')} writes one, with the files that it needs."
        )
    if kind == "unreachable":
        return "Cannot reach Kaggle. Check the connection."
    if kind == "client":
        return f"Kaggle's client failed: {_quote_reason(reason)}"
    if reason:
        return f"Kaggle refused: {_quote_reason(reason)} See {competition_url}."
    hint = STATUS_HINTS.get(status, "Try later.").format(url=competition_url)
    return f"Kaggle refused with status {status}. {hint}"


def _quote_reason(reason: str) -> str:
    """Return `reason` in quotes, on one line of at most MAX_REASON_LENGTH characters."""
    return f'"{textwrap.shorten(reason, MAX_REASON_LENGTH) or "no reason given"}"'
