import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import RobustScaler, StandardScaler
from support import make_breaths

from vent import api
from vent.features.scaling import SCALING_FUNCTIONS
from vent.models.recipe import SCALING_NAMES
from vent.ventilator.legacy_formats import FORMAT_2_PRESETS
from vent.ventilator.presets import PRESETS
from vent.ventilator.task import VENTILATOR


def test_each_value_of_the_setting_has_a_function():
    assert set(SCALING_FUNCTIONS) == set(SCALING_NAMES)


@pytest.mark.parametrize(
    ("preset", "settings", "scaler_class"),
    [("published", {}, RobustScaler), ("small", {"scaling": "standard"}, StandardScaler)],
)
def test_scaling_equals_scikit_learn_and_maps_constant_features_to_zero(
    preset, settings, scaler_class, tmp_path
):
    table = make_breaths(20).with_columns(C=10)
    features = api.features(table, preset=preset, settings=settings, work=tmp_path)[0]
    values = np.column_stack(features.feature_columns).astype(float)
    centers, scales = features.scaling
    actual = (values - centers) / scales
    np.testing.assert_allclose(actual, scaler_class().fit_transform(values), rtol=1e-4, atol=1e-4)
    assert not actual[:, features.names.index("C_10")].any()


def test_default_scaling_bounds_a_nearly_constant_time_interval(tmp_path):
    table = make_breaths(20)
    jitter = np.abs(np.random.default_rng(0).normal(0, 1e-5, table.height))
    table = table.with_columns(time_step=pl.int_range(pl.len()).over("breath_id") / 30 + jitter)
    features = api.features(table, work=tmp_path)[0]
    index = features.names.index("dt")
    center, scale = features.scaling[:, index]
    assert 10 < np.abs((features.columns[index] - center) / scale).max() < 100


def test_overriding_features_resets_the_scaling_only_if_their_kind_changes():
    presets = FORMAT_2_PRESETS["small"], PRESETS["small"], PRESETS["published"]
    recipes = [
        VENTILATOR.apply_settings(preset.recipe, {"features": ["physics"]}) for preset in presets
    ]
    assert [recipe.scaling for recipe in recipes] == ["standard", "floored", "standard"]
