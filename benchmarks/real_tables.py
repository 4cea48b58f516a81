"""Measure the default network, the trees and their ensemble on real tables, beside a peer.

Each of DIRECTORIES has a training table, and optionally a test table and its answers. Its task is
its task.toml, unless it is named openvaccine or circuit. Those named sonic and lithology are scored
by their contests' metrics. With --peer, one model of the preset with the best out-of-fold score
then races to come within 5% of the peer's test score.
"""

import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import polars as pl
from harness import (
    EXISTING_PATH,
    REPOSITORY,
    VENT_EXECUTABLE,
    measure_command,
    read_csv,
    run_vent,
    score_submission,
    use_temp_directory,
)

CIRCUIT_TASK = 'order = "sample"\ninputs = ["u"]\ntargets = ["y"]\nmetric = "rmse"\ncausal = true\n'
CIRCUIT_WARMUP_STEP_COUNT = 50  # The published scores exclude these initial test steps.
EPOCH_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 30, 50)  # tried in order in a race
PEER_TOLERANCE = 0.05  # relative to the peer's score
OFFICIAL_METRICS = {
    "sonic": "pooled_rmse",
    "lithology": f"{REPOSITORY / 'examples/lithology/penalty.py'}:penalty",
}


def set_up_project(directory: Path) -> Path | None:
    """Write task.toml and data/ for `directory`, and return the path of the answers, if any."""
    Path("data").mkdir()
    train_path = next(directory.glob("train.*"))
    test_path = next(directory.glob("test.*"), train_path)  # `vent ensemble` requires one.
    for role, path in {"train": train_path, "test": test_path}.items():
        Path("data", role + "".join(path.suffixes)).symlink_to(path)

    if directory.name == "circuit":
        Path("task.toml").write_text(CIRCUIT_TASK)
        is_scored = pl.int_range(pl.len()) >= CIRCUIT_WARMUP_STEP_COUNT
        answers = read_csv(directory / "answers.csv.gz")
        answers.with_columns(y=pl.when(is_scored).then("y")).write_csv("answers.csv")
        return Path("answers.csv")

    is_openvaccine = directory.name == "openvaccine"
    task_directory = REPOSITORY / "examples/openvaccine" if is_openvaccine else directory
    task_text = (task_directory / "task.toml").read_text()
    if directory.name in OFFICIAL_METRICS:
        metric_line = f"metric = {json.dumps(OFFICIAL_METRICS[directory.name])}\n"
        task_text = metric_line + re.sub(r"(?m)^metric\b.*\n", "", task_text)
    Path("task.toml").write_text(task_text)
    return next(directory.glob("answers.*"), None)


def describe_scores(run_names: tuple[str, ...], answers_path: Path | None) -> str:
    """Return the out-of-fold score of the ensemble of `run_names`, and its test score.

    Without `run_names`, vent selects the runs.
    """
    ensembling = run_vent("ensemble", *run_names, "--json")
    description = f"out of fold {ensembling.json['score']:.5g}"
    if answers_path:
        description += f", test {score_submission('submission.csv', answers_path):.5g}"
    return f"{description}; ensemble {ensembling}"


def measure_time_to_score(
    is_reached: Callable[[float], bool],
    answers_path: Path,
    preset: str = "small",
    executable: Path = VENT_EXECUTABLE,
) -> float:
    """Return the seconds of the shortest `fit` and `ensemble` that reach a test score, or inf."""
    efforts = [[]] if preset == "trees" else [[f"--epochs={count}"] for count in EPOCH_COUNTS]
    for effort in efforts:
        # A new work directory has no feature cache, so each time includes featurization.
        with tempfile.TemporaryDirectory() as work_directory:
            commands = [["fit", "--seeds=1", "--preset", preset, *effort], ["ensemble"]]
            seconds = sum(
                measure_command(executable, *command, "--work", work_directory).seconds
                for command in commands
            )
        score = score_submission("submission.csv", answers_path)
        print(f"    {preset}", *effort, f"gives {score:.5g} in {seconds:.1f} s", flush=True)
        if is_reached(score):
            return seconds
    return float("inf")


def race_peer(peer_command: list[object], answers_path: Path, presets: tuple[str, ...]) -> None:
    peer = measure_command(*peer_command, "peer.csv")
    peer_score = score_submission("peer.csv", answers_path)
    print(f"  peer: {peer}; test {peer_score:.5g}", flush=True)
    results = {preset: run_vent("ensemble", preset, "--json").json for preset in presets}
    sign = 1 if results[presets[0]]["greater_is_better"] else -1
    best_preset = max(presets, key=lambda preset: sign * results[preset]["score"])
    threshold = sign * peer_score - PEER_TOLERANCE * abs(peer_score)
    seconds = measure_time_to_score(
        lambda score: sign * score >= threshold, answers_path, best_preset
    )
    print(f"  speedup: {peer.seconds / seconds:.1f}", flush=True)


@click.command(help=__doc__)
@click.argument("directories", type=EXISTING_PATH, nargs=-1, required=True)
@click.option("--preset", "presets", multiple=True, default=("small", "trees"), help="Repeatable.")
@click.option(
    "--peer",
    "peer_script",
    type=EXISTING_PATH,
    help="Runs as `SCRIPT DIRECTORY SUBMISSION` on each directory with a task.toml and answers.",
)
@click.option("--peer-python", default=sys.executable, help="The interpreter that runs the peer.")
def main(
    directories: tuple[Path, ...],
    presets: tuple[str, ...],
    peer_script: Path | None,
    peer_python: str,
) -> None:
    for directory in directories:
        with use_temp_directory():
            print(directory.name, flush=True)
            answers_path = set_up_project(directory)
            for preset in presets:
                training = run_vent("cv", "--folds", 5, "--preset", preset, "--name", preset)
                scores = describe_scores((preset,), answers_path)
                print(f"  {preset}: cv {training}; {scores}", flush=True)
            if len(presets) > 1:
                print(f"  their mean: {describe_scores(presets, answers_path)}")
                print(f"  selected blend: {describe_scores((), answers_path)}", flush=True)
            if peer_script and answers_path and (directory / "task.toml").exists():
                race_peer([peer_python, peer_script, directory], answers_path, presets)


if __name__ == "__main__":
    main()
