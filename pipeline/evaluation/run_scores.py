"""The score of a stored run, and the caveats that apply to it."""

from dataclasses import replace

from vent.pipeline.evaluation.constant_score import add_constant_scores
from vent.pipeline.evaluation.oof import load_oof
from vent.pipeline.evaluation.scoring import Score, score_oof
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task_metric import require_suitable_targets
from vent.runtime.display import format_extra_labels_warning
from vent.runtime.errors import RunError, format_command, format_option
from vent.runtime.progress import log_info
from vent.storage.usage_locks import acquire_shared_lock


def open_scored_run(project: Project, run: Run | str | None) -> Run:
    """Return `run` opened, or if it is None the newest that has a score."""
    if run is not None:
        return project.runs.open(run)
    return project.runs.open_newest(
        lambda candidate: candidate.has_score and bool(candidate.finished_models),
        "run with a score",
        f"{format_command('cv')} trains one.",
    )


def require_score(project: Project, run: Run) -> Score:
    require_oof_predictions(run)
    with acquire_shared_lock(run.directory):
        score = score_run(project, run)
    if score is None:
        raise RunError(
            f"Run {run.name} has held out no labeled step yet. Finish it first.", run_name=run.name
        )
    return score


def score_run(project: Project, run: Run) -> Score | None:
    """Return the score over the finished folds; None if no step was held out."""
    if not run.has_score or not run.finished_folds:
        return None
    require_suitable_targets(run.task.scorer)
    oof = load_oof(run, project, run.task.breakdown_columns)
    if run.is_imported:  # Its folds are unknown.
        oof = replace(oof, frame=oof.frame.drop(run.task.make_unique_name("fold")))
    return add_constant_scores(score_oof(oof), run, oof) if len(oof) else None


def require_oof_predictions(run: Run) -> None:
    """Raise unless the run has out-of-fold predictions for at least one fold."""
    run.require_not_corrupt()
    terms = run.task.side_input_terms
    if terms and "oof" in run.record.provenance.side_input_embedded_in:
        log_info(
            f"Run {run.name} was imported with the {terms.noun} applied, so its scores "
            "include them."
        )
    if not run.has_score:
        reason = "trained on all the data"
        if run.is_imported:
            reason = f"imported without {format_option('--oof')}"
        raise RunError(f"Run {run.name} was {reason}, so it has no score.", run_name=run.name)
    if not run.finished_models:
        run.require_finished()
    require_suitable_targets(run.task.scorer)


def list_score_caveats(run: Run) -> list[str]:
    provenance = run.record.provenance
    caveats = format_extra_labels_warning([run.name]) if provenance.has_extra_labels else []
    if run.folds.scheme == "blocks":
        caveats.append(
            "The folds are contiguous blocks. The score is valid only for these "
            f"{run.task.noun}s, and not for new ones."
        )
    if run.folds.scheme == "forward":
        caveats.append(
            f"The folds are forward in {run.task.order}, so the score omits the earliest steps."
        )
    if run.is_imported and not provenance.is_verified:
        caveats.append(
            "Score computed from imported out-of-fold predictions; their folds are unverified."
        )
    return caveats
