"""The schema, serialization and validation of run.json. docs/files.md specifies the format."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from vent.features.feature_table import FeatureSchema
from vent.features.profile import ClockProfile, Profile
from vent.models.keras_estimator.recipe import NETWORK_VERSION
from vent.models.recipe import Recipe
from vent.models.registry import DEFAULT_ESTIMATOR, find_estimator
from vent.pipeline.tasks.post_processor import PostProcessor
from vent.pipeline.tasks.registry import parse_task_record
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.folds import MAX_FOLD_COUNT
from vent.runtime.settings import get_setting_values
from vent.storage.fingerprints import compute_checksum
from vent.storage.records import serialize_record
from vent.storage.store import Record
from vent.storage.user_code.code import UserCode
from vent.tables.columns import ColumnType

FORMAT_VERSION = 4  # the format that this release writes
FIRST_TASK_FORMAT = 3  # Earlier formats had only the default task, which upgrades them.
RECORD_FILENAME = "run.json"
MAX_TARGET_COUNT = 10_000  # bounds the size of the network that a corrupt record can describe
# The key in run.json of each field that is stored under another name.
STORED_KEYS = {
    "is_simulated": "simulated",
    "has_extra_labels": "extra_labels",
    "side_input_embedded_in": "holds_matches",
    "is_verified": "measured",
    "has_side_input": "matched",
}


class ExtraTableLink(msgspec.Struct, frozen=True):
    """A reference to the table of --extra, whose sequences are never held out."""

    source: str
    fingerprint: str
    sequences: int  # the sequence count


class RunLink(msgspec.Struct, frozen=True, rename=STORED_KEYS):
    """A reference to the run that provides this run's initial weights or pseudo-labels."""

    name: str
    key: str
    test: str = ""  # the fingerprint of the table that the linked run labeled
    has_side_input: bool = False  # whether the pseudo-labels contain that table's side input


@dataclass(frozen=True)
class Provenance:
    """The properties of a run's labels or predictions that qualify its score."""

    is_simulated: bool
    has_extra_labels: bool = False  # whether it, or a run that it learned from, had --extra
    # Of an imported run's "oof" and "test" predictions, those that contain the side input.
    side_input_embedded_in: tuple[str, ...] = ()
    is_verified: bool = False  # whether imported test predictions were checked on the side input


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """The content of run.json. Except for `provenance`, each field's name is its stored key."""

    format: int = FORMAT_VERSION
    kind: Literal["cv", "fit", "import"]
    task: Task
    recipe: Recipe
    post_processor: PostProcessor
    # The settings in which the recipe differs from its preset.
    changes: dict[str, str | bool | int | float | list[str] | dict[str, float]] = field(
        default_factory=dict
    )
    # The model count: one for each fold of `cv` or seed of `fit`, and 1 for an imported run.
    # Forward folds add a final model that trains on all the labels.
    models: Annotated[int, msgspec.Meta(ge=1, le=MAX_FOLD_COUNT + 1)]
    validation_gap: int | None = None  # in steps; None unless the folds are forward
    sequences: Annotated[int, msgspec.Meta(ge=1)]  # the training sequence count
    provenance: Provenance
    profile: Profile  # of the task's inputs, and of any other column that the features read
    clock: ClockProfile | None = None
    columns: list[str]  # the columns of `profile` that the features read
    visible_columns: list[str] | None = None  # the columns that user code could read, if any
    columns_fingerprint: str | None = None  # of the training data, including those columns
    # The training data's `rmse_fingerprint`, which a format 3 run stores as `data_fingerprint`.
    rmse_fingerprint: str | None = None
    schema: FeatureSchema = field(default_factory=lambda: FeatureSchema([]))
    targets: Annotated[int, msgspec.Meta(ge=0, le=MAX_TARGET_COUNT)] = 0  # a model's target count
    scaling: list[list[float]] = field(default_factory=list)  # (2, features): center and scale
    network_version: int = NETWORK_VERSION
    has_probe: bool = False
    extra: ExtraTableLink | None = None
    parent: RunLink | None = None  # the run of --from
    teacher: RunLink | None = None  # the run of --pseudo-labels

    @property
    def default_name(self) -> str:
        prefix = f"{self.preset}-fit" if self.kind == "fit" else self.preset
        return f"{prefix}-{self.key[:6]}"

    @property
    def column_types(self) -> dict[str, ColumnType]:
        """The type of each column in `profile`, which may have some that the task does not name."""
        stored_types = self.task.column_types or {}
        return {
            name: stored_types.get(name) or ColumnType("text" if column.is_text else "number")
            for name, column in self.profile.items()
        }

    @property
    def is_forward(self) -> bool:
        return self.validation_gap is not None

    @property
    def fold_count(self) -> int:
        """The model count, excluding the final model of forward folds."""
        return self.models - 1 if self.is_forward and self.kind == "cv" else self.models

    @property
    def stored_code(self) -> dict[str, UserCode]:
        """The recipe's parts and any scorer of the user's, by label."""
        metric_code = self.task.metric_code
        return self.recipe.code | ({self.task.metric: metric_code} if metric_code else {})

    def get_resume_options(self) -> dict[str, object]:
        count_option = "folds" if self.kind == "cv" else "seeds"
        return super().get_resume_options() | {count_option: self.fold_count}

    def serialize_files(self) -> dict[str, bytes]:
        """Return run.json and the files of the user's parts, by path relative to the run."""
        files = {}
        code_records = {}
        for label, code in self.stored_code.items():
            code_directory = f"code/{compute_checksum(repr(code.files).encode())[:8]}"
            code_records[label] = code.to_record(code_directory)
            for filename, content in code.files.items():
                files[f"{code_directory}/{filename}"] = content

        values = {item.name: getattr(self, item.name) for item in fields(self)}
        values["task"] = self.task.to_record()
        values["table_schema"] = self.task.to_decided_record()
        values["recipe"] = get_setting_values(self.recipe)
        values["code"] = code_records
        values["estimator"] = self.recipe.estimator_name
        for name, value in asdict(values.pop("provenance")).items():
            values[STORED_KEYS[name]] = value
        json_values = json.loads(json.dumps(values, default=_convert_to_dict))
        files[RECORD_FILENAME] = serialize_record(json_values)
        return files

    @classmethod
    def parse(
        cls, stored_values: dict[str, Any], read_file: Callable[[str], bytes], origin: str
    ) -> Self:
        """Return the validated record. `read_file` and `origin` are as in `Run.open`."""
        code = {
            label: UserCode.from_record(code_record, read_file, origin)
            for label, code_record in stored_values["code"].items()
        }
        task_record = stored_values["task"]
        task = parse_task_record(task_record, code.get(dict(task_record).get("metric", "")))
        task = task.with_decided_record(
            stored_values.get("table_schema") or _build_legacy_schema(task)
        )
        values: dict[str, Any] = {
            "task": task,
            "recipe": _parse_recipe(task, stored_values, code),
            "provenance": _parse_provenance(stored_values),
            "post_processor": msgspec.convert(
                stored_values["post_processor"], task.post_processor_type
            ),
        }
        for item in fields(cls):
            if item.name in stored_values and item.name not in values:
                values[item.name] = msgspec.convert(stored_values[item.name], item.type)
        record = cls(**values)
        _validate_consistency(record, code)
        return record


def _build_legacy_schema(task: Task) -> dict[str, Any]:
    """Return the schema of formats 1 to 3: targets are numbers, and `profile` types the rest."""
    return {"column_types": {name: {"kind": "number"} for name in task.outputs}, "classes": {}}


def _convert_to_dict(value: Any) -> Any:
    """Return the fields of a struct or a dataclass, by their stored keys."""
    return msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else asdict(value)


def _parse_recipe(task: Task, stored_values: dict[str, Any], code: dict[str, UserCode]) -> Recipe:
    """Return the stored recipe.

    Formats 1 to 3 have no `estimator`, and store the default one's settings for an imported run.
    """
    if stored_values["kind"] == "import":
        return find_estimator("imported").recipe_type()
    estimator_type = (
        find_estimator(stored_values["estimator"])
        if "estimator" in stored_values
        else DEFAULT_ESTIMATOR
    )
    settings = stored_values["recipe"] | {"code": code}
    return task.apply_settings(estimator_type.recipe_type(), settings)


def _parse_provenance(stored_values: dict[str, Any]) -> Provenance:
    values = {}
    for item in fields(Provenance):
        stored_key = STORED_KEYS[item.name]
        if stored_key in stored_values:
            values[item.name] = stored_values[stored_key]
    return msgspec.convert(values, Provenance)


def _validate_consistency(record: RunRecord, code: dict[str, UserCode]) -> None:
    """Raise ValueError if fields that are individually valid contradict each other."""
    if code.keys() != record.stored_code.keys():
        raise ValueError(f"`code` has parts {list(code)}; expected {list(record.stored_code)}")
    unprofiled_columns = {*record.task.inputs, *record.columns} - record.profile.keys()
    if unprofiled_columns:
        raise ValueError(f"`profile` lacks the columns {sorted(unprofiled_columns)}")
    if record.kind != "import":
        if not record.targets:
            raise ValueError("`targets` must be positive in a trained run; got 0")
        if record.format > 1 and not record.scaling:
            raise ValueError(f"`scaling` must not be empty in format {record.format}")
    scaling = np.array(record.scaling, float)
    expected_shape = (2, len(record.schema.names))
    if scaling.shape not in ((0,), expected_shape):
        raise ValueError(f"`scaling` has shape {scaling.shape}; expected {expected_shape}")
    if not (np.isfinite(scaling).all() and scaling[1:].all()):
        raise ValueError("`scaling` must be finite, with nonzero scales")
