"""Measures a streamed step, and an exported ONNX graph, on the table of a causal task."""

import json
import pickle
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np
import polars as pl
from harness import EXISTING_PATH, measure_command, run_vent, use_temp_directory

if TYPE_CHECKING:
    from vent.api import Predictor

RUN_OPTIONS = {"network": ["--epochs", "1"], "trees": ["--preset", "trees"]}
MEASURED_STEP_COUNT = 1100  # more than the longest default window
LATE_STEP_INDEX = 100_000
# It prints the largest difference from vent's predictions, the median time, and the peak memory.
ONNX_SCRIPT = """
import json, sys, time
sys.modules.update(tensorflow=None, keras=None, vent=None)  # Importing these now fails.
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("network.onnx")
arrays = np.load("sequences.npz")
starts = arrays["starts"][1:-1]
differences, seconds = [], []
for features, expected in zip(*(np.split(arrays[name], starts) for name in ("inputs", "outputs"))):
    start_time = time.perf_counter()
    (actual,) = session.run(None, {"features": features[None]})
    seconds.append(time.perf_counter() - start_time)
    differences.append(np.abs((actual[0] - expected) / arrays["scales"]).max())
peak_kilobytes = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(json.dumps([max(differences), np.median(seconds), peak_kilobytes]))
"""


def build_recording(predictor: "Predictor", test: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `test`, repeated as one long sequence."""
    task = predictor.task
    row_indices = np.arange(LATE_STEP_INDEX + MEASURED_STEP_COUNT)
    keys = {name: row_indices for name in (task.id, task.order) if name}
    if task.sequence:
        keys[task.sequence] = np.zeros_like(row_indices)
    return test[row_indices % len(test)].with_columns(**keys)


def measure_stream(name: str, predictor: "Predictor", test: pl.DataFrame) -> None:
    recording = build_recording(predictor, test)
    stream = predictor.stream()
    stream.step(recording.row(0, named=True))  # This compiles the networks.
    next_index = 1
    for start_index in (1, LATE_STEP_INDEX):
        if start_index > next_index:
            stream.step(recording[next_index:start_index])
        next_index = start_index + MEASURED_STEP_COUNT
        results, wall_seconds, cpu_seconds, state_sizes = [], [], [], []
        for row in recording[start_index:next_index].to_dicts():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            results.append(stream.step(row))
            wall_seconds.append(time.perf_counter() - wall_start)
            cpu_seconds.append(time.process_time() - cpu_start)
            state_sizes.append(len(pickle.dumps(stream._states)))
        median, high, maximum = 1000 * np.quantile(wall_seconds, [0.5, 0.99, 1])
        print(
            f"{name}, from step {start_index:,}: median {median:.1f} ms "
            f"({1000 * np.median(cpu_seconds):.1f} ms of CPU), 99% within {high:.1f} ms, "
            f"maximum {maximum:.1f} ms; a state of up to {max(state_sizes) / 1000:.0f} kB"
        )
    target = predictor.task.targets[0]
    expected = predictor.predict(recording)[target][LATE_STEP_INDEX:]
    actual = pl.concat(results)[target]
    if expected.dtype.is_numeric():
        difference = np.abs((actual - expected).to_numpy()).max()
        print(f"{name}: differs from predict by up to {difference:.2g}")
    else:
        print(f"{name}: differs from predict in {(actual != expected).sum()} classes")


def measure_onnx(predictor: "Predictor", train: pl.DataFrame, test: pl.DataFrame) -> None:
    import onnxruntime

    print(f"Exporting: {run_vent('export', 'network', '--onnx', 'network.onnx').seconds:.1f} s")
    metadata = onnxruntime.InferenceSession("network.onnx").get_modelmeta().custom_metadata_map
    input_names, output_names = (json.loads(metadata[key]) for key in ("inputs", "outputs"))
    task = predictor.task
    test = test.sort([name for name in (task.sequence, task.order) if name])
    if task.id:  # `predict` sorts by it.
        test = test.with_columns(pl.int_range(pl.len()).alias(task.id))
    lengths = test[task.sequence].rle().struct.field("len") if task.sequence else [len(test)]
    np.savez(
        "sequences.npz",
        starts=np.cumsum([0, *lengths]),
        inputs=test.select(input_names).cast(pl.Float64).to_numpy(),
        outputs=predictor.predict(test, probabilities=bool(task.classes))[output_names].to_numpy(),
        scales=np.array([train[name].std() if name in train else 1 for name in output_names]),
    )
    difference, seconds, kilobytes = measure_command(sys.executable, "-c", ONNX_SCRIPT).json
    print(
        f"onnxruntime without TensorFlow: differs from predict by up to {difference:.2g} standard "
        f"deviations; {1000 * seconds:.1f} ms for the median sequence; {kilobytes / 1000:.0f} MB; "
        f"a file of {Path('network.onnx').stat().st_size / 1e6:.1f} MB"
    )


@click.command()
@click.argument("directory", type=EXISTING_PATH)
def main(directory: Path) -> None:
    """DIRECTORY has train.parquet, test.parquet, and a task.toml with numeric inputs."""
    from vent import api

    train, test = (pl.read_parquet(directory / f"{name}.parquet") for name in ("train", "test"))
    with use_temp_directory():
        shutil.copy(directory / "task.toml", "task.toml")
        Path("data").mkdir()
        train.write_parquet("data/train.parquet")
        test.write_parquet("data/test.parquet")
        for name, options in RUN_OPTIONS.items():
            # A network's latency does not depend on its weights, so 1 epoch suffices.
            run_vent("cv", "--name", name, *options)
            measure_stream(name, api.load(name), test)
        measure_onnx(api.load("network"), train, test)


main()
