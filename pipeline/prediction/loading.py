"""Opens the predictor of a run, or a saved predictor."""

import copy
import os
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vent.pipeline.prediction.predictor import (
    PREDICTOR_FILENAME,
    PREDICTOR_FORMAT,
    SAVED_FIELD_TYPES,
    STORED_KEYS,
    Predictor,
    list_predictor_files,
)
from vent.pipeline.prediction.predictor_metric import apply_current_metric, apply_saved_metric
from vent.pipeline.project import Project
from vent.pipeline.runs.record import FIRST_TASK_FORMAT, FORMAT_VERSION, RECORD_FILENAME
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.tasks.registry import get_default_task
from vent.runtime.errors import ArgumentError, CorruptionError, VentError, format_option
from vent.runtime.progress import log_info
from vent.storage.records import (
    check_uncompressed_size,
    explain_read_errors,
    read_record,
    validate_relative_path,
)
from vent.storage.store import NAME_PATTERN, unwrap_training_result, validate_name
from vent.storage.workspace import OptionalDirectory, Workspace


def open_predictor(
    source: Run | Path | str,
    trust_code: bool,
    data_directory: OptionalDirectory,
    workspace: Workspace,
    use_side_input: bool = True,
) -> Predictor:
    """Return the predictor of a run, a run's name or directory, or a saved predictor's path.

    It needs no task file, although a run of classes follows the metric of one. It reads
    `data_directory` only if the run's training table was never
    prepared by the post-processor.
    """
    store = open_run_store(workspace)
    source = unwrap_training_result(source)
    if not isinstance(source, Run | os.PathLike | str):
        raise ArgumentError(
            "`source` must be a run, its name, its directory or a saved predictor; "
            f"got {source!r:.80}.",
            argument="source",
        )
    is_name = isinstance(source, str) and bool(NAME_PATTERN.fullmatch(source))
    if isinstance(source, Run) or (
        is_name and (store.contains(source) or not Path(source).exists())
    ):
        run = apply_current_metric(store.open(source))
        predictor = _create_run_predictor(run, data_directory, workspace, use_side_input)
    else:
        path = Path(source).expanduser()
        if path.is_file():
            predictor = _load_saved_predictor(path, workspace)
        elif (path / RECORD_FILENAME).exists():
            run = apply_current_metric(Run.open(path.resolve()))
            predictor = _create_run_predictor(run, data_directory, workspace, use_side_input)
        else:
            raise ArgumentError(
                f"{source} is neither a run's directory nor a saved predictor. Check the path.",
                argument="source",
            )
    return replace(predictor, runs=[run.with_trust(trust_code) for run in predictor.runs])


def _create_run_predictor(
    run: Run, data_directory: OptionalDirectory, workspace: Workspace, use_side_input: bool
) -> Predictor:
    run.require_models()
    post_processor = run.record.post_processor
    terms = run.task.side_input_terms
    if terms and use_side_input and post_processor.has_training_side_input is None:
        dataset = Project(run.task, workspace, data_directory).find_dataset(run)
        if dataset is not None:
            post_processor = dataset.post_processor
        else:
            log_info(
                f"The training data of {run.name} is not available, so the {terms.noun} are used "
                f"without validation against it. {format_option(terms.disabling_option)} "
                "disables them."
            )
    return Predictor.from_run(run, post_processor, use_side_input=True, workspace=workspace)


class _ArchiveExtractor:
    """Extracts individual members of a saved predictor, up to a limit on their total size."""

    def __init__(self, archive: zipfile.ZipFile, output_directory: Path) -> None:
        self._archive = archive
        self._output_directory = output_directory
        self._extracted_names: set[str] = set()

    def extract_member(self, member_name: str) -> Path:
        """Return the path of the extracted file."""
        self._extracted_names.add(validate_relative_path(member_name))
        check_uncompressed_size(self._archive, list(self._extracted_names))
        output_path = self._output_directory / member_name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._archive.open(member_name) as member, output_path.open("wb") as output_file:
                shutil.copyfileobj(member, output_file)
        except OSError as error:
            error.filename = error.filename or str(output_path)
            raise
        return output_path

    def extract_run(self, run_name: str) -> Run:
        """Extract a run's record and the files that it references, and return the opened run."""
        prefix = f"runs/{validate_name(run_name)}"

        def read_code_file(relative_path: str) -> bytes:
            return self.extract_member(f"{prefix}/{relative_path}").read_bytes()

        run_directory = self.extract_member(f"{prefix}/{RECORD_FILENAME}").parent
        code_origin = f"{prefix}/code of the zip {self._archive.filename}"
        run = Run.open(run_directory, read_code_file, code_origin)
        for relative_path in list_predictor_files(run):
            self.extract_member(f"{prefix}/{relative_path}")
        return run


def _load_saved_predictor(path: Path, workspace: Workspace) -> Predictor:
    """Return the predictor in the zip at `path`. Members that no record references are ignored."""
    if not PREDICTOR_FORMAT.recognize_file(path):
        raise CorruptionError(
            f"{path} is not a complete saved predictor. `vent ensemble --save FILE` writes one.",
            path=path,
        )
    temp_directory = tempfile.TemporaryDirectory(prefix="vent-", ignore_cleanup_errors=True)
    recovery_hint = "Copy it again, or save it again with `vent ensemble --save`."
    with explain_read_errors(path, recovery_hint), zipfile.ZipFile(path) as archive:
        extractor = _ArchiveExtractor(archive, Path(temp_directory.name))
        try:
            record = _read_predictor_record(extractor.extract_member(PREDICTOR_FILENAME))
            run_names = msgspec.convert(record["runs"], list[str])
            runs = [extractor.extract_run(name) for name in run_names]
        except VentError as error:
            raise _replace_temp_directory(error, temp_directory.name, path) from None
        saved_fields: dict[str, Any] = {
            name: msgspec.convert(record[STORED_KEYS.get(name, name)], field_type)
            for name, field_type in SAVED_FIELD_TYPES.items()
        }
        _validate_weights(saved_fields["weights"], len(runs))
        post_processor = msgspec.convert(record["post_processor"], runs[0].task.post_processor_type)
        return Predictor(
            apply_saved_metric(runs, record.get("metric")),
            post_processor=post_processor,
            workspace=workspace,
            temp_directory=temp_directory,
            **saved_fields,
        )


def _read_predictor_record(path: Path) -> dict[str, Any]:
    record = read_record(path, FORMAT_VERSION)
    if record["format"] >= FIRST_TASK_FORMAT:
        return record
    legacy_formats = get_default_task().legacy_formats
    return legacy_formats.upgrade_predictor(record) if legacy_formats else record


def _validate_weights(weights: list[float] | None, run_count: int) -> None:
    """Raise ValueError unless each run has a nonnegative weight, with a finite positive sum."""
    values = np.ones(run_count) if weights is None else np.array(weights)
    if len(values) != run_count or not (0 < values.sum() < np.inf and values.min() >= 0):
        raise ValueError(f"`weights` {weights} are invalid for {run_count} runs")


def _replace_temp_directory(error: VentError, temp_directory: str, archive_path: Path) -> VentError:
    """Return a copy of `error` that names `archive_path` instead of the extraction directory."""
    new_error = copy.copy(error)
    new_error.args = (error.args[0].replace(temp_directory, str(archive_path)),)
    if isinstance(new_error, CorruptionError):
        new_error.path = archive_path
    return new_error
