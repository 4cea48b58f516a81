"""Training of a couplet model with the shared training loop in `models.fit`."""

import contextlib
import functools
import math
from collections.abc import Generator
from typing import Any

import numpy as np

from vent.couplets.batches import PairDataset
from vent.couplets.corpus import Corpus
from vent.couplets.model import build_network
from vent.couplets.store import SavedModel
from vent.models.devices import report_unused_gpu
from vent.models.events import Checkpoint, DivergenceError, History, Progress
from vent.models.fit import fit
from vent.models.persistence import read_checkpoint, serialize_history, write_checkpoint
from vent.models.trainer import State, Trainer, build_seeded_network
from vent.models.weights import serialize_keras_model
from vent.runtime.deadline import Deadline, DeadlineExceededError
from vent.runtime.progress import log_info, show_progress
from vent.runtime.threads import map_in_threads
from vent.storage.files import atomic_write_bytes, try_remove_file
from vent.storage.locks import acquire_file_lock

MAX_LOSS_RATIO = 10  # divergence threshold, relative to the loss of a uniform distribution


def train_model(
    saved_model: SavedModel, training_corpus: Corpus, validation_corpus: Corpus, deadline: Deadline
) -> None:
    """Start or resume training. If `deadline` expires, the model remains unfinished."""

    def train_and_save(saved_model: SavedModel) -> None:
        checkpoint = read_checkpoint(saved_model.checkpoint_path, saved_model.record.key)
        is_resuming = checkpoint is not None
        with show_progress("Training", initial_status="compiling") as update_progress:
            events = _iter_training_events(
                saved_model, training_corpus, validation_corpus, deadline, checkpoint
            )
            for event in events:
                if isinstance(event, Checkpoint):
                    write_checkpoint(saved_model.checkpoint_path, event.content)
                elif isinstance(event, Progress):
                    update_progress(
                        event.fraction,
                        _format_progress(event.latest_metrics),
                        is_restored=is_resuming,
                    )
                    is_resuming = False
                else:
                    history, model_bytes = event
        atomic_write_bytes(saved_model.history_path, serialize_history(history))
        atomic_write_bytes(saved_model.model_path, model_bytes)
        try_remove_file(saved_model.checkpoint_path)

    with (
        acquire_file_lock(saved_model.directory, wait=False),
        contextlib.suppress(DeadlineExceededError),
    ):
        if not saved_model.finished:
            map_in_threads(train_and_save, [saved_model], 1, deadline)


def _iter_training_events(
    saved_model: SavedModel,
    training_corpus: Corpus,
    validation_corpus: Corpus,
    deadline: Deadline,
    checkpoint: bytes | None,
) -> Generator[Progress | Checkpoint | tuple[History, bytes]]:
    """Yield the events of `fit`, and finally the history and the serialized model."""
    record = saved_model.record
    vocabulary = saved_model.vocabulary
    report_unused_gpu()
    network_factory = functools.partial(build_network, record.recipe, vocabulary)
    network = build_seeded_network(
        network_factory, record.seed + 1, bfloat16=record.recipe.bfloat16
    )
    trainer = Trainer(network, record.recipe)
    model = network.model
    action = "Resuming" if checkpoint else "Training"
    log_info(
        f"{action} {saved_model.name}: preset {record.preset}, "
        f"{model.count_params():,} parameters, {len(vocabulary.characters):,} characters."
    )
    state, history = yield from fit(
        trainer,
        trainer.get_state(model),
        _CoupletEpochSource(saved_model, training_corpus, validation_corpus, trainer),
        resume=checkpoint,
        deadline=deadline,
        fit_schedule_to_deadline=True,
    )
    trainer.assign_weights(state, model)
    yield history, serialize_keras_model(model)


def _format_progress(history_row: dict[str, float]) -> str:
    """Return the progress bar text for `history_row`, or "" if no epoch has completed."""
    if not history_row:
        return ""
    perplexity = history_row["perplexity"]
    return f"validation perplexity {perplexity:.1f} after epoch {history_row['epoch']}"


class _CoupletEpochSource:
    """Implements the `EpochSource` protocol of `models.fit`, which defines the public names."""

    def __init__(
        self,
        saved_model: SavedModel,
        training_corpus: Corpus,
        validation_corpus: Corpus,
        trainer: Trainer,
    ) -> None:
        recipe = saved_model.record.recipe
        vocabulary = saved_model.vocabulary
        self._training_dataset = PairDataset(training_corpus, vocabulary, recipe)
        self._validation_dataset = PairDataset(validation_corpus, vocabulary, recipe)
        self._trainer = trainer
        self._seed = saved_model.record.seed
        self._steps_per_call = recipe.steps_per_call
        self._max_loss = MAX_LOSS_RATIO * math.log(len(vocabulary))
        self._get_epoch_groups = functools.lru_cache(maxsize=1)(self._build_epoch_groups)
        self.epochs = recipe.epochs
        self.owner = saved_model.record.key
        self.steps = recipe.steps_per_call * len(self._get_epoch_groups(0))

    def build_batches(self, epoch: int, start_step: int) -> Any:
        """Return `(inputs, labels)` for `steps_per_call` steps, beginning at `start_step`."""
        pair_indices = self._get_epoch_groups(epoch)[start_step // self._steps_per_call]
        rng = np.random.default_rng([self._seed, epoch, start_step])
        return self._training_dataset.build_batches(pair_indices, rng)

    def evaluate(self, state: State, epoch: int, loss: float) -> dict[str, float]:
        """Return the validation perplexity. Raise `DivergenceError` if `loss` is too high."""
        if loss > self._max_loss:
            reason = f"the loss is {loss:.3g}; expected at most {self._max_loss:.3g}"
            raise DivergenceError.from_epoch(epoch, reason)
        compute_logits = functools.partial(self._trainer.predict, state)
        return {"perplexity": self._validation_dataset.compute_perplexity(compute_logits)}

    def _build_epoch_groups(self, epoch: int) -> list[np.ndarray]:
        """Return the shuffled pair indices of `epoch`, as `(steps_per_call, lines)` arrays."""
        rng = np.random.default_rng([self._seed, epoch])
        return self._training_dataset.group_pair_indices(self._steps_per_call, rng)
