"""New tensors: ranges, grids, identity matrices, triangles and diagonals."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from nnwrap.core import dtypes, settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Size, Tensor, nested
from nnwrap.graph.dims import larger, product, smaller
from nnwrap.ops import base, shapes
from nnwrap.ops.base import Operand, as_tensor, cast, reshaped
from nnwrap.ops.logic import equal, where
from nnwrap.ops.shapes import arange


def asarray(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor from a number, an array, a tensor, or nested lists of these."""
    if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in nested.leaves(x)):
        x = shapes.stack([asarray(item) if isinstance(item, list | tuple) else item for item in x])
    return as_tensor(x) if dtype is None else cast(as_tensor(x, dtypes.name_of(dtype)), dtype)


def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """The same as `cast`."""
    return cast(x, dtype)


def result_type(*operands: Operand) -> str:
    """The name of the dtype that an op on these tensors, numbers or dtypes gives."""
    is_dtype = [isinstance(x, str | type) or hasattr(x, "kind") for x in operands]
    values = [base.zeros((), x) if typed else x for x, typed in zip(operands, is_dtype, strict=True)]
    return base.promoted(*values)[0].dtype


def empty(shape: base.Shape, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor whose values do not matter. They are zeros."""
    return base.zeros(shape, dtype)


def empty_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`empty` with the shape and dtype of `x`."""
    return base.zeros_like(x, dtype)


def full_like(x: Operand, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`fill_value` in the shape and dtype of `x`."""
    x = as_tensor(x)
    return base.full(x.dims, fill_value, dtype or x.dtype)


def linspace(
    start: Operand, stop: Operand, num: Size = 50, endpoint: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`. Ends that are tensors give the result its later axes."""
    [count] = base.sizes(num)
    own = base.floating(base.promoted(start, stop, 0.0)[0]).dtype
    first, last = base.aligned(cast(start, "float64"), cast(stop, "float64"))
    places = reshaped(arange(count), (count, *[1] * first.n_dim))
    intervals = larger(count - 1 if endpoint else count, 1)
    values = first + (last - first) / intervals * places
    values = where(equal(places, intervals), last, values)
    return cast(values if dtypes.name_of(dtype or own) in dtypes.FLOATS else values // 1, dtype or own)


def logspace(start: Operand, stop: Operand, num: Size = 50, endpoint: bool = True, base: float = 10.0) -> Tensor:
    """`base` to the power of each value of `linspace`."""
    return cast(base ** linspace(start, stop, num, endpoint, dtype="float64"), result_type(start, stop, 0.0))


def meshgrid(*vectors: Operand, indexing: str = "xy") -> list[Tensor]:
    """Each vector repeated over the grid of all. "xy" exchanges the first two axes, and "ij" does not."""
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"meshgrid's indexing must be 'xy' or 'ij', got {indexing!r}")
    flat, axes = [shapes.reshape(x, -1) for x in vectors], list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [flat[i].dims[0] for i in axes]
    lines = [reshaped(x, shapes.with_size((1,) * len(axes), axes[i], *x.dims)) for i, x in enumerate(flat)]
    return [base.broadcast_to(x, shape) for x in lines]


def _offsets(rows: Size, columns: Size | None) -> Tensor:
    """For each cell of a matrix, which diagonal it is on."""
    rows, columns = base.sizes([rows, rows if columns is None else columns])
    return arange(columns) - shapes.expand_dims(arange(rows), 1)


def eye(n_rows: Size, n_columns: Size | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> Tensor:
    """A matrix with ones on the diagonal that is `k` above the main one."""
    return cast(equal(_offsets(n_rows, n_columns), k), dtype or settings.get_dtype())


def tri(n_rows: Size, n_columns: Size | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> Tensor:
    """A matrix with ones on and below the diagonal that is `k` above the main one."""
    return cast(_offsets(n_rows, n_columns) <= k, dtype or settings.get_dtype())


def matrices(x: Operand, what: str) -> Tensor:
    """`x`, which must have two axes or more."""
    tensor = as_tensor(x)
    if tensor.n_dim < 2:
        raise ShapeError(f"{what} needs a matrix or a stack of them, got shape {tensor.shape}")
    return tensor


def tril(x: Operand, k: Operand = 0) -> Tensor:
    """Matrices with zeros above the diagonal `k`."""
    x = matrices(x, "tril")
    return where(_offsets(*x.dims[-2:]) <= k, x, False)


def triu(x: Operand, k: Operand = 0) -> Tensor:
    """Matrices with zeros below the diagonal `k`."""
    x = matrices(x, "triu")
    return where(_offsets(*x.dims[-2:]) >= k, x, False)


def to_end(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with these axes last, in this order."""
    last = [base.one_axis(axis, x.n_dim) for axis in axes]
    return shapes.transpose(x, [*(i for i in range(x.n_dim) if i not in last), *last])


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The values at (i, i + offset) along two axes, as a new last axis."""
    x, offset = to_end(matrices(x, "diagonal"), (axis1, axis2)), base.whole(offset, "offset")
    *batch, rows, columns = x.dims
    count = larger(smaller(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = smaller(offset if offset >= 0 else -offset * columns, rows * columns)
    flat = reshaped(x, (*batch, rows * columns))
    if isinstance(columns, int):
        return shapes.sliced(flat, (*[0] * len(batch), start), (*batch, count), (*[1] * len(batch), columns + 1))
    return flat[..., arange(count) * (columns + 1) + start]


def trace(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of `diagonal`."""
    values = diagonal(x, offset, axis1, axis2)
    return base.summed(values, (values.n_dim - 1,))


def diag_embed(x: Operand, offset: int = 0) -> Tensor:
    """Square matrices with the last axis of `x` on the diagonal `offset`, and zeros elsewhere."""
    x, offset = as_tensor(x), base.whole(offset, "offset")
    columns = shapes.pad_axis(x, base.one_axis(-1, x.n_dim), max(offset, 0), max(-offset, 0))
    return where(equal(_offsets(columns.dims[-1], None), offset), shapes.expand_dims(columns, -2), False)


def diag(x: Operand, k: int = 0) -> Tensor:
    """The diagonal `k` of a matrix, or the matrix that has a vector there."""
    x = as_tensor(x)
    if x.n_dim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, got shape {x.shape}. Use diagonal or diag_embed.")
    return diagonal(x, k) if x.n_dim == 2 else diag_embed(x, k)


def diagflat(x: Operand, k: int = 0) -> Tensor:
    """The matrix that has all the values of `x` on its diagonal `k`."""
    x = as_tensor(x)
    return diag_embed(reshaped(x, [product(x.dims)]), k)
