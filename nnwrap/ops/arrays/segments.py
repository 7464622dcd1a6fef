"""Reducing the rows that share an id."""

import math

import numpy as np

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Size, Tensor
from nnwrap.graph.dims import product
from nnwrap.ops import base
from nnwrap.ops.arithmetic import exp, log, maximum
from nnwrap.ops.arrays.manipulation import ravel
from nnwrap.ops.arrays.searching import bincount
from nnwrap.ops.base import Operand, cast, reshaped
from nnwrap.ops.checks import checked_index
from nnwrap.ops.indexing import TAKE, batched_put, put_axes, put_spec
from nnwrap.ops.logic import equal, is_nan, where
from nnwrap.ops.reductions import reversed_order
from nnwrap.ops.scatter import fits, segment_sum


def _largest_gradient(g: Tensor, y: Tensor, table: Tensor, index: Tensor, rows: Tensor) -> list[Tensor | None]:
    wins = equal(rows, TAKE(y, index, axis=0))
    ties = segment_sum(cast(wins, g.dtype), index, y.dims[0])
    return [None, None, where(wins, TAKE(g / maximum(ties, 1), index, axis=0), 0)]


# Each row of a constant table, raised to the largest of the rows at its index. Those hold no NaN.
PUT_MAX = Op("put_max", put_spec, _largest_gradient, axes=put_axes, batched=batched_put)


def segment_max(x: Operand, segment_ids: Operand, n_segments: Size) -> Tensor:
    """The largest of the rows of `x` that have each id. An id that none has gives -inf, or the lowest integer."""
    [x], ids = base.promoted(x, least="int32"), checked_index(segment_ids, n_segments, "the segment's id")
    if not fits(ids.dims, x.dims[: ids.n_dim]):
        raise ShapeError(f"a segment reduction needs one id for each row, got ids {ids.shape} for shape {x.shape}")
    row, is_float = x.dims[ids.n_dim :], x.dtype in dtypes.FLOATS
    lowest = -math.inf if is_float else np.iinfo(x.dtype).min
    rows = cast(reshaped(where(is_nan(x), lowest, x), (product(ids.dims), *row)), dtypes.accumulator(x.dtype))
    y = cast(PUT_MAX(base.full((n_segments, *row), lowest, rows.dtype), ravel(ids), rows), x.dtype)
    return where(segment_sum(is_nan(x), ids, n_segments) > 0, math.nan, y) if is_float else y


def segment_min(x: Operand, segment_ids: Operand, n_segments: Size) -> Tensor:
    """The smallest of the rows of `x` that have each id. An id that none has gives inf, or the highest integer."""
    [x] = base.promoted(x, least="int32")
    return cast(reversed_order(segment_max(cast(reversed_order(x), x.dtype), segment_ids, n_segments)), x.dtype)


def segment_mean(x: Operand, segment_ids: Operand, n_segments: Size) -> Tensor:
    """The mean of the rows of `x` that have each id. An id that none has gives 0."""
    counts = maximum(bincount(segment_ids, None, n_segments), 1)

    def mean(x: Tensor) -> Tensor:
        totals = segment_sum(x, segment_ids, n_segments)
        return totals / reshaped(counts, (n_segments, *[1] * (totals.n_dim - 1)))

    return base.widened(mean, x)


def segment_prod(x: Operand, segment_ids: Operand, n_segments: Size) -> Tensor:
    """The product of the rows of `x` that have each id, as floats. An id that none has gives 1."""

    def total(values: Tensor) -> Tensor:
        return segment_sum(values, segment_ids, n_segments)

    wide = cast(x, "float64")
    is_zero, zeros = equal(wide, 0), total(equal(wide, 0))
    others = exp(total(log(abs(where(is_zero, 1, wide))))) * (1 - total(wide < 0) % 2 * 2)
    # A lone zero is a factor of its own, so that it gets its gradient.
    factor = where(equal(zeros, 1), total(where(is_zero, wide, 0)), cast(equal(zeros, 0), "float64"))
    return cast(others * factor, base.floating(x).dtype)
