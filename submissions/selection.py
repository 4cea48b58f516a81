"""Selects the runs of a submission, and determines which out-of-fold score is valid for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.evaluation.blending import Blend, blend_predictions, select_blend
from vent.pipeline.evaluation.run_blends import OofScorer
from vent.pipeline.prediction.prediction_cache import list_unpredicted_models, load_test_predictions
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.post_processor import ScoreValidity
from vent.pipeline.tasks.task_metric import require_suitable_targets
from vent.pipeline.validation.reweighting import compute_stratum_weights
from vent.runtime.errors import ArgumentError, RunError, format_command, format_option
from vent.submissions.eligibility import screen_runs


@dataclass(frozen=True)
class Selection:
    """A blend for a test table, and the out-of-fold scores that are valid for that table."""

    candidates: list[Run]
    blend: Blend
    scorer: OofScorer  # the scorer that selected the blend
    left_out: dict[str, str]  # the reason for each excluded run, by name
    validity: ScoreValidity
    is_reweighted: bool  # whether the scores are weighted to the test table's group sizes
    scores: dict[bool, float] = field(default_factory=dict)  # with and without the side input

    @property
    def runs(self) -> list[Run]:
        return [self.candidates[index] for index in self.blend.weighted_members]

    @property
    def score(self) -> float | None:
        """The score that is valid for the test table, or None if neither is."""
        uses_side_input = self.validity.uses_side_input
        return None if uses_side_input is None else self.scores[uses_side_input]


def select_runs(
    dataset: Dataset,
    runs: Sequence[Run],
    method: str | None = None,
    weights: Sequence[float] | None = None,
    *,
    are_named: bool = False,
    trust_units: bool = False,
    may_predict: bool = True,
) -> Selection:
    """Return the best blend of `runs` for `dataset.test`; with `are_named`, the blend of all.

    An ineligible run is excluded, or raises an error if it is named. With `may_predict`, missing
    test predictions are computed, so that the post-processor can validate them.
    """
    exclusions, caveats = screen_runs(dataset, runs, are_named, trust_units)
    metric = dataset.task.scorer
    require_suitable_targets(metric)
    step_weights = compute_stratum_weights(dataset) if metric.accepts_weights else None
    validity = ScoreValidity(uses_side_input=dataset.train.side_input is not None)
    if dataset.test is not None:
        validity = dataset.post_processor.validate_score(dataset.train, dataset.test, step_weights)
    scorers = {False: OofScorer(dataset, use_side_input=False, step_weights=step_weights)}
    if dataset.train.side_input is not None:
        scorers[True] = OofScorer(dataset, use_side_input=True, step_weights=step_weights)
    scorer = scorers[False]
    if True in scorers and validity.uses_side_input is not False:
        scorer = scorers[True]
    method = method or metric.average

    # Validating a run can require inference, so only the selected runs are validated. If one
    # fails, the selection is repeated without it.
    degradations: dict[str, str | None] = {}
    while True:
        candidates = [run for run in runs if run.name not in exclusions]
        unranked: dict[str, str] = {}
        if not are_named:
            candidates, unranked = _split_rankable(candidates)
        if not candidates:
            details = "".join(f" {name}: {text.rstrip('.')}." for name, text in exclusions.items())
            raise RunError(
                f"There is no finished run for this data.{details} Run {format_command('cv')}."
            )
        blend = _build_blend(candidates, method, weights, scorer, keep_all=are_named)
        selected_runs = [candidates[index] for index in blend.weighted_members]
        for run in selected_runs:
            if run.name not in degradations:
                degradations[run.name] = _describe_test_degradation(
                    run, dataset, scorers[False], step_weights, may_predict
                )
        failures = {
            run.name: str(degradations[run.name]) for run in selected_runs if degradations[run.name]
        }
        if not failures or trust_units:
            break
        if are_named:
            name, reason = next(iter(failures.items()))
            raise RunError(
                f"Cannot use run {name}: {reason}. Its test inputs or predictions differ from "
                f"those that it was scored on. {format_option('--trust-units')} uses it anyway, "
                "with no score.",
                run_name=name,
            )
        exclusions |= failures

    reason = "it got no weight" if weights or method == "hill" else "it does not improve the score"
    exclusions |= unranked | {run.name: reason for run in candidates if run not in selected_runs}
    scores = {}
    if all(run.has_score for run in selected_runs):
        scores = {
            uses_side_input: variant.score(candidates, blend)
            for uses_side_input, variant in scorers.items()
        }
    if any(run.record.provenance.side_input_embedded_in for run in selected_runs):
        scores.pop(False, None)
    score_caveats = [caveats[run.name] for run in selected_runs if run.name in caveats]
    score_caveats += [*failures.values(), *_list_unscored_reasons(selected_runs, validity)]
    if np.isnan(list(scores.values())).any():
        score_caveats.append(f"{metric.name} is undefined for the out-of-fold predictions")
        scores = {}
    if trust_units:
        score_caveats.append(f"{format_option('--trust-units')} skips the check of its units")
    if score_caveats:
        validity = replace(validity, uses_side_input=None, caveat=score_caveats[0])
    return Selection(
        candidates, blend, scorer, exclusions, validity, step_weights is not None, scores
    )


def _split_rankable(runs: list[Run]) -> tuple[list[Run], dict[str, str]]:
    """Return the runs with comparable scores, and the reason for excluding each other run."""
    reasons = {run.name: "it has no score" for run in runs if not run.has_score}
    extra_label_runs = [
        run for run in runs if run.has_score and run.record.provenance.has_extra_labels
    ]
    for run in extra_label_runs:
        reasons[run.name] = "it learned from extra labels, so it cannot be ranked"
    rankable = [run for run in runs if run.name not in reasons]
    if not rankable:
        rankable = extra_label_runs[-1:] if extra_label_runs else runs
    unranked = [run.name for run in runs if run not in rankable]
    return rankable, {name: f"{reasons[name]}; name it to use it" for name in unranked}


def _build_blend(
    runs: list[Run], method: str, weights: Sequence[float] | None, scorer: OofScorer, keep_all: bool
) -> Blend:
    if weights is not None:
        members = [index for index, weight in enumerate(weights) if weight]
        return Blend(members, [weights[index] / sum(weights) for index in members])
    are_scored = all(run.has_score for run in runs)
    if method == "hill" and not are_scored:
        raise ArgumentError(
            "The method hill fits weights to out-of-fold predictions, which runs of "
            f"{format_command('fit')} do not have. Use median, mean or "
            f"{format_option('--weights')}, or omit those runs.",
            argument="method",
        )
    if method == "hill" or (are_scored and not keep_all):
        return select_blend(scorer.load_candidates(runs), scorer.build_objective(runs), method)
    return Blend.create_uniform(range(len(runs)), method)


def _describe_test_degradation(
    run: Run,
    dataset: Dataset,
    raw_scorer: OofScorer,
    step_weights: np.ndarray | None,
    may_predict: bool,
) -> str | None:
    """Describe how the run's error on the test side input exceeds its out-of-fold error, if so."""
    train, test = dataset.train, dataset.test
    if test is None or test.side_input is None or train.side_input is None or not run.has_score:
        return None
    if list_unpredicted_models(run, test) and not may_predict:
        return None
    model_predictions = load_test_predictions(run, test.without_side_input())
    test_predictions = blend_predictions(model_predictions, np.ones(len(model_predictions)))
    (oof_predictions,) = raw_scorer.load_candidates([run])
    return dataset.post_processor.describe_test_degradation(
        train, test, oof_predictions, test_predictions, step_weights
    )


def _list_unscored_reasons(runs: list[Run], validity: ScoreValidity) -> list[str]:
    reasons = [f"{run.name} has no held-out predictions" for run in runs if not run.has_score]
    for run in runs:
        terms = run.task.side_input_terms
        embedded_in = run.record.provenance.side_input_embedded_in
        # Such test predictions cannot be post-processed as the out-of-fold ones are.
        if terms and embedded_in == ("test",):
            reasons.append(f"{run.name} was imported with {terms.noun} in its test predictions")
        elif terms and embedded_in and validity.uses_side_input is False:
            reasons.append(f"{run.name} was imported with {terms.noun} in its predictions")
    return reasons
