"""The result type of `cv`, `fit` and `import_run`."""

from dataclasses import dataclass, field

import polars as pl

from vent.pipeline.evaluation.oof import load_oof
from vent.pipeline.evaluation.run_scores import list_score_caveats
from vent.pipeline.evaluation.scoring import Score
from vent.pipeline.project import Project
from vent.pipeline.runs.run import Run
from vent.runtime.display import Displayable, DisplayElement, TextTable
from vent.runtime.errors import RunError


@dataclass(frozen=True)
class TrainingResult(Displayable):
    run: Run
    score: Score | None  # over the finished folds; `run.finished` says whether that is all
    out_of_time: bool
    project: Project = field(repr=False, compare=False)

    @property
    def oof(self) -> pl.DataFrame:
        """A row for each held-out scored step: its ids, fold, labels, `prediction` and `final`."""
        if self.score is None:
            raise RunError(f"Run {self.run.name} has held out no step.", run_name=self.run.name)
        return load_oof(self.run, self.project).to_table()

    @property
    def complete_score(self) -> Score | None:
        """The score, if it covers all the folds."""
        return self.score if self.run.finished else None

    def list_caveats(self) -> list[str]:
        return list_score_caveats(self.run) if self.complete_score else []

    def get_display_elements(self) -> list[DisplayElement]:
        run = self.run
        summary: dict[str, object] = {"run": run.name, "state": run.state}
        if self.complete_score:
            summary |= self.complete_score.get_titled_values()
        if run.record.provenance.is_simulated:
            summary["data"] = "simulated"
        constant_lines = self.complete_score.describe_constant() if self.complete_score else []
        return [TextTable.from_mapping(summary), *constant_lines, *self.list_caveats()]
