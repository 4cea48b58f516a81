"""Registration of user-defined objects for Keras deserialization."""

import sys
from types import FunctionType
from typing import Any

from vent.storage.user_code.modules import is_user_module


def register_with_keras(model: Any) -> None:
    """Add the user-defined classes and functions in `model` to Keras's custom objects."""
    saving = sys.modules["keras"].saving
    for layer in model._flatten_layers():
        for value in (layer, *vars(layer).values()):
            definition = value if isinstance(value, FunctionType) else type(value)
            if is_user_module(definition.__module__):
                saving.get_custom_objects()[saving.get_registered_name(definition)] = definition
