"""Products along an axis, and running products. They never divide, so their gradients are right at zeros too."""

from collections.abc import Callable

from numpy.typing import DTypeLike

from nnwrap.core import dtypes
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.dims import product
from nnwrap.graph.walk import Older
from nnwrap.ops import base, shapes
from nnwrap.ops.arrays.creation import to_end
from nnwrap.ops.arrays.manipulation import flat_or_along
from nnwrap.ops.autodiff import backward
from nnwrap.ops.base import Axes, Operand, cast, reshaped
from nnwrap.ops.loops import scan


def _one_by_one(x: Tensor) -> tuple[Tensor, Tensor]:
    total, totals = scan(
        lambda total, row: (total * row,) * 2, base.ones(x.dims[:-1], x.dtype), shapes.move_axis(x, -1, 0)
    )
    return total, shapes.move_axis(totals, 0, -1)


def _with_ones(x: Tensor, before: int, after: int) -> Tensor:
    return shapes.padded(x, (*[(0, 0)] * (x.n_dim - 1), (before, after)), 1)


def _total(x: Tensor) -> Tensor:
    if not x.shape[-1]:
        return _one_by_one(x)[0]
    while (length := x.shape[-1]) > 1:
        first, second = shapes.split(_with_ones(x, 0, length % 2), 2)
        x = first * second
    return shapes.squeeze(x, -1)


def _running(x: Tensor) -> Tensor:
    if not x.shape[-1]:
        return _one_by_one(x)[1]
    for reach in (2**i for i in range((x.shape[-1] - 1).bit_length())):
        x = x * _with_ones(x[..., :-reach], reach, 0)
    return x


def _declared(name: str, spec: Callable[[Tensor], Spec], formula: Callable[[Tensor], Tensor]) -> Op:
    """An op along the last axis. Its gradient is a composite too, so that both are written once the size is known."""

    def slope(g: Tensor, x: Tensor) -> Tensor:
        older, x = Older(), base.IDENTITY(x)
        [found] = backward([formula(x)], [g], [x], older)
        return base.zeros_like(x) if found is None else found

    gradient = Op(f"{name}_gradient", lambda g, x: x.spec, decompose=slope)
    return Op(name, spec, lambda g, y, x: [gradient(g, x)], formula)


_PROD = _declared("prod", lambda x: (x.dims[:-1], x.dtype), _total)
_CUMPROD = _declared("cumprod", base.same_spec, _running)


def _multiplied(op: Op, x: Tensor, dtype: DTypeLike | None) -> Tensor:
    x = cast(x, dtype or x.dtype)
    y = op(cast(x, dtypes.accumulator(x.dtype)))
    return cast(y, x.dtype) if dtype or x.dtype in dtypes.FLOATS else y


def prod(x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The product over some axes, or all. Integers and bools are multiplied as int64."""
    x = base.as_tensor(x)
    axes = base.many_axes(axis, x.n_dim)
    rows = reshaped(to_end(x, axes), (*base.reduced_spec(x, axes, False)[0], product(x.dims[i] for i in axes)))
    return reshaped(_multiplied(_PROD, rows, dtype), base.reduced_spec(x, axes, keepdims)[0])


def cumprod(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along an axis, or with None along the flattened tensor."""
    x, axis = flat_or_along(x, axis)
    return shapes.move_axis(_multiplied(_CUMPROD, shapes.move_axis(x, axis, -1), dtype), -1, axis)
