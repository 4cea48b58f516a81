"""Tokenization of a corpus into padded, length-bucketed batches."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vent.couplets.corpus import Corpus
from vent.couplets.recipes import Recipe
from vent.couplets.text import is_punctuation
from vent.couplets.vocabulary import (
    BOS_ID,
    EOS_ID,
    FIRST_LINE_BOS_ID,
    PAD_ID,
    SPECIAL_TOKENS,
    UNK_ID,
    Vocabulary,
)

# Padded line lengths. Most lines have 5, 7 or 9 characters, and JAX compiles once per shape.
BUCKET_LENGTHS = np.array([5, 7, 9, 11, 13, 16, 20, 24, 28, 32, 48, 64])
CANDIDATE_COUNT_MULTIPLE = 128  # the candidate axis is padded to a multiple of this size
MASKED_SOURCE_FRACTION = 0.25  # fraction of swapped pairs whose source characters become UNK_ID
MASKED_LOG_WEIGHT = -1e9  # excludes a padding candidate from the softmax
PADDING_INDEX = -1  # pair index of a padding row


class SoftmaxCandidates(NamedTuple):
    """The subset of the vocabulary that one training step computes logits for."""

    token_ids: np.ndarray  # shape (candidates,)
    target_indices: np.ndarray  # shape (lines, positions); indices into `token_ids`
    log_weights: np.ndarray  # shape (candidates,); added to the logits


class PairDataset:
    """A tokenized corpus that builds the model's inputs and labels from pair indices."""

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, recipe: Recipe) -> None:
        self._recipe = recipe
        self._token_count = len(vocabulary)
        self._first_ids = vocabulary.encode_text("".join(corpus.first_lines))
        self._second_ids = vocabulary.encode_text("".join(corpus.second_lines))
        self._lengths = np.fromiter(map(len, corpus.first_lines), np.int64)
        self._start_offsets = np.cumsum(self._lengths) - self._lengths
        self._bucket_lengths = BUCKET_LENGTHS[np.searchsorted(BUCKET_LENGTHS, self._lengths)]
        first_frequencies = self._compute_frequencies(self._first_ids)
        second_frequencies = self._compute_frequencies(self._second_ids)
        self._target_frequencies = (
            recipe.first_lines * first_frequencies + (1 - recipe.first_lines) * second_frequencies
        )
        self._punctuation_mask = np.array(
            [len(token) == 1 and is_punctuation(token) for token in vocabulary.tokens]
        )

    def group_pair_indices(
        self, steps_per_group: int, rng: np.random.Generator | None = None
    ) -> list[np.ndarray]:
        """Partition the pair indices into arrays of shape `(steps_per_group, lines)`.

        The pairs of an array share a bucket length, and unused entries are PADDING_INDEX. If `rng`
        is set, both the pairs and the arrays are shuffled.
        """
        groups: list[np.ndarray] = []
        characters_per_group = self._recipe.batch_size * steps_per_group
        for bucket_length in np.unique(self._bucket_lengths):
            pair_indices = np.flatnonzero(self._bucket_lengths == bucket_length)
            if rng is not None:
                pair_indices = rng.permutation(pair_indices)
            pair_count = len(pair_indices)
            group_count = math.ceil(pair_count * bucket_length / characters_per_group)
            step_count = group_count * steps_per_group
            lines_per_step = math.ceil(pair_count / step_count)
            padding_count = step_count * lines_per_step - pair_count
            padded_indices = np.pad(pair_indices, (0, padding_count), constant_values=PADDING_INDEX)
            bucket_groups = padded_indices.reshape(group_count, steps_per_group, lines_per_step)
            groups.extend(group for group in bucket_groups if group[0, 0] != PADDING_INDEX)
        if rng is None:
            return groups
        return [groups[index] for index in rng.permutation(len(groups))]

    def build_sequences(
        self, pair_indices: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return source, decoder input and target ids, each `(*pair_indices.shape, positions)`.

        If `rng` is set, source and target are swapped with probability `recipe.first_lines`, and
        the source is masked in MASKED_SOURCE_FRACTION of the swapped pairs. Unless
        `recipe.aligned`, the decoder inputs and targets have one extra position for EOS.
        """
        valid_pair_mask = pair_indices != PADDING_INDEX
        lengths = np.where(valid_pair_mask, self._lengths[pair_indices], 0)[..., None]
        bucket_length = self._bucket_lengths[pair_indices[valid_pair_mask]].max()
        positions = np.arange(bucket_length + 1)
        token_mask = positions < lengths
        offsets = np.where(token_mask, self._start_offsets[pair_indices][..., None] + positions, 0)
        first_ids = np.where(token_mask, self._first_ids[offsets], PAD_ID)
        second_ids = np.where(token_mask, self._second_ids[offsets], PAD_ID)

        uniform_samples = np.ones(lengths.shape) if rng is None else rng.random(lengths.shape)
        is_swapped = uniform_samples < self._recipe.first_lines
        source_ids = np.where(is_swapped, second_ids, first_ids)
        target_ids = np.where(is_swapped, first_ids, second_ids)
        is_masked = uniform_samples < MASKED_SOURCE_FRACTION * self._recipe.first_lines
        source_ids[is_masked & token_mask & ~self._punctuation_mask[source_ids]] = UNK_ID

        decoder_input_ids = np.roll(target_ids, 1, axis=-1)
        decoder_input_ids[..., :1] = np.where(is_swapped, FIRST_LINE_BOS_ID, BOS_ID)
        if self._recipe.aligned:
            return source_ids[..., :-1], decoder_input_ids[..., :-1], target_ids[..., :-1]
        eos_mask = (positions == lengths) & (lengths > 0)
        return source_ids[..., :-1], decoder_input_ids, np.where(eos_mask, EOS_ID, target_ids)

    def build_batches(
        self, pair_indices: np.ndarray, rng: np.random.Generator | None = None
    ) -> Any:
        """Return `(inputs, labels)` for `pair_indices` of shape `(steps, lines)`.

        They are the arguments of `CoupletModel.call` and `compute_cross_entropy`, with an
        additional leading `steps` axis.
        """
        source_ids, decoder_input_ids, target_ids = self.build_sequences(pair_indices, rng)
        candidates_by_step = [self._select_candidates(step_targets) for step_targets in target_ids]
        max_count = max(len(candidates.token_ids) for candidates in candidates_by_step)
        padded_count = math.ceil(max_count / CANDIDATE_COUNT_MULTIPLE) * CANDIDATE_COUNT_MULTIPLE
        padded_count = min(padded_count, self._token_count)

        step_count = len(pair_indices)
        candidate_ids = np.zeros((step_count, padded_count), np.int32)
        target_indices = np.zeros(target_ids.shape, np.int32)
        # `compiled` fixes the last axis of a float array. The trailing axis of size 1 keeps the
        # candidate axis dynamic.
        log_weights = np.full((step_count, padded_count, 1), MASKED_LOG_WEIGHT, np.float32)
        for step_index, candidates in enumerate(candidates_by_step):
            candidate_count = len(candidates.token_ids)
            candidate_ids[step_index, :candidate_count] = candidates.token_ids
            log_weights[step_index, :candidate_count, 0] = candidates.log_weights
            target_indices[step_index] = candidates.target_indices
        inputs = (source_ids, decoder_input_ids, candidate_ids)
        labels = (target_indices, target_ids != PAD_ID, log_weights)
        return inputs, labels

    def compute_perplexity(self, compute_logits: Callable[[tuple], np.ndarray]) -> float:
        """Return the per-character perplexity of the second lines, excluding EOS and UNK targets.

        The result is NaN if all targets are excluded.
        """
        losses = np.concatenate(list(self._iter_token_losses(compute_logits)))
        if not len(losses):
            return math.nan
        return float(np.exp(losses.mean(dtype=np.float64)))

    def _iter_token_losses(
        self, compute_logits: Callable[[tuple], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield the negative log likelihoods of each batch's non-special targets, as 1-D arrays."""
        all_token_ids = np.arange(self._token_count, dtype=np.int32)
        for group in self.group_pair_indices(steps_per_group=1):
            source_ids, decoder_input_ids, target_ids = self.build_sequences(group[0])
            loss_mask = target_ids >= len(SPECIAL_TOKENS)
            logits = compute_logits((source_ids, decoder_input_ids, all_token_ids))[loss_mask]
            logits -= logits.max(axis=1, keepdims=True)
            target_logits = logits[np.arange(len(logits)), target_ids[loss_mask]]
            log_normalizers = np.log(np.exp(logits, out=logits).sum(axis=1))
            yield log_normalizers - target_logits

    def _compute_frequencies(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the relative frequency of each token in `token_ids`, as `(tokens,)`."""
        return np.bincount(token_ids, minlength=self._token_count) / len(token_ids)

    def _select_candidates(self, target_ids: np.ndarray) -> SoftmaxCandidates:
        """Return the softmax candidates for `target_ids` of shape `(lines, positions)`.

        With `recipe.sampled_softmax`, the candidates are the distinct targets of the batch, about
        1/6 of the vocabulary. Weighting each by its inverse inclusion probability gives an estimate
        of the full softmax denominator.
        """
        if not self._recipe.sampled_softmax:
            all_token_ids = np.arange(self._token_count)
            return SoftmaxCandidates(all_token_ids, target_ids, np.zeros(self._token_count))
        token_ids, target_indices = np.unique(target_ids, return_inverse=True)
        target_count = np.count_nonzero(target_ids != PAD_ID)
        inclusion_probabilities = -np.expm1(-self._target_frequencies[token_ids] * target_count)
        log_weights = -np.log(np.where(inclusion_probabilities > 0, inclusion_probabilities, 1))
        log_weights[token_ids == PAD_ID] = MASKED_LOG_WEIGHT
        return SoftmaxCandidates(token_ids, target_indices.reshape(target_ids.shape), log_weights)
