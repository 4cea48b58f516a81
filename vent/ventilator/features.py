"""The ventilator's features and targets: physics-based ones, and the published recipe's."""

import numpy as np
import polars as pl

from vent.features.expressions import SEQUENCE_COLUMN, change, lag, running_sum, step
from vent.features.profile import Profile
from vent.ventilator import controller

time_step = pl.col("time_step")
u_in = pl.col("u_in")
u_out = pl.col("u_out")
resistance = pl.col("R")
compliance = pl.col("C")
pressure = pl.col("pressure")
# A placeholder in a feature list. It expands to the one-hot columns of the training data's R and C.
lung_flags = pl.col("__lung_flags")

# The competition's typical sampling interval. It replaces a `dt` that is not positive.
DEFAULT_DT_SECONDS = 0.033
# The lower bound on `dt` that keeps the `inverse` feature finite.
MIN_DT_SECONDS = 0.01
# The lower bound on C that prevents division by zero.
MIN_COMPLIANCE = 1e-3
# The half-life of the `low_pass` feature's exponential moving average, in steps.
LOW_PASS_HALF_LIFE = 3
# The flow through the valve is approximately proportional to this power of its opening.
VALVE_EXPONENT = 0.7
# The smoothing factor per step of the first-order lag between the valve and the flow.
FLOW_SMOOTHING_FACTOR = 0.6
# The published recipe's rolling window size and moving-average half-life, in steps.
PUBLISHED_WINDOW_SIZE = 15
PUBLISHED_HALF_LIFE = 9
# The columns for which the published recipe computes lags and differences.
VALVE_COLUMNS = {"u_in": u_in, "u_out": u_out}


def build_lung_flags(profile: Profile) -> list[pl.Expr]:
    """Return one-hot R, C and (R, C), named and ordered as in pandas: R_20, R_5, R_50."""
    resistance_flags = _build_category_flags(profile, "R")
    compliance_flags = _build_category_flags(profile, "C")
    pair_flags = {
        f"{resistance_label}__{compliance_label}": resistance_flag & compliance_flag
        for resistance_label, resistance_flag in resistance_flags.items()
        for compliance_label, compliance_flag in compliance_flags.items()
    }
    flags_by_prefix = {"R": resistance_flags, "C": compliance_flags, "R__C": pair_flags}
    return [
        flags[label].alias(f"{prefix}_{label}")
        for prefix, flags in flags_by_prefix.items()
        for label in sorted(flags)
    ]


def _build_category_flags(profile: Profile, column_name: str) -> dict[str, pl.Expr]:
    """Return an indicator for each training value of `column_name`, keyed by the value as text."""
    return {
        np.format_float_positional(np.float32(value), trim="-"): pl.col(column_name) == value
        for value in profile[column_name].levels
    }


def _build_physics_features() -> list[pl.Expr]:
    """Return features of the valve opening, the inspired volume and the inverted controller."""
    dt = change(time_step)
    positive_dt = pl.when(dt > 0).then(dt).otherwise(DEFAULT_DT_SECONDS).clip(MIN_DT_SECONDS)
    weight: pl.Expr = controller.compute_integral_weight(positive_dt)  # type: ignore[type-var]
    # The leaky integrator's input if `u_in` is its output. It is affine in the pressure.
    integrator_input = (u_in - (1 - weight) * lag(u_in, 1)) / weight
    volume = running_sum(u_in * dt)
    inspiratory_u_in = pl.when(u_out == 0).then(u_in)
    return [
        time_step,
        dt.alias("dt"),
        u_in,
        u_in.log1p().alias("log_u_in"),
        u_in.sqrt().alias("root_u_in"),
        (u_in == controller.MIN_OPENING).alias("closed"),
        (u_in == controller.MAX_OPENING).alias("open"),
        *(lag(u_in, offset).log1p().alias(f"log_u_in_lag{offset}") for offset in (1, 2, -1)),
        *(change(u_in, offset).arcsinh().alias(f"u_in_change{offset}") for offset in (1, 2)),
        lag(change(u_in), -1).arcsinh().alias("next_change"),
        integrator_input.alias("inverse"),
        integrator_input.arcsinh().alias("asinh_inverse"),
        volume.alias("volume"),
        (volume / compliance.clip(MIN_COMPLIANCE)).alias("volume_over_C"),
        u_in.ewm_mean(half_life=LOW_PASS_HALF_LIFE).over(SEQUENCE_COLUMN).alias("low_pass"),
        inspiratory_u_in.mean().over(SEQUENCE_COLUMN).fill_null(0).log1p().alias("log_mean_u_in"),
        inspiratory_u_in.max().over(SEQUENCE_COLUMN).fill_null(0).log1p().alias("log_max_u_in"),
        lung_flags,
    ]


def _smooth_exponentially(signal: pl.Expr, alpha: float) -> pl.Expr:
    """Return the exponential moving average of `signal` in each breath, with initial state 0."""
    initialized_signal = pl.when(step == 0).then(alpha * signal).otherwise(signal)
    return initialized_signal.ewm_mean(alpha=alpha, adjust=False).over(SEQUENCE_COLUMN)


def _build_lung_features() -> list[pl.Expr]:
    """Return the flow and the pressure terms of a single-compartment lung model."""
    valve_flow = (u_in / controller.MAX_OPENING).clip(0) ** VALVE_EXPONENT
    flow = _smooth_exponentially(lag(valve_flow), FLOW_SMOOTHING_FACTOR)
    volume = running_sum(lag(valve_flow) * change(time_step))
    return [
        flow.alias("flow"),
        (volume / compliance.clip(MIN_COMPLIANCE)).alias("elastic"),
        (resistance * flow).alias("friction"),
        (resistance * flow**2).alias("turbulence"),
    ]


def _build_published_features() -> list[pl.Expr]:
    """Return the published gold-medal recipe's 64 features, with its names and in its order."""
    max_u_in = u_in.max().over(SEQUENCE_COLUMN)
    mean_u_in = u_in.mean().over(SEQUENCE_COLUMN)
    window_sum = u_in.rolling_sum(PUBLISHED_WINDOW_SIZE, min_samples=1).over(SEQUENCE_COLUMN)
    return [
        time_step,
        u_in,
        u_out,
        (u_in * u_out).alias("cross"),
        (time_step * u_out).alias("cross2"),
        running_sum(time_step * u_in).alias("area"),
        running_sum(time_step).alias("time_step_cumsum"),
        running_sum(u_in).alias("u_in_cumsum"),
        *(
            lag(column, sign * offset).alias(f"{name}_{suffix}{offset}")
            for offset in (1, 2, 3, 4)
            for suffix, sign in (("lag", 1), ("lag_back", -1))
            for name, column in VALVE_COLUMNS.items()
        ),
        max_u_in.alias("breath_id__u_in__max"),
        mean_u_in.alias("breath_id__u_in__mean"),
        (max_u_in - u_in).alias("breath_id__u_in__diffmax"),
        (mean_u_in - u_in).alias("breath_id__u_in__diffmean"),
        *(
            (column - lag(column, offset)).alias(f"{name}_diff{offset}")
            for offset in (1, 2, 3, 4)
            for name, column in VALVE_COLUMNS.items()
        ),
        (running_sum(u_in) / (step + 1)).alias("u_in_cummean"),
        lag(u_in, 1).alias("breath_id__u_in_lag"),
        lag(u_in, 2).alias("breath_id__u_in_lag2"),
        change(time_step).alias("time_step_diff"),
        u_in.ewm_mean(half_life=PUBLISHED_HALF_LIFE).over(SEQUENCE_COLUMN).alias("ewm_u_in_mean"),
        window_sum.alias("15_in_sum"),
        u_in.rolling_min(PUBLISHED_WINDOW_SIZE, min_samples=1)
        .over(SEQUENCE_COLUMN)
        .alias("15_in_min"),
        u_in.rolling_max(PUBLISHED_WINDOW_SIZE, min_samples=1)
        .over(SEQUENCE_COLUMN)
        .alias("15_in_max"),
        (window_sum / (step + 1).clip(upper_bound=PUBLISHED_WINDOW_SIZE)).alias("15_in_mean"),
        *(
            (column - lag(column, -offset)).alias(f"{name}_lagback_diff{offset}")
            for offset in (1, 2)
            for name, column in VALVE_COLUMNS.items()
        ),
        lung_flags,
    ]


PHYSICS_FEATURES = _build_physics_features()
LUNG_FEATURES = _build_lung_features()
PUBLISHED_FEATURES = _build_published_features()
INPUT_FEATURES = [time_step, u_in, u_out]

# The training targets. `pressure` is 0 on unscored steps and NaN on unlabeled steps, and the loss
# excludes any target that evaluates to NaN.
PUBLISHED_TARGETS = [
    pressure,
    change(pressure).alias("pressure_diff"),
    (running_sum(pressure) / 200).alias("pressure_integral"),
]
DIFFERENCE_TARGETS = PUBLISHED_TARGETS + [
    change(pressure, offset).alias(f"pressure_diff{offset}") for offset in (2, 3, 4)
]
