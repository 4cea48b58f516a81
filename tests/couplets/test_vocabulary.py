"""Tests of vocabulary construction and encoding."""

from vent.couplets.vocabulary import Vocabulary


def test_vocabulary_keeps_the_most_frequent_characters_after_the_special_tokens():
    vocabulary = Vocabulary.from_lines(["山山水", "山风", "月月山", "月云"], max_size=2)
    assert vocabulary.tokens == ["[UNK]", "[PAD]", "[BOS]", "[EOS]", "山", "月"]


def test_out_of_vocabulary_character_is_encoded_as_unk():
    assert Vocabulary("山月").encode_text("月水山").tolist() == [5, 0, 4]
