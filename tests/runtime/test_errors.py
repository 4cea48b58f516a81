"""The spelling of options and commands in messages, for Python and for the command line."""

import ast
import inspect
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vent import api
from vent.runtime.errors import (
    DataError,
    VentError,
    format_command,
    format_option,
    use_command_line_syntax,
)
from vent.runtime.progress import log_info


@pytest.mark.parametrize(
    ("option", "expected"),
    [("--time-limit", "`time_limit`"), ("--from", "`start_from`"), ("--no-trial", "`trial=False`")],
)
def test_an_option_is_an_argument_in_python(option, expected):
    with use_command_line_syntax():
        assert format_option(option) == option
    assert format_option(option) == expected


@pytest.mark.parametrize(
    ("command", "arguments", "options", "expected"),
    [
        ("cv", [], {"name": "a", "time_limit": "8h"}, "cv(name='a', time_limit='8h')"),
        ("export", ["a"], {"out": Path("team")}, "export_run('a', out='team')"),
        ("import", ["a"], {"test": "a.csv"}, "import_run('a', test_predictions='a.csv')"),
        (
            "ensemble",
            ["a", "b"],
            {"trust_code": True},
            "ensemble(runs=['a', 'b'], trust_code=True)",
        ),
        ("doctor", [], {"no_trial": True}, "doctor(trial=False)"),
        ("couplet train", [], {"name": "a"}, "train_couplets(name='a')"),
    ],
)
def test_a_command_is_a_valid_call_in_python(command, arguments, options, expected):
    assert format_command(command, *arguments, **options) == f"`api.{expected}`"
    call = ast.parse(expected, mode="eval").body
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    inspect.signature(getattr(api, call.func.id)).bind(*call.args, **keywords)


def test_a_message_is_not_rewritten(capsys):
    message = "Run `vent cv --name a`, or pass --data"
    log_info(message)
    assert capsys.readouterr().err == f"{message}\n"
    assert str(VentError(message)) == message


def test_with_context_preserves_the_type_and_the_fields():
    error = DataError("Invalid value.", row=3).with_context("In a.csv:")
    assert (type(error), error.row, str(error)) == (DataError, 3, "In a.csv: Invalid value.")


@pytest.mark.parametrize(("system", "quote"), [("Linux", "'"), ("Windows", '"')])
def test_a_command_is_quoted_for_the_shell(system, quote, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: system)
    with use_command_line_syntax():
        command = format_command("export", "a", out="R&D team", trust_code=True)
    assert command == f"`vent export a --out {quote}R&D team{quote} --trust-code`"


def test_inherited_options_are_appended_in_any_thread_unless_specified():
    inherited_options = {"cv": {"data": "tables", "work": "scratch"}}
    with use_command_line_syntax(inherited_options.get), ThreadPoolExecutor() as executor:
        command = executor.submit(format_command, "cv", data="other").result()
    assert command == "`vent cv --data other --work scratch`"
