import itertools
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
from support import QUICK_OPTIONS, REPOSITORY, TINY_OPTIONS, make_breaths

from vent import api
from vent.features.batches import Batches
from vent.models import backend
from vent.runtime.deadline import Deadline

JAX_VARIABLES = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
EXPECTED_LOG_PREFIXES = ("Loading", "Run", "Resuming", "Training", "Validation")


def test_the_tests_marked_jax_pass_on_jax():
    """The marked tests cover the JAX branches in vent and in the Keras layers that it uses."""
    test_paths = sorted(REPOSITORY.glob("tests/**/test_*.py"))
    marked_paths = [path for path in test_paths if re.search(rb"mark\.jax", path.read_bytes())]
    two_device_variables = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-mjax", *marked_paths],
        cwd=REPOSITORY,
        env=os.environ | JAX_VARIABLES | two_device_variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_tensorflow_run_resumes_on_jax_without_backend_logs(project, monkeypatch):
    """The network has both stages, a built-in block, and the parts that `vent init` writes."""
    # JAX compiles once per shape, so all batches have the same size and sequence length.
    project.run("simulate", "--train", 16, "--test", 16)
    step_index = pl.int_range(pl.len()).over("breath_id")
    for path in ("data/train.csv", "data/test.csv"):
        project.update_table(path, u_out=(step_index >= 28).cast(int))
    project.run("init")
    options = ["--recipe=mine.toml", *TINY_OPTIONS, "--seeds=1", "--epochs=6", "--set=dropout=0.1"]
    options += ["--set=blocks=2", "--set=block=lstm_ff,mine.py:bilstm"]
    call_counter = itertools.count()

    def get_remaining_seconds(deadline):
        return 1e9 if next(call_counter) < 8 else 0

    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "remaining_seconds", property(get_remaining_seconds))
        project.run("fit", "--name=a", *options, "--set=loss=mine.py:log_cosh")
    _, stderr = project.run_process("fit", "--name=a", env=os.environ | JAX_VARIABLES)
    assert re.search("Resuming .* after epoch [1-5]/6", stderr), stderr
    assert all(line.startswith(EXPECTED_LOG_PREFIXES) for line in stderr.splitlines()), stderr

    project.run("ensemble", "a")  # This reads the test predictions that JAX stored.
    project.run("predict", "a", "data/test.csv", "--out=tensorflow.csv")
    jax_predictions = project.read_table("submission.csv")["pressure"]
    tensorflow_predictions = project.read_table("tensorflow.csv")["pressure"]
    differences = (jax_predictions - tensorflow_predictions).abs()
    assert differences.mean() < 1e-3
    assert differences.max() < 0.071  # Rounding can select the adjacent sensor level.


def test_a_device_gather_builds_the_same_inputs_as_the_memory_map(tmp_path, monkeypatch):
    features = api.features(make_breaths().filter(pl.col("id") != 3), work=tmp_path)[0]
    batches = Batches(features, window=1024, context=64, causal=False)
    windows = batches.build_full_windows(np.array([0, 4, 2, 5])).reshape(2, 2)
    expected = batches.build_inputs(windows, show_side_input=False)
    monkeypatch.setattr(backend, "IS_ACCELERATED", True)
    gather = backend.create_device_gather(features.columns[: len(features.names)])
    actual = replace(batches, gather=gather).build_inputs(windows, show_side_input=False)
    backend.keras.tree.map_structure(np.testing.assert_array_equal, actual, expected)


def test_a_missing_tensorflow_is_reported_with_the_install_command(simulated_project, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    python_path = os.pathsep.join([str(tmp_path), str(REPOSITORY)])
    environment = os.environ | {"PYTHONPATH": python_path, "KERAS_BACKEND": "tensorflow"}
    _, stderr = simulated_project.run_process("cv", *QUICK_OPTIONS, status=1, env=environment)
    assert "`pip install tensorflow`" in stderr
