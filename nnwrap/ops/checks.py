"""Conditions that a run must meet. When one fails, the run raises and changes no variable."""

import math

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Op, Size, Tensor
from nnwrap.graph.axes import first_input
from nnwrap.ops import logic
from nnwrap.ops.base import Operand, aligned, as_tensor, cast, constant, named, reshaped, same_spec, summed
from nnwrap.ops.shapes import concat

SMALL_TENSOR = 2**13  # values

# CHECK(x, ok, shown) is x. Its message may hold {value}, the first of `shown` that is not ok, and {last}. With the
# attr `optional`, a run that is not fed all that the check reads leaves it out. With `refuses_step`, its
# error is a NotFiniteError.
CHECK = Op("check", same_spec, lambda g, y, *_, **__: [g, None, None], axes=first_input)


def _checked_index(index: Tensor, size: Size, ignore: int | None, message: str, whole: bool = False) -> Tensor:
    ok = (index >= 0) & (index <= size - 1)
    ok = ok & logic.equal(index % 1, 0) if whole else ok
    ok = ok if ignore is None else ok | logic.equal(index, ignore)
    return CHECK(logic.where(ok, index, 0), ok, index, message=message, last=size - 1)


# Its result is safe to index with even in a failing run. On fed values it is done on the host instead. It takes
# floats too, and with `whole` refuses their fractions.
CHECK_INDEX = Op("check_index", same_spec, decompose=_checked_index)


def _in_range(factor: Tensor, *tensors: Tensor, limit: float) -> Tensor:
    outside = []
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        wide, own = dtypes.accumulator(dtype), [x for x in tensors if x.dtype == dtype]
        bound = dtypes.largest(dtype) / logic.where(factor > 1, factor, 1)
        bound = cast(logic.where(bound < limit, bound, limit), wide)
        # A reduction costs more to start than a few thousand values do, so the small tensors are joined.
        small = [reshaped(x, [x.size]) for x in own if x.size is not None and x.size <= SMALL_TENSOR]
        large = [x for x in own if x.size is None or x.size > SMALL_TENSOR]
        for x in large + [concat(small[i : i + 8], 0) for i in range(0, len(small), 8)]:
            outside.append(summed(cast(~(abs(cast(x, wide)) < bound), "float32"), tuple(range(x.n_dim))))
    return sum(outside[1:], outside[0]) <= 0


# (factor, tensors...) -> whether every value is smaller than `limit`, and is finite when it is multiplied by the
# factor, a float64 scalar. It is one op so that an eager backend can answer in one cheap call.
IN_RANGE = Op("in_range", lambda *_, limit: ((), "bool"), decompose=_in_range)


def in_range(*tensors: Tensor, limit: float = math.inf, factor: Operand = 1.0) -> Tensor:
    """A bool scalar: whether all values are finite, even times `factor`, and smaller in size than `limit`."""
    return IN_RANGE(as_tensor(factor, "float64"), *tensors, limit=limit)


def checked_index(index: Operand, size: Size, what: str, ignore: int | None = None) -> Tensor:
    """`index` as int64, checked to be below `size` and not negative, or else equal to `ignore`."""
    if isinstance(index, list) and not index:
        index = constant(index, "int64")
    index = as_tensor(index)
    if index.dtype not in dtypes.INTEGERS:
        raise ShapeError(f"{what} must be an integer, but its dtype is {index.dtype}")
    also = "" if ignore is None else f" (or {ignore})"
    message = f"{what} {{value}} is outside the range 0 to {{last}}{also}"
    return CHECK_INDEX(cast(index, "int64"), size=size, ignore=ignore, message=message)


def checked_fraction(x: Tensor, what: str) -> Tensor:
    """Floats, checked to be from 0 to 1 in the way that indices are."""
    return CHECK_INDEX(x, size=2, ignore=None, message=f"{what} {{value}} is outside the range 0 to 1")


def checked_weights(x: Tensor, what: str) -> Tensor:
    """Floats, checked not to be negative in the way that indices are."""
    return CHECK_INDEX(x, size=math.inf, ignore=None, message=f"{what} must not be negative, got {{value}}")


def checked(
    x: Tensor, ok: Tensor, message: str, shown: Tensor | None = None, last: int | Dim = 0, **attrs: object
) -> Tensor:
    """`x`, provided that all of `ok` is true."""
    return CHECK(x, *aligned(ok, ok if shown is None else shown), message=message, last=last, **attrs)


def checked_statistics(x: Tensor) -> Tensor:
    """What a layer has measured of a batch, provided that it is finite."""
    message = "the batch's statistics are not finite, so the step was refused. debug=True names the op at fault."
    return checked(x, in_range(x), message, refuses_step=True)


def check(x: Operand, condition: Operand, message: str = "an assertion failed", name: str | None = None) -> Tensor:
    """Pass `x` through, and fail any run that uses it unless all of `condition` is true."""
    return named(checked(as_tensor(x), logic.boolean(condition), message), name)


def check_numerics(x: Tensor, message: str = "check_numerics", name: str | None = None) -> Tensor:
    """Pass `x` through, and fail any run in which it holds NaN or infinity."""
    return named(checked(x, logic.is_finite(x), f"{message}: found {{value}}", x), name)
