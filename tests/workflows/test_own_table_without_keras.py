"""Every workflow command on a user's table needs neither Keras nor the ventilator's terms."""

import importlib.util
import json
import re
import subprocess
import sys
import zipfile
from html.parser import HTMLParser

import pytest
from support import REPOSITORY, RIDGE_OPTIONS, Project
from tasks import write_press_project, write_pump_project

VENTILATOR_TERMS = re.compile(r"\w*(?:match|breath)\w*", re.IGNORECASE)
# A command that has --json runs with and without it. `{suffix}` keeps the two runs' names distinct.
COMMAND_TEMPLATES = {
    "cv": f"cv --name=baseline {' '.join(RIDGE_OPTIONS)}",
    "cv --set": f"cv --name=regularized{{suffix}} --set=penalty=1 {' '.join(RIDGE_OPTIONS)}",
    "cv trees": "cv --name=trees --preset=trees --folds=2 --set=rounds=5",
    "runs": "runs",
    "score": "score baseline",
    "compare": "compare regularized baseline",
    "importance": "importance baseline",
    "importance trees": "importance trees",
    "tune": "tune --trials=2 --preset=ridge --name=study{suffix}",
    "ensemble": "ensemble --save blend.vent",
    "predict": "predict blend.vent data/test.csv --out predictions.csv",
    "export": "export baseline --out export",
    "import": "import imported{suffix} --oof export/oof.csv --test export/test.csv --column=final",
    "report": "report",
}
if importlib.util.find_spec("optuna") is None:
    del COMMAND_TEMPLATES["tune"]
TEXT_ONLY_COMMANDS = ("predict", "export", "report")
COMMAND_LINES = {}
for label, template in COMMAND_TEMPLATES.items():
    COMMAND_LINES[label] = template.format(suffix="")
    if label not in TEXT_ONLY_COMMANDS:
        COMMAND_LINES[f"{label} --json"] = template.format(suffix="-json") + " --json"

# Runs the command lines of argv[2] in a new interpreter, as the test process may have loaded Keras.
RUNNER_SCRIPT = """
import json, sys
sys.path.insert(0, sys.argv[1])
from click.testing import CliRunner
from ridge_estimator import RidgeEstimator
from vent.cli.main import vent
from vent.models.registry import ESTIMATORS

ESTIMATORS.append(RidgeEstimator)
results = {}
for label, command_line in json.loads(sys.argv[2]).items():
    result = CliRunner().invoke(vent, command_line, catch_exceptions=False)
    results[label] = {
        "exit_code": result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "libraries": [name for name in ("keras", "tensorflow", "jax") if name in sys.modules],
    }
print(json.dumps(results))
"""


class ReportTextParser(HTMLParser):
    """Collects a page's text, attribute values and embedded JSON, but no JavaScript or CSS."""

    def __init__(self):
        super().__init__()
        self.strings = []
        self._content_type = "text"

    def handle_starttag(self, tag, attrs):
        self.strings += [value for _, value in attrs if value]
        if ("type", "application/json") in attrs:
            self._content_type = "json"
        elif tag in ("script", "style"):
            self._content_type = "code"

    def handle_endtag(self, tag):
        self._content_type = "text"

    def handle_data(self, data):
        if self._content_type == "json":
            self.strings += list_string_values(json.loads(data))
        elif self._content_type == "text":
            self.strings.append(data)


def list_string_values(json_value):
    """Return the strings in `json_value`, without its keys, which all tasks share."""
    if isinstance(json_value, dict):
        return list_string_values(list(json_value.values()))
    if isinstance(json_value, list):
        return [string for item in json_value for string in list_string_values(item)]
    return [json_value] if isinstance(json_value, str) else []


def find_ventilator_terms(*strings):
    return VENTILATOR_TERMS.findall("\n".join(strings))


@pytest.fixture(
    scope="module", params=[write_press_project, write_pump_project], ids=["numbers", "classes"]
)
def own_project(request, tmp_path_factory):
    return request.param(Project(tmp_path_factory.mktemp("own")))


@pytest.fixture(scope="module")
def command_results(own_project):
    """The result of each of `COMMAND_LINES`, by label."""
    process = subprocess.run(
        [sys.executable, "-c", RUNNER_SCRIPT, REPOSITORY / "tests", json.dumps(COMMAND_LINES)],
        cwd=own_project.directory,
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("label", COMMAND_LINES)
def test_command_succeeds_without_importing_keras(label, command_results):
    result = command_results[label]
    assert result["exit_code"] == 0, result["stderr"]
    assert result["libraries"] == []


@pytest.mark.parametrize("label", COMMAND_LINES)
def test_command_output_has_no_ventilator_term(label, command_results):
    result = command_results[label]
    assert result["stdout"]
    output_strings = [result["stdout"]]
    if label.endswith("--json"):
        output_strings = list_string_values(json.loads(result["stdout"]))
    assert find_ventilator_terms(*output_strings, result["stderr"]) == []


@pytest.mark.usefixtures("command_results")
def test_output_files_have_no_ventilator_term(own_project):
    export_paths = list((own_project / "export").iterdir())
    assert {"oof.csv", "test.csv", "folds.csv"} <= {path.name for path in export_paths}
    table_paths = [own_project / "submission.csv", own_project / "predictions.csv"]
    for path in [*export_paths, *table_paths]:
        assert find_ventilator_terms(path.name, path.read_text("utf-8")) == [], path
    with zipfile.ZipFile(own_project / "blend.vent") as archive:
        record_strings = list_string_values(json.loads(archive.read("predictor.json")))
        assert find_ventilator_terms(*archive.namelist(), *record_strings) == []


@pytest.mark.usefixtures("command_results")
def test_report_text_has_no_ventilator_term(own_project):
    parser = ReportTextParser()
    parser.feed((own_project / "report.html").read_text("utf-8"))
    assert "baseline" in parser.strings  # a table cell
    # The viewer's JSON has a sequence id of the press, or a class of the pump.
    assert any("c0-0" in string or string == "idle" for string in parser.strings)
    assert find_ventilator_terms(*parser.strings) == []
