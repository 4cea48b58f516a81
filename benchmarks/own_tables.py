"""Measure the recipes of the OpenVaccine example, and race a peer on the circuit."""

import json
import shutil
import sys
from pathlib import Path

import click
from harness import (
    EXISTING_PATH,
    REPOSITORY,
    VENT_EXECUTABLE,
    measure_command,
    run_vent,
    score_submission,
    use_temp_directory,
)
from real_tables import measure_time_to_score, set_up_project

main = click.Group(help=__doc__)


def print_openvaccine_scores(*run_names: str) -> None:
    """Print the out-of-fold and public RMSE of the ensemble of `run_names`."""
    oof_rmse = run_vent("ensemble", *run_names, "--json").json["rmse"]
    public_rmse = score_submission("submission.csv", "data/answers.parquet")
    label = " and ".join(run_names)
    print(f"{label}: out of fold {oof_rmse:.4f}, public {public_rmse:.4f}", flush=True)


@main.command("openvaccine")
@click.argument("directory", type=EXISTING_PATH)
def benchmark_openvaccine(directory: Path) -> None:
    """Run the example on DIRECTORY's train.parquet, test.parquet and public answers.parquet."""
    options_by_run = {
        "pairs": ["--recipe", "pairs.toml"],
        "wide": ["--recipe", "pairs.toml", "--recipe", "wide.toml", "--seed", "1"],
    }
    with use_temp_directory():
        shutil.copytree(REPOSITORY / "examples/openvaccine", ".", dirs_exist_ok=True)
        Path("data").symlink_to(directory)
        for run_name, options in options_by_run.items():
            print(f"{run_name}: {run_vent('cv', '--name', run_name, *options)}")
            print_openvaccine_scores(run_name)
        print_openvaccine_scores("pairs", "wide")


@main.command("race")
@click.argument("directory", type=EXISTING_PATH)
@click.argument("script", type=EXISTING_PATH)
@click.option("--peer-python", default=sys.executable, help="An interpreter that has tsfast.")
@click.option("--baseline", type=EXISTING_PATH, help="Another release's executable, to race too.")
def benchmark_time_to_error(
    directory: Path, script: Path, peer_python: str, baseline: Path | None
) -> None:
    """Measure the time for one model to reach a peer's RMSE on the circuit in DIRECTORY.

    The peer runs as `SCRIPT TRAIN TEST ANSWERS 40`, and prints JSON with the key `rmse`.
    """
    table_paths = [directory / f"{name}.csv.gz" for name in ("train", "test", "answers")]
    with use_temp_directory():
        answers_path = set_up_project(directory)
        assert answers_path is not None
        peer = measure_command(peer_python, script, *table_paths, 40)
        peer_rmse = json.loads(peer.stdout.splitlines()[-1])["rmse"]
        print(f"Peer: {peer_rmse:.5g}; {peer}", flush=True)
        for executable in filter(None, [VENT_EXECUTABLE, baseline]):
            seconds = measure_time_to_score(
                lambda rmse: rmse <= peer_rmse, answers_path, executable=executable
            )
            print(f"{executable}: speedup {peer.seconds / seconds:.1f}", flush=True)


main()
