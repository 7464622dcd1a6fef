"""A sum with a product or a quotient in it as one kernel, which saves a pass over memory."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from nnwrap.backends.kernels import Factory, Kernel, Rewrite
from nnwrap.compiler import Step
from nnwrap.compiler.simplify import constant_value
from nnwrap.graph import Node, Op, Tensor
from nnwrap.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SUBTRACT
from nnwrap.ops.logic import joint_spec

_FUSED = {
    MULTIPLY: Op("multiply_add", joint_spec, elementwise=True, internal=True),  # a + scale * b * c
    DIVIDE: Op("divide_add", joint_spec, elementwise=True, internal=True),  # a + scale * b / c
}


def _fused(node: Node, _: object) -> Sequence[Tensor] | None:
    if node.outputs[0].dtype not in ("float32", "float64"):
        return None
    sign, orders = (1.0, [node.inputs, node.inputs[::-1]]) if node.op is ADD else (-1.0, [node.inputs])
    for rest, term in orders:
        if term.node and term.node.op in _FUSED:
            inner, factor = term.node.inputs
            value = constant_value(factor) if term.op is inner.op is MULTIPLY else None
            if inner.node and value is not None and value.size == 1:  # as in a moving average of squares
                return _FUSED[MULTIPLY].apply(rest, *inner.node.inputs, scale=sign * value.item())
            return _FUSED[term.node.op].apply(rest, inner, factor, scale=sign)
    return None


def _factory(function: Callable[..., torch.Tensor], in_place: Callable[..., torch.Tensor]) -> Factory:
    def factory(step: Step, scale: float) -> Kernel:
        if step.reusable[:1] in ([], [0]):
            return partial(in_place if step.reusable else function, value=scale)
        i = step.reusable[0]
        return lambda *values: function(*values, value=scale, out=values[i])

    return factory


REWRITES: dict[Op, Rewrite] = {ADD: _fused, SUBTRACT: _fused}
KERNELS: dict[str, Factory] = {
    "multiply_add": _factory(torch.addcmul, torch.Tensor.addcmul_),
    "divide_add": _factory(torch.addcdiv, torch.Tensor.addcdiv_),
}
