"""Compare `vent features` with the published pandas recipe, on full-size simulated data."""

import shutil
import sys
from pathlib import Path

import click
from harness import (
    EXISTING_PATH,
    REPOSITORY,
    TEST_BREATH_COUNT,
    TRAIN_BREATH_COUNT,
    Measurement,
    measure_command,
    run_vent,
    simulate_data,
    use_temp_directory,
)

PANDAS_PART = f"{REPOSITORY}/tests/features/published_in_pandas.py:add_features"
REPEAT_COUNT = 3  # odd, so that one measurement has the median time


def measure_preset_features(preset: str) -> Measurement:
    """Return the measurement with the median time among uncached runs of `vent features`."""
    measurements = []
    for _ in range(REPEAT_COUNT):
        shutil.rmtree("work", ignore_errors=True)
        measurements.append(run_vent("features", "--preset", preset))
    measurements.sort(key=lambda measurement: measurement.seconds)
    return measurements[REPEAT_COUNT // 2]


@click.command(help=__doc__)
@click.option(
    "--baseline",
    "baseline_script",
    type=EXISTING_PATH,
    required=True,
    help="A script that runs the published recipe as `SCRIPT time TRAIN TEST`. It needs 21 GB.",
)
def main(baseline_script: Path) -> None:
    with use_temp_directory():
        simulate_data(TRAIN_BREATH_COUNT, TEST_BREATH_COUNT)
        baseline = measure_command(
            sys.executable, baseline_script, "time", "data/train.csv", "data/test.csv"
        )
        print(f"Published recipe: {baseline}")
        for preset in ("published", "small"):
            measurement = measure_preset_features(preset)
            print(
                f"vent features --preset {preset}, median of {REPEAT_COUNT}: {measurement}; "
                f"{baseline.seconds / measurement.seconds:.1f} times faster, "
                f"1/{baseline.peak_gigabytes / measurement.peak_gigabytes:.1f} of the memory"
            )
        measurement = run_vent("features", "--set", f"features=inputs,{PANDAS_PART}")
        print(f"The published features as a user's pandas function: {measurement}")


main()
