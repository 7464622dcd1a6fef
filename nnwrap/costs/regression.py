"""Costs on real numbers."""

from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import NonNegative
from nnwrap.costs.cost import Cost, matching
from nnwrap.graph import Tensor
from nnwrap.ops import base


class SSE(Cost):
    """`(prediction - target) ** 2`, summed over all but the batch axis and averaged over the batch."""

    classifies = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`(prediction - target) ** 2`, elementwise. The shapes must match, unless `target` is a scalar."""
        return ops.square(prediction - matching(target, prediction))


class MSE(SSE, aliases=("MeanSquaredError",)):
    """`(prediction - target) ** 2`, averaged over all elements."""

    averages_all = True


class MAE(Cost, aliases=("MeanAbsoluteError",)):
    """`abs(prediction - target)`, averaged over all elements."""

    averages_all = True
    classifies = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`abs(prediction - target)`, elementwise. The shapes must match, unless `target` is a scalar."""
        return abs(prediction - matching(target, prediction))


class Huber(Cost):
    """`error ** 2 / 2` up to `abs(error) = delta`, then `delta * (abs(error) - delta / 2)`; the mean of all."""

    averages_all = True
    classifies = False
    _: KW_ONLY
    delta: NonNegative = 1.0

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The Huber loss of each element of `prediction - target`."""
        error = prediction - matching(target, prediction)
        clipped = ops.clip_by_value(error, min_value=-self.delta, max_value=self.delta)
        return clipped * (error - 0.5 * clipped)


class NormalKLDivergence(Cost):
    """KL divergence of `N(mean, stddev ** 2)` from `N(0, 1)`, called as `cost(mean, stddev)`.

    It is summed over all but the batch axis. Inside the logarithm, the variance is clipped to `clip_min` and
    `clip_max`.
    """

    clip_max: float = 1e10
    clip_min: float = 1e-10

    def build(self, mean: Tensor, stddev: Tensor) -> Tensor:
        """`(mean ** 2 + stddev ** 2 - log(stddev ** 2) - 1) / 2`, elementwise."""
        mean = base.floating(mean)
        variance = ops.square(matching(stddev, mean))
        clipped = ops.clip_by_value(variance, min_value=self.clip_min, max_value=self.clip_max)
        return 0.5 * (mean * mean + variance - ops.log(clipped) - 1)
