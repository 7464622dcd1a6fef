"""Sums of many terms, rewritten so that they stay within 1e-4 of the exact result.

Added one after another in float32, n similar terms can be off by n * 1.5e-8 of their total. Every library adds
that way for some shapes and layouts, so lowering hands none of them a long run of terms.
"""

import math

from nnwrap.core import dtypes
from nnwrap.graph import Node, Tensor
from nnwrap.ops import base
from nnwrap.ops.autodiff import decomposed
from nnwrap.ops.convolution import CONV_FILTER
from nnwrap.ops.indexing import PUT_ADD, TAKE
from nnwrap.ops.pooling import SUM_POOL
from nnwrap.ops.products import LINEAR, MATMUL, swapped
from nnwrap.ops.reductions import CUMSUM
from nnwrap.ops.rows import Rows
from nnwrap.ops.scatter import PUT
from nnwrap.ops.shapes import slice_axis, with_size

BLOCK = 2**12  # terms that may be added one after another, whatever they are
LONGEST_RUN = 2**14  # and where cutting a sum up costs time: only a contrived one is then off by more than 1e-4
_LONGEST_PRODUCT = 2**21  # BLAS adds the terms of a wide product in blocks of its own
_THIN = 8  # rows or columns. A thinner product goes to a plain loop.


def _blocks(x: Tensor, axis: int) -> list[Tensor]:
    """`x` with one axis made into (blocks, terms), and likewise any terms that are left over."""
    length = x.shape[axis]
    size = next((size for size in range(BLOCK, BLOCK // 8, -1) if not length % size), BLOCK)
    count, rest = divmod(length, size)
    whole = base.reshaped(slice_axis(x, axis, 0, count * size), with_size(x.dims, axis, count, size))
    if not rest:
        return [whole]
    return [whole, base.reshaped(slice_axis(x, axis, count * size, rest), with_size(x.dims, axis, 1, rest))]


def _sum_in_stages(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if axes[1:] and axes == tuple(range(axes[0], x.n_dim)):  # along the last axis, libraries add most accurately
        x, axes = base.reshaped(x, (*x.dims[: axes[0]], math.prod(x.shape[axes[0] :]))), axes[:1]
    first = [axis for i, axis in enumerate(axes) if math.prod(x.shape[a] for a in axes[: i + 1]) <= BLOCK]
    if math.prod(x.shape[axis] for axis in first) > 1:
        return base.summed(base.summed(x, tuple(first), keep=True), axes)
    axis = axes[len(first)]
    totals = [base.summed(base.summed(part, (axis + 1,)), axes) for part in _blocks(x, axis)]
    return sum(totals[1:], totals[0])


def _sum_of_repeats(broadcast: Node, axes: tuple[int, ...]) -> Tensor | None:
    """A sum along axes that only repeat a value, as a product."""
    [source], [x] = broadcast.inputs, broadcast.outputs
    repeated = [axis for axis in axes if axis in broadcast.attrs["axes"]]
    if (count := math.prod(x.shape[axis] for axis in repeated)) <= BLOCK:
        return None
    once = base.broadcast_to(source, base.reduced_spec(x, tuple(repeated), True)[0])
    return base.summed(once, axes) * count


def _product_in_blocks(a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
    axis = a.n_dim - 2
    pairs = zip(_blocks(swapped(a), axis), _blocks(b, axis), strict=True)
    terms = [*(base.summed(MATMUL(swapped(left), right), (axis,)) for left, right in pairs), *bias]
    return sum(terms[1:], terms[0])


def _rows_added_in(dtype: str, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Rows added to a table in a wider dtype. Of a large table, only those rows are converted."""
    rows = base.cast(rows, dtype)
    if table.shape[0] <= index.shape[0]:
        return base.cast(PUT_ADD(base.cast(table, dtype), index, rows), table.dtype)
    totals = base.cast(TAKE(table, index, axis=0), dtype) + Rows(index, rows).merged()
    return PUT(table, index, base.cast(totals, table.dtype))


def shortened(node: Node, longest_sum: float) -> Tensor | None:
    """A node's output without its long sum, if it has one.

    The backend's own `reduce_sum` and `cumsum` are good for `longest_sum` terms; if that is all, so is its pooling.
    """
    op, inputs, y = node.op, node.inputs, node.outputs[0]
    if y.dtype not in dtypes.FLOATS or y.dtype == "float64" or not all(x.size for x in inputs):
        return None
    if op is PUT_ADD and inputs[1].shape[0] > (LONGEST_RUN if y.dtype == "float32" else 1):
        return _rows_added_in("float64" if inputs[1].shape[0] > LONGEST_RUN else "float32", *inputs)
    repeats = inputs[0].node if op is base.SUM and inputs[0].op is base.BROADCAST else None
    if repeats and (total := _sum_of_repeats(repeats, node.attrs["axes"])) is not None:
        return base.reshaped(total, y.dims)
    if op is base.SUM and math.prod(inputs[0].shape[axis] for axis in node.attrs["axes"]) > longest_sum:
        return base.reshaped(_sum_in_stages(inputs[0], node.attrs["axes"]), y.dims)
    if op in (MATMUL, LINEAR) and y.dtype == "float32":
        longest = LONGEST_RUN if min(y.shape[-2:]) <= _THIN else _LONGEST_PRODUCT
        return _product_in_blocks(*inputs) if inputs[0].shape[-1] > longest else None
    if op is CONV_FILTER and y.shape[:2] == (1, 1) and min(math.prod(y.shape[:3]), y.shape[3]) <= _THIN:
        is_long = math.prod(inputs[1].shape[:3]) > LONGEST_RUN
        return decomposed(node, inputs)[0] if is_long else None  # a thin product, in all but name
    long_total = op is CUMSUM and y.shape[node.attrs["axis"]] > longest_sum
    if long_total or (op is SUM_POOL and math.prod(node.attrs["window"]) > BLOCK and math.isfinite(longest_sum)):
        return base.cast(op(base.cast(inputs[0], "float64"), **node.attrs), y.dtype)
    return None
