"""Moving, joining and cutting axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Dims, Size, Tensor
from nnwrap.graph.dims import larger, product
from nnwrap.ops import base, shapes
from nnwrap.ops.arithmetic import maximum, minimum
from nnwrap.ops.arrays.creation import matrices
from nnwrap.ops.base import Axes, Operand, as_tensor, named, one_axis, reshaped
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.logic import not_equal
from nnwrap.ops.shapes import arange, concat, slice_axis

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_MOST_DIFFERENCES = 100


def as_list(value: Any) -> list[Any]:
    """One value or a sequence of them, as a list."""
    return list(value) if isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim) else [value]


def ravel(x: Operand) -> Tensor:
    """All the values along one axis."""
    x = as_tensor(x)
    return reshaped(x, [product(x.dims)])


def flat_or_along(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and one of its axes. As in NumPy, None stands for the flattened tensor's."""
    x = as_tensor(x)
    return (ravel(x), 0) if axis is None else (x, one_axis(axis, x.n_dim))


def permute_dims(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """The same as `transpose`."""
    return shapes.transpose(x, axes)


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move one axis or several, and keep the order of the rest."""
    x = as_tensor(x)
    old, new = ([one_axis(axis, x.n_dim) for axis in as_list(side)] for side in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ShapeError(f"moveaxis needs one distinct destination for each source, got {source} and {destination}")
    moved, rest = dict(zip(new, old, strict=True)), (axis for axis in range(x.n_dim) if axis not in old)
    return shapes.transpose(x, [moved[place] if place in moved else next(rest) for place in range(x.n_dim)])


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor(x)
    a, b = one_axis(axis1, x.n_dim), one_axis(axis2, x.n_dim)
    return shapes.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.n_dim)])


def matrix_transpose(x: Operand) -> Tensor:
    """Exchange the last two axes."""
    return swapaxes(matrices(x, "matrix_transpose"), -1, -2)


def rot90(x: Operand, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """Turn by `k` quarters, from the first of two axes towards the second."""
    x = matrices(x, "rot90")
    for _ in range(base.whole(k, "k") % 4):
        x = swapaxes(shapes.flip(x, axes[1]), *axes)
    return x  # type: ignore[no-any-return]


def broadcast_shapes(*shapes: base.Shape) -> Dims:
    """The shape that all of these broadcast to."""
    return base.joint_shape((), *map(base.sizes, shapes))


def broadcast_arrays(*tensors: Operand) -> list[Tensor]:
    """The tensors, broadcast to one shape."""
    return base.aligned(*map(as_tensor, tensors))


def concatenate(tensors: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """`concat`, by default along the first axis. With None, the tensors are flattened first."""
    return concat([*map(ravel, tensors)], 0) if axis is None else concat(tensors, axis)


def append(x: Operand, values: Operand, axis: int | None = None) -> Tensor:
    """`values` after `x` along an axis. With None, both are flattened first."""
    return concatenate(base.promoted(x, values), axis)


def _at_least(x: Operand, rank: int) -> Tensor:
    x = as_tensor(x)
    return reshaped(x, (1,) * (rank - x.n_dim) + x.dims)


def vstack(tensors: Sequence[Operand]) -> Tensor:
    """Join along the first axis. A vector counts as a row."""
    return concat([_at_least(x, 2) for x in tensors], 0)


def hstack(tensors: Sequence[Operand]) -> Tensor:
    """Join along the second axis, or vectors along their only one."""
    parts = [_at_least(x, 1) for x in tensors]
    return concat(parts, int(any(x.n_dim > 1 for x in parts)))


def column_stack(tensors: Sequence[Operand]) -> Tensor:
    """Join along the second axis. A vector counts as a column."""
    return concat([x if x.n_dim > 1 else shapes.expand_dims(ravel(x), 1) for x in map(as_tensor, tensors)], 1)


def unstack(x: Operand, axis: int = 0) -> list[Tensor]:
    """The slices along an axis of known size."""
    x = as_tensor(x)
    if (count := x.shape[one_axis(axis, x.n_dim)]) is None:
        raise ShapeError(f"cannot unstack axis {axis} of {x}: its size is not known. Use ops.scan or ops.vmap.")
    return [shapes.squeeze(part, axis) for part in shapes.split(x, count, axis)] if count else []


def _rolled(x: Tensor, shift: Operand, axis: int) -> Tensor:
    size = x.dims[axis]
    if isinstance(shift, Tensor) and not shift.dims:
        return x[(*[slice(None)] * axis, (arange(size) - shift) % larger(size, 1))]
    moved = (shift if isinstance(shift, Dim) else base.whole(shift, "roll's shift")) % larger(size, 1)
    return concat([slice_axis(x, axis, size - moved, moved), slice_axis(x, axis, 0, size - moved)], axis)


def roll(x: Operand, shift: Operand, axis: Axes = None) -> Tensor:
    """Move values along axes; those that leave at one end enter at the other. A shift may be a scalar tensor."""
    x, shifts, axes = as_tensor(x), as_list(shift), as_list(axis)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.dims)
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise ShapeError(f"roll needs one shift for each axis, got {shift} and {axis}")
    for i in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        x = _rolled(x, shifts[i % len(shifts)], one_axis(axes[i % len(axes)], x.n_dim))
    return x  # type: ignore[no-any-return]


def diff(x: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Each value less the one before it along an axis, `n` times over. `prepend` and `append` extend `x` first."""
    x = as_tensor(x)
    axis = one_axis(axis, x.n_dim)
    if base.whole(n, "n", 0) > _MOST_DIFFERENCES:
        raise ShapeError(f"diff takes at most {_MOST_DIFFERENCES} differences, got {n}")
    parts = base.promoted(*(part for part in (prepend, x, append) if part is not None))
    y = concat(
        [part if part.dims else base.broadcast_to(part, shapes.with_size(x.dims, axis, 1)) for part in parts], axis
    )
    for _ in range(n):
        count = larger(y.dims[axis] - 1, 0)
        later, earlier = slice_axis(y, axis, y.dims[axis] - count, count), slice_axis(y, axis, 0, count)
        y = not_equal(later, earlier) if y.dtype == "bool" else later - earlier
    return y


def _source_of(places: Tensor, size: Size, mode: str) -> Tensor:
    """The positions inside an axis whose values stand at these positions outside it."""
    if mode == "edge":
        return minimum(maximum(places, 0), size - 1)
    if mode == "wrap":
        return places % larger(size, 1)
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    places = places % larger(period, 1)
    return minimum(places, period - places - int(mode == "symmetric"))


def _for_each_axis(padding: Any, rank: int) -> Any:
    ends = as_list(padding)
    if len(ends) in (1, 2) and all(hasattr(n, "__index__") and not np.ndim(n) for n in ends):
        return [(ends[0], ends[-1])] * rank
    return padding


def pad(
    x: Operand,
    padding: Sequence[base.Shape] | int,
    value: float | str = 0,
    name: str | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    """Surround `x`. `padding` is one number or one (before, after) pair for all axes, or a pair for each.

    The margins hold `value`, or by `mode`: the last value ("edge"), a mirror image without it ("reflect") or with it
    ("symmetric"), or the other end ("wrap"). As in NumPy, the mode may also stand third.
    """
    x = as_tensor(x)
    value, mode = (0, value) if isinstance(value, str) else (value, mode)
    if mode not in _PAD_MODES:
        raise ShapeError(f"pad's mode must be one of {', '.join(_PAD_MODES)}; got {mode!r}")
    pairs = shapes.margins_for(x, _for_each_axis(padding, x.n_dim))
    if mode == "constant":
        return named(shapes.padded(x, pairs, dtypes.convert(value, x.dtype).item()), name)
    for axis, (before, after) in enumerate(pairs):
        size = x.dims[axis]
        ends = [arange(-before, 0), arange(size, size + after)]
        left, right = (TAKE(x, _source_of(places, size, mode), axis=axis) for places in ends)
        x = concat([*[left] * (before != 0), x, *[right] * (after != 0)], axis)
    return named(x, name)
