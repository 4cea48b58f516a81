import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from vent.models import backend
from vent.models.backend import keras, ops
from vent.models.config import TrainingConfig
from vent.models.events import Checkpoint, DivergenceError, Progress
from vent.models.fit import fit
from vent.models.trainer import Network, Trainer
from vent.runtime.deadline import Deadline, DeadlineExceededError


@dataclass
class StubEpochSource:
    """An `EpochSource` whose batches come from `build_batches(epoch, start_step)`."""

    build_batches: object
    epochs: int = 3
    steps: int = 4
    owner: str = "test"

    def evaluate(self, state, epoch, loss):
        return {}


def run_to_completion(events):
    """Exhaust the generator `events`, and return its return value."""
    while True:
        try:
            next(events)
        except StopIteration as stop:
            return stop.value


@pytest.fixture(scope="module")
def start_fit(build_tiny_network):
    """`fit`, bound to one compiled trainer and its initial state."""
    recipe, network = build_tiny_network(block="convolution", dropout=0.2)
    trainer = Trainer(network, replace(recipe, learning_rate=0.01))
    initial_state = trainer.get_state(network.model)
    return functools.partial(fit, trainer, initial_state, resume=None, deadline=Deadline())


@pytest.fixture
def clock(monkeypatch):
    """A fake monotonic clock for `fit` and `Deadline`. Tests advance `clock.seconds`."""
    clock = SimpleNamespace(seconds=0)
    for module in ("vent.models.fit", "vent.runtime.deadline"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.mark.jax
def test_a_fit_resumed_within_an_epoch_equals_an_uninterrupted_fit(start_fit, batch):
    source = StubEpochSource(lambda epoch, start_step: batch.stack_steps(2))
    expected_state, expected_history = run_to_completion(start_fit(source))
    deadline = Deadline()
    with pytest.raises(DeadlineExceededError):
        for event in start_fit(source, deadline=deadline):
            if isinstance(event, Checkpoint):
                checkpoint = event.content
            elif event.fraction > 0.45:
                deadline.expire()

    state, history = run_to_completion(start_fit(source, resume=checkpoint))
    keras.tree.map_structure(np.testing.assert_array_equal, state.weights, expected_state.weights)
    assert [row["loss"] for row in history] == [row["loss"] for row in expected_history]
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_nan_loss_raises_a_divergence_error_with_its_epoch(start_fit, batch):
    nan_batch = batch._replace(features=np.full_like(batch.features, np.nan))

    def build_batches(epoch, start_step):
        return (nan_batch if epoch == 1 else batch).stack_steps(2)

    with pytest.raises(DivergenceError) as exc_info:
        run_to_completion(start_fit(StubEpochSource(build_batches)))
    assert exc_info.value.epoch == 2


@pytest.mark.parametrize(
    ("byte_count", "expected_times"), [(10**5, [10, 70, 130, 150]), (10**7, [10, 110, 150])]
)
def test_the_interval_after_the_first_checkpoint_depends_on_its_size(
    byte_count, expected_times, start_fit, batch, clock, monkeypatch
):
    monkeypatch.setattr("vent.models.fit.serialize_arrays", lambda *_: bytes(byte_count))

    def build_batches(epoch, start_step):
        clock.seconds += 5  # An epoch has two calls.
        return batch.stack_steps(2)

    events = start_fit(StubEpochSource(build_batches, epochs=15))
    assert [clock.seconds for event in events if isinstance(event, Checkpoint)] == expected_times


@pytest.mark.jax
@pytest.mark.skipif(not backend.IS_JAX, reason="TensorFlow compiles once for all shapes")
def test_compilation_time_does_not_advance_a_schedule_fitted_to_a_deadline(clock):
    def build_batches(epoch, start_step):
        """Cycle through three shapes. A call takes 1 s, or 200 s with a new shape."""
        clock.seconds += 200 if start_step < 3 else 1
        return np.ones((1, 1 + start_step % 3, 5), "float32"), np.ones(1)

    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
    trainer = Trainer(Network(model, lambda _, outputs: ops.mean(outputs)), TrainingConfig())
    events = fit(
        trainer,
        trainer.get_state(model),
        StubEpochSource(build_batches, epochs=1, steps=100_000),
        resume=None,
        deadline=Deadline(1000),
        fit_schedule_to_deadline=True,
    )
    fractions = [event.fraction for event in events if isinstance(event, Progress)]
    assert fractions[3] < 0.001
    assert fractions[3 + 185] == pytest.approx(0.5, abs=0.01)  # half of the remaining 370 s
    assert fractions[-1] == 1
    assert clock.seconds == 970
