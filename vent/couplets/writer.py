"""The public generation interface. Keras is imported after argument validation."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vent.couplets import MAX_BEAM_WIDTH
from vent.couplets.beam_search import Answer
from vent.couplets.constraints import LineConstraints, build_head_constraints
from vent.couplets.store import SavedModel
from vent.couplets.text import clean_text, read_text
from vent.couplets.tones import TONE_SYSTEMS
from vent.runtime.display import Displayable, DisplayElement, TextTable
from vent.runtime.errors import (
    ArgumentError,
    DataError,
    RunError,
    VentError,
    format_command,
    format_option,
)
from vent.runtime.settings import get_choice, validate_int

if TYPE_CHECKING:
    from vent.couplets.decoder import Decoder

MIN_FIRST_LINE_CANDIDATES = 8  # first lines that `write_heads` generates per tone pattern


class AnswerList(list[Answer], Displayable):
    """Answers in descending score order. `str()` returns the line with the highest score."""

    def __init__(self, source_line: str, answers: list[Answer]) -> None:
        super().__init__(answers)
        self.source_line = source_line  # the normalized input line; "" for a blank input

    def __str__(self) -> str:
        return self[0].line if self else ""

    def get_display_elements(self) -> list[DisplayElement]:
        rows = [[answer.line, f"{answer.score:.1f}"] for answer in self]
        return [TextTable([self.source_line, "score"], rows)]


@dataclass(frozen=True)
class Couplet:
    """A generated couplet. The field names are keys of the JSON output."""

    first: str
    second: str
    score: float


class CoupletList(list[Couplet], Displayable):
    """Couplets in descending score order. `str()` returns both lines of the first element."""

    def __str__(self) -> str:
        return f"{self[0].first}\n{self[0].second}"

    def get_display_elements(self) -> list[DisplayElement]:
        rows = [[couplet.first, couplet.second, f"{couplet.score:.1f}"] for couplet in self]
        return [TextTable(["first line", "second line", "score"], rows)]


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """The validated decoding keyword arguments of `CoupletWriter.write`, which documents them."""

    top: int = 1
    beam: int | None = None
    temperature: float = 0
    seed: int | None = None
    tones: str = "classical"

    def __post_init__(self) -> None:
        validate_int("top", self.top, 1, MAX_BEAM_WIDTH)
        if self.beam is not None:
            validate_int("beam", self.beam, 1, MAX_BEAM_WIDTH)
        validate_int("seed", self.seed or 0, 0, 2**64)
        get_choice(dict.fromkeys(TONE_SYSTEMS), self.tones, "tones")
        if not 0 <= self.temperature < math.inf:
            raise ArgumentError(
                f"temperature must be finite and non-negative; got {self.temperature}.",
                argument="temperature",
            )


class CoupletWriter:
    """Generates couplet lines with a stored model. The weights are loaded once, on first use."""

    def __init__(self, model: SavedModel) -> None:
        self.model = model

    def __repr__(self) -> str:
        return f"<CoupletWriter of {self.model.name}>"

    @functools.cached_property
    def decoder(self) -> "Decoder":
        from vent.couplets.decoder import Decoder

        return Decoder(self.model)

    def write(
        self,
        line: str,
        *,
        first: bool = False,
        pin: str = "",
        avoid: str = "",
        **decoding_options: Any,
    ) -> AnswerList:
        """Return answers to `line` that satisfy the four strict rules, by descending score.

        Args:
            line: The first line, or the second line if `first` is True.
            first: If True, generate the first line instead of the second.
            pin: The required character at each position, with ? for unconstrained positions.
            avoid: Characters to exclude from the answers.
            top: The number of answers to return. Defaults to 1.
            beam: The beam width; 1 is greedy search.
            temperature: If positive, such as 0.8, sample the answers instead of using beam search.
            seed: The random seed for sampling.
            tones: The tone system, "classical" (default) or "modern".

        Example:
            print(api.couplet_writer().write("晚风摇树树还挺"))
        """
        constraints = LineConstraints.from_line(line, pin, avoid, is_first_line=first)
        return self.generate_answers([constraints], DecodingOptions(**decoding_options))[0]

    def write_many(
        self,
        lines: Sequence[str] | Path,
        *,
        first: bool = False,
        pin: str = "",
        avoid: str = "",
        encoding: str = "utf-8",
        **decoding_options: Any,
    ) -> list[AnswerList]:
        """Apply `write` to each line of a list or of a file `Path`. A blank line has no answers.

        Example:
            results = api.couplet_writer().write_many(["春风吹绿柳", "明月照高楼"])
            [str(answers) for answers in results]
        """
        build_constraints = functools.partial(
            LineConstraints.from_line, pin=pin, avoid=avoid, is_first_line=first
        )
        line_constraints = _read_line_constraints(lines, encoding, build_constraints)
        return self.generate_answers(line_constraints, DecodingOptions(**decoding_options))

    def write_heads(
        self, heads: str, *, length: int = 7, avoid: str = "", **decoding_options: Any
    ) -> CoupletList:
        """Return couplets whose lines have `length` characters and start with those of `heads`.

        See `write` for the other arguments.

        Example:
            print(api.couplet_writer().write_heads("春福", length=5))
        """
        first_constraints, second_head = build_head_constraints(heads, length, avoid)
        options = DecodingOptions(**decoding_options)
        first_line_options = replace(options, top=max(MIN_FIRST_LINE_CANDIDATES, options.top))
        score_by_first_line = {}
        for answers in self.generate_answers(first_constraints, first_line_options):
            for answer in answers:
                score_by_first_line[answer.line] = answer.score

        pin = second_head.ljust(length, "?")
        second_constraints = [
            LineConstraints.from_line(first_line, pin, avoid) for first_line in score_by_first_line
        ]
        couplets = []
        for answers in self.generate_answers(second_constraints, options):
            total_score = score_by_first_line[answers.source_line] + answers[0].score
            couplets.append(Couplet(answers.source_line, answers[0].line, total_score))

        # Deduplicate by second line. In ascending order, higher scores overwrite lower scores.
        couplets.sort(key=lambda couplet: couplet.score)
        couplet_by_second_line = {couplet.second: couplet for couplet in couplets}
        couplets = sorted(couplet_by_second_line.values(), key=lambda couplet: -couplet.score)
        return CoupletList(couplets[: options.top])

    def resolve_beam_width(self, options: DecodingOptions) -> int:
        """Return `options.beam` or the model's default, raised to at least `options.top`."""
        return max(options.beam or self.model.default_beam_width, options.top)

    def generate_answers(
        self, line_constraints: Sequence[LineConstraints | None], options: DecodingOptions
    ) -> list[AnswerList]:
        """Return an `AnswerList` for each element of `line_constraints`; it is empty for None."""
        batch = [constraints for constraints in line_constraints if constraints is not None]
        has_first_line_target = any(constraints.is_first_line for constraints in batch)
        if has_first_line_target and self.model.record.recipe.first_lines == 0:
            raise RunError(
                f"Model {self.model.name} has first_lines=0 and generates only second lines. "
                f"{format_option('--first')} and {format_option('--heads')} need a new training "
                f"run: use {format_command('couplet train')} with preset small or large.",
                run_name=self.model.name,
            )
        beam_width = self.resolve_beam_width(options)
        batch_answers = self.decoder.generate_answers(
            batch, beam_width, options.tones, options.temperature, options.seed
        )
        answers_iterator = iter(batch_answers)
        answer_lists = []
        for constraints in line_constraints:
            if constraints is None:
                answer_lists.append(AnswerList("", []))
            else:
                top_answers = next(answers_iterator)[: options.top]
                answer_lists.append(AnswerList(constraints.source_line, top_answers))
        return answer_lists


def _read_line_constraints(
    source: Sequence[str] | Path, encoding: str, build_constraints: Callable[[str], LineConstraints]
) -> list[LineConstraints | None]:
    """Return the constraints for each line of `source`, with None for each blank line."""
    if isinstance(source, str):
        raise ArgumentError(
            "`lines` must be a list of strings or a pathlib.Path; got a str.", argument="lines"
        )
    if isinstance(source, Path):
        source_name = str(source)
        lines = read_text(source, encoding).removesuffix("\n").split("\n")
    else:
        source_name = "the input list"
        lines = list(source)
    line_constraints = []
    for line_number, line in enumerate(lines, 1):
        location = f"Line {line_number} of {source_name}"
        if "\t" in line.strip():
            raise DataError(
                f"{location} contains a tab; expected a single line, not a pair.",
                source=source_name,
            )
        is_blank = not clean_text(line).strip()
        try:
            line_constraints.append(None if is_blank else build_constraints(line))
        except VentError as error:
            raise error.with_context(f"{location}:") from None
    if all(constraints is None for constraints in line_constraints):
        raise DataError(
            f"Expected at least one non-blank line in {source_name}.", source=source_name
        )
    return line_constraints
