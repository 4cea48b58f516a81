"""Reads and merges settings from recipe files, command-line options and Python objects."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from vent.models.registry import ESTIMATORS
from vent.runtime.errors import ArgumentError, SettingError, TaskError, VentError, format_command
from vent.runtime.settings import get_setting_fields, parse_setting_overrides, split_list_text
from vent.storage.store import flatten_to_list
from vent.storage.user_code.capture import capture_user_code
from vent.storage.user_code.code import UserCode

RecipeFiles = Path | str | Mapping[str, object] | Sequence[Path | str] | None
# Validated settings by name, with each part replaced by its label. "preset" is the preset's name,
# and "code" maps the label of each user-defined part to its `UserCode`.
Settings = dict[str, Any]

# The kinds of parts whose setting accepts a list.
LIST_VALUED_KINDS = ("features", "block")


def read_settings(
    preset: str | None, recipe: RecipeFiles, settings: Mapping[str, object] | None
) -> Settings:
    """Return the merged settings. `preset` and `settings` override the files in `recipe`.

    A later file overrides an earlier one. Each value that takes effect is validated in isolation,
    and no user code is executed.
    """
    overrides = settings or {}
    if not isinstance(overrides, Mapping):
        raise ArgumentError(
            f"settings must be a dict, as in {{'epochs': 5}}, not {settings!r}.",
            argument="settings",
        )
    code_by_label: dict[str, UserCode] = {}
    merged_settings = _parse_settings(overrides, Path(), code_by_label, preset)
    recipe_sources = [recipe] if isinstance(recipe, Mapping) else flatten_to_list(recipe)
    for source in reversed(recipe_sources):
        if isinstance(source, Mapping):
            source_name = "the recipe"
            base_directory = Path()
            source_values = dict(source)
        else:
            path = Path(source).expanduser()
            source_name = str(source)
            base_directory = path.parent
            source_values = read_toml(path, "recipe")
        if "preset" in source_values:
            source_preset = str(source_values.pop("preset"))
            preset = preset or source_preset
        effective_values = {
            name: value for name, value in source_values.items() if name not in merged_settings
        }
        try:
            merged_settings |= _parse_settings(
                effective_values, base_directory, code_by_label, preset
            )
        except VentError as error:
            raise error.with_context(f"In {source_name}:") from error.__cause__
    merged_settings["code"] = code_by_label
    if "estimator" in merged_settings and preset in (None, "trees"):
        preset = "sklearn"  # the trees' features, with the user's estimator
    if preset:
        merged_settings["preset"] = preset
    return merged_settings


def read_toml(path: Path, file_kind: Literal["task", "recipe"]) -> dict[str, Any]:
    """Return the contents of a TOML file. Raise `TaskError` or `SettingError`, by `file_kind`."""
    error_type = TaskError if file_kind == "task" else SettingError
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        if file_kind == "task":
            init_command = format_command("init", sequence="COLUMN", target="COLUMN")
        else:
            init_command = format_command("init")
        raise error_type(
            f"Cannot read the {file_kind} {path}: {error.strerror}. {init_command} writes one."
        ) from None
    except UnicodeDecodeError:
        raise error_type(f"The {file_kind} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise error_type(f"The {file_kind} {path} is not valid TOML: {error}.") from None


def _parse_settings(
    raw_values: Mapping[str, Any],
    base_directory: Path,
    code_by_label: dict[str, UserCode],
    preset: str | None,
) -> Settings:
    """Return `raw_values` as typed settings, and add users' parts to `code_by_label`.

    The path of a part's file is relative to `base_directory`.
    """
    values = dict(raw_values)
    estimator_types = sorted(ESTIMATORS, key=lambda item: preset not in item.presets)
    default_recipes = [estimator_type.recipe_type() for estimator_type in estimator_types]
    open_kinds = dict.fromkeys(kind for recipe in default_recipes for kind in recipe.open_kinds)
    for kind in open_kinds:
        if kind in values:
            parts = _split_parts(kind, values[kind])
            labels = [_register_part(kind, part, base_directory, code_by_label) for part in parts]
            values[kind] = labels if kind == "features" else ",".join(labels)

    # The preset may be unknown yet, so the first recipe that has a setting validates it.
    parsed_settings: Settings = {}
    for name, value in values.items():
        declaring_recipes = (
            recipe for recipe in default_recipes if name in get_setting_fields(recipe)
        )
        validating_recipe = next(declaring_recipes, default_recipes[0])
        parsed_settings |= parse_setting_overrides(validating_recipe, {name: value})
    return parsed_settings


def _split_parts(kind: str, value: Any) -> Sequence[Any]:
    """Return the parts in `value`, which is the setting for `kind`."""
    if kind in LIST_VALUED_KINDS:
        if isinstance(value, str):
            return split_list_text(value)
        if isinstance(value, list | tuple):
            return value
    return [value]


def _register_part(
    kind: str, part: Any, base_directory: Path, code_by_label: dict[str, UserCode]
) -> str:
    """Return the label of `part`. Add a user-defined part to `code_by_label` under that label."""
    is_built_in_name = isinstance(part, str) and ":" not in part
    if is_built_in_name or isinstance(part, int | float | None):
        return str(part).strip()
    label, user_code = capture_user_code(part, base_directory, kind)
    # Different parts may have the same name, as two lambdas do. A suffix disambiguates them.
    while label in code_by_label and code_by_label[label].identity != user_code.identity:
        label += "+"
    code_by_label.setdefault(label, user_code)
    return label
