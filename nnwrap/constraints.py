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
        """Project `x`, a variable's value after a step, onto the allowed set. The shape stays the same."""
        raise ConfigError(f"{type(self).__name__} must define build(x)")

    def by_row(self, n_dim: int) -> bool:
        """Whether each row of a variable with `n_dim` axes is constrained independently of the others.

        If so, a sparse step calls `build_rows` on the rows that it touched, and leaves the rest alone.
        """
        return False

    def build_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        """`build` on `rows`, the variable's rows at `indices`. Override it if the result depends on the index."""
        return self.build(rows)


class NonNegative(Constraint):
    """Negative values become 0."""

    def build(self, x: Tensor) -> Tensor:
        """`max(x, 0)`, elementwise."""
        return ops.relu(x)

    def by_row(self, n_dim: int) -> bool:
        """True, since each element is constrained on its own."""
        return True


class _NormConstraint(Constraint):
    def by_row(self, n_dim: int) -> bool:
        """True unless the norm is taken along axis 0, which mixes the rows."""
        return 0 not in many_axes(self.args["axis"], n_dim)


class UnitNorm(_NormConstraint):
    """The L2 norm along `axis` becomes 1. Zeros stay zeros."""

    axis: int | list[int] = -1

    def build(self, x: Tensor) -> Tensor:
        """`x / norm(x)`, computed in at least float32."""

        def normalized(wide: Tensor) -> Tensor:
            norm = ops.sqrt(ops.reduce_sum(wide * wide, self.axis, True))
            return ops.divide_no_nan(wide, norm)

        return widened(normalized, x)


class MaxNorm(_NormConstraint):
    """The L2 norm along `axis` is at most `max_value`."""

    max_value: NonNegativeNumber = 2.0
    axis: int | list[int] = -1

    def build(self, x: Tensor) -> Tensor:
        """`x * min(1, max_value / norm(x))`."""
        return ops.clip_by_norm(x, self.max_value, self.axis)
