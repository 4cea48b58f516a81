"""The measurements of a training table by which presets size their recipes."""

from vent.features.profile import Profile, build_encoding_profile
from vent.tables.sequences import Sequences

TRAINING_FRACTION = 0.8  # of the labels, in each of five folds
SAMPLE_SIZE = 1000  # the sequences, and the steps of each, from which the features are counted


def build_sample_profile(train: Sequences) -> Profile:
    """Return the encoding of the inputs in a bounded sample, which suffices to count features."""
    sample = train.sample(SAMPLE_SIZE).head(SAMPLE_SIZE)
    return {name: build_encoding_profile(sample, name) for name in train.table_schema.inputs}


def estimate_training_label_count(train: Sequences) -> float:
    """Return the number of labeled steps that one fold learns, and at least 1."""
    label_mask = train.has_label() if train.is_labeled else train.scored
    return max(TRAINING_FRACTION * int(label_mask.sum()), 1)
