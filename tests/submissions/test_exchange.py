import shutil

import numpy as np
import polars as pl
import pytest
from support import make_noise

from vent.runtime.errors import DataError, RunError
from vent.submissions.errors import (
    LabelsAsPredictionsError,
    MissingRowsError,
    PredictionColumnError,
)

EXPORT_OPTIONS = ["--oof=team/oof.csv", "--test=team/test.csv"]


def test_import_without_its_fold_directory_is_corrupt_in_every_command(simulated_project):
    simulated_project.import_run("valid", 0.5)
    simulated_project.import_run("corrupt", 0.25)
    shutil.rmtree(simulated_project / "work/runs/corrupt/fold-0")
    states = {run["name"]: run["state"] for run in simulated_project.run_json("runs")}
    assert states == {"valid": "finished", "corrupt": "damaged"}
    assert "damaged" in simulated_project.run("runs").stdout.splitlines()[2]
    assert simulated_project.run_json("score")["run"] == "valid"
    assert simulated_project.run_json("ensemble", "--no-match")["runs"] == ["valid"]
    simulated_project.run("report")
    for command in (
        "score corrupt",
        "compare valid corrupt",
        "importance corrupt",
        "ensemble corrupt",
        "export corrupt --out=team",
        "predict corrupt data/test.csv --out=out.csv",
        "cv --from=corrupt",
        "import corrupt --oof=corrupt-oof.csv --test=corrupt-test.csv",
    ):
        assert "fold-0" in str(simulated_project.run_expecting_error(*command.split())), command
    simulated_project.run("clean", "corrupt", "--yes")
    assert simulated_project.import_run("corrupt", 0.25)["mae"] == pytest.approx(0.25)


def test_export_reproduces_the_scores_and_submission_of_the_run(ridge_project):
    ridge_project.run("export", "good", "--out=team")
    oof = ridge_project.read_table("team/oof.csv")
    assert oof.columns == ["id", "breath_id", "fold", "pressure", "prediction", "final"]
    scored_rows = ridge_project.read_table("data/train.csv").filter(u_out=0)
    assert oof.select("id", "pressure").equals(scored_rows.select("id", "pressure"))
    score = ridge_project.run_json("score", "good")
    errors = oof.select((pl.col("prediction", "final") - pl.col("pressure")).abs().mean()).row(0)
    assert errors == pytest.approx((score["mae"], score["final_mae"]))
    expected_folds = oof.select("breath_id", "fold").unique(maintain_order=True)
    assert ridge_project.read_table("team/folds.csv").equals(expected_folds)
    ridge_project.run("ensemble", "good")
    test = ridge_project.read_table("team/test.csv")
    assert test.columns == ["id", "prediction", "final"]
    assert test["final"].equals(ridge_project.read_table("submission.csv")["pressure"])


def test_export_and_import_round_trip(ridge_project):
    ridge_project.run("export", "good", "--out=team")
    error = ridge_project.run_expecting_error("import", "copy", *EXPORT_OPTIONS)
    assert isinstance(error, PredictionColumnError)
    assert error.candidates == ["pressure", "prediction", "final"]
    error = ridge_project.run_expecting_error(
        "import", "copy", "--oof=team/oof.csv", "--column=pressure"
    )
    assert (type(error), error.column) == (LabelsAsPredictionsError, "pressure")
    result = ridge_project.run_json("import", "copy", *EXPORT_OPTIONS, "--column=prediction")
    assert result["mae"] == pytest.approx(ridge_project.run_json("score", "good")["mae"], rel=1e-12)
    ridge_project.run("ensemble", "good", "--no-match", "--out=good.csv")
    ridge_project.run("ensemble", "copy", "--no-match", "--out=copy.csv")
    assert ridge_project.read_table("copy.csv").equals(ridge_project.read_table("good.csv"))


def test_import_joins_by_id_and_requires_only_the_scored_rows(simulated_project):
    train = simulated_project.read_table("data/train.csv").filter(u_out=0)
    answers = simulated_project.read_table("data/answers.csv").filter(u_out=0)
    oof = train.select("id", "pressure", preds=pl.col("pressure") + 2)
    simulated_project.write_table("oof.csv", oof.sample(fraction=1, shuffle=True, seed=0))
    simulated_project.write_table("test.csv", answers.select("id", "pressure").reverse())
    options = ["--oof=oof.csv", "--test=test.csv", "--column=preds"]
    assert simulated_project.run_json("import", "external", *options)["mae"] == pytest.approx(2)
    simulated_project.run("ensemble", "--no-match")
    assert simulated_project.score_submission() == pytest.approx(0, abs=1e-9)

    assert simulated_project.run_json("import", "unscored", "--test=test.csv")["mae"] is None
    assert simulated_project.run_json("ensemble", "external", "unscored")["mae"] is None
    simulated_project.write_table("oof.csv", oof.filter(pl.col("id") != 3))
    error = simulated_project.run_expecting_error("import", "incomplete", *options)
    assert (type(error), error.row_count, error.first_key) == (MissingRowsError, 1, "id 3")
    simulated_project.write_table("oof.csv", oof.with_columns(preds=make_noise(1)))
    error = simulated_project.run_expecting_error("import", "external", *options)
    assert (type(error), error.run_name) == (RunError, "external")


def test_imported_run_can_neither_predict_nor_be_saved(simulated_project):
    simulated_project.import_run("external", 2)
    command = ["predict", "external", "data/test.csv", "--out=out.csv"]
    assert "external" in str(simulated_project.run_expecting_error(*command))
    error = simulated_project.run_expecting_error("ensemble", "external", "--save=a.vent")
    assert (type(error), error.run_name) == (RunError, "external")


def test_import_is_rejected_if_test_errors_exceed_the_out_of_fold_errors(simulated_project):
    simulated_project.import_run("a", make_noise(1))
    simulated_project.update_table("a-test.csv", pl.col("preds") * 5)
    options = ["--oof=a-oof.csv", "--test=a-test.csv"]
    assert type(simulated_project.run_expecting_error("import", "b", *options)) is DataError
    assert not (simulated_project / "work/runs/b").exists()


@pytest.mark.parametrize(
    "rounded_labels", [pl.col("pressure").round(1), pl.col("pressure").cast(pl.Float16).cast(float)]
)
def test_import_of_rounded_labels_is_rejected(rounded_labels, simulated_project):
    train = simulated_project.read_table("data/train.csv")
    simulated_project.write_table("labels.csv", train.select("id", preds=rounded_labels))
    error = simulated_project.run_expecting_error("import", "a", "--oof=labels.csv")
    assert (type(error), error.source) == (LabelsAsPredictionsError, "labels.csv")


def test_import_with_embedded_matches_has_no_score_that_they_would_inflate(simulated_project):
    simulated_project.import_run("a", make_noise(1))
    simulated_project.run("export", "a", "--out=team")
    simulated_project.run("import", "b", *EXPORT_OPTIONS, "--column=final")
    assert "--no-match" in simulated_project.run_json("ensemble", "--no-match")["left_out"]["b"]
    assert simulated_project.run_json("ensemble", "b")["mae_without_matches"] is None

    final_predictions = simulated_project.read_table("team/test.csv").select("id", "final")
    simulated_project.write_table("final.csv", final_predictions)
    simulated_project.run("import", "c", "--oof=a-oof.csv", "--test=final.csv")
    assert simulated_project.run_json("ensemble", "c", "--no-match")["mae"] is None
    assert simulated_project.run_json("ensemble", "c")["mae"] is None


@pytest.mark.parametrize("shape", [(-1,), (40, 80), (40, 80, 1)])
def test_array_is_imported_in_file_order(shape, simulated_project):
    train = simulated_project.read_table("data/train.csv").reverse()
    simulated_project.write_table("data/train.csv", train)
    np.save(simulated_project / "oof.npy", (train["pressure"] + 2).to_numpy().reshape(shape))
    assert simulated_project.run_json("import", "a", "--oof=oof.npy")["mae"] == pytest.approx(2)


def test_export_replaces_all_files_of_the_previous_export(ridge_project):
    def export_and_list_files(run_name):
        ridge_project.run("export", run_name, "--out=team")
        return {path.name for path in (ridge_project / "team").iterdir()}

    assert export_and_list_files("good") == {"oof.csv", "test.csv", "folds.csv"}
    (ridge_project / "team/notes.txt").write_text("unrelated")
    assert export_and_list_files("whole") == {"test.csv", "notes.txt"}
    ridge_project.run("ensemble", "whole")
    expected = ridge_project.read_table("submission.csv")["pressure"]
    assert ridge_project.read_table("team/test.csv")["final"].equals(expected)

    scored_rows = ridge_project.read_table("data/train.csv").filter(u_out=0)
    oof = scored_rows.select("id", preds=pl.col("pressure") + 2)
    ridge_project.write_table("oof.csv", oof)
    ridge_project.run("import", "oof-only", "--oof=oof.csv")
    assert export_and_list_files("oof-only") == {"oof.csv", "notes.txt"}
    np.testing.assert_allclose(ridge_project.read_table("team/oof.csv")["prediction"], oof["preds"])


def test_failed_export_preserves_the_previous_export(ridge_project):
    def read_exported_files():
        return {path: path.read_bytes() for path in (ridge_project / "team").iterdir()}

    ridge_project.run("export", "good", "--out=team")
    expected = read_exported_files()
    ridge_project.update_table("data/test.csv", pl.col("time_step") * 1000)
    assert isinstance(ridge_project.run_expecting_error("export", "poor", "--out=team"), DataError)
    assert read_exported_files() == expected
