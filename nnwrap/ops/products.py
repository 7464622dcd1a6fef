"""Matrix products."""

import math

from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.axes import Reduced, Signature
from nnwrap.graph.dims import product, unify
from nnwrap.ops import base
from nnwrap.ops.base import Operand, named, reshaped
from nnwrap.ops.shapes import TRANSPOSE, expand_dims, move_axis, squeeze


def swapped(x: Tensor) -> Tensor:
    """`x` with its last two axes exchanged."""
    return move_axis(x, -1, -2)


def _check_inner(a: Tensor, b: Tensor) -> None:
    inner = a.dims[-1:] + b.dims[-2:][:1]
    if len(inner) < 2 or (inner[0] != inner[1] and all(isinstance(size, int) for size in inner)):
        raise ShapeError(f"cannot multiply matrices of shapes {a.dims} and {b.dims}")


def _matmul_spec(a: Tensor, b: Tensor, *_: Tensor) -> Spec:
    _check_inner(a, b)
    return (*unify(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]), a.dtype


def _matmul_gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor, *bias: Tensor) -> list[Tensor]:
    return [MATMUL(g, swapped(b)), MATMUL(swapped(a), g), *(base.summed(g, (0,)) for _ in bias)]


def _matmul_axes(a: Tensor, b: Tensor) -> Signature:
    batch, inner = range(a.n_dim - 2), Reduced("inner")
    return Signature([[*batch, "rows", inner], [*batch, inner, "columns"]], [[*batch, "rows", "columns"]])


def _multiplications(y: Tensor, a: Tensor, *_: Tensor) -> int:
    return math.prod((*y.shape, a.shape[-1]))


# Floats or int64, of one rank and one batch shape.
MATMUL = Op(
    "matmul",
    _matmul_spec,
    _matmul_gradient,
    axes=_matmul_axes,
    batched=base.same_attrs,
    multiplications=_multiplications,
)
LINEAR = Op(
    "linear",
    _matmul_spec,
    _matmul_gradient,
    lambda x, weight, bias: MATMUL(x, weight) + bias,
    multiplications=_multiplications,
)


def _as_matrix(x: Tensor) -> Tensor:
    return reshaped(x, (product(x.dims[:-1]), x.dims[-1]))


def _factored_product(a: Tensor, b: Tensor) -> Tensor | None:
    """a @ b without working out `b`, if that matrix or its transpose is held in factors."""
    transposed = b.op is TRANSPOSE and b.n_dim == 2 and b.node is not None and b.node.attrs["axes"] == (1, 0)
    factors = (b.node.inputs[0] if transposed and b.node else b).factored
    if factors is None:
        return None
    return reshaped(factors.product(_as_matrix(a), transposed), (*a.dims[:-1], b.dims[1]))


def matmul(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a @ b as in NumPy: leading axes broadcast, and a vector counts as a row or a column. Integers give int64."""
    a, b = base.promoted(a, b, least="int32")
    _check_inner(a, b)
    if b.n_dim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1, name)
    if a.n_dim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2, name)
    if a.dtype in ("uint8", "int8", "int16", "int32"):
        wide = "float64" if a.dtype in ("uint8", "int8") else "int64"  # BLAS is far faster, and exact up to 2 ** 53
        return base.cast(matmul(base.cast(a, wide), base.cast(b, wide)), "int64", name)
    if (y := _factored_product(a, b)) is not None:
        return named(y, name)
    if b.n_dim == 2:  # one large product is faster than a batch of them
        return named(reshaped(MATMUL(_as_matrix(a), b), (*a.dims[:-1], b.dims[1])), name)
    batch = base.joint_shape(a.dims[:-2], b.dims[:-2])
    return named(MATMUL(*(base.broadcast_to(x, batch + x.dims[-2:]) for x in (a, b))), name)


def dot(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """`numpy.dot`: a sum over the last axis of `a` and the second to last of `b`."""
    a, b = base.promoted(a, b, least="int32")
    if not (a.dims and b.dims):
        return named(a * b, name)
    if b.n_dim <= 2:
        return matmul(a, b, name)
    rest = (*b.dims[:-2], b.dims[-1])
    columns = reshaped(move_axis(b, -2, 0), (b.dims[-2], product(rest)))
    return named(reshaped(matmul(a, columns), a.dims[:-1] + rest), name)


def linear(x: Operand, weight: Operand, bias: Operand = None, name: str | None = None) -> Tensor:
    """x @ weight + bias, over the last axis of `x`. `weight` is (in, out)."""
    if bias is None:
        return matmul(x, weight, name)
    x, weight, bias = base.promoted(x, weight, bias, least="float32")
    _check_inner(x, weight)
    if weight.n_dim != 2:
        raise ShapeError(f"linear needs a weight of shape (in, out), got {weight.dims}")
    if (y := _factored_product(x, weight)) is not None:
        return named(y + base.broadcast_to(bias, weight.dims[1:]), name)
    y = LINEAR(_as_matrix(x), weight, base.broadcast_to(bias, weight.dims[1:]))
    return named(reshaped(y, (*x.dims[:-1], weight.dims[1])), name)
