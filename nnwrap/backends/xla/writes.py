"""Writing a run's new values in a form that lets XLA update the donated buffers in place."""

import math
from collections.abc import Mapping, Sequence

from nnwrap import ops
from nnwrap.compiler.commit import conditional, row_writes, unreshaped, with_row_writes
from nnwrap.graph import Node, Tensor, Variable
from nnwrap.graph.walk import ordered, rebuilt, rewrite
from nnwrap.ops import base
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.shapes import SLICE


def _gated(
    writes: Mapping[Variable, Tensor], others: Sequence[Tensor], ok: Tensor, at_once: float
) -> dict[Variable, Tensor]:
    """Each new value if `ok`, and else the old one. About `at_once` of them can begin together.

    A value that is computed from another, as a weight is from its new moments, reads the gated form of that. If it
    read the old moments instead, XLA would have to copy them before it overwrites them.
    """
    needed = {y: y for node in ordered([*others, ok]) for y in node.outputs}
    owners = {value: variable for variable, value in writes.items() if value.node and value not in needed}
    gate, waiting = ok, 0

    def gated(new: Tensor, variable: Variable) -> Tensor:
        nonlocal gate, waiting
        new, waiting = ops.where(gate, new, variable), waiting + 1
        if waiting >= at_once and variable.trainable and new.size:
            # This is `ok` again, but not known before that weight is written.
            gate, waiting = ok & ~(base.reshaped(new, [new.size])[0] > math.inf), 0
        return new

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        pairs = zip(node.outputs, rebuilt(node, inputs) if node.op.elementwise else node.outputs, strict=True)
        return [gated(new, owners[old]) if old in owners else new for old, new in pairs]

    values = dict(zip(writes, rewrite(list(writes.values()), needed, visit), strict=True))
    return {v: value if owners.get(writes[v]) is v else ops.where(ok, writes[v], v) for v, value in values.items()}


def _after_reads(variable: Variable, value: Tensor, reads: Sequence[Tensor]) -> Tensor:
    """Row writes that plainly come after each read of their table. Otherwise XLA copies all of it."""
    writes = row_writes(variable, value)

    def operands(node: Node, table: Tensor) -> tuple[Tensor, Tensor]:
        index, rows = node.inputs[1:]
        for read in reads if node is writes[0] else ():
            # Both sides of this choice are the same indices, but XLA cannot know that.
            signal = ops.reduce_sum(ops.cast(read, "float32")) < 0
            index = ops.where(signal, ops.minimum(index, table.dims[0] - 1), index)
        return index, rows

    return with_row_writes(variable, writes, operands)


def in_place_writes(
    writes: Mapping[Variable, Tensor], outputs: Sequence[Tensor], ok: Tensor | None, at_once: float
) -> list[Tensor]:
    """Each variable's new value if `ok`, and else its old one. About `at_once` of the writes can begin together."""
    reads: dict[Tensor, list[Tensor]] = {}
    for node in ordered([*outputs, *writes.values()]):
        if node.op in (TAKE, SLICE):
            reads.setdefault(unreshaped(node.inputs[0]), []).append(node.outputs[0])
    whole = {variable: value for variable, value in writes.items() if not row_writes(variable, value)}
    whole = whole if ok is None else _gated(whole, outputs, ok, at_once)
    return [
        whole[variable]
        if variable in whole
        else _after_reads(variable, conditional(variable, value, ok), reads.get(variable, []))
        for variable, value in writes.items()
    ]
