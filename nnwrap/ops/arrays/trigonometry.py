"""Trigonometric and hyperbolic functions, and their inverses. All stand on `sin`, `cos`, `atan` and `exp`."""

import math

from nnwrap.graph import Tensor
from nnwrap.ops.arithmetic import cos, elementwise, exp, expm1, float_function, floats, log, log1p, sin, sqrt
from nnwrap.ops.arrays.elementwise import copysign, hypot, isinf, signbit
from nnwrap.ops.base import Operand, floating, widened
from nnwrap.ops.logic import equal, where

_SQUARE_FITS = 1e9  # beyond this, 1 + x * x is x * x in any dtype


tan = float_function(
    "tan", "The tangent.", lambda g, y, x: g * (1 + y * y), lambda x: widened(lambda x: sin(x) / cos(x), x)
)


def _cosine_of_arc(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    small = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size > _SQUARE_FITS, log(size) + math.log(2), small), x)


def _acosh(x: Tensor) -> Tensor:
    return where(x > _SQUARE_FITS, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


atan = float_function("atan", "The inverse tangent.", lambda g, y, x: g / (1 + x * x))
asin = float_function(
    "asin",
    "The inverse sine.",
    lambda g, y, x: g / _cosine_of_arc(x),
    lambda x: widened(lambda x: atan(x / _cosine_of_arc(x)), x),
)
acos = float_function(
    "acos",
    "The inverse cosine.",
    lambda g, y, x: -g / _cosine_of_arc(x),
    lambda x: widened(lambda x: 2 * atan(sqrt((1 - x) / (1 + x))), x),
)
asinh = float_function(
    "asinh", "The inverse hyperbolic sine.", lambda g, y, x: g / hypot(x, 1), lambda x: widened(_asinh, x)
)
acosh = float_function(
    "acosh",
    "The inverse hyperbolic cosine.",
    lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)),
    lambda x: widened(_acosh, x),
)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    slope = where(equal(y, 0) & equal(x, 0), 0, where(isinf(y) & isinf(x), 1, abs(y / x)))
    return copysign(where(signbit(x), math.pi - atan(slope), atan(slope)), y)


def _angle_gradient(g: Tensor, _: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
    radius = where(equal(y, 0) & equal(x, 0), 1, hypot(y, x))
    return [g * (x / radius / radius), g * (-y / radius / radius)]


_ATAN2 = elementwise("atan2", _angle_gradient, _angle)


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi. Its gradient at (0, 0) is 0."""
    return _ATAN2(*floats(y, x))


def sinh(x: Operand) -> Tensor:
    """The hyperbolic sine."""
    return widened(lambda x: expm1(x) * 0.5 - expm1(-x) * 0.5, x)


def cosh(x: Operand) -> Tensor:
    """The hyperbolic cosine."""
    return widened(lambda x: exp(x) * 0.5 + exp(-x) * 0.5, x)


def atanh(x: Operand) -> Tensor:
    """The inverse hyperbolic tangent."""
    return widened(lambda x: (log1p(x) - log1p(-x)) * 0.5, x)


def _sinc(x: Tensor) -> Tensor:
    near = abs(x) < 0.1  # where the quotient's derivatives would cancel
    angle, square = where(near, 1, x) * math.pi, (where(near, x, 0) * math.pi) ** 2
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110))))
    return where(near, series, sin(angle) / angle)


def sinc(x: Operand) -> Tensor:
    """sin(pi * x) / (pi * x), and 1 at 0."""
    return widened(_sinc, x)


def deg2rad(x: Operand) -> Tensor:
    """Degrees as radians."""
    return floating(x) * (math.pi / 180)


def rad2deg(x: Operand) -> Tensor:
    """Radians as degrees."""
    return floating(x) * (180 / math.pi)


def arcsin(x: Operand) -> Tensor:
    """The same as `asin`."""
    return asin(x)


def arccos(x: Operand) -> Tensor:
    """The same as `acos`."""
    return acos(x)


def arctan(x: Operand) -> Tensor:
    """The same as `atan`."""
    return atan(x)


def arctan2(y: Operand, x: Operand) -> Tensor:
    """The same as `atan2`."""
    return atan2(y, x)


def arcsinh(x: Operand) -> Tensor:
    """The same as `asinh`."""
    return asinh(x)


def arccosh(x: Operand) -> Tensor:
    """The same as `acosh`."""
    return acosh(x)


def arctanh(x: Operand) -> Tensor:
    """The same as `atanh`."""
    return atanh(x)
