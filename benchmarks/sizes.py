"""Measure how each command scales, on simulated tables of a SHAPE at multiples of its base size.

\b
breaths     the competition's 75,450 sequences of 80 steps
even        100,000 rows of 10 inputs, in sequences of 100 steps
recording   the same rows in one sequence
short       the same rows in sequences of 2 to 10 steps
uneven      the same rows in sequences whose log-normal lengths span 1 to about 20,000 steps
wide        10,000 rows of 500 inputs, in sequences of 50 steps

The network is minimal and trains for one epoch, and the trees get 10 rounds. Their cost per row is
constant, so superlinear growth comes from the rest of the pipeline. The step `fold-trees` trains
one fold of the unmodified preset, and runs only if --only names it.
"""

import multiprocessing
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl
from harness import (
    TEST_BREATH_COUNT,
    TRAIN_BREATH_COUNT,
    measure_page_load,
    run_vent,
    simulate_data,
    use_temp_directory,
)


@dataclass(frozen=True)
class Shape:
    row_count: int  # of the training table at scale 1
    input_count: int
    draw_lengths: Callable[[np.random.Generator, int], np.ndarray]  # of that many sequences


SHAPES = {
    "even": Shape(100_000, 10, lambda _, count: np.full(count, 100)),
    "recording": Shape(100_000, 10, lambda _, count: np.full(count, count)),
    "short": Shape(100_000, 10, lambda rng, count: rng.integers(2, 11, count)),
    "uneven": Shape(100_000, 10, lambda rng, count: 1 + rng.lognormal(3, 2, count).astype(int)),
    "wide": Shape(10_000, 500, lambda _, count: np.full(count, 50)),
}
TEST_FRACTION = 0.3  # of the training table's row count
CLASS_BOUNDARIES = [-3, -1, 0, 1, 3]  # of the target, for 6 classes
CLOCK_FORMATS = {"number": "%s", "iso": "%Y-%m-%d %H:%M:%S", "day-first": "%d/%m/%Y %H:%M"}
SETTINGS = {"width": 8, "blocks": 1, "heads": 1, "feed_forward": 8, "batch_size": 512, "epochs": 1}
NETWORK = {"preset": "small", "settings": SETTINGS}
TREES = {"preset": "trees", "settings": {"rounds": 10}}
# Each step's command, positional arguments, and options as keyword arguments of `vent.api`.
STEPS: dict[str, tuple[str, list[str], dict[str, Any]]] = {
    "init": ("init", [], {"sequence": "name", "targets": "y"}),
    "features": ("features", [], {}),
    "cv-network": ("cv", [], {"name": "network", "folds": 2, **NETWORK}),
    "cv-trees": ("cv", [], {"name": "trees", "folds": 2, **TREES}),
    "runs": ("runs", [], {}),
    "score": ("score", ["trees"], {}),
    "ensemble": ("ensemble", [], {}),
    "compare": ("compare", ["network", "trees"], {}),
    "importance-network": ("importance", ["network"], {}),
    "importance-trees": ("importance", ["trees"], {}),
    "report": ("report", [], {}),
    "predict-network": ("predict", ["network", "data/test.csv"], {}),
    "predict-trees": ("predict", ["trees", "data/test.csv"], {}),
    "export": ("export", ["trees"], {"out": "export"}),
    "import": ("import", ["imported"], {"oof": "export/oof.csv", "column": "prediction"}),
    "fit-trees": ("fit", [], {"seeds": 1, **TREES}),
    "tune-trees": ("tune", [], {"trials": 2, **TREES}),
    "clean": ("clean", [], {}),
    "fold-trees": ("cv", [], {"preset": "trees", "fold": 0}),
}
FUNCTION_NAMES = {"export": "export_run", "import": "import_run"}  # if not the command's name


def write_tables(
    shape_name: str, scale: float, clock: str, class_metric: str | None, has_test: bool
) -> None:
    """Write task.toml, data/train.csv and optionally data/test.csv. Rows are a minute apart."""
    shape = SHAPES[shape_name]
    inputs = [f"x{index}" for index in range(shape.input_count)]
    Path("data").mkdir()
    Path("task.toml").write_text(
        f'sequence = "name"\norder = "time"\ninputs = {inputs}\ntargets = ["y"]\n'
        f'metric = "{class_metric or "rmse"}"\n'
    )
    products = [pl.col(left) * pl.col(right).sin() for left, right in pairwise(inputs[:10])]
    target = (pl.sum_horizontal(products) + 5 * pl.col("x0").ewm_mean(alpha=0.2)).round(5)
    if class_metric:
        target = pl.format("class {}", pl.sum_horizontal(target > x for x in CLASS_BOUNDARIES))
    times = pl.datetime(2020, 1, 1) + pl.duration(minutes=pl.int_range(pl.len()))
    relative_sizes = {"train": 1, "test": TEST_FRACTION} if has_test else {"train": 1}
    for seed, (role, relative_size) in enumerate(relative_sizes.items()):
        rng = np.random.default_rng(seed)
        row_count = round(scale * relative_size * shape.row_count)
        stop_rows = shape.draw_lengths(rng, row_count).cumsum()
        names = np.searchsorted(stop_rows, np.arange(row_count), side="right") + seed * 10**9
        table = pl.DataFrame({name: rng.normal(size=row_count).round(5) for name in inputs})
        table = table.with_columns(name=names, y=target)
        table = table.with_columns(time=times.dt.to_string(CLOCK_FORMATS[clock]))
        table.drop(["y"] if role == "test" else []).write_csv(f"data/{role}.csv")


def run_command(command: str, arguments: list[str], options: dict[str, Any]) -> str:
    """Run a step in a new process, and return its measurement."""
    words = [command, *arguments]
    for key, value in options.items():
        if key == "settings":
            words += [f"--set={name}={setting}" for name, setting in value.items()]
        else:
            words += ["--target" if key == "targets" else f"--{key}", value]
    if command == "predict":
        words += ["--out", "predictions.csv"]
    description = str(run_vent(*words))
    if command == "report":
        description += f"; {measure_page_load(Path('report.html'))}"
    return description


def call_function(command: str, arguments: list[str], options: dict[str, Any]) -> str:
    """Run a step in this process, where all steps share the imports, and return its times."""
    from vent import api

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    getattr(api, FUNCTION_NAMES.get(command, command))(*arguments, **options)
    cpu_seconds = time.process_time() - start_cpu_time
    return f"{time.perf_counter() - start_time:.1f} s, {cpu_seconds:.1f} CPU s"


def print_step_times(step_names: list[str], run_step: Callable[..., str]) -> None:
    shutil.rmtree("work", ignore_errors=True)
    task_path = Path("task.toml")
    for name in step_names:
        if name == "init":  # It overwrites no file, and its inferred task is then discarded.
            task_path.rename("original.toml")
        print(f"  {name}: {run_step(*STEPS[name])}", flush=True)
        if name == "init":
            Path("original.toml").replace(task_path)
            Path("mine.toml").unlink()
            Path("mine.py").unlink()


def call_in_subprocess(function: Callable[..., None], *arguments: object) -> None:
    """Keep a call's allocations out of this process's peak memory, which commands inherit."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise click.ClickException(f"{function.__name__} exited with code {process.exitcode}.")


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(["breaths", *SHAPES]), metavar="SHAPE")
@click.argument("scales", type=float, nargs=-1, required=True)
@click.option("--only", multiple=True, type=click.Choice(list(STEPS)), help="Repeatable.")
@click.option("--classes", "class_metric", metavar="METRIC", help="Predict 6 classes, scored so.")
@click.option("--clock", type=click.Choice(list(CLOCK_FORMATS)), default="number")
@click.option("--test/--no-test", "has_test", default=True, help="Whether to write a test table.")
@click.option("--python", "uses_api", is_flag=True, help="Call vent.api instead of the commands.")
def main(
    shape: str,
    scales: tuple[float, ...],
    only: tuple[str, ...],
    class_metric: str | None,
    clock: str,
    has_test: bool,
    uses_api: bool,
) -> None:
    skipped_names = ["fold-trees", "init"] if shape == "breaths" else ["fold-trees"]
    step_names = list(only) or [name for name in STEPS if name not in skipped_names]
    for scale in scales:
        with use_temp_directory():
            print(f"{shape} at scale {scale:g}", flush=True)
            if shape == "breaths":
                simulate_data(round(scale * TRAIN_BREATH_COUNT), round(scale * TEST_BREATH_COUNT))
            else:
                call_in_subprocess(write_tables, shape, scale, clock, class_metric, has_test)
            call_in_subprocess(
                print_step_times, step_names, call_function if uses_api else run_command
            )


if __name__ == "__main__":
    main()
