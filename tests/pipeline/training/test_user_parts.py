"""Training with a user's `augment` and `block` parts."""

import numpy as np
import polars as pl
import pytest
from tasks import TOY_OPTIONS, make_cycles, write_rig_project

from vent import api

KERAS_OPTIONS = ["--folds=2", "--epochs=2", *TOY_OPTIONS]
BLOCKS_SOURCE = """
import keras

def apply_five_units(x, present, recipe):
    return keras.layers.Dense(recipe.width)(keras.layers.Dense(5)(x))

def apply_seven_units(x, present, recipe):
    return keras.layers.Dense(recipe.width)(keras.layers.Dense(7)(x))
"""


def test_augment_receives_only_the_training_steps_with_their_weights(
    press_project, read_recorded_steps
):
    options = ["--set=features=inputs,mine.py:drive_as_row_number"]
    options += ["--set=augment=mine.py:record_batch"]
    press_project.run("cv", "--name=a", "--fold=0", *KERAS_OPTIONS, *options)
    recorded = read_recorded_steps(press_project).filter(pl.col("feature") > 0)
    held_out_cycles = press_project.read_predictions("a")[0]["cycle"].to_list()
    expected = (
        make_cycles()
        .with_row_index("feature", 1)
        .filter(~pl.col("cycle").is_in(held_out_cycles), pl.col("tick") < 10)
        .select("feature", target="force", weight=1 / pl.col("noise"))
    )
    assert set(recorded["feature"]) == set(expected["feature"])
    weighted_steps = recorded.filter(pl.col("weight") > 0).sort("feature")
    two_epochs = pl.concat([expected, expected]).sort("feature")
    np.testing.assert_allclose(weighted_steps[:, :2], two_epochs[:, :2], rtol=1e-6)
    weight_ratios = weighted_steps["weight"] / two_epochs["weight"]
    assert weight_ratios.min() == pytest.approx(weight_ratios.max())


def test_augment_receives_no_step_of_a_held_out_block(press_project, read_recorded_steps):
    project = write_rig_project(press_project)
    options = ["--set=features=mine.py:volts_as_row_number", "--set=augment=mine.py:record_batch"]
    options += ["--set=window=32", "--set=context=8"]
    project.run("cv", "--folds=3", "--fold=1", "--epochs=20", *TOY_OPTIONS, *options)
    row_numbers = set(read_recorded_steps(project)["feature"]) - {0}
    assert row_numbers == {*range(1, 201), *range(401, 601)}


def test_the_network_trains_on_the_augmented_targets(press_project):
    options = ["--folds=2", "--epochs=30", *TOY_OPTIONS, "--set=augment=mine.py:shift_targets"]
    press_project.run("cv", "--name=shifted", *options)
    oof = api.cv(name="shifted").oof
    assert (oof["prediction_force"] - oof["force"]).mean() == pytest.approx(3000, abs=600)


def test_an_augment_that_changes_the_shapes_is_named_in_the_error(press_project):
    option = "--set=augment=mine.py:drop_sequences"
    error = press_project.run_expecting_error("cv", *KERAS_OPTIONS, option)
    assert "mine.py:drop_sequences" in str(error)


def test_an_exception_in_augment_is_reported_with_its_line_number(press_project):
    option = "--set=augment=mine.py:raise_name_error"
    error = press_project.run_expecting_error("cv", *KERAS_OPTIONS, option)
    line_count = len((press_project / "mine.py").read_text().splitlines())
    assert f"line {line_count}" in str(error)
    assert "undefined" in str(error)


def test_blocks_cycle_in_the_listed_order(press_project):
    import keras

    (press_project / "blocks.py").write_text(BLOCKS_SOURCE)
    options = [
        "--set=block=blocks.py:apply_seven_units,blocks.py:apply_five_units",
        "--set=blocks=3",
    ]
    press_project.run("fit", "--name=mixed", "--seeds=1", "--epochs=1", *TOY_OPTIONS, *options)
    layers = keras.saving.load_model("work/runs/mixed/fold-0/model.keras").layers
    unit_counts = [getattr(layer, "units", None) for layer in layers]
    assert [count for count in unit_counts if count in (5, 7)] == [7, 5, 7]
