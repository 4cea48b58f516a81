"""vent restores the process state that it modifies to start Keras and Ray."""

import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import ray
import requests

from vent.pipeline.training.ray_session import connect_to_ray
from vent.runtime.hardware import get_core_count

LATER_IMPORTS_SCRIPT = """
import sys
from vent.models.startup import configure_cli_process
configure_cli_process()
import vent.models.backend
from vent.models.row_estimators.boosting import import_lightgbm
assert import_lightgbm() is import_lightgbm()
assert "sklearn" not in sys.modules
import lightgbm, pandas, scipy.signal, sklearn.linear_model
assert isinstance(lightgbm.LGBMRegressor(), sklearn.base.BaseEstimator)
"""


def test_modules_that_are_blocked_while_keras_and_lightgbm_load_are_importable_afterward():
    command = [sys.executable, "-c", LATER_IMPORTS_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_local_ray_is_isolated_and_the_process_state_is_restored(monkeypatch):
    """`ray.init` is mocked, and the only connection is to vent's own port on loopback."""
    captured = {}

    def mock_init(address, **options):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        captured["options"] = options
        captured["environment"] = dict(os.environ)
        captured["proxies"] = requests.utils.get_environ_proxies("http://metadata.invalid/")

    monkeypatch.setattr(ray, "init", mock_init)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setenv("no_proxy", "*")
    get_core_count()  # Its first call imports joblib, which sets an environment variable.
    original_environment = dict(os.environ)
    original_handler = signal.getsignal(signal.SIGTERM)
    with connect_to_ray("local"):
        assert dict(os.environ) == original_environment
        assert signal.getsignal(signal.SIGTERM) == original_handler
        proxy_url = urlsplit(captured["proxies"]["http"])
        assert proxy_url.hostname == "127.0.0.1"
        with pytest.raises(OSError):
            socket.create_connection((proxy_url.hostname, proxy_url.port), timeout=1)
    assert captured["options"]["include_dashboard"] is False
    assert captured["environment"]["RAY_USAGE_STATS_ENABLED"] == "0"
    assert captured["environment"]["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def test_local_ray_is_not_started_on_a_non_loopback_address(simulated_project, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    error = simulated_project.run_expecting_error("cv", "--ray=local")
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0" in str(error)
