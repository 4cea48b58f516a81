"""Training one model: a job's inputs, its events, and its execution by an estimator."""

import contextlib
import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

import numpy as np

from vent.features.batches import Batches
from vent.features.cache import load_or_build_features
from vent.features.feature_set import FeatureSet
from vent.features.feature_table import Features
from vent.models.estimator import (
    Arrays,
    Estimator,
    FitOptions,
    Fitted,
    ModelSpec,
    StagePredictions,
    TrainingSplit,
)
from vent.models.events import Checkpoint, History, Progress
from vent.pipeline.datasets.dataset import Dataset
from vent.runtime.deadline import Deadline
from vent.tables.sequences import Sequences


@dataclass(frozen=True)
class TrainingData:
    """The model specification and the batches that all jobs of a run share."""

    spec: ModelSpec
    train: Batches  # the training sequences, then any extra ones, then any with pseudo-labels
    test: Batches | None
    # An executor caches one estimator under this key, for all jobs with this data.
    key: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)


@dataclass(frozen=True)
class Job:
    model_index: int
    owner: str  # the owner tag of its checkpoints
    seed: int  # of the run; the model's seed derives from it and `model_index`
    training_sequences: np.ndarray  # (training sequences,): indices into `TrainingData.train`
    held_out_mask: np.ndarray  # (scored training steps,)
    training_lengths: np.ndarray | None = None  # (sequences,): the rows before a forward cut
    predicts_test: bool = True
    # The targets and the labels of the test sequences, as `Batches.with_pseudo_labels` takes them.
    pseudo_labels: tuple[list[np.ndarray], np.ndarray] | None = None
    # These are passed on in `FitOptions`.
    initial_weights: Arrays | None = None
    target_dtype: str = "float64"
    score_weights: np.ndarray | None = None
    score_final: Callable[[np.ndarray], float] | None = None


@dataclass(frozen=True)
class TrainedModel:
    """A job's last event."""

    weights: Arrays
    exported_files: dict[str, bytes]
    history: History
    held_out: StagePredictions
    test: StagePredictions


Event = Progress | Checkpoint | TrainedModel


def run_job(
    estimator: Estimator, data: TrainingData, job: Job, deadline: Deadline, checkpoint: bytes | None
) -> Generator[Event]:
    """Fit one model, from `checkpoint` if there is one, and predict its held-out and test rows."""
    split = _build_split(data.train, job)
    seed = int(np.random.default_rng([job.seed, job.model_index]).integers(1, 2**30))
    options = FitOptions(
        model_index=job.model_index,
        seed=seed,
        owner=job.owner,
        deadline=deadline,
        checkpoint=checkpoint,
        initial_weights=job.initial_weights,
        target_dtype=job.target_dtype,
        score_weights=job.score_weights,
        score_final=job.score_final,
    )
    with contextlib.closing(estimator.fit(split, options)) as events:
        for event in events:
            if isinstance(event, Fitted):
                break
            yield event
        assert isinstance(event, Fitted), "an estimator's last event is `Fitted`"
        held_out = estimator.predict_stages(event.model, split.batches, split.held_out_rows)
        test = {}
        if data.test is not None and job.predicts_test:
            test = estimator.predict_stages(event.model, data.test, data.test.get_scored_rows())
        weights = estimator.save(event.model)
        exported_files = estimator.export_files(event.model)
    yield TrainedModel(weights, exported_files, event.history, held_out, test)


def assemble_training_data(
    data: Dataset,
    spec: ModelSpec,
    feature_set: FeatureSet,
    features: Features,
    *,
    extra: Sequences | None = None,
    trains_on_test: bool = False,
) -> TrainingData:
    """Join the training table's `features` with those of the other tables that a run reads."""
    labels = data.train.labels
    side_input = data.train.side_input
    appended_tables = []
    if extra is not None:
        appended_tables.append((extra, _load_features(extra, feature_set, features, data)))
    test_batches = None
    if data.test is not None:
        test_features = _load_features(data.test, feature_set, features, data)
        test_batches = data.task.build_batches(spec.recipe, test_features, data.test)
        if trains_on_test:
            appended_tables.append(_add_placeholder_labels(data.test, test_features, features))
    for sequences, appended_features in appended_tables:
        features = features.concatenate(appended_features)
        labels = np.concatenate([labels, sequences.labels])
        if side_input is not None and sequences.side_input is not None:
            side_input = side_input.concatenate(sequences.side_input)
        else:
            side_input = None
    train = data.train.with_side_input(side_input)
    train_batches = data.task.build_batches(spec.recipe, features, train)
    return TrainingData(spec, replace(train_batches, labels=labels), test_batches)


def _load_features(
    sequences: Sequences, feature_set: FeatureSet, train_features: Features, data: Dataset
) -> Features:
    return load_or_build_features(
        sequences, feature_set, train_features.schema, data.workspace.features
    )


def _add_placeholder_labels(
    test: Sequences, test_features: Features, train_features: Features
) -> tuple[Sequences, Features]:
    """Return the test table with zeros as labels, which each job replaces by its pseudo-labels."""
    labeled = test.with_labels(np.zeros((test.scored.sum(), len(test.table_schema.outputs))))
    train_weights = train_features.label_weights
    weights = test_features.scored * train_weights[train_weights > 0].mean(dtype=np.float32)
    targets = [np.zeros(len(weights), np.float32) for _ in train_features.target_names]
    columns = test_features.columns + targets
    return labeled, replace(test_features, columns=columns, label_weights=weights)


def _build_split(train: Batches, job: Job) -> TrainingSplit:
    held_out_rows = train.get_scored_rows()[: len(job.held_out_mask)][job.held_out_mask]
    if job.training_lengths is None:
        segments, row_weights = train.build_segments(job.training_sequences, held_out_rows)
    else:
        segments, row_weights = train.build_prefix_segments(
            job.training_sequences, job.training_lengths
        )
    if job.pseudo_labels:
        train = train.with_pseudo_labels(*job.pseudo_labels)
    return TrainingSplit(train, segments, row_weights, held_out_rows)
