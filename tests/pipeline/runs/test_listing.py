"""The order and content of `vent runs`."""

import polars as pl
from support import make_noise


def list_run_names(project, *options):
    return [run["name"] for run in project.run_json("runs", *options)]


def test_runs_are_ordered_by_score_and_unscored_runs_are_last(ridge_project):
    runs = ridge_project.run_json("runs")
    scores = [ridge_project.run_json("score", name) for name in ("baseline", "penalized")]
    scores.sort(key=lambda score: score["final_mae"])
    assert [run["name"] for run in runs] == [scores[0]["run"], scores[1]["run"], "refit"]
    assert (runs[0]["mae"], runs[0]["final_mae"]) == (scores[0]["mae"], scores[0]["final_mae"])
    assert runs[2]["mae"] is None


def test_score_defaults_to_the_newest_scored_run(ridge_project):
    assert ridge_project.run_json("score")["run"] == "penalized"


def test_only_settings_that_differ_from_the_preset_are_listed(keras_project):
    (run,) = keras_project.run_json("runs")
    assert run["settings"] == {
        "width": 16,
        "blocks": 1,
        "feed_forward": 16,
        "batch_size": 8,
        "epochs": 2,
        "block": "convolution",
        "match_inputs": False,
    }
    assert "width=16" in keras_project.run("runs").stdout


def test_runs_are_ranked_by_final_error_unless_the_side_input_is_disabled(simulated_project):
    # Post-processing removes most of a systematic error, and none of an uncorrelated one.
    simulated_project.import_run("biased", 0.1 * (pl.col("pressure") + 5))
    simulated_project.import_run("noisy", make_noise(2.5))
    assert list_run_names(simulated_project) == ["biased", "noisy"]
    assert list_run_names(simulated_project, "--no-match") == ["noisy", "biased"]


def test_the_table_wraps_between_words_and_groups_runs_by_dataset(keras_project, monkeypatch):
    long_name = "a-run-with-a-name-of-some-length"
    (keras_project / "work/runs/network").rename(keras_project / "work/runs" / long_name)
    train = keras_project.read_table("data/train.csv")
    keras_project.write_table("data/train.csv", train.head(480))
    keras_project.import_run("current", make_noise(1))
    monkeypatch.setenv("COLUMNS", "80")
    output = keras_project.run("runs").stdout
    assert max(map(len, output.splitlines())) <= 80
    assert {long_name, "feed_forward=16", "batch_size=8"} <= set(output.split())
    current_table, other_table = output.split("other data (8 breaths")
    assert "current" in current_table
    assert long_name in other_table
