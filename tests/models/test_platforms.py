"""A relocated cache, file systems without locks, resource limits, and Windows behavior."""

import errno
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from support import QUICK_OPTIONS, RIDGE_OPTIONS

from vent.storage import files, locks


def list_filenames(directory):
    return {path.name for path in directory.iterdir()}


def mock_failing_flock(monkeypatch, error_number):
    flock = Mock(side_effect=OSError(error_number, os.strerror(error_number)))
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    return flock


def test_vent_cache_moves_the_caches_out_of_the_work_directory(simulated_project, monkeypatch):
    monkeypatch.setenv("VENT_CACHE", "scratch")
    assert "scratch/features" in simulated_project.run("features").stdout
    simulated_project.run("cv", *RIDGE_OPTIONS)
    simulated_project.run("ensemble")
    assert list_filenames(simulated_project / "work") == {"runs", "simulated"}
    assert list_filenames(simulated_project / "scratch") == {"features", "matches"}

    shutil.rmtree(simulated_project / "data")
    # Without data, `clean` cannot determine which cache entries are unused.
    assert not simulated_project.run_json("clean")["removed"]
    entry_count = len(list(simulated_project.directory.glob("scratch/*/[!.]*")))
    simulated_project.run("simulate", "--train", 5, "--test", 2, "--seed", 1)
    assert len(simulated_project.run_json("clean")["removed"]) == entry_count >= 4


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_commands_work_on_a_file_system_without_locks(error_number, project, monkeypatch):
    mock_failing_flock(monkeypatch, error_number)
    project.run("simulate", "--train", 12, "--test", 3)
    project.run("features")
    project.import_run("offset", 0.5)
    project.run("ensemble", "--no-match")
    assert project.score_submission() == pytest.approx(0.5, abs=0.04)
    assert not list(project.directory.rglob("*.draft*"))

    # Without locks, an abandoned temporary file is indistinguishable from one that is in use.
    temp_path = project / "data/.other.csv.0123abcd.draft"
    temp_path.touch()
    project.run("clean")
    assert temp_path.exists()


def test_a_lock_file_of_another_host_is_ignored_if_flock_is_unsupported(tmp_path, monkeypatch):
    flock = mock_failing_flock(monkeypatch, errno.ENOSYS)
    (tmp_path / ".run.lock").write_text("12345\nanother-host\n")
    with locks.acquire_file_lock(tmp_path / "run", wait=False):
        assert flock.called


def write_bytes(path):
    path.write_bytes(bytes(50_000))


def write_csv_to_path(path):
    pl.DataFrame({"a": range(50_000)}).write_csv(path)


def write_csv_to_file_object(path):
    with path.open("wb") as file:
        pl.DataFrame({"a": range(50_000)}).write_csv(file)


@pytest.mark.parametrize("write_file", [write_bytes, write_csv_to_path, write_csv_to_file_object])
def test_a_failed_write_reports_its_errno_and_the_destination_path(write_file, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "output.csv"
    path.write_text("original")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit))
    try:
        with pytest.raises(OSError) as exc_info, files.atomic_write(path) as temp_path:
            write_file(temp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exc_info.value.errno == errno.EFBIG
    assert exc_info.value.filename == str(path)
    assert list_filenames(tmp_path) == {"output.csv"}
    assert path.read_text() == "original"


@pytest.mark.parametrize(
    ("core_count", "numba_thread_count", "expected_thread_count"), [(2, 64, 2), (8, 1, 1)]
)
def test_the_match_command_respects_the_cpu_quota(
    core_count, numba_thread_count, expected_thread_count, simulated_project, monkeypatch
):
    from vent.ventilator.matching import batch

    batch._compile_matcher()
    executor_type = Mock(wraps=batch.ThreadPoolExecutor)
    monkeypatch.setattr(batch, "ThreadPoolExecutor", executor_type)
    monkeypatch.setattr(batch, "get_core_count", lambda: core_count)
    monkeypatch.setattr(batch, "numba", Mock(**{"config.NUMBA_NUM_THREADS": numba_thread_count}))
    simulated_project.run("match", "data/train.csv", "--out=matches.csv")
    executor_type.assert_called_once_with(expected_thread_count)


def test_a_windows_sharing_violation_on_a_checkpoint_does_not_stop_training(
    simulated_project, monkeypatch
):
    def deny_checkpoint_access(path_method, denied_paths):
        def call_or_deny(path, *arguments, **options):
            target = arguments[0] if arguments else path
            if target.parent.name == "checkpoints" and target.suffix == ".npz" and target.exists():
                denied_paths.append(target)
                raise PermissionError(errno.EACCES, "The file is in use", str(target))
            return path_method(path, *arguments, **options)

        return call_or_deny

    denied_replacements = []
    denied_deletions = []
    monkeypatch.setattr(files, "RETRY_DELAYS_SECONDS", (0,))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", deny_checkpoint_access(Path.replace, denied_replacements))
        patch.setattr(Path, "unlink", deny_checkpoint_access(Path.unlink, denied_deletions))
        assert simulated_project.run_json("cv", *QUICK_OPTIONS)["finished"]
    assert len(denied_replacements) == len(denied_deletions) == 4
    removed_items = simulated_project.run_json("clean")["removed"]
    assert [item["kind"] for item in removed_items] == ["leftover", "leftover"]


def test_the_resume_command_uses_double_quotes_on_windows(simulated_project, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    result = simulated_project.run_json(
        "cv", "--name=a", *QUICK_OPTIONS, "--time-limit=0.001s", "--work=R&D runs"
    )
    assert result["resume"] == 'vent cv --name a --time-limit 0.001s --work "R&D runs"'
