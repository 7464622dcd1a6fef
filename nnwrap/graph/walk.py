"""Walks over the graph. None of them recurses, so a graph can be of any depth."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from nnwrap.graph.origin import originating, recomputed_region
from nnwrap.graph.tensor import Node, Tensor

Follow = Callable[[Node], Sequence[Tensor]]


def ordered(roots: Iterable[Tensor], stop: Container[Tensor] = (), follow: Follow | None = None) -> list[Node]:
    """The nodes behind `roots`, each after those it reads. The walk ends at the tensors in `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[Tensor | Node] = [*reversed(list(roots))]
    while stack:
        top = stack.pop()
        if isinstance(top, Node):
            order.append(top)
        elif top.node and top.node not in seen and top not in stop:
            seen.add(top.node)
            stack.append(top.node)
            stack.extend(reversed(follow(top.node) if follow else top.node.inputs))
    return order


def sources(roots: Sequence[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """The inputs, variables and tensors in `stop` that `roots` are computed from, each once."""
    used = [*(x for node in ordered(roots, stop) for x in node.inputs), *roots]
    return list(dict.fromkeys(x for x in used if x.node is None or x in stop))


def rebuilt(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of `node` on other inputs."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node.outputs
    return node.op.apply(*inputs, **node.attrs)


def rewrite(
    roots: Sequence[Tensor],
    replaced: Mapping[Tensor, Tensor],
    visit: Callable[[Node, list[Tensor]], Sequence[Tensor]] = rebuilt,
    follow: Follow | None = None,
) -> list[Tensor]:
    """A copy of the graph with some tensors replaced, and each node passed through `visit`.

    With `follow`, `visit` gets only the inputs that this gives.
    """
    new = dict(replaced)
    for node in ordered(roots, replaced, follow):
        token = recomputed_region.set(recomputed_region.get() or node.region)
        try:
            with originating(node.origin):
                outputs = visit(node, [new.get(x, x) for x in (follow(node) if follow else node.inputs)])
        finally:
            recomputed_region.reset(token)
        for old, output in zip(node.outputs, outputs, strict=True):
            new.setdefault(old, output)
    return [new.get(root, root) for root in roots]


class Older:
    """The tensors that exist at this moment, as a set. Walks stop at it to see only what is built later."""

    def __init__(self) -> None:
        self._serial = Tensor((), "bool").serial

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor.serial < self._serial
