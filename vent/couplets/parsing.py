"""Parsers that extract couplet pairs from plain text, delimited tables and JSON."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from vent.couplets.errors import (
    AmbiguousFormatError,
    ColumnCountError,
    CorpusFormatError,
    JsonRecordError,
    UnpairedLineError,
)
from vent.couplets.text import (
    INLINE_LABEL_REGEX,
    LEADING_LABEL_REGEX,
    LIST_NUMBER_PATTERN,
    clean_text,
)
from vent.couplets.tones import LEVEL, OBLIQUE, get_tone

SUPPORTED_FORMATS_HINT = (
    "Supported formats: a directory with in.txt and out.txt; one pair per line, preferably "
    "tab-separated; alternating first and second lines; CSV or TSV with a header such as "
    "上联,下联; JSON or JSON Lines of arrays, or of objects with such keys."
)
# Patterns for the (first line, second line) column names or JSON keys, in descending priority.
_COLUMN_NAME_PATTERNS = (
    (
        "([上右][联聯]|上句|出[句对]|第一句)(内容|文本)?|上|shang(lian)?|first|1st|line1|up|upper",
        "(下[联聯句对]|左[联聯]|[对對]句|第二句)(内容|文本)?|下|xia(lian)?|second|2nd|line2|down|lower",
    ),
    ("top", "bottom"),
    ("input", "output"),
    (
        "in|input|src|source|prompt|question|prev|输入",
        "out|output|tgt|trg|target|completion|response|answer|next|输出",
    ),
)
HEADER_SEARCH_LINE_COUNT = 10  # number of leading non-blank lines that are tested for a header
# A couplet's final tones are oblique, then level. Alternating lines are rejected if more than
# MAX_TONE_ANOMALY_FRACTION of the pairs in a window share another combination of final tones.
MAX_TONE_ANOMALY_FRACTION = 0.6
TONE_WINDOW_SIZE = 50  # in pairs
MIN_TONE_SAMPLE_SIZE = 8  # in pairs

_HAN_REGEX = re.compile("[\u3400-\u9fff]")
_SURROGATE_REGEX = re.compile("[\ud800-\udfff]")
_NON_WHITESPACE_REGEX = re.compile(r"\S")
_JSON_START_REGEX = re.compile(r'\s*(\[\s*[\[{"\]]|\{)')
_LIST_NUMBER_REGEX = re.compile(rf"^\s*(?:{LIST_NUMBER_PATTERN} *|\d+ +(?=\D\S))")
_BLANK_LINE_REGEX = re.compile(r"\s*(?:[-=*_—]{3,}\s*)?")  # also matches a horizontal rule
# Separators between the lines of a pair: semicolons, bars, dashes, and ASCII symbols except commas.
_LINE_SEPARATOR_REGEX = re.compile(r"。?(?:\\t|[!-+\--/:-@\[-`{-~；｜／—－–→])+")
# Punctuation that can separate either the lines of a pair or the clauses of one line.
_CLAUSE_SEPARATOR_REGEX = re.compile("[，,、。？！]")
# In non-strict mode, a match indicates that a text line contains both lines of a pair.
_INLINE_PAIR_REGEX = re.compile(r"\S[\t;；|｜]\s*\w")
_LABEL_SEPARATORS = " \n\t\u3000|｜/,，;；\"'"  # stripped between a line and the next label
# Separator patterns for `split_couplet`, in descending priority.
_SEPARATOR_PATTERNS = (
    r"[;；|｜/／]+",
    r"\s{2,}|\u3000",
    r"[。.？?！!]+",
    _LINE_SEPARATOR_REGEX.pattern,
    r"\s",
    "[，,、]",
)


class NumberedLine(NamedTuple):
    line_number: int  # 1-based
    text: str


_MISSING_LINE = NumberedLine(0, "")


class RawPair(NamedTuple):
    """A parsed pair before normalization. Its lines can contain labels and whitespace."""

    first_line: str
    second_line: str
    line_number: int  # 1-based; the record number for JSON input


def parse_pairs(text: str, path: Path, *, strict: bool) -> list[RawPair]:
    """Detect the format of `text` and return its pairs. `path` is used in error messages.

    With `strict=True`, used for training corpora, an unpaired line raises `CorpusFormatError`.
    With `strict=False`, used by the checker, lines may be missing or differ in length.
    """
    if _JSON_START_REGEX.match(text):
        return _parse_json_pairs(text, path)
    lines = [
        NumberedLine(line_number, line_text)
        for line_number, line_text in enumerate(text.split("\n"), 1)
        if not _BLANK_LINE_REGEX.fullmatch(line_text)
    ]
    if not lines:
        return []
    for line, delimiter in product(lines[:HEADER_SEARCH_LINE_COUNT], "\t,;"):
        column_indices = _find_pair_columns(line.text.split(delimiter))
        if column_indices is None:
            continue
        if line != lines[0]:
            reason = f"precedes the header on line {line.line_number}; the header must be first"
            raise _build_format_error(path, lines[0], reason)
        return _parse_table_pairs(lines, delimiter, column_indices, path)
    unlabeled_first_text = re.sub("[上下][联聯]", "", lines[0].text)
    if not _HAN_REGEX.search(unlabeled_first_text) and _HAN_REGEX.search(lines[-1].text):
        raise _build_format_error(path, lines[0], "is neither Chinese text nor a supported header")
    paragraphs = _split_paragraphs(_strip_list_numbers(lines))
    return _parse_text_pairs(paragraphs, path, strict)


def split_couplet(text: str) -> tuple[str, str]:
    """Split `text` into a first and a second line. The second is "" if there is no separator.

    A tab, newline or label takes precedence. Next is a separator that gives lines of equal length,
    then the separator with the highest priority. A leading list number is removed if that reduces
    the length difference.
    """
    text = _strip_banner(text).strip()
    candidates = [_split_at_best_separator(text)]
    unnumbered_text = _LIST_NUMBER_REGEX.sub("", text)
    if unnumbered_text != text:
        candidates.append(_split_at_best_separator(unnumbered_text))
    return min(candidates, key=_compute_length_difference)


def _split_at_best_separator(text: str) -> tuple[str, str]:
    """Split `text` at one separator, in the order of precedence that `split_couplet` documents."""
    pair = _split_near_center(text, r"\s*[\t\n]\s*")
    if pair is not None:
        return pair
    label_matches = list(INLINE_LABEL_REGEX.finditer(text))
    if label_matches:
        last_label_start = label_matches[-1].start()
        first_line = text[:last_label_start].rstrip(_LABEL_SEPARATORS)
        if _extract_content(first_line):
            return first_line, text[last_label_start:]
    unequal_pairs = []
    for separator_pattern in _SEPARATOR_PATTERNS:
        pair = _split_near_center(text, separator_pattern)
        if pair is None:
            continue
        if _compute_length_difference(pair) == 0:
            return pair
        unequal_pairs.append(pair)
    return unequal_pairs[0] if unequal_pairs else (text, "")


def _find_pair_columns(column_names: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the first-line and second-line columns, or None if one is missing."""
    normalized_names = [_normalize_column_name(name) for name in column_names]
    for first_pattern, second_pattern in _COLUMN_NAME_PATTERNS:
        first_index = _find_matching_index(first_pattern, normalized_names)
        second_index = _find_matching_index(second_pattern, normalized_names)
        if first_index is not None and second_index is not None:
            return first_index, second_index
    return None


def _normalize_column_name(name: str) -> str:
    """Lowercase `name`, and remove non-alphanumeric characters and affixes such as "line"."""
    name = re.sub(r"[\W_]+", "", name.lower())
    return re.sub("^couplet|(line|text|sentence|half|couplet)s?$", "", name)


def _find_matching_index(pattern: str, names: list[str]) -> int | None:
    """Return the index of the first name that fully matches `pattern`, or None."""
    for index, name in enumerate(names):
        if re.fullmatch(pattern, name):
            return index
    return None


def _parse_table_pairs(
    lines: list[NumberedLine], delimiter: str, column_indices: tuple[int, int], path: Path
) -> list[RawPair]:
    """Parse a delimited table whose header is `lines[0]`."""
    reader = csv.reader(
        (f"{line.text}\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL,
    )
    first_column, second_column = column_indices
    pairs = []
    row_start_index = 0  # index into `lines`; a quoted field can span several lines
    try:
        header = next(reader)
        row_start_index = reader.line_num
        for row in reader:
            line = lines[row_start_index]
            row_start_index = reader.line_num
            if not "".join(row).strip():  # Spreadsheet exports include empty rows.
                continue
            has_extra_fields = any(map(str.strip, row[len(header) :]))
            if max(column_indices) >= len(row) or has_extra_fields:
                reason = (
                    f"has {len(row)} columns; expected {len(header)}, as in the header. "
                    "Quote fields that contain a comma"
                )
                raise _build_format_error(path, line, reason, ColumnCountError)
            if row == header:  # Concatenated files repeat the header.
                continue
            first_line = _unquote_field(row[first_column])
            second_line = _unquote_field(row[second_column])
            pairs.append(RawPair(first_line, second_line, line.line_number))
    except csv.Error as error:
        reason = f"is not a valid CSV row: {error}"
        raise _build_format_error(path, lines[row_start_index], reason) from None
    return pairs


def _parse_json_pairs(text: str, path: Path) -> list[RawPair]:
    """Parse JSON or JSON Lines records of a first line, a second line and an optional banner."""
    pairs = []
    for record_number, record in enumerate(_decode_json_records(text, path), 1):
        fields = _extract_record_fields(record)
        is_valid = len(fields) in (2, 3) and all(map(_is_valid_string, fields))
        is_header = is_valid and record_number == 1 and _find_pair_columns(fields) is not None
        if not is_valid or is_header:
            excerpt = json.dumps(record, ensure_ascii=False)[:80].encode(errors="replace").decode()
            raise JsonRecordError(
                f"Record {record_number} of {path} is {excerpt}; expected a pair of couplet lines. "
                f"{SUPPORTED_FORMATS_HINT}",
                path=path,
                record_number=record_number,
            )
        pairs.append(RawPair(fields[0], fields[1], record_number))
    return pairs


def _decode_json_records(text: str, path: Path) -> list[Any]:
    """Return the elements of a top-level JSON array, or the documents of a JSON Lines text."""
    decoder = json.JSONDecoder()
    documents = []
    end_offset = 0
    try:
        while start_match := _NON_WHITESPACE_REGEX.search(text, end_offset):
            document, end_offset = decoder.raw_decode(text, start_match.start())
            documents.append(document)
    except (json.JSONDecodeError, RecursionError) as error:
        line_number = getattr(error, "lineno", 1)
        line = NumberedLine(line_number, text.split("\n")[line_number - 1])
        raise _build_format_error(path, line, "is not valid JSON") from None
    if len(documents) == 1 and isinstance(documents[0], list):
        # An array that contains strings is a single record, not a list of records.
        is_single_record = any(isinstance(element, str) for element in documents[0])
        if not is_single_record:
            return documents[0]
    return documents


def _extract_record_fields(record: object) -> list[Any]:
    """Return the elements of an array, or the two line values of an object; null becomes ""."""
    if isinstance(record, list):
        return [value or "" for value in record]
    if isinstance(record, dict):
        key_indices = _find_pair_columns(list(record))
        if key_indices is not None:
            values = list(record.values())
            return [values[index] or "" for index in key_indices]
    return []


def _is_valid_string(value: object) -> bool:
    """Return whether `value` is a string without lone surrogates, which JSON escapes allow."""
    return isinstance(value, str) and not _SURROGATE_REGEX.search(value)


def _parse_text_pairs(
    paragraphs: list[list[NumberedLine]], path: Path, strict: bool
) -> list[RawPair]:
    """Parse headerless text with tab-separated, labeled, inline or alternating lines."""
    lines = [line for paragraph in paragraphs for line in paragraph]
    if not lines:
        return []
    if _is_tab_separated(lines):
        return [_parse_tab_separated_line(line, path, strict) for line in lines]
    if _has_both_labels(lines):
        pairs: list[RawPair] = []
        for paragraph in paragraphs:
            pairs.extend(_parse_labeled_lines(paragraph, path, strict))
        return pairs
    if strict:
        return _parse_unlabeled_strictly(paragraphs, lines, path)
    return _parse_unlabeled_leniently(paragraphs, lines)


def _is_tab_separated(lines: list[NumberedLine]) -> bool:
    """Return whether at least half of `lines` contain a tab, and column 0 is not only a label."""
    tab_line_count = sum("\t" in line.text.strip() for line in lines)
    if 2 * tab_line_count < len(lines):
        return False
    first_field = lines[0].text.strip().split("\t")[0]
    # The appended space delimits a bare label, so that `_extract_content` removes it.
    return bool(_extract_content(first_field + " "))


def _has_both_labels(lines: list[NumberedLine]) -> bool:
    """Return whether `lines[:4]` contain both a first-line label and a second-line label."""
    label_types: set[str | None] = set()
    for line in lines[:4]:
        label_types.update(match.lastgroup for match in INLINE_LABEL_REGEX.finditer(line.text))
    return {"first", "second"} <= label_types


def _has_two_line_paragraphs(paragraphs: list[list[NumberedLine]]) -> bool:
    """Return whether there are several paragraphs and each has exactly two lines."""
    return len(paragraphs) > 1 and all(len(paragraph) == 2 for paragraph in paragraphs)


def _has_alternating_lines(paragraphs: list[list[NumberedLine]], lines: list[NumberedLine]) -> bool:
    """Return whether paragraph sizes or line lengths indicate that consecutive lines form pairs."""
    if _has_two_line_paragraphs(paragraphs):
        return True
    lengths = [len(_extract_content(line.text)) for line in lines]
    return lengths[::2] == lengths[1::2] and len(set(lengths)) > 2


def _parse_unlabeled_strictly(
    paragraphs: list[list[NumberedLine]], lines: list[NumberedLine], path: Path
) -> list[RawPair]:
    """Parse inline pairs or alternating lines. Raises `CorpusFormatError` if both are possible."""
    if _matches_majority(lines, _split_inline_pair):
        if _has_alternating_lines(paragraphs, lines):
            raise _build_ambiguity_error(path, lines[0])
        pairs = []
        for line in lines:
            pair = _split_inline_pair(line.text)
            if pair is None:
                reason = "cannot be split into a pair, unlike most lines of the file"
                raise _build_format_error(path, line, reason)
            pairs.append(RawPair(*pair, line.line_number))
        return pairs
    if not _has_two_line_paragraphs(paragraphs) and _matches_majority(lines, _has_central_pause):
        raise _build_ambiguity_error(path, lines[0])
    _validate_alternating_lines(paragraphs, path)
    return _pair_alternating_lines(lines)


def _parse_unlabeled_leniently(
    paragraphs: list[list[NumberedLine]], lines: list[NumberedLine]
) -> list[RawPair]:
    """Parse inline pairs or alternating lines. If both are possible, the higher score is used."""
    inline_pairs = [RawPair(*split_couplet(line.text), line.line_number) for line in lines]
    if not _has_alternating_lines(paragraphs, lines) and _matches_majority(lines, _is_inline_pair):
        return inline_pairs
    alternating_pairs = []
    for paragraph in paragraphs:
        alternating_pairs.extend(_pair_alternating_lines(_pad_to_even_length(paragraph)))
    return max(inline_pairs, alternating_pairs, key=_compute_mean_score)


def _pair_alternating_lines(lines: list[NumberedLine]) -> list[RawPair]:
    """Pair each even-indexed line with the next line. `len(lines)` must be even."""
    pairs = []
    for first_line, second_line in zip(lines[::2], lines[1::2], strict=True):
        first_text = first_line.text.strip('" ')
        second_text = second_line.text.strip('" ')
        pairs.append(RawPair(first_text, second_text, first_line.line_number))
    return pairs


def _pad_to_even_length(lines: list[NumberedLine]) -> list[NumberedLine]:
    """If `len(lines)` is odd, insert an empty line at the index that maximizes the pair scores."""
    if len(lines) % 2 == 0:
        return lines
    scores = [_score_pair(line.text, next_line.text) for line, next_line in pairwise(lines)]
    # score_gains[i] is the total score if line 2 * i is unpaired, minus that if line 0 is.
    score_gains = [0]
    for even_score, odd_score in zip(scores[::2], scores[1::2], strict=True):
        score_gains.append(score_gains[-1] + even_score - odd_score)
    insertion_index = 2 * score_gains.index(max(score_gains)) + 1
    return [*lines[:insertion_index], _MISSING_LINE, *lines[insertion_index:]]


def _compute_mean_score(pairs: list[RawPair]) -> float:
    return fmean(_score_pair(pair.first_line, pair.second_line) for pair in pairs)


def _score_pair(first_line: str, second_line: str) -> int:
    """Return 0 to 3: one each for equal length, an oblique first ending and a level second one."""
    first_content = "".join(filter(str.isalnum, _extract_content(first_line)))
    second_content = "".join(filter(str.isalnum, _extract_content(second_line)))
    if not first_content or not second_content:
        return 0
    criteria = [
        len(first_content) == len(second_content),
        get_tone(first_content[-1], "classical").has_class(OBLIQUE),
        get_tone(second_content[-1], "classical").has_class(LEVEL),
    ]
    return criteria.count(True)


def _parse_tab_separated_line(line: NumberedLine, path: Path, strict: bool) -> RawPair:
    fields = line.text.split("\t")
    if len(fields) > 2:
        fields = [field for field in fields if field.strip()]
    if len(fields) < 2 and not strict:
        return RawPair(*split_couplet(line.text), line.line_number)
    if len(fields) != 2:
        reason = f"has a column count of {len(fields)}; expected 2 in a file without a header"
        raise _build_format_error(path, line, reason, ColumnCountError)
    return RawPair(_unquote_field(fields[0]), _unquote_field(fields[1]), line.line_number)


def _parse_labeled_lines(lines: list[NumberedLine], path: Path, strict: bool) -> Iterator[RawPair]:
    """Yield labeled pairs. The lines of a pair can be in either order and can share a text line."""
    records: list[dict[str | None, NumberedLine]] = []  # one per pair, keyed by label type
    for line in lines:
        label_matches = list(INLINE_LABEL_REGEX.finditer(line.text))
        if not label_matches:
            if strict:
                raise _build_format_error(path, line, "has no label, unlike the other lines")
            first_text, second_text = split_couplet(line.text)
            first_line = NumberedLine(line.line_number, first_text)
            second_line = NumberedLine(line.line_number, second_text)
            records.append({"first": first_line, "second": second_line})
        for label_match, next_match in zip_longest(label_matches, label_matches[1:]):
            label_type = label_match.lastgroup
            if not records or label_type in records[-1]:
                records.append({})
            end_offset = next_match.start() if next_match else len(line.text)
            text = line.text[label_match.end() : end_offset].strip(_LABEL_SEPARATORS)
            records[-1][label_type] = NumberedLine(line.line_number, text)
    for record in records:
        start_line = min(record.values())
        if strict and len(record) < 2:
            reason = "has no matching line with the opposite label"
            raise _build_format_error(path, start_line, reason, UnpairedLineError)
        first_line = record.get("first", _MISSING_LINE)
        second_line = record.get("second", _MISSING_LINE)
        yield RawPair(first_line.text, second_line.text, start_line.line_number)


def _validate_alternating_lines(paragraphs: list[list[NumberedLine]], path: Path) -> None:
    """Raise `CorpusFormatError` if line lengths or final tones indicate misaligned pairs."""
    line_pairs: list[tuple[NumberedLine, NumberedLine]] = []
    for paragraph in paragraphs:
        line_pairs.extend(zip_longest(paragraph[::2], paragraph[1::2], fillvalue=_MISSING_LINE))
    # If every paragraph has two lines, the blank lines already determine the alignment.
    check_alignment = any(len(paragraph) != 2 for paragraph in paragraphs)

    for first_line, second_line in line_pairs:
        if _has_central_tab(first_line.text):
            reason = "is a tab-separated pair, but the file has alternating first and second lines"
            raise _build_format_error(path, first_line, reason)
        is_unpaired = not second_line.text
        if check_alignment and not is_unpaired:
            first_length = len(_extract_content(first_line.text))
            is_unpaired = first_length != len(_extract_content(second_line.text))
        if is_unpaired:
            reason = "is not followed by a line of equal length"
            raise _build_format_error(path, first_line, reason, UnpairedLineError)

    # A text line that contains a complete couplet ends in a level tone.
    splittable_pairs = [
        (first_line, second_line)
        for first_line, second_line in line_pairs
        if _split_inline_pair(first_line.text) and _split_inline_pair(second_line.text)
    ]
    for window in (line_pairs[:TONE_WINDOW_SIZE], splittable_pairs[:TONE_WINDOW_SIZE]):
        if len(window) >= MIN_TONE_SAMPLE_SIZE and _has_tone_anomaly(window, LEVEL, LEVEL):
            raise _build_ambiguity_error(path, window[0][0])

    if not check_alignment:
        return
    stride = TONE_WINDOW_SIZE // 2
    for start_index in range(0, len(line_pairs) - stride + 1, stride):
        window = line_pairs[start_index : start_index + TONE_WINDOW_SIZE]
        if _has_tone_anomaly(window, LEVEL, OBLIQUE):
            reason = (
                "starts a range of pairs whose final tones are level, then oblique; expected the "
                "reverse. A line may be missing"
            )
            raise _build_format_error(path, window[0][0], reason)


def _has_tone_anomaly(
    line_pairs: list[tuple[NumberedLine, NumberedLine]], first_class: int, second_class: int
) -> bool:
    """Return whether over MAX_TONE_ANOMALY_FRACTION of the pairs end in these tone classes."""
    match_count = 0
    for first_line, second_line in line_pairs:
        final_classes = (_get_final_tone_class(first_line), _get_final_tone_class(second_line))
        if final_classes == (first_class, second_class):
            match_count += 1
    return match_count > MAX_TONE_ANOMALY_FRACTION * len(line_pairs)


def _get_final_tone_class(line: NumberedLine) -> int:
    """Return the modern tone class of the last alphabetic character of `line`."""
    final_character = next(filter(str.isalpha, reversed(line.text)), "?")
    return get_tone(final_character, "modern").primary_class


def _is_inline_pair(text: str) -> bool:
    """Return whether `text` contains both lines of a pair, possibly of unequal length."""
    return bool(_INLINE_PAIR_REGEX.search(text) or _split_inline_pair(text))


def _has_central_pause(text: str) -> bool:
    """Return whether a clause separator divides `text` into halves of equal length."""
    return _split_at_center(text, _CLAUSE_SEPARATOR_REGEX) is not None


def _has_central_tab(text: str) -> bool:
    """Return whether `text` has an inner tab and divides into halves of equal length."""
    if "\t" not in text.strip():
        return False
    # `_split_at_center` removes whitespace, so substitute a visible separator for the tab.
    return _split_at_center(text.replace("\t", "|"), _LINE_SEPARATOR_REGEX) is not None


def _split_inline_pair(text: str) -> tuple[str, str] | None:
    """Split `text` at a central line separator or at whitespace; return None if neither works."""
    pair = _split_at_center(text, _LINE_SEPARATOR_REGEX)
    if pair is not None:
        return pair
    columns = re.split(r"\s{2,}|\u3000", text.strip())
    if len(columns) == 2:
        return columns[0].strip("\"'"), columns[1].strip("\"'")
    # Spaces can also separate clauses. Both lines then have the same number of segments.
    segments = [segment.strip("\"'") for segment in text.split()]
    center_index = len(segments) // 2
    first_line = "".join(segments[:center_index])
    second_line = "".join(segments[center_index:])
    is_character_tokenized = len(segments) > 2 and all(len(segment) == 1 for segment in segments)
    if not first_line or is_character_tokenized:
        return None
    if len(segments) == 2 or len(first_line) == len(second_line):
        return first_line, second_line
    return None


def _split_at_center(text: str, separator_regex: re.Pattern) -> tuple[str, str] | None:
    """Split the content of `text` at a separator that gives equal halves, or return None."""
    content = _extract_content(text)
    for match in separator_regex.finditer(content):
        if 0 < match.start() == len(content) - match.end():
            return content[: match.start()], content[match.end() :]
    return None


def _split_near_center(text: str, separator_pattern: str) -> tuple[str, str] | None:
    """Split `text` into the two non-empty lines with the smallest length difference, if any."""
    candidates = []
    for match in re.finditer(separator_pattern, text):
        first_line = text[: match.start()]
        second_line = text[match.end() :]
        if _extract_content(first_line) and _extract_content(second_line):
            candidates.append((first_line, second_line))
    return min(candidates, key=_compute_length_difference, default=None)


def _compute_length_difference(pair: tuple[str, str]) -> int:
    """Return the absolute difference between the alphanumeric lengths of the two lines."""
    first_length = sum(map(str.isalnum, _extract_content(pair[0])))
    second_length = sum(map(str.isalnum, _extract_content(pair[1])))
    return abs(first_length - second_length)


def _strip_list_numbers(lines: list[NumberedLine]) -> list[NumberedLine]:
    """Remove leading list numbers if at least a quarter of `lines` have one."""
    numbered_count = sum(1 for line in lines if _LIST_NUMBER_REGEX.match(line.text))
    if 4 * numbered_count < len(lines):
        return lines
    return [NumberedLine(line.line_number, _LIST_NUMBER_REGEX.sub("", line.text)) for line in lines]


def _split_paragraphs(lines: list[NumberedLine]) -> list[list[NumberedLine]]:
    """Group consecutively numbered lines into paragraphs, removing banners.

    If no paragraph has more than one line, all lines are returned as a single paragraph.
    """
    paragraphs: list[list[NumberedLine]] = []
    previous_line_number = -1
    for line_number, raw_text in lines:
        if line_number != previous_line_number + 1:
            paragraphs.append([])
        text = _strip_banner(raw_text)
        if text.strip():
            paragraphs[-1].append(NumberedLine(line_number, text))
        previous_line_number = line_number
    paragraphs = [paragraph for paragraph in paragraphs if paragraph]
    if any(len(paragraph) > 1 for paragraph in paragraphs):
        return paragraphs
    return [[paragraph[0] for paragraph in paragraphs]]


def _strip_banner(text: str) -> str:
    """Remove the first labeled banner (横批), up to the next label, tab or newline."""
    if "横" not in text and "橫" not in text:
        return text
    label_matches = list(INLINE_LABEL_REGEX.finditer(text))
    for label_match, next_match in zip_longest(label_matches, label_matches[1:]):
        if label_match["banner"]:
            end_offset = next_match.start() if next_match else len(text)
            remainder = re.sub(r"^[^\t\n]*", "", text[label_match.end() : end_offset])
            return text[: label_match.start()] + remainder + text[end_offset:]
    return text


def _extract_content(text: str) -> str:
    """Return `text` without its label, whitespace, enclosing quotes and trailing punctuation."""
    content = clean_text(LEADING_LABEL_REGEX.sub("", text))
    return content.strip("\"'[]()\n").rstrip("，,；;。.！!")


def _unquote_field(field: str) -> str:
    if '"' not in field:
        return field
    return re.sub(r'^\s*"(.*)"\s*$', r"\1", field)


def _matches_majority(lines: list[NumberedLine], predicate: Callable[[str], object]) -> bool:
    """Return whether `predicate` is truthy for the text of more than half of `lines`."""
    match_count = sum(1 for line in lines if predicate(line.text))
    return 2 * match_count > len(lines)


def _build_ambiguity_error(path: Path, line: NumberedLine) -> CorpusFormatError:
    reason = "is ambiguous: it can be a complete couplet or a single line of one"
    return _build_format_error(path, line, reason, AmbiguousFormatError)


def _build_format_error(
    path: Path,
    line: NumberedLine,
    reason: str,
    error_type: type[CorpusFormatError] = CorpusFormatError,
) -> CorpusFormatError:
    """Return an `error_type` whose message quotes `line` and continues with `reason`."""
    line_text = line.text.strip()
    return error_type(
        f"Line {line.line_number} of {path} ({line_text[:60]!r}) {reason}. "
        f"{SUPPORTED_FORMATS_HINT}",
        path=path,
        line_number=line.line_number,
        line_text=line_text,
    )
