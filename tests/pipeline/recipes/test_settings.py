"""Merging of settings from recipe files and arguments."""

import pytest

from vent.pipeline.recipes.settings import read_settings
from vent.runtime.errors import ArgumentError, SettingError


def test_arguments_override_later_files_which_override_earlier_files(tmp_path):
    base_path = tmp_path / "base.toml"
    base_path.write_text('preset = "small"\nepochs = "invalid"\nwidth = 8\nblocks = 1\n')
    override_path = tmp_path / "override.toml"
    override_path.write_text('preset = "ridge"\nepochs = 2\nwidth = 16\n')
    recipe_paths = [base_path, override_path]
    expected = {"epochs": 2, "width": 32, "blocks": 1, "code": {}, "preset": "ridge"}
    assert read_settings(None, recipe_paths, {"width": "32"}) == expected
    assert read_settings("small", recipe_paths, None)["preset"] == "small"


def test_invalid_value_in_a_file_raises_setting_error_with_the_path(tmp_path):
    recipe_path = tmp_path / "custom.toml"
    recipe_path.write_text("epochs = -1\n")
    with pytest.raises(SettingError, match=r"custom\.toml") as exception_info:
        read_settings(None, recipe_path, None)
    assert exception_info.value.setting == "epochs"


def test_settings_argument_must_be_a_mapping():
    with pytest.raises(ArgumentError) as exception_info:
        read_settings(None, None, ["epochs=5"])
    assert exception_info.value.argument == "settings"
