"""examples/openvaccine/, on synthetic molecules in the competition's format."""

import json
import runpy
import shutil

import numpy as np
import polars as pl
import pytest
from support import REPOSITORY

from vent import api

TARGETS = ["reactivity", "deg_Mg_pH10", "deg_Mg_50C", "deg_pH10", "deg_50C"]
HAIRPIN_LENGTH = 7


def make_molecule(data_directory, molecule_id, tail_length, **fields):
    """Write a hairpin's pairing matrix, and return its JSON line. Its pairs are (0, 6), (1, 5)."""
    rng = np.random.default_rng(list(molecule_id.encode()))
    length = HAIRPIN_LENGTH + tail_length
    pairing_matrix = np.zeros((length, length))
    pairing_matrix[[0, 6, 1, 5], [6, 0, 5, 1]] = 0.5
    np.save(data_directory / "bpps" / f"{molecule_id}.npy", pairing_matrix)
    record = {
        "id": molecule_id,
        "sequence": "GAAAAUC" + "".join(rng.choice(list("ACGU"), tail_length)),
        "structure": "((...))" + "." * tail_length,
        "predicted_loop_type": "SSHHHSS" + "E" * tail_length,
        "seq_scored": length - 2,
        **fields,
    }
    return json.dumps(record)


@pytest.fixture(autouse=True)
def _prepared_example(tmp_path, monkeypatch):
    """Change to a copy of the example, and run prepare.py on 9 training and 2 test molecules."""
    shutil.copytree(REPOSITORY / "examples/openvaccine", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    data_directory = tmp_path / "data"
    (data_directory / "bpps").mkdir(parents=True)
    rng = np.random.default_rng(0)
    train_lines = []
    for index, signal_to_noise in enumerate([-0.1, *range(1, 9)]):
        fields = {target: rng.random(13).tolist() for target in TARGETS}
        fields["signal_to_noise"] = signal_to_noise
        train_lines.append(make_molecule(data_directory, f"id_{index}", 8, **fields))
    test_lines = [
        make_molecule(data_directory, "id_a", 8),
        make_molecule(data_directory, "id_b", 12),
    ]
    (data_directory / "train.json").write_text("\n".join(train_lines))
    (data_directory / "test.json").write_text("\n".join(test_lines))
    runpy.run_path("prepare.py")["main"](data_directory)


def test_prepare_filters_noisy_molecules_and_computes_pairing_features():
    train = pl.read_parquet("data/train.parquet")
    assert train["id"].n_unique() == 8
    assert train["partner"].head(HAIRPIN_LENGTH).to_list() == [6, 5, None, None, None, 1, 0]
    assert train["p_with_C"].head(2).to_list() == [0.5, 0]
    expected_entropies = [np.log(2), np.log(2), 0]
    assert train["pairing_entropy"].head(3).to_list() == pytest.approx(expected_entropies, abs=1e-9)


def test_partner_layer_gathers_the_state_at_each_offset():
    offsets = api.features(recipe="pairs.toml")[0].frame()["offset"].head(HAIRPIN_LENGTH)
    assert offsets.to_list() == [6, 4, 0, 0, 0, -4, -6]
    states = np.arange(1, HAIRPIN_LENGTH + 1, dtype=np.float32).reshape(1, HAIRPIN_LENGTH, 1)
    partner_layer = runpy.run_path("pairs.py")["Partner"]()
    partner_states = partner_layer(states, offsets.to_numpy()[None])
    assert np.ravel(partner_states).tolist() == [7, 6, 0, 0, 0, 2, 1]


def test_pairs_recipe_trains_and_produces_a_submission():
    api.cv(folds=2, recipe="pairs.toml", settings={"epochs": 1, "blocks": 2, "width": 8})
    submission = api.ensemble().submission
    assert submission.columns == ["id_seqpos", *TARGETS]
    assert submission["id_seqpos"][[0, -1]].to_list() == ["id_a_0", "id_b_18"]
