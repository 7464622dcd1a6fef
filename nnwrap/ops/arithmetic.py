"""Elementwise arithmetic. Operands broadcast as in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from nnwrap.core import dtypes, settings
from nnwrap.graph import Dim, Op, Tensor
from nnwrap.ops.base import (
    Operand,
    aligned,
    as_tensor,
    cast,
    floating,
    named,
    no_gradient,
    promoted,
    stop_gradient,
    widened,
)
from nnwrap.ops.checks import checked
from nnwrap.ops.logic import equal, joint_spec, not_equal, where

GradientRule = Callable[..., Sequence[Tensor | None]]


class Unary(Protocol):
    """An op of one operand."""

    def __call__(self, x: Operand, name: str | None = None) -> Tensor:
        """The result for each element of `x`. With a `name`, `get_tensor` finds it."""


def elementwise(name: str, gradient: GradientRule | None, decompose: Callable[..., Tensor] | None = None) -> Op:
    """Declare an op whose inputs and output share one shape and dtype."""
    return Op(name, joint_spec, gradient, decompose, elementwise=True)


def float_function(
    typename: str, doc: str, gradient: Callable[..., Tensor | None], decompose: Callable[..., Tensor] | None = None
) -> Unary:
    """Declare an op on one float operand, and return its public function."""
    op = elementwise(typename, lambda g, y, x: [gradient(g, y, x)], decompose)

    def function(x: Operand, name: str | None = None) -> Tensor:
        return named(op(floating(x)), name)

    function.__name__, function.__qualname__, function.__doc__ = typename, typename, doc
    return function


def _numbers(*operands: Operand) -> list[Tensor]:
    return aligned(*promoted(*operands, least="int32"))


def floats(*operands: Operand) -> list[Tensor]:
    """Operands in one float dtype and one shape."""
    return aligned(*promoted(*operands, least=settings.get_dtype()))


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return where(wins, g, where(ties, g * 0.5, 0))


def _power_gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    # The guards keep 0 ** 0 and 0 ** b from giving NaN.
    return [g * b * a ** where(equal(b, 0), 1, b - 1), g * y * log(where(equal(a, 0), 1, a))]


ADD = elementwise("add", lambda g, y, a, b: [g, g])
SUBTRACT = elementwise("subtract", lambda g, y, a, b: [g, -g])
MULTIPLY = elementwise("multiply", lambda g, y, a, b: [g * b, g * a])
DIVIDE = elementwise("divide", lambda g, y, a, b: [g / b, -g * y / b])
FLOOR_DIVIDE = elementwise("floor_divide", no_gradient)  # integers only
MODULO = elementwise("modulo", lambda g, y, a, b: [g, -g * (a // b)])
POWER = elementwise("power", _power_gradient)
MAXIMUM = elementwise("maximum", lambda g, y, a, b: [_share(g, w, equal(a, b)) for w in (a > b, b > a)])
MINIMUM = elementwise("minimum", lambda g, y, a, b: [_share(g, w, equal(a, b)) for w in (a < b, b < a)])
NEGATIVE = elementwise("negative", lambda g, y, x: [-g])
ABS = elementwise("abs", lambda g, y, x: [g * sign(x)])

sqrt = float_function("sqrt", "The square root.", lambda g, y, x: g * 0.5 / y)
exp = float_function("exp", "e to the power of `x`.", lambda g, y, x: g * y)
expm1 = float_function("expm1", "exp(x) - 1, accurate near 0.", lambda g, y, x: g * exp(x))
log = float_function("log", "The natural logarithm.", lambda g, y, x: g / x)
log1p = float_function("log1p", "log(1 + x), accurate near 0.", lambda g, y, x: g / (1 + x))
sin = float_function("sin", "The sine.", lambda g, y, x: g * cos(x))
cos: Unary = float_function("cos", "The cosine.", lambda g, y, x: -g * sin(x))
TANH_GRADIENT = elementwise("tanh_gradient", None, lambda g, y: g * (1 - y * y))
tanh = float_function("tanh", "The hyperbolic tangent.", lambda g, y, x: TANH_GRADIENT(g, y))
erf = float_function("erf", "The error function.", lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)))
floor = float_function("floor", "Round down, to a float.", lambda g, y, x: None)


def add(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a + b."""
    return named(ADD(*_numbers(a, b)), name)


def subtract(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a - b."""
    return named(SUBTRACT(*_numbers(a, b)), name)


def multiply(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a * b."""
    return named(MULTIPLY(*_numbers(a, b)), name)


def divide(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a / b. Integers become floats."""
    return named(DIVIDE(*floats(a, b)), name)


def divide_no_nan(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a / b, but 0 with a gradient of 0 where `b` is 0."""
    a, b = floats(a, b)
    zero = equal(b, 0)
    return where(zero, 0, a / where(zero, 1, b), name)


def _divisible(a: Operand, b: Operand) -> list[Tensor]:
    fixed = not isinstance(b, Tensor | Dim) and np.all(b)
    a, b = _numbers(a, b)
    if fixed or b.dtype in dtypes.FLOATS:
        return [a, b]
    ok = not_equal(b, 0)
    return [a, checked(where(ok, b, 1), ok, "integer division by zero")]


def _float_quotient(a: Tensor, b: Tensor) -> Tensor:
    # floor(a / b) would disagree with the remainder: 1 // 0.1 is 9. This is whole but for its rounding error.
    rest = a % b
    nearly = (a - rest) / b
    whole = floor(nearly) + (nearly - floor(nearly) > 0.5)
    return where(equal(b, 0), a / b, where(equal(abs(rest), math.inf), -1, whole))


def floor_divide(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a // b, rounded down as in Python. An integer divisor of 0 fails the run."""
    a, b = _divisible(a, b)
    if a.dtype in dtypes.FLOATS:
        return stop_gradient(widened(lambda a: _float_quotient(a, cast(b, a.dtype)), a), name)
    return named(FLOOR_DIVIDE(a, b), name)


def modulo(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a % b, with the sign of `b` as in Python. An integer divisor of 0 fails the run."""
    return named(MODULO(*_divisible(a, b)), name)


def power(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a ** b. Integers stay integers only when `b` is a Python int that is not negative."""
    if isinstance(b, int) and b >= 0 and (1 <= b <= 4 or as_tensor(a).dtype not in dtypes.FLOATS):
        [a] = _numbers(a)
        if b < 2:
            return named(a if b else a * 0 + 1, name)
        even = square(power(a, b // 2))
        return named(even * a if b % 2 else even, name)
    return named(POWER(*floats(a, b)), name)


def maximum(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """The larger of each pair. At a tie, each side gets half the gradient."""
    return named(MAXIMUM(*_numbers(a, b)), name)


def minimum(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """The smaller of each pair. At a tie, each side gets half the gradient."""
    return named(MINIMUM(*_numbers(a, b)), name)


def negative(x: Operand, name: str | None = None) -> Tensor:
    """-x."""
    return named(NEGATIVE(*_numbers(x)), name)


def abs(x: Operand, name: str | None = None) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    [x] = _numbers(x)
    return named(x if x.dtype == "uint8" else ABS(x), name)


def sign(x: Operand, name: str | None = None) -> Tensor:
    """-1, 0 or 1; 0 for NaN."""
    [x] = _numbers(x)
    return subtract(cast(x > 0, x.dtype), cast(x < 0, x.dtype), name)


def square(x: Operand, name: str | None = None) -> Tensor:
    """x * x."""
    return multiply(x, x, name)


def safe_log(x: Operand, name: str | None = None) -> Tensor:
    """log(x), with `x` raised to the smallest normal number of its dtype, so that 0 gives a finite result."""
    x = floating(x)
    tiny = float(np.finfo("float32" if x.dtype == "bfloat16" else x.dtype).tiny)
    return log(where(x < tiny, tiny, x), name)
