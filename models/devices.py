"""Discovery of the local devices that the Keras backend can use."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vent.models.backend import IS_ACCELERATED, IS_JAX, keras
from vent.runtime.errors import PlatformError
from vent.runtime.hardware import diagnose_gpu
from vent.runtime.progress import log_info

if IS_JAX:
    import jax
else:
    import tensorflow as tf

MIN_BFLOAT16_CAPABILITY = (8, 0)  # the compute capability of NVIDIA's Ampere


@dataclass(frozen=True)
class Device:
    name: str  # the backend's identifier, such as "GPU:0"
    model: str
    capability: tuple[int, ...]  # NVIDIA's compute capability; empty for any other device
    handle: Any

    @contextlib.contextmanager
    def set_as_default(self) -> Iterator[None]:
        """Run this thread's operations on the device."""
        with jax.default_device(self.handle) if IS_JAX else tf.device(self.handle):
            yield


def list_devices() -> list[Device]:
    """Return the accelerators, or the CPU if there are none. Each virtual device is listed.

    This does not initialize TensorFlow's runtime, which would freeze its thread count.
    """
    if IS_JAX:
        return [
            Device(str(device), device.device_kind, _parse_jax_capability(device), device)
            for device in jax.local_devices()
        ]
    device_type = "GPU" if IS_ACCELERATED else "CPU"
    devices: list[Device] = []
    for physical_device in tf.config.get_visible_devices(device_type):
        details = tf.config.experimental.get_device_details(physical_device)
        model = details.get("device_name", device_type)
        capability = details.get("compute_capability", ())
        logical_devices = tf.config.get_logical_device_configuration(physical_device)
        logical_count = len(logical_devices) if logical_devices else 1
        for _ in range(logical_count):
            name = f"{device_type}:{len(devices)}"
            devices.append(Device(name, model, capability, handle=name))
    return devices


def report_unused_gpu() -> None:
    """Log a warning about a GPU that the backend or its cuDNN cannot use."""
    if problem := diagnose_gpu(keras.backend.backend(), accelerated=IS_ACCELERATED):
        log_info(problem)


def require_bfloat16() -> None:
    """Raise `PlatformError` if any GPU lacks bfloat16 support."""
    for device in list_devices():
        if device.capability and device.capability < MIN_BFLOAT16_CAPABILITY:
            raise PlatformError(
                f"bfloat16=true needs an A100 or a newer GPU; found a {device.model}. "
                "Omit that setting."
            )


def _parse_jax_capability(device: Any) -> tuple[int, ...]:
    """Return (7, 5) for NVIDIA's "7.5", and () for any other format, such as AMD's "gfx90a"."""
    components = str(getattr(device, "compute_capability", "")).split(".")
    if all(component.isdigit() for component in components):
        return tuple(map(int, components))
    return ()
