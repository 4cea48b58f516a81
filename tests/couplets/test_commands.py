"""Tests of the `vent couplet` commands: options, output formats and exit statuses."""

import json
import os
import pty
import re

import pytest

from vent import api
from vent.cli.main import vent


def test_check_prints_the_tone_of_each_character(project):
    output_lines = project.run("couplet", "check", "江碧鸟逾白", "山青花欲燃").stdout.splitlines()
    assert output_lines[1].split() == list("江碧鸟逾白")
    assert output_lines[2].split() == list("平仄仄平仄")


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_findings"),
    [
        (["江碧鸟逾白；山青花欲燃"], 0, []),
        (["江碧鸟逾白", "山青花欲燃", "--tones=modern"], 1, [("last tones", 5)]),
        (["春山吹绿柳", "细云润红花"], 0, [("even tones", 2)]),
        (["春风吹绿柳", "细雨红花"], 1, [("length", None)]),
    ],
)
def test_check_exits_with_1_only_for_faults(arguments, expected_status, expected_findings, project):
    result = project.run("couplet", "check", *arguments, "--json", status=expected_status)
    findings = json.loads(result.stdout)["findings"]
    assert [(finding["rule"], finding["place"]) for finding in findings] == expected_findings


def test_check_requires_exactly_one_complete_input(project):
    assert "春山吹绿柳" in project.run_for_stderr("couplet", "check", "春山吹绿柳")
    project.run("couplet", "check", status=2)
    project.run("couplet", "check", "山；水", "--file", "couplets.txt", status=2)


@pytest.mark.parametrize(
    ("template", "expected_line_numbers"),
    [
        ("{}；{}\n", [1, 2, 3, 4]),
        ("{}\t{}\n", [1, 2, 3, 4]),
        ("{} {}\n", [1, 2, 3, 4]),
        ("1. {}，{}。\n", [1, 2, 3, 4]),
        ("{}，{}\n", [1, 2, 3, 4]),
        ("{}\n{}\n\n", [1, 4, 7, 10]),
        ("上联：{}\n下联：{}\n", [1, 3, 5, 7]),
    ],
)
def test_check_file_prints_one_result_per_couplet(template, expected_line_numbers, project):
    second_lines = ["细雨润红花", "细雨红花", "", "细雨润红叶"]
    text = "".join(template.format("春山吹绿柳", second_line) for second_line in second_lines)
    (project / "couplets.txt").write_bytes(text.encode("gb18030"))
    command = ["couplet", "check", "--file", "couplets.txt", "--encoding", "gb18030"]

    rows = [line.split() for line in project.run(*command, status=1).stdout.splitlines()]
    assert [row[0] for row in rows] == [f"{line_number}:" for line_number in expected_line_numbers]
    assert [row[1] for row in rows] == ["pass", "FAIL", "FAIL", "FAIL"]

    rules_by_couplet = []
    for result in json.loads(project.run(*command, "--json", status=1).stdout):
        rules_by_couplet.append([finding["rule"] for finding in result["findings"]])
    assert rules_by_couplet == [[], ["length"], ["length"], ["last tones"]]


def test_check_file_exits_with_0_if_all_couplets_pass(project):
    (project / "couplets.tsv").write_text("春风吹绿柳\t细雨润红花\n", encoding="utf-8")
    (result,) = project.run_json("couplet", "check", "--file", "couplets.tsv")
    assert (result["line"], result["first"], result["second"]) == (1, "春风吹绿柳", "细雨润红花")


def test_check_file_reports_the_line_before_a_table_header(project):
    text = "三年级作业,,\n姓名,上联,下联\n甲,白日依山尽,黄河入海流\n"
    (project / "couplets.csv").write_text(text, encoding="utf-8")
    result = project.run("couplet", "check", "--file", "couplets.csv", status=1)
    assert "三年级作业" in result.stderr
    assert result.stdout == ""


def test_train_reports_file_name_line_number_and_text_of_a_format_error(project):
    text = "春风吹绿柳\n细雨润红花\n海纳百川，有容乃大\n"
    (project / "corpus.txt").write_text(text, encoding="utf-8")
    message = project.run_for_stderr("couplet", "train", "corpus.txt")
    assert re.findall(r"\d+", message) == ["3"]
    for expected_text in ("corpus.txt", "海纳百川，有容乃大", "in.txt", "CSV", "JSON"):
        assert expected_text in message


def test_train_reports_both_file_names_and_line_counts_if_they_differ(project):
    (project / "corpus").mkdir()
    (project / "corpus/in.txt").write_text("天山\n风\n春日\n", encoding="utf-8")
    (project / "corpus/out.txt").write_text("地水\n雨雨\n", encoding="utf-8")
    message = project.run_for_stderr("couplet", "train", "corpus")
    assert re.search(r"corpus/in\.txt\D+3\D+corpus/out\.txt\D+2\b", message)


def test_train_on_two_pairs_reports_unknown_perplexity(project, tiny_model_options):
    text = "春风吹绿柳 细雨润红花\n明月照高楼 清泉流小涧"
    (project / "corpus.txt").write_text(text, encoding="utf-8")
    result = project.run("couplet", "train", "corpus.txt", "--epochs", 1, *tiny_model_options)
    assert "Validation perplexity: unknown" in result.stdout


def test_score_prints_the_metrics(model_project):
    metrics = model_project.run_json("couplet", "score", "test.tsv")
    assert metrics["perplexity"] < 1.5  # A uniform distribution over the targets gives 10.
    assert metrics["obey_rules"] == 1
    assert metrics["bleu_4_low"] < metrics["bleu_4"] < metrics["bleu_4_high"]


def test_write_joins_arguments_and_accepts_traditional_characters(model_project):
    result = model_project.run("couplet", "write", "天 天", "山風", "--tones=modern")
    assert result.stdout == "地地水雨\n"


def test_write_top_prints_distinct_answers_by_descending_score(model_project):
    answers = model_project.run_json("couplet", "write", "天山风", "--top", 6)["answers"]
    assert answers[0]["line"] == "地水雨"
    assert len({answer["line"] for answer in answers}) == 6
    assert answers == sorted(answers, key=lambda answer: -answer["score"])


def test_write_applies_pin_and_avoid(model_project):
    output = model_project.run(
        "couplet", "write", "天山风", "--pin", "晨??", "--avoid", "水"
    ).stdout
    assert output[0] == "晨"
    assert "水" not in output


def test_write_applies_temperature_and_seed(model_project, writer):
    result = model_project.run("couplet", "write", "天山风", "--temperature", 50, "--seed", 1)
    assert result.stdout.strip() == str(writer.write("天山风", temperature=50, seed=1))


def test_write_first_generates_the_first_line(model_project):
    assert model_project.run("couplet", "write", "--first", "下联：地水雨").stdout == "天山风\n"


def test_write_heads_generates_both_lines(model_project):
    result = model_project.run("couplet", "write", "--heads", "春秋", "--length", 4)
    first_line, second_line = result.stdout.split()
    assert (first_line[0], second_line[0], len(first_line)) == ("春", "秋", 4)
    check_result = api.check_couplet(first_line, second_line)
    assert check_result.passed
    assert check_result.first_tones[-1] in "仄中"


@pytest.mark.parametrize(
    ("arguments", "expected_values"),
    [
        (["山" * 65], ["65", "64"]),
        (["--heads", "風风"], ["--heads", "風风"]),
        (["--heads", "春"], ["--heads", "春"]),
    ],
)
def test_write_reports_the_invalid_value(arguments, expected_values, model_project):
    message = model_project.run_for_stderr("couplet", "write", *arguments)
    for expected_value in expected_values:
        assert expected_value in message


@pytest.mark.parametrize(
    "arguments",
    [
        [],  # The interactive prompt requires stdin to be a terminal.
        ["--heads", "春秋", "--first"],
        ["--heads", "春秋", "--pin", "晨"],
        ["天山", "--length", 4],
        ["天山", "--file", "lines.txt"],
    ],
)
def test_write_rejects_invalid_option_combinations(arguments, project):
    project.run("couplet", "write", *arguments, status=2)


@pytest.mark.usefixtures("default_onednn")
def test_write_from_stdin_in_the_c_locale_matches_write_from_a_file(model_project):
    input_text = "\ufeff春风山\r\n\r\n哔哩哔哩\r\n天山\r\n"
    (model_project / "lines.txt").write_bytes(input_text.encode("gb18030"))
    file_command = ["couplet", "write", "--file", "lines.txt"]
    message = model_project.run_for_stderr(*file_command)
    for expected_text in ("lines.txt", "--encoding", "gb18030"):
        assert expected_text in message

    file_output = model_project.run(*file_command, "--encoding", "gb18030").stdout
    first_answer, blank_answer, unknown_token_answer, last_answer = file_output.splitlines()
    assert (first_answer, blank_answer, last_answer) == ("秋雨水", "", "地水")
    assert unknown_token_answer[:2] == unknown_token_answer[2:]
    assert unknown_token_answer[0] != unknown_token_answer[1]

    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    stdout, stderr = model_project.run_process(
        "couplet", "write", "--file", "-", stdin_text=input_text, env=environment
    )
    assert stdout == file_output
    assert all(line.startswith(("Loading", "Writing")) for line in stderr.splitlines())


def test_interactive_prompt_continues_after_invalid_input(model_project, monkeypatch, capsys):
    monkeypatch.chdir(model_project.directory)
    master_fd, slave_fd = pty.openpty()
    with os.fdopen(master_fd, "wb", 0) as master, os.fdopen(slave_fd, encoding="utf-8") as slave:
        master.write(f"天山\n{'山' * 65}\n\n上联：春风\n\x04".encode())
        monkeypatch.setattr("sys.stdin", slave)
        assert not vent(["couplet", "write"], standalone_mode=False)
    stdout, stderr = capsys.readouterr()
    assert stdout.replace("上联>", "").split() == ["地水", "秋雨"]
    (error_line,) = [line for line in stderr.splitlines() if "Error:" in line]
    assert re.findall(r"\d+", error_line) == ["65", "64"]
