"""Making a run's writes safe and cheap: none happens if a check fails, and row writes stay in place."""

from collections.abc import Callable, Sequence

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.errors import CheckError, NotFiniteError
from nnwrap.graph import Node, Op, Tensor, Variable
from nnwrap.graph.dims import product
from nnwrap.graph.names import Namespace
from nnwrap.ops import base
from nnwrap.ops.indexing import PUT_ADD, TAKE
from nnwrap.ops.scatter import PUT

RowOperands = Callable[[Node, Tensor], tuple[Tensor, Tensor]]

# GUARD(ok, number, shown): an eager backend stops here, with the check of that number, unless all of `ok` is true.
GUARD = Op("guard", lambda ok, number, shown: ((), "bool"), internal=True)

# Runs can be chained, so that the next begins before the host has seen the last one's status. A run that fails
# sets this variable, and until the host clears it no chained run writes anything.
with Namespace():
    HALTED = Variable("halted", (), "bool")
AFTER_A_FAILURE = -1  # the status of such a run


def check_status(checks: Sequence[Node]) -> Tensor:
    """Two numbers: which check failed first, counted from 1, or 0; and its offending value."""
    failed = value = base.constant(0, "float64")
    for number, check in reversed(list(enumerate(checks, 1))):
        ok, shown = check.inputs[1:]
        if ok.size == 0:
            continue
        if ok.dims:
            ok, shown = (base.reshaped(x, [product(x.dims)]) for x in (ok, shown))
            first = ops.argmax(~ok)
            ok, shown = TAKE(ok, first, axis=0), TAKE(shown, first, axis=0)
        failed, value = ops.where(ok, failed, number), ops.where(ok, value, ops.cast(shown, "float64"))
    return ops.stack([failed, value])


def refusal(check: Node, value: object, last: int, prefix: str = "") -> CheckError:
    """The error for a check that failed on `value`."""
    origin, message = check.origin, check.attrs["message"].replace("{value}", str(value)).replace("{last}", str(last))
    if explain := check.attrs.get("explain"):
        origin, message = explain(origin, value)
    error = (NotFiniteError if check.attrs.get("refuses_step") else CheckError)(prefix + message)
    error.where, error.layer = origin
    return error


def status_error(status: Sequence[float], checks: Sequence[Node], sizes: Callable[[object], int]) -> CheckError:
    """The error for a `check_status` of these checks that shows a failure."""
    check = checks[int(status[0]) - 1]
    exact = check.inputs[2].dtype not in dtypes.FLOATS
    return refusal(check, int(status[1]) if exact else status[1], sizes(check.attrs["last"]))


def guards(checks: Sequence[Node]) -> list[Tensor]:
    """The stops that an eager backend makes before it writes."""
    return [GUARD(check.inputs[1], base.constant(i), check.inputs[2]) for i, check in enumerate(checks, 1)]


def unreshaped(x: Tensor) -> Tensor:
    """`x` before any reshapes."""
    while x.node and x.op is base.RESHAPE:
        x = x.node.inputs[0]
    return x


def row_writes(variable: Variable, value: Tensor) -> list[Node]:
    """The row writes that turn a variable into its new value, if that is all that happens to it."""
    chain: list[Node] = []
    while (value := unreshaped(value)).node and value.op in (PUT, PUT_ADD):
        chain.insert(0, value.node)
        value = chain[0].inputs[0]
    return chain if value is variable else []


def with_row_writes(variable: Variable, writes: Sequence[Node], operands: RowOperands) -> Tensor:
    """A variable after those row writes, each with the indices and rows that `operands(write, table)` gives."""
    value: Tensor = variable
    for node in writes:
        table = base.reshaped(value, node.inputs[0].dims)
        value = node.op(table, *operands(node, table))
    return base.reshaped(value, variable.dims)


def conditional(variable: Variable, value: Tensor, ok: Tensor | None) -> Tensor:
    """`value` if the scalar `ok` is true, and else the variable as it is. A write of rows still touches only those."""
    if ok is None:
        return value
    if not (writes := row_writes(variable, value)):
        return ops.where(ok, value, variable)

    def operands(node: Node, table: Tensor) -> tuple[Tensor, Tensor]:
        index, rows = node.inputs[1:]
        return index, ops.where(ok, rows, TAKE(table, index, axis=0) if node.op is PUT else base.zeros_like(rows))

    return with_row_writes(variable, writes, operands)
