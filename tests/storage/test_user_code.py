"""Capturing, storing, trusting and loading a user's part, without training."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vent import api
from vent.runtime.errors import UntrustedCodeError
from vent.storage.records import validate_relative_path
from vent.storage.user_code.capture import capture_user_code
from vent.storage.user_code.code import PYTHON_VERSION, UserCode, make_directory_reader

PART_SOURCE = "def part():\n    return 2\n"
# A record of stored format 2
SOURCE_RECORD = {
    "module": "custom",
    "name": "part",
    "identity": "0123456789abcdef",
    "python": "",
    "root": "/home/me",
    "folder": "code/0a",
    "files": ["custom.py"],
}
PICKLE_RECORD = SOURCE_RECORD | {"module": "", "python": PYTHON_VERSION, "files": ["object.pickle"]}


@pytest.fixture(autouse=True)
def _isolate_trust_markers(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def write_and_capture(directory, sources, specifier="custom.py:part"):
    """Write `sources` under `directory`, and return the captured code of `specifier`."""
    for relative_path, source in sources.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(source)
    _, code = capture_user_code(specifier, directory)
    return code


def make_stored_code(content, record=SOURCE_RECORD):
    """Return the code of `record`, in which every file contains the string `content`."""
    return UserCode.from_record(record, lambda _: content.encode(), "shared/code")


def test_two_versions_lazily_import_their_own_dependencies(tmp_path):
    source = (
        "def part():\n"
        "    import nested.sizes\n"
        "    from sibling import N\n"
        "    return nested.sizes.N, N"
    )
    parts = []
    for version in (1, 2):
        sources = {
            "custom.py": source,
            "sibling.py": f"N = {version}",
            "nested/base.py": f"N = {10 * version}",
            "nested/sizes.py": "from .base import N",
        }
        code = write_and_capture(tmp_path, sources)
        parts.append(pickle.loads(pickle.dumps(code)).load("custom.py:part"))
    (tmp_path / "sibling.py").unlink()
    assert [part() for part in parts] == [(10, 1), (20, 2)]
    assert not {"custom", "sibling", "nested"} & set(sys.modules)


@pytest.mark.parametrize(
    ("specifier", "expected_name"),
    [("vent.api:Head", "Head"), ("numpy:abs", "absolute"), ("parts.custom:part", "part")],
)
def test_a_module_resolves_in_vent_a_library_or_the_directory(specifier, expected_name, tmp_path):
    code = write_and_capture(tmp_path, {"parts/custom.py": PART_SOURCE}, specifier)
    code.mark_trusted()
    restored_code = UserCode.from_record(
        code.to_record("code"), lambda path: code.files[path.removeprefix("code/")], ""
    )
    assert restored_code == code
    assert restored_code.load(specifier).__name__ == expected_name


@pytest.mark.parametrize(
    ("source", "is_equivalent"),
    [
        ('"""Parts."""\n\n# Two.\ndef part():\n    """Two."""\n\n    return (2)  # two\n', True),
        (PART_SOURCE.replace("2", "2.0"), False),
        (PART_SOURCE.replace("2", "'2'"), False),
        (PART_SOURCE.replace(" 2", ""), False),
        (PART_SOURCE + "    part\n", False),
    ],
)
def test_identity_and_trust_depend_only_on_the_syntax_tree(source, is_equivalent, tmp_path):
    code = write_and_capture(tmp_path, {"custom.py": source})
    stored_code = make_stored_code(PART_SOURCE)
    assert (code.identity == stored_code.identity) == is_equivalent
    code.mark_trusted()
    assert not stored_code.is_trusted
    code.mark_trusted(stored_code)
    assert stored_code.is_trusted == is_equivalent


@pytest.mark.parametrize(
    "record",
    [SOURCE_RECORD, PICKLE_RECORD, SOURCE_RECORD | {"module": "os", "name": "abort", "files": []}],
)
def test_a_forged_identity_is_not_trusted(record, tmp_path):
    code = write_and_capture(tmp_path, {"custom.py": PART_SOURCE})
    forged_code = make_stored_code("part = 3", record | {"identity": code.identity})
    code.mark_trusted(forged_code)
    with pytest.raises(UntrustedCodeError, match=r"shared/code.*trust_code=True") as error_info:
        forged_code.load("custom.py:part")
    assert error_info.value.part == "custom.py:part"


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_STATE_HOME applies only to Linux")
def test_a_trust_marker_of_format_2_is_valid(tmp_path):
    file_hashes = {"custom.py": hashlib.sha256(PART_SOURCE.encode()).hexdigest()}
    digest = hashlib.sha256(json.dumps(["custom", "part", file_hashes]).encode()).hexdigest()
    marker_directory = tmp_path / "state/vent/trusted"
    marker_directory.mkdir(parents=True)
    (marker_directory / digest).touch()
    assert make_stored_code(PART_SOURCE).load("custom.py:part")() == 2


def test_unparsable_source_has_an_identity():
    assert make_stored_code("def part(:").identity != make_stored_code("def part(::").identity


def test_a_pickle_resolves_a_public_class_from_a_removed_module():
    code = make_stored_code("cvent.removed.module\nHead\n.", PICKLE_RECORD)
    code.mark_trusted()
    assert code.load("python:head") is api.Head


@pytest.mark.parametrize("key", ["folder", "files", "module", "name"])
@pytest.mark.parametrize(
    "path",
    ["../../a.py", "a/../b.py", "/a.py", "..\\a.py", "C:a.py", ".. /a.py", "a\0.py", "", 3, None],
)
def test_an_invalid_path_is_rejected_before_any_file_is_read(key, path):
    value = [path] if key == "files" else path
    with pytest.raises(ValueError):
        UserCode.from_record(SOURCE_RECORD | {key: value}, pytest.fail, "")


@pytest.mark.parametrize(
    "overrides",
    [{"root": 3}, {"root": "\0"}, {"files": "custom.py"}, {"files": ["a.so"]}, {"python": "3.11"}],
)
def test_a_malformed_record_is_rejected(overrides):
    with pytest.raises(ValueError):
        UserCode.from_record(SOURCE_RECORD | overrides, pytest.fail, "")


@given(st.lists(st.sampled_from(["a", "é", "a", ".", "..", "/", "/", "\\", "C:", " "]), max_size=5))
def test_a_valid_path_has_the_same_components_on_posix_and_windows(tokens):
    path = "".join(tokens)
    try:
        assert validate_relative_path(path) == path
    except ValueError:
        assert not path.isalpha()
        return
    for path_class in (PurePosixPath, PureWindowsPath):
        assert path_class("run", path).parts == ("run", *path.split("/"))
        assert ".." not in path_class(path).parts


@pytest.mark.parametrize("link_path", ["code", "code/0a/custom.py"])
def test_a_symlink_may_point_to_a_run_but_not_out_of_one(link_path, tmp_path):
    write_and_capture(tmp_path / "other/code/0a", {"custom.py": PART_SOURCE})
    (tmp_path / "run" / link_path).parent.mkdir(parents=True)
    (tmp_path / "run" / link_path).symlink_to(tmp_path / "other" / link_path)
    with pytest.raises(ValueError, match=r"code/0a/custom\.py"):
        UserCode.from_record(SOURCE_RECORD, make_directory_reader(tmp_path / "run"), "")
    (tmp_path / "linked").symlink_to(tmp_path / "other")
    code = UserCode.from_record(SOURCE_RECORD, make_directory_reader(tmp_path / "linked"), "")
    assert code.files == {"custom.py": PART_SOURCE.encode()}


PRINT_IDENTITIES_SCRIPT = """
from vent.models.startup import configure_cli_process
configure_cli_process()  # This halves Keras's import time.
import vent.models.backend
import dataclasses, functools, sys, keras, numpy as np, polars as pl, helper
from vent.storage.user_code.capture import capture_user_code

def make_parts(factor):
    @dataclasses.dataclass
    class Settings:
        size: int = factor
    class Gain(keras.layers.Layer):
        def call(self, x):
            return factor * x if self.name in {"a", "b", "c", "d"} else x
    class ScaledLoss(keras.losses.Loss):
        def call(self, labels, predictions):
            return self.scale * (labels - predictions)
    loss = ScaledLoss(name="scaled")
    loss.scale = factor
    helper.N = 1
    return [Settings(), Gain, loss, keras.losses.Huber(factor / 10), pl.col("x") * factor,
            functools.partial(np.add, np.arange(factor)),
            eval(f"lambda x: helper.N * x + {factor}")]

def print_identities(parts):
    print(*(capture_user_code(part, ".")[1].identity for part in parts))

initial_parts = make_parts(1)
print_identities(initial_parts)
keras.Sequential([keras.Input([2]), initial_parts[1]()]).predict(np.ones((1, 2)), verbose=0)
for parts in (initial_parts, make_parts(1), make_parts(2)):
    print_identities(parts)
"""


def test_object_identity_is_stable_across_processes_and_after_use(tmp_path):
    outputs = []
    for seed in (1, 2):
        directory = tmp_path / str(seed)
        directory.mkdir()
        (directory / "helper.py").write_text("N = 1")
        # The leading newlines give each process different line numbers.
        command = [sys.executable, "-c", "\n" * seed + PRINT_IDENTITIES_SCRIPT]
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        outputs.append(subprocess.check_output(command, cwd=directory, env=environment, text=True))
    assert outputs[0] == outputs[1]
    initial, after_use, redefined, modified = (line.split() for line in outputs[0].splitlines())
    assert initial == after_use == redefined
    assert len({*initial, *modified}) == 14


def test_a_keras_loss_is_stored_with_its_parameters(tmp_path):
    from vent.models.backend import keras

    label, code = capture_user_code(keras.losses.Huber(0.1), tmp_path, "loss")
    assert label == "python:loss"
    loss = code.load(label)(np.zeros((1, 1)), np.ones((1, 1)))
    assert float(loss) == pytest.approx(0.1 * (1 - 0.1 / 2))
