"""A malformed run.json or predictor.json causes an error message, and never a traceback."""

import contextlib
import copy
import json
import zipfile

import pytest
from click.testing import CliRunner
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import RIDGE_OPTIONS

from vent.cli.main import vent
from vent.runtime.errors import CorruptionError

MISSING = object()  # as a field's value, deletes the field
EDGE_CASE_VALUES = st.one_of(
    st.sampled_from(
        [MISSING, None, True, 0, -1, 1, 10**30, 0.5, 1e308, float("nan"), float("inf")]
    ),
    st.sampled_from(["", "x", "../x", "a:b", "\0", [], {}, [[]], [None], ["x"], [1.0], {"x": {}}]),
)
PREDICT_MODIFIED_COMMAND = "predict modified.vent data/test.csv --out=predictions.csv"


def list_run_commands(run_name):
    """Return the commands that open a run. Only the first two tolerate an unreadable one."""
    return [
        "runs",
        "clean",
        f"score {run_name}",
        f"ensemble {run_name}",
        f"cv --name={run_name}",
        f"export {run_name} --out=team",
        f"predict {run_name} data/test.csv --out=predictions.csv",
    ]


def iter_key_paths(value, parent_path=()):
    """Yield the key path of each field of a JSON value, and of the first item of each list."""
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value[:1])
    else:
        return
    for key, child in children:
        yield *parent_path, key
        yield from iter_key_paths(child, (*parent_path, key))


def serialize_with_field(record, key_path, value):
    """Return `record` as JSON, with `value` at `key_path`."""
    record = copy.deepcopy(record)
    container = record
    for key in key_path[:-1]:
        container = container[key]
    if value is MISSING:
        del container[key_path[-1]]
    else:
        container[key_path[-1]] = value
    return json.dumps(record)


def run_without_traceback(project, command):
    """Return the exit code of `command`, which must succeed or print an error message."""
    with contextlib.chdir(project.directory):
        result = CliRunner().invoke(vent, command.split(), catch_exceptions=False)
    assert result.exit_code == 0 or (result.exit_code == 1 and "Error: " in result.stderr)
    return result.exit_code


def write_modified_predictor(project, member_name, content):
    """Copy saved.vent to modified.vent, with `content` as the member `member_name`."""
    with (
        zipfile.ZipFile(project / "saved.vent") as original,
        zipfile.ZipFile(project / "modified.vent", "w") as modified,
    ):
        assert member_name in original.namelist()
        for name in original.namelist():
            modified.writestr(name, content if name == member_name else original.read(name))


def fuzz_run_record(project, run_name, is_fuzzed):
    """Run a random command with a random value at each key path that satisfies `is_fuzzed`."""
    record_path = project / "work/runs" / run_name / "run.json"
    record = json.loads(record_path.read_text())
    commands = st.sampled_from(list_run_commands(run_name))

    @settings(max_examples=1, phases=[Phase.generate])
    @given(st.data())
    def fuzz_fields(data):
        for key_path in filter(is_fuzzed, iter_key_paths(record)):
            value = data.draw(EDGE_CASE_VALUES)
            record_path.write_text(serialize_with_field(record, key_path, value))
            run_without_traceback(project, data.draw(commands))

    fuzz_fields()


def test_a_fuzzed_run_record_causes_no_traceback(ridge_project):
    def is_fuzzed(key_path):
        # One categorical and one continuous column represent the profile.
        return key_path[0] != "profile" or key_path[1:2] in ((), ("R",), ("u_in",))

    fuzz_run_record(ridge_project, "baseline", is_fuzzed)


def test_a_fuzzed_keras_recipe_causes_no_traceback(keras_project):
    fuzz_run_record(keras_project, "network", lambda key_path: key_path[0] in ("recipe", "changes"))


def test_a_fuzzed_predictor_record_causes_no_traceback(ridge_project):
    record = json.loads(zipfile.Path(ridge_project / "saved.vent", "predictor.json").read_text())

    @settings(max_examples=4, phases=[Phase.generate])
    @given(st.data())
    def fuzz_fields(data):
        for key_path in iter_key_paths(record):
            content = serialize_with_field(record, key_path, data.draw(EDGE_CASE_VALUES))
            write_modified_predictor(ridge_project, "predictor.json", content)
            run_without_traceback(ridge_project, PREDICT_MODIFIED_COMMAND)

    fuzz_fields()


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        (("changes", "penalty"), [None]),
        (("changes", "penalty"), {"x": {}}),
        (("profile", "R", "peaks"), [1.0]),
        (("profile", "R", "pieces"), -1),
        (("profile", "R", "steps"), 0),
        (("targets",), MISSING),
        (("scaling",), MISSING),
    ],
)
def test_an_invalid_field_is_rejected_when_the_run_is_opened(key_path, value, ridge_project):
    record_path = ridge_project / "work/runs/baseline/run.json"
    record = json.loads(record_path.read_text())
    record_path.write_text(serialize_with_field(record, key_path, value))
    error = ridge_project.run_expecting_error("score", "baseline")
    assert isinstance(error, CorruptionError)
    assert ridge_project / error.path == record_path


@pytest.mark.parametrize(
    "content", ["[" * 100_000 + "]" * 100_000, '{"a":' * 50_000, "[]", "7", "null"], ids=len
)
def test_deeply_nested_or_non_object_json_causes_an_error_message(content, ridge_project):
    for member_name in ("predictor.json", "runs/baseline/run.json"):
        write_modified_predictor(ridge_project, member_name, content)
        assert "modified.vent" in ridge_project.run_for_stderr(*PREDICT_MODIFIED_COMMAND.split())

    (ridge_project / "recipe.toml").write_text(f"features = {content}")
    error = ridge_project.run_expecting_error("features", "--recipe=recipe.toml")
    assert "recipe.toml" in str(error) or error.setting == "features"

    commands = list_run_commands("baseline")
    for relative_path in ("fold-0/fold.json", "run.json"):
        (ridge_project / "work/runs/baseline" / relative_path).write_text(content)
        exit_codes = [run_without_traceback(ridge_project, command) for command in commands]
        assert exit_codes == [0, 0, 1, 1, 1, 1, 1]
    ridge_project.run("clean", "baseline", "--yes")


def test_a_link_to_another_run_is_stored_with_the_keys_of_format_3(ridge_project):
    ridge_project.run("cv", "--name=student", "--pseudo-labels=baseline", *RIDGE_OPTIONS)
    record = json.loads((ridge_project / "work/runs/student/run.json").read_text())
    assert list(record["teacher"]) == ["name", "key", "test", "matched"]
    assert record["teacher"]["matched"] is True
