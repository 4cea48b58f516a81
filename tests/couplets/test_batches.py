"""Tests of batching, the sampled softmax weights and perplexity."""

import math
from dataclasses import replace

import numpy as np
import pytest

from vent.couplets.batches import PairDataset
from vent.couplets.corpus import Corpus
from vent.couplets.recipes import PRESETS
from vent.couplets.vocabulary import Vocabulary


@pytest.fixture
def two_pair_dataset():
    """Token ids: UNK 0, PAD 1, BOS 2, EOS 3, 山 4, 月 5."""
    corpus = Corpus(["山山水", "山风"], ["月月山", "月云"])
    return PairDataset(corpus, Vocabulary("山月"), PRESETS["published"])


def test_unaligned_sequences_have_bos_eos_and_padding(two_pair_dataset):
    source_ids, decoder_input_ids, target_ids = two_pair_dataset.build_sequences(np.array([1, -1]))
    assert source_ids.tolist() == [[4, 0, 1, 1, 1], [1] * 5]
    assert decoder_input_ids[0].tolist() == [2, 5, 0, 1, 1, 1]
    assert target_ids.tolist() == [[5, 0, 3, 1, 1, 1], [1] * 6]


def test_perplexity_excludes_eos_and_unk_targets(two_pair_dataset):
    def compute_constant_logits(inputs):
        _, decoder_input_ids, _ = inputs
        logits = np.log([0.1, 0.1, 0.1, 0.075, 0.125, 0.5])
        return np.tile(logits, (*decoder_input_ids.shape, 1))

    perplexity = two_pair_dataset.compute_perplexity(compute_constant_logits)
    assert perplexity == pytest.approx(math.prod([2, 2, 8, 2]) ** (1 / 4))


def test_groups_contain_each_pair_once_and_have_similar_lengths():
    lengths = np.random.default_rng(0).integers(1, 30, 300)
    lines = ["山" * length for length in lengths]
    recipe = replace(PRESETS["small"], batch_size=100)
    dataset = PairDataset(Corpus(lines, lines), Vocabulary("山"), recipe)
    groups = dataset.group_pair_indices(2, np.random.default_rng(0))
    indices_by_group = [group[group >= 0] for group in groups]
    assert sorted(np.concatenate(indices_by_group)) == list(range(300))
    assert max(np.ptp(lengths[pair_indices]) for pair_indices in indices_by_group) <= 4


def test_sampled_softmax_estimates_the_full_denominator():
    rng = np.random.default_rng(0)
    characters = [chr(0x4E00 + offset) for offset in range(600)]
    zipf_probabilities = 1 / np.arange(1, 601)
    zipf_probabilities /= zipf_probabilities.sum()
    samples = rng.choice(characters, (6000, 5), p=zipf_probabilities)
    lines = ["".join(row) for row in samples]
    dataset = PairDataset(Corpus(lines, lines), Vocabulary("".join(characters)), PRESETS["small"])

    inputs, labels = dataset.build_batches(np.arange(6000).reshape(100, 60))
    _, _, candidate_ids = inputs
    _, _, log_weights = labels
    assert candidate_ids.shape[1] < 600
    candidate_probabilities = zipf_probabilities[candidate_ids - 4]
    denominators = (candidate_probabilities * np.exp(log_weights[..., 0])).sum(axis=1)
    assert denominators.mean() == pytest.approx(1, abs=0.02)
