"""The setting `estimator` trains a user's scikit-learn estimator, as stored code."""

import contextlib
import pickle

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from tasks import write_press_project, write_pump_project, write_rig_project

from vent import api
from vent.runtime.errors import SettingError, UntrustedCodeError, UserCodeError
from vent.storage.records import serialize_arrays
from vent.storage.user_code.code import PYTHON_VERSION

SOURCE = """
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

class OwnRidge(Ridge):
    pass

ridge = make_pipeline(StandardScaler(), OwnRidge(alpha=3))
neighbors = KNeighborsRegressor()
"""
OPTIONS = ["--folds=2", "--name=mine", "--set=estimator=mine.py:ridge"]
PREDICT_ARGUMENTS = ["predict", "mine", "data/test.csv", "--out", "out.csv"]


@pytest.fixture
def project(project):
    (project / "mine.py").write_text(SOURCE)
    return project


def test_predictions_equal_a_direct_fit(project):
    write_press_project(project, targets=["torque"], auxiliary=None)
    with contextlib.chdir(project.directory):
        oof = api.cv(folds=2, settings={"estimator": Ridge(), "alpha": 5}).oof
        features = api.features(settings={"features": ["inputs", "context"]})[0]
    table = features.frame().join(oof.select("key", "fold", "prediction"), "key")
    table = table.join(project.read_table("data/train.csv").select("key", "noise"), "key")
    training, held_out = table.filter(fold=1).drop_nulls("torque"), table.filter(fold=0)
    weights = 1 / training["noise"].to_numpy()
    matrices = [part[features.names].to_numpy().astype(float) for part in (training, held_out)]
    model = Ridge(alpha=5).fit(matrices[0], training["torque"], weights / weights.mean())
    assert held_out["prediction"].to_numpy() == pytest.approx(model.predict(matrices[1]))


def test_a_dict_gives_each_target_its_estimator(project):
    write_pump_project(project, targets=["state", "power"])
    estimators = {"state": LogisticRegression(), "power": Ridge()}
    with contextlib.chdir(project.directory):
        with pytest.raises(UserCodeError, match="no classifier for the target state"):
            api.cv(settings={"estimator": Ridge()})
        assert not (project / "work/runs").exists()
        result = api.cv(folds=2, settings={"estimator": estimators, "features": "inputs"})
        assert (result.oof["prediction_power"] - result.oof["power"]).abs().mean() < 2
    assert result.score.score > 0.85


def test_a_fitted_pickle_is_trusted_only_where_it_was_trained(project, monkeypatch):
    write_rig_project(project)
    project.run("cv", "--preset=trees", *OPTIONS)
    project.run("ensemble", "--save", "model.vent")
    (project / "mine.py").unlink()
    arguments = ["predict", "model.vent", "data/test.csv", "--out", "out.csv"]
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "another-user"))
    assert isinstance(project.run_expecting_error(*arguments), UntrustedCodeError)
    project.run(*arguments, "--trust-code")
    assert project.read_table("out.csv").equals(project.read_table("submission.csv"))


def test_a_replaced_pickle_is_untrusted_although_its_source_is_trusted(project):
    write_rig_project(project)
    project.run("cv", *OPTIONS)
    project.run(*PREDICT_ARGUMENTS)
    content = f"{PYTHON_VERSION}\n".encode() + pickle.dumps([Ridge()])
    weights = serialize_arrays({"pickle": np.frombuffer(content, np.uint8)})
    (project / "work/runs/mine/fold-0/weights.npz").write_bytes(weights)
    assert isinstance(project.run_expecting_error(*PREDICT_ARGUMENTS), UntrustedCodeError)
    next((project / "work/runs/mine/fold-0").glob("test-*.npz")).unlink()
    assert isinstance(project.run_expecting_error("cv", *OPTIONS), UntrustedCodeError)


def test_tune_searches_the_estimators_parameters(project):
    pytest.importorskip("optuna")
    write_rig_project(project)
    settings = project.run_json("tune", "--trials=2", OPTIONS[-1])["settings"]
    assert list(settings) == ["alpha"]


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        (["--preset=sklearn"], SettingError, "needs the setting estimator"),
        (["--set=estimator=mine.py:Ridge"], UserCodeError, "must be a scikit-learn estimator"),
        ([*OPTIONS, "--set=max_depth=3"], SettingError, "has no parameter max_depth"),
        (["--set=estimator=mine.py:neighbors"], UserCodeError, "sample_weight"),
    ],
)
def test_unusable_estimator_is_explained(project, options, error_type, message):
    error = write_press_project(project).run_expecting_error("cv", *options)
    assert isinstance(error, error_type)
    assert message in str(error)
