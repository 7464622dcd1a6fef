"""Activation functions, softmax and cross-entropy. Those with a rule of their own stay stable."""

import math
from typing import Any

from nnwrap.graph import Node, Op, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops import base
from nnwrap.ops.arithmetic import elementwise, erf, exp, expm1, float_function, log, log1p, maximum, tanh
from nnwrap.ops.base import Operand, floating, named, same_spec, widened
from nnwrap.ops.indexing import PICK, hot
from nnwrap.ops.logic import where
from nnwrap.ops.mode import WITH_UPDATE
from nnwrap.ops.reductions import reduce_max, reduce_sum
from nnwrap.ops.shapes import expand_dims, move_axis, squeeze

_TANH_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715

RELU_GRADIENT = elementwise("relu_gradient", None, lambda g, y: where(y <= 0, 0, g))
SIGMOID_GRADIENT = elementwise("sigmoid_gradient", None, lambda g, y: g * y * (1 - y))

relu = float_function(
    "relu", "max(x, 0). Its gradient at 0 is 0.", lambda g, y, x: RELU_GRADIENT(g, y), lambda x: maximum(x, 0)
)
sigmoid = float_function(
    "sigmoid",
    "1 / (1 + exp(-x)).",
    lambda g, y, x: SIGMOID_GRADIENT(g, y),
    lambda x: widened(lambda x: 1 / (1 + exp(-x)), x),
)
softplus = float_function(
    "softplus",
    "log(1 + exp(x)), without overflow.",
    lambda g, y, x: g * sigmoid(x),
    lambda x: widened(lambda x: maximum(x, 0) + log1p(exp(-abs(x))), x),
)


def _gate(x: Tensor, approximate: bool) -> Tensor:
    """The normal distribution function, or its approximation by tanh."""
    signed = tanh(x * (x * x * (_TANH_SCALE * _CUBIC) + _TANH_SCALE)) if approximate else erf(x * math.sqrt(0.5))
    return signed * 0.5 + 0.5


def _gelu_gradient(g: Tensor, x: Tensor, approximate: bool) -> Tensor:
    def slope(x: Tensor) -> Tensor:
        gate = _gate(x, approximate)
        if approximate:
            return gate + x * gate * (1 - gate) * (x * x * (6 * _TANH_SCALE * _CUBIC) + 2 * _TANH_SCALE)
        return gate + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))

    return g * widened(slope, x)


GELU_GRADIENT = elementwise("gelu_gradient", None, _gelu_gradient)
GELU = elementwise(
    "gelu",
    lambda g, y, x, approximate: [GELU_GRADIENT(g, x, approximate=approximate)],
    lambda x, approximate: widened(lambda x: x * _gate(x, approximate), x),
)


def gelu(x: Operand, approximate: bool = False, name: str | None = None) -> Tensor:
    """x times the normal distribution function at x; with `approximate`, the tanh form."""
    return named(GELU(floating(x), approximate=bool(approximate)), name)


def _leaked(g: Tensor, x: Tensor, alpha: Operand) -> Tensor:
    return where(x > 0, g, g * alpha)


def _negative_part(x: Tensor) -> Tensor:
    return where(x > 0, 0, x)


def _elu(x: Tensor, alpha: Operand) -> Tensor:
    return where(x > 0, x, alpha * expm1(_negative_part(x)))


LEAKY_RELU_GRADIENT = elementwise("leaky_relu_gradient", None, _leaked)
LEAKY_RELU = elementwise(
    "leaky_relu",
    lambda g, y, x, alpha: [LEAKY_RELU_GRADIENT(g, x, alpha=alpha)],
    lambda x, alpha: _leaked(x, x, alpha),
)
ELU_GRADIENT = elementwise("elu_gradient", None, lambda g, x, alpha: _leaked(g, x, exp(_negative_part(x)) * alpha))
ELU = elementwise(
    "elu",
    lambda g, y, x, alpha: [ELU_GRADIENT(g, x, alpha=alpha)],
    _elu,
)


def leaky_relu(x: Operand, alpha: Operand = 0.01, name: str | None = None) -> Tensor:
    """x where it is positive, and alpha * x elsewhere."""
    x = floating(x)
    return named(LEAKY_RELU(x, alpha=float(alpha)) if isinstance(alpha, int | float) else _leaked(x, x, alpha), name)


def elu(x: Operand, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    x = floating(x)
    return named(ELU(x, alpha=float(alpha)) if isinstance(alpha, int | float) else _elu(x, alpha), name)


def selu(x: Operand, name: str | None = None) -> Tensor:
    """The ELU scaled so that it keeps a mean of 0 and a variance of 1."""
    return named(elu(x, 1.6732632423543772) * 1.0507009873554805, name)


def silu(x: Operand, name: str | None = None) -> Tensor:
    """x * sigmoid(x), also called swish."""
    return named(x * sigmoid(x), name)


def mish(x: Operand, name: str | None = None) -> Tensor:
    """x * tanh(softplus(x))."""
    return named(x * tanh(softplus(x)), name)


def _shifted(x: Tensor) -> Tensor:
    return x if x.dims[-1] == 0 else x - base.stop_gradient(reduce_max(x, -1, True))


def _softmax(x: Tensor) -> Tensor:
    weights = exp(_shifted(x))
    return weights / reduce_sum(weights, -1, True)


def _log_softmax(x: Tensor) -> Tensor:
    shifted = _shifted(x)
    return shifted - log(reduce_sum(exp(shifted), -1, True))


def _per_row(x: Tensor, labels: Tensor) -> Spec:
    return unify(x.dims[:-1], labels.dims), x.dtype


# All of these work along the last axis.
SOFTMAX_GRADIENT = Op("softmax_gradient", same_spec, decompose=lambda g, y: (g - reduce_sum(g * y, -1, True)) * y)
SOFTMAX = Op(
    "softmax",
    same_spec,
    lambda g, y, x: [SOFTMAX_GRADIENT(g, y)],
    lambda x: widened(_softmax, x),
    batched=base.same_attrs,
)
LOG_SOFTMAX = Op(
    "log_softmax",
    same_spec,
    lambda g, y, x: [g - exp(y) * reduce_sum(g, -1, True)],
    lambda x: widened(_log_softmax, x),
    batched=base.same_attrs,
)
# These three take trusted labels, one for each row.
MINUS_ONE_HOT = Op(
    "minus_one_hot",
    same_spec,
    lambda g, y, x, labels: [g, None],
    lambda x, labels: x - base.cast(hot(labels, x.dims[-1]), x.dtype),
    overwrites=lambda n: [0],
)
NEGATED_PICK = Op("negated_pick", _per_row, decompose=lambda x, labels: -squeeze(PICK(x, expand_dims(labels, -1)), -1))
CROSS_ENTROPY = Op(
    "cross_entropy",
    _per_row,
    lambda g, y, logits, labels: [MINUS_ONE_HOT(exp(LOG_SOFTMAX(logits)), labels) * expand_dims(g, -1), None],
    lambda logits, labels: NEGATED_PICK(LOG_SOFTMAX(logits), labels),
)


def _along(op: Any, x: Operand, axis: int, name: str | None) -> Tensor:
    return move_axis(op(move_axis(floating(x), axis, -1)), -1, axis, name)


def softmax(x: Operand, axis: int = -1, name: str | None = None) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    return _along(SOFTMAX, x, axis, name)


def log_softmax(x: Operand, axis: int = -1, name: str | None = None) -> Tensor:
    """The logarithm of the softmax, without overflow or underflow."""
    return _along(LOG_SOFTMAX, x, axis, name)


def last_operation(x: Tensor) -> Node | None:
    """The node that computed these values, which have at most been cast or rearranged since."""
    while x.node and (x.node.op.view or x.op in (base.IDENTITY, base.CAST, WITH_UPDATE)):
        x = x.node.inputs[0]
    return x.node


def probability_source(x: Tensor) -> Node | None:
    """The softmax or sigmoid whose output this is, if it is one's."""
    node = last_operation(x)
    return node if node and node.op.name in ("softmax", "sigmoid") else None
