"""Tests of `train_couplets` and `score_couplets`."""

import re

from vent import api


def test_model_learns_the_synthetic_corpus(template_project):
    metrics = api.score_couplets(
        template_project / "test.tsv", tones="modern", work=template_project / "work"
    )
    assert metrics.bleu_4 > 95


def test_resuming_with_different_settings_reports_both_values(model_project):
    message = model_project.run_for_stderr(
        "couplet", "train", "train.tsv", "--name=toy", "--epochs=3"
    )
    error_line = message.splitlines()[-1]
    assert "epochs" in error_line
    assert re.findall(r"\d+", error_line) == ["12", "3"]


def test_resuming_with_a_different_corpus_is_rejected(model_project):
    message = model_project.run_for_stderr("couplet", "train", "test.tsv", "--name=toy")
    assert "toy" in message.splitlines()[-1]
