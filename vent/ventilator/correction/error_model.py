"""The process noise of a network's error, as a function of the flow and of the lung's R and C.

The coefficients minimize the corrected error of several networks on real and simulated breaths.
"""

import numpy as np

from vent.tables.sequences import Sequences
from vent.ventilator import controller
from vent.ventilator.correction.segments import PackedSegments
from vent.ventilator.correction.smoother import ProcessNoise

# The log of a step's standard deviation in cmH2O is linear in these terms, with the flow in [0, 1]:
# 1, log(R / REFERENCE_RC), log(C / REFERENCE_RC), flow, flow * log(R / REFERENCE_RC).
DRIFT_COEFFICIENTS = (-2.6, -0.1, -0.3, 2.0, 1.1)
TRANSIENT_COEFFICIENTS = (-2.5, 0.4, 0.2, 2.7, 1.0)
# The middle value of both R and C in the competition.
REFERENCE_RC = 20
# The range of R and C over which the coefficients were fitted.
FITTED_RC_RANGE = (5, 50)
# The flow is estimated from `u_in` at these lags, in steps.
FLOW_LAGS = (1, 3)
# The prior variance of the drift, in cmH2O squared, for a segment that starts at a breath's first
# step and for one that starts later.
BREATH_START_DRIFT_VARIANCE = 0.05
MID_BREATH_DRIFT_VARIANCE = 1.0


def compute_process_noise(
    breaths: Sequences, segments: PackedSegments, row_indices: np.ndarray
) -> ProcessNoise:
    """Return the variances for `segments`. `row_indices`, (packed steps,), index `breaths`."""
    breath_index = segments.breath_index
    step_in_breath = row_indices - breaths.starts[breath_index]
    flow = np.zeros(len(row_indices), np.float32)
    for lag in FLOW_LAGS:
        lagged_u_in = breaths["u_in"].take(row_indices - lag, mode="clip").astype(np.float32)
        opening = controller.clip_opening(lagged_u_in)
        opening[step_in_breath < lag] = 0
        flow += np.sqrt(opening / controller.MAX_OPENING) / len(FLOW_LAGS)
    lung_constants = [breaths.constants[name].to_numpy() for name in ("R", "C")]
    log_resistance, log_compliance = np.log(
        np.clip(lung_constants, *FITTED_RC_RANGE) / REFERENCE_RC, dtype=np.float32
    )

    def compute_variance(coefficients: tuple[float, ...]) -> np.ndarray:
        bias, resistance_weight, compliance_weight, flow_weight, interaction_weight = coefficients
        intercept = bias + resistance_weight * log_resistance + compliance_weight * log_compliance
        slope = flow_weight + interaction_weight * log_resistance
        return np.exp(2 * (intercept[breath_index] + slope[breath_index] * flow))

    is_breath_start = step_in_breath[segments.time_slices[0]] == 0
    initial_drift_variance = np.where(
        is_breath_start, BREATH_START_DRIFT_VARIANCE, MID_BREATH_DRIFT_VARIANCE
    )
    return ProcessNoise(
        drift_variance=compute_variance(DRIFT_COEFFICIENTS),
        transient_variance=compute_variance(TRANSIENT_COEFFICIENTS),
        initial_drift_variance=initial_drift_variance.astype(np.float32),
    )
