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


class ShapeRules:
    """The shape rules of some nodes. Repeated blocks of a model repeat them, so few are distinct."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._sizes: set[Size] = set()
        self._equal: set[tuple[Size, Size]] = set()

    def add(self, node: Node) -> None:
        """Require that this node's shape rule passes, and gives what it gave for the open sizes."""
        if not has_open_sizes(node):
            return
        self._sizes.update(n for x in (*node.inputs, *node.outputs) for n in x.dims if isinstance(n, Dim))
        if node.op is SCAN:
            body, length = node.attrs["body"], node.attrs["length"]
            self._sizes.add(length)
            carries, sequences, _ = body.split(node.inputs)
            self._equal.update((x.dims[0], length) for x in sequences)
            for first, last in zip(carries, body.outputs, strict=False):
                self._equal.update(zip(first.dims, last.dims, strict=True))
        elif node.op.elementwise:
            for x in node.inputs:
                self._equal.update(zip(x.dims, node.outputs[0].dims, strict=True))
        else:
            attrs = node if node.op.kernels is not None else tuple(node.attrs.items())  # a user's may not hash
            self._nodes.setdefault((node.op, attrs, *(x.spec for x in node.inputs)), node)

    def hold(self, sizes: Binding) -> bool:
        """Whether the graph is right for these sizes. An empty axis is a case of its own, so it never is."""
        if any(sizes(n) < 1 for n in self._sizes) or any(sizes(a) != sizes(b) for a, b in self._equal):
            return False
        stand_ins: dict[Spec, Tensor] = {}

        def bound(x: Tensor) -> Tensor:
            return stand_ins[spec] if (spec := x.spec) in stand_ins else stand_ins.setdefault(spec, at(x, sizes))

        for node in self._nodes.values():
            try:
                specs = node.op.infer(*map(bound, node.inputs), **sizes.attrs(node.attrs))
            except Error:
                return False
            if (specs if node.several else [specs]) != [bound(y).spec for y in node.outputs]:
                return False
        return True


def at(x: Tensor, sizes: Binding) -> Tensor:
    """A stand-in for `x` at these sizes."""
    return Tensor(sizes(x.dims), x.dtype)
