"""Training on several devices, and the diagnosis of GPUs, with virtual and mocked devices."""

import os
import re
import subprocess
import sys

import psutil
import pytest
from keras_graphs import enable_graph_optimizer
from support import PLAIN_OPTIONS, make_breaths, wait_until

from vent.models import backend, devices
from vent.models.trainer import Trainer
from vent.runtime.errors import PlatformError, RunError

# Runs the CLI on two virtual CPUs. It appends the device index of each training call to a file,
# and blocks after the first checkpoint of fold 2.
TWO_DEVICE_SCRIPT = """
import time
from vent.models.startup import configure_cli_process
configure_cli_process()
from vent.models import persistence
from vent.models.backend import tf
from vent.models.trainer import Trainer
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

def advance_and_record(*arguments, advance=Trainer.advance):
    state = advance(*arguments)
    with open("device_indices", "a") as file:
        file.write(state.weights[0].device[-1])
    return state

def write_and_block(path, content, write_checkpoint=persistence.write_checkpoint):
    write_checkpoint(path, content)
    if path.stem == "2":
        time.sleep(600)

Trainer.advance = advance_and_record
persistence.write_checkpoint = write_and_block
from vent.cli.main import main
main()
"""
CV_COMMAND = ["cv", "--folds=3", "--epochs=3", *PLAIN_OPTIONS, "--set=dropout=0.1"]
EXPIRED_CV_COMMAND = ["cv", *PLAIN_OPTIONS, "--time-limit=0.001s"]


@enable_graph_optimizer()
def test_a_killed_run_on_two_devices_resumes_and_equals_a_run_on_one(simulated_project):
    run_directory = simulated_project / "work/runs/two"
    expected_paths = [run_directory / name for name in ("fold-0", "fold-1", "checkpoints/2.npz")]
    process = subprocess.Popen(
        [sys.executable, "-c", TWO_DEVICE_SCRIPT, *CV_COMMAND, "--name=two"],
        cwd=simulated_project.directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        wait_until(lambda: all(path.exists() for path in expected_paths), process)
        assert not psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    _, stderr = process.communicate()
    assert len(set(re.findall("Starting a model on (.*)", stderr))) == 2
    assert set((simulated_project / "device_indices").read_text()) == {"0", "1"}

    error = simulated_project.run_expecting_error("ensemble", "two")
    assert "vent cv --name two" in simulated_project.run_for_stderr("ensemble", "two")
    assert isinstance(error, RunError)
    assert "Resuming fold 2" in simulated_project.run(*CV_COMMAND, "--name=two").stderr
    assert not list(run_directory.glob("checkpoints/*.npz"))
    assert not list(simulated_project.directory.rglob("*.draft"))
    assert "Starting a model on" not in simulated_project.run(*CV_COMMAND, "--name=one").stderr
    simulated_project.assert_same_predictions("one", "two")


@pytest.mark.jax
@pytest.mark.skipif(not backend.IS_JAX, reason="this needs two virtual JAX devices")
def test_a_run_on_two_jax_devices_equals_a_run_on_one(project, monkeypatch):
    device_ids = set()

    def advance_and_record(*arguments, advance=Trainer.advance):
        state = advance(*arguments)
        device_ids.add(state.weights[0].device.id)
        return state

    monkeypatch.setattr(Trainer, "advance", advance_and_record)
    # With one sequence length and two equal folds, JAX compiles few shapes.
    project.write_table("data/train.csv", make_breaths(16))
    command = [*CV_COMMAND, "--folds=2", "--no-match", "--set=optimiser=adam"]
    project.run(*command, "--name=two")
    assert device_ids == {0, 1}

    single_device = devices.list_devices()[:1]
    for module in ("vent.models.devices", "vent.models.keras_estimator.engine"):
        monkeypatch.setattr(f"{module}.list_devices", lambda: single_device)
    device_ids.clear()
    project.run(*command, "--name=one")
    assert device_ids == {0}
    fold_pairs = zip(project.read_predictions("one"), project.read_predictions("two"), strict=True)
    assert all(left.equals(right) for left, right in fold_pairs)


@pytest.mark.parametrize(("capability", "is_supported"), [((7, 5), False), ((8, 0), True)])
def test_bfloat16_requires_compute_capability_8(
    capability, is_supported, simulated_project, monkeypatch
):
    gpu = devices.Device("GPU:0", "T4", capability, handle=0)
    monkeypatch.setattr(devices, "list_devices", lambda: [gpu])
    command = [*EXPIRED_CV_COMMAND, "--set=bfloat16=true"]
    if is_supported:
        simulated_project.run(*command)
    else:
        error = simulated_project.run_expecting_error(*command)
        assert isinstance(error, PlatformError)
        assert "T4" in str(error)
    assert any(simulated_project.directory.glob("work/runs/*/")) == is_supported


@pytest.mark.usefixtures("uncached_graphs")
def test_an_accelerator_selects_the_large_preset(simulated_project, monkeypatch):
    monkeypatch.setattr(backend, "IS_ACCELERATED", True)
    result = simulated_project.run("cv", "--folds=2", "--fold=0", "--epochs=1", *PLAIN_OPTIONS[1:])
    assert "preset large, on an accelerator" in result.stderr
    assert simulated_project.run_json("runs")[0]["state"] == "unfinished (1/2)"


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """A mock nvidia-smi on PATH, which reports a GPU that the backend does not find."""
    script = tmp_path / "bin/nvidia-smi"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\ncase $1 in *name) echo Tesla T4;; *) echo "$CAPABILITY";; esac\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CAPABILITY", "7.5")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "IS_ACCELERATED", False)


@pytest.mark.usefixtures("unusable_gpu")
def test_an_unused_gpu_is_reported_with_the_install_command(simulated_project, monkeypatch):
    stderr = simulated_project.run(*EXPIRED_CV_COMMAND).stderr
    problem = simulated_project.run_json("doctor", "--no-trial")["problems"][0]
    for message in (stderr, problem):
        assert "Tesla T4" in message
        assert 'pip install "tensorflow[' in message

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    problem = simulated_project.run_json("doctor", "--no-trial")["problems"][0]
    assert "CUDA_VISIBLE_DEVICES" in problem


@pytest.mark.usefixtures("unusable_gpu")
@pytest.mark.parametrize(
    ("capability", "cudnn_version", "needs_pin"),
    [
        ("7.0", None, True),
        ("7.5", None, False),
        ("[N/A]", None, False),
        ("6.0", "9.11.0.98", True),
        ("6.0", "9.10.2.21", False),
        ("12.0", "9.11.0.98", False),
    ],
)
def test_doctor_advises_a_cudnn_version_that_supports_an_old_gpu(
    capability, cudnn_version, needs_pin, project, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAPABILITY", capability)
    if cudnn_version:
        dist_info = tmp_path / f"site/nvidia_cudnn_cu12-{cudnn_version}.dist-info"
        dist_info.mkdir(parents=True)
        (dist_info / "METADATA").write_text(f"Name: nvidia-cudnn-cu12\nVersion: {cudnn_version}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setattr(backend, "IS_ACCELERATED", True)
    problems = project.run_json("doctor", "--no-trial")["problems"]
    assert ("nvidia-cudnn-cu12==9.10.2.21" in str(problems)) == needs_pin
