"""A graph as a pure function: its mode settled, its layers' updates made into results, its tensors replaceable."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnwrap.graph import Dim, Node, Size, Tensor, Variable
from nnwrap.graph.dims import Symbol, bound
from nnwrap.graph.walk import ordered, rebuilt, rewrite
from nnwrap.ops import base, mode
from nnwrap.ops.loops import SCAN, Body

SizeOf = Callable[[Symbol], Size]


class Functional(NamedTuple):
    """Tensors that write nothing when they are run, and the values that they would have given to variables."""

    outputs: list[Tensor]
    state: dict[Variable, Tensor]


def with_sizes(node: Node, inputs: Sequence[Tensor], size_of: SizeOf) -> Sequence[Tensor]:
    """A node's outputs on other inputs, with other sizes in place of its unknown ones."""
    attrs = {key: bound(value, size_of) for key, value in node.attrs.items()}
    if node.op is SCAN:
        attrs["body"] = _rewritten(attrs["body"], size_of, lambda inner, read: with_sizes(inner, read, size_of))
    return node.op.apply(*inputs, **attrs)


def _rewritten(
    body: Body,
    size_of: SizeOf,
    visit: Callable[[Node, list[Tensor]], Sequence[Tensor]],
    follow: Callable[[Node], Sequence[Tensor]] | None = None,
) -> Body:
    new = {x: Tensor(bound(x.dims, size_of), x.dtype) for x in body.inputs}
    return replace(body, inputs=list(new.values()), outputs=rewrite(body.outputs, new, visit, follow))


def _sizes_of(replaced: Mapping[Tensor, Tensor]) -> dict[Symbol, Size]:
    """What each unknown size of the replaced tensors has become."""
    sizes: dict[Symbol, Size] = {}
    for old, new in replaced.items():
        for before, after in zip(old.dims, new.dims, strict=True):
            if isinstance(before, Dim) and before.symbol and before != after:
                sizes.setdefault(before.symbol, after)
    return sizes


def functional(
    outputs: Sequence[Tensor],
    training: bool,
    replaced: Mapping[Tensor, Tensor] | None = None,
    frozen: mode.Frozen = None,
) -> Functional:
    """What a run in that mode computes for `outputs`, with some tensors `replaced` by others of the same rank."""
    replaced, follow = replaced or {}, mode.follow(training, frozen)
    sizes = _sizes_of(replaced)

    def size_of(symbol: Symbol) -> Size:
        return sizes.get(symbol, Dim.of(symbol))

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if node.op in (mode.BY_MODE, mode.WITH_UPDATE):
            return [base.IDENTITY(*inputs)]
        if node.op is SCAN:
            body, length = _rewritten(node.attrs["body"], size_of, visit, follow), bound(node.attrs["length"], size_of)
            return SCAN.apply(*inputs, **node.attrs | {"body": body, "length": length})
        return with_sizes(node, inputs, size_of) if sizes else rebuilt(node, inputs)

    nodes = ordered(outputs, replaced, follow)
    state = mode.new_values(mode.attached_writes(nodes, training), frozen)
    counts = {y: y.mean_of for node in nodes for y in node.outputs if y.mean_of is not None}
    roots = [*outputs, *state.values(), *counts, *counts.values()]
    new = dict(zip(roots, rewrite(roots, replaced, visit, follow), strict=True))
    for loss, count in counts.items():
        if new[loss] is not loss:
            new[loss].mean_of = new[count]
    return Functional([new[y] for y in outputs], {variable: new[value] for variable, value in state.items()})
