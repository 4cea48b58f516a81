"""Tests of corpus validation and of the training/validation split."""

import numpy as np
import pytest

from vent.couplets.corpus import Corpus, read_corpus
from vent.couplets.errors import (
    CorpusPathError,
    EmptyCorpusError,
    LengthMismatchError,
    MisalignedCorpusError,
)


def write_corpus_directory(directory, first_lines, second_lines):
    (directory / "in.txt").write_text("\n".join(first_lines), encoding="utf-8")
    (directory / "out.txt").write_text("\n".join(second_lines), encoding="utf-8")


@pytest.mark.parametrize(("deleted_count", "realignment_index"), [(1, None), (1, 720), (25, 1200)])
def test_misalignment_is_reported_at_its_first_line(deleted_count, realignment_index, tmp_path):
    lengths = np.random.default_rng(0).integers(4, 12, 2000)
    assert lengths[700] != lengths[700 + deleted_count]
    first_lines = ["山" * length for length in lengths]
    second_lines = ["水" * length for length in lengths]
    del second_lines[700 : 700 + deleted_count]
    if realignment_index is not None:
        del first_lines[realignment_index : realignment_index + deleted_count]
    write_corpus_directory(tmp_path, first_lines, second_lines)
    with pytest.raises(MisalignedCorpusError) as error_info:
        read_corpus(tmp_path, "utf-8")
    assert error_info.value.line_number == 701


def test_unequal_line_counts_are_rejected(tmp_path):
    write_corpus_directory(tmp_path, ["天山", "风", "春日"], ["地水", "雨雨"])
    with pytest.raises(MisalignedCorpusError) as error_info:
        read_corpus(tmp_path, "utf-8")
    error = error_info.value
    assert (error.path, error.first_line_count, error.second_line_count) == (tmp_path, 3, 2)


def test_pair_of_unequal_length_is_skipped_and_logged(tmp_path, capsys):
    write_corpus_directory(tmp_path, ["天山", "风", "春日"], ["地水", "雨雨", "秋月"])
    assert read_corpus(tmp_path, "utf-8") == Corpus(["天山", "春日"], ["地水", "秋月"])
    assert "2 pairs. Skipped 1 of unequal length" in capsys.readouterr().err


def test_majority_of_length_mismatches_is_rejected(write_input_file):
    path = write_input_file("天山\t地\n" * 30 + "天\t地\n")
    with pytest.raises(LengthMismatchError) as error_info:
        read_corpus(path, "utf-8")
    assert (error_info.value.mismatch_count, error_info.value.pair_count) == (30, 31)


def test_consecutive_empty_second_lines_are_not_a_misalignment(write_input_file):
    valid_rows = "春风吹绿柳\t细雨润红花\n" * 50
    path = write_input_file(valid_rows + "春风吹绿柳\t\n" * 60 + valid_rows)
    assert len(read_corpus(path, "utf-8")) == 100


def test_member_file_of_a_corpus_directory_is_rejected(tmp_path):
    write_corpus_directory(tmp_path, ["天山", "春日"], ["地水", "秋月"])
    with pytest.raises(CorpusPathError) as error_info:
        read_corpus(tmp_path / "in.txt", "utf-8")
    assert error_info.value.path == tmp_path / "in.txt"
    message_without_path = str(error_info.value).replace(str(tmp_path / "in.txt"), "")
    assert str(tmp_path) in message_without_path


def test_file_without_pairs_is_rejected(write_input_file):
    path = write_input_file("[]", "corpus.json")
    with pytest.raises(EmptyCorpusError) as error_info:
        read_corpus(path, "utf-8")
    assert error_info.value.path == path


def test_split_keeps_duplicate_first_lines_in_the_same_subset(pairs_by_split):
    first_lines, second_lines = zip(*pairs_by_split["train"], strict=True)
    corpus = Corpus(list(first_lines) * 2, list(second_lines) * 2)
    training_corpus, validation_corpus = corpus.split_train_validation()
    assert len(training_corpus) + len(validation_corpus) == 1000
    assert 0 < len(validation_corpus) < 150
    assert set(training_corpus.first_lines).isdisjoint(validation_corpus.first_lines)
