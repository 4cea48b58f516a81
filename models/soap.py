"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient covariances.

It corrects for curvature, and so fits a clean signal precisely in far fewer steps than Muon does.
It also fits noise sooner.
"""

from typing import NamedTuple

import numpy as np

from vent.models.backend import Tensor, ops

SECOND_MOMENT_DECAY = 0.95  # also that of the covariances
BASIS_UPDATE_INTERVAL = 10  # in steps. Until the first interval ends, every step updates the bases.
EPSILON = 1e-20  # keeps a zero gradient's update finite
EIGENVALUE_SHIFT = 1e-6  # relative to the trace. A basis then stays defined in a null space.


class SoapMoments(NamedTuple):
    """The state for a stack of (matrices, rows, columns). The last four are square matrices."""

    first: Tensor
    second: Tensor  # in the eigenbases
    row_covariance: Tensor
    column_covariance: Tensor
    row_basis: Tensor
    column_basis: Tensor


def create_soap_moments(stack: np.ndarray) -> SoapMoments:
    matrix_count, *sizes = stack.shape
    bases = [np.tile(np.eye(size, dtype=stack.dtype), (matrix_count, 1, 1)) for size in sizes]
    zeros = map(np.zeros_like, [stack, stack, *bases])
    return SoapMoments(*zeros, *bases)


def compute_soap_update(
    gradient: Tensor, step: Tensor, momentum: float, moments: SoapMoments
) -> tuple[Tensor, SoapMoments]:
    """Return each matrix's direction with an RMS of 1, and the moments after the 1-based `step`."""
    transposed = _transpose(gradient)
    row_covariance = _accumulate(moments.row_covariance, gradient @ transposed)
    column_covariance = _accumulate(moments.column_covariance, transposed @ gradient)
    row_basis, column_basis = ops.cond(
        ops.logical_or(step < BASIS_UPDATE_INTERVAL, ops.equal(step % BASIS_UPDATE_INTERVAL, 0)),
        lambda: (
            _refine_basis(moments.row_basis, row_covariance),
            _refine_basis(moments.column_basis, column_covariance),
        ),
        lambda: (moments.row_basis, moments.column_basis),
    )

    def rotate(stack: Tensor) -> Tensor:
        return _transpose(row_basis) @ stack @ column_basis

    # The normalization cancels each moment's scale, so neither needs a bias correction.
    first = momentum * moments.first + gradient
    second = _accumulate(moments.second, ops.square(rotate(gradient)))
    direction = rotate(first) * ops.rsqrt(second + EPSILON)
    direction *= ops.rsqrt(ops.mean(ops.square(direction), (1, 2), keepdims=True) + EPSILON)
    return row_basis @ direction @ _transpose(column_basis), SoapMoments(
        first, second, row_covariance, column_covariance, row_basis, column_basis
    )


def _accumulate(moment: Tensor, value: Tensor) -> Tensor:
    return SECOND_MOMENT_DECAY * moment + value


def _refine_basis(basis: Tensor, covariance: Tensor) -> Tensor:
    """Apply one orthogonal iteration, which converges to the eigenvectors of `covariance`."""
    trace = ops.trace(covariance, axis1=1, axis2=2)[:, None, None]
    return ops.qr((covariance / (trace + EPSILON)) @ basis + EIGENVALUE_SHIFT * basis)[0]


def _transpose(stack: Tensor) -> Tensor:
    return ops.swapaxes(stack, 1, 2)
