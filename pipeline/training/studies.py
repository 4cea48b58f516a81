"""The Optuna studies of `vent tune`, each in a SQLite file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vent.models.metrics import Metric
from vent.pipeline.runs.record import FORMAT_VERSION
from vent.runtime.errors import CorruptionError, RunMismatchError, format_option, require_extra

if TYPE_CHECKING:
    import optuna

STUDY_NAME = "vent"  # within its file
STARTUP_TRIAL_COUNT = 3  # The pruner needs this many finished trials for its median.


def import_optuna() -> Any:
    """Return the module, which is optional and slow to import."""
    require_extra("optuna", "tune", "optuna")
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


def open_study(path: Path, key: str | None, metric: Metric, epoch_count: int) -> "optuna.Study":
    """Open or create a study, and queue its interrupted trials again.

    A stored study must have this `key`, unless that is None.
    """
    optuna = import_optuna()
    trial_states = optuna.trial.TrialState
    with _open_storage(path) as storage:
        study = optuna.create_study(
            storage=storage,
            study_name=STUDY_NAME,
            pruner=optuna.pruners.MedianPruner(
                STARTUP_TRIAL_COUNT, n_warmup_steps=epoch_count // 2
            ),
            direction="maximize" if metric.greater_is_better else "minimize",
            load_if_exists=True,
        )
        interrupted_trials = study.get_trials(states=[trial_states.RUNNING])
    if not study.trials:
        study.set_user_attr("key", key)
        study.set_user_attr("format", FORMAT_VERSION)
    if key and study.user_attrs.get("key") != key:
        raise RunMismatchError(
            f"Study {path.stem} was started with other data, settings or code. Pass those to "
            f"resume it, or choose another {format_option('--name')}.",
            run_name=path.stem,
        )
    for trial in interrupted_trials:
        study.tell(trial.number, state=trial_states.FAIL)
        study.enqueue_trial(trial.params)
    return study


def read_study_attributes(path: Path) -> dict[str, Any] | None:
    """Return the user attributes of a stored study; None if it is absent or has no trial."""
    if not path.exists():
        return None
    optuna = import_optuna()
    with _open_storage(path) as storage:
        if STUDY_NAME not in optuna.get_all_study_names(storage):
            return None
        study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
        return study.user_attrs if study.trials else None


def read_finished_trials(path: Path) -> tuple[str, bool, list[tuple[float | None, dict[str, Any]]]]:
    """Return a study's score title, whether it maximizes, and each trial's score and settings.

    A pruned trial's score is None.
    """
    optuna = import_optuna()
    states = optuna.trial.TrialState
    with _open_storage(path) as storage:
        study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
        trials = [
            (trial.value if trial.state == states.COMPLETE else None, round_settings(trial.params))
            for trial in study.get_trials(states=[states.COMPLETE, states.PRUNED])
        ]
        is_maximized = study.direction == optuna.study.StudyDirection.MAXIMIZE
        return study.user_attrs.get("error", "MAE"), is_maximized, trials


def round_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Round floats to three digits, so that a printed command is short and reproduces the trial."""
    return {
        key: float(f"{value:.3g}") if isinstance(value, float) else value
        for key, value in settings.items()
    }


@contextmanager
def _open_storage(path: Path) -> Iterator[str]:
    """Yield the URL of a study's database, and raise `CorruptionError` if reading it fails."""
    from sqlalchemy import URL
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield URL.create("sqlite", database=str(path)).render_as_string()
    except (KeyError, SQLAlchemyError, import_optuna().exceptions.StorageInternalError) as error:
        cause = getattr(error, "orig", error)
        raise CorruptionError(
            f"Cannot open the study {path}: {cause}. If it is damaged, delete it.", path=path
        ) from error
