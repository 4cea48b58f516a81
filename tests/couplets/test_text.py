"""Tests of file decoding and line normalization."""

import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vent.couplets.corpus import Corpus, read_corpus
from vent.couplets.errors import CorruptFileError, TextEncodingError
from vent.couplets.text import read_text

FIRST_LINE_ALPHABET = "天山风春日江云花东南"
SUBSTITUTION_TABLE = str.maketrans(FIRST_LINE_ALPHABET, "地水雨秋月海雾草西北")
COMPRESSORS_BY_SUFFIX = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress}


@given(
    first_lines=st.lists(
        st.text(FIRST_LINE_ALPHABET + "，", min_size=1, max_size=8), min_size=1, max_size=6
    ),
    character_separator=st.sampled_from(["", " ", "\u3000", "\x02", "\u202a", "\U000e0100"]),
    line_ending=st.sampled_from(["\n", "\r\n", " \n", "\r"]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    suffix=st.sampled_from(list(COMPRESSORS_BY_SUFFIX)),
)
def test_corpus_is_invariant_to_whitespace_bom_and_compression(
    tmp_path_factory, first_lines, character_separator, line_ending, byte_order_mark, suffix
):
    directory = tmp_path_factory.mktemp("corpus")
    second_lines = [line.translate(SUBSTITUTION_TABLE) for line in first_lines]
    tsv_lines = ["\t".join(pair) for pair in zip(first_lines, second_lines, strict=True)]
    lines_by_file_name = {"in.txt": first_lines, "out.txt": second_lines, "pairs.tsv": tsv_lines}
    compress_bytes = COMPRESSORS_BY_SUFFIX[suffix]
    for file_name, lines in lines_by_file_name.items():
        text = "".join(character_separator.join(line) + line_ending for line in lines)
        content = compress_bytes((byte_order_mark + text).encode())
        (directory / (file_name + suffix)).write_bytes(content)

    expected_corpus = Corpus(first_lines, second_lines)
    assert read_corpus(directory, "utf-8") == expected_corpus
    assert read_corpus(directory / f"pairs.tsv{suffix}", "utf-8") == expected_corpus


@pytest.mark.parametrize(
    "template",
    [
        "甲：{}\t乙：{}",
        "Q:{}\nA:{}",
        "上联{}\n下联{}",
        "{}（上联）\t{}（下联）",
        "“{}；{}”",
        "|{}|{}|",
    ],
)
def test_label_common_to_all_pairs_is_removed(template, write_input_file):
    first_lines = [character + "风吹绿柳" for character in "东南西北中"]
    second_lines = [character + "雨润红花" for character in "东南西北中"]
    path = write_input_file("\n".join(map(template.format, first_lines, second_lines)))
    assert read_corpus(path, "utf-8") == Corpus(first_lines, second_lines)


def test_incorrect_encoding_raises_encoding_error(write_input_file):
    path = write_input_file("春风山", encoding="gb18030")
    assert read_text(path, "gb18030") == "春风山"
    with pytest.raises(TextEncodingError) as error_info:
        read_text(path, "utf-8")
    assert (error_info.value.path, error_info.value.encoding) == (path, "utf-8")


def test_truncated_xz_file_raises_corrupt_file_error(tmp_path):
    path = tmp_path / "truncated.tsv.xz"
    content = lzma.compress("天山\t地水\n".encode() * 99)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(CorruptFileError) as error_info:
        read_corpus(path, "utf-8")
    assert error_info.value.path == path
