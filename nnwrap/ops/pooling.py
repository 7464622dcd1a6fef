"""The largest or mean value of each window of an image."""

import math

from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Op, Spec, Tensor
from nnwrap.graph.axes import image_windows
from nnwrap.ops import base, shapes, windows
from nnwrap.ops.base import Operand, reshaped
from nnwrap.ops.indexing import hot
from nnwrap.ops.logic import where
from nnwrap.ops.reductions import argmax, reduce_max, reduce_sum
from nnwrap.ops.windows import FOLD, UNFOLD, PaddingLike, Pair, Sizes

_DENSE = (1, 1)


def _spec(x: Tensor, window: Pair, strides: Pair) -> Spec:
    return (x.dims[0], *windows.positions(x.dims[1:3], window, strides, _DENSE), x.dims[3]), x.dtype


def _per_cell(g: Tensor) -> Tensor:
    return reshaped(g, (*g.dims[:3], 1, 1, g.dims[3]))


def _max_gradient(g: Tensor, x: Tensor, window: Pair, strides: Pair) -> Tensor:
    cells = UNFOLD(x, window=window, strides=strides, dilation=_DENSE)
    first = argmax(reshaped(cells, (*g.dims[:3], math.prod(window), g.dims[3])), 3)
    chosen = reshaped(shapes.move_axis(hot(first, math.prod(window)), -1, 3), cells.dims)
    return FOLD(where(chosen, _per_cell(g), 0), size=x.dims[1:3], strides=strides, dilation=_DENSE)


def _sum_gradient(g: Tensor, size: Dims, window: Pair, strides: Pair) -> Tensor:
    cells = base.broadcast_to(_per_cell(g), (*g.dims[:3], *window, g.dims[3]))
    return FOLD(cells, size=size, strides=strides, dilation=_DENSE)


MAX_POOL_GRADIENT = Op("max_pool_gradient", lambda g, x, **_: x.spec, decompose=_max_gradient, axes=image_windows)
MAX_POOL = Op(
    "max_pool",
    _spec,
    lambda g, y, x, **attrs: [MAX_POOL_GRADIENT(g, x, **attrs)],
    lambda x, **attrs: reduce_max(UNFOLD(x, dilation=_DENSE, **attrs), (3, 4)),
    axes=image_windows,
)
SUM_POOL_GRADIENT = Op(
    "sum_pool_gradient",
    lambda g, size, **_: ((g.dims[0], *size, g.dims[3]), g.dtype),
    decompose=_sum_gradient,
    axes=image_windows,
)
SUM_POOL = Op(
    "sum_pool",
    _spec,
    lambda g, y, x, **attrs: [SUM_POOL_GRADIENT(g, size=x.dims[1:3], **attrs)],
    lambda x, **attrs: reduce_sum(UNFOLD(x, dilation=_DENSE, **attrs), (3, 4)),
    axes=image_windows,
)


def _pooled(op: Op, x: Tensor, size: Sizes, strides: Sizes | None, padding: PaddingLike, fill: float) -> Tensor:
    window = windows.pair(size, "the pool size")
    steps = window if strides is None else windows.pair(strides, "strides")
    ends = windows.margins(padding, x.dims[1:3], window, steps)
    if any(isinstance(n, int) and n >= k for pair, k in zip(ends, window, strict=True) for n in pair):
        raise ShapeError(f"padding {padding} must be smaller than the window {window}")
    return op(shapes.padded(x, windows.around(ends), fill), window=window, strides=steps)


def max_pool2d(
    x: Operand,
    size: Sizes = 2,
    strides: Sizes | None = None,
    padding: PaddingLike = "valid",
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The largest value in each window; the first of equals gets the gradient. `strides` defaults to `size`."""
    y = _pooled(MAX_POOL, windows.image(x, data_format), size, strides, padding, -math.inf)
    return windows.restored(y, data_format, name)


def avg_pool2d(
    x: Operand,
    size: Sizes = 2,
    strides: Sizes | None = None,
    padding: PaddingLike = "valid",
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The mean of each window. Padding counts in neither the sum nor the divisor."""

    def mean(x: Tensor) -> Tensor:
        ones = base.ones((1, *x.dims[1:3], 1), x.dtype)
        return _pooled(SUM_POOL, x, size, strides, padding, 0) / _pooled(SUM_POOL, ones, size, strides, padding, 0)

    return windows.restored(base.widened(mean, windows.image(x, data_format)), data_format, name)
