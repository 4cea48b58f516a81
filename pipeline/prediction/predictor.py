"""The predictor: the models of one or more runs, their blend, and the task's post-processor.

It produces every submission. It can be saved as a single file, which docs/files.md describes.
"""

import zipfile
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from vent.features.profile import ClockProfile, Profile
from vent.pipeline.datasets.simulated import is_simulated, mark_submission_simulated
from vent.pipeline.evaluation.blending import Members, blend_predictions, get_uniform_weights
from vent.pipeline.prediction.loaded_models import LoadedModels, iter_prediction_chunks
from vent.pipeline.prediction.predictor_metric import serialize_metric
from vent.pipeline.prediction.sample_submission import SampleLayout, match_own_sample
from vent.pipeline.prediction.stream import Stream
from vent.pipeline.prediction.submission import build_submission, get_submission_order
from vent.pipeline.runs.record import FORMAT_VERSION, RECORD_FILENAME
from vent.pipeline.runs.run import PROBE_FILENAME, Run
from vent.pipeline.tasks.post_processor import PostProcessor
from vent.pipeline.tasks.task import Task
from vent.pipeline.validation.distribution_shift import (
    find_out_of_range,
    find_shift,
    report_unseen_values,
    require_same_units,
)
from vent.runtime.errors import ArgumentError, DataError, TaskError, format_option
from vent.runtime.progress import log_info
from vent.storage.outputs import check_output_path, make_zip_format, open_output
from vent.storage.records import serialize_record
from vent.storage.usage_locks import acquire_shared_lock
from vent.storage.workspace import Workspace
from vent.tables import Table
from vent.tables.sequence_reader import read_sequences
from vent.tables.sequences import Sequences

PREDICTOR_FILENAME = "predictor.json"
PREDICTOR_FORMAT = make_zip_format("a saved predictor", PREDICTOR_FILENAME)
OUT_OF_RANGE_COLUMN = "out_of_range"
FIRST_RANGE_FORMAT = 4  # Runs of earlier formats do not store their inputs' training ranges.
# The attributes of `Predictor` that PREDICTOR_FILENAME stores.
SAVED_FIELD_TYPES = {
    "weights": list[float] | None,
    "match": bool,
    "simulated": bool,
    "score": float | None,
    "score_without_matches": float | None,
}
STORED_KEYS = {"score": "error", "score_without_matches": "error_without_matches"}


@dataclass(repr=False)
class Predictor:
    """Predicts tables with a blend of runs. `api.load` opens one, and `api.ensemble` selects one.

    It caches its loaded and compiled models, so only its first prediction is slow.

    Example:
        predictor = api.load("best.vent")
        predictor.predict("data/test.csv").write_csv("submission.csv")
    """

    runs: list[Run]
    weights: list[float] | None  # of the runs, in a mean; None for the median
    post_processor: PostProcessor
    match: bool  # whether it uses the side input, where that is valid
    simulated: bool  # whether any run was trained on simulated data
    workspace: Workspace  # stores the marker of a simulated submission
    # The out-of-fold scores, valid for tables like the training table; None if unknown.
    score: float | None = None
    score_without_matches: float | None = None
    temp_directory: object = (
        None  # A saved predictor's extracted files last while it is referenced.
    )

    def __repr__(self) -> str:
        return f"<Predictor of {', '.join(run.name for run in self.runs)}>"

    @property
    def task(self) -> Task:
        return self.runs[0].task

    @property
    def used_profile(self) -> Profile:
        """The profile of all the runs' input columns. The latest format takes precedence."""
        runs = sorted(self.runs, key=lambda run: run.record.format)
        return {name: column for run in runs for name, column in run.used_profile.items()}

    @property
    def clock(self) -> ClockProfile | None:
        return next((run.record.clock for run in self.runs if run.record.clock), None)

    @classmethod
    def from_run(
        cls, run: Run, post_processor: PostProcessor, use_side_input: bool, workspace: Workspace
    ) -> "Predictor":
        weights = get_uniform_weights(1, run.task.scorer.average)
        provenance = run.record.provenance
        return cls(
            [run], weights, post_processor, use_side_input, provenance.is_simulated, workspace
        )

    @cached_property
    def loaded_models(self) -> list[LoadedModels]:
        with acquire_shared_lock(*(run.directory for run in self.runs)):
            for run in self.runs:
                run.require_models()
            return [LoadedModels(run, run.predicting_models) for run in self.runs]

    def predict(
        self,
        table: Table,
        *,
        match: bool = True,
        trust_units: bool = False,
        flags: bool = False,
        probabilities: bool = False,
    ) -> pl.DataFrame:
        """Return the submission for a table: its ids and the predicted targets, for every row.

        If `table` is a file named test with a sample submission in its directory, the result has
        the columns and the rows of that sample instead.

        Args:
            table: A path or a frame, with the columns of the test table.
            match: If false, the predictions use no matches.
            trust_units: Predict a table that seems to be in other units than the training data.
            flags: Add a column `out_of_range`, which names each row's inputs that lie outside
                their training range.
            probabilities: Add a column for each class, as in `state=idle`, with its probability.
        """
        self._validate_extra_columns(flags=flags, probabilities=probabilities)
        sequences = self._read_table(table, use_side_input=match, trust_units=trust_units)
        layout = match_own_sample(self.task, table, sequences)
        chunk_predictions = [
            self.compute_final(chunk, (models.predict(chunk) for models in self.loaded_models))
            for chunk in iter_prediction_chunks(sequences)
        ]
        final = np.concatenate(chunk_predictions)
        submission = self.create_submission(
            sequences, final, is_simulated(table), layout=layout, probabilities=probabilities
        )
        if flags:
            row_indices = layout.row_indices if layout else slice(None)
            submission = submission.with_columns(self._build_flags(sequences)[row_indices])
        unscored_count = layout.unscored_count if layout else np.count_nonzero(~sequences.scored)
        if unscored_count and not self.task.has_fixed_schema:
            log_info(
                f"{unscored_count:,} rows of {sequences.source} are not "
                f"scored, as they fail `{self.task.scored}`. Their targets are written as 0"
                f"{', or as the first class' if self.task.classes else ''}."
            )
        return submission

    def stream(self, *, flags: bool = False, probabilities: bool = False) -> Stream:
        """Return a new stream, which predicts the rows of a causal task as they arrive.

        The arguments are those of `predict`.

        Example:
            stream = api.load("life.vent").stream()
            stream.step({"engine": 3, "cycle": 41, "s4": 1400.6})
        """
        if not self.task.causal:
            raise TaskError(
                "A stream needs a task with causal = true. These models were trained without it, "
                "so they read later steps.",
                key="causal",
            )
        self._validate_extra_columns(flags=flags, probabilities=probabilities)

        def build_result(
            sequences: Sequences, predictions_by_run: list[np.ndarray]
        ) -> pl.DataFrame:
            final = self.compute_final(sequences, predictions_by_run)
            result = build_submission(
                sequences, final, self.post_processor, probabilities=probabilities
            )
            return result.with_columns(self._build_flags(sequences)) if flags else result

        return Stream(
            self.runs, self.loaded_models, self.used_profile, self._read_rows, build_result
        )

    def compute_final(
        self, sequences: Sequences, predictions_by_run: Iterable[Members]
    ) -> np.ndarray:
        """Return the (scored steps, prediction columns) final blend of each run's models.

        Each run's models are averaged first, so its weight does not depend on its model count.
        """
        run_averages = []
        for model_predictions in predictions_by_run:
            model_weights = None if self.weights is None else np.ones(len(model_predictions))
            run_averages.append(blend_predictions(model_predictions, model_weights))
        blended = blend_predictions(run_averages, self.weights)
        finite_mask = np.isfinite(blended).all(axis=1)
        if not finite_mask.all():
            row_index = int(np.flatnonzero(sequences.scored)[finite_mask.argmin()])
            raise DataError(
                f"The prediction for {sequences.describe_row(row_index)} is not finite, so nothing "
                "was written.",
                source=sequences.source,
            )
        return self.post_processor.build_postprocess_fn(sequences)(blended)

    def create_submission(
        self,
        sequences: Sequences,
        final: np.ndarray,
        is_table_simulated: bool,
        *,
        layout: SampleLayout | None = None,
        probabilities: bool = False,
    ) -> pl.DataFrame:
        """Return the submission, marked as simulated if its table or any training data is."""
        submission = build_submission(
            sequences, final, self.post_processor, probabilities=probabilities or bool(layout)
        )
        first_name = self.task.targets[0]
        if layout is not None:
            added_names = [
                name for name in self.task.prediction_columns if name not in self.task.outputs
            ]
            submission = layout.arrange_submission(submission, added_names if probabilities else ())
            first_name = next(iter(layout.roles.predictions))
        if is_table_simulated or self.simulated:
            first_predictions = submission.get_column(first_name).cast(pl.Float64, strict=False)
            mark_submission_simulated(first_predictions.to_numpy(), self.workspace)
        return submission

    def inputs(self, table: Table, *, trust_units: bool = False) -> tuple[np.ndarray, ...]:
        """Return the inputs of the first run's model.keras, with the sequences sorted by id.

        Example:
            inputs = api.load("wide").inputs("data/test.csv")
            outputs = keras.saving.load_model("work/runs/wide/fold-0/model.keras")(inputs)
        """
        sequences = self._read_table(table, use_side_input=True, trust_units=trust_units)
        batches = self.loaded_models[0].build_batches(sequences)
        windows = batches.build_full_windows(np.arange(len(sequences)))
        return batches.build_inputs(windows, show_side_input=True)

    def save(self, path: Path | str) -> None:
        """Write the predictor as one file that needs no data/ or work/.

        Example:
            api.ensemble().predictor.save("best.vent")
        """
        path = Path(path).expanduser()
        check_output_path(path, PREDICTOR_FORMAT, [], self.workspace)
        record = {
            "format": FORMAT_VERSION,
            "runs": [run.name for run in self.runs],
            "post_processor": asdict(self.post_processor),
            "metric": serialize_metric(self.task),
            **{STORED_KEYS.get(name, name): getattr(self, name) for name in SAVED_FIELD_TYPES},
        }
        members = {PREDICTOR_FILENAME: serialize_record(record)}
        for run in self.runs:
            for relative_path, content in _read_run_files(run).items():
                members[f"runs/{run.name}/{relative_path}"] = content
        with open_output(path) as output_file, zipfile.ZipFile(output_file, "w") as archive:
            for member_name, content in members.items():
                archive.writestr(member_name, content)

    def _validate_extra_columns(self, *, flags: bool, probabilities: bool) -> None:
        if probabilities and not self.task.classes:
            raise ArgumentError(
                f"{format_option('--probabilities')} needs a class target, and the targets of this "
                "predictor are numbers.",
                argument="probabilities",
            )
        if flags and all(run.record.format < FIRST_RANGE_FORMAT for run in self.runs):
            raise ArgumentError(
                f"{format_option('--flags')} needs the training ranges, which runs store since "
                f"format {FIRST_RANGE_FORMAT}.",
                argument="flags",
            )

    def _build_flags(self, sequences: Sequences) -> pl.Series:
        """Return the names of each submission row's out-of-range inputs, or null if it has none."""
        masks = find_out_of_range(self.used_profile, sequences)
        names = [pl.when(pl.Series(mask)).then(pl.lit(name)) for name, mask in masks.items()]
        flags = pl.repeat(None, len(sequences.scored), dtype=pl.String, eager=True)
        if names:
            joined_flags = pl.concat_str(names, separator=" ", ignore_nulls=True)
            flags = pl.select(joined_flags.replace("", None)).to_series()
        column_name = self.task.make_unique_name(OUT_OF_RANGE_COLUMN)
        return flags.alias(column_name)[get_submission_order(sequences)]

    def _read_rows(self, table: Table, task: Task) -> Sequences:
        """Return the table's sequences, which must have the columns that the runs read."""
        other_types = dict(ChainMap(*(run.record.column_types for run in self.runs)))
        other_columns = any(run.reads_other_columns for run in self.runs)
        sequences = read_sequences(
            task, table, "ignored", other_columns=other_columns, other_types=other_types
        )
        for run in self.runs:
            reason = run.describe_missing_columns(sequences)
            if reason:
                raise DataError(
                    f"Run {run.name} cannot predict: {reason}.", source=sequences.source
                )
        return sequences

    def _read_table(self, table: Table, *, use_side_input: bool, trust_units: bool) -> Sequences:
        """Return the table's sequences, compared with the training data, with any side input."""
        sequences = self._read_rows(table, self.task)
        profile = self.used_profile
        shift = find_shift(self.task, profile, self.clock, sequences)
        # Models with bounded inputs accept any value, so a distribution shift is not an error.
        is_bounded = all(run.recipe.is_bounded for run in self.runs)
        require_same_units(shift, sequences, trust_units or is_bounded)
        report_unseen_values(profile, sequences)
        if shift:
            log_info(f"The out-of-fold score does not hold for these predictions: {shift.reason}.")
        if use_side_input and self.match:
            sequences = self.post_processor.prepare(sequences)
            reason = self.post_processor.describe_unavailable_side_input(sequences)
            if reason:
                log_info(f"The out-of-fold score does not hold for these predictions: {reason}.")
        return sequences


def list_predictor_files(run: Run) -> list[str]:
    """Return the relative paths of the files that prediction needs, excluding the run's code.

    None of them contains a label.
    """
    relative_paths = [RECORD_FILENAME]
    if run.record.has_probe and run.recipe.list_user_parts("features"):
        relative_paths.append(PROBE_FILENAME)
    for index in range(run.record.models):
        directory_name = run.get_model_directory(index).name
        for filename in run.list_predictor_filenames(index):
            relative_paths.append(f"{directory_name}/{filename}")
    return relative_paths


def _read_run_files(run: Run) -> dict[str, bytes]:
    """Return the contents of a run's files in a saved predictor, by relative path."""
    run.require_models()
    for index in run.finished_models:
        run.read_weights(index)  # This detects a corrupt file at save time instead of load time.
    files = {name: (run.directory / name).read_bytes() for name in list_predictor_files(run)}
    return files | run.code_files
