"""A range of sizes that one padded graph serves, and the masks and gathers that follow from the true sizes."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.graph import Dim, Node, Size, Tensor
from nnwrap.graph.dims import Binding, Symbol
from nnwrap.ops import base, shapes
from nnwrap.ops.arithmetic import FLOOR_DIVIDE, MODULO
from nnwrap.ops.indexing import TAKE
from nnwrap.transforms.padding.layouts import Factor, Layout, Padded, is_full, room_of, size_of
from nnwrap.transforms.shape_rules import described


class NotPaddableError(Exception):
    """Says why a graph must be compiled for each shape."""

    located = False

    @classmethod
    def at(cls, node: Node, error: Exception) -> "NotPaddableError":
        """`error` with the op that caused it, unless it names one already."""
        if isinstance(error, cls) and error.located:
            return error
        problem = error.args[0] if isinstance(error, cls) else "does not fit the padded sizes"
        located = cls(f"{described(node)} {problem}")
        located.located = True
        return located


def resized(x: Tensor, axis: int, room: int) -> Tensor:
    """`x` cut or lengthened at the end of one axis."""
    extra = room - x.shape[axis]
    return shapes.pad_axis(x, axis, 0, extra) if extra > 0 else shapes.slice_axis(x, axis, 0, room)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis."""
    return base.reshaped(vector, shapes.with_size((1,) * rank, axis, *vector.dims))


def repeats_along(x: Padded, axis: int) -> bool:
    """Whether `x` is plainly the same all along an axis, so that any layout suits it."""
    node = x.value.node
    return node is not None and node.op is base.BROADCAST and axis in node.attrs["axes"]


def _in_dtype(value: float, dtype: str) -> Tensor:
    """An identity in a dtype. For integers, NaN, which sorts last, is the largest."""
    if dtype in dtypes.INTEGERS and not math.isfinite(value):
        limits = np.iinfo(dtype)
        value = limits.min if value < 0 else limits.max
    return base.constant(value, dtype)


class Bucket:
    """The range of each open size. `fed` holds a scalar for each true size that the padded graph reads."""

    def __init__(self, ranges: Mapping[Symbol, range]) -> None:
        self.symbols = list(ranges)
        self.largest = Binding({symbol: sizes[-1] for symbol, sizes in ranges.items()})
        self._from_least = Binding({symbol: Dim.of(symbol) + sizes[0] for symbol, sizes in ranges.items()})
        self.fed: dict[Dim, Tensor] = {}
        self.uses = 0  # how often the true sizes have mattered so far
        self.assumed: list[Factor] = []  # to have room for their sizes, which one such as `10 - n` has not

    def room(self, size: Size) -> int:
        """The room that an axis of this size is given."""
        room: int = self.largest(size)
        if room < 1 and isinstance(size, Dim):
            raise NotPaddableError("has an axis that does not grow with its input")
        return room

    def layout(self, size: Size, room: int | None = None) -> Layout:
        """An axis with all its values first, and then its padding."""
        self.assumed.append(factor := Factor(size, self.room(size) if room is None else room))
        return (factor,)

    def settled(self, size: Size) -> Size:
        """A size as a number, if it is provably the same throughout the range, as `min(n, 1)` is."""
        number = self._from_least(size)
        return number if isinstance(number, int) else size

    def true(self, size: Size) -> Tensor:
        """A call's own value of a size, as a scalar."""
        self.uses += isinstance(size, Dim)
        size = self.settled(size)
        return self.fed.setdefault(size, Tensor((), "int64")) if isinstance(size, Dim) else base.constant(size)

    def mask(self, layout: Layout) -> Tensor:
        """Which positions of an axis hold values."""
        flags = base.constant(True)
        for i, factor in enumerate(layout):
            if not factor.is_full:
                own = along(ops.arange(factor.room) < self.true(factor.size), i, len(layout))
                flags = flags & own if flags.dims else own
        return base.reshaped(base.broadcast_to(flags, [factor.room for factor in layout]), [room_of(layout)])

    def filled(self, x: Padded, value: float | Tensor, axes: Collection[int] | None = None) -> Padded:
        """`x` with `value` in the padding of some axes, or of all."""
        masks = [
            along(self.mask(layout), axis, len(x.layouts))
            for axis, layout in enumerate(x.layouts)
            if (axes is None or axis in axes) and not is_full(layout)
        ]
        if not masks:
            return x
        kept = masks[0]
        for mask in masks[1:]:
            kept = kept & mask
        fill = value if isinstance(value, Tensor) else _in_dtype(value, x.value.dtype)
        return Padded(ops.where(kept, x.value, fill), x.layouts)

    def positions(self, layout: Layout) -> Tensor:
        """For each place along an axis, which position it would have without any padding."""
        places = ops.arange(layout[0].room)
        for factor in layout[1:]:
            places = ops.expand_dims(places, -1) * self.true(factor.size) + ops.arange(factor.room)
        return base.reshaped(places, [room_of(layout)])

    def _places(self, positions: Tensor, layout: Layout) -> Tensor:
        """The inverse of `positions`."""
        rest, places, stride = ops.minimum(positions, self.true(size_of(layout) - 1)), base.constant(0), 1
        for factor in reversed(layout[1:]):
            operands = base.aligned(rest, self.true(factor.size))  # no size is 0, so this needs no check
            rest, places, stride = FLOOR_DIVIDE(*operands), places + MODULO(*operands) * stride, stride * factor.room
        return places + rest * stride

    def arranged(self, x: Padded, axis: int, layout: Layout) -> Padded:
        """`x` with one axis in another layout of the same size."""
        old, room = x.layouts[axis], room_of(layout)
        if old == layout:
            return x
        if x.value.node and repeats_along(x, axis):
            value = base.broadcast_to(x.value.node.inputs[0], shapes.with_size(x.value.dims, axis, room))
        elif len(old) == len(layout) == 1:
            self.uses += room != room_of(old)
            value = resized(x.value, axis, room)
        else:
            value = TAKE(x.value, self._places(self.positions(layout), old), axis=axis)
        return x.with_axis(value, axis, layout)

    def compact(self, x: Padded, axes: Collection[int] | None = None) -> Padded:
        """`x` without gaps between the values along some axes, or all."""
        for axis in range(len(x.layouts)) if axes is None else axes:
            x = self.arranged(x, axis, self.layout(size_of(x.layouts[axis])))
        return x
