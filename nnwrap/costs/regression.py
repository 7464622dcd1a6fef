"""Costs on real numbers."""

from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import NonNegative
from nnwrap.costs.cost import Cost, matching
from nnwrap.graph import Tensor
from nnwrap.ops import base


class SSE(Cost):
    """Squared error, summed over all but the batch axis."""

    classifies = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """(target - prediction) ** 2."""
        return ops.square(prediction - matching(target, prediction))


class MSE(SSE, aliases=("MeanSquaredError",)):
    """Squared error, averaged over all elements."""

    averages_all = True


class MAE(Cost, aliases=("MeanAbsoluteError",)):
    """Absolute error, averaged over all elements."""

    averages_all, classifies = True, False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """abs(target - prediction)."""
        return abs(prediction - matching(target, prediction))


class Huber(Cost):
    """Half the squared error up to `delta`, and linear beyond; averaged over all elements."""

    averages_all, classifies = True, False
    _: KW_ONLY
    delta: NonNegative = 1.0

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        error = prediction - matching(target, prediction)
        inner = ops.clip_by_value(error, min_value=-self.delta, max_value=self.delta)
        return inner * (error - 0.5 * inner)


class NormalKLDivergence(Cost):
    """KL divergence of N(mean, stddev ** 2) from N(0, 1), called as (mean, stddev); summed over the rest."""

    clip_max: float = 1e10
    clip_min: float = 1e-10

    def build(self, mean: Tensor, stddev: Tensor) -> Tensor:
        """The divergence of each element."""
        mean = base.floating(mean)
        variance = ops.square(matching(stddev, mean))
        clipped = ops.clip_by_value(variance, min_value=self.clip_min, max_value=self.clip_max)
        return 0.5 * (mean * mean + variance - ops.log(clipped) - 1)
