import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import RIDGE_OPTIONS
from tasks import OUTPUTS, make_cycles, write_press_project

from vent import api
from vent.models.estimator import RAW_PREDICTION
from vent.pipeline.evaluation.oof import (
    KEY_STRIDE,
    compute_scored_keys,
    load_held_out_keys,
    load_oof,
    load_oof_array,
    load_sorted_oof,
)
from vent.pipeline.project import open_project
from vent.runtime.errors import RunError

SCORED_ROWS = make_cycles().filter(pl.col("tick") < 10)  # 10 steps of each of 24 cycles


@pytest.fixture
def press_project(project, monkeypatch):
    """The press task without a run, as the working directory."""
    monkeypatch.chdir(project.directory)
    return write_press_project(project)


def train_ridge(**options):
    return api.cv(name="a", folds=2, preset="ridge", **options)


def test_the_oof_table_has_the_stored_predictions_of_each_fold(press_project):
    oof = train_ridge().oof
    for fold, stored in enumerate(press_project.read_predictions("a")):
        columns = ["key", "prediction_force", "prediction_torque"]
        assert_frame_equal(oof.filter(fold=fold).select(columns), stored.select(columns))
    assert oof["torque"].null_count() == (SCORED_ROWS["torque"] == -999).sum()
    np.testing.assert_array_equal(oof["final_force"], oof["prediction_force"])


def test_the_oof_ensemble_and_feature_frames_join_by_id(press_project):
    run_oof = train_ridge().oof
    ensemble_oof = api.ensemble(runs="a").oof
    train, test = (features.frame() for features in api.features())
    columns = ["key", "cycle", "force"]
    for frame in (run_oof, ensemble_oof, train):
        assert_frame_equal(
            frame.select(columns), SCORED_ROWS.select(columns), check_row_order=False
        )
    joined = run_oof.join(ensemble_oof, "key")
    np.testing.assert_allclose(joined["final_torque"], joined["final_torque_right"])
    assert np.corrcoef(train["drive"], SCORED_ROWS["drive"])[0, 1] == pytest.approx(1)
    assert test.columns == train.drop(OUTPUTS).columns
    assert test["key"].equals(make_cycles(6, seed=1).filter(pl.col("tick") < 10)["key"])


def test_step_keys_encode_the_sequence_index_and_the_step_index(press_project):
    run = train_ridge().run
    project = open_project()
    expected_keys = [cycle * KEY_STRIDE + tick for cycle in range(24) for tick in range(10)]
    oof = load_sorted_oof(run, project, ["key"])
    assert oof.step_keys.to_list() == expected_keys
    assert oof.frame["key"].equals(SCORED_ROWS["key"])
    assert sorted(load_held_out_keys(run)) == expected_keys
    assert compute_scored_keys(project.load_dataset("skipped").train).tolist() == expected_keys


def test_the_oof_array_is_in_table_order_with_zeros_for_an_unfinished_fold(press_project):
    run = train_ridge(fold=1).run
    (stored,) = press_project.read_predictions("a")
    joined = SCORED_ROWS.join(stored, "key", how="left", maintain_order="left")
    expected = joined.select(f"prediction_{name}" for name in OUTPUTS).fill_null(0)
    actual = load_oof_array(run, open_project().load_dataset("skipped"), RAW_PREDICTION)
    assert 0 < stored.height < SCORED_ROWS.height
    np.testing.assert_array_equal(actual, expected)


def test_a_run_without_a_finished_fold_has_no_oof_predictions(press_project):
    run = train_ridge(time_limit="0.001s").run
    assert load_sorted_oof(run, open_project(), []) is None
    with pytest.raises(RunError) as error_info:
        load_oof(run, open_project())
    assert error_info.value.run_name == "a"


def test_final_predictions_need_the_training_table_only_until_they_are_cached(simulated_project):
    simulated_project.run("cv", "--name=a", *RIDGE_OPTIONS)
    expected = simulated_project.run_json("score", "a")
    assert expected["final_mae"] < expected["mae"]
    (simulated_project / "data/train.csv").unlink()
    assert simulated_project.run_json("score", "a")["final_mae"] == expected["final_mae"]

    for cache_path in simulated_project.directory.glob("work/runs/a/fold-*/final-*.npz"):
        cache_path.unlink()
    uncached = simulated_project.run_json("score", "a")
    assert uncached["mae"] == expected["mae"]
    assert uncached["final_mae"] is None
