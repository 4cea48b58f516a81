"""The PI controller that computed `u_in` while the competition's breaths were recorded.

    error = setpoint - pressure
    integral = (1 - weight) * integral + weight * error,  weight = dt / (dt + 0.5)
    command = kp * error + ki * integral
    u_in = clip(clip(command) + noise)

The functions are plain arithmetic, so the simulator runs them on arrays and the matcher compiles
them for scalars.
"""

import numpy as np

# The time constant of the controller's leaky integrator, in seconds, fitted to the recordings.
INTEGRAL_TIME_CONSTANT = 0.5
# The clock resolution: timestamps are differences of float64 Unix times from 2021.
CLOCK_TICK_SECONDS = 2.0**-22
# The saturation limits of the inspiratory valve, in percent open.
MIN_OPENING = 0.0
MAX_OPENING = 100.0
# The pressure setpoints that occur in the recordings, in cmH2O.
SETPOINTS = (10.0, 15.0, 20.0, 25.0, 30.0, 35.0)
# The values of kp and of ki in the recordings' parameter sweep.
GAINS = (0.0, 0.01, *(tenths / 10 for tenths in range(1, 10)), *map(float, range(1, 11)))
# For each lung (R, C), the only gains (kp, ki) that were recorded with exploration noise.
NOISY_GAINS_BY_LUNG = {
    (5, 10): (1.0, 0.5),
    (5, 20): (1.0, 3.0),
    (5, 50): (2.0, 4.0),
    (20, 10): (1.0, 0.5),
    (20, 20): (0.0, 3.0),
    (20, 50): (0.0, 4.0),
    (50, 10): (0.0, 1.0),
    (50, 20): (0.0, 2.0),
    (50, 50): (0.0, 2.0),
}
# The setpoint between breaths in the recordings, in cmH2O.
IDLE_SETPOINT = 5.0
# The fraction per second by which the setpoint ramps from IDLE_SETPOINT to the breath's setpoint.
# The ramp lasts about one step, so the first step of a breath usually falls within it.
SETPOINT_RAMP_RATE = 33.0


def compute_integral_weight[Value: (float, np.ndarray)](dt: Value) -> Value:
    """Return the weight of the error in an integral update that spans `dt` seconds."""
    return dt / (dt + INTEGRAL_TIME_CONSTANT)


def update_integral[Value: (float, np.ndarray)](
    integral: Value, error: Value, weight: Value
) -> Value:
    """Return the integral after a step, given the `integral` before it."""
    return (1 - weight) * integral + weight * error


def revert_integral[Value: (float, np.ndarray)](
    integral: Value, error: Value, weight: Value
) -> Value:
    """Return the integral before a step, given the `integral` after it."""
    return (integral - weight * error) / (1 - weight)


def compute_command[Value: (float, np.ndarray)](
    kp: Value, ki: Value, error: Value, integral: Value
) -> Value:
    """Return the controller output before saturation and noise, in percent open."""
    return kp * error + ki * integral


def clip_opening[Value: (float, np.ndarray)](opening: Value) -> Value:
    """Return `opening` clipped to the valve's saturation limits."""
    return np.minimum(np.maximum(opening, MIN_OPENING), MAX_OPENING)


def compute_opening[Value: (float, np.ndarray)](command: Value, noise: Value) -> Value:
    """Return `u_in`: the clipped `command` plus the exploration `noise`, clipped again."""
    return clip_opening(clip_opening(command) + noise)
