"""Tests of BLEU and its bootstrap confidence interval."""

import numpy as np
import pytest
import sacrebleu

from vent.couplets.metrics import compute_bleu, compute_bleu_interval, count_ngrams


def generate_lines(rng, lengths):
    return ["".join(rng.choice(list("山水云，"), length)) for length in lengths]


def test_bleu_matches_the_analytic_value():
    ngram_counts = count_ngrams(["山水云天"], ["山水日月"])
    assert compute_bleu(ngram_counts, 1) == pytest.approx(50)
    assert compute_bleu(ngram_counts, 2) == pytest.approx(100 * (1 / 2 * 1 / 3) ** 0.5)


def test_bleu_matches_sacrebleu_corpus_score():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 12, 200)
    predictions = generate_lines(rng, lengths)
    references = generate_lines(rng, lengths)
    expected_bleu = sacrebleu.corpus_bleu(
        predictions, [references], tokenize="char", smooth_method="none"
    )
    actual_score = compute_bleu(count_ngrams(predictions, references), 4)
    assert actual_score == pytest.approx(expected_bleu.score)


def test_bleu_interval_is_binomial_if_predictions_are_exact_or_disjoint():
    ngram_counts = count_ngrams(["山水云天"] * 200 + ["日月风花"] * 200, ["山水云天"] * 400)
    margin = 100 * 1.96 * (0.5 * 0.5 / 400) ** 0.5
    expected_interval = (50 - margin, 50 + margin)
    assert compute_bleu_interval(ngram_counts, 4) == pytest.approx(expected_interval, abs=0.6)
