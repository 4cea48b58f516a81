"""Tests of recipe validation and of the default epoch count."""

import pytest

from vent.couplets.errors import RecipeError
from vent.couplets.recipes import PRESETS, Recipe, resolve_recipe


@pytest.mark.parametrize(
    "settings",
    [
        {"width": 192, "heads": 5},
        {"width": 9, "heads": 3},
        {"aligned": False, "cross_attention": False},
    ],
)
def test_incompatible_settings_are_rejected(settings):
    with pytest.raises(RecipeError) as error_info:
        Recipe(**settings)
    assert error_info.value.settings == settings


@pytest.mark.parametrize(
    ("steps_per_epoch", "has_time_limit", "expected_epochs"),
    [(1000, False, 2), (1000, True, 10), (7, False, 43), (1, False, 100)],
)
def test_default_epochs_depend_on_corpus_size_and_time_limit(
    steps_per_epoch, has_time_limit, expected_epochs
):
    recipe = resolve_recipe(
        PRESETS["small"], {"batch_size": 100}, 100 * steps_per_epoch, has_time_limit=has_time_limit
    )
    assert recipe.epochs == expected_epochs
