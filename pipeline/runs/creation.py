"""Creates the run that a user's options specify."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from vent.features.cache import load_or_build_features
from vent.features.feature_set import conform_to_schema, select_probe
from vent.features.feature_table import Features
from vent.features.profile import Profile
from vent.models.keras_estimator.recipe import NETWORK_VERSION
from vent.models.recipe import Recipe
from vent.models.registry import DEFAULT_ESTIMATOR, get_default_preset, get_estimator_type
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.datasets.simulated import is_simulated
from vent.pipeline.recipes.feature_sets import build_feature_set
from vent.pipeline.runs.options import RunOptions
from vent.pipeline.runs.probe import serialize_probe
from vent.pipeline.runs.record import ExtraTableLink, Provenance, RunLink, RunRecord
from vent.pipeline.runs.run import (
    PROBE_FILENAME,
    Run,
    open_run_store,
    serialize_new_run,
)
from vent.pipeline.runs.sources import (
    validate_parent_weights,
    validate_source_folds,
    validate_source_run,
)
from vent.pipeline.validation.distribution_shift import find_shift, require_same_units
from vent.pipeline.validation.fold_table import read_folds
from vent.pipeline.validation.folds import DEFAULT_FOLD_COUNT, Folds, build_empty_folds
from vent.pipeline.validation.splitting import (
    build_custom_folds,
    exclude_duplicates,
    exclude_extra_duplicates,
    get_validation_gap,
    require_training_labels,
    split_table,
)
from vent.runtime.errors import ArgumentError, FoldError, format_option
from vent.runtime.settings import diff_settings, validate_int
from vent.storage.fingerprints import compute_checksum, compute_fingerprint
from vent.tables.sequences import Sequences


def open_or_create_run(
    options: RunOptions,
    data: Dataset,
    extra: Sequences | None,
    selected_fold: int | None,
    is_accelerated: Callable[[], bool],
) -> tuple[Run, Features]:
    """Store a run that passes every check before training. Return it and its training features.

    A run's default name derives from its identity, so the run may already be stored.
    """
    task, train, parent = data.task, data.train, options.parent
    for source in options.source_runs:
        validate_source_run(
            source, data, is_teacher=source is options.teacher, holds_out=options.kind == "cv"
        )
    preset, recipe, changes = _build_recipe(options, data, is_accelerated)
    gap = get_validation_gap(task, recipe)
    folds = _build_folds(options, data, gap, extra)
    if extra:
        folds = exclude_extra_duplicates(folds, train, extra)
    require_training_labels(folds, train, extra)
    model_count = folds.count or options.model_count or DEFAULT_FOLD_COUNT
    if folds.scheme == "forward":
        model_count += 1
    if selected_fold is not None:
        validate_int("fold", selected_fold, 0, model_count - 1)

    feature_set = build_feature_set(task, recipe, data.profile)
    features = load_or_build_features(train, feature_set, None, data.workspace.features)
    if extra:  # An error in these features must also precede the run's creation.
        load_or_build_features(extra, feature_set, features.schema, data.workspace.features)
    scaling = parent.load_scaling() if parent else None
    if scaling is None:
        scaling = features.scaling
    spec = task.build_model_spec(recipe, scaling, len(features.target_names), model_count)
    estimator = get_estimator_type(recipe)(spec)
    recipe = estimator.validate_recipe(task.build_batches(recipe, features, train))
    if parent:
        validate_parent_weights(parent, replace(spec, recipe=recipe), features.names)

    probe = select_probe(train)
    probe_features = feature_set.compute_features(probe, {})
    probe_features = conform_to_schema(probe_features, features.schema, probe, {})
    columns = list(task.inputs)
    if recipe.code or recipe.drop:
        columns = list(feature_set.list_input_columns(train))
    used_profile = data.build_profile(columns)
    visible_columns = train.columns if recipe.code else None
    hashed_columns = visible_columns or columns
    links = _build_links(options, data, extra, used_profile, hashed_columns)
    link_identities = [None if link is None else _get_link_identity(link) for link in links]
    extra_link, parent_link, teacher_link = links
    identity = model_count, link_identities, _summarize_features(probe_features)

    record = RunRecord(
        kind=options.kind,
        key=compute_run_key(data, recipe, folds, options.seed, hashed_columns, *identity),
        task=task,
        preset=preset,
        recipe=recipe,
        changes=changes,
        post_processor=data.post_processor,
        models=model_count,
        seed=options.seed or 0,
        data_fingerprint=train.fingerprint,
        sequences=len(train),
        provenance=_build_provenance(options, data, has_extra=bool(extra)),
        validation_gap=gap if folds.scheme == "forward" else None,
        profile=data.profile | used_profile,
        clock=data.clock,
        columns=columns,
        visible_columns=visible_columns,
        columns_fingerprint=train.extend_fingerprint(hashed_columns),
        rmse_fingerprint=train.rmse_fingerprint,
        schema=features.schema,
        targets=len(features.target_names),
        scaling=scaling.tolist(),
        has_probe=recipe.features != Recipe.features,
        extra=extra_link,
        parent=parent_link,
        teacher=teacher_link,
    )
    files = serialize_new_run(record, folds)
    if record.has_probe:
        files[PROBE_FILENAME] = serialize_probe(probe, probe_features)
    run = open_run_store(data.workspace).create(options.name or record.default_name, files)
    return run, features


def adapt_recipe(data: Dataset, recipe: Recipe) -> Recipe:
    """Return the recipe, without its second stage if the training table has no side input."""
    data.post_processor.validate_recipe(recipe)
    return recipe.without_second_stage() if data.train.side_input is None else recipe


def compute_run_key(
    data: Dataset,
    recipe: Recipe,
    folds: Folds,
    seed: int | None,
    columns: list[str],
    *other_identity: object,
) -> str:
    """Return the hash that identifies a run or a study."""
    train = data.train
    configuration = [data.task.to_record(), recipe.get_identity(), NETWORK_VERSION, seed or 0]
    if recipe.estimator_name != DEFAULT_ESTIMATOR.recipe_type.estimator_name:
        configuration.append(recipe.estimator_name)
    weights = False if train.weights is None else compute_checksum(train.weights)
    data_fingerprint = train.extend_fingerprint(columns)
    return compute_fingerprint(
        data_fingerprint, weights, folds.fingerprint, configuration, other_identity
    )


def _get_link_identity(link: ExtraTableLink | RunLink) -> tuple[object, ...]:
    """Return the fields of `link` except the first, which is a path or a run's name."""
    return msgspec.structs.astuple(link)[1:]


def _summarize_features(features: Mapping[str, np.ndarray]) -> list[str]:
    """Return a weighted mean of each feature, to four digits so that rounding cannot change it."""
    summaries = []
    for values in features.values():
        mean = np.average(np.abs(values, dtype=float), weights=np.linspace(1, 2, len(values)))
        summaries.append(f"{mean:.4g}")
    return summaries


def _build_recipe(
    options: RunOptions, data: Dataset, is_accelerated: Callable[[], bool]
) -> tuple[str, Recipe, dict[str, Any]]:
    """Return the preset name, the recipe, and the settings in which it differs from the preset."""
    source = next(iter(options.source_runs), None)
    preset = options.settings.get("preset")
    if not preset:
        preset = source.record.preset if source else get_default_preset(is_accelerated())
    preset_recipe = data.task.build_preset(preset, data.train)
    base = source.recipe if source and source.record.preset == preset else preset_recipe
    recipe = adapt_recipe(data, data.task.apply_settings(base, options.settings))
    return preset, recipe, diff_settings(recipe, preset_recipe)


def _build_provenance(options: RunOptions, data: Dataset, *, has_extra: bool) -> Provenance:
    sources = [run.record.provenance for run in options.source_runs]
    label_sources = [run.record.provenance for run in (options.parent, options.teacher) if run]
    is_input_simulated = data.is_simulated or is_simulated(options.extra)
    return Provenance(
        is_simulated=is_input_simulated or any(source.is_simulated for source in sources),
        has_extra_labels=has_extra or any(source.has_extra_labels for source in label_sources),
    )


def _build_links(
    options: RunOptions,
    data: Dataset,
    extra: Sequences | None,
    used_profile: Profile,
    hashed_columns: list[str],
) -> tuple[ExtraTableLink | None, RunLink | None, RunLink | None]:
    """Return the records of the extra table, the parent and the teacher, with tables validated."""

    def compute_validated_fingerprint(table: Sequences) -> str:
        shift = find_shift(data.task, used_profile, data.clock, table)
        require_same_units(shift, table, options.trust_units)
        return table.extend_fingerprint(hashed_columns)

    extra_link = parent_link = teacher_link = None
    if extra:
        extra_link = ExtraTableLink(extra.source, compute_validated_fingerprint(extra), len(extra))
    if options.parent:
        parent_link = RunLink(options.parent.name, options.parent.record.key)
    if options.teacher:
        if data.test is None:
            raise ArgumentError(
                f"{format_option('--pseudo-labels')} needs the test table.", argument="test"
            )
        teacher_link = RunLink(
            options.teacher.name,
            options.teacher.record.key,
            compute_validated_fingerprint(data.test),
            data.test.side_input is not None,
        )
    return extra_link, parent_link, teacher_link


def _build_folds(options: RunOptions, data: Dataset, gap: int, extra: Sequences | None) -> Folds:
    task, train, sources = data.task, data.train, options.source_runs
    fold_count = options.model_count
    if options.kind == "fit":
        return build_empty_folds(train)
    if options.folds_from is not None:
        folds = build_custom_folds(task, train, read_folds(options.folds_from, train))
        if fold_count not in (None, folds.count):
            raise FoldError(
                f"{format_option('--folds-from')} has {folds.count} folds, not {fold_count}."
            )
    elif not sources or fold_count not in (None, sources[0].folds.count):
        folds = split_table(task, train, data.test, fold_count or DEFAULT_FOLD_COUNT, gap, extra)
    elif sources[0].folds.scheme == "forward":
        forward_task = replace(task, validation="forward")
        folds = split_table(forward_task, train, None, sources[0].folds.count, gap, extra)
    else:
        folds = exclude_duplicates(sources[0].folds, train)
    for source in sources:
        validate_source_folds(source, train, folds, gap)
    return folds
