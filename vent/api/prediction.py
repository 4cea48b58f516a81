"""Predicting, blending, and exchanging predictions."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from vent.pipeline.prediction.loading import open_predictor
from vent.pipeline.prediction.onnx_export import export_onnx_file
from vent.pipeline.prediction.predictor import Predictor
from vent.pipeline.project import open_project
from vent.pipeline.runs.run import Run
from vent.pipeline.tasks.registry import TaskSource
from vent.pipeline.training.result import TrainingResult
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.submissions.ensemble import Ensemble, build_ensemble
from vent.submissions.exchange import export_predictions, import_predictions
from vent.submissions.predictions import PredictionSource
from vent.tables import Table


def ensemble(
    train: Table | None = None,
    test: Table | None = None,
    runs: Sequence[Run | str] | Run | str = (),
    *,
    task: TaskSource = None,
    method: str | None = None,
    weights: Sequence[float] | None = None,
    match: bool = True,
    save: Path | str | None = None,
    trust_units: bool = False,
    trust_code: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Ensemble:
    """Blend runs into a submission, processed by the task's post-processor.

    Args:
        train: The table that the runs were trained on: a path, or a pandas or polars frame.
        test: The table to predict. By default, each is the one in `data`. If there is no test
            table, the result's `submission` is None.
        runs: Runs or their names. By default, the subset whose blend has the best final score.
        task: As in `cv`.
        method: median, mean or hill. By default median for MAE, and otherwise mean.
        weights: One for each of `runs`, for a weighted mean instead of `method`.
        match: If false, the result uses no matches.
        save: A file to write the predictor to.
        trust_units: Accept a test table that seems to be in other units. The result has no score.
        trust_code: Run stored code that this user has not trained with, if a run must predict.
        data: The directory of the tables. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        result = api.ensemble("data/train.csv", "data/test.csv")
        result.submission.write_csv("submission.csv")
    """
    return build_ensemble(
        open_project(task, train, test, data, work, match, runs),
        runs,
        method=method,
        weights=weights,
        save_path=None if save is None else Path(save).expanduser(),
        trust_units=trust_units,
        trust_code=trust_code,
    )


def load(
    source: Run | Path | str,
    *,
    trust_code: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Predictor:
    """Return the predictor of a run, of a run's directory, or in a file of `ensemble(save=...)`.

    Args:
        source: A run, its name, its directory, or a saved predictor.
        trust_code: Run stored code that this user has not trained with.
        data: The directory of the training table, which is read only if the run never searched
            for matches.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        predictor = api.load("best.vent")
        predictor.predict(frame)
    """
    predictor = open_predictor(source, trust_code, data, Workspace.resolve(work))
    predictor.loaded_models  # noqa: B018  (Load eagerly, so that the files may be deleted.)
    return predictor


def predict(
    source: Run | Path | str | Predictor,
    table: Table,
    *,
    match: bool = True,
    trust_units: bool = False,
    flags: bool = False,
    probabilities: bool = False,
    trust_code: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> pl.DataFrame:
    """Return the submission that `ensemble` would produce for `table`.

    The arguments are those of `load` and of `Predictor.predict`.

    Example:
        api.predict("wide", "data/test.csv").write_csv("predictions.csv")
    """
    if isinstance(source, Predictor):
        predictor = source
    else:
        predictor = open_predictor(source, trust_code, data, Workspace.resolve(work), match)
    return predictor.predict(
        table, match=match, trust_units=trust_units, flags=flags, probabilities=probabilities
    )


def export_onnx(
    source: Run | Path | str | Predictor,
    path: Path | str,
    *,
    match: bool = True,
    trust_code: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> Path:
    """Write a predictor's networks and their blend to `path` as one ONNX graph; return the path.

    The graph is first run in onnxruntime and compared with `predict`. The other arguments are those
    of `predict`, and docs/serving.md describes the file.

    Example:
        api.export_onnx("best.vent", "best.onnx")
    """
    if isinstance(source, Predictor):
        predictor = source
    else:
        predictor = open_predictor(source, trust_code, data, Workspace.resolve(work), match)
    path = Path(path).expanduser()
    export_onnx_file(predictor, path, use_side_input=match)
    return path


def export_run(
    run: Run | str,
    train: Table | None = None,
    test: Table | None = None,
    *,
    out: Path | str,
    match: bool = True,
    trust_units: bool = False,
    trust_code: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> list[Path]:
    """Write a run's oof.csv, test.csv and folds.csv to the directory `out`; return their paths.

    `prediction` is the raw output of the models, and `final` is what `ensemble` would produce.
    An earlier export in `out` is replaced entirely. The other arguments are those of `ensemble`.

    Example:
        api.export_run("wide", out="for-the-team")
    """
    project = open_project(None, train, test, data, work, match)
    stored_run = project.runs.open(run).with_trust(trust_code)
    return export_predictions(project, stored_run, Path(out).expanduser(), trust_units=trust_units)


def import_run(
    name: str,
    train: Table | None = None,
    test: Table | None = None,
    *,
    oof: PredictionSource | None = None,
    test_predictions: PredictionSource | None = None,
    column: str | None = None,
    task: TaskSource = None,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> TrainingResult:
    """Create a run from external predictions, which scores, compares and blends like any other.

    Args:
        name: The name of the new run.
        train: The training table: a path, or a pandas or polars frame.
        test: The test table. By default, each is the one in `data`.
        oof: Out-of-fold predictions of `train`. Without them the run has no score.
        test_predictions: Predictions of `test`. Each is a table with the ids of the scored steps,
            or an array or .npy file in the order of the file that it predicts.
        column: The column that contains the predictions, if a table has several candidates.
        task: As in `cv`.
        data: The directory of the tables. By default $VENT_DATA, or data/.
        work: The directory of caches and runs. By default $VENT_WORK, or work/.

    Example:
        api.import_run("lstm", oof="oof.csv", test_predictions="submission.csv")
    """
    project = open_project(task, train, test, data, work)
    return import_predictions(project, name, oof, test_predictions, column)
