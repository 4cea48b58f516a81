"""Connects to a Ray cluster, or starts a private one on this machine."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from vent.runtime.errors import ArgumentError, PlatformError, format_option, require_extra
from vent.runtime.hardware import get_core_count

# With "0", Ray listens on loopback only, on any system. Ray reads it once, at import time.
CLUSTER_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
CONNECT_TIMEOUT_SECONDS = 10  # of the TCP connection that checks the head node's address


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to Ray at `address`: the head node's HOST:PORT, "auto", or "local" to start it."""
    require_extra("ray", "ray", "ray")
    with contextlib.ExitStack() as stack:
        if address == "local":
            # The proxy's port is bound and never listens, so it refuses every connection.
            proxy_socket = stack.enter_context(socket.socket())
            proxy_socket.bind(("127.0.0.1", 0))
            _start_local_cluster(proxy_socket.getsockname()[1])
        else:
            if address != "auto":
                _require_reachable_address(address)
            _initialize_ray(address)
        import ray

        stack.callback(ray.shutdown)
        yield


def _initialize_ray(address: str, **options: Any) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Ray raises a plain Exception if its startup times out.
        raise PlatformError(f"Cannot use Ray at {address}: {error}") from None
    finally:
        # Ray installs a SIGTERM handler that aborts. vent's handler saves a checkpoint first.
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)


def _start_local_cluster(proxy_port: int) -> None:
    """Start a cluster that listens on loopback only, and contacts no other host.

    Ray's processes inherit the environment overrides. This process's environment is then restored.
    """
    overrides = {
        "RAY_USAGE_STATS_ENABLED": "0",
        CLUSTER_VARIABLE: "0",
        # Ray 2.61 queries the cloud metadata endpoints before it checks whether usage reporting is
        # disabled (`UsageStatsHead.run`), and again on a TPU. No option disables either request,
        # but both use `requests`, which honors the proxy variables.
        "http_proxy": f"http://127.0.0.1:{proxy_port}",
        "no_proxy": "127.0.0.1,localhost",
    }
    original_values = {name: os.environ[name] for name in overrides if name in os.environ}
    os.environ.update(overrides)
    try:
        import ray

        if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            raise PlatformError(
                "Ray was imported before vent could restrict it to loopback. Restart Python and "
                f"omit `import ray`, or set {CLUSTER_VARIABLE}=0 before importing it."
            )
        # Ray's default CPU count ignores this process's affinity.
        _initialize_ray("local", include_dashboard=False, num_cpus=get_core_count())
    finally:
        for name in overrides:
            os.environ.pop(name, None)
        os.environ.update(original_values)


def _require_reachable_address(address: str) -> None:
    """Raise unless `address` accepts a connection. `ray.init` would retry for many minutes."""
    option = format_option("--ray")
    if "://" in address:
        raise ArgumentError(
            f"Ray Client addresses such as {address} cannot stream checkpoints. Run vent on a node "
            f"of the cluster, with {option} set to auto or the head node's HOST:PORT.",
            argument="ray",
        )
    try:
        url = urlsplit(f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError("it is not HOST:PORT, auto or local")
        socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise PlatformError(
            f"Cannot reach Ray at {address}: {error}. Start it with `ray start --head`, "
            f"or set {option} to local."
        ) from None
