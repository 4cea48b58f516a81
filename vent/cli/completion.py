"""Shell completion of run names, setting names and preset names."""

from collections.abc import Iterable

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class

SETUP_INSTRUCTIONS = """\b
To complete commands, runs and settings with Tab, add this to your shell's rc:
  bash  eval "$(_VENT_COMPLETE=bash_source vent)"
  zsh   eval "$(_VENT_COMPLETE=zsh_source vent)"
  fish  _VENT_COMPLETE=fish_source vent | source
"""


@add_completion_class
class _BashCompletion(BashComplete):
    """Suppresses the space that bash would append to a completion of the form `KEY=`."""

    source_template = BashComplete.source_template.replace(
        "COMPREPLY+=($value)", "COMPREPLY+=($value); [[ $value != *= ]] || compopt -o nospace"
    )


def complete_runs(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the names of the stored runs, or under `vent couplet` those of the stored models."""
    from vent.storage.store import NAME_PATTERN
    from vent.storage.workspace import Workspace

    workspace = Workspace.resolve(context.params.get("work"))
    store_directory = workspace.couplets if _is_couplet_command(context) else workspace.runs
    names = [path.name for path in store_directory.glob("*/") if NAME_PATTERN.fullmatch(path.name)]
    return _filter_by_prefix(sorted(names), prefix)


def complete_runs_or_paths(
    context: click.Context, parameter: click.Parameter, prefix: str
) -> list[str] | list[CompletionItem]:
    """Return the run names that start with `prefix`, or else delegate to path completion."""
    run_names = complete_runs(context, parameter, prefix)
    if run_names:
        return run_names
    return click.Path().shell_complete(context, parameter, prefix)


def complete_settings(
    context: click.Context, _parameter: click.Parameter, prefix: str
) -> list[str]:
    """Return `KEY=` for each setting of the estimators, or of the couplet model."""
    from vent.runtime.settings import get_setting_fields

    keys: set[str] = set()
    if _is_couplet_command(context):
        from vent.couplets.recipes import Recipe as CoupletRecipe

        keys.update(get_setting_fields(CoupletRecipe()))
    else:
        from vent.models.registry import ESTIMATORS

        for estimator in ESTIMATORS:
            keys.update(get_setting_fields(estimator.recipe_type()))
    return _filter_by_prefix([f"{key}=" for key in sorted(keys)], prefix)


def complete_presets(
    _context: click.Context, _parameter: click.Parameter, prefix: str
) -> list[str]:
    """Return the default task's preset names, which include those of other tasks and couplets."""
    import vent.api  # noqa: F401  (The import registers the default task.)
    from vent.pipeline.tasks.registry import get_default_task

    return _filter_by_prefix(get_default_task().get_presets(), prefix)


def _is_couplet_command(context: click.Context) -> bool:
    return context.parent is not None and context.parent.command.name == "couplet"


def _filter_by_prefix(candidates: Iterable[str], prefix: str) -> list[str]:
    return [candidate for candidate in candidates if candidate.startswith(prefix)]
