"""vent doctor."""

import os
from dataclasses import replace
from importlib import metadata

from kaggle_mock import KEY
from support import TINY_SETTINGS

from vent.pipeline.training import time_estimate
from vent.ventilator.presets import PRESETS


def test_reports_the_environment_without_secrets_or_side_effects(
    simulated_project, kaggle, monkeypatch
):
    monkeypatch.setattr(time_estimate, "MEASUREMENT_SECONDS", 0.1)
    tiny_recipe = replace(PRESETS["small"].recipe, **TINY_SETTINGS, match_inputs=False)
    monkeypatch.setitem(PRESETS, "small", replace(PRESETS["small"], recipe=tiny_recipe))
    monkeypatch.setenv("VENT_CACHE", "cache")
    (simulated_project / "data/.train.csv.0123abcd.draft").touch()
    initial_paths = set(simulated_project.directory.rglob("*"))

    result = simulated_project.run_json("doctor")
    assert set(simulated_project.directory.rglob("*")) == initial_paths
    assert result["versions"]["keras"] == metadata.version("keras")
    assert result["cores"] <= os.cpu_count()
    assert result["data"]["test"] == {"path": "data/test.csv", "breaths": 10}
    assert result["credentials"] == ["KAGGLE_USERNAME and KAGGLE_KEY"]
    assert (result["estimate"]["breaths"], result["estimate"]["epochs"]) == (40, 70)
    assert result["estimate"]["seconds"] > 0
    assert not kaggle.requests
    assert KEY not in str(result) + simulated_project.run("doctor", "--no-trial").output


def test_reports_invalid_data_and_an_unsupported_backend_without_failing(project, kaggle, tmp_path):
    (project / "data").mkdir()
    (project / "data/train.csv").write_text("a,b\n1,2\n")
    (tmp_path / ".kaggle").mkdir()
    (tmp_path / ".kaggle/access_token").write_text("secret")
    environment = os.environ | {"KERAS_BACKEND": "torch", "COLUMNS": "300"}
    output, _ = project.run_process("doctor", env=environment)
    assert "data/train.csv: unusable" in output
    assert "Keras does not load" in output
    assert "KERAS_BACKEND" in output
    assert ".kaggle/access_token" in output
    assert "secret" not in output
