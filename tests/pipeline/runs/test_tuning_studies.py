"""`vent tune` resumes a stored study, and prunes trials."""

import json
import shlex
from unittest.mock import Mock

import pytest
from support import PLAIN_OPTIONS

from vent.models.estimator import RAW_PREDICTION
from vent.models.events import Progress
from vent.pipeline.training.jobs import TrainedModel


def test_a_study_resumes_and_its_command_reproduces_the_best_trial(simulated_project):
    command = ["tune", "--epochs=4", *PLAIN_OPTIONS]
    initial_result = simulated_project.run_json(*command, "--trials=2")
    resumed = simulated_project.run(*command, "--trials=3", "--json")
    assert [line[:7] for line in resumed.stderr.splitlines() if "MAE" in line] == ["Trial 3"]
    result = json.loads(resumed.stdout)
    assert result["trials"] == 3
    assert result["mae"] <= initial_result["mae"]
    reproduced = simulated_project.run_json(*shlex.split(result["command"])[1:], "--fold=0")
    assert reproduced["by_fold"][0]["final_mae"] == pytest.approx(result["mae"], rel=1e-3)


def test_trials_with_worse_intermediate_scores_are_pruned(simulated_project, monkeypatch):
    epoch_counts = []  # by trial

    def train_with_increasing_error(self, data, job, deadline, checkpoint):
        epoch_counts.append(0)
        for epoch in range(1, 11):
            epoch_counts[-1] = epoch
            yield Progress(epoch / 10, {"epoch": epoch, "final_mae": float(len(epoch_counts))})
        # Only a trial that is not pruned gets here. The job's scorer is replaced by a constant.
        object.__setattr__(job, "score_final", lambda _predictions: float(len(epoch_counts)))
        yield Mock(spec=TrainedModel, held_out={RAW_PREDICTION: None})

    monkeypatch.setattr(
        "vent.pipeline.training.executors.LocalExecutor.train", train_with_increasing_error
    )
    result = simulated_project.run_json("tune", *PLAIN_OPTIONS, "--epochs=10", "--trials=5")
    assert (result["pruned"], result["mae"]) == (2, 1)
    assert epoch_counts == [10, 10, 10, 5, 5]
