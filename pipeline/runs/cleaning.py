"""Frees disk space: unused caches, stale temporary files and checkpoints, and named runs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vent.features.cache import is_cache_entry_in_use
from vent.pipeline.datasets.files import list_data_files, resolve_data_directory
from vent.pipeline.recipes.feature_sets import compute_feature_key
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.tasks.registry import TaskSource, find_task
from vent.pipeline.tasks.task import Task
from vent.runtime.display import Displayable, DisplayElement, TextTable, format_byte_count
from vent.runtime.errors import RunError
from vent.runtime.progress import log_info
from vent.storage.files import atomic_remove, get_size_in_bytes, remove_stale_temp_files
from vent.storage.locks import LockHeldError, acquire_file_lock
from vent.storage.store import flatten_to_list, unwrap_training_result
from vent.storage.usage_locks import acquire_exclusive_lock
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.tables import Table
from vent.tables.sequence_reader import LabelMode, read_sequences
from vent.tables.sequences import Sequences

# A cache entry is named by a fingerprint of 16 hex digits. Any other file belongs to the user.
FINGERPRINT_GLOB = "[0-9a-f]" * 16


@dataclass(frozen=True)
class RemovedEntry:
    """A file or directory that `clean` removes."""

    kind: str  # "run", "leftover", or the name of a cache directory, such as "features"
    path: Path
    size: int  # in bytes


@dataclass(frozen=True)
class CleaningResult(Displayable):
    removed: list[RemovedEntry]

    @property
    def freed(self) -> int:
        """The total size of `removed`, in bytes."""
        return sum(item.size for item in self.removed)

    def get_display_elements(self) -> list[DisplayElement]:
        if not self.removed:
            return ["There was nothing to remove."]
        rows = [[item.kind, format_byte_count(item.size), str(item.path)] for item in self.removed]
        return [
            TextTable(["removed", "size", "path"], rows),
            f"Freed {format_byte_count(self.freed)}.",
        ]


def clean(
    *runs: Run | str,
    confirm: Callable[[list[RemovedEntry]], bool] = lambda _: True,
    task: TaskSource = None,
    train: Table | None = None,
    test: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> CleaningResult:
    """Delete `runs`; without any, remove stale temporary files and unused caches.

    Args:
        runs: Runs, or their names, to delete permanently. With any, no cache is removed.
        confirm: Receives the runs to be deleted, and returns False to cancel the deletion.
        task: As in `cv`.
        train: The current training table, whose caches are retained.
        test: The current test table, whose caches are retained.
        data: The directory of the tables that are not passed. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        print(api.clean().freed, "bytes")
        api.clean("failed-idea")
    """
    workspace = Workspace.resolve(work)
    if runs:
        return CleaningResult(_remove_runs(flatten_to_list(runs), workspace, confirm))
    task = find_task(task)
    data_directory = resolve_data_directory(data)
    current_tables = _read_current_tables(task, train, test, data)
    removed = []
    if current_tables:
        removed += _remove_unused_caches(task, current_tables, workspace)
    else:
        log_info(f"There is no data in {data_directory} to identify unused caches, so all stay.")
    removed += _remove_temp_files(data_directory, workspace)
    removed += _remove_stale_checkpoints(workspace)
    return CleaningResult(removed)


def _read_current_tables(
    task: Task, train: Table | None, test: Table | None, data_directory: OptionalDirectory
) -> list[Sequences]:
    """Return the training and the test table, each if it is passed or is in `data_directory`."""
    tables: list[Sequences] = []
    for role, table in (("train", train), ("test", test)):
        if table is None:
            table = next(iter(list_data_files(task, data_directory, role)), None)
        if table is not None:
            table_schema = tables[0].table_schema if tables else task
            labels: LabelMode = "optional" if role == "train" else "ignored"
            tables.append(read_sequences(table_schema, table, labels))
    return tables


def _remove_unused_caches(
    task: Task, current_tables: list[Sequences], workspace: Workspace
) -> list[RemovedEntry]:
    """Remove the unlocked cache entries of other tables, and of user code that no run stores."""
    runs, _ = open_run_store(workspace).open_all()
    feature_keys = set()
    for run in runs:
        input_profile = {name: run.record.profile[name] for name in run.task.inputs}
        feature_keys.add(compute_feature_key(run.recipe, input_profile))
    unused_paths = [
        path
        for path in sorted(workspace.features.glob(FINGERPRINT_GLOB))
        if not is_cache_entry_in_use(path, current_tables, feature_keys)
    ]
    post_processor = task.post_processor_type()
    side_input_filenames = {post_processor.get_cache_filename(table) for table in current_tables}
    unused_paths += [
        path
        for path in sorted(workspace.side_inputs.glob(f"{FINGERPRINT_GLOB}.npz"))
        if path.name not in side_input_filenames
    ]
    removed = []
    for path in unused_paths:
        with contextlib.suppress(LockHeldError), acquire_file_lock(path, wait=False):
            removed.append(RemovedEntry(path.parent.name, path, atomic_remove(path)))
    return removed


def _remove_temp_files(data_directory: Path, workspace: Workspace) -> list[RemovedEntry]:
    """Remove terminated writers' temporary files from the data, work and current directories."""
    sizes = remove_stale_temp_files(data_directory)
    sizes |= workspace.remove_stale_temp_files()
    sizes |= remove_stale_temp_files(Path())
    return [RemovedEntry("leftover", path, size) for path, size in sizes.items()]


def _remove_stale_checkpoints(workspace: Workspace) -> list[RemovedEntry]:
    """Remove finished models' checkpoints, which remain if a process is killed after saving."""
    runs, _ = open_run_store(workspace).open_all()
    paths = [run.get_checkpoint_path(index) for run in runs for index in run.finished_models]
    return [RemovedEntry("leftover", path, atomic_remove(path)) for path in paths if path.exists()]


def _remove_runs(
    runs: Sequence[Run | str], workspace: Workspace, confirm: Callable[[list[RemovedEntry]], bool]
) -> list[RemovedEntry]:
    """Remove all of `runs` or none. They are not opened, so a corrupt run can be removed."""
    store = open_run_store(workspace)
    directories = sorted(
        {
            run.directory if isinstance(run, Run) else store.get_directory(run)
            for run in map(unwrap_training_result, runs)
        }
    )
    stored_runs, _ = store.open_all()
    _require_no_unfinished_dependents({directory.name for directory in directories}, stored_runs)
    removed = [
        RemovedEntry("run", directory, get_size_in_bytes(directory)) for directory in directories
    ]
    if not confirm(removed):
        return []
    with contextlib.ExitStack() as locks:
        for directory in directories:
            try:
                locks.enter_context(acquire_exclusive_lock(directory))
            except LockHeldError:
                raise RunError(
                    f"Another process is using run {directory.name}. Stop it first.",
                    run_name=directory.name,
                ) from None
        for directory in directories:
            atomic_remove(directory)
    return removed


def _require_no_unfinished_dependents(removed_names: set[str], stored_runs: list[Run]) -> None:
    """Raise `RunError` if a remaining, unfinished run has its parent or teacher removed."""
    for run in stored_runs:
        if run.name in removed_names or run.finished:
            continue
        for link in (run.record.parent, run.record.teacher):
            if link is not None and link.name in removed_names:
                raise RunError(
                    f"Run {run.name} is unfinished, and learns from {link.name}. Finish it "
                    "first, or delete both.",
                    run_name=run.name,
                )
