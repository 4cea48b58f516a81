"""The commands `vent bundle`, `vent export` and `vent import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vent.cli import completion, options, ventilator
from vent.cli.output import (
    print_json,
    print_lines,
    print_score,
    print_written_paths,
    redirect_messages,
    serialize_metric_values,
)

if TYPE_CHECKING:
    from vent.pipeline.training.result import TrainingResult


@click.command()
@click.argument("source", shell_complete=completion.complete_runs_or_paths)
@click.option(
    "--out", type=options.DIRECTORY_TYPE, required=True, metavar="DIR", help="The output directory."
)
@options.trust_code
@options.directories
def bundle(source: str, out: Path, **arguments: Any) -> None:
    """Write an offline notebook for a code competition.

    SOURCE is a run's name, a run's directory, or a file of `vent ensemble --save`. Writes the
    predictor, wheels of vent and of what Kaggle's image lacks, and a notebook that installs them
    without the internet and writes submission.csv. An earlier bundle in DIR is replaced.

    \b
    Example:
      vent bundle blend.vent --out for-kaggle
    """
    from vent.submissions import bundle

    paths = bundle.bundle(source, out=out, **arguments)
    click.echo(f"Wrote {out}: {', '.join(path.name for path in paths)}.")
    click.echo(f"Upload it to Kaggle as a dataset, and import {bundle.NOTEBOOK_NAME}.")


@click.command()
@click.argument("source", shell_complete=completion.complete_runs_or_paths)
@click.option(
    "--out", type=options.DIRECTORY_TYPE, metavar="DIR", help="Write a run's predictions here."
)
@click.option(
    "--onnx",
    "onnx_path",
    type=options.PATH_TYPE,
    metavar="FILE",
    help="Write the networks as one ONNX graph.",
)
@ventilator.side_input_option
@options.trust_units
@options.trust_code
@options.directories
def export(
    source: str, out: Path | None, onnx_path: Path | None, trust_units: bool, **arguments: Any
) -> None:
    """Write a run's predictions, or its networks as ONNX.

    With --out, SOURCE is a run. Writes oof.csv, test.csv and folds.csv for a teammate. In them,
    `prediction` is the raw output of the models, and `final` is what `vent ensemble` would write.
    An earlier export is replaced entirely.

    With --onnx, SOURCE may also be a file of `vent ensemble --save`. The graph runs without Python
    or TensorFlow, and is compared with `vent predict` before it is written.

    \b
    Example:
      vent export wide --out for-the-team
      vent export blend.vent --onnx blend.onnx
    """
    import vent.api.prediction as api

    if out is not None and onnx_path is None:
        print_written_paths(api.export_run(source, out=out, trust_units=trust_units, **arguments))
    elif onnx_path is not None and out is None:
        api.export_onnx(source, onnx_path, **arguments)
        with redirect_messages(onnx_path):
            print_written_paths([onnx_path])
    else:
        raise click.UsageError("Pass either --out DIR or --onnx FILE.")


@click.command("import")
@click.argument("run_name", metavar="NAME")
@click.option("--oof", type=options.PATH_TYPE, metavar="FILE", help="Predictions of train.csv.")
@click.option(
    "--test",
    "test_predictions",
    type=options.PATH_TYPE,
    metavar="FILE",
    help="Predictions of test.csv.",
)
@options.column
@options.task
@options.directories
@options.as_json
def import_(run_name: str, as_json: bool, **arguments: Any) -> None:
    """Create a run from a teammate's predictions.

    A table is joined by id, and only the scored ids are needed. A .npy array is aligned by
    position. The run scores, compares and blends like any other. Without --oof it has no score.

    \b
    Example:
      vent import lstm --oof oof.csv --test submission.csv --column preds
    """
    import vent.api.prediction as api

    result = api.import_run(run_name, **arguments)
    if as_json:
        print_json(_serialize_import_result(result))
        return
    run = result.run
    click.echo(f"Imported run {run.name}, in {run.directory}.")
    if result.score is None:
        click.echo("It has no score, so a blend takes it only when you name it.")
    else:
        print_score(result.score, run.record.provenance.is_simulated)
        print_lines(result.list_caveats())


def _serialize_import_result(result: "TrainingResult") -> dict[str, Any]:
    provenance = result.run.record.provenance
    return {
        "run": result.run.name,
        **serialize_metric_values(result.run.task, result.score),
        "simulated": provenance.is_simulated,
        "extra_labels": provenance.has_extra_labels,
        "authors_score": result.score is not None and not provenance.is_verified,
    }
