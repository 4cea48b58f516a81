"""Assigns groups to folds so that each fold has about an equal fraction of every class.

This is the greedy rule of scikit-learn's StratifiedGroupKFold. That class accepts one target, and
loops in Python over every row and over every pair of a group and a fold.
"""

import numpy as np
from scipy.sparse import csr_array, hstack

from vent.tables.sequences import Sequences


def count_classes(train: Sequences, groups: np.ndarray) -> csr_array:
    """Return (sequences, classes of all targets): the label counts of each group, by its index.

    `groups` is (sequences,) integers below the number of sequences.
    """
    table_schema = train.table_schema
    step_groups = groups.repeat(np.diff(train.scored_starts))
    blocks = []
    for name, labels in zip(table_schema.targets, train.labels.T, strict=False):
        if name in table_schema.classes:
            label_mask = ~np.isnan(labels)
            coordinates = step_groups[label_mask], labels[label_mask].astype(np.int32)
            shape = len(train), len(table_schema.classes[name])
            blocks.append(csr_array((np.ones(label_mask.sum()), coordinates), shape=shape))
    return hstack(blocks, format="csr")


def stratify_groups(class_counts: csr_array, fold_count: int) -> np.ndarray:
    """Return the (groups,) fold indices for (groups, classes) label counts.

    The groups that hold the largest fractions of their classes come first. Each joins the fold in
    which it adds least to the sum of the squares of the folds' fractions.
    """
    group_count = class_counts.shape[0]
    # A column that counts the groups makes an empty fold the best, so that none stays empty.
    counts = hstack([class_counts, csr_array(np.ones((group_count, 1)))], format="csr")
    fractions = csr_array(counts / np.maximum(counts.sum(axis=0), 1))
    shuffled_indices = np.random.default_rng(0).permutation(group_count)
    squared_norms = fractions.power(2).sum(axis=1)[shuffled_indices]
    fold_fractions = np.zeros((counts.shape[1], fold_count))
    group_folds = np.zeros(group_count, int)
    for group_index in shuffled_indices[np.argsort(-squared_norms, kind="stable")]:
        entries = slice(*fractions.indptr[group_index : group_index + 2])
        class_indices = fractions.indices[entries]
        fold_index = (fractions.data[entries] @ fold_fractions[class_indices]).argmin()
        fold_fractions[class_indices, fold_index] += fractions.data[entries]
        group_folds[group_index] = fold_index
    return group_folds
