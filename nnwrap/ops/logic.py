"""Comparisons, boolean logic and selection."""

import math

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops.base import Operand, aligned, as_tensor, named, no_gradient, ones_like, promoted


def joint_spec(*inputs: Tensor, **_: object) -> Spec:
    """The shape rule of an elementwise op. The dtype is that of the last input."""
    return unify(*(x.dims for x in inputs)), inputs[-1].dtype


def _predicate(name: str) -> Op:
    return Op(name, lambda *inputs: (joint_spec(*inputs)[0], "bool"), no_gradient, elementwise=True)


EQUAL, LESS, LESS_EQUAL = _predicate("equal"), _predicate("less"), _predicate("less_equal")
AND, OR, NOT = _predicate("logical_and"), _predicate("logical_or"), _predicate("logical_not")
WHERE = Op("where", joint_spec, lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)], elementwise=True)


def boolean(x: Operand) -> Tensor:
    """`x`, which must be of dtype bool."""
    tensor = as_tensor(x)
    if tensor.dtype != "bool":
        raise ShapeError(f"expected a bool tensor, got {tensor}. Compare it (x > 0) or cast it first.")
    return tensor


def equal(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a == b, element by element."""
    return named(EQUAL(*aligned(*promoted(a, b))), name)


def not_equal(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a != b, element by element."""
    return named(NOT(equal(a, b)), name)


def less(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a < b."""
    return named(LESS(*aligned(*promoted(a, b, least="int32"))), name)


def less_equal(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a <= b."""
    return named(LESS_EQUAL(*aligned(*promoted(a, b, least="int32"))), name)


def greater(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a > b."""
    return less(b, a, name)


def greater_equal(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a >= b."""
    return less_equal(b, a, name)


def logical_and(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a & b, on bools."""
    return named(AND(*aligned(boolean(a), boolean(b))), name)


def logical_or(a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """a | b, on bools."""
    return named(OR(*aligned(boolean(a), boolean(b))), name)


def logical_not(x: Operand, name: str | None = None) -> Tensor:
    """~x, on bools."""
    return named(NOT(boolean(x)), name)


def is_nan(x: Operand, name: str | None = None) -> Tensor:
    """Where `x` is NaN."""
    return not_equal(x, x, name)


def is_finite(x: Operand, name: str | None = None) -> Tensor:
    """Where `x` is neither NaN nor infinite."""
    x = as_tensor(x)
    return less(abs(x), math.inf, name) if x.dtype in dtypes.FLOATS else ones_like(x, "bool", name)


def where(condition: Operand, a: Operand, b: Operand, name: str | None = None) -> Tensor:
    """`a` where `condition` is true, and `b` elsewhere."""
    return named(WHERE(*aligned(boolean(condition), *promoted(a, b))), name)
