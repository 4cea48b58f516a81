"""Tests of the encoder-decoder. test_backend.py also runs the training test on JAX."""

import functools
from dataclasses import asdict, replace

import numpy as np
import pytest

from vent.couplets.batches import PairDataset
from vent.couplets.corpus import Corpus
from vent.couplets.model import CoupletModel, build_network
from vent.couplets.recipes import PRESETS
from vent.couplets.vocabulary import PAD_ID, Vocabulary
from vent.models.trainer import Trainer, build_seeded_network

SOURCE_IDS = np.array([[4, 5, 6], [7, 7, 9]], "int32")
DECODER_INPUT_IDS = np.array([[2, 8, 9], [2, 5, 4]], "int32")
ALL_TOKEN_IDS = np.arange(10, dtype="int32")


def compute_logits(model, source_ids, decoder_input_ids):
    return np.asarray(model((source_ids, decoder_input_ids, ALL_TOKEN_IDS)))


def append_padding(token_ids):
    return np.pad(token_ids, ((0, 0), (0, 2)), constant_values=PAD_ID)


def test_published_model_has_the_analytic_parameter_count():
    attention_size = 4 * (512 * 512 + 512)
    feed_forward_size = 2 * 512 * 2048 + 2048 + 512
    norm_size = 2 * 512
    encoder_size = 6 * (attention_size + feed_forward_size + 2 * norm_size)
    decoder_size = 6 * (2 * attention_size + feed_forward_size + 3 * norm_size)
    embedding_size = 2 * 5004 * 512 + 5004
    model = CoupletModel(asdict(PRESETS["published"]), 5004, "")
    assert model.count_params() == encoder_size + decoder_size + embedding_size


def test_logits_are_independent_of_later_tokens_and_padding(network):
    expected_logits = compute_logits(network.model, SOURCE_IDS, DECODER_INPUT_IDS)

    modified_input_ids = DECODER_INPUT_IDS.copy()
    modified_input_ids[:, 2] = 6
    modified_logits = compute_logits(network.model, SOURCE_IDS, modified_input_ids)
    np.testing.assert_allclose(modified_logits[:, :2], expected_logits[:, :2], atol=1e-5)
    assert np.abs(modified_logits[:, 2] - expected_logits[:, 2]).max() > 1e-3

    padded_logits = compute_logits(
        network.model, append_padding(SOURCE_IDS), append_padding(DECODER_INPUT_IDS)
    )
    np.testing.assert_allclose(padded_logits[:, :3], expected_logits, atol=1e-5)


@pytest.mark.parametrize("preset", [pytest.param("small", marks=pytest.mark.jax), "published"])
def test_training_steps_lower_the_perplexity(preset):
    recipe = replace(PRESETS[preset], width=16, layers=1, heads=2, feed_forward=16)
    vocabulary = Vocabulary("山月水风云日")
    network = build_seeded_network(lambda: build_network(recipe, vocabulary), 1, bfloat16=False)
    corpus = Corpus(["山山水", "山风"], ["月月山", "月云"])
    dataset = PairDataset(corpus, vocabulary, recipe)
    trainer = Trainer(network, recipe)
    initial_state = trainer.get_state(network.model)
    batches = dataset.build_batches(np.tile([0, 1], (20, 1)))
    final_state = trainer.advance(initial_state, batches, np.full(20, 0.01))

    def compute_perplexity(state):
        return dataset.compute_perplexity(functools.partial(trainer.predict, state))

    assert compute_perplexity(final_state) < compute_perplexity(initial_state) / 2
