"""Constrained beam search and sampling over an arbitrary next-token scoring function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vent.couplets.constraints import LineConstraints, compute_tone_scores
from vent.couplets.errors import VocabularyTooSmallError
from vent.couplets.text import is_punctuation, simplify_text
from vent.couplets.tones import ALL_TONES, get_tone
from vent.couplets.vocabulary import (
    BOS_ID,
    FIRST_LINE_BOS_ID,
    PAD_ID,
    SPECIAL_TOKENS,
    UNK_ID,
    Vocabulary,
)
from vent.runtime.errors import format_option

# Maps `(parent_indices, previous_ids, position)` to log probabilities of shape `(rows, tokens)`.
# Row r extends row `parent_indices[r]` of the previous call with token `previous_ids[r]`. At
# position 0, `parent_indices` indexes the source lines.
NextTokenScorer = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


@dataclass(frozen=True)
class Answer:
    line: str
    score: float  # log probability, plus the tone scores and the backward reranking term


class SamplingConfig(NamedTuple):
    temperature: float
    rng: np.random.Generator


@dataclass(frozen=True)
class TokenAttributes:
    """Per-token lookup arrays for the search. Each has shape `(tokens,)`."""

    vocabulary: Vocabulary
    tone_system: str
    excluded_mask: np.ndarray  # True for special tokens and punctuation
    tone_indices: np.ndarray  # indices into ALL_TONES
    simplified_code_points: np.ndarray

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, tone_system: str) -> "TokenAttributes":
        excluded_mask = [True] * len(SPECIAL_TOKENS)
        tone_indices = [0] * len(SPECIAL_TOKENS)
        code_points = [0] * len(SPECIAL_TOKENS)
        for character in vocabulary.characters:
            excluded_mask.append(is_punctuation(character))
            tone_indices.append(ALL_TONES.index(get_tone(character, tone_system)))
            code_points.append(ord(simplify_text(character)))
        return cls(
            vocabulary=vocabulary,
            tone_system=tone_system,
            excluded_mask=np.array(excluded_mask),
            tone_indices=np.array(tone_indices),
            simplified_code_points=np.array(code_points),
        )


def search_answers(
    batch: Sequence[LineConstraints],
    score_next_tokens: NextTokenScorer,
    token_attributes: TokenAttributes,
    beam_width: int,
    sampling: SamplingConfig | None = None,
) -> list[list[Answer]]:
    """Return up to `beam_width` distinct answers per element of `batch`, by descending score.

    If `sampling` is set, each of the `beam_width` rows per line is sampled independently.
    """
    fixed_ids, repeat_positions, banned_mask = _encode_constraints(batch, token_attributes)
    line_count, max_length = fixed_ids.shape
    token_count = len(token_attributes.vocabulary)
    tone_system = token_attributes.tone_system
    tone_scores = pad_and_stack(
        [compute_tone_scores(constraints, tone_system) for constraints in batch], 0
    )
    start_ids = np.array(
        [FIRST_LINE_BOS_ID if constraints.is_first_line else BOS_ID for constraints in batch],
        np.int32,
    )

    # Each row is one hypothesis. The rows of a source line are contiguous.
    rows_per_line = beam_width if sampling else 1
    line_indices = np.repeat(np.arange(line_count), rows_per_line)
    parent_indices = line_indices
    sequences = start_ids[line_indices, None]  # column 0 is the start token
    total_scores = np.zeros(len(line_indices), np.float32)

    for position in range(max_length):
        row_indices = np.arange(len(line_indices))
        scores = score_next_tokens(parent_indices, sequences[:, -1], position)

        # A fixed or repeated character forces the token. Forced UNK and PAD tokens score 0.
        origin_positions = repeat_positions[line_indices, position]
        repeated_ids = sequences[row_indices, origin_positions + 1]
        required_ids = np.where(
            origin_positions >= 0, repeated_ids, fixed_ids[line_indices, position]
        )
        forced_rows = np.flatnonzero(required_ids >= 0)
        forced_ids = required_ids[forced_rows]
        unscored_mask = np.isin(forced_ids, (UNK_ID, PAD_ID))
        forced_scores = np.where(unscored_mask, 0, scores[forced_rows, forced_ids])

        # Mask banned and already generated tokens, and all alternatives to a forced token.
        np.putmask(scores, banned_mask[line_indices], -np.inf)
        scores[row_indices[:, None], sequences] = -np.inf
        scores[forced_rows] = -np.inf
        scores[forced_rows, forced_ids] = forced_scores

        row_tone_scores = tone_scores[line_indices, position]
        tonal_rows = np.flatnonzero(row_tone_scores.any(axis=1))
        scores[tonal_rows] += row_tone_scores[tonal_rows].take(
            token_attributes.tone_indices, axis=1
        )

        if sampling:
            # Gumbel-max sampling from softmax(scores / temperature).
            noise = sampling.temperature * sampling.rng.gumbel(size=scores.shape)
            next_ids = (scores + noise).argmax(axis=1)
            parent_indices = row_indices
        else:
            candidate_scores = (scores + total_scores[:, None]).reshape(line_count, -1)
            top_indices = _find_top_indices(candidate_scores, beam_width)
            row_offsets = np.arange(line_count)[:, None] * rows_per_line
            parent_indices = (row_offsets + top_indices // token_count).ravel()
            next_ids = (top_indices % token_count).ravel()
            rows_per_line = top_indices.shape[1]
        line_indices = line_indices[parent_indices]
        total_scores = total_scores[parent_indices] + scores[parent_indices, next_ids]
        sequences = np.column_stack([sequences[parent_indices], next_ids.astype(np.int32)])

    sequences_by_line = sequences.reshape(line_count, rows_per_line, -1)
    scores_by_line = total_scores.reshape(line_count, rows_per_line)
    answers_by_line = []
    for line_index, constraints in enumerate(batch):
        token_ids = sequences_by_line[line_index, :, 1 : len(constraints.source_line) + 1]
        answers = _decode_answers(
            constraints, token_ids, scores_by_line[line_index], token_attributes.vocabulary
        )
        answers_by_line.append(answers)
    return answers_by_line


def pad_and_stack(arrays: Sequence[np.ndarray], pad_value: int) -> np.ndarray:
    """Right-pad `arrays` of shape `(length, ...)`, and stack to `(arrays, max_length, ...)`."""
    max_length = max(map(len, arrays))
    shape = (len(arrays), max_length, *arrays[0].shape[1:])
    stacked_array = np.full(shape, pad_value, arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked_array[index, : len(array)] = array
    return stacked_array


def _encode_constraints(
    batch: Sequence[LineConstraints], token_attributes: TokenAttributes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert `batch` to arrays.

    Returns:
        fixed_ids: `(lines, positions)`, the required token id or -1. PAD_ID past a line's end.
        repeat_positions: `(lines, positions)`, the position of the first occurrence or -1.
        banned_mask: `(lines, tokens)`, True for tokens that are excluded at free positions.
    """
    fixed_ids = pad_and_stack(
        [np.full(len(constraints.source_line), -1) for constraints in batch], PAD_ID
    )
    repeat_positions = np.full_like(fixed_ids, -1)
    banned_mask = np.tile(token_attributes.excluded_mask, (len(batch), 1))
    for line_index, constraints in enumerate(batch):
        fixed_text = simplify_text("".join(constraints.fixed_characters.values()))
        fixed_positions = list(constraints.fixed_characters)
        fixed_ids[line_index, fixed_positions] = token_attributes.vocabulary.encode_text(fixed_text)
        for position, origin_position in constraints.repeat_positions.items():
            repeat_positions[line_index, position] = origin_position

        # Simplification depends on context, so ban both the per-line and per-character results.
        banned_text = "".join(constraints.banned_characters)
        banned_text += simplify_text(constraints.source_line)
        banned_text += "".join(map(simplify_text, constraints.banned_characters))
        banned_code_points = [ord(character) for character in banned_text]
        banned_mask[line_index] |= np.isin(
            token_attributes.simplified_code_points, banned_code_points
        )

        available_count = int(np.count_nonzero(~banned_mask[line_index]))
        if available_count < constraints.free_position_count:
            raise VocabularyTooSmallError(
                f"An answer to {constraints.source_line} requires "
                f"{constraints.free_position_count} distinct characters, but the rules allow only "
                f"{available_count} in the model's vocabulary. Train on a larger corpus, or remove "
                f"characters from {format_option('--avoid')}.",
                required_count=constraints.free_position_count,
                available_count=available_count,
            )
    return fixed_ids, repeat_positions, banned_mask


def _find_top_indices(scores: np.ndarray, top_count: int) -> np.ndarray:
    """Return the unsorted column indices of each row's highest scores, as `(rows, top_count)`."""
    if top_count == 1:
        return scores.argmax(axis=1)[:, None]
    top_count = min(top_count, scores.shape[1])
    return np.argpartition(scores, -top_count, axis=1)[:, -top_count:]


def _decode_answers(
    constraints: LineConstraints, token_ids: np.ndarray, scores: np.ndarray, vocabulary: Vocabulary
) -> list[Answer]:
    """Convert `token_ids` of shape `(rows, positions)` to distinct answers, by descending score."""
    score_by_line = {}
    for row_ids, score in zip(token_ids.tolist(), scores.tolist(), strict=True):
        if score > -np.inf:  # A score of -inf marks a hypothesis that violates a constraint.
            characters = [vocabulary.tokens[token_id] for token_id in row_ids]
            for position, character in constraints.fixed_characters.items():
                characters[position] = character
            score_by_line["".join(characters)] = score
    answers = [Answer(line, score) for line, score in score_by_line.items()]
    return sorted(answers, key=lambda answer: -answer.score)
