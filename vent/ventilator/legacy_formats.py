"""Opens the runs, predictors and studies of formats 1 and 2, which had only the ventilator task.

Each record is upgraded in memory when it is opened. Its file is never modified.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from vent.features.profile import PEAK_QUANTILES, ColumnProfile
from vent.features.scaling import Scaling
from vent.models.estimator import RAW_PREDICTION
from vent.models.keras_estimator.recipe import NETWORK_VERSION, KerasRecipe
from vent.models.persistence import read_history, read_keras_config
from vent.models.schedules import compute_learning_rate
from vent.pipeline.datasets.dataset import Dataset
from vent.pipeline.runs.run import Run
from vent.pipeline.runs.run_directory import HISTORY_FILENAME, OWNER_MARKER_FILENAME
from vent.pipeline.tasks.registry import get_default_task
from vent.runtime.settings import diff_settings, get_setting_values
from vent.storage.fingerprints import compute_fingerprint
from vent.storage.records import OwnershipError, explain_read_errors
from vent.tables.sequences import Sequences
from vent.ventilator.post_processor import VentilatorPostProcessor
from vent.ventilator.presets import PUBLISHED, SizedRecipe

KERAS_MODEL_FILENAME = "model.keras"  # in a model's directory
# Format 2 hashed this version of its matcher into the file names of second-stage predictions.
FORMAT_2_MATCHER_VERSION = "3a26007ff66ba3a4"
# Format 2 computed the quantiles of its profile from at most this many breaths.
FORMAT_2_PROFILE_BREATH_COUNT = 4000
# Format 1 stored no target count, which its `features` setting determines.
FORMAT_1_TARGET_COUNTS = {"physics": 6, "published": 3}
# Format 1 stored no profile, so it gets that of Kaggle's data, in format 2. Times are in seconds.
KAGGLE_PROFILE: dict[str, Any] = {
    "latest_scored": 1.0,
    "step": [0.033],
    "typical_peaks": {"all": 0.0},
}
# The logarithms of the low, median and high values of a breath's maximum u_in in Kaggle's data.
KAGGLE_LOG_PEAKS = np.log([1, 20, 100])

# The presets of the releases that wrote each format.
_FORMAT_1_SMALL = KerasRecipe(features=("physics",), targets="differences", output_scale=6.0)
_FORMAT_1_LARGE = replace(
    _FORMAT_1_SMALL,
    width=192,
    blocks=6,
    heads=6,
    feed_forward=384,
    epochs=150,
    batch_size=256,
    learning_rate=8e-3,
    steps_per_call=32,
)
FORMAT_1_PRESETS = {
    "small": SizedRecipe(_FORMAT_1_SMALL, epochs_power=0.42),
    "large": SizedRecipe(_FORMAT_1_LARGE, epochs_power=0.1),
    "published": SizedRecipe(PUBLISHED),
}
_FORMAT_2_COMMON_SETTINGS: dict[str, Any] = {
    "features": ("physics", "lung"),
    "block": "recurrent",
    "match_inputs": True,
    "momentum": 0.85,
    "schedule": "linear",
}
_FORMAT_2_SMALL = replace(
    _FORMAT_1_SMALL,
    blocks=2,
    heads=2,
    feed_forward=96,
    epochs=100,
    batch_size=32,
    learning_rate=0.025,
    weight_decay=0.2,
    **_FORMAT_2_COMMON_SETTINGS,
)
_FORMAT_2_LARGE = replace(
    _FORMAT_1_LARGE,
    blocks=4,
    batch_size=64,
    learning_rate=0.01,
    weight_decay=0.5,
    **_FORMAT_2_COMMON_SETTINGS,
)
FORMAT_2_PRESETS = FORMAT_1_PRESETS | {
    "small": SizedRecipe(
        _FORMAT_2_SMALL, epochs_power=0.54, weight_decay_power=0.5, batch_power=0.35
    ),
    "large": SizedRecipe(
        _FORMAT_2_LARGE, epochs_power=0.2, weight_decay_power=0.5, batch_power=0.35
    ),
}


class Format2Run(Run):
    """A run whose table fingerprints and cache file names follow format 2."""

    def compute_table_fingerprint(self, sequences: Sequences) -> str:
        """Return the table's fingerprint, with every numeric column if the run has user code."""
        if not self.recipe.code:
            return sequences.extend_fingerprint([])
        numeric_columns = [
            name
            for name in sequences.steps.columns
            if sequences.get_column(name).dtype.is_numeric()
        ]
        return sequences.extend_fingerprint(numeric_columns)

    def get_test_filename(self, test: Sequences, stage: str) -> str:
        if stage == RAW_PREDICTION:
            return super().get_test_filename(test, stage)
        table_fingerprint = self.compute_table_fingerprint(test)
        return f"{stage}-{compute_fingerprint(table_fingerprint, FORMAT_2_MATCHER_VERSION)}.npz"


class Format1Run(Format2Run):
    """A run whose models have no owner marker, and have their scaling and weights in model.keras.

    A model that a later release trained for such a run has the files of that release.
    """

    def owns_model(self, model_index: int) -> bool:
        """Return whether a model's history has the recipe's epoch count and learning rates.

        The owner marker takes precedence if it exists. `read_oof_columns` checks the breath ids.
        """
        model_directory = self.get_model_directory(model_index)
        if (model_directory / OWNER_MARKER_FILENAME).exists():
            return super().owns_model(model_index)
        assert isinstance(self.recipe, KerasRecipe)
        epoch_count = self.recipe.epochs
        # The training progress just before the end of each epoch, and so before any restart.
        progress = np.arange(1, epoch_count + 1) / epoch_count - 1e-9
        expected_rates = compute_learning_rate(self.recipe, progress)
        history = read_history(model_directory / HISTORY_FILENAME)
        actual_rates = [row["learning_rate"] for row in history]
        if len(actual_rates) != epoch_count:
            return False
        absolute_tolerance = 1e-3 * expected_rates.max() + 1e-9
        return np.allclose(actual_rates, expected_rates, rtol=1e-2, atol=absolute_tolerance)

    def read_oof_columns(self, model_index: int, *columns: str) -> dict[str, np.ndarray]:
        arrays = super().read_oof_columns(model_index, "breath_id", *columns)
        model_directory = self.get_model_directory(model_index)
        with explain_read_errors(model_directory, self.format_recovery_hint(model_index)):
            held_out_ids = self.folds.ids[self.folds.get_held_out_indices(model_index)]
            if not np.isin(arrays["breath_id"], held_out_ids).all():
                raise OwnershipError
        return {name: arrays[name] for name in columns}

    def load_scaling(self) -> Scaling | None:
        """Return the (2, features) scaling of a finished model's first Rescaling layer, if any."""
        if not self.finished_models:
            return None
        model_index = self.finished_models[0]
        path = self.get_model_file(model_index, KERAS_MODEL_FILENAME)
        with explain_read_errors(path, self.format_recovery_hint(model_index)):
            layers = read_keras_config(path)["layers"]
            configs = [layer["config"] for layer in layers if layer["class_name"] == "Rescaling"]
            # The layer computes x * scale + offset; `Scaling` means (x - center) / scale.
            scale = 1 / np.array(configs[0]["scale"], float)
            center = -np.array(configs[0]["offset"], float) * scale
            return np.array([center, scale])

    def read_weights(self, model_index: int) -> dict[str, np.ndarray]:
        from vent.models.events import WeightShapeError
        from vent.models.keras_estimator.network import build_network
        from vent.models.weights import get_named_weights, load_keras_weights

        feature_count = len(self.record.schema.names)
        identity_scaling = np.array([np.zeros(feature_count), np.ones(feature_count)])
        spec = self.task.build_model_spec(self.recipe, identity_scaling, self.record.targets, 1)
        model = build_network(spec, seed=1).model
        path = self.get_model_file(model_index, KERAS_MODEL_FILENAME)
        with explain_read_errors(path, self.format_recovery_hint(model_index)):
            try:
                load_keras_weights(model, path)
            except WeightShapeError as error:
                raise ValueError(error) from None
        return get_named_weights(model)

    def list_predictor_filenames(self, model_index: int) -> list[str]:
        return [KERAS_MODEL_FILENAME, HISTORY_FILENAME]


class VentilatorLegacyFormats:
    """The ventilator task's implementation of `LegacyFormats`."""

    def upgrade_run(self, record: dict[str, Any]) -> tuple[type[Run], dict[str, Any]]:
        run_type: type[Run] = Format2Run
        presets = FORMAT_2_PRESETS
        if record["format"] == 1:
            run_type = Format1Run
            presets = FORMAT_1_PRESETS
            record = _convert_format_1_to_2(record)
        task = get_default_task()
        settings = record["recipe"] | {"code": dict.fromkeys(record["code"])}
        recipe = task.apply_settings(_FORMAT_1_SMALL, settings)
        assert isinstance(recipe, KerasRecipe)
        changes = {}
        if record["preset"] in presets:
            preset_recipe = presets[record["preset"]].scale_to_breath_count(record["breaths"])
            changes = diff_settings(recipe, preset_recipe)
        # Every released built-in part had version 1.
        has_released_parts = set(record["part_versions"].values()) <= {1}
        extra_link = record.get("extra")
        if extra_link:
            extra_link = extra_link | {"sequences": extra_link["breaths"]}
        return run_type, record | {
            "task": task.to_record(),
            "recipe": get_setting_values(recipe),
            "changes": changes,
            "post_processor": _convert_post_processor(record["profile"] or record),
            "sequences": record["breaths"],
            "profile": _convert_profile(record),
            "columns": list(task.inputs),
            "network_version": NETWORK_VERSION if has_released_parts else 0,
            "extra": extra_link,
        }

    def upgrade_predictor(self, record: dict[str, Any]) -> dict[str, Any]:
        return record | {
            "post_processor": _convert_post_processor(record["profile"]),
            "error": record["mae"],
            "error_without_matches": record["mae_without_matches"],
        }

    def upgrade_study(
        self, has_key: bool, preset: str, data: Dataset
    ) -> tuple[KerasRecipe, Dataset, bool]:
        if has_key:  # Only format 2 stored a key.
            return FORMAT_2_PRESETS[preset](data.train), data, True
        # Format 1 scored raw predictions, on folds that could separate duplicate breaths.
        data_without_matches = replace(
            data,
            train=data.train.without_side_input(),
            post_processor=VentilatorPostProcessor(on_grid=False),
        )
        return FORMAT_1_PRESETS[preset](data.train), data_without_matches, False


def _convert_format_1_to_2(record: dict[str, Any]) -> dict[str, Any]:
    """Return a format 1 run record with the fields that format 2 added."""
    settings = dict(record["recipe"])
    if settings["schedule"] == "restarts":
        settings["warmup"] = 0  # Format 1 ignored `warmup` under this schedule.
    return record | {
        "key": compute_fingerprint(record),
        "recipe": settings,
        "code": {},
        "data_fingerprint": record["data"],
        "profile": None,
        "schema": {"names": list(record["features"])},
        "targets": FORMAT_1_TARGET_COUNTS[settings["features"]],
        "part_versions": {},
    }


def _convert_post_processor(legacy_profile: dict[str, Any]) -> dict[str, Any]:
    """Return the `post_processor` field for a format 2 profile, or a format 1 record."""
    match_statistics = legacy_profile.get("matches") or {}
    post_processor = VentilatorPostProcessor(
        legacy_profile["on_grid"], match_statistics.get("matched"), match_statistics.get("right")
    )
    return asdict(post_processor)


def _convert_profile(record: dict[str, Any]) -> dict[str, Any]:
    """Return the `profile` field that approximates the profile of a format 2 record."""
    profile = {name: ColumnProfile(levels=record["lungs"][name]) for name in ("R", "C")}
    profile |= dict.fromkeys(("time_step", "u_in", "u_out"), ColumnProfile())
    legacy_profile = record["profile"]
    if not legacy_profile and record["on_grid"]:
        legacy_profile = KAGGLE_PROFILE
    if legacy_profile and legacy_profile["step"]:
        relative_log_peaks = np.array(legacy_profile.get("peak_quantiles") or KAGGLE_LOG_PEAKS)
        log_peaks = legacy_profile["typical_peaks"]["all"] + relative_log_peaks
        quantiles = np.linspace(0, 1, len(log_peaks))
        peaks = np.exp(np.interp(PEAK_QUANTILES, quantiles, log_peaks)).tolist()
        last_scored_time = legacy_profile["latest_scored"]
        sample_sizes = {
            "pieces": min(record["breaths"], FORMAT_2_PROFILE_BREATH_COUNT),
            "steps": last_scored_time / legacy_profile["step"][-1] + 1,
        }
        profile["time_step"] = ColumnProfile(peaks=[last_scored_time] * len(peaks), **sample_sizes)
        profile["u_in"] = ColumnProfile(peaks=peaks, **sample_sizes)
    return {name: asdict(column_profile) for name, column_profile in profile.items()}
