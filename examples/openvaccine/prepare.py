"""Converts the competition's JSON, one record per molecule, to tables with one row per base.

    python prepare.py data

The data directory must contain Kaggle's train.json, test.json and bpps/. This script writes
train.parquet and test.parquet to it.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

TARGETS = ("reactivity", "deg_Mg_pH10", "deg_Mg_50C", "deg_pH10", "deg_50C")
MIN_SIGNAL_TO_NOISE = 0.5  # Below this ratio, a molecule's labels are mostly noise.
MIN_PROBABILITY = 1e-12  # keeps the logarithm in the entropy finite


def find_partners(structure: str) -> list[int | None]:
    """Return each position's partner in the dot-bracket `structure`, or None if it is unpaired."""
    partners: list[int | None] = [None] * len(structure)
    open_positions = []
    for position, symbol in enumerate(structure):
        if symbol == "(":
            open_positions.append(position)
        elif symbol == ")":
            partner = open_positions.pop()
            partners[position] = partner
            partners[partner] = position
    return partners


def build_base_table(molecule: dict[str, Any], pairing_matrix: np.ndarray) -> pl.DataFrame:
    """Return one row per base. `pairing_matrix` has the (bases, bases) pairing probabilities."""
    bases = np.array(list(molecule["sequence"]))
    length = len(bases)
    paired_probabilities = pairing_matrix.sum(axis=1)
    # Each row is a distribution over the partners, whose last entry is for being unpaired.
    distributions = np.column_stack([pairing_matrix, 1 - paired_probabilities])
    distributions = distributions.clip(MIN_PROBABILITY)
    columns = {
        "id_seqpos": [f"{molecule['id']}_{position}" for position in range(length)],
        "id": molecule["id"],
        "position": np.arange(length),
        "seq_scored": molecule["seq_scored"],
        "base": bases,
        "structure": list(molecule["structure"]),
        "loop": list(molecule["predicted_loop_type"]),
        "partner": pl.Series(find_partners(molecule["structure"]), dtype=pl.Int64),
        "p_paired": paired_probabilities,
        "p_best_partner": pairing_matrix.max(axis=1),
        "pairing_entropy": -(distributions * np.log(distributions)).sum(axis=1),
        **{f"p_with_{base}": pairing_matrix[:, bases == base].sum(axis=1) for base in "ACGU"},
    }
    if "signal_to_noise" in molecule:
        columns["signal_to_noise"] = float(molecule["signal_to_noise"])
        for target in TARGETS:
            labels = pl.Series(molecule[target], dtype=pl.Float64)
            columns[target] = labels.extend_constant(None, length - len(labels))
    return pl.DataFrame(columns)


def main(data_directory: Path) -> None:
    for split in ("train", "test"):
        lines = (data_directory / f"{split}.json").read_text(encoding="utf-8").splitlines()
        base_tables = []
        for molecule in map(json.loads, lines):
            # A test molecule has no signal_to_noise, and is always included.
            if molecule.get("signal_to_noise", MIN_SIGNAL_TO_NOISE) >= MIN_SIGNAL_TO_NOISE:
                pairing_matrix = np.load(data_directory / "bpps" / f"{molecule['id']}.npy")
                base_tables.append(build_base_table(molecule, pairing_matrix))
        output_path = data_directory / f"{split}.parquet"
        pl.concat(base_tables).write_parquet(output_path)
        print(f"Wrote {len(base_tables):,} molecules to {output_path}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
