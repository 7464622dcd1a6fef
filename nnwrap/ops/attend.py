"""Scaled dot-product attention."""

import math

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops import base
from nnwrap.ops.activations import SOFTMAX, SOFTMAX_GRADIENT
from nnwrap.ops.base import Operand, cast
from nnwrap.ops.linalg import MATMUL, swapped
from nnwrap.ops.logic import boolean, is_finite, where
from nnwrap.ops.random import dropout
from nnwrap.ops.reductions import reduce_all, reduce_any, reduce_logsumexp
from nnwrap.ops.shapes import arange, expand_dims


def _spec(query: Tensor, key: Tensor, value: Tensor, *bias: Tensor, scale: float) -> list[Spec]:
    batch = unify(query.dims[:-2], key.dims[:-2], value.dims[:-2])
    unify((query.dims[-1], value.dims[-2]), (key.dims[-1], key.dims[-2]))
    rows = (*batch, query.dims[-2])
    return [((*rows, value.dims[-1]), query.dtype), (rows, query.dtype)]


def _scores(query: Tensor, key: Tensor, *bias: Tensor, scale: float) -> Tensor:
    return sum(bias, MATMUL(query * scale, swapped(key)))


def _forward(query: Tensor, key: Tensor, value: Tensor, *bias: Tensor, scale: float) -> list[Tensor]:
    scores = _scores(query, key, *bias, scale=scale)
    return [MATMUL(SOFTMAX(scores), value), reduce_logsumexp(base.stop_gradient(scores), -1)]


def _backward(
    g: Tensor, y: Tensor, total: Tensor, query: Tensor, key: Tensor, value: Tensor, *bias: Tensor, scale: float
) -> list[Tensor]:
    weights = SOFTMAX(_scores(query, key, *bias, scale=scale))  # lowering shares this with the forward pass
    scores = SOFTMAX_GRADIENT(MATMUL(g, swapped(value)), weights)
    return [MATMUL(scores, key) * scale, MATMUL(swapped(scores), query * scale), MATMUL(swapped(weights), g)]


ATTENTION_GRADIENT = Op(
    "attention_gradient", lambda g, y, total, *inputs, scale: [x.spec for x in inputs[:3]], decompose=_backward
)
ATTENTION = Op(  # the second output, each row's logsumexp, is what fused backward kernels start from
    "attention",
    _spec,
    lambda g, y, *inputs, scale: [*ATTENTION_GRADIENT.apply(g[0], *y, *inputs, scale=scale), None][: len(inputs)],
    _forward,
)


def _without_masked_values(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, allowed: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The operands with zeros for whatever is masked, since a weight of 0 would not stop NaN or infinity.

    A key may be masked for some queries only. If it is not finite, it becomes zero for all, and the last result
    marks the queries that may see it.
    """
    mask = base.reshaped(mask, (1,) * (query.n_dim - mask.n_dim) + mask.dims)
    query = where(reduce_any(mask, -1, True), query, 0)
    kept, spoiled = swapped(reduce_any(mask, -2, True)), None
    if mask.dims[-2] != 1:
        finite = reduce_all(is_finite(key), -1, True) & reduce_all(is_finite(value), -1, True)
        kept, spoiled = kept & finite, reduce_any(allowed & ~swapped(finite), -1, True)
    return query, where(kept, key, 0), where(kept, value, 0), spoiled


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale) @ value, on shapes (..., time, width).

    `mask` broadcasts to (..., queries, keys) and is true where a query may look. A query that may look
    nowhere gives zeros, and a masked key or value never matters, even NaN. With `causal`, query i sees the keys up
    to i. `scale` defaults to width ** -0.5.
    """
    inputs = base.promoted(query, key, value, least="float32")
    dtype, wide = inputs[0].dtype, dtypes.accumulator(inputs[0].dtype)
    query, key, value = (cast(x, wide) for x in inputs)
    if min(x.n_dim for x in inputs) < 2 or not isinstance(query.dims[-1], int):
        raise ShapeError(f"attention needs shapes (..., time, width), got {[x.dims for x in inputs]}")
    scale = float(query.dims[-1] ** -0.5 if scale is None else scale)
    allowed = None if mask is None else boolean(mask)
    if causal:
        past = arange(key.dims[-2]) <= expand_dims(arange(query.dims[-2]), 1)
        allowed = past if allowed is None else allowed & past
    bias = []
    if allowed is not None:
        base.broadcast_to(allowed, (*query.dims[:-1], key.dims[-2]))  # only to check its shape
        allowed = base.reshaped(allowed, (1,) * (query.n_dim - allowed.n_dim) + allowed.dims)
        bias = [where(allowed, 0, base.constant(-1e30, wide))]
    spoiled = None
    if mask is not None and allowed is not None:
        query, key, value, spoiled = _without_masked_values(query, key, value, boolean(mask), allowed)
    if dropout_rate:
        y = MATMUL(dropout(SOFTMAX(_scores(query, key, *bias, scale=scale)), dropout_rate), value)
    else:
        y = ATTENTION(query, key, value, *bias, scale=scale)
    y = y if spoiled is None else where(spoiled, math.nan, y)
    return cast(y if mask is None else where(reduce_any(allowed, -1, True), y, 0), dtype, name)
