"""The computed features and targets of a table, and their schema."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from vent.features.scaling import Scaling
from vent.tables.sequences import Sequences, compute_start_offsets
from vent.tables.series import replace_nan_with_null

ColumnArrays = dict[str, np.ndarray]  # (rows,) each: float32, or int8 for a flag


@dataclass(frozen=True)
class FeatureSchema:
    """The features of the training data, which every other table must also produce."""

    names: list[str]
    one_hot: list[str] = field(default_factory=list)  # zeros where a pandas function omits them


@dataclass(frozen=True, repr=False)
class Features:
    """Sequence `s` is rows `starts[s]` up to `starts[s + 1]` of each column, without padding."""

    schema: FeatureSchema
    target_names: list[str]  # empty for unlabeled sequences
    columns: list[np.ndarray]  # (rows,) each, before scaling: the features, then the targets
    starts: np.ndarray  # (sequences + 1,)
    scored: np.ndarray  # (rows,) bool
    label_weights: np.ndarray  # (rows,): each step's weight in the loss; 0 if it has no label
    scaling: Scaling  # empty for unlabeled sequences
    sequences: Sequences | None = None  # the source table, which `frame` requires

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return f"<{len(self.names)} features of {len(self):,} sequences: {', '.join(self.names)}>"

    @property
    def names(self) -> list[str]:
        return self.schema.names

    @property
    def feature_columns(self) -> list[np.ndarray]:
        return self.columns[: len(self.names)]

    @property
    def target_columns(self) -> list[np.ndarray]:
        return self.columns[len(self.names) :]

    def frame(self) -> pl.DataFrame:
        """Return the ids, the sequence, the features and the targets of each scored step.

        Example:
            train, test = api.features()
            train.frame().to_pandas()
        """
        assert self.sequences is not None, "frame() requires the result of api.features"
        table_schema = self.sequences.table_schema
        key_names = filter(None, [*table_schema.keys, table_schema.sequence])
        keys = self.sequences.select_scored_columns(key_names)
        labels = self.sequences.select_scored_columns(
            table_schema.outputs if self.target_names else []
        )
        features = [
            pl.Series(name, values[self.scored])
            for name, values in zip(self.names, self.feature_columns, strict=True)
            if name not in keys and name not in labels
        ]
        frame = table_schema.format_labels(pl.DataFrame([*keys, *features, *labels]))
        return replace_nan_with_null(frame)

    def concatenate(self, other: "Features") -> "Features":
        """Return these sequences followed by those of `other`, with this table's scaling."""
        column_pairs = zip(self.columns, other.columns, strict=True)
        return replace(
            self,
            columns=[np.concatenate(pair) for pair in column_pairs],
            starts=compute_start_offsets(
                np.concatenate([np.diff(self.starts), np.diff(other.starts)])
            ),
            scored=np.concatenate([self.scored, other.scored]),
            label_weights=np.concatenate([self.label_weights, other.label_weights]),
        )
