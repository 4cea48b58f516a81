"""A part that another Python version pickled is restored by passing the object again."""

import json
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from tasks import TOY_SETTINGS, write_rig_project

from vent import api
from vent.runtime.errors import FeatureError, RunError, RunMismatchError, UserCodeError


def compute_loss(targets, predicted):
    return (targets - predicted) ** 2


def build_block(factor):
    def scale_activations(x, mask, recipe):
        return factor * x

    return scale_activations


PARTS = {"loss": compute_loss, "features": ["inputs", [pl.col("volts").abs().alias("magnitude")]]}


@pytest.fixture
def rig_project(project, monkeypatch):
    monkeypatch.chdir(write_rig_project(project).directory)
    return project


def train_legacy_run(train_function, parts, **options):
    """Train the run `legacy`, and replace its pickles with unreadable ones of Python 3.11."""
    settings = TOY_SETTINGS | {"epochs": 1} | parts
    run = train_function(name="legacy", preset="small", settings=settings, **options).run
    record = json.loads((run.directory / "run.json").read_text())
    for code_record in record["code"].values():
        code_record |= {"python": "3.11", "identity": "another"}
        (run.directory / code_record["folder"] / "object.pickle").write_bytes(b"unreadable")
    (run.directory / "run.json").write_text(json.dumps(record))
    return run


def read_run_files(run):
    return {path: path.read_bytes() for path in run.directory.rglob("*") if path.is_file()}


def test_a_restored_run_resumes_predicts_and_is_saved(rig_project, monkeypatch):
    train_legacy_run(api.cv, PARTS, folds=2, fold=1)
    with pytest.raises(UserCodeError, match=r"3\.11"):
        api.cv(name="legacy", trust_code=True)
    api.cv(name="legacy", fold=1, settings=PARTS)
    # The restored parts must load from the run's files, without the objects that were passed.
    monkeypatch.delattr(sys.modules[__name__], "compute_loss")
    assert rig_project.run_json("cv", "--name=legacy")["finished"]
    expected = api.ensemble(runs="legacy", save="legacy.vent").submission
    assert_frame_equal(api.predict("legacy.vent", "data/test.csv"), expected, abs_tol=1e-4)


def test_different_objects_are_rejected_and_modify_no_file(rig_project):
    def compute_loss(targets, predicted):
        return (targets - predicted) ** 4

    parts = PARTS | {"block": build_block(1.0)}
    run = train_legacy_run(api.fit, parts, seeds=1)
    original_files = read_run_files(run)
    other_features = ["inputs", [pl.col("volts").alias("magnitude")]]
    for changes, error_type, expected_fields in (
        ({"block": build_block(-1.0)}, RunMismatchError, {"fields": ["code"]}),
        ({"features": other_features}, FeatureError, {"features": ["magnitude"]}),
        ({"loss": compute_loss}, UserCodeError, {"part": run.recipe.loss}),
        ({"epochs": 2}, RunMismatchError, {"fields": ["epochs"]}),
    ):
        with pytest.raises(error_type) as error_info:
            api.fit(name="legacy", settings=parts | changes)
        assert expected_fields.items() <= vars(error_info.value).items()
        assert read_run_files(run) == original_files

    # Without the test table, a fit run has no stored predictions to compare.
    with pytest.raises(RunError) as error_info:
        api.fit("data/train.csv", name="legacy", settings=parts)
    assert (error_info.type, error_info.value.run_name) == (RunError, "legacy")
    api.fit(name="legacy", settings=parts)
    assert api.predict("legacy", "data/test.csv").height == 200
