"""Measures the matcher's match rate, false matches and speed, and the correction's speed."""

import time
import timeit
from pathlib import Path

import click
import numpy as np
import polars as pl
from harness import (
    EXISTING_PATH,
    TEST_BREATH_COUNT,
    TRAIN_BREATH_COUNT,
    read_csv,
    run_vent,
    use_temp_directory,
)

from vent.tables.sequence_reader import read_sequences
from vent.ventilator.correction import Correction
from vent.ventilator.matches import find_matches
from vent.ventilator.task import VENTILATOR

INPUT_COLUMNS = pl.col("u_in", "time_step")
# Precision losses and unit conversions that a user's file can have, by label.
INPUT_TRANSFORMS = {
    "Unmodified": INPUT_COLUMNS,
    "10 digits": INPUT_COLUMNS.round_sig_figs(10),
    "6 decimals": INPUT_COLUMNS.round(6),
    "u_in / 2": pl.col("u_in") / 2,
    "u_in / 100": pl.col("u_in") / 100,
}


def print_match_rates(frame: pl.DataFrame) -> None:
    """Print the match rate and the false match count of `frame` under each input transform."""
    for label, transform in INPUT_TRANSFORMS.items():
        frame.with_columns(transform).write_csv("transformed.csv")
        summary = run_vent("match", "transformed.csv", "--out", "matches.csv", "--json").json
        precision = summary["share_right"] or 0
        false_match_count = round(summary["matched"] * (1 - precision))
        print(f"{label}: {summary['share_matched']:.2%} matched, {false_match_count} false matches")


def print_matching_speed(frame: pl.DataFrame) -> None:
    """Print the time and memory of `vent match` on `frame`, tiled to the test set's size."""
    breath_id = pl.col("breath_id")
    frame = frame.with_columns(breath_id.rank("dense") - 1)
    breath_count = frame["breath_id"].n_unique()
    id_offsets = range(0, TEST_BREATH_COUNT, breath_count)
    tiled_frame = pl.concat(frame.with_columns(breath_id + offset) for offset in id_offsets)
    tiled_frame = tiled_frame.filter(breath_id < TEST_BREATH_COUNT)
    tiled_frame.with_columns(id=pl.int_range(pl.len())).write_csv("tiled.csv")
    measurement = run_vent("match", "tiled.csv", "--out", "matches.csv")
    print(f"{TEST_BREATH_COUNT:,} breaths: {measurement}")


def print_correction_speed(frame: pl.DataFrame) -> None:
    """Print the CPU time of `Correction` on `frame`, tiled to the training set's size."""
    source_breaths = read_sequences(VENTILATOR, frame, "optional")
    breath_indices = np.arange(TRAIN_BREATH_COUNT) % len(source_breaths)
    breaths = source_breaths.take(breath_indices)
    matches = find_matches(source_breaths).take(breath_indices)
    correction = Correction(breaths, matches)
    prediction = breaths.labels[:, 0] + 1
    single_breath = source_breaths.take(slice(0, 1))

    def correct_single_breath() -> np.ndarray:
        return Correction(single_breath, find_matches(single_breath))(single_breath.labels[:, 0])

    benchmarks = {
        f"Building a correction of {len(breaths):,} breaths": lambda: Correction(breaths, matches),
        "Applying it to one prediction": lambda: correction(prediction),
        "Matching and correcting one breath": correct_single_breath,
    }
    for label, function in benchmarks.items():
        cpu_seconds = min(timeit.repeat(function, timer=time.process_time, number=1, repeat=3))
        print(f"{label}: {1000 * cpu_seconds:.1f} ms of CPU")


@click.command(help=__doc__)
@click.argument("file", type=EXISTING_PATH)
def main(file: Path) -> None:
    frame = read_csv(file)
    with use_temp_directory():
        print_match_rates(frame)
        print_matching_speed(frame)
    print_correction_speed(frame)


main()
