"""Splits a training table into folds, so that no model trains on a label that it is scored on."""

from dataclasses import replace

import numpy as np
import polars as pl

from vent.models.recipe import Recipe
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.duplicates import Duplicates, find_duplicates, label_components
from vent.pipeline.validation.folds import NO_FOLD, Folds
from vent.pipeline.validation.schemes import needs_forward_folds
from vent.runtime.errors import ArgumentError, DataError, FoldError, format_command, format_option
from vent.runtime.progress import log_info
from vent.storage.records import convert_to_array
from vent.tables.sequences import Sequences


def split_table(
    task: Task,
    train: Sequences,
    test: Sequences | None,
    fold_count: int,
    gap: int,
    extra: Sequences | None = None,
) -> Folds:
    """Return folds by the task's `validation`, or else by the scheme that suits the tables.

    `gap` is the number of steps between a forward fold's training and validation steps.
    """
    is_forward = task.validation is None and needs_forward_folds(train, test)
    if is_forward or task.validation == "forward":
        folds = _split_forward(train, extra, fold_count, gap)
        return exclude_duplicates(folds, train)

    groups = _encode_groups(train)
    group_count = _count_labeled_groups(train, groups)
    if task.validation == "blocks" or (task.validation is None and group_count < fold_count):
        return exclude_duplicates(_split_blocks(train, groups, fold_count), train)
    if group_count < fold_count:
        unit = f"values of {task.group}" if task.group else f"{task.noun}s"
        raise FoldError(
            f"{fold_count} folds need at least {fold_count} {unit}, and the training data has "
            f"{group_count}."
        )
    if task.group:
        return exclude_duplicates(split_groups(train, groups, fold_count), train)
    return split_groups(train, _merge_duplicates(train, fold_count), fold_count)


def get_validation_gap(task: Task, recipe: Recipe) -> int:
    """Return the task's `validation_gap`, which defaults to the recipe's `context`."""
    return recipe.context if task.validation_gap is None else task.validation_gap


def split_groups(train: Sequences, groups: np.ndarray, fold_count: int) -> Folds:
    """Return folds of the labeled groups: stratified by class, or else a shuffled GroupKFold.

    `groups` is (sequences,) integers below the number of sequences. Unlabeled groups, which add
    nothing to a score, are assigned round-robin.
    """
    group_folds = np.arange(len(train)) % fold_count
    labeled_groups = np.unique(groups[_find_labeled_sequences(train)])
    if train.table_schema.classes.keys() & set(train.table_schema.targets):
        from vent.pipeline.validation.stratification import count_classes, stratify_groups

        class_counts = count_classes(train, groups)[labeled_groups]
        group_folds[labeled_groups] = stratify_groups(class_counts, fold_count)
    else:
        # This is GroupKFold(shuffle=True, random_state=0), whose import takes a second.
        shuffled_groups = np.random.RandomState(0).permutation(labeled_groups)
        for fold_index, held_out_groups in enumerate(np.array_split(shuffled_groups, fold_count)):
            group_folds[held_out_groups] = fold_index
    return Folds(convert_to_array(train.ids), group_folds[groups].astype(np.int8))


def build_custom_folds(task: Task, train: Sequences, sequence_folds: np.ndarray) -> Folds:
    """Return a user's own (sequences,) folds, with duplicates across them excluded."""
    option = format_option("--folds-from")
    if task.validation not in (None, "groups"):
        raise ArgumentError(
            f'{option} gives folds of groups, but `validation` is "{task.validation}".',
            argument="folds_from",
        )
    if task.group:
        assignments = pl.DataFrame({"group": train.constants[task.group], "fold": sequence_folds})
        divided_groups = assignments.unique().filter(pl.col("group").is_duplicated())["group"]
        if divided_groups.len():
            raise FoldError(
                f"{option} assigns {task.group} {divided_groups.sort()[0]} to several folds, but "
                "each value of the task's `group` must lie in one fold."
            )
    return exclude_duplicates(Folds(convert_to_array(train.ids), sequence_folds), train)


def exclude_duplicates(folds: Folds, train: Sequences) -> Folds:
    """Exclude a sequence from training in each fold that validates on its duplicate."""
    folds = replace(folds, barred=np.zeros((0, 2), np.int64))
    duplicates = find_duplicates([train])
    if not len(duplicates.steps):
        return folds
    training_masks = [folds.build_training_mask(index, train) for index in range(folds.count)]
    exclusions = _find_leaks(duplicates, folds.get_step_folds(train), training_masks)
    folds = replace(folds, barred=exclusions)
    for fold_index in range(folds.count):
        if not folds.build_training_mask(fold_index, train).any():
            consequence = f"fold {fold_index} has nothing to train on"
            raise _build_overlap_error(train, duplicates, consequence)
    if len(exclusions):
        _report_duplicates(train, duplicates, "No model trains on one if it is scored on another.")
    return folds


def exclude_extra_duplicates(folds: Folds, train: Sequences, extra: Sequences) -> Folds:
    """Exclude each extra sequence from the folds that validate on its duplicate or its group."""
    if not folds.count:
        return folds
    step_folds = np.append(folds.get_step_folds(train), np.full(extra.scored_starts[-1], NO_FOLD))
    is_extra = np.arange(len(step_folds)) >= train.scored_starts[-1]
    duplicates = find_duplicates([train, extra], any_labels=True)
    exclusions = _find_leaks(duplicates, step_folds, [is_extra] * folds.count)
    if len(exclusions):
        log_info(
            f"{len(np.unique(exclusions[:, 0])):,} of the {train.table_schema.noun}s in "
            f"{extra.source} are copies of training ones. Each is excluded from the fold that "
            "is scored on its original."
        )
    group_column = train.table_schema.group
    if group_column and folds.scheme == "groups":
        group_exclusions = _find_group_leaks(folds, train, extra, group_column)
        exclusions = np.unique(np.concatenate([exclusions, group_exclusions]), axis=0)
    return replace(folds, barred=np.concatenate([folds.barred, exclusions]))


def require_training_labels(folds: Folds, train: Sequences, extra: Sequences | None) -> None:
    """Raise FoldError if some fold's training data has no label of some output."""
    is_labeled = ~np.isnan(train.labels)
    for fold_index in range(folds.count):
        has_training_label = is_labeled[folds.build_training_mask(fold_index, train)].any(axis=0)
        if extra is not None and folds.scheme != "forward":
            has_training_label |= ~np.isnan(extra.labels).all(axis=0)
        if has_training_label.all():
            continue
        name = train.table_schema.outputs[int(has_training_label.argmin())]
        if folds.scheme == "forward":
            raise FoldError(
                f"Fold {fold_index} has no label of {name} before its cut in "
                f"{train.table_schema.order}. Use fewer folds or a smaller `validation_gap`, or "
                "exclude the steps before its first label with `scored`."
            )
        raise FoldError(
            f"Every label of {name} lies in fold {fold_index}, whose model could not learn it. "
            f"Remove it from the task, or train on all the data with {format_command('fit')}."
        )


def _encode_groups(train: Sequences) -> np.ndarray:
    """Return (sequences,): the dense rank of each `group` value, or else each sequence's index."""
    if not train.table_schema.group:
        return np.arange(len(train))
    return train.constants[train.table_schema.group].alias("").rank("dense").to_numpy() - 1


def _find_labeled_sequences(train: Sequences) -> np.ndarray:
    """Return (sequences,): whether each has a label, and so contributes to a fold's score."""
    if train.table_schema.has_fixed_schema:
        return np.ones(len(train), bool)
    return np.diff(np.append(0, train.has_label().cumsum())[train.scored_starts]) > 0


def _count_labeled_groups(train: Sequences, groups: np.ndarray) -> int:
    return len(np.unique(groups[_find_labeled_sequences(train)]))


def _merge_duplicates(train: Sequences, fold_count: int) -> np.ndarray:
    """Return (sequences,) groups, the connected components of duplicated sequences."""
    duplicates = find_duplicates([train])
    groups = label_components(duplicates.sequences, len(train))
    if len(duplicates.steps):
        group_count = _count_labeled_groups(train, groups)
        if group_count < fold_count:
            consequence = f"only {group_count} of the {fold_count} folds can be independent"
            raise _build_overlap_error(train, duplicates, consequence)
        _report_duplicates(train, duplicates, "They share a fold.")
    return groups


def _split_blocks(train: Sequences, groups: np.ndarray, fold_count: int) -> Folds:
    """Return folds where fold k holds out block k of each group, with equal label counts."""
    steps = pl.DataFrame(
        {"group": groups.repeat(np.diff(train.scored_starts)), "is_labeled": train.has_label()}
    )
    is_labeled = pl.col("is_labeled").cast(pl.Int64)
    block_index = (is_labeled.cum_sum() - is_labeled) * fold_count // is_labeled.sum().clip(1)
    block_index = block_index.clip(0, fold_count - 1).over("group")
    step_folds = steps.select(block_index).to_series().to_numpy()
    if len(np.unique(step_folds[train.has_label()])) < fold_count:
        raise FoldError(f"{train.source} has too few labeled steps for {fold_count} folds.")
    return Folds.from_steps(train, step_folds)


def _split_forward(train: Sequences, extra: Sequences | None, fold_count: int, gap: int) -> Folds:
    """Divide the clock into `fold_count + 1` periods with about equally many labels.

    Fold k holds out period k + 1, and trains on the rows that end `gap` steps before it.
    """
    assert train.clock is not None
    times = train.clock.values[train.scored]
    label_times, label_counts = np.unique(times[train.has_label()], return_counts=True)
    if len(label_times) <= fold_count:
        raise FoldError(
            f"{fold_count} forward folds need labels at {fold_count + 1} different values of "
            f"{train.table_schema.order}, and {train.source} has {len(label_times)}."
        )
    fold_indices = np.arange(fold_count)
    label_quantiles = (fold_indices + 1) * label_counts.sum() / (fold_count + 1)
    cutoff_indices = np.searchsorted(np.cumsum(label_counts), label_quantiles) + 1
    # Strictly increasing indices keep every period non-empty, even if one time has most labels.
    cutoff_indices = np.maximum.accumulate(cutoff_indices - fold_indices) + fold_indices
    cutoffs = label_times[np.minimum(cutoff_indices, len(label_times) - fold_count + fold_indices)]

    tables = [train] if extra is None else [train, extra]
    time_axis = np.unique(train.clock.values)
    lengths = [
        np.concatenate([_count_training_rows(table, time_axis, cutoff, gap) for table in tables])
        for cutoff in cutoffs
    ]
    folds = Folds.from_steps(train, np.searchsorted(cutoffs, times, side="right") - 1)
    return replace(folds, training_lengths=np.array(lengths))


def _count_training_rows(
    table: Sequences, time_axis: np.ndarray, cutoff: float, gap: int
) -> np.ndarray:
    """Return (sequences,): the number of rows more than `gap` steps before `cutoff`.

    The gap applies both on `time_axis` and within each sequence that continues past `cutoff`.
    """
    assert table.clock is not None
    times = table.clock.values

    def count_rows_before(time: float) -> np.ndarray:
        return np.add.reduceat(times < time, table.starts[:-1], dtype=np.int32)

    row_counts = count_rows_before(cutoff)
    row_counts = np.where(row_counts < table.lengths, row_counts - gap, row_counts)
    gap_start_index = max(int(np.searchsorted(time_axis, cutoff)) - gap, 0)
    return np.clip(row_counts, 0, count_rows_before(time_axis[gap_start_index]))


def _find_group_leaks(
    folds: Folds, train: Sequences, extra: Sequences, group_column: str
) -> np.ndarray:
    """Return (pairs, 2): each extra sequence's index, and the fold that holds out its group."""
    if group_column not in extra.constants:
        raise DataError(
            f"{extra.source} lacks {group_column}, the task's `group`.",
            source=extra.source,
            column=group_column,
        )
    train_groups = train.constants[group_column].cast(pl.String)
    group_folds = pl.DataFrame({"group": train_groups, "fold": folds.fold.astype(np.int64)})
    extra_groups = pl.DataFrame({"group": extra.constants[group_column].cast(pl.String)})
    pairs = extra_groups.with_row_index(offset=len(train)).join(group_folds.unique(), "group")
    return pairs.drop("group").to_numpy()


def _find_leaks(
    duplicates: Duplicates, step_folds: np.ndarray, training_masks: list[np.ndarray]
) -> np.ndarray:
    """Return (pairs, 2): each sequence, and a fold that would train on a held-out step in it."""
    steps, first_indices, edges = np.unique(
        duplicates.steps.ravel(), return_index=True, return_inverse=True
    )
    sequences = duplicates.sequences.ravel()[first_indices]
    components = label_components(edges.reshape(-1, 2), len(steps))
    pairs = []
    for fold_index, training_mask in enumerate(training_masks):
        held_out_components = components[step_folds[steps] == fold_index]
        is_leaked = np.isin(components, held_out_components) & training_mask[steps]
        pairs += [(index, fold_index) for index in np.unique(sequences[is_leaked])]
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def _describe_first_pair(train: Sequences, duplicates: Duplicates) -> str:
    pair = duplicates.sequences[np.lexsort(duplicates.sequences.T[::-1])[0]]
    left, right = train.ids.gather(pair)
    return f"{train.table_schema.noun}s {left} and {right}"


def _report_duplicates(train: Sequences, duplicates: Duplicates, consequence: str) -> None:
    groups = label_components(duplicates.sequences, len(train))
    log_info(
        f"{len(train) - len(np.unique(groups)):,} of the {train.table_schema.noun}s in "
        f"{train.source} repeat steps of others, such as "
        f"{_describe_first_pair(train, duplicates)}. {consequence}"
    )


def _build_overlap_error(train: Sequences, duplicates: Duplicates, consequence: str) -> FoldError:
    return FoldError(
        f"Cannot use {train.source}: {_describe_first_pair(train, duplicates)} overlap, as do "
        f"enough others that {consequence}. Pass each recording once and undivided, or name the "
        "column of their recording as `group`."
    )
