"""The table that `vent match` writes."""

import numpy as np
from support import SHARED_DIRECTORY, needs_shared


def test_only_exact_steps_are_written_with_or_without_labels(simulated_project):
    labeled_result = simulated_project.run_json("match", "data/answers.csv", "--out=labeled.csv")
    unlabeled_result = simulated_project.run_json("match", "data/test.csv", "--out=unlabeled.csv")
    matches = simulated_project.read_table("labeled.csv")
    answers = simulated_project.read_table("data/answers.csv").filter(u_out=0)
    assert matches.equals(simulated_project.read_table("unlabeled.csv"))
    joined = matches.join(answers, "id")
    np.testing.assert_allclose(joined["pressure"], joined["pressure_right"], atol=1e-6)
    assert labeled_result["share_matched"] == joined.height / answers.height > 0.5
    assert (labeled_result["share_right"], unlabeled_result["share_right"]) == (1, None)


@needs_shared
def test_coverage_and_precision_on_real_breaths(project):
    path = SHARED_DIRECTORY / "ventilator/real_30_steps.csv"
    result = project.run_json("match", path, "--out=matches.csv")
    assert result["share_matched"] >= 0.73
    assert result["share_right"] >= 0.999
