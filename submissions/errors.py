"""The error types of prediction tables and of requests to Kaggle."""

from collections.abc import Sequence

from vent.runtime.errors import DataError, PlatformError


class RowSetError(DataError):
    """The rows of the table `source` differ from those of the table that it is joined to."""

    row_count: int = 0  # the number of offending rows
    first_key: str = ""  # of the first of them, as in "id 17"


class MissingRowsError(RowSetError):
    """A table lacks required rows."""

    # The first value of `order` in the table, if it lacks exactly the rows before that value.
    first_order_value: object = None


class ExtraRowsError(RowSetError):
    """A table has rows that the reference table lacks."""


class KeyConflictError(RowSetError):
    """Rows with the same id have different values in the key `column`."""


class NonFinitePredictionError(RowSetError):
    """Required predictions are empty, are not numbers, or overflow."""


class SequenceLengthError(DataError):
    """In a join by position, a sequence has different lengths in the two tables."""

    sequence_id: object = None  # None if each table is one sequence
    length: int = 0
    expected_length: int = 0


class PredictionColumnError(DataError):
    """No column, or more than one, could hold the predictions of the output `column`."""

    candidates: Sequence[str] = ()


class LabelsAsPredictionsError(DataError):
    """The selected column holds labels instead of predictions."""


class KaggleError(PlatformError):
    """A request to Kaggle failed."""

    # "refused", "notebooks_only", "unreachable", "outdated", "client", "archive", "scoring" or
    # "interrupted"
    kind: str = ""
    status: int | None = None  # the HTTP status of a refusal
    reason: str = ""  # the message of Kaggle or its client, with credentials redacted
    is_uploaded: bool = False  # whether Kaggle is known to have accepted the file
