"""Decoding constraints: the four strict rules, and the tone scores that rank the answers.

The rules are: (1) equal length, (2) identical punctuation at identical positions, (3) the same
repetition pattern, and (4) no character shared by both lines. The source line is the input line,
and the target line is the generated one.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from vent.couplets import MAX_LINE_LENGTH
from vent.couplets.errors import (
    AvoidConflictError,
    InvalidHeadsError,
    LineTooLongError,
    RuleViolationError,
)
from vent.couplets.text import clean_text, is_punctuation, parse_input_line, simplify_text
from vent.couplets.tones import (
    ALL_TONES,
    LEVEL,
    OBLIQUE,
    UNKNOWN,
    Tone,
    are_final_tones_opposed,
    find_tonal_positions,
    get_tone,
)
from vent.runtime.errors import format_option
from vent.runtime.settings import validate_int

PIN_WILDCARDS = "?？"
PRIVATE_USE_START = 0xE000  # Private Use Area code points fill a placeholder source line
# Modern tones: the weight is added to the score for an opposite tone, and subtracted for an equal.
MODERN_FINAL_WEIGHT = 1.5
MODERN_EVEN_WEIGHT = 0.3
# Classical tones: the penalty if no reading has the opposite tone class.
FINAL_VIOLATION_PENALTY = 12.0
EVEN_VIOLATION_PENALTY = 2.0
# Classical tones: the penalty if only a secondary reading has the opposite tone class.
FINAL_SECONDARY_PENALTY = 1.0
EVEN_SECONDARY_PENALTY = 0.3


@dataclass(frozen=True)
class LineConstraints:
    """The constraints on the target line for one source line. Positions are 0-based."""

    source_line: str
    fixed_characters: dict[int, str]  # punctuation and pinned characters, keyed by position
    repeat_positions: dict[int, int]  # maps a repeat's position to that of its first occurrence
    banned_characters: frozenset[str]  # excluded at all free positions
    is_first_line: bool = False  # True if the target is the first line of the couplet
    source_tones: dict[int, Tone] = field(default_factory=dict)  # for a placeholder source line

    @classmethod
    def from_line(
        cls, line: str, pin: str = "", avoid: str = "", *, is_first_line: bool = False
    ) -> "LineConstraints":
        """Validate `line`, `pin` and `avoid`, and derive the constraints from them."""
        input_name = "second line" if is_first_line else "first line"
        source_line = parse_input_line(line, input_name)
        if len(source_line) > MAX_LINE_LENGTH:
            raise LineTooLongError(
                f"The {input_name} has {len(source_line)} characters; the maximum is "
                f"{MAX_LINE_LENGTH}.",
                length=len(source_line),
                max_length=MAX_LINE_LENGTH,
            )
        pin = "".join(clean_text(pin).split())
        avoid = "".join(clean_text(avoid).split())
        pin_mapping = _parse_pin(source_line, pin, avoid) if pin else {}

        fixed_characters = {}
        repeat_positions = {}
        for position, character in enumerate(source_line):
            if is_punctuation(character):
                fixed_characters[position] = character
            elif character in pin_mapping:
                fixed_characters[position] = pin_mapping[character]
            elif source_line.index(character) < position:
                repeat_positions[position] = source_line.index(character)
        banned_characters = frozenset({*source_line, *avoid, *pin_mapping.values()})
        return cls(
            source_line, fixed_characters, repeat_positions, banned_characters, is_first_line
        )

    @property
    def free_position_count(self) -> int:
        """The number of positions that are neither fixed nor repeats."""
        return len(self.source_line) - len(self.fixed_characters) - len(self.repeat_positions)


def build_head_constraints(
    heads: str, length: int, avoid: str
) -> tuple[list[LineConstraints], str]:
    """Return the constraints for a first line that starts with `heads[0]`, and `heads[1]`.

    The line ends in an oblique tone, and the tones at its even positions alternate. The list has
    one element for each of the two alternation patterns.
    """
    heads_option = format_option("--heads")
    heads = parse_input_line(heads, f"value of {heads_option}")
    length = validate_int("length", length, 2, MAX_LINE_LENGTH)
    if len(heads) != 2 or any(map(is_punctuation, heads)):
        raise InvalidHeadsError(
            f"{heads_option} must be 2 non-punctuation characters, one per line; got {heads!r}.",
            heads=heads,
        )
    first_head = heads[0]
    second_head = heads[1]
    if simplify_text(first_head) == simplify_text(second_head):
        raise RuleViolationError(
            f"{heads_option} {heads!r} violates rule 4: the lines must not share a character.",
            rule_number=4,
        )
    for head in heads:
        if head in avoid:
            raise AvoidConflictError(
                f"{head!r} is in both {heads_option} and {format_option('--avoid')}.",
                character=head,
            )

    placeholder_line = "".join(chr(PRIVATE_USE_START + position) for position in range(length))
    pin = first_head.ljust(length, "?")
    base_constraints = LineConstraints.from_line(
        placeholder_line, pin, avoid + second_head, is_first_line=True
    )
    _, even_positions = find_tonal_positions(placeholder_line)
    constraints_by_pattern = []
    for initial_class in (LEVEL, OBLIQUE):
        source_tones = {length - 1: Tone(LEVEL)}
        tone_class = initial_class
        for position in even_positions:
            source_tones[position] = Tone(tone_class)
            tone_class = -tone_class
        constraints_by_pattern.append(replace(base_constraints, source_tones=source_tones))
    return constraints_by_pattern, second_head


def satisfies_rules(first_line: str, second_line: str) -> bool:
    """Return whether the lines satisfy the four strict rules, independently of the search."""
    if len(first_line) != len(second_line):
        return False
    simplified_first = simplify_text(first_line)
    simplified_second = simplify_text(second_line)
    character_pairs = zip(first_line, second_line, strict=True)
    for position, (first_character, second_character) in enumerate(character_pairs):
        if is_punctuation(first_character) or is_punctuation(second_character):
            if simplified_first[position] != simplified_second[position]:
                return False
            continue
        if first_line.index(first_character) != second_line.index(second_character):
            return False
        if second_character in first_line or simplified_second[position] in simplified_first:
            return False
    return True


def compute_tone_scores(constraints: LineConstraints, tone_system: str) -> np.ndarray:
    """Return the additive score of each tone at each position, as `(positions, len(ALL_TONES))`."""
    source_line = constraints.source_line
    tone_scores = np.zeros((len(source_line), len(ALL_TONES)), np.float32)
    final_position, even_positions = find_tonal_positions(source_line)
    if final_position is None:
        return tone_scores
    for position in [*even_positions, final_position]:
        is_final = position == final_position
        source_tone = constraints.source_tones.get(position)
        if source_tone is None:
            source_tone = get_tone(source_line[position], tone_system)
        if tone_system == "modern" and not constraints.source_tones:
            weight = MODERN_FINAL_WEIGHT if is_final else MODERN_EVEN_WEIGHT
            tone_scores[position] = [
                -weight * source_tone.primary_class * tone.primary_class for tone in ALL_TONES
            ]
        elif source_tone.primary_class != UNKNOWN:
            if is_final:
                penalties = [
                    _compute_final_penalty(source_tone, tone, constraints.is_first_line)
                    for tone in ALL_TONES
                ]
            else:
                penalties = [_compute_even_penalty(source_tone, tone) for tone in ALL_TONES]
            # A repeated character is selected at its first occurrence, so penalize that position.
            selection_position = constraints.repeat_positions.get(position, position)
            tone_scores[selection_position] -= penalties
    return tone_scores


def _compute_even_penalty(source_tone: Tone, target_tone: Tone) -> float:
    """Return the classical penalty for `target_tone` at an even position."""
    if target_tone.primary_class == -source_tone.primary_class:
        return 0
    if target_tone.is_opposite(source_tone):
        return EVEN_SECONDARY_PENALTY
    return EVEN_VIOLATION_PENALTY


def _compute_final_penalty(source_tone: Tone, target_tone: Tone, is_first_line: bool) -> float:
    """Return the classical penalty for `target_tone` at the final position."""
    if is_first_line:
        is_allowed = are_final_tones_opposed(target_tone, source_tone)
    else:
        is_allowed = are_final_tones_opposed(source_tone, target_tone)
    if not is_allowed:
        return FINAL_VIOLATION_PENALTY
    if source_tone.is_ambiguous:
        # Prefer the conventional order: the first line ends oblique and the second ends level.
        preferred_class = OBLIQUE if is_first_line else LEVEL
    else:
        preferred_class = -source_tone.primary_class
    return 0 if target_tone.primary_class == preferred_class else FINAL_SECONDARY_PENALTY


def _parse_pin(source_line: str, pin: str, avoid: str) -> dict[str, str]:
    """Validate `pin`, and return a mapping from source characters to pinned target characters."""
    if len(pin) != len(source_line):
        raise RuleViolationError(
            f"The pin violates rule 1 (equal length): it has {len(pin)} characters; expected "
            f"{len(source_line)}, as in the input line. Use ? for each unconstrained position.",
            rule_number=1,
        )
    simplified_source = simplify_text(source_line)
    pin_mapping: dict[str, str] = {}
    character_pairs = zip(source_line, pin, strict=True)
    for index, (source_character, pin_character) in enumerate(character_pairs):
        if pin_character in PIN_WILDCARDS:
            continue
        simplified_character = simplify_text(pin_character)
        is_source_punctuation = is_punctuation(source_character)
        if is_source_punctuation and simplified_character == simplify_text(source_character):
            continue
        message_prefix = f"Pin character {pin_character!r} at position {index + 1}"
        if is_source_punctuation or is_punctuation(pin_character):
            raise RuleViolationError(
                f"{message_prefix} violates rule 2 (identical punctuation): the input line has "
                f"{source_character!r} at that position.",
                rule_number=2,
            )
        if (
            simplified_character in simplified_source
            or pin_character in source_line + simplified_source
        ):
            raise RuleViolationError(
                f"{message_prefix} violates rule 4 (no shared character): it occurs in the input "
                "line.",
                rule_number=4,
            )
        if source_character in pin_mapping:
            is_consistent = pin_mapping[source_character] == pin_character
        else:
            is_consistent = pin_character not in pin_mapping.values()
        if not is_consistent:
            raise RuleViolationError(
                f"{message_prefix} violates rule 3 (same repetition pattern): characters must "
                "repeat at the same positions as in the input line.",
                rule_number=3,
            )
        if pin_character in avoid:
            raise AvoidConflictError(
                f"{message_prefix} is also in {format_option('--avoid')}.", character=pin_character
            )
        pin_mapping[source_character] = pin_character
    return pin_mapping
