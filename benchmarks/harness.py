"""Runs commands in subprocesses, and measures their wall time and peak resident memory."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import polars as pl

REPOSITORY = Path(__file__).resolve().parents[1]
VENT_EXECUTABLE = Path(sys.executable).with_name("vent")
# The numbers of breaths in the competition's train.csv and test.csv.
TRAIN_BREATH_COUNT = 75_450
TEST_BREATH_COUNT = 50_300
EXISTING_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024  # See getrusage(2).
# These disable the GPU and Chromium's background network requests.
CHROMIUM_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@dataclass(frozen=True)
class Measurement:
    """The wall time, CPU time, peak resident memory and standard output of a command."""

    seconds: float
    cpu_seconds: float
    peak_gigabytes: float
    stdout: str

    @property
    def json(self) -> Any:
        return json.loads(self.stdout)

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} CPU s, {self.peak_gigabytes:.2f} GB"


def measure_command(*command: object) -> Measurement:
    """Run `command` and return its measurement. Exit if its exit code is not 0.

    A child process inherits its parent's peak memory, so the caller must use little memory.
    """
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code:
            sys.exit(f"{command} exited with code {exit_code}:\n{stderr.read()}")
        peak_gigabytes = usage.ru_maxrss * MAXRSS_UNIT_BYTES / 1e9
        return Measurement(seconds, usage.ru_utime + usage.ru_stime, peak_gigabytes, stdout.read())


def run_vent(*arguments: object) -> Measurement:
    """Run `vent` with `arguments` and return its measurement."""
    return measure_command(VENT_EXECUTABLE, *arguments)


@contextmanager
def use_temp_directory() -> Iterator[None]:
    """Change to an empty temporary directory, and delete it on exit."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        yield


def simulate_data(train_breath_count: int, test_breath_count: int) -> None:
    """Write simulated tables to data/."""
    run_vent("simulate", "--train", train_breath_count, "--test", test_breath_count)


def write_data_directory(frame: pl.DataFrame) -> None:
    """Write `frame` to data/train.csv, and without its pressure column to data/test.csv."""
    Path("data").mkdir()
    frame.write_csv("data/train.csv")
    frame.drop("pressure").write_csv("data/test.csv")


def read_csv(path: Path | str) -> pl.DataFrame:
    """Read a CSV file, inferring the column types from all rows."""
    return pl.read_csv(path, infer_schema_length=None)


def score_submission(submission_path: str, answers_path: Path | str) -> float:
    """Return the score of a submission file, by the task's metric."""
    options = ["--file", submission_path, "--answers", answers_path, "--json"]
    return run_vent("score", *options).json["score"]


def measure_page_load(path: Path) -> str:
    """Return a description of an HTML file's size and of its rendering time in Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS
        )
        page = browser.new_page()
        start_time = time.perf_counter()
        page.goto(path.absolute().as_uri())
        page.wait_for_selector("body[data-drawn]")
        seconds = time.perf_counter() - start_time
    return f"{path.stat().st_size / 1e6:.1f} MB, rendered in {seconds:.1f} s"
