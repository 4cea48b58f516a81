"""The ventilator competition's task. Importing this module registers it as the default task."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from vent.features.profile import MAX_LEVEL_COUNT, Profile
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.models.recipe import PartCatalog, Preset, Recipe
from vent.pipeline.tasks.registry import register_task
from vent.pipeline.tasks.task import Task
from vent.runtime.errors import DataError
from vent.runtime.progress import log_info
from vent.tables import Column, is_text_file
from vent.tables.sequences import Sequences
from vent.ventilator import grid
from vent.ventilator.features import build_lung_flags, lung_flags
from vent.ventilator.legacy_formats import VentilatorLegacyFormats
from vent.ventilator.post_processor import VentilatorPostProcessor
from vent.ventilator.presets import IMPLIED_SETTINGS, PRESETS, build_ventilator_trees

# Far above any physical reading, and small enough to keep every feature finite in float32.
MAX_READING = 1e6
BREATH_DURATION_SECONDS = 3  # of every breath in the competition's data
LUNG_COLUMNS = ("R", "C")  # the resistance and the compliance, both constant within a breath
_RAW_VALUES_HINT = "if the data is scaled, vent needs the raw values"


@dataclass(frozen=True, kw_only=True, repr=False)
class VentilatorTask(Task):
    """A task with the ventilator's parts, presets, post-processor and table validation."""

    post_processor_type = VentilatorPostProcessor
    task_parts: ClassVar[PartCatalog] = {
        "features": {
            "physics": "ventilator.features:PHYSICS_FEATURES",
            "lung": "ventilator.features:LUNG_FEATURES",
            "published": "ventilator.features:PUBLISHED_FEATURES",
            "inputs": "ventilator.features:INPUT_FEATURES",
        },
        "targets": {
            "differences": "ventilator.features:DIFFERENCE_TARGETS",
            "published": "ventilator.features:PUBLISHED_TARGETS",
        },
        "head": {"levels": "ventilator.levels_head:LEVELS_HEAD"},
    }
    placeholders: ClassVar = {lung_flags.meta.output_name(): build_lung_flags}
    template_package = "vent.ventilator"
    simulator = "ventilator.simulator:simulate_workload"
    report_extension = "ventilator.report:VentilatorReportExtension"
    legacy_formats = VentilatorLegacyFormats()

    def get_presets(self) -> Mapping[str, Preset]:
        return {**super().get_presets(), **PRESETS, "trees": build_ventilator_trees}

    def get_implied_settings(self, recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings implied by a change of the first feature set or of the block."""
        if not isinstance(recipe, KerasRecipe):
            return {}
        label_changes = {
            "features": (recipe.features[0], next(iter(values.get("features", ())), None)),
            "block": (recipe.block, values.get("block")),
        }
        implied_settings: dict[str, Any] = {}
        for kind, (old_label, new_label) in label_changes.items():
            if new_label and new_label != old_label:
                implied_settings |= IMPLIED_SETTINGS.get((kind, new_label), {})
        return implied_settings

    def validate_table(self, table: Sequences) -> None:
        """Raise DataError if R or C is not categorical, or if the file is truncated."""
        _validate_lung_cardinality(table)
        lengths = table.lengths
        if lengths.min() < lengths.max():
            log_info(
                f"In {table.source}, breath {table.ids[int(lengths.argmin())]} has "
                f"{lengths.min()} steps, and the longest {lengths.max():,}."
            )
        if table.is_labeled and Path(table.source).is_file() and is_text_file(table.source):
            _validate_last_pressure(table)

    def describe_unit_mismatch(self, table: Sequences, profile: Profile) -> str | None:
        """Return a description of an inverted u_out or an offset time_step, or None.

        Raise DataError if R or C has a value that is not in `profile`.
        """
        for column in LUNG_COLUMNS:
            if column in profile:
                _validate_lung_values(table, column, profile[column].levels)
        is_first_scored = table.scored[table.starts[:-1]]
        is_last_scored = table.scored[table.starts[1:] - 1]
        if np.mean(is_last_scored & ~is_first_scored) > 0.5:
            return "u_out looks inverted: it turns from 1 to 0, and a breath starts with 0"
        median_start_time = np.median(table["time_step"][table.starts[:-1]])
        if "time_step" in profile and median_start_time > BREATH_DURATION_SECONDS:
            return f"time_step starts at {median_start_time:.3g} in the median breath; expected 0"
        return None


def _validate_lung_values(breaths: Sequences, column: str, training_values: list[float]) -> None:
    """Raise DataError if `column` has a value that is not in `training_values`."""
    values = breaths.constants[column].to_numpy()
    is_unseen = ~np.isin(values, training_values)
    if is_unseen.any():
        breath_index = int(is_unseen.argmax())
        expected_values = ", ".join(f"{value:g}" for value in training_values)
        raise DataError(
            f"Cannot use {breaths.source}: breath {breaths.ids[breath_index]} has "
            f"{column} {values[breath_index]:g}, which the training data never has "
            f"({expected_values}).",
            source=breaths.source,
            column=column,
        )


def _validate_lung_cardinality(breaths: Sequences) -> None:
    """Raise DataError if R or C has more than MAX_LEVEL_COUNT distinct values."""
    for column in LUNG_COLUMNS:
        distinct_count = breaths.constants[column].n_unique()
        if distinct_count > MAX_LEVEL_COUNT:
            raise DataError(
                f"Cannot use {breaths.source}: {column} takes {distinct_count} different values. "
                f"It is categorical, and the limit is {MAX_LEVEL_COUNT}.",
                source=breaths.source,
                column=column,
            )


def _validate_last_pressure(breaths: Sequences) -> None:
    """Raise DataError if the file's last pressure is the only one off the sensor grid.

    A file that is truncated within its last number still parses, so only the value reveals it.
    """
    last_row_index = -1
    if breaths.file_row_indices is not None:
        last_row_index = int(breaths.file_row_indices.argmax())
    if not breaths.scored[last_row_index] or len(breaths.labels) <= 1:
        return
    pressure = breaths["pressure"][last_row_index]
    if grid.is_off_grid(pressure) and grid.is_off_grid(breaths.labels).sum() == 1:
        raise DataError(
            f"{breaths.source} appears truncated: the pressure in its last row, {pressure:g}, is "
            "the only one off the sensor grid. Download the file again, or remove that row.",
            source=breaths.source,
            column="pressure",
        )


VENTILATOR = register_task(
    VentilatorTask(
        name="ventilator",
        competition="ventilator-pressure-prediction",
        id="id",
        sequence="breath_id",
        order="time_step",
        inputs=("R", "C", "time_step", "u_in", "u_out"),
        targets=("pressure",),
        scored="u_out = 0",
        by={"lung": LUNG_COLUMNS},
        validation="groups",
        noun="breath",
        unit="cmH2O",
        constant_inputs=LUNG_COLUMNS,
        rules=(
            Column("id", "integer"),
            Column("breath_id", "integer"),
            Column("R", "number", 0, MAX_READING, float32=True, hint=_RAW_VALUES_HINT),
            Column("C", "number", 0, MAX_READING, float32=True, hint=_RAW_VALUES_HINT),
            Column("time_step", "number", 0, MAX_READING, hint=_RAW_VALUES_HINT),
            Column("u_in", "number", 0, 100, hint=_RAW_VALUES_HINT),
            Column("u_out", "flag", hint=_RAW_VALUES_HINT),
            Column("pressure", "number", -MAX_READING, MAX_READING),
        ),
    )
)
