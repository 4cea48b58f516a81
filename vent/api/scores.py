"""Scoring and listing runs."""

from vent.pipeline.evaluation.run_scores import open_scored_run, require_score
from vent.pipeline.evaluation.scoring import Score
from vent.pipeline.project import open_project
from vent.pipeline.runs.listing import RunList, list_runs
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.registry import TaskSource
from vent.storage.workspace import OptionalDirectory
from vent.tables import Table


def score(
    run: Run | str | None = None,
    *,
    task: TaskSource = None,
    match: bool = True,
    train: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Score:
    """Return a run's out-of-fold score: overall, by fold, by target and by breakdown.

    Args:
        run: A run or its name; by default, the newest that has a score.
        task: As in `cv`. Its `metric` scores the run.
        match: If false, the final score is computed without matches.
        train: The training table, read only if the final score has not been computed yet.
        data: The directory that contains it if `train` is None. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        api.score("wide").final_mae
    """
    project = open_project(task, train, None, data, work, match)
    return require_score(project, open_scored_run(project, run))


def runs(
    *,
    task: TaskSource = None,
    match: bool = True,
    train: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> RunList:
    """Return every stored run, grouped by training data and sorted best first.

    The arguments are those of `score`.

    Example:
        best = api.runs()[0].name
    """
    return list_runs(open_project(task, train, None, data, work, match))
