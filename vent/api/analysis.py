"""Run comparison and feature importance."""

from vent.analysis.comparison import compare_runs
from vent.analysis.comparison_results import Comparison
from vent.analysis.importance import Importance, compute_importance
from vent.pipeline.evaluation.results import resolve_argument
from vent.pipeline.project import open_project
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.registry import TaskSource
from vent.storage.workspace import OptionalDirectory
from vent.tables import Table


def compare(
    *runs: Run | str,
    task: TaskSource = None,
    match: bool = True,
    train: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Comparison:
    """Return each run's difference from the first, its 95% interval, and their blend's score.

    The interval includes the variation between folds, which are separate trainings. If a run is
    unfinished, all are compared on the steps that it has held out. An imported run, or one with a
    single fold on those steps, gets no verdict, and `includes_training_variance` is false.

    Args:
        runs: Two or more runs, or their names, that were trained on the same data.
        task: As in `cv`. Its `metric` scores the runs.
        match: If false, the final errors are those without matches.
        train: The training table, which the blends require.
        data: The directory of the training table, if `train` is None.
            By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        result = api.compare("first", "wide")
        print(result.others[0].after.high < 0, result.others[0].verdict)
    """
    project = open_project(task, train, None, data, work, match)
    return compare_runs(project, runs)


def importance(
    run: Run | str,
    *,
    sequences: int | None = None,
    seed: int = 0,
    match: bool = True,
    trust_code: bool = False,
    train: Table | None = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
    **by_noun: int,
) -> Importance:
    """Rank a run's features by the degradation of its held-out score when each is permuted.

    Each fold's model predicts its own held-out sequences, with one feature at a time taken from
    the same step of another held-out sequence. The result is stored for the report.

    Args:
        run: A run of `cv`, or its name.
        sequences: The sample size over all the folds; by default 3,000. For long recordings it
            counts windows, by default 500. A wide table's default is smaller. The task's plural
            noun for sequences is an alias.
        seed: The seed of the sample and of the permutations.
        match: If false, the final error is that without matches.
        trust_code: Run stored code that this user has not trained with.
        train: The table that the run was trained on.
        data: The directory of the training table, if `train` is None.
            By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        result = api.importance("wide", sequences=1000)
        weakest = result.features[-1].feature
    """
    project = open_project(None, train, None, data, work, match)
    opened_run = project.runs.open(run).with_trust(trust_code)
    sample_size = resolve_argument(opened_run.task, "sequences", sequences, by_noun)
    return compute_importance(project, opened_run, sample_size, seed)
