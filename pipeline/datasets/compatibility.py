"""Reports, before training, how a test table differs from the training table."""

from vent.features.profile import Profile
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.validation.distribution_shift import find_shift, report_unseen_values
from vent.runtime.errors import format_command, format_option
from vent.runtime.progress import log_info
from vent.tables.sequences import Sequences


def check_test_table(dataset: Dataset, profile: Profile, test: Sequences) -> bool:
    """Log how `test` differs from `profile`, and return whether `ensemble` will accept it."""
    ensemble_command = format_command("ensemble")
    if not test.scored.any():
        log_info(
            f"No step of {test.source} has {dataset.task.scored}, so {ensemble_command} will "
            "reject it."
        )
        return False
    shift = find_shift(dataset.task, profile, dataset.clock, test)
    if shift and shift.suggests_other_units:
        log_info(
            f"{test.source} seems to be in other units: {shift.reason}. {ensemble_command} will "
            f"reject it without {format_option('--trust-units')}."
        )
        return False
    report_unseen_values(profile, test)
    if shift:
        log_info(f"No out-of-fold score will be valid for the test table: {shift.reason}.")
    return True
