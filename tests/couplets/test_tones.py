"""Tests of classical and modern tone lookup."""

import pytest

from vent.couplets.tones import find_tonal_positions, get_tone


@pytest.mark.parametrize(
    ("characters", "expected_symbol"),
    [
        ("竹国國学说一十黑出绿", "仄"),
        ("天花春真青灯云雲", "平"),
        ("风風光生深堤鬆粗", "平"),  # The Guangyun also lists oblique readings.
        ("样樣托託泼潑冷嶺院", "仄"),  # The Guangyun also lists level readings.
        ("跳间間探漫看长長中重听干", "中"),
        ("a7", "？"),
    ],
)
def test_classical_tones_match_the_rhyme_dictionary_in_both_scripts(characters, expected_symbol):
    symbols = [str(get_tone(character, "classical")) for character in characters]
    assert symbols == [expected_symbol] * len(characters)


def test_entering_tone_is_oblique_only_in_the_classical_system():
    assert str(get_tone("白", "classical")) == "仄"
    assert str(get_tone("白", "modern")) == "平"


def test_even_positions_are_counted_per_clause_and_exclude_the_final_position():
    assert find_tonal_positions("春山绿，细雨红花。") == (7, [1, 5])
    assert find_tonal_positions("。") == (None, [])
