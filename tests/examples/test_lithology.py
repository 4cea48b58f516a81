"""examples/lithology/, on generated wells in the contest's format."""

import runpy
import shutil
import tomllib

import numpy as np
import polars as pl
import pytest
from support import REPOSITORY, RIDGE_OPTIONS

EXAMPLE_DIRECTORY = REPOSITORY / "examples/lithology"
TARGET = "FORCE_2020_LITHOFACIES_LITHOLOGY"
SANDSTONE, SHALE, LIMESTONE = 30000, 65000, 70000


def make_wells(names, seed):
    """Return wells whose rock follows from GR, with an empty log and empty cells."""
    rng = np.random.default_rng(seed)
    inputs = tomllib.loads((EXAMPLE_DIRECTORY / "task.toml").read_text())["inputs"]
    wells = np.repeat(names, 40)
    logs = dict(zip(inputs, rng.normal(size=(len(inputs), len(wells))).round(3), strict=True))
    frame = pl.DataFrame({"WELL": wells, **logs}).with_columns(
        DEPTH_MD=500 + 0.152 * pl.int_range(pl.len()).over("WELL"),
        GROUP=pl.lit("HORDALAND GP."),
        FORMATION=pl.when(pl.col("RHOB") > 0).then(pl.lit("Utsira Fm.")),
        SGR=None,
    )
    rocks = np.select([logs["GR"] > 0, logs["RHOB"] > 0], [SHALE, LIMESTONE], SANDSTONE)
    return frame.with_columns(pl.Series(TARGET, rocks), FORCE_2020_LITHOFACIES_CONFIDENCE=1)


def test_the_penalty_equals_the_published_values():
    example = runpy.run_path(EXAMPLE_DIRECTORY / "penalty.py")
    matrix = np.array(list(example["PENALTIES"].values()))
    np.testing.assert_array_equal(matrix, matrix.T)
    # Limestone as chalk, shale as marl, coal as sandstone, and basement as itself.
    penalty = example["compute_mean_penalty"](
        [70000, 65000, 90000, 93000], [70032, 80000, 30000, 93000]
    )
    assert penalty == (1.375 + 2 + 3.875 + 0) / 4


def test_the_contest_files_become_a_submission(project, monkeypatch):
    shutil.copytree(EXAMPLE_DIRECTORY, project.directory, dirs_exist_ok=True)
    monkeypatch.chdir(project.directory)
    downloads = project / "downloads"
    downloads.mkdir()
    train = make_wells(["15/9-13", "15/9-15", "16/1-2", "16/2-11 A", "25/2-7", "31/2-1"], seed=0)
    answers = make_wells(["35/9-8", "15/9-14"], seed=1)
    train.write_csv(downloads / "train.csv", separator=";")
    test = answers.select(pl.exclude("^FORCE_.*$"))
    test.write_csv(downloads / "leaderboard_test_features.csv", separator=";")
    runpy.run_path("prepare.py")["main"](downloads)

    result = project.run_json("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("ensemble")
    submission = project.read_table("submission.csv")
    assert submission.columns == ["lithology"]
    assert (submission["lithology"] == answers[TARGET]).mean() > 0.7

    project.run("export", "a", "--out=export")
    oof = project.read_table("export/oof.csv")
    error_rate = (oof[TARGET] != oof[f"final_{TARGET}"]).mean()
    assert result["score"] == pytest.approx(3.5 * error_rate)  # Any two of these rocks cost 3.5.
    assert result["greater_is_better"] is False
