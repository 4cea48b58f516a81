"""Predictions from other programs: imported arrays, and `vent match --onto`."""

import os
import pickle

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import make_noise, snap_to_levels
from tasks import PRESS_TASK, make_cycles, write_press_project, write_project


class UnpicklingSentinel:
    """Unpickling it creates the directory `unpickled`."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def get_import_error_message(project, filename):
    error = project.run_expecting_error("import", "rejected", "--oof", filename)
    assert not (project / "work/runs/rejected").exists()
    return str(error)


def test_post_processing_needs_no_run_and_no_training_data(simulated_project):
    project = simulated_project
    answers = project.read_table("data/answers.csv")
    external = answers.filter(u_out=0).select("id", pressure=1.1 * pl.col("pressure") + 0.5)
    project.write_table("external.csv", external.reverse())
    (project / "data/train.csv").unlink()
    project.run("match", "data/test.csv", "--out=exact.csv")
    project.run("match", "data/test.csv", "--onto=external.csv", "--out=submission.csv")
    submission = project.read_table("submission.csv")
    exact_steps = project.read_table("exact.csv")
    assert submission["id"].equals(answers["id"])
    np.testing.assert_allclose(submission["pressure"], snap_to_levels(submission["pressure"]))
    np.testing.assert_allclose(submission.join(exact_steps, "id", "semi"), exact_steps)

    project.write_table("uncorrected.csv", external.update(exact_steps, "id"))
    assert project.score_submission() < project.score_submission("uncorrected.csv") / 2
    result = project.run_json(
        "match", "data/answers.csv", "--onto=external.csv", "--out=labeled.csv"
    )
    assert result["final_mae"] == pytest.approx(project.score_submission())
    assert project.read_table("labeled.csv").equals(submission)


def test_post_processing_equals_the_ensemble_of_an_imported_run(simulated_project):
    project = simulated_project
    project.import_run("external", make_noise(1) + 1)
    project.run("ensemble")
    arguments = ["match", "data/test.csv", "--out=actual.csv"]
    project.run(*arguments, "--onto=external-test.csv")
    assert project.read_table("actual.csv").equals(project.read_table("submission.csv"))
    error = project.run_expecting_error(*arguments, "--onto=external-oof.csv")
    assert "external-oof.csv" in str(error)


@pytest.mark.parametrize("shape", [(288, 3), (288, 2), (24, 12, 3), (240, 2), (24, 10, 3)])
def test_arrays_are_imported_by_position(shape, project):
    rows = make_cycles()
    if np.prod(shape[:-1]) < rows.height:
        rows = rows.filter(pl.col("tick") < 10)
    values = rows.select(pl.col("force") + 6, pl.col("torque") - 2, "wear").to_numpy()
    np.save(write_press_project(project) / "oof.npy", values[:, : shape[-1]].reshape(shape))
    project.run("import", "external", "--oof=oof.npy")
    assert project.run_json("score", "external")["rmse"] == pytest.approx(4)


def test_an_array_follows_the_row_order_of_the_file(project):
    train = make_cycles().sample(fraction=1, shuffle=True, seed=0)
    test = make_cycles(6, seed=1).sample(fraction=1, shuffle=True, seed=0)
    write_project(project, PRESS_TASK | {"targets": ["force"], "auxiliary": None}, train, test)
    np.save(project / "oof.npy", train.filter(pl.col("tick") < 10)["force"].to_numpy() + 5)
    np.save(project / "test.npy", np.arange(72))
    project.run("import", "external", "--oof=oof.npy", "--test=test.npy")
    assert project.run_json("ensemble")["rmse"] == pytest.approx(5)
    force = pl.when(pl.col("tick") < 10).then(pl.int_range(72)).otherwise(0).cast(float)
    assert_frame_equal(project.read_table("submission.csv"), test.select("key", force=force))


def test_ventilator_arrays_have_the_shape_breaths_by_steps(simulated_project):
    pressure = simulated_project.read_table("data/train.csv")["pressure"].to_numpy()
    np.save(simulated_project / "oof.npy", pressure.reshape(40, 80) + 0.5)
    simulated_project.run("import", "external", "--oof=oof.npy")
    assert simulated_project.run_json("score", "external")["mae"] == pytest.approx(0.5)
    np.save(simulated_project / "transposed.npy", pressure.reshape(80, 40))
    message = get_import_error_message(simulated_project, "transposed.npy")
    assert all(shape in message for shape in ("(80, 40)", "(3200,)", "(40, 80)"))


def test_short_incomplete_and_truncated_arrays_are_rejected(project):
    np.save(write_press_project(project) / "short.npy", np.ones((287, 3)))
    message = get_import_error_message(project, "short.npy")
    assert all(shape in message for shape in ("(287, 3)", "(288, 3)", "(240, 2)", "(24, 12, 3)"))
    values = np.ones((288, 3))
    values[14] = np.nan
    np.save(project / "nan.npy", values)
    assert "step 2 of sequence c0-001" in get_import_error_message(project, "nan.npy")
    (project / "truncated.npy").write_bytes((project / "nan.npy").read_bytes()[:300])
    assert "truncated.npy" in get_import_error_message(project, "truncated.npy")


def test_a_pickle_is_rejected_without_being_loaded(project):
    np.save(write_press_project(project) / "objects.npy", np.array([UnpicklingSentinel()]))
    for filename in ("renamed.npy", "oof.pkl"):
        (project / filename).write_bytes(pickle.dumps(UnpicklingSentinel()))
    for filename in ("objects.npy", "renamed.npy", "oof.pkl"):
        assert "pickle" in get_import_error_message(project, filename)
    assert not (project / "unpickled").exists()
