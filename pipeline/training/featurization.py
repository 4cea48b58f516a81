"""Builds and caches the features of a project's tables, without training."""

from dataclasses import replace

import numpy as np

from vent.features.cache import load_or_build_features
from vent.features.feature_table import Features
from vent.models.registry import get_default_preset
from vent.pipeline.datasets.compatibility import check_test_table
from vent.pipeline.datasets.dataset import Dataset, load_dataset_from_tables, read_training_table
from vent.pipeline.datasets.files import find_tables
from vent.pipeline.project import Project
from vent.pipeline.recipes.feature_sets import build_feature_set
from vent.pipeline.recipes.settings import Settings
from vent.pipeline.validation.distribution_shift import report_largest_gaps
from vent.runtime.progress import suppress_repeated_logs
from vent.tables import Table


def build_features(
    project: Project, settings: Settings, *, require_labels: bool
) -> tuple[Features, Features | None]:
    """Return the features of the training table and of any test table."""
    task = project.task
    cache_directory = project.workspace.features
    train_table, test_table = find_tables(task, project.train, project.test, project.data_directory)
    other_columns = bool(settings["code"])
    with suppress_repeated_logs():
        data = _load_training_table(project, train_table, other_columns, require_labels)
    task = data.task
    test = None
    if test_table is not None:
        test = data.read_table(test_table, "ignored", other_columns=other_columns)
    report_largest_gaps(data.train, data.clock)
    if test is not None:
        check_test_table(data, data.profile, test)

    preset = settings.get("preset", get_default_preset(is_accelerated=False))
    recipe = task.apply_settings(task.build_preset(preset, data.train), settings)
    feature_set = build_feature_set(task, recipe, data.profile)
    train_features = load_or_build_features(data.train, feature_set, None, cache_directory)
    train_features = replace(train_features, sequences=data.train)
    if train_features.target_names:
        recipe.validate_targets(train_features.target_names)
    if test is None:
        return train_features, None
    test_features = load_or_build_features(
        test, feature_set, train_features.schema, cache_directory
    )
    return train_features, replace(test_features, sequences=test)


def _load_training_table(
    project: Project, table: Table, other_columns: bool, require_labels: bool
) -> Dataset:
    """Return a dataset without a side input or a test table, whose labels may be absent."""
    task = project.task
    workspace = project.workspace
    if not require_labels:
        task, train = read_training_table(task, table, "optional", other_columns=other_columns)
        if not (train.is_labeled and np.isfinite(train.labels).any()):
            train = replace(train, steps=train.steps.drop(task.outputs, strict=False))
            return Dataset(task, train, None, task.post_processor_type(), False, False, workspace)
    return load_dataset_from_tables(
        task, table, None, workspace, use_side_input=False, other_columns=other_columns
    )
