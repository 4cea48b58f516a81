"""The output of `vent features`."""

import re


def test_a_second_candidate_for_the_training_table_is_logged(simulated_project):
    table = simulated_project.read_table("data/train.csv")
    table.write_parquet(simulated_project / "data/train.parquet")
    log = simulated_project.run("features").stderr
    assert re.search(r"data/train\.csv.*train\.parquet", log)
