"""Packs a network's weights into a few tensors, so that an update takes few operations."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from vent.models.backend import Tensor, keras, ops

MIN_MATRIX_DIMENSION = 16  # A smaller kernel, such as a depthwise one, is trained as a vector.


class Packing:
    """Two parameter groups: matrices, which get weight decay and Muon or SOAP, and the rest.

    Matrices of one shape become one stack, (matrices, rows, columns). The rest, and the variables
    in `adam_only`, become one vector, which comes first.
    """

    def __init__(
        self, variables: Sequence[keras.Variable], adam_only: Sequence[keras.Variable]
    ) -> None:
        self._shapes = [tuple(variable.shape) for variable in variables]
        self._vector_indices: list[int] = []
        self._indices_by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        adam_only_ids = set(map(id, adam_only))
        for index, variable in enumerate(variables):
            matrix_shape = _get_matrix_shape(variable)
            if matrix_shape is None or id(variable) in adam_only_ids:
                self._vector_indices.append(index)
            else:
                self._indices_by_shape[matrix_shape].append(index)

    def pack(self, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        vector = np.concatenate([weights[index].ravel() for index in self._vector_indices])
        return [vector] + [
            np.stack([weights[index].reshape(matrix_shape) for index in indices])
            for matrix_shape, indices in self._indices_by_shape.items()
        ]

    def unpack(self, packed: Sequence[Tensor], array_module: Any = ops) -> list[Tensor]:
        """Return each variable's value. `array_module` is `keras.ops` in a graph, else numpy."""
        vector, *stacks = packed
        sizes = [math.prod(self._shapes[index]) for index in self._vector_indices]
        split_points = np.cumsum(sizes, dtype=int)[:-1].tolist()
        values = dict(
            zip(self._vector_indices, array_module.split(vector, split_points), strict=True)
        )
        for indices, stack in zip(self._indices_by_shape.values(), stacks, strict=True):
            matrices = stack if array_module is np else ops.unstack(stack)
            values.update(zip(indices, matrices, strict=True))
        return [
            array_module.reshape(values[index], shape) for index, shape in enumerate(self._shapes)
        ]


def _get_matrix_shape(variable: keras.Variable) -> tuple[int, int] | None:
    """Return the (rows, columns) of a kernel that is trained as a matrix, or else None."""
    shape = tuple(variable.shape)
    if len(shape) < 2 or variable.name in ("bias", "embeddings"):
        return None
    matrix_shape = math.prod(shape[:-1]), shape[-1]
    if min(matrix_shape) >= MIN_MATRIX_DIMENSION or "recurrent" in variable.name:
        return matrix_shape
    return None
