"""Measure the out-of-fold MAE of the default workflow on FILE, a table of real breaths."""

from pathlib import Path
from statistics import mean

import click
from harness import EXISTING_PATH, read_csv, run_vent, use_temp_directory, write_data_directory


@click.command(help=__doc__)
@click.argument("file", type=EXISTING_PATH)
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), type=int, show_default=True)
@click.option("--no-match", is_flag=True, help="Pass --no-match to the commands.")
def main(file: Path, seeds: tuple[int, ...], no_match: bool) -> None:
    options = ["--json"]
    if no_match:
        options.append("--no-match")
    with use_temp_directory():
        write_data_directory(read_csv(file))
        run_vent("features")
        raw_maes = []
        final_maes = []
        for seed in seeds:
            training = run_vent("cv", "--folds", 5, "--preset", "small", "--seed", seed, *options)
            raw_maes.append(training.json["mae"])
            final_maes.append(run_vent("ensemble", training.json["run"], *options).json["mae"])
            print(
                f"Seed {seed}: raw {raw_maes[-1]:.4f}, final {final_maes[-1]:.4f}; {training}",
                flush=True,
            )
        print(f"Mean: raw {mean(raw_maes):.4f}, final {mean(final_maes):.4f}")


main()
