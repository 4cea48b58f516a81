"""Determines which stored runs can be scored and blended for the current task and tables."""

from collections.abc import Sequence

from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.prediction.prediction_cache import list_unpredicted_models
from vent.pipeline.runs.constraints import describe_task_violation
from vent.pipeline.runs.run import Run
from vent.pipeline.validation.distribution_shift import Shift, find_shift, require_same_units
from vent.pipeline.validation.schemes import describe_scheme_mismatch
from vent.runtime.errors import RunError, format_option
from vent.runtime.progress import log_info
from vent.tables.sequences import Sequences

# If the majority of the test table is shifted, an out-of-fold score cannot rank a run for it.
MAX_RANKABLE_SHIFT_FRACTION = 0.5


def screen_runs(
    dataset: Dataset, runs: Sequence[Run], are_named: bool, trust_units: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return, by run name, the reasons for exclusion and the caveats that invalidate a score.

    With `are_named`, no run is excluded, and an unusable one raises an error.
    """
    exclusions: dict[str, str] = {}
    if are_named:
        _validate_named_runs(dataset, runs)
    else:
        exclusions = _find_ineligible_runs(dataset, runs)
    eligible_runs = [run for run in runs if run.name not in exclusions]
    if dataset.test is None or not eligible_runs:
        return exclusions, {}

    shifts = _find_shifts(dataset, dataset.test, eligible_runs)
    caveats = {name: shift.reason for name, shift in shifts.items()}
    unrankable_reasons = {
        name: shift.reason
        for name, shift in shifts.items()
        if shift.fraction > MAX_RANKABLE_SHIFT_FRACTION
    }
    scored_runs = [run for run in eligible_runs if run.has_score]
    for run in scored_runs:
        scheme_problem = describe_scheme_mismatch(
            run.folds.scheme, run.folds.count, dataset.train, dataset.test
        )
        if scheme_problem:
            unrankable_reasons[run.name] = scheme_problem
            caveats.setdefault(run.name, f"for run {run.name}, {scheme_problem}")
    if not are_named:
        unit_reasons = {
            name: shift.reason for name, shift in shifts.items() if shift.suggests_other_units
        }
        if any(run.name not in unrankable_reasons for run in scored_runs):
            exclusions |= unrankable_reasons
        elif len(unit_reasons) < len(eligible_runs) and not trust_units:
            exclusions |= unit_reasons
    for name, shift in shifts.items():
        if name not in exclusions:
            require_same_units(shift, dataset.test, trust_units)
    return exclusions, caveats


def require_usable(run: Run, dataset: Dataset) -> None:
    """Raise RunError unless `run` can be scored and blended on `dataset`."""
    run.require_finished()
    reason = _describe_incompatibility(run, dataset)
    if reason:
        raise RunError(f"Cannot use run {run.name}: {reason}.", run_name=run.name)


def _validate_named_runs(dataset: Dataset, runs: Sequence[Run]) -> None:
    """Raise RunError for an unusable run. A violation of the task is only logged."""
    for run in runs:
        require_usable(run, dataset)
        violation = describe_task_violation(run, dataset.task)
        if violation:
            log_info(f"Using run {run.name} because it is named, although {violation}.")


def _find_ineligible_runs(dataset: Dataset, runs: Sequence[Run]) -> dict[str, str]:
    """Return the reason for each run that violates the task or is unusable, by run name."""
    reasons = {}
    for run in runs:
        reason = None
        # The task is checked first, as a run that violates it may read columns that are not loaded.
        if run.is_trained_on(dataset.train):
            reason = describe_task_violation(run, dataset.task)
        if reason is None:
            reason = _describe_incompatibility(run, dataset)
        if reason:
            reasons[run.name] = reason
    return reasons


def _find_shifts(dataset: Dataset, test: Sequences, runs: Sequence[Run]) -> dict[str, Shift]:
    """Return, by run name, the distribution shift of `test` in that run's columns, if any."""
    shifts_by_columns = {
        columns: find_shift(dataset.task, dataset.build_profile(columns), dataset.clock, test)
        for columns in {tuple(run.record.columns) for run in runs}
    }
    shifts = {run.name: shifts_by_columns[tuple(run.record.columns)] for run in runs}
    return {name: shift for name, shift in shifts.items() if shift}


def _describe_incompatibility(run: Run, dataset: Dataset) -> str | None:
    """Return the reason that `run` cannot be scored and blended on `dataset`, or None."""
    train, test = dataset.train, dataset.test
    if not run.is_trained_on(train):
        if run.task != dataset.task:
            return "it was trained for another task, or before the task was changed"
        return f"it was trained on other data than {train.source}"
    if run.record.columns_fingerprint not in (None, run.compute_table_fingerprint(train)):
        return f"it was trained when {train.source} had other values in the columns it uses"
    if not run.finished:
        return f"it is {run.state}"
    terms = dataset.task.side_input_terms
    has_embedded_side_input = "oof" in run.record.provenance.side_input_embedded_in
    if terms and has_embedded_side_input and not dataset.use_side_input:
        option = format_option(terms.disabling_option)
        return f"it was imported with the {terms.noun} written in, which {option} rules out"
    if not test or not list_unpredicted_models(run, test):
        return None
    if run.is_imported:
        return f"it was imported without predictions of {test.source}"
    if not all(code.is_trusted for code in run.recipe.code.values()):
        option = format_option("--trust-code")
        return f"predicting {test.source} would run its code, which needs {option}"
    return run.describe_missing_columns(test)
