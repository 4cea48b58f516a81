"""Text file decoding and line normalization: whitespace, script, labels and punctuation."""

import functools
import gzip
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from vent.couplets.errors import CorruptFileError, TextEncodingError
from vent.runtime.errors import ArgumentError, DataError, format_option

LIST_NUMBER_PATTERN = r"[(（\[]?(?:\d+|[一二三四五六七八九十百]+)[.、．)）\]]"
_LABEL_PREFIX = r"[【\[(（〖「〔《<‹*]"
_LABEL_SUFFIX = r"[】\])）〗」〕》>›*:：∶︰]"
# A two-character label must be followed by punctuation or whitespace. A one-character label must
# be followed by _LABEL_SUFFIX.
_LABEL_PATTERN = (
    rf"{_LABEL_PREFIX}*(?:(?P<first>[上出][联聯句对對]|右[联聯]|[上出问問](?={_LABEL_SUFFIX}))"
    rf"|(?P<second>下[联聯句对對]|[对對][句联聯]|左[联聯]|[下对對答](?={_LABEL_SUFFIX}))"
    r"|(?P<banner>[横橫][批披联聯]))"
    rf"(?:\d+|[一二三四五六七八九十])?(?:{_LABEL_SUFFIX}|[；— \t\u3000])+"
)
LEADING_LABEL_REGEX = re.compile(
    rf"^[ \u3000\ufeff]*(?:(?:{LIST_NUMBER_PATTERN}|\d+) *)?{_LABEL_PATTERN}"
)
# Directly after a Chinese character, only unambiguous labels such as 下联： and 横批： match.
INLINE_LABEL_REGEX = re.compile(
    rf"(?:(?<![\u3400-\u9fff])|(?=.?[上下横橫][联聯批][:：】])){_LABEL_PATTERN}"
)
# A match counts as a label only if it is identical in all first lines or in all second lines.
_COMMON_LABEL_REGEXES = (
    re.compile(r"^(?:[上下][联聯][是为為]?[:：，,\-－]?|[^“]{1,4}[:：]|[\-－])"),
    re.compile(r"[(（][上下][联聯][)）]$"),
)
# These match the `second` group of _LABEL_PATTERN, but can also label a complete couplet.
_AMBIGUOUS_LABELS = ("对联", "對聯")
_ENCLOSING_DELIMITERS = (("“", "”"), ("**", "**"), ("|", "|"))
_SENTENCE_TERMINATORS = frozenset("。.！!？?")
_VARIATION_SELECTOR_REGEX = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_FULL_WIDTH_TRANSLATION = str.maketrans(",.;:!?()", "，。；：！？（）")
_OPENERS_BY_SUFFIX: dict[str, Callable[..., TextIO]] = {".gz": gzip.open, ".xz": lzma.open}


@functools.cache
def get_script_converter(conversion: str) -> Any:
    """Return OpenCC's converter for `conversion`, such as "t2s"."""
    import opencc  # `vent.api` must load without the couplets' libraries.

    return opencc.OpenCC(conversion)


def read_text(path: Path, encoding: str) -> str:
    """Return the decoded content of a plain, .gz or .xz file, or of stdin if `path` is `-`."""
    is_stdin = str(path) == "-"
    source_name = "Standard input" if is_stdin else str(path)
    source = sys.stdin.fileno() if is_stdin else path
    open_file = _OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)
    try:
        with open_file(source, "rt", encoding=encoding) as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeError:
        raise TextEncodingError(
            f"{source_name} cannot be decoded as {encoding}. "
            f"Set {format_option('--encoding')} to its encoding, such as gb18030 or utf-16.",
            path=path,
            encoding=encoding,
        ) from None
    except LookupError:
        raise ArgumentError(
            f"Unknown encoding {encoding!r}; expected a codec name such as utf-8 or gb18030.",
            argument="encoding",
        ) from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error):
        raise CorruptFileError(
            f"{source_name} is truncated or corrupt. Replace it with an intact copy.", path=path
        ) from None
    except OSError as error:
        raise DataError(
            f"Cannot read {source_name}: {error.strerror}.", source=source_name
        ) from None


def clean_text(text: str) -> str:
    """Return `text` in NFC form without whitespace or invisible characters, except newlines."""
    for character in set(text) - {"\n"}:
        is_control = unicodedata.category(character) in ("Cc", "Cf")
        if is_control or character.isspace() or _VARIATION_SELECTOR_REGEX.match(character):
            text = text.replace(character, "")
    return unicodedata.normalize("NFC", text)


def clean_lines(lines: list[str]) -> list[str]:
    """Apply `clean_text` to all `lines` in a single pass, removing embedded newlines."""
    joined_text = "\n".join(line.replace("\n", "") for line in lines)
    return clean_text(joined_text).split("\n")


def parse_input_line(text: str, input_name: str) -> str:
    """Return `text` without its label and whitespace.

    Raises a `VentError` that mentions `input_name` if the result is empty or has surrogates.
    """
    line = LEADING_LABEL_REGEX.sub("", text)
    line = clean_text(line).replace("\n", "")
    line = LEADING_LABEL_REGEX.sub("", line)
    if not line:
        raise DataError(f"The {input_name} is empty.", source=input_name)
    if any("\ud800" <= character <= "\udfff" for character in line):
        raise DataError(
            f"The {input_name} is not valid UTF-8. Read it from a file, and set "
            f"{format_option('--encoding')}.",
            source=input_name,
        )
    return line


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def simplify_text(text: str) -> str:
    """Convert `text` to simplified characters and full-width punctuation, preserving its length.

    This is the normal form of the public corpus.
    """
    simplified_text = get_script_converter("t2s").convert(text)
    if len(simplified_text) != len(text):
        simplified_text = text
    return simplified_text.translate(_FULL_WIDTH_TRANSLATION)


def normalize_pairs(
    raw_first_lines: list[str], raw_second_lines: list[str]
) -> tuple[list[str], list[str]]:
    """Return the first and second lines without whitespace, labels or trailing punctuation.

    The two lines of a pair are swapped if their labels indicate the reverse order.
    """
    first_lines, first_swap_indices = _strip_leading_labels(raw_first_lines, "second")
    second_lines, second_swap_indices = _strip_leading_labels(raw_second_lines, "first")
    pair_count = min(len(first_lines), len(second_lines))
    for index in first_swap_indices | second_swap_indices:
        if index < pair_count:
            first_lines[index], second_lines[index] = second_lines[index], first_lines[index]
    for label_regex in _COMMON_LABEL_REGEXES:
        first_lines, second_lines = _strip_common_labels(label_regex, first_lines, second_lines)
    for index in range(pair_count):
        first_lines[index], second_lines[index] = _strip_outer_punctuation(
            first_lines[index], second_lines[index]
        )
    return first_lines, second_lines


def _strip_leading_labels(raw_lines: list[str], opposite_group: str) -> tuple[list[str], set[int]]:
    """Clean `raw_lines` and remove their leading labels.

    Returns the lines, and the indices of those whose label matches the regex group
    `opposite_group`.
    """
    lines = clean_lines(raw_lines)
    swap_indices = set()
    for index, line in enumerate(lines):
        # A label delimited by a space matches only the raw line. A label that contains a space
        # matches only the cleaned line.
        label_match = LEADING_LABEL_REGEX.match(raw_lines[index]) or LEADING_LABEL_REGEX.match(line)
        if label_match is None:
            continue
        unlabeled_line = label_match.string[label_match.end() :]
        lines[index] = clean_lines([unlabeled_line])[0]
        opposite_label = label_match[opposite_group]
        if opposite_label is not None and opposite_label not in _AMBIGUOUS_LABELS:
            swap_indices.add(index)
    return lines, swap_indices


def _strip_common_labels(
    label_regex: re.Pattern, first_lines: list[str], second_lines: list[str]
) -> tuple[list[str], list[str]]:
    """Remove a match of `label_regex` that is common to all first lines or to all second lines."""
    first_label = _find_common_label(label_regex, first_lines)
    second_label = _find_common_label(label_regex, second_lines)
    if not first_label and not second_label:
        return first_lines, second_lines
    distinct_pairs = set(zip(first_lines, second_lines, strict=False))
    if len(distinct_pairs) <= 1:  # With one distinct pair, every match is trivially common.
        return first_lines, second_lines
    if first_label:
        first_lines = [label_regex.sub("", line) for line in first_lines]
    if second_label:
        second_lines = [label_regex.sub("", line) for line in second_lines]
    if re.search("下[联聯]", first_label):
        return second_lines, first_lines
    return first_lines, second_lines


def _find_common_label(label_regex: re.Pattern, lines: list[str]) -> str:
    """Return the match of `label_regex` if it is identical in all non-empty `lines`, else ""."""
    first_match = label_regex.search(lines[0])
    if first_match is None:
        return ""
    for line in filter(None, lines):
        label_match = label_regex.search(line)
        if label_match is None or label_match[0] != first_match[0]:
            return ""
    return first_match[0]


def _strip_outer_punctuation(first_line: str, second_line: str) -> tuple[str, str]:
    """Remove enclosing quotes, the first line's trailing comma and the second line's period.

    Trailing punctuation is removed only if the resulting lines have equal length.
    """
    first_line, second_line = _strip_enclosing_delimiters(first_line, second_line)
    if first_line[-1:] == second_line[-1:] or first_line[-1:] in _SENTENCE_TERMINATORS:
        return first_line, second_line
    stripped_first, stripped_second = _strip_enclosing_delimiters(
        first_line.rstrip("，,；;"), second_line.rstrip("。.！!")
    )
    if stripped_first and len(stripped_first) == len(stripped_second):
        return stripped_first, stripped_second
    return first_line, second_line


def _strip_enclosing_delimiters(first_line: str, second_line: str) -> tuple[str, str]:
    """Remove the _ENCLOSING_DELIMITERS around each line or around the whole pair."""
    for prefix, suffix in _ENCLOSING_DELIMITERS:
        if not (first_line.startswith(prefix) and second_line.endswith(suffix)):
            continue
        stripped_first = first_line.removeprefix(prefix)
        stripped_second = second_line.removesuffix(suffix)
        if stripped_first.endswith(suffix) and stripped_second.startswith(prefix):
            stripped_first = stripped_first.removesuffix(suffix)
            stripped_second = stripped_second.removeprefix(prefix)
        inner_text = stripped_first + stripped_second
        if prefix not in inner_text and suffix not in inner_text:
            return stripped_first, stripped_second
    return first_line, second_line
