"""The published features as a user would write them in pandas, from their descriptions."""

import pandas as pd

CONTROL_COLUMNS = ("u_in", "u_out")


def add_features(frame):
    by_breath = frame.groupby("breath_id")
    u_in = by_breath["u_in"]

    def shift_column(name, step_count):
        return by_breath[name].shift(step_count).fillna(0)

    features = {
        "cross": frame.u_in * frame.u_out,
        "cross2": frame.time_step * frame.u_out,
        "area": (frame.time_step * frame.u_in).groupby(frame.breath_id).cumsum(),
        "time_step_cumsum": by_breath["time_step"].cumsum(),
        "u_in_cumsum": u_in.cumsum(),
    }
    for name in CONTROL_COLUMNS:
        for lag in (1, 2, 3, 4):
            features[f"{name}_lag{lag}"] = shift_column(name, lag)
            features[f"{name}_lag_back{lag}"] = shift_column(name, -lag)
            features[f"{name}_diff{lag}"] = frame[name] - shift_column(name, lag)
        for lag in (1, 2):
            features[f"{name}_lagback_diff{lag}"] = frame[name] - shift_column(name, -lag)
    for statistic in ("max", "mean"):
        features[f"breath_id__u_in__{statistic}"] = u_in.transform(statistic)
        features[f"breath_id__u_in__diff{statistic}"] = u_in.transform(statistic) - frame.u_in
    features["u_in_cummean"] = u_in.cumsum() / (by_breath.cumcount() + 1)
    features["breath_id__u_in_lag"] = features["u_in_lag1"]
    features["breath_id__u_in_lag2"] = features["u_in_lag2"]
    features["time_step_diff"] = by_breath["time_step"].diff().fillna(0)
    features["ewm_u_in_mean"] = u_in.ewm(halflife=9).mean().droplevel(0)
    for statistic in ("sum", "min", "max", "mean"):
        features[f"15_in_{statistic}"] = u_in.rolling(15, min_periods=1).agg(statistic).droplevel(0)
    features["R__C"] = frame.R.astype(str) + "__" + frame.C.astype(str)
    return pd.get_dummies(frame.join(pd.DataFrame(features)), columns=["R", "C", "R__C"])
