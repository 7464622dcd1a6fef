"""Trading time for memory: values that the backward pass computes again, in place of keeping them."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

from nnwrap.core import dtypes
from nnwrap.graph import Node, Op, Tensor, Variable
from nnwrap.graph.axes import first_input
from nnwrap.graph.origin import originating, recomputed_region
from nnwrap.graph.walk import rebuilt
from nnwrap.ops import base
from nnwrap.ops.checks import CHECK
from nnwrap.ops.mode import WITH_UPDATE

Arguments = ParamSpec("Arguments")

# Its first input, but not before the others are computed.
AFTER = Op("after", base.same_spec, lambda g, y, x, *others: [g, *[None] * len(others)], axes=first_input, view=True)
# Its inputs, as values that no compiler takes for the same. All but the first `n` are gradients, which those wait for.
BARRIER = Op(
    "barrier",
    lambda *inputs, n: [x.spec for x in inputs],
    lambda g, y, *inputs, n: g,
    lambda *inputs, n: [*(AFTER(x, *inputs[n:]) for x in inputs[:n]), *inputs[n:]],
)


def recompute[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, but a backward pass keeps only its inputs, and computes the rest again when it gets there.

    Values, gradients and random draws are the same. It costs one more forward pass through `function`.
    """

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = recomputed_region.set(recomputed_region.get() or object())
        try:
            return function(*args, **kwargs)
        finally:
            recomputed_region.reset(token)

    return wrapped


def _is_key(x: Tensor) -> bool:
    return x.spec == ((), "int64")


def computed_again(region: Sequence[Node], gradients: Sequence[Tensor]) -> tuple[dict[Node, Node], Sequence[Tensor]]:
    """A twin of each of these nodes that waits for `gradients`, and those gradients as the twins' own must use them."""
    nodes = [node for node in region if node.inputs and not _is_key(node.outputs[0])]  # a draw keeps its very key
    inside = {y for node in nodes for y in node.outputs}
    entries = [
        x
        for x in dict.fromkeys(x for node in nodes for x in node.inputs if x not in inside)
        # Weights are kept anyway, and indices are small.
        if (x.dtype in dtypes.FLOATS or _is_key(x))
        and not isinstance(x, Variable)
        and x.op not in (base.CONSTANT, base.SIZE)
    ]
    fresh = BARRIER.apply(*entries, *gradients, n=len(entries))
    new, twins = dict(zip(entries, fresh, strict=False)), dict[Node, Node]()
    for node in nodes:
        inputs = [new.get(x, x) for x in node.inputs]
        if node.op in (CHECK, WITH_UPDATE):  # the forward pass has seen to these
            new[node.outputs[0]] = inputs[0]
            continue
        with originating(node.origin):
            outputs = rebuilt(node, inputs)
        new.update(zip(node.outputs, outputs, strict=True))
        twins[node] = outputs[0].node or node
    return twins, fresh[len(entries) :]
