"""What a graph with open sizes asks of them, so that a call's sizes can be checked without lowering it again."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

from nnwrap.errors import Error
from nnwrap.graph import Dim, Node, Size, Spec, Tensor
from nnwrap.graph.dims import Binding, is_open
from nnwrap.ops.loops import SCAN


class Computation(Protocol):
    """A node, or a scheduled step."""

    @property
    def inputs(self) -> Sequence[Tensor]:
        """What it reads."""

    @property
    def outputs(self) -> Sequence[Tensor]:
        """What it gives."""

    @property
    def attrs(self) -> Mapping[str, object]:
        """Its op's options."""


def has_open_sizes(node: Computation) -> bool:
    """Whether any of a node's shapes or attrs holds an unknown size."""
    return is_open((*(x.dims for x in (*node.inputs, *node.outputs)), *node.attrs.values()))


def described(node: Node | None) -> str:
    """How a message names a node."""
    if node is None:
        return "an input or a result"
    return f"the op {node.op.name!r} ({', '.join(filter(None, reversed(node.origin)))})"


class ShapeRules:
    """The shape rules of some nodes. Repeated blocks of a model repeat them, so few are distinct."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        # Each of these holds the first node that asked for it.
        self._sizes: dict[Size, Node] = {}
        self._equal: dict[tuple[Size, Size], Node] = {}
        self._limits: dict[tuple[Size, int], Node | None] = {}

    def add(self, node: Node) -> None:
        """Require that this node's shape rule passes, and gives what it gave for the open sizes."""
        if not has_open_sizes(node):
            return
        sizes: list[Size] = [n for x in (*node.inputs, *node.outputs) for n in x.dims if isinstance(n, Dim)]
        pairs: list[tuple[Size, Size]] = []
        if node.op is SCAN:
            body, length = node.attrs["body"], node.attrs["length"]
            carries, sequences, _ = body.split(node.inputs)
            sizes.append(length)
            pairs += [(x.dims[0], length) for x in sequences]
            for first, last in zip(carries, body.outputs, strict=False):
                pairs += zip(first.dims, last.dims, strict=True)
        elif node.op.elementwise:
            pairs += [pair for x in node.inputs for pair in zip(x.dims, node.outputs[0].dims, strict=True)]
        else:
            attrs = node if node.op.kernels is not None else tuple(node.attrs.items())  # a user's may not hash
            self._nodes.setdefault((node.op, attrs, *(x.spec for x in node.inputs)), node)
        self._sizes.update({size: node for size in sizes if size not in self._sizes})
        self._equal.update({pair: node for pair in pairs if pair[0] != pair[1] and pair not in self._equal})

    @property
    def equalities(self) -> Mapping[tuple[Size, Size], Node]:
        """The pairs of sizes that must be equal, each with the node that asks for that."""
        return self._equal

    def limit(self, size: Size, most: int, node: Node | None) -> None:
        """Require, for this node, that a size is no more than a number."""
        self._limits.setdefault((size, most), node)

    def objection(self, sizes: Binding) -> str | None:
        """Why the graph is not right for these sizes, if it is not. An empty axis is a case of its own."""
        for size, node in self._sizes.items():
            if sizes(size) < 1:
                return f"{described(node)} has an empty axis"
        for (size, most), asker in self._limits.items():
            if sizes(size) > most:
                return f"{described(asker)} has an axis that does not grow with its input"
        stand_ins: dict[Spec, Tensor] = {}

        def bound(x: Tensor) -> Tensor:
            return stand_ins[spec] if (spec := x.spec) in stand_ins else stand_ins.setdefault(spec, at(x, sizes))

        def fits(node: Node) -> bool:
            try:
                specs = node.op.infer(*map(bound, node.inputs), **sizes.attrs(node.attrs))
            except Error:
                return False
            return (specs if node.several else [specs]) == [bound(y).spec for y in node.outputs]

        unfit = [node for (a, b), node in self._equal.items() if sizes(a) != sizes(b)]
        unfit = unfit or [node for node in self._nodes.values() if not fits(node)]
        return f"{described(unfit[0])} has shapes that depend on its sizes in another way" if unfit else None


def at(x: Tensor, sizes: Binding) -> Tensor:
    """A stand-in for `x` at these sizes."""
    return Tensor(sizes(x.dims), x.dtype)
