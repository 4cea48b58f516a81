import shutil
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import RIDGE_OPTIONS, TINY_SETTINGS, Project, convert_to_pandas, make_breaths

from vent import api
from vent.runtime.errors import VentError


def test_a_saved_predictor_reproduces_the_submission_without_its_project(trained_project, tmp_path):
    empty_project = Project(tmp_path / "empty")
    trained_project.run("ensemble", "good", "poor", "whole", "--save", "best.vent")
    expected = (trained_project / "submission.csv").read_bytes()
    for relative_path in ("best.vent", "data/test.csv"):
        shutil.move(trained_project / relative_path, empty_project.directory)
    shutil.rmtree(trained_project.directory)
    stderr = empty_project.run("predict", "best.vent", "test.csv", "--out", "actual.csv").stderr
    assert (empty_project / "actual.csv").read_bytes() == expected
    for line in stderr.splitlines():
        assert line.startswith(("Loading Keras", "Predicting"))
    with zipfile.ZipFile(empty_project / "best.vent") as archive:
        assert not [name for name in archive.namelist() if "oof" in name or "test-" in name]


@pytest.mark.parametrize(("source", "options"), [("a", []), ("work/runs/a", ["--no-match"])])
def test_predict_equals_ensemble_for_a_run_name_or_directory(source, options, simulated_project):
    simulated_project.run("cv", "--name=a", *RIDGE_OPTIONS)
    simulated_project.run("ensemble", "a", *options)
    simulated_project.run("predict", source, "data/test.csv", "--out", "actual.csv", *options)
    expected = (simulated_project / "submission.csv").read_bytes()
    assert (simulated_project / "actual.csv").read_bytes() == expected


def test_a_loaded_predictor_needs_no_file_and_predicts_breaths_independently(trained_project):
    trained_project.run("ensemble", "good", "poor", "--method", "mean", "--save", "best.vent")
    predictor = api.load(trained_project / "best.vent", work=trained_project / "work")
    test = trained_project.read_table("data/test.csv")
    expected = trained_project.read_table("submission.csv")
    shutil.rmtree(trained_project.directory)
    breaths = [convert_to_pandas(breath) for breath in test.partition_by("breath_id")]
    actual = pl.concat(predictor.predict(breath.set_index("id")) for breath in breaths)
    # Another batch size can change a network's last bit, and so the quantized sensor level.
    assert (actual["pressure"] == expected["pressure"]).mean() > 0.995
    np.testing.assert_allclose(actual, expected, atol=0.071)
    assert predictor.predict(test.with_columns(pressure=-1.0)).equals(expected)


def test_a_disabled_side_input_is_never_computed(simulated_project, monkeypatch):
    monkeypatch.setattr("vent.ventilator.matches._match_chunk", None)
    monkeypatch.chdir(simulated_project.directory)
    settings = TINY_SETTINGS | {"epochs": 1}
    training_result = api.cv(folds=2, preset="small", settings=settings, match=False)
    ensemble = api.ensemble(match=False)
    assert ensemble.mae == pytest.approx(training_result.score.final_mae)
    assert ensemble.predictor.predict("data/test.csv").equals(ensemble.submission)


def test_the_api_honors_vent_work_and_accepts_frames_and_numpy_integers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VENT_WORK", str(tmp_path / "drive"))
    train = make_breaths(8)
    test = make_breaths(3, seed=1).drop("pressure")
    assert api.features(test)[0].target_names == []
    options = {"seed": np.int64(1), "folds": np.int32(2), "time_limit": "8h"}
    run = api.cv(train, test, preset="ridge", **options).run
    assert api.ensemble(train, test, run).submission.equals(api.predict(run, test))
    assert api.cv(train, name=run).score == api.score(run) == api.score(run.name)
    assert [summary.name for summary in api.runs()] == [run.name]
    assert [path.name for path in tmp_path.iterdir()] == ["drive"]
    with pytest.raises(VentError, match="Series"):
        api.predict(run, pd.Series([1.0, 2.0]))
