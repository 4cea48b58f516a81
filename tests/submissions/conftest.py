import pytest
from support import RIDGE_OPTIONS, Project


@pytest.fixture(scope="session")
def ridge_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ridge"))
    project.run("simulate", "--train", 60, "--test", 15)
    project.run("cv", "--name=good", "--preset=ridge", "--folds=3")
    project.run("cv", "--name=poor", *RIDGE_OPTIONS, "--set=penalty=1000")
    project.run("fit", "--name=whole", "--preset=ridge", "--seeds=2", "--set=penalty=0.1")
    return project


@pytest.fixture
def ridge_project(ridge_template, enter_copy):
    """A simulated project with the scored runs `good` and `poor`, and the unscored run `whole`."""
    return enter_copy(ridge_template)
