"""Selects a blend of stored runs, and predicts any test table with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from vent.pipeline.datasets.dataset import Dataset, require_scored_steps
from vent.pipeline.datasets.files import resolve_data_directory
from vent.pipeline.datasets.simulated import is_simulated
from vent.pipeline.evaluation.blending import METHODS
from vent.pipeline.evaluation.oof import FINAL_PREDICTION, OofPredictions
from vent.pipeline.evaluation.results import Result
from vent.pipeline.prediction.prediction_cache import load_test_predictions
from vent.pipeline.prediction.predictor import PREDICTOR_FORMAT, Predictor
from vent.pipeline.prediction.sample_file import SampleSubmissionError, find_sample_in_directory
from vent.pipeline.prediction.sample_submission import SampleLayout, match_own_sample, match_sample
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.distribution_shift import report_unseen_values
from vent.runtime.display import (
    DisplayElement,
    TextTable,
    format_excluded_runs,
    format_extra_labels_warning,
)
from vent.runtime.errors import ArgumentError, RunError, format_option
from vent.runtime.progress import log_info
from vent.storage.outputs import check_output_path
from vent.storage.usage_locks import acquire_shared_lock
from vent.submissions.selection import Selection, select_runs
from vent.tables.sequences import Sequences


@dataclass(frozen=True)
class SideInputReport(Result):
    """Whether a submission uses the side input. The field names are keys of --json."""

    used: bool
    why: str
    score: float | None  # out of fold with the side input, if valid for the submission
    on_train: Any  # the post-processor's summary of each table's side input, or None
    on_test: Any


@dataclass(frozen=True)
class Ensemble(Result):
    """A submission and its blend. The fields from `score` on are keys of --json."""

    submission: pl.DataFrame | None = field(repr=False)  # None without a test table
    predictor: Predictor = field(repr=False)
    selection: Selection = field(repr=False)
    dataset: Dataset = field(repr=False)
    sample_path: Path | None = field(repr=False)  # the sample that `submission` follows
    score: float | None  # out of fold, if such a score is valid for this submission
    score_without_side_input: float | None
    caveat: str | None  # the reason that `score` is None, or differs from the predictor's
    reweighted: bool  # whether the scores are weighted to the test table's group sizes
    runs: list[str]
    method: str
    weights: list[float] | None
    unscored: list[str]  # the selected runs that have no out-of-fold predictions
    extra_labels: list[str]  # the selected runs that trained on extra labels
    authors_scores: list[str]  # the selected runs that are imported and unverified
    left_out: dict[str, str]  # the reason for each excluded run, by name
    models: int
    side_input_usage: SideInputReport
    snapped: bool
    rows: int
    zero_rows: int  # the number of unscored rows, which are not predicted
    simulated: bool

    @property
    def oof(self) -> pl.DataFrame:
        """A row for each held-out scored step: its ids, its labels and the blend's `final`."""
        if self.unscored:
            raise RunError(
                f"There are no out-of-fold predictions of {', '.join(self.unscored)}.",
                run_name=self.unscored[0],
            )
        task = self.task
        selection = self.selection
        final = selection.scorer.compute_final(selection.candidates, selection.blend)
        names = filter(None, [*task.keys, task.sequence, *task.outputs])
        frame = self.dataset.train.select_scored_columns(names)
        frame = frame.with_columns(map(pl.Series, task.get_output_names(FINAL_PREDICTION), final.T))
        frame = frame.filter(selection.scorer.find_covered_steps(selection.runs))
        return OofPredictions(task, frame).to_table()

    @property
    def score_title(self) -> str:
        uses_side_input = bool(self.selection.validity.uses_side_input)
        return self.task.format_score_title(uses_side_input and self.side_input_usage.used)

    def list_caveats(self) -> list[str]:
        """Return the warnings about excluded runs, and about the validity of the score."""
        caveats = format_excluded_runs(self.left_out)
        if self.submission is None:
            caveats.append("There is no test table, so there is no submission.")
        terms = self.task.side_input_terms
        usage = self.side_input_usage
        if terms and self.dataset.use_side_input and not usage.used and not self.caveat:
            caveats.append(f"{terms.noun.capitalize()} are left out: {usage.why}.")
        if self.score is None:
            return [*caveats, f"No out-of-fold score covers this submission: {self.caveat}."]
        if terms and self.caveat:
            sentence = f"{terms.noun.capitalize()} are missing because {self.caveat}."
            if self.predictor.score:
                ratio = self.score / self.predictor.score
                sentence += f" The error is {ratio:.1f} times what it would be."
            caveats.append(sentence)
        if self.reweighted:
            breakdowns = " and ".join(self.task.by)
            caveats.append(
                f"The test table has another mix by {breakdowns}, so the score is weighted to it."
            )
        if self.authors_scores:
            caveats.append(
                f"The score of {', '.join(self.authors_scores)} is computed from imported "
                "out-of-fold predictions; their folds are unverified."
            )
        if any(run.folds.scheme == "blocks" for run in self.predictor.runs):
            caveats.append(
                f"The folds are blocks, so the score is valid only for these {self.task.noun}s."
            )
        return caveats + format_extra_labels_warning(self.extra_labels)

    def get_display_elements(self) -> list[DisplayElement]:
        summary = {
            "runs": ", ".join(self.runs),
            "models": self.models,
            f"out-of-fold {self.score_title}": self.score,
            "rows": f"{self.rows:,}",
            "data": "simulated" if self.simulated else None,
        }
        return [TextTable.from_mapping(summary), *self.list_caveats()]


def build_ensemble(
    project: Project,
    run_names: Sequence[Run | str] | Run | str,
    *,
    method: str | None,
    weights: Sequence[float] | None,
    save_path: Path | None,
    trust_units: bool,
    trust_code: bool,
) -> Ensemble:
    """Blend the named runs, or the best of all the stored ones, and predict any test table."""
    project = project.with_task(project.task.with_trust(trust_code))
    store = project.runs
    if save_path is not None:
        check_output_path(save_path, PREDICTOR_FORMAT, [], project.workspace)
    named_runs = list({run.name: run for run in store.open_many(run_names)}.values())
    if weights is not None:
        weights = _validate_weights(weights, len(named_runs))
    runs = named_runs
    read_errors: dict[str, str] = {}
    if not named_runs:
        runs, read_errors = store.open_all()
    runs = [run.with_trust(trust_code) for run in runs]

    with acquire_shared_lock(*(run.directory for run in runs)):
        test_table = project.find_table("test")
        dataset = project.load_dataset(
            "skipped" if test_table is None else "required",
            other_columns=project.needs_other_columns(runs),
        )
        test = dataset.test
        task = dataset.task
        method = _resolve_method(method, weights, task.scorer.average)
        layout = None
        if test is not None:
            require_scored_steps(test)
            layout = _match_sample(project, dataset.task, test)
        selection = select_runs(
            dataset, runs, method, weights, are_named=bool(named_runs), trust_units=trust_units
        )
        predictor = _build_predictor(selection, dataset)
        if save_path is not None:
            _require_models(predictor.runs)
        is_test_simulated = is_simulated(test_table)
        submission, unscored_count = None, 0
        if test is not None:
            report_unseen_values(dataset.build_profile(predictor.used_profile), test)
            predictions = (load_test_predictions(run, test) for run in predictor.runs)
            submission = predictor.create_submission(
                test, predictor.compute_final(test, predictions), is_test_simulated, layout=layout
            )
            unscored_count = layout.unscored_count if layout else int(np.sum(~test.scored))
        if save_path is not None:
            predictor.save(save_path)

    selected_runs = predictor.runs
    score = selection.score
    # Without a test table, the score applies to tables like the training one.
    predicted = dataset.train if test is None else test
    usage = dataset.post_processor.describe_usage(dataset.train, predicted)
    uses_side_input = bool(selection.validity.uses_side_input)
    are_imports_verified = uses_side_input and all(
        table is not None and table.side_input is not None for table in (dataset.train, test)
    )
    return Ensemble(
        task=task,
        submission=submission,
        predictor=predictor,
        selection=selection,
        dataset=dataset,
        sample_path=layout.sample.path if layout else None,
        score=score,
        score_without_side_input=None if score is None else selection.scores.get(False),
        caveat=selection.validity.caveat,
        reweighted=selection.is_reweighted,
        runs=[run.name for run in selected_runs],
        method=method,
        weights=predictor.weights,
        unscored=[run.name for run in selected_runs if not run.has_score],
        extra_labels=[run.name for run in selected_runs if run.record.provenance.has_extra_labels],
        authors_scores=[
            run.name
            for run in selected_runs
            if run.is_imported
            and (run.record.provenance.side_input_embedded_in or not are_imports_verified)
        ],
        left_out=read_errors | selection.left_out,
        models=sum(len(run.predicting_models) for run in selected_runs),
        side_input_usage=SideInputReport(
            task=task,
            used=usage.is_used,
            why=usage.reason,
            score=score if uses_side_input and usage.is_used else None,
            on_train=usage.train_summary,
            on_test=None if test is None else usage.test_summary,
        ),
        snapped=dataset.post_processor.quantizes,
        rows=0 if submission is None else submission.height,
        zero_rows=unscored_count,
        simulated=predictor.simulated or is_test_simulated,
    )


def _match_sample(project: Project, task: Task, test: Sequences) -> SampleLayout | None:
    """Return the layout of the test table's own sample, or else of the data directory's.

    The latter may describe another table, so it is followed only if it matches.
    """
    table = project.find_table("test")
    assert table is not None
    layout = match_own_sample(task, table, test)
    sample_path = find_sample_in_directory(resolve_data_directory(project.data_directory))
    if layout is not None or sample_path is None:
        return layout
    try:
        return match_sample(sample_path, task, table, test)
    except SampleSubmissionError as error:
        log_info(f"{error} The submission has the task's own columns instead.")
        return None


def _resolve_method(method: str | None, weights: Sequence[float] | None, default: str) -> str:
    if method not in (None, *METHODS):
        raise ArgumentError(
            f"method must be one of {', '.join(METHODS)}; got {method!r}.", argument="method"
        )
    if weights is None:
        return method or default
    if method not in (None, "mean"):
        raise ArgumentError(
            f"{format_option('--weights')} makes a weighted mean. Omit it to use the method "
            f"{method}.",
            argument="weights",
        )
    return "mean"


def _validate_weights(weights: Sequence[float], run_count: int) -> list[float]:
    option = format_option("--weights")
    try:
        values = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        values = [math.nan]
    if not all(0 <= value < math.inf for value in values) or not sum(values):
        raise ArgumentError(
            f"{option} must be non-negative numbers with a positive sum, as in 0.7,0.3; "
            f"got {weights!r}.",
            argument="weights",
        )
    if len(values) != run_count:
        raise ArgumentError(
            f"{option} needs one value for each of the {run_count} named runs; got {len(values)}.",
            argument="weights",
        )
    return values


def _build_predictor(selection: Selection, dataset: Dataset) -> Predictor:
    runs = selection.runs
    weights = selection.blend.weights
    if weights is not None:
        weights = [weight for weight in weights if weight]
    # Reweighted scores are valid for one test table only, so the predictor does not store them.
    scores = {} if selection.is_reweighted else selection.scores
    uses_side_input = dataset.use_side_input and not dataset.post_processor.disabled_reason
    has_simulated_source = dataset.is_simulated or any(
        run.record.provenance.is_simulated for run in runs
    )
    return Predictor(
        runs,
        weights,
        dataset.post_processor,
        dataset.use_side_input,
        has_simulated_source,
        dataset.workspace,
        scores.get(uses_side_input),
        scores.get(False),
    )


def _require_models(runs: list[Run]) -> None:
    """Raise if a run is imported, so that a predictor of these runs cannot be saved."""
    for run in runs:
        if run.is_imported:
            raise RunError(
                f"Run {run.name} is imported, so it has no model that a predictor could hold. "
                f"Omit {format_option('--save')} to write this blend's submission, or name only "
                "runs that vent trained.",
                run_name=run.name,
            )
