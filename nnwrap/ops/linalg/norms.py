"""The lengths of vectors and matrices. The gradient of a norm at 0 is 0."""

import math

from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops import base
from nnwrap.ops.arrays.creation import matrices, to_end
from nnwrap.ops.arrays.statistics import count_nonzero, root
from nnwrap.ops.base import Axes, Operand, floating, reshaped, widened
from nnwrap.ops.linalg.solving import svdvals
from nnwrap.ops.logic import equal, where


def vector_norm(x: Operand, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord) over some axes, or all. inf is the largest magnitude, and 0 counts non-zeros."""
    if isinstance(ord, str):
        raise ShapeError(f"a vector's norm has a number as its order, got {ord!r}")

    def length(x: Tensor) -> Tensor:
        if math.isinf(ord):
            return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
        if ord == 0:
            return count_nonzero(x, axis, keepdims=keepdims).astype(x.dtype)
        zero = equal(x, 0)  # where a power below 1 has no slope
        powers = x * x if ord == 2 else where(zero, 0 if ord > 0 else math.inf, abs(where(zero, 1, x)) ** ord)
        total = powers.sum(axis, keepdims=keepdims)
        if ord in (1, 2):
            return root(total) if ord == 2 else total
        return where(equal(total, 0), 0, where(equal(total, 0), 1, total) ** (1 / ord))

    return widened(length, x)


def matrix_norm(x: Operand, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The norm of each matrix: "fro", "nuc", or its largest singular value (2), column sum (1) or row sum (inf).

    A negative order takes the smallest.
    """
    x = floating(matrices(x, "matrix_norm"))
    if ord in ("fro", "nuc"):
        y = vector_norm(x, axis=(-2, -1)) if ord == "fro" else svdvals(x).sum(-1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        values = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        y = values.max(-1) if ord > 0 else values.min(-1)
    else:
        raise ShapeError(f"a matrix's norm has the order 'fro', 'nuc', or 1, 2 or inf with either sign; got {ord!r}")
    return reshaped(y, (*y.dims, 1, 1)) if keepdims else y


def norm(x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`vector_norm` over one axis, or `matrix_norm` over two. Without `ord`, the root of the sum of squares."""
    x = floating(x)
    axes = base.many_axes(axis, x.n_dim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ShapeError(f"a norm of order {ord!r} is over one axis or two, got {len(axes)}")
    y = matrix_norm(to_end(x, axes if axis is None else axis), ord=ord)  # type: ignore[arg-type]
    return reshaped(y, base.reduced_spec(x, axes, keepdims)[0])
