"""Tests of the rule-based couplet checker."""

import contextlib
import itertools

import opencc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED_DIRECTORY, needs_shared

from vent import api
from vent.couplets.checker import check_file
from vent.couplets.corpus import read_corpus
from vent.couplets.errors import CorpusFormatError, MissingSecondLineError

SINGLE_CLAUSE_PAIRS = [
    ("惟楚有材", "于斯为盛"),
    ("宠辱不惊", "去留无意"),
    ("白日依山尽", "黄河入海流"),
    ("欲穷千里目", "更上一层楼"),
    ("两个黄鹂鸣翠柳", "一行白鹭上青天"),
    ("窗含西岭千秋雪", "门泊东吴万里船"),
]
LEVEL_ENDING_PAIRS = [("两岸晓烟杨柳风", "一园春雨杏花红"), ("风急天高猿啸哀", "渚清沙白鸟飞回")]
MULTI_CLAUSE_PAIRS = [
    ("海纳百川，有容乃大", "壁立千仞，无欲则刚"),
    ("风声雨声读书声，声声入耳", "家事国事天下事，事事关心"),
]


def get_rule_positions(result):
    return [(finding.rule, finding.place) for finding in result.findings]


def read_checked_pairs(path):
    return [(result.first, result.second) for _, result in check_file(path, "utf-8", "classical")]


def assert_passing_lines_have_equal_length(result):
    if result.passed:
        assert len(result.first) == len(result.second) > 0


def test_result_has_one_tone_symbol_per_character():
    result = api.check_couplet("江碧鸟逾白", "山青，看a")
    assert (result.first_tones, result.second_tones) == ("平仄仄平仄", "平平，中？")


@pytest.mark.parametrize(
    ("first_line", "second_line", "expected_passed", "expected_findings"),
    [
        ("上联：春风吹绿柳，", "【下联】细雨润红花。", True, []),
        ("春山,绿柳", "碧水，红花", True, []),
        ("细雨润红花", "春山吹绿柳", True, [("ending", 5)]),
        ("春山吹绿柳", "细云润红花", True, [("even tones", 2)]),
        ("旧巷换新样", "老街迎故人", True, []),
        ("池清鱼自跳", "林静鸟初啼", True, []),
        ("此身犹可托", "吾意自能清", True, []),
        ("听窗前之夜雨", "望岭上之春云", True, []),
        ("春山吹绿柳", "细雨吹红花", True, [("shared", 3)]),
        ("春山吹绿柳也", "细雨润红花也", True, []),
        ("客自何方来此地？", "春从昨夜到吾家。", True, []),
        ("“春山”……绿柳！", "碧水，红花", True, []),
        ("後山吹绿柳", "母后赏红花", True, []),
        ("两岸晓烟杨柳风", "一园春雨杏花红", False, [("last tones", 7)]),
        ("春山吹绿风", "细雨润红长", False, [("last tones", 5)]),
        ("春山吹绿看", "细雨润红看", False, [("shared", 5), ("last tones", 5)]),
        ("春山，吹绿柳", "细雨润红花", False, [("punctuation", 3)]),
        ("之山吹绿柳", "细雨之红花", False, [("shared", 3)]),
        ("。", "！", False, [("length", None)]),
        ("春风吹绿柳", "细雨红花", False, [("length", None)]),
        ("春山，绿柳", "细雨润红花", False, [("punctuation", 3)]),
        ("春山山绿柳", "细雨润红花", False, [("repeats", 3)]),
        ("春山吹绿柳", "细雨雨红花", False, [("repeats", 3)]),
        ("紅山吹绿柳", "细雨润红花", False, [("shared", 4)]),
        ("春山吹绿柳", "细雨润红叶", False, [("last tones", 5)]),
    ],
)
def test_findings_report_rule_and_position(
    first_line, second_line, expected_passed, expected_findings
):
    result = api.check_couplet(first_line, second_line)
    assert get_rule_positions(result) == expected_findings
    assert result.passed == expected_passed


def test_line_length_is_unlimited():
    assert api.check_couplet("春山吹绿柳，" * 20, "细雨润红花，" * 20).passed


@pytest.mark.parametrize(
    "template",
    [
        "{}；{}",
        "{}; {}。",
        "{}，{}。",
        "{}。{}。",
        "{} {}",
        "1. {}，{}。",
        "{}\n{}",
        "“{}——{}”",
        "上联：{}下联：{}横批：平安",
        "下联：{1} 上联：{0}",
    ],
)
@pytest.mark.parametrize("pair", [("春山吹绿柳", "细雨润红花"), MULTI_CLAUSE_PAIRS[0]])
def test_single_string_input_is_equivalent_to_separate_lines(template, pair):
    result = api.check_couplet(template.format(*pair))
    assert result == api.check_couplet(*pair)
    assert result.passed


def test_single_string_input_can_have_lines_of_unequal_length():
    result = api.check_couplet("海纳百川，有容乃大；壁立千仞，无欲")
    assert get_rule_positions(result) == [("length", None)]
    assert not result.passed


def test_single_string_input_requires_a_separator():
    with pytest.raises(MissingSecondLineError) as error_info:
        api.check_couplet("春山吹绿柳")
    assert error_info.value.text == "春山吹绿柳"


@pytest.mark.parametrize(
    "pairs",
    [
        SINGLE_CLAUSE_PAIRS,
        SINGLE_CLAUSE_PAIRS[2:3],
        SINGLE_CLAUSE_PAIRS[2:4],
        MULTI_CLAUSE_PAIRS,
        MULTI_CLAUSE_PAIRS[:1],
        LEVEL_ENDING_PAIRS,
    ],
)
@pytest.mark.parametrize(
    "template",
    ["{}，{}\n", "{},{}\n", "{}，{}。\n", "{} {}\n", "{}；{}\n", "{}。\n{}。\n", "{}\n{}\n"],
)
def test_check_file_detects_inline_and_alternating_formats(template, pairs, write_input_file):
    path = write_input_file("".join(template.format(*pair) for pair in pairs))
    assert read_checked_pairs(path) == pairs


@pytest.mark.parametrize("insertion_index", range(4))
@pytest.mark.parametrize("unpaired_line", ["对联作业", "感时花溅泪"])
def test_unpaired_line_does_not_misalign_other_pairs(
    unpaired_line, insertion_index, write_input_file
):
    pairs = SINGLE_CLAUSE_PAIRS[2:5]
    pairs.insert(insertion_index, (unpaired_line, ""))
    lines = [line for line in itertools.chain.from_iterable(pairs) if line]
    assert read_checked_pairs(write_input_file("\n".join(lines))) == pairs


def test_table_row_is_skipped_only_if_all_fields_are_empty(write_input_file):
    path = write_input_file("姓名,上联,下联\n甲,白日依山尽,黄河入海流\n,,\n乙,,\n")
    assert read_checked_pairs(path) == [("白日依山尽", "黄河入海流"), ("", "")]


def test_title_before_table_header_raises_format_error(write_input_file):
    path = write_input_file("三年级作业,,\n姓名,上联,下联\n甲,白日依山尽,黄河入海流\n")
    with pytest.raises(CorpusFormatError) as error_info:
        check_file(path, "utf-8", "classical")
    assert error_info.value.line_number == 1
    assert error_info.value.line_text == "三年级作业,,"


@given(st.text("春山柳花之上下联横批：；，。“” \t\n1.[{", max_size=24))
def test_arbitrary_text_returns_results_or_raises_vent_error(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("check") / "couplets.txt"
    path.write_text(text, encoding="utf-8")
    with contextlib.suppress(api.VentError):
        for _, result in check_file(path, "utf-8", "classical"):
            assert_passing_lines_have_equal_length(result)
    with contextlib.suppress(api.VentError):
        assert_passing_lines_have_equal_length(api.check_couplet(text))


@needs_shared
def test_public_test_split_has_opposed_classical_final_tones():
    corpus = read_corpus(SHARED_DIRECTORY / "couplets/test", "utf-8")
    violation_count = 0
    for result in map(api.check_couplet, corpus.first_lines, corpus.second_lines):
        if any(finding.rule == "last tones" for finding in result.findings):
            violation_count += 1
    assert violation_count < 0.035 * len(corpus)  # With modern tones, the violation rate is 10%.


@needs_shared
@pytest.mark.parametrize("convert_script", [str, opencc.OpenCC("t2s").convert])
def test_primer_pairs_pass_unless_both_lines_end_level(convert_script):
    text = convert_script((SHARED_DIRECTORY / "couplets/primer.tsv").read_text(encoding="utf-8"))
    pairs = [line.split("\t") for line in text.splitlines()]
    assert sum(api.check_couplet(*pair).passed for pair in pairs) >= 0.985 * len(pairs)

    level_characters = itertools.cycle(convert_script("風光生深何涼紅春天來花山"))
    corrupted_results = [
        api.check_couplet(first_line[:-1] + next(level_characters), second_line)
        for first_line, second_line in pairs
    ]
    assert sum(result.passed for result in corrupted_results) <= 0.03 * len(pairs)
