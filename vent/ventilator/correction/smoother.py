"""A Kalman smoother for a network's error, vectorized over packed segments.

The state has three components, in cmH2O. With `pressure = prediction + error`, the transition is

    drift  += drift noise
    error   = drift + AR_COEFFICIENT * (previous error - previous drift) + transient noise
    average = average_decay * average + average_weight * pressure + average_offset

and the measurement, `pressure_coefficient * pressure + average_coefficient * average`, has no
noise. `average` represents the controller's integral. The covariances do not depend on the
prediction, so they are precomputed.

A measurement can be an inequality. If the state violates it, the forward pass projects the state
onto the bound and leaves the covariance unchanged.
"""

from typing import NamedTuple

import numpy as np

# The indices of the components in a state vector.
DRIFT_INDEX = 0
ERROR_INDEX = 1
AVERAGE_INDEX = 2
# The lag-1 autocorrelation of the transient, which is the error minus the drift.
AR_COEFFICIENT = 0.7
# Added to the innovation variance to prevent division by zero at a step without a measurement.
VARIANCE_JITTER = 1e-9
# The prior variance of the average at the start of a segment: large enough to be uninformative.
DIFFUSE_PRIOR_VARIANCE = 1e4


class ProcessNoise(NamedTuple):
    """The variances of the state's noise terms, as float32."""

    drift_variance: np.ndarray  # (packed steps,)
    transient_variance: np.ndarray  # (packed steps,)
    initial_drift_variance: np.ndarray  # (segments,): the prior before a segment's first step


class Observations(NamedTuple):
    """The per-step terms of the module's equations, each with shape (packed steps,).

    At a step without a measurement, the two coefficients and `measurement` are 0.
    """

    average_decay: np.ndarray
    average_weight: np.ndarray
    average_offset: np.ndarray
    pressure_coefficient: np.ndarray
    average_coefficient: np.ndarray
    measurement: np.ndarray
    bound_sign: np.ndarray  # 1 if `measurement` is a lower bound, -1 if an upper bound, 0 if exact


class KalmanSmoother:
    """Computes the posterior mean of a prediction's error, given `observations`.

    `time_slices` is the field of `PackedSegments`.
    """

    def __init__(
        self, time_slices: list[slice], noise: ProcessNoise, observations: Observations
    ) -> None:
        self._time_slices = time_slices
        self._observations = observations
        self._is_exact = observations.bound_sign == 0
        packed_count = len(observations.measurement)
        self._innovation_precision = np.empty(packed_count, np.float32)
        self._kalman_gain = np.empty((3, packed_count), np.float32)
        # The filtered covariance of the error with each state component.
        self._error_covariance = np.empty((3, packed_count), np.float32)

        # An exact measurement cancels almost all of a variance, so the covariance needs float64.
        segment_count = len(noise.initial_drift_variance)
        stationary_variance = noise.transient_variance[:segment_count] / (1 - AR_COEFFICIENT**2)
        covariance = np.zeros((3, 3, segment_count))
        covariance[:AVERAGE_INDEX, :AVERAGE_INDEX] = noise.initial_drift_variance
        covariance[ERROR_INDEX, ERROR_INDEX] += stationary_variance
        covariance[AVERAGE_INDEX, AVERAGE_INDEX] = DIFFUSE_PRIOR_VARIANCE
        for time_slice in time_slices:
            covariance = covariance[..., : time_slice.stop - time_slice.start]
            # Applying a transition F to the rows and then to the columns gives F @ P @ F.T.
            transposed = covariance.swapaxes(0, 1)
            _decay_transient(covariance)
            _decay_transient(transposed)
            covariance[:AVERAGE_INDEX, :AVERAGE_INDEX] += noise.drift_variance[time_slice]
            covariance[ERROR_INDEX, ERROR_INDEX] += noise.transient_variance[time_slice]
            self._update_average(covariance, time_slice)
            self._update_average(transposed, time_slice)

            cross_covariance = self._measure_state(covariance, time_slice)
            precision = 1 / (self._measure_state(cross_covariance, time_slice) + VARIANCE_JITTER)
            kalman_gain = cross_covariance * precision
            exact_mask = self._is_exact[time_slice]
            covariance -= (kalman_gain * exact_mask)[:, None] * cross_covariance
            self._innovation_precision[time_slice] = precision
            self._kalman_gain[:, time_slice] = kalman_gain
            self._error_covariance[:, time_slice] = covariance[ERROR_INDEX]

    def estimate_error(self, prediction: np.ndarray) -> np.ndarray:
        """Return the error to add to `prediction`. Both are (packed steps,) and float32."""
        observations = self._observations
        average_input = observations.average_weight * prediction + observations.average_offset
        innovation = observations.measurement - observations.pressure_coefficient * prediction
        error = np.empty_like(prediction)
        segment_count = self._time_slices[0].stop

        # The forward pass is a Kalman filter.
        states = np.zeros((3, segment_count), np.float32)
        for time_slice in self._time_slices:
            state = states[:, : time_slice.stop - time_slice.start]
            _decay_transient(state)
            self._update_average(state, time_slice)
            state[AVERAGE_INDEX] += average_input[time_slice]
            innovation[time_slice] -= self._measure_state(state, time_slice)
            # A bound is inactive if the state already satisfies it.
            active_mask = innovation[time_slice] * observations.bound_sign[time_slice] >= 0
            innovation[time_slice] *= active_mask
            state += self._kalman_gain[:, time_slice] * innovation[time_slice]
            error[time_slice] = state[ERROR_INDEX]

        # The backward pass is the modified Bryson-Frazier recursion on the adjoint state.
        weighted_innovation = innovation * self._innovation_precision
        adjoints = np.zeros((3, segment_count), np.float32)
        for time_slice in reversed(self._time_slices):
            adjoint = adjoints[:, : time_slice.stop - time_slice.start]
            error[time_slice] += _compute_dot(self._error_covariance[:, time_slice], adjoint)
            gain_term = _compute_dot(self._kalman_gain[:, time_slice], adjoint)
            exact_mask = self._is_exact[time_slice]
            residual = weighted_innovation[time_slice] - gain_term * exact_mask
            adjoint[AVERAGE_INDEX] += observations.average_coefficient[time_slice] * residual
            adjoint[ERROR_INDEX] += observations.pressure_coefficient[time_slice] * residual
            adjoint[ERROR_INDEX] += observations.average_weight[time_slice] * adjoint[AVERAGE_INDEX]
            adjoint[AVERAGE_INDEX] *= observations.average_decay[time_slice]
            adjoint[DRIFT_INDEX] += (1 - AR_COEFFICIENT) * adjoint[ERROR_INDEX]
            adjoint[ERROR_INDEX] *= AR_COEFFICIENT
        return error

    def _update_average(self, state: np.ndarray, time_slice: slice) -> None:
        """Apply the linear part of the average's transition to `state`, (3, ...), in place."""
        state[AVERAGE_INDEX] *= self._observations.average_decay[time_slice]
        state[AVERAGE_INDEX] += self._observations.average_weight[time_slice] * state[ERROR_INDEX]

    def _measure_state(self, state: np.ndarray, time_slice: slice) -> np.ndarray:
        """Return the measurement matrix applied to the first axis of `state`, (3, ...)."""
        error_term = self._observations.pressure_coefficient[time_slice] * state[ERROR_INDEX]
        average_term = self._observations.average_coefficient[time_slice] * state[AVERAGE_INDEX]
        return error_term + average_term


def _decay_transient(state: np.ndarray) -> None:
    """Decay the error in `state`, (3, ...), toward the drift by one step, in place."""
    state[ERROR_INDEX] += (1 - AR_COEFFICIENT) * (state[DRIFT_INDEX] - state[ERROR_INDEX])


def _compute_dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of two arrays of shape (3, segments) over their first axis."""
    return (
        left[DRIFT_INDEX] * right[DRIFT_INDEX]
        + left[ERROR_INDEX] * right[ERROR_INDEX]
        + left[AVERAGE_INDEX] * right[AVERAGE_INDEX]
    )
