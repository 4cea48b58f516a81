"""The built-in feature sets, against independent values."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED_DIRECTORY, make_breaths, needs_shared

from vent import api
from vent.features import cache

# The breaths have 4 and 2 steps.
TWO_BREATHS = pl.DataFrame(
    {
        "id": [1, 2, 3, 4, 5, 6],
        "breath_id": [1, 1, 1, 1, 2, 2],
        "R": [5, 5, 5, 5, 20, 20],
        "C": [10, 10, 10, 10, 50, 50],
        "time_step": [0.0, 0.5, 1, 2, 0, 0.125],
        "u_in": [2.0, 4, 10, 0, 100, 50],
        "u_out": [0, 0, 0, 1, 0, 0],
        "pressure": [6.0, 10, 24, 7, 5, 15],
    }
)


def stack_columns(features):
    return np.stack(features.columns)


def get_columns_by_name(features):
    return dict(zip(features.names + features.target_names, features.columns, strict=True))


def test_published_features_equal_hand_computed_values(tmp_path):
    columns = get_columns_by_name(api.features(TWO_BREATHS, preset="published", work=tmp_path)[0])
    decay = 0.5 ** (1 / 9)
    expected = {
        "cross2": [0, 0, 0, 2, 0, 0],
        "area": [0, 2, 12, 12, 0, 6.25],
        "u_in_cummean": [2, 3, 16 / 3, 4, 100, 75],
        "u_in_lag2": [0, 0, 2, 4, 0, 0],
        "u_in_lag_back1": [4, 10, 0, 0, 50, 0],
        "u_out_lagback_diff1": [0, 0, -1, 1, 0, 0],
        "u_in_diff1": [2, 2, 6, -10, 100, -50],
        "breath_id__u_in__diffmax": [8, 6, 0, 10, 0, 50],
        "breath_id__u_in__diffmean": [2, 0, -6, 4, -25, 25],
        "time_step_diff": [0, 0.5, 0.5, 1, 0, 0.125],
        "15_in_min": [2, 2, 2, 0, 100, 50],
        "15_in_mean": [2, 3, 16 / 3, 4, 100, 75],
        "R__C_20__50": [0, 0, 0, 0, 1, 1],
        "pressure": [6, 10, 24, 0, 5, 15],
        "pressure_diff": [0, 4, 14, -24, 0, 10],
        "pressure_integral": [0.03, 0.08, 0.2, 0.2, 0.025, 0.1],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(columns[name], values, rtol=1e-6, err_msg=name)
    np.testing.assert_allclose(
        columns["ewm_u_in_mean"][4:], [100, (50 + 100 * decay) / (1 + decay)], rtol=1e-6
    )


def test_physics_features_equal_hand_computed_values_and_are_cropped(tmp_path):
    features = api.features(TWO_BREATHS, settings={"features": "physics"}, work=tmp_path)[0]
    columns = get_columns_by_name(features)
    assert features.starts.tolist() == [0, 3, 5]
    # dt = 0.5 gives s = 0.5, and dt = 0.125 gives s = 0.2.
    np.testing.assert_allclose(columns["inverse"][[1, 2, 4]], [6, 16, -150], rtol=1e-6)
    np.testing.assert_allclose(columns["volume_over_C"], [0, 0.2, 0.7, 0, 0.125], rtol=1e-6)
    # This value reads a step that is cropped afterward.
    np.testing.assert_allclose(columns["next_change"][2], np.arcsinh(-10), rtol=1e-6)
    assert columns["open"].tolist() == [0, 0, 0, 1, 0]
    assert columns["pressure_diff2"].tolist() == [0, 0, 18, 0, 0]


@needs_shared
@pytest.mark.parametrize("steps", [30, 80])
def test_published_features_equal_the_published_recipe_on_real_breaths(steps, tmp_path):
    source_path = SHARED_DIRECTORY / f"ventilator/real_{steps}_steps.csv"
    output_path = tmp_path / "reference.csv"
    subprocess.run(
        [
            sys.executable,
            SHARED_DIRECTORY / "tools/published_features.py",
            "values",
            source_path,
            output_path,
        ],
        check=True,
    )
    sorted_ids = (
        pl.read_csv(source_path, infer_schema_length=None)
        .sort("breath_id", "time_step")
        .select("id")
    )
    reference = sorted_ids.join(
        pl.read_csv(output_path, infer_schema_length=None), "id", maintain_order="left"
    ).drop("id")
    features = api.features(source_path, preset="published", work=tmp_path)[0]
    assert features.names == reference.columns
    assert len(features.names) == 64
    np.testing.assert_allclose(
        stack_columns(features)[:64].T, reference.to_numpy(), rtol=2e-7, atol=1e-9
    )


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=2, max_size=5),
    preset=st.sampled_from(["small", "published"]),
    chunk_row_count=st.integers(1, 40),
)
def test_features_are_independent_of_other_sequences_and_chunk_size(
    tmp_path_factory, lengths, preset, chunk_row_count
):
    frames = [
        make_breaths(1, steps, seed).with_columns(
            pl.col("id") + 100 * seed, breath_id=seed, R=5 + seed
        )
        for seed, steps in enumerate(lengths)
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cache, "CHUNK_ROWS", chunk_row_count)
        combined, isolated = api.features(
            pl.concat(frames), frames[-1], preset=preset, work=tmp_path_factory.mktemp("w")
        )
    assert isolated.names == combined.names  # though it has only one of the R values
    np.testing.assert_allclose(
        stack_columns(combined)[: len(isolated.names), combined.starts[-2] :],
        stack_columns(isolated),
        rtol=1e-6,
    )
    assert np.isfinite(stack_columns(combined)).all()
