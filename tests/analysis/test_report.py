"""The markup and the embedded data of vent report. test_page.py tests it in a browser."""

import html
import json
import re
import shlex
import shutil

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from support import REPOSITORY, RIDGE_OPTIONS, make_noise
from tasks import (
    PUMP_TASK,
    RIG_TASK,
    make_recording,
    write_press_project,
    write_project,
    write_pump_project,
    write_task,
)

from vent import api
from vent.analysis import segments
from vent.runtime.errors import ArgumentError, DataError

VENTILATOR_TERM_PATTERN = re.compile("match|snap|breath", re.IGNORECASE)


def list_advised_commands(report):
    """Return the arguments of each command on the page."""
    commands = re.findall("<code>vent (.*?)</code>", report.markup)
    return [shlex.split(html.unescape(command)) for command in commands]


def list_viewer_ids(report):
    return [int(segment["id"]) for segment in report.segments]


def test_data_section_requires_no_run(simulated_project, generate_report):
    report = generate_report(simulated_project)
    assert not list((simulated_project / "work").glob("matches/*"))  # Only samples were matched.
    summary = simulated_project.run_json("match", "data/test.csv", "--out", "matches.csv")
    assert f"<td>{summary['share_matched']:.1%}</td>" in report.markup
    assert "These breaths are simulated" in report.markup
    train = simulated_project.read_table("data/train.csv")
    counts = train.group_by("R", "C").agg(pl.n_unique("breath_id")).sort("R", "C")["breath_id"]
    assert report.get_traces("Breaths by R and C")["training"]["text"] == list(map(str, counts))
    assert len(report.content["figures"]) == 7


def test_scores_equal_those_of_the_commands(ridge_project, generate_report):
    report = generate_report(ridge_project)
    score = ridge_project.run_json("score", "good")
    for stage_title, key in (("Raw", "mae"), ("Final", "final_mae")):
        plotted_scores = report.get_traces(f"{stage_title} MAE, by R and C")["good"]["x"]
        assert plotted_scores == pytest.approx([row[key] for row in score["by_lung"]])
    contributions = report.get_traces("Contribution to the final MAE, by kind of step")["good"]
    assert sum(contributions["x"]) == pytest.approx(score["final_mae"])
    assert contributions["x"][contributions["y"].index("matched")] < 1e-9
    command, blend_score = re.search(
        r"<code>vent (ensemble .*?)</code>, .* MAE of ([\d.]+)\.", report.markup
    ).groups()
    assert f"{ridge_project.run_json(*command.split())['mae']:.4f}" == blend_score


def test_studies_section_has_each_trial(simulated_project, generate_report):
    simulated_project.run("tune", "--trials=2", "--preset=ridge", "--name=search", "--no-match")
    report = generate_report(simulated_project)
    assert len(report.get_traces("Study search")["trial"]["y"]) == 2
    assert "<th>MAE without matches</th>" in report.markup


def test_viewer_sample_includes_the_worst_and_the_requested_sequences(
    simulated_project, generate_report, monkeypatch
):
    monkeypatch.setattr(segments, "MAX_SEGMENT_COUNT", 18)
    simulated_project.import_run("a", make_noise(0.1) + (pl.col("breath_id") == 23) * make_noise(9))
    sampled_ids = list_viewer_ids(generate_report(simulated_project))
    assert 23 in sampled_ids
    assert len(sampled_ids) <= 18
    omitted_id = min(set(range(1, 41)) - set(sampled_ids))
    assert omitted_id in list_viewer_ids(generate_report(simulated_project, "--breath", omitted_id))
    error = simulated_project.run_expecting_error("report", "--breath=999")
    assert (type(error), error.argument) == (ArgumentError, "sequence")
    assert "999" in str(error)
    assert "data/train.csv" in str(error)


def test_worst_segments_of_a_maximized_metric_have_the_lowest_scores(
    maximized_project, generate_report, monkeypatch
):
    maximized_project.run("export", "poor", "--out", "export")
    labels = maximized_project.read_table("data/train.csv").select("key", "cycle", label="force")
    steps = maximized_project.read_table("export/oof.csv").join(labels, "key")
    final_column = next(
        name for name in steps.columns if re.fullmatch("final.force|force.final", name)
    )
    residual = pl.col(final_column) - pl.col("label")
    errors = steps.group_by("cycle").agg(mae=residual.abs().mean(), mse=residual.pow(2).mean())

    report = generate_report(maximized_project, "poor")
    losses = {segment["id"]: segment["loss"] for segment in report.segments}
    assert losses == pytest.approx(dict(errors["cycle", "mae"].rows()), rel=1e-4)
    curve = report.get_traces("Cumulative squared error, by sequence")["poor"]
    expected_fraction = errors["mse"].top_k(6).sum() / errors["mse"].sum()
    assert np.interp(6 / 24, curve["x"], curve["y"]) == pytest.approx(expected_fraction, rel=1e-3)

    monkeypatch.setattr(segments, "MAX_SEGMENT_COUNT", 6)  # two for each of the three alloys
    sampled_segments = generate_report(maximized_project, "poor").segments
    assert errors["cycle"][errors["mse"].arg_max()] in [item["id"] for item in sampled_segments]


def test_plots_follow_a_metric_that_is_undefined_on_some_sequences(
    project, generate_report, monkeypatch
):
    write_pump_project(project, targets=["alarm", "power"])
    alarm = pl.when(shift=0).then(pl.lit("no")).otherwise("alarm")
    project.update_table("data/train.csv", alarm=alarm)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    write_task(project, PUMP_TASK | {"targets": ["alarm", "power"], "metric": "roc_auc"})
    project.run("export", "a", "--out", "export")
    steps = project.read_table("export/oof.csv").select("key", probability="final_alarm=yes")
    steps = project.read_table("data/train.csv").join(steps, "key")
    expected_losses = {}
    for (shift,), rows in steps.group_by("shift"):
        is_defined = rows["alarm"].n_unique() == 2
        score = roc_auc_score(rows["alarm"], rows["probability"]) if is_defined else None
        expected_losses[str(shift)] = score and -score
    assert None in expected_losses.values()

    report = generate_report(project)
    assert "The metric is roc_auc of alarm; higher is better" in report.markup
    assert {item["id"]: item["loss"] for item in report.segments} == pytest.approx(expected_losses)
    monkeypatch.chdir(project.directory)
    figures = api.plot_runs()
    assert list(figures) == [
        "final_roc_auc by step",
        "precision of alarm",
        "recall of alarm",
        "confusion of alarm in a",
        "final_roc_auc by sequence",
    ]
    first_steps = steps.filter(tick=0)
    expected_score = roc_auc_score(first_steps["alarm"], first_steps["probability"])
    assert figures["final_roc_auc by step"].data[0].y[0] == pytest.approx(expected_score)

    shutil.rmtree(project / "data")
    traces = {trace.name: trace for trace in api.plot_sequence(3).data if trace.type == "scatter"}
    assert list(traces["true: alarm"].y) == steps.filter(shift=3).sort("tick")["alarm"].to_list()


def test_long_recording_is_split_into_segments_on_a_page_of_bounded_size(
    project, generate_report, monkeypatch
):
    monkeypatch.setattr(segments, "MAX_VALUE_COUNT", 50_000)
    table = make_recording(30_000)
    write_project(project, RIG_TASK, table, table.head(100))
    residuals = pl.int_range(pl.len()).is_between(20_000, 20_100) + 0.01
    project.write_table("a.csv", table.select("time", pl.col("speed") + residuals))
    project.run("import", "a", "--oof", "a.csv")
    report = generate_report(project)
    assert len(json.dumps(report.content)) < 500_000
    worst_segment = max(report.segments, key=lambda segment: segment["loss"])
    assert worst_segment["title"].startswith("Steps 19,456 to 20,479")
    assert worst_segment["y"][1] == table["speed"][19_456:20_480].to_list()

    trace = api.plot_sequence(step=29_999, data=project / "data", work=project / "work").data[0]
    assert list(zip(trace.x, trace.y, strict=True)) == table["time", "volts"][29_696:].rows()
    error = project.run_expecting_error("report", "--sequence=3")
    assert (type(error), error.argument) == (ArgumentError, "sequence")


def test_viewer_uses_the_stored_labels_without_the_training_data(ridge_project, generate_report):
    breath = ridge_project.read_table("data/train.csv").filter(breath_id=1, u_out=0)
    shutil.rmtree(ridge_project / "data")
    labels, predictions, *_ = generate_report(ridge_project, "good").segments[0]["y"]
    assert labels == pytest.approx(breath["pressure"].to_list(), rel=1e-6)
    assert len(predictions) == len(labels)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (pl.duration(days=2), 2 * 86_400 + 60),
        (pl.datetime(2026, 3, 1), "2026-03-01 00:01:00"),
    ],
)
def test_viewer_plots_times_and_durations(project, start, expected):
    table = make_recording(20).with_columns(time=start + pl.duration(minutes=pl.int_range(20)))
    write_task(project, RIG_TASK)
    figure = api.plot_sequence(task=project / "task.toml", train=table, work=project / "work")
    assert figure.data[0].x[1] == expected


def test_requires_training_data_or_a_run(project):
    assert type(project.run_expecting_error("report")) is DataError


def test_importance_with_a_side_input_is_omitted_from_a_report_without_it(
    ridge_project, generate_report
):
    ridge_project.run("importance", "poor", "--sample", 4)
    assert "poor" in generate_report(ridge_project, "poor").get_traces("Importance in poor")
    report = generate_report(ridge_project, "poor", "--no-match")
    assert "stored importance of poor does not apply" in report.markup


def test_viewer_and_blend_use_the_available_data(ridge_project, generate_report):
    ridge_project.write_table("data/train.csv", ridge_project.read_table("data/train.csv")[:4000])
    ridge_project.import_run("x", make_noise(1))
    oof = ridge_project.read_table("x-oof.csv")
    ridge_project.write_table("y.csv", oof.with_columns(pl.col("preds") - make_noise(2)))
    ridge_project.run("import", "y", "--oof", "y.csv")
    report = generate_report(ridge_project, "good", "x", "y")
    assert "<code>vent ensemble x</code>" in report.markup
    assert "trained on other data: good" in report.markup
    assert len(report.segments) == 50
    assert "good (other data)" in report.get_traces("Final MAE, by step")


def test_incompatible_test_table_gets_a_warning_and_no_advised_command(
    ridge_project, generate_report
):
    ridge_project.update_table("data/test.csv", R=7)
    report = generate_report(ridge_project)
    assert "R 7" in report.markup
    assert not list_advised_commands(report)
    ridge_project.update_table("data/test.csv", pl.col("time_step") * 1000, R=5)
    report = generate_report(ridge_project)
    assert re.search("is unlike the training data: [^<]*time_step", report.markup)
    assert "--trust-units" not in report.markup


def test_advised_commands_succeed_with_a_custom_work_directory(ridge_project, generate_report):
    ridge_project.run("importance", "poor", "--sample", 4)
    (ridge_project / "work").rename(ridge_project / "my work")
    report = generate_report(ridge_project, "--work", "my work", "--no-match")
    commands = list_advised_commands(report)
    assert [arguments[0] for arguments in commands] == ["ensemble", "importance"]
    for arguments in commands:
        ridge_project.run(*arguments)


def test_unfinished_run_has_all_exact_steps_and_a_comparison(ridge_project, generate_report):
    def list_exact_labels():
        report = generate_report(ridge_project, "poor")
        trace_names = [trace["name"] for trace in report.content["viewer"]["figure"]["data"]]
        return [segment["y"][trace_names.index("matched")] for segment in report.segments]

    expected_labels = list_exact_labels()
    shutil.rmtree(ridge_project / "work/runs/poor/fold-1")
    assert list_exact_labels() == expected_labels
    report = generate_report(ridge_project, "good", "poor")
    plotted_differences = report.get_traces("Difference in final MAE from good")["poor"]["x"]
    (other,) = ridge_project.run_json("compare", "good", "poor")["others"]
    assert plotted_differences[0] == other["after"]["mean"]


def test_report_of_a_user_task_has_no_ventilator_terms(project, generate_report):
    write_press_project(project)
    project.run("cv", "--name=good", *RIDGE_OPTIONS)
    project.run("cv", "--name=poor", *RIDGE_OPTIONS, "--set=penalty=10")
    project.run("importance", "good")
    report = generate_report(project)
    section_titles = re.findall("<h2[^>]*>(.*?)</h2>", report.markup)
    assert section_titles == ["Data", "Runs", "Blend", "Importance", "Sequences"]
    assert not VENTILATOR_TERM_PATTERN.findall(report.markup + json.dumps(report.content))


def test_analysis_package_has_no_ventilator_terms():
    paths = [path for path in (REPOSITORY / "vent/analysis").iterdir() if path.is_file()]
    assert paths
    for path in paths:
        source = path.read_text("utf-8").replace("RunMismatchError", "")
        assert not VENTILATOR_TERM_PATTERN.findall(source), path
