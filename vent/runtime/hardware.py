"""Detection of CPU cores, memory and NVIDIA GPUs, and the allocation of cores to models."""

import contextlib
import functools
import math
import os
import platform
import subprocess
from pathlib import Path

# The limit on a CPU, which keeps peak memory independent of the fold count.
MAX_CONCURRENT_MODELS = 5
# The files of a container's memory limit in cgroup v2 and v1.
CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
NVIDIA_SMI_TIMEOUT_SECONDS = 10
CUDNN_PACKAGE = "nvidia-cudnn-cu12"
# cuDNN 9.11 dropped the GPUs below compute capability 7.5, such as the P100, V100 and GTX 10xx.
MODERN_CUDNN_VERSION = (9, 11)
MODERN_CUDNN_MIN_CAPABILITY = 7.5
LEGACY_CUDNN_VERSION = "9.10.2.21"


@functools.cache
def get_core_count() -> int:
    """Return the number of cores available under the CPU affinity and the container's quota."""
    from joblib import cpu_count

    return cpu_count()


def get_memory_limit() -> int:
    """Return the bytes of memory available under the container's limit and `ulimit -v`."""
    import psutil

    limits = [psutil.virtual_memory().total]
    if psutil.LINUX:
        address_space_limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if address_space_limit > 0:
            limits.append(address_space_limit)
    for path in CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or contains "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def get_prediction_concurrency(accelerated: bool) -> int:
    """Return the number of batches to predict concurrently.

    For small networks on a CPU, concurrent batches are faster than intra-op threads.
    """
    return 1 if accelerated else min(get_core_count(), MAX_CONCURRENT_MODELS)


def get_training_concurrency(model_count: int) -> int:
    """Return the number of models to train concurrently on a CPU.

    No round leaves a core idle: 5 models on 2 cores train in rounds of 3 and 2.
    """
    round_count = max(1, model_count // get_prediction_concurrency(accelerated=False))
    return math.ceil(model_count / round_count)


def get_threads_per_operation(model_count: int) -> int:
    """Return the number of intra-op threads for a run of `model_count` models.

    It depends only on the machine and the run, so a fold that trains alone is bit-identical.
    """
    return max(1, get_core_count() // min(model_count, MAX_CONCURRENT_MODELS))


def diagnose_gpu(backend: str, *, accelerated: bool) -> str | None:
    """Return why `backend` cannot train on an installed NVIDIA GPU, with the fix; otherwise None.

    `accelerated` is whether the backend has detected a GPU.
    """
    gpu_names = _query_nvidia_smi("name")
    if not gpu_names:
        return None
    is_legacy_gpu = any(
        text[:1].isdigit() and float(text) < MODERN_CUDNN_MIN_CAPABILITY
        for text in _query_nvidia_smi("compute_cap")
    )
    cudnn_pin = f' "{CUDNN_PACKAGE}=={LEGACY_CUDNN_VERSION}"' if is_legacy_gpu else ""
    masking_variable = _find_gpu_masking_variable(backend)
    if accelerated:
        if not is_legacy_gpu or _get_cudnn_version() < MODERN_CUDNN_VERSION:
            return None
        diagnosis = f"the installed cuDNN no longer supports it. Run `pip install{cudnn_pin}`"
    elif masking_variable:
        diagnosis = f"{masking_variable} hides it. Unset that variable to use it"
    elif platform.system() == "Windows":
        diagnosis = (
            f"{backend} has no GPU build for Windows. Run `wsl --install`, and use vent there"
        )
    else:
        package = "jax[cuda12]" if backend == "jax" else "tensorflow[and-cuda]"
        diagnosis = f'{backend} cannot use it. Run `pip install "{package}"{cudnn_pin}`'
    return f"There is a GPU ({gpu_names[0]}), but {diagnosis}."


def _find_gpu_masking_variable(backend: str) -> str | None:
    """Return the name of an environment variable that disables all GPUs for `backend`."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES"
    if backend == "jax" and os.environ.get("JAX_PLATFORMS") == "cpu":
        return "JAX_PLATFORMS"
    return None


def _query_nvidia_smi(field: str) -> list[str]:
    """Return `field` for each GPU, or an empty list if no driver supports the query."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        result = subprocess.run(
            command, capture_output=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.decode(errors="replace").strip().splitlines()


def _get_cudnn_version() -> tuple[int, ...]:
    """Return (major, minor) of the pip-installed cuDNN, or an empty tuple without one."""
    from importlib import metadata

    try:
        return tuple(map(int, metadata.version(CUDNN_PACKAGE).split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()
