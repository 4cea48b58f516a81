"""A metric that calls a scikit-learn scorer: one of scikit-learn's own, or a user's.

A scorer's public interface needs an estimator, and does not reveal its sign or its response. So
this module reads the four private attributes that `make_scorer` sets.
"""

import difflib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from vent.models.class_costs import derive_class_costs
from vent.models.metrics import METRICS, Metric, Response, StepChunk
from vent.models.roc_auc import ROC_AUC_SCORER_NAMES, compute_roc_auc
from vent.models.scorer_steps import ScorerSteps, TargetSteps
from vent.runtime.errors import TaskError, UntrustedCodeError, UserCodeError, format_option
from vent.runtime.user_errors import explain_user_errors
from vent.storage.user_code.code import UserCode

# Serializes the calls, as neither warning filters nor users' functions are thread-safe.
_CALL_LOCK = threading.RLock()


class ClassDecision(msgspec.Struct, frozen=True):
    """All that prediction needs of a scorer. A saved predictor stores it, and so runs no scorer."""

    response: Response
    costs: dict[str, list[list[float]]] = {}  # by target, as `derive_class_costs` returns them
    positive_indices: dict[str, Literal[0, 1]] = {}  # by target, for those of two classes


@dataclass(frozen=True)
class _ScoreFunction:
    """The parts of a `make_scorer` object."""

    function: Callable[..., Any]
    kwargs: dict[str, Any]
    sign: int  # -1 if lower values of `function` are better
    takes_probabilities: bool

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @property
    def sklearn_module(self) -> str:
        """The module of a function of scikit-learn's, and otherwise an empty string."""
        module_name = getattr(self.function, "__module__", None) or ""
        return module_name if module_name.startswith("sklearn.") else ""


@dataclass(frozen=True, eq=False)
class ScorerMetric(Metric):
    """The mean of a scorer over the targets. The scorer is loaded when it is first needed.

    A scorer of scikit-learn's has the value that its name says: `neg_log_loss` is negative. A
    user's scorer has the value of its function, and the direction of its `greater_is_better`.
    """

    code: UserCode | None = None  # None for a scorer of scikit-learn's
    stored_decision: ClassDecision | None = None

    max_influence_count: ClassVar[int] = 32  # Student's quantile is then within 4% of its limit.

    def __getstate__(self) -> dict[str, Any]:
        """Omit the loaded function, whose module another process cannot import."""
        state = {name: value for name, value in vars(self).items() if name != "_scorer"}
        if self.code is not None:
            state["code"] = replace(self.code, is_explicitly_trusted=self.code.is_trusted)
        return state

    @property
    def greater_is_better(self) -> bool:
        return self.code is None or self._scorer.sign > 0

    @property
    def accepts_weights(self) -> bool:
        return "sample_weight" in self._scorer.parameters

    @property
    def response(self) -> Response:
        if self.stored_decision is not None:
            return self.stored_decision.response
        scorer = self._scorer
        if scorer.takes_probabilities:
            return "probabilities"
        if scorer.sklearn_module:
            return "values" if scorer.sklearn_module.endswith("_regression") else "classes"
        return "classes" if any(self.targets.values()) else "values"

    @cached_property
    def decision(self) -> ClassDecision:
        if self.stored_decision is not None:
            return self.stored_decision
        costs = {}
        # The additive scorers of scikit-learn all have the costs of accuracy.
        if self.response == "classes" and not self._scorer.sklearn_module:
            for name in self.scored_targets:
                compute_loss = partial(self._compute_loss, list(self.targets).index(name))
                target_costs = derive_class_costs(compute_loss, len(self.targets[name]))
                if target_costs is not None:
                    costs[name] = target_costs.tolist()
        positive_indices = {
            name: self._find_positive_index(convert_class_names(self.targets[name]))
            for name in self.scored_targets
            if len(self.targets[name]) == 2
        }
        return ClassDecision(self.response, costs, positive_indices)

    def get_positive_index(self, target: str) -> int:
        return self.decision.positive_indices.get(target, super().get_positive_index(target))

    def select_classes(self, target_index: int, probabilities: np.ndarray) -> np.ndarray:
        """Return the classes of least expected cost if the scorer has costs; else most probable."""
        most_probable = super().select_classes(target_index, probabilities)
        costs = self.decision.costs.get(list(self.targets)[target_index])
        if costs is None:
            return most_probable
        # A certain class is kept, so that a table of classes is scored as it is written.
        is_certain = probabilities[np.arange(len(probabilities)), most_probable] == 1
        return np.where(is_certain, most_probable, (probabilities @ np.array(costs)).argmin(axis=1))

    def group_steps(self, chunks: Iterable[StepChunk], group_count: int) -> ScorerSteps:
        parts: dict[int, list[tuple[np.ndarray, ...]]] = {}
        for labels, predictions, weights, group_indices in chunks:
            step_weights = np.ones(len(labels)) if weights is None else weights.astype(float)
            for index, response in self._iter_responses(labels, predictions):
                keep_mask = ~np.isnan(labels[:, index]) & (step_weights > 0)
                arrays = labels[:, index], response, step_weights, group_indices
                parts.setdefault(index, []).append(tuple(array[keep_mask] for array in arrays))
        steps = {
            index: TargetSteps(*map(np.concatenate, zip(*target_parts, strict=True)))
            for index, target_parts in parts.items()
        }
        label_weights = np.zeros((group_count, labels.shape[1]))
        for index, target in steps.items():
            label_weights[:, index] = np.bincount(target.group_indices, target.weights, group_count)
        return ScorerSteps(self.call_scorer, steps, label_weights)

    def call_scorer(
        self, target_index: int, labels: np.ndarray, response: np.ndarray, weights: np.ndarray
    ) -> float:
        """Return one target's score. Raise `UserCodeError` unless that is a finite number."""
        scorer = self._scorer
        kwargs = dict(scorer.kwargs)
        if self.response == "values":
            labels = labels.astype(float)
            response = response.astype(float)
        else:
            classes = convert_class_names(list(self.targets.values())[target_index])
            labels = labels.astype(np.intp)
            kwargs |= self._build_class_kwargs(classes)
            if self.response == "probabilities":
                response = self._arrange_probabilities(classes, response)
                if scorer.sklearn_module and "labels" not in scorer.kwargs:
                    classes, kwargs = _replace_names_by_ranks(classes, kwargs)
            else:
                # Such a function depends only on the confusion matrix, and is slow on text.
                if scorer.sklearn_module and self.accepts_weights:
                    labels, response, weights = _count_pairs(labels, response, weights)
                response = classes[response]
            labels = classes[labels]
        if self.accepts_weights and np.any(weights != 1):
            kwargs["sample_weight"] = weights
        is_roc_auc = self.code is None and self.name in ROC_AUC_SCORER_NAMES
        score_function = compute_roc_auc if is_roc_auc else scorer.function
        with _CALL_LOCK, warnings.catch_warnings(action="ignore"), explain_user_errors(self.name):
            score = float(score_function(labels, response, **kwargs))
        if not np.isfinite(score):
            raise UserCodeError(f"{self.name} returned {score}", part=self.name)
        return score * scorer.sign if self.code is None else score

    @cached_property
    def _scorer(self) -> _ScoreFunction:
        if self.code is not None and not self.code.is_trusted:
            raise UntrustedCodeError(
                f"This would run the metric {self.name}, which is stored code that you have not "
                f"trained with. Read it in {self.code.origin}. To trust it, name it as `metric` "
                f"in a task file, or pass {format_option('--trust-code')} where that is an option.",
                part=self.name,
            )
        scorer = get_sklearn_scorer(self.name) if self.code is None else self.code.load(self.name)
        try:
            methods = np.atleast_1d(scorer._response_method).tolist()
            parts = scorer._score_func, scorer._kwargs, scorer._sign
        except AttributeError:
            raise TaskError(
                f"metric {self.name} must be a result of sklearn.metrics.make_scorer; got a "
                f"{type(scorer).__name__}.",
                key="metric",
            ) from None
        methods = [method for method in methods if method in ("predict", "predict_proba")]
        if not methods:
            raise TaskError(
                f'The response_method of metric {self.name} must include "predict" or '
                f'"predict_proba"; got {scorer._response_method!r}.',
                key="metric",
            )
        return _ScoreFunction(*parts, takes_probabilities=methods[0] == "predict_proba")

    def _format_name(self) -> str:
        """Name a positive class that vent chose, since scikit-learn's scorer would reject it."""
        if self.response == "values":
            return self.name
        positive_classes = []
        for name in self.scored_targets:
            kwargs = self._build_class_kwargs(convert_class_names(self.targets[name]))
            if kwargs.get("pos_label", 1) != 1:
                positive_classes.append(str(kwargs["pos_label"]))
        if not positive_classes:
            return self.name
        return f"{self.name} for {', '.join(dict.fromkeys(positive_classes))}"

    def _build_class_kwargs(self, classes: np.ndarray) -> dict[str, Any]:
        """Return the arguments that scikit-learn's own functions need on any subset of steps."""
        scorer = self._scorer
        kwargs: dict[str, Any] = {}
        if not scorer.sklearn_module:
            return kwargs
        if scorer.takes_probabilities and "labels" in scorer.parameters:
            kwargs["labels"] = np.sort(classes)
        if len(classes) == 2 and "pos_label" in scorer.parameters:
            kwargs["pos_label"] = self._get_positive_class(classes)
        return {name: value for name, value in kwargs.items() if name not in scorer.kwargs}

    def _get_positive_class(self, classes: np.ndarray) -> Any:
        """Return the scorer's `pos_label` or its default, or else the last class in sort order."""
        scorer = self._scorer
        if scorer.kwargs.get("pos_label") is not None:
            return scorer.kwargs["pos_label"]
        parameter = scorer.parameters.get("pos_label")
        if parameter is not None and parameter.default in classes.tolist():
            return parameter.default
        return max(classes.tolist())

    def _arrange_probabilities(self, classes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the columns in the sort order of `classes`; of two, only the positive one's."""
        if len(classes) != 2:
            return probabilities[:, np.argsort(classes)].astype(float)
        return probabilities[:, self._find_positive_index(classes)].astype(float)

    def _find_positive_index(self, classes: np.ndarray) -> Literal[0, 1]:
        """Return the index of the positive class among the two `classes`."""
        positive_class = self._get_positive_class(classes)
        if positive_class not in classes.tolist():
            raise UserCodeError(
                f"{self.name} has pos_label={positive_class!r}; expected one of {classes.tolist()}",
                part=self.name,
            )
        return 0 if classes.tolist()[0] == positive_class else 1

    def _compute_loss(self, target_index: int, labels: np.ndarray, response: np.ndarray) -> float:
        try:
            score = self.call_scorer(target_index, labels, response, np.ones(len(labels)))
        except UserCodeError:
            return np.nan
        return self.to_loss(score)


def get_sklearn_scorer(name: str) -> Any:
    """Return scikit-learn's scorer of this name, or raise `TaskError`."""
    from sklearn.metrics import get_scorer, get_scorer_names

    if name in get_scorer_names():
        return get_scorer(name)
    similar_names = difflib.get_close_matches(name.lower(), [*METRICS, *get_scorer_names()], n=1)
    hint = f" Did you mean {similar_names[0]}?" if similar_names else ""
    raise TaskError(
        f"metric must be one of {', '.join(METRICS)}, the name of a scikit-learn scorer, or "
        f"file.py:name; got {name!r:.80}.{hint}",
        key="metric",
    )


def convert_class_names(names: tuple[str, ...]) -> np.ndarray:
    """Return the (classes,) values that a scorer sees: integers if all names are, or else text."""
    try:
        integers = np.array([int(name) for name in names], np.int64)
    except (ValueError, OverflowError):
        return np.array(names)
    return integers if tuple(map(str, integers)) == names else np.array(names)


def _count_pairs(
    labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct pairs of a true and a predicted class index, and their total weights."""
    stride = predictions.max() + 1
    pair_weights = np.bincount(labels * stride + predictions, weights)
    (pairs,) = pair_weights.nonzero()
    return pairs // stride, pairs % stride, pair_weights[pairs]


def _replace_names_by_ranks(
    classes: np.ndarray, kwargs: dict[str, Any]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return each class's rank, and `kwargs` with ranks. scikit-learn sorts integers far faster."""
    sorted_classes = np.sort(classes)
    rank_kwargs = {
        name: np.searchsorted(sorted_classes, kwargs[name]).tolist()
        for name in ("labels", "pos_label")
        if kwargs.get(name) is not None
    }
    return np.searchsorted(sorted_classes, classes), kwargs | rank_kwargs
