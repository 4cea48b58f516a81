"""`vent bundle`. tests/models/test_notebook_image.py runs one with the image's own versions."""

import re
import shutil
import sys

import nbformat
import pytest
from kaggle_mock import execute_bundle
from support import REPOSITORY, RIDGE_OPTIONS
from tasks import STATES, write_pump_project, write_rig_project

from vent import api
from vent.runtime.errors import OutputPathError, PlatformError, UntrustedCodeError, UserCodeError

FEATURE_SOURCE = """
from vent.api import lag

previous_flow = {"previous_flow": lag("flow", 1)}
"""


@pytest.fixture
def ridge_project(project):
    write_rig_project(project).run("cv", "--name=a", *RIDGE_OPTIONS)
    return project


def test_notebook_writes_what_predict_gives(project, wheel_index, monkeypatch, tmp_path):
    write_pump_project(project, competition="pumps")
    sample = project.read_table("data/test.csv").reverse().select("shift", "tick")
    sample = sample.with_columns(**dict.fromkeys(STATES, 0))
    project.write_table("data/sample_submission.csv", sample)
    (project / "mine.py").write_text(FEATURE_SOURCE)
    settings = ["--set=rounds=10", "--set=features=inputs,mine.py:previous_flow"]
    project.run("cv", "--name=a", "--folds=2", "--preset=trees", *settings)
    project.run("ensemble", "--save=pump.vent")
    expected = project.run("predict", "pump.vent", "data/test.csv", "--out=-").stdout

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    page = (REPOSITORY / "docs/serving.md").read_text("utf-8")
    command = re.search(r"^vent (bundle .*)$", page, re.MULTILINE)[1].split()
    assert type(project.run_expecting_error(*command)) is UntrustedCodeError
    project.run(*command, "--trust-code")
    bundle_directory = shutil.move(project / command[-1], project / "kaggle/input/datasets/me/mine")
    nbformat.validate(nbformat.read(bundle_directory / "notebook.ipynb", 4))
    image_wheels = list(bundle_directory.glob("*-cp313-cp313-*.whl"))
    assert len(image_wheels) == len(list(bundle_directory.glob("*.whl"))) - 1 == 4

    for path in image_wheels:  # This interpreter has these packages, and may not be the image's.
        path.unlink()
    shutil.copytree(project / "data", project / "kaggle/input/competitions/pumps")
    (project / "kaggle/input/datasets/me/mine/test.csv").write_text("another table")
    execute_bundle(project.directory)
    assert [path.name for path in (project / "kaggle/working").iterdir()] == ["submission.csv"]
    assert (project / "kaggle/working/submission.csv").read_text() == expected


def test_earlier_bundle_is_replaced_only_on_success(ridge_project, wheel_index):
    (ridge_project / "out").mkdir()
    shutil.copy(next(wheel_index.iterdir()), ridge_project / "out/msgspec-0.1-py3-none-any.whl")
    for command in (["--out=out"], ["--out=."], ["--out=task.toml/a"], ["--out=work/runs/b"]):
        assert type(ridge_project.run_expecting_error("bundle", "a", *command)) is OutputPathError

    for name in ("predictor.vent", "notebook.ipynb", "mine-1.0-py3-none-any.whl"):
        (ridge_project / "out" / name).touch()
    paths = api.bundle("a", out=ridge_project / "out", work=ridge_project / "work")
    other_paths = set((ridge_project / "out").iterdir()) - set(paths)
    assert [path.name for path in other_paths] == ["mine-1.0-py3-none-any.whl"]
    assert all(path.stat().st_size for path in paths)

    shutil.rmtree(wheel_index)
    expected = ridge_project.snapshot_files()
    assert type(ridge_project.run_expecting_error("bundle", "a", "--out=out")) is PlatformError
    assert ridge_project.snapshot_files() == expected


@pytest.mark.skipif(sys.version_info[:2] == (3, 13), reason="this is the image's Python")
def test_pickled_code_of_another_python_is_rejected(project, monkeypatch):
    monkeypatch.chdir(write_rig_project(project).directory)
    features = ["inputs", lambda table: table.assign(twice=2 * table["volts"])]
    api.cv(name="a", folds=2, preset="ridge", settings={"features": features})
    with pytest.raises(UserCodeError, match=r"Kaggle has 3\.13"):
        api.bundle("a", out="out")
    assert not (project / "out").exists()
