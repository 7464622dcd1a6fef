"""One variable's view of a step: its value and its optimizer state, whole or by the touched rows."""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import DTypeLike

from nnwrap import ops
from nnwrap.constraints import Constraint
from nnwrap.core import dtypes
from nnwrap.graph import Operation, Tensor, Variable
from nnwrap.ops.arithmetic import ADD, SUBTRACT
from nnwrap.ops.base import CAST
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.scatter import PUT


class SlotOwner(Protocol):
    """What the stages of a step need of their optimizer."""

    @property
    def rate(self) -> Tensor:
        """This step's learning rate."""

    def state(self, slot: str, shape: Sequence[int], initializer: float, dtype: DTypeLike) -> Variable:
        """One of its own variables, made on first use."""


def where_rows(touched: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    """`new` in the rows where the mask `touched` is true, or without one in all; `old` in the rest."""
    return new if touched is None else ops.where(touched[(..., *[None] * (old.n_dim - 1))], new, old)


class Slots:
    """One variable and its optimizer state during a step. In a sparse step it shows only the touched `rows`.

    `value` is the variable and `rate` the learning rate, both in `dtype`, which is at least float32. A step
    on accumulated row gradients sees all rows, but writes only those in the mask `touched`.
    """

    def __init__(
        self, optimizer: SlotOwner, variable: Variable, rows: Tensor | None = None, touched: Tensor | None = None
    ) -> None:
        self.optimizer, self.variable, self.rows, self.touched = optimizer, variable, rows, touched
        self.dtype = dtypes.accumulator(variable.dtype)
        self.value = ops.cast(self.seen(variable), self.dtype)
        # A half-precision weight would lose small updates, so they add up in a float32 copy of it. The copy stands
        # only where it rounds to the weight, and so never outlives a value that was loaded or constrained.
        self._master = self.slot("master") if self.dtype != variable.dtype else None
        if self._master is not None:
            master = self.seen(self._master)
            self.value = ops.where(ops.equal(ops.cast(master, variable.dtype), self.seen(variable)), master, self.value)
        self.rate = ops.cast(optimizer.rate, self.dtype)
        self.operations: list[Operation] = []

    def seen(self, variable: Variable) -> Tensor:
        """The touched rows of a variable, or all of it."""
        return variable if self.rows is None else TAKE(variable, self.rows, axis=0)

    def slot(
        self, name: str, start: float = 0, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
    ) -> Variable:
        """The variable behind a slot; by default, of the trained variable's shape."""
        shape = self.variable.shape if shape is None else shape
        return self.optimizer.state(f"{self.variable.name}/{name}", shape, start, dtype or self.dtype)

    def read(self, name: str, start: float = 0) -> Tensor:
        """A slot's value before this step. It begins at `start`."""
        return self.seen(self.slot(name, start))

    def write(self, name: str, value: Tensor) -> Tensor:
        """Set a slot, and return the value."""
        self.assign(self.slot(name), value)
        return value

    def average(self, name: str, decay: float, value: Tensor) -> Tensor:
        """Move a slot to decay * slot + (1 - decay) * value, and return that."""
        return self.write(name, self.read(name) * decay + value * (1 - decay))

    def assign(self, variable: Variable, value: Tensor) -> None:
        """Set the touched rows of a variable, or all of it."""
        if variable is self.variable and self._master is not None:
            self.assign(self._master, value)
        value = where_rows(self.touched, ops.cast(value, variable.dtype), variable)
        self.operations.append(variable.assign(value if self.rows is None else PUT(variable, self.rows, value)))


def _uncast(x: Tensor) -> Tensor:
    return x.node.inputs[0] if x.node and x.op is CAST else x


def with_master_copy(optimizer: SlotOwner, variable: Variable, value: Tensor) -> dict[Variable, Tensor]:
    """A half-precision write of `variable - change` that bypassed Slots, done again through them."""
    node = _uncast(value).node
    if variable.dtype == dtypes.accumulator(variable.dtype) or not node or node.op not in (ADD, SUBTRACT):
        return {}
    if _uncast(node.inputs[0]) is not variable:
        return {}
    slots = Slots(optimizer, variable)
    slots.assign(variable, node.op(slots.value, ops.cast(node.inputs[1], slots.dtype)))
    return {write.variable: write.value for write in Operation(slots.operations).writes}


def constrained(variable: Variable, constraints: Sequence[Constraint], value: Tensor, touched: Tensor | None) -> Tensor:
    """A variable's new value after its constraints. If they allow it, a sparse step's other rows stay as they are."""
    by_row = all(each.by_row(variable.n_dim) for each in constraints)
    if by_row and value.node and value.op is PUT:
        table, index, rows = value.node.inputs
        for constraint in constraints:
            rows = constraint.build_rows(rows, index)
        return PUT(table, index, rows)
    for constraint in constraints:
        value = constraint.build(value)
    return where_rows(touched if by_row else None, value, variable)
