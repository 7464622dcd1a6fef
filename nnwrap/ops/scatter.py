"""Writing values by position. Assigned back to their variable, these run in place."""

from collections.abc import Callable

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Op, Size, Tensor
from nnwrap.graph.dims import product
from nnwrap.ops import base
from nnwrap.ops.base import Operand, as_tensor, named, reshaped
from nnwrap.ops.checks import checked_index
from nnwrap.ops.indexing import ARGSORT, PUT_ADD, ROWS, TAKE, batched_put, flat_index, put_axes, put_spec
from nnwrap.ops.logic import not_equal, where
from nnwrap.ops.reductions import cumsum
from nnwrap.ops.shapes import arange, flip, pad_axis, slice_axis, with_size


def _put_gradient(g: Tensor, y: Tensor, x: Tensor, index: Tensor, rows: Tensor) -> list[Tensor | None]:
    # Repeats hold one value, so they share its gradient.
    group = groups(index)
    repeats = TAKE(ROWS(group, base.ones_like(index, g.dtype), size=index.dims[0]), group, axis=0)
    share = TAKE(g, index, axis=0) / reshaped(repeats, (*index.dims, *[1] * (x.n_dim - 1)))
    return [PUT(g, index, base.zeros_like(rows)), None, share]


# Devices write repeated indices in any order, so the rows at a repeated index must be equal.
PUT = Op("put", put_spec, _put_gradient, axes=put_axes, batched=batched_put, overwrites=lambda n: [0])


def _runs(index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts `index`; in that order, where each value first stands, and its number."""
    count = index.dims[0]
    order = ARGSORT(index)
    ranked = TAKE(index + 1, order, axis=0)
    first = not_equal(ranked, slice_axis(pad_axis(ranked, 0, 1, 0), 0, 0, count))
    return order, first, cumsum(first) - 1


def groups(index: Tensor) -> Tensor:
    """For each of n indices a number below n, which is the same just where the indices are."""
    order, _, number = _runs(index)
    return PUT(base.zeros_like(index), order, number)


def _last(index: Tensor) -> Tensor:
    """For each index, the position at which it occurs last."""
    count = index.dims[0]
    backwards = flip(index)
    order, first, number = _runs(backwards)
    earliest = ROWS(number, where(first, order, 0), size=count)
    return flip(count - 1 - TAKE(earliest, groups(backwards), axis=0))


def _uniform(x: Tensor) -> bool:
    """Whether it is plainly one value, repeated."""
    while x.node and x.op in (base.RESHAPE, base.BROADCAST):
        x = x.node.inputs[0]
    return not x.dims


def _put_last(x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return PUT(x, index, rows if index.dims == (1,) or _uniform(rows) else TAKE(rows, _last(index), axis=0))


def fits(shape: Dims, wanted: Dims) -> bool:
    """Whether two shapes can be the same, without broadcasting."""
    return len(shape) == len(wanted) and not any(
        type(a) is type(b) is int and a != b for a, b in zip(shape, wanted, strict=True)
    )


def fitted(value: Operand, like: Tensor, shape: Dims) -> Tensor:
    """`value` broadcast to `shape`, in the dtype of `like`, which must be able to hold it."""
    tensor = as_tensor(value, like.dtype)
    if like.dtype not in dtypes.FLOATS and dtypes.promote(tensor.dtype, like.dtype) != like.dtype:
        raise ShapeError(f"{like} cannot hold {tensor.dtype} values. Cast them first.")
    return base.broadcast_to(base.cast(tensor, like.dtype), shape)


def _write(put: Callable[..., Tensor], x: Tensor, index: Tensor, values: Operand, axis: int) -> Tensor:
    """Every form of scatter, as a write of rows into a two-axis view of `x`."""
    if put is PUT_ADD and x.dtype == "bool":
        raise ShapeError("bools cannot be added to")
    values = fitted(values, x, with_size(x.dims, axis, *index.dims))
    blocks, size, count = product(x.dims[:axis]), x.dims[axis], product(index.dims)
    index = reshaped(index, [count])
    if axis:
        index = reshaped(reshaped(arange(blocks) * size, (blocks, 1)) + index, [blocks * count])
    row = x.dims[axis + 1 :]
    table = reshaped(x, (blocks * size, *row))
    return reshaped(put(table, index, reshaped(values, (blocks * count, *row))), x.dims)


def _along(put: Callable[..., Tensor], x: Operand, indices: Operand, values: Operand, axis: int) -> Tensor:
    x = as_tensor(x)
    axis = base.one_axis(axis, x.n_dim)
    return _write(put, x, checked_index(indices, x.dims[axis], "scatter's index"), values, axis)


def _at(put: Callable[..., Tensor], x: Operand, indices: Operand, values: Operand) -> Tensor:
    x = as_tensor(x)
    return reshaped(_write(put, *flat_index(x, indices, "scatter's index"), values, 0), x.dims)


def _negated(x: Operand, values: Operand) -> Tensor:
    x = as_tensor(x)
    values = as_tensor(values, x.dtype)
    return values if x.dtype == "bool" else -fitted(values, x, values.dims)  # cast first: a uint8 would wrap


def scatter_update(x: Operand, indices: Operand, values: Operand, axis: int = 0, name: str | None = None) -> Tensor:
    """`x` with the slices at `indices` replaced. Of repeated indices, the last wins."""
    return named(_along(_put_last, x, indices, values, axis), name)


def scatter_add(x: Operand, indices: Operand, values: Operand, axis: int = 0, name: str | None = None) -> Tensor:
    """`x` with `values` added to the slices at `indices`. Repeated indices add up."""
    return named(_along(PUT_ADD, x, indices, values, axis), name)


def scatter_sub(x: Operand, indices: Operand, values: Operand, axis: int = 0, name: str | None = None) -> Tensor:
    """`x` with `values` subtracted from the slices at `indices`."""
    return scatter_add(x, indices, _negated(x, values), axis, name)


def scatter_nd_update(x: Operand, indices: Operand, values: Operand, name: str | None = None) -> Tensor:
    """`scatter_update` at the leading coordinates in the last axis of `indices`."""
    return named(_at(_put_last, x, indices, values), name)


def scatter_nd_add(x: Operand, indices: Operand, values: Operand, name: str | None = None) -> Tensor:
    """`scatter_add` at the leading coordinates in the last axis of `indices`."""
    return named(_at(PUT_ADD, x, indices, values), name)


def scatter_nd_sub(x: Operand, indices: Operand, values: Operand, name: str | None = None) -> Tensor:
    """`scatter_sub` at the leading coordinates in the last axis of `indices`."""
    return scatter_nd_add(x, indices, _negated(x, values), name)


def segment_sum(x: Operand, segment_ids: Operand, n_segments: Size, name: str | None = None) -> Tensor:
    """The sum of the rows of `x` that have each id. The ids need not be sorted."""
    x, ids = as_tensor(x), checked_index(segment_ids, n_segments, "segment_sum's id")
    if not fits(ids.dims, x.dims[: ids.n_dim]):
        raise ShapeError(f"segment_sum needs one id for each row, got ids {ids.shape} for shape {x.shape}")
    totals = base.zeros((n_segments, *x.dims[ids.n_dim :]), dtypes.accumulator(x.dtype))
    totals = _write(PUT_ADD, totals, ids, x, 0)
    return base.cast(totals, x.dtype if x.dtype in dtypes.FLOATS else totals.dtype, name)
