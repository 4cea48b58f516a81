"""A named run resumes only with the options and the data that started it."""

from support import TINY_OPTIONS

from vent.runtime.errors import RunMismatchError


def test_the_error_names_the_field_that_prevents_resumption(simulated_project):
    def get_conflicting_fields(*options):
        error = simulated_project.run_expecting_error("cv", "--name=paused", *options)
        assert (type(error), error.run_name) == (RunMismatchError, "paused")
        return error.fields

    simulated_project.run("cv", "--name=paused", "--folds=2", *TINY_OPTIONS, "--time-limit=0.001s")
    assert get_conflicting_fields("--folds=3") == ["folds"]
    assert get_conflicting_fields("--no-match") == ["side_input"]
    train = simulated_project.read_table("data/train.csv")
    simulated_project.write_table(
        "data/train.csv", train.filter(train["breath_id"] != train["breath_id"][0])
    )
    assert get_conflicting_fields() == ["data"]
