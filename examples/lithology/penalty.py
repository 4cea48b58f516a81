"""The contest's metric: a penalty that grows with how unlike the two rocks are."""

import numpy as np
from sklearn.metrics import make_scorer

# The penalty of each prediction, by the true code. The columns are in the order of the rows.
# FORCE 2020 published these values as penalty_matrix.npy (Bormann et al., 2020).
PENALTIES = {
    30000: (0, 2, 3.5, 3, 3.75, 3.5, 3.5, 4, 4, 2.5, 3.875, 3.25),  # sandstone
    65030: (2, 0, 2.375, 2.75, 4, 3.75, 3.75, 3.875, 4, 3, 3.75, 3),  # sandstone and shale
    65000: (3.5, 2.375, 0, 2, 3.5, 3.5, 3.75, 4, 4, 2.75, 3.25, 3),  # shale
    80000: (3, 2.75, 2, 0, 2.5, 2, 2.25, 4, 4, 3.375, 3.75, 3.25),  # marl
    74000: (3.75, 4, 3.5, 2.5, 0, 2.625, 2.875, 3.75, 3.25, 3, 4, 3.625),  # dolomite
    70000: (3.5, 3.75, 3.5, 2, 2.625, 0, 1.375, 4, 3.75, 3.5, 4, 3.625),  # limestone
    70032: (3.5, 3.75, 3.75, 2.25, 2.875, 1.375, 0, 4, 3.75, 3.125, 4, 3.75),  # chalk
    88000: (4, 3.875, 4, 4, 3.75, 4, 4, 0, 2.75, 3.75, 3.75, 4),  # halite
    86000: (4, 4, 4, 4, 3.25, 3.75, 3.75, 2.75, 0, 4, 4, 3.875),  # anhydrite
    99000: (2.5, 3, 2.75, 3.375, 3, 3.5, 3.125, 3.75, 4, 0, 2.5, 3.25),  # tuff
    90000: (3.875, 3.75, 3.25, 3.75, 4, 4, 4, 3.75, 4, 2.5, 0, 4),  # coal
    93000: (3.25, 3, 3, 3.25, 3.625, 3.625, 3.75, 4, 3.875, 3.25, 4, 0),  # basement
}


def compute_mean_penalty(true_codes: np.ndarray, predicted_codes: np.ndarray) -> float:
    """Return the mean penalty of two (steps,) arrays of rock codes."""
    codes = np.array(list(PENALTIES))
    order = codes.argsort()
    rows, columns = order[np.searchsorted(codes, [true_codes, predicted_codes], sorter=order)]
    return float(np.array(list(PENALTIES.values()))[rows, columns].mean())


penalty = make_scorer(compute_mean_penalty, greater_is_better=False)
