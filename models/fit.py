"""The training loop. It yields checkpoints instead of writing files, and resumes exactly."""

import io
import json
import math
import time
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import numpy as np

from vent.models.backend import keras, ops
from vent.models.devices import require_bfloat16
from vent.models.events import Checkpoint, DivergenceError, History, Progress
from vent.models.persistence import POSITION_KEY
from vent.models.schedules import compute_learning_rate
from vent.models.trainer import State, Trainer
from vent.runtime.deadline import Deadline, DeadlineExceededError
from vent.storage.records import read_arrays, serialize_arrays

# The checkpoint interval grows with the checkpoint's size: a mounted Drive may keep every version.
MIN_CHECKPOINT_INTERVAL_SECONDS = 60.0
MAX_CHECKPOINT_INTERVAL_SECONDS = 600.0
CHECKPOINT_BYTES_PER_SECOND = 100_000  # 360 MB per hour
MAX_CHECKPOINT_TIME_FRACTION = 0.05  # bounds the time spent on checkpoints on a slow disk
# A schedule fitted to a deadline reserves the smaller of these for the last evaluation and save.
RESERVED_TIME_FRACTION = 0.15
MAX_RESERVED_SECONDS = 30.0


class EpochSource(Protocol):
    """The training data of one model. Its order must depend only on the seed and the epoch."""

    epochs: int
    steps: int  # in each epoch
    owner: str  # the tag that identifies this model's checkpoints

    def build_batches(self, epoch: int, start_step: int) -> Any:
        """Return `(inputs, labels)` for one call's steps from `start_step`, stacked on axis 0."""

    def evaluate(self, state: State, epoch: int, loss: float) -> dict[str, float]:
        """Return the history's scores after the 1-based `epoch`, or raise `DivergenceError`.

        Held-out scores are only recorded; they never select an epoch.
        """


@dataclass
class TrainingPosition:
    """The loop's counters. Checkpoints store them under these field names."""

    epoch: int = 0
    step: int = 0  # within the epoch
    done: float = 0.0  # the completed fraction of the schedule
    seconds: float = 0.0
    history: History = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.done == 1 and not self.step


def fit(
    trainer: Trainer,
    state: State,
    data: EpochSource,
    *,
    resume: bytes | None,
    deadline: Deadline,
    fit_schedule_to_deadline: bool = False,
) -> Generator[Progress | Checkpoint, None, tuple[State, History]]:
    """Train from `state`, or from the checkpoint `resume`. Return the final state and the history.

    At the deadline this yields a checkpoint and raises `DeadlineExceededError`. With
    `fit_schedule_to_deadline`, it instead compresses the schedule to finish before the deadline.
    """
    if trainer.training.bfloat16:
        require_bfloat16()
    position = TrainingPosition()
    if resume is not None:
        arrays = read_arrays(io.BytesIO(resume))
        position = TrainingPosition(**json.loads(str(arrays.pop(POSITION_KEY))))
        state = trainer.from_arrays(arrays, state)
    start_time = time.monotonic() - position.seconds
    last_save_time = time.monotonic()
    has_checkpoint = resume is not None
    checkpoint_size = 0 if resume is None else len(resume)
    save_seconds = 0.0
    call_seconds = 0.0
    compilation_keys = set()
    reserved_seconds = min(
        RESERVED_TIME_FRACTION * deadline.remaining_seconds, MAX_RESERVED_SECONDS
    )
    try:
        yield _create_progress(position)
        while not position.is_finished:
            call_start_time = time.monotonic()
            previous_fraction = position.done
            available_seconds = deadline.remaining_seconds - reserved_seconds
            if position.done < 1 and position.step < data.steps:
                deadline.check(0 if fit_schedule_to_deadline else 2 * call_seconds + save_seconds)
                batches = data.build_batches(position.epoch, position.step)
                state = _run_steps(trainer, state, data, position, batches)
                elapsed_seconds = time.monotonic() - call_start_time
                # A call that compiles is unusually slow, so keep the previous call's duration.
                compilation_key = trainer.get_compilation_key(batches)
                if compilation_key in compilation_keys:
                    call_seconds = elapsed_seconds
                compilation_keys.add(compilation_key)
                if fit_schedule_to_deadline and call_seconds:
                    time_fraction = 1.0
                    if elapsed_seconds < available_seconds:
                        time_fraction = _advance_fraction(
                            previous_fraction, call_seconds, available_seconds
                        )
                    position.done = max(position.done, time_fraction)
            else:
                state = _finish_epoch(trainer, state, data, position, start_time)
            position.seconds = time.monotonic() - start_time

            interval_seconds = save_seconds / MAX_CHECKPOINT_TIME_FRACTION
            # The first checkpoint is written no later than the end of the first epoch.
            if has_checkpoint or position.step > 0:
                interval_seconds = max(interval_seconds, _get_checkpoint_interval(checkpoint_size))
            current_time = time.monotonic()
            if current_time - last_save_time >= interval_seconds or position.is_finished:
                checkpoint = _create_checkpoint(trainer, state, position, data.owner)
                yield checkpoint
                last_save_time = time.monotonic()
                save_seconds = last_save_time - current_time
                has_checkpoint = True
                checkpoint_size = len(checkpoint.content)
            yield _create_progress(position)
    except DeadlineExceededError:
        yield _create_checkpoint(trainer, state, position, data.owner)
        raise
    return state, position.history


def _get_checkpoint_interval(byte_count: int) -> float:
    """Return the seconds to wait after a checkpoint of `byte_count` bytes."""
    seconds = byte_count / CHECKPOINT_BYTES_PER_SECOND
    return min(max(seconds, MIN_CHECKPOINT_INTERVAL_SECONDS), MAX_CHECKPOINT_INTERVAL_SECONDS)


def _advance_fraction(fraction: float, elapsed: Any, remaining: float) -> Any:
    """Return the schedule's completed fraction after `elapsed` of `remaining` steps or seconds."""
    return fraction + (1 - fraction) * elapsed / remaining


def _run_steps(
    trainer: Trainer, state: State, data: EpochSource, position: TrainingPosition, batches: Any
) -> State:
    """Return the state after training on `batches`, and advance `position`."""
    step_count = keras.tree.flatten(batches)[0].shape[0]
    remaining_steps = (data.epochs - position.epoch) * data.steps - position.step
    fractions = _advance_fraction(position.done, np.arange(step_count), remaining_steps)
    state = trainer.advance(state, batches, compute_learning_rate(trainer.training, fractions))
    position.step += step_count
    if step_count < remaining_steps:
        position.done = _advance_fraction(position.done, step_count, remaining_steps)
    else:
        position.done = 1.0
    return state


def _finish_epoch(
    trainer: Trainer, state: State, data: EpochSource, position: TrainingPosition, start_time: float
) -> State:
    """Append the epoch's row to the history, and return the state with `loss_sum` reset."""
    _require_finite_state(state, position)
    epoch = position.epoch + 1
    loss = float(state.loss_sum) / position.step
    # The offset selects the end of a cycle, not the restart that follows it.
    learning_rate = compute_learning_rate(trainer.training, np.array(position.done - 1e-9))
    row = {
        "epoch": epoch,
        "learning_rate": float(learning_rate),
        "loss": loss,
        **data.evaluate(state, epoch, loss),
        "seconds": time.monotonic() - start_time,
    }
    position.history.append(row)
    position.epoch = epoch
    position.step = 0
    return state._replace(loss_sum=np.float32(0))


def _create_progress(position: TrainingPosition) -> Progress:
    return Progress(position.done, position.history[-1] if position.history else {})


def _require_finite_state(state: State, position: TrainingPosition) -> None:
    is_finite = math.isfinite(float(state.loss_sum)) and all(
        np.isfinite(ops.convert_to_numpy(weight)).all() for weight in state.weights
    )
    if not is_finite:
        raise DivergenceError.from_epoch(
            position.epoch + 1, "the loss or a weight is NaN or infinite"
        )


def _create_checkpoint(
    trainer: Trainer, state: State, position: TrainingPosition, owner: str
) -> Checkpoint:
    _require_finite_state(state, position)  # A diverged state is never saved.
    arrays = {POSITION_KEY: json.dumps(asdict(position)), **trainer.to_arrays(state)}
    return Checkpoint(serialize_arrays(arrays, owner))
