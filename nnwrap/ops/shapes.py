"""Ops that move values without changing them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core import settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Dims, Op, Size, Spec, Tensor
from nnwrap.graph.axes import Mixed, Signature, along, numbered
from nnwrap.graph.dims import larger, product, unify
from nnwrap.ops import base
from nnwrap.ops.base import Axes, Operand, Shape, as_tensor, named, one_axis, reshaped

Padding = tuple[tuple[Size, Size], ...]


def with_size(dims: Dims, axis: int, *sizes: Size) -> Dims:
    """`dims` with one axis replaced by `sizes`."""
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def _slice_spec(x: Tensor, starts: Dims, sizes: Dims, steps: tuple[int, ...]) -> Spec:
    for have, start, size, step in zip(x.dims, starts, sizes, steps, strict=True):
        base.sizes(size)  # one such as n - 2 may turn out negative at the call
        known = isinstance(have, int) and isinstance(start, int) and isinstance(size, int)
        if known and size and not 0 <= start < have - (size - 1) * step:  # type: ignore[operator]
            raise ShapeError(f"position {start + (size - 1) * step} is outside an axis of size {have}")
    return sizes, x.dtype


def unslice(g: Tensor, shape: Dims, starts: Dims, steps: tuple[int, ...]) -> Tensor:
    """Zeros of `shape`, with `g` in the places that such a slice takes."""
    for axis, step in enumerate(steps):
        if step > 1:
            size = g.dims[axis]
            gaps = pad_axis(reshaped(g, with_size(g.dims, axis, size, 1)), axis + 1, 0, step - 1)
            g = reshaped(gaps, with_size(g.dims, axis, size * step))
            g = slice_axis(g, axis, 0, larger((size - 1) * step + 1, 0))
    return padded(g, tuple((a, n - a - m) for a, n, m in zip(starts, shape, g.dims, strict=True)))


def _pad_spec(x: Tensor, padding: Padding, value: object) -> Spec:
    # A margin such as 10 - n may turn out negative at the call.
    return tuple(n + sum(base.sizes(ends)) for n, ends in zip(x.dims, padding, strict=True)), x.dtype


def _concat_spec(*parts: Tensor, axis: int) -> Spec:
    if any(x.n_dim != parts[0].n_dim for x in parts):
        raise ShapeError(f"shapes {[x.dims for x in parts]} differ in their number of axes")
    try:
        rest = unify(*(with_size(x.dims, axis, 1) for x in parts))
    except ShapeError:
        raise ShapeError(f"shapes {[x.dims for x in parts]} may differ only on axis {axis}") from None
    return with_size(rest, axis, sum(x.dims[axis] for x in parts)), parts[0].dtype


def _split_spec(x: Tensor, sizes: Dims, axis: int) -> list[Spec]:
    total = sum(sizes)
    if isinstance(total, int) and isinstance(x.dims[axis], int) and total != x.dims[axis]:
        raise ShapeError(f"parts of sizes {list(sizes)} do not make up axis {axis} of shape {x.dims}")
    return [(with_size(x.dims, axis, size), x.dtype) for size in sizes]


def _split(x: Tensor, sizes: Dims, axis: int) -> list[Tensor]:
    parts: list[Tensor] = []
    start: Size = 0
    for size in sizes:
        parts.append(slice_axis(x, axis, start, size))
        start += size
    return parts


def _split_gradient(g: list[Tensor | None], y: list[Tensor], x: Tensor, sizes: Dims, axis: int) -> list[Tensor]:
    return [concat(base.or_zeros(g, y), axis)]


def _slice_axes(x: Tensor, starts: Dims, sizes: Dims, steps: tuple[int, ...]) -> Signature:
    cut = [i for i, size in enumerate(x.dims) if (starts[i], sizes[i], steps[i]) != (0, size, 1)]
    return along(cut, x, sizes=starts)


def _pad_axes(x: Tensor, padding: Padding, value: float) -> Signature:
    return along([i for i, ends in enumerate(padding) if ends != (0, 0)], x, sizes=tuple(ends[0] for ends in padding))


TRANSPOSE = Op(
    "transpose",
    lambda x, axes: (tuple(x.dims[i] for i in axes), x.dtype),
    lambda g, y, x, axes: [transpose(g, [axes.index(i) for i in range(len(axes))])],
    axes=lambda x, axes: Signature([numbered(x)], [axes]),
    batched=lambda op, x, axes: [transpose(x, [0, *(axis + 1 for axis in axes)])],
    view=True,
)
SLICE = Op(
    "slice",
    _slice_spec,
    lambda g, y, x, starts, sizes, steps: [unslice(g, x.dims, starts, steps)],
    axes=_slice_axes,
    batched=lambda op, x, starts, sizes, steps: [sliced(x, (0, *starts), (x.dims[0], *sizes), (1, *steps))],
    view=True,
)
PAD = Op(
    "pad",
    _pad_spec,
    lambda g, y, x, padding, value: [unpadded(g, padding, x.dims)],
    axes=_pad_axes,
    batched=lambda op, x, padding, value: [padded(x, ((0, 0), *padding), value)],
)
FLIP: Op = Op(
    "flip",
    base.same_spec,
    lambda g, y, x, axes: [FLIP(g, axes=axes)],
    axes=lambda x, axes: along(axes, x),
    batched=base.later_axes,
)
CONCAT = Op(
    "concat",
    _concat_spec,
    lambda g, y, *parts, axis: split(g, [x.dims[axis] for x in parts], axis),
    axes=lambda *parts, axis: along([axis], *parts),
    batched=base.later_axes,
)
SPLIT = Op("split", _split_spec, _split_gradient, _split, batched=base.later_axes)
ARANGE = Op(
    "arange", lambda size: ((size,), "int64"), base.no_gradient, axes=lambda size: Signature([], [[Mixed()]], tail=0)
)


def reshape(var: Operand, new_shape: Shape | Size, name: str | None = None) -> Tensor:
    """The same values in another shape. One size may be -1 or None; unknown ones come from `x.dims`."""
    x, new_shape = as_tensor(var), list(new_shape) if isinstance(new_shape, Sequence | np.ndarray) else [new_shape]
    free = [i for i, size in enumerate(new_shape) if size is None or (not isinstance(size, Tensor) and size == -1)]
    if len(free) > 1:
        raise ShapeError(f"only one size in {tuple(new_shape)} can be left open. Use x.dims for the others.")
    shape = base.sizes([1 if i in free else size for i, size in enumerate(new_shape)])
    if free:
        total, rest = product(x.dims), product(shape)
        if rest == 0 or (isinstance(total, int) and isinstance(rest, int) and total % rest):
            raise ShapeError(f"shape {x.dims} cannot be reshaped to {tuple(new_shape)}")
        shape = with_size(shape, free[0], total // rest)
    return named(reshaped(x, shape), name)


def expand_dims(x: Operand, axis: int, name: str | None = None) -> Tensor:
    """Insert an axis of size 1."""
    x = as_tensor(x)
    axis = one_axis(axis, x.n_dim + 1)
    return named(reshaped(x, (*x.dims[:axis], 1, *x.dims[axis:])), name)


def squeeze(x: Operand, axis: Axes = None, name: str | None = None) -> Tensor:
    """Remove some axes of size 1, or all that are known to have that size."""
    x = as_tensor(x)
    axes = base.many_axes([i for i, size in enumerate(x.dims) if size == 1] if axis is None else axis, x.n_dim)
    if any(x.shape[i] not in (1, None) for i in axes):
        raise ShapeError(f"only axes of size 1 can be squeezed, got axis {axis} of shape {x.dims}")
    return named(reshaped(x, base.reduced_spec(x, axes, False)[0]), name)


def transpose(x: Operand, axes: Sequence[int] | None = None, name: str | None = None) -> Tensor:
    """Reorder the axes; by default, reverse them."""
    x = as_tensor(x)
    same = tuple(range(x.n_dim))
    order = same[::-1] if axes is None else tuple(one_axis(axis, x.n_dim) for axis in axes)
    if tuple(sorted(order)) != same:
        raise ShapeError(f"{axes} is not an order of the {x.n_dim} axes of shape {x.dims}")
    return named(x if order == same else TRANSPOSE(x, axes=order), name)


def move_axis(x: Operand, source: int, destination: int, name: str | None = None) -> Tensor:
    """Move one axis, and keep the order of the rest."""
    x = as_tensor(x)
    order = list(range(x.n_dim))
    order.insert(one_axis(destination, x.n_dim), order.pop(one_axis(source, x.n_dim)))
    return transpose(x, order, name)


def flip(x: Operand, axis: Axes = None, name: str | None = None) -> Tensor:
    """Reverse the order of the values along some axes."""
    x = as_tensor(x)
    axes = base.many_axes(axis, x.n_dim)
    return named(FLIP(x, axes=axes) if axes else x, name)


def sliced(x: Tensor, starts: Dims, sizes: Dims, steps: tuple[int, ...]) -> Tensor:
    """A block of `x`, which must lie within it."""
    whole = sizes == x.dims and set(starts) <= {0} and set(steps) <= {1}
    return x if whole else SLICE(x, starts=starts, sizes=sizes, steps=steps)


def slice_axis(x: Tensor, axis: int, start: Size, size: Size) -> Tensor:
    """`size` positions along one axis."""
    return sliced(x, with_size((0,) * x.n_dim, axis, start), with_size(x.dims, axis, size), (1,) * x.n_dim)


def padded(x: Tensor, padding: Padding, value: object = 0) -> Tensor:
    """`x` with a pair of margins on every axis."""
    return x if all(pair == (0, 0) for pair in padding) else PAD(x, padding=padding, value=value)


def unpadded(x: Tensor, padding: Padding, shape: Dims) -> Tensor:
    """`x` without its margins."""
    return sliced(x, tuple(before for before, _ in padding), shape, (1,) * x.n_dim)


def pad_axis(x: Tensor, axis: int, before: Size, after: Size) -> Tensor:
    """`x` with zeros around one axis."""
    return padded(x, tuple((before, after) if i == axis else (0, 0) for i in range(x.n_dim)))


def margins_for(x: Tensor, padding: Sequence[Shape]) -> Padding:
    """A user's (before, after) pair for each axis of `x`, checked."""
    pairs: Any = tuple(base.sizes(pair) for pair in padding) if isinstance(padding, Iterable) else ()
    if [len(pair) for pair in pairs] != [2] * x.n_dim:
        raise ShapeError(f"pad needs a (before, after) pair for each axis of {x.dims}, got {padding}")
    return pairs  # type: ignore[no-any-return]


def _parts(tensors: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ShapeError(f"expected a list of tensors, got {tensors!r}")
    return base.promoted(*tensors)


def concat(tensors: Sequence[Operand], axis: int, name: str | None = None) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = _parts(tensors)
    axis = one_axis(axis, parts[0].n_dim)
    return named(CONCAT(*parts, axis=axis) if len(parts) > 1 else parts[0], name)


def stack(tensors: Sequence[Operand], axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concat([expand_dims(x, axis) for x in _parts(tensors)], axis, name)


def split(x: Operand, parts: int | Shape, axis: int = -1) -> list[Tensor]:
    """Cut an axis into that many equal parts, or into parts of the given sizes."""
    x = as_tensor(x)
    axis = one_axis(axis, x.n_dim)
    if not isinstance(parts, Sequence):
        if base.whole(parts, "parts", 1) > 10_000:
            raise ShapeError(f"cannot split into {parts} parts; the limit is 10000. Use reshape or scan.")
        parts = [x.dims[axis] // parts] * parts
    return list(SPLIT.apply(x, sizes=base.sizes(parts), axis=axis))


def tile(var: Operand, pattern: Shape, name: str | None = None) -> Tensor:
    """Repeat the whole of `var` along each axis, as `numpy.tile` does."""
    x, counts = as_tensor(var), base.sizes(pattern)
    pairs = list(zip((1,) * (x.n_dim - len(counts)) + counts, (1,) * (len(counts) - x.n_dim) + x.dims, strict=True))
    copies = base.broadcast_to(reshaped(x, [n for _, size in pairs for n in (1, size)]), sum(pairs, ()))
    return named(reshaped(copies, [count * size for count, size in pairs]), name)


def repeat(x: Operand, count: int | Dim, axis: int | None = None, name: str | None = None) -> Tensor:
    """Repeat each value `count` times along an axis, or with None along the flattened tensor."""
    x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
    axis = one_axis(axis, x.n_dim)
    copies = base.broadcast_to(expand_dims(x, axis + 1), with_size(x.dims, axis, x.dims[axis], count))
    return named(reshaped(copies, with_size(x.dims, axis, x.dims[axis] * count)), name)


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Evenly spaced values, as `range` gives. The bounds are numbers or unknown sizes, not tensors."""
    start, stop = (0, start) if stop is None else (start, stop)
    if any(isinstance(bound, Tensor) for bound in (start, stop, step)) or step == 0:
        raise ShapeError("arange needs numbers or x.dims[i] as bounds, and a step other than 0")
    inexact = any(isinstance(bound, float | np.floating) for bound in (start, stop, step))
    if inexact and any(isinstance(bound, Dim) for bound in (start, stop, step)):
        raise ShapeError("arange cannot mix unknown sizes with floats. Scale its result: arange(n) * 0.5.")
    count = -((start - stop) / step // 1 if inexact else (start - stop) // step)
    values = ARANGE(size=larger(count if isinstance(count, Dim) else int(count), 0))
    if (start, step) != (0, 1):
        values = base.cast(values, "float64" if inexact else "int64") * step + start
    return base.cast(values, dtype or (settings.get_dtype() if inexact else "int64"), name)
