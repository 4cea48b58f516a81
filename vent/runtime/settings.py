"""Parsing and validation of KEY=VALUE overrides for frozen dataclasses, and of arguments.

Scalars are parsed by Python's constructors, as `msgspec.convert` accepts only JSON's numbers and
would reject `dropout=.1` and `epochs=1_000`.
"""

import dataclasses
import difflib
import json
import math
import operator
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_origin

from vent.runtime.errors import ArgumentError, SettingError, format_option

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# Abbreviations that are too short for difflib to resolve.
SETTING_ABBREVIATIONS = {"lr": "learning_rate"}
# Options that users mistake for settings.
OPTION_NAMES = ("seed", "folds", "name", "preset")
TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
BOOLEAN_LITERALS = {"true": True, "false": False}


def bounded_field(default: float, minimum: float, maximum: float) -> Any:
    """Return a dataclass field whose overrides must lie in [`minimum`, `maximum`]."""
    return dataclasses.field(default=default, metadata={"range": (minimum, maximum)})


def choice_field(default: str, *alternatives: str) -> Any:
    """Return a dataclass field whose overrides must be `default` or one of `alternatives`."""
    return dataclasses.field(default=default, metadata={"choices": (default, *alternatives)})


def get_setting_fields(settings: "DataclassInstance") -> dict[str, dataclasses.Field]:
    """Return the fields that users may set, by name. Fields with `repr=False` are internal."""
    return {field.name: field for field in dataclasses.fields(settings) if field.repr}


def get_setting_values(settings: "DataclassInstance") -> dict[str, Any]:
    """Return the values of the fields that users may set, by name."""
    return {name: getattr(settings, name) for name in get_setting_fields(settings)}


def diff_settings(settings: "DataclassInstance", baseline: "DataclassInstance") -> dict[str, Any]:
    """Return the values of `settings` that differ from those of `baseline`, by name."""
    values = get_setting_values(settings)
    return {name: value for name, value in values.items() if value != getattr(baseline, name)}


def override_settings[Settings: "DataclassInstance"](
    settings: Settings, overrides: Mapping[str, object]
) -> Settings:
    """Return a copy of `settings` with `overrides`, whose values may be unparsed strings."""
    return dataclasses.replace(settings, **parse_setting_overrides(settings, overrides))


def parse_setting_overrides(
    settings: "DataclassInstance", overrides: Mapping[str, object]
) -> dict[str, Any]:
    """Convert `overrides` to the field types of `settings`, or raise `SettingError`."""
    fields = get_setting_fields(settings)
    for name in overrides:
        if name not in fields:
            suggestion = _suggest_setting(name, list(fields))
            hint = f" Did you mean {suggestion}?" if suggestion else ""
            raise SettingError(
                f"There is no setting {name!r}.{hint} The settings are: {', '.join(fields)}.",
                setting=name,
            )
    return {name: _parse_value(fields[name], value) for name, value in overrides.items()}


def format_setting_value(value: object) -> str:
    """Format a setting's value in the syntax of --set."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}={weight:g}" for name, weight in value.items())
    if isinstance(value, tuple | list):
        return ",".join(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def validate_int(argument_name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return a Python or numpy integer in [`minimum`, `maximum`] as an int."""
    try:
        integer = operator.index(value)
    except TypeError:
        raise ArgumentError(
            f"{argument_name} must be an integer, not {value!r}.", argument=argument_name
        ) from None
    if not minimum <= integer <= maximum:
        raise ArgumentError(
            f"{argument_name} must be from {minimum} to {maximum}, not {integer}.",
            argument=argument_name,
        )
    return integer


def get_choice[Choice](choices: Mapping[str, Choice], key: str, argument_name: str) -> Choice:
    """Return `choices[key]`, or raise an `ArgumentError` that lists the valid keys."""
    if key not in choices:
        raise ArgumentError(
            f"{argument_name} must be one of {', '.join(choices)}, not {key!r}.",
            argument=argument_name,
        )
    return choices[key]


def split_list_text(text: str) -> list[str]:
    """Split `a,b`, or the TOML forms `["a", "b"]` and `{a = 1}`, into its non-empty items."""
    items = re.sub(r"""^[\[{]|[\]}]$|["']""", "", text.strip()).split(",")
    return [item.strip() for item in items if item.strip()]


def _suggest_setting(unknown_name: str, valid_names: list[str]) -> str | None:
    if unknown_name in SETTING_ABBREVIATIONS:
        return SETTING_ABBREVIATIONS[unknown_name]
    if unknown_name in OPTION_NAMES:
        return f"the option {format_option(f'--{unknown_name}')}"
    similar_names = difflib.get_close_matches(str(unknown_name), valid_names, n=1)
    return similar_names[0] if similar_names else None


def _parse_value(field: dataclasses.Field, value: Any) -> object:
    if get_origin(field.type) is tuple:
        return _parse_names(field, value)
    if get_origin(field.type) is dict:
        return _parse_weights(field, value)
    return _parse_scalar(field, str(value).strip())


def _parse_scalar(field: dataclasses.Field, text: str) -> object:
    field_type: Any = field.type
    try:
        value = BOOLEAN_LITERALS[text.lower()] if field_type is bool else field_type(text)
    except (KeyError, ValueError):
        raise _make_setting_error(field, TYPE_DESCRIPTIONS[field_type], repr(text)) from None
    minimum, maximum = field.metadata.get("range", (-math.inf, math.inf))
    if field_type in (int, float) and not minimum <= value <= maximum:
        raise _make_setting_error(field, f"from {minimum:g} to {maximum:g}", text)
    choices = field.metadata.get("choices")
    if choices and value not in choices:
        raise _make_setting_error(field, f"one of {', '.join(choices)}", repr(text))
    return value


def _parse_names(field: dataclasses.Field, value: Any) -> tuple[str, ...]:
    names = split_list_text(value) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise _make_setting_error(field, "a list of names", repr(value))
    return tuple(names)


def _parse_weights(field: dataclasses.Field, value: Any) -> dict[str, float]:
    error = _make_setting_error(field, "names with weights of 0 or more (a=2,b=1)", repr(value))
    pairs = value
    if isinstance(value, str):  # The last separator counts, as in state=fault=2.
        pairs = [re.split("[=:](?=[^=:]*$)", item) for item in split_list_text(value)]
    try:
        weights = {name.strip(): float(weight) for name, weight in dict(pairs).items()}
    except (AttributeError, TypeError, ValueError):
        raise error from None
    if not all(0 <= weight < math.inf for weight in weights.values()):
        raise error
    return weights


def _make_setting_error(field: dataclasses.Field, expected: str, actual: str) -> SettingError:
    return SettingError(f"{field.name} must be {expected}, not {actual}.", setting=field.name)
