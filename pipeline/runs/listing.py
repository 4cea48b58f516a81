"""The table of runs: one row for each, the best first."""

import itertools
from dataclasses import dataclass, field, replace

from vent.pipeline.evaluation.results import Result
from vent.pipeline.evaluation.run_scores import score_run
from vent.pipeline.evaluation.scoring import list_score_names
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run, open_run_store
from vent.pipeline.tasks.task_metric import require_suitable_targets
from vent.runtime.display import Displayable, DisplayElement, TextTable, format_metric_value
from vent.runtime.errors import VentError, format_command
from vent.runtime.progress import format_duration, log_info
from vent.runtime.settings import format_setting_value


@dataclass(frozen=True)
class RunSummary(Result):
    name: str
    kind: str
    # Both scores are out of fold, and are None until the run is finished, so that runs compare.
    score: float | None  # of the raw predictions
    final_score: float | None
    # The other values of `Score`: `mae`, `rmse` and their final ones, if a target is a number.
    values: dict[str, float | None] = field(metadata={"inline": True})
    state: str
    models: int
    validation: str | None  # the scheme of its folds, if it is a run of `vent cv`
    epochs: int
    epochs_done: int  # summed over the models
    seconds_per_model: float | None
    data: str  # the fingerprint of the training data
    sequences: int
    simulated: bool
    extra_labels: bool  # whether it learned from extra labels, so that it cannot be ranked
    has_embedded_side_input: bool  # in imported predictions, so that `score` includes its effect
    authors_score: bool  # whether it was imported, and its test predictions are unverified
    preset: str
    settings: dict[str, object]  # those that differ from its preset

    @classmethod
    def from_run(cls, project: Project, run: Run) -> "RunSummary":
        record, provenance = run.record, run.record.provenance
        require_suitable_targets(run.task.scorer)  # This also loads a scorer, which may fail.
        score = score_run(project, run) if run.finished else None
        epoch_count = run.recipe.epoch_count
        histories = [run.read_history(index) for index in range(record.models)]
        durations = [rows[-1]["seconds"] for rows in histories if rows and len(rows) == epoch_count]
        settings: dict[str, object] = dict(record.changes)
        if record.seed:
            settings["seed"] = record.seed
        links = {"from": record.parent, "pseudo-labels": record.teacher}
        settings |= {option: link.name for option, link in links.items() if link}
        return cls(
            task=run.task,
            name=run.name,
            kind=record.kind,
            score=score.score if score else None,
            final_score=score.final_score if score else None,
            values=score.values if score else dict.fromkeys(list_score_names(run.task)),
            state=run.state,
            models=record.models,
            validation=run.folds.scheme if record.kind == "cv" else None,
            epochs=epoch_count,
            epochs_done=sum(map(len, histories)),
            seconds_per_model=sum(durations) / len(durations) if durations else None,
            data=record.data_fingerprint,
            sequences=record.sequences,
            simulated=provenance.is_simulated,
            extra_labels=provenance.has_extra_labels,
            has_embedded_side_input="oof" in provenance.side_input_embedded_in,
            authors_score=run.is_imported and run.has_score and not provenance.is_verified,
            preset=record.preset,
            settings=settings,
        )

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Orders by the final score. Runs without one, or with extra labels, come last."""
        to_loss = self.task.scorer.to_loss
        final_key = self.final_score is None, self.extra_labels, to_loss(self.final_score or 0)
        return *final_key, self.score is None, to_loss(self.score or 0)

    def format_row(self) -> list[str]:
        scores = [self.final_score]
        if self.task.side_input_terms:
            scores.append(self.score)
        return [
            self.name,
            *("-" if score is None else format_metric_value(score) for score in scores),
            self._format_model_count(),
            str(self.epochs or "-"),
            "-" if self.seconds_per_model is None else format_duration(self.seconds_per_model),
            self._format_notes(),
        ]

    def get_display_elements(self) -> list[DisplayElement]:
        return RunList([self]).get_display_elements()

    def _format_model_count(self) -> str:
        if self.validation == "forward":
            return f"{self.models - 1} forward folds"
        return {"cv": f"{self.models} folds", "fit": f"{self.models} seeds"}.get(self.kind, "-")

    def _format_notes(self) -> str:
        notes = []
        if self.state != "finished" and self.epochs:
            notes.append(f"{self.state} {self.epochs_done / (self.epochs * self.models):.0%},")
        elif self.state != "finished":
            notes.append(f"{self.state},")
        if self.extra_labels:
            notes.append("(extra labels)")
        if self.simulated:
            notes.append("(simulated)")
        if self.has_embedded_side_input and self.task.side_input_terms:
            notes.append(f"({self.task.side_input_terms.noun} written in)")
        if self.authors_score:
            notes.append("(its author's score)")
        notes.append(self.preset)
        for key, value in self.settings.items():
            if key != "epochs":
                notes.append(f"{key}={format_setting_value(value)}")
        return " ".join(notes)


class RunList(list[RunSummary], Displayable):
    def get_display_elements(self) -> list[DisplayElement]:
        """Return one table for each training dataset."""
        elements: list[DisplayElement] = []
        for fingerprint, group in itertools.groupby(self, lambda summary: summary.data):
            summaries = list(group)
            task = summaries[0].task
            if elements:
                elements.append(
                    f"These were trained on other data ({summaries[0].sequences:,} {task.noun}s, "
                    f"fingerprint {fingerprint[:6]}), so their scores do not compare with those "
                    "above:"
                )
            score_headings = ["final", "raw"] if task.side_input_terms else [task.scorer.title]
            headings = ["run", *score_headings, "models", "epochs", "time/model", "notes"]
            elements.append(TextTable(headings, [summary.format_row() for summary in summaries]))
        return elements or [f"There are no runs to show. {format_command('cv')} starts one."]


def list_runs(project: Project) -> RunList:
    """Return the runs on the available data, and then those on other data, the latest data first.

    A run that cannot be read is logged and omitted.
    """
    runs, errors = open_run_store(project.workspace).open_all()
    # Runs on the same data get one fingerprint and one metric, so that they can be ranked.
    aliases = {run.record.rmse_fingerprint: run.record.data_fingerprint for run in runs}
    fingerprints = [run.record.data_fingerprint for run in runs]
    fingerprints = [aliases.get(fingerprint, fingerprint) for fingerprint in fingerprints]
    latest_runs = dict(zip(fingerprints, runs, strict=True))
    summaries = []
    for run, fingerprint in zip(runs, fingerprints, strict=True):
        try:
            rescored = run.with_metric(latest_runs[fingerprint].task).with_metric(project.task)
            summaries.append(replace(RunSummary.from_run(project, rescored), data=fingerprint))
        except VentError as error:
            errors[run.name] = str(error)
    for message in errors.values():
        log_info(message)

    data_order = {}
    for fingerprint, run in latest_runs.items():
        is_available = len(latest_runs) > 1 and project.find_dataset(run) is not None
        data_order[fingerprint] = not is_available, -runs.index(run)
    return RunList(sorted(summaries, key=lambda item: (data_order[item.data], item.sort_key)))
