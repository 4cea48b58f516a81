import shutil

import pytest
from support import QUICK_OPTIONS, RIDGE_OPTIONS, Project


@pytest.fixture(scope="session")
def _ridge_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ridge"))
    project.run("simulate", "--train=20", "--test=5")
    project.run("cv", "--name=baseline", *RIDGE_OPTIONS)
    project.run("cv", "--name=penalized", *RIDGE_OPTIONS, "--set=penalty=1000")
    project.run("fit", "--name=refit", "--preset=ridge", "--seeds=2")
    project.run("ensemble", "baseline", "--save=saved.vent")
    return project


@pytest.fixture
def ridge_project(_ridge_project, tmp_path):
    """A project with cv runs `baseline` and `penalized`, the fit run `refit`, and saved.vent."""
    return Project(shutil.copytree(_ridge_project.directory, tmp_path / "project"))


@pytest.fixture(scope="session")
def _keras_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("keras"))
    project.run("simulate", "--train=8", "--test=2")
    project.run("cv", "--name=network", *QUICK_OPTIONS)
    return project


@pytest.fixture
def keras_project(_keras_project, tmp_path):
    """A project with the Keras run `network`."""
    return Project(shutil.copytree(_keras_project.directory, tmp_path / "project"))
