"""Making a run's writes safe and cheap: none happens if a check fails, and row writes stay in place."""

import math
from collections.abc import Mapping, Sequence

from nnwrap import ops
from nnwrap.graph import Node, Op, Tensor, Variable
from nnwrap.graph.dims import product
from nnwrap.graph.names import Namespace
from nnwrap.graph.walk import ordered, rebuilt, rewrite
from nnwrap.ops import base
from nnwrap.ops.adam import ADAM
from nnwrap.ops.indexing import PUT_ADD, TAKE
from nnwrap.ops.scatter import PUT

# GUARD(ok, number, shown): an eager backend stops here, with the check of that number, unless all of `ok` is true.
GUARD = Op("guard", lambda ok, number, shown: ((), "bool"))

# Runs can be chained, so that the next begins before the host has seen the last one's verdict. A run that fails
# sets this variable, and until the host clears it no chained run writes anything.
with Namespace():
    HALTED = Variable("halted", (), "bool")
AFTER_A_FAILURE = -1  # the verdict of such a run


def verdict(checks: Sequence[Node]) -> Tensor:
    """Two numbers: which check failed first, counted from 1, or 0; and its offending value."""
    failed = value = base.constant(0, "float64")
    for number, check in reversed(list(enumerate(checks, 1))):
        ok, shown = check.inputs[1:]
        if not ok.size:
            continue
        if ok.dims:
            ok, shown = (base.reshaped(x, [product(x.dims)]) for x in (ok, shown))
            first = ops.argmax(~ok)
            ok, shown = TAKE(ok, first, axis=0), TAKE(shown, first, axis=0)
        failed, value = ops.where(ok, failed, number), ops.where(ok, value, ops.cast(shown, "float64"))
    return ops.stack([failed, value])


def guards(checks: Sequence[Node]) -> list[Tensor]:
    """The stops that an eager backend makes before it writes."""
    return [GUARD(check.inputs[1], base.constant(i), check.inputs[2]) for i, check in enumerate(checks, 1)]


def _viewed(x: Tensor) -> Tensor:
    while x.node and x.op is base.RESHAPE:
        x = x.node.inputs[0]
    return x


def _row_writes(variable: Variable, value: Tensor) -> list[Node]:
    """The row writes that turn a variable into its new value, if that is all that happens to it."""
    chain: list[Node] = []
    while (value := _viewed(value)).node and value.op in (PUT, PUT_ADD):
        chain.insert(0, value.node)
        value = chain[0].inputs[0]
    return chain if value is variable else []


def _skipping_adam(writes: Mapping[Variable, Tensor], ok: Tensor) -> dict[Variable, Tensor]:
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


def compiled_writes(
    writes: Mapping[Variable, Tensor], others: Sequence[Tensor], ok: Tensor | None, at_once: float
) -> list[Tensor]:
    """The values to write on a backend that compiles the whole run, and so cannot stop halfway."""
    lookups: dict[Tensor, list[Tensor]] = {}
    for node in ordered([*others, *writes.values()]):
        if node.op in (TAKE, ops.shapes.SLICE):
            lookups.setdefault(_viewed(node.inputs[0]), []).append(node.outputs[0])
    whole = {variable: value for variable, value in writes.items() if not _row_writes(variable, value)}
    if ok is not None:
        skipping = _skipping_adam(whole, ok)
        whole = skipping | _gated({v: value for v, value in whole.items() if v not in skipping}, others, ok, at_once)
    values = []
    for variable, value in writes.items():
        if variable in whole:
            values.append(whole[variable])
            continue
        chain = _row_writes(variable, value)
        value, reads = variable, list(lookups.get(variable, []))
        for node in chain:
            table, index, rows = base.reshaped(value, node.inputs[0].dims), *node.inputs[1:]
            if ok is not None:
                unchanged = TAKE(table, index, axis=0) if node.op is PUT else base.zeros_like(rows)
                rows = ops.where(ok, rows, unchanged)
            # XLA copies the whole table unless the write plainly comes after each read. Both sides of this
            # choice are the same indices, but it cannot know that.
            for read in reads:
                signal = ops.reduce_sum(ops.cast(read, "float32")) < 0
                index = ops.where(signal, ops.minimum(index, table.dims[0] - 1), index)
            value, reads = node.op(table, index, rows), []
        values.append(base.reshaped(value, variable.dims))
    return values
