"""Rounding, signs, logarithms and tests of each element."""

import math

import numpy as np

from nnwrap.core import dtypes
from nnwrap.graph import Tensor
from nnwrap.ops import arithmetic, base
from nnwrap.ops.activations import sigmoid, softplus
from nnwrap.ops.arithmetic import exp, float_function, floats, floor, log, log1p, maximum, minimum, sqrt
from nnwrap.ops.arrays.precision import comparable
from nnwrap.ops.base import Operand, as_tensor, cast, floating, stop_gradient, widened
from nnwrap.ops.logic import boolean, equal, is_finite, is_nan, not_equal, where


def positive(x: Operand) -> Tensor:
    """+x, which is `x`."""
    return as_tensor(x)


def reciprocal(x: Operand) -> Tensor:
    """1 / x."""
    return 1 / floating(x)


def rsqrt(x: Operand) -> Tensor:
    """1 / sqrt(x)."""
    return widened(lambda x: 1 / sqrt(x), x)


def cbrt(x: Operand) -> Tensor:
    """The cube root, of negative numbers too."""
    return widened(lambda x: arithmetic.sign(x) * abs(x) ** (1 / 3), x)


def pow(a: Operand, b: Operand) -> Tensor:
    """The same as `power`."""
    return arithmetic.power(a, b)


def remainder(a: Operand, b: Operand) -> Tensor:
    """The same as `modulo`: the result has the sign of `b`."""
    return arithmetic.modulo(a, b)


def fmod(a: Operand, b: Operand) -> Tensor:
    """The remainder of a / b with the sign of `a`, as in C."""
    a, b = base.promoted(a, b, least="int32")
    if a.dtype not in dtypes.FLOATS:  # the lowest integer has no magnitude in its dtype
        return where(not_equal(a % b, 0) & not_equal(a < 0, b < 0), a % b - b, a % b)
    rest = abs(a) % abs(b)
    return where(a < 0, -rest, where(equal(a, 0), a, rest))


def exp2(x: Operand) -> Tensor:
    """2 to the power of `x`."""
    return 2 ** floating(x)


def _logarithm(x: Tensor, radix: int) -> Tensor:
    """Whole powers of the radix give whole results, so that rounding them up or down is safe."""
    rough = log(cast(x, "float64")) / math.log(radix)
    if x.dtype != "float64":  # rounding to a narrower dtype sees to that
        return cast(rough, x.dtype)
    return where(equal(radix ** round(rough), x), round(rough), rough)


log2 = float_function(
    "log2", "The logarithm to base 2.", lambda g, y, x: g / x / math.log(2), lambda x: _logarithm(x, 2)
)
log10 = float_function(
    "log10", "The logarithm to base 10.", lambda g, y, x: g / x / math.log(10), lambda x: _logarithm(x, 10)
)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """a - b, but 0 for equal infinities."""
    return where(equal(a, b) & ~is_finite(a), 0, a - b)


_LOGADDEXP = arithmetic.elementwise(
    "logaddexp",
    lambda g, y, a, b: [g * sigmoid(_gap(a, b)), g * sigmoid(_gap(b, a))],
    lambda a, b: maximum(a, b) + log1p(exp(-abs(_gap(a, b)))),
)


def logaddexp(a: Operand, b: Operand) -> Tensor:
    """log(exp(a) + exp(b)), without overflow."""
    return _LOGADDEXP(*floats(a, b))


def logaddexp2(a: Operand, b: Operand) -> Tensor:
    """log2(2 ** a + 2 ** b), without overflow."""
    a, b = floats(a, b)
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


def ldexp(x: Operand, exponent: Operand) -> Tensor:
    """x * 2 ** exponent."""
    return cast(cast(x, "float64") * exp2(cast(exponent, "float64")), floating(x).dtype)


def log_sigmoid(x: Operand) -> Tensor:
    """log(sigmoid(x)), without underflow."""
    return -softplus(-floating(x))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = short / where(equal(long, 0), 1, long)
    return where(isinf(a) | isinf(b), math.inf, long * sqrt(1 + ratio * ratio))


_HYPOT = arithmetic.elementwise(
    "hypot", lambda g, y, a, b: [g * arithmetic.divide_no_nan(x, y) for x in (a, b)], _hypot
)


def hypot(a: Operand, b: Operand) -> Tensor:
    """sqrt(a * a + b * b), without overflow. Its gradient at (0, 0) is 0."""
    return _HYPOT(*floats(a, b))


def ceil(x: Operand) -> Tensor:
    """Round up. Integers stay as they are."""
    x = as_tensor(x)
    return -floor(-x) if x.dtype in dtypes.FLOATS else x


def trunc(x: Operand) -> Tensor:
    """Round towards zero. Integers stay as they are."""
    x = as_tensor(x)
    return where(x < 0, ceil(x), floor(x)) if x.dtype in dtypes.FLOATS else x


def _to_even(x: Tensor) -> Tensor:
    size = abs(x)
    low = floor(size)
    is_odd = not_equal(floor(low * 0.5) * 2, low)
    return copysign(low + ((size - low > 0.5) | (equal(size - low, 0.5) & is_odd)), x)


_nearest = arithmetic.elementwise("round", base.no_gradient, _to_even)


def round(x: Operand, decimals: int = 0) -> Tensor:
    """Round to that many decimal places. A half goes to the even neighbour."""
    x, scale = as_tensor(x), 10.0 ** abs(base.whole(decimals, "decimals"))
    if decimals < 0:
        return cast(_nearest(cast(x, "float64") / scale) * scale, x.dtype)
    if x.dtype not in dtypes.FLOATS:
        return as_tensor(x)
    return widened(lambda x: _nearest(x * scale) / scale if decimals else _nearest(x), x)


def _clip_gradient(g: Tensor, y: Tensor, x: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    inside, on_top = equal(y, x), equal(y, high)
    return [where(inside, g, 0), where(inside | on_top, 0, g), where(on_top & ~inside, g, 0)]


_CLIP = arithmetic.elementwise("clip", _clip_gradient, lambda x, low, high: minimum(maximum(x, low), high))


def clip(x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """Keep values between two bounds, either of which may be None. The gradient at a bound is 1."""
    y = as_tensor(x)
    if base.promoted(y, *(bound for bound in (min, max) if bound is not None))[0].dtype in dtypes.FLOATS:
        return _CLIP(*floats(y, -math.inf if min is None else min, math.inf if max is None else max))
    y = y if min is None else maximum(y, min)
    return y if max is None else minimum(y, max)


def signbit(x: Operand) -> Tensor:
    """Where `x` is negative or -0.0. NaN has no sign here."""
    tensor = as_tensor(x)
    return (tensor < 0) | (1 / tensor < 0) if tensor.dtype in dtypes.FLOATS else tensor < 0


def copysign(a: Operand, b: Operand) -> Tensor:
    """The magnitude of `a` with the sign of `b`."""
    a, b = floats(a, b)
    return arithmetic.abs(a) * where(signbit(b), base.constant(-1, a.dtype), 1)


def heaviside(x: Operand, at_zero: Operand) -> Tensor:
    """0 where `x` is negative, 1 where it is positive, and `at_zero` between."""
    x, at_zero = floats(x, at_zero)
    return where(is_nan(x), math.nan, where(equal(x, 0), at_zero, cast(x > 0, x.dtype)))


def nextafter(a: Operand, b: Operand) -> Tensor:
    """The float next to `a` in the direction of `b`. JAX and TensorFlow may flush a subnormal one to zero."""
    a, b = floats(a, b)
    limits = dtypes.float_limits(a.dtype)
    half_unit, largest, wide = float(limits.eps) / 2, float(limits.max), cast(a, "float64")
    # Just over half a unit in the last place rounds to the neighbour.
    step = maximum(abs(wide) * (half_unit * (1 + 2 * half_unit)), float(limits.smallest_subnormal))
    moved = where(is_finite(a), cast(wide + where(a < b, step, -step), a.dtype), arithmetic.sign(a) * largest)
    return stop_gradient(where(equal(a, b), b, where(is_nan(a) | is_nan(b), math.nan, moved)))


def fmax(a: Operand, b: Operand) -> Tensor:
    """`maximum`, which passes over NaN unless both are."""
    return maximum(where(is_nan(a), b, a), where(is_nan(b), a, b))


def fmin(a: Operand, b: Operand) -> Tensor:
    """`minimum`, which passes over NaN unless both are."""
    return minimum(where(is_nan(a), b, a), where(is_nan(b), a, b))


def nan_to_num(x: Operand, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with numbers in place of NaN and the infinities; for those, by default, the largest of its dtype."""
    x = as_tensor(x)
    if x.dtype not in dtypes.FLOATS:
        return as_tensor(x)
    largest = dtypes.largest(x.dtype)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return where(is_nan(x), nan, where(equal(x, np.inf), high, where(equal(x, -np.inf), low, x)))


def isnan(x: Operand) -> Tensor:
    """The same as `is_nan`."""
    return is_nan(x)


def isfinite(x: Operand) -> Tensor:
    """The same as `is_finite`."""
    return is_finite(x)


def isinf(x: Operand) -> Tensor:
    """Where `x` is infinite."""
    return ~is_finite(x) & ~is_nan(x)


def isposinf(x: Operand) -> Tensor:
    """Where `x` is +inf."""
    return equal(floating(x), math.inf)


def isneginf(x: Operand) -> Tensor:
    """Where `x` is -inf."""
    return equal(floating(x), -math.inf)


def isclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where |a - b| <= atol + rtol * |b|."""
    a, b, _ = comparable(a, b, 0.0)
    close: Tensor = equal(a, b) | (is_finite(b) & (abs(a - b) <= atol + rtol * abs(b)))
    return close | (is_nan(a) & is_nan(b)) if equal_nan else close


def logical_xor(a: Operand, b: Operand) -> Tensor:
    """Where just one of two bools is true."""
    return not_equal(boolean(a), boolean(b))
