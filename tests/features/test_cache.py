import numpy as np
import polars as pl
import pytest
from support import make_breaths

from vent import api


def test_the_cache_key_depends_on_the_values_and_not_on_the_row_order(project):
    def build_and_count_entries(table):
        project.write_table("data/train.csv", table)
        project.run("features")
        return len(list((project / "work/features").glob("*/table.bin")))

    assert build_and_count_entries(make_breaths()) == 1
    assert build_and_count_entries(make_breaths().reverse()) == 1
    assert build_and_count_entries(make_breaths().with_columns(pl.col("u_in") * 0.999)) == 2


@pytest.mark.parametrize("file_name", ["table.bin", "index.npz", "manifest.json"])
@pytest.mark.parametrize("corruption", ["truncated", "zeroed", "deleted"])
def test_a_corrupt_entry_is_rebuilt(file_name, corruption, tmp_path):
    original = api.features(make_breaths(), work=tmp_path)[0]
    expected = np.stack(original.columns)
    path = next(tmp_path.glob(f"features/*/{file_name}"))
    content = path.read_bytes()
    path.unlink()
    if corruption == "truncated":
        path.write_bytes(content[:150])
    elif corruption == "zeroed":
        path.write_bytes(content[:150] + bytes(200) + content[350:])
    rebuilt_features = api.features(make_breaths(), work=tmp_path)[0]
    np.testing.assert_array_equal(np.stack(rebuilt_features.columns), expected)
    np.testing.assert_array_equal(rebuilt_features.scaling, original.scaling)
