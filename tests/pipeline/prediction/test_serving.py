"""Streams and ONNX graphs, against `predict`. They share one network, as tracing is slow."""

import contextlib
import copy
import json
import pickle
import shlex
import shutil
from dataclasses import replace

import numpy as np
import onnx
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from support import REPOSITORY, RIDGE_OPTIONS, Project, convert_to_pandas
from tasks import (
    TOY_OPTIONS,
    make_cycles,
    make_recording,
    make_shifts,
    write_press_project,
    write_pump_project,
    write_rig_project,
)
from test_docs import EXAMPLE_PATTERN

from vent import api
from vent.features.context import HISTORY_LENGTH
from vent.models import onnx_graph
from vent.pipeline.prediction import predictor as predictor_module
from vent.pipeline.prediction.onnx_export import ONNX_FORMAT
from vent.runtime.errors import (
    ArgumentError,
    DataError,
    ExportError,
    OutputPathError,
    TaskError,
)

WINDOW = 20
NETWORK_OPTIONS = [*TOY_OPTIONS, "--set=block=lstm", "--set=reach=2", "--folds=2", "--epochs=2"]
NETWORK_OPTIONS += [f"--set=window={WINDOW}", "--set=context=5"]
FEATURES_SOURCE = """\
import polars as pl
from vent import api
total = [api.running_sum(pl.col("flow")).alias("total")]
"""
PUMP_TABLE = make_shifts(3, steps=3 * WINDOW, seed=2).drop("state", "alarm", "power")
FIRST_ROW, SECOND_ROW = PUMP_TABLE.head(2).to_dicts()


@pytest.fixture(scope="module")
def pump(tmp_path_factory):
    """A causal project, with the runs `network`, `trees` and `total`, and pump.vent."""
    project = Project(tmp_path_factory.mktemp("pump"))
    write_pump_project(project, targets=["state", "power"], causal=True)
    (project / "mine.py").write_text(FEATURES_SOURCE)
    project.run("cv", "--name=network", *NETWORK_OPTIONS)
    project.run("cv", "--name=trees", "--preset=trees", "--set=rounds=10", "--folds=2")
    project.run("cv", "--name=total", *RIDGE_OPTIONS, "--set=features=inputs,mine.py:total")
    project.run("ensemble", "network", "--save=pump.vent")
    return project


@pytest.fixture(scope="module")
def blend(pump):
    with contextlib.chdir(pump.directory):
        result = api.ensemble(runs=["network", "trees", "total"], weights=[3, 2, 1])
        result.predictor.loaded_models  # noqa: B018
    return result.predictor


@pytest.fixture(scope="module")
def documented(pump, blend):
    """The Python variables after the examples of docs/serving.md's sections on these two."""
    sections = (REPOSITORY / "docs/serving.md").read_text().split("\n## ")
    namespace = {}
    with contextlib.chdir(pump.directory), pytest.MonkeyPatch.context() as patch:
        # pump.vent holds the blend's first run, whose compiled models the examples can share.
        patch.setattr(predictor_module, "LoadedModels", lambda *_: blend.loaded_models[0])
        # Otherwise tf2onnx copies the graph before each pass of each optimizer.
        patch.setenv("TF2ONNX_CATCH_ERRORS", "false")
        for language, _, text in EXAMPLE_PATTERN.findall("\n".join(sections[1:3])):
            if language == "sh":
                pump.run(*shlex.split(text)[1:])
            else:
                exec(text, namespace)
    return namespace


def load_run(project, name):
    return api.load(name, work=project / "work")


def select_runs(blend, run_count):
    """Return the mean of the first runs, which shares their compiled models."""
    predictor = replace(blend, runs=blend.runs[:run_count], weights=[1] * run_count)
    predictor.loaded_models = blend.loaded_models[:run_count]
    return predictor


def assert_close(actual, expected):
    assert_frame_equal(actual, expected, rel_tol=1e-5, abs_tol=1e-5, check_column_order=False)


@settings(max_examples=2)
@given(st.data())
def test_a_stream_equals_predict_however_the_rows_arrive(blend, data):
    stream = blend.stream(probabilities=True)
    remaining_tables = PUMP_TABLE.partition_by("shift")
    results = []
    row_counts = st.lists(st.sampled_from([1, 0, 2, 7, 2 * WINDOW]), min_size=3, max_size=3)
    for counts in [*data.draw(st.lists(row_counts, min_size=6, max_size=8)), [3 * WINDOW] * 3]:
        pairs = list(zip(remaining_tables, counts, strict=True))
        rows = pl.concat(table.head(count) for table, count in pairs)
        remaining_tables = [table[count:] for table, count in pairs]
        if len(rows):
            results.append(stream.step(rows.reverse()))
    assert_close(pl.concat(results).sort("key"), blend.predict(PUMP_TABLE, probabilities=True))


def test_single_rows_equal_predict_across_windows_in_bounded_memory(blend):
    predictor = select_runs(blend, 2)
    table = make_shifts(1, steps=1000, seed=2)
    stream = predictor.stream(probabilities=True)
    results = [stream.step(table[: HISTORY_LENGTH - WINDOW])]
    results += map(stream.step, table[HISTORY_LENGTH - WINDOW : 300].to_dicts())
    state_size = len(pickle.dumps(stream._states))
    results.append(stream.step(convert_to_pandas(table[300:900])))
    assert len(pickle.dumps(stream._states)) == state_size
    assert_close(pl.concat(results), predictor.predict(table[:900], probabilities=True))


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (FIRST_ROW, "tick"),
        (SECOND_ROW | {"tick": -1}, "tick"),
        ({name: SECOND_ROW[name] for name in ("shift", "tick", "flow")}, "heat"),
        (SECOND_ROW | {"flow": "high"}, "flow"),
        (SECOND_ROW | {"flow": [1, 2]}, "flow"),
        (pl.DataFrame([SECOND_ROW | {"shift": 0, "tick": 9}, FIRST_ROW]), "tick"),
        (pl.DataFrame([SECOND_ROW, SECOND_ROW]).drop("key"), "tick"),
    ],
)
def test_a_rejected_row_leaves_the_stream_as_it_was(blend, row, column):
    stream = blend.stream()
    stream.step(FIRST_ROW)
    state = pickle.dumps(stream._states)
    with pytest.raises(DataError) as caught:
        stream.step(row)
    assert caught.value.column == column
    assert pickle.dumps(stream._states) == state


def test_a_reset_sequence_starts_again_and_ignores_other_keys(blend):
    stream = blend.stream()
    first_result = stream.step(FIRST_ROW)
    stream.reset(FIRST_ROW["shift"])
    assert_close(stream.step(FIRST_ROW | {"unused": [1, [2]]}), first_result)
    with pytest.raises(ArgumentError):
        stream.reset("unknown")


def test_a_stream_reads_text_empty_cells_and_unscored_steps(project):
    write_press_project(project, causal=True, scored="tick > 2")
    project.run("cv", "--name=a", *RIDGE_OPTIONS, "--set=features=inputs,context")
    predictor = load_run(project, "a")
    table = make_cycles(1, seed=3)
    stream = predictor.stream(flags=True)
    actual = pl.concat(map(stream.step, table.to_dicts()))
    assert_close(actual, predictor.predict(table, flags=True))


def test_a_network_that_cannot_continue_from_a_state_rereads_its_window(blend, monkeypatch):
    monkeypatch.setattr("vent.models.incremental.POSITIONWISE_LAYERS", ())
    table = PUMP_TABLE[: 2 * WINDOW]
    stream = blend.stream(probabilities=True)
    actual = pl.concat(map(stream.step, table.iter_slices(3)))
    assert_close(actual, blend.predict(table, probabilities=True))


def test_a_recording_streams_with_one_dtype_of_time(project):
    write_rig_project(project).run("cv", "--name=a", *RIDGE_OPTIONS)
    predictor = load_run(project, "a")
    table = make_recording(3)
    actual = pl.concat(map(predictor.stream().step, table.to_dicts()))
    assert_close(actual, predictor.predict(table))


def test_rows_with_equal_order_need_different_ids(blend):
    predictor = select_runs(blend, 2)
    table = PUMP_TABLE[:2].with_columns(tick=pl.lit(0, pl.Int64))
    stream = predictor.stream()
    assert_close(pl.concat(map(stream.step, table.to_dicts())), predictor.predict(table))
    with pytest.raises(DataError, match="`id`"):
        stream.step(table.drop("key").row(1, named=True))


def test_only_a_causal_task_streams(project):
    write_rig_project(project, causal=False).run("cv", "--name=a", *RIDGE_OPTIONS)
    with pytest.raises(TaskError) as caught:
        load_run(project, "a").stream()
    assert caught.value.key == "causal"


def test_the_documented_stream(documented, blend):
    network = select_runs(blend, 1)
    first_row = pl.DataFrame({"shift": 7, "tick": 0, "flow": 0.4, "heat": -0.2})
    table = pl.concat([first_row, documented["rows"]], how="vertical_relaxed")
    expected = network.predict(table.with_row_index("key"), probabilities=True)
    assert_close(documented["streamed"].drop("shift", "tick"), expected[1:].drop("key"))


@pytest.mark.parametrize("length", [1, WINDOW, WINDOW + 1, 3 * WINDOW])
def test_the_graph_equals_predict_on_raw_columns(documented, blend, length):
    network = select_runs(blend, 1)
    metadata = {key: json.loads(value) for key, value in documented["metadata"].items()}
    assert (metadata["inputs"], metadata["window"]) == (["flow", "heat"], WINDOW)
    table = PUMP_TABLE.filter(pl.col("tick") < length)
    table = table.with_columns(table["heat"].scatter(0, None))
    features = table.select("flow", "heat").to_numpy().reshape(3, length, 2)
    actual = documented["session"].run(None, {"features": features})[0]
    expected = network.predict(table, probabilities=True).select(metadata["outputs"])
    np.testing.assert_allclose(actual.reshape(-1, 4), expected, rtol=1e-5, atol=1e-5)


def test_trees_are_refused_by_name(pump, blend):
    with pytest.raises(ExportError) as caught:
        api.export_onnx(blend, pump / "blend.onnx")
    assert caught.value.run_name == "trees"
    assert not list(pump.directory.glob("*blend.onnx*"))


def test_an_export_replaces_only_an_earlier_export(pump, documented):
    assert ONNX_FORMAT.recognize_file(pump / "pump.onnx")
    error = pump.run_expecting_error("export", "network", "--onnx=pump.vent")
    assert isinstance(error, OutputPathError)


def test_a_graph_that_differs_from_predict_is_not_written(pump, blend, documented, monkeypatch):
    content = (pump / "pump.onnx").read_bytes()
    monkeypatch.setattr(onnx_graph, "build_onnx_model", lambda *_: onnx.load_from_string(content))
    network = select_runs(blend, 1)
    network.loaded_models = [copy.copy(blend.loaded_models[0])]
    network.loaded_models[0].models = blend.loaded_models[0].models[:1]  # The graph has both.
    with pytest.raises(ExportError, match="differs"):
        api.export_onnx(network, pump / "pump.onnx")
    assert (pump / "pump.onnx").read_bytes() == content


def test_the_matches_are_refused_by_name(tmp_path):
    run_directory = REPOSITORY / "tests/stored/format-3/ventilator/work/runs/default"
    with pytest.raises(ExportError, match="matches"):
        api.export_onnx(shutil.copytree(run_directory, tmp_path / "default"), tmp_path / "a.onnx")
