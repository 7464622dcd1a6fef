"""Sums, extremes and running totals along axes."""

import math
from collections.abc import Callable
from functools import partial

from numpy.typing import DTypeLike

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.axes import Signature, along, numbered, reduction
from nnwrap.graph.dims import product
from nnwrap.ops import base
from nnwrap.ops.arithmetic import exp, log, square
from nnwrap.ops.base import Axes, Operand, as_tensor, cast, many_axes, named, one_axis, spread, summed
from nnwrap.ops.logic import boolean, equal, is_finite, where
from nnwrap.ops.shapes import flip


def _extreme_spec(x: Tensor, axes: tuple[int, ...], keep: bool) -> Spec:
    if any(x.dims[axis] == 0 for axis in axes):
        raise ShapeError(f"an empty axis of shape {x.dims} has no extreme")
    return base.reduced_spec(x, axes, keep)


def _extreme_gradient(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keep: bool) -> list[Tensor]:
    hits = equal(x, spread(y, x, axes))
    return [where(hits, spread(g / summed(cast(hits, x.dtype), axes, keep), x, axes), 0)]


def _shift(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if 0 in x.dims:
        return summed(x, axes, True)
    top = reduce_max(x, axes, True)
    return where(is_finite(top), top, 0)


# What to subtract before exp. It is a composite because an axis may turn out to be empty only at the call.
SHIFT = Op("exp_shift", lambda x, axes: base.reduced_spec(x, axes, True), decompose=_shift)
MAX = Op(
    "reduce_max", _extreme_spec, _extreme_gradient, axes=partial(reduction, identity=-math.inf), batched=base.later_axes
)
MIN = Op(
    "reduce_min", _extreme_spec, _extreme_gradient, axes=partial(reduction, identity=math.inf), batched=base.later_axes
)
ARGMAX = Op(
    "argmax",
    lambda x, axis: (_extreme_spec(x, (axis,), False)[0], "int64"),
    base.no_gradient,
    axes=lambda x, axis: Signature([numbered(x, [axis])], [[i for i in range(x.n_dim) if i != axis]], tail=-math.inf),
    batched=base.later_axes,
)
CUMSUM = Op(
    "cumsum",
    base.same_spec,
    lambda g, y, x, axis: [cumsum(g, axis, reverse=True)],
    axes=lambda x, axis: along([axis], x, tail=0),
    batched=base.later_axes,
)


def reduce_sum(
    var: Operand, axis: Axes = None, keep_dims: bool = False, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """The sum over some axes, or all. Integers and bools are summed as int64."""
    x = as_tensor(var) if dtype is None else cast(var, dtype)
    total = summed(x, many_axes(axis, x.n_dim), keep_dims)
    return cast(total, dtype or total.dtype, name)


def reduce_mean(
    var: Operand, axis: Axes = None, keep_dims: bool = False, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """The mean over some axes, or all. The mean of integers is a float."""
    x = as_tensor(var) if dtype is None else cast(var, dtype)
    axes = many_axes(axis, x.n_dim)
    count = product(x.dims[i] for i in axes)
    mean = base.widened(lambda wide: summed(wide, axes, keep_dims) / count, x)
    return cast(mean, dtype or mean.dtype, name)


def reduce_variance(var: Operand, axis: Axes = None, keep_dims: bool = False, name: str | None = None) -> Tensor:
    """The mean squared distance from the mean."""

    def variance(wide: Tensor) -> Tensor:
        return reduce_mean(square(wide - reduce_mean(wide, axis, True)), axis, keep_dims)

    return named(base.widened(variance, var), name)


def _extreme(op: Callable[..., Tensor], x: Operand, axis: Axes, keep: bool, name: str | None) -> Tensor:
    x = as_tensor(x)
    axes = many_axes(axis, x.n_dim)
    return cast(op(*base.promoted(x, least="int32"), axes=axes, keep=keep) if axes else x, x.dtype, name)


def reduce_max(var: Operand, axis: Axes = None, keep_dims: bool = False, name: str | None = None) -> Tensor:
    """The largest value. Ties share the gradient equally."""
    return _extreme(MAX, var, axis, keep_dims, name)


def reduce_min(var: Operand, axis: Axes = None, keep_dims: bool = False, name: str | None = None) -> Tensor:
    """The smallest value. Ties share the gradient equally."""
    return _extreme(MIN, var, axis, keep_dims, name)


def reduce_any(var: Operand, axis: Axes = None, keep_dims: bool = False, name: str | None = None) -> Tensor:
    """Whether any value is true."""
    return named(reduce_sum(boolean(var), axis, keep_dims) > 0, name)


def reduce_all(var: Operand, axis: Axes = None, keep_dims: bool = False, name: str | None = None) -> Tensor:
    """Whether every value is true."""
    return named(~reduce_any(~boolean(var), axis, keep_dims), name)


def reduce_logsumexp(var: Operand, axis: Axes = None, keep_dims: bool = False, name: str | None = None) -> Tensor:
    """log(sum(exp(var))), without overflow."""

    def stable(wide: Tensor) -> Tensor:
        top = SHIFT(base.stop_gradient(wide), axes=many_axes(axis, wide.n_dim))
        total = log(reduce_sum(exp(wide - top), axis, keep_dims))
        return total + base.reshaped(top, total.dims)

    return named(base.widened(stable, var), name)


def reversed_order(x: Tensor) -> Tensor:
    """Values that sort the other way round. Unlike -x, this holds for the lowest integer too."""
    return -x if x.dtype in dtypes.FLOATS else -1 - cast(x, "int64")


def argmax(x: Operand, axis: int = -1, name: str | None = None) -> Tensor:
    """The position of the first largest value, as int64. NaN counts as largest."""
    [x] = base.promoted(x, least="int32")
    return named(ARGMAX(x, axis=one_axis(axis, x.n_dim)), name)


def argmin(x: Operand, axis: int = -1, name: str | None = None) -> Tensor:
    """The position of the first smallest value, as int64."""
    return argmax(reversed_order(as_tensor(x)), axis, name)


def cumsum(x: Operand, axis: int = -1, reverse: bool = False, name: str | None = None) -> Tensor:
    """Running totals along an axis; with `reverse`, from its far end."""
    x = as_tensor(x)
    axis = one_axis(axis, x.n_dim)
    if reverse:
        return flip(cumsum(flip(x, axis), axis), axis, name)
    totals = CUMSUM(cast(x, dtypes.accumulator(x.dtype)), axis=axis)
    return cast(totals, x.dtype if x.dtype in dtypes.FLOATS else totals.dtype, name)
