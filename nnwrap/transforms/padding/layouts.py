"""Where the true values lie in a padded tensor."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnwrap.graph import Dims, Size, Tensor
from nnwrap.graph.dims import product


class Factor(NamedTuple):
    """`room` positions, of which the first `size` hold values."""

    size: Size
    room: int

    @property
    def is_full(self) -> bool:
        """Whether it has no padding."""
        return self.size == self.room


# The layout of one axis. It has several factors if a reshape has merged padded axes, such as (batch, time) for a
# product. Such an axis keeps its gaps, so that merging and splitting it again moves nothing.
Layout = tuple[Factor, ...]


def size_of(layout: Layout) -> Size:
    """How many values an axis holds."""
    return product(factor.size for factor in layout)


def room_of(layout: Layout) -> int:
    """How long an axis is, with its padding."""
    return math.prod(factor.room for factor in layout)


def is_full(layout: Layout) -> bool:
    """Whether an axis has no padding."""
    return all(factor.is_full for factor in layout)


@dataclass(frozen=True, eq=False)
class Padded:
    """A tensor of fixed shape that stands for one with open sizes. Its padding may hold anything, even NaN."""

    value: Tensor
    layouts: tuple[Layout, ...]

    @classmethod
    def whole(cls, value: Tensor) -> "Padded":
        """A tensor without padding."""
        return cls(value, tuple((Factor(n, n),) for n in value.shape))

    @property
    def dims(self) -> Dims:
        """The true shape."""
        return tuple(map(size_of, self.layouts))

    def with_axis(self, value: Tensor, axis: int, layout: Layout) -> "Padded":
        """Another value, which differs in the layout of one axis."""
        return Padded(value, (*self.layouts[:axis], layout, *self.layouts[axis + 1 :]))


def merged(layouts: Iterable[Layout]) -> Layout:
    """The layout of several axes as one, in the fewest factors."""
    factors: list[Factor] = []
    for factor in (factor for layout in layouts for factor in layout if factor != (1, 1)):
        if factors and factor.is_full:
            outer = factors.pop()
            factor = Factor(outer.size * factor.size, outer.room * factor.room)
        factors.append(factor)
    return tuple(factors) or (Factor(1, 1),)


def regrouped(layouts: Sequence[Layout], dims: Dims, room: Callable[[Size], int]) -> tuple[Layout, ...] | None:
    """The layouts after a reshape to `dims`, if that need not move any value."""
    rest, found = [factor for factor in merged(layouts) if factor != (1, 1)], list[Layout]()
    for wanted in reversed(dims):
        own: Layout = ()
        while (have := size_of(own)) != wanted:
            if not rest:
                return None
            factor, count = rest.pop(), room(wanted) // room(have)
            lacks_only_count = have * count == wanted and factor.size != count
            if lacks_only_count and not factor.room % count and factor.size // count * count == factor.size:
                rest.append(Factor(factor.size // count, factor.room // count))
                factor = Factor(count, count)
            own = (factor, *own)
        found.insert(0, merged([own]))
    return None if rest else tuple(found)
