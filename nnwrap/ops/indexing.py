"""Reading values by position: gather, one-hot rows, sorting and `x[...]`."""

import math

from numpy.typing import DTypeLike

from nnwrap.core import dtypes, settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Dims, Op, Size, Spec, Tensor
from nnwrap.graph.axes import Labels, Mixed, Signature, along
from nnwrap.graph.dims import larger, product, smaller, unify
from nnwrap.ops import base, shapes
from nnwrap.ops.base import Operand, as_tensor, named, one_axis, reshaped
from nnwrap.ops.checks import checked_index
from nnwrap.ops.logic import equal, where
from nnwrap.ops.reductions import reversed_order
from nnwrap.ops.shapes import arange, expand_dims, move_axis, with_size


def _take_spec(x: Tensor, index: Tensor, axis: int) -> Spec:
    if x.dims[axis] == 0 and isinstance(product(index.dims), int) and 0 not in index.dims:
        raise ShapeError(f"there is nothing to take from the empty axis {axis} of shape {x.dims}")
    return with_size(x.dims, axis, *index.dims), x.dtype


def _take_gradient(g: Tensor, y: Tensor, x: Tensor, index: Tensor, axis: int) -> list[Tensor | None]:
    count = product(index.dims)
    rows = move_axis(reshaped(g, with_size(x.dims, axis, count)), axis, 0)
    return [move_axis(ROWS(reshaped(index, [count]), rows, size=x.dims[axis]), 0, axis), None]


def put_spec(x: Tensor, index: Tensor, rows: Tensor) -> Spec:
    """The shape rule of a write of one row of `x` for each index."""
    unify((*index.dims, *x.dims[1:]), rows.dims)
    return x.spec


def put_axes(x: Tensor, index: Tensor, rows: Tensor) -> Signature:
    """The axis signature of such a write."""
    rest, writes = range(1, x.n_dim), Mixed("writes")
    table: Labels = [Mixed(0, indexed_by=1), *rest]
    return Signature([table, [writes], [writes, *rest]], [table])


def _take_axes(x: Tensor, index: Tensor, axis: int) -> Signature:
    before, after, taken = range(axis), range(axis + 1, x.n_dim), [f"index {i}" for i in range(index.n_dim)]
    return Signature([[*before, Mixed(axis, indexed_by=1), *after], taken], [[*before, *taken, *after]])


def _offset(index: Tensor, size: Size) -> Tensor:
    """Each row's indices into its own table of that size, as indices into all the tables in turn."""
    return index + reshaped(arange(index.dims[0]) * size, (index.dims[0], *[1] * (index.n_dim - 1)))


def _merged(x: Tensor) -> Tensor:
    return reshaped(x, (x.dims[0] * x.dims[1], *x.dims[2:]))


def _batched_take(op: Op, x: Tensor, index: Tensor, axis: int) -> list[Tensor]:
    if x.node and x.op is base.BROADCAST and x.node.inputs[0].dims == x.dims[1:]:  # one table for all
        return [move_axis(TAKE(x.node.inputs[0], index, axis=axis), axis, 0)]
    y = TAKE(_merged(move_axis(x, axis + 1, 1)), _offset(index, x.dims[axis + 1]), axis=0)
    taken, before = range(1, index.n_dim), range(index.n_dim, index.n_dim + axis)
    return [shapes.transpose(y, [0, *before, *taken, *range(index.n_dim + axis, y.n_dim)])]


def batched_put(op: Op, x: Tensor, index: Tensor, rows: Tensor) -> list[Tensor]:
    """The `batched` rule of a write of rows."""
    return [reshaped(op(_merged(x), _merged(_offset(index, x.dims[1])), _merged(rows)), x.dims)]


# These trust their indices, which are int64 and in range.
TAKE = Op("take", _take_spec, _take_gradient, axes=_take_axes, batched=_batched_take)
PUT_ADD = Op(
    "put_add",
    put_spec,
    lambda g, y, x, index, rows: [g, None, TAKE(g, index, axis=0)],
    axes=put_axes,
    batched=batched_put,
    overwrites=lambda n: [0],
)
# A row gradient: `size` rows of zeros, with `rows` added at `index`. Optimizers look inside it.
ROWS = Op(
    "rows",
    lambda index, rows, size: ((size, *rows.dims[1:]), rows.dtype),
    lambda g, y, index, rows, size: [None, TAKE(g, index, axis=0)],
    lambda index, rows, size: PUT_ADD(base.zeros((size, *rows.dims[1:]), rows.dtype), index, rows),
)
# Stable, along the last axis.
ARGSORT = Op(
    "argsort",
    lambda x: (x.dims, "int64"),
    base.no_gradient,
    axes=lambda x: along([x.n_dim - 1], x, tail=math.nan),
    batched=base.same_attrs,
)


def gather(x: Operand, indices: Operand, axis: int = 0, name: str | None = None) -> Tensor:
    """The slices of `x` at `indices` along an axis. An index that is negative or too large fails the run."""
    x = as_tensor(x)
    axis = one_axis(axis, x.n_dim)
    return named(TAKE(x, checked_index(indices, x.dims[axis], "gather's index"), axis=axis), name)


def flat_index(x: Tensor, indices: Operand, what: str) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `indices` (..., k) addresses merged, and the indices into that one axis."""
    indices = as_tensor(indices)
    depth = indices.dims[-1] if indices.dims else None
    if not isinstance(depth, int) or not 1 <= depth <= x.n_dim:
        raise ShapeError(f"{what} into shape {x.dims} must have shape (..., 1 to {x.n_dim}), got {indices.dims}")
    flat = checked_index(indices[..., 0], x.dims[0], what)
    for axis in range(1, depth):
        flat = flat * x.dims[axis] + checked_index(indices[..., axis], x.dims[axis], what)
    return reshaped(x, (product(x.dims[:depth]), *x.dims[depth:])), flat


def gather_nd(x: Operand, indices: Operand, name: str | None = None) -> Tensor:
    """The slices of `x` whose leading coordinates are in the last axis of `indices`."""
    return named(TAKE(*flat_index(as_tensor(x), indices, "gather_nd's index"), axis=0), name)


def _pick(x: Tensor, index: Tensor) -> Tensor:
    *rows, width = x.dims
    starts = reshaped(arange(product(rows)) * width, (*rows, 1))
    return TAKE(reshaped(x, [product(x.dims)]), starts + index, axis=0)


def _pick_axes(x: Tensor, index: Tensor) -> Signature:
    """Its decomposition numbers all the rows, which hides that they are apart."""
    rows = range(x.n_dim - 1)
    return Signature([[*rows, Mixed(indexed_by=1)], [*rows, "picks"]], [[*rows, "picks"]])


# From each row (the last axis) of x, the values at the trusted positions in the same row of index.
PICK = Op(
    "pick",
    lambda x, i: ((*unify(x.dims[:-1], i.dims[:-1]), i.dims[-1]), x.dtype),
    decompose=_pick,
    axes=_pick_axes,
    batched=base.same_attrs,
)


def _picked(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return move_axis(PICK(move_axis(x, axis, -1), move_axis(index, axis, -1)), -1, axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1, name: str | None = None) -> Tensor:
    """Values chosen along an axis, as in NumPy. Indices without that axis take one value from each row."""
    x = as_tensor(x)
    axis = one_axis(axis, x.n_dim)
    index = checked_index(indices, x.dims[axis], "take_along_axis's index")
    if index.n_dim == x.n_dim - 1:
        return shapes.squeeze(_picked(x, expand_dims(index, axis), axis), axis, name)
    if index.n_dim != x.n_dim:
        raise ShapeError(f"indices of shape {index.dims} do not fit axis {axis} of shape {x.dims}")
    rest = base.joint_shape(with_size(x.dims, axis, 1), with_size(index.dims, axis, 1))
    x, index = (base.broadcast_to(each, with_size(rest, axis, each.dims[axis])) for each in (x, index))
    return named(_picked(x, index, axis), name)


def hot(index: Tensor, size: Size) -> Tensor:
    """Bool rows that are true at each trusted index."""
    return equal(expand_dims(index, -1), arange(size))


def one_hot(
    var: Operand,
    n_classes: Size,
    dtype: DTypeLike | None = None,
    on_value: float = 1,
    off_value: float = 0,
    name: str | None = None,
) -> Tensor:
    """Rows along a new last axis, on at each index. -1 gives a row that is all off."""
    [size], dtype = base.sizes(n_classes), dtypes.name_of(dtype or settings.get_dtype())
    mask = hot(checked_index(var, size, "one_hot's index", ignore=-1), size)
    if not any(isinstance(value, Tensor) for value in (on_value, off_value)) and (on_value, off_value) == (1, 0):
        return base.cast(mask, dtype, name)
    return where(mask, as_tensor(on_value, dtype), as_tensor(off_value, dtype), name)


def argsort(x: Operand, axis: int = -1, descending: bool = False, name: str | None = None) -> Tensor:
    """The positions that sort an axis. Equal values keep their order, and NaN comes last."""
    [x] = base.promoted(x, least="int32")
    keys = move_axis(reversed_order(x) if descending else x, axis, -1)
    return move_axis(ARGSORT(keys), -1, axis, name)


def sort(x: Operand, axis: int = -1, descending: bool = False, name: str | None = None) -> Tensor:
    """The values in order along an axis."""
    x = as_tensor(x)
    return named(_picked(x, argsort(x, axis, descending), axis), name)


def top_k(x: Operand, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest values along the last axis, largest first, and their positions."""
    x = as_tensor(x)
    axis, k = one_axis(-1, x.n_dim), base.whole(k, "k", 0)
    if x.shape[axis] is not None and k > x.shape[axis]:
        raise ShapeError(f"top_k cannot take k={k} values from the last axis of shape {x.dims}")
    index = shapes.slice_axis(argsort(x, descending=True), axis, 0, k)
    return PICK(x, index), index


def _from_start(position: Size, size: Size) -> Size:
    """A position, counted from the end if it is negative. An unknown one may be either."""
    return position + size * smaller(larger(-position, 0), 1)


def _span(part: slice, size: Size) -> tuple[Size, Size, int]:
    """The lowest position that a slice takes, how many it takes, and its step."""
    step = 1 if part.step is None else base.whole(part.step, "a slice's step")
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: object, default: Size) -> Size:
        if bound is None:
            return default
        if isinstance(bound, Dim):
            return smaller(larger(_from_start(bound, size), low), high)
        bound = base.whole(bound, "a slice's bound (for a tensor, use gather)")
        return larger(size + bound, low) if bound < 0 else smaller(bound, high)

    if step > 0:
        start = clamped(part.start, low)
        return start, (larger(clamped(part.stop, high) - start, 0) + step - 1) // step, step
    start = clamped(part.start, high)
    count = (larger(start - clamped(part.stop, low), 0) - step - 1) // -step
    return start + larger(count - 1, 0) * step + (1 - smaller(count, 1)), count, step


def index(x: Tensor, key: object) -> Tensor:
    """x[key], with ints, slices, None, ... and integer tensors or lists, as in NumPy."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(part, bool) or getattr(part, "dtype", None) == "bool" for part in parts):
        raise ShapeError("a mask cannot index a tensor, since no shape may depend on data. Use ops.where.")
    picks = [i for i, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))]
    used = sum(part is not None and part is not ... for part in parts)
    gaps = [i for i, part in enumerate(parts) if part is ...]
    if used > x.n_dim or len(gaps) > 1:
        raise ShapeError(f"too many indices for shape {x.dims}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (x.n_dim - used)
    spans: list[tuple[Size, Size, int]] = []
    shape: Dims = ()
    lookups = []
    for part in parts:
        if part is None:
            shape += (1,)
            continue
        size = x.dims[len(spans)]
        if isinstance(part, Dim) or (hasattr(part, "__index__") and not getattr(part, "ndim", 0)):
            position = part if isinstance(part, Dim) else int(part)
            if isinstance(position, int) and isinstance(size, int) and not -size <= position < size:
                raise ShapeError(f"index {position} is outside axis {len(spans)} of shape {x.dims}")
            spans.append((_from_start(position, size), 1, 1))
            continue
        if not isinstance(part, slice):
            lookups.append((part, len(shape)))
        spans.append(_span(part, size) if isinstance(part, slice) else (0, size, 1))
        shape += (spans[-1][1],)
    starts, counts = (tuple(span[i] for span in spans) for i in range(2))
    x = shapes.sliced(x, starts, counts, tuple(abs(step) for _, _, step in spans))
    x = reshaped(shapes.flip(x, [axis for axis, span in enumerate(spans) if span[2] < 0]), shape)
    return _looked_up(x, lookups, together=picks[-1] - picks[0] < len(picks)) if lookups else x


def _looked_up(x: Tensor, lookups: list[tuple[Operand, int]], together: bool) -> Tensor:
    """`x` at the indices given for some axes, which broadcast.

    By NumPy's rule their axes stand where those axes stood, but first if a slice was between two indices or ints.
    """
    axes = [axis for _, axis in lookups]
    flat, *later = (checked_index(indices, x.dims[axis], "gather's index") for indices, axis in lookups)
    for indices, axis in zip(later, axes[1:], strict=True):
        flat = flat * x.dims[axis] + indices
    place, rest = axes[0] if together else 0, [axis for axis in range(x.n_dim) if axis not in axes]
    sizes = [x.dims[axis] for axis in rest]
    table = shapes.transpose(x, [*rest[:place], *axes, *rest[place:]])
    return TAKE(reshaped(table, [*sizes[:place], product(x.dims[i] for i in axes), *sizes[place:]]), flat, axis=place)


def rows_of(table: Tensor, index: Tensor) -> Tensor:
    """The rows of a weight at indices that have been checked. One that is held in factors is not worked out whole."""
    return table.factored.rows(index) if table.factored else TAKE(table, index, axis=0)
