"""Exception types of the couplet package. Each stores its error details as attributes."""

from pathlib import Path

from vent.runtime.errors import VentError


class CoupletError(VentError):
    """The base class of the errors below."""


class TextEncodingError(CoupletError):
    """The file at `path` cannot be decoded with `encoding`."""

    path: Path
    encoding: str


class CorruptFileError(CoupletError):
    """The compressed file at `path` is truncated or corrupt."""

    path: Path


class CorpusPathError(CoupletError):
    """`path` is in.txt or out.txt, where the corpus directory is expected."""

    path: Path


class CorpusFormatError(CoupletError):
    """A line of the file at `path` matches no supported corpus format."""

    path: Path
    line_number: int  # 1-based
    line_text: str


class AmbiguousFormatError(CorpusFormatError):
    """The line can be parsed both as a complete couplet and as one line of a couplet."""


class UnpairedLineError(CorpusFormatError):
    """The line has no matching first or second line."""


class ColumnCountError(CorpusFormatError):
    """The row has an unexpected number of columns."""


class JsonRecordError(CoupletError):
    """A JSON record in the file at `path` is not a pair of strings."""

    path: Path
    record_number: int  # 1-based


class EmptyCorpusError(CoupletError):
    """The file or directory at `path` contains no valid pair."""

    path: Path


class MisalignedCorpusError(CoupletError):
    """The first lines and the second lines differ in count or are offset from each other."""

    path: Path
    line_number: int | None  # 1-based start of the offset; None if only the counts differ
    first_line_count: int
    second_line_count: int


class LengthMismatchError(CoupletError):
    """Most pairs of the corpus at `path` have lines of unequal length."""

    path: Path
    mismatch_count: int
    pair_count: int


class DownloadError(CoupletError):
    """The corpus archive cannot be downloaded from `url`."""

    url: str
    status_code: int | None = None  # set if the server returned an HTTP error


class TruncatedDownloadError(DownloadError):
    """The response body or the gzip stream is incomplete."""


class DownloadSizeError(DownloadError):
    """The compressed or decompressed archive exceeds `max_bytes`."""

    max_bytes: int


class InvalidArchiveError(DownloadError):
    """The response is not a tar.gz archive of a valid corpus."""

    missing_member: str | None = None  # set if a required file is absent


class MissingSecondLineError(CoupletError):
    """`text` contains no separator between a first and a second line."""

    text: str


class LineTooLongError(CoupletError):
    """An input line has more than `max_length` characters."""

    length: int
    max_length: int


class InvalidHeadsError(CoupletError):
    """`heads` is not exactly two non-punctuation characters."""

    heads: str


class RuleViolationError(CoupletError):
    """The `pin` or `heads` argument violates one of the four strict rules."""

    rule_number: int  # 1: length, 2: punctuation, 3: repeats, 4: no shared character


class AvoidConflictError(CoupletError):
    """A character is required by `pin` or `heads` and excluded by `avoid`."""

    character: str


class VocabularyTooSmallError(CoupletError):
    """The vocabulary has fewer allowed characters than an answer requires."""

    required_count: int
    available_count: int


class RecipeError(CoupletError):
    """Two recipe settings have incompatible values."""

    settings: dict[str, object]


class UnfinishedModelError(CoupletError):
    """The requested model has not completed training."""

    model_name: str


class VocabularyMismatchError(CoupletError):
    """The vocabulary file at `path` does not match the fingerprint in model.json."""

    path: Path
