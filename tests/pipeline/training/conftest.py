"""Trained Keras projects that the tests of this directory share."""

import itertools
import shutil
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from keras_graphs import enable_graph_optimizer
from support import TINY_OPTIONS, Project
from tasks import write_press_project

from vent.runtime.deadline import Deadline

REFERENCE_PARTS_SOURCE = """
import keras

def add_features(frame):
    frame["below_peak"] = frame.groupby("breath_id")["u_in"].cummax() - frame["u_in"]
    return frame

def apply_block(x, present, recipe):
    hidden = keras.layers.Dense(recipe.width, activation="tanh")(x)
    return x + keras.layers.Dropout(0.1)(hidden)

def compute_loss(targets, predicted):
    return keras.ops.sqrt(keras.ops.square(predicted - targets) + 0.1)

def scale_features(features, targets, weights, rng):
    return features * rng.uniform(0.9, 1.1), targets, weights
"""
REFERENCE_OPTIONS = [
    "--folds=2",
    "--epochs=60",
    *TINY_OPTIONS,
    "--set=features=physics,mine.py:add_features",
    "--set=block=mine.py:apply_block",
    "--set=loss=mine.py:compute_loss",
    "--set=augment=mine.py:scale_features",
    "--set=match_inputs=false",
]
PRESS_PARTS_SOURCE = """
import numpy as np
import polars as pl

drive_as_row_number = [
    (pl.col("cycle").str.slice(3).cast(int) * 12 + pl.col("tick") + 1).alias("drive")
]
volts_as_row_number = [(pl.col("step") + 1).alias("volts")]
halved_drive = [(pl.col("drive") / 2).alias("drive")]


def record_batch(features, targets, weights, rng):
    first_columns = [array[..., 0] for array in (features, targets, weights)]
    with open("batches.bin", "ab") as file:
        np.stack(first_columns, -1).astype(float).tofile(file)
    return features, targets, weights


def apply_mixup(features, targets, weights, rng):
    permutation = rng.permutation(len(features))
    fraction = rng.uniform(0.5, 1)
    features = fraction * features + (1 - fraction) * features[permutation]
    targets = fraction * targets + (1 - fraction) * targets[permutation]
    return features, targets, np.minimum(weights, weights[permutation])


def shift_targets(features, targets, weights, rng):
    return features, targets + np.array([3000, 0, 0]), weights


def drop_sequences(features, targets, weights, rng):
    return features[::2], targets[::2], weights[::2]


def raise_name_error(features, targets, weights, rng):
    return features / undefined
"""


class ResumableProject(Project):
    """A project whose run `reference` trained without interruption, with REFERENCE_OPTIONS."""

    @staticmethod
    def get_cv_arguments(run_name):
        return ["cv", "--name", run_name, *REFERENCE_OPTIONS]

    def run(self, *arguments, **options):
        with enable_graph_optimizer():
            return super().run(*arguments, **options)

    def run_until_timeout(self, run_name):
        """Train `run_name` with a deadline that expires after 60 checks, and return the result."""
        call_counter = itertools.count()

        def get_remaining_seconds(_deadline):
            return 0 if next(call_counter) > 60 else 1000

        with patch.object(Deadline, "remaining_seconds", property(get_remaining_seconds)):
            return self.run(*self.get_cv_arguments(run_name), "--time-limit=8h")

    def list_checkpoints(self, run_name):
        return list(self.directory.glob(f"work/runs/{run_name}/checkpoints/*.npz"))

    def copy_to(self, directory):
        return ResumableProject(shutil.copytree(self.directory, directory))


@pytest.fixture(scope="session")
def _reference_project(tmp_path_factory):
    project = ResumableProject(tmp_path_factory.mktemp("reference"))
    project.run("simulate", "--train", 40, "--test", 10)
    (project / "mine.py").write_text(REFERENCE_PARTS_SOURCE)
    project.run(*project.get_cv_arguments("reference"))
    return project


@pytest.fixture
def reference_project(_reference_project, tmp_path):
    """A copy of a project with the run `reference`, which has dropout and four user parts."""
    return _reference_project.copy_to(tmp_path / "reference")


@pytest.fixture
def press_project(project, monkeypatch):
    """The press task with the user parts in mine.py and no run, as the working directory."""
    write_press_project(project)
    (project / "mine.py").write_text(PRESS_PARTS_SOURCE)
    monkeypatch.chdir(project.directory)
    return project


@pytest.fixture
def read_recorded_steps():
    """A function that consumes the output of the part `record_batch`."""

    def read_steps(project):
        """Return the first feature, the first target and the weight of each recorded step."""
        path = project / "batches.bin"
        values = np.fromfile(path).reshape(-1, 3)
        path.unlink()
        return pl.DataFrame(values, ["feature", "target", "weight"])

    return read_steps
