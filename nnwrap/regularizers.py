"""Penalties on variables. `minimize` and `Network` add them to the loss."""

from collections.abc import Iterable

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.core.fields import NonNegative
from nnwrap.core.registry import Component
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, Variable, nested

__all__ = ["L1", "L2", "Regularizer", "penalties"]


class Regularizer(Component, abstract=True):
    """A penalty on a variable's values. Subclass it and write `build`."""

    kind = "regularizer"

    def build(self, x: Tensor) -> Tensor:
        """The penalty, a scalar."""
        raise ConfigError(f"{type(self).__name__} must define build(x)")


class L1(Regularizer):
    """strength * sum(abs(x))."""

    strength: NonNegative = 0.01

    def build(self, x: Tensor) -> Tensor:
        """The sum of the magnitudes, times `strength`."""
        return ops.reduce_sum(abs(x)) * self.strength


class L2(Regularizer):
    """strength * sum(x ** 2)."""

    strength: NonNegative = 0.01

    def build(self, x: Tensor) -> Tensor:
        """The sum of the squares, times `strength`."""
        return ops.reduce_sum(x * x) * self.strength


def _penalty(regularizer: Regularizer, variable: Variable) -> Tensor:
    penalty = regularizer.build(ops.cast(variable, dtypes.accumulator(variable.dtype)))
    if not isinstance(penalty, Tensor) or penalty.dims:
        raise ShapeError(f"{type(regularizer).__name__} must give a scalar tensor for {variable.name}, got {penalty}")
    return penalty


def penalties_on(variables: Iterable[Variable]) -> list[Tensor]:
    """The penalty of each regularizer of each of these variables."""
    return [_penalty(each, variable) for variable in variables for each in variable.regularizers]


def penalties(variables: object) -> list[Tensor]:
    """The penalty of each regularizer on the trainable ones among `variables`, which may be nested."""
    return penalties_on(v for v in dict.fromkeys(nested.leaves(variables)) if isinstance(v, Variable) and v.trainable)
