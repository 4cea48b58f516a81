"""The text output of `vent cv`, and of the commands before and after it."""

import re

import polars as pl
from support import QUICK_OPTIONS, RIDGE_OPTIONS
from tasks import make_cycles, write_project

PROGRESS_PATTERN = re.compile(
    r"(Training|Building features|Matching).*: .*|Loading Keras.|Compiling .*"
)


def get_output_lines(result):
    """Return the lines of standard error except progress, followed by those of standard output."""
    log_lines = [
        line for line in result.stderr.splitlines() if not PROGRESS_PATTERN.fullmatch(line)
    ]
    return log_lines + result.stdout.splitlines()


def test_the_workflow_prints_few_lines_and_a_consistent_final_score(simulated_project):
    feature_names = simulated_project.run_json("features")["features"]
    feature_lines = get_output_lines(simulated_project.run("features"))
    assert feature_lines[1] == f"Features: {', '.join(feature_names)}"

    cv_result = simulated_project.run("cv", "--name=a", *QUICK_OPTIONS)
    assert "Training: compiling" in cv_result.stderr
    cv_lines = get_output_lines(cv_result)
    assert len(cv_lines) == 6
    assert sum(line.startswith("Validation:") for line in cv_lines) == 1
    assert get_output_lines(simulated_project.run("ensemble")) == [
        "Wrote submission.csv: 800 rows.",
        "Blended 2 models of a by median.",
        cv_lines[-1],
    ]

    expected_mae = simulated_project.run_json("score", "--no-match")["final_mae"]
    for command in (["ensemble"], ["cv", "--name=a"]):
        last_line = get_output_lines(simulated_project.run(*command, "--no-match"))[-1]
        assert last_line.startswith(f"Out-of-fold MAE without matches: {expected_mae:.4f}")


def test_training_one_fold_prints_the_score_of_that_fold(project):
    table = make_cycles().select("cycle", "drive", "wear")
    task_keys = {"sequence": "cycle", "inputs": ["drive"], "targets": ["wear"]}
    write_project(project, task_keys, table, table)
    for fold_index in (0, 1):
        result = project.run("cv", f"--fold={fold_index}", "--name=a", *RIDGE_OPTIONS)
        predictions = project.read_predictions("a")[fold_index]
        expected = predictions.select((pl.col("wear") - pl.col("prediction")).abs().mean()).item()
        assert f"Out-of-fold MAE of fold {fold_index}: {expected:#.4g}\n" in result.stdout


def test_the_resume_command_repeats_the_flags_and_directories(simulated_project):
    flags = ["--no-match", "--trust-units", "--work=scratch"]
    result = simulated_project.run_json("cv", "--name=a", "--fold=0", *RIDGE_OPTIONS, *flags)
    assert result["resume"] == "vent cv --name a --no-match --trust-units --work scratch"
