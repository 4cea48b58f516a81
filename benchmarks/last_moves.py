"""Measure the gain from pseudo-labels and from mixup, and the standard deviation across seeds."""

import os
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev

import click
import polars as pl
from harness import (
    EXISTING_PATH,
    REPOSITORY,
    read_csv,
    run_vent,
    score_submission,
    use_temp_directory,
)

TEST_FRACTION = 0.3  # of the breaths; approximately that of both competitions

main = click.Group(help=__doc__)


def write_mixup_module() -> None:
    """Write mixing.py from its code block in docs/ideas.md."""
    markdown = (REPOSITORY / "docs/ideas.md").read_text(encoding="utf-8")
    source = re.findall(r'title="mixing.py"\n(.*?)```', markdown, re.DOTALL)[0]
    Path("mixing.py").write_text(source)


def format_mean_and_std(scores: list[float]) -> str:
    return f"{mean(scores):.4f} ± {stdev(scores):.4f}"


def compare_variants(metric: str, answers_path: str, seed_count: int, *options: object) -> None:
    """Print the final out-of-fold score and the test score for each variant and seed."""
    write_mixup_module()
    oof_scores = defaultdict(list)
    test_scores = defaultdict(list)
    for seed in range(seed_count):
        options_by_variant = {
            "baseline": options,
            "pseudo-labels": ("--pseudo-labels", f"baseline-{seed}"),
            "mixup": (*options, "--set", "augment=mixing.py:mixup"),
        }
        for variant, variant_options in options_by_variant.items():
            run_name = f"{variant}-{seed}"
            training = run_vent(
                "cv", "--name", run_name, "--seed", seed, "--json", *variant_options
            )
            run_vent("ensemble", run_name)
            oof_score = training.json[f"final_{metric}"]
            test_score = score_submission("submission.csv", answers_path)
            oof_scores[variant].append(oof_score)
            test_scores[variant].append(test_score)
            print(
                f"{run_name}: raw {training.json[metric]:.4f}, final {oof_score:.4f}, "
                f"test {test_score:.4f}",
                flush=True,
            )
    for variant in oof_scores:
        print(
            f"{variant}: out of fold {format_mean_and_std(oof_scores[variant])}, "
            f"test {format_mean_and_std(test_scores[variant])}"
        )


@main.command("breaths")
@click.argument("file", type=EXISTING_PATH)
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option("--epochs", "epoch_count", default=30, show_default=True)
def benchmark_breaths(file: Path, seed_count: int, epoch_count: int) -> None:
    """Split FILE, a table of real breaths, into a training and a test table, and compare."""
    frame = read_csv(file)
    is_test = pl.col("breath_id").rank("dense") % 10 < 10 * TEST_FRACTION
    options = ["--folds", 3, "--epochs", epoch_count]
    with use_temp_directory():
        Path("data").mkdir()
        frame.filter(~is_test).write_csv("data/train.csv")
        frame.filter(is_test).write_csv("data/answers.csv")
        frame.filter(is_test).drop("pressure").write_csv("data/test.csv")
        compare_variants("mae", "data/answers.csv", seed_count, *options)


@main.command("openvaccine")
@click.argument("directory", type=EXISTING_PATH)
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option("--epochs", "epoch_count", default=15, show_default=True)
def benchmark_openvaccine(directory: Path, seed_count: int, epoch_count: int) -> None:
    """Compare on DIRECTORY's train.parquet, test.parquet and public answers.parquet."""
    os.environ["VENT_TASK"] = str(REPOSITORY / "examples/openvaccine/task.toml")
    options = ["--folds", 3, "--epochs", epoch_count]
    options += ["--set", "width=64", "--set", "feed_forward=96", "--set", "block=lstm_ff"]
    with use_temp_directory():
        Path("data").symlink_to(directory)
        compare_variants("rmse", "data/answers.parquet", seed_count, *options)


main()
