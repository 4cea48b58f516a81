"""Searches a recipe's settings with Optuna. A trial trains one of five folds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vent.features.cache import load_or_build_features
from vent.models.estimator import RAW_PREDICTION, SECOND_STAGE_PREDICTION
from vent.models.events import DivergenceError, Progress
from vent.models.recipe import Recipe
from vent.models.registry import DEFAULT_ESTIMATOR, get_default_preset, get_estimator_type
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.results import Result
from vent.pipeline.project import Project
from vent.pipeline.recipes.feature_sets import build_feature_set
from vent.pipeline.recipes.settings import Settings
from vent.pipeline.runs.creation import adapt_recipe, compute_run_key
from vent.pipeline.tasks.task_metric import validate_metric
from vent.pipeline.training.executor_factory import create_executor
from vent.pipeline.training.jobs import (
    Event,
    Job,
    TrainedModel,
    TrainingData,
    assemble_training_data,
)
from vent.pipeline.training.studies import (
    import_optuna,
    open_study,
    read_study_attributes,
    round_settings,
)
from vent.pipeline.validation.folds import DEFAULT_FOLD_COUNT, Folds
from vent.pipeline.validation.splitting import get_validation_gap, split_groups, split_table
from vent.runtime.deadline import Deadline
from vent.runtime.display import DisplayElement, TextTable, format_metric_value
from vent.runtime.errors import SettingError, format_option
from vent.runtime.progress import ProgressCallback, log_info, show_progress
from vent.runtime.settings import diff_settings, format_setting_value, validate_int
from vent.storage.locks import acquire_file_lock
from vent.storage.store import validate_name, validate_seed

if TYPE_CHECKING:
    import optuna

MAX_TRIAL_COUNT = 100_000
SEED_STRIDE = 7919  # between the sampler's seeds of consecutive trials


@dataclass(frozen=True)
class BestTrial(Result):
    study: str
    trials: int
    pruned: int
    score: float  # on the one fold that selected it, so it is optimistic
    uses_side_input: bool
    preset: str
    settings: dict[str, Any]  # the searched settings, excluding the fixed ones
    simulated: bool

    def get_display_elements(self) -> list[DisplayElement]:
        summary: dict[str, object] = {"study": self.study, "trials": self.trials}
        summary[f"{self.task.scorer.title} on one fold"] = self.score
        summary |= {key: format_setting_value(value) for key, value in self.settings.items()}
        return [TextTable.from_mapping(summary)]


def tune_settings(
    project: Project, fixed_settings: Settings, trial_count: int, name: str | None, seed: int | None
) -> BestTrial:
    """Extend a study to `trial_count` trials over the settings that are not in `fixed_settings`."""
    optuna = import_optuna()
    trial_count = validate_int("trials", trial_count, 1, MAX_TRIAL_COUNT)
    seed = validate_seed(seed) or 0
    studies_directory = project.workspace.studies
    if project.train is None and project.test is None and project.task.validation is None:
        project = replace(project, test=project.find_table("test"))
    data = project.load_dataset(
        "skipped" if project.test is None else "required",
        other_columns=bool(fixed_settings["code"]),
    )
    task = data.task
    preset = fixed_settings.get("preset") or get_default_preset(DEFAULT_ESTIMATOR.is_accelerated())
    current_recipe = task.apply_settings(task.build_preset(preset, data.train), fixed_settings)
    current_recipe = adapt_recipe(data, current_recipe)
    recipe = current_recipe

    path = studies_directory / f"{validate_name(name)}.db" if name else None
    attributes = read_study_attributes(path) if path else None
    is_legacy = attributes is not None and "format" not in attributes
    groups_duplicates = True
    if attributes is not None and is_legacy and task.legacy_formats:
        log_info(f"Study {name} is of an earlier release, so vent cannot check its options.")
        upgraded = task.legacy_formats.upgrade_study("key" in attributes, preset, data)
        recipe, data, groups_duplicates = upgraded
        recipe = adapt_recipe(data, task.apply_settings(recipe, fixed_settings))
    estimator_type = get_estimator_type(recipe)
    search_space = estimator_type.build_search_space(recipe)
    search_space = {
        setting: search_space[setting] for setting in search_space if setting not in fixed_settings
    }
    if not search_space:
        raise SettingError(
            f"Nothing to tune: preset {preset} has no searchable setting that is not fixed."
        )
    if groups_duplicates:
        gap = get_validation_gap(task, recipe)
        folds = split_table(task, data.train, data.test, DEFAULT_FOLD_COUNT, gap)
    else:
        folds = split_groups(data.train, np.arange(len(data.train)), DEFAULT_FOLD_COUNT)
    data = replace(data, test=None)
    uses_side_input = data.train.side_input is not None
    key = compute_run_key(
        data,
        recipe,
        folds,
        seed,
        data.train.columns,
        list(search_space),
        uses_side_input,
        *task.scoring_identity,
    )
    path = path or studies_directory / f"{preset}-{key[:6]}.db"

    job = _build_job(data, folds, key, seed)
    training_data = _build_training_data(data, recipe)
    recipe = training_data.spec.recipe
    executor = create_executor(estimator_type, Deadline())
    states = optuna.trial.TrialState
    with acquire_file_lock(path, wait=False):
        study = open_study(path, None if is_legacy else key, task.scorer, recipe.epoch_count)
        if not study.trials:
            study.set_user_attr("error", task.format_score_title(uses_side_input))
            study.enqueue_trial({setting: getattr(recipe, setting) for setting in search_space})
        finished_count = len(study.get_trials(states=[states.COMPLETE, states.PRUNED]))
        for index in range(finished_count, trial_count):
            # The seed depends on the index, so that a resumed study does not repeat its trials.
            study.sampler = optuna.samplers.TPESampler(seed=(seed + SEED_STRIDE * index) % 2**32)
            trial = study.ask(search_space)
            trial_recipe = task.apply_settings(recipe, round_settings(trial.params))
            trial_data = replace(
                training_data, spec=replace(training_data.spec, recipe=trial_recipe)
            )
            label = f"Trial {index + 1}"
            progress_label = f"{label} of {trial_count}"
            with show_progress(progress_label, recipe.initial_status) as report_progress:
                events = executor.train(trial_data, job, Deadline(), None)
                score = _run_trial(trial, events, job, f"final_{task.metric}", report_progress)
            if score is None or np.isnan(score):
                study.tell(trial, state=states.PRUNED)
                log_info(f"{label}: pruned.")
            else:
                study.tell(trial, score)
                log_info(f"{label}: {task.scorer.title} {format_metric_value(score)}.")
        finished_count = max(finished_count, trial_count)
        pruned_count = len(study.get_trials(states=[states.PRUNED]))
        if pruned_count == finished_count:
            raise SettingError(
                f"Every trial diverged or has no defined score. Fix a lower learning_rate with "
                f"{format_option('--set')}.",
                setting="learning_rate",
            )
        return BestTrial(
            task=task,
            study=path.stem,
            trials=finished_count,
            pruned=pruned_count,
            score=study.best_value,
            uses_side_input=uses_side_input,
            preset=preset,
            settings=diff_settings(recipe, current_recipe) | round_settings(study.best_params),
            simulated=data.is_simulated,
        )


def _build_training_data(data: Dataset, recipe: Recipe) -> TrainingData:
    """Return the data that all trials share, with the recipe as the estimator has completed it."""
    task = data.task
    feature_set = build_feature_set(task, recipe, data.profile)
    features = load_or_build_features(data.train, feature_set, None, data.workspace.features)
    spec = task.build_model_spec(recipe, features.scaling, len(features.target_names), 1)
    estimator = get_estimator_type(recipe)(spec)
    recipe = estimator.validate_recipe(task.build_batches(recipe, features, data.train))
    return assemble_training_data(data, replace(spec, recipe=recipe), feature_set, features)


def _build_job(data: Dataset, folds: Folds, key: str, seed: int) -> Job:
    # The last forward fold trains on the most labels, and is the nearest to the test table.
    fold = folds.count - 1 if folds.scheme == "forward" else 0
    train = data.train
    held_out_mask = folds.get_step_folds(train) == fold
    labels = train.labels[held_out_mask]
    weights = None if train.score_weights is None else train.score_weights[held_out_mask]
    validate_metric(data.task.scorer, labels, weights, f"fold {fold} of {train.source}")
    held_out = train.take(folds.get_held_out_indices(fold))
    postprocess = data.post_processor.build_postprocess_fn(held_out)
    return Job(
        model_index=0,
        owner=key,
        seed=seed,
        training_sequences=folds.get_training_indices(fold, len(train)),
        training_lengths=folds.get_training_lengths(fold),
        held_out_mask=held_out_mask,
        score_weights=weights,
        score_final=lambda predictions: data.task.score(labels, postprocess(predictions), weights),
    )


def _run_trial(
    trial: "optuna.Trial",
    events: Iterator[Event],
    job: Job,
    history_key: str,
    report_progress: ProgressCallback,
) -> float | None:
    """Return the final score; None if the trial is pruned, diverges or runs out of memory."""
    assert job.score_final is not None
    last_epoch = 0
    try:
        for event in events:
            if isinstance(event, TrainedModel):
                stages = event.held_out
                return job.score_final(stages.get(SECOND_STAGE_PREDICTION, stages[RAW_PREDICTION]))
            if not isinstance(event, Progress):
                continue
            report_progress(event.fraction)
            epoch = int(event.latest_metrics.get("epoch", 0))
            if epoch > last_epoch and history_key in event.latest_metrics:
                last_epoch = epoch
                trial.report(event.latest_metrics[history_key], epoch)
                if event.fraction < 1 and trial.should_prune():
                    break
    except (DivergenceError, MemoryError):
        pass
    return None
