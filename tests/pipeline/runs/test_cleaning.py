"""`vent clean` removes unused caches, stale temporary files and named runs, and nothing else."""

import shutil

import polars as pl
import pytest
from click.testing import CliRunner
from support import RIDGE_OPTIONS

from vent import api
from vent.cli.main import vent
from vent.pipeline.datasets import dataset
from vent.runtime.errors import ArgumentError, DataError, RunError
from vent.storage.locks import acquire_file_lock

ALL_RUN_NAMES = {"baseline", "penalized", "refit"}
TEMP_FILENAME = ".weights.npz.0123abcd.draft"  # as a terminated `atomic_write_bytes` leaves it


def count_bytes(files):
    return sum(map(len, files.values()))


def list_run_names(project):
    return {path.name for path in project.directory.glob("work/runs/*/")}


def list_removed_kinds(result):
    return [item["kind"] for item in result["removed"]]


def test_only_temporary_files_and_caches_of_other_data_are_removed(ridge_project):
    ridge_project.run("ensemble")
    assert ridge_project.run_json("clean") == {"removed": [], "freed": 0}
    ridge_project.update_table("data/test.csv", pl.col("u_in").round(12))
    ridge_project.run("features")
    ridge_project.run("ensemble", "--out=before.csv")
    (ridge_project / "work/runs/baseline" / TEMP_FILENAME).write_bytes(b"partial")
    (ridge_project / "work/features/notes.txt").write_text("a user's file")

    files_before = ridge_project.snapshot_files()
    result = ridge_project.run_json("clean")
    files_after = ridge_project.snapshot_files()
    assert list_removed_kinds(result) == ["features", "matches", "leftover"]
    assert result["freed"] == count_bytes(files_before) - count_bytes(files_after) > 5_000
    affected_stores = {
        path.relative_to(ridge_project / "work").parts[0]
        for path in files_before.keys() - files_after.keys()
    }
    assert affected_stores == {"features", "matches", "runs"}
    assert (ridge_project / "work/features/notes.txt").exists()

    # The retained caches suffice, so these commands rebuild nothing.
    ridge_project.run("features")
    ridge_project.run("ensemble", "--out=after.csv")
    assert ridge_project.snapshot_files().keys() - files_after == {ridge_project / "after.csv"}
    assert ridge_project.read_table("after.csv").equals(ridge_project.read_table("before.csv"))


@pytest.mark.parametrize("directory", [".", "data", "work"])
def test_a_stale_temporary_file_remains_until_clean(directory, ridge_project):
    temp_path = ridge_project / directory / TEMP_FILENAME
    temp_path.write_bytes(b"partial")
    ridge_project.run("runs")
    assert temp_path.exists()
    assert list_removed_kinds(ridge_project.run_json("clean")) == ["leftover"]
    assert not temp_path.exists()


def test_nothing_is_removed_if_the_data_is_unreadable(ridge_project):
    (ridge_project / "data/test.csv").write_text("other,columns\n1,2\n")
    files_before = ridge_project.snapshot_files()
    error = ridge_project.run_expecting_error("clean")
    assert isinstance(error, DataError)
    assert error.source == "data/test.csv"
    assert ridge_project.snapshot_files() == files_before


@pytest.mark.parametrize(
    ("user_input", "is_confirmed"), [("n\n", False), ("\n", False), ("", False), ("y\n", True)]
)
def test_a_run_is_deleted_only_after_confirmation(user_input, is_confirmed, ridge_project):
    arguments = ["clean", "penalized", f"--work={ridge_project / 'work'}"]
    result = CliRunner().invoke(vent, arguments, input=user_input)
    assert "Delete penalized (" in result.stderr
    if is_confirmed:
        assert result.exit_code == 0
        assert "Freed" in result.stdout
        assert list_run_names(ridge_project) == {"baseline", "refit"}
    else:
        assert result.exit_code == 1
        assert list_run_names(ridge_project) == ALL_RUN_NAMES


def test_no_run_is_deleted_if_one_is_missing_invalid_or_locked(ridge_project):
    error = ridge_project.run_expecting_error("clean", "baseline", "absent", "--yes")
    assert (type(error), error.run_name) == (RunError, "absent")
    error = ridge_project.run_expecting_error("clean", "../../data", "--yes")
    assert (type(error), error.argument) == (ArgumentError, "name")
    with acquire_file_lock(ridge_project / "work/runs/refit/fold-1"):
        error = ridge_project.run_expecting_error("clean", "baseline", "refit", "--yes")
    assert (type(error), error.run_name) == (RunError, "refit")
    assert {run["name"] for run in ridge_project.run_json("runs")} == ALL_RUN_NAMES


def test_a_corrupt_run_can_be_deleted(ridge_project):
    (ridge_project / "work/runs/refit/run.json").write_text("corrupt")
    ridge_project.run("clean", "refit", "--yes")
    assert list_run_names(ridge_project) == {"baseline", "penalized"}


def test_deleting_a_symlinked_run_retains_its_target(ridge_project, tmp_path):
    link_path = ridge_project / "work/runs/baseline"
    shutil.move(link_path, tmp_path / "target")
    link_path.symlink_to(tmp_path / "target")
    ridge_project.run("clean", "baseline", "--yes")
    assert not link_path.is_symlink()
    assert (tmp_path / "target/run.json").exists()


def test_the_parent_of_an_unfinished_run_is_not_deleted(ridge_project):
    ridge_project.run("cv", "--name=child", "--from=penalized", "--fold=0")
    error = ridge_project.run_expecting_error("clean", "penalized", "--yes")
    assert (type(error), error.run_name) == (RunError, "child")
    assert "penalized" in list_run_names(ridge_project)


@pytest.mark.parametrize(
    "command",
    [
        "cv --name=penalized",
        "cv --from=penalized",
        "fit --like=penalized",
        "ensemble",
        "export penalized --out=team",
        "compare baseline penalized",
        "importance penalized",
    ],
)
def test_a_command_locks_its_runs_before_it_reads_a_table(command, ridge_project, monkeypatch):
    locked_run_names = []

    def clean_and_interrupt(*arguments, **options):
        with pytest.raises(RunError) as error_info:
            api.clean("penalized", work=ridge_project / "work")
        locked_run_names.append(error_info.value.run_name)
        raise KeyboardInterrupt

    monkeypatch.setattr(dataset, "read_sequences", clean_and_interrupt)
    assert "Interrupted" in ridge_project.run_for_stderr(*command.split())
    assert set(locked_run_names) == {"penalized"}
    assert list_removed_kinds(ridge_project.run_json("clean", "penalized", "--yes")) == ["run"]


def test_caches_of_edited_code_are_removed_unless_a_run_stores_that_code(simulated_project):
    features_option = "--set=features=mine.py:part"

    def list_cache_entries():
        return set(simulated_project.directory.glob("work/features/*/"))

    def build_features(factor):
        source = f"import polars as pl\npart = [(pl.col('u_in') * {factor}).alias('x')]"
        (simulated_project / "mine.py").write_text(source)
        simulated_project.run("features", "--preset=ridge", features_option)

    build_features(1)
    simulated_project.run("cv", "--name=custom", *RIDGE_OPTIONS, features_option)
    used_entries = list_cache_entries()
    build_features(2)
    build_features(3)
    assert (len(used_entries), len(list_cache_entries())) == (2, 6)
    simulated_project.run("clean")
    assert list_cache_entries() == used_entries
    simulated_project.run("clean", "custom", "--yes")
    simulated_project.run("clean")
    assert not list_cache_entries()
