import gc
import os
import shutil
import sys
import zipfile
from importlib import metadata

import keras_graphs
import pytest
from hypothesis import settings
from kaggle_mock import KEY, Kaggle
from ridge_estimator import RidgeEstimator
from support import PLAIN_OPTIONS, TINY_OPTIONS, Project, convert_to_pandas

from vent.models.registry import ESTIMATORS
from vent.storage.locks import acquire_file_lock

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
ESTIMATORS.append(RidgeEstimator)
# Imports and traces create millions of objects, which the default thresholds traverse repeatedly.
gc.set_threshold(200_000, 20, 20)
# On minimal networks, nearly all of XLA's time goes into optimizing machine code.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # It adds a graph pass, and overhead to each operation.


def pytest_collection_finish():
    if "vent.models.backend" in sys.modules:  # A selection that needs no Keras does not import it.
        keras_graphs.configure_graphs()


def pytest_sessionfinish():
    gc.freeze()  # This skips the collections at exit.


@pytest.fixture
def default_onednn(monkeypatch):
    """Leave the choice of oneDNN to vent in subprocesses, as it is for a user."""
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")


@pytest.fixture
def uncached_graphs(monkeypatch):
    """Trace each network anew. A test needs this if it patches code that a graph is traced from."""
    monkeypatch.setattr(keras_graphs, "get_cache_entry", lambda *_: {})


@pytest.fixture(autouse=True, scope="session")
def _isolate_environment(tmp_path_factory):
    """Use the default directories, and store no trust record in the user's state directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("VENT_DATA", "VENT_WORK", "VENT_CACHE", "VENT_TASK"):
            patch.delenv(name, raising=False)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setattr(os, "fsync", lambda _: None)  # No test's files need to survive a power loss.
        yield


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def _simulated_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("simulated"))
    project.run("simulate", "--train", 40, "--test", 10)
    return project


@pytest.fixture
def simulated_project(_simulated_project, project):
    shutil.copytree(_simulated_project.directory, project.directory, dirs_exist_ok=True)
    return project


@pytest.fixture(scope="session")
def _trained_project(tmp_path_factory):
    """The first xdist worker that needs the project trains it for all of them."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    with acquire_file_lock(root / "trained"):
        project = Project(root / "trained")
        if not (project / "work/runs/whole/fold-1").exists():
            project.run("simulate", "--train", 60, "--test", 15)
            project.run("cv", "--name", "good", "--folds", 3, "--epochs", 25, *TINY_OPTIONS)
            project.run("cv", "--name", "poor", "--folds", 2, "--epochs", 1, *PLAIN_OPTIONS)
            project.run("fit", "--name", "whole", "--seeds", 2, "--epochs", 1, *PLAIN_OPTIONS)
    return project


@pytest.fixture
def trained_project(_trained_project, project):
    """A copy of a project with two scored runs, `good` and `poor`, and the fit run `whole`."""
    shutil.copytree(_trained_project.directory, project.directory, dirs_exist_ok=True)
    return project


@pytest.fixture
def enter_copy(project, monkeypatch):
    """Return a function that copies a project, and makes the copy the current directory."""

    def enter_copy(original):
        shutil.copytree(original.directory, project.directory, dirs_exist_ok=True)
        monkeypatch.chdir(project.directory)
        return project

    return enter_copy


@pytest.fixture(params=["polars", "pandas", "csv", "parquet"])
def save_table(request, tmp_path):
    """Return a function that converts a frame to each source type that has its own reader."""

    def save(frame):
        if request.param in ("polars", "pandas"):
            return frame if request.param == "polars" else convert_to_pandas(frame)
        path = tmp_path / f"a.{request.param}"
        getattr(frame, f"write_{request.param}")(path)
        return path

    return save


@pytest.fixture
def wheel_index(monkeypatch, tmp_path):
    """Restrict pip to a directory of empty wheels, for Kaggle's platform and for another."""
    directory = tmp_path / "wheels"
    directory.mkdir()
    for name in ("fastexcel", "msgspec", "polars", "polars_runtime_32"):
        version = metadata.version(name)
        for tag in ("cp313-cp313-manylinux_2_28_x86_64", "cp314-cp314-manylinux_2_28_x86_64"):
            with zipfile.ZipFile(directory / f"{name}-{version}-{tag}.whl", "w") as wheel:
                prefix = f"{name}-{version}.dist-info"
                fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                wheel.writestr(f"{prefix}/METADATA", fields)
                wheel.writestr(f"{prefix}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(directory))
    return directory


@pytest.fixture
def kaggle(monkeypatch, tmp_path):
    """Yield the mock server, in an environment where Kaggle's client can reach only that."""
    server = Kaggle()
    for name in os.environ:
        if name.upper().startswith("KAGGLE") or name.upper().endswith(("_PROXY", "CONFIG_HOME")):
            monkeypatch.delenv(name)
    proxy = f"http://127.0.0.1:{server.server_port}"
    variables = {"HOME": tmp_path, "http_proxy": proxy, "https_proxy": proxy, "VERBOSE": "1"}
    variables |= {
        "KAGGLE_API_ENVIRONMENT": "LOCALHOST",
        "KAGGLE_USERNAME": "user",
        "KAGGLE_KEY": KEY,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()
    assert not any(
        KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
