"""Linear algebra on matrices, or on stacks of them, as in `numpy.linalg`. Each framework uses its own kernels."""

from nnwrap.graph import Tensor
from nnwrap.ops.arrays import creation
from nnwrap.ops.arrays.contraction import cross, outer, tensordot, vecdot
from nnwrap.ops.arrays.manipulation import matrix_transpose
from nnwrap.ops.base import Operand
from nnwrap.ops.linalg.norms import matrix_norm, norm, vector_norm
from nnwrap.ops.linalg.solving import (
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    lstsq,
    matrix_power,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
)
from nnwrap.ops.products import matmul

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm", "matrix_power",
    "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd",
    "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def diagonal(x: Operand, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix, which is in the last two axes."""
    return creation.diagonal(x, offset, -2, -1)


def trace(x: Operand, *, offset: int = 0) -> Tensor:
    """The sum of the diagonal of each matrix, which is in the last two axes."""
    return creation.trace(x, offset, -2, -1)
