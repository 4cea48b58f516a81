"""The events and errors of training, locally or on Ray. This module does not import Keras."""

from dataclasses import dataclass

from vent.runtime.errors import VentError, format_option

History = list[dict[str, float]]  # one row of metrics per epoch


class DivergenceError(VentError):
    """The loss, a weight or the predictions have grown without bound."""

    epoch: int | None = None  # 1-based

    @classmethod
    def from_epoch(cls, epoch: int, reason: str) -> "DivergenceError":
        return cls(
            f"Training diverged in epoch {epoch}: {reason}. "
            f"Try a lower learning_rate with {format_option('--set')}.",
            epoch=epoch,
        )


class WeightShapeError(Exception):
    """Stored weights are readable, but their names or shapes differ from this network's."""


@dataclass(frozen=True)
class Progress:
    fraction: float  # from 0 to 1
    latest_metrics: dict[str, float]  # the last row of the history; empty during the first epoch


@dataclass(frozen=True)
class Checkpoint:
    """The serialized training state. Passing `content` to `fit` resumes from this point."""

    content: bytes
