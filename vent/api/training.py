"""Building features, training and tuning."""

from collections.abc import Mapping

from vent.features.feature_table import Features
from vent.pipeline.project import Project, open_project
from vent.pipeline.recipes.settings import RecipeFiles, read_settings
from vent.pipeline.runs.options import RunOptions
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.runs.sources import open_linked_run
from vent.pipeline.tasks.registry import TaskSource
from vent.pipeline.training.cv import train_run
from vent.pipeline.training.featurization import build_features
from vent.pipeline.training.result import TrainingResult
from vent.pipeline.training.tuning import BestTrial, tune_settings
from vent.runtime.deadline import Deadline, TimeLimit
from vent.runtime.errors import RunError, format_option
from vent.storage.store import validate_name
from vent.storage.workspace import OptionalDirectory
from vent.tables import Table


def features(
    train: Table | None = None,
    test: Table | None = None,
    *,
    task: TaskSource = None,
    preset: str | None = None,
    recipe: RecipeFiles = None,
    settings: Mapping[str, object] | None = None,
    require_labels: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> tuple[Features, Features | None]:
    """Build and cache the features of both tables.

    `train` determines the one-hot columns, the scaling and, if it has labels, the targets.
    The other arguments are those of `cv`; the default preset is small.

    Example:
        train, test = api.features(recipe="mine.toml")
        train.frame()
    """
    project = open_project(task, train, test, data, work)
    all_settings = read_settings(preset, recipe, settings)
    return build_features(project, all_settings, require_labels=require_labels)


def cv(
    train: Table | None = None,
    test: Table | None = None,
    *,
    task: TaskSource = None,
    folds: int | None = None,
    preset: str | None = None,
    recipe: RecipeFiles = None,
    settings: Mapping[str, object] | None = None,
    name: Run | str | None = None,
    seed: int | None = None,
    fold: int | None = None,
    extra: Table | None = None,
    folds_from: Table | None = None,
    start_from: Run | str | None = None,
    pseudo_labels: Run | str | None = None,
    match: bool = True,
    time_limit: TimeLimit = None,
    ray: str | None = None,
    trust_code: bool = False,
    trust_units: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> TrainingResult:
    """Train a model for each fold, or resume the run that these arguments identify.

    Args:
        train: The training table: a path, or a pandas or polars frame. By default, both tables are
            those in `data`.
        test: A table for each model to predict as it finishes.
        task: A task file, or its keys as a dict. By default $VENT_TASK or task.toml, and without
            either the built-in task.
        folds: The number of folds; 5 by default.
        preset: By default, large with an accelerator, else small.
        recipe: A TOML file of settings, or a list of them. Later files override earlier ones.
        settings: Settings that override the recipe. A part may be the object itself.
        name: Names a new run, or resumes the one of this name.
        seed: Determines the initial weights and the order of the sequences.
        fold: Train only this fold, counted from 0.
        extra: More sequences, used for training only. An empty target is an unlabeled step.
        folds_from: A table of the task's sequence column and `fold`.
        start_from: A run with the same folds, whose weights each fold starts from.
        pseudo_labels: A run whose fold k labels the test table for this run's fold k.
        match: If false, neither the run nor its score uses matches.
        time_limit: Seconds, or text such as "8h". Training saves its progress and stops within it.
        ray: Train on Ray: "local", "auto" or HOST:PORT.
        trust_code: Run stored code that this user has not trained with.
        trust_units: Accept tables that seem to be in other units than the training data.
        data: The directory of the tables. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        result = api.cv("data/train.csv", "data/test.csv", settings={"epochs": 20})
        print(result.run.name, result.score.final_mae)
    """
    deadline = Deadline.from_time_limit(time_limit)
    project = open_project(task, train, test, data, work, match)
    options = RunOptions(
        kind="cv",
        name=None if name is None else validate_name(name),
        settings=read_settings(preset, recipe, settings),
        has_recipe_file=recipe is not None,
        model_count=folds,
        seed=seed,
        extra=extra,
        folds_from=folds_from,
        parent=_open_source_run(project, start_from, trust_code),
        teacher=_open_source_run(project, pseudo_labels, trust_code),
        trust_code=trust_code,
        trust_units=trust_units,
    )
    return train_run(project, options, deadline, selected_fold=fold, ray_address=ray)


def fit(
    train: Table | None = None,
    test: Table | None = None,
    *,
    task: TaskSource = None,
    seeds: int | None = None,
    like: Run | str | None = None,
    preset: str | None = None,
    recipe: RecipeFiles = None,
    settings: Mapping[str, object] | None = None,
    name: Run | str | None = None,
    seed: int | None = None,
    extra: Table | None = None,
    match: bool = True,
    time_limit: TimeLimit = None,
    ray: str | None = None,
    trust_code: bool = False,
    trust_units: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> TrainingResult:
    """Train `seeds` models (5 by default) on all the data, so that there is no score.

    `like` is a run whose recipe, parts, extra labels and pseudo-labels to train with. The other
    arguments are those of `cv`.

    Example:
        api.fit(seeds=4, like="wide", name="final")
    """
    deadline = Deadline.from_time_limit(time_limit)
    project = open_project(task, train, test, data, work, match)
    template = _open_source_run(project, like, trust_code)
    if template is not None and template.record.parent:
        raise RunError(
            f"Run {template.name} started from another run's weights, so its recipe does not "
            f"reproduce its models. Refit that other run, or omit {format_option('--like')}.",
            run_name=template.name,
        )
    teacher = None
    if template is not None:
        teacher = open_linked_run(template, template.record.teacher, trust_code)
    options = RunOptions(
        kind="fit",
        name=None if name is None else validate_name(name),
        settings=read_settings(preset, recipe, settings),
        has_recipe_file=recipe is not None,
        model_count=seeds,
        seed=seed,
        extra=extra,
        template=template,
        teacher=teacher,
        trust_code=trust_code,
        trust_units=trust_units,
    )
    return train_run(project, options, deadline, ray_address=ray)


def tune(
    train: Table | None = None,
    test: Table | None = None,
    *,
    task: TaskSource = None,
    trials: int = 20,
    preset: str | None = None,
    recipe: RecipeFiles = None,
    settings: Mapping[str, object] | None = None,
    name: str | None = None,
    seed: int | None = None,
    match: bool = True,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> BestTrial:
    """Search for the settings with the best final score, or extend the study to `trials`.

    The values in `recipe` and `settings` stay fixed. `test` only determines the validation scheme.
    The other arguments are those of `cv`.

    Example:
        best_trial = api.tune(trials=10, settings={"epochs": 10})
        api.cv(settings={"epochs": 10} | best_trial.settings)
    """
    project = open_project(task, train, test, data, work, match)
    return tune_settings(project, read_settings(preset, recipe, settings), trials, name, seed)


def _open_source_run(project: Project, run: Run | str | None, trust_code: bool) -> Run | None:
    """Return the run that a new run takes its weights, labels or recipe from, if any."""
    if run is None:
        return None
    return open_run_store(project.workspace).open(run).with_trust(trust_code)
