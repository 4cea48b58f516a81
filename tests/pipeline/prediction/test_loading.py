import json
import zipfile

import pytest
from support import RIDGE_OPTIONS, Project
from tasks import write_press_project

from vent import api
from vent.runtime.errors import ArgumentError, CorruptionError

OVERSIZED_BYTE_COUNT = 60_000_000  # Compressed zeros of this size exceed the extraction limit.


@pytest.fixture
def predictor_path(project):
    """The path of a saved predictor of the run `a`, in `project`."""
    write_press_project(project)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("ensemble", "a", "--save=best.vent")
    return project / "best.vent"


def get_prediction_error(project):
    return project.run_expecting_error("predict", "best.vent", "data/test.csv", "--out=p.csv")


def update_archive(path, new_members):
    """Rewrite the zip at `path`, with `new_members` added or replaced."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members | new_members).items():
            archive.writestr(name, content)


def update_record(path, **fields):
    with zipfile.ZipFile(path) as archive:
        record = json.loads(archive.read("predictor.json"))
    update_archive(path, {"predictor.json": json.dumps(record | fields)})


@pytest.mark.parametrize("corruption", ["truncated", "overwritten", "text"])
def test_a_corrupt_predictor_file_is_rejected(corruption, project, predictor_path):
    content = predictor_path.read_bytes()
    midpoint = len(content) // 2
    corrupt_contents = {
        "truncated": content[:midpoint],
        "overwritten": content[:midpoint] + b"?" * 9 + content[midpoint + 9 :],
        "text": b"id,pressure",
    }
    predictor_path.write_bytes(corrupt_contents[corruption])
    error = get_prediction_error(project)
    assert isinstance(error, CorruptionError)
    assert error.path.name == "best.vent"


def test_a_missing_predictor_file_is_rejected(project):
    assert "best.vent" in str(get_prediction_error(write_press_project(project)))


@pytest.mark.parametrize("source", [3, "missing/best.vent"])
def test_an_invalid_source_is_rejected(source, project, monkeypatch):
    monkeypatch.chdir(project.directory)
    with pytest.raises(ArgumentError) as error_info:
        api.load(source)
    assert error_info.value.argument == "source"


def test_unreferenced_members_are_not_extracted(project, predictor_path, monkeypatch):
    temp_project = Project(project / "tmp/nested")
    monkeypatch.setattr("tempfile.tempdir", str(temp_project.directory))
    new_members = {"runs/a/large.bin": bytes(OVERSIZED_BYTE_COUNT), "../outside.txt": b"text"}
    update_archive(predictor_path, new_members)
    predictor = api.load(predictor_path)
    assert predictor.predict(project / "data/test.csv").equals(project.read_table("submission.csv"))
    assert 0 < sum(map(len, temp_project.snapshot_files().values())) < 1_000_000
    assert not list(project.directory.rglob("outside.txt"))


def test_an_oversized_member_is_rejected(project, predictor_path):
    update_archive(predictor_path, {"runs/a/fold-0/weights.npz": bytes(OVERSIZED_BYTE_COUNT)})
    error = get_prediction_error(project)
    assert isinstance(error, CorruptionError)
    assert "60 MB" in str(error)


@pytest.mark.parametrize("run_name", ["../a", "/a", "a/fold-0", ""])
def test_a_run_name_must_be_one_path_component(run_name, project, predictor_path):
    update_record(predictor_path, runs=[run_name])
    error = get_prediction_error(project)
    assert isinstance(error, ArgumentError)
    assert error.argument == "name"


@pytest.mark.parametrize("fields", [{"weights": [1, 1]}, {"weights": [0]}, {"format": 1000}])
def test_an_invalid_record_is_reported_with_the_archive_path(fields, project, predictor_path):
    update_record(predictor_path, **fields)
    error = get_prediction_error(project)
    assert isinstance(error, CorruptionError)
    assert error.path.name == "best.vent"
    assert str(error).startswith("best.vent")
