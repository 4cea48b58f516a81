"""Arranges the contest's files in data/, with a sample submission in the contest's form.

    python prepare.py downloads

That directory must contain train.csv and leaderboard_test_features.csv.
"""

import shutil
import sys
from pathlib import Path

import polars as pl

DATA_DIRECTORY = Path("data")
SHALE_CODE = 65000  # the most frequent rock


def main(download_directory: Path) -> None:
    DATA_DIRECTORY.mkdir(exist_ok=True)
    test_path = DATA_DIRECTORY / "test.csv"
    shutil.copyfile(download_directory / "train.csv", DATA_DIRECTORY / "train.csv")
    shutil.copyfile(download_directory / "leaderboard_test_features.csv", test_path)
    # A submission has no key: it is one column, with a code for each row of the test table.
    row_count = pl.read_csv(test_path, separator=";", infer_schema=False).height
    sample = pl.DataFrame({"lithology": [SHALE_CODE] * row_count})
    sample.write_csv(DATA_DIRECTORY / "sample_submission.csv")
    print(f"Wrote train.csv, test.csv and sample_submission.csv to {DATA_DIRECTORY}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
