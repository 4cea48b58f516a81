"""The rendering of tables and JSON."""

import json

import pytest

from vent.cli.output import print_elements, print_json
from vent.runtime.display import TextTable

NOTES = "one two three four five six seven"


@pytest.mark.parametrize(
    ("terminal_width", "expected"),
    [
        (80, ["run   notes", f"山水  {NOTES}"]),
        (30, ["run   notes", "山水  one two three four five", "      six seven"]),
        (20, ["run   notes", "山水", "    one two three", "    four five six", "    seven"]),
    ],
)
def test_the_last_column_wraps_to_the_terminal(terminal_width, expected, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(terminal_width))
    print_elements([TextTable(["run", "notes"], [["山水", NOTES]]), "Paragraph."])
    assert capsys.readouterr().out.splitlines() == [*expected, "", "Paragraph."]


def test_non_finite_numbers_are_null_in_json(capsys):
    print_json([1.5, float("nan"), float("inf")])
    assert json.loads(capsys.readouterr().out) == [1.5, None, None]
