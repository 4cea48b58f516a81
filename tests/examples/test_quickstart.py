"""examples/quickstart.ipynb, executed in a Jupyter kernel with less data and training."""

import nbclient
import nbformat
import pytest
from support import REPOSITORY

PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
SIZE_REPLACEMENTS = {
    "simulate(300, 100)": "simulate(40, 10)",
    '"epochs": 8': '"epochs": 2, "block": "convolution", "match_inputs": False',
    "breaths=100": "breaths=10",
}


def find_cell(cells, source_fragment):
    (cell,) = (cell for cell in cells if source_fragment in cell.source)
    return cell


def get_display_data(cell, mime_type):
    return [
        output.data[mime_type] for output in cell.outputs if mime_type in output.get("data", {})
    ]


@pytest.mark.usefixtures("default_onednn")
def test_quickstart_displays_tables_figures_and_a_progress_bar(project):
    notebook = nbformat.read(REPOSITORY / "examples/quickstart.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    for original, reduced in SIZE_REPLACEMENTS.items():
        cell = find_cell(cells, original)
        cell.source = cell.source.replace(original, reduced)
    nbclient.execute(notebook, cwd=str(project.directory), timeout=300)

    training_cell = find_cell(cells, 'name="baseline"')
    progress_text = "".join(output.get("text", "") for output in training_cell.outputs)
    assert "\rTraining |" in progress_text
    assert "Warning" not in progress_text
    (table_html,) = get_display_data(training_cell, "text/html")
    score = project.run_json("score", "baseline", "--work", "vent-quickstart/work")
    assert f"<td>{score['final_mae']:.4f}</td>" in table_html
    for source_fragment in ("api.runs()", "api.compare(", "api.ensemble(", "api.score_file("):
        assert "<table>" in get_display_data(find_cell(cells, source_fragment), "text/html")[-1]
    for source_fragment in ("plot_data", "comparison.plot", "api.importance", "plot_breath"):
        assert len(get_display_data(find_cell(cells, source_fragment), PLOTLY_MIME_TYPE)) == 1
    assert (project / "vent-quickstart/report.html").exists()
