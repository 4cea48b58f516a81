from typing import NamedTuple

import numpy as np
import pytest

from vent.models.keras_estimator.network import build_network
from vent.ventilator.presets import PRESETS
from vent.ventilator.task import VENTILATOR

SIZE_SETTINGS = {"width": 16, "blocks": 1, "heads": 2, "feed_forward": 16, "match_inputs": False}


class Batch(NamedTuple):
    features: np.ndarray  # (4, 6, 5)
    present: np.ndarray  # (4, 6), false for padding
    targets: np.ndarray  # (4, 6, 3)

    @property
    def inputs(self):
        return self.features, self.present

    @property
    def weights(self):
        return np.broadcast_to(self.present[..., None], self.targets.shape).astype("float32")

    def stack_steps(self, step_count):
        """Return `(inputs, labels)` for `step_count` training steps on this batch."""
        features, present, targets, weights = (
            np.stack([array] * step_count) for array in (*self, self.weights)
        )
        return (features, present), [(targets, weights)]


@pytest.fixture(scope="session")
def batch():
    """Four padded sequences of lengths 6, 4, 6 and 1."""
    values = np.random.default_rng(0).normal(size=(4, 6, 8)).astype("float32")
    present = np.arange(6) < np.array([[6], [4], [6], [1]])
    return Batch(values[..., :5], present, values[..., 5:])


@pytest.fixture(scope="session")
def build_tiny_network():
    """A function that returns the recipe and the network of a preset at width 16, for `batch`."""

    def build_tiny_network(preset="small", **settings):
        recipe = VENTILATOR.apply_settings(PRESETS[preset].recipe, SIZE_SETTINGS | settings)
        spec = VENTILATOR.build_model_spec(recipe, (np.ones(5), np.full(5, 2.0)), 3, 1)
        return recipe, build_network(spec, seed=1)

    return build_tiny_network


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def randomize_weights(rng):
    """A function that assigns normally distributed weights to a Keras model or layer."""

    def randomize_weights(model):
        model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])

    return randomize_weights
