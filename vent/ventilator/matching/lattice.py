"""Integer solutions of one linear equation with real coefficients, by meet-in-the-middle search."""

import numpy as np

from vent.ventilator.matching.jit import jitable


@jitable
def find_integer_sums(
    build_values: np.ndarray, probe_values: np.ndarray, tolerance: float
) -> list[tuple[int, int]]:
    """Return each (i, j) where `build_values[i] + probe_values[j]` is an integer ± `tolerance`.

    This is a hash join on the fractional part, so its time is linear in the sum of the two lengths.
    `build_values` should be the shorter array.
    """
    bucket_count = 16
    while bucket_count < 16 * len(build_values):
        bucket_count *= 2
    bucket_mask = bucket_count - 1
    # Each bucket is a linked list. An entry is `build_index + 1`, and 0 terminates the list.
    head_entry = np.zeros(bucket_count, np.int32)
    next_entry = np.zeros(len(build_values), np.int32)
    for build_index in range(len(build_values)):
        bucket = int(np.floor(-build_values[build_index] * bucket_count)) & bucket_mask
        next_entry[build_index] = head_entry[bucket]
        head_entry[bucket] = build_index + 1

    index_pairs = []
    for probe_index in range(len(probe_values)):
        min_bucket = int(np.floor((probe_values[probe_index] - tolerance) * bucket_count))
        max_bucket = int(np.floor((probe_values[probe_index] + tolerance) * bucket_count))
        if min_bucket == max_bucket and head_entry[min_bucket & bucket_mask] == 0:
            continue
        for bucket in range(min_bucket, min(max_bucket + 1, min_bucket + bucket_count)):
            build_index = head_entry[bucket & bucket_mask] - 1
            while build_index >= 0:
                pair_sum = build_values[build_index] + probe_values[probe_index]
                if abs(pair_sum - np.rint(pair_sum)) <= tolerance:
                    index_pairs.append((build_index, probe_index))
                build_index = next_entry[build_index] - 1
    return index_pairs


@jitable
def solve_equation(
    constant: float, coefficients: np.ndarray, tolerance: float, radius: int, solution: np.ndarray
) -> bool:
    """Return whether exactly one integer `x` has `abs(constant + coefficients @ x) <= tolerance`.

    If so, write it to `solution`, (unknowns,). The search enumerates `x[1:]` in two halves, with
    each element in [-radius, radius], and derives `x[0]` from them. `coefficients[0]` should have
    the largest magnitude.
    """
    split_index = (len(coefficients) + 1) // 2
    pivot = coefficients[0]
    left_sums = _enumerate_sums(constant, coefficients[1:split_index], pivot, radius)
    right_sums = _enumerate_sums(0.0, coefficients[split_index:], pivot, radius)
    index_pairs = find_integer_sums(left_sums, right_sums, tolerance / abs(pivot))
    if len(index_pairs) != 1:
        return False
    left_index, right_index = index_pairs[0]
    solution[0] = -np.rint(left_sums[left_index] + right_sums[right_index])
    flat_index = left_index + right_index * len(left_sums)
    for unknown_index in range(1, len(coefficients)):
        solution[unknown_index] = flat_index % (2 * radius + 1) - radius
        flat_index //= 2 * radius + 1
    return True


@jitable
def _enumerate_sums(
    constant: float, coefficients: np.ndarray, pivot: float, radius: int
) -> np.ndarray:
    """Return `(constant + coefficients @ x) / pivot` for every integer `x` in [-radius, radius].

    The result has shape ((2 * radius + 1) ** len(coefficients),), with `x[0]` varying fastest.
    """
    width = 2 * radius + 1
    sum_count = 1
    for _ in coefficients:
        sum_count *= width
    sums = np.empty(sum_count)
    sums[0] = constant / pivot
    stride = 1
    for coefficient in coefficients:
        for block_index in range(width - 1, -1, -1):
            term = (block_index - radius) * (coefficient / pivot)
            for index in range(stride):
                sums[block_index * stride + index] = sums[index] + term
        stride *= width
    return sums
