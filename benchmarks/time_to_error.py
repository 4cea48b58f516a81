"""Measure the time for preset small, without matches, to reach two baselines' final MAE on FILE."""

import functools
import sys
from pathlib import Path
from statistics import median

import click
from harness import (
    EXISTING_PATH,
    Measurement,
    measure_command,
    read_csv,
    run_vent,
    use_temp_directory,
    write_data_directory,
)

PUBLISHED_EPOCH_COUNT = 420  # the `epochs` of preset published
EPOCH_COUNTS = (4, 5, 6, 7, 8, 9, 10, 12, 15, 20, 30, 50)  # tried in order
SEEDS = (0, 1, 2)


@functools.cache
def measure_small_preset(epoch_count: int, seed: int) -> Measurement:
    """Measure `vent cv` in a new work directory, so that the time includes featurization."""
    options = ["--epochs", epoch_count, "--seed", seed, "--work", f"work-{epoch_count}-{seed}"]
    training = run_vent("cv", "--folds", 5, "--preset", "small", "--no-match", "--json", *options)
    mae = training.json["mae"]
    print(f"Seed {seed}, {epoch_count} epochs: MAE {mae:.4f}; {training}", flush=True)
    return training


def measure_time_to_error(target_mae: float, seed: int) -> float:
    """Return the seconds of the shortest run that reaches `target_mae`. Exit if none does."""
    for epoch_count in EPOCH_COUNTS:
        training = measure_small_preset(epoch_count, seed)
        if training.json["mae"] <= target_mae:
            return training.seconds
    sys.exit(f"Preset small did not reach MAE {target_mae} in {EPOCH_COUNTS[-1]} epochs.")


def estimate_published_seconds() -> float:
    """Return the training time of preset published, extrapolated from 1 and 2 epochs."""
    arguments = ["cv", "--preset", "published", "--no-match"]
    one_epoch_seconds = run_vent(*arguments, "--epochs", 1).seconds
    two_epoch_seconds = run_vent(*arguments, "--epochs", 2).seconds
    seconds_per_epoch = two_epoch_seconds - one_epoch_seconds
    return one_epoch_seconds + (PUBLISHED_EPOCH_COUNT - 1) * seconds_per_epoch


def print_speedup(label: str, baseline_mae: float, baseline_seconds: float) -> None:
    print(f"{label}: MAE {baseline_mae:.4f}; {baseline_seconds:,.1f} s", flush=True)
    seconds = median(measure_time_to_error(baseline_mae, seed) for seed in SEEDS)
    print(
        f"Median of {len(SEEDS)} seeds: {seconds:.1f} s, speedup {baseline_seconds / seconds:.1f}"
    )


@click.command(help=__doc__)
@click.argument("file", type=EXISTING_PATH)
@click.option(
    "--peer",
    "baseline_script",
    type=EXISTING_PATH,
    help="A PyTorch BiLSTM that trains 5 folds as `SCRIPT FILE`, and prints JSON with key `mae`.",
)
@click.option(
    "--peer-python",
    "baseline_python",
    default=sys.executable,
    help="A Python interpreter with torch installed.",
)
@click.option(
    "--published", "published_mae", type=float, help="The final MAE of preset published on FILE."
)
def main(
    file: Path, baseline_script: Path | None, baseline_python: str, published_mae: float | None
) -> None:
    if baseline_script is None and published_mae is None:
        raise click.UsageError("At least one of --peer and --published is required.")
    with use_temp_directory():
        write_data_directory(read_csv(file))
        Path("data/test.csv").unlink()  # The baseline's time excludes test predictions too.
        if baseline_script:
            baseline = measure_command(baseline_python, baseline_script, "data/train.csv")
            print_speedup("The PyTorch BiLSTM", baseline.json["mae"], baseline.seconds)
        if published_mae:
            label = "published, extrapolated from 1 and 2 epochs"
            print_speedup(label, published_mae, estimate_published_seconds())


main()
