"""Runs with a custom block, head or loss: their validation at creation, and their training."""

import numpy as np
import pytest
from support import PLAIN_OPTIONS, QUICK_OPTIONS, TINY_OPTIONS, make_breaths, snap_to_levels

from vent.runtime.errors import DataError, RunMismatchError

# Expressions for a block that accepts only sequences of 8 steps.
FIXED_LENGTH_BLOCKS = {
    "submodel": "keras.Model(steps := keras.Input((8, 16)), keras.layers.Dense(16)(steps))(x)",
    "flatten": "keras.layers.Reshape((8, 16))(keras.layers.Dense(128)(keras.layers.Flatten()(x)))",
    "constant": "x + keras.ops.ones((8, 16))",
}
FIXED_LENGTH_COMMAND = ["cv", "--folds=2", "--epochs=1", *PLAIN_OPTIONS, "--set=block=mine.py:part"]


def write_part(project, source):
    (project / "mine.py").write_text(f"import keras; from vent import api\n{source}")


def read_training_losses(project, run_name):
    return project.read_table(f"work/runs/{run_name}/fold-0/history.csv")["loss"]


@pytest.mark.parametrize(
    ("setting", "source", "expected_detail"),
    [
        ("block", "def part(x, present, recipe): return x[..., :3]", "steps, 16)"),
        ("block", "def part(x, present, recipe):\n    recipe.depth", "mine.py, line 3: Attribute"),
        ("block", "def part(x): return x", "takes 1 positional argument"),
        ("block", "part = 3", "function"),
        ("block", "layer = keras.layers.Dense(16)\npart = lambda x, *_: layer(x)", "/kernel"),
        (
            "block",
            "part = lambda x, *_: keras.layers.Dense(16, bias_constraint='non_neg')(x)",
            "/bias",
        ),
        ("loss", "def part(a, b): return keras.ops.mean(a - b)", "shape ()"),
        (
            "loss",
            "def part(a, b): return abs(a[:, :80] - b) * a[:, 80:]",
            "(sequences, steps, targets)",
        ),
        ("head", "def part(x, targets, recipe): return x", "vent.api.Head"),
        ("head", "part = api.Head(lambda x, *_: keras.layers.Dense(1)(x))", "6 targets"),
    ],
)
def test_an_invalid_part_is_rejected_before_the_run_is_created(
    setting, source, expected_detail, simulated_project
):
    write_part(simulated_project, source)
    options = [*PLAIN_OPTIONS, f"--set={setting}=mine.py:part"]
    message = str(simulated_project.run_expecting_error("cv", *options))
    assert "mine.py:part" in message
    assert expected_detail in message
    assert not list(simulated_project.directory.glob("work/runs/*/"))


def test_a_regularizer_adds_to_the_loss_and_its_block_is_required_to_resume(simulated_project):
    layer = "keras.layers.Dense(16, kernel_regularizer=keras.regularizers.L1(1000))"
    write_part(simulated_project, f"part = lambda x, *_: {layer}(x)")
    (simulated_project / "mine.toml").write_text('block = "mine.py:part"')
    command = ["cv", "--name=custom", "--folds=2", "--fold=0", "--epochs=1", *TINY_OPTIONS]
    command += ["--no-match", "--recipe=mine.toml"]
    simulated_project.run(*command)
    assert read_training_losses(simulated_project, "custom")[0] > 10_000
    simulated_project.run(*command)
    (simulated_project / "mine.toml").write_text("")
    error = simulated_project.run_expecting_error(*command)
    assert (type(error), error.fields) == (RunMismatchError, ["block"])


def test_the_levels_head_outperforms_the_median_and_predicts_sensor_levels(simulated_project):
    result = simulated_project.run_json(
        "cv", "--name=levels", "--folds=2", "--epochs=15", *PLAIN_OPTIONS, "--set=head=levels"
    )
    labels = simulated_project.read_table("data/train.csv").filter(u_out=0)["pressure"]
    assert result["mae"] < 0.7 * (labels - labels.median()).abs().mean()
    predictions = simulated_project.read_predictions("levels")[0]["prediction"]
    np.testing.assert_allclose(predictions, snap_to_levels(predictions), atol=1e-4)


@pytest.mark.parametrize("block_name", FIXED_LENGTH_BLOCKS)
def test_a_fixed_length_block_requires_sequences_of_that_length(block_name, project):
    write_part(project, f"part = lambda x, *_: {FIXED_LENGTH_BLOCKS[block_name]}")
    project.write_table("data/train.csv", make_breaths(6, 8).head(45))
    error = project.run_expecting_error(*FIXED_LENGTH_COMMAND, "--set=crop=false")
    assert "5 to 8" in str(error)

    project.write_table("data/train.csv", make_breaths(6, 8))
    assert "crop=false" in str(project.run_expecting_error(*FIXED_LENGTH_COMMAND))
    project.run(*FIXED_LENGTH_COMMAND, "--set=crop=false", "--time-limit=0.001s")


def test_a_fixed_length_block_predicts_only_sequences_up_to_that_length(project):
    write_part(project, f"part = lambda x, *_: {FIXED_LENGTH_BLOCKS['flatten']}")
    train = make_breaths(6, 8)
    project.write_table("data/train.csv", train)
    project.run(*FIXED_LENGTH_COMMAND, "--set=crop=false", "--name=custom")
    project.run("predict", "custom", "data/train.csv", "--out=predictions.csv")
    assert project.read_table("predictions.csv")["id"].equals(train["id"])
    project.write_table("longer.csv", make_breaths(6, 9))
    error = project.run_expecting_error("predict", "custom", "longer.csv", "--out=predictions.csv")
    assert isinstance(error, DataError)
    assert "8 steps" in str(error)


@pytest.mark.parametrize("loss", ["MeanSquaredError()", "LogCosh", "mean_absolute_error"])
def test_a_keras_loss_is_accepted_as_an_instance_a_class_or_a_function(loss, simulated_project):
    write_part(simulated_project, f"part = keras.losses.{loss}")
    options = [*QUICK_OPTIONS, "--set=loss=mine.py:part", "--time-limit=0.001s"]
    simulated_project.run("cv", "--name=custom", *options)
    assert (simulated_project / "work/runs/custom/run.json").exists()
