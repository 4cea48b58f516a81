import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vent.ventilator.matching.lattice import solve_equation


@given(
    unknown_count=st.integers(2, 4),
    tolerance=st.sampled_from([1e-9, 1e-4, 1e-2]),
    seed=st.integers(0, 2**32),
)
def test_solve_equation_agrees_with_brute_force(unknown_count, tolerance, seed):
    rng = np.random.default_rng(seed)
    radius = 3
    coefficients = np.r_[1.0, rng.uniform(-1, 1, unknown_count - 1)]
    expected_solution = rng.integers(-radius, radius + 1, unknown_count)
    constant = -coefficients @ expected_solution
    combinations = list(itertools.product(range(-radius, radius + 1), repeat=unknown_count - 1))
    partial_sums = constant + np.array(combinations) @ coefficients[1:]
    is_unique = (np.abs(partial_sums - partial_sums.round()) <= tolerance).sum() == 1

    solution = np.zeros(unknown_count)
    assert solve_equation(constant, coefficients, tolerance, radius, solution) == is_unique
    if is_unique:
        assert solution.tolist() == expected_solution.tolist()
