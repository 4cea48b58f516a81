"""The output head of a network. Featurization reads its targets, so Keras is imported lazily."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from vent.models.config import ModelConfig

# The attributes of every `Head`. Any other attribute is a `read` function under a target's name.
HEAD_ATTRIBUTES = ("layer", "read", "targets", "loss", "optimiser")


class Head:
    """The output head of a network: its last layer, targets, loss and prediction function.

    A custom head learns the targets in their original units, without standardization.

    Args:
        layer: `f(x, targets, recipe)`, from a Keras tensor of (sequences, steps, units) and the
            number of targets to the outputs, (sequences, steps, any).
        read: From the outputs to the predictions: (sequences, steps), with a last axis if the task
            has several targets. By default, the first outputs.
        targets: Named polars expressions of the task's targets. By default, the recipe's.
        loss: `f(targets, outputs)`, of shape (sequences, steps, targets). By default, the recipe's.
        optimiser: "adam" trains the layer with Adam and no weight decay. "recipe" trains its
            matrices with the recipe's optimizer.

    Example:
        positive = api.Head(lambda x, targets, recipe: keras.layers.Dense(targets, "softplus")(x))
    """

    def __init__(
        self,
        layer: Callable[[Any, int, Any], Any],
        read: Callable[[Any], Any] | None = None,
        targets: Sequence[Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        optimiser: Literal["adam", "recipe"] = "adam",
        **read_by_target: Callable[[Any], Any],
    ) -> None:
        self.layer = layer
        self.read = read
        self.targets = targets
        self.loss = loss
        self.optimiser = optimiser
        # The source code and the pickles stored in format 2 runs name `read` after the target.
        vars(self).update(read_by_target)

    @property
    def read_by_target(self) -> dict[str, Callable[[Any], Any]]:
        return {name: value for name, value in vars(self).items() if name not in HEAD_ATTRIBUTES}

    def get_reader(self, output_count: int) -> Callable[[Any], Any]:
        """Return the function from outputs to predictions, which have no last axis if it is 1."""
        read = next(iter(self.read_by_target.values()), self.read)
        if read is not None:
            return read
        if output_count == 1:
            return _get_first_output
        return lambda outputs: outputs[..., :output_count]


def _get_first_output(outputs: Any) -> Any:
    return outputs[..., 0]


def _apply_linear_layer(x: Any, target_count: int, recipe: ModelConfig) -> Any:
    from vent.models.backend import keras

    outputs = keras.layers.Dense(target_count, dtype="float32")(x)
    if recipe.output_scale == 1:
        return outputs
    return keras.layers.Rescaling(recipe.output_scale, dtype="float32")(outputs)


regression = Head(_apply_linear_layer)
