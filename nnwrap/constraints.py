"""Conditions that a variable is brought back to after each optimizer step."""

from nnwrap import ops
from nnwrap.core.fields import NonNegative as NonNegativeNumber
from nnwrap.core.registry import Component
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor
from nnwrap.ops.base import many_axes, widened


class Constraint(Component, abstract=True):
    """A projection of a variable's new value. Subclass it and write `build`."""

    kind = "constraint"

    def build(self, x: Tensor) -> Tensor:
        """The nearest allowed value."""
        raise ConfigError(f"{type(self).__name__} must define build(x)")

    def by_row(self, n_dim: int) -> bool:
        """Whether it treats each row apart, so that a sparse step can give it the touched rows alone."""
        return False

    def build_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        """`build` on the rows at `indices` alone. Override it if their place matters."""
        return self.build(rows)


class NonNegative(Constraint):
    """Negative values become 0."""

    def build(self, x: Tensor) -> Tensor:
        """The nearest allowed value."""
        return ops.relu(x)

    def by_row(self, n_dim: int) -> bool:
        """Always."""
        return True


class _NormConstraint(Constraint):
    def by_row(self, n_dim: int) -> bool:
        """Unless the norm runs down the rows."""
        return 0 not in many_axes(self.args["axis"], n_dim)


class UnitNorm(_NormConstraint):
    """The L2 norm along `axis` becomes 1. Zeros stay zeros."""

    axis: int | list[int] = -1

    def build(self, x: Tensor) -> Tensor:
        """The nearest allowed value."""
        return widened(lambda x: ops.divide_no_nan(x, ops.sqrt(ops.reduce_sum(x * x, self.axis, True))), x)


class MaxNorm(_NormConstraint):
    """The L2 norm along `axis` is at most `max_value`."""

    max_value: NonNegativeNumber = 2.0
    axis: int | list[int] = -1

    def build(self, x: Tensor) -> Tensor:
        """The nearest allowed value."""
        return ops.clip_by_norm(x, self.max_value, self.axis)
