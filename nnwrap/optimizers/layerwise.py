"""Optimizers that size each variable's step by the size of that variable."""

import math
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np

from nnwrap import ops
from nnwrap.core.fields import NonNegative, Range
from nnwrap.graph import Tensor, Variable
from nnwrap.optimizers.optimizer import Optimizer
from nnwrap.optimizers.recipes import Moments
from nnwrap.optimizers.slots import Slots


def norm(x: Tensor) -> Tensor:
    """The L2 norm of all of a tensor's values."""
    return ops.sqrt(ops.reduce_sum(x * x))


def _root_mean_square(x: Tensor) -> Tensor:
    return norm(x) / math.sqrt(x.size or 1)


class Lamb(Moments):
    """Adam whose step has `learning_rate` times the norm of each variable (You et al., 2020), as in optax.

    It is meant for very large batches. `weight_decay` joins Adam's direction before that is scaled.
    """

    epsilon: NonNegative = 1e-6

    def _decays(self, variable: Variable) -> tuple[float, float]:
        return 0.0, 0.0  # `delta` applies it

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """`rate * u * norm(w) / norm(u)`, where `u` is Adam's direction plus `weight_decay * w`."""
        direction = self._adam_direction(gradient, slots)
        if decay := self.decay_of(slots.variable):
            direction = direction + slots.value * decay
        weight_norm, own_norm = norm(slots.value), norm(direction)
        # Without this exception, a variable that starts at zero would never move.
        ratio = ops.where((weight_norm > 0) & (own_norm > 0), ops.divide_no_nan(weight_norm, own_norm), 1)
        return direction * (slots.rate * ratio)


class Adafactor(Optimizer):
    """Adam without momentum, whose squares are kept by row and by column (Shazeer and Stern, 2018), as in torch.optim.

    So its state is tiny. A step is relative to the variable's root mean square, or to `min_scale` if that is more.
    `epsilon` is by default the precision of the dtype, and `weight_decay` shrinks the weights directly.
    """

    learning_rate: NonNegative = 0.01
    _: KW_ONLY
    decay_power: NonNegative = 0.8
    epsilon: NonNegative | None = None
    min_scale: NonNegative = 1e-3
    max_update: Annotated[float, Range(1)] = 1.0

    def _decays(self, variable: Variable) -> tuple[float, float]:
        return 0.0, self.decay_of(variable)

    def _averaged_squares(self, slots: Slots, name: str, squares: Tensor) -> Tensor:
        """Move a slot towards `squares`, by a share that falls with the step, and give its new value."""
        share = ops.cast(ops.cast(self.step, "float64") ** -self.decay_power, slots.dtype)
        slot = slots.slot(name, shape=squares.shape)
        value = slot * (1 - share) + squares * share
        slots.assign(slot, value)
        return value

    def _gradient_size(self, gradient: Tensor, slots: Slots, epsilon: float) -> Tensor:
        """An estimate of each element's root mean square over the recent steps."""
        squares = gradient * gradient
        if gradient.n_dim < 2:
            return ops.sqrt(self._averaged_squares(slots, "v", squares))
        rows = self._averaged_squares(slots, "rows", ops.reduce_mean(squares, -1, True))
        columns = self._averaged_squares(slots, "columns", ops.reduce_mean(squares, -2, True))
        # The roots come first: they are then of vectors, and their product cannot overflow.
        return ops.sqrt(rows / ops.maximum(ops.reduce_mean(rows, -2, True), epsilon)) * ops.sqrt(columns)

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """`min(rate, 1 / sqrt(t)) * max(rms(w), min_scale) * u / max(1, rms(u) / max_update)`; `u = g / sqrt(v)`."""
        epsilon = float(np.finfo(slots.dtype).eps) if self.epsilon is None else self.epsilon
        update = gradient / ops.maximum(self._gradient_size(gradient, slots, epsilon), epsilon)
        rate = ops.cast(ops.minimum(self.rate, 1 / ops.sqrt(ops.cast(self.step, "float64"))), slots.dtype)
        scale = ops.maximum(_root_mean_square(slots.value), self.min_scale)
        return update * (rate * scale / ops.maximum(_root_mean_square(update) / self.max_update, 1))
