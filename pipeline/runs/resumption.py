"""Checks that a stored run agrees with the options and the data that resume it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.runs.creation import adapt_recipe
from vent.pipeline.runs.options import RunOptions
from vent.pipeline.runs.record import RunLink
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.validation.fold_table import read_folds
from vent.runtime.errors import RunMismatchError, format_command, format_option
from vent.runtime.settings import get_setting_values
from vent.tables.sequences import Sequences

OMIT_REMEDY, RESTORE_REMEDY = "Omit that to resume it", "Restore that to resume it"


def validate_resumption(
    run: Run, options: RunOptions, data: Dataset, extra: Sequences | None
) -> None:
    """Raise `RunMismatchError` if the options or the data contradict the run."""
    record, train = run.record, data.train
    name_option = format_option("--name")
    if record.kind != options.kind:
        raise RunMismatchError(
            f"Run {run.name} belongs to {format_command(record.kind)}. Choose another "
            f"{name_option}.",
            run_name=run.name,
            fields=["kind"],
        )
    fingerprint = record.data_fingerprint if run.is_trained_on(train) else train.fingerprint
    open_run_store(data.workspace).check_resumable(
        run,
        fingerprint,
        f"other training data than {train.source}",
        _get_requested_settings(run, options, data),
    )
    for field, description, remedy in _iter_mismatches(run, options, data, extra):
        raise RunMismatchError(
            f"Run {run.name} was started {description}. {remedy}, or choose another {name_option}.",
            run_name=run.name,
            fields=[field],
        )
    run.require_same_network_version()


def trust_passed_code(run: Run, options: RunOptions) -> Run:
    """Return the run with the code trusted that the user has passed again, or has said to trust.

    The trust is also stored for later commands.
    """
    stored_code = run.recipe.code
    run = run.with_trust(options.trust_code)
    inherited_code = {
        label: code
        for source in options.source_runs
        for label, code in source.recipe.code.items()
        if code.is_explicitly_trusted
    }
    passed_code = {
        label: code
        for label, code in (inherited_code | options.settings["code"]).items()
        if label in stored_code and code.identity == stored_code[label].identity
    }
    code_to_train = run.recipe.code if options.trust_code and not run.finished else {}
    for label, code in (code_to_train | passed_code).items():
        code.mark_trusted(stored_code[label])
    return run.with_recipe(replace(run.recipe, code=run.recipe.code | passed_code))


def _get_requested_settings(run: Run, options: RunOptions, data: Dataset) -> dict[str, object]:
    record, task = run.record, data.task
    requested: dict[str, object] = {
        options.model_count_argument: options.model_count,
        "seed": options.seed,
    }
    if options.has_recipe_file and not (record.parent or record.teacher or options.template):
        preset_recipe = task.build_preset(record.preset, data.train)
        recipe = adapt_recipe(data, task.apply_settings(preset_recipe, options.settings))
        values = get_setting_values(recipe)
        requested |= {key: value for key, value in values.items() if key in record.changes}
    requested |= {key: value for key, value in options.settings.items() if key != "code"}
    if data.train.side_input is None:  # The second stage's setting has no effect on such data.
        requested.pop(run.recipe.second_stage_setting, None)
    return requested


def _iter_mismatches(
    run: Run, options: RunOptions, data: Dataset, extra: Sequences | None
) -> Iterator[tuple[str, str, str]]:
    """Yield the field, a description and the remedy of each difference from the run's start."""
    record, train = run.record, data.train
    if run.task != data.task:
        yield "task", "with another task", RESTORE_REMEDY
    if record.columns_fingerprint not in (None, run.compute_table_fingerprint(train)):
        yield "data", f"when {train.source} had other values in the columns it uses", RESTORE_REMEDY
    edited_labels = [
        label
        for label, code in options.settings["code"].items()
        if run.recipe.code[label].identity != code.identity
    ]
    if edited_labels:
        yield "code", f"with other source of {', '.join(edited_labels)}", OMIT_REMEDY
    if options.folds_from is not None:
        requested_folds = read_folds(options.folds_from, train)
        if not np.array_equal(requested_folds, run.folds.fold):
            option = format_option("--folds-from")
            yield "folds_from", f"with other folds than those of {option}", OMIT_REMEDY
    extra_option = format_option("--extra")
    if extra and not record.extra:
        yield "extra", f"without {extra_option}", OMIT_REMEDY
    if record.extra and (
        not extra or run.compute_table_fingerprint(extra) != record.extra.fingerprint
    ):
        yield "extra", f"with {extra_option} {record.extra.source}, as it was", RESTORE_REMEDY
    if _is_other_run(options.parent, record.parent):
        yield "start_from", f"without that run as {format_option('--from')}", OMIT_REMEDY
    if _is_other_run(options.teacher, record.teacher):
        yield "pseudo_labels", f"without those {format_option('--pseudo-labels')}", OMIT_REMEDY
    terms = data.task.side_input_terms
    if terms and run.recipe.has_second_stage and train.side_input is None:
        remedy = f"Omit {format_option(terms.disabling_option)} to resume it"
        if data.use_side_input:
            remedy = RESTORE_REMEDY
        yield "side_input", f"with the {terms.noun} as inputs", remedy


def _is_other_run(requested: Run | None, link: RunLink | None) -> bool:
    return requested is not None and (link is None or link.key != requested.record.key)
