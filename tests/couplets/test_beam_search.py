"""Tests of the constrained search, with stub scoring functions instead of a model."""

import itertools
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vent.couplets.beam_search import SamplingConfig, TokenAttributes, search_answers
from vent.couplets.constraints import LineConstraints
from vent.couplets.errors import VocabularyTooSmallError
from vent.couplets.vocabulary import BOS_ID, Vocabulary

PUNCTUATION = "，。-"
HAN_CHARACTERS = "晨露润花更红晚风摇树还挺山水月云天地日夜春秋江海"
VOCABULARY = Vocabulary(PUNCTUATION + HAN_CHARACTERS)
TOKEN_ATTRIBUTES = TokenAttributes.from_vocabulary(VOCABULARY, "classical")
MIN_HAN_TOKEN_ID = 7  # after 4 special tokens and 3 punctuation tokens


def generate_score_table(seed):
    """Return random scores of shape `(positions, previous tokens, next tokens)`.

    Special tokens and punctuation have the highest scores, so a missing mask changes the result.
    """
    shape = (64, len(VOCABULARY), len(VOCABULARY))
    score_table = np.random.default_rng(seed).normal(size=shape).astype("float32")
    score_table[..., :MIN_HAN_TOKEN_ID] += 10
    return score_table


def search_batch(batch, beam_width=4, seed=0, sampling=None):
    score_table = generate_score_table(seed)

    def score_next_tokens(parent_indices, previous_ids, position):
        return score_table[position, previous_ids]

    return search_answers(batch, score_next_tokens, TOKEN_ATTRIBUTES, beam_width, sampling)


def search_line(line, beam_width=4, seed=0, sampling=None, **constraint_options):
    constraints = LineConstraints.from_line(line, **constraint_options)
    return search_batch([constraints], beam_width, seed, sampling)[0]


def search_with_uniform_scores(constraints, characters, tone_system, beam_width):
    """Return the top answer line when the scorer gives all tokens an equal score."""
    vocabulary = Vocabulary(characters)
    token_attributes = TokenAttributes.from_vocabulary(vocabulary, tone_system)

    def score_next_tokens(parent_indices, previous_ids, position):
        return np.zeros((len(parent_indices), len(vocabulary)), "float32")

    answers = search_answers([constraints], score_next_tokens, token_attributes, beam_width)[0]
    return answers[0].line


@given(
    text=st.text(
        st.sampled_from([*PUNCTUATION, *HAN_CHARACTERS[:11], *"風樹哔𠮷a7,!“ "])
        | st.characters(exclude_categories=["Cs"]),
        max_size=12,
    ),
    beam_width=st.integers(1, 40),
    seed=st.integers(0, 5),
    temperature=st.sampled_from([0, 1.5]),
)
def test_answers_satisfy_the_rules_for_arbitrary_input(text, beam_width, seed, temperature):
    source_line = LineConstraints.from_line(text + "山").source_line
    sampling = SamplingConfig(temperature, np.random.default_rng(seed)) if temperature else None
    answers = search_line(source_line, beam_width, seed, sampling, avoid="月")
    assert answers
    allowed_characters = set(HAN_CHARACTERS) - {*source_line, "月"}
    for answer in answers:
        assert len(answer.line) == len(source_line)
        for source_character, target_character in zip(source_line, answer.line, strict=True):
            if unicodedata.category(source_character).startswith("P"):
                assert target_character == source_character
            else:
                assert target_character in allowed_characters
        for left_index, right_index in itertools.combinations(range(len(source_line)), 2):
            is_source_repeat = source_line[left_index] == source_line[right_index]
            is_target_repeat = answer.line[left_index] == answer.line[right_index]
            assert is_target_repeat == is_source_repeat


def test_batched_search_matches_single_line_search():
    lines = ["山", "风摇，树树", "水水月"]
    batch = [LineConstraints.from_line(line) for line in lines]
    assert search_batch(batch) == [search_line(line) for line in lines]


def test_wide_beam_matches_exhaustive_search():
    score_table = generate_score_table(seed=3)

    def score_sequence(token_ids):
        transitions = itertools.pairwise([BOS_ID, *token_ids])
        return sum(
            score_table[position, previous_id, token_id]
            for position, (previous_id, token_id) in enumerate(transitions)
        )

    id_pairs = itertools.permutations(range(MIN_HAN_TOKEN_ID, len(VOCABULARY)), 2)
    valid_sequences = [(outer_id, inner_id, outer_id) for outer_id, inner_id in id_pairs]
    best_sequence = max(valid_sequences, key=score_sequence)

    answers = search_line("aba", beam_width=600, seed=3)  # Latin letters have no tone scores.
    assert answers[0].line == "".join(VOCABULARY.tokens[token_id] for token_id in best_sequence)
    assert answers[0].score == pytest.approx(score_sequence(best_sequence), abs=1e-4)
    assert len({answer.line for answer in answers}) == len(answers) == len(valid_sequences)


@pytest.mark.parametrize(("source_line", "expected_line"), [("风", "月"), ("树。", "山。")])
def test_modern_tones_break_ties(source_line, expected_line):
    constraints = LineConstraints.from_line(source_line)
    assert search_with_uniform_scores(constraints, "山月", "modern", 2) == expected_line


@pytest.mark.parametrize(
    ("source_line", "is_first_line", "expected_line"),
    [
        ("白", False, "山"),  # 白 is level in Mandarin, but has the classical entering tone.
        ("风", False, "竹"),  # 风 is level, although the Guangyun also lists an oblique reading.
        ("看", False, "山"),  # 看 is ambiguous, so a second line defaults to a level ending.
        ("看", True, "竹"),  # A first line defaults to an oblique ending.
        ("树天树", False, "山竹山"),  # The final character is selected at its first occurrence.
    ],
)
def test_classical_tones_break_ties(source_line, is_first_line, expected_line):
    constraints = LineConstraints.from_line(source_line, is_first_line=is_first_line)
    assert search_with_uniform_scores(constraints, "竹山", "classical", 1) == expected_line


def test_simplified_forms_of_source_characters_are_banned():
    initial_characters = {answer.line[0] for answer in search_line("風樹", beam_width=600)}
    assert initial_characters == set(HAN_CHARACTERS) - {"风", "树"}


def test_pinned_character_is_forced_at_all_repeat_positions():
    answers = search_line("树树，风摇", pin="?鑫，晨？")
    assert answers
    for answer in answers:
        assert answer.line.startswith("鑫鑫，晨")
        assert answer.line[-1] not in "鑫晨"


def test_insufficient_vocabulary_reports_required_and_available_counts():
    with pytest.raises(VocabularyTooSmallError) as error_info:
        search_line("abcdefghijklmnopqrstuvwxyz")
    assert error_info.value.required_count == 26
    assert error_info.value.available_count == len(HAN_CHARACTERS)
