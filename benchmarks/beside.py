"""Compare the commands' fixed overhead with that of BASELINE, another release's vent executable.

FILE is a table of real breaths.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import click
from harness import (
    EXISTING_PATH,
    VENT_EXECUTABLE,
    Measurement,
    measure_command,
    read_csv,
    use_temp_directory,
    write_data_directory,
)

# Takes a vent executable and a work directory.
Benchmark = Callable[[Path, str], Measurement]


def measure_match(executable: Path, work_directory: str) -> Measurement:
    """Measure `vent match` on one breath."""
    options = ["--out", "matches.csv", "--work", work_directory]
    return measure_command(executable, "match", "breath.csv", *options)


def measure_cold_match(executable: Path, work_directory: str) -> Measurement:
    """Measure `vent match` on one breath with an empty Numba cache, which includes compilation."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["NUMBA_CACHE_DIR"] = cache_directory
        measurement = measure_match(executable, work_directory)
    del os.environ["NUMBA_CACHE_DIR"]
    return measurement


def measure_cv(executable: Path, work_directory: str, *options: object) -> Measurement:
    """Measure `vent cv` in an empty work directory."""
    shutil.rmtree(work_directory, ignore_errors=True)
    return measure_command(
        executable, "cv", "--name", "run", "--work", work_directory, "--json", *options
    )


def measure_one_epoch(executable: Path, work_directory: str) -> Measurement:
    return measure_cv(executable, work_directory, "--epochs", 1)


def measure_predict(executable: Path, work_directory: str) -> Measurement:
    """Measure `vent predict` on one breath, with the run that `measure_cv` trained."""
    options = ["--out", "predictions.csv", "--work", work_directory]
    return measure_command(executable, "predict", "run", "breath.csv", *options)


def print_comparison(label: str, benchmark: Benchmark, baseline: Path, repeat_count: int) -> None:
    """Print both releases' median times. The runs are interleaved, so system load affects both."""
    current_times = []
    baseline_times = []
    for _ in range(repeat_count):
        current_times.append(benchmark(VENT_EXECUTABLE, "current").seconds)
        baseline_times.append(benchmark(baseline, "baseline").seconds)
    current_seconds = median(current_times)
    baseline_seconds = median(baseline_times)
    print(
        f"{label}: {current_seconds:.1f} s, baseline {baseline_seconds:.1f} s, "
        f"ratio {current_seconds / baseline_seconds:.2f}",
        flush=True,
    )


@click.command(help=__doc__)
@click.argument("file", type=EXISTING_PATH)
@click.argument("baseline", type=EXISTING_PATH)
@click.option("--repeats", "repeat_count", default=3, show_default=True)
@click.option("--seed", type=int, help="Also run the default `vent cv` once, with this seed.")
def main(file: Path, baseline: Path, repeat_count: int, seed: int | None) -> None:
    frame = read_csv(file)
    with use_temp_directory():
        write_data_directory(frame)
        frame.filter(breath_id=frame["breath_id"][0]).write_csv("breath.csv")
        for executable in (VENT_EXECUTABLE, baseline):
            measure_match(executable, "warmup")  # Compile the matcher before any timing.
        if repeat_count:
            print_comparison("One epoch", measure_one_epoch, baseline, repeat_count)
            print_comparison("Prediction", measure_predict, baseline, repeat_count)
            print_comparison("Cold match", measure_cold_match, baseline, repeat_count)
        if seed is not None:
            for executable in (VENT_EXECUTABLE, baseline):
                training = measure_cv(executable, "work", "--seed", seed)
                scores = training.json
                print(
                    f"{executable}: {scores['mae']:.4f}, final {scores['final_mae']:.4f}; "
                    f"{training}"
                )


main()
