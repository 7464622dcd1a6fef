"""Constants, casts and broadcasts: the one place where operands are brought to a common dtype and shape."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core import dtypes, settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Dims, Op, Size, Spec, Tensor, nested
from nnwrap.graph.axes import Mixed, Signature, first_input, reduction
from nnwrap.graph.dims import product, unify

Operand = Any  # a Tensor, number, array, unknown size or random source
Axes = int | Sequence[int] | None
Shape = Sequence[Any]


class Source:
    """An operand that takes its shape and dtype from the tensor it meets."""

    def like(self, tensor: Tensor) -> Tensor:
        """Its value beside `tensor`."""
        raise NotImplementedError


def same_spec(x: Tensor, *_: Tensor, **__: object) -> Spec:
    """The shape rule of an op whose output is like its first input."""
    return x.spec


def no_gradient(g: Tensor, y: Tensor, *inputs: Tensor, **_: object) -> list[None]:
    """The gradient rule of an op through which none flows."""
    return [None] * len(inputs)


def same_attrs(op: Op, *inputs: Tensor, **attrs: object) -> Sequence[Tensor]:
    """The `batched` rule of an op that takes any leading axes as they come."""
    return op.apply(*inputs, **attrs)


def later_axes(op: Op, *inputs: Tensor, **attrs: Any) -> Sequence[Tensor]:
    """The `batched` rule of an op that works along its attr `axis` or `axes`."""
    moved = {"axis": attrs["axis"] + 1} if "axis" in attrs else {"axes": tuple(i + 1 for i in attrs["axes"])}
    return op.apply(*inputs, **attrs | moved)


def reduced_spec(x: Tensor, axes: tuple[int, ...], keep: bool) -> Spec:
    """The shape rule of a reduction."""
    return tuple(1 if i in axes else n for i, n in enumerate(x.dims) if keep or i not in axes), x.dtype


def spread(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A reduction's result, repeated back to the shape of its input `x`."""
    return broadcast_to(reshaped(g, reduced_spec(x, axes, True)[0]) if g.dims else g, x.dims)


def _broadcast_spec(x: Tensor, shape: Dims, axes: tuple[int, ...]) -> Spec:
    own = (1,) * (len(sizes(shape)) - x.n_dim) + x.dims  # a size such as n - 2 may turn out negative at the call
    try:
        return unify(shape, tuple(shape[i] if i in axes else n for i, n in enumerate(own))), x.dtype
    except ShapeError:
        raise ShapeError(f"shape {x.dims} does not fit {shape}") from None


def _reshape_spec(x: Tensor, shape: Dims) -> Spec:
    before, after = product(x.dims), product(shape)
    if isinstance(before, int) and isinstance(after, int) and before != after:
        raise ShapeError(f"shape {x.dims} has {before} values, but {shape} has {after}")
    return shape, x.dtype


def _reshape_axes(x: Tensor, shape: Dims) -> Signature:
    """An axis is kept if the other shape has one of its size, with as many values after it."""
    sides = [[(size, product(dims[i + 1 :])) for i, size in enumerate(dims)] for dims in (x.dims, shape)]
    names = {place: axis for axis, place in enumerate(sides[0]) if place in sides[1]}
    before, after = ([names.get(place, Mixed()) for place in side] for side in sides)
    return Signature([before], [after], reshapes=True)


def _batched_broadcast(op: Op, x: Tensor, shape: Dims, axes: tuple[int, ...]) -> list[Tensor]:
    return [broadcast_to(reshaped(x, (x.dims[0], *[1] * (len(shape) + 1 - x.n_dim), *x.dims[1:])), (x.dims[0], *shape))]


def _broadcast_axes(x: Tensor, shape: Dims, axes: tuple[int, ...]) -> Signature:
    own = range(len(shape) - x.n_dim, len(shape))
    return Signature([[Mixed(axis) if axis in axes else axis for axis in own]], [range(len(shape))])


CONSTANT = Op(
    "constant",
    lambda value: (value.shape, dtypes.name_of(value.dtype)),
    no_gradient,
    axes=lambda value: Signature([], [[Mixed()] * value.ndim]),
)
SIZE = Op("size", lambda size: ((), "int64"), no_gradient, axes=lambda size: Signature([], [[]], sizes=(size,)))
IDENTITY = Op("identity", same_spec, lambda g, y, x: [g], axes=first_input)
STOP_GRADIENT = Op("stop_gradient", same_spec, no_gradient, axes=first_input)
CAST = Op("cast", lambda x, dtype: (x.dims, dtype), lambda g, y, x, dtype: [cast(g, x.dtype)], axes=first_input)
RESHAPE = Op(
    "reshape",
    _reshape_spec,
    lambda g, y, x, shape: [reshaped(g, x.dims)],
    axes=_reshape_axes,
    batched=lambda op, x, shape: [reshaped(x, (x.dims[0], *shape))],
    view=True,
)
SUM = Op(
    "reduce_sum",
    reduced_spec,
    lambda g, y, x, axes, keep: [spread(g, x, axes)],
    axes=partial(reduction, identity=0),
    batched=later_axes,
)
BROADCAST = Op(
    "broadcast",
    _broadcast_spec,
    lambda g, y, x, shape, axes: [reshaped(summed(g, axes, keep=x.n_dim == g.n_dim), x.dims)],
    axes=_broadcast_axes,
    batched=_batched_broadcast,
    view=True,
)


def named(x: Tensor, name: str | None) -> Tensor:
    """`x`, or with a name, a registered tensor of its own."""
    return x if name is None else IDENTITY(x).register(name)


def constant(value: object, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """A fixed value. Without `dtype`, floats take the default dtype and Python integers are int64."""
    if isinstance(value, Tensor):
        raise ShapeError(f"a constant is made of numbers, got {value}. To hold a tensor fixed, use ops.stop_gradient.")
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in nested.leaves(value)):
        raise ShapeError(
            "expected one tensor or an array of numbers, got tensors in a list or tuple. ops.asarray joins them; a "
            "Fourier transform's pair has .real, .imag and abs(pair)."
        )
    if dtype is None:
        try:
            found = np.asarray(value).dtype
        except ValueError as error:
            raise ShapeError(f"expected a tensor or an array of numbers: {error}") from None
        wide = found.name not in dtypes.ALL
        dtype = settings.get_dtype() if found == np.float64 else "int64" if wide else found
    array = np.array(dtypes.convert(value, dtypes.name_of(dtype)), order="C")
    array.flags.writeable = False
    return named(CONSTANT(value=array), name)


def as_tensor(x: Operand, dtype: str | None = None) -> Tensor:
    """`x` as a tensor. `dtype` applies only if it is not one already."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Source):
        raise ShapeError(f"{type(x).__name__} takes its shape from a tensor beside it, and there is none")
    return cast(SIZE(size=x), dtype or "int64") if isinstance(x, Dim) else constant(x, dtype)


def cast(x: Operand, dtype: DTypeLike, name: str | None = None) -> Tensor:
    """Convert to another dtype. Floats become integers by dropping the fraction; they saturate, and NaN is 0."""
    dtype = dtypes.name_of(dtype)
    if not isinstance(x, Tensor):  # not by way of the default float dtype, which may be narrower
        x = as_tensor(x, "float64" if _own_dtype(x) in dtypes.FLOATS else None)
    return named(x if x.dtype == dtype else CAST(x, dtype=dtype), name)


def floating(x: Operand) -> Tensor:
    """`x` as a float tensor; integers take the default float dtype."""
    tensor = as_tensor(x)
    return tensor if tensor.dtype in dtypes.FLOATS else cast(tensor, settings.get_dtype())


def widened(function: Callable[[Tensor], Tensor], x: Operand) -> Tensor:
    """A float function of `x`, computed in at least float32 and rounded once."""
    tensor = floating(x)
    return cast(function(cast(tensor, dtypes.accumulator(tensor.dtype))), tensor.dtype)


def _rank(dtype: str) -> int:
    return (dtype != "bool") + (dtype in dtypes.FLOATS)


def _own_dtype(x: Operand) -> str:
    return settings.get_dtype() if isinstance(x, float | Source) else as_tensor(x).dtype


def promoted(*operands: Operand, least: str = "bool") -> list[Tensor]:
    """Operands as tensors of one dtype, which is at least of the kind of `least`.

    What is not a tensor never widens one: it only raises bool to integer, or either to float.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    dtype = "bool"
    for tensor in tensors:
        dtype = dtypes.promote(dtype, tensor.dtype)
    if dtype not in dtypes.FLOATS:
        others = [_own_dtype(x) for x in operands if not isinstance(x, Tensor)]
        dtype = max(dtype, *others, least, key=_rank)
    if tensors:
        operands = tuple(x.like(cast(tensors[0], dtype)) if isinstance(x, Source) else x for x in operands)
    if dtype in dtypes.FLOATS:  # a Python integer may round, as it does in Python's own arithmetic
        operands = tuple(float(x) if isinstance(x, int) else x for x in operands)
    return [cast(as_tensor(x, dtype), dtype) for x in operands]


def joint_shape(*shapes: Dims) -> Dims:
    """The shape that all broadcast to. Only a size known to be 1 stretches."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    try:
        return tuple(unify(*([(n,) for n in column if n != 1] or [(1,)]))[0] for column in columns)
    except ShapeError:
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def _seems_one(size: Size) -> bool:
    """Whether an unknown size is 1 unless an input is too short, as that of `x[:, :1]` is."""
    if not isinstance(size, Dim) or size.symbol:
        return False
    values = [size.evaluate(lambda _, n=n: n) for n in (1, 2, 3, 5, 8, 2**20, 2**20 + 1)]  # type: ignore[misc]
    return bool(max(values) == values[-2] == values[-1] == 1)


def _stretchable(x: Tensor, others: Sequence[Tensor]) -> Tensor:
    """`x` with such a size as a plain 1 where the others differ. The reshape checks that at the call."""
    dims = list(x.dims)
    for axis, size in enumerate(x.dims, -x.n_dim):
        differs = any(other.n_dim >= -axis and other.dims[axis] not in (1, size) for other in others)
        if differs and _seems_one(size):
            dims[axis] = 1
    return reshaped(x, dims)


def aligned(*tensors: Tensor) -> list[Tensor]:
    """Tensors broadcast to one shape."""
    if all(x.dims == tensors[0].dims for x in tensors):
        return list(tensors)
    tensors = tuple(_stretchable(x, tensors) for x in tensors)
    shape = joint_shape(*(x.dims for x in tensors))
    return [broadcast_to(x, shape) if x.n_dim < len(shape) or 1 in x.dims else x for x in tensors]


def sizes(shape: Shape | Size) -> Dims:
    """A shape as a tuple of ints and unknown sizes."""
    items = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
    if not all(isinstance(n, Dim) or (hasattr(n, "__index__") and n >= 0) for n in items):
        hint = " For an unknown size, use x.dims[i]." if any(isinstance(n, Tensor | None) for n in items) else ""
        raise ShapeError(f"sizes must be whole numbers of at least 0, got {shape}.{hint}")
    return tuple(n if isinstance(n, Dim) else int(n) for n in items)


def whole(value: Any, what: str, least: int | None = None) -> int:
    """An argument that must be a whole number."""
    if not hasattr(value, "__index__") or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ShapeError(f"{what} must be a whole number{bound}, got {value!r}")
    return operator.index(value)


def one_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= whole(axis, "axis") < rank:
        raise ShapeError(f"there is no axis {axis} among {rank} axes")
    return int(axis) % rank


def many_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    """Axes counted from the front and sorted. None is all of them."""
    given = range(rank) if axis is None else axis if isinstance(axis, Sequence | np.ndarray) else [axis]
    axes = sorted(one_axis(each, rank) for each in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"the axes {axis} repeat")
    return tuple(axes)


def broadcast_to(x: Operand, shape: Shape, name: str | None = None) -> Tensor:
    """Repeat `x` along new leading axes, and along its axes of size 1."""
    x, shape = as_tensor(x), sizes(shape)
    extra = len(shape) - x.n_dim
    if extra < 0:
        raise ShapeError(f"shape {x.dims} does not fit {shape}")
    axes = tuple(i for i, n in enumerate(shape) if i < extra or (x.dims[i - extra] == 1 and n != 1))
    return named(x if x.dims == shape else BROADCAST(x, shape=shape, axes=axes), name)


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """A reshape whose sizes are all given."""
    return x if x.dims == tuple(shape) else RESHAPE(x, shape=tuple(shape))


def with_trailing_axes(x: Tensor, like: Tensor) -> Tensor:
    """`x` with axes of size 1 appended up to the rank of `like`, so that their leading axes meet in a broadcast."""
    return reshaped(x, x.dims + (1,) * (like.n_dim - x.n_dim))


def summed(x: Tensor, axes: tuple[int, ...], keep: bool = False) -> Tensor:
    """A sum that neither overflows small integers nor loses half-precision terms."""
    total = cast(x, dtypes.accumulator(x.dtype))
    total = SUM(total, axes=axes, keep=keep) if axes else total
    return cast(total, x.dtype) if x.dtype in dtypes.FLOATS else total


def full(shape: Shape, value: Operand, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """A tensor filled with `value`."""
    wanted = None if dtype is None else dtypes.name_of(dtype)
    fill = as_tensor(value, wanted)
    return broadcast_to(cast(fill, wanted or fill.dtype), shape, name)


def zeros(shape: Shape, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0.0, dtype, name)


def ones(shape: Shape, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1.0, dtype, name)


def zeros_like(x: Operand, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Zeros with the shape and dtype of `x`."""
    x = as_tensor(x)
    return zeros(x.dims, dtype or x.dtype, name)


def or_zeros(gradients: Sequence[Tensor | None], likes: Sequence[Tensor]) -> list[Tensor]:
    """The gradients, with zeros like its counterpart in `likes` for each that is None."""
    return [zeros_like(like) if g is None else g for g, like in zip(gradients, likes, strict=True)]


def ones_like(x: Operand, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Ones with the shape and dtype of `x`."""
    x = as_tensor(x)
    return ones(x.dims, dtype or x.dtype, name)


def size(x: Operand, axis: int | None = None, name: str | None = None) -> Tensor:
    """The size of one axis, or the number of elements, as an int64 tensor."""
    x = as_tensor(x)
    return named(as_tensor(product(x.dims) if axis is None else x.dims[one_axis(axis, x.n_dim)]), name)


def identity(x: Operand, name: str | None = None) -> Tensor:
    """The same value as a tensor of its own."""
    return named(IDENTITY(as_tensor(x)), name)


def stop_gradient(x: Operand, name: str | None = None) -> Tensor:
    """The same value, through which no gradient flows."""
    return named(STOP_GRADIENT(as_tensor(x)), name)
