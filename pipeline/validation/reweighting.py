"""Importance weights that give the training steps the test table's distribution of strata.

A stratum is one combination of values of the task's breakdown columns.
"""

import math

import numpy as np
import polars as pl

from vent.features.profile import SEGMENT_LENGTH
from vent.pipeline.datasets.dataset import Dataset
from vent.tables.sequences import Sequences

# The z-score of the chi-squared statistic up to which a difference counts as sampling error.
MAX_SAMPLING_Z_SCORE = 4


def compute_stratum_weights(dataset: Dataset) -> np.ndarray | None:
    """Return (scored training steps,): each stratum's test fraction over its training fraction.

    Return None if the distributions do not differ significantly, or if the test table has a
    stratum that the training table lacks.
    """
    train, test = dataset.train, dataset.test
    column_names = dataset.task.breakdown_columns
    if not column_names or test is None or not set(column_names) <= set(test.columns):
        return None

    train_strata = _compute_stratum_fractions(train, column_names)
    test_strata = _compute_stratum_fractions(test, column_names)
    strata = train_strata.join(test_strata, "stratum", "full", coalesce=True, suffix="_test")
    train_fractions = strata["fraction"].fill_null(0).to_numpy()
    test_fractions = strata["fraction_test"].fill_null(0).to_numpy()
    if not train_fractions.all() or len(strata) < 2:
        return None

    # Pearson's chi-squared test. The samples are segments, as adjacent steps are correlated.
    effective_sample_size = 1 / (1 / _count_segments(train) + 1 / _count_segments(test))
    divergence = np.sum((test_fractions - train_fractions) ** 2 / train_fractions)
    degrees_of_freedom = len(strata) - 1
    critical_value = degrees_of_freedom + MAX_SAMPLING_Z_SCORE * math.sqrt(2 * degrees_of_freedom)
    if effective_sample_size * divergence <= critical_value:
        return None
    stratum_weights = test_fractions / train_fractions
    step_strata = _hash_strata(train, column_names)
    return step_strata.replace_strict(strata["stratum"], stratum_weights).to_numpy()


def _hash_strata(sequences: Sequences, column_names: list[str]) -> pl.Series:
    """Return (scored steps,): the hash of each step's values in `column_names`."""
    return sequences.select_scored_columns(column_names).hash_rows().rename("stratum")


def _compute_stratum_fractions(sequences: Sequences, column_names: list[str]) -> pl.DataFrame:
    """Return a frame of each `stratum` and its `fraction` of the scored steps."""
    chunk_counts = pl.concat(
        _hash_strata(chunk, column_names).value_counts() for chunk in sequences.iter_chunks()
    )
    stratum_counts = chunk_counts.group_by("stratum").sum()
    return stratum_counts.select("stratum", fraction=pl.col("count") / pl.sum("count"))


def _count_segments(sequences: Sequences) -> int:
    return len(sequences.compute_segment_starts(SEGMENT_LENGTH)) - 1
