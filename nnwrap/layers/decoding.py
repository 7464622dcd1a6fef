"""Running a causal model a few positions at a time. Layers keep what they need of earlier positions as carried state.

A generator calls the model again inside a `Decoding`. Each layer that looks along time asks `decoding_along` for it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.graph import Dim, Input, Operation, Size, Tensor, Variable, names
from nnwrap.graph.tensor import serials
from nnwrap.ops.scatter import PUT

_current: ContextVar["Decoding | None"] = ContextVar("decoding", default=None)


class NeedsWholeSequenceError(Exception):
    """A layer cannot go on from a cache, so each step must run the model on all the positions so far."""


class Decoding:
    """The inputs of one step for `rows` sequences, which are padded at their starts, and the state that it advances.

    `slots` (time,) says where in the cache the new positions go. `positions` (rows, time) is each one's place in its
    own sequence. `real` (rows, length) is false for the padding, and for all past the new positions.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity, self.time = rows, capacity, Dim.unknown("the new tokens")
        self.slots = Input((self.time,), dtype="int64")
        self.positions = Input((rows, self.time), dtype="int64")
        self.real = Input((rows, None), dtype="bool")
        self.variables: list[Variable] = []
        self.updates: list[Operation] = []
        self._handled: list[range] = []
        self._masks: dict[Tensor, Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Layers that are called inside use it."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """The ops that a layer makes inside may mix positions, since it has taken the cache into account."""
        start = next(serials)
        yield
        self._handled.append(range(start, next(serials)))

    def handles(self, x: Tensor) -> bool:
        """Whether a tensor was made `in_charge`."""
        return any(x.serial in span for span in self._handled)

    def state(self, shape: Sequence[Size], dtype: str) -> Variable:
        """A variable that lasts from step to step, and starts at zero. It is no part of the model's own."""
        with names.Namespace():
            sizes = [int(n) for n in shape]  # type: ignore[arg-type]
            variable = Variable(f"cache_{len(self.variables)}", sizes, dtype, 0, trainable=False, role="carried")
        self.variables.append(variable)
        return variable

    def extended(self, new: Tensor) -> Tensor:
        """(rows, heads, time, width) to (rows, heads, length, width): these positions after those of earlier steps."""
        _, heads, _, width = new.dims
        count = self.rows * heads
        cache = self.state((count * self.capacity, width), new.dtype)
        index = ops.arange(count)[:, None] * self.capacity + self.slots
        filled = PUT(cache, ops.reshape(index, [-1]), ops.reshape(new, (-1, width)))
        self.updates.append(cache.assign(filled))
        return ops.reshape(filled, (self.rows, heads, self.capacity, width))[:, :, : self.real.dims[1]]

    def distances(self) -> Tensor:
        """(time, length): how far each cached position lies before each new one."""
        return self.slots[:, None] - ops.arange(self.real.dims[1])

    def allowed(self, mask: Tensor | None, window: int | None) -> Tensor:
        """(rows, time, length): where each new position may look. `mask` (rows, time) is kept for later steps."""
        keys: Tensor = self.real
        behind = self.distances()
        if mask is not None:
            if mask.n_dim != 2:
                raise NeedsWholeSequenceError
            if mask not in self._masks:
                kept = self.extended(ops.cast(ops.not_equal(mask, 0), "int32")[:, None, :, None])
                self._masks[mask] = kept[:, 0, :, 0] > 0
            keys = keys & self._masks[mask]
        return keys[:, None] & ((behind >= 0) if window is None else (behind >= 0) & (behind < window))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor, scale: float, bias: Tensor | None
    ) -> Tensor:
        """Attention of the new positions to all so far. Heads that share a key head take it as more rows, uncopied."""
        wide = dtypes.accumulator(queries.dtype)
        keys, values = self.extended(keys), self.extended(values)
        grouped = (*keys.dims[:2], queries.dims[1] // keys.dims[1] * self.time)
        scores = ops.reshape(queries * scale, (*grouped, queries.dims[3])) @ keys.mT
        scores = ops.cast(ops.reshape(scores, (*queries.dims[:3], keys.dims[2])), wide)
        scores += ops.where(allowed[:, None], ops.zeros((), wide), -1e30)
        weights = ops.cast(ops.softmax(scores if bias is None else scores + bias), values.dtype)
        y = ops.reshape(weights, (*grouped, keys.dims[2])) @ values
        return ops.reshape(y, (*queries.dims[:3], values.dims[3]))


def decoding_along(time: Size) -> Decoding | None:
    """The decoding in progress, if an axis of this size holds its new positions."""
    decoding = _current.get()
    return decoding if decoding is not None and decoding.time == time else None
