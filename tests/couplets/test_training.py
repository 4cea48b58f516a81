"""Tests of checkpoint resumption and of the time limit."""

import itertools
from types import SimpleNamespace

import pytest

from vent import api
from vent.couplets.errors import UnfinishedModelError
from vent.runtime.deadline import Deadline


def test_resumed_training_matches_uninterrupted_training(
    model_project, tiny_model_options, writer, monkeypatch
):
    train_command = ["couplet", "train", "train.tsv", "--name", "resumed"]
    check_counter = itertools.count()

    def get_remaining_seconds(deadline):
        """Simulate a deadline that expires after 100 checks."""
        return 1e9 if next(check_counter) < 100 else 0.0

    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "remaining_seconds", property(get_remaining_seconds))
        model_project.run(*train_command, "--epochs", 12, *tiny_model_options)
    with pytest.raises(UnfinishedModelError) as error_info:
        api.couplet_writer("resumed", work=model_project / "work")
    assert error_info.value.model_name == "resumed"
    model_project.run(*train_command, "--epochs", 3, status=1)
    model_project.run("couplet", "train", "test.tsv", "--name", "resumed", status=1)

    model_project.run(*train_command)
    resumed_writer = api.couplet_writer("resumed", work=model_project / "work")
    assert resumed_writer.write("山风", top=3) == writer.write("山风", top=3)


def test_learning_rate_schedule_ends_within_the_time_limit(
    model_project, tiny_model_options, monkeypatch
):
    call_counter = itertools.count()
    fake_time_module = SimpleNamespace(monotonic=lambda: next(call_counter) / 10)
    monkeypatch.setattr("vent.models.fit.time", fake_time_module)
    monkeypatch.setattr("vent.runtime.deadline.time", fake_time_module)
    result = model_project.run_json(
        "couplet", "train", "train.tsv", "--epochs", 5000, "--time-limit", "1m", *tiny_model_options
    )
    history = model_project.read_table(f"work/couplets/{result['name']}/history.csv")
    assert result["finished"]
    assert 30 < history["seconds"][-1] < 60
    assert history["learning_rate"][-1] < 1e-5
