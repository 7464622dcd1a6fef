"""Refusing a step on a GPU, where a run cannot stop halfway, without taking the fused Adam out of place."""

from collections.abc import Mapping, Sequence

from nnwrap import ops
from nnwrap.graph import Node, Tensor, Variable
from nnwrap.ops.adam import ADAM


def skipping_adam(writes: Mapping[Variable, Tensor], ok: Tensor) -> dict[Variable, Tensor]:
    """The writes that come straight from a fused Adam, which can skip its step itself and so stay in place."""
    skipping: dict[Node, Sequence[Tensor]] = {}
    found = {}
    for variable, value in writes.items():
        if (node := value.node) and node.op is ADAM:
            place = node.outputs.index(value)
            if node.inputs[place - len(node.outputs)] is variable:
                if node not in skipping:
                    rate, step, *rest = node.inputs
                    skipping[node] = ADAM.apply(rate, ops.where(ok, step, 0), *rest, **node.attrs)
                found[variable] = skipping[node][place]
    # Unless all of a node's results are such writes, it would run twice.
    whole = set(found.values())
    return {v: y for v, y in found.items() if y.node and whole.issuperset(y.node.outputs)}
