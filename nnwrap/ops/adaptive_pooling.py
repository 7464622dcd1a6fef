"""Pooling to a given size, one axis at a time.

Output i of m covers the inputs from floor(i * n / m) up to ceil((i + 1) * n / m) of n, as in PyTorch.
"""

import math

from nnwrap.graph import Op, Size, Tensor
from nnwrap.ops import base, windows
from nnwrap.ops.arithmetic import minimum
from nnwrap.ops.base import Operand, reshaped
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.logic import equal, where
from nnwrap.ops.reductions import reduce_max, reduce_mean
from nnwrap.ops.resampling import NewSize, new_size, resampled
from nnwrap.ops.shapes import arange, expand_dims, with_size


def _first_max_gradient(g: Tensor, y: Tensor, x: Tensor, axis: int) -> list[Tensor]:
    # The first largest value has the highest count. Off the last axis, argmax takes several times as long.
    width = x.dims[axis]
    countdown = reshaped(arange(width, 0, -1, "int32"), (width, *[1] * (x.n_dim - axis - 1)))
    first = reduce_max(base.cast(equal(x, expand_dims(y, axis)), "int32") * countdown, axis, keep_dims=True)
    return [where(equal(countdown, first), expand_dims(g, axis), 0)]


# The largest value along an axis. Unlike in reduce_max, the first of equals gets the whole gradient.
FIRST_MAX = Op(
    "first_max",
    lambda x, axis: (with_size(x.dims, axis), x.dtype),
    _first_max_gradient,
    lambda x, axis: reduce_max(x, axis),
)


def _width(old: Size, new: Size) -> Size:
    """The size of the widest window. If a size is unknown, this may be one more."""
    common = math.gcd(old, new) if isinstance(old, int) and isinstance(new, int) else 1
    return (old + 2 * new - common - 1) // new


def _are_tiles(old: Size, new: Size) -> bool:
    """Whether the windows are known to be of one size and not to overlap."""
    return _width(old, new) * new == old


def _windows(old: Size, new: Size) -> tuple[Tensor, Tensor]:
    """The positions (new, width) in each window, of which a narrow one repeats its last; and its true size (new, 1)."""
    outputs = arange(new)[:, None]
    first, last = outputs * old // new, ((outputs + 1) * old - 1) // new
    return minimum(first + arange(_width(old, new)), last), last - first + 1


def _mean(x: Tensor, axis: int, new: Size) -> Tensor:
    old, width = x.dims[axis], _width(x.dims[axis], new)
    if _are_tiles(old, new):
        return reduce_mean(reshaped(x, with_size(x.dims, axis, new, width)), axis + 1)
    index, count = _windows(old, new)
    # The copies of a window's last value share its weight. Weights of 0 would turn an infinity into NaN.
    copies = where(arange(width) >= count - 1, width - count + 1, 1)
    return resampled(x, axis, index, 1 / base.cast(count * copies, x.dtype))


def _largest(x: Tensor, axis: int, new: Size) -> Tensor:
    old, width = x.dims[axis], _width(x.dims[axis], new)
    if _are_tiles(old, new):
        cells = reshaped(x, with_size(x.dims, axis, new, width))
    else:
        cells = TAKE(x, _windows(old, new)[0], axis=axis)
    return FIRST_MAX(cells, axis=axis + 1)


def adaptive_avg_pool(x: Operand, size: NewSize, data_format: str | None = None, name: str | None = None) -> Tensor:
    """The means of windows that cut sequences, images or volumes into `size` parts, whatever their own size.

    `size` is one number, or one for each axis between the batch and the channels; None keeps an axis as it is.
    """

    def pooled(y: Tensor) -> Tensor:
        sizes = dict(enumerate(new_size(size, y.dims[1:-1]), 1))
        if whole := [axis for axis in sizes if sizes[axis] == 1]:  # faster together than in turn
            y = reduce_mean(y, whole, keep_dims=True)
        for axis, new in sizes.items():
            y = y if y.dims[axis] == new else _mean(y, axis, new)
        return y

    x = windows.channels_last(base.floating(x), data_format)
    return windows.restored(base.widened(pooled, x), data_format, name)


def adaptive_max_pool(x: Operand, size: NewSize, data_format: str | None = None, name: str | None = None) -> Tensor:
    """The largest value in each window of `adaptive_avg_pool`. The first of equals gets the gradient."""
    y = windows.channels_last(base.floating(x), data_format)
    # With the last axis first, the first of equals is the first in row-major order.
    for axis, new in reversed(list(enumerate(new_size(size, y.dims[1:-1]), 1))):
        y = y if y.dims[axis] == new else _largest(y, axis, new)
    return windows.restored(y, data_format, name)
