"""Diagnoses the environment, and estimates the duration of the default cross-validation."""

import os
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from vent.models.recipe import import_object
from vent.models.registry import get_default_preset
from vent.models.row_estimators.boosting import import_lightgbm
from vent.pipeline.datasets.dataset import read_task_table, require_scored_steps
from vent.pipeline.datasets.files import list_data_files
from vent.pipeline.evaluation.results import Result
from vent.pipeline.tasks.registry import TaskSource, find_task
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.folds import DEFAULT_FOLD_COUNT
from vent.runtime.deadline import Deadline
from vent.runtime.display import Displayable, DisplayElement, TextTable, format_byte_count
from vent.runtime.errors import VentError, format_command
from vent.runtime.hardware import diagnose_gpu, get_core_count, get_memory_limit
from vent.runtime.progress import format_duration, log_info
from vent.storage.store import get_library_versions
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.submissions.credentials import list_credential_sources
from vent.tables.sequences import Sequences

TRIAL_TIMEOUT_SECONDS = 50  # from the start of `doctor`, so that it returns within a minute


@dataclass(frozen=True)
class DataFile(Result):
    path: str
    sequences: int | None  # None if the file cannot be read


@dataclass(frozen=True)
class DurationEstimate(Result):
    """The estimated duration of `vent cv` with the default options."""

    preset: str
    sequences: int
    epochs: int
    seconds: float | None  # None if the trial timed out before it measured a training rate


@dataclass
class Diagnosis(Displayable):
    """The result of `doctor`. The field names are the JSON keys."""

    platform: str
    versions: dict[str, str]
    cores: int
    memory: int  # in bytes
    work: str
    cache: str
    credentials: list[str]  # the locations of the Kaggle credentials, never their values
    data: dict[str, DataFile | None] = field(default_factory=dict)  # by role: "train" and "test"
    backend: str | None = None  # None if Keras cannot be imported
    devices: list[str] = field(default_factory=list)
    accelerated: bool = False
    estimate: DurationEstimate | None = None
    problems: list[str] = field(default_factory=list)

    def get_display_elements(self) -> list[DisplayElement]:
        directories = self.work
        if self.cache != self.work:
            directories += f", caches in {self.cache}"
        rows = {
            "Libraries": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
            "Backend": self.backend or "does not load",
            "Devices": ", ".join(self.devices) or "-",
            "Cores": str(self.cores),
            "Memory": format_byte_count(self.memory),
            "Training data": _format_data_file(self.data["train"]),
            "Test data": _format_data_file(self.data["test"]),
            "Work directory": directories,
            "Kaggle credentials": ", ".join(self.credentials) or "not found",
        }
        if self.estimate is not None:
            rows["vent cv"] = _format_estimate(self.estimate, self.data["train"])
        table = TextTable(["Platform", self.platform], list(rows.items()))
        return [table, *(self.problems or ["Found no problem."])]


def doctor(
    *,
    trial: bool = True,
    task: TaskSource = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Diagnosis:
    """Return the detected versions, devices, data files and credentials. It writes nothing.

    Args:
        trial: Whether to train for some seconds, to estimate the duration of the default `cv`.
            Without training data, a built-in task simulates data of its competition's size.
        task: As in `cv`.
        data: The directory of train.csv and test.csv. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        api.doctor().estimate.seconds
    """
    deadline = Deadline(TRIAL_TIMEOUT_SECONDS)
    task = find_task(task)
    workspace = Workspace.resolve(work)
    cache_directory = workspace.features.parent
    diagnosis = Diagnosis(
        platform=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        versions=get_library_versions(),
        cores=get_core_count(),
        memory=get_memory_limit(),
        work=str(workspace.directory),
        cache=str(cache_directory),
        credentials=list_credential_sources(),
    )
    train = _check_data_file(diagnosis, task, data, "train")
    decided_task = cast(Task, train.table_schema) if train else task
    test = _check_data_file(diagnosis, decided_task, data, "test")
    for directory in dict.fromkeys([workspace.directory, cache_directory]):
        if not _is_writable(directory):
            diagnosis.problems.append(f"vent cannot write to {directory}. Use another directory.")
    _check_backend(diagnosis)
    try:
        import_lightgbm()
    except VentError as error:
        diagnosis.problems.append(str(error))
    has_trial_data = train is not None or bool(task.simulator)
    if trial and diagnosis.backend is not None and has_trial_data:
        try:
            diagnosis.estimate = _estimate_duration(
                task, train, test, diagnosis.accelerated, deadline
            )
        except (VentError, MemoryError) as error:
            diagnosis.problems.append(f"The trial failed. {str(error) or 'It ran out of memory.'}")
    return diagnosis


def _check_data_file(
    diagnosis: Diagnosis, task: Task, data_directory: OptionalDirectory, role: str
) -> Sequences | None:
    """Record the file of `role` in `diagnosis`, and return its table if it is valid."""
    diagnosis.data[role] = None
    try:
        paths = list_data_files(task, data_directory, role)
        if not paths:
            return None
        diagnosis.data[role] = DataFile(task, str(paths[0]), None)
        table = read_task_table(task, paths[0], "required" if role == "train" else "ignored")
        require_scored_steps(table)
    except VentError as error:
        diagnosis.problems.append(str(error))
        return None
    diagnosis.data[role] = DataFile(task, str(paths[0]), len(table))
    return table


def _check_backend(diagnosis: Diagnosis) -> None:
    """Record the Keras backend and its devices in `diagnosis`, or the failure to import it."""
    try:
        from vent.models import backend, devices
    except (VentError, ImportError) as error:
        diagnosis.problems.append(f"Keras does not load. {error}")
        return
    backend_name = backend.keras.backend.backend()
    diagnosis.backend = backend_name
    diagnosis.accelerated = backend.IS_ACCELERATED
    diagnosis.devices = [
        f"{device.name} ({device.model})" if diagnosis.accelerated else device.name
        for device in devices.list_devices()
    ]
    gpu_problem = diagnose_gpu(backend_name, accelerated=diagnosis.accelerated)
    if gpu_problem:
        diagnosis.problems.append(gpu_problem)


def _is_writable(directory: Path) -> bool:
    """Return whether `directory` is writable or can be created."""
    candidates = (directory, *directory.absolute().parents)
    nearest_existing = next(path for path in candidates if os.path.lexists(path))
    return nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)


def _estimate_duration(
    task: Task,
    train: Sequences | None,
    test: Sequences | None,
    is_accelerated: bool,
    deadline: Deadline,
) -> DurationEstimate:
    """Time a short training on `train`, or on simulated data if it is None, and extrapolate."""
    from vent.pipeline.training.time_estimate import estimate_cv_seconds

    log_info(f"Timing a short trial of {format_command('cv')}.")
    preset = get_default_preset(is_accelerated)
    if train is None:
        simulate_workload = import_object(task.simulator)
        train, recipe, train_sequence_count, test_sequence_count = simulate_workload(preset)
    else:
        recipe = task.build_preset(preset, train)
        train_sequence_count = len(train)
        test_sequence_count = 0
    mean_length = train.starts[-1] / len(train)
    train_row_count = round(train_sequence_count * mean_length)
    test_row_count = int(test.starts[-1]) if test else round(test_sequence_count * mean_length)
    seconds = estimate_cv_seconds(task, recipe, train, train_row_count, test_row_count, deadline)
    return DurationEstimate(task, preset, train_sequence_count, recipe.epoch_count, seconds)


def _format_data_file(data_file: DataFile | None) -> str:
    if data_file is None:
        return "not found"
    if data_file.sequences is None:
        return f"{data_file.path}: unusable"
    return f"{data_file.path}: {data_file.sequences:,} {data_file.task.noun}s"


def _format_estimate(estimate: DurationEstimate, train_file: DataFile | None) -> str:
    duration = "too slow to time"
    if estimate.seconds:
        duration = f"about {format_duration(estimate.seconds)}"
    noun = f"{estimate.task.noun}s"
    if train_file is None or not train_file.sequences:
        noun = f"simulated {noun}"
    return (
        f"{duration} for preset {estimate.preset}: {DEFAULT_FOLD_COUNT} folds of "
        f"{estimate.epochs} epochs on {estimate.sequences:,} {noun}"
    )
