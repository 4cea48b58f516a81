"""The rule-based couplet checker. It uses no model, and is less strict than `constraints`."""

import functools
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from vent.couplets.errors import EmptyCorpusError, MissingSecondLineError
from vent.couplets.parsing import parse_pairs, split_couplet
from vent.couplets.text import (
    get_script_converter,
    is_punctuation,
    normalize_pairs,
    parse_input_line,
    read_text,
    simplify_text,
)
from vent.couplets.tones import (
    LEVEL,
    OBLIQUE,
    TONE_SYSTEMS,
    are_final_tones_opposed,
    find_tonal_positions,
    get_tone,
)
from vent.runtime.display import Displayable, DisplayElement, TextTable
from vent.runtime.settings import get_choice

PARTICLES = frozenset("之乎者也矣焉哉兮而以于其乃则且与所耶欤耳尔的了")  # 虚字, in simplified form
_QUOTE_AND_BRACKET_CATEGORIES = ("Ps", "Pe", "Pi", "Pf")  # Unicode general categories
MAX_TABLE_COLUMNS = 18  # characters per table row, for a terminal width of 80


@dataclass(frozen=True)
class Finding:
    """A rule violation or a warning. The field names are keys of the JSON output."""

    rule: str  # "length", "punctuation", "repeats", "shared", "last tones", "even tones", "ending"
    place: int | None  # 1-based character position; None if the finding applies to the whole line
    text: str
    is_fault: bool = True  # False for a warning, which does not fail the check

    def __str__(self) -> str:
        severity = "Fault" if self.is_fault else "Advice"
        return f"{severity}: {self.text}"


@dataclass(frozen=True)
class CheckResult(Displayable):
    """The result of checking one couplet. The field names are keys of the JSON output.

    `first_tones` and `second_tones` have one symbol per character: 平 (level), 仄 (oblique),
    中 (ambiguous) or ？ (unknown). Punctuation is copied unchanged.
    """

    first: str
    second: str
    first_tones: str
    second_tones: str
    findings: list[Finding]
    passed: bool  # True if no finding has `is_fault` set

    def get_display_elements(self) -> list[DisplayElement]:
        lines = (self.first, self.first_tones, self.second, self.second_tones)
        columns = [
            (str(column_number), *symbols)
            for column_number, symbols in enumerate(zip_longest(*lines, fillvalue=""), 1)
        ]
        blocks: list[DisplayElement] = []
        for start_index in range(0, len(columns), MAX_TABLE_COLUMNS):
            table_columns = columns[start_index : start_index + MAX_TABLE_COLUMNS]
            header, *rows = zip(*table_columns, strict=True)
            blocks.append(TextTable(header, rows))
        blocks.extend(str(finding) for finding in self.findings)
        if self.passed:
            blocks.append("It keeps the rules, and its last tones are opposed.")
        return blocks

    def format_summary(self) -> str:
        """Return the pass/fail status, the couplet and the findings as a single line."""
        status = "pass" if self.passed else "FAIL"
        return " ".join([status, f"{self.first}；{self.second}", *map(str, self.findings)])


def check_couplet(
    first: str, second: str | None = None, *, tones: str = "classical"
) -> CheckResult:
    """Return the tones of both lines, and each rule violation with its position.

    Args:
        first: The first line (上联), or the complete couplet in a format such as 上联；下联.
        second: The second line (下联).
        tones: The tone system, "classical" or "modern".

    Example:
        api.check_couplet("江碧鸟逾白", "山青花欲燃").passed
    """
    get_choice(dict.fromkeys(TONE_SYSTEMS), tones, "tones")
    if second is None:
        couplet_text = first
        first, second = split_couplet(couplet_text)
        if not second:
            raise MissingSecondLineError(
                f"Expected two lines separated by a semicolon or a space; got {couplet_text!r}.",
                text=couplet_text,
            )
    # Called only for validation: these raise a VentError for an empty line or invalid UTF-8.
    parse_input_line(first, "first line")
    parse_input_line(second, "second line")
    first_lines, second_lines = normalize_pairs([first], [second])
    return _check_pair(first_lines[0], second_lines[0], tones)


def check_file(path: Path, encoding: str, tone_system: str) -> list[tuple[int, CheckResult]]:
    """Return `(line_number, result)` for each couplet in the file at `path`."""
    pairs = parse_pairs(read_text(path, encoding), path, strict=False)
    if not pairs:
        raise EmptyCorpusError(f"{path} contains no couplets.", path=path)
    first_lines, second_lines = normalize_pairs(
        [pair.first_line for pair in pairs], [pair.second_line for pair in pairs]
    )
    return [
        (pair.line_number, _check_pair(first_line, second_line, tone_system))
        for pair, first_line, second_line in zip(pairs, first_lines, second_lines, strict=True)
    ]


def _check_pair(first_line: str, second_line: str, tone_system: str) -> CheckResult:
    first_line = _normalize_punctuation(first_line)
    second_line = _normalize_punctuation(second_line)
    findings = list(_check_structure(first_line, second_line))
    if not findings:  # The remaining checks require lines that are aligned by position.
        findings.extend(_check_characters(first_line, second_line))
        findings.extend(_check_tones(first_line, second_line, tone_system))
    return CheckResult(
        first=first_line,
        second=second_line,
        first_tones=_format_tones(first_line, tone_system),
        second_tones=_format_tones(second_line, tone_system),
        findings=findings,
        passed=not any(finding.is_fault for finding in findings),
    )


def _format_tones(line: str, tone_system: str) -> str:
    """Replace each non-punctuation character of `line` with its tone symbol."""
    return "".join(
        character if is_punctuation(character) else str(get_tone(character, tone_system))
        for character in line
    )


def _normalize_punctuation(line: str) -> str:
    """Remove quotes, brackets, and leading, trailing and consecutive punctuation from `line`."""
    normalized_line = ""
    for character in line:
        if not is_punctuation(character):
            normalized_line += character
            continue
        if character in "\"'·" or unicodedata.category(character) in _QUOTE_AND_BRACKET_CATEGORIES:
            continue
        if normalized_line and not is_punctuation(normalized_line[-1]):
            normalized_line += character
    if normalized_line and is_punctuation(normalized_line[-1]):
        return normalized_line[:-1]
    return normalized_line


def _check_structure(first_line: str, second_line: str) -> Iterator[Finding]:
    """Yield a finding if the lines differ in length (rule 1) or punctuation positions (rule 2)."""
    first_punctuation_mask = [is_punctuation(character) for character in first_line]
    second_punctuation_mask = [is_punctuation(character) for character in second_line]
    first_length = first_punctuation_mask.count(False)
    second_length = second_punctuation_mask.count(False)
    if not first_line or (first_length != second_length and len(first_line) != len(second_line)):
        message = (
            f"rule 1, the same length: the first line has {first_length} characters, and the "
            f"second {second_length}."
        )
        yield Finding("length", None, message)
    elif first_punctuation_mask != second_punctuation_mask:
        index = 0
        while first_punctuation_mask[index] == second_punctuation_mask[index]:
            index += 1
        position = index + 1
        message = f"position {position} breaks rule 2, the same pauses: only one line pauses there."
        yield Finding("punctuation", position, message)


def _check_characters(first_line: str, second_line: str) -> Iterator[Finding]:
    """Yield findings for unequal repetition patterns (rule 3) and shared characters (rule 4)."""
    traditional_first = "".join(map(_to_traditional, first_line))
    traditional_second = "".join(map(_to_traditional, second_line))
    character_pairs = zip(traditional_first, traditional_second, strict=True)
    for index, (first_character, second_character) in enumerate(character_pairs):
        if is_punctuation(first_character):
            continue
        position = index + 1
        original_character = second_line[index]
        first_occurrence_index = traditional_first.index(first_character)
        second_occurrence_index = traditional_second.index(second_character)
        if first_occurrence_index != second_occurrence_index:
            if first_occurrence_index < second_occurrence_index:
                repeated_character = first_line[index]
            else:
                repeated_character = original_character
            message = (
                f"position {position} breaks rule 3, the same repeats: only one line repeats "
                f"{repeated_character}."
            )
            yield Finding("repeats", position, message)
        if first_character == second_character:
            if simplify_text(original_character) not in PARTICLES:
                message = (
                    f"at position {position} {original_character} faces itself, which is usual "
                    "only for a particle."
                )
                yield Finding("shared", position, message, is_fault=False)
        elif second_character in traditional_first:
            message = (
                f"position {position} breaks rule 4, no shared character: {original_character} "
                "is in both lines."
            )
            yield Finding("shared", position, message)


def _check_tones(first_line: str, second_line: str, tone_system: str) -> Iterator[Finding]:
    """Yield findings for the tones at the even positions and at the final position."""
    # Trailing particles that both lines share are excluded when locating the final position.
    while (
        len(first_line) > 1
        and first_line[-1] == second_line[-1]
        and simplify_text(first_line[-1]) in PARTICLES
    ):
        first_line = first_line[:-1]
        second_line = second_line[:-1]
    final_index, even_indices = find_tonal_positions(first_line)
    if final_index is None:
        return
    for index in [*even_indices, final_index]:
        position = index + 1
        first_tone = get_tone(first_line[index], tone_system)
        second_tone = get_tone(second_line[index], tone_system)
        is_same_character = first_line[index] == second_line[index]
        is_same_class = first_tone.primary_class == second_tone.primary_class
        detail = f"{first_line[index]} ({first_tone}) faces {second_line[index]} ({second_tone})"
        if index != final_index:
            if not is_same_character and not first_tone.is_opposite(second_tone):
                message = f"at position {position} the even tones are not opposed: {detail}."
                yield Finding("even tones", position, message, is_fault=False)
        elif is_same_character or not are_final_tones_opposed(first_tone, second_tone):
            if is_same_class and first_tone.primary_class == LEVEL:
                detail += ", so both end level"
            elif is_same_class and first_tone.primary_class == OBLIQUE:
                detail += ", so both end oblique"
            message = f"at position {position} the last tones are not opposed: {detail}."
            yield Finding("last tones", position, message)
        elif is_same_class:
            message = f"{detail}, which are opposed only if one has a less usual reading."
            yield Finding("ending", position, message, is_fault=False)
        elif first_tone.primary_class == LEVEL:
            message = f"{detail}, but by custom the first line ends oblique. Are the lines swapped?"
            yield Finding("ending", position, message, is_fault=False)


@functools.cache
def _to_traditional(character: str) -> str:
    """Return the traditional form of `character`, so that 红 and 紅 compare equal.

    Characters encodable in Big5 are returned unchanged, so 后 and 後 remain distinct.
    """
    if character.encode("big5", errors="ignore"):
        return character
    return get_script_converter("s2t").convert(character)[:1] or character
