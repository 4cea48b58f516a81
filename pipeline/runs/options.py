"""The arguments of `cv` and `fit` that decide which run they mean."""

from dataclasses import dataclass
from typing import Literal

from vent.pipeline.recipes.settings import Settings
from vent.pipeline.runs.run import Run
from vent.pipeline.validation.folds import MAX_FOLD_COUNT
from vent.runtime.settings import validate_int
from vent.storage.store import validate_seed
from vent.tables import Table


@dataclass(kw_only=True)
class RunOptions:
    """None leaves a choice to the stored run, or to the default."""

    kind: Literal["cv", "fit"]
    name: str | None
    settings: Settings
    has_recipe_file: bool  # If so, the settings that the file omits were chosen too.
    model_count: int | None  # the number of folds or of seeds
    seed: int | None
    extra: Table | None
    folds_from: Table | None = None
    parent: Run | None = None  # whose weights the models start from
    teacher: Run | None = None  # whose predictions label the test table
    template: Run | None = None  # whose recipe and extra labels it copies
    trust_code: bool
    trust_units: bool

    def __post_init__(self) -> None:
        self.seed = validate_seed(self.seed)
        if self.model_count is not None:
            minimum = 2 if self.kind == "cv" else 1
            argument = self.model_count_argument
            self.model_count = validate_int(argument, self.model_count, minimum, MAX_FOLD_COUNT)

    @property
    def model_count_argument(self) -> str:
        return "folds" if self.kind == "cv" else "seeds"

    @property
    def source_runs(self) -> list[Run]:
        """The runs that this one depends on. The first provides its recipe."""
        return [run for run in (self.template, self.parent, self.teacher) if run]
