"""The gamma and error functions. Their formulas, in float64, serve NumPy and ONNX, which have no kernels for them."""

import math
from collections.abc import Callable

from nnwrap.graph import Tensor
from nnwrap.ops.arithmetic import cos, erf, exp, float_function, floor, log, log1p, sin, sqrt
from nnwrap.ops.arrays.elementwise import copysign, isinf
from nnwrap.ops.base import Operand, cast, floating
from nnwrap.ops.logic import equal, is_nan, where

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4 and so on
_ASYMPTOTIC_FROM = 10  # where the series with those terms is exact in float64
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _in_float64(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: cast(function(cast(x, "float64")), x.dtype)


def _series(z: Tensor, coefficients: list[float]) -> Tensor:
    """The sum of coefficients[k] / z ** (2 * k)."""
    inverse, total = 1 / z / z, z * 0 + coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * inverse + coefficient
    return total


def _half_turns(x: Tensor) -> Tensor:
    """pi * x, less a whole number of pi, so that its sine is exact at the poles."""
    return (x - floor(x + 0.5)) * math.pi


def _lgamma(x: Tensor) -> Tensor:
    z = where(x < 0.5, 1 - x, x)
    is_small = z < _ASYMPTOTIC_FROM
    rising = math.prod([z + k for k in range(1, _ASYMPTOTIC_FROM)], start=z)
    z = where(is_small, z + _ASYMPTOTIC_FROM, z)
    tail = _series(z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    y = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + tail - log(where(is_small, rising, 1))
    y = where(x < 0.5, math.log(math.pi) - log(abs(sin(_half_turns(x)))) - y, y)
    return where(isinf(x), math.inf, where(equal(x, 1) | equal(x, 2), 0, y))


def _digamma(x: Tensor) -> Tensor:
    negative = x < 0
    z, angle = where(negative, 1 - x, x), _half_turns(where(negative, x, 0.5))
    steps = sum((1 / (z + k) for k in range(1, _ASYMPTOTIC_FROM)), 1 / z)
    z = z + _ASYMPTOTIC_FROM
    y = log(z) - 0.5 / z - _series(z, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]) / z / z - steps
    y = where(negative, y - math.pi * cos(angle) / sin(angle), y)
    return where(equal(x, math.inf), x, where(negative & equal(angle, 0), math.nan, y))


def digamma(x: Operand) -> Tensor:
    """The derivative of `lgamma`."""
    return _in_float64(_digamma)(floating(x))


def _erfc(x: Tensor) -> Tensor:
    """1 - erf(x), but from 2 on by Laplace's continued fraction, taken two terms at a time."""
    square = x * x
    denominator = square
    for k in range(28, 0, -1):
        denominator = square + (2 * k - 1.5) - k * (k - 0.5) / denominator
    return where((x < 2) | isinf(square), 1 - erf(x), exp(-square) * x / denominator * (_ERF_SLOPE / 2))


def _erfinv(x: Tensor) -> Tensor:
    """Winitzki's approximation, which is good to 2e-3, and then Halley's method."""
    size = abs(x)
    logarithm = (log1p(-size * size)) / 0.147
    middle = 2 / (math.pi * 0.147) + logarithm * (0.147 / 2)
    y = sqrt(sqrt(middle * middle - logarithm) - middle)
    for _ in range(3):
        step = where(size < 0.5, erf(y) - size, 1 - size - _erfc(y)) * exp(y * y) / _ERF_SLOPE
        y = y - step / (1 + y * step)
    return where(is_nan(x), x, copysign(where(equal(size, 1), math.inf, y), x))


lgamma = float_function(
    "lgamma", "The logarithm of the gamma function's magnitude.", lambda g, y, x: g * digamma(x), _in_float64(_lgamma)
)
erfc = float_function(
    "erfc", "1 - erf(x), accurate for large `x`.", lambda g, y, x: g * exp(-x * x) * -_ERF_SLOPE, _in_float64(_erfc)
)
erfinv = float_function(
    "erfinv", "The inverse of `erf`.", lambda g, y, x: g * exp(y * y) / _ERF_SLOPE, _in_float64(_erfinv)
)
