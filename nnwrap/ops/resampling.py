"""Changing an axis to any size by weighted sums of nearby values: what resizing and adaptive pooling share."""

import operator
from collections.abc import Sequence
from functools import reduce

from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Dims, Size, Tensor
from nnwrap.graph.dims import product
from nnwrap.ops import base
from nnwrap.ops.base import reshaped
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.linalg import MATMUL
from nnwrap.ops.shapes import move_axis, with_size

NewSize = Size | Sequence[Size | None]  # one size for all axes, or one for each; None keeps that axis's

_FEW_TAPS = 4  # up to here a gather for each tap is faster than one for all and a batch of small products


def new_size(size: NewSize, old: Dims) -> Dims:
    """The size that is asked for on each of the axes whose sizes are `old`."""
    given = list(size) if isinstance(size, Sequence) else [size] * len(old)
    if len(given) != len(old):
        raise ShapeError(f"the new size {tuple(given)} needs one entry for each axis of the input's size {old}")
    if any(isinstance(n, Tensor) for n in given):
        raise ShapeError("a size cannot be a tensor. For another tensor's unknown size, use other.dims[i].")
    if 0 in old:
        raise ShapeError(f"an input of size {old} has no values to make a new size from")
    kept = [have if n is None else n for n, have in zip(given, old, strict=True)]
    return tuple(n if isinstance(n, Dim) else base.whole(n, "a new size", 1) for n in kept)


def resampled(x: Tensor, axis: int, index: Tensor, weights: Tensor) -> Tensor:
    """Along an axis, y[i] = sum over k of weights[i, k] * x[index[i, k]]. The indices are trusted.

    One dense matrix would do this too, but it would cost old size x new size, and spread a NaN along the whole axis.
    """
    size, taps = index.dims
    x, weights = move_axis(x, axis, 0), base.cast(weights, x.dtype)  # whole rows are the fastest to gather and add to
    if isinstance(taps, int) and taps <= _FEW_TAPS:
        column = (size, *[1] * (x.n_dim - 1))
        y = reduce(operator.add, (TAKE(x, index[:, k], axis=0) * reshaped(weights[:, k], column) for k in range(taps)))
    else:
        near = reshaped(TAKE(x, index, axis=0), (size, taps, product(x.dims[1:])))
        y = reshaped(MATMUL(reshaped(weights, (size, 1, taps)), near), with_size(x.dims, 0, size))
    return move_axis(y, 0, axis)
