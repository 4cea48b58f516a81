"""The commands `vent cv`, `vent fit` and `vent tune`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from vent.cli import completion, options, ventilator
from vent.cli.inherited_options import format_command_line
from vent.cli.output import print_json, print_lines, print_score, serialize_metric_values
from vent.runtime.deadline import format_time_limit
from vent.runtime.display import format_metric_value, format_simulated_label

if TYPE_CHECKING:
    from vent.pipeline.training.result import TrainingResult
    from vent.pipeline.training.tuning import BestTrial

_recipe_options = options.combine_decorators(
    options.preset,
    options.recipe,
    options.settings,
    options.epochs,
    options.seed,
    ventilator.side_input_option,
)
_name_option = click.option(
    "--name",
    metavar="RUN",
    shell_complete=completion.complete_runs,
    help="Name the run, or resume the run with this name.",
)
_run_options = options.combine_decorators(
    click.option(
        "--extra",
        type=options.PATH_TYPE,
        metavar="FILE",
        help="More sequences, used for training only.",
    ),
    options.time_limit,
    click.option("--ray", metavar="ADDRESS", help="Train on Ray: HOST:PORT, auto or local."),
    options.trust_code,
    options.trust_units,
    options.task,
    options.directories,
    options.as_json,
)


@click.command()
@click.option("--folds", type=click.IntRange(2, 100), help="Number of folds.  [default: 5]")
@_recipe_options
@_name_option
@click.option(
    "--fold", type=click.IntRange(0), metavar="K", help="Train only fold K, counted from 0."
)
@click.option(
    "--folds-from",
    type=options.PATH_TYPE,
    metavar="FILE",
    help="Read each sequence's fold from this table.",
)
@click.option(
    "--from",
    "start_from",
    metavar="RUN",
    shell_complete=completion.complete_runs,
    help="Start each fold's network from the weights of the same fold of RUN.",
)
@click.option(
    "--pseudo-labels",
    metavar="RUN",
    shell_complete=completion.complete_runs,
    help="Also train each fold on the test table, as labeled by the same fold of RUN.",
)
@_run_options
def cv(epochs: int | None, settings: dict[str, str], as_json: bool, **arguments: Any) -> None:
    """Train a model for each fold, and print the out-of-fold score.

    The same command resumes an interrupted run: a network from its last checkpoint, and trees from
    the first unfinished fold.

    \b
    Example:
      vent cv --folds 5
      vent cv --preset trees
      vent cv --name wide --set width=96 --time-limit 8h
      vent cv --recipe mine.toml
    """
    import vent.api.training as api

    result = api.cv(settings=options.merge_epochs(settings, epochs), **arguments)
    _print_training_result(result, arguments, as_json)


@click.command()
@click.option("--seeds", type=click.IntRange(1, 100), help="Number of models.  [default: 5]")
@click.option(
    "--like",
    metavar="RUN",
    shell_complete=completion.complete_runs,
    help="Use this run's recipe, parts and labels.",
)
@_recipe_options
@_name_option
@_run_options
def fit(epochs: int | None, settings: dict[str, str], as_json: bool, **arguments: Any) -> None:
    """Train several models on all the training data.

    Nothing is held out, so the run has no score. Name it in `vent ensemble` to blend it.

    \b
    Example:
      vent fit --seeds 4 --name final
    """
    import vent.api.training as api

    result = api.fit(settings=options.merge_epochs(settings, epochs), **arguments)
    _print_training_result(result, arguments, as_json)


@click.command()
@click.option(
    "--trials",
    type=click.IntRange(1),
    default=20,
    show_default=True,
    help="Total number of trials.",
)
@click.option("--name", metavar="STUDY", help="Name the study.")
@_recipe_options
@options.task
@options.directories
@options.as_json
def tune(epochs: int | None, settings: dict[str, str], as_json: bool, **arguments: Any) -> None:
    """Search for better settings with Optuna.

    Each trial trains one fold, and may be pruned if it scores worse than earlier trials. Settings
    in --recipe or --set stay fixed. The same command resumes the study, and a higher --trials
    extends it.

    \b
    Example:
      vent tune --trials 20 --epochs 10
      vent tune --preset trees
    """
    import vent.api.training as api
    from vent.pipeline.evaluation.results import convert_to_json

    fixed_settings = options.merge_epochs(settings, epochs)
    best_trial = api.tune(settings=fixed_settings, **arguments)
    cv_command = _format_cv_command(best_trial, fixed_settings, arguments)
    if as_json:
        print_json(convert_to_json(best_trial) | {"command": cv_command})
        return
    title = best_trial.task.scorer.title
    if best_trial.uses_side_input:
        title = f"final {title}"
    click.echo(
        f"The best of {best_trial.trials} trials ({best_trial.pruned} pruned) has {title} "
        f"{format_metric_value(best_trial.score)} on the fold that chose it"
        f"{format_simulated_label(best_trial.simulated)}. Train it on all folds with:"
    )
    click.echo(cv_command)


def _format_cv_command(
    best_trial: "BestTrial", fixed_settings: dict[str, str], arguments: Mapping[str, Any]
) -> str:
    """Return the command that trains the settings of `best_trial` on all folds."""
    from vent.runtime.settings import format_setting_value

    tokens: list[object] = ["--preset", best_trial.preset]
    if arguments["seed"]:
        tokens += ["--seed", arguments["seed"]]
    for recipe_path in arguments["recipe"] or ():
        tokens += ["--recipe", recipe_path]
    for key, value in (fixed_settings | best_trial.settings).items():
        if key == "epochs":
            tokens += ["--epochs", value]
        else:
            tokens += ["--set", f"{key}={format_setting_value(value)}"]
    return format_command_line("cv", [*tokens, *ventilator.list_side_input_flags(arguments)])


def _format_resume_command(result: "TrainingResult", arguments: Mapping[str, Any]) -> str:
    """Return the command that resumes an unfinished run with the options that it does not store."""
    tokens: list[object] = ["--name", result.run.name]
    if result.out_of_time and arguments.get("fold") is not None:
        tokens += ["--fold", arguments["fold"]]
    if arguments["time_limit"] is not None:
        tokens += ["--time-limit", format_time_limit(arguments["time_limit"])]
    if arguments["ray"] is not None:
        tokens += ["--ray", arguments["ray"]]
    tokens += ventilator.list_side_input_flags(arguments)
    if arguments["trust_code"]:
        tokens.append("--trust-code")
    if arguments["trust_units"]:
        tokens.append("--trust-units")
    return format_command_line(result.run.record.kind, tokens)


def _print_training_result(
    result: "TrainingResult", arguments: Mapping[str, Any], as_json: bool
) -> None:
    run = result.run
    fold_index = arguments.get("fold")
    resume_command = None if run.finished else _format_resume_command(result, arguments)
    if as_json:
        print_json(_serialize_training_result(result) | {"resume": resume_command})
    elif run.finished:
        click.echo(f"Run {run.name} is finished, in {run.directory}.")
        print_lines(result.list_caveats())
        if fold_index is not None:
            _print_fold_score(result, fold_index)
        if result.score is not None:
            print_score(result.score, run.record.provenance.is_simulated)
    else:
        if result.out_of_time:
            click.echo("Stopped before the time limit.")
        elif fold_index is not None:
            click.echo(f"Fold {fold_index} is finished.")
            _print_fold_score(result, fold_index)
        click.echo(f"Run {run.name} is {run.state}, and cannot be blended yet. To resume it, run:")
        click.echo(resume_command)


def _serialize_training_result(result: "TrainingResult") -> dict[str, Any]:
    run = result.run
    return {
        "run": run.name,
        "preset": run.record.preset,
        "finished": run.finished,
        **serialize_metric_values(run.task, result.complete_score),
        "constant_score": result.complete_score and result.complete_score.constant_score,
        "by_fold": [] if result.score is None else result.score.by_fold,
        "simulated": run.record.provenance.is_simulated,
        "extra_labels": run.record.provenance.has_extra_labels,
    }


def _print_fold_score(result: "TrainingResult", fold_index: int) -> None:
    """Print the score of one fold, if it has one."""
    if result.score is None:
        return
    fold_score = result.score.get_fold_score(fold_index)
    if fold_score is not None:
        is_simulated = result.run.record.provenance.is_simulated
        print_score(fold_score, is_simulated, suffix=f" of fold {fold_index}")
