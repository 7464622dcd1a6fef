"""Making a run's writes safe and cheap: none happens if a check fails, and row writes stay in place."""

from collections.abc import Mapping, Sequence

from nnwrap import ops
from nnwrap.graph import Node, Op, Tensor, Variable
from nnwrap.graph.dims import product
from nnwrap.graph.names import Namespace
from nnwrap.graph.walk import ordered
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


def compiled_writes(writes: Mapping[Variable, Tensor], others: Sequence[Tensor], ok: Tensor | None) -> list[Tensor]:
    """The values to write on a backend that compiles the whole run, and so cannot stop halfway."""
    lookups: dict[Tensor, list[Tensor]] = {}
    for node in ordered([*others, *writes.values()]):
        if node.op in (TAKE, ops.shapes.SLICE):
            lookups.setdefault(_viewed(node.inputs[0]), []).append(node.outputs[0])
    values, skipping = [], {} if ok is None else _skipping_adam(writes, ok)
    for variable, value in writes.items():
        if variable in skipping:
            values.append(skipping[variable])
            continue
        chain = _row_writes(variable, value)
        if not chain:
            values.append(value if ok is None else ops.where(ok, value, variable))
            continue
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
