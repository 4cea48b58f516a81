"""Substitutes matched pressures into a prediction, and corrects the unmatched steps."""

import numpy as np

from vent.tables.sequences import Sequences
from vent.ventilator.correction.error_model import compute_process_noise
from vent.ventilator.correction.observations import build_observations
from vent.ventilator.correction.segments import pack_segments
from vent.ventilator.correction.smoother import KalmanSmoother
from vent.ventilator.matches import ControllerMatches


class Correction:
    """A callable that applies the `matches` of `breaths` to any prediction of those breaths.

    A network's error is autocorrelated within a breath, so the matches and the known commands also
    estimate it at the unmatched steps. Each breath is corrected independently and without labels.

    Example:
        correct_prediction = Correction(breaths, find_matches(breaths))
        pressure = grid.snap_pressure(correct_prediction(prediction))
    """

    def __init__(self, breaths: Sequences, matches: ControllerMatches) -> None:
        self._matched_pressure = matches.pressure
        self._unmatched_steps = np.flatnonzero(np.isnan(matches.pressure))
        self._smoother: KalmanSmoother | None = None

        # The smoother skips breaths that have neither a setpoint nor a likely pressure.
        likely_steps = np.flatnonzero(~np.isnan(matches.likely_pressure))
        has_observations = ~np.isnan(matches.setpoint)
        has_observations[np.searchsorted(matches.starts, likely_steps, side="right") - 1] = True
        unmatched_counts = np.diff(np.searchsorted(self._unmatched_steps, matches.starts))
        gap_steps = self._unmatched_steps[has_observations.repeat(unmatched_counts)]
        if gap_steps.size > 0:
            segments = pack_segments(gap_steps, matches.starts)
            row_indices = np.flatnonzero(breaths.scored)[segments.step_index]
            self._smoother = KalmanSmoother(
                segments.time_slices,
                compute_process_noise(breaths, segments, row_indices),
                build_observations(breaths, matches, segments, row_indices),
            )
            self._packed_steps = segments.step_index
            self._gap_indices = np.flatnonzero(np.isnan(matches.pressure[segments.step_index]))
            self._gap_steps = segments.step_index[self._gap_indices]

    def __call__(self, prediction: np.ndarray) -> np.ndarray:
        """Return the corrected `prediction`, (scored steps,), as float64 and not snapped."""
        if prediction.shape != self._matched_pressure.shape:
            raise ValueError(
                f"prediction has shape {prediction.shape}; "
                f"expected {self._matched_pressure.shape}, one value per scored step."
            )
        corrected = self._matched_pressure.copy()
        corrected[self._unmatched_steps] = prediction[self._unmatched_steps]
        if self._smoother is not None:
            packed_prediction = prediction[self._packed_steps].astype(np.float32, copy=False)
            error = self._smoother.estimate_error(packed_prediction)
            corrected[self._gap_steps] += error[self._gap_indices]
        return corrected
