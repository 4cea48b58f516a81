"""Tests of opening stored models and of the perplexity report."""

import json

import pytest

from vent import api
from vent.couplets.errors import VocabularyMismatchError
from vent.couplets.store import format_reference_comparison


def test_modified_vocabulary_is_rejected(model_project):
    vocabulary_path = model_project / "work/couplets/toy/vocabulary.txt"
    characters = vocabulary_path.read_text(encoding="utf-8").split("\n")
    vocabulary_path.write_text("\n".join(reversed(characters)), encoding="utf-8")
    with pytest.raises(VocabularyMismatchError) as error_info:
        api.couplet_writer("toy", work=model_project / "work")
    assert error_info.value.path == vocabulary_path
    assert "toy/vocabulary.txt" in model_project.run_for_stderr("couplet", "write", "山")


def test_newer_format_version_is_rejected(model_project):
    (model_project / "work/couplets/toy/model.json").write_text(json.dumps({"format": 99}))
    message = model_project.run_for_stderr("couplet", "write", "山")
    assert "toy/model.json" in message
    assert "99" in message


def test_reference_comparison_is_empty_for_nan():
    assert format_reference_comparison(float("nan")) == []


@pytest.mark.parametrize(
    ("perplexity", "expected_ratio", "expects_warning"), [(734, "17.5", True), (46, "1.1", False)]
)
def test_perplexity_is_compared_with_the_reference(
    perplexity, expected_ratio, expects_warning, model_project
):
    model_project.update_table("work/couplets/toy/history.csv", perplexity=perplexity)
    result = model_project.run("couplet", "train", "train.tsv", "--name", "toy")
    unwrapped_output = " ".join(result.stdout.split())
    assert f"{expected_ratio} times" in unwrapped_output
    assert ("poor answers" in unwrapped_output) == expects_warning
