"""Finding and counting positions, and reading and writing at them."""

from collections.abc import Sequence

import numpy as np

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Op, Size, Tensor
from nnwrap.graph.dims import larger, product
from nnwrap.ops import base, shapes
from nnwrap.ops.arithmetic import minimum
from nnwrap.ops.arrays.creation import linspace
from nnwrap.ops.arrays.manipulation import flat_or_along, ravel
from nnwrap.ops.arrays.precision import comparable
from nnwrap.ops.base import Operand, as_tensor, cast
from nnwrap.ops.checks import checked, checked_index
from nnwrap.ops.indexing import TAKE, gather, sort
from nnwrap.ops.logic import equal, is_nan, where
from nnwrap.ops.loops import scan
from nnwrap.ops.scatter import fitted, scatter_update, segment_sum

_MOST_HALVINGS = 40  # enough for any table whose size is not known yet


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """`gather`, where a negative index counts from the end. With no axis, `x` is flattened first."""
    (x, axis), index = flat_or_along(x, axis), as_tensor(indices)
    if index.dtype in dtypes.INTEGERS:
        index, size = cast(index, "int64"), x.dims[axis]
        index = where((index < 0) & (index >= -size), index + size, index)
    return gather(x, index, axis)


def select(conditions: Sequence[Operand], choices: Sequence[Operand], default: Operand = 0) -> Tensor:
    """For each element, the choice of the first condition that is true there, or else `default`."""
    if len(conditions) != len(choices):
        raise ShapeError(f"select needs one choice for each condition, got {len(choices)} for {len(conditions)}")
    result, *options = base.promoted(default, *choices)
    for condition, option in reversed(list(zip(conditions, options, strict=True))):
        result = where(condition, option, result)
    return result


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """a < b in the order of sorting, where NaN is last."""
    return (a < b) | (is_nan(b) & ~is_nan(a)) if a.dtype in dtypes.FLOATS else a < b


def _bisect(table: Tensor, values: Tensor, right: bool) -> Tensor:
    size = table.dims[0]
    if size == 0:
        return base.zeros_like(values, "int64")

    def step(passed: Tensor, stride: Tensor) -> tuple[Tensor, None]:
        further = passed + stride
        entry = TAKE(table, minimum(further, size) - 1, axis=0)
        is_before = ~_precedes(values, entry) if right else _precedes(entry, values)
        return where(is_before & (further <= size), further, passed), None

    halvings = size.bit_length() if isinstance(size, int) else _MOST_HALVINGS
    return scan(step, base.zeros_like(values, "int64"), 2 ** np.arange(halvings)[::-1])[0]  # type: ignore[no-any-return]


_SEARCHSORTED = Op("searchsorted", lambda table, values, right: (values.dims, "int64"), base.no_gradient, _bisect)


def searchsorted(table: Operand, values: Operand, side: str = "left", sorter: Operand = None) -> Tensor:
    """Where each value would go in a sorted vector: before its equals, or with `side="right"` after them."""
    table, values = comparable(table, values)
    if table.n_dim != 1 or side not in ("left", "right"):
        raise ShapeError(
            f"searchsorted needs a vector and a side of left or right, got shape {table.shape} and {side!r}"
        )
    return _SEARCHSORTED(table if sorter is None else gather(table, sorter), values, right=side == "right")


def digitize(x: Operand, bins: Operand, right: bool = False) -> Tensor:
    """The bin of each value, among rising edges. One on an edge is in the later bin, or with `right` the earlier."""
    x, bins = comparable(x, bins)
    rising = checked(bins, bins[1:] >= bins[:-1], "digitize needs bins that rise")
    return searchsorted(rising, x, "left" if right else "right")


def isin(x: Operand, candidates: Operand, *, invert: bool = False) -> Tensor:
    """Where `x` equals any of the candidates."""
    x, candidates = comparable(x, candidates)
    table = sort(ravel(candidates))
    found = (searchsorted(table, x) < searchsorted(table, x, "right")) & ~is_nan(x)
    return ~found if invert else found


def bincount(x: Operand, weights: Operand = None, minlength: Size | None = None) -> Tensor:
    """How often each of 0 to `minlength` - 1 occurs, or the sum of its weights. A larger value fails the run."""
    if minlength is None:
        raise ShapeError("bincount needs minlength, since no shape may depend on data")
    return segment_sum(base.ones_like(x, "int64") if weights is None else weights, x, minlength)


def histogram(x: Operand, bins: Operand = 10, range: tuple[Operand, Operand] | None = None) -> tuple[Tensor, Tensor]:
    """The count of values in each bin, and the bins' edges. `bins` is their number, or the edges themselves."""
    dtype, x = base.floating(x).dtype, ravel(comparable(x, 0.0)[0])
    if hasattr(bins, "__index__") and not np.ndim(bins):
        low, high = base.promoted(*(range or (x.min(), x.max())), x)[:2]
        margin = cast(equal(low, high), x.dtype) / 2
        bins = linspace(low - margin, high + margin, base.whole(bins, "bins", 1) + 1)
    x, edges = comparable(x, bins)
    count = edges.dims[0] - 1
    places = where(equal(x, edges[-1]), count, digitize(x, edges))  # the last bin holds its upper edge too
    return bincount(places, None, count + 2)[1:-1], cast(edges, dtype)


def unravel_index(indices: Operand, shape: base.Shape) -> tuple[Tensor, ...]:
    """The coordinates, one tensor for each axis, of positions in a flattened tensor of that shape."""
    sizes = base.sizes(shape)
    flat = checked_index(indices, product(sizes), "unravel_index's index")
    return tuple(flat // larger(product(sizes[i + 1 :]), 1) % larger(size, 1) for i, size in enumerate(sizes))


def _block(x: Tensor, starts: Operand, shape: Dims) -> list[tuple[int, Tensor]]:
    """Each axis that a block does not cover whole, with the positions that it takes there."""
    offsets = [*starts] if isinstance(starts, Tensor | Sequence | np.ndarray) else []
    if not len(offsets) == len(shape) == x.n_dim or any(as_tensor(start).dims for start in offsets):
        raise ShapeError(f"a block of shape {x.shape} needs one start and one size for each axis")
    is_whole = [
        isinstance(start, int) and (start, size) == (0, n)
        for start, size, n in zip(offsets, shape, x.dims, strict=True)
    ]
    spans = [(axis, shapes.arange(shape[axis]) + offsets[axis]) for axis in range(x.n_dim) if not is_whole[axis]]
    return [(axis, checked_index(places, x.dims[axis], "the slice's position")) for axis, places in spans]


def slice(x: Operand, starts: Operand, shape: base.Shape) -> Tensor:
    """The block of that shape at `starts`, which may be tensors. One that leaves `x` fails the run."""
    y = as_tensor(x)
    for axis, places in _block(y, starts, base.sizes(shape)):
        y = TAKE(y, places, axis=axis)
    return y


def slice_update(x: Operand, starts: Operand, update: Operand) -> Tensor:
    """`x` with the block at `starts`, which may be tensors, replaced by `update`."""
    x = as_tensor(x)
    update = as_tensor(update, x.dtype)

    def written(outer: Tensor, spans: list[tuple[int, Tensor]]) -> Tensor:
        if not spans:
            return fitted(update, x, outer.dims)
        axis, places = spans[0]
        return scatter_update(outer, places, written(TAKE(outer, places, axis=axis), spans[1:]), axis)

    return written(x, _block(x, starts, update.dims))
