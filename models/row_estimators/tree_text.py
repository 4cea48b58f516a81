"""Validates a model in LightGBM's text format.

LightGBM's parser trusts its input: a wrong length or index makes it abort, loop or read out of
bounds. It therefore gets only text that this module has rebuilt from validated arrays.
"""

from dataclasses import dataclass, fields

import numpy as np

# The `decision_type` of a numeric split: 2 times a default direction, plus 4 times a missing type.
NUMERIC_DECISION_TYPES = frozenset({0, 2, 4, 6, 8, 10})


@dataclass(frozen=True)
class Tree:
    """The fields are LightGBM's. Each is (leaves - 1,), except `leaf_value`, which is (leaves,).

    A child is the index of a later split, or the bitwise complement of a leaf's index.
    """

    split_feature: list[int]
    threshold: list[float]
    decision_type: list[int]
    left_child: list[int]
    right_child: list[int]
    leaf_value: list[float]


def parse_trees(text: str, feature_count: int, score_count: int) -> list[Tree]:
    """Return the trees of a model that has `score_count` in each round. Raises ValueError."""
    body, separator, _ = text.partition("\nend of trees")
    if not separator:
        raise ValueError("the text is truncated")
    header, *sections = map(_parse_section, body.split("\nTree="))
    expected_header = {
        "max_feature_idx": [str(feature_count - 1)],
        "num_tree_per_iteration": [str(score_count)],
    }
    for key, expected in expected_header.items():
        if header.get(key) != expected:
            raise ValueError(f"`{key}` is {header.get(key)!r:.40}; expected {expected[0]}")
    expected_count = len(header.get("tree_sizes", []))
    if not sections or len(sections) != expected_count or len(sections) % score_count:
        raise ValueError(f"it has {len(sections)} trees; `tree_sizes` lists {expected_count}")
    return [_parse_tree(section, feature_count) for section in sections]


def format_trees(trees: list[Tree], feature_count: int, score_count: int) -> str:
    """Return the minimal text from which LightGBM predicts the raw scores of `trees`."""
    lines = [
        "tree",
        f"num_class={score_count}",
        f"num_tree_per_iteration={score_count}",
        "label_index=0",
        f"max_feature_idx={feature_count - 1}",
        "feature_names=" + " ".join(f"Column_{index}" for index in range(feature_count)),
        "feature_infos=" + " ".join(["none"] * feature_count),
        "",
    ]
    for index, tree in enumerate(trees):
        lines += [f"Tree={index}", f"num_leaves={len(tree.leaf_value)}", "num_cat=0"]
        lines += [f"{key}={' '.join(map(repr, values))}" for key, values in vars(tree).items()]
        lines += ["", ""]
    return "\n".join([*lines, "end of trees", ""])


def _parse_section(text: str) -> dict[str, list[str]]:
    pairs = (line.partition("=") for line in text.split("\n"))
    return {key: values.split() for key, _, values in pairs}


def _parse_tree(section: dict[str, list[str]], feature_count: int) -> Tree:
    leaf_count = len(section.get("leaf_value", []))
    arrays: dict[str, list] = {}
    for field in fields(Tree):
        parse_value = float if field.type == list[float] else int
        values = list(map(parse_value, section.get(field.name, [])))
        if field.name != "leaf_value" and len(values) != leaf_count - 1:
            raise ValueError(f"`{field.name}` has {len(values)} values for {leaf_count} leaves")
        arrays[field.name] = values
    tree = Tree(**arrays)
    if not np.isfinite(tree.threshold + tree.leaf_value).all():
        raise ValueError("a threshold or a leaf's value is not finite")
    if not all(0 <= index < feature_count for index in tree.split_feature):
        raise ValueError(f"a split reads none of the {feature_count} features")
    if not NUMERIC_DECISION_TYPES.issuperset(tree.decision_type):
        raise ValueError("a split is not numeric")
    # If each node but the root has exactly one parent, no path from the root has a cycle.
    children = sorted(tree.left_child + tree.right_child)
    if children and children != [*range(-leaf_count, 0), *range(1, leaf_count - 1)]:
        raise ValueError("the splits do not form a tree")
    return tree
