"""Fixtures for the couplet tests: a synthetic corpus, a model trained on it, and small networks."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import Project

from vent import api
from vent.couplets.recipes import PRESETS
from vent.couplets.vocabulary import Vocabulary

# Each second line of the synthetic corpus is a character-wise substitution of its first line.
FIRST_LINE_ALPHABET = "天山风春日江云花东南"
SECOND_LINE_ALPHABET = "地水雨秋月海雾草西北"
SUBSTITUTION_TABLE = str.maketrans(FIRST_LINE_ALPHABET, SECOND_LINE_ALPHABET)


def generate_pairs(pair_count, seed):
    """Return `pair_count` synthetic pairs with line lengths from 3 to 5."""
    rng = np.random.default_rng(seed)
    pairs = []
    for _ in range(pair_count):
        length = rng.integers(3, 6)
        first_line = "".join(rng.choice(list(FIRST_LINE_ALPHABET), length))
        pairs.append((first_line, first_line.translate(SUBSTITUTION_TABLE)))
    return pairs


@pytest.fixture(scope="session")
def pairs_by_split():
    return {"train": generate_pairs(500, seed=0), "test": generate_pairs(40, seed=1)}


@pytest.fixture(scope="session")
def tiny_model_options():
    """CLI options that reduce the model size and the batch size."""
    return ["--set=width=24", "--set=layers=1", "--set=feed_forward=32", "--set=batch_size=128"]


@pytest.fixture(scope="session")
def template_project(tmp_path_factory, pairs_by_split, tiny_model_options):
    """A read-only project with train.tsv, test.tsv and the finished model `toy`."""
    project = Project(tmp_path_factory.mktemp("couplets"))
    for split_name, pairs in pairs_by_split.items():
        text = "".join(f"{first_line}\t{second_line}\n" for first_line, second_line in pairs)
        (project / f"{split_name}.tsv").write_text(text, encoding="utf-8")
    project.run("couplet", "train", "train.tsv", "--name=toy", "--epochs=12", *tiny_model_options)
    return project


@pytest.fixture
def model_project(template_project, tmp_path):
    """A writable copy of `template_project`."""
    return Project(shutil.copytree(template_project.directory, tmp_path / "project"))


@pytest.fixture(scope="session")
def writer(template_project):
    """A writer for the model `toy`. It is shared, so the model is loaded and traced once."""
    return api.couplet_writer("toy", work=template_project / "work")


@pytest.fixture(scope="session", params=["small", "published"])
def network(request):
    """An untrained network of width 16 with 10 tokens, for each architecture."""
    # Imported lazily, so that tests without a model do not load Keras.
    from vent.couplets.model import build_network
    from vent.models.trainer import build_seeded_network

    recipe = replace(PRESETS[request.param], width=16, layers=2, heads=2, feed_forward=16)
    vocabulary = Vocabulary("山月水风云日")
    return build_seeded_network(lambda: build_network(recipe, vocabulary), 1, bfloat16=False)


@pytest.fixture
def write_input_file(tmp_path):
    """A function that writes `text` to `file_name` in `tmp_path` and returns the path."""

    def write_file(text, file_name="corpus.txt", encoding="utf-8"):
        path = tmp_path / file_name
        path.write_bytes(text.encode(encoding))
        return path

    return write_file
