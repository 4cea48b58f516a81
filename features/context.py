"""The built-in features part `context`: each input's neighbors and rolling statistics.

A feature reads at most HISTORY_LENGTH steps on either side, and only earlier ones if the task is
causal. Windows are summed by doubling, not by differences of a cumulative sum, so a feature is
bit-identical however much of the sequence precedes those steps, and an outlier affects only the
windows that contain it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from vent.features.parts import SeriesByName
from vent.features.profile import Profile
from vent.tables.sequences import Sequences

WINDOW_LENGTHS = (4, 16, 64, 256)  # ascending powers of 2; each window includes the current step
HISTORY_LENGTH = WINDOW_LENGTHS[-1] - 1
MAX_NEIGHBOR_COUNT = 7  # the steps on each side whose values are features, as they are for text
# The numeric inputs share this many neighbors on each side: with many inputs, those add only noise.
NUMERIC_NEIGHBOR_TOTAL = 16
MAX_MAGNITUDE = 1e18  # of a scaled input, so that every statistic is finite in float32
MIN_DEVIATION = 1e-3  # added to a window's standard deviation, so that a z-score is bounded
POSITION_FEATURE = "(position)"  # the number of earlier steps, up to HISTORY_LENGTH
BLOCK_CELL_COUNT = 1 << 15  # input cells computed at a time, which bounds the temporary arrays

NamedArrays = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class _Direction:
    """Reads (..., rows) arrays toward the start, or the end, of each row's sequence."""

    step_counts: np.ndarray  # (rows,): the steps of the sequence on that side of each row
    is_forward: bool

    def select(self, values: np.ndarray) -> np.ndarray:
        """Return the rows for which features are computed."""
        return values

    def double_windows(self, sums: np.ndarray, length: int) -> np.ndarray:
        """Return the sums over windows of twice `length`, from those over windows of `length`."""
        if length > self.step_counts.max(initial=0):  # Every window already spans its sequence.
            return sums
        return sums + self.shift(sums, length)

    def shift(self, values: np.ndarray, distance: int, fill_value: float = 0) -> np.ndarray:
        """Return the values `distance` steps away, and `fill_value` outside the sequence."""
        shifted = np.full_like(values, fill_value)
        if self.is_forward:
            shifted[..., :-distance] = values[..., distance:]
        else:
            shifted[..., distance:] = values[..., :-distance]
        shifted[..., self.step_counts < distance] = fill_value
        return shifted

    def compute_moments(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """Return, by window length, (2, inputs, rows): the means of the values and their squares.

        They omit NaN values, and are NaN for a window that has no other.
        """
        is_present = ~np.isnan(values)
        values = np.where(is_present, values, 0)
        sums = np.stack([values, values * values, is_present])
        moments = {}
        length = 1
        while length < WINDOW_LENGTHS[-1]:
            sums = self.double_windows(sums, length)
            length *= 2
            if length in WINDOW_LENGTHS:
                with np.errstate(invalid="ignore"):
                    moments[length] = self.select(sums[:2]) / self.select(sums[2])
        return moments


class _LastRow(_Direction):
    """Reads one sequence backward from its last row, and computes nothing for the other rows."""

    def select(self, values: np.ndarray) -> np.ndarray:
        return values[..., -1:]

    def double_windows(self, sums: np.ndarray, length: int) -> np.ndarray:
        """`sums` has only the disjoint windows that end at the last row and before it."""
        unpaired, paired = np.split(sums, [sums.shape[-1] % 2], axis=-1)
        return np.concatenate([unpaired, paired[..., 1::2] + paired[..., ::2]], axis=-1)

    def shift(self, values: np.ndarray, distance: int, fill_value: float = 0) -> np.ndarray:
        if distance >= values.shape[-1]:
            return np.full_like(self.select(values), fill_value)
        return self.select(values[..., :-distance])


class ContextPart:
    """Features of the task's inputs, each named `INPUT=(statistic)`. An undefined one is 0."""

    is_user_defined = False

    def __init__(self, name: str, input_profile: Profile, *, causal: bool) -> None:
        self.name = name
        self._causal = causal
        self._numeric_profile = {
            name: profile for name, profile in input_profile.items() if not profile.is_text
        }
        self._category_codes = {
            name: {category: code for code, category in enumerate(profile.categories, 1)}
            for name, profile in input_profile.items()
            if profile.categories is not None
        }

    @cached_property
    def names(self) -> list[str]:
        """The name of each row of `compute_matrix`."""
        step_counts = np.zeros(0, int)
        backward, forward = _Direction(step_counts, False), _Direction(step_counts, True)
        empty = np.zeros((0, 0))
        names = [
            f"{name}=({statistic})"
            for input_names, statistics in (
                (self._numeric_profile, self._iter_numeric_statistics(empty, backward, forward)),
                (self._category_codes, self._iter_neighbors(empty, backward, forward)),
            )
            for statistic, _ in statistics
            for name in input_names
        ]
        return [*names, POSITION_FEATURE]

    def compute_columns(self, sequences: Sequences, earlier_columns: SeriesByName) -> SeriesByName:
        """Return this part's (rows,) columns."""
        values = self.encode_inputs(sequences)
        positions = sequences.positions
        remaining_counts = sequences.lengths.repeat(sequences.lengths) - positions - 1
        matrix = self.compute_in_blocks(values, positions, remaining_counts)
        return {name: pl.Series(name, row) for name, row in zip(self.names, matrix, strict=True)}

    def compute_in_blocks(
        self, values: np.ndarray, positions: np.ndarray, remaining_counts: np.ndarray
    ) -> np.ndarray:
        """Return `compute_matrix`, with temporary arrays of a bounded size."""
        matrix = np.empty((len(self.names), len(positions)), np.float32)
        block_length = max(BLOCK_CELL_COUNT // len(values), 8 * HISTORY_LENGTH)
        for start in range(0, len(positions), block_length):
            rows = slice(max(start - HISTORY_LENGTH, 0), start + block_length + HISTORY_LENGTH)
            block = self.compute_matrix(values[:, rows], positions[rows], remaining_counts[rows])
            offset = start - rows.start
            matrix[:, start : start + block_length] = block[:, offset : offset + block_length]
        return matrix

    def list_input_columns(self, sequences: Sequences, dropped_names: set[str]) -> set[str]:
        return {*self._numeric_profile, *self._category_codes} - dropped_names

    def encode_inputs(self, sequences: Sequences) -> np.ndarray:
        """Return (inputs, rows): the scaled numbers, with NaN if empty, and then the text's codes.

        A code is 1 plus the index of a training category, and 0 for any other value.
        """
        number_count = len(self._numeric_profile)
        values = np.empty((number_count + len(self._category_codes), sequences.starts[-1]))
        for index, (name, profile) in enumerate(self._numeric_profile.items()):
            values[index] = (sequences[name].astype(np.float64) - profile.median) / profile.spread
        for index, (name, codes) in enumerate(self._category_codes.items(), number_count):
            text = sequences.get_column(name).alias("").cast(pl.String)
            values[index] = text.replace_strict(codes, default=0, return_dtype=pl.Int32).to_numpy()
        return values

    def compute_matrix(
        self, values: np.ndarray, positions: np.ndarray, remaining_counts: np.ndarray
    ) -> np.ndarray:
        """Return the (features, rows) float32 features of consecutive rows of `encode_inputs`.

        `positions` and `remaining_counts` are (rows,): the steps of its sequence before each row,
        and after it.
        """
        backward, forward = _Direction(positions, False), _Direction(remaining_counts, True)
        return self._compute_statistics(values, backward, forward)

    def compute_last_row(self, values: np.ndarray) -> np.ndarray:
        """Return the last column of `compute_matrix`, for the rows of one causal sequence."""
        backward = _LastRow(np.arange(values.shape[1]), False)
        return self._compute_statistics(values, backward, backward)

    def _compute_statistics(
        self, values: np.ndarray, backward: _Direction, forward: _Direction
    ) -> np.ndarray:
        positions = backward.select(backward.step_counts)
        numbers, codes = np.split(values, [len(self._numeric_profile)])
        numbers = numbers.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        statistics = [
            *self._iter_numeric_statistics(numbers, backward, forward),
            *self._iter_neighbors(codes, backward, forward),
            (POSITION_FEATURE, np.minimum(positions, HISTORY_LENGTH)[None]),
        ]
        matrix = np.concatenate([array for _, array in statistics], dtype=np.float32)
        matrix[np.isnan(matrix)] = 0
        return matrix

    def _iter_numeric_statistics(
        self, values: np.ndarray, backward: _Direction, forward: _Direction
    ) -> NamedArrays:
        _, short, _, long = WINDOW_LENGTHS
        neighbor_count = NUMERIC_NEIGHBOR_TOTAL // max(len(self._numeric_profile), 1)
        yield from self._iter_neighbors(values, backward, forward, neighbor_count)
        current = backward.select(values)
        yield "change", current - backward.shift(values, 1, np.nan)
        moments = backward.compute_moments(values)
        if not self._causal:
            yield "next change", forward.shift(values, 1, np.nan) - values
            leading = forward.compute_moments(values)
            yield f"slope {short}", leading[short][0] - moments[short][0]
            moments = {length: (moments[length] + leading[length]) / 2 for length in moments}
        for length in WINDOW_LENGTHS[:-1]:
            yield f"mean {length}", moments[length][0]
        short_mean, long_mean = moments[short][0], moments[long][0]
        yield f"std {short}", _compute_deviation(moments[short])
        yield f"residual {short}", current - short_mean
        yield "drift", short_mean - long_mean
        yield "z-score", (current - long_mean) / (_compute_deviation(moments[long]) + MIN_DEVIATION)

    def _iter_neighbors(
        self,
        values: np.ndarray,
        backward: _Direction,
        forward: _Direction,
        count: int = MAX_NEIGHBOR_COUNT,
    ) -> NamedArrays:
        for distance in range(1, min(count, MAX_NEIGHBOR_COUNT) + 1):
            yield f"lag {distance}", backward.shift(values, distance)
            if not self._causal:
                yield f"lead {distance}", forward.shift(values, distance)


def _compute_deviation(moments: np.ndarray) -> np.ndarray:
    """Return the standard deviation, from the stacked means of the values and their squares."""
    return np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 0))
