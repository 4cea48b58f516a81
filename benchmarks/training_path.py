"""Measure the MAE and time of a short `vent cv` on FILE, for each of several training settings."""

from pathlib import Path

import click
from harness import EXISTING_PATH, read_csv, run_vent, use_temp_directory, write_data_directory

SETTINGS = ["optimiser=muon", "optimiser=adam", "steps_per_call=1", "xla=true", "bfloat16=true"]


@click.command(help=__doc__)
@click.argument("file", type=EXISTING_PATH)
@click.option("--epochs", "epoch_count", default=6, show_default=True)
def main(file: Path, epoch_count: int) -> None:
    options = ["--folds", 2, "--preset", "small", "--epochs", epoch_count, "--json"]
    with use_temp_directory():
        write_data_directory(read_csv(file))
        for setting in SETTINGS:
            training = run_vent("cv", *options, "--set", setting)
            print(f"{setting}: MAE {training.json['mae']:.3f}; {training}")


main()
