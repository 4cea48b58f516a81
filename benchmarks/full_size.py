"""Measures the default workflow and the analysis commands on full-size simulated data.

It also compares the MAE with that of preset published, trained for the duration of one fold.
"""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
from harness import (
    TEST_BREATH_COUNT,
    TRAIN_BREATH_COUNT,
    measure_page_load,
    read_csv,
    run_vent,
    score_submission,
    simulate_data,
    use_temp_directory,
)

FOLD_COUNT = 5  # the default of `vent cv`
RUN_COPY_COUNT = 7  # gives an ensemble of 35 models
VALIDATION_BREATH_COUNT = 2000  # from fold 0; both presets are scored on them
CALIBRATION_BREATH_COUNT = 320  # per epoch, to measure the throughput of preset published


def write_train_subset(breath_ids: np.ndarray, path: str) -> None:
    """Write the rows of data/train.csv that belong to `breath_ids` to `path`."""
    train = pl.scan_csv("data/train.csv", infer_schema_length=10_000)
    train.filter(pl.col("breath_id").is_in(breath_ids.tolist())).sink_csv(path)


def train_published_preset(breath_ids: np.ndarray, epoch_count: int, run_name: str) -> pl.DataFrame:
    """Train one model of preset published on `breath_ids`, and return its history."""
    Path(run_name).mkdir()
    write_train_subset(breath_ids, f"{run_name}/train.csv")
    options = ["--seeds", 1, "--preset", "published", "--epochs", epoch_count]
    run_vent("fit", *options, "--name", run_name, "--data", run_name)
    return read_csv(f"work/runs/{run_name}/fold-0/history.csv")


def print_published_comparison(run_directory: Path, budget_seconds: float) -> None:
    """Print the run's MAE on fold 0, and that of preset published after `budget_seconds`."""
    folds = np.load(run_directory / "folds.npz")
    train_ids = folds["breath_id"][folds["fold"] != 0]
    validation_ids = folds["breath_id"][folds["fold"] == 0][:VALIDATION_BREATH_COUNT]

    history = train_published_preset(train_ids[:CALIBRATION_BREATH_COUNT], 2, "calibration")
    breaths_per_second = CALIBRATION_BREATH_COUNT / history["seconds"].diff()[-1]
    # The budget is shorter than a full epoch, so the model trains for one epoch on a subset.
    breath_count = min(int(breaths_per_second * budget_seconds), len(train_ids))
    history = train_published_preset(train_ids[:breath_count], 1, "published")
    published_seconds = history["seconds"][-1]
    write_train_subset(validation_ids, "validation.csv")
    run_vent("predict", "published", "validation.csv", "--out", "predictions.csv", "--no-match")
    published_mae = score_submission("predictions.csv", "validation.csv")

    oof = pl.DataFrame(dict(np.load(run_directory / "fold-0/oof.npz")))
    oof = oof.filter(pl.col("breath_id").is_in(validation_ids.tolist()))
    small_mae = oof.select((pl.col("prediction") - pl.col("pressure")).abs().mean()).item()
    print(
        f"Fold 0, {VALIDATION_BREATH_COUNT} breaths: small {small_mae:.4f} in "
        f"{budget_seconds:.0f} s; published {published_mae:.4f} in {published_seconds:.0f} s "
        f"({breath_count} breaths), {published_mae / small_mae:.1f} times the error"
    )


def print_analysis_times(run_directory: Path) -> None:
    """Print the measurements of ensemble, compare, importance and report on copies of a run."""
    print(f"vent ensemble, cached: {run_vent('ensemble')}")
    run_names = [f"copy-{index}" for index in range(RUN_COPY_COUNT)]
    for run_name in run_names:
        shutil.copytree(run_directory, run_directory.with_name(run_name))
    for method in ("median", "mean", "hill"):
        measurement = run_vent("ensemble", *run_names, "--method", method)
        print(f"{RUN_COPY_COUNT * FOLD_COUNT} models, {method}: {measurement}")
    print(f"vent compare: {run_vent('compare', *run_names[:2])}")
    print(f"vent importance: {run_vent('importance', run_names[0])}")
    measurement = run_vent("report", *run_names[:5])
    print(f"vent report of five runs: {measurement}; {measure_page_load(Path('report.html'))}")


def main() -> None:
    simulate_data(TRAIN_BREATH_COUNT, TEST_BREATH_COUNT)
    doctor = run_vent("doctor", "--json")
    estimated_seconds = doctor.json["estimate"]["seconds"]
    print(f"vent doctor: {doctor}; it estimates {estimated_seconds:.0f} s for vent cv")
    measurements = {
        "features": run_vent("features"),
        "cv": run_vent("cv", "--folds", FOLD_COUNT, "--json"),
        "ensemble": run_vent("ensemble", "--json"),
    }
    for command, measurement in measurements.items():
        print(f"vent {command}: {measurement}")
    total_seconds = sum(measurement.seconds for measurement in measurements.values())
    print(f"Total: {total_seconds / 60:.1f} minutes")
    test_mae = score_submission("submission.csv", "data/answers.csv")
    print(
        f"Simulated MAE: raw {measurements['cv'].json['mae']:.4f} and with matches "
        f"{measurements['ensemble'].json['mae']:.4f} out of fold; "
        f"{test_mae:.4f} on the test answers"
    )
    run_directory = Path("work/runs") / measurements["cv"].json["run"]
    print_analysis_times(run_directory)
    print_published_comparison(run_directory, measurements["cv"].seconds / FOLD_COUNT)


with use_temp_directory():
    main()
