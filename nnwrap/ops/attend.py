"""Scaled dot-product attention. The op keeps its dtype and all its options, so that a backend can choose a kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops import base, random
from nnwrap.ops.activations import SOFTMAX, SOFTMAX_GRADIENT
from nnwrap.ops.base import Operand, cast
from nnwrap.ops.logic import boolean, is_finite, where
from nnwrap.ops.mode import by_mode
from nnwrap.ops.products import MATMUL, swapped
from nnwrap.ops.reductions import cumsum, reduce_all, reduce_any
from nnwrap.ops.shapes import arange, expand_dims, repeat


class Options(TypedDict):
    """The op's attrs. `extras` names the inputs that follow the query, key and value."""

    scale: float
    causal: bool
    dropout_rate: float
    extras: tuple[str, ...]


class Operands(NamedTuple):
    """The op's inputs. The mask and the bias have the query's rank, and broadcast to (..., queries, keys)."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    bias: Tensor | None = None
    random_key: Tensor | None = None

    @classmethod
    def of(cls, inputs: Sequence[Tensor], extras: Sequence[str]) -> "Operands":
        """A node's inputs by name."""
        return cls(**dict(zip(("query", "key", "value", *extras), inputs, strict=True)))

    @property
    def group_size(self) -> int:
        """How many of the query's heads share each head of the key and value."""
        heads, shared = (x.shape[-3] if x.n_dim > 3 else None for x in (self.query, self.key))
        return int(heads // shared) if heads and shared and not heads % shared else 1

    def allowed(self, causal: bool) -> Tensor | None:
        """Where a query may look, as one bool tensor, or None if that is everywhere."""
        if not causal:
            return self.mask
        past = arange(self.key.dims[-2]) <= expand_dims(arange(self.query.dims[-2]), 1)
        return _with_rank(past, self.query) if self.mask is None else self.mask & past

    def additive_mask(self, causal: bool) -> list[Tensor]:
        """`allowed` as a term to add to the scores, if one is needed."""
        allowed, dtype = self.allowed(causal), dtypes.accumulator(self.query.dtype)
        return [] if allowed is None else [where(allowed, 0, base.constant(-1e30, dtype))]

    def for_each_head(self, x: Tensor) -> Tensor:
        """A key or value with each head repeated for the query heads that share it."""
        return repeat(x, self.group_size, -3) if self.group_size > 1 else x


def _with_rank(x: Tensor, query: Tensor) -> Tensor:
    return base.reshaped(x, (1,) * (query.n_dim - x.n_dim) + x.dims)


def _widened(x: Tensor) -> Tensor:
    return cast(x, dtypes.accumulator(x.dtype))


def _spec(query: Tensor, key: Tensor, value: Tensor, *_: Tensor, **__: Unpack[Options]) -> Spec:
    shared = unify(key.dims[:-1], value.dims[:-1])[:-1]
    if (group_size := Operands(query, key, value).group_size) > 1:
        shared = (*shared[:-1], shared[-1] * group_size)
    unify(query.dims[-1:], key.dims[-1:])
    return (*unify(query.dims[:-2], shared), query.dims[-2], value.dims[-1]), query.dtype


def _weights(given: Operands, scale: float, causal: bool) -> Tensor:
    scores = MATMUL(_widened(given.query) * scale, swapped(_widened(given.for_each_head(given.key))))
    scores = scores if given.bias is None else scores + cast(given.bias, scores.dtype)
    return SOFTMAX(sum(given.additive_mask(causal), scores))


def _forward(*inputs: Tensor, **options: Unpack[Options]) -> Tensor:
    given = Operands.of(inputs, options["extras"])
    weights = _weights(given, options["scale"], options["causal"])
    if given.random_key is not None:
        weights = random.dropped(weights, options["dropout_rate"], given.random_key)
    return cast(MATMUL(weights, _widened(given.for_each_head(given.value))), given.query.dtype)


def _backward(g: Tensor, *inputs: Tensor, **options: Unpack[Options]) -> list[Tensor]:
    given = Operands.of(inputs, options["extras"])
    weights = _weights(given, options["scale"], options["causal"])  # lowering shares this with the forward pass
    scale, (g, query, key, value) = options["scale"], map(_widened, (g, *inputs[:3]))
    scores = SOFTMAX_GRADIENT(MATMUL(g, swapped(value)), weights)
    slopes = MATMUL(scores, key) * scale, MATMUL(swapped(scores), query * scale), MATMUL(swapped(weights), g)
    return [cast(slope, inputs[0].dtype) for slope in slopes]


def is_plain(given: Operands) -> bool:
    """Whether this is attention without a bias, grouped heads or dropout, which has a gradient op of its own."""
    return given.bias is None and given.random_key is None and given.group_size == 1


def _gradient(g: Tensor, y: Tensor, *inputs: Tensor, **options: Unpack[Options]) -> list[Tensor | None] | None:
    if not is_plain(Operands.of(inputs, options["extras"])):
        return None
    return [*ATTENTION_GRADIENT.apply(g, *inputs, **options), *[None] * len(options["extras"])]


ATTENTION = Op("attention", _spec, _gradient, _forward)
ATTENTION_GRADIENT = Op("attention_gradient", lambda g, *inputs, **_: [x.spec for x in inputs[:3]], decompose=_backward)


def _for_shared_heads(flags: Tensor, given: Operands) -> Tensor:
    """Flags for each query head, as whether any of those that share a key head has one."""
    if given.group_size == 1 or flags.dims[-3] == 1:
        return flags
    grouped = (*flags.dims[:-3], given.key.dims[-3], given.group_size, *flags.dims[-2:])
    return reduce_any(base.reshaped(flags, grouped), -3)


def _without_masked_values(given: Operands, mask: Tensor, causal: bool) -> tuple[Operands, Tensor | None]:
    """The operands with zeros for whatever is masked, since a weight of 0 would not stop NaN or infinity.

    A key may be masked for some queries only. If it is not finite, it becomes zero for all, and the second result
    marks the queries that may see it.
    """
    kept, spoiled = _for_shared_heads(swapped(reduce_any(mask, -2, True)), given), None
    if mask.dims[-2] != 1:
        finite = reduce_all(is_finite(given.key), -1, True) & reduce_all(is_finite(given.value), -1, True)
        kept = kept & finite
        spoiled = reduce_any(given.allowed(causal) & ~swapped(given.for_each_head(finite)), -1, True)
    query = where(reduce_any(mask, -1, True), given.query, 0)
    bias = None if given.bias is None else where(mask, given.bias, 0)
    return Operands(query, where(kept, given.key, 0), where(kept, given.value, 0), mask, bias), spoiled


def _may_look(given: Operands, mask: Tensor, causal: bool) -> Tensor:
    """For each query, whether any key is open to it."""
    if causal and mask.dims[-2:] == (1, given.query.dims[-2]):  # this needs no tensor of queries by keys
        return swapped(cumsum(mask, -1) > 0)
    return reduce_any(given.allowed(causal), -1, True)


def _attended(given: Operands, scale: float, causal: bool, dropout_rate: float = 0.0) -> Tensor:
    given = given._replace(random_key=random.next_key()) if dropout_rate else given
    inputs = {name: x for name, x in given._asdict().items() if x is not None}
    return ATTENTION(*inputs.values(), scale=scale, causal=causal, dropout_rate=dropout_rate, extras=tuple(inputs)[3:])


def _prepared(
    query: Operand, key: Operand, value: Operand, mask: Operand, bias: Operand, causal: bool, scale: float | None
) -> tuple[Operands, Tensor | None, float]:
    """The checked operands, the queries that may see a value that is not finite, and the scale."""
    query, key, value = base.promoted(query, key, value, least="float32")
    if min(x.n_dim for x in (query, key, value)) < 2 or not isinstance(query.dims[-1], int):
        raise ShapeError(f"attention needs shapes (..., time, width), got {[query.dims, key.dims, value.dims]}")

    def by_pair(x: Tensor) -> Tensor:
        base.broadcast_to(x, (*query.dims[:-1], key.dims[-2]))  # only to check its shape
        return _with_rank(x, query)

    mask = None if mask is None else by_pair(boolean(mask))
    given, spoiled = Operands(query, key, value, mask, None if bias is None else by_pair(base.floating(bias))), None
    if mask is not None:
        given, spoiled = _without_masked_values(given, mask, causal)
    return given, spoiled, float(query.dims[-1] ** -0.5 if scale is None else scale)


def _with_edge_rows(y: Tensor, given: Operands, spoiled: Tensor | None, causal: bool) -> Tensor:
    """A row for each query, as NaN if the query is `spoiled`, and as zeros if it may look nowhere."""
    y = y if spoiled is None else where(spoiled, math.nan, y)
    return y if given.mask is None else where(_may_look(given, given.mask, causal), y, 0)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    name: str | None = None,
    *,
    bias: Operand = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value`, on shapes (..., time, width).

    `mask` and `bias` broadcast to (..., queries, keys). `mask` is true where a query may look. A query that may look
    nowhere gives zeros, and a masked key or value never matters, even NaN. With `causal`, query i sees the keys up
    to i. `scale` defaults to `width ** -0.5`. On (batch, heads, time, width), the key and value may have fewer heads
    than the query: each is then shared by a group of consecutive query heads.
    """
    random.check_rate(dropout_rate)
    given, spoiled, factor = _prepared(query, key, value, mask, bias, bool(causal), scale)
    y = undropped = _attended(given, factor, bool(causal))
    if dropout_rate:
        y = by_mode(lambda: _attended(given, factor, bool(causal), dropout_rate), lambda: undropped)
    return base.named(_with_edge_rows(y, given, spoiled, bool(causal)), name)


def attention_weights(
    query: Operand,
    key: Operand,
    mask: Operand = None,
    causal: bool = False,
    scale: float | None = None,
    name: str | None = None,
    *,
    bias: Operand = None,
) -> Tensor:
    """The share (..., queries, keys) that `attention` with these arguments gives each value, before any dropout.

    Each row sums to 1, except that a query that may look nowhere has zeros.
    """
    given, spoiled, factor = _prepared(query, key, key, mask, bias, bool(causal), scale)
    weights = cast(_weights(given, factor, bool(causal)), given.query.dtype)
    return base.named(_with_edge_rows(weights, given, spoiled, bool(causal)), name)
