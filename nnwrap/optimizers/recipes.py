"""The named optimizers. Slots start at 0."""

from dataclasses import KW_ONLY
from functools import reduce

import numpy as np

from nnwrap import ops
from nnwrap.core.fields import NonNegative, Rate
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor, Variable
from nnwrap.ops.adam import ADAM
from nnwrap.ops.normalization import along
from nnwrap.ops.shapes import pad_axis
from nnwrap.optimizers.optimizer import Optimizer
from nnwrap.optimizers.slots import Slots


class SGD(Optimizer):
    """Gradient descent, with `momentum` and `nesterov` as in torch.optim. Without them, rows stay sparse."""

    learning_rate: NonNegative = 0.01
    momentum: Rate = 0.0
    nesterov: bool = False

    def setup(self) -> None:
        """Refuse `nesterov` without momentum."""
        if self.nesterov and not self.momentum:
            raise ConfigError("nesterov needs a momentum above 0")

    def keeps_rows(self) -> bool:
        """Unless momentum moves the other rows too."""
        return not self.momentum

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """The rate times the gradient or the velocity."""
        if self.momentum:
            velocity = slots.write("momentum", slots.read("momentum") * self.momentum + gradient)
            gradient = gradient + velocity * self.momentum if self.nesterov else velocity
        return gradient * slots.rate


class Momentum(SGD):
    """SGD with a momentum of 0.9."""

    momentum: Rate = 0.9


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far, as in torch.optim. Rows stay sparse."""

    learning_rate: NonNegative = 0.01
    epsilon: NonNegative = 1e-10

    def keeps_rows(self) -> bool:
        """True: a row whose gradient is zero does not move."""
        return True

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """rate * g / (sqrt(sum) + epsilon)."""
        total = slots.write("squares", slots.read("squares") + gradient * gradient)
        return slots.rate * gradient / (ops.sqrt(total) + self.epsilon)


class RMSProp(Optimizer):
    """Divides by sqrt(rms + epsilon), where rms is a moving average of the squared gradient."""

    decay: Rate = 0.95
    momentum: Rate = 0.0
    epsilon: NonNegative = 1e-2

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """`rate * g / sqrt(rms + epsilon)`, plus `momentum` times the last change."""
        change = slots.rate * gradient / ops.sqrt(slots.average("rms", self.decay, gradient * gradient) + self.epsilon)
        return slots.write("momentum", slots.read("momentum") * self.momentum + change) if self.momentum else change


class NeonRMSProp(Optimizer):
    """RMSProp that divides by sqrt(rms + epsilon) + epsilon."""

    decay: Rate = 0.95
    epsilon: NonNegative = 1e-6

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """`rate * g / (sqrt(rms + epsilon) + epsilon)`."""
        rms = slots.average("rms", self.decay, gradient * gradient)
        return slots.rate * gradient / (ops.sqrt(rms + self.epsilon) + self.epsilon)


class GravesRMSProp(Optimizer):
    """RMSProp that divides by the root of the gradient's moving variance plus epsilon."""

    decay1: Rate = 0.95
    decay2: Rate = 0.95
    epsilon: NonNegative = 1e-2

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """`rate * g / sqrt(mean(g * g) - mean(g) ** 2 + epsilon)`, with moving means."""
        mean = slots.average("grad_mean", self.decay1, gradient)
        squares = slots.average("grad_squared_mean", self.decay2, gradient * gradient)
        variance = squares - mean * mean
        if self.decay1 == self.decay2:  # then only rounding can take it below 0
            variance = ops.relu(variance)
        return slots.rate * gradient / ops.sqrt(variance + self.epsilon)

    def _stays_finite(self, variable: Variable) -> bool:
        return self.decay1 == self.decay2 and super()._stays_finite(variable)


class Moments(Optimizer, abstract=True):
    """What Adam and its relatives share: moving means of the gradient and of its square."""

    beta1: Rate = 0.9
    beta2: Rate = 0.999
    epsilon: NonNegative = 1e-8

    def _adam_direction(self, gradient: Tensor, slots: Slots) -> Tensor:
        """Move the slots `m` and `v`, and give Adam's step at a rate of 1."""
        mean, squares = slots.average("m", self.beta1, gradient), slots.average("v", self.beta2, gradient * gradient)
        # The corrections for bias go into two scalars, which saves passes over the variable.
        step = ops.cast(self.step, "float64")
        root = ops.sqrt(1 - self.beta2**step)
        factor, floor = (ops.cast(x, slots.dtype) for x in (root / (1 - self.beta1**step), root * self.epsilon))
        return mean * factor / (ops.sqrt(squares) + floor)

    def _fused_adam(self, gradients: dict[Variable, Tensor], rate: Tensor) -> object:
        """Adam's step as one update for each set of variables that share a dtype and a decay."""
        sets: dict[tuple[str, float], list[tuple[Slots, Tensor]]] = {}
        for variable, gradient in gradients.items():
            slots, gradient = self._slots_for(variable, gradient)
            added, direct = self._decays(variable)
            sets.setdefault((slots.dtype, direct), []).append(
                (slots, gradient + slots.value * added if added else gradient)
            )
        for (_, decay), alike in sets.items():
            columns = zip(*((g, s.value, s.read("m"), s.read("v")) for s, g in alike), strict=True)
            options = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon, "decay": decay}
            new = ADAM.apply(rate, self.step, *(x for column in columns for x in column), **options)
            for i, (slots, _) in enumerate(alike):
                for variable, value in zip(
                    (slots.variable, slots.slot("m"), slots.slot("v")), new[i :: len(alike)], strict=True
                ):
                    slots.assign(variable, value)
        return [slots.operations for alike in sets.values() for slots, _ in alike]


class Adam(Moments):
    """Adam as in torch.optim. Every row moves in every step, even if its gradient is zero."""

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """rate * m / (1 - beta1 ** t) / (sqrt(v / (1 - beta2 ** t)) + epsilon)."""
        return self._adam_direction(gradient, slots) * slots.rate

    def apply(self, gradients: dict[Variable, Tensor]) -> object:
        """Fused updates, which compute what `delta` does."""
        return super().apply(gradients) if self.overrides("delta") else self._fused_adam(gradients, self.rate)


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weights directly, as in torch.optim."""

    _: KW_ONLY
    weight_decay: NonNegative = 0.01

    def _decays(self, variable: Variable) -> tuple[float, float]:
        return 0.0, self.decay_of(variable)


class LazyAdam(Adam):
    """Adam that leaves the rows of a table, and their moments, alone in a step that does not look them up."""

    def keeps_rows(self) -> bool:
        """True: it leaves the other rows and their moments alone."""
        return True

    def is_sparse(self, variable: Variable) -> bool:
        """Even weight decay waits until a row is looked up."""
        return self.keeps_rows()


class Adamax(Moments):
    """Adam with the largest recent gradient in place of the root mean square."""

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """rate / (1 - beta1 ** t) * m / (u + epsilon)."""
        mean = slots.average("m", self.beta1, gradient)
        peak = slots.write("u", ops.maximum(slots.read("u") * self.beta2, abs(gradient)))
        size = self.rate / (1 - self.beta1 ** ops.cast(self.step, "float64"))
        return ops.cast(size, slots.dtype) * mean / (peak + self.epsilon)


class Lion(Optimizer):
    """Moves each weight by the rate, against the sign of its momentum (Chen et al., 2023), as in optax.

    It wants a rate 3 to 10 times lower than AdamW's, and a `weight_decay` as much higher. That shrinks the weights
    directly.
    """

    learning_rate: NonNegative = 1e-4
    beta1: Rate = 0.9
    beta2: Rate = 0.99

    def _decays(self, variable: Variable) -> tuple[float, float]:
        return 0.0, self.decay_of(variable)

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """`rate * sign(beta1 * m + (1 - beta1) * g)`, with `m` as it was before this step."""
        direction = gradient + slots.read("m") * (self.beta1 / (1 - self.beta1))  # only its sign matters
        slots.average("m", self.beta2, gradient)
        # This is the sign, in fewer and cheaper kernels than comparisons would take.
        return direction / ops.maximum(abs(direction), float(np.finfo(slots.dtype).tiny)) * slots.rate


class SM3(Optimizer):
    """Adagrad with one accumulator per row and per column (Anil et al., 2019, SM3-II). Rows stay sparse."""

    learning_rate: NonNegative = 0.1
    momentum: Rate = 0.0
    epsilon: NonNegative = 1e-30

    def keeps_rows(self) -> bool:
        """Unless momentum moves the other rows too."""
        return not self.momentum

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """The gradient over the root of the smallest accumulator that covers each element."""
        g = gradient if gradient.dims else gradient[None]
        covers = [slots.slot(f"axis_{i}", shape=[size]) for i, size in enumerate(slots.variable.shape or (1,))]
        seen = [slots.seen(covers[0]), *covers[1:]]
        squares = reduce(ops.minimum, (along(cover, i, g.n_dim) for i, cover in enumerate(seen))) + g * g
        padded = squares if slots.rows is None else pad_axis(squares, 0, 1, 0)  # a lookup may have no rows
        axes = range(g.n_dim)
        peaks = [ops.reduce_max(padded if i else squares, [j for j in axes if j != i]) for i in axes]
        slots.assign(covers[0], peaks[0])
        # An accumulator never falls, so the rows that a sparse step does not see need not be read.
        slots.operations += [c.assign(ops.maximum(c, peak)) for c, peak in zip(covers[1:], peaks[1:], strict=True)]
        change = ops.reshape(ops.divide_no_nan(g, ops.sqrt(squares + self.epsilon)), gradient.dims)
        return slots.rate * (slots.average("momentum", self.momentum, change) if self.momentum else change)
