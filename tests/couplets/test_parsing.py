"""Tests of format detection and parsing for single-file corpora."""

import json
import re

import pytest

from vent.couplets.checker import check_file
from vent.couplets.corpus import Corpus, read_corpus
from vent.couplets.errors import (
    AmbiguousFormatError,
    ColumnCountError,
    CorpusFormatError,
    JsonRecordError,
    UnpairedLineError,
)
from vent.couplets.parsing import SUPPORTED_FORMATS_HINT

FIRST_1 = "春风吹绿柳"
SECOND_1 = "细雨润红花"
FIRST_2 = "海纳百川，有容乃大"
SECOND_2 = "壁立千仞，无欲则刚"
PAIRS = [(FIRST_1, SECOND_1), (FIRST_2, SECOND_2)]
JSON_RECORDS = [
    {"id": 1, "下联": SECOND_1, "上联": FIRST_1},
    {"id": 2, "下联": SECOND_2, "上联": FIRST_2, "横批": "四季平安"},
]
SUPPORTED_FILES = {
    "labeled.tsv": f"上联：{FIRST_1}\t下联：{SECOND_1}\n【上联】{FIRST_2}\t【下联】{SECOND_2}\n",
    "swapped.tsv": f"下联：{SECOND_1}\t上联：{FIRST_1}\n出句:{FIRST_2}\t对句:{SECOND_2}\n",
    "header.tsv": (
        f"序号\t下联\t上联\t横批\n1\t{SECOND_1}\t{FIRST_1}\t四季平安\n2\t{SECOND_2}\t{FIRST_2}\t\n"
    ),
    "space.txt": f"{FIRST_1} {SECOND_1}\n{FIRST_2} {SECOND_2}\n",
    "tokenized.txt": (
        f"{' '.join(FIRST_1)}  {' '.join(SECOND_1)}\n{' '.join(FIRST_2)}  {' '.join(SECOND_2)}\n"
    ),
    "semicolon.txt": f"{FIRST_1}；{SECOND_1}。\n{FIRST_2}；{SECOND_2}。\n",
    "inline-labels.txt": (
        f"上联：{FIRST_1} 下联：{SECOND_1} 横批：四季平安\n上联：{FIRST_2}；下联：{SECOND_2}。\n"
    ),
    "alternating.txt": f"{FIRST_1}\r\n{SECOND_1}\r\n{FIRST_2}\r\n{SECOND_2}",
    "tokenized-alternating.txt": "\n".join(
        " ".join(line) for line in (FIRST_1, SECOND_1, FIRST_2, SECOND_2)
    ),
    "paragraphs.txt": f"\n{FIRST_1}，\n{SECOND_1}。\n\n\n{FIRST_2}；\n{SECOND_2}。\n",
    "banners.txt": (
        f"1、上联：{FIRST_1}\n下联：{SECOND_1}\n横批：平安\n"
        f"2、上联：{FIRST_2}\n下联：{SECOND_2}\n横批：有容\n"
    ),
    "header.csv": (
        f'\ufeff"上联","下联","横批"\n{FIRST_1},"{SECOND_1}",四季平安\n{FIRST_2},{SECOND_2},\n'
    ),
    "pandas.csv": f",First Line,Second Line\n0,{FIRST_1},{SECOND_1}\n1,{FIRST_2},{SECOND_2}\n",
    "notes.csv": (
        f'上联内容,下联内容,注\n{FIRST_1},{SECOND_1},"two\n'
        f'lines"\n上联内容,下联内容,注\n{FIRST_2},{SECOND_2},\n'
    ),
    "dashes.txt": f"一、{FIRST_1}——{SECOND_1}\n二、{FIRST_2} ||| {SECOND_2}\n",
    "label-forms.txt": (
        f"上联 {FIRST_1}\n「下联」{SECOND_1}\n**上联**：{FIRST_2}；下联2：{SECOND_2}；横批：平安"
    ),
    "label-cells.tsv": f"上联\t{FIRST_1}\n下联\t{SECOND_1}\n上联\t{FIRST_2}\n下联\t{SECOND_2}\n",
    "sorted-keys.json": json.dumps(
        [{"down_line": second, "up_line": first} for first, second in PAIRS]
    ),
    "arrows.txt": f"[1] {FIRST_1} -> {SECOND_1}\n[2] {FIRST_2}#{SECOND_2}",
    "indented.txt": f"{FIRST_1}\n\t{SECOND_1}\n{FIRST_2}\n\t{SECOND_2}",
    "quoted.tsv": f"问：“{FIRST_1}”\t答：“{SECOND_1}”\n问：“{FIRST_2}”\t答：“{SECOND_2}”",
    "prompted.tsv": f"对联：{FIRST_1}\t{SECOND_1}\n对联：{FIRST_2}\t{SECOND_2}",
    "horizontal-rules.txt": f"{FIRST_1}\n{SECOND_1}\n---\n{FIRST_2}\n{SECOND_2}",
    "authors.csv": (
        "first_author,first,second_author,second\n"
        f"甲,{FIRST_1},乙,{SECOND_1}\n甲,{FIRST_2},乙,{SECOND_2}"
    ),
    "left-right.csv": f"左联,右联\n{SECOND_1},{FIRST_1}\n{SECOND_2},{FIRST_2}",
    "ids.csv": (
        "first_id,second_id,first_line,second_line\n"
        f"1,2,{FIRST_1},{SECOND_1}\n3,4,{FIRST_2},{SECOND_2}"
    ),
    "source.csv": (
        f"source,top_line,bottom_line\n民间,{FIRST_1},{SECOND_1}\n民间,{FIRST_2},{SECOND_2}"
    ),
    "quotes.txt": (
        f"上联：“{FIRST_1}”，下联：“{SECOND_1}”。\n上联：“{FIRST_2}”，下联：“{SECOND_2}”。"
    ),
    "bold.tsv": f"**{FIRST_1}**\t**{SECOND_1}**\n**{FIRST_2}**\t**{SECOND_2}**",
    "suffix-labels-swapped.tsv": (
        f"{SECOND_1}（下联）\t{FIRST_1}（上联）\n{SECOND_2}（下联）\t{FIRST_2}（上联）"
    ),
    "banner-between-lines.txt": (
        f"下联：{SECOND_1}\n横批：平安\n上联：{FIRST_1}\n"
        f"下联：{SECOND_2}\n横批：平安\n上联：{FIRST_2}"
    ),
    "triples.json": json.dumps([[FIRST_1, SECOND_1, "四季平安"], [FIRST_2, SECOND_2, None]]),
    "pairs.json": json.dumps([[FIRST_1, SECOND_1], [FIRST_2, SECOND_2]], indent=2),
    "objects.json": json.dumps(JSON_RECORDS, ensure_ascii=False),
    "objects.jsonl": "\n".join(map(json.dumps, JSON_RECORDS)) + "\n\n",
    "pairs.jsonl": f'["{FIRST_1}", "{SECOND_1}"]\n["{FIRST_2}", "{SECOND_2}"]',
    "wide-space.txt": f"1. {FIRST_1}\u3000{SECOND_1}\n2. {FIRST_2}   {SECOND_2}\n",
    "excel.csv": f"上联;下联\n{FIRST_1};{SECOND_1}\n{FIRST_2};{SECOND_2}\n",
    "lines.csv": f"line1,line2\n{FIRST_1},{SECOND_1}\n{FIRST_2},{SECOND_2}\n",
}
UNSUPPORTED_FILES = {
    "numbered.tsv": f"1\t{FIRST_1}\t{SECOND_1}\n2\t{FIRST_2}\t{SECOND_2}\n",
    "wide-space.txt": f"上联 下联\n1. {FIRST_1}\u3000{SECOND_1}\n2. {FIRST_2}   {SECOND_2}\n",
    "unknown-header.csv": f"a,b\n{FIRST_1},{SECOND_1}\n{FIRST_2},{SECOND_2}\n",
    "headerless.csv": f"{FIRST_1},{SECOND_1}\n{FIRST_2},{SECOND_2}\n",
    "excel.csv": f"春联\n上联;下联\n{FIRST_1};{SECOND_1}\n{FIRST_2};{SECOND_2}\n",
    "table.md": (
        f"| 上联 | 下联 |\n| --- | --- |\n| {FIRST_1} | {SECOND_1} |\n| {FIRST_2} | {SECOND_2} |\n"
    ),
    "columns.txt": (
        f"下联 上联 横批\n{SECOND_1} {FIRST_1} 四季平安\n{SECOND_2} {FIRST_2} 四季平安\n"
    ),
    "titled.json": json.dumps([{"by": "某人", "era": "清代", "text": pair} for pair in PAIRS]),
    "wrapped.txt": (
        f"上联：\n{FIRST_1}\n下联：\n{SECOND_1}\n---\n上联：{FIRST_2}\n下联：{SECOND_2}"
    ).replace("，", "，\n"),
    "numbered-columns.txt": f"序号 上联 下联\n1 {FIRST_1} {SECOND_1}\n2 {FIRST_2} {SECOND_2}",
    "split.json": json.dumps(
        {"columns": ["下联", "上联"], "data": [[SECOND_1, FIRST_1], [SECOND_2, FIRST_2]]}
    ),
    "by-key.json": json.dumps(
        {"上联": {"0": FIRST_1, "1": FIRST_2}, "下联": {"1": SECOND_2, "0": SECOND_1}}
    ),
    "annotated.txt": (
        f"上联：{FIRST_1}，\n（出自民间）\n下联：{SECOND_1}。\n上联：{FIRST_2}\n下联：{SECOND_2}"
    ),
    "indexed.json": json.dumps(dict(enumerate(JSON_RECORDS))),
    "wrapped.json": json.dumps(
        {"version": 1, "data": [{"x": FIRST_1, "y": SECOND_1}, {"x": FIRST_2, "y": SECOND_2}]}
    ),
    "columns.json": json.dumps(
        {"up": {"0": FIRST_1, "1": FIRST_2}, "down": {"0": SECOND_1, "1": SECOND_2}}
    ),
    "mapping.json": json.dumps({FIRST_1: SECOND_1, FIRST_2: SECOND_2}),
}


@pytest.mark.parametrize("file_name", SUPPORTED_FILES)
def test_read_corpus_parses_supported_format(file_name, write_input_file):
    path = write_input_file(SUPPORTED_FILES[file_name], file_name)
    assert read_corpus(path, "utf-8") == Corpus([FIRST_1, FIRST_2], [SECOND_1, SECOND_2])


@pytest.mark.parametrize("file_name", SUPPORTED_FILES)
def test_check_file_parses_supported_format(file_name, write_input_file):
    path = write_input_file(SUPPORTED_FILES[file_name], file_name)
    results = [result for _, result in check_file(path, "utf-8", "classical")]
    assert [(result.first, result.second) for result in results] == PAIRS
    assert all(result.passed for result in results)


@pytest.mark.parametrize("file_name", UNSUPPORTED_FILES)
def test_unsupported_format_reports_location_and_supported_formats(file_name, write_input_file):
    path = write_input_file(UNSUPPORTED_FILES[file_name], file_name)
    with pytest.raises((CorpusFormatError, JsonRecordError)) as error_info:
        read_corpus(path, "utf-8")
    error = error_info.value
    assert error.path == path
    if isinstance(error, JsonRecordError):
        assert error.record_number in (1, 2)
    else:
        assert error.line_number in (1, 2)
    assert SUPPORTED_FORMATS_HINT in str(error)


@pytest.mark.parametrize(
    ("text", "expected_type", "expected_line_number"),
    [
        (f"{FIRST_2}\n{SECOND_2}\n", AmbiguousFormatError, 1),
        ("海纳百川 有容乃大\n壁立千仞 无欲则刚\n\n山高 水长\n日升 月落", AmbiguousFormatError, 1),
        (f"1、{FIRST_1}，{SECOND_1}。\n" * 3 + f"4、{FIRST_1},{SECOND_1}", AmbiguousFormatError, 1),
        (f"{FIRST_1}{SECOND_1}\n" * 16, AmbiguousFormatError, 1),
        (
            f"{FIRST_1}\n{SECOND_1}\n" * 40 + f"{FIRST_1} {SECOND_1}\n" * 16,
            AmbiguousFormatError,
            81,
        ),
        (f"{FIRST_1}\n{FIRST_2}\n{SECOND_2}\n{FIRST_1}\n", UnpairedLineError, 1),
        (f"{FIRST_1}\n{SECOND_1}\n{FIRST_2}\n", UnpairedLineError, 3),
        (f"上联：{FIRST_1}\n上联：{SECOND_1}\n下联：{SECOND_1}", UnpairedLineError, 1),
        (
            f"下联：{SECOND_1}\n\n上联：{FIRST_1}\n下联：{SECOND_1}\n\n上联：{FIRST_1}",
            UnpairedLineError,
            1,
        ),
        (f"{FIRST_1}\t{SECOND_1}\t四季平安\n", ColumnCountError, 1),
        (f"上联,下联\n{FIRST_2},{SECOND_2}\n".replace("，", ","), ColumnCountError, 2),
        (f"{FIRST_1} {SECOND_1}\n" * 2 + f"{FIRST_1}{SECOND_1}", CorpusFormatError, 3),
        (f'[["{FIRST_1}", "{SECOND_1}"],\n["{FIRST_2}" "{SECOND_2}"]]', CorpusFormatError, 2),
        (f"{FIRST_1}\n{SECOND_1}\n" * 99 + f"{SECOND_1}\n{FIRST_1}\n" * 60, CorpusFormatError, 201),
        (f"{FIRST_1}\n{SECOND_1}\n" * 9 + f"{FIRST_1}\t{SECOND_1}\n" * 2, CorpusFormatError, 19),
    ],
    ids=[
        "central-comma",
        "central-space-in-paragraphs",
        "numbered-central-comma",
        "no-separator",
        "inline-pairs-after-alternating-lines",
        "unequal-lengths",
        "odd-line-count",
        "repeated-label",
        "label-alone-in-paragraph",
        "extra-tsv-column",
        "unquoted-csv-comma",
        "missing-separator",
        "invalid-json",
        "reversed-final-tones",
        "tsv-after-alternating-lines",
    ],
)
def test_malformed_file_reports_the_line(
    text, expected_type, expected_line_number, write_input_file
):
    path = write_input_file(text)
    with pytest.raises(CorpusFormatError) as error_info:
        read_corpus(path, "utf-8")
    error = error_info.value
    assert type(error) is expected_type
    assert (error.path, error.line_number) == (path, expected_line_number)
    source_line = text.split("\n")[expected_line_number - 1]
    assert error.line_text == re.sub("^(1、|[上下]联：)", "", source_line)
    assert repr(error.line_text) in str(error)


@pytest.mark.parametrize(
    ("records", "expected_record_number"),
    [
        ([{"x": SECOND_1, "y": FIRST_1}], 1),
        ([[FIRST_1, SECOND_1], {"上联": FIRST_2}], 2),
    ],
)
def test_invalid_json_record_reports_its_number(records, expected_record_number, write_input_file):
    path = write_input_file(json.dumps(records), "corpus.json")
    with pytest.raises(JsonRecordError) as error_info:
        read_corpus(path, "utf-8")
    assert error_info.value.path == path
    assert error_info.value.record_number == expected_record_number


def test_ascii_comma_is_not_a_line_separator_in_two_line_paragraphs(write_input_file):
    paragraph = f"{FIRST_2}\n{SECOND_2}\n\n".replace("，", ",")
    corpus = read_corpus(write_input_file(paragraph * 2), "utf-8")
    assert [len(line) for line in corpus.first_lines] == [9, 9]


def test_quotes_inside_a_field_are_preserved(write_input_file):
    path = write_input_file(f'{FIRST_1}\t{SECOND_1}\n"福"字迎新岁\t"春"联庆丰年\n')
    assert read_corpus(path, "utf-8").first_lines == [FIRST_1, '"福"字迎新岁']
