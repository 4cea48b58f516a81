import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from support import RIDGE_OPTIONS, Project
from tasks import write_press_project

from vent.models.metrics import METRICS, MeanMetric


@dataclass(frozen=True)
class Report:
    markup: str  # the HTML before the scripts
    content: dict  # the JSON that page.js renders

    def get_traces(self, title):
        """Return the traces of the only figure with this title, by name."""
        figures = self.content["figures"]
        (figure,) = (item for item in figures if item["layout"]["title"]["text"] == title)
        return {trace["name"]: trace for trace in figure["data"]}

    @property
    def segments(self):
        return self.content["viewer"]["segments"]


@pytest.fixture
def generate_report():
    """Return a function that runs `vent report` in a project, and parses the page."""

    def generate_report(project, *arguments):
        project.run("report", *arguments)
        document = (project / "report.html").read_text(encoding="utf-8")
        markup, scripts = document.split('<script id="content" type="application/json">', 1)
        return Report(markup, json.loads(scripts[: scripts.index("</script>")]))

    return generate_report


@pytest.fixture(scope="session")
def _ridge_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ridge"))
    project.run("simulate", "--train", 60, "--test", 15)
    project.run("cv", "--name=good", *RIDGE_OPTIONS, "--folds=3")
    project.run("cv", "--name=poor", *RIDGE_OPTIONS, "--set=penalty=100")
    project.run("fit", "--name=whole", "--preset=ridge")
    return project


@pytest.fixture
def ridge_project(_ridge_template, project):
    """A ventilator project with the cross-validated runs `good` and `poor`, and the fit `whole`."""
    shutil.copytree(_ridge_template.directory, project.directory, dirs_exist_ok=True)
    return project


@pytest.fixture
def maximized_project(project, monkeypatch):
    """A project with the runs `good` and `poor`, whose metric `neg` is the negated MAE."""
    metric = MeanMetric(
        "neg",
        lambda labels, values: -np.abs(values - labels),
        greater_is_better=True,
        display_name="NEG",
    )
    monkeypatch.setitem(METRICS, metric.name, metric)
    write_press_project(
        project, metric=metric.name, targets=["force"], auxiliary=["torque", "wear"]
    )
    project.run("cv", "--name=good", *RIDGE_OPTIONS, "--folds=3")
    project.run("cv", "--name=poor", *RIDGE_OPTIONS, "--folds=3", "--set=penalty=10")
    return project
