"""Speeds up the imports of Keras and LightGBM, and filters TensorFlow's harmless startup logs."""

import atexit
import gc
import importlib
import os
import platform
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from vent.runtime.progress import log_info, show_status

# The lines that TensorFlow logs at startup on a correctly configured machine.
_IGNORED_LOG_PATTERN = re.compile(
    r"^(?:"
    r"I\d{4} .*"  # the INFO level
    r"|To enable the following instructions.*"
    r"|WARNING: All log messages before absl::InitializeLog.*"
    r"|.*Unable to register cu\w+ factory.*"
    r"|.*oneDNN supports DT_BOOL only.*"  # Transposing a mask falls back from oneDNN.
    r"|.*computation placer already registered.*"
    # No NVIDIA driver (303), or no device: the machine has no GPU.
    r"|.*failed call to cuInit.*(?:\(303\)|NO_DEVICE).*(?:\n=== Source Location.*\n.*\n)?"
    r")\n",
    re.MULTILINE,
)


# Keras imports these if it can, for plots, audio datasets and `keras.wrappers`. Without them it
# loads in half the time.
_OPTIONAL_KERAS_IMPORTS = ("IPython", "matplotlib", "scipy.signal", "sklearn")
_is_cli_process = False
_import_lock = threading.Lock()
_private_packages: dict[str, ModuleType] = {}


def configure_cli_process() -> None:
    """Mark this as a CLI process, in which libraries may load without their optional imports."""
    global _is_cli_process
    _is_cli_process = True
    # Importing Keras, tracing and compiling create millions of long-lived objects. At its default
    # threshold, the garbage collector would traverse them repeatedly.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # This skips the final collection at interpreter exit.
    if sys.stderr is None:
        # Standard error is closed. The next file opened would reuse descriptor 2, and receive
        # TensorFlow's logs.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


@contextmanager
def configure_keras_import() -> Iterator[None]:
    """Apply vent's environment defaults, and filter startup logs, for an import of Keras."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    # Allocate GPU memory on demand, so that a second process can use the GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow enables oneDNN only on Intel. It also speeds up the couplet model on AMD.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    blocked_modules = list(_OPTIONAL_KERAS_IMPORTS)
    if not _may_use_jax():
        blocked_modules.append("jax")
    with show_status("Loading Keras."), suppress_startup_logs(), _block_imports(*blocked_modules):
        yield


def import_private_package(name: str, *optional_imports: str) -> ModuleType:
    """Return the package `name`. A CLI process loads it without its slow `optional_imports`.

    That copy is removed from `sys.modules`, so a user's code still imports the complete package.
    """
    with _import_lock:
        if not _is_cli_process or name in sys.modules:
            return importlib.import_module(name)
        if name not in _private_packages:
            with _block_imports(*optional_imports):
                _private_packages[name] = importlib.import_module(name)
            for module_name in list(sys.modules):
                if module_name.partition(".")[0] == name:
                    del sys.modules[module_name]
        return _private_packages[name]


def _may_use_jax() -> bool:
    """Return whether JAX may be the backend. TensorFlow and Keras import it even if it is not."""
    if backend := os.environ.get("KERAS_BACKEND"):
        return "jax" in backend
    config_path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    with suppress(OSError):
        return "jax" in config_path.read_text(errors="replace")
    return False


@contextmanager
def _block_imports(*modules: str) -> Iterator[None]:
    """Make imports of these modules fail within the context, if this is a CLI process.

    `None` in `sys.modules` is Python's documented way to do that. A user's code can import them
    before or after.
    """
    blocked_names = [name for name in modules if _is_cli_process and name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked_names:
            del sys.modules[name]


@contextmanager
def suppress_startup_logs() -> Iterator[None]:
    """Capture standard error, then print every line except those in `_IGNORED_LOG_PATTERN`.

    TensorFlow writes these lines from C++ before it reads its log level, so they can only be
    caught at the file descriptor.
    """
    _flush_stderr()
    original_fd = None
    if sys.stderr is not None:
        with suppress(OSError):
            original_fd = os.dup(2)
    if original_fd is None:  # Standard error is closed, so there is nothing to filter.
        yield
        return
    with tempfile.TemporaryFile() as capture_file:
        os.dup2(capture_file.fileno(), 2)
        try:
            yield
        finally:
            _flush_stderr()
            os.dup2(original_fd, 2)
            os.close(original_fd)
            capture_file.seek(0)
            if warnings := _IGNORED_LOG_PATTERN.sub(
                "", capture_file.read().decode(errors="replace")
            ):
                log_info(warnings.removesuffix("\n"))


def _flush_stderr() -> None:
    with suppress(AttributeError, OSError, ValueError):  # It may be None, broken or closed.
        sys.stderr.flush()
