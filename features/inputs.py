"""The built-in features part `inputs`: scaled numbers, one-hot text, and flags of empty cells."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from vent.features.parts import SeriesByName
from vent.features.profile import MAX_CATEGORY_COUNT, Profile
from vent.runtime.errors import TaskError
from vent.runtime.user_errors import explain_user_errors
from vent.tables.sequences import Sequences

EMPTY_SUFFIX = "=(empty)"  # follows an input's name in the name of its flag


class InputsPart:
    """Features of each row's own inputs. It uses numpy, as a polars query is slow for one row."""

    is_user_defined = False

    def __init__(self, name: str, input_profile: Profile) -> None:
        self.name = name
        self._input_profile = input_profile
        self.names = list_input_features(input_profile)

    def compute_columns(self, sequences: Sequences, earlier_columns: SeriesByName) -> SeriesByName:
        """Return this part's (rows,) columns."""
        with explain_user_errors(self.name):
            arrays = zip(self.names, self.iter_arrays(sequences), strict=True)
            return {name: pl.Series(name, values) for name, values in arrays}

    def list_input_columns(self, sequences: Sequences, dropped_names: set[str]) -> set[str]:
        return set(self._input_profile) - dropped_names

    def iter_arrays(self, sequences: Sequences) -> Iterator[np.ndarray]:
        """Yield the (rows,) values of each of `names`: float32, or bool for a flag."""
        for name, profile in self._input_profile.items():
            if profile.categories is None:
                # Scaling in float64 preserves the precision of very large and very small numbers.
                values = sequences[name].astype(np.float64, copy=False)
                empty_mask = np.isnan(values)
                with np.errstate(over="ignore"):  # The caller rejects an infinite feature.
                    scaled = ((values - profile.median) / profile.spread).astype(np.float32)
                scaled[empty_mask] = 0
                yield scaled
            else:
                text = sequences.get_column(name).alias("").cast(pl.String)
                empty_mask = text.is_null().to_numpy()
                categories = text.cast(pl.Enum(profile.categories), strict=False)
                codes = categories.to_physical().to_numpy()  # NaN for any other value
                for code in range(len(profile.categories)):
                    yield codes == code
            if profile.has_empty:
                yield empty_mask


def list_input_features(profile: Profile) -> list[str]:
    """Return the names of the features that the part `inputs` computes for these columns."""
    names = []
    for name, column_profile in profile.items():
        if column_profile.categories is None:
            names.append(name)
        elif column_profile.has_all_categories:
            names += [f"{name}={category}" for category in column_profile.categories]
        else:
            raise TaskError(
                f"The task's `inputs` name {name}, which has over {MAX_CATEGORY_COUNT} distinct "
                "text values. Remove it from `inputs`: your own features can still use it.",
                key="inputs",
            )
        if column_profile.has_empty:
            names.append(name + EMPTY_SUFFIX)
    return names
