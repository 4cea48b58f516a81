"""Writing an output never destroys a user's file."""

import ctypes
import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import QUICK_OPTIONS

from vent.runtime.errors import ArgumentError, OutputPathError

MATCH_COMMAND = ["match", "data/test.csv", "--out"]
# From linux/prctl.h and linux/capability.h
PR_CAPBSET_DROP = 24
CAP_DAC_OVERRIDE = 1


@pytest.fixture
def populated_project(trained_project, tmp_path):
    """A trained project that also contains another project, symlinks and the user's own files."""
    shutil.copytree(trained_project.directory, tmp_path / "copy").rename(trained_project / "other")
    shutil.copy(trained_project / "data/test.csv", trained_project / "new.csv")
    trained_project.write_table(
        "submitted.csv", trained_project.read_table("data/answers.csv").select("id", "pressure")
    )
    (trained_project / "link.csv").symlink_to(trained_project / "data/test.csv")
    (trained_project / "loop.csv").symlink_to("loop.csv")
    for filename in ("notes.txt", "mine.py"):
        (trained_project / filename).write_text("# user content\n")
    return trained_project


@pytest.mark.parametrize(
    "command",
    [
        "ensemble --out data/train.csv",
        "ensemble --out data/answers.csv",
        "ensemble --out link.csv",
        "ensemble --out work/runs/good/run.json",
        "ensemble --out other/work/runs/good/run.json",
        "ensemble --out other/work/runs/good/fold-0/history.csv",
        "ensemble --out data",
        "ensemble --out submission.csv.gz",
        "ensemble --out notes.txt/submission.csv",
        "ensemble --save data/train.csv",
        "ensemble --save other/work/runs/good/fold-0/model.keras",
        "ensemble --save submitted.csv",
        "report --out data/../data/test.csv",
        "report --out submitted.csv",
        "match new.csv --out ./new.csv",
        "match other/data/test.csv --out other/data/train.csv",
        "match new.csv --onto submitted.csv --out submitted.csv",
        "match new.csv --out loop.csv",
        "predict good new.csv --out new.csv",
        "predict good new.csv --out notes.txt",
    ],
)
def test_an_unsafe_output_path_is_rejected(command, populated_project):
    original_files = populated_project.snapshot_files()
    error = populated_project.run_expecting_error(*command.split())
    assert isinstance(error, OutputPathError)
    assert error.path == Path(command.split()[-1])
    assert populated_project.snapshot_files() == original_files


@pytest.mark.parametrize(
    "command", ["export good --out other/data", "init", "simulate", "download"]
)
def test_commands_that_fill_a_directory_overwrite_no_data(command, populated_project):
    original_files = populated_project.snapshot_files()
    populated_project.run_expecting_error(*command.split())
    assert populated_project.snapshot_files() == original_files


@pytest.mark.parametrize(
    "existing_content", [b"", b"id,pressure\n1,2\n", b'\xef\xbb\xbf"id";"Pressure"\r\n1;2']
)
def test_an_empty_file_or_a_previous_submission_is_overwritten(existing_content, simulated_project):
    (simulated_project / "output.csv").write_bytes(existing_content)
    result = simulated_project.run_json(*MATCH_COMMAND, "output.csv")
    assert result["matched"] == simulated_project.read_table("output.csv").height > 1


def test_a_symlink_is_preserved_and_its_target_is_written(simulated_project):
    (simulated_project / "link.csv").symlink_to("results/target.csv")
    (simulated_project / "results").mkdir()
    simulated_project.run(*MATCH_COMMAND, "link.csv")
    assert (simulated_project / "link.csv").is_symlink()
    assert simulated_project.read_table("results/target.csv").columns == ["id", "pressure"]


def test_standard_output_contains_only_the_table(trained_project):
    trained_project.run("ensemble")
    for output_path in ("-", "/dev/stdout"):
        result = trained_project.run("ensemble", "--out", output_path)
        assert result.stdout == (trained_project / "submission.csv").read_text()
        assert "Out-of-fold final MAE" in result.stderr
    assert not (trained_project / "-").exists()


BLOCKED_WRITER_SCRIPT = """
import sys
from pathlib import Path
from vent.storage.files import atomic_create_directory, atomic_write
with atomic_create_directory(Path("work/runs/a")), atomic_write(Path("data/new.csv")) as temp_path:
    temp_path.write_text("partial")
    print(flush=True)
    sys.stdin.read()
"""


def test_temp_files_are_removed_only_after_their_writer_terminates(simulated_project):
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKED_WRITER_SCRIPT],
        cwd=simulated_project.directory,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as writer:
        writer.stdout.readline()
        simulated_project.run("clean")
        assert len(list(simulated_project.directory.rglob("*.draft"))) == 2
        writer.kill()
    simulated_project.run("clean")
    assert not list(simulated_project.directory.rglob("*.draft*"))


def drop_permission_override():
    """Drop the capability with which root ignores file permissions."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


RUN_COMMANDS_SCRIPT = """
import sys
from vent.cli.main import vent
for command in sys.argv[1:]:
    vent(command.split(), standalone_mode=False)
"""


def test_score_ensemble_and_predict_accept_a_read_only_workspace(simulated_project):
    simulated_project.run("cv", "--name=trees", "--preset=trees", "--set=rounds=10", "--folds=2")
    expected_mae = simulated_project.run_json("ensemble", "trees", "--out", "expected.csv")["mae"]
    for cache_path in simulated_project.directory.glob("work/runs/*/*/final-*.npz"):
        cache_path.unlink()
    commands = ["score trees", "ensemble trees", "predict trees data/test.csv --out predicted.csv"]
    subprocess.run(["chmod", "-R", "a-w", simulated_project / "work"], check=True)
    try:
        mkdir_command = ["mkdir", simulated_project / "work/new"]
        if subprocess.call(mkdir_command, preexec_fn=drop_permission_override) == 0:
            pytest.skip("this user can write to a read-only directory")
        output = subprocess.check_output(
            [sys.executable, "-c", RUN_COMMANDS_SCRIPT, *commands],
            cwd=simulated_project.directory,
            preexec_fn=drop_permission_override,
            text=True,
        )
    finally:
        subprocess.run(["chmod", "-R", "u+w", simulated_project / "work"], check=True)
    assert f"final MAE of trees: {expected_mae:.4f}" in output
    expected_content = (simulated_project / "expected.csv").read_bytes()
    assert (simulated_project / "submission.csv").read_bytes() == expected_content
    assert (simulated_project / "predicted.csv").read_bytes() == expected_content


def test_a_run_name_has_at_most_80_multibyte_characters(simulated_project):
    simulated_project.write_table(
        "oof.csv", simulated_project.read_table("data/train.csv").select("id", preds=0)
    )
    simulated_project.run("import", "风" * 80, "--oof", "oof.csv")
    assert simulated_project.run_json("runs")[0]["name"] == "风" * 80
    error = simulated_project.run_expecting_error("import", "风" * 81, "--oof", "oof.csv")
    assert isinstance(error, ArgumentError)
    assert error.argument == "name"


def test_a_tilde_expands_to_the_home_directory_in_every_path(project, tmp_path, monkeypatch):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    monkeypatch.setenv("HOME", str(home_directory))
    (home_directory / "r.toml").write_text("epochs = 1")
    commands = [
        "simulate --train 20 --test 5",
        f"cv --name=a {' '.join(QUICK_OPTIONS)} --recipe=~/r.toml",
        "ensemble --out=~/s.csv --save=~/a.vent",
        "predict ~/a.vent ~/d/test.csv --out=~/p.csv",
        "export a --out=~/team",
        "import b --oof=~/team/oof.csv --test=~/team/test.csv --column=prediction",
        "cv --folds-from=~/team/folds.csv --extra=~/d/answers.csv --time-limit=0.001s",
        "match ~/d/test.csv --out=~/m.csv",
        "score --file=~/s.csv --answers=~/d/answers.csv",
        "clean",
    ]
    for command in commands:
        project.run(*command.split(), "--data=~/d", "--work=~/w")
    monkeypatch.setenv("VENT_WORK", "~/w")
    assert len(project.run_json("runs")) == 3
    assert not list(project.directory.iterdir())
    expected_names = {"d", "w", "r.toml", "s.csv", "a.vent", "p.csv", "team", "m.csv"}
    assert expected_names <= {path.name for path in home_directory.iterdir()}


@pytest.mark.parametrize(
    ("command", "expected_path"),
    [
        ("ensemble poor", "submission.csv"),
        ("ensemble poor --save b.vent", "b.vent"),
        ("export poor --out team", "team/oof.csv"),
        ("match data/train.csv --out m.csv", "m.csv"),
        ("predict a.vent data/test.csv --out p.csv", "runs/poor/"),
        ("simulate --train 20 --test 5 --data new", "new/answers.csv"),
    ],
)
@pytest.mark.usefixtures("capfd")  # Its empty capture files stay below the file size limit.
def test_a_full_disk_reports_the_path_and_modifies_no_file(command, expected_path, trained_project):
    trained_project.run("ensemble", "poor", "--save=a.vent")
    trained_project.run("export", "poor", "--out=team")
    original_files = trained_project.snapshot_files()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, hard_limit))
    try:
        message = trained_project.run(*command.split(), status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert os.strerror(errno.EFBIG) in message
    assert expected_path in message
    assert trained_project.snapshot_files() == original_files
