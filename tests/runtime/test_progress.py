"""Progress in a log, on a pseudo-terminal, in a notebook, and with an unwritable stderr."""

import contextlib
import itertools
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from vent.runtime.progress import log_info, show_progress

posix_only = pytest.mark.skipif(os.name != "posix", reason="requires POSIX file descriptors")
TERMINAL_COLUMNS = 60


class Sample(NamedTuple):
    seconds: float
    fraction: float
    is_restored: bool = False


@pytest.fixture
def replay_progress(monkeypatch):
    """Return a function that reports `Sample` tuples to `show_progress` on a fake clock."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("vent.runtime.progress.time", SimpleNamespace(monotonic=lambda: clock.now))

    def replay_samples(samples):
        with show_progress("Job") as update_progress:
            for sample in itertools.starmap(Sample, samples):
                clock.now = sample.seconds
                update_progress(sample.fraction, is_restored=sample.is_restored)

    return replay_samples


@contextlib.contextmanager
def redirect_stderr_to_terminal(capture_path):
    """Redirect standard error to a pseudo-terminal whose output is written to `capture_path`."""
    import termios

    leader_fd, follower_fd = os.openpty()
    termios.tcsetwinsize(follower_fd, (24, TERMINAL_COLUMNS))
    with capture_path.open("wb") as capture_file:
        reader = subprocess.Popen(
            ["cat"], stdin=leader_fd, stdout=capture_file, stderr=subprocess.DEVNULL
        )
        with (
            os.fdopen(follower_fd, "w", encoding="utf-8") as terminal,
            contextlib.redirect_stderr(terminal),
        ):
            yield
        reader.wait(timeout=10)
    os.close(leader_fd)


def render_terminal_lines(output):
    """Return the lines that a terminal displays after applying the carriage returns in `output`."""
    lines = []
    for raw_line in output.split("\n"):
        line = ""
        for segment in raw_line.split("\r"):
            line = segment + line[len(segment) :]
        lines.append(line.rstrip())
    return lines


def test_simultaneous_samples_give_no_estimate(replay_progress, capsys):
    replay_progress([(10, 0.1), (10.001, 0.12), (10.002, 0.14), (30, 0.5), (70, 1)])
    assert capsys.readouterr().err.splitlines() == [
        "Job: 10%",
        "Job: 50%, 0:00:25 left",
        "Job: 100%",
    ]


def test_a_short_measurement_gives_no_estimate(replay_progress, capsys):
    replay_progress([(2.99, 1 / 6), (3.01, 1 / 3)])
    assert capsys.readouterr().err == "Job: 33%\n"


def test_restored_progress_is_excluded_from_the_estimate(replay_progress, capsys):
    replay_progress([(1, 0.125), Sample(2, 0.625, is_restored=True), (11, 0.75)])
    assert capsys.readouterr().err == "Job: 75%, 0:00:20 left\n"


def test_duplicate_updates_are_not_logged(replay_progress, capsys):
    replay_progress((seconds, 0.5) for seconds in range(1000))
    assert capsys.readouterr().err == "Job: 50%\n"


@posix_only
def test_the_bar_is_one_line_below_log_messages_and_is_erased_on_exit(tmp_path, monkeypatch):
    timestamps = itertools.count(0, 10)
    fake_time_module = SimpleNamespace(monotonic=lambda: next(timestamps))
    monkeypatch.setattr("vent.runtime.progress.time", fake_time_module)
    capture_path = tmp_path / "stderr"
    with redirect_stderr_to_terminal(capture_path), show_progress("Job") as update_progress:
        update_progress(0.25, "too long " * 20)
        update_progress(0.5)
        log_info("A message.")
    output = capture_path.read_bytes().decode()
    assert max(map(len, output.split("\r"))) < TERMINAL_COLUMNS
    output_before_erasure = output.rstrip("\r ")
    assert render_terminal_lines(output_before_erasure) == [
        "A message.",
        "Job |█████     | 50%, 0:00:20 left",
    ]
    assert render_terminal_lines(output) == ["A message.", ""]


@posix_only
@pytest.mark.parametrize(("total_seconds", "max_redraw_count"), [(37, 30), (11 * 3600, 1400)])
def test_the_redraw_interval_grows(total_seconds, max_redraw_count, replay_progress, tmp_path):
    capture_path = tmp_path / "stderr"
    timestamps = [index / 4 for index in range(4 * total_seconds)]
    with redirect_stderr_to_terminal(capture_path):
        replay_progress((seconds, seconds / total_seconds) for seconds in timestamps)
    assert max_redraw_count / 2 < capture_path.read_bytes().count(b"%") <= max_redraw_count


def test_a_notebook_gets_one_overwritten_line(replay_progress, monkeypatch, capsys):
    pytest.importorskip("tqdm.auto")  # tqdm detects IPython on import, so this precedes the mock.
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    replay_progress([(10, 0.25), (20, 0.5)])
    output = capsys.readouterr().err
    assert "50%, 0:00:20 left" in output
    assert render_terminal_lines(output) == [""]


LOGGING_SCRIPT = """
import os, sys
from vent.models import startup
from vent.runtime.progress import log_info, show_progress
{setup}
with open("unrelated.txt", "w"), startup.suppress_startup_logs():
    {native_write}
with show_progress("Job") as update_progress:
    update_progress(0.5)
    log_info("A message.")
print("done")
"""
BREAK_STDERR_PIPE = "read_fd, write_fd = os.pipe(); os.dup2(write_fd, 2); os.close(read_fd)"


@posix_only
@pytest.mark.parametrize(
    ("redirection", "setup", "native_write"),
    [
        ("2>&-", "", "pass"),
        ("2>&-", "startup.configure_cli_process()", "os.write(2, b'a warning')"),
        ("", "sys.stderr.close()", "pass"),
        ("", BREAK_STDERR_PIPE, "os.write(2, b'a warning')"),
    ],
)
def test_an_unwritable_stderr_causes_no_error(redirection, setup, native_write, tmp_path):
    script = LOGGING_SCRIPT.format(setup=setup, native_write=native_write)
    command = ["sh", "-c", f'"$0" -c "$1" {redirection}', sys.executable, script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stdout == "done\n"
    assert (tmp_path / "unrelated.txt").read_text() == ""
