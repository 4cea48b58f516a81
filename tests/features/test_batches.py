"""Windows and batches, for training and for prediction."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_breaths

from vent import api
from vent.features.batches import Batches
from vent.features.feature_table import Features, FeatureSchema

NO_ROWS = np.zeros(0, int)


def make_batches(lengths, window, context, causal=False):
    """Return batches whose only feature and only target are the row index."""
    starts = np.append(0, np.cumsum(lengths))
    rows = np.arange(starts[-1], dtype=np.float32)
    scored = np.ones(starts[-1], bool)
    scaling = np.array([[0.0], [1.0]])
    schema = FeatureSchema(["row"])
    features = Features(schema, ["y"], [rows, rows], starts, scored, scored * 1.0, scaling)
    return Batches(features, window, context, causal)


def collect_epoch_rows(batches, held_out_rows, seed):
    """Return the rows that an epoch reads, and those that it trains on, with repetitions."""
    rng = np.random.default_rng(seed)
    segments, step_weights = batches.build_segments(np.arange(len(batches.features)), held_out_rows)
    input_rows = []
    target_rows = []
    for windows in batches.sample_epoch(segments, step_weights, 8, 4, rng):
        (rows, present), [(targets, weights)] = batches.build_training_batch(
            windows, step_weights, rng
        )
        assert present.shape[-1] <= batches.window
        input_rows.append(rows[present].ravel())
        target_rows.append(targets[weights > 0])
    return np.concatenate(input_rows).astype(int), np.concatenate(target_rows).astype(int)


def test_an_epoch_of_a_large_table_covers_each_row_one_shard_at_a_time(monkeypatch):
    monkeypatch.setattr("vent.features.batches.MAX_RESIDENT_ROW_COUNT", 1000)
    monkeypatch.setattr("vent.features.batches.SLICE_ROW_COUNT", 320)
    monkeypatch.setattr("vent.features.batches.SLICES_PER_SHARD", 4)
    batches = make_batches([10] * 1279, 64, 0)
    slice_orders = []
    for seed in (0, 1):
        _, target_rows = collect_epoch_rows(batches, NO_ROWS, seed)
        np.testing.assert_array_equal(np.sort(target_rows), np.arange(12_790))
        slice_order = [set(rows // 320) for rows in np.array_split(target_rows, 10)]
        assert max(map(len, slice_order)) <= 12  # of 40 slices: one shard and its two neighbors
        slice_orders.append(slice_order)
    assert slice_orders[0] != slice_orders[1]


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=4),
    window=st.sampled_from([8, 20, 64]),
    context_fraction=st.floats(0, 0.49),
    causal=st.booleans(),
)
def test_each_step_is_predicted_with_its_context(lengths, window, context_fraction, causal):
    context = int(context_fraction * window)
    batches = make_batches(lengths, window, context, causal)

    def locate_steps(inputs):
        """Return each step's row, and the number of steps before and after it in its window."""
        rows, present = inputs
        assert present.shape[1] <= window
        offsets = np.broadcast_to(np.arange(present.shape[1]), present.shape)
        return np.stack([rows[..., 0], offsets, present.sum(1, keepdims=True) - offsets - 1], -1)

    rows = np.arange(sum(lengths))
    predictions = batches.predict([locate_steps], rows, show_side_input=False)
    actual_rows, steps_before, steps_after = predictions[0].T
    positions = np.concatenate([np.arange(length) for length in lengths])
    remaining_steps = np.repeat(lengths, lengths) - positions - 1
    np.testing.assert_array_equal(actual_rows, rows)
    assert np.all((np.minimum(positions, context) <= steps_before) & (steps_before <= positions))
    assert np.all(steps_after <= remaining_steps)
    if not causal:
        assert np.all(steps_after >= np.minimum(remaining_steps, context))


@pytest.mark.parametrize("lengths", [[20_000], [3000, 40, 700, 9000]])
def test_each_epoch_samples_new_windows_that_cover_each_row_about_once(lengths):
    batches = make_batches(lengths, 128, 32)
    epoch_rows = [collect_epoch_rows(batches, NO_ROWS, seed)[1] for seed in range(20)]
    row_counts = np.array([np.bincount(rows, minlength=sum(lengths)) for rows in epoch_rows])
    np.testing.assert_allclose(row_counts.mean(axis=1), 1, atol=0.05)
    assert not np.array_equal(row_counts[0], row_counts[1])
    assert row_counts.sum(axis=0).min() > 0


@given(start_row=st.integers(0, 500), length=st.integers(1, 400), seed=st.integers(0, 99))
def test_training_reads_no_held_out_step_and_no_adjacent_label(start_row, length, seed):
    held_out_rows = np.arange(start_row, start_row + length)
    input_rows, target_rows = collect_epoch_rows(make_batches([1000], 32, 8), held_out_rows, seed)
    assert not np.isin(input_rows, held_out_rows).any()
    assert not np.isin(target_rows, np.arange(start_row - 8, start_row + length + 8)).any()
    assert len(target_rows) >= 0.8 * (1000 - length - 16)


def test_an_epoch_has_each_sequence_once_and_long_ones_in_smaller_batches(tmp_path):
    long_breaths = make_breaths(3, 1000).with_columns(pl.col("id", "breath_id") + 10_000)
    features = api.features(pl.concat([make_breaths(150), long_breaths]), work=tmp_path)[0]
    batches = Batches(features, window=1024, context=0, causal=False)
    segments, step_weights = batches.build_segments(np.arange(153), NO_ROWS)
    groups = batches.sample_epoch(segments, step_weights, 64, 2, np.random.default_rng(0))
    indices = np.concatenate([group["sequence"][group["output_stop"] > 0] for group in groups])
    assert sorted(indices) == list(range(153))
    shapes = [batches.build_inputs(group, show_side_input=False)[1].shape for group in groups]
    assert sorted(shapes) == [(1, 1, 640), (1, 64, 5), (2, 1, 640), (2, 64, 5)]
