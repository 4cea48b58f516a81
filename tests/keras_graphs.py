"""Reduces the time to trace and optimize graphs, which dominates the training of a tiny network.

This affects only the pytest process. Subprocesses run with the product's defaults.
"""

import contextlib
import functools
import re
from dataclasses import replace

MAX_CACHED_GRAPH_COUNT = 16
LAYER_NAME_SUFFIX_PATTERN = re.compile(r'_\d+(?=")')  # Keras numbers the layers of a process.


def configure_graphs():
    """Disable TensorFlow's graph optimizer, and share the graphs of identical networks."""
    from vent.couplets import training
    from vent.models import backend
    from vent.models.keras_estimator import engine

    if not backend.IS_JAX:
        _set_graph_optimizer(enabled=False)
    engine.Trainer = training.Trainer = _create_cached_trainer


@contextlib.contextmanager
def enable_graph_optimizer():
    """Train as a subprocess does, for a bitwise comparison: the optimizer changes the rounding."""
    previous_state = _set_graph_optimizer(enabled=True)
    try:
        yield
    finally:
        _set_graph_optimizer(enabled=previous_state)


def _set_graph_optimizer(*, enabled):
    """Return whether the optimizer was enabled."""
    from vent.models.backend import tf

    was_disabled = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not enabled})
    return not was_disabled


@functools.lru_cache(MAX_CACHED_GRAPH_COUNT)
def get_cache_entry(recipe_text, model_json):
    return {}


def _create_cached_trainer(network, recipe):
    """Return a `Trainer` with the graphs of an earlier one that had the same recipe and model.

    Weights and batches are arguments of the graphs, and the feature scaling is in the model's JSON.
    """
    from vent.models.trainer import Trainer

    trainer = Trainer(network, recipe)
    if getattr(recipe, "user_network_parts", None):  # The key would not identify their code.
        return trainer
    entry = get_cache_entry(
        repr(replace(recipe, epochs=1, learning_rate=1)),  # Neither is a constant of a graph.
        LAYER_NAME_SUFFIX_PATTERN.sub("", network.model.to_json()),
    )
    for name in ("_compiled_steps", "_compiled_forward"):
        setattr(trainer, name, entry.setdefault(name, getattr(trainer, name)))
    return trainer
