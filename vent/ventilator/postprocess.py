"""`vent match`: finds the controller's matches, and optionally applies them to predictions."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from vent.pipeline.datasets.dataset import require_scored_steps
from vent.pipeline.datasets.simulated import is_simulated, mark_submission_simulated
from vent.pipeline.prediction.sample_submission import match_own_sample
from vent.pipeline.prediction.submission import build_submission
from vent.runtime.display import Displayable, DisplayElement, TextTable, format_metric_value
from vent.runtime.errors import ArgumentError, DataError, format_option
from vent.runtime.progress import log_info
from vent.storage.workspace import OptionalDirectory, Workspace
from vent.submissions.predictions import PredictionSource, read_predictions
from vent.tables import Table
from vent.tables.sequence_reader import read_sequences
from vent.ventilator.matches import find_matches
from vent.ventilator.post_processor import MatchCount, VentilatorPostProcessor, count_matches
from vent.ventilator.task import VENTILATOR


@dataclass(frozen=True)
class MatchResult(Displayable):
    """The result of `match`."""

    table: pl.DataFrame  # id and pressure of the matched steps, or with `onto` of every step
    counts: MatchCount
    simulated: bool
    matched_mae: float | None = None  # of `onto`, on the matched steps
    mae: float | None = None  # of `onto`, if every scored step has a label
    final_mae: float | None = None  # of `table`, under the same condition

    def get_display_elements(self) -> list[DisplayElement]:
        precision = self.counts.share_right
        summary = {
            "scored steps": f"{self.counts.scored:,}",
            "matched": f"{self.counts.share_matched:.1%}",
            "of those, right": None if precision is None else f"{precision:.2%}",
            "MAE on the matches": self.matched_mae,
            "MAE before": self.mae,
            "MAE after": self.final_mae,
            "data": "simulated" if self.simulated else None,
        }
        return [TextTable.from_mapping(summary)]


def match(
    breaths: Table,
    *,
    onto: PredictionSource | None = None,
    column: str | None = None,
    work: OptionalDirectory = None,
) -> MatchResult:
    """Find the pressures that the controller determines exactly, without a run or training data.

    Args:
        breaths: A table with the competition's schema. Its pressure column, if any, is used only
            to evaluate the result.
        onto: Predictions of `breaths` from any model, to be matched, corrected and snapped.
        column: The prediction column of `onto`, if it is ambiguous.
        work: The work directory, which records that a submission is from simulated breaths.

    Example:
        api.match("data/test.csv", onto="predictions.csv").table.write_csv("submission.csv")
    """
    if column is not None and onto is None:
        raise ArgumentError(
            f"{format_option('--column')} requires {format_option('--onto')}; got only the column "
            f"{column!r}.",
            argument="column",
        )
    sequences = read_sequences(VENTILATOR, breaths, "optional")
    is_simulated_data = is_simulated(breaths)
    raw_predictions = None
    if onto is not None:
        require_scored_steps(sequences)
        raw_predictions = read_predictions(onto, sequences, column)

    matches = find_matches(sequences)
    sequences = sequences.with_side_input(matches)
    match_count = count_matches(sequences)
    assert match_count is not None
    imprecise_count = int((~matches.is_precise).sum())
    if imprecise_count:
        log_info(
            f"{imprecise_count:,} breaths have lost digits, as by rounding or float32, and cannot "
            "match."
        )
    if raw_predictions is None:
        scored_ids = sequences.select_scored_columns(["id"])
        table = scored_ids.with_columns(pressure=matches.pressure).drop_nans()
        if not table["id"].is_sorted():
            table = table.sort("id")
        return MatchResult(table, match_count, is_simulated_data)

    matched_mae = None
    if match_count.matched:
        matched_mae = _compute_mae(raw_predictions[:, 0], matches.pressure)
        _validate_matched_mae(matched_mae, matches.pressure)
    post_processor = VentilatorPostProcessor()
    final_predictions = post_processor.build_postprocess_fn(sequences)(raw_predictions)
    submission = build_submission(sequences, final_predictions, post_processor)
    layout = match_own_sample(VENTILATOR, breaths, sequences)
    if is_simulated_data:
        mark_submission_simulated(submission["pressure"].to_numpy(), Workspace.resolve(work))
    if layout is not None:
        submission = layout.arrange_submission(submission)
    if not sequences.is_labeled or np.isnan(sequences.labels).any():
        return MatchResult(submission, match_count, is_simulated_data, matched_mae)
    return MatchResult(
        submission,
        match_count,
        is_simulated_data,
        matched_mae,
        mae=VENTILATOR.score(sequences.labels, raw_predictions),
        final_mae=VENTILATOR.score(sequences.labels, final_predictions),
    )


def _compute_mae(predictions: np.ndarray | float, matched_pressures: np.ndarray) -> float:
    """Return the MAE on the steps where (scored steps,) `matched_pressures` is not NaN."""
    return float(np.nanmean(np.abs(predictions - matched_pressures)))


def _validate_matched_mae(matched_mae: float, matched_pressures: np.ndarray) -> None:
    """Raise DataError unless `matched_mae` is below the MAE of the best constant prediction."""
    baseline_mae = _compute_mae(float(np.nanmedian(matched_pressures)), matched_pressures)
    if matched_mae >= baseline_mae > 0:
        raise DataError(
            f"The predictions in {format_option('--onto')} have an MAE of "
            f"{format_metric_value(matched_mae)} on the matched steps, and a constant has "
            f"{format_metric_value(baseline_mae)}. Check that they are in cmH2O, with their rows "
            "in order."
        )
