"""Characterization tests: command outputs on generated data must equal tests/golden/*.json.

The tests use the CLI only, and ignore message wording. Regenerate the expected values with
`VENT_UPDATE_GOLDEN=1 pytest tests/test_golden.py`, and review the diff.
"""

import json
import math
import os
from pathlib import Path

import numpy as np
import polars as pl
from click.testing import CliRunner

from vent.cli.main import vent

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
# Keyword arguments of math.isclose, for figures that depend on no network.
EXACT = {"rel_tol": 1e-6, "abs_tol": 1e-6}
# For figures of trained networks, whose float32 rounding depends on the CPU.
TRAINED = {"rel_tol": 2e-3, "abs_tol": 2e-3}
# For errors of snapped network predictions: one of 25 steps may move by a sensor level, 0.0703.
SNAPPED_ERROR = {"rel_tol": 2e-3, "abs_tol": 3e-3}
# For snapped network predictions, and intervals over few breaths: up to one sensor level.
SNAPPED_VALUE = {"rel_tol": 0, "abs_tol": 0.075}
FREE_TEXT_KEYS = {"caveat", "verdict", "why", "resume"}
SAMPLE_ROW_COUNT = 7

TINY_NETWORK = ["--preset=small", "--set=width=8", "--set=heads=2", "--set=feed_forward=8"]
TINY_NETWORK += ["--set=blocks=1", "--set=batch_size=8", "--set=learning_rate=0.005"]
# Both table scenarios have this network, 6 features and 3 outputs, so one trace can serve both.
TABLE_NETWORK = [*TINY_NETWORK, "--set=block=convolution", "--set=weight_decay=0.1"]
TABLE_NETWORK += ["--set=dropout=0", "--epochs=2"]

PRESS_TASK = """
id = "key"
sequence = "cycle"
order = "tick"
inputs = ["drive", "heat", "alloy"]
targets = ["force", "torque"]
auxiliary = ["wear"]
scored = "tick < 10"
weight = "1 / noise"
group = "operator"
by = { metal = ["alloy"] }
metric = "rmse"
missing = [-999]
"""
PANEL_TASK = """
sequence = "shop"
order = "day"
inputs = ["price", "traffic", "region"]
targets = ["sales", "returns"]
auxiliary = ["stock"]
metric = "rmse"
validation_gap = 1
"""


def run_command(*arguments):
    """Run vent in the current directory, and return its standard output."""
    result = CliRunner().invoke(vent, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def normalize_json(value, key=""):
    """Replace durations and free text with placeholders, and round floats to 9 digits."""
    if value is None:
        return None
    if "seconds" in key:
        return "<seconds>"
    if key in FREE_TEXT_KEYS:
        return "<text>"
    if key == "left_out" and isinstance(value, dict):
        return {name: normalize_json(reason, "why") for name, reason in value.items()}
    if isinstance(value, dict):
        return {name: normalize_json(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [normalize_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.9g}")
    return value


def find_differences(actual, expected, tolerance, path):
    """Yield a message for each difference in type, key order, length or value."""
    if type(actual) is not type(expected):
        yield f"{path} is {actual!r}; expected {expected!r}"
    elif isinstance(expected, dict):
        if list(actual) != list(expected):
            yield f"{path} has keys {list(actual)}; expected {list(expected)}"
        for key in expected:
            if key in actual:
                yield from find_differences(actual[key], expected[key], tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        if len(actual) != len(expected):
            yield f"{path} has length {len(actual)}; expected {len(expected)}"
        for index, items in enumerate(zip(actual, expected, strict=False)):
            yield from find_differences(*items, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        if not math.isclose(actual, expected, **tolerance):
            yield f"{path} is {actual!r}; expected {expected!r} within {tolerance}"
    elif actual != expected:
        yield f"{path} is {actual!r}; expected {expected!r}"


class Snapshot:
    """The labeled outputs of one scenario, each with the tolerance of its floats."""

    def __init__(self, name):
        self.path = GOLDEN_DIRECTORY / f"{name}.json"
        self.values = {}
        self.tolerances = {}

    def record_value(self, label, value, tolerance=EXACT):
        assert label not in self.values
        self.values[label] = normalize_json(value)
        self.tolerances[label] = tolerance

    def record_command(self, *arguments, tolerance=EXACT):
        """Record and return the --json output of a command."""
        output = json.loads(run_command(*arguments, "--json"))
        self.record_value(" ".join(arguments), output, tolerance)
        return output

    def record_table(self, label, path, tolerance=EXACT, snapped_column=None):
        """Record the header, row count, null counts, means and sampled rows of a CSV file."""
        table = pl.read_csv(path, infer_schema_length=None)
        # A quadratic index sequence does not alias with the sequence length.
        indices = [(index * index * 83 + index) % table.height for index in range(SAMPLE_ROW_COUNT)]
        self.record_value(f"{label}: layout", {"header": table.columns, "row_count": table.height})
        for series in table:
            summary = {"null_count": series.null_count(), "sample": series[indices].to_list()}
            if series.dtype.is_numeric():
                summary["mean"] = series.mean()
            column_tolerance = SNAPPED_VALUE if series.name == snapped_column else tolerance
            self.record_value(f"{label}: {series.name}", summary, column_tolerance)

    def record_ensemble(self, *arguments, tolerance=EXACT, snapped_column=None):
        self.record_command("ensemble", *arguments, tolerance=tolerance)
        label = " ".join(["submission of", *arguments])
        self.record_table(label, "submission.csv", tolerance, snapped_column)

    def record_export(self, run_name, tolerance=EXACT, snapped_column=None):
        run_command("export", run_name, "--out=export")
        paths = sorted(Path("export").iterdir())
        self.record_value(f"export {run_name}", [path.name for path in paths])
        for path in paths:
            self.record_table(f"export {run_name} {path.name}", path, tolerance, snapped_column)

    def record_folds(self, run_name, key_column):
        """Record the folds of each value of `key_column` in the last exported oof.csv."""
        pairs = pl.read_csv("export/oof.csv").select(key_column, "fold").unique().sort(pl.all())
        self.record_value(f"folds of {run_name} by {key_column}", pairs.to_dict(as_series=False))

    def record_importance(self, run_name, tolerance):
        """Record the features in name order, because rounding can swap near-equal ranks."""
        output = json.loads(run_command("importance", run_name, "--sample=8", "--json"))
        output["features"].sort(key=lambda feature: next(iter(feature.values())))
        self.record_value(f"importance {run_name}", output, tolerance)

    def record_default_names(self, *presets):
        """Record the runs that `vent cv` creates when it stops before the first epoch."""
        for preset in presets:
            self.record_command("cv", f"--preset={preset}", "--time-limit=0.001s")

    def assert_matches_golden(self):
        if os.environ.get("VENT_UPDATE_GOLDEN") == "1":
            lines = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in self.values.items()]
            GOLDEN_DIRECTORY.mkdir(exist_ok=True)
            self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        expected = json.loads(self.path.read_text(encoding="utf-8"))
        assert list(self.values) == list(expected)
        differences = []
        for label, actual in self.values.items():
            tolerance = self.tolerances[label]
            differences.extend(find_differences(actual, expected[label], tolerance, f"[{label}]"))
        assert not differences, "\n".join(differences)


def make_noise(row_count, seed):
    """Return uniform noise in [-1, 1] with 3 decimals. RandomState's stream is version-stable."""
    return np.random.RandomState(seed).randint(-1000, 1001, row_count) / 1000


def write_tables(task, train, answers, output_columns):
    Path("task.toml").write_text(task, encoding="utf-8")
    Path("data").mkdir()
    train.write_csv("data/train.csv")
    answers.write_csv("data/answers.csv")
    answers.drop(output_columns).write_csv("data/test.csv")


def make_press_table(cycle_count, seed):
    """Return cycles of 12 steps. `heat` and `force` have empty cells, and `torque` has -999."""
    row_count = cycle_count * 12
    cycle, tick = np.divmod(np.arange(row_count), 12)
    drive, heat, missing = make_noise(3 * row_count, seed).reshape(3, -1)
    names = [f"c{seed}-{index:02}" for index in cycle]
    columns = {
        "key": [f"{name}_{step}" for name, step in zip(names, tick, strict=True)],
        "cycle": names,
        "tick": tick,
        "operator": [f"op{index // 4}" for index in cycle],
        "alloy": np.array(["brass", "steel", "zinc"])[cycle % 3],
        "drive": drive,
        "heat": np.where(missing > 0.8, np.nan, heat + 20),
        "noise": 1.0 + cycle % 2,
        "force": np.where(abs(missing) < 0.05, np.nan, 50 + 10 * drive + 5 * (cycle % 3)),
        "torque": np.where(missing < -0.8, -999, 3 * heat),
        "wear": drive * heat,
    }
    return pl.DataFrame(columns).fill_nan(None)


def make_panel_table():
    """Return 9 shops on a shared clock of 16 days."""
    shop, day = np.divmod(np.arange(9 * 16), 16)
    price, traffic, noise = make_noise(3 * len(day), seed=2).reshape(3, -1)
    columns = {
        "shop": shop,
        "day": day,
        "region": np.array(["east", "north", "west"])[shop % 3],
        "price": price,
        "traffic": np.where(noise > 0.8, np.nan, traffic),
        "sales": 10 - 4 * price + noise,
        "returns": 2 * traffic + noise,
        "stock": price + traffic,
    }
    return pl.DataFrame(columns).fill_nan(None)


def write_breaths():
    """Simulate breaths whose bits, which run names hash, do not depend on the CPU.

    Where `u_out` is 1, `u_in` comes from np.exp, whose last bit varies with the instruction set.
    """
    run_command("simulate", "--train=32", "--test=12")
    u_in = pl.col("u_in")
    rounded = pl.when(u_out=1).then(u_in.round(4)).otherwise(u_in)
    for path in ["data/train.csv", "data/test.csv"]:
        pl.read_csv(path, infer_schema_length=None).with_columns(rounded).write_csv(path)


def record_imported_runs(snapshot, key_columns, output_columns, oof_filter=True):
    """Import runs a, b and c, the labels plus a bias and noise, and record what uses only them.

    `oof_filter` selects the training rows that have an out-of-fold prediction.
    """
    for seed, (name, bias, scale) in enumerate([("a", 0.1, 0.5), ("b", -0.2, 0.6), ("c", 0, 0.9)]):
        for role, source in [("oof", "train"), ("test", "answers")]:
            table = pl.read_csv(f"data/{source}.csv", infer_schema_length=None)
            if role == "oof":
                table = table.filter(oof_filter)
            predictions = table.select(key_columns)
            for index, column in enumerate(output_columns):
                labels = table[column].replace(-999, None).fill_null(0)
                noise = make_noise(table.height, seed=100 + 10 * seed + index)
                predictions = predictions.with_columns(labels + bias + scale * pl.Series(noise))
            predictions.write_csv(f"{name}-{role}.csv")
        snapshot.record_command("import", name, f"--oof={name}-oof.csv", f"--test={name}-test.csv")
    snapshot.record_command("score", "a")
    snapshot.record_command("compare", "a", "b", "c")
    snapshot.record_export("a")
    for method in ["median", "mean", "hill"]:
        snapshot.record_ensemble("a", "b", "c", f"--method={method}")
    snapshot.record_ensemble("a", "b", "--weights=0.7,0.3")
    snapshot.record_ensemble()
    snapshot.record_command("score", "--file=submission.csv", "--answers=data/answers.csv")


def record_trained_run(snapshot, fold_count, fold_column):
    """Train a network on a user's table, and record every command that reads the run."""
    options = [*TABLE_NETWORK, f"--folds={fold_count}"]
    run_name = snapshot.record_command("cv", *options, tolerance=TRAINED)["run"]
    snapshot.record_command("score", run_name, tolerance=TRAINED)
    snapshot.record_export(run_name, TRAINED)
    snapshot.record_folds(run_name, fold_column)
    snapshot.record_ensemble(run_name, tolerance=TRAINED)
    snapshot.record_command("compare", run_name, "a", tolerance=TRAINED)
    snapshot.record_importance(run_name, TRAINED)

    snapshot.record_default_names("small", "large")
    snapshot.record_command("runs", tolerance=TRAINED)


def test_ventilator_outputs_match_golden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snapshot = Snapshot("ventilator")
    write_breaths()
    snapshot.record_table("simulate", "data/train.csv")
    snapshot.record_command("features")
    snapshot.record_command("features", "--preset=published")

    record_imported_runs(snapshot, ["id"], ["pressure"])
    snapshot.record_command("score", "a", "--no-match")
    snapshot.record_command("compare", "a", "b", "--no-match")
    snapshot.record_command("runs", "--no-match")
    snapshot.record_ensemble("a", "b", "c", "--no-match")
    snapshot.record_command("match", "data/train.csv", "--out=matches.csv")
    snapshot.record_table("match", "matches.csv")
    snapshot.record_command("match", "data/test.csv", "--onto=a-test.csv", "--out=onto.csv")
    snapshot.record_table("match --onto", "onto.csv")

    options = [*TINY_NETWORK, "--folds=2", "--epochs=1"]
    matched = snapshot.record_command("cv", *options, tolerance=SNAPPED_ERROR)["run"]
    snapshot.record_command("score", matched, tolerance=SNAPPED_ERROR)
    snapshot.record_export(matched, TRAINED, snapped_column="final")
    snapshot.record_folds(matched, "breath_id")
    snapshot.record_ensemble(matched, tolerance=SNAPPED_ERROR, snapped_column="pressure")

    options += ["--no-match", "--set=block=convolution"]
    unmatched = snapshot.record_command("cv", *options, tolerance=SNAPPED_ERROR)["run"]
    snapshot.record_export(unmatched, TRAINED, snapped_column="final")
    snapshot.record_ensemble(
        unmatched, "--no-match", tolerance=SNAPPED_ERROR, snapped_column="pressure"
    )
    snapshot.record_command("compare", matched, unmatched, tolerance=SNAPPED_VALUE)
    snapshot.record_importance(matched, SNAPPED_ERROR)

    snapshot.record_default_names("small", "large", "published")
    snapshot.record_command("runs", tolerance=SNAPPED_ERROR)
    snapshot.record_command("ensemble", "--method=hill", tolerance=SNAPPED_ERROR)
    snapshot.assert_matches_golden()


def test_grouped_table_outputs_match_golden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snapshot = Snapshot("grouped_table")
    output_columns = ["force", "torque", "wear"]
    write_tables(PRESS_TASK, make_press_table(24, 0), make_press_table(9, 1), output_columns)
    snapshot.record_command("features")
    record_imported_runs(snapshot, ["key"], output_columns)

    record_trained_run(snapshot, fold_count=3, fold_column="cycle")
    snapshot.assert_matches_golden()


def test_forward_panel_outputs_match_golden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snapshot = Snapshot("forward_panel")
    output_columns = ["sales", "returns", "stock"]
    panel, is_training = make_panel_table(), pl.col("day") < 12
    write_tables(PANEL_TASK, panel.filter(is_training), panel.remove(is_training), output_columns)
    snapshot.record_command("features")
    record_imported_runs(snapshot, ["shop", "day"], output_columns, pl.col("day") >= 4)

    record_trained_run(snapshot, fold_count=2, fold_column="day")
    snapshot.assert_matches_golden()
