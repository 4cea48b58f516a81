import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vent.ventilator.correction.smoother import (
    AR_COEFFICIENT,
    DIFFUSE_PRIOR_VARIANCE,
    KalmanSmoother,
    Observations,
    ProcessNoise,
)


@given(step_count=st.integers(1, 12), seed=st.integers(0, 2**32))
def test_smoother_agrees_with_conditioning_joint_gaussian(step_count, seed):
    rng = np.random.default_rng(seed)
    drift_variance, transient_variance = rng.uniform(0.1, 1, (2, step_count))
    decay, weight, offset, kp_fraction = rng.uniform(0.1, 1, (4, step_count))
    prediction, measurement = rng.normal(size=(2, step_count))
    is_observed = rng.random(step_count) < 0.5
    initial_drift_variance = 0.5
    noise = ProcessNoise(
        drift_variance=np.float32(drift_variance),
        transient_variance=np.float32(transient_variance),
        initial_drift_variance=np.float32([initial_drift_variance]),
    )
    observations = Observations(
        average_decay=np.float32(decay),
        average_weight=np.float32(weight),
        average_offset=np.float32(offset),
        pressure_coefficient=np.float32(np.where(is_observed, kp_fraction, 0)),
        average_coefficient=np.float32(np.where(is_observed, 1 - kp_fraction, 0)),
        measurement=np.float32(np.where(is_observed, measurement, 0)),
        bound_sign=np.zeros(step_count, np.int8),
    )
    time_slices = [slice(step, step + 1) for step in range(step_count)]
    smoother = KalmanSmoother(time_slices, noise, observations)

    # Each random variable is a vector: its mean, then its loadings on independent standard normals.
    constant_basis, *noise_bases = np.eye(4 + 2 * step_count)
    drift = initial_drift_variance**0.5 * noise_bases.pop()
    average = DIFFUSE_PRIOR_VARIANCE**0.5 * noise_bases.pop()
    transient = (transient_variance[0] / (1 - AR_COEFFICIENT**2)) ** 0.5 * noise_bases.pop()
    errors = np.zeros((step_count, len(constant_basis)))
    feedback = np.zeros_like(errors)
    for step in range(step_count):
        drift = drift + drift_variance[step] ** 0.5 * noise_bases.pop()
        transient = AR_COEFFICIENT * transient + transient_variance[step] ** 0.5 * noise_bases.pop()
        errors[step] = drift + transient
        pressure = prediction[step] * constant_basis + errors[step]
        average = decay[step] * average + weight[step] * pressure + offset[step] * constant_basis
        feedback[step] = kp_fraction[step] * pressure + (1 - kp_fraction[step]) * average
    residual = (measurement - feedback[:, 0])[is_observed]
    noise_posterior_mean = np.linalg.pinv(feedback[is_observed, 1:]) @ residual
    expected = errors[:, 1:] @ noise_posterior_mean
    assert smoother.estimate_error(np.float32(prediction)) == pytest.approx(expected, abs=0.01)
