"""Converts a model's weights to and from the named arrays that runs and checkpoints store."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vent.models.backend import keras
from vent.models.events import WeightShapeError
from vent.storage.records import check_zip

NamedArrays = dict[str, np.ndarray]


def build_weight_names(variables: Sequence[keras.Variable]) -> list[str]:
    """Return each variable's path, with layers indexed within the model: `dense_0/kernel`.

    Keras indexes layers across the whole process, so its paths differ between builds.
    """
    layer_paths = [
        [_split_index_suffix(component) for component in variable.path.split("/")[:-1]]
        for variable in variables
    ]
    indices_by_stem = defaultdict(set)
    for layer_path in layer_paths:
        for stem, global_index in layer_path:
            indices_by_stem[stem].add(global_index)

    names = []
    name_counts = Counter[str]()
    for layer_path, variable in zip(layer_paths, variables, strict=True):
        components = [
            f"{stem}_{sorted(indices_by_stem[stem]).index(global_index)}"
            for stem, global_index in layer_path
        ]
        variable_stem, _ = _split_index_suffix(variable.name)
        name = "/".join([*components, variable_stem])
        duplicate_count = name_counts[name]
        names.append(f"{name}_{duplicate_count}" if duplicate_count else name)
        name_counts[name] += 1
    return names


def get_named_weights(model: keras.Model) -> NamedArrays:
    return dict(zip(build_weight_names(model.weights), model.get_weights(), strict=True))


def set_weights(model: keras.Model, weights: Mapping[str, np.ndarray]) -> None:
    """Assign `weights` to `model`. Raise `WeightShapeError` if a name or a shape differs."""
    names = build_weight_names(model.weights)
    model_shapes = {
        name: tuple(weight.shape) for name, weight in zip(names, model.weights, strict=True)
    }
    stored_shapes = {name: weight.shape for name, weight in weights.items()}
    for name in model_shapes | stored_shapes:
        stored_shape = stored_shapes.get(name, "absent")
        model_shape = model_shapes.get(name, "absent")
        if stored_shape != model_shape:
            raise WeightShapeError(
                f"{name} is {stored_shape} in the stored weights and {model_shape} in the network"
            )
    model.set_weights([weights[name] for name in names])


def load_keras_weights(model: keras.Model, path: Path) -> None:
    """Load only the weights of a .keras file, which works across Keras versions."""
    check_zip(path)
    try:
        model.load_weights(path)
    except ValueError as error:
        raise WeightShapeError(str(error).splitlines()[0].rstrip(".:")) from error


def serialize_keras_model(model: keras.Model) -> bytes:
    with tempfile.TemporaryDirectory() as temp_directory:  # Keras saves only to a path.
        path = Path(temp_directory) / "model.keras"
        model.save(path)
        return path.read_bytes()


def _split_index_suffix(name: str) -> tuple[str, int]:
    """Return ("dense", 3) for "dense_3", and ("dense", 0) for "dense"."""
    stem, separator, suffix = name.rpartition("_")
    if separator and suffix.isdecimal():
        return stem, int(suffix)
    return name, 0
