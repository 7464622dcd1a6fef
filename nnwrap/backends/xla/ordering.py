"""Holding XLA to the order that recomputation needs.

Its own barrier only keeps equal values from being merged. On a CPU it is dropped before the steps are ordered, and all
that is to be computed again would then be computed at once. So the values are made to depend on what they wait for.
"""

from collections.abc import Sequence

from nnwrap import ops
from nnwrap.backends.kernels import Rewrite
from nnwrap.graph import Node, Op, Tensor
from nnwrap.ops.recomputation import AFTER, BARRIER

_OPTIMIZATION_BARRIER = Op("optimization_barrier", lambda *inputs: [x.spec for x in inputs], internal=True)


def _ordered(node: Node, _: object) -> Sequence[Tensor]:
    n, values = node.attrs.get("n", 1), _OPTIMIZATION_BARRIER.apply(*node.inputs)
    probe = sum((ops.cast(g.ravel()[:1], "float32").sum() for g in values[n:]), ops.constant(0, "float32"))
    always = (probe < 2) | ~(probe < 1)  # for NaN too, but XLA cannot tell
    return [*(ops.where(always, x, 0) for x in values[:n]), *values[n:]][: len(node.outputs)]


REWRITES: dict[Op, Rewrite] = {AFTER: _ordered, BARRIER: _ordered}
