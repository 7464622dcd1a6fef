"""Elementwise ONNX kernels for what ONNX lacks, leaves undefined, or its runtimes get wrong.

ONNX Runtime's Where turns -0.0 into 0.0 when it takes its first choice, so what may be -0.0 is always the second.
"""

import math

import numpy as np

from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.compiler.simplify import constant_value, is_zero, source
from nnwrap.core import dtypes
from nnwrap.graph import Node, Tensor
from nnwrap.ops.logic import LESS


def _less(g: Graph, a: Value | float, b: Value | float) -> Value:
    return g.op("Less", a, b, dtype="bool")


def _equal(g: Graph, a: Value | float, b: Value | float) -> Value:
    return g.op("Equal", a, b, dtype="bool")


def cast(g: Graph, node: Node, x: Value, dtype: str) -> Value:
    """A float saturates when it becomes an integer, and NaN is 0. Cast leaves both undefined."""
    if x.dtype not in dtypes.FLOATS or dtype not in dtypes.INTEGERS:
        return x.cast(dtype)
    x = x.cast(dtypes.accumulator(x.dtype))
    limits = np.iinfo(dtype)
    beyond = float(limits.max + 1)  # a power of two, which a float holds exactly
    inside = g.op("Where", _less(g, x, beyond), g.op("Max", x, limits.min), 0).cast(dtypes.promote(dtype, "int32"))
    return g.op("Where", g.op("LessOrEqual", beyond, x, dtype="bool"), limits.max, inside)


def _is_plain_number(x: Tensor) -> bool:
    """Whether it is one constant other than -0.0."""
    value = constant_value(x)
    return value is not None and value.size == 1 and (is_zero(x) or value.item() != 0)


def _says_positive(condition: Tensor, x: Tensor) -> bool:
    test = source(condition).node
    return test is not None and test.op is LESS and is_zero(test.inputs[0]) and test.inputs[1] is x


def where(g: Graph, node: Node, condition: Value, a: Value, b: Value) -> Value:
    """`a` where `condition` holds and else `b`, keeping the sign of a zero."""
    test, first, second = node.inputs
    if a.dtype not in dtypes.FLOATS or _is_plain_number(first) or _says_positive(test, first):
        return g.op("Where", condition, a, b)
    otherwise = g.op("Xor", condition, True)  # the runtime would fold a Not away, by swapping the choices back
    if _is_plain_number(second):
        return g.op("Where", otherwise, b, a)
    return g.op("Mul", g.op("Where", otherwise, 1, a), g.op("Where", condition, 1, b))


def _safe_divisor(g: Graph, b: Value) -> Value:
    """1 in place of -1, since dividing the lowest integer by -1 ends the process."""
    return g.op("Where", _equal(g, b, -1), 1, b)


def floor_divide(g: Graph, node: Node, a: Value, b: Value) -> Value:
    """`a // b` for integers, with no step that can overflow. Div rounds towards zero."""
    divisor = _safe_divisor(g, b)
    quotient = a / divisor
    too_high = _less(g, g.op("Sign", a - quotient * divisor) * g.op("Sign", divisor), 0)
    return g.op("Where", _equal(g, b, -1), g.op("Neg", a), quotient - too_high.cast(a.dtype))


def modulo(g: Graph, node: Node, a: Value, b: Value) -> Value:
    """`a % b`, with the sign of `b`."""
    if a.dtype not in dtypes.FLOATS:
        return g.op("Mod", a, _safe_divisor(g, b))
    remainder = g.op("Mod", a, b, fmod=1)  # it has the sign of a
    sign = g.op("Sign", b)
    remainder = g.op("Where", _less(g, remainder * sign, 0), remainder + b, remainder)
    return g.op("Abs", remainder) * sign  # so that a zero has b's sign too


def expm1(g: Graph, node: Node, x: Value) -> Value:
    """`exp(x) - 1`, accurate near 0."""
    half = g.op("Tanh", x * 0.5)
    return g.op("Where", _less(g, 0.5, g.op("Abs", x)), g.op("Exp", x) - 1, half * 2 / (1 - half))


def log1p(g: Graph, node: Node, x: Value) -> Value:
    """`log(1 + x)`, accurate near 0: `log(u) / (u - 1)` varies slowly, so the rounding of `u = 1 + x` cancels."""
    u = x + 1
    rough = g.op("Log", u)
    near = g.op("Where", _equal(g, u, 1), 1, rough / (u - 1)) * x
    return g.op("Where", _less(g, 0.5, g.op("Abs", x)), rough, near)


def erf(g: Graph, node: Node, x: Value) -> Value:
    """The error function. ONNX Runtime has none in float64, where Gauss-Legendre quadrature is good to 1e-14."""
    if x.dtype != "float64":
        return g.op("Erf", x)
    points, weights = np.polynomial.legendre.leggauss(32)
    heights = g.op("Exp", g.op("Unsqueeze", x * x, [-1]) * g.constant(-((points + 1) ** 2) / 4))
    area = x * g.op("ReduceSum", heights * g.constant(weights / math.sqrt(math.pi)), [-1], keepdims=0)
    return g.op("Where", _less(g, 6, g.op("Abs", x)), g.op("Sign", x), area)  # beyond 6 it is exactly -1 or 1


def atan(g: Graph, node: Node, x: Value) -> Value:
    """The inverse tangent. ONNX Runtime has none in float64, where the angle that float32 misses is added."""
    if x.dtype != "float64":
        return g.op("Atan", x)
    rough, x = g.op("Atan", x.cast("float32")).cast("float64"), g.op("Max", g.op("Min", x, 1e300), -1e300)
    cosine, sine = g.op("Cos", rough), g.op("Sin", rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)
