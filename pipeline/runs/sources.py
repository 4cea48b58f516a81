"""What a run learns from besides its training table: other runs, and extra labels."""

from pathlib import Path

import numpy as np

from vent.models.estimator import ModelSpec
from vent.models.registry import get_estimator_type
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.prediction.loaded_models import LoadedModels
from vent.pipeline.runs.constraints import describe_task_violation
from vent.pipeline.runs.options import RunOptions
from vent.pipeline.runs.record import RunLink
from vent.pipeline.runs.run import Run
from vent.pipeline.validation.folds import Folds
from vent.runtime.errors import DataError, FoldError, RunError, format_option
from vent.storage.store import validate_name
from vent.tables.sequences import Sequences


def open_linked_run(run: Run, link: RunLink | None, trust_code: bool) -> Run | None:
    """Return the parent or the teacher of `run`, given its link to it."""
    if link is None:
        return None
    directory = run.directory.with_name(validate_name(link.name))
    linked_run = Run.open(directory) if directory.is_dir() else None
    if linked_run is None or linked_run.record.key != link.key:
        raise RunError(
            f"Run {run.name} needs the run that was called {link.name} when it was started. "
            f"Restore that run, or choose another {format_option('--name')}.",
            run_name=link.name,
        )
    return linked_run.with_trust(trust_code)


def read_extra_table(
    options: RunOptions, data: Dataset, stored_run: Run | None, *, other_columns: bool
) -> Sequences | None:
    """Return the extra sequences of the options, or else of the stored run or of the template."""
    table = options.extra
    template = options.template if table is None and stored_run is None else None
    template_link = template.record.extra if template else None
    stored_link = stored_run.record.extra if stored_run else None
    if table is None and stored_link and Path(stored_link.source).exists():
        table = Path(stored_link.source)
    if template and template_link:
        table = Path(template_link.source)
        if not table.exists():
            raise DataError(
                f"Run {template.name} learned from extra labels in {table}, which does not exist. "
                f"Pass those labels again as {format_option('--extra')}.",
                source=str(table),
            )
    if table is None:
        return None
    extra = data.read_table(table, "partial", other_columns=other_columns)
    if (
        template
        and template_link
        and template.compute_table_fingerprint(extra) != template_link.fingerprint
    ):
        raise DataError(
            f"{table} has changed since run {template.name} learned from it. Restore it, or pass "
            f"the labels to train with as {format_option('--extra')}.",
            source=extra.source,
        )
    if np.isnan(extra.labels).all():
        raise DataError(
            f"Cannot use {extra.source}: no scored step has a label.", source=extra.source
        )
    return extra


def validate_source_run(source: Run, data: Dataset, *, is_teacher: bool, holds_out: bool) -> None:
    """Raise if a new run cannot learn from `source`. `holds_out` is true of cross-validation."""
    if source.is_imported or holds_out:
        source.require_models()
    if source.task.name != data.task.name or source.task.outputs != data.task.outputs:
        raise RunError(f"Run {source.name} was trained for another task.", run_name=source.name)
    if source.task.classes != data.task.classes:
        raise RunError(
            f"Run {source.name} has other classes than {data.train.source}.", run_name=source.name
        )
    violation = describe_task_violation(source, data.task)
    if violation and (holds_out or is_teacher):
        raise RunError(f"Cannot learn from run {source.name}: {violation}.", run_name=source.name)
    if holds_out and source.record.kind != "cv":
        raise _make_leak_error(source, "it was trained on all the data")
    if holds_out and not source.is_trained_on(data.train):
        raise _make_leak_error(source, "it was trained on other data, so its folds differ")


def validate_source_folds(source: Run, train: Sequences, folds: Folds, gap: int) -> None:
    """Raise unless each model of `source` excluded all that the same fold of `folds` excludes."""
    if not np.array_equal(folds.get_step_folds(train), source.folds.get_step_folds(train)):
        raise _make_leak_error(source, "its folds are not the same as these")
    if source.record.is_forward and (source.record.validation_gap or 0) < gap:
        raise _make_leak_error(source, f"its validation_gap is under this run's {gap}")
    if set(map(tuple, folds.barred.tolist())) - set(map(tuple, source.folds.barred.tolist())):
        raise _make_leak_error(source, f"its folds split copies of a {train.table_schema.noun}")


def validate_parent_weights(parent: Run, spec: ModelSpec, feature_names: list[str]) -> None:
    """Raise unless a model of `spec` can load the weights of `parent`."""
    terms = parent.task.side_input_terms
    reason = None
    if parent.recipe.estimator_name != spec.recipe.estimator_name:
        reason = "it has another kind of model"
    elif not get_estimator_type(spec.recipe).supports_initial_weights:
        reason = "this kind of model cannot start from other weights"
    elif feature_names != parent.record.schema.names:
        reason = "it has other features than these"
    elif terms and parent.recipe.has_second_stage != spec.recipe.has_second_stage:
        verb = "takes" if parent.recipe.has_second_stage else "does not take"
        reason = f"unlike this one, it {verb} {terms.noun}"
    if reason:
        raise RunError(f"Cannot start from run {parent.name}: {reason}.", run_name=parent.name)
    LoadedModels(parent, [0], spec)


def _make_leak_error(source: Run, reason: str) -> FoldError:
    return FoldError(
        f"Cannot learn from run {source.name}: {reason}, and a model would be scored on labels "
        "that it has learned."
    )
