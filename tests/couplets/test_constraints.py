"""Tests of the validation of lines, pins and heads, and of the strict rule predicate."""

import pytest

from vent.couplets.constraints import LineConstraints, build_head_constraints, satisfies_rules
from vent.couplets.errors import (
    AvoidConflictError,
    InvalidHeadsError,
    LineTooLongError,
    RuleViolationError,
)


@pytest.mark.parametrize(
    ("line", "pin", "expected_rule_number"),
    [
        ("树树，风摇", "晨?", 1),
        ("树树，风摇", "??晨??", 2),
        ("树树，风摇", "，????", 2),
        ("树树，风摇", "花红???", 3),
        ("树树，风摇", "???花花", 3),
        ("树树，风摇", "风????", 4),
        ("風雨", "风?", 4),
    ],
)
def test_invalid_pin_reports_the_violated_rule(line, pin, expected_rule_number):
    with pytest.raises(RuleViolationError) as error_info:
        LineConstraints.from_line(line, pin=pin, avoid="死")
    assert error_info.value.rule_number == expected_rule_number


def test_pinned_character_must_not_be_in_avoid():
    with pytest.raises(AvoidConflictError) as error_info:
        LineConstraints.from_line("树树，风摇", pin="死????", avoid="死")
    assert error_info.value.character == "死"
    assert "`avoid`" in str(error_info.value)  # the Python argument, not the CLI option


def test_ascii_punctuation_in_pin_matches_full_width_punctuation():
    constraints = LineConstraints.from_line("春风，雨", pin="秋?,?")
    assert constraints.fixed_characters == {0: "秋", 2: "，"}


def test_line_length_is_limited():
    with pytest.raises(LineTooLongError) as error_info:
        LineConstraints.from_line("山" * 65)
    assert (error_info.value.length, error_info.value.max_length) == (65, 64)


def test_heads_must_differ_after_simplification():
    with pytest.raises(RuleViolationError) as error_info:
        build_head_constraints("風风", length=7, avoid="")
    assert error_info.value.rule_number == 4


def test_heads_must_have_two_characters():
    with pytest.raises(InvalidHeadsError) as error_info:
        build_head_constraints("春", length=7, avoid="")
    assert error_info.value.heads == "春"


@pytest.mark.parametrize(
    ("second_line", "expected"),
    [
        ("花花，更红", True),
        ("花花，更", False),
        ("花花。更红", False),
        ("花红，更晨", False),
        ("花花，红红", False),
        ("花花，更风", False),
    ],
)
def test_satisfies_rules_detects_each_violation(second_line, expected):
    assert satisfies_rules("树树，风摇", second_line) == expected
