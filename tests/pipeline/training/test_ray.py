"""Training on real Ray clusters, on loopback, with usage reporting and the dashboard off."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import PLAIN_OPTIONS, TINY_SETTINGS, wait_until

from vent.pipeline.training.ray_executor import allocate_resources
from vent.runtime.errors import ArgumentError, PlatformError
from vent.runtime.hardware import get_threads_per_operation

# The thread count of one of two folds without Ray, so that the results are bitwise identical.
NODE_CPU_COUNT = get_threads_per_operation(2)
# The second node advertises a GPU that no backend can use.
CLUSTER_SCRIPT = f"""
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for gpu_count in (0, 1):
    cluster.add_node(
        num_cpus={NODE_CPU_COUNT},
        num_gpus=gpu_count,
        include_dashboard=False,
        object_store_memory=10**8,
        node_ip_address="127.0.0.1",
    )
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# It defines the parts of the run `reference` in `__main__`, as a notebook does.
NOTEBOOK_TEMPLATE = """
import os
del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # vent itself must restrict Ray to loopback.
from vent import api
{parts_source}
settings = {settings}
settings.update(features=["physics", add_features], block=apply_block, loss=compute_loss)
settings.update(augment=scale_features, epochs=60, match_inputs=False)
api.cv(
    "data/train.csv", "data/test.csv",
    folds=2, fold=0, preset="small", settings=settings, name="notebook", ray="local",
)
import ray
assert ray.util.get_node_ip_address() == "127.0.0.1"
"""
# This loss records the CPU count, the GPU count and the thread count of its Ray task.
RECORDING_LOSS_TEMPLATE = """
import keras, pathlib, ray, tensorflow

def compute_loss(targets, predicted):
    if ray.is_initialized() and ray.get_runtime_context().get_task_id():
        resources = ray.get_runtime_context().get_assigned_resources()
        thread_count = tensorflow.config.threading.get_intra_op_parallelism_threads()
        line = f"{{resources['CPU']:g}} {{resources.get('GPU')}} {{thread_count}}"
        pathlib.Path({output_path!r}).write_text(line)
    return keras.ops.abs(predicted - targets)
"""


@pytest.fixture(scope="module")
def ray_environment():
    home_directory = Path(tempfile.mkdtemp(prefix="ray"))  # Ray's socket paths must be short.
    # With this file, Ray does not query the cloud metadata endpoints.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    yield os.environ | {
        "HOME": str(home_directory),
        "RAY_TMPDIR": str(home_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This restricts Ray to loopback.
        "RAY_enable_worker_prestart": "0",  # An idle worker would only import Ray.
        "RAY_prestart_worker_first_driver": "0",
        "CUDA_VISIBLE_DEVICES": "99",  # No machine has this GPU.
        "KERAS_BACKEND": "tensorflow",
    }
    shutil.rmtree(home_directory, ignore_errors=True)


def get_checkpoint_timestamps(project, run_name):
    timestamps = set()
    for path in project.list_checkpoints(run_name):
        with contextlib.suppress(FileNotFoundError):
            timestamps.add(path.stat().st_mtime_ns)
    return timestamps


def kill_one_worker(cluster_process):
    for child in cluster_process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ray::_train_on_worker" in " ".join(child.cmdline()):
                child.kill()
                return
    raise AssertionError("no worker is training")


class TestTwoNodeCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(ray_environment):
        """The head node's address, and the parent process of both nodes."""
        with subprocess.Popen(
            [sys.executable, "-c", CLUSTER_SCRIPT],
            env=ray_environment,
            cwd=ray_environment["HOME"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, psutil.Process(process.pid)

    def test_a_local_checkpoint_resumes_exactly_although_a_worker_is_killed(
        self, reference_project, ray_environment, cluster
    ):
        project = reference_project
        project.run_until_timeout("stopped")
        address, cluster_process = cluster
        local_timestamps = get_checkpoint_timestamps(project, "stopped")
        arguments = project.get_cv_arguments("stopped")
        process = project.start_process(*arguments, "--ray", address, env=ray_environment)
        wait_until(
            lambda: get_checkpoint_timestamps(project, "stopped") - local_timestamps, process
        )
        kill_one_worker(cluster_process)
        stderr = process.communicate()[1]
        assert process.returncode == 0, stderr
        assert "Resuming fold" in stderr
        assert "retrying from its last checkpoint" in stderr
        project.assert_same_predictions("stopped", "reference")

    def test_a_task_uses_only_its_cpus_and_saves_a_checkpoint_on_sigterm(
        self, reference_project, ray_environment, cluster
    ):
        project = reference_project
        output_path = project / "resources.txt"
        loss_source = RECORDING_LOSS_TEMPLATE.format(output_path=str(output_path))
        (project / "recording.py").write_text(loss_source)
        arguments = ["fit", "--name=stopped", "--seeds=1", "--epochs=10000", "--ray", cluster[0]]
        arguments += [option for option in PLAIN_OPTIONS if not option.startswith("--preset")]
        process = project.start_process(
            *arguments, "--set=loss=recording.py:compute_loss", env=ray_environment
        )
        (checkpoint_path,) = wait_until(lambda: project.list_checkpoints("stopped"), process)
        checkpoint_path.unlink()
        process.terminate()
        stderr = process.communicate()[1]
        assert process.returncode == 1, stderr
        assert "Ray counts a GPU, but Keras cannot use it" in stderr
        assert "preset small, on the CPU" in stderr
        assert stderr.splitlines()[-1].startswith("Error: Interrupted.")
        assert "SIGTERM" not in stderr  # Ray's native stack trace starts with the signal's name.
        assert checkpoint_path.exists()
        # Without Ray, a single model would use all the machine's cores.
        assert output_path.read_text() == f"{NODE_CPU_COUNT} None {NODE_CPU_COUNT}"


def test_notebook_parts_give_the_reference_result_on_a_local_cluster(
    reference_project, ray_environment
):
    parts_source = (reference_project / "mine.py").read_text()
    script = NOTEBOOK_TEMPLATE.format(parts_source=parts_source, settings=TINY_SETTINGS)
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=reference_project.directory,
        env=ray_environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for pattern in ("oof.npz", "test-*.npz"):
        (actual,) = reference_project.read_predictions("notebook", pattern)
        assert actual.equals(reference_project.read_predictions("reference", pattern)[0])


@pytest.mark.parametrize(
    ("node_resources", "model_count", "uses_gpus", "expected"),
    [
        ([{"CPU": 2}], 5, False, (1, 0)),
        ([{"CPU": 16}], 1, False, (16, 0)),
        ([{"CPU": 16}], 10, False, (3, 0)),
        ([{"CPU": 8}, {"CPU": 64}, {"memory": 1}], 5, False, (2, 0)),
        ([{"CPU": 2}, {"CPU": 16, "GPU": 4}], 5, True, (4, 1)),
        ([{"memory": 1}], 5, False, (1, 0)),
    ],
)
def test_the_allocation_fits_every_node(node_resources, model_count, uses_gpus, expected):
    assert allocate_resources(node_resources, model_count, uses_gpus=uses_gpus) == expected


def test_an_unreachable_address_and_a_client_address_are_rejected(press_project):
    with socket.socket() as bound_socket:  # It never listens, so it refuses every connection.
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        connection_error = press_project.run_expecting_error("cv", "--ray", address)
        scheme_error = press_project.run_expecting_error("cv", "--ray", f"ray://{address}")
    assert isinstance(connection_error, PlatformError)
    assert address in str(connection_error)
    assert isinstance(scheme_error, ArgumentError)
    assert scheme_error.argument == "ray"
