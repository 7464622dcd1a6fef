"""Reductions under NumPy's names, and means, spreads and quantiles."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.graph.dims import larger, product
from nnwrap.ops import base, reductions, shapes
from nnwrap.ops.arithmetic import floor, maximum, sqrt, square
from nnwrap.ops.arrays import elementwise
from nnwrap.ops.arrays.creation import diagonal, to_end
from nnwrap.ops.arrays.manipulation import diff, flat_or_along
from nnwrap.ops.arrays.multiplying import cumprod
from nnwrap.ops.arrays.precision import as_floats
from nnwrap.ops.base import Axes, Operand, as_tensor, cast, floating, reshaped, widened
from nnwrap.ops.checks import checked_fraction
from nnwrap.ops.indexing import TAKE, sort
from nnwrap.ops.logic import equal, is_nan, not_equal, where
from nnwrap.ops.products import swapped

# Where each method of `quantile` reads, given the position that linear interpolation would.
_QUANTILE_METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda place: place,
    "lower": floor,
    "higher": elementwise.ceil,
    "nearest": elementwise.round,
    "midpoint": lambda place: (floor(place) + elementwise.ceil(place)) / 2,
}


def sum(x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """`reduce_sum`, with NumPy's arguments."""
    return reductions.reduce_sum(x, axis, keepdims, dtype)


def mean(x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """`reduce_mean`, with NumPy's arguments."""
    return reductions.reduce_mean(x, axis, keepdims, dtype)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`reduce_max`, with NumPy's arguments."""
    return reductions.reduce_max(x, axis, keepdims)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`reduce_min`, with NumPy's arguments."""
    return reductions.reduce_min(x, axis, keepdims)


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`reduce_logsumexp`, with SciPy's arguments."""
    return reductions.reduce_logsumexp(x, axis, keepdims)


def _truth(x: Operand) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype == "bool" else not_equal(x, 0)


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every value is true, or not 0."""
    return reductions.reduce_all(_truth(x), axis, keepdims)


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any value is true, or not 0."""
    return reductions.reduce_any(_truth(x), axis, keepdims)


def count_nonzero(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many values are true, or not 0."""
    return sum(_truth(x), axis, keepdims=keepdims)


def allclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """A bool scalar: whether `isclose` holds everywhere."""
    return all(elementwise.isclose(a, b, rtol, atol, equal_nan))


def ptp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value less the smallest."""
    return max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)


def var(x: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The sum of squared distances from the mean, over the count less `ddof`, whose other name is `correction`."""
    x = as_tensor(x)
    count = cast(product(x.dims[i] for i in base.many_axes(axis, x.n_dim)), "float64")

    def variance(x: Tensor) -> Tensor:
        squares = sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
        return squares / cast(maximum(count - (ddof or correction), 0), x.dtype)

    return as_floats(variance, x)


def root(squares: Tensor) -> Tensor:
    """The square root of a sum of squares, with a gradient of 0 where that is 0."""
    return where(equal(squares, 0), 0, sqrt(where(equal(squares, 0), 1, squares)))


def std(x: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The square root of `var`. Its gradient is 0 where all values are equal."""
    return as_floats(lambda x: root(var(x, axis, ddof=ddof, keepdims=keepdims, correction=correction)), x)


def average(x: Operand, axis: Axes = None, weights: Operand = None, *, keepdims: bool = False) -> Tensor:
    """The weighted mean. `weights` has the shape of `x`, or is a vector along `axis`."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    x, weights = base.promoted(floating(x), weights)
    if weights.n_dim != x.n_dim:
        if weights.n_dim != 1 or not isinstance(axis, int | np.integer):
            raise ShapeError(f"weights of shape {weights.shape} for shape {x.shape} must be a vector along one `axis`")
        weights = reshaped(weights, shapes.with_size((1,) * x.n_dim, base.one_axis(int(axis), x.n_dim), *weights.dims))
    weights = cast(base.broadcast_to(weights, x.dims), dtypes.accumulator(x.dtype))
    return cast(sum(x * weights, axis, keepdims=keepdims) / sum(weights, axis, keepdims=keepdims), x.dtype)


def nansum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum of the values that are not NaN."""
    return sum(where(is_nan(x), 0, x), axis, keepdims=keepdims)


def nanmean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean of the values that are not NaN."""
    return widened(lambda x: nansum(x, axis, keepdims=keepdims) / sum(~is_nan(x), axis, keepdims=keepdims), x)


def nanmax(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value that is not NaN, or NaN if there is none."""
    x = as_tensor(x)
    if x.dtype not in dtypes.FLOATS:
        return max(x, axis, keepdims=keepdims)
    largest = max(where(is_nan(x), -math.inf, x), axis, keepdims=keepdims)
    return where(all(is_nan(x), axis, keepdims=keepdims), math.nan, largest)


def nanmin(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value that is not NaN, or NaN if there is none."""
    x = as_tensor(x)
    return -nanmax(-x, axis, keepdims=keepdims) if x.dtype in dtypes.FLOATS else min(x, axis, keepdims=keepdims)


def _running(function: Callable[[Tensor, int], Tensor], x: Operand, axis: int | None, first: int | None) -> Tensor:
    if axis is None and as_tensor(x).n_dim > 1:
        raise ShapeError(f"a running total or product of shape {as_tensor(x).shape} needs an axis")
    x, axis = flat_or_along(x, axis)
    y = function(x, axis)
    margins = tuple((int(i == axis), 0) for i in range(y.n_dim))
    return y if first is None else shapes.padded(y, margins, first)


def cumulative_sum(
    x: Operand, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Running totals. With `include_initial`, a 0 comes first."""
    totals = _running(reductions.cumsum, x if dtype is None else cast(x, dtype), axis, 0 if include_initial else None)
    return cast(totals, dtype or totals.dtype)


def cumulative_prod(
    x: Operand, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Running products. With `include_initial`, a 1 comes first."""
    return _running(lambda x, axis: cumprod(x, axis, dtype), x, axis, 1 if include_initial else None)


def quantile(x: Operand, q: Operand, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The value that the fraction `q` of the values lie below. The axes of `q` come first. NaN gives NaN.

    Between two values, `method` is linear, lower, higher, nearest or midpoint.
    """
    if method not in _QUANTILE_METHODS:
        raise ShapeError(f"quantile's method must be one of {', '.join(_QUANTILE_METHODS)}; got {method!r}")
    x, q = floating(x), checked_fraction(cast(q, "float64"), "the quantile")
    axes = base.many_axes(axis, x.n_dim)
    rest, count = base.reduced_spec(x, axes, False)[0], product(x.dims[i] for i in axes)
    ranked = shapes.move_axis(sort(reshaped(to_end(x, axes), (*rest, count))), -1, 0)
    place = _QUANTILE_METHODS[method](q * (count - 1))
    low, high = (TAKE(ranked, cast(end, "int64"), axis=0) for end in (floor(place), elementwise.ceil(place)))
    share = reshaped(cast(place - floor(place), x.dtype), (*q.dims, *[1] * len(rest)))
    y = where(is_nan(ranked[-1]), math.nan, where(equal(low, high), low, low * (1 - share) + high * share))
    return reshaped(y, q.dims + base.reduced_spec(x, axes, keepdims)[0])


def percentile(x: Operand, q: Operand, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return quantile(x, cast(q, "float64") / 100, axis, method=method, keepdims=keepdims)


def median(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the two in the middle."""
    return quantile(x, 0.5, axis, keepdims=keepdims)


def cov(x: Operand, *, rowvar: bool = True, ddof: int = 1) -> Tensor:
    """The covariance matrix of the rows of `x`, or without `rowvar` of its columns. Earlier axes are a batch."""
    x = as_tensor(x)
    if x.n_dim < 2:
        return var(x, ddof=ddof)

    def covariance(rows: Tensor) -> Tensor:
        centred = rows - mean(rows, -1, keepdims=True)
        return centred @ swapped(centred) / larger(rows.dims[-1] - ddof, 0)

    return as_floats(covariance, x if rowvar else swapped(x))


def corrcoef(x: Operand, *, rowvar: bool = True) -> Tensor:
    """`cov`, scaled so that its diagonal is 1."""
    covariance = cov(x, rowvar=rowvar)
    if not covariance.dims:
        return covariance / covariance
    spread = sqrt(diagonal(covariance, 0, -2, -1))
    return covariance / spread[..., None] / spread[..., None, :]


def trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    """The integral of `y` by the trapezoid rule, at the points `x` or at intervals of `dx`."""
    y = shapes.move_axis(floating(y), axis, -1)
    if x is not None:
        x = x if isinstance(x, Tensor) else cast(x, "float64")
        dx = cast(diff(x if x.n_dim == 1 else shapes.move_axis(x, axis, -1)), y.dtype)
    return sum((y[..., 1:] + y[..., :-1]) * dx / 2, -1)
