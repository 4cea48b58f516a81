"""A resumed run gives the same predictions as an uninterrupted one.

test_ray.py covers SIGTERM, and tests/models/test_devices.py covers SIGKILL.
"""

import resource
import shutil
import signal

from support import RIDGE_OPTIONS, wait_until

from vent.runtime.errors import CorruptionError, RunError
from vent.storage.locks import acquire_file_lock


def test_a_run_resumes_exactly_after_sigint(reference_project):
    project = reference_project
    arguments = project.get_cv_arguments("stopped")
    process = project.start_process(
        *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: project.list_checkpoints("stopped"), process)
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith("Error: Interrupted")
    assert list(project.run_json("ensemble", "--no-match")["left_out"]) == ["stopped"]
    assert "vent cv --name stopped" in project.run_for_stderr("ensemble", "stopped", "reference")

    assert "Resuming fold" in project.run(*arguments).stderr
    project.assert_same_predictions("stopped", "reference")
    assert not project.list_checkpoints("stopped")
    run_directory = project / "work/runs/stopped"
    assert not list(run_directory.rglob("*.draft"))


def test_a_run_resumes_exactly_after_a_timeout_and_a_full_disk(reference_project):
    project = reference_project
    arguments = project.get_cv_arguments("stopped")

    def read_checkpoints():
        return {path: path.read_bytes() for path in project.list_checkpoints("stopped")}

    stdout = project.run_until_timeout("stopped").stdout
    assert "time limit" in stdout
    assert stdout.splitlines()[-1] == "vent cv --name stopped --time-limit 8h"
    summaries = {summary["name"]: summary for summary in project.run_json("runs")}
    assert 0 < summaries["stopped"]["epochs_done"] < 120
    project.run("report")
    checkpoints = read_checkpoints()
    assert checkpoints

    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, original_limits[1]))
    try:
        assert "disk is full" in project.run_for_stderr(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert read_checkpoints() == checkpoints

    truncated_path = next(iter(checkpoints))
    truncated_path.write_bytes(checkpoints[truncated_path][:5000])
    error = project.run_expecting_error("cv", "--name", "stopped")
    assert isinstance(error, CorruptionError)
    assert error.path.name == truncated_path.name
    truncated_path.write_bytes(checkpoints[truncated_path])
    project.run("cv", "--name", "stopped")
    project.assert_same_predictions("stopped", "reference")


def test_concurrent_processes_train_different_folds(reference_project):
    project = reference_project
    arguments = project.get_cv_arguments("parallel")
    process = project.start_process(*arguments, "--fold", 0)
    wait_until(lambda: project.list_checkpoints("parallel"), process)
    process.send_signal(signal.SIGSTOP)  # The suspended process keeps the lock of fold 0.
    try:
        project.run(*arguments)
        fold_directories = project.directory.glob("work/runs/parallel/fold-?")
        assert [directory.name for directory in fold_directories] == ["fold-1"]
    finally:
        process.send_signal(signal.SIGCONT)
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    project.assert_same_predictions("parallel", "reference")


def test_a_locked_fold_is_not_trained(press_project):
    press_project.run("cv", "--name=a", *RIDGE_OPTIONS)
    fold_directory = press_project / "work/runs/a/fold-1"
    shutil.rmtree(fold_directory)
    with acquire_file_lock(fold_directory):
        error = press_project.run_expecting_error("cv", "--name=a", "--fold=1")
    assert isinstance(error, RunError)
    assert error.run_name == "a"
    assert not fold_directory.exists()
