"""Corpus loading, validation of line alignment, and the training/validation split."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from vent.couplets import MAX_LINE_LENGTH
from vent.couplets.errors import (
    CorpusPathError,
    EmptyCorpusError,
    LengthMismatchError,
    MisalignedCorpusError,
)
from vent.couplets.parsing import SUPPORTED_FORMATS_HINT, parse_pairs
from vent.couplets.text import clean_lines, normalize_pairs, read_text
from vent.runtime.errors import DataError
from vent.runtime.progress import log_info
from vent.storage.fingerprints import compute_checksum

CORPUS_FILE_NAMES = ("in.txt", "out.txt")  # first lines and second lines of a corpus directory
TARGET_VALIDATION_SIZE = 2000  # approximate number of validation pairs of a large corpus
MIN_SPLIT_MODULUS = 20  # limits the expected validation fraction to 1/20

# A mismatch is a pair whose two lines differ in length.
TOLERATED_MISMATCH_COUNT = 20  # mismatches tolerated even if they outnumber the valid pairs
MIN_OFFSET_MISMATCHES = 3  # minimum number of mismatches in a range to test it for an offset
MAX_LINE_OFFSET = 20  # largest tested offset between first and second lines, in lines
MAX_OFFSET_TEST_PAIRS = 100_000  # bounds the run time of the offset test on the full range
DENSE_MISMATCH_RATE = 0.25  # mismatch rate above which a range counts as dense
MIN_DENSE_MISMATCHES = 50  # mismatches in a dense range that imply an offset of any size


@dataclass(frozen=True)
class Corpus:
    """Parallel lists of lines. `first_lines[i]` and `second_lines[i]` have equal length."""

    first_lines: list[str]
    second_lines: list[str]

    def __len__(self) -> int:
        return len(self.first_lines)

    @cached_property
    def fingerprint(self) -> str:
        return compute_checksum("\n".join(self.first_lines + self.second_lines).encode())

    def split_train_validation(self) -> tuple["Corpus", "Corpus"]:
        """Return the training and validation corpora.

        The split is by hash of the first line, so duplicate first lines are in the same subset.
        """
        modulus = max(MIN_SPLIT_MODULUS, len(self) // TARGET_VALIDATION_SIZE)
        validation_mask = [zlib.crc32(line.encode()) % modulus == 0 for line in self.first_lines]
        if all(validation_mask) or not any(validation_mask):
            validation_mask = [line == self.first_lines[-1] for line in self.first_lines]
        if all(validation_mask):
            raise DataError("Training requires at least 2 distinct first lines; the corpus has 1.")
        training_mask = [not is_validation for is_validation in validation_mask]
        return self.select_pairs(training_mask), self.select_pairs(validation_mask)

    def select_pairs(self, keep_mask: list[bool]) -> "Corpus":
        """Return the pairs for which `keep_mask` is True."""
        first_lines = list(compress(self.first_lines, keep_mask))
        second_lines = list(compress(self.second_lines, keep_mask))
        return Corpus(first_lines, second_lines)


def read_corpus(path: Path, encoding: str, *, keep_labels: bool = False) -> Corpus:
    """Read a directory with in.txt and out.txt, or a single file in a supported format."""
    if path.is_dir():
        first_lines, second_lines, line_numbers = _read_corpus_directory(path, encoding)
    else:
        first_lines, second_lines, line_numbers = _read_corpus_file(path, encoding)
    if keep_labels:
        first_lines = clean_lines(first_lines)
        second_lines = clean_lines(second_lines)
    else:
        first_lines, second_lines = normalize_pairs(first_lines, second_lines)
    corpus, skip_summary = build_corpus(first_lines, second_lines, line_numbers, path)
    log_info(f"Read {path}: {len(corpus):,} pairs.{skip_summary}")
    return corpus


def build_corpus(
    first_lines: list[str], second_lines: list[str], line_numbers: Sequence[int], path: Path
) -> tuple[Corpus, str]:
    """Return the valid pairs, and a summary of the skipped pairs for the log.

    A pair is valid if its lines have equal length, from 1 to MAX_LINE_LENGTH. Raises a `VentError`
    if the lines are misaligned, most pairs are mismatches, or no pair is valid.
    """
    first_lengths = np.fromiter(map(len, first_lines), int)
    second_lengths = np.fromiter(map(len, second_lines), int)
    misaligned_index = _find_misalignment(first_lengths, second_lengths)
    if misaligned_index is not None or len(first_lines) != len(second_lines):
        raise _build_alignment_error(
            first_lines, second_lines, line_numbers, misaligned_index, path
        )

    mismatch_mask = first_lengths != second_lengths
    too_long_mask = ~mismatch_mask & (first_lengths > MAX_LINE_LENGTH)
    valid_mask = ~mismatch_mask & ~too_long_mask & (first_lengths > 0)
    corpus = Corpus(first_lines, second_lines).select_pairs(valid_mask.tolist())

    mismatch_count = int(mismatch_mask.sum())
    skip_summary = ""
    mismatch_example = ""
    if mismatch_count:
        skip_summary += f" Skipped {mismatch_count:,} of unequal length."
        example_index = int(mismatch_mask.argmax())
        mismatch_example = (
            f" Line {line_numbers[example_index]} has {first_lines[example_index][:40]!r} "
            f"and {second_lines[example_index][:40]!r}."
        )
    if too_long_mask.any():
        skip_summary += f" Skipped {too_long_mask.sum():,} of over {MAX_LINE_LENGTH} characters."

    max_mismatch_count = max(len(corpus), TOLERATED_MISMATCH_COUNT) if len(corpus) > 1 else 1
    if mismatch_count > max_mismatch_count:
        raise LengthMismatchError(
            f"{mismatch_count:,} of {len(first_lines):,} pairs in {path} have lines of unequal "
            f"length, so the lines are probably misaligned.{mismatch_example} "
            f"{SUPPORTED_FORMATS_HINT}",
            path=path,
            mismatch_count=mismatch_count,
            pair_count=len(first_lines),
        )
    if not corpus:
        raise EmptyCorpusError(
            f"{path} contains no valid pair of lines.{skip_summary}{mismatch_example} "
            f"{SUPPORTED_FORMATS_HINT}",
            path=path,
        )
    return corpus, skip_summary


def _read_corpus_directory(
    directory: Path, encoding: str
) -> tuple[list[str], list[str], Sequence[int]]:
    """Return the lines of in.txt, the lines of out.txt and their line numbers."""
    lines_by_file = []
    for file_name in CORPUS_FILE_NAMES:
        text = read_text(_find_corpus_file(directory, file_name), encoding)
        lines_by_file.append(text.rstrip().split("\n"))
    first_lines, second_lines = lines_by_file
    return first_lines, second_lines, range(1, len(first_lines) + 1)


def _find_corpus_file(directory: Path, file_name: str) -> Path:
    """Return the path of `file_name` in `directory`, with an optional .gz or .xz suffix."""
    for suffix in ("", ".gz", ".xz"):
        path = directory / (file_name + suffix)
        if path.exists():
            return path
    subdirectories = sorted(str(path.parent) for path in directory.glob(f"*/{file_name}*"))
    if subdirectories:
        hint = f"Did you mean {' or '.join(subdirectories)}?"
    else:
        hint = "A corpus directory must contain in.txt and out.txt."
    raise DataError(f"{file_name} was not found in {directory}. {hint}", source=file_name)


def _read_corpus_file(path: Path, encoding: str) -> tuple[list[str], list[str], Sequence[int]]:
    """Return the first lines, second lines and line numbers of a single-file corpus."""
    text = read_text(path, encoding)
    if path.name.startswith(CORPUS_FILE_NAMES) and "\t" not in text:
        raise CorpusPathError(
            f"{path} contains only one line of each pair. Pass its directory, {path.parent}.",
            path=path,
        )
    pairs = parse_pairs(text, path, strict=True)
    if not pairs:
        raise EmptyCorpusError(
            f"{path} contains no valid pair of lines. {SUPPORTED_FORMATS_HINT}", path=path
        )
    first_lines, second_lines, line_numbers = zip(*pairs, strict=True)
    return list(first_lines), list(second_lines), line_numbers


def _build_alignment_error(
    first_lines: list[str],
    second_lines: list[str],
    line_numbers: Sequence[int],
    misaligned_index: int | None,
    path: Path,
) -> MisalignedCorpusError:
    """Return an error that reports unequal line counts and the pair at `misaligned_index`."""
    messages = []
    if len(first_lines) != len(second_lines):
        messages.append(
            f"{path / 'in.txt'} has {len(first_lines)} lines but {path / 'out.txt'} has "
            f"{len(second_lines)}."
        )
    line_number = None
    if misaligned_index is not None:
        line_number = line_numbers[misaligned_index]
        messages.append(
            f"The lines of {path} become misaligned at or shortly before line {line_number}, which "
            f"pairs {first_lines[misaligned_index][:40]!r} with "
            f"{second_lines[misaligned_index][:40]!r}."
        )
    messages.append("The two lines of each pair must have the same line number.")
    return MisalignedCorpusError(
        " ".join(messages),
        path=path,
        line_number=line_number,
        first_line_count=len(first_lines),
        second_line_count=len(second_lines),
    )


def _find_misalignment(first_lengths: np.ndarray, second_lengths: np.ndarray) -> int | None:
    """Return the index from which the first and second lines are offset, or None if aligned.

    The arguments are line lengths of shape `(first_lines,)` and `(second_lines,)`.
    """
    pair_count = min(len(first_lengths), len(second_lengths))
    mismatch_mask = first_lengths[:pair_count] != second_lengths[:pair_count]
    mismatch_indices = np.flatnonzero(mismatch_mask)
    if not mismatch_indices.size:
        return None
    dense_indices = _find_densest_range(mismatch_mask)
    # In a corpus sorted by length, an offset causes mismatches only where the length changes, so
    # the range from the first mismatch to the last is tested as well.
    span_indices = np.arange(mismatch_indices[0], mismatch_indices[-1] + 1)[:MAX_OFFSET_TEST_PAIRS]
    for indices in (dense_indices, span_indices):
        if _has_line_offset(first_lengths, second_lengths, indices):
            return int(indices[0])

    if len(first_lengths) != len(second_lengths):
        return int(dense_indices[0])
    non_empty_mask = (first_lengths[dense_indices] > 0) & (second_lengths[dense_indices] > 0)
    dense_mismatch_count = np.count_nonzero(mismatch_mask[dense_indices] & non_empty_mask)
    is_long_range = dense_mismatch_count >= max(MIN_DENSE_MISMATCHES, len(dense_indices) / 2)
    if is_long_range and 2 * mismatch_indices.size < pair_count:
        return int(dense_indices[0])
    return None


def _find_densest_range(mismatch_mask: np.ndarray) -> np.ndarray:
    """Return the indices of the maximum-sum subarray of `mismatch_mask - DENSE_MISMATCH_RATE`."""
    prefix_sums = np.append(0, np.cumsum(mismatch_mask - DENSE_MISMATCH_RATE))
    end_index = int(np.argmax(prefix_sums - np.minimum.accumulate(prefix_sums)))
    start_index = int(np.argmin(prefix_sums[: end_index + 1]))
    return np.arange(start_index, end_index)


def _has_line_offset(
    first_lengths: np.ndarray, second_lengths: np.ndarray, indices: np.ndarray
) -> bool:
    """Return whether an offset of up to MAX_LINE_OFFSET resolves most mismatches at `indices`."""
    mismatch_count = np.count_nonzero(first_lengths[indices] != second_lengths[indices])
    if mismatch_count < MIN_OFFSET_MISMATCHES:
        return False
    for offset in range(-MAX_LINE_OFFSET, MAX_LINE_OFFSET + 1):
        shifted_second_lengths = second_lengths.take(indices + offset, mode="clip")
        shifted_first_lengths = first_lengths.take(indices - offset, mode="clip")
        residual_count = np.count_nonzero(first_lengths[indices] != shifted_second_lengths)
        residual_count += np.count_nonzero(second_lengths[indices] != shifted_first_lengths)
        if residual_count <= 1 + mismatch_count / 2:
            return True
    return False
