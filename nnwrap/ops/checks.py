"""Conditions that a run must meet. When one fails, the run raises and changes no variable."""

import math
from collections.abc import Sequence

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Dim, Op, Size, Tensor
from nnwrap.graph.axes import first_input
from nnwrap.ops import logic
from nnwrap.ops.base import Operand, aligned, as_tensor, cast, constant, named, reshaped, same_attrs, same_spec, summed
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
CHECK_INDEX = Op("check_index", same_spec, decompose=_checked_index, batched=same_attrs)


def _joined(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same values in fewer tensors. A reduction costs more to start than a few thousand values do."""
    small = [reshaped(x, [x.size]) for x in tensors if x.size is not None and x.size <= SMALL_TENSOR]
    large = [x for x in tensors if x.size is None or x.size > SMALL_TENSOR]
    return large + [concat(small[i : i + 8], 0) for i in range(0, len(small), 8)]


def _in_range(factor: Tensor, *tensors: Tensor, by_norm: bool) -> Tensor:
    passed, factor = constant(True), logic.where(factor > 1, factor, 1)
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        wide = dtypes.accumulator(dtype)
        own = [cast(x, wide) for x in _joined([x for x in tensors if x.dtype == dtype])]
        if by_norm:
            squares = [summed(x * x, tuple(range(x.n_dim))) for x in own]
            bound = dtypes.largest(wide) / factor
            passed &= cast(sum(squares[1:], squares[0]), "float64") / bound < bound
        else:
            bound = cast(dtypes.largest(dtype) / factor, wide)
            for x in own:
                passed &= summed(cast(~(abs(x) < bound), "float32"), tuple(range(x.n_dim))) <= 0
    return passed


# (factor, tensors...) -> a bool. It is one op so that an eager backend can answer in one cheap call.
IN_RANGE = Op("in_range", lambda *_, by_norm: ((), "bool"), decompose=_in_range)


def in_range(*tensors: Tensor, factor: Operand = 1.0, by_norm: bool = False) -> Tensor:
    """A bool scalar: whether all values are finite, even times `factor`.

    `by_norm` asks that of their joint L2 norm, and that its square is finite too. That is stricter, and far faster.
    """
    return IN_RANGE(as_tensor(factor, "float64"), *tensors, by_norm=by_norm)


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
