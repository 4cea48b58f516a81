"""Hashes runs of consecutive values that are too informative to be equal by chance."""

from dataclasses import dataclass

import numpy as np
import polars as pl

# A value is coded as its residual from the two before it, so those two carry no information.
CONTEXT_STEPS = 2
UNITS_PER_BIT = 4  # Information is summed in fixed point, with this resolution.
HASH_BASE = 0x9E3779B97F4A7C15  # odd, and therefore invertible modulo 2**64


@dataclass(frozen=True)
class Runs:
    """Runs of rows, sorted so that equal ones are adjacent. Each array is (runs,)."""

    start_rows: np.ndarray
    lengths: np.ndarray
    bucket_ids: np.ndarray  # equal for runs with equal values, and ascending
    cumulative_bits: np.ndarray  # (rows,): the information up to and including each row


def estimate_information(values: np.ndarray) -> np.ndarray:
    """Return a conservative estimate of the bits in (rows,) values, each given the two before it.

    Constants, countdowns, ramps and flags get 0. The estimate depends only on the three values,
    so all the copies of a run get the same one.
    """
    bits = np.zeros(len(values), np.float32)
    levels, level_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(levels) < 2 or len(values) <= CONTEXT_STEPS:
        return bits
    resolution = np.diff(levels).min()
    differences = np.diff(values)
    residuals = np.minimum(np.abs(differences[1:]), np.abs(np.diff(differences)))
    residuals = np.rint(residuals / resolution).astype(np.float32)
    # Rounding a ramp leaves residuals of one unit, but never reverses its direction.
    is_informative = (residuals > 1) | (differences[1:] * differences[:-1] < 0)
    code_lengths = np.log2(np.maximum(2 * residuals * is_informative, 1))

    # A frequent value, such as 0 in sparse counts, has few bits at any precision. Frequency
    # cannot show more than log2(rows) bits, so a rare value after a rare one may have twice that.
    surprisal = np.log2(len(values) / counts).astype(np.float32)[level_indices]
    current_surprisal = surprisal[CONTEXT_STEPS:]
    previous_surprisal = surprisal[CONTEXT_STEPS - 1 : -1]
    max_bits = np.maximum(current_surprisal, 2 * np.minimum(current_surprisal, previous_surprisal))
    bits[CONTEXT_STEPS:] = np.minimum(code_lengths, max_bits)
    return bits


def find_repeated_runs(
    columns: list[np.ndarray], sequence_indices: np.ndarray, min_bits: float
) -> Runs:
    """Return the shortest run of `min_bits` from each row, where it occurs more than once.

    Args:
        columns: (rows,) float64 each, without NaN.
        sequence_indices: (rows,), ascending. No run crosses from one sequence into the next.
        min_bits: The information that a run must have, summed over the columns.
    """
    # Integers keep the running sum exact, so that equal runs end at the same step.
    information = sum(np.rint(UNITS_PER_BIT * estimate_information(values)) for values in columns)
    cumulative_units = np.cumsum(information, dtype=np.int64)
    start_rows = np.flatnonzero(np.diff(cumulative_units)[CONTEXT_STEPS - 1 :])
    min_units = round(UNITS_PER_BIT * min_bits)
    required_units = cumulative_units[start_rows + CONTEXT_STEPS - 1] + min_units
    last_rows = np.searchsorted(cumulative_units, required_units)
    is_complete = sequence_indices[start_rows] == np.append(sequence_indices, -1)[last_rows]
    start_rows = start_rows[is_complete]
    stop_rows = last_rows[is_complete] + 1

    hashes = _hash_ranges(_hash_rows(columns), start_rows, stop_rows)
    indices, bucket_ids = _group_repeated_hashes(hashes)
    lengths = stop_rows[indices] - start_rows[indices]
    return Runs(start_rows[indices], lengths, bucket_ids, cumulative_units / UNITS_PER_BIT)


def _group_repeated_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the repeated hashes, and their ascending bucket ids."""
    # Few hashes repeat, and sorting values is several times faster than `argsort`.
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    indices = np.flatnonzero(pl.Series(hashes).is_in(pl.Series(repeated_hashes).implode()))
    indices = indices[np.argsort(hashes[indices], kind="stable")]
    return indices, np.unique(hashes[indices], return_inverse=True)[1]


def _hash_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Return (rows,) uint64: a hash of each row's values."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        hashes ^= (values + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
        for _ in range(2):
            hashes ^= hashes >> np.uint64(31)
            hashes *= np.uint64(HASH_BASE)
    return hashes


def _hash_ranges(row_hashes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return a polynomial hash of each range of rows, which does not depend on its position."""
    powers = np.cumprod(np.full(len(row_hashes), HASH_BASE, np.uint64))
    prefix_sums = np.append(np.uint64(0), np.cumsum(row_hashes * powers))
    # Multiplying by the powers in reverse gives every range's first row the same power.
    return (prefix_sums[stops] - prefix_sums[starts]) * powers[::-1][starts]
