"""Runs vent through its command line, and generates small ventilator tables."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

from vent.cli.main import vent as root
from vent.runtime.errors import VentError

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED_DIRECTORY = REPOSITORY.parent / "shared"
needs_shared = pytest.mark.skipif(
    not SHARED_DIRECTORY.exists(), reason="the real data is not available"
)

COMMAND = str(Path(sys.executable).with_name("vent"))
# The default network at a minimal size. The default preset would depend on the machine.
TINY_SETTINGS = {"width": 16, "blocks": 1, "heads": 2, "feed_forward": 16, "batch_size": 8}
TINY_OPTIONS = ["--preset=small", *(f"--set={key}={value}" for key, value in TINY_SETTINGS.items())]
# The network that is fastest to trace, for tests that need Keras but no particular network.
PLAIN_OPTIONS = [*TINY_OPTIONS, "--set=block=convolution", "--set=match_inputs=false"]
QUICK_OPTIONS = ["--folds=2", "--epochs=2", *PLAIN_OPTIONS]
# An estimator without Keras, for tests of orchestration. It is not registered in subprocesses.
RIDGE_OPTIONS = ["--folds=2", "--preset=ridge"]
# The sensor's levels, defined here to be independent of the product.
SENSOR_LEVELS = np.linspace(-1.895744294564641, 64.8209917386395, 950)


class Project:
    """A directory in which commands run."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, path):
        return self.directory / path

    def run(self, *arguments, status=0):
        with contextlib.chdir(self.directory):
            result = CliRunner().invoke(root, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def run_json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def run_for_stderr(self, *arguments):
        """Return the standard error of a command that must fail."""
        return self.run(*arguments, status=1).stderr

    def run_expecting_error(self, *arguments):
        """Return the VentError of a command that must fail."""
        with contextlib.chdir(self.directory):
            result = CliRunner().invoke(root, list(map(str, arguments)), standalone_mode=False)
        assert isinstance(result.exception, click.ClickException), result.output
        assert isinstance(result.exception.__cause__, VentError), result.exception
        return result.exception.__cause__

    def start_process(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen(
            [COMMAND, *map(str, arguments)], cwd=self.directory, **pipes, **options
        )

    def run_process(self, *arguments, status=0, stdin_text=None, **options):
        """Run a command in a subprocess, and return its standard output and error."""
        process = self.start_process(*arguments, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(stdin_text, timeout=300)
        assert process.returncode == status, stdout + stderr
        assert "Traceback" not in stderr
        return stdout, stderr

    def read_table(self, path):
        return pl.read_csv(self / path, infer_schema_length=None)

    def write_table(self, path, frame):
        (self / path).parent.mkdir(exist_ok=True)
        frame.write_csv(self / path)

    def update_table(self, path, *expressions, **columns):
        self.write_table(path, self.read_table(path).with_columns(*expressions, **columns))

    def score_submission(self, submission="submission.csv", answers="data/answers.csv"):
        """Return the competition's score, computed without vent."""
        steps = (
            self.read_table(answers)
            .filter(u_out=0)
            .join(self.read_table(submission), "id", validate="1:1")
        )
        return (steps["pressure"] - steps["pressure_right"]).abs().mean()

    def import_run(self, name, error):
        """Import a run whose predictions are the true pressures plus the expression `error`."""
        for role, source in (("oof", "train"), ("test", "answers")):
            steps = self.read_table(f"data/{source}.csv")
            self.write_table(
                f"{name}-{role}.csv", steps.select("id", preds=pl.col("pressure") + error)
            )
        return self.run_json(
            "import", name, "--oof", f"{name}-oof.csv", "--test", f"{name}-test.csv"
        )

    def snapshot_files(self):
        return {path: path.read_bytes() for path in self.directory.rglob("*") if path.is_file()}

    def read_predictions(self, run, pattern="oof.npz"):
        """Return each fold's stored predictions as a frame."""
        paths = sorted((self / "work/runs" / run).glob(f"fold-*/{pattern}"))
        assert paths
        return [pl.DataFrame(dict(np.load(path))) for path in paths]

    def assert_same_predictions(self, left_run, right_run):
        for pattern in ("oof.npz", "test-*.npz"):
            pairs = zip(
                self.read_predictions(left_run, pattern),
                self.read_predictions(right_run, pattern),
                strict=True,
            )
            assert all(left.equals(right) for left, right in pairs)


def make_breaths(count=6, steps=8, seed=0):
    """Return breaths with random inputs, and random pressures on the sensor grid."""
    rng = np.random.default_rng(seed)
    row_count = count * steps
    step = np.tile(np.arange(steps), count)
    return pl.DataFrame(
        {
            "id": np.arange(1, row_count + 1),
            "breath_id": np.repeat(np.arange(count) * 3 + 1, steps),
            "R": np.repeat(np.resize([5, 20, 50], count), steps),
            "C": np.repeat(np.resize([10, 10, 20, 50], count), steps),
            "time_step": step * 0.033 + (step > 0) * rng.uniform(0, 0.002, row_count),
            "u_in": rng.uniform(0, 100, row_count),
            "u_out": (step >= steps * 0.6).astype(int),
            "pressure": SENSOR_LEVELS[rng.integers(100, 500, row_count)],
        }
    )


def convert_to_pandas(frame):
    return pd.DataFrame(frame.to_dict(as_series=False))


def snap_to_levels(values):
    return SENSOR_LEVELS[np.abs(np.asarray(values)[:, None] - SENSOR_LEVELS).argmin(axis=1)]


def make_noise(amplitude, frequency=1.0):
    """Return a deterministic error that is uncorrelated between steps."""
    return amplitude * (pl.col("id") * pl.col("id") * frequency).sin()


def wait_until(condition, process):
    """Poll `condition` while `process` runs, and return its first true result."""
    for _ in range(12_000):
        result = condition()
        if result:
            return result
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    raise AssertionError("timed out waiting for the condition")
