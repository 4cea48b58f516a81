"""Tests of cached decoding and reranking. test_backend.py also runs the cache test on JAX."""

import numpy as np
import pytest
from scipy.special import log_softmax

from vent.couplets.decoder import CachedScorerFactory
from vent.couplets.vocabulary import FIRST_LINE_BOS_ID


@pytest.mark.jax
def test_cached_decoding_matches_uncached_when_beams_are_reordered(network):
    source_ids = np.array([[4, 5, 6], [7, 7, 9]], "int32")
    all_token_ids = np.arange(10, dtype="int32")
    score_next_tokens = CachedScorerFactory(network.model).build_scorer(source_ids)
    parent_indices_by_position = np.array([[0, 1], [1, 0], [1, 1]])
    previous_ids_by_position = np.array([[2, 2], [8, 5], [4, 9]], "int32")

    prefix_ids = np.zeros((2, 0), "int32")
    for position, parent_indices in enumerate(parent_indices_by_position):
        previous_ids = previous_ids_by_position[position]
        source_ids = source_ids[parent_indices]
        prefix_ids = np.column_stack([prefix_ids[parent_indices], previous_ids])
        uncached_logits = np.asarray(network.model((source_ids, prefix_ids, all_token_ids)))
        expected_scores = log_softmax(uncached_logits[:, -1], axis=1)
        actual_scores = score_next_tokens(parent_indices, previous_ids, position)
        np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-5)


def test_reranking_adds_half_of_the_backward_log_probability(writer):
    source_line = "天山风"
    (greedy_answer,) = writer.write(source_line, beam=1)
    reranked_answers = writer.write(source_line, top=4)
    reranked_scores = [answer.score for answer in reranked_answers]
    assert reranked_scores == sorted(reranked_scores, reverse=True)

    answer_ids = writer.model.vocabulary.encode_text(greedy_answer.line)
    target_ids = writer.model.vocabulary.encode_text(source_line)
    decoder_input_ids = np.append(FIRST_LINE_BOS_ID, target_ids[:-1])
    logits = np.asarray(writer.decoder.model((answer_ids[None], decoder_input_ids[None], None)))[0]
    backward_score = log_softmax(logits, axis=1)[np.arange(len(target_ids)), target_ids].sum()

    # Greedy search is not reranked, and the tone scores are equal, so they cancel out.
    score_by_line = {answer.line: answer.score for answer in reranked_answers}
    score_difference = score_by_line[greedy_answer.line] - greedy_answer.score
    assert score_difference == pytest.approx(backward_score / 2, rel=1e-3)
