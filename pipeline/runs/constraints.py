"""Which stored runs a task allows, after it has changed."""

from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task


def describe_task_violation(run: Run, task: Task) -> str | None:
    """Return which key of `task` rules the run out; None if the task allows it."""
    if task.causal and not run.task.causal:
        return "it was trained without `causal`, so it may read later steps"
    removed = [name for name in run.task.inputs if name not in task.inputs]
    if not run.recipe.code:  # Built-in features read no input that the recipe drops.
        removed = [name for name in removed if name in run.record.columns]
    if removed:
        return f"it reads {', '.join(removed)}, which the task no longer has in `inputs`"
    if run.record.kind != "cv":
        return None
    if task.validation not in (None, run.folds.scheme):
        return f'its folds are by {run.folds.scheme}, and `validation` is "{task.validation}"'
    gap = run.record.validation_gap
    if gap is not None and gap < (task.validation_gap or 0):
        return f"its folds have a gap of {gap} steps, and `validation_gap` is {task.validation_gap}"
    return None
