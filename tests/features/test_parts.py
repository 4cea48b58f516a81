"""User-defined feature parts: polars expressions and pandas functions."""

import re
import tomllib

import numpy as np
import polars as pl
import pytest
from support import QUICK_OPTIONS, REPOSITORY, SHARED_DIRECTORY, make_breaths, needs_shared

from vent import api
from vent.features import cache
from vent.runtime.errors import FeatureError, UserCodeError

INPUTS = ["R", "C", "time_step", "u_in", "u_out"]
HEADER = "import pandas as pd\nimport polars as pl\nfrom vent import api\nu_in = pl.col('u_in')\n"


def compute_columns(train, work_directory, test=None, **settings):
    """Return the uncropped features by name: those of `test` if it is given, or else of `train`."""
    settings = {"crop": False} | settings
    train_features, test_features = api.features(
        train, test, settings=settings, work=work_directory
    )
    features = train_features if test is None else test_features
    return dict(zip(features.names, features.feature_columns, strict=True))


def assert_columns_close(actual, expected):
    assert set(actual) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-5, atol=1e-6, err_msg=name)


def run_invalid_part(project, source):
    """Return the error of `vent cv` with `part` from this source, which must create no run."""
    project.write_table("data/train.csv", make_breaths())
    (project / "mine.py").write_text(HEADER + source)
    error = project.run_expecting_error(
        "cv", "--preset=small", "--set=features=physics,mine.py:part"
    )
    assert not list((project / "work").glob("runs/*/"))
    return error


def test_the_published_features_as_a_pandas_function_equal_the_built_in_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CHUNK_ROWS", 50)  # so that each chunk lacks most one-hot columns
    table = make_breaths(24, 20).with_columns(
        C=pl.lit(np.repeat(np.resize([10, 20, 50, 50], 24), 20))
    )
    function = f"{REPOSITORY}/tests/features/published_in_pandas.py:add_features"
    built_in = compute_columns(table, tmp_path, features="published")
    assert len(built_in) == 64
    assert_columns_close(compute_columns(table, tmp_path, features=["inputs", function]), built_in)

    single_breath = table.head(20).drop("pressure")
    assert_columns_close(
        compute_columns(table, tmp_path, single_breath, features=["inputs", function]),
        compute_columns(table, tmp_path, single_breath, features="published"),
    )


@needs_shared
def test_the_published_function_works_unmodified(tmp_path):
    text = (
        (SHARED_DIRECTORY / "sources/ventilator-transformer.txt").read_text().replace("\xa0", " ")
    )
    source = text[text.index("def add_features") : text.index("train = add_features")]
    (tmp_path / "article.py").write_text(f"import numpy as np\nimport pandas as pd\n{source}")
    table = SHARED_DIRECTORY / "ventilator/real_80_steps.csv"
    intermediate_names = [
        "one",
        "count",
        *(f"breath_id_lag{end}" for end in ("", "2", "same", "2same")),
    ]
    parts = ["inputs", f"{tmp_path}/article.py:add_features"]
    assert_columns_close(
        compute_columns(table, tmp_path, features=parts, drop=intermediate_names),
        compute_columns(table, tmp_path, features="published"),
    )


def test_parts_see_extra_columns_replace_earlier_features_and_are_dropped(tmp_path):
    table = make_breaths(2, 3).with_columns(
        u_in=pl.Series([1.0, 2, 4, 8, 16, 32]), heat=pl.col("id") * 2
    )
    first_part = [pl.col("u_in").shift(1).alias("invalid"), pl.col("heat"), pl.lit(0).alias("sum")]
    second_part = {
        "sum": api.running_sum("u_in"),
        "lag": api.lag("heat"),
        "change": api.change("u_in"),
    }

    def add_sum_and_reverse(df):
        return df.assign(both=df["heat"] + df["u_in"]).iloc[::-1]

    actual = compute_columns(
        table, tmp_path, features=[first_part, second_part, add_sum_and_reverse], drop=["invalid"]
    )
    expected = {
        "heat": [2, 4, 6, 8, 10, 12],
        "sum": [1, 3, 7, 8, 24, 56],
        "lag": [0, 2, 4, 0, 8, 10],
        "change": [0, 1, 2, 0, 8, 16],
        "both": [3, 6, 10, 16, 26, 44],
    }
    expected |= {name: table[name] for name in INPUTS}
    assert_columns_close(actual, expected)


def test_no_part_receives_the_target(tmp_path):
    def copy_columns(df):
        return df.join(df.add_prefix("pandas "))

    table = (
        make_breaths()
        .with_columns(pl.col("pressure").alias("Pressure "), heat=1.5)
        .drop("pressure")
    )
    actual = compute_columns(
        table, tmp_path, features=[[pl.all().name.prefix("polars ")], copy_columns]
    )
    assert {"polars heat", "pandas heat"} <= set(actual)
    for values in actual.values():
        assert not np.allclose(values, table["Pressure "])


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("part = [(u_in.shift(1).over('breath_id') > 5).alias('x')]", "mine.py:part"),
        ("part = [(1 / (pl.col('id') - 10)).alias('x')]", "step 1 of breath 4"),
        (
            "def part(df): return df.assign(x=df.groupby('breath_id').u_in.diff())",
            "step 0 of breath 1",
        ),
        ("def part(df): return df.assign(x='text')", "mine.py:part"),
        ("part = [u_in.shift(1, fill_value=0).alias('x')]", '.over("breath_id")'),
        ("part = [(u_in - u_in.mean()).alias('x')]", '.over("breath_id")'),
        ("def part(df): return df.assign(x=df.u_in.cumsum())", 'groupby("breath_id")'),
        (
            "def part(df): return df.assign(x=df.groupby('R').u_in.transform('max'))",
            'groupby("breath_id")',
        ),
    ],
)
def test_an_invalid_feature_raises_before_a_run_is_created(source, detail, project):
    error = run_invalid_part(project, source)
    assert isinstance(error, FeatureError)
    assert error.features == ["x"]
    assert detail in str(error)


@pytest.mark.parametrize(
    "source",
    [
        "def part(df): return df.head(3)",
        "def part(df): df['x'] = 1",
        "def part(df): return pd.concat([df, df.u_in], axis=1)",
        "part = [u_in * 2]",
        "part = 3",
    ],
    ids=["missing rows", "no frame", "duplicate name", "no alias", "wrong type"],
)
def test_a_part_that_violates_its_contract_raises_before_a_run_is_created(source, project):
    error = run_invalid_part(project, source)
    assert isinstance(error, UserCodeError)
    assert error.part == "mine.py:part"


@pytest.mark.parametrize(
    ("source", "details"),
    [
        ("def part(df):\n    return 1 / 0", ["mine.py, line 6", "ZeroDivisionError"]),
        ("def part(df)", ["mine.py, line 5", "SyntaxError"]),
        ("import absent_library", ["line 5", "ModuleNotFoundError", "absent_library"]),
        ("part = [pl.col('u_inn').alias('x')]", ["u_inn"]),
        ("other = []", ["mine.py", "'part'"]),
    ],
)
def test_an_exception_in_a_part_is_reported_with_its_location(source, details, project):
    message = str(run_invalid_part(project, source))
    assert all(detail in message for detail in details), message


@pytest.mark.parametrize(
    "source", ["part = [pl.col('{}').alias('x')]", "def part(df): return df.assign(x=df['{}'])"]
)
def test_reading_a_target_extends_the_error_of_a_missing_column(source, project):
    missing_error = run_invalid_part(project, source.format("humidity"))
    target_error = run_invalid_part(project, source.format("pressure"))
    assert type(target_error) is type(missing_error)
    assert vars(target_error) == vars(missing_error)
    assert str(target_error).count("pressure") > str(missing_error).count("humidity")


@pytest.mark.parametrize(
    ("recipe", "details"),
    [
        ("widht = 8", ["mine.toml", "'widht'", "width"]),
        ("epochs = 2.5", ["mine.toml", "epochs", "2.5"]),
        ("epochs = ", ["mine.toml", "TOML"]),
        ("preset = 'huge'", ["preset", "small, large", "published"]),
        ("block = 'absent.py:f'", ["absent.py"]),
        ("loss = 'absent.module:f'", ["absent.module"]),
        ("loss = 'hubert'", ["loss", "absolute, huber"]),
        ("drop = ['low_pas']", ["'low_pas'", "low_pass"]),
        ("features = []", ["features"]),
        ("target_weights = {presure = 2}", ["presure", "pressure"]),
        ("target_weights = {pressure = -1}", ["weights"]),
    ],
)
def test_the_error_of_an_invalid_recipe_names_the_setting(recipe, details, project):
    project.write_table("data/train.csv", make_breaths())
    (project / "mine.toml").write_text(recipe)
    message = str(project.run_expecting_error("features", "--recipe", "mine.toml"))
    assert all(detail in message for detail in details), message


def test_a_file_resolves_relative_to_its_recipe_and_a_package_on_sys_path(
    project, tmp_path, monkeypatch
):
    project.write_table("data/train.csv", make_breaths())
    for directory, module_name, name in (
        (project / "ideas", "mine", "a"),
        (tmp_path / "team", "shared", "b"),
    ):
        directory.mkdir()
        (directory / f"{module_name}.py").write_text(f"{HEADER}part = [u_in.alias('{name}')]")
    (tmp_path / "team/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    recipe = '\ufefffeatures = ["mine.py:part", "team.shared:part"]\r\ndrop = ["a"]'
    (project / "ideas/r.toml").write_text(recipe)
    command = ["features", "--recipe", "ideas/r.toml"]
    assert project.run_json(*command)["features"] == ["b"]
    assert project.run_json(*command, "--set", "drop=b")["features"] == ["a"]


def test_modified_inputs_are_retained_and_flag_arithmetic_does_not_overflow(tmp_path):
    def clip_input(df):
        df["u_in"] = df["u_in"].clip(upper=50)
        return df.set_index("id")

    train = make_breaths().with_columns(u_in=pl.col("u_in") / (1 + 9 * (pl.col("breath_id") > 1)))
    expressions = [((1 - pl.col("u_out")) * 100 * 2).alias("target flow")]
    settings = {"features": [clip_input, expressions], "crop": False}
    test = train.filter(pl.col("breath_id") > 1)
    feature_tables = api.features(train, test, settings=settings, work=tmp_path)
    for features, table in zip(feature_tables, (train, test), strict=True):
        assert features.names == [*INPUTS, "target flow"]
        np.testing.assert_allclose(features.columns[3], table["u_in"].clip(0, 50), rtol=1e-6)
        np.testing.assert_array_equal(features.columns[5], 200 * (1 - table["u_out"]))


@pytest.mark.parametrize("earlier_parts", [[], ["inputs"], ["physics"]])
def test_a_pandas_function_yields_every_numeric_column_except_the_ids(earlier_parts, tmp_path):
    def add_features(df):
        df["cumulative u_in"] = df.groupby("breath_id")["u_in"].cumsum()
        return df

    table = make_breaths().with_columns(heat=pl.col("id") % 5, note=pl.lit("text"))
    actual = compute_columns(table, tmp_path, features=[*earlier_parts, add_features])
    expected = table.select(
        *INPUTS, "heat", pl.col("u_in").cum_sum().over("breath_id").alias("cumulative u_in")
    )
    assert_columns_close({name: actual[name] for name in expected.columns}, expected.to_dict())
    assert not {"id", "breath_id", "pressure", "note"} & set(actual)


def test_one_error_lists_all_invalid_features_and_a_valid_drop_setting(project):
    source = """
def part(df):
    for lag in (1, 2):
        df[f"id lag {lag}"] = df["breath_id"].shift(lag, fill_value=0)
    df["gap"] = df.groupby("breath_id")["u_in"].diff()
    df["word"] = "text"
    df["running"] = df["u_in"].cumsum()
    return df.assign(valid=df["u_in"] * 2)
"""
    project.write_table("data/train.csv", make_breaths())
    project.write_table("data/test.csv", make_breaths(3, seed=1))
    (project / "mine.py").write_text(source)
    recipe = 'features = ["mine.py:part"]\n'
    (project / "mine.toml").write_text(recipe)
    error = project.run_expecting_error("features", "--recipe=mine.toml", "--set=drop=R")
    assert isinstance(error, FeatureError)
    assert set(error.features) == {"id lag 1", "id lag 2", "gap", "word", "running"}
    line = re.search("^drop = .*", str(error), re.MULTILINE)[0]
    assert set(tomllib.loads(line)["drop"]) == {"R", *error.features}
    (project / "mine.toml").write_text(recipe + line)
    assert project.run_json("features", "--recipe=mine.toml")["features"] == [*INPUTS[1:], "valid"]


@pytest.mark.parametrize(
    "new_content", ["5,1\n20,2\n50,30", "5,3\n20,2\n50,1"], ids=["one", "swapped"]
)
def test_a_changed_data_file_rebuilds_the_cache_and_the_run_rejects_it(
    new_content, simulated_project, monkeypatch
):
    source = """
def part(df):
    return df.merge(pd.read_csv("gains.csv", names=["R", "gain"]), on="R", how="left")
"""
    (simulated_project / "mine.py").write_text(HEADER + source)
    (simulated_project / "gains.csv").write_text("5,1\n20,2\n50,3")
    arguments = ["cv", *QUICK_OPTIONS, "--set=features=mine.py:part", "--time-limit=0.001s"]
    name = simulated_project.run_json(*arguments)["run"]
    (simulated_project / "gains.csv").write_text(new_content)

    assert "gain" in str(simulated_project.run_expecting_error("cv", "--name", name))
    assert simulated_project.run_json(*arguments)["run"] != name
    monkeypatch.chdir(simulated_project.directory)
    actual = api.features(settings={"features": "mine.py:part"})[0].frame()
    expected = {tuple(map(int, line.split(","))) for line in new_content.split()}
    assert set(actual.select("R", "gain").rows()) == expected
