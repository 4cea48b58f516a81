"""The mapping from characters to token ids, shared by first and second lines."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vent.storage.fingerprints import compute_checksum

SPECIAL_TOKENS = ("[UNK]", "[PAD]", "[BOS]", "[EOS]")
UNK_ID, PAD_ID, BOS_ID, EOS_ID = range(len(SPECIAL_TOKENS))
FIRST_LINE_BOS_ID = EOS_ID  # start token that makes the decoder generate a first line


@dataclass(frozen=True)
class Vocabulary:
    characters: str  # in descending frequency; their token ids follow those of SPECIAL_TOKENS

    @classmethod
    def from_lines(cls, lines: Iterable[str], max_size: int) -> "Vocabulary":
        """Build a vocabulary from the `max_size` most frequent characters in `lines`."""
        counts = np.bincount(_to_code_points("".join(lines)))
        character_count = min(max_size, np.count_nonzero(counts))
        code_points = np.argsort(-counts, kind="stable")[:character_count]
        return cls("".join(map(chr, code_points)))

    def __len__(self) -> int:
        return len(SPECIAL_TOKENS) + len(self.characters)

    @property
    def fingerprint(self) -> str:
        return compute_checksum(self.characters.encode())

    @cached_property
    def tokens(self) -> list[str]:
        """The token strings, indexed by token id."""
        return [*SPECIAL_TOKENS, *self.characters]

    def encode_text(self, text: str) -> np.ndarray:
        """Return token ids of shape `(len(text),)`. Out-of-vocabulary characters map to UNK_ID."""
        return self._token_id_table[_to_code_points(text)]

    @cached_property
    def _token_id_table(self) -> np.ndarray:
        """A lookup table of token ids, indexed by Unicode code point."""
        token_ids = np.full(sys.maxunicode + 1, UNK_ID, np.int32)
        token_ids[_to_code_points(self.characters)] = np.arange(len(SPECIAL_TOKENS), len(self))
        return token_ids


def _to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)
