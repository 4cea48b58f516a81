"""Exports a predictor as one ONNX file, which is verified against the predictor's own results."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

import vent
from vent.features.inputs import EMPTY_SUFFIX, InputsPart
from vent.features.profile import ColumnProfile
from vent.models.keras_estimator.estimator import KerasEstimator
from vent.models.keras_estimator.recipe import KerasRecipe
from vent.pipeline.prediction.predictor import Predictor
from vent.pipeline.runs.probe import read_probe
from vent.pipeline.runs.run import PROBE_FILENAME, Run
from vent.pipeline.tasks.post_processor import PostProcessor
from vent.runtime.errors import ExportError, format_option, require_extra
from vent.runtime.progress import log_info, show_status
from vent.storage.outputs import OutputFormat, check_output_path, open_output
from vent.tables.sequences import Sequences, compute_start_offsets

if TYPE_CHECKING:
    from vent.models.onnx_graph import FeatureSource

REQUIRED_MODULES = ("onnx", "onnxruntime", "tf2onnx")
TOLERANCE = 1e-4  # of the difference from `predict`, relative to the target's scale
PRODUCER_NAME = "vent"
# An ONNX file starts with the fields `ir_version`, of two bytes, and `producer_name`.
PRODUCER_FIELD = b"\x12" + bytes([len(PRODUCER_NAME)]) + PRODUCER_NAME.encode()
MAX_LISTED_NAME_COUNT = 5


def _recognize_onnx_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2 + len(PRODUCER_FIELD))[2:] == PRODUCER_FIELD


ONNX_FORMAT = OutputFormat("an ONNX file of vent's", _recognize_onnx_file, is_text=False)


@dataclass
class _InputColumns:
    """The columns of the graph's input, which runs share, with their values on a sample."""

    names: list[str] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)  # (rows,) each
    computed_names: list[str] = field(default_factory=list)  # those that no table has
    _indices: dict[tuple[str, str], int] = field(default_factory=dict)

    def add_column(self, name: str, definition: str, values: np.ndarray, run: Run) -> int:
        """Return the column's index. `definition` is empty for a column of the table."""
        if (name, definition) not in self._indices:
            self._indices[name, definition] = len(self.names)
            self.names.append(f"{run.name}:{name}" if name in self.names else name)
            self.values.append(values)
            if definition:
                self.computed_names.append(self.names[-1])
        return self._indices[name, definition]


def export_onnx_file(predictor: Predictor, path: Path, *, use_side_input: bool) -> None:
    """Write the graph of `predictor` to `path`, or raise and leave `path` as it was."""
    for module in REQUIRED_MODULES:
        require_extra(module, "onnx", " ".join(REQUIRED_MODULES))
    check_output_path(path, ONNX_FORMAT, [], predictor.workspace)
    _require_exportable(predictor, use_side_input)
    import onnx

    from vent.models.onnx_graph import GraphMember, build_onnx_model

    sample = _build_sample(predictor)
    columns = _InputColumns()
    members = [
        GraphMember(
            run.name,
            cast(KerasRecipe, run.recipe),
            _add_feature_sources(run, sample, columns),
            cast(KerasEstimator, loaded.estimator).engine,
            loaded.models,
        )
        for run, loaded in zip(predictor.runs, predictor.loaded_models, strict=True)
    ]
    with show_status("Converting to ONNX."):
        layout = predictor.task.output_layout
        model = build_onnx_model(members, predictor.weights, len(columns.names), layout)
    model.producer_name = PRODUCER_NAME
    model.producer_version = vent.__version__
    metadata = _build_metadata(predictor, columns.names)
    onnx.helper.set_model_props(model, {key: json.dumps(item) for key, item in metadata.items()})
    content = model.SerializeToString()
    _verify_graph(content, predictor, sample, np.stack(columns.values, -1, dtype=np.float64))
    with open_output(path) as output_file:
        output_file.write(content)
    _report_omissions(predictor, columns.computed_names)


def _require_exportable(predictor: Predictor, use_side_input: bool) -> None:
    for run in predictor.runs:
        if not isinstance(run.recipe, KerasRecipe):
            reason = f"its estimator is {run.recipe.estimator_name}, and only networks convert"
        elif run.recipe.bfloat16:
            reason = "it has bfloat16=true, and only float32 networks convert"
        else:
            continue
        raise ExportError(
            f"An ONNX graph cannot hold run {run.name}: {reason}. Export a run or a blend "
            "without it.",
            run_name=run.name,
        )
    terms = predictor.task.side_input_terms
    has_side_input = predictor.match and predictor.post_processor.disabled_reason is None
    if terms and use_side_input and has_side_input:
        raise ExportError(
            f"An ONNX graph cannot hold the {terms.noun}, which this predictor uses. "
            f"{format_option(terms.disabling_option)} exports it without them."
        )
    if len({_is_cropped(run) for run in predictor.runs}) > 1:
        raise ExportError(
            "An ONNX graph cannot hold runs that differ in `crop`, as they read different steps."
        )


def _is_cropped(run: Run) -> bool:
    """Return whether removing the steps after the last scored one changes the predictions."""
    return run.recipe.crop and bool(run.task.scored) and not run.task.causal


def _build_sample(predictor: Predictor) -> Sequences:
    """Return sequences with every step scored, on which the graph is verified.

    A saved predictor has no data, so they are drawn from the profile. A user's features may
    require real values, which their run's probe has.
    """
    runs = predictor.runs
    rng = np.random.default_rng(0)
    probe_run = next((run for run in runs if run.recipe.list_user_parts("features")), None)
    if probe_run and probe_run.record.has_probe:
        sample = read_probe(probe_run, probe_run.directory / PROBE_FILENAME)[0]
    else:
        window = max(run.recipe.window for run in runs)
        lengths = np.array([1, window // 2, window // 2, 2 * window + 1])
        starts = compute_start_offsets(lengths)
        name = predictor.task.sequence
        constants = {name: pl.Series(name, np.arange(len(lengths)))} if name else {}
        scored = np.ones(starts[-1], bool)
        sample = Sequences(predictor.task, "a sample", starts, pl.DataFrame(), constants, scored)

    row_count = len(sample.scored)
    profile = {name: column for run in runs for name, column in run.record.profile.items()}
    drawn_columns = [
        _draw_values(column, row_count, rng).alias(name)
        for name, column in profile.items()
        if name not in sample.columns
    ]
    steps = pl.DataFrame([*sample.steps, *drawn_columns])
    sample = replace(sample, steps=steps, scored=np.ones(row_count, bool))
    return sample.head(min(run.recipe.fixed_length or row_count for run in runs))


def _draw_values(profile: ColumnProfile, count: int, rng: np.random.Generator) -> pl.Series:
    """Return `count` random values within a column's training range, some of them empty."""
    if profile.categories or profile.levels:
        values = pl.Series(rng.choice(profile.categories or profile.levels, count))
    else:
        default_range = profile.median, profile.median + profile.spread
        values = pl.Series(rng.uniform(*(profile.inlier_range or default_range), count))
    if profile.has_empty:
        values = values.scatter(np.arange(1, count, 7), None if profile.is_text else np.nan)
    return values


def _add_feature_sources(
    run: Run, sample: Sequences, columns: _InputColumns
) -> list["FeatureSource"]:
    """Return the source of each of the run's features, and add what they read to `columns`."""
    from vent.models.onnx_graph import FeatureSource

    features = run.feature_set.build_in_memory(sample, run.record.schema)
    parts_by_name = run.feature_set.compute_columns(sample)[1]
    sources = []
    for name, values in zip(features.names, features.feature_columns, strict=True):
        part = parts_by_name.get(name)  # None for a one-hot feature that the sample lacks
        input_name = name if name in run.task.inputs else name.removesuffix(EMPTY_SUFFIX)
        profile = run.record.profile.get(input_name)
        if isinstance(part, InputsPart) and profile and not profile.is_text:
            index = columns.add_column(input_name, "", sample[input_name], run)
            sources.append(FeatureSource(index, profile.median, profile.spread, name != input_name))
        else:
            label = part.name if part else run.name
            definition = run.recipe.code[label].identity if label in run.recipe.code else label
            sources.append(FeatureSource(columns.add_column(name, definition, values, run)))
    return sources


def _build_metadata(predictor: Predictor, input_names: list[str]) -> dict[str, Any]:
    """Return the file's metadata. docs/serving.md describes each key."""
    runs = predictor.runs
    return {
        "inputs": input_names,
        "outputs": predictor.task.prediction_columns,
        "window": max(run.recipe.window for run in runs),
        "max_steps": min(filter(None, (run.recipe.fixed_length for run in runs)), default=None),
        "causal": predictor.task.causal,
        "crop": _is_cropped(runs[0]),
        "runs": [run.name for run in runs],
        "simulated": predictor.simulated,
    }


def _verify_graph(
    content: bytes, predictor: Predictor, sample: Sequences, inputs: np.ndarray
) -> None:
    """Raise `ExportError` unless onnxruntime reproduces `predictor` from (rows, columns) inputs."""
    import onnxruntime

    from vent.models.onnx_graph import INPUT_NAME

    run_predictions = [loaded.predict(sample) for loaded in predictor.loaded_models]
    raw_predictor = replace(predictor, post_processor=PostProcessor())
    expected = raw_predictor.compute_final(sample, run_predictions)
    actual = np.empty_like(expected)
    user_parts = [label for run in predictor.runs for label in run.recipe.code]
    hint = f" Its own parts are {', '.join(user_parts)}." if user_parts else ""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Only fatal errors, as the others are also raised.
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        for length in np.unique(sample.lengths):
            rows = sample.starts[:-1][sample.lengths == length, None] + np.arange(length)
            actual[rows] = session.run(None, {INPUT_NAME: inputs[rows]})[0]
    except Exception as error:  # onnxruntime's errors have no common base class.
        cause = " ".join(str(error).split())
        raise ExportError(f"onnxruntime rejects the graph of {predictor}: {cause}{hint}") from None

    differences = np.abs(actual - expected).max(axis=0)
    limits = TOLERANCE * _get_prediction_scales(predictor, expected)
    for name, difference, limit in zip(
        predictor.task.prediction_columns, differences, limits, strict=True
    ):
        if not difference <= limit:
            raise ExportError(
                f"The graph of {predictor} differs from its predictions of {name} by "
                f"{difference:.3g}; expected at most {limit:.3g}. Nothing was written.{hint}"
            )


def _get_prediction_scales(predictor: Predictor, predictions: np.ndarray) -> np.ndarray:
    """Return (prediction columns,): each target's standard deviation, and 1 for a probability.

    If the models store none, their float32 outputs are in the target's units, and their magnitude
    is the scale.
    """
    scales = np.zeros(predictions.shape[1])
    for loaded in predictor.loaded_models:
        codec = loaded.models[0].codec
        magnitudes = np.abs(predictions).max(axis=0) if codec is None else codec.statistics[1]
        scales = np.maximum(scales, magnitudes[: len(scales)])
    return scales


def _report_omissions(predictor: Predictor, computed_names: list[str]) -> None:
    if computed_names:
        examples = ", ".join(computed_names[:MAX_LISTED_NAME_COUNT])
        log_info(
            f"The caller must compute {len(computed_names)} of the graph's inputs, such as "
            f"{examples}. Its metadata lists all the inputs."
        )
    if predictor.post_processor.quantizes:
        log_info("The graph does not round its predictions to the values that the target takes.")
