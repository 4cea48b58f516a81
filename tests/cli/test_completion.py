"""Shell completion, in a bash subprocess."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import COMMAND

# Completes its arguments, and prints the candidates and the options passed to `compopt`.
COMPLETION_SCRIPT = """
{setup_command}
compopt() {{ option="$option $2"; }}
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
_vent_completion vent
echo "${{COMPREPLY[*]}}$option"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("co", "compare couplet"),
        ("compare wide ", "deep wide wider"),
        ("ensemble wi", "wide wider"),
        ("score --work other ", "external"),
        ("cv --from d", "deep"),
        ("cv --set lear", "learning_rate= nospace"),
        ("cv --preset p", "published"),
        ("predict data/", " default"),
        ("couplet train --set al", "aligned= nospace"),
        ("couplet write --name ", "poet"),
    ],
)
def test_the_setup_command_in_the_help_enables_completion(command_line, expected, project):
    for directory in ("runs/wide", "runs/wider", "runs/deep", "runs/$(touch x)", "couplets/poet"):
        (project / "work" / directory).mkdir(parents=True)
    (project / "other/runs/external").mkdir(parents=True)
    (setup_command,) = re.findall(r"^ +bash +(.*)$", project.run("--help").stdout, re.MULTILINE)
    script = COMPLETION_SCRIPT.format(setup_command=setup_command)
    output = subprocess.check_output(
        ["bash", "-c", script, "bash", "vent", *command_line.split(" ")],
        cwd=project.directory,
        env=os.environ | {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"},
        text=True,
    )
    assert output == f"{expected}\n"
