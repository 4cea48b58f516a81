"""The matcher's results for a table of breaths, their cache, and their form as a network input."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from vent.runtime.progress import show_progress
from vent.storage.files import atomic_write_bytes
from vent.storage.fingerprints import compute_checksum, compute_fingerprint
from vent.storage.locks import acquire_file_lock
from vent.storage.records import CORRUPTION_ERRORS, read_arrays, serialize_arrays
from vent.tables.sequences import Indexer, Sequences, compute_row_indexer, compute_start_offsets
from vent.ventilator import controller, grid
from vent.ventilator.matcher_version import compute_matcher_version

# The number of rows matched between two progress updates.
CHUNK_ROW_COUNT = 1 << 17
# The fields of `ControllerMatches` with shape (scored steps,), and those with shape (breaths,).
STEP_FIELDS = ("pressure", "likely_pressure", "command")
BREATH_FIELDS = ("kp", "ki", "setpoint", "is_precise")

# Column indices of a network's `matches` input. Every column is 0 on unscored steps, and on all
# steps of a breath whose matches are unavailable.
AVAILABLE_COLUMN = 0  # 1 if the matcher's result is available, even if it has no match
MATCHED_COLUMN = 1  # 1 on a matched step
PRESSURE_COLUMN = 2  # the matched pressure, in cmH2O
PREVIOUS_DISTANCE_COLUMN = 3  # the distance to the previous match, in steps; 0 if there is none
NEXT_DISTANCE_COLUMN = 4  # the distance to the next match, in steps; 0 if there is none
FIRST_CONTROLLER_COLUMN = 5  # the first of the controller features, which have about unit scale
COLUMN_COUNT = 11
# The probability that training masks a random span of a breath's matches.
MASKING_PROBABILITY = 0.7
# The loss weight of a step whose match is masked. An unmatched step has weight 1.
MASKED_STEP_WEIGHT = 0.3


@dataclass(frozen=True)
class ControllerMatches:
    """The values recovered by inverting the controller. Undetermined values are NaN.

    Breath `b` consists of the scored steps `starts[b]:starts[b + 1]`.
    """

    starts: np.ndarray  # (breaths + 1,)
    pressure: np.ndarray  # (scored steps,)
    command: np.ndarray  # (scored steps,): the controller output before saturation and noise
    kp: np.ndarray  # (breaths,)
    ki: np.ndarray  # (breaths,)
    setpoint: np.ndarray  # (breaths,)
    is_precise: np.ndarray  # (breaths,): False if `u_in` or `time_step` has too few digits
    # (scored steps,): pressures of unmatched steps, accepted at a weaker significance level. In a
    # breath whose setpoint is NaN, they are correct only up to a common offset.
    likely_pressure: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.pressure

    def take(self, indexer: Indexer) -> "ControllerMatches":
        """Return the matches of the breaths that `indexer` selects. A slice returns views."""
        starts, step_indices = compute_row_indexer(self.starts, indexer)
        return ControllerMatches(
            starts=starts,
            **{name: getattr(self, name)[step_indices] for name in STEP_FIELDS},
            **{name: getattr(self, name)[indexer] for name in BREATH_FIELDS},
        )

    def concatenate(self, *others: "ControllerMatches") -> "ControllerMatches":
        """Return the concatenation of these matches and `others`."""
        chunks = [self, *others]
        lengths = np.concatenate([np.diff(chunk.starts) for chunk in chunks])
        fields = {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in STEP_FIELDS + BREATH_FIELDS
        }
        return ControllerMatches(compute_start_offsets(lengths), **fields)

    def build_network_input(self, sequences: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the `matches` input, (..., steps, COLUMN_COUNT), with no match masked."""
        return self._build_input(sequences, steps, steps >= 0)

    def build_training_input(
        self, sequences: np.ndarray, steps: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `matches` input with random spans masked, and loss weights, (..., steps)."""
        is_scored = steps >= 0
        lengths = is_scored.sum(-1, keepdims=True)
        span_center, span_width = rng.random((2, *lengths.shape)) * lengths
        is_masked = np.abs(is_scored.cumsum(-1) - 0.5 - span_center) < span_width / 2
        is_masked &= rng.random(lengths.shape) < MASKING_PROBABILITY

        weights = np.where(is_masked, MASKED_STEP_WEIGHT, 0.0)
        weights[np.isnan(self.pressure[steps])] = 1
        weights[~is_scored] = 0
        return self._build_input(sequences, steps, is_scored & ~is_masked), weights

    def _build_input(
        self, breath_indices: np.ndarray, step_indices: np.ndarray, is_visible: np.ndarray
    ) -> np.ndarray:
        """Return the `matches` input, (..., steps, COLUMN_COUNT), from the visible steps only."""
        pressure = np.where(is_visible, self.pressure[step_indices].astype(np.float32), np.nan)
        command = np.where(is_visible, self.command[step_indices].astype(np.float32), np.nan)
        kp, ki, setpoint, is_precise = (
            getattr(self, name)[breath_indices][..., None] for name in BREATH_FIELDS
        )
        is_matched = ~np.isnan(pressure)
        previous_distance = _compute_previous_distance(is_matched)
        next_distance = _compute_previous_distance(is_matched[..., ::-1])[..., ::-1]
        columns: list[ArrayLike] = [
            1,
            is_matched,
            pressure,
            previous_distance,
            next_distance,
            ~np.isnan(setpoint),
            np.log1p(kp),
            np.log1p(ki),
            setpoint / max(controller.SETPOINTS),
            ~np.isnan(command),
            np.arcsinh(command) / 3,
        ]
        inputs = np.stack(np.broadcast_arrays(*columns), -1, dtype=np.float32)
        inputs[np.isnan(inputs)] = 0
        available_mask = (step_indices >= 0) & is_precise
        return inputs * available_mask[..., None]


def find_matches(breaths: Sequences) -> ControllerMatches:
    """Invert the controller for each breath, using only `time_step`, `u_in` and `u_out`."""
    total_row_count = breaths.starts[-1]
    if total_row_count <= CHUNK_ROW_COUNT:
        return _match_chunk(breaths)
    chunk_matches = []
    processed_row_count = 0
    with show_progress(f"Matching {len(breaths):,} breaths") as update_progress:
        for chunk in breaths.iter_chunks(CHUNK_ROW_COUNT):
            chunk_matches.append(_match_chunk(chunk))
            processed_row_count += chunk.starts[-1]
            update_progress(processed_row_count / total_row_count)
    return chunk_matches[0].concatenate(*chunk_matches[1:])


def compute_cache_filename(breaths: Sequences) -> str:
    """Return a filename that identifies the matcher's version and its inputs from `breaths`."""
    input_checksum = compute_checksum(
        breaths.starts, breaths["time_step"], breaths["u_in"], breaths["u_out"]
    )
    return f"{compute_fingerprint(input_checksum, compute_matcher_version())}.npz"


def load_or_find_matches(breaths: Sequences, cache_directory: Path) -> ControllerMatches:
    """Return `find_matches(breaths)`, cached in `cache_directory` if that is writable."""
    cache_path = cache_directory / compute_cache_filename(breaths)
    with contextlib.suppress(*CORRUPTION_ERRORS):
        return _decode_matches(breaths, read_arrays(cache_path))
    with contextlib.ExitStack() as exit_stack:
        with contextlib.suppress(*CORRUPTION_ERRORS):
            exit_stack.enter_context(acquire_file_lock(cache_path))
            # Another process may have written the file while this one waited for the lock.
            return _decode_matches(breaths, read_arrays(cache_path))
        matches = find_matches(breaths)
        with contextlib.suppress(OSError):
            atomic_write_bytes(cache_path, serialize_arrays(_encode_matches(breaths, matches)))
        return matches


def _match_chunk(breaths: Sequences) -> ControllerMatches:
    """Run the matcher on `breaths` and keep the scored steps. The first call imports numba."""
    from vent.ventilator.matching import match_breaths

    result = match_breaths(breaths["time_step"], breaths["u_in"], breaths["u_out"], breaths.starts)
    return ControllerMatches(
        breaths.scored_starts,
        **{name: getattr(result, name)[breaths.scored] for name in STEP_FIELDS},
        **{name: getattr(result, name) for name in BREATH_FIELDS},
    )


def _encode_matches(breaths: Sequences, matches: ControllerMatches) -> dict[str, np.ndarray]:
    """Return the arrays to cache: pressures as levels, and the commands that differ from `u_in`."""
    level = np.rint((matches.pressure - grid.MIN_PRESSURE) / grid.LEVEL_SPACING)
    has_command = ~np.isnan(matches.command)
    u_in = breaths["u_in"][breaths.scored]
    command_indices = np.flatnonzero(has_command & (matches.command != u_in))
    likely_indices = np.flatnonzero(~np.isnan(matches.likely_pressure))
    return {
        "likely_steps": likely_indices,
        "likely_values": matches.likely_pressure[likely_indices],
        "level": np.nan_to_num(level, nan=grid.LEVEL_COUNT).astype(np.int16),
        "command_unknown": np.packbits(~has_command),
        "command_steps": command_indices,
        "command_values": matches.command[command_indices],
        **{name: getattr(matches, name) for name in BREATH_FIELDS},
    }


def _decode_matches(breaths: Sequences, arrays: dict[str, np.ndarray]) -> ControllerMatches:
    """Return the matches that `_encode_matches` encoded as `arrays`."""
    level_pressures = grid.MIN_PRESSURE + np.arange(grid.LEVEL_COUNT) * grid.LEVEL_SPACING
    level_pressures = np.append(level_pressures, np.nan)  # Level LEVEL_COUNT encodes "unmatched".
    command = breaths["u_in"][breaths.scored].astype(np.float64, copy=False)
    command[np.unpackbits(arrays["command_unknown"], count=len(command)).view(bool)] = np.nan
    command[arrays["command_steps"]] = arrays["command_values"]
    likely_pressure = np.full(len(command), np.nan)
    likely_pressure[arrays["likely_steps"]] = arrays["likely_values"]
    return ControllerMatches(
        breaths.scored_starts,
        pressure=level_pressures[arrays["level"]],
        likely_pressure=likely_pressure,
        command=command,
        **{name: arrays[name] for name in BREATH_FIELDS},
    )


def _compute_previous_distance(is_matched: np.ndarray) -> np.ndarray:
    """Return each step's distance to the previous matched step, (..., steps); 0 if none exists."""
    step_index = np.arange(is_matched.shape[-1])
    latest_index = np.maximum.accumulate(np.where(is_matched, step_index, -1), -1)
    padding = np.full_like(latest_index[..., :1], -1)
    previous_index = np.concatenate([padding, latest_index[..., :-1]], -1)
    return np.where(previous_index >= 0, step_index - previous_index, 0)
