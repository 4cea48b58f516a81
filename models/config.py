"""The architecture and training settings of a network. This module does not import Keras.

The defaults must never change: a run's identity holds only the settings that differ from them.
"""

from dataclasses import dataclass, field

from vent.runtime.errors import SettingError
from vent.runtime.settings import bounded_field, choice_field


@dataclass(frozen=True)
class TrainingConfig:
    batch_size: int = bounded_field(64, 1, 65536)
    optimiser: str = choice_field("muon", "adam", "soap")
    learning_rate: float = bounded_field(0.015, 1e-8, 1e6)
    weight_decay: float = bounded_field(0.6, 0, 10)
    # Whether the decay is multiplied by min(batch loss, 1). With standardized targets, this
    # regularizes noisy data strongly and clean data weakly.
    decay_follows_loss: bool = False
    momentum: float = bounded_field(0.95, 0, 0.999)  # of Muon and SOAP
    muon_rounds: int = bounded_field(5, 3, 5)  # Newton-Schulz iterations per update
    # "cosine" and "linear" warm up, then decay once. "restarts" has three cosine cycles.
    schedule: str = choice_field("cosine", "linear", "restarts")
    warmup: float = bounded_field(0.05, 0, 0.9)  # as a fraction of the training
    # A model is the moving average of its weights over about this fraction of the steps so far.
    averaging: float = bounded_field(0.0, 0, 1)
    steps_per_call: int = bounded_field(8, 1, 1024)
    xla: bool = False  # TensorFlow only: JAX always compiles with XLA
    bfloat16: bool = False

    def __post_init__(self) -> None:
        if self.schedule == "restarts" and self.warmup:
            raise SettingError(
                f"warmup does nothing with schedule=restarts; got warmup={self.warmup}. Omit it.",
                setting="warmup",
            )


@dataclass(frozen=True)
class ModelConfig:
    """The regressor's architecture. `block` (comma-separated), `head` and `loss` name parts."""

    block: str = "convolution"
    head: str = "regression"
    loss: str = "absolute"
    width: int = bounded_field(64, 4, 2048)
    blocks: int = bounded_field(3, 1, 48)
    heads: int = bounded_field(4, 1, 64)
    feed_forward: int = bounded_field(128, 4, 8192)
    dropout: float = bounded_field(0.0, 0, 0.9)
    # Whether a batch's sequences share one dropout mask, which saves a tenth of a CPU's step.
    shared_dropout: bool = False
    input_norm: bool = False  # layer normalization before the first block
    head_activation: str = choice_field("silu", "selu")
    # The factor on the last layer's output, which maps unit-scale activations to the target range.
    output_scale: float = bounded_field(1.0, 1e-3, 1e6)
    scale_targets: bool = False  # whether the built-in head learns standardized targets
    # The number of preceding steps that the first layer reads; also following steps, unless causal.
    reach: int = bounded_field(0, 0, 256)
    match_inputs: bool = False  # whether a second stage reads the task's side input
    steps: int = bounded_field(0, 0, 8192)  # the fixed sequence length; 0 for a variable length
    causal: bool = field(default=False, repr=False)  # from the task: no step reads a later one

    @property
    def block_labels(self) -> list[str]:
        return self.block.split(",")


def add_implied_warmup(changes: dict[str, object]) -> dict[str, object]:
    """Return `changes` with `warmup=0` as a default if they select `schedule=restarts`."""
    if str(changes.get("schedule")).strip() == "restarts":
        return {"warmup": 0.0} | changes
    return dict(changes)
