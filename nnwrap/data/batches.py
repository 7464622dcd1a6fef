"""How a table's rows are ordered and cut into batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.columns import Columns
from nnwrap.data.tables import Table

_POOL = 64  # batches, within which rows are sorted by length. More would pad less, but mix the rows less too.


@dataclass
class Batches:
    """How a table is cut into batches. With `joins_last`, a last single row joins the batch before it."""

    table: Table
    size: int
    seed: Sequence[int] | None = None  # of the rows' order, if they are shuffled
    joins_last: bool = False
    by_length: bool = False
    _known: list[Any] = field(default_factory=lambda: [None, None])  # shared with copies for other passes

    @property
    def last(self) -> int:
        """The size of a last batch that is larger than the others, or 0."""
        rows = len(self.table)
        return self.size + 1 if self.joins_last and rows > self.size and rows % self.size == 1 else 0

    def __len__(self) -> int:
        return math.ceil(len(self.table) / self.size) - bool(self.last)

    def span(self, number: int) -> range:
        """The places of a batch's rows in the epoch."""
        return range(number * self.size, (number + 1) * self.size if number + 1 < len(self) else len(self.table))

    def order(self) -> Array:
        """The rows in the order of this pass. With `by_length`, a batch holds rows of like length."""
        if (key := (self.seed, self.size, self.by_length)) != self._known[0]:  # a pass may last many epochs
            self._known[:] = key, self._new_order()
        order: Array = self._known[1]
        return order

    def _new_order(self) -> Array:
        rng = None if self.seed is None else np.random.default_rng(self.seed)
        order, lengths = self.table.order(rng), self.table.lengths
        if lengths is None or not self.by_length:
            return order
        order, whole = order.copy(), (len(order) - self.last) // self.size * self.size
        for start in range(0, whole, _POOL * self.size):
            pool = order[start : min(start + _POOL * self.size, whole)]
            batches = pool[np.argsort(lengths[pool], kind="stable")].reshape(-1, self.size)
            pool[:] = (rng.permutation(batches) if rng else batches).ravel()
        return order

    def find(self, number: int) -> tuple[Columns, Array]:
        """A batch, and the table's number of each of its rows."""
        rows = self.order()[self.span(number)]
        return self.table.take(rows), rows
