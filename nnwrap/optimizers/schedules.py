"""Schedules: a factor on the learning rate, as a function of the steps taken so far."""

import math
from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import Count, Index, NonNegative
from nnwrap.core.registry import Component
from nnwrap.errors import ConfigError
from nnwrap.graph import Input, Tensor, names
from nnwrap.session import Session


class Schedule(Component, abstract=True):
    """A factor on the learning rate. Subclass it and write `build(step)`.

    The factor rises linearly during the first `warmup` steps, and `build` counts steps from their end.
    """

    kind = "schedule"
    _: KW_ONLY
    warmup: Index = 0

    def build(self, step: Tensor) -> Tensor:
        """The factor after `step` steps, a float64 scalar."""
        raise ConfigError(f"{type(self).__name__} must define build(step)")

    def __call__(self, step: Tensor) -> Tensor:
        """The factor, warm-up included."""
        step = ops.cast(step, "float64")
        factor = self.build(ops.maximum(step - self.warmup, 0))
        return ops.where(step < self.warmup, (step + 1) / self.warmup, factor) if self.warmup else factor

    def has_ended(self, step: int) -> bool:
        """Whether the factor is 0 after that many steps, and stays so as far as a sample of later steps shows."""
        with names.Namespace():
            later = Input((), dtype="int64")
            factor = Session("numpy").function(later, self(later))
        return not any(factor(step + ahead) for ahead in (0, 1, 2, *(3**power for power in range(1, 16))))


class Constant(Schedule):
    """1, after any warm-up."""

    def build(self, step: Tensor) -> Tensor:
        """1 at every step."""
        return ops.ones_like(step)


class Linear(Schedule):
    """From 1 to `final` in a straight line over `steps`."""

    steps: Count
    final: NonNegative = 0.0

    def build(self, step: Tensor) -> Tensor:
        """`1 + (final - 1) * min(step / steps, 1)`."""
        return 1 + (self.final - 1) * ops.minimum(step / self.steps, 1)


class Cosine(Schedule):
    """From 1 to `final` along half a cosine over `steps`."""

    steps: Count
    final: NonNegative = 0.0

    def build(self, step: Tensor) -> Tensor:
        """`final + (1 - final) * (1 + cos(pi * min(step / steps, 1))) / 2`."""
        return self.final + (1 - self.final) * (1 + ops.cos(ops.minimum(step / self.steps, 1) * math.pi)) / 2


class Exponential(Schedule):
    """Multiplied by `factor` every `steps` steps: smoothly, or at once with `staircase`."""

    steps: Count
    factor: NonNegative
    staircase: bool = False

    def build(self, step: Tensor) -> Tensor:
        """`factor ** (step / steps)`, with the exponent rounded down under `staircase`."""
        return self.factor ** (step // self.steps if self.staircase else step / self.steps)


class Milestones(Schedule):
    """Multiplied by `factor` at each of `steps`."""

    steps: list[Index]
    factor: NonNegative = 0.1

    def build(self, step: Tensor) -> Tensor:
        """`factor` to the power of the number of milestones that have been reached."""
        return self.factor ** ops.cast(ops.reduce_sum(step >= self.steps), "float64")


class InverseSqrt(Schedule):
    """Falls as one over the root of the step, from 1 at the end of the warm-up."""

    def build(self, step: Tensor) -> Tensor:
        """`sqrt(warmup / t)` for the t-th step, or `1 / sqrt(t)` without a warm-up."""
        return 1 / ops.sqrt(1 + (step + bool(self.warmup)) / max(self.warmup, 1))
