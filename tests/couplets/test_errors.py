"""Tests of the exception base class."""

import pickle
from pathlib import Path

from vent import api
from vent.couplets.errors import CorpusFormatError


def test_error_keeps_its_message_and_fields_when_pickled():
    error = CorpusFormatError("message", path=Path("corpus.txt"), line_number=3, line_text="山")
    restored_error = pickle.loads(pickle.dumps(error))
    assert isinstance(restored_error, api.VentError)
    assert str(restored_error) == "message"
    assert (restored_error.path, restored_error.line_number) == (Path("corpus.txt"), 3)
