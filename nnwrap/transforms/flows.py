"""Following axes through a graph. A composite that states no signature has the flows of its decomposition."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnwrap.graph import Node, Tensor
from nnwrap.graph.axes import Labels, Signature, first_input
from nnwrap.graph.origin import originating
from nnwrap.graph.walk import Follow, ordered
from nnwrap.ops.autodiff import decomposed


class Flow(NamedTuple):
    """A step with a known signature: the tensors that its values depend on and those that it gives, with labels."""

    node: Node
    signature: Signature
    inputs: Sequence[tuple[Tensor, Labels]]
    outputs: Sequence[tuple[Tensor, Labels]]

    @property
    def tensors(self) -> list[tuple[Tensor, Labels]]:
        """Its inputs and then its outputs."""
        return [*self.inputs, *self.outputs]


def _flow(node: Node, signature: Signature, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Flow:
    pairs = zip(inputs, signature.inputs, strict=True)
    read = [(x, labels) for x, labels in pairs if labels is not None]
    return Flow(node, signature, read, list(zip(outputs, signature.outputs, strict=True)))


def flows(node: Node, follow: Follow) -> Iterator[Flow]:
    """The flows that lead from a node's inputs to its outputs, in order. `follow` gives the inputs that a run reads."""
    if node.op.axes or not node.op.decompose:
        flow, followed = _flow(node, node.signature(), node.inputs, node.outputs), follow(node)
        yield flow._replace(inputs=[(x, labels) for x, labels in flow.inputs if x in followed])
        return
    with originating(node.origin):
        parts = decomposed(node, node.inputs)
    for inner in ordered(parts, set(node.inputs), follow):
        yield from flows(inner, follow)
    for part, y in zip(parts, node.outputs, strict=True):
        yield _flow(node, first_input(part), [part], [y])
