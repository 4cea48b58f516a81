"""The settings of boosted trees, and the preset `trees`, which sizes them for a table.

The rules were fitted by out-of-fold score on well logs, engines' sensors and proteins.
"""

from dataclasses import dataclass, replace

import numpy as np

from vent.features.context import ContextPart
from vent.features.inputs import list_input_features
from vent.models.recipe import Recipe
from vent.models.row_estimators.base import build_row_recipe
from vent.models.sizing import build_sample_profile, estimate_training_label_count
from vent.runtime.settings import bounded_field, choice_field
from vent.tables.sequences import Sequences

MAX_CELL_COUNT = 2e8  # of the float32 matrix that one model learns
# A round's cost is its rows, times the features that a tree reads, times its trees. A core takes
# about a minute for this total.
MAX_TOTAL_COST = 5e9


@dataclass(frozen=True)
class TreesRecipe(Recipe):
    estimator_name = "trees"

    rounds: int = bounded_field(300, 1, 100_000)
    early_stopping: bool = True  # whether `rounds` is only the maximum
    learning_rate: float = bounded_field(0.1, 1e-4, 1)
    leaves: int = bounded_field(15, 2, 4096)
    leaf_rows: int = bounded_field(20, 1, 1_000_000)  # the minimum in a leaf
    feature_fraction: float = bounded_field(0.3, 0.01, 1)
    max_rows: int = bounded_field(1_000_000, 100, 2**31 - 1)  # A model learns a sample this large.
    objective: str = choice_field("metric", "squared", "absolute")  # the loss of a number

    @property
    def is_bounded(self) -> bool:
        return True


def build_trees_recipe(train: Sequences) -> TreesRecipe:
    """Return a recipe for `train`. Costlier rounds are fewer, and have a higher learning rate."""
    table_schema = train.table_schema
    profile = build_sample_profile(train)
    context = ContextPart("context", profile, causal=table_schema.causal)
    feature_count = len(list_input_features(profile)) + len(context.names)
    feature_fraction = round(float(np.clip(3 / feature_count**0.5, 0.01, 0.8)), 2)
    max_rows = int(np.clip(MAX_CELL_COUNT / feature_count, 10_000, TreesRecipe.max_rows))
    row_count = min(estimate_training_label_count(train), max_rows)
    round_cost = row_count * feature_count * feature_fraction * table_schema.output_layout.width
    return replace(
        build_row_recipe(TreesRecipe, train),
        rounds=int(np.clip(MAX_TOTAL_COST / round_cost, 100, 2000)),
        learning_rate=round(float(np.clip(0.01 * round_cost**0.15, 0.04, 0.25)), 2),
        leaves=int(np.clip(row_count**0.5 / 10, 6, 100)),
        leaf_rows=int(np.clip(row_count / 50, 2, 20)),
        feature_fraction=feature_fraction,
        max_rows=max_rows,
    )
