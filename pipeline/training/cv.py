"""Cross-validation, and fitting on all the data: opens or creates a run, and completes it."""

import contextlib
import functools
from dataclasses import replace

from vent.models.registry import DEFAULT_ESTIMATOR, get_estimator_type
from vent.pipeline.datasets.compatibility import check_test_table
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.run_scores import score_run
from vent.pipeline.prediction.prediction_cache import load_test_predictions
from vent.pipeline.project import Project
from vent.pipeline.runs.creation import open_or_create_run
from vent.pipeline.runs.options import RunOptions
from vent.pipeline.runs.pickled_parts import restore_pickled_parts, substitute_pickled_parts
from vent.pipeline.runs.resumption import trust_passed_code, validate_resumption
from vent.pipeline.runs.run import Run
from vent.pipeline.runs.sources import read_extra_table
from vent.pipeline.tasks.task_metric import validate_metric
from vent.pipeline.training.executor_factory import create_executor
from vent.pipeline.training.ray_session import connect_to_ray
from vent.pipeline.training.result import TrainingResult
from vent.pipeline.training.run_trainer import RunTrainer
from vent.runtime.deadline import Deadline, DeadlineExceededError
from vent.runtime.progress import log_info
from vent.runtime.settings import validate_int
from vent.storage.usage_locks import acquire_shared_lock
from vent.tables.sequences import Sequences


def train_run(
    project: Project,
    options: RunOptions,
    deadline: Deadline,
    *,
    selected_fold: int | None = None,
    ray_address: str | None = None,
) -> TrainingResult:
    """Load the data, open or create the run, train its missing models, and score it."""
    store = project.runs
    source_runs = options.source_runs
    passed_code = options.settings["code"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(acquire_shared_lock(*(source.directory for source in source_runs)))
        run = None
        if options.name:
            stack.enter_context(acquire_shared_lock(store.directory / options.name))
            if store.contains(options.name):
                run = store.open(options.name)
                project = project.with_fallback_task(run.with_trust(options.trust_code).task)

        stored_runs = [*source_runs, run] if run else source_runs
        other_columns = bool(passed_code) or project.needs_other_columns(stored_runs)
        data = project.load_dataset("optional", other_columns=other_columns)
        train = data.train
        validate_metric(data.task.scorer, train.labels, train.score_weights, train.source)
        if ray_address is not None:
            stack.enter_context(connect_to_ray(ray_address))
        get_executor = functools.cache(
            functools.partial(create_executor, deadline=deadline, uses_ray=ray_address is not None)
        )
        extra = read_extra_table(options, data, run, other_columns=other_columns)

        features = None
        if run is None:
            run, features = open_or_create_run(
                options,
                data,
                extra,
                selected_fold,
                lambda: get_executor(DEFAULT_ESTIMATOR).is_accelerated,
            )
            run = run.with_metric(project.task)
            stack.enter_context(acquire_shared_lock(run.directory))
        validate_resumption(substitute_pickled_parts(run, passed_code), options, data, extra)
        run = restore_pickled_parts(run.with_trust(options.trust_code), passed_code, data)
        run = trust_passed_code(run, options)
        if data.task.metric_code and data.task.metric_code.is_trusted:
            data.task.metric_code.mark_trusted(run.record.task.metric_code)
        if data.test and not _can_predict(run, data, data.test, options.trust_units):
            data = replace(data, test=None)

        is_timed_out = False
        missing_indices = _list_missing_models(run, selected_fold)
        if missing_indices:
            try:
                executor = get_executor(get_estimator_type(run.recipe))
                trainer = RunTrainer(run, data, extra, features, options, executor, deadline)
                trainer.train_models(missing_indices)
            except DeadlineExceededError:
                is_timed_out = True
        if data.test and run.finished and not is_timed_out:
            load_test_predictions(run, data.test)
        return TrainingResult(run, score_run(project, run), is_timed_out, project)


def _list_missing_models(run: Run, selected_fold: int | None) -> list[int]:
    indices = list(range(run.record.models))
    if selected_fold is not None:
        indices = [validate_int("fold", selected_fold, 0, indices[-1])]
    finished_indices = run.finished_models
    return [index for index in indices if index not in finished_indices]


def _can_predict(run: Run, data: Dataset, test: Sequences, trust_units: bool) -> bool:
    """Return whether each model should predict the test table as it finishes."""
    missing_columns = run.describe_missing_columns(test)
    if missing_columns:
        log_info(f"Run {run.name} cannot predict the test table: {missing_columns}.")
        return False
    return check_test_table(data, data.build_profile(run.record.columns), test) or trust_units
